"""`cute.breakpoint`: records the caller's variables, and gives them one thread's values later."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from cute_py import ir
from cute_py.atoms import Breakpoint, StoppedThread, breakpoint_at
from cute_py.dsl import pytree
from cute_py.dsl.frames import SUPPORT
from cute_py.dsl.memory.global_shared import MemoryEngine
from cute_py.dsl.memory.registers import RegisterEngine
from cute_py.dsl.sync.mbarrier import Mbarrier, Mbarriers
from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import Value, condition
from cute_py.dsl.variables import Var
from cute_py.errors import CuteError, TraceError
from cute_py.layout import Layout, depth, product_each, size
from cute_py.tensor import Bool, Tensor, in_bounds_at, int32, uint8, view

_DEEPEST = 8  # of lists in lists, which may hold themselves
_MOST_GATHERED = 1 << 22
_ZERO = ir.Const(0, int32)
_SHOWN_WHOLE = (Tensor, Mbarrier, Mbarriers)
_Place = int | tuple[int, ...] | None


def breakpoint(*, block: _Place = None, thread: _Place = None, when: Bool = True) -> None:
    """In the simulator, stop in pdb with one thread's values. On a GPU, do nothing.

    `block` and `thread` are numbers or coordinates, and `when` a run-time condition. The first
    thread that fits them stops, now and whenever it comes back here with `when` true.
    Python's own `breakpoint()` stops while the kernel is traced, before it has any values.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def halve(x):
    ...     value = x[cute.thread_idx().x]
    ...     cute.breakpoint(when=value % 2 == 1)  # these values are even, so it never stops
    ...     x[cute.thread_idx().x] = value // 2
    >>> halve.launch(np.array([2, 4]), grid=1, block=2)
    """
    trace = kernel_trace("cute.breakpoint")
    frame = sys._getframe(1)
    code = frame.f_code
    number = None if thread is None else _thread_number(thread, trace.kernel.block)
    guard = condition(when)
    if block is not None:
        _integers(block, "block")
    operands = _Watched()
    names = [x for x in frame.f_locals if x.isidentifier() and not x.startswith(SUPPORT)]
    variables = {name: _mapped(frame.f_locals[name], operands.watch) for name in names}

    def values_of(stopped: StoppedThread) -> dict[str, object]:
        convert = functools.partial(operands.value_of, stopped)
        values = {name: _mapped(value, convert) for name, value in variables.items()}
        stopped.enter_context(_Prompt(trace, stopped).activated())
        return values

    stop = Breakpoint(block, number, code.co_name, code.co_firstlineno, frame.f_globals, values_of)
    call = ir.Call(breakpoint_at(stop), {}, None if guard is ir.TRUE else guard)
    trace.record(call)
    # Late, so that looking at a variable does not count as a use while control flow is traced.
    trace.finishers.append(lambda: operands.attach(call, trace.kernel))


class _Prompt(KernelTrace):
    """Lets `cute.thread_idx()` and its like answer at the prompt, with numbers."""

    def __init__(self, trace: KernelTrace, stopped: StoppedThread) -> None:
        super().__init__(dataclasses.replace(trace.kernel, body=[], shared=[]), trace)
        specials = stopped.specials().items()
        self.singletons = {name: ir.Const(value, self.index_type) for name, value in specials}

    def record(self, statement: ir.Statement) -> NoReturn:
        raise TraceError("a breakpoint can look at a thread, but cannot run instructions in it")


def _integers(value: object, role: str) -> tuple[int, ...]:
    parts = tuple(value) if isinstance(value, tuple) else (value,)
    are_integers = all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in parts)
    if not are_integers or not 1 <= len(parts) <= 3:
        raise TraceError(
            f"`{role}` is a static number or coordinate, not {value!r}",
            "For a run-time choice, pass a condition as `when`.",
        )
    return tuple(map(int, parts))


def _thread_number(thread: _Place, shape: tuple[int, int, int]) -> int:
    coord = _integers(thread, "thread")
    extents = shape[: len(coord)] if len(coord) > 1 else (size(shape),)
    if not all(-n <= x < n for x, n in zip(coord, extents, strict=True)):
        raise TraceError(f"a block of {shape} has no thread {thread}")
    return int(np.ravel_multi_index(coord, extents, mode="wrap", order="F"))


def _mapped(value: object, convert: Callable[[object], object], level: int = 0) -> object:
    """Return a copy of `value`, with `convert` applied to its scalars, tensors and barriers."""

    def leaf(part: object) -> object:
        if isinstance(part, (Value, Var, *_SHOWN_WHOLE)):
            return convert(part)
        if type(part) is list and level < _DEEPEST:
            return [_mapped(item, convert, level + 1) for item in part]
        if type(part) is dict and level < _DEEPEST:
            return {key: _mapped(item, convert, level + 1) for key, item in part.items()}
        return part

    try:
        return pytree.map_leaves(value, leaf, whole=_SHOWN_WHOLE)
    except _Unavailable as reason:
        return reason
    except CuteError as error:  # such as a layout whose extent is negative in this thread
        return _Unavailable(error.problem)


class _Unavailable(Exception):
    """Stands for a value that cannot be shown."""

    def __repr__(self) -> str:
        return f"<not available: {self}>"


class _Description(str):
    """Words that pdb shows without quotes."""

    def __repr__(self) -> str:
        return f"<{self}>"


class _Watched:
    """The expressions, registers and buffers that a breakpoint looks at."""

    def __init__(self) -> None:
        self._parts: list[object] = []
        self._names: dict[Hashable, str] = {}

    def watch(self, value: object) -> object:
        self._parts += pytree.IMMUTABLES.leaves(value)
        return value

    def attach(self, call: ir.Call, kernel: ir.Kernel) -> None:
        """Give `call` an operand for each watched part that exists where it stands."""
        symbols = _symbols_at(call, kernel.body, set())
        if symbols is None:  # this was a trial of a loop's body
            return
        known = {*symbols, *kernel.parameters, *kernel.shared}

        def add(key: Hashable, operand: ir.Operand) -> None:
            call.operands[self._names.setdefault(key, f"v{len(self._names)}")] = operand

        def add_memory(buffer: ir.Buffer) -> None:
            if buffer in known:
                add(("memory", buffer), ir.Address(buffer, uint8, _ZERO))

        def add_expr(expr: ir.Expr) -> None:
            nodes = ir.subexpressions(expr, set())
            parts = (x for x in nodes if isinstance(x, ir.Symbol | ir.Input))
            if all(part in known or isinstance(part, ir.Special) for part in parts):
                add(expr, expr)

        for part in self._parts:
            if isinstance(part, Value):
                add_expr(part.expr)
            elif isinstance(part, Var | RegisterEngine):
                add(part.registers, ir.Fragment(part.registers, _ZERO, (0,)))
            elif isinstance(part, MemoryEngine):
                selectors = _selectors(part)
                for buffer in selectors:
                    add_memory(buffer)
                for expr in (*part.expressions(), *selectors.values()):
                    add_expr(expr)
            elif isinstance(part, ir.SharedBuffer):
                add_memory(part)

    def value_of(self, stopped: StoppedThread, leaf: object) -> Any:
        """Return a number for a scalar, an array for a tensor, and the state of an mbarrier."""
        if isinstance(leaf, Mbarriers):
            return [self.value_of(stopped, Mbarrier(leaf.buffer, i)) for i in range(len(leaf))]
        if isinstance(leaf, Mbarrier):
            index = self.value_of(stopped, leaf.index)
            if not 0 <= index < len(Mbarriers(leaf.buffer)):
                raise _Unavailable(f"its array has no mbarrier {index}")
            return _Description(stopped.barrier(self._name(("memory", leaf.buffer)), index))
        if isinstance(leaf, Value):
            return stopped.number(self._name(leaf.expr))
        if isinstance(leaf, Var):
            return stopped.registers(self._name(leaf.registers)).item()
        if not isinstance(leaf, Tensor):
            return leaf
        engine = leaf.engine
        parts = (leaf.layout, leaf.offset, leaf.bounds)
        tensor = view(engine, *pytree.map_leaves(parts, lambda x: self.value_of(stopped, x)))
        if isinstance(engine, RegisterEngine):
            held = stopped.registers(self._name(engine.registers))
            return _as_array(tensor, held.view(np.uint8), 0)
        if isinstance(engine, MemoryEngine):
            rank = None if engine.rank is None else stopped.number(self._name(engine.rank))
            memory = self._name(("memory", self._buffer_of(stopped, engine)))
            return _as_array(tensor, *stopped.memory(memory, rank))
        return tensor

    def _buffer_of(self, stopped: StoppedThread, engine: MemoryEngine) -> ir.Buffer:
        if not isinstance(engine.buffer, ir.Choice):
            return engine.buffer
        by_value = {stopped.number(self._name(v)): x for x, v in _selectors(engine).items()}
        return by_value[stopped.number(self._name(engine.buffer.selector))]

    def _name(self, key: Hashable) -> str:
        if key not in self._names:
            raise _Unavailable("it belongs to a branch, loop or function that has ended")
        return self._names[key]


def _selectors(engine: MemoryEngine) -> dict[ir.Buffer, ir.Expr]:
    """Return the buffers that `engine` may point into, each with the value that picks it."""
    buffer = engine.buffer
    return buffer.options.selectors() if isinstance(buffer, ir.Choice) else {buffer: _ZERO}


def _symbols_at(
    target: ir.Call, body: list[ir.Statement], known: set[ir.Symbol]
) -> set[ir.Symbol] | None:
    """Return the symbols in scope at `target`, if it lies in `body`. This adds to `known`."""
    for statement in body:
        if statement is target:
            return known
        index = {statement.index} if isinstance(statement, ir.For | ir.ForEach) else set()
        for nested in statement.bodies:
            scope = known if isinstance(statement, ir.Group) else known | index
            if (found := _symbols_at(target, nested, scope)) is not None:
                return found
        known.update(statement.results())
    return None


def _as_array(tensor: Tensor, data: np.ndarray, origin: int) -> np.ndarray:
    """Return the elements with an axis for each mode, masked where they overhang."""
    dtype = tensor.dtype
    layout = tensor.layout
    origin += dtype.bytes_of(int(tensor.offset))
    array = None
    if isinstance(layout, Layout) and depth(layout) == 1 and not tensor.bounds:
        strides = [stride * dtype.numpy.itemsize for stride in layout.stride]
        with contextlib.suppress(ValueError, TypeError):  # it reaches outside the memory
            array = np.ndarray(layout.shape, dtype.numpy, data, origin, strides)
            array.flags.writeable = False
    if array is None:
        array = _gathered(tensor, data, origin)
    is_foreign = dtype.is_float and not issubclass(dtype.numpy.type, np.floating)
    return array.astype(np.float32) if is_foreign else array


def _gathered(tensor: Tensor, data: np.ndarray, origin: int) -> np.ndarray:
    if size(tensor) > _MOST_GATHERED:
        raise _Unavailable(f"it has {size(tensor)} elements; name a slice of it in the kernel")
    dtype = tensor.dtype
    index = np.arange(size(tensor))
    skipped, start = divmod(origin, dtype.numpy.itemsize)
    count = dtype.count_in(max(len(data) - start, 0))
    elements = data[start : start + dtype.bytes_of(count)].view(dtype.numpy)
    places = np.broadcast_to(tensor.layout(index) + skipped, index.shape)
    present = (places >= 0) & (places < count) & in_bounds_at(tensor.bounds, index)
    values = np.zeros(len(index), dtype.numpy)
    values[present] = elements[places[present]]
    array = values if present.all() else np.ma.masked_array(values, ~present)
    return array.reshape(product_each(tensor.shape), order="F")
