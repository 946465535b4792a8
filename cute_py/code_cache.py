"""Facts about code objects, worked out once."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

T = TypeVar("T")


def per_code(function: Callable[[CodeType], T]) -> Callable[[CodeType], T]:
    """Cache by identity, since hashing code takes time in proportion to its size."""

    @functools.lru_cache(1024)
    def slot(identity: int) -> list[tuple[T, CodeType]]:
        return []

    def cached(code: CodeType) -> T:
        entry = slot(id(code))
        if not entry:
            entry.append((function(code), code))  # holding the code keeps its id from reuse
        return entry[0][0]

    return cached


@per_code
def _line_table(code: CodeType) -> tuple[list[int], list[int | None]]:
    ranges = list(code.co_lines())
    return [end for _, end, _ in ranges], [line for *_, line in ranges]


def line_number(frame: FrameType) -> int:
    """Return `frame.f_lineno`, without scanning the function from its start each time."""
    ends, lines = _line_table(frame.f_code)
    return lines[bisect.bisect(ends, frame.f_lasti)] or frame.f_code.co_firstlineno
