"""What rewritten `if` and `assert` statements call while they are traced."""

import sys
from collections.abc import Callable
from typing import NamedTuple, Self

from cute_py.dsl.control.expressions import truth
from cute_py.dsl.control.phi import MergePoint
from cute_py.dsl.control.scopes import FunctionScope, Jump, Names, StatementScope, end_path
from cute_py.dsl.control.side_effects import SideEffectCheck, run_conditionally
from cute_py.dsl.trace import KernelTrace
from cute_py.dsl.values import Value, condition, is_undecided
from cute_py.errors import TraceError
from cute_py.ir import FALSE, TRUE, Assert, Const, Exit, If, Statement, build
from cute_py.tensor import Bool

_MOST_NESTED_ARMS = 16


class IfScope(StatementScope):
    """An `if` statement with its `elif` and `else` arms."""

    def __init__(self, function: FunctionScope, assigned: Names, live: Names, jumps: bool) -> None:
        super().__init__(function, assigned)
        self.open = True
        """Whether a later arm may still run."""
        self._live = live
        self._is_self_contained = not (live or jumps)
        self._merge: MergePoint | None = None
        """None until a test is left to run time."""
        self._check: SideEffectCheck
        self._nested: list[list[Statement]] = []
        self._is_block = False

    def test(self, value: object) -> bool:
        """Return whether to trace the arm with this condition."""
        trace = self.function.trace
        if self._merge is not None:  # this test only runs if the earlier ones fail
            self._check.verify()
        value = truth(value)
        # An arm that never runs need only be traced if it affects the types after it.
        is_settled = self._is_self_contained and isinstance(condition(value), Const)
        if trace is None or is_settled or not is_undecided(value):
            self.open = not value
            return not self.open
        frame = sys._getframe(1)
        if self._merge is None:
            self._merge = MergePoint(trace, "branch", self._live)
            self._outer = trace.body
        self._entry = self.function.bindings(frame.f_locals, self.assigned)
        self._check = SideEffectCheck(frame, self.assigned)
        self._statement = If(condition(value), [], [])
        trace.record(self._statement)
        trace.body = self._statement.then
        return True

    def __enter__(self) -> Self:
        if self._merge is not None:
            self.function.checks.append(self._check)
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._merge is None:
            return False
        if not (error is None or isinstance(error, Jump)):
            self._merge.trace.abandon(error)
            return False
        frame = sys._getframe(1)
        self._check.verify()
        self.function.checks.remove(self._check)
        if error is None:
            self._merge.fall_through(self.function.bindings(frame.f_locals, self._live))
        else:
            end_path(error, frame)
        if self.open:
            self._open_next_arm(self._merge)
        self.rebind(self._entry)
        return True

    def _open_next_arm(self, merge: MergePoint) -> None:
        """Record into the `else` body. A long chain is cut up with jumps, to keep it shallow."""
        self._nested.append(self._statement.then)
        merge.trace.body = self._statement.otherwise
        if len(self._nested) == _MOST_NESTED_ARMS:
            for arm in self._nested:
                arm.append(Exit(merge.label, line=merge.line))
            merge.trace.body = self._outer
            self._nested = []
            self._is_block = True

    def finish(self) -> None:
        """Merge the arms."""
        self.values = None
        merge = self._merge
        if merge is None:
            return
        if self.open:
            merge.fall_through(self.function.bindings(sys._getframe(1).f_locals, self._live))
        merge.trace.body = self._outer
        if self._is_block:
            merge.enclose()
        if not merge.edges:
            raise Jump(None)
        self.rebind(merge.merge())


class MessageField(NamedTuple):
    """In an assertion's message: a `{value:format}` of an f-string, or any other expression."""

    value: object
    source: str
    conversion: str
    format: str


Message = Callable[[], tuple[str | MessageField, ...]]


def assertion(function: FunctionScope, value: object, source: str, message: Message) -> Bool:
    """Record an assertion that has to wait for the kernel to run. Return what Python asserts."""
    whole = getattr(type(value), "__asserted__", None)  # a tile holds if all its elements do
    test = truth(whole(value) if whole else value)
    trace = function.trace
    if trace is None:
        return test
    if is_undecided(test) and condition(test) is not TRUE:
        with trace.only_if(build("invert", condition(test))):
            _record_failure(trace, source, message)
        return True
    is_conditional = function.open_targets or function.checks
    if source in ("False", "0") and is_conditional:
        _record_failure(trace, source, message)
        raise Jump(None)
    return test


def _record_failure(trace: KernelTrace, source: str, message: Message) -> None:
    if trace.handlers:
        raise TraceError(
            "an `assert` that fails at run time stops the kernel, so no `except` can catch it",
            "Move it out of the `try`, or use an `if`.",
        )
    template = text = ""
    values = []
    for part in run_conditionally(message):
        if isinstance(part, MessageField):
            placeholder = f"{{{part.conversion}:{part.format}}}"
            if isinstance(part.value, Value):
                template += placeholder
                text += f"{{{part.source}}}"
                values.append(part.value.expr)
                continue
            part = placeholder.format(part.value)
        template += _escaped(part)
        text += part
    template = f"assertion failed: {template or _escaped(source)}"
    trace.record(Assert(FALSE, template, tuple(values), text=text or source))


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
