"""Tensors in a thread's own registers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cute_py.dsl.combining import combine
from cute_py.dsl.memory import elements
from cute_py.dsl.memory.elements import for_each, offset_at
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, as_index, condition, typed
from cute_py.errors import TraceError, user_line
from cute_py.hardware import Space
from cute_py.ir import TRUE, Expr, Fragment, Registers, Write, build, now
from cute_py.layout import IntTuple, Layout, cosize, is_static, offset_range, size
from cute_py.tensor import (
    KNOWN,
    Arithmetic,
    DType,
    Engine,
    Tensor,
    as_dtype,
    bool_,
    check_same_dtype,
    common_shape,
    fold,
    group,
    indices_of,
    int32,
    neutral,
    require_tensor,
    source_index,
    types,
    view,
)


class TracedEngine(Engine):
    """What the engines inside a kernel share."""

    def in_bounds(self, tensor: Tensor) -> Tensor:
        return tabulate(tensor, bool_, lambda index: elements.mask_at(tensor, index))

    def apply(self, function: Callable[..., Any], like: Tensor, *operands: Any) -> Tensor:
        if any(isinstance(x, Arithmetic) and not isinstance(x, Value | Tensor) for x in operands):
            return NotImplemented  # a type that is built on tensors knows better what to do or say
        held = [in_registers(x) if isinstance(x, Tensor) else x for x in operands]
        tensors = [x for x in held if isinstance(x, Tensor)]
        shape = common_shape(*(x.shape for x in tensors))
        model = next((x for x in tensors if x.shape == shape), view(self, Layout(shape)))
        trace = kernel_trace()
        before = trace.place()
        with for_each(elements.element_count(model)) as index:
            value = as_expr(function(*(_stretched_element(x, shape, index) for x in held)))
            with trace.recording(before):  # only now is the type known
                result = ordered_like(model, value.dtype)
            set_element(result, index, value)
        return result

    def map(self, tensor: Tensor, function: Callable[[Any], Any], pred: Any) -> Tensor:
        from cute_py.dsl.control.mapping import map_elements  # which builds on this module

        return map_elements(in_registers(tensor), function, pred)

    def reduce(self, tensor: Tensor, function: Callable[..., Any], modes: Any) -> Tensor:
        elements.element_count(tensor)
        shape, starts, steps = group(tensor.shape, modes)
        working, final = types(function, self.dtype)
        if tensor.bounds:
            tensor = tensor.load(neutral(function, self.dtype))
        held, result = in_registers(tensor), make_rmem_tensor(shape, final)

        def reduce_group(index: Any) -> None:
            values = [element_at(held, starts(index) + step).to(working) for step in steps]
            total = fold(functools.partial(combine, function), values)
            set_element(result, index, as_expr(total, final))

        if function in KNOWN:
            with for_each(size(shape)) as index:
                reduce_group(index)
        else:  # it may branch, which the body of `for_each` cannot
            for index in range(size(shape)):
                reduce_group(index)
        return result


def _stretched_element(operand: Any, shape: Any, index: Any) -> Any:
    if isinstance(operand, Tensor) and size(operand) != size(shape):
        index = source_index(operand.shape, shape)(index)
    return element(operand, index)


@dataclass(eq=False)
class RegisterEngine(TracedEngine):
    """An array in each thread's registers."""

    registers: Registers
    last_use: int = 0
    last_write: int = 0
    space = Space.REGISTER
    alignment = 16

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.registers.dtype

    def __str__(self) -> str:
        return "registers"

    def touch(self, write: bool) -> Registers:
        """Note an access for the check of carried tensors, and return the registers."""
        self.last_use = now()
        if write:
            self.last_write = self.last_use
        return self.registers

    def read(self, element: Tensor) -> Any:
        _check_direct_access(element)
        return element_at(element, 0)

    def write(self, element: Tensor, value: Any) -> None:
        _check_direct_access(element)
        set_element(element, 0, as_expr(value, self.dtype))

    def load(self, tensor: Tensor, fill: Any, pred: Any) -> Tensor:
        check_access(tensor, pred)
        filler = as_expr(fill, self.dtype)

        def pick(index: Any) -> Expr:
            return build("select", enabled(pred, index), element_at(tensor, index).expr, filler)

        return tabulate(tensor, self.dtype, pick)

    def store(self, tensor: Tensor, source: Any, pred: Any) -> None:
        check_access(tensor, pred)
        if isinstance(source, Tensor):
            check_copy(source, tensor)
            # A view of the same registers may overlap.
            source = source.load() if source.engine is self else in_registers(source)
        with for_each(elements.element_count(tensor)) as index:
            value, wanted = as_expr(element(source, index), self.dtype), enabled(pred, index)
            if wanted is not TRUE:
                value = build("select", wanted, value, element_at(tensor, index).expr)
            set_element(tensor, index, value)


def _check_direct_access(element: Tensor) -> None:
    elements.check_indices(element)
    line = user_line(in_kernel=True)
    if line and not is_static(element.offset):
        message = "a run-time index may move this register tensor to slow local memory"
        warnings.warn_explicit(message, RuntimeWarning, line.file, line.number)


def make_rmem_tensor(shape: Layout | IntTuple, dtype: Any) -> Tensor:
    """Return an uninitialised tensor in this thread's registers, of a static shape or layout.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def squares(x):
    ...     held = cute.make_rmem_tensor(4, x.dtype)
    ...     for i in range(4):
    ...         held[i] = i * i
    ...     cute.local_tile(x, 4, 0).store(cute.zeros_like(held) - held)
    >>> squares.launch(x := np.ones(4, np.int32), grid=1, block=1)
    >>> x.tolist()
    [0, -1, -4, -9]
    """
    trace = kernel_trace("cute.make_rmem_tensor")
    layout = shape if isinstance(shape, Layout) else Layout(shape)
    if (
        not is_static(layout)
        or offset_range(layout)[0] < 0
        or cosize(layout) > elements.MAX_ELEMENTS
    ):
        raise TraceError(
            f"a register tensor has a static layout over offsets 0 to at most "
            f"{elements.MAX_ELEMENTS - 1}, unlike {layout}"
        )
    return view(RegisterEngine(trace.declare("r", as_dtype(dtype), max(cosize(layout), 1))), layout)


def make_fragment_like(tensor: Tensor, dtype: Any = None) -> Tensor:
    """Return uninitialised registers with the shape, and by default the type, of `tensor`."""
    elements.element_count(require_tensor(tensor, "the model of a register tensor"))
    return make_rmem_tensor(tensor.shape, dtype or tensor.dtype)


def zeros_like(tensor: Tensor, dtype: Any = None) -> Tensor:
    """Return a register tensor of zeros with the shape, and by default the type, of another."""
    result = make_fragment_like(tensor, dtype)
    result.fill(0)
    return result


def ordered_like(held: Tensor, dtype: DType) -> Tensor:
    """Return new registers in the order of `held`, which was picked to suit vector accesses."""
    layout = held.layout
    offsets = np.sort(np.broadcast_to(layout(np.arange(size(layout))), size(layout)))
    dense = isinstance(layout, Layout) and np.array_equal(offsets, np.arange(size(layout)))
    return make_rmem_tensor(layout if dense else layout.shape, dtype)


def tabulate(like: Tensor, dtype: DType, value_at: Callable[[Any], Expr]) -> Tensor:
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
    """Refuse a copy between different shapes or types."""
    elements.check_same_shape(source, destination)
    check_same_dtype(source, destination)


def check_access(tensor: Tensor, pred: Any) -> None:
    """Check that `pred` suits `tensor`, and the indices that led to it unless none is accessed."""
    if isinstance(pred, Tensor):
        elements.check_same_shape(tensor, pred)
        elements.check_indices(pred)
    if indices_of(tensor):
        elements.check_indices(tensor, any_enabled(pred))


def any_enabled(pred: Any) -> Expr:
    """Return whether a `pred=` argument is true anywhere."""
    found = enabled(pred, 0)
    for index in range(1, size(pred) if isinstance(pred, Tensor) else 1):
        found = build("or", found, enabled(pred, index))
    return found


def enabled(pred: Any, index: Any) -> Expr:
    """Return a `pred=` argument at `index`: None, one bool, or a register tensor of bools."""
    return TRUE if pred is None else condition(element(pred, index))


def element(operand: Any, index: Any) -> Any:
    """Return a register tensor's element at `index`, or a scalar as it is."""
    return element_at(operand, index) if isinstance(operand, Tensor) else operand


def element_at(tensor: Tensor, index: Any) -> Value:
    """Return a snapshot of a register tensor's element."""
    return typed(kernel_trace().read(_registers(tensor, False), _offset(tensor, index)))


def set_element(tensor: Tensor, index: Any, value: Expr) -> None:
    """Set a register tensor's element."""
    kernel_trace().record(Write(_registers(tensor, True), value, _offset(tensor, index)))


def _offset(tensor: Tensor, index: Any) -> Expr:
    return as_index(offset_at(tensor, index))


def _registers(tensor: Tensor, write: bool) -> Registers:
    if not isinstance(tensor.engine, RegisterEngine):
        raise TraceError(f"this needs a tensor in registers, not {tensor}", "Call `.load()` on it.")
    if tensor.bounds:
        raise TraceError(f"{tensor} overhangs its registers", "Divide it by tiles that fit.")
    return tensor.engine.touch(write)


def fragment(tensor: Tensor, first: Any, count: int, write: bool) -> Fragment:
    """Return `count` elements from index `first` on, as an instruction's operand."""
    offsets = tuple(tensor.layout(i) - tensor.layout(0) for i in range(count))
    start = as_expr(offset_at(tensor, first), int32)
    return Fragment(_registers(tensor, write), start, offsets)


def fits_fragments(tensor: Tensor, count: int) -> bool:
    """Return whether each run of `count` elements can be an operand: alike, and in whole words."""
    if not isinstance(tensor.layout, Layout) or not is_static(tensor.offset):
        return False
    total, per_word = size(tensor), min(max(4 // tensor.dtype.bytes, 1), count)
    offsets = np.broadcast_to(tensor.layout(np.arange(total)) + tensor.offset, total)
    runs, words = offsets.reshape(-1, count), offsets.reshape(-1, per_word)
    steps, word_starts = runs - runs[:, :1], words[:, :1] // per_word * per_word
    return bool((steps == steps[:1]).all() and (words == word_starts + np.arange(per_word)).all())


def packed(tensor: Tensor, count: int) -> Tensor:
    """Return `tensor`, or a copy of it, whose runs of `count` elements can be operands."""
    if fits_fragments(tensor, count):
        return tensor
    result = make_fragment_like(tensor)
    result.store(tensor)
    return result
