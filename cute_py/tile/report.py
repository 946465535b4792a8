"""What the library chose for a kernel, line by line."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cute_py.errors import SourceLine
from cute_py.tile.layouts import MemoryLayout, TileLayout


class Choice(NamedTuple):
    """One decision."""

    line: SourceLine | None
    """The author's line, with `.file`, `.number` and `.text`."""
    operation: str
    detail: str
    layout: TileLayout | MemoryLayout | None
    """A `TileLayout`, the layout of shared memory, or None."""


class Choices(Sequence[Choice]):
    """A kernel's choices. It prints as a table, and `cute.viz.draw` shows their layouts."""

    def __init__(self, threads: int, choices: Sequence[Choice]) -> None:
        self.threads = threads
        self._choices = tuple(dict.fromkeys(choices))  # an unrolled loop repeats them

    def __getitem__(self, index: Any) -> Any:
        return self._choices[index]

    def __len__(self) -> int:
        return len(self._choices)

    def __repr__(self) -> str:
        lines = [f"{self.threads} threads"]
        for line, choices in itertools.groupby(self, key=lambda choice: choice.line):
            if line:
                lines.append(f"{line}: {line.text}".rstrip())
            for choice in choices:
                lines.append(f"    {choice.operation}: {choice.detail}")
                if choice.layout is not None:
                    lines.append(f"        {choice.layout}")
        return "\n".join(lines)

    def __drawn_as__(self) -> dict[str, object]:
        shown = (choice for choice in self if choice.layout is not None)
        return {f"{x.line}, {x.operation}: {x.detail}": x.layout for x in shown}
