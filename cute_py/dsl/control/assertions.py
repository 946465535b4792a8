"""What rewritten `assert` statements call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cute_py.dsl.control.expressions import truth
from cute_py.dsl.control.scopes import FunctionScope, Jump
from cute_py.dsl.control.side_effects import run_conditionally
from cute_py.dsl.trace import KernelTrace
from cute_py.dsl.values import Value, condition, is_undecided
from cute_py.errors import TraceError
from cute_py.ir import FALSE, TRUE, Assert, build


class Field(NamedTuple):
    """A part of a message: a `{value:format}` of an f-string, or the whole of any other."""

    value: Any
    source: str
    conversion: str = ""
    format: str = ""

    @property
    def placeholder(self) -> str:
        """Its spelling for `str.format`."""
        return f"{{{self.conversion}:{self.format}}}"


Message = Callable[[], tuple[str | Field, ...]]


def holds(function: FunctionScope, test: Any, source: str, message: Message) -> Any:
    """Record an assertion that has to wait for the kernel to run. Return what Python asserts."""
    test, trace = truth(test), function.trace
    if trace is None:
        return test
    if is_undecided(test) and condition(test) is not TRUE:
        with trace.only_if(build("invert", condition(test))):
            _record_failure(trace, source, message)
        return True
    if source in ("False", "0") and function.is_conditional:
        _record_failure(trace, source, message)
        raise Jump(None)
    return test


def _record_failure(trace: KernelTrace, source: str, message: Message) -> None:
    if trace.handlers:
        raise TraceError(
            "an `assert` that fails at run time stops the kernel, so no `except` can catch it",
            "Move it out of the `try`, or use an `if`.",
        )
    template, text, values = "", "", []
    for part in run_conditionally(message):
        if isinstance(part, Field) and isinstance(part.value, Value):
            template += part.placeholder
            text += f"{{{part.source}}}"
            values.append(part.value.expr)
        else:
            known = part.placeholder.format(part.value) if isinstance(part, Field) else part
            template += _escaped(known)
            text += known
    template = f"assertion failed: {template or _escaped(source)}"
    trace.record(Assert(FALSE, template, tuple(values), text=text or source))


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
