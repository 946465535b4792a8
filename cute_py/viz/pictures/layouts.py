"""Pictures of layouts, tensors and swizzles, read without a GPU, and formulas for symbolic ones."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from cute_py import layout as algebra
from cute_py.analysis import integers_of
from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, IntTuple, Layout, Swizzle, is_vector, leaves, show
from cute_py.tensor import ArrayEngine, CoordinateEngine, Tensor, in_bounds_at
from cute_py.viz.pictures.window import Painter, Window, window_on
from cute_py.viz.render.scene import Cell, Scene, Stack, Text, category, shade

Viewed = Layout | ComposedLayout | Tensor

_ROUNDED = "~"
_MOST_DIGITS = 6


class Elements:
    """A layout or a tensor, read one index at a time so that its size does not matter.

    An element's place is its offset, to which `origin` is added, or else its coordinate.
    """

    def __init__(self, thing: Viewed, origin: int = 0) -> None:
        self.thing = thing
        tensor = thing if isinstance(thing, Tensor) else None
        self.layout = thing.layout if isinstance(thing, Tensor) else thing
        self.origin: Any = origin if tensor is None else tensor.offset + origin
        self.bounds = () if tensor is None else tensor.bounds
        self.engine = None if tensor is None else tensor.engine
        numbers = [*integers_of(self.layout), self.origin]
        for bound in self.bounds:
            numbers += [*integers_of(bound.index), bound.offset, bound.limit]
        for number in numbers:
            if not algebra.is_static(number):
                raise LayoutError(
                    f"{thing} cannot be drawn cell by cell, since it depends on {number}",
                    "Put numbers in place of its symbols or run-time values.",
                )
        self._profile = self._coordinate_profile()
        self.gives_offsets = self._profile is None
        self.values: np.ndarray | None = None
        """All of the storage, if the host can read it."""
        if isinstance(self.engine, ArrayEngine) and self.engine.device.kind == "cpu":
            self.values = self.engine.flat()
            self._lowest = self.engine.array.span()[0] + origin

    def _coordinate_profile(self) -> IntTuple | None:
        """Return a tuple nested like the coordinates that it gives, or None for offsets."""
        if isinstance(self.engine, CoordinateEngine):
            return self.engine.profile
        last = self.layout
        while isinstance(last, ComposedLayout) and isinstance(last.outer, Layout | ComposedLayout):
            last = last.outer
        vectors: list[Any] = list(filter(is_vector, (*integers_of(last), self.origin)))
        return sum(vectors[1:], vectors[0]).entries if vectors else None

    def place(self, index: int) -> int | Any:
        """Return the offset or the coordinate that an index leads to."""
        place = self.layout(index) + self.origin
        return place if self._profile is None else algebra.as_coord(place, self._profile)

    def is_inside(self, index: int) -> bool:
        """Return whether an index is clear of the overhang."""
        return not self.bounds or bool(in_bounds_at(self.bounds, index))

    def describe(self, place: int | Any) -> tuple[str, str]:
        """Return the label of an element that is inside, and the words for its tooltip."""
        if not self.gives_offsets:
            return show(place), f"→ {show(place)}"
        if self.values is None:
            return str(place), f"offset {place}"
        value = self.values[place - self._lowest]
        return _label(value), f"offset {place}, value {value!s}"

    def overhang_cell(self, index: int, coord: str) -> Cell:
        """Return the cell of an element that lies outside its tensor."""
        label = "·" if self.gives_offsets else show(self.place(index))
        return Cell(label, f"{coord} overhang", style="overhang")

    def draw(self, window: Window, paint: Painter) -> list[Scene]:
        """Return a heading and the window. `paint` is asked only for the elements inside."""

        def cell(index: int, coord: str) -> Cell | None:
            return (paint if self.is_inside(index) else self.overhang_cell)(index, coord)

        return [Text(str(self.thing), "heading"), window.draw(cell)]


def _label(value: Any) -> str:
    """Return the fewest digits that tell a value from all others of its type, or a marked few."""
    if isinstance(value, np.integer | np.bool_):
        return str(value)
    number = float(value)
    if not math.isfinite(number) or (number.is_integer() and abs(number) < 1e7):
        return f"{number:.0f}"
    with np.errstate(over="ignore"):
        for digits in range(1, _MOST_DIGITS + 1):
            text = f"{number:.{digits}g}"
            if type(value)(float(text)) == value:
                return text
    return f"{_ROUNDED}{number:.4g}"


def layout_picture(elements: Elements) -> Scene:
    """Return the offsets, coordinates or values, shaded in the order of the offsets."""
    window = window_on(elements.layout.shape)
    places = {index: elements.place(index) for index in window.indices()}
    order = sorted(set(places.values()), key=lambda place: leaves(place)[::-1])
    colors = {place: shade(rank, 0, len(order) - 1) for rank, place in enumerate(order)}

    def paint(index: int, coord: str) -> Cell:
        place = places[index]
        label, words = elements.describe(place)
        groups = (("offset", place),) if elements.gives_offsets else ()
        return Cell(label, f"{coord} {words}", colors[place], "", groups)

    blocks = elements.draw(window, paint)
    if elements.values is not None:
        shown = (place for index, place in places.items() if elements.is_inside(index))
        is_rounded = any(elements.describe(place)[0].startswith(_ROUNDED) for place in shown)
        rounded = f"; {_ROUNDED}: rounded" if is_rounded else ""
        blocks.append(Text(f"values, shaded by offset{rounded}", "note", f"values{rounded}"))
    elif elements.engine is not None and elements.gives_offsets:
        blocks.append(Text("offsets: the host cannot read the values", "note"))
    if not all(map(elements.is_inside, places)):
        mark = "·" if elements.gives_offsets else "!"
        blocks.append(Text("dashed: overhang", "note", f"{mark}: overhang"))
    return Stack(blocks)


def swizzled_tile(swizzle: Swizzle) -> ComposedLayout:
    """Return one period of a swizzle, with the upper of its two fields as the row."""
    width = swizzle.period >> swizzle.bits
    return ComposedLayout(swizzle, 0, Layout((1 << swizzle.bits, width), (width, 1)))


def swizzle_picture(swizzle: Swizzle) -> Scene:
    """Return where a swizzle sends each run of offsets that it keeps together."""
    tile = swizzled_tile(swizzle)
    run = 1 << swizzle.base
    width = tile.shape[1]

    def paint(index: int, coord: str) -> Cell:
        offset = tile(index)
        hint = f"{coord} offset {tile.inner(index)} → {offset}"
        moved = offset % width // run if swizzle.shift >= 0 else offset // width
        return Cell(str(offset), hint, category(moved), "", (("offset", offset),))

    blocks = [Text(str(tile), "heading"), window_on(tile.shape, (1, run)).draw(paint)]
    if run > 1:
        blocks.append(Text(f"a cell is {run} offsets in a row, and shows the first", "note"))
    return Stack(blocks)


def formula_picture(layout: Layout | ComposedLayout) -> Scene:
    """Return a symbolic layout as the function that it is."""
    inner = layout.inner if isinstance(layout, ComposedLayout) else layout
    names = _index_names(layout)
    terms = [
        name if algebra.is_one(step) else f"{_factor(step)}·{name}"
        for name, step in zip(names, leaves(inner.stride), strict=True)
        if not algebra.is_zero(step)
    ]
    if isinstance(layout, ComposedLayout):
        start = [] if algebra.is_zero(layout.offset) else [_factor(layout.offset)]
        outer = layout.outer if isinstance(layout.outer, Swizzle) else f"[{layout.outer}]"
        terms = [f"{outer}({' + '.join(start + terms) or 0})"]
    ranges = (
        f"0 ≤ {name} < {_typeset(extent)}"
        for name, extent in zip(names, leaves(inner.shape), strict=True)
    )
    coord = show(algebra.unflatten(names, inner.shape))
    formula = Text(f"{coord} → {' + '.join(terms) or 0}", "title")
    return Stack([Text(str(layout), "heading"), formula, Text(",  ".join(ranges), "note")])


def _index_names(layout: Layout | ComposedLayout) -> list[str]:
    """Name each mode by a letter that the layout does not use, and number its leaves."""
    used = str(layout)
    letters = itertools.chain(
        (letter for letter in "ijklmnpqrstuvwxyz" if letter not in used),
        (f"i{number}_" for number in itertools.count()),
    )
    names = []
    for mode, letter in zip(algebra.wrap(layout.shape), letters, strict=False):
        count = len(leaves(mode))
        names += [letter] if count == 1 else [f"{letter}{leaf}" for leaf in range(count)]
    return names


def _typeset(value: object) -> str:
    return str(value).replace("**", "^").replace("*", "·")


def _factor(value: object) -> str:
    text = _typeset(value)
    return f"({text})" if is_vector(value) or any(sign in text for sign in "+-/") else text
