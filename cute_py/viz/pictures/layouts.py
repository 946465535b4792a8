"""Pictures of layouts, tensors and swizzles, and formulas for symbolic layouts."""

from __future__ import annotations

import itertools
from typing import Any

from cute_py.layout import (
    ComposedLayout,
    Layout,
    Swizzle,
    is_one,
    is_vector,
    is_zero,
    leaves,
    show,
    unflatten,
    wrap,
)
from cute_py.viz.pictures.elements import ROUNDED, Elements
from cute_py.viz.pictures.window import window_on
from cute_py.viz.render.scene import Block, Cell, Stack, Text
from cute_py.viz.render.style import category, shade


def layout_picture(elements: Elements) -> Block:
    """Return the offsets, coordinates or values, shaded in the order of the offsets."""
    window = window_on(elements.layout.shape)
    places = {index: elements.place(index) for index in window.indices()}
    order = sorted(set(places.values()), key=lambda place: leaves(place)[::-1])
    colors = {place: shade(rank, 0, len(order) - 1) for rank, place in enumerate(order)}

    def paint(index: int, coord: str) -> Cell:
        if not elements.is_inside(index):
            return overhang_cell(elements, index, coord)
        place = places[index]
        label, words = elements.describe(place)
        groups = (("offset", place),) if elements.gives_offsets else ()
        return Cell(label, f"{coord} {words}", colors[place], "", groups)

    blocks = [Text(str(elements.thing), "heading"), window.draw(paint)]
    if elements.has_values:
        inside = (place for index, place in places.items() if elements.is_inside(index))
        is_rounded = any(elements.describe(place)[0].startswith(ROUNDED) for place in inside)
        rounded = f"; {ROUNDED}: rounded" * is_rounded
        blocks.append(Text(f"values, shaded by offset{rounded}", "note", f"values{rounded}"))
    elif elements.engine is not None and elements.gives_offsets:
        blocks.append(Text("offsets: the host cannot read the values", "note"))
    if not all(map(elements.is_inside, places)):
        mark = "·" if elements.gives_offsets else "!"
        blocks.append(Text("dashed: overhang", "note", f"{mark}: overhang"))
    return Stack(blocks)


def overhang_cell(elements: Elements, index: int, coord: str) -> Cell:
    """Return the cell of an element that lies outside its tensor."""
    label = "·" if elements.gives_offsets else show(elements.place(index))
    return Cell(label, f"{coord} overhang", style="overhang")


def swizzled_tile(swizzle: Swizzle) -> ComposedLayout:
    """Return one period of a swizzle, with the upper of its two fields as the row."""
    width = swizzle.period >> swizzle.bits
    return ComposedLayout(swizzle, 0, Layout((1 << swizzle.bits, width), (width, 1)))


def swizzle_picture(swizzle: Swizzle) -> Block:
    """Return where a swizzle sends each run of offsets that it keeps together."""
    tile, run = swizzled_tile(swizzle), 1 << swizzle.base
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


def formula_picture(layout: Layout | ComposedLayout) -> Block:
    """Return a symbolic layout as the function that it is."""
    inner = layout.inner if isinstance(layout, ComposedLayout) else layout
    names = _index_names(layout)
    terms = [
        name if is_one(step) else f"{_factor(step)}·{name}"
        for name, step in zip(names, leaves(inner.stride), strict=True)
        if not is_zero(step)
    ]
    if isinstance(layout, ComposedLayout) and not is_zero(layout.offset):
        terms.insert(0, _factor(layout.offset))
    formula = " + ".join(terms) or "0"
    if isinstance(layout, ComposedLayout):
        outer = layout.outer if isinstance(layout.outer, Swizzle) else f"[{layout.outer}]"
        formula = f"{outer}({formula})"
    ranges = (
        f"0 ≤ {name} < {_typeset(extent)}"
        for name, extent in zip(names, leaves(inner.shape), strict=True)
    )
    return Stack(
        [
            Text(str(layout), "heading"),
            Text(f"{show(unflatten(names, inner.shape))} → {formula}", "title"),
            Text(",  ".join(ranges), "note"),
        ]
    )


def _index_names(layout: Layout | ComposedLayout) -> list[str]:
    """Name each mode by a letter that the layout does not use, and number its leaves."""
    used = str(layout)
    letters = itertools.chain(
        (letter for letter in "ijklmnpqrstuvwxyz" if letter not in used),
        (f"i{number}_" for number in itertools.count()),
    )
    names = []
    for mode, letter in zip(wrap(layout.shape), letters, strict=False):
        count = len(leaves(mode))
        names += [letter] if count == 1 else [f"{letter}{leaf}" for leaf in range(count)]
    return names


def _typeset(value: Any) -> str:
    return str(value).replace("**", "^").replace("*", "·")


def _factor(value: Any) -> str:
    text = _typeset(value)
    return f"({text})" if is_vector(value) or any(sign in text for sign in "+-/") else text
