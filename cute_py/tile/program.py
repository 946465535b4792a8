"""A tile kernel on its way through the passes, and the report of what they choose."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cute_py as cute
from cute_py import ir
from cute_py.errors import SourceLine
from cute_py.hardware import Target
from cute_py.runtime import KernelTracer
from cute_py.tile.ir.liveness import Node
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.layouts.public import MemoryLayout, TileLayout, shown


class Options(NamedTuple):
    """The keywords of a launch that steer the passes. None leaves the choice to them."""

    stages: int | None = None
    persistent: bool = False
    producer: bool | None = None
    ping_pong: bool | None = None


class Choice(NamedTuple):
    """One decision."""

    line: SourceLine | None
    """The user's line, with `.file`, `.number` and `.text`."""
    operation: str
    detail: str
    layout: TileLayout | MemoryLayout | None
    """A `TileLayout`, the layout of shared memory, or None."""


class Choices(Sequence[Choice]):
    """A kernel's choices. It prints as a table, and `cute.viz.draw` shows their layouts."""

    def __init__(self, threads: int, choices: Sequence[Choice], passes: Mapping[str, str]) -> None:
        self.threads = threads
        self.passes = passes
        """The listing of the kernel after each pass, by that one's name and in order."""
        unique = dict.fromkeys(choices)  # an unrolled loop repeats them
        self._choices = tuple(sorted(unique, key=lambda x: x.line[:2] if x.line else ("", 0)))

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


@dataclass(eq=False)
class Program:
    """The body that the passes rewrite, and what they know and decide of the whole kernel."""

    kernel: ir.Kernel
    body: list[ir.Statement]
    target: Target
    threads: int
    """Those that hold tiles. A producer comes on top."""
    is_block_given: bool
    tracer: KernelTracer = field(init=False)
    options: Options = field(default_factory=Options)
    is_mixed: bool = False
    """Whether thread-level code relies on the block, so that warps cannot be given roles."""
    held_back: int = 0
    """Bytes of shared memory that stages must leave, as an earlier attempt has found."""
    blocks: int = 1
    """How many are to share an SM, as far as stages have been sized for that."""
    reserved_registers: int = 0
    """Of a thread, beyond its live tiles: for a deferred store, or to copy narrow elements."""
    producer: list[ir.Statement] = field(default_factory=list)
    homes: dict[Node, Node] = field(default_factory=dict)
    """For tiles that take turns in the same registers, one that stands for them all."""
    maps: dict[object, Any] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)

    @property
    def in_block(self) -> str:
        """For errors, which only cite a size that the user has asked for."""
        return f" in a block of {self.threads}" if self.is_block_given else ""

    def note(
        self, operation: str, detail: str, layout: BitLayout | MemoryLayout | None = None
    ) -> None:
        """Add a choice to the report, at the line that is being compiled."""
        public = shown(layout) if isinstance(layout, BitLayout) else layout
        self.choices.append(Choice(cute.source_line(), operation, detail, public))
