"""Run-time ranges, and what rewritten `for` and `while` statements call while they are traced."""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, Self, TypeVar, cast

from cute_py.dsl.control.phi import (
    Bindings,
    MaybeUndefined,
    MergePoint,
    Phi,
    Undefined,
    make_phi,
    store_all,
)
from cute_py.dsl.control.scopes import FunctionScope, Jump, JumpTarget, StatementScope, end_path
from cute_py.dsl.control.side_effects import SideEffectCheck
from cute_py.dsl.promotion import common_type
from cute_py.dsl.trace import TraceAgain, in_kernel, kernel_trace
from cute_py.dsl.values import (
    PythonInt,
    Value,
    as_expr,
    as_index,
    condition,
    is_scalar,
    operate,
    typed,
    where,
    with_facts,
)
from cute_py.errors import TraceError
from cute_py.ir import TRUE, Expr, Facts, For, Loop, Symbol
from cute_py.layout import Int, ceil_div, known_at_most
from cute_py.tensor import Bool, Tensor, int32

if TYPE_CHECKING:
    import typing_extensions

    _Item = typing_extensions.TypeVar("_Item", covariant=True, default=Any)
else:
    _Item = TypeVar("_Item", covariant=True)
_Mapped = TypeVar("_Mapped")
MAX_UNROLLED = 1024


class RunTimeRange(Generic[_Item]):
    """Like `range`, but in a kernel `for` makes it a loop instead of unrolling it.

    The bounds may be run-time values. `unroll` asks the compiler to unroll that many iterations.
    An object whose `__iter__` returns a `RunTimeRange` is looped over in the same way.
    """

    def __init__(self: RunTimeRange[Int], *bounds: Int, unroll: int | None = None) -> None:
        if not 1 <= len(bounds) <= 3:
            raise TraceError(
                f"a range takes (stop) or (start, stop, step), not {len(bounds)} values"
            )
        if unroll is not None and (not isinstance(unroll, int) or unroll < 1):
            raise TraceError(f"`unroll` is a positive Python int, not {unroll!r}")
        for bound in bounds:
            as_index(bound, "a bound of a range")
        bounds = tuple(map(_widened, bounds))
        self.start = bounds[0] if len(bounds) > 1 else 0
        self.stop = bounds[1] if len(bounds) > 1 else bounds[0]
        self.step = bounds[2] if len(bounds) > 2 else 1
        if isinstance(self.step, int) and self.step == 0:
            raise TraceError("the step of a range must not be zero")
        self.unroll = unroll
        self.function: Callable[[Int], _Item] | None = None
        self.endings: tuple[Callable[[], None], ...] = ()
        self._is_iterator = False
        self._on_host: Iterator[int] | None = None

    def map(self, function: Callable[[_Item], _Mapped]) -> RunTimeRange[_Mapped]:
        """Return the loop over `function` of each item."""
        bounds = self.start, self.stop, self.step
        result: RunTimeRange[Any] = RunTimeRange(*bounds, unroll=self.unroll)
        result.function = lambda index: function(item_at(self, index))
        result.endings = self.endings
        return result

    def then(self, finish: Callable[[], None]) -> Self:
        """Return the loop that calls `finish` at its end, after a `break` too."""
        kernel_trace("a range's `then`")
        result = copy.copy(self)
        result.endings += (finish,)
        return result

    def __iter__(self) -> Self:
        if self._is_iterator:
            if in_kernel():
                raise _not_a_for_statement()
            return self
        iterator = copy.copy(self)  # loops over one range may nest
        iterator._is_iterator = True
        return iterator

    def __bool__(self) -> bool:
        return bool(has_items(self))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, RunTimeRange | range):
            raise TraceError("run-time ranges cannot be compared", "Compare their bounds.")
        return NotImplemented

    __hash__ = object.__hash__

    def __reversed__(self) -> NoReturn:
        raise TraceError("a run-time range cannot be reversed", "Give it a negative step.")

    def __next__(self) -> _Item:
        if in_kernel():
            raise _not_a_for_statement()
        self._on_host = self._on_host or iter(range(self.start, self.stop, self.step))
        return item_at(self, next(self._on_host))


def item_at(items: RunTimeRange[_Item], index: Int) -> _Item:
    return items.function(index) if items.function else cast(_Item, index)


def has_items(items: RunTimeRange) -> Bool:
    """Return whether the loop runs at all, as a bool that may be traced."""
    return where(items.step > 0, items.start < items.stop, items.start > items.stop)


def loop_depth() -> int:
    """Return how many run-time loops are round the code that is being traced."""
    return len(kernel_trace("cute.loop_depth").loop_starts)


def _not_a_for_statement() -> TraceError:
    return TraceError(
        "only a `for` statement can go through a run-time range",
        "Loop over it directly, in a function that has @cute.jit or @cute.kernel and whose "
        "source is at hand.",
    )


def _widened(bound: Int) -> Int:
    """Return a bound in a type with room for the counter's step past the end."""
    return bound.to(int32) if isinstance(bound, Value) and bound.dtype.bits < 32 else bound


class LoopNames(NamedTuple):
    """What the rewriter found out about the names that a loop assigns."""

    assigned: tuple[str, ...]
    live_at_head: tuple[str, ...]
    live_after: tuple[str, ...]
    updated_only: tuple[str, ...]
    """Those that only augmented assignments set, which a tensor takes in place."""
    target: str | None
    has_else: bool


def for_loop(function: FunctionScope, names: LoopNames, iterable: Iterable[object]) -> _LoopScope:
    items = iter(iterable)
    if function.trace and isinstance(items, RunTimeRange):
        return _RunTimeLoop(function, names, items)
    return _UnrolledLoop(function, names, items)


def while_loop(function: FunctionScope, names: LoopNames) -> _LoopScope:
    """Return the scope of a `while` statement, whose test is rewritten as a `break`."""
    if function.trace:
        return _RunTimeLoop(function, names, None)
    return _UnrolledLoop(function, names, itertools.repeat(None))


def _counter(expr: Expr) -> Int:
    """Return a loop's induction variable, which `range` would make a Python int."""
    return PythonInt(expr) if expr.dtype.kind == "int" else typed(expr)


class _LoopScope(StatementScope):
    item: object = None
    completed = False
    """Whether the `else` block runs."""
    next_iteration: JumpTarget

    def __init__(self, function: FunctionScope, names: LoopNames) -> None:
        super().__init__(function, names.assigned)
        self.names = names
        self.end = JumpTarget(function, "loop_end", names.live_after, names.assigned)

    def leave(self, completed: bool = False) -> Jump:
        """Return the jump of a `break` statement, or of a `while` test that fails."""
        self.completed = completed
        return Jump(self.end)

    def skip(self) -> Jump:
        """Return the jump of a `continue` statement."""
        return Jump(self.next_iteration)

    def _start_iteration(self) -> None:
        live = self.names.live_at_head
        self.next_iteration = JumpTarget(self.function, "next", live, self.assigned)

    def _refuse_else(self) -> None:
        if self.names.has_else:
            raise TraceError("a loop that ends at run time cannot have an `else`", "Set a flag.")


class _UnrolledLoop(_LoopScope):
    """Python runs the loop, though a run-time condition may leave an iteration or all the rest."""

    def __init__(self, function: FunctionScope, names: LoopNames, items: Iterator[object]) -> None:
        super().__init__(function, names)
        self._items = items
        self._running = self._reachable = True
        self._unrolled = self._done = 0
        self._start = function.trace.budget.steps if function.trace else 0

    def begin(self) -> bool:
        """Return whether there is another iteration to trace."""
        self.values = None
        if not self._running:
            return False
        try:
            self.item = next(self._items)
        except StopIteration:
            self.completed = True
            return False
        self._start_iteration()
        self._carried = self._updatable(sys._getframe(1))
        self._recorded = self.function.trace.recorded if self.function.trace else 0
        return True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not (error is None or isinstance(error, Jump)):
            if self.function.trace and (self.next_iteration.pending or self.end.pending):
                self.function.trace.abandon(error)
            return False
        frame = sys._getframe(1)
        target = self.next_iteration
        self._count_iteration()
        for name, old in self._carried.items():
            old.__updated__(frame.f_locals.get(name))
        falls_through = error is None or error.target is target
        if error is not None and not falls_through:
            if not (target.pending or self.end.pending):
                self._running = False
                return error.target is self.end
            end_path(error, frame)
        if target.pending:
            self.rebind(target.close(frame.f_locals if falls_through else None))
        elif not falls_through:
            self._running = self._reachable = False
        return True

    def _updatable(self, frame: FrameType) -> dict[str, Any]:
        """Return the loop-carried values that ask to be told what each iteration makes of them."""
        values = frame.f_locals if self.function.trace else {}
        carried = ((name, values.get(name)) for name in self.names.live_at_head)
        return {name: x for name, x in carried if hasattr(type(x), "__updated__")}

    def _count_iteration(self) -> None:
        trace = self.function.trace
        self._done += 1
        if trace:
            trace.budget.forecast(self._start, self._done, self._items)
            if trace.recorded > self._recorded:  # an iteration of Python alone does not count
                self._unrolled += 1
        if self._unrolled > MAX_UNROLLED:
            raise TraceError(
                f"this loop is unrolled more than {MAX_UNROLLED} times",
                "Use cute.range(...), which stays a loop.",
            )

    def finish(self) -> None:
        """Merge the paths that leave the loop."""
        self.values = None
        if self.end.pending:
            self._refuse_else()
            self.rebind(self.end.close(sys._getframe(1).f_locals if self._reachable else None))


class _RunTimeLoop(_LoopScope):
    """The body is traced once, and each loop-carried value has a phi."""

    def __init__(
        self, function: FunctionScope, names: LoopNames, items: RunTimeRange | None
    ) -> None:
        self._endings = () if items is None else items.endings
        self._cleanups = 1 if self._endings else 0  # no `return` may skip the endings
        function.cleanups += self._cleanups
        super().__init__(function, names)
        self._refuse_else()
        self._trace = kernel_trace()
        self._items = items
        self._merge = self.end.merge = MergePoint(self._trace, "loop_end", names.live_after)
        self._traced = False
        self._phis: dict[str, Phi] = {}
        self._invariant: Bindings = {}
        self._numbers: set[str] = set()
        """The names that enter the loop as numbers."""
        self._is_defined: Bool = True
        """Whether the loop's own variable has a value after it."""

    def begin(self) -> bool:
        """Open the loop and return True, the first time."""
        self.values = None
        if self._traced:
            return False
        frame = sys._getframe(1)
        trace = self._trace
        self._declare(frame)
        self._outer = trace.body
        self._check = SideEffectCheck(frame, self.assigned)
        self.function.checks.append(self._check)
        items = self._items
        loop = Loop(self._merge.label, []) if items is None else self._counted(items)
        trace.record(loop)
        trace.body = loop.body
        trace.loop_starts.append(self._merge.start)
        self.rebind(self._load())
        if items is not None and isinstance(loop, For):
            index = _counter(loop.index)
            is_rising = known_at_most(1, items.step)
            self.item = item_at(items, index if is_rising else items.start + index * items.step)
        self._start_iteration()
        self._traced = True
        return True

    def _declare(self, frame: FrameType) -> None:
        entry = self.function.bindings(frame.f_locals, self.names.live_at_head)
        self._initialise_target(entry)
        for name, value in entry.items():
            if is_scalar(value) and (widen := self._trace.widened.get((self._merge.line, name))):
                entry[name] = value = widen(value)
            if is_scalar(value):
                self._numbers.add(name)
            if isinstance(value, MaybeUndefined):
                value = Undefined("the run-time loop that sets it may have no iterations")
            if isinstance(value, Undefined):
                reason = f"it is only set inside the run-time loop at {self._merge.line}"
                self._invariant[name] = value if value.reason else Undefined(reason)
            elif name in self.names.updated_only and isinstance(value, Tensor):
                self._invariant[name] = value
            else:
                self._phis[name] = make_phi(name, [value], self._merge.start, in_loop=True)
        self._store(entry)

    def _initialise_target(self, entry: Bindings) -> None:
        """Give the loop's variable an initial value, if it has none and is read afterwards."""
        items = self._items
        target = self.names.target
        if items is None or target is None or items.function:
            return
        earlier = entry.get(target)
        if isinstance(earlier, MaybeUndefined):
            entry[target] = earlier.value
            self._is_defined = earlier.is_defined | has_items(items)
        elif isinstance(earlier, Undefined):
            self._is_defined = has_items(items)
            # With a reason, the name may hold something that could not be carried to here.
            if condition(self._is_defined) is TRUE or not earlier.reason:
                dtype = common_type(items.start, items.stop, items.step)
                entry[target] = _counter(as_expr(items.start, dtype))

    def _counted(self, items: RunTimeRange) -> For:
        start, stop, step = items.start, items.stop, items.step
        if not known_at_most(1, step):  # then the loop counts iterations
            self._trace.require(condition(step != 0), "the step of this range is zero")
            # Unsigned bounds in the wrong order must not wrap round.
            distance = operate(max, start, stop) - where(step > 0, start, stop)
            trip_count = ceil_div(distance, with_facts(abs(step), Facts(1)))
            start, stop, step = 0, trip_count, 1
        dtype = common_type(start, stop, step)
        if dtype is int32 and not known_at_most(step, 1):  # the last step may pass the type's end
            dtype = self._trace.integers.counter_type(as_expr(stop, dtype), as_expr(step, dtype))
        first, end, stride = (as_expr(bound, dtype) for bound in (start, stop, step))
        divisor = math.gcd(first.facts.divisor, stride.facts.divisor)
        facts = Facts(first.facts.low, max(end.facts.high - 1, first.facts.low), divisor)
        index = Symbol(self.names.target or "step", dtype, facts)
        return For(self._merge.label, [], index, first, end, stride, items.unroll)

    def _load(self) -> Bindings:
        return self._invariant | {name: phi.load() for name, phi in self._phis.items()}

    def _store(self, bindings: Mapping[str, object]) -> None:
        grown = {
            (self._merge.line, name): widener()
            for name in self._numbers & self._phis.keys()
            if (widener := getattr(bindings[name], "__widener__", None))
        }
        if grown.keys() - self._trace.widened.keys():
            self._trace.widened.update(grown.items())
            raise TraceAgain
        for name, reason in store_all(self._phis, bindings).items():
            message = f"`{name}` cannot be carried round this run-time loop: {reason}"
            raise TraceError(message, line=self._merge.line)

    def _store_on_edges(self, merge: MergePoint) -> None:
        for values, place in merge.edges:
            with self._trace.recording(place):
                self._store(values)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not (error is None or isinstance(error, Jump)):
            self._trace.abandon(error)
            return False
        back_edge = self.next_iteration.merge
        self._check.verify()
        end_path(error or self.skip(), sys._getframe(1))
        self.function.checks.remove(self._check)
        self.next_iteration.retire()
        self.end.retire()
        if back_edge:
            back_edge.enclose()
            self._store_on_edges(back_edge)
        self._trace.body = self._outer
        self._trace.loop_starts.pop()
        return True

    def finish(self) -> None:
        """Give the names their values after the loop."""
        if self._items is not None:
            # A counted loop also ends at its head, where the phis hold the values.
            self._phis = {k: v for k, v in self._phis.items() if k in self.names.live_after}
            self._store_on_edges(self._merge)
            self.function.cleanups -= self._cleanups
            for ending in self._endings:
                ending()
            after = self._load()
            target = self.names.target
            if target and target in self._phis and condition(self._is_defined) is not TRUE:
                after[target] = MaybeUndefined(after[target], self._is_defined)
            self.rebind(after)
        elif self._merge.edges:
            self.rebind(self._merge.merge())
        else:
            raise Jump(None)
