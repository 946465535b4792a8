"""The steps of a divide: the tile, the rest that says where each tile starts, and their order."""

from __future__ import annotations

from typing import Any

from cute_py.layout import (
    Digits,
    Gaps,
    Layout,
    Mode,
    arrange,
    as_tiler,
    ceil_div,
    complement,
    concatenate,
    flat_modes,
    from_modes,
    is_empty,
    is_one,
    is_static,
    is_vector,
    is_zero,
    logical_divide,
    outer_modes,
    product,
    require_offsets,
    size,
    split_nested,
    times,
    unchecked_layout,
)
from cute_py.viz.steps.complement import fill_gaps, repeats
from cute_py.viz.steps.composition import walk
from cute_py.viz.steps.merging import simplify
from cute_py.viz.steps.story import Story, counted, factor, first_values, picked, spelled

ARRANGEMENTS: tuple[str, ...] = ("zipped", "tiled", "flat")
"""By how many of the two groups they spread into modes."""


def divide(story: Story, layout: Layout, tiler: Any, *, form: str) -> Layout:
    """Tell the divide whose name starts with `form`."""
    tiler = as_tiler(tiler)
    result = story.by_mode(_divide, layout, tiler)
    if type(tiler) is tuple and (tile := _first_tile(result, tiler)):
        story.steps[-1]._pictures = picked("the first tile", tile, layout, tiler)
    return regroup(story, result, tiler, form, ("tile", "rest"))


def _first_tile(divided: Layout, tiler: tuple[Any, ...]) -> Layout | None:
    if any(entry is None or type(entry) is tuple for entry in tiler):
        return None
    return concatenate([mode[0] for mode in divided[: len(tiler)]])


def regroup(story: Story, pairs: Layout, tiler: Any, form: str, names: tuple[str, str]) -> Layout:
    """Add the step that turns a logical divide or product into another form."""
    if form not in ARRANGEMENTS:
        return pairs
    first, second = names
    with story.step(f"Regroup into the {form} form") as step:
        zipped = arrange(pairs, tiler, 0)
        step.lines.append(f"Gather the {first}'s modes, {zipped[0]}.")
        step.lines.append(f"Gather the modes of the {second}, {zipped[1]}.")
        step.lines.append(
            {
                "zipped": f"Each group becomes one mode: ({first}, {second}).",
                "tiled": f"The {first} stays one mode, and those of the {second} follow singly.",
                "flat": f"Neither stays a group: the {first}'s modes come first, then the others.",
            }[form]
        )
        step.layout = arrange(pairs, tiler, ARRANGEMENTS.index(form))
    return step.layout


def _divide(story: Story, layout: Layout, tiler: Any) -> Layout:
    modes = outer_modes(layout)
    if is_empty(modes):
        with story.step(f"Cut {layout} into tiles", "It is empty, so there are none.") as step:
            step.layout = logical_divide(layout, tiler)
        return step.layout
    if not is_static([extent for extent, _ in modes]) and is_one(modes[-1][0]):
        modes.pop()
    simplify(story, layout, modes)
    if not isinstance(tiler, Layout):
        if len(modes) == 1 and not is_zero(tiler):
            return _divide_mode(story, from_modes(modes), tiler)
        tiler = unchecked_layout(tiler, 0 if is_one(tiler) else 1)
    require_offsets(tiler, flat_modes(tiler), "a divide's tiler")
    gaps = fill_gaps(story, tiler, "the tiler ")
    is_known = is_static((tuple(extent for extent, _ in modes), tiler))
    starts = rest = None
    digits = Digits(modes)
    if is_known or not gaps.padded:
        tile = walk(story, digits, tiler, "the tiler's ", rounds_up=True)
    if is_known:
        starts = _count_tiles(story, modes, tiler, gaps)
        rest = walk(story, digits, starts, "the rest's ", rounds_up=True)
    with story.step("Pair the tile with the rest") as step:
        step.lines.append("The walks must add up, and the tiles must hold every element.")
        checked = logical_divide(layout, tiler)
        step.layout = concatenate((tile, rest or checked[1]))
        step.lines.append(f"Mode 0, {tile}, moves within a tile.")
        step.lines.append(f"Mode 1, {step.layout[1]}, moves from tile to tile.")
        step.lines += _tile_starts(modes, starts, checked[1])
        step.lines += _overhang(layout, step.layout)
        step._pictures = picked("the first tile", tile, layout, tiler)
    return step.layout


def _count_tiles(story: Story, modes: list[Mode], tiler: Layout, gaps: Gaps) -> Layout:
    extents = tuple(extent for extent, _ in modes)
    total, counts = product(extents), ceil_div(extents, gaps.span)
    lines, span, is_even = [], gaps.span, True
    for position, (mode, count) in enumerate(zip(modes, counts, strict=True), 1):
        extent, is_last = mode[0], position == len(modes)
        is_even &= is_last or extent % span == 0 or span % extent == 0
        line = f"Along mode {spelled(mode)}, a run spans {counted(span, 'position')}"
        if span > extent and not is_last:
            line += f", which is all of it and reaches {ceil_div(span, extent)} of the next mode's."
        else:
            line += f", so {repeats(extent, span)}." if span > 1 else f", so it takes {count}."
        lines.append(line)
        span = ceil_div(span, extent)
    if is_even:
        lines = [f"To cover {counted(total, 'index', 'indices')}, {repeats(total, gaps.span)}."]
    else:
        lines.insert(0, "A run would end part of the way through a mode, so count mode by mode.")
        lines.append(f"Multiplied, that makes {counted(product(counts), 'run')}.")
    starts = gaps.repeated(product(counts))
    if starts == complement(tiler, extents):
        lines.append("The gaps and the runs make the rest, which is the tiler's complement.")
    return story.tell("Count the runs", *lines, layout=starts)


def _tile_starts(modes: list[Mode], starts: Layout | None, rest: Layout) -> list[str]:
    """Say where the tiles of the result start, and at which indices unless one overhangs."""
    if starts is None or any(is_vector(stride) for _, stride in modes):
        return []
    if not is_static(tuple(modes)) or not (offsets := first_values(rest)):
        return []
    compact = Digits(flat_modes(Layout(tuple(extent for extent, _ in modes))))
    indices = unchecked_layout(*split_nested(compact.split, starts.shape, starts.stride))
    if first_values(indices, through=from_modes(modes)) != offsets:
        return [f"Tiles start at the offsets {offsets}."]
    return [
        f"Tiles start at the indices {first_values(indices)}, which hold the offsets {offsets}."
    ]


def _divide_mode(story: Story, mode: Layout, tile: Any) -> Layout:
    result = logical_divide(mode, tile)
    extent, stride = mode.shape, mode.stride
    lines = [
        f"To cover {counted(extent, 'element')}, {repeats(extent, tile, 'tile')}.",
        f"Within a tile the stride stays {stride}. "
        f"From tile to tile it is {factor(tile)} * {factor(stride)} = {times(stride, tile)}.",
    ]
    if any(is_one(count) and is_zero(step) for count, step in flat_modes(result)):
        lines.append("A mode of size 1 never moves, and gets the stride 0.")
    lines += _overhang(mode, result)
    return story.tell(f"Cut {mode} into tiles of {tile}", *lines, layout=result)


def _overhang(layout: Layout, divided: Layout) -> list[str]:
    elements, places = size(layout), size(divided)
    if not is_static((elements, places)) or places <= elements:
        return []
    return [f"The tiles have {places} places for {elements} elements, so they need a mask."]
