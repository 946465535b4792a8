"""What rewritten `if` statements call while they are traced."""

from __future__ import annotations

import sys
from typing import Any

from cute_py.dsl.control.expressions import truth
from cute_py.dsl.control.merge_points import Join
from cute_py.dsl.control.scopes import FunctionScope, Jump, Scope, end_path
from cute_py.dsl.control.side_effects import Watch
from cute_py.dsl.values import condition, is_undecided
from cute_py.ir import Const, Exit, If, Statement

_MOST_NESTED_ARMS = 16


class Branch(Scope):
    """An `if` statement with its `elif` and `else` arms."""

    def __init__(
        self, function: FunctionScope, assigned: tuple[str, ...], live: tuple[str, ...], jumps: bool
    ) -> None:
        super().__init__(function, assigned)
        self.open = True
        """Whether a later arm may still run."""
        self._live = live
        self._is_self_contained = not (live or jumps)
        self._join: Join | None = None
        self._watch: Watch
        self._nested: list[list[Statement]] = []
        self._is_block = False

    def test(self, value: Any) -> bool:
        """Return whether to trace the arm with this condition."""
        trace = self.function.trace
        if self._join is not None:  # this test only runs if the earlier ones fail
            self._watch.check()
        value = truth(value)
        # An arm that never runs need only be traced if it has a say in the types after it.
        is_settled = self._is_self_contained and isinstance(condition(value), Const)
        if trace is None or is_settled or not is_undecided(value):
            self.open = not value
            return not self.open
        frame = sys._getframe(1)
        if self._join is None:
            self._join, self._outer = Join(trace, "branch", self._live), trace.body
        self._entry = self.function.with_reasons(frame.f_locals, self.assigned)
        self._watch = Watch(frame, self.assigned)
        self._statement = If(condition(value), [], [])
        trace.record(self._statement)
        trace.body = self._statement.then
        return True

    def __enter__(self) -> Any:
        if self._join is not None:
            self.function.watches[self._watch] = None
        return super().__enter__()

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> bool:
        if self._join is None:
            return False
        if not (error is None or isinstance(error, Jump)):
            self._join.trace.abandon(error)
            return False
        frame = sys._getframe(1)
        self._watch.check()
        del self.function.watches[self._watch]
        if error is None:
            self._join.arrive(self.function.with_reasons(frame.f_locals, self._live))
        else:
            end_path(error, frame)
        if self.open:
            self._make_room(self._join)
        self.rebind(self._entry)
        return True

    def _make_room(self, join: Join) -> None:
        """Go to where the next arm belongs. A long chain is cut up, to keep it shallow."""
        self._nested.append(self._statement.then)
        join.trace.body = self._statement.otherwise
        if len(self._nested) == _MOST_NESTED_ARMS:
            for arm in self._nested:
                arm.append(Exit(join.label, line=join.line))
            join.trace.body, self._nested, self._is_block = self._outer, [], True

    def finish(self) -> None:
        """Bring the arms together."""
        self.values = None
        if self._join is None:
            return
        if self.open:
            self._join.arrive(self.function.with_reasons(sys._getframe(1).f_locals, self._live))
        self._join.trace.body = self._outer
        if self._is_block:
            self._join.enclose()
        if not self._join.edges:
            raise Jump(None)
        self.rebind(self._join.merge())
