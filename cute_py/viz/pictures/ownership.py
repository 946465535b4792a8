"""Pictures of which thread holds which element: of a tile, an MMA or a copy."""

import dataclasses

import numpy as np

from cute_py import layout as algebra
from cute_py.analysis import as_function, require_ints
from cute_py.atoms import CopyAtom, MmaAtom, TiledCopy, TiledMMA, operand_layout
from cute_py.errors import LayoutError
from cute_py.hardware import WGMMA_M
from cute_py.layout import ComposedLayout, IntTuple, Layout, cosize, show, size
from cute_py.viz.pictures.window import CROPPED_SIDE, Window, crop_note, window_on
from cute_py.viz.render.scene import Cell, Flow, Grid, Product, Scene, Stack, Text, category
from cute_py.viz.render.text import counted

_MOST_LISTED = 1 << 20
_MOST_NAMED = 8
_LEGEND = {
    "T": "thread",
    "V": "its value",
    "G": "the group of threads that reads it from shared memory",
    "+": "held more than once",
    "·": "held by none",
}


class Owners:
    """The inverse of a layout (thread, value) -> index into a tile.

    Each `group` of consecutive threads reads shared memory as one, as a warpgroup does in `wgmma`.
    """

    def __init__(self, tile: IntTuple, layout: Layout | ComposedLayout, group: int = 1) -> None:
        function = as_function(layout, "a picture of threads")
        if not 1 <= len(layout) <= 2:
            raise LayoutError(f"a layout (thread, value) has two modes, unlike {layout}")
        self.threads = function.extents[0]
        self.group = group
        self.inverse: Layout | None = None
        self.symbols = {"T", "V", "G"} if group > 1 else {"T", "V"}  # for the legend
        if function.size // group > _MOST_LISTED:
            self.inverse = algebra.right_inverse(function.inner)
            if layout != function.inner or not size(self.inverse) == function.size == size(tile):
                raise LayoutError(
                    f"{layout} is not one to one on the tile {show(tile)}, and has "
                    f"{function.size:,} elements; the limit for such a picture is {_MOST_LISTED:,}",
                    "Draw fewer threads or values.",
                )
            return
        values = np.arange(function.size // max(self.threads, 1)) * self.threads
        # A slot is the index of (thread, value) in the layout.
        slots = (np.arange(0, self.threads, group)[:, None] + values).ravel()
        indices = function.at(slots)
        if indices.size and not 0 <= indices.min() <= indices.max() < size(tile):
            raise LayoutError(
                f"{layout} reaches the indices {indices.min()} to {indices.max()}, "
                f"but the tile {show(tile)} has {size(tile)} elements",
                "A thread-value layout gives column-major indices into its tile.",
            )
        order = np.argsort(indices, kind="stable")
        self.indices = indices[order]
        self.slots = slots[order]

    def paint(self, index: int, coord: str) -> Cell:
        """Return the cell of an index, naming the first few of its owners."""
        if self.inverse is not None:
            slots = [self.inverse(index)]
        else:
            start, stop = self.indices.searchsorted((index, index + 1))
            slots = self.slots[start:stop].tolist()
        if not slots:
            self.symbols.add("·")
            return Cell("·", f"{coord} no thread")
        pairs = [divmod(slot, self.threads) for slot in slots[:_MOST_NAMED]]
        more = f" and {len(slots) - len(pairs)} more" if len(slots) > len(pairs) else ""
        plus = "+" if len(slots) > 1 else ""
        self.symbols.add(plus)
        value, thread = pairs[0]
        if self.group > 1:
            spans = ", ".join(f"{first}-{first + self.group - 1}" for _, first in pairs)
            group = thread // self.group
            hint = f"{coord} threads {spans}{more}"
            return Cell(f"G{group}{plus}", hint, category(group), "", (("group", group),), "pale")
        names = "; ".join(f"thread {t}, value {v}" for v, t in pairs)
        groups = tuple(dict.fromkeys(("thread", t) for _, t in pairs))
        hint = f"{coord} index {index}, {names}{more}"
        return Cell(f"T{thread}{plus}", hint, category(thread), f"V{value}", groups)


def _legend(*drawn: Owners) -> Text:
    used = {symbol for owners in drawn for symbol in owners.symbols}
    parts = [f"{symbol}: {meaning}" for symbol, meaning in _LEGEND.items() if symbol in used]
    return Text(",  ".join(parts), "note")


def ownership_picture(tile: IntTuple, layout: Layout | ComposedLayout) -> Scene:
    """Return a tile with the thread and value at each element."""
    tile = algebra.as_shape(tile)
    require_ints(algebra.leaves(tile), f"the tile {show(tile)}", "a picture of threads")
    owners = Owners(tile, layout)
    grids = window_on(tile).draw(owners.paint)
    return Stack([Text(f"{layout} on the tile {show(tile)}", "heading"), grids, _legend(owners)])


def copy_picture(copy: CopyAtom | TiledCopy) -> Scene:
    """Return who passes each element to a copy, and who receives it."""
    atom = copy.atom if isinstance(copy, TiledCopy) else copy
    sides = (atom.layout_src, atom.layout_dst)
    layouts: list[Layout | ComposedLayout]
    if isinstance(copy, TiledCopy):
        tile = copy.tiler
        layouts = [operand_layout(copy, side) for side in sides]
    else:
        # An atom's elements are only numbered; rows as long as a thread's run show them best.
        width = max(size(side, 1) for side in sides)
        tile = (algebra.ceil_div(max(map(cosize, sides)), width), width)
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


def mma_picture(mma: MmaAtom | TiledMMA) -> Scene:
    """Return A beside C and B above it, so that each element of C faces its row and column."""
    atom = mma.atom if isinstance(mma, TiledMMA) else mma
    whole = mma.tile_mnk if isinstance(mma, TiledMMA) else mma.shape_mnk
    rows = min(whole[0], WGMMA_M)
    side = CROPPED_SIDE**2 // max(rows, CROPPED_SIDE)
    shown = (rows, min(whole[1], side), min(whole[2], side))
    grids = []
    drawn = []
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
        halved = " / 2" if kept == 2 else ""
        caption = f"{name} ({'MNK'[down]} × {'MNK'[across]}{halved}) {dtype}"
        grids.append(dataclasses.replace(grid, caption=caption))
        drawn.append(owners)
    threads = counted(drawn[0].threads, "thread")
    heading = f"{atom.name}: {threads}, M × N × K = {' × '.join(map(str, whole))}"
    if isinstance(mma, MmaAtom) and cosize(mma.thr_id) != size(mma.thr_id):
        heading += f"; its threads are the lanes {mma.thr_id}"
    notes = crop_note("MNK", map(range, shown), whole)
    return Stack([Text(heading, "heading"), Product(*grids), *notes, _legend(*drawn)])
