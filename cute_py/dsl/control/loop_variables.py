"""The variable of a run-time loop after the loop, which has not set it if it never ran."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import condition


@dataclass(frozen=True)
class PerhapsSet:
    """What the variable holds. The rewritten code only reads it through `read`."""

    value: Any
    is_set: Any

    def __repr__(self) -> str:
        return "the variable of a loop that may not have run"


def read(value: Any, name: str) -> Any:
    """Return the value of the variable `name`, which may be that of a finished loop."""
    if not isinstance(value, PerhapsSet):
        return value
    message = f"`{name}` has no value here, since its loop had no iterations"
    kernel_trace().enforce(condition(value.is_set), message)
    return value.value
