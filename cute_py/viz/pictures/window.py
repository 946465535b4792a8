"""The part of a shape that a picture shows, and its arrangement in grids."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from cute_py.layout import IntTuple, idx2crd, leaves, product, show, wrap
from cute_py.viz.render.scene import Axis, Cell, Flow, Grid, Scene, Stack, Text

MOST_CELLS = 64 * 64
MOST_ALONG = 128
MOST_PANELS = 128
CROPPED_PANELS = 8
CROPPED_SIDE = 32
"""What cannot be shown whole is cut well below the limits, since a corner shows the pattern."""

Painter = Callable[[int, str], Cell | None]
"""Gives the cell at a column-major index, whose coordinate is written as the second argument."""


@dataclass(frozen=True)
class Window:
    """Mode 0 runs down, mode 1 across, and the others over panels. A lone mode runs across."""

    shape: IntTuple
    rows: range
    columns: range
    panels: range

    def indices(self) -> Iterator[int]:
        """Yield the index of each cell."""
        height, width, _ = extents(self.shape)
        for panel, column, row in itertools.product(self.panels, self.columns, self.rows):
            yield row + height * (column + width * panel)

    def grid(self, paint: Painter, panel: int = 0) -> Grid:
        """Return one panel."""
        height, width, _ = extents(self.shape)
        down, across, others = _split(self.shape)
        rest = "".join(f",{show(entry)}" for entry in idx2crd(panel, others)) if others else ""
        starts = [f"({show(idx2crd(row, down))}," for row in self.rows]
        ends = [f"{show(idx2crd(column, across))}{rest})" for column in self.columns]
        rows = _axis(self.rows, down)
        if len(wrap(self.shape)) < 2:  # A coordinate has no brackets, and the row no label.
            starts = [""]
            ends = [end[:-1] for end in ends]
            rows = rows._replace(labels=[""])
        cells = [
            [
                paint(row + height * (column + width * panel), start + end)
                for column, end in zip(self.columns, ends, strict=True)
            ]
            for row, start in zip(self.rows, starts, strict=True)
        ]
        return Grid(rows, _axis(self.columns, across), cells, f"(:,:{rest})" if others else "")

    def draw(self, paint: Painter) -> Scene:
        """Return every panel, with a note of what is left out."""
        if not (self.rows and self.columns and self.panels):
            return Text("no elements", "note")
        grids = [self.grid(paint, panel) for panel in self.panels]
        blocks = grids[0].bands(CROPPED_SIDE) if len(wrap(self.shape)) < 2 else [Flow(grids)]
        return Stack([*blocks, *self.notes()])

    def notes(self) -> list[Text]:
        """Return the note that says what is shown, if that is not everything."""
        names = ("rows", "columns" if len(wrap(self.shape)) > 1 else "elements", "panels")
        return crop_note(names, (self.rows, self.columns, self.panels), extents(self.shape))


def crop_note(names: Iterable[str], shown: Iterable[range], whole: Iterable[int]) -> list[Text]:
    """Return a note of the axes that are shown only in part, if there are any."""
    parts = [
        f"{name} {part.start}-{part.stop - 1} of {extent}"
        for name, part, extent in zip(names, shown, whole, strict=True)
        if 0 < part.stop - part.start < extent
    ]
    return [Text(f"cropped to {', '.join(parts)}", "bad")] if parts else []


def window_on(shape: IntTuple, steps: tuple[int, int] = (1, 1), near: int = 0) -> Window:
    """Return all of a small shape, or the part of a large one at the index `near`.

    A cell stands for `steps` rows and columns.
    """
    whole = extents(shape)
    if 0 in whole:
        return Window(shape, range(0), range(0), range(0))
    rows, columns, panels = map(operator.floordiv, whole, (*steps, 1))
    budget = CROPPED_SIDE**2
    if len(wrap(shape)) < 2:
        columns = columns if columns <= budget else budget // 4
    elif max(rows, columns) > MOST_ALONG or rows * columns > MOST_CELLS:
        rows = min(rows, CROPPED_SIDE)
        columns = columns if columns <= CROPPED_SIDE else CROPPED_SIDE // 2
    if panels > MOST_PANELS or rows * columns * panels > MOST_CELLS:
        panels = min(panels, CROPPED_PANELS, max(budget // (rows * columns), 1))
    place = idx2crd(near, whole)
    return Window(shape, *map(_around, place, (rows, columns, panels), (*steps, 1), whole))


def extents(shape: IntTuple) -> tuple[int, int, int]:
    """Return the numbers of rows, columns and panels."""
    down, across, others = _split(shape)
    return product(down), product(across), product(others)


def _split(shape: IntTuple) -> tuple[IntTuple, IntTuple, tuple[IntTuple, ...]]:
    modes = wrap(shape)
    if len(modes) < 2:
        return 1, modes[0] if modes else 1, ()
    return modes[0], modes[1], modes[2:]


def _around(place: int, count: int, step: int, extent: int) -> range:
    start = max(min(place // step - count // 8, extent // step - count), 0) * step
    return range(start, start + count * step, step)


def _axis(shown: range, mode: IntTuple) -> Axis:
    extent = product(mode)
    periods = set(itertools.accumulate(leaves(mode), operator.mul)) - {extent}
    borders = [sum(at % period == 0 for period in periods if period > shown.step) for at in shown]
    return Axis([str(at) for at in shown], borders, shown.stop < extent)
