"""The picture of a slice, tile or partition within its parent."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

from cute_py.analysis import coordinates_at
from cute_py.errors import LayoutError
from cute_py.layout import IntTuple, Layout, crd2idx, depth, idx2crd, product_each, show, size, wrap
from cute_py.tensor import ArrayEngine
from cute_py.viz.pictures.layouts import Elements, Viewed, layout_picture
from cute_py.viz.pictures.window import window_on
from cute_py.viz.render.scene import Cell, Flow, Scene, Stack, Text, category
from cute_py.viz.render.text import counted

_MOST_LISTED = 1 << 16


def part_picture(part: Elements, whole: object) -> Scene:
    """Return the parent with the part's elements lit, and its overhang beyond the edges."""
    if not isinstance(whole, Viewed):
        raise LayoutError(f"`within` is a layout or a tensor, not {type(whole).__name__}")
    parent = Elements(whole)
    count = size(part.layout)
    if count > _MOST_LISTED:
        raise LayoutError(
            f"{part.thing} has {count:,} elements; the limit for a part is {_MOST_LISTED:,}",
            "Draw one tile of it.",
        )
    if shift := _distance(part, parent):
        part = Elements(part.thing, shift)
    members: dict[IntTuple, int] = {}
    outside = []
    for index in range(count):
        if part.is_inside(index):
            members.setdefault(part.place(index), index)
        else:
            outside.append(index)
    beyond = _overhang_coordinates(part, parent, outside)
    extents = product_each(parent.layout.shape)
    shape = parent.layout.shape
    if beyond:
        shape = tuple(map(max, extents, (max(axis) + 1 for axis in zip(*beyond, strict=True))))
    first = _locate(parent, next(iter(members))) if members else next(iter(beyond), None)
    window = window_on(shape, near=crd2idx(first, shape) if first else 0)
    own_extents = product_each(part.layout.shape)
    found = set()

    def paint(index: int, coord: str) -> Cell | None:
        if beyond:
            at = idx2crd(index, shape)
            if at in beyond:
                own = show(idx2crd(beyond[at], own_extents))
                return Cell("", f"{coord} overhang, {own} of the part", "", own, (), "overhang")
            if any(entry >= extent for entry, extent in zip(at, extents, strict=True)):
                return None
            index = crd2idx(at, extents)
        if not parent.is_inside(index):
            return parent.overhang_cell(index, coord)
        place = parent.place(index)
        label, words = parent.describe(place)
        if place not in members:
            return Cell(label, f"{coord} {words}")
        found.add(place)
        own = show(idx2crd(members[place], own_extents))
        return Cell(label, f"{coord} {words}, {own} of the part", category(0), own)

    blocks = [Text(f"{part.thing}\nwithin {whole}", "heading"), window.draw(paint)]
    legend = "coloured: the part, with its own coordinates"
    plain = "after /: the part's own coordinates"
    if beyond:
        legend += "; dashed: overhang"
        plain += "; !: overhang"
    blocks.append(Text(legend, "note", plain))
    astray = 0 if window.notes() else len(members) - len(found)  # or else they may be cropped
    unplaced = astray if beyond else astray + len(outside)
    if unplaced:
        blocks.append(Text(f"outside the parent: {counted(unplaced, 'element')}", "bad"))
        return Flow([Stack(blocks), layout_picture(part)])
    return Stack(blocks)


def _distance(part: Elements, parent: Elements) -> int:
    """Return the offset, in the parent's memory, from which the part's offsets count."""
    ours = part.engine
    theirs = parent.engine
    related = part.gives_offsets == parent.gives_offsets
    if related and (ours is None or theirs is None or ours is theirs):
        return 0
    if isinstance(ours, ArrayEngine) and isinstance(theirs, ArrayEngine):
        distance, rest = divmod(8 * (ours.array.pointer - theirs.array.pointer), theirs.dtype.bits)
        low, end = theirs.array.span()
        alike = (ours.device, ours.dtype) == (theirs.device, theirs.dtype)
        if alike and not rest and low <= distance < end:
            return distance
    elif related and ours == theirs:
        return 0
    raise LayoutError(
        f"{part.thing} is not a view of {parent.thing}",
        "Pass as `within` the tensor that was sliced, tiled or partitioned.",
    )


def _locate(parent: Elements, place: Any) -> Any:
    """Return a coordinate of the parent that has a place, if one is quickly found."""
    with contextlib.suppress(LayoutError):
        if parent.gives_offsets:
            return next(iter(coordinates_at(parent.layout, place - parent.origin)), None)
        if parent.layout(place) + parent.origin == place:
            return idx2crd(crd2idx(place, parent.layout.shape), product_each(parent.layout.shape))
    return None


def _overhang_coordinates(
    part: Elements, parent: Elements, outside: list[int]
) -> dict[tuple[int, ...], int]:
    """Return the index of the part at each coordinate beyond the parent, if they can be told.

    An offset past the end of a row is also one in the next row, so offsets alone cannot tell.
    Each bound limits one mode of the parent: find the assignment that explains every offset.
    """
    extents = wrap(parent.layout.shape)
    if not outside or depth(extents) > 1 or parent.engine is None:
        return {}
    answers = []
    for modes in itertools.permutations(range(len(extents)), len(part.bounds)):
        coords = []
        for index in range(size(part.layout)):
            known = {
                mode: bound.position(index) - bound.limit + extents[mode]
                for mode, bound in zip(modes, part.bounds, strict=True)
            }
            if (coord := _completed(known, part.place(index), parent)) is None:
                break
            coords.append(coord)
        else:
            if coords[0] == tuple(map(min, zip(*coords, strict=True))):
                answers.append({coords[index]: index for index in outside})
    return answers[0] if answers and all(each == answers[0] for each in answers) else {}


def _completed(known: dict[int, int], place: Any, parent: Elements) -> tuple[int, ...] | None:
    """Return the coordinate that has a place and the `known` entries, the others being inside."""
    extents = wrap(parent.layout.shape)
    if any(entry < 0 for entry in known.values()):
        return None
    if not parent.gives_offsets:
        fits = len(wrap(place)) == len(extents) and all(wrap(place)[m] == known[m] for m in known)
        return wrap(place) if fits and parent.place(0) in (0, (0,) * len(extents)) else None
    if not isinstance(parent.layout, Layout):
        return None
    strides = wrap(parent.layout.stride)
    free = [mode for mode in range(len(extents)) if mode not in known]
    rest = place - parent.origin - sum(entry * strides[mode] for mode, entry in known.items())
    entries = dict(known)
    for mode in sorted(free, key=lambda mode: -abs(strides[mode])):
        entries[mode], rest = divmod(rest, strides[mode]) if strides[mode] else (0, rest)
        if not 0 <= entries[mode] < extents[mode]:
            return None
    return None if rest else tuple(entries[mode] for mode in range(len(extents)))
