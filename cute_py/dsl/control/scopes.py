"""What rewritten functions, jumps, and `with` and `try` blocks call while they are traced."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from types import FrameType, TracebackType
from typing import Any

from cute_py.dsl.caught_errors import is_refusal
from cute_py.dsl.control.merge_points import Bindings, Join, Unset
from cute_py.dsl.control.side_effects import Watch, start_epoch
from cute_py.dsl.frames import raise_statement
from cute_py.dsl.state.trace_rules import is_instrumented
from cute_py.dsl.trace import KernelTrace, active
from cute_py.errors import CuteError, SourceLine, TraceError

RESULT = "result"


class Jump(BaseException):
    """Abandons the Python path for `target`. With none, the path has already ended."""

    def __init__(self, target: Target | None, value: Any = None) -> None:
        self.target, self.value = target, value


class Target:
    """Where a `break`, `continue` or `return` goes."""

    def __init__(
        self,
        function: FunctionScope,
        label: str,
        live: tuple[str, ...],
        assigned: tuple[str, ...] = (),
    ) -> None:
        self.function, self.assigned = function, assigned
        self.cleanups = function.cleanups
        self.join = Join(function.trace, label, live) if function.trace else None
        self.watch: Watch | None = None

    @property
    def pending(self) -> bool:
        """Whether some run-time path has jumped here."""
        return bool(self.join and self.join.edges)

    def record(self, values: Mapping[str, Any]) -> None:
        """Record a jump that only some threads or iterations take."""
        if self.function.cleanups > self.cleanups:
            raise TraceError(
                "a jump under a run-time condition cannot leave a `with` or `try` block, nor can "
                "`return` leave a loop that has work to finish",
                "Put the rest of the block under the opposite condition, or `break` the loop.",
            )
        if self.join:
            self.function.open_targets.add(self)
            self.join.jump(self.function.with_reasons(values, self.join.names))

    def close(self, falling: Mapping[str, Any] | None) -> Bindings:
        """Return the values after the jumps have met the path `falling` in, if there is one."""
        if not self.join:
            return {}
        if self.watch:
            self.watch.check()
        self.retire()
        if falling is not None:
            self.join.arrive(self.function.with_reasons(falling, self.join.names))
        self.join.enclose()
        return self.join.merge()

    def retire(self) -> None:
        """Note that the code from here on runs whether or not a path has jumped."""
        self.function.open_targets.discard(self)
        self.function.watches.pop(self.watch, None)


class Scope:
    """A statement that may give new values to the names that it assigns."""

    def __init__(self, function: FunctionScope, assigned: tuple[str, ...]) -> None:
        self.function = function
        self.assigned = assigned
        self.values: list[Any] | None = None
        """If not None, what the rewritten code binds to `assigned` next."""

    def rebind(self, values: Mapping[str, Any]) -> None:
        """Have the rewritten code bind these values, and unbind the other assigned names."""
        self.values = [values.get(name, Unset()) for name in self.assigned]
        for name, value in zip(self.assigned, self.values, strict=True):
            self.function.reasons[name] = value if isinstance(value, Unset) else Unset()

    def __enter__(self) -> Any:
        self.values = None
        return self


def end_path(jump: Jump, frame: FrameType) -> None:
    """Record the jump with which a run-time path ends."""
    target = jump.target
    if target is None:
        return
    function = target.function
    is_return = target is function.exit
    target.record({RESULT: jump.value} if is_return else frame.f_locals)
    # From here to the target, code only runs if this jump is not taken. After a `return`, only
    # the caller can tell, and a kernel has none.
    if target.watch is None and not (is_return and function.is_kernel):
        if is_return:
            target.watch = Watch.of_objects(frame, function.epoch)
        else:
            target.watch = Watch(frame, target.assigned)
        function.watches[target.watch] = None


class FunctionScope:
    """One call of a rewritten function."""

    def __init__(self) -> None:
        trace = active.get()
        self.trace = trace if isinstance(trace, KernelTrace) else None
        frame = sys._getframe(1)
        # The outermost rewritten function is a helper if the kernel itself is a lambda.
        self.is_kernel = bool(
            self.trace
            and self.trace.call_depth == 0
            and frame.f_code.co_name == self.trace.kernel.name
        )
        self.epoch = start_epoch(frame) if self.trace else 0
        """The objects that its caller can see are older than this."""
        self.open_targets: set[Target] = set()
        self.watches: dict[Watch | None, None] = {}
        """Those in force, as an ordered set with the innermost last."""
        self.cleanups = 0
        self.reasons: dict[str, Unset] = {}
        self.exit = Target(self, "returned", (RESULT,))
        self.result: Any = None

    @property
    def is_conditional(self) -> bool:
        """Whether a call of this function may fail to reach the point being traced."""
        return bool(self.open_targets or self.watches)

    def note_statement(self) -> None:
        """Follow a statement that may have changed an object, so that a refusal can name it."""
        if watch := next(reversed(self.watches), None):
            watch.note_statement()

    def check_caught(self) -> None:
        """Start an `except` block, unless it would hide a refusal that Python would not raise."""
        error = sys.exception()
        if isinstance(error, NameError) and error.__traceback__:
            self._explain(error, error.__traceback__)
        if error and is_refusal(error) and is_instrumented(sys._getframe(1).f_code):
            raise error

    def with_reasons(self, values: Mapping[str, Any], names: tuple[str, ...]) -> Bindings:
        """Return the values of `names`, or why they have none."""
        return {k: values[k] if k in values else self.reasons.get(k, Unset()) for k in names}

    def leave(self, value: Any = None) -> Jump:
        """Return the jump of a `return` statement."""
        return Jump(self.exit, value)

    def __enter__(self) -> FunctionScope:
        if self.trace:
            self.trace.call_depth += 1
        return self

    def __exit__(
        self, _: Any, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if self.trace:
            self.trace.call_depth -= 1
        if isinstance(error, NameError) and traceback:
            self._explain(error, traceback)
        if error is not None and not isinstance(error, Jump):
            if self.trace:
                self._fail(self.trace, error)
            return False
        falls = error is None or error.target is not None
        self.result = error.value if error else None
        if self.exit.pending:
            self.result = self.exit.close({RESULT: self.result} if falls else None)[RESULT]
            if isinstance(self.result, Unset):
                raise TraceError(f"this function has no one kind of result: {self.result.reason}")
        return True

    def _fail(self, trace: KernelTrace, error: BaseException) -> None:
        """Pass an exception on, or explain it once no function of the kernel can catch it."""
        if self.open_targets:
            trace.abandon(error)
        if trace.call_depth > 0 or isinstance(error, CuteError):
            return
        if isinstance(error, RecursionError):
            raise TraceError(
                "the calls or the operators under this function are nested too deeply to trace",
                "Calls are inlined, so only a Python value can end a recursion. Use a loop.",
            ) from None
        if error in trace.abandoned and (line := raise_statement(error)):
            raise TraceError(
                f"this raises {error!r} while tracing, but is under run-time control flow",
                "A kernel has no exceptions. To stop it when it runs, `assert` a run-time "
                "condition or `False`. Check Python values before the branch or loop.",
                line,
            ) from error

    def _explain(self, error: NameError, traceback: TracebackType) -> None:
        name = re.search(r"variable '(\w+)'", str(error))
        if name and (reason := self.reasons.get(name[1], Unset()).reason):
            line = SourceLine(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno)
            advice = "Give it a value of one kind before that statement."
            raise TraceError(f"`{name[1]}` has no value here: {reason}", advice, line) from None


class Cleanup:
    """The inside of a `with` or `try` block, whose exit code a jump must not skip."""

    def __init__(self, function: FunctionScope, defer: bool, catches: bool = False) -> None:
        self._function, self._defer, self._catches = function, defer, catches
        self._jump: Jump | None = None

    def _count(self, change: int) -> None:
        self._function.cleanups += change
        if self._catches and self._function.trace:
            self._function.trace.handlers += change

    def __enter__(self) -> Cleanup:
        self._count(1)
        return self

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> bool:
        self._count(-1)
        # A context manager would take a passing jump for a failure.
        self._jump = error if self._defer and isinstance(error, Jump) else None
        return self._jump is not None

    def resume(self) -> None:
        """Go on with the jump that left the block, now that its exit code has run."""
        if self._jump is not None:
            raise self._jump
