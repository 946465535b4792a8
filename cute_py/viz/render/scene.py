"""What a picture holds, before it becomes SVG or text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Group = tuple[str, int]
"""Cells that light up together, such as ("thread", 5)."""


class Cell(NamedTuple):
    """One box of a grid."""

    label: str
    hint: str
    """What hovering tells."""
    color: str = ""
    """Without one, the cell recedes."""
    detail: str = ""
    """A smaller second line."""
    groups: tuple[Group, ...] = ()
    """Hovering lights the first. The cell is outlined when any other is lit."""
    style: Literal["", "pale", "marked", "overhang"] = ""


class Axis(NamedTuple):
    """The rows or the columns of a grid."""

    labels: Sequence[str]
    borders: Sequence[int]
    """For each, how many nested modes end just before it."""
    cropped: bool


@dataclass(frozen=True)
class Grid:
    """Rows of cells, in which None leaves a gap."""

    rows: Axis
    columns: Axis
    cells: Sequence[Sequence[Cell | None]]
    caption: str = ""


@dataclass(frozen=True)
class Text:
    """A paragraph, which is wrapped to the width of what it stands with."""

    text: str
    style: Literal["title", "heading", "plain", "note", "good", "bad"] = "plain"
    in_terminal: str | None = None
    """What it says where there are no colours or outlines, if that differs."""


@dataclass(frozen=True)
class Stack:
    """Blocks from top to bottom."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class Flow:
    """Blocks side by side, wrapping."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class Product:
    """A matrix product in place: `left` beside `result`, and `top` above it."""

    left: Grid
    top: Grid
    result: Grid


class Line(NamedTuple):
    """A line of source and its costs."""

    number: str
    source: str
    columns: Sequence[str] = ()
    ideal: int = 0
    excess: int = 0


@dataclass(frozen=True)
class Listing:
    """Source, with a bar and columns of costs beside it."""

    titles: Sequence[str]
    lines: Sequence[Line]


Block = Grid | Text | Stack | Flow | Product | Listing
