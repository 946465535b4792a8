"""What rewritten `for` and `while` statements call while they are traced."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from cute_py.dsl.control.loop_variables import PerhapsSet
from cute_py.dsl.control.merge_points import Bindings, Join, Unset
from cute_py.dsl.control.phi import Carrier, Mismatch, make_carrier
from cute_py.dsl.control.ranges import RunTimeRange, has_items, item_at
from cute_py.dsl.control.scopes import FunctionScope, Jump, Scope, Target, end_path
from cute_py.dsl.control.side_effects import Watch
from cute_py.dsl.trace import KernelTrace, in_kernel, kernel_trace
from cute_py.dsl.values import (
    PythonInt,
    as_expr,
    common_type,
    condition,
    operate,
    typed,
    where,
    with_facts,
)
from cute_py.errors import TraceError
from cute_py.ir import TRUE, Expr, Facts, For, Loop, Symbol
from cute_py.layout import ceil_div, known_at_most
from cute_py.tensor import Tensor, int32

MAX_UNROLLED = 1024


class LoopNames(NamedTuple):
    """What the rewriter found out about the names that a loop assigns."""

    assigned: tuple[str, ...]
    live_at_head: tuple[str, ...]
    live_after: tuple[str, ...]
    updated_only: tuple[str, ...]
    """Those that only augmented assignments set, which a tensor takes in place."""
    target: str | None
    has_else: bool


def for_loop(function: FunctionScope, names: tuple[Any, ...], iterable: Any) -> _LoopScope:
    """Return the scope of a `for` statement."""
    items = iter(iterable)
    if function.trace and isinstance(items, RunTimeRange):
        return _RunTimeLoop(function, LoopNames(*names), function.trace, items)
    return _UnrolledLoop(function, LoopNames(*names), items)


def while_loop(function: FunctionScope, names: tuple[Any, ...]) -> _LoopScope:
    """Return the scope of a `while` statement, whose test is rewritten as a `break`."""
    if function.trace:
        return _RunTimeLoop(function, LoopNames(*names), function.trace, None)
    return _UnrolledLoop(function, LoopNames(*names), itertools.repeat(None))


def comprehended(iterable: Iterable[Any]) -> Iterable[Any]:
    """Return what a comprehension goes through, which is unrolled like any loop."""
    if not in_kernel():
        return iterable
    budget, items = kernel_trace().budget, iter(iterable)

    def counted() -> Iterator[Any]:
        start = budget.steps
        for done, item in enumerate(items, 1):
            yield item
            budget.forecast(start, done, items)

    return counted()


def _counter(expr: Expr) -> Any:
    """Return a loop's variable, which `range` would make a Python int."""
    return PythonInt(expr) if expr.dtype.kind == "int" else typed(expr)


class _LoopScope(Scope):
    item: Any
    completed = False
    """Whether the `else` block runs."""
    next_iteration: Target

    def __init__(self, function: FunctionScope, names: LoopNames) -> None:
        super().__init__(function, names.assigned)
        self.names = names
        self.end = Target(function, "loop_end", names.live_after, names.assigned)

    def leave(self, completed: bool = False) -> Jump:
        """Return the jump of a `break` statement, or of a `while` test that fails."""
        self.completed = completed
        return Jump(self.end)

    def skip(self) -> Jump:
        """Return the jump of a `continue` statement."""
        return Jump(self.next_iteration)

    def _refuse_else(self) -> None:
        if self.names.has_else:
            raise TraceError("a loop that ends at run time cannot have an `else`", "Set a flag.")


class _UnrolledLoop(_LoopScope):
    """Python runs the loop, though a run-time condition may leave an iteration or all the rest."""

    def __init__(self, function: FunctionScope, names: LoopNames, items: Iterator[Any]) -> None:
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
        self.next_iteration = Target(self.function, "next", self.names.live_at_head, self.assigned)
        self._recorded = self.function.trace.recorded if self.function.trace else 0
        return True

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> bool:
        if not (error is None or isinstance(error, Jump)):
            if self.function.trace and (self.next_iteration.pending or self.end.pending):
                self.function.trace.abandon(error)
            return False
        frame, target = sys._getframe(1), self.next_iteration
        self._count_iteration()
        falls = error is None or error.target is target
        if error is not None and not falls:
            if not (target.pending or self.end.pending):
                self._running = False
                return error.target is self.end
            end_path(error, frame)
        if target.pending:
            self.rebind(target.close(frame.f_locals if falls else None))
        elif not falls:
            self._running = self._reachable = False
        return True

    def _count_iteration(self) -> None:
        trace = self.function.trace
        self._done += 1
        if trace:
            trace.budget.forecast(self._start, self._done, self._items)
        self._unrolled += bool(trace and trace.recorded > self._recorded)
        if self._unrolled > MAX_UNROLLED:
            raise TraceError(
                f"this loop is unrolled more than {MAX_UNROLLED} times",
                "Use cute.range(...), which stays a loop.",
            )

    def finish(self) -> None:
        """Bring together the paths that leave the loop."""
        self.values = None
        if self.end.pending:
            self._refuse_else()
            self.rebind(self.end.close(sys._getframe(1).f_locals if self._reachable else None))


class _RunTimeLoop(_LoopScope):
    """The body is traced once. Names that one iteration hands to the next live in variables."""

    def __init__(
        self,
        function: FunctionScope,
        names: LoopNames,
        trace: KernelTrace,
        items: RunTimeRange | None,
    ) -> None:
        self._endings = () if items is None else items.endings
        function.cleanups += bool(self._endings)  # which no `return` may skip
        super().__init__(function, names)
        self._refuse_else()
        self._trace, self._items = trace, items
        self._join = self.end.join = Join(trace, "loop_end", names.live_after)
        self._traced = False
        self._carriers: dict[str, Carrier] = {}
        self._fixed: Bindings = {}
        self._is_set: Any = True
        """Whether the loop's own variable has a value after it."""

    def begin(self) -> bool:
        """Open the loop and return True, the first time."""
        self.values = None
        if self._traced:
            return False
        frame, trace, label = sys._getframe(1), self._trace, self._join.label
        self._declare(frame)
        self._watch, self._outer = Watch(frame, self.assigned), trace.body
        self.function.watches[self._watch] = None
        loop: Loop | For = Loop(label, [])
        item = None
        if self._items is not None:
            loop, item = self._counted(self._items)
        trace.record(loop)
        trace.body = loop.body
        trace.loop_starts.append(self._join.start)
        self.rebind(self._load())
        self.item = item() if item else None
        self.next_iteration = Target(self.function, "next", self.names.live_at_head, self.assigned)
        self._traced = True
        return True

    def _declare(self, frame: FrameType) -> None:
        entry = self.function.with_reasons(frame.f_locals, self.names.live_at_head)
        self._start_own_variable(entry)
        for name, value in entry.items():
            if isinstance(value, PerhapsSet):
                value = Unset("the run-time loop that sets it may have no iterations")
            if isinstance(value, Unset):
                reason = f"it is only set inside the run-time loop at {self._join.line}"
                self._fixed[name] = value if value.reason else Unset(reason)
            elif name in self.names.updated_only and isinstance(value, Tensor):
                self._fixed[name] = value
            else:
                self._carriers[name] = make_carrier(name, [value], self._join.start, in_loop=True)
        self._store(entry)

    def _start_own_variable(self, entry: Bindings) -> None:
        """Give the loop's variable a value to be carried, if it has none and is read afterwards."""
        items, target = self._items, self.names.target
        if items is None or target is None or items.function:
            return
        earlier = entry.get(target)
        if isinstance(earlier, PerhapsSet):
            entry[target], self._is_set = earlier.value, earlier.is_set | has_items(items)
        elif isinstance(earlier, Unset):
            self._is_set = has_items(items)
            # With a reason, the name may hold something that could not be carried to here.
            if condition(self._is_set) is TRUE or not earlier.reason:
                dtype = common_type(items.start, items.stop, items.step)
                entry[target] = _counter(as_expr(items.start, dtype))

    def _counted(self, items: RunTimeRange) -> tuple[For, Callable[[], Any]]:
        """Return the loop, and a function that gives the item inside it."""
        start, stop, step = items.start, items.stop, items.step
        rising = known_at_most(1, step)
        if not rising:  # then the loop counts iterations
            self._trace.require(condition(step != 0), "the step of this range is zero")
            # Unsigned bounds in the wrong order must not wrap round.
            distance = operate(max, start, stop) - where(step > 0, start, stop)
            start, stop, step = 0, ceil_div(distance, with_facts(abs(step), Facts(1))), 1
        dtype = common_type(start, stop, step)
        if dtype is int32 and not known_at_most(step, 1):  # the last step may pass the type's end
            dtype = self._trace.integers.counter_type(as_expr(stop, dtype), as_expr(step, dtype))
        first, end, stride = (as_expr(bound, dtype) for bound in (start, stop, step))
        divisor = math.gcd(first.facts.divisor, stride.facts.divisor)
        facts = Facts(first.facts.low, max(end.facts.high - 1, first.facts.low), divisor)
        index = Symbol(self.names.target or "step", dtype, facts)
        loop = For(self._join.label, [], index, first, end, stride, items.unroll)
        if rising:
            return loop, lambda: item_at(items, _counter(index))
        return loop, lambda: item_at(items, items.start + _counter(index) * items.step)

    def _load(self) -> Bindings:
        return self._fixed | {name: carrier.load() for name, carrier in self._carriers.items()}

    def _store(self, values: Mapping[str, Any]) -> None:
        commits = []
        for name, carrier in self._carriers.items():
            try:
                if isinstance(value := values[name], Unset):
                    raise Mismatch(value.reason or "it is deleted")
                commits += carrier.stage(value)
            except Mismatch as mismatch:
                message = f"`{name}` cannot be carried round this run-time loop: {mismatch}"
                raise TraceError(message, line=self._join.line) from None
        for commit in commits:
            commit()

    def _store_on_edges(self, join: Join) -> None:
        for edge in join.edges:
            with self._trace.recording(edge.place):
                self._store(edge.values)

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> bool:
        if not (error is None or isinstance(error, Jump)):
            self._trace.abandon(error)
            return False
        frame, back = sys._getframe(1), self.next_iteration.join
        self._watch.check()
        end_path(error or self.skip(), frame)
        del self.function.watches[self._watch]
        self.next_iteration.retire()
        self.end.retire()
        if back:
            back.enclose()
            self._store_on_edges(back)
        self._trace.body = self._outer
        self._trace.loop_starts.pop()
        return True

    def finish(self) -> None:
        """Give the names their values after the loop."""
        if self._items is not None:
            # A counted loop also ends at its head, where the carried values are.
            self._carriers = {k: v for k, v in self._carriers.items() if k in self.names.live_after}
            self._store_on_edges(self._join)
            self.function.cleanups -= bool(self._endings)
            for ending in self._endings:
                ending()
            values, target = self._load(), self.names.target
            if target and target in self._carriers and condition(self._is_set) is not TRUE:
                values[target] = PerhapsSet(values[target], self._is_set)
            self.rebind(values)
        elif self._join.edges:
            self.rebind(self._join.merge())
        else:
            raise Jump(None)
