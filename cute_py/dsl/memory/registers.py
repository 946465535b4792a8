"""Tensors in a thread's own registers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from cute_py import ir
from cute_py.dsl.combining import combine
from cute_py.dsl.control.phi import Commit, KernelEngine, Phi, PhiMismatch, as_phi_result
from cute_py.dsl.control.traceable import traceable
from cute_py.dsl.memory import elements
from cute_py.dsl.memory.elements import for_each, offset_at
from cute_py.dsl.memory.vectorize import register_order
from cute_py.dsl.promotion import default_float_type
from cute_py.dsl.pytree import TUPLES
from cute_py.dsl.trace import in_kernel, kernel_trace
from cute_py.dsl.values import Value, as_expr, as_index, condition, is_scalar, typed
from cute_py.errors import TraceError, user_line
from cute_py.hardware import REGISTER_BITS, VECTOR_BYTES, Space
from cute_py.ir import TRUE, Expr, Fragment, Registers, Statement, Write, build, now
from cute_py.layout import (
    ComposedLayout,
    Int,
    IntTuple,
    Layout,
    cosize,
    is_static,
    leaves,
    offset_range,
    product_each,
    size,
)
from cute_py.tensor import (
    COMMUTATIVE,
    Arithmetic,
    CoordinateEngine,
    DType,
    DTypeLike,
    ScalarLike,
    Tensor,
    TensorOrScalar,
    accumulator_types,
    as_dtype,
    bool_,
    check_same_dtype,
    common_shape,
    float64,
    identity_element,
    indices_of,
    int32,
    reduction_groups,
    require_tensor,
    source_index,
    tree_reduce,
    view,
)

_Function = Callable[..., ScalarLike]
Predicate = TensorOrScalar | None
"""A `pred=` argument: None, one bool, or a register tensor of bools."""


class TracedEngine(KernelEngine):
    """What the engines inside a kernel share."""

    def in_bounds(self, tensor: Tensor) -> Tensor:
        return tabulate(tensor, bool_, lambda index: elements.mask_at(tensor, index))

    def apply(self, function: _Function, like: Tensor, *operands: TensorOrScalar) -> Tensor:
        if any(isinstance(x, Arithmetic) and not isinstance(x, Value | Tensor) for x in operands):
            # A type that is built on tensors knows better what to do or say.
            return cast(Tensor, NotImplemented)
        loaded = [in_registers(x) if isinstance(x, Tensor) else x for x in operands]
        tensors = [x for x in loaded if isinstance(x, Tensor)]
        shape = common_shape(*(x.shape for x in tensors))
        model = next((x for x in tensors if x.shape == shape), view(self, Layout(shape)))
        before = kernel_trace().place()
        with for_each(elements.element_count(model)) as index:
            value = as_expr(function(*(_broadcast_element(x, shape, index) for x in loaded)))
            result = _declare_result(before, model, value.dtype)
            set_element(result, index, value)
        return result

    def map(self, tensor: Tensor, function: _Function, pred: Predicate) -> Tensor:
        def one_number(value: object) -> Expr:
            if is_scalar(value):
                return as_expr(value)
            raise TraceError(f"the function must return one number, not a {type(value).__name__}")

        traced = traceable(function)
        return cast(Tensor, transform(lambda x: typed(one_number(traced(x))), tensor, pred=pred))

    def reduce(self, tensor: Tensor, function: _Function, modes: IntTuple | None) -> Tensor:
        elements.element_count(tensor)
        shape, starts, steps = reduction_groups(tensor.shape, modes)
        working, final = accumulator_types(function, self.dtype)
        if tensor.bounds:
            tensor = tensor.load(identity_element(function, self.dtype))
        source = in_registers(tensor)
        result = make_rmem_tensor(shape, final)

        def reduce_group(index: Int) -> None:
            terms = [element_at(source, starts(index) + step).to(working) for step in steps]
            total = tree_reduce(functools.partial(combine, function), terms)
            set_element(result, index, as_expr(total, final))

        if function in COMMUTATIVE:
            with for_each(size(shape)) as index:
                reduce_group(index)
        else:  # it may branch, which the body of `for_each` cannot
            for index in range(size(shape)):
                reduce_group(index)
        return result


def transform(function: Callable[..., object], *operands: object, pred: Predicate = None) -> Any:
    """Return register tensors with `function` of each element of `operands`, in a kernel.

    It is `Tensor.map` for several operands and results. An operand is a tensor, a number or a tuple
    of such, and tensors broadcast. Where the function returns a number, this has a tensor. Where
    `pred` is false, it has no effect and cannot fail, and the results are arbitrary.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def order(x, y):
    ...     x, y = (cute.local_tile(t, 2, 0) for t in (x, y))
    ...     low, high = cute.transform(lambda a, b: (min(a, b), max(a, b)), x, y)
    ...     x.store(low)
    ...     y.store(high)
    >>> order.launch(x := np.int32([1, 4]), y := np.int32([3, 2]), grid=1, block=1)
    >>> x.tolist(), y.tolist()
    ([1, 2], [3, 4])
    """
    trace = kernel_trace("cute.transform")
    held = TUPLES.map_leaves(operands, lambda x: in_registers(x) if isinstance(x, Tensor) else x)
    tensors = [x for x in TUPLES.leaves(held) if isinstance(x, Tensor)]
    if not callable(function) or not tensors:
        raise TraceError("`transform` takes a function, and then at least one tensor")
    shape = common_shape(*(x.shape for x in tensors))
    model = next((x for x in tensors if x.shape == shape), view(tensors[0].engine, Layout(shape)))
    check_access(model, pred)
    count = elements.element_count(model)
    function = traceable(function)
    float_type = float64 if any(x.dtype is float64 for x in tensors) else trace.float_type

    def returned_at(index: Int) -> object:
        with default_float_type(float_type):
            arguments = TUPLES.map_leaves(held, lambda x: _broadcast_element(x, shape, index))
            returned = function(*arguments)
            return TUPLES.map_leaves(returned, lambda x: typed(as_expr(x)) if is_scalar(x) else x)

    def declared(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            raise TraceError(f"the function must return numbers, not {leaf}")
        return _declare_result(before, model, leaf.dtype) if isinstance(leaf, Value) else leaf

    def keep(returned: object, index: Int) -> None:
        for result, value in zip(TUPLES.leaves(results), TUPLES.leaves(returned), strict=True):
            if isinstance(result, Tensor):
                set_element(result, index, as_expr(value))

    # The function is traced once for all elements, or if it branches, once for each.
    before = trace.place()
    loop = trace.place()
    with trace.recording(loop), for_each(count) as index:
        returned = returned_at(index)
        body = list(ir.walk(trace.body))
        results = TUPLES.map_leaves(returned, declared)
        keep(returned, index)
    is_guarded = pred is not None and _has_effects(body)  # which takes a branch for each element
    if is_guarded or not all(isinstance(x, ir.Read | ir.Check | ir.Group) for x in body):
        loop.clear()
        for result in TUPLES.leaves(results) if is_guarded else ():
            if isinstance(result, Tensor):
                result.fill(0)
        for index in range(count):
            with trace.only_if(enabled(pred, index) if is_guarded else TRUE):
                keep(returned_at(index), index)
    return results


def _has_effects(body: list[Statement]) -> bool:
    """Return whether `body` can fail, run for ever, reach memory or write outer registers."""
    own = {x.registers for x in body if isinstance(x, ir.Declare)}
    written = {x.registers for x in body if isinstance(x, Write)}
    return not written <= own or any(isinstance(x, ir.Call | ir.Check | ir.Loop) for x in body)


def _broadcast_element(operand: TensorOrScalar, shape: IntTuple, index: Int) -> object:
    if isinstance(operand, Tensor) and size(operand) != size(shape):
        index = source_index(operand.shape, shape)(index)
    return element(operand, index)


class RegisterEngine(TracedEngine):
    """An array in each thread's registers."""

    space = Space.REGISTER
    alignment = VECTOR_BYTES

    def __init__(self, registers: Registers) -> None:
        self.registers = self.storage = registers
        self.dtype = registers.dtype
        self.last_use = self.last_write = 0  # for the alias check of `_RegisterPhi`

    def __str__(self) -> str:
        return "registers"

    def copying_phi(self, name: str, sample: Tensor, loop_start: int | None) -> Phi:
        return _RegisterPhi(name, sample, loop_start)

    @contextlib.contextmanager
    def unnoted(self) -> Iterator[None]:
        """Make accesses that are a phi's, and not the user's."""
        history = self.last_use, self.last_write
        yield
        self.last_use, self.last_write = history

    def read(self, element: Tensor) -> Value:
        return element_at(_directly_accessed(element), 0)

    def write(self, element: Tensor, value: ScalarLike) -> None:
        set_element(_directly_accessed(element), 0, as_expr(value, self.dtype))

    def load(self, tensor: Tensor, fill: ScalarLike, pred: Predicate) -> Tensor:
        check_access(tensor, pred)
        filler = as_expr(fill, self.dtype)

        def pick(index: Int) -> Expr:
            return build("select", enabled(pred, index), element_at(tensor, index).expr, filler)

        return tabulate(tensor, self.dtype, pick)

    def store(self, tensor: Tensor, source: TensorOrScalar, pred: Predicate) -> None:
        check_access(tensor, pred)
        if isinstance(source, Tensor):
            check_copy(source, tensor)
            # A view of the same registers may overlap.
            source = source.load() if source.engine is self else in_registers(source)
        with for_each(elements.element_count(tensor)) as index:
            value = as_expr(element(source, index), self.dtype)
            wanted = enabled(pred, index)
            if wanted is not TRUE:
                value = build("select", wanted, value, element_at(tensor, index).expr)
            set_element(tensor, index, value)


class _RegisterPhi(Phi):
    """Different register tensors merge in a copy, which is right unless an alias could tell."""

    def __init__(self, name: str, sample: Tensor, loop_start: int | None) -> None:
        self._name = name
        self._loop_start = loop_start
        self._copy = self.value = as_phi_result(make_fragment_like(sample))
        self._engine = _engine_of(self._copy)
        self._engine.registers.name = name

    def stage(self, value: object) -> list[Commit]:
        copy = self._copy
        if not (isinstance(value, Tensor) and self._fits(value)):
            raise PhiMismatch(f"it is {copy} on one path and {value!r} on another")
        trace = kernel_trace()
        source = _engine_of(value)
        # Names that leave by one path with the same tensor get separate copies of it.
        copies: set[RegisterEngine] = trace.once((source, id(trace.body)), set)
        copies.add(self._engine)
        if value is copy:
            return []
        with source.unnoted():
            snapshot = value.load()
        self._check_aliases(source, copies)

        def commit() -> None:
            with self._engine.unnoted():
                copy.store(snapshot)

        return [commit]

    def _fits(self, tensor: Tensor) -> bool:
        is_alike = isinstance(tensor.engine, RegisterEngine) and tensor.dtype is self._copy.dtype
        return is_alike and product_each(tensor.shape) == product_each(self._copy.shape)

    def _check_aliases(self, source: RegisterEngine, copies: set[RegisterEngine]) -> None:
        """Check, once all accesses are known, that a copy of `source` is as good as itself."""
        trace = kernel_trace()
        line = user_line(in_kernel=True)
        birth = source.registers.birth
        start = self._loop_start
        since = start if start is not None and birth < start else now()
        is_read_again = any(birth < loop_start for loop_start in trace.loop_starts)

        def check() -> None:
            has_alias = is_read_again or source.last_use > since or len(copies) > 1
            if source.last_write > since or (has_alias and any(x.last_write for x in copies)):
                raise TraceError(
                    f"`{self._name}` names different register tensors on different paths, and one "
                    "of them is changed in place while it has another name",
                    f"Keep one tensor, and set it with `{self._name}.store(...)`.",
                    line,
                )

        trace.finishers.append(check)


class _TracedCoordinates(TracedEngine):
    """Puts the coordinates and the mask of an identity tensor in registers."""

    def load(self, tensor: Tensor, fill: ScalarLike, pred: Predicate) -> Tensor:
        check_access(tensor, pred)

        def coordinate(index: Int) -> Expr:
            found = leaves(tensor[index])
            if len(found) != 1:
                raise TraceError(
                    f"each element of {tensor} has {len(found)} coordinates, not one number",
                    "Index it, as in `row, column = t[i]`.",
                )
            mask = build("and", enabled(pred, index), elements.mask_at(tensor, index))
            value = as_expr(found[0], tensor.dtype)
            return build("select", mask, value, as_expr(fill, tensor.dtype))

        return tabulate(tensor, tensor.dtype, coordinate)


CoordinateEngine.in_kernel = staticmethod(lambda: _TracedCoordinates() if in_kernel() else None)


def _directly_accessed(element: Tensor) -> Tensor:
    elements.check_indices(element)
    line = user_line(in_kernel=True)
    if line and not is_static(element.offset):
        line.warn("a run-time index may move this register tensor to slow local memory")
    return element


def make_rmem_tensor(shape: Layout | IntTuple, dtype: DTypeLike) -> Tensor:
    """Return an uninitialised tensor in this thread's registers, of a static shape or layout."""
    trace = kernel_trace("cute.make_rmem_tensor")
    layout = shape if isinstance(shape, Layout) else Layout(shape)
    limit = elements.MAX_ELEMENTS
    if not is_static(layout) or offset_range(layout)[0] < 0 or cosize(layout) > limit:
        raise TraceError(
            f"a register tensor has a static layout over offsets 0 to at most {limit - 1}, "
            f"unlike {layout}"
        )
    return view(RegisterEngine(trace.declare("r", as_dtype(dtype), max(cosize(layout), 1))), layout)


def make_fragment_like(tensor: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Return uninitialised registers with the shape, and by default the type, of `tensor`."""
    elements.element_count(require_tensor(tensor, "the model of a register tensor"))
    return make_rmem_tensor(tensor.shape, dtype or tensor.dtype)


def zeros_like(tensor: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Return a register tensor of zeros with the shape, and by default the type, of another."""
    result = make_fragment_like(tensor, dtype)
    result.fill(0)
    return result


def _declare_result(place: list[Statement], model: Tensor, dtype: DType) -> Tensor:
    """Declare registers before the loop that found their type, in `model`'s vectorisable order."""
    layout = model.layout
    offsets = np.sort(_offsets(layout, size(layout)))
    if not (isinstance(layout, Layout) and np.array_equal(offsets, np.arange(size(layout)))):
        layout = Layout(layout.shape)
    with kernel_trace().recording(place):
        return make_rmem_tensor(layout, dtype)


def staging(tensor: Tensor, value: TensorOrScalar | None) -> Tensor:
    """Return registers that are contiguous where `tensor` is, and hold `value` if there is one."""
    result = make_rmem_tensor(register_order(tensor), tensor.dtype)
    if value is not None:
        result.store(value)
    return result


def tabulate(like: Tensor, dtype: DType, value_at: Callable[[Int], Expr]) -> Tensor:
    """Return a register tensor shaped as `like`, from a function of the index."""
    result = make_fragment_like(like, dtype)
    with for_each(size(like)) as index:
        set_element(result, index, value_at(index))
    return result


def in_registers(tensor: Tensor) -> Tensor:
    """Return `tensor`, loaded if it is in memory."""
    if not isinstance(tensor.engine, RegisterEngine):
        return tensor.load()
    elements.check_indices(tensor)
    return tensor


def check_copy(source: Tensor, destination: Tensor) -> None:
    elements.check_same_shape(source, destination)
    check_same_dtype(source, destination)


def check_access(tensor: Tensor, pred: Predicate) -> None:
    """Check that `pred` suits `tensor`, and the indices that led to it unless none is accessed."""
    if isinstance(pred, Tensor):
        elements.check_same_shape(tensor, pred)
        elements.check_indices(pred)
    if indices_of(tensor):
        elements.check_indices(tensor, any_enabled(pred))


def any_enabled(pred: Predicate) -> Expr:
    found = enabled(pred, 0)
    for index in range(1, size(pred) if isinstance(pred, Tensor) else 1):
        found = build("or", found, enabled(pred, index))
    return found


def enabled(pred: Predicate, index: Int) -> Expr:
    return TRUE if pred is None else condition(element(pred, index))


def element(operand: TensorOrScalar, index: Int) -> object:
    """Return a register tensor's element at `index`, or a scalar as it is."""
    return element_at(operand, index) if isinstance(operand, Tensor) else operand


def element_at(tensor: Tensor, index: Int) -> Value:
    """Return a snapshot of a register tensor's element."""
    registers = storage_of(tensor, write=False)
    return typed(kernel_trace().read(registers, as_index(offset_at(tensor, index))))


def set_element(tensor: Tensor, index: Int, value: Expr) -> None:
    kernel_trace().record(
        Write(storage_of(tensor, True), value, as_index(offset_at(tensor, index)))
    )


def _engine_of(tensor: Tensor) -> RegisterEngine:
    if not isinstance(tensor.engine, RegisterEngine):
        raise TraceError(f"this needs a tensor in registers, not {tensor}", "Call `.load()` on it.")
    return tensor.engine


def storage_of(tensor: Tensor, write: bool) -> Registers:
    """Return the registers of a tensor that is about to be accessed."""
    engine = _engine_of(tensor)
    if tensor.bounds:
        raise TraceError(f"{tensor} overhangs its registers", "Divide it by tiles that fit.")
    engine.last_use = now()
    if write:
        engine.last_write = engine.last_use
    return engine.registers


def fragment(tensor: Tensor, first: Int, count: int, write: bool) -> Fragment:
    """Return `count` elements from index `first` on, as an instruction's operand."""
    offsets = _offsets(tensor.layout, count)
    start = as_expr(offset_at(tensor, first), int32)
    return Fragment(storage_of(tensor, write), start, tuple((offsets - offsets[0]).tolist()))


def _offsets(layout: Layout | ComposedLayout, count: int) -> np.ndarray:
    return np.broadcast_to(layout(np.arange(count)), count)


def fits_fragments(tensor: Tensor, count: int) -> bool:
    """Return whether each run of `count` elements can be an operand: alike, and in whole words."""
    if not isinstance(tensor.layout, Layout) or not is_static(tensor.offset):
        return False
    offsets = _offsets(tensor.layout, size(tensor)) + int(tensor.offset)
    runs = offsets.reshape(-1, count)
    steps = runs - runs[:, :1]
    per_word = min(max(REGISTER_BITS // tensor.dtype.bits, 1), count)
    words = offsets.reshape(-1, per_word)
    whole_words = words[:, :1] // per_word * per_word + np.arange(per_word)
    return bool((steps == steps[:1]).all() and (words == whole_words).all())


def packed(tensor: Tensor, count: int) -> Tensor:
    """Return `tensor`, or a copy of it, whose runs of `count` elements can be operands."""
    if fits_fragments(tensor, count):
        return tensor
    result = make_fragment_like(tensor)
    result.store(tensor)
    return result
