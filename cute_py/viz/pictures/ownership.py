"""Pictures of which thread holds which element: of a tile, an MMA or a copy."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from cute_py.analysis import numeric, require_ints
from cute_py.atoms import CopyAtom, MmaAtom, TiledCopy, TiledMMA, operand_layout
from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    Layout,
    as_shape,
    cosize,
    leaves,
    product,
    right_inverse,
    show,
    size,
)
from cute_py.viz.pictures.window import CROPPED_SIDE, Window, window_on
from cute_py.viz.render.scene import Block, Cell, Flow, Grid, Product, Stack, Text
from cute_py.viz.render.style import category
from cute_py.viz.render.text import counted

_MOST_LISTED = 1 << 20
_MOST_NAMED = 8
_MMA_ROWS = 64


class Owners:
    """The inverse of a layout (thread, value) -> index into a tile.

    With `team`, that many threads in a row read the same elements of shared memory as one.
    """

    def __init__(self, tile: Any, layout: Layout | ComposedLayout, team: int = 1) -> None:
        function = numeric(layout, "a picture of threads")
        if not 1 <= len(layout) <= 2:
            raise LayoutError(f"a layout (thread, value) has two modes, unlike {layout}")
        self.threads, self.team = function.extents[0], team
        self.inverse: Layout | None = None
        self.has_replicas = self.has_gaps = False
        if function.size // team > _MOST_LISTED:
            self.inverse = right_inverse(function.inner)
            if layout != function.inner or not size(self.inverse) == function.size == product(tile):
                raise LayoutError(
                    f"{layout} is not one to one on the tile {show(tile)}, and has "
                    f"{function.size:,} elements; the limit for such a picture is {_MOST_LISTED:,}",
                    "Draw fewer threads or values.",
                )
            return
        values = np.arange(function.size // max(self.threads, 1)) * self.threads
        slots = (np.arange(0, self.threads, team)[:, None] + values).ravel()
        indices = function.at(slots)
        if indices.size and not 0 <= indices.min() <= indices.max() < product(tile):
            raise LayoutError(
                f"{layout} reaches the indices {indices.min()} to {indices.max()}, "
                f"but the tile {show(tile)} has {product(tile)} elements",
                "A thread-value layout gives column-major indices into its tile.",
            )
        order = np.argsort(indices, kind="stable")
        self.indices, self.slots = indices[order], slots[order]

    def _slots(self, index: int) -> tuple[list[int], int]:
        """Return the first few `thread + threads * value` that hold an index, and how many do."""
        if self.inverse is not None:
            return [self.inverse(index)], 1
        start, stop = self.indices.searchsorted((index, index + 1)).tolist()
        return self.slots[start : min(stop, start + _MOST_NAMED)].tolist(), stop - start

    def paint(self, index: int, coord: str) -> Cell:
        """Return the cell of an index."""
        slots, count = self._slots(index)
        if not slots:
            self.has_gaps = True
            return Cell("·", f"{coord} no thread")
        self.has_replicas |= count > 1
        pairs = [divmod(slot, self.threads) for slot in slots]
        plus, more = "+" * (count > 1), f" and {count - len(slots)} more" * (count > len(slots))
        value, thread = pairs[0]
        if self.team > 1:
            teams = ", ".join(f"{first}-{first + self.team - 1}" for _, first in pairs)
            team = thread // self.team
            hint = f"{coord} threads {teams}{more}"
            return Cell(f"G{team}{plus}", hint, category(team), "", (("team", team),), "pale")
        names = "; ".join(f"thread {t}, value {v}" for v, t in pairs)
        groups = tuple(dict.fromkeys(("thread", t) for _, t in pairs))
        hint = f"{coord} index {index}, {names}{more}"
        return Cell(f"T{thread}{plus}", hint, category(thread), f"V{value}", groups)


def _legend(*drawn: Owners) -> Text:
    parts = ["T: thread", "V: its value"]
    parts += ["G: the group of threads that reads it from shared memory"] * any(
        each.team > 1 for each in drawn
    )
    parts += ["+: held more than once"] * any(each.has_replicas for each in drawn)
    parts += ["·: held by none"] * any(each.has_gaps for each in drawn)
    return Text(",  ".join(parts), "note")


def ownership_picture(tile: Any, layout: Layout | ComposedLayout) -> Block:
    """Return a tile with the thread and value at each element."""
    tile = as_shape(tile)
    require_ints(leaves(tile), f"the tile {show(tile)}", "a picture of threads")
    owners = Owners(tile, layout)
    grids = window_on(tile).draw(owners.paint)
    return Stack([Text(f"{layout} on the tile {show(tile)}", "heading"), grids, _legend(owners)])


def copy_picture(copy: CopyAtom | TiledCopy) -> Block:
    """Return who passes each element to a copy, and who receives it."""
    atom = copy.atom if isinstance(copy, TiledCopy) else copy
    sides = (atom.layout_src, atom.layout_dst)
    layouts: list[Layout | ComposedLayout]
    if isinstance(copy, TiledCopy):
        tile, layouts = copy.tiler, [operand_layout(copy, side) for side in sides]
    else:
        # An atom's elements are only numbered; rows as long as a thread's run show them best.
        width = max(size(side, 1) for side in sides)
        tile = (-(-max(map(cosize, sides)) // width), width)
        by_rows = Layout(tile[::-1], (tile[0], 1))
        layouts = [ComposedLayout(by_rows, 0, side) for side in sides]
    owners = [Owners(tile, layout) for layout in layouts]
    spaces = [f" ({space})" for space in atom.spaces] if atom.spaces else ["", ""]
    halves = [
        Stack([Text(role + space, "heading"), window_on(tile).draw(side.paint)])
        for role, space, side in zip(("source", "destination"), spaces, owners, strict=True)
    ]
    threads = counted(owners[0].threads, "thread")
    heading = f"{atom.name}: {threads}, {' × '.join(map(str, tile))} {atom.dtype}"
    return Stack([Text(heading, "heading"), Flow(halves), _legend(*owners)])


def mma_picture(mma: MmaAtom | TiledMMA) -> Block:
    """Return A beside C and B above it, so that each element of C faces its row and column."""
    atom = mma.atom if isinstance(mma, TiledMMA) else mma
    whole = mma.tile_mnk if isinstance(mma, TiledMMA) else mma.shape_mnk
    rows = min(whole[0], _MMA_ROWS)
    shown = (
        rows,
        *(min(extent, CROPPED_SIDE**2 // max(rows, CROPPED_SIDE)) for extent in whole[1:]),
    )
    grids, drawn = [], []
    for name, down, across in (("A", 0, 2), ("B", 1, 2), ("C", 0, 1)):
        own = getattr(atom, f"layout_{name.lower()}")
        layout = mma.layout_tv(name) if isinstance(mma, TiledMMA) else own
        kept = 2 if name == "A" and atom.layout_e is not None else 1  # a sparse A has half of K
        tile = (whole[down], whole[across] // kept)
        owners = Owners(tile, layout, size(own, 0) if cosize(own[0]) == 1 else 1)
        window = Window(tile, range(shown[down]), range(shown[across] // kept), range(1))
        grid = window.grid(owners.paint)
        if name == "B":
            grid = Grid(grid.columns, grid.rows, list(zip(*grid.cells, strict=True)))
            down, across = across, down
        dtype = getattr(atom, f"dtype_{name.lower()}")
        caption = f"{name} ({'MNK'[down]} × {'MNK'[across]}{' / 2' * (kept - 1)}) {dtype}"
        grids.append(dataclasses.replace(grid, caption=caption))
        drawn.append(owners)
    threads = counted(drawn[0].threads, "thread")
    heading = f"{atom.name}: {threads}, M × N × K = {' × '.join(map(str, whole))}"
    if isinstance(mma, MmaAtom) and cosize(mma.thr_id) != size(mma.thr_id):
        heading += f"; its threads are the lanes {mma.thr_id}"
    cuts = [
        f"{axis} 0-{part - 1} of {extent}"
        for axis, part, extent in zip("MNK", shown, whole, strict=True)
        if part < extent
    ]
    notes = [Text(f"cropped to {', '.join(cuts)}", "bad")] * bool(cuts)
    return Stack([Text(heading, "heading"), Product(*grids), *notes, _legend(*drawn)])
