"""What the explorer shows for one setting of its controls. It needs no widgets."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute_py import analysis
from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, Swizzle, concatenate, zipped_divide
from cute_py.viz.drawing import draw
from cute_py.viz.figure import Figure
from cute_py.viz.patterns import resolved
from cute_py.viz.steps.operands import parse_tiler, symbols_in


class View(NamedTuple):
    """A picture, the layout in it, and a line about that."""

    figure: Figure
    layout: Any
    conflicts: analysis.BankConflicts | None
    summary: str


def view(layout: Any, tiler: str, swizzle: Swizzle, dtype: str | None, access: Any) -> View:
    """Return the view of `layout` under `swizzle`. With a tiler, banks are the first tile's."""
    whole = swizzled(layout, swizzle)
    memory, figures, summary = whole, {}, ""
    if tiler.strip():
        tiles = zipped_divide(whole, parse_tiler(tiler, symbols_in(layout)))
        memory, summary = tiles[0], f"zipped_divide gives {tiles}"
        figures["the first tile"] = draw(memory, within=None if symbols_in(whole) else whole)
    if dtype is None:
        return View(draw(figures or whole), whole, None, summary)
    copy = resolved(access, memory, dtype)
    conflicts = None if copy is None else analysis.bank_conflicts(copy, memory, dtype)
    banks = draw(memory, dtype=dtype, access=copy)
    figure = draw({**figures, "its banks": banks}) if figures else banks
    return View(figure, whole, conflicts, summary)


def best_swizzle(layout: Any, tiler: str, dtype: str | None, access: Any) -> Swizzle:
    """Return a swizzle that frees the access from conflicts, or refuse."""
    if dtype is None or access is None:
        raise LayoutError("there are no conflicts to remove yet", "Choose a dtype and an access.")
    memory, tiles = swizzled(layout, Swizzle(0, 0, 0)), None
    if tiler.strip():
        tiles = zipped_divide(memory, parse_tiler(tiler))
        memory = tiles[0]
    copy = resolved(access, memory, dtype)
    found = analysis.find_swizzle(copy, memory, dtype)
    if found is None and tiles is not None:  # A swizzle may also trade places between tiles.
        found = analysis.find_swizzle(copy, concatenate([*memory, tiles[1]]), dtype)
    if found is None:
        raise LayoutError(
            f"no swizzle frees this access to {memory} from conflicts",
            "Only those count that keep every vector whole, and stay among the layout's offsets.",
        )
    return found


def own_swizzle(layout: Any) -> Swizzle | None:
    """Return the swizzle that `layout` ends in, if it does."""
    outer = getattr(layout, "outer", None)
    return outer if isinstance(outer, Swizzle) else None


def swizzled(layout: Any, swizzle: Swizzle) -> Any:
    """Return `layout` with `swizzle` in place of its own."""
    offset, inner = (layout.offset, layout.inner) if own_swizzle(layout) else (0, layout)
    return ComposedLayout(swizzle, offset, inner) if swizzle.bits or offset else inner
