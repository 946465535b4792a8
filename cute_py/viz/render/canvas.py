"""SVG markup: a canvas to paint on, and grids of cells."""

from __future__ import annotations

import html
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from cute_py.viz.render.scene import Axis, Cell, Grid, Group
from cute_py.viz.render.text import columns

ADVANCE = 0.605
"""The width of a column of text, as a share of the font's size. No usual font is wider."""
LINE = 17
_AXIS_HEIGHT = 15
_ELLIPSIS = 16


class Canvas:
    """Collects markup, keeping the cells of a group together wherever they lie."""

    def __init__(self) -> None:
        self.cells: dict[Group | None, list[str]] = {}
        self.marks: list[str] = []

    def text(self, x: int, y: int, text: str, style: str = "") -> None:
        """Write a line whose baseline starts at a point."""
        kind = f" class='{style}'" if style else ""
        self.marks.append(f"<text x='{x}' y='{y}'{kind}>{escaped(text)}</text>")

    def markup(self) -> str:
        """Return everything that was painted."""
        # In order, so that the outline of a shared cell lies above its first owner's fill.
        groups = sorted(group for group in self.cells if group is not None)
        lit = "".join(f"<g class='h'>{''.join(self.cells[group])}</g>" for group in groups)
        plain = "".join(self.cells.get(None, ()))
        return f"<g class='cells'>{plain}{lit}</g>{''.join(self.marks)}"


class Box(NamedTuple):
    """Something measured, which can paint itself with its corner at any point."""

    width: int
    height: int
    paint: Callable[[Canvas, int, int], None]


def escaped(text: str) -> str:
    """Return text as the content of an element."""
    return html.escape(text, quote=False)


def text_width(count: int, font_size: int = 12) -> int:
    """Return the pixels that columns of text take."""
    return math.ceil(count * font_size * ADVANCE)


class Metrics(NamedTuple):
    """The sizes that grids share in order to line up."""

    width: int
    height: int
    margin: int
    """The room for the labels of rows."""


def metrics(*grids: Grid) -> Metrics:
    """Return the least sizes that hold every label of the grids."""
    cells = [cell for grid in grids for row in grid.cells for cell in row if cell]
    label = max((len(cell.label) for cell in cells), default=0)
    detail = max((len(cell.detail) for cell in cells), default=0)
    across = max(len(text) for grid in grids for text in grid.columns.labels)
    down = max(len(text) for grid in grids for text in grid.rows.labels)
    width = max(text_width(label), text_width(detail, 9), text_width(across, 10), 17) + 9
    return Metrics(width + width % 2, 30 if detail else 24, text_width(down, 10) + 6 * bool(down))


def grid_box(grid: Grid, sizes: Metrics) -> Box:
    """Return a grid with its caption, labels and borders."""
    xs, ys = _starts(grid.columns, sizes.width), _starts(grid.rows, sizes.height)
    width, height = xs[-1] + sizes.width, ys[-1] + sizes.height
    depth = max([*grid.rows.borders[1:], *grid.columns.borders[1:]], default=0)
    frame = _gap(depth)
    header = _AXIS_HEIGHT + LINE * bool(grid.caption) + frame

    def paint(canvas: Canvas, x: int, y: int) -> None:
        left, top = x + sizes.margin + frame, y + header
        if grid.caption:
            canvas.text(x + sizes.margin, y + 12, grid.caption, "heading")
        for label, start in zip(grid.columns.labels, xs, strict=True):
            canvas.text(left + start + sizes.width // 2, top - frame - 5, label, "axis")
        for label, above, cells in zip(grid.rows.labels, ys, grid.cells, strict=True):
            if label:
                baseline = top + above + sizes.height // 2 + 4
                canvas.text(left - frame - 5, baseline, label, "axis end")
            for cell, start in zip(cells, xs, strict=True):
                if cell:
                    _paint_cell(canvas, cell, left + start, top + above, sizes)
        if depth:
            x0, y0 = left - (frame + 1) / 2, top - (frame + 1) / 2
            across, down = width + frame, height + frame
            lines = [(depth, f"M{x0:g} {y0:g}h{across}v{down}h-{across}z")]
            lines += [(d, f"M{x0:g} {top + at:g}h{across}") for d, at in _borders(grid.rows, ys)]
            lines += [(d, f"M{left + at:g} {y0:g}v{down}") for d, at in _borders(grid.columns, xs)]
            canvas.marks += (
                f"<path class='border' stroke-width='{_gap(d) - 3}' d='{line}'/>"
                for d, line in lines
            )
        if grid.columns.cropped:
            canvas.text(left + width + frame + 5, top + height // 2 + 2, "…")
        if grid.rows.cropped:
            canvas.text(left + width // 2 - 4, top + height + frame + 11, "…")

    right = max(
        width + 2 * frame + _ELLIPSIS * grid.columns.cropped, text_width(columns(grid.caption))
    )
    return Box(sizes.margin + right, header + height + frame + _ELLIPSIS * grid.rows.cropped, paint)


def _paint_cell(canvas: Canvas, cell: Cell, x: int, y: int, sizes: Metrics) -> None:
    outline = _outline(x, y, sizes, 2 if cell.style in ("marked", "overhang") else 0)
    style = cell.style or ("" if cell.color else "empty")
    parts = ["<g", f" class='{style}'" * bool(style), f" fill='{cell.color}'" * bool(cell.color)]
    parts.append(f"><title>{escaped(cell.hint)}</title><path d='{outline}'/>")
    center, middle = x + sizes.width // 2, y + sizes.height // 2
    if cell.label:
        baseline = middle + (0 if cell.detail else 4)
        parts.append(f"<text x='{center}' y='{baseline}'>{escaped(cell.label)}</text>")
    if cell.detail:
        baseline = middle + (10 if cell.label else 3)
        parts.append(f"<text x='{center}' y='{baseline}' class='d'>{escaped(cell.detail)}</text>")
    parts.append("</g>")
    canvas.cells.setdefault(cell.groups[0] if cell.groups else None, []).append("".join(parts))
    for group in cell.groups[1:]:
        echo = f"<path class='also' d='{_outline(x, y, sizes, 2)}'/>"
        canvas.cells.setdefault(group, []).append(echo)


def _outline(x: int, y: int, sizes: Metrics, inset: int) -> str:
    width, height = sizes.width - 1 - inset, sizes.height - 1 - inset
    return f"M{x + inset // 2} {y + inset // 2}h{width}v{height}h-{width}z"


def _gap(depth: int) -> int:
    """Return the room for a border: the more nested modes end at one, the heavier it is."""
    return (0, 4, 6, 8)[min(depth, 3)]


def _starts(axis: Axis, side: int) -> list[int]:
    return list(itertools.accumulate((side + _gap(d) for d in axis.borders[1:]), initial=0))


def _borders(axis: Axis, starts: list[int]) -> list[tuple[int, float]]:
    """Return the depth and the middle of each inner border."""
    inner = zip(axis.borders[1:], starts[1:], strict=True)
    return [(depth, start - (_gap(depth) + 1) / 2) for depth, start in inner if depth]
