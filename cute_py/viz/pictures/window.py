"""The part of a shape that a picture shows, and its arrangement in grids."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cute_py.layout import IntTuple, idx2crd, leaves, product, show, wrap
from cute_py.viz.render.scene import Axis, Block, Cell, Flow, Grid, Stack, Text

MOST_CELLS = 64 * 64
MOST_ALONG = 128
MOST_PANELS = 128
CROPPED_PANELS = 8
CROPPED_SIDE = 32
"""What cannot be shown whole is cut well below the limits, since a corner tells as much."""

Painter = Callable[[int, str], Cell | None]
"""Gives the cell at a column-major index, whose coordinate is written as the second argument."""


@dataclass(frozen=True)
class Window:
    """Mode 0 runs down, mode 1 across, and the others over panels. A lone mode runs across."""

    shape: IntTuple
    rows: range
    columns: range
    panels: range

    @property
    def cropped(self) -> bool:
        """Whether anything is left out."""
        return any(map(_is_cropped, (self.rows, self.columns, self.panels), extents(self.shape)))

    def indices(self) -> Iterator[int]:
        """Yield the index of each cell."""
        height, width, _ = extents(self.shape)
        for panel, column, row in itertools.product(self.panels, self.columns, self.rows):
            yield row + height * (column + width * panel)

    def grid(self, paint: Painter, panel: int = 0) -> Grid:
        """Return one panel."""
        modes = wrap(self.shape)
        height, width, _ = extents(self.shape)
        down, across, others = _split(self.shape)
        rest = "".join(f",{show(entry)}" for entry in idx2crd(panel, others)) if others else ""
        starts = [f"({show(idx2crd(row, down))}," for row in self.rows]
        ends = [f"{show(idx2crd(column, across))}{rest})" for column in self.columns]
        rows = _axis(self.rows, down)
        if len(modes) < 2:
            starts, ends = [""], [end[:-1] for end in ends]
            rows = rows._replace(labels=[""])
        cells = [
            [
                paint(row + height * (column + width * panel), start + end)
                for column, end in zip(self.columns, ends, strict=True)
            ]
            for row, start in zip(self.rows, starts, strict=True)
        ]
        return Grid(rows, _axis(self.columns, across), cells, f"(:,:{rest})" if others else "")

    def draw(self, paint: Painter) -> Block:
        """Return every panel, with a note of what is left out."""
        if not (self.rows and self.columns and self.panels):
            return Text("no elements", "note")
        grids = [self.grid(paint, panel) for panel in self.panels]
        if len(wrap(self.shape)) < 2:
            return Stack([*_strips(grids[0]), *self.notes()])
        return Stack([Flow(grids), *self.notes()])

    def notes(self) -> list[Text]:
        """Return the note that says what is shown, if that is not everything."""
        names = ("rows", "columns" if len(wrap(self.shape)) > 1 else "elements", "panels")
        shown = (self.rows, self.columns, self.panels)
        parts = [
            f"{name} {part.start}-{part.stop - 1} of {extent}"
            for name, part, extent in zip(names, shown, extents(self.shape), strict=True)
            if _is_cropped(part, extent)
        ]
        return [Text(f"cropped to {', '.join(parts)}", "bad")] if parts else []


def window_on(shape: IntTuple, steps: tuple[int, int] = (1, 1), near: int = 0) -> Window:
    """Return all of a small shape, or the part of a large one at the index `near`.

    A cell stands for `steps` rows and columns.
    """
    whole = extents(shape)
    if 0 in whole:
        return Window(shape, range(0), range(0), range(0))
    rows, columns, panels = whole[0] // steps[0], whole[1] // steps[1], whole[2]
    budget = CROPPED_SIDE**2
    if len(wrap(shape)) < 2:
        columns = columns if columns <= budget else budget // 4
    elif max(rows, columns) > MOST_ALONG or rows * columns > MOST_CELLS:
        rows = min(rows, CROPPED_SIDE)
        columns = columns if columns <= CROPPED_SIDE else CROPPED_SIDE // 2
    if panels > MOST_PANELS or rows * columns * panels > MOST_CELLS:
        panels = min(panels, CROPPED_PANELS, max(budget // (rows * columns), 1))
    place = (near % whole[0], near // whole[0] % whole[1], near // (whole[0] * whole[1]))
    return Window(shape, *map(_around, place, (rows, columns, panels), (*steps, 1), whole))


def extents(shape: IntTuple) -> tuple[int, int, int]:
    """Return the numbers of rows, columns and panels."""
    down, across, others = _split(shape)
    return product(down), product(across), product(others)


def _split(shape: IntTuple) -> tuple[IntTuple, IntTuple, tuple[IntTuple, ...]]:
    modes = wrap(shape)
    return (modes[0], modes[1], modes[2:]) if len(modes) > 1 else (1, (*modes, 1)[0], ())


def _around(place: int, count: int, step: int, extent: int) -> range:
    start = max(min(place // step - count // 8, extent // step - count), 0) * step
    return range(start, start + count * step, step)


def _is_cropped(shown: range, extent: int) -> bool:
    return bool(shown) and shown.stop - shown.start < extent


def _axis(shown: range, mode: IntTuple) -> Axis:
    extent = math.prod(leaves(mode))
    periods = set(itertools.accumulate(leaves(mode), operator.mul)) - {extent}
    borders = [sum(at % period == 0 for period in periods if period > shown.step) for at in shown]
    return Axis([str(at) for at in shown], borders, shown.stop < extent)


def _strips(row: Grid) -> Iterator[Grid]:
    """Break one long row into several."""
    labels, borders, cropped = row.columns
    for start in range(0, len(labels), CROPPED_SIDE):
        part = slice(start, start + CROPPED_SIDE)
        columns = Axis(labels[part], borders[part], cropped and part.stop >= len(labels))
        yield Grid(row.rows, columns, [row.cells[0][part]])
