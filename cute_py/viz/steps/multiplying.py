"""The steps of a product: the free places beside a block, and which of them the tiler picks."""

from __future__ import annotations

from typing import Any

from cute_py.layout import (
    Digits,
    Gaps,
    Layout,
    Mode,
    as_tiler,
    compose,
    concatenate,
    divide_up,
    flat_modes,
    from_modes,
    is_static,
    known_sign,
    logical_product,
    merge,
    mirrored,
    moving_modes,
    offset_range,
    padded_to_rank,
    require_layout,
    require_offsets,
    size,
)
from cute_py.viz.steps.complement import fill_gaps
from cute_py.viz.steps.composition import look_up, walk
from cute_py.viz.steps.story import Story, first_values
from cute_py.viz.steps.tiling import regroup


def multiply(story: Story, block: Layout, tiler: Any, *, form: str) -> Layout:
    """Tell the logical, zipped, tiled or flat product."""
    block, tiler = require_layout(block, "a product"), as_tiler(tiler)
    return regroup(story, story.by_mode(_multiply, block, tiler), tiler, form, ("block", "copies"))


def interleave(story: Story, block: Layout, layout: Layout, *, block_first: bool) -> Layout:
    """Tell the blocked or the raked product."""
    block, layout = require_layout(block, "a product"), require_layout(layout, "a product")
    rank, uneven = max(len(block), len(layout)), len(block) != len(layout)
    whole = type((block if block_first else layout).shape) is not tuple and not uneven
    if not whole:
        block, layout = padded_to_rank(block, rank), padded_to_rank(layout, rank)
    if uneven:
        story.tell("Give both the same rank", f"Modes of size 1 make them {block} and {layout}.")
    first, second = _multiply(story, block, layout)
    if not block_first:
        first, second = second, first
    pairs = [(first, second)] if whole else list(zip(first, second, strict=True))
    order = (
        "The block's mode comes first in each pair, so each copy stays in one piece."
        if block_first
        else "The copies' mode comes first in each pair, so the copies are dealt out like cards."
    )
    lines = [f"Mode {index} pairs {a} with {b}." for index, (a, b) in enumerate(pairs)]
    result = concatenate([concatenate(pair) for pair in pairs])
    return story.tell("Interleave the block and the copies", order, *lines, layout=result)


def _multiply(story: Story, block: Layout, tiler: Any) -> Layout:
    tiler = tiler if isinstance(tiler, Layout) else Layout(tiler)
    require_offsets(tiler, moving_modes(tiler), "a product")
    free = _free_places(block, tiler, fill_gaps(story, block, "the block "))
    lines = ["A copy can start in each gap, and again after the filled run, as often as needed."]
    if starts := first_values(from_modes(free)):
        lines.append(f"The free places are the offsets {starts}. That is the block's complement.")
    lines.append(f"The values of {tiler} say which place each copy gets.")
    story.tell("List the free places", *lines, layout=from_modes(free))
    places = from_modes(free)
    if len(free) > 1 and len({known_sign(stride) for _, stride in moving_modes(tiler)}) > 1:
        with story.step(f"Try {mirrored(tiler)} first") as step:
            step.lines.append("Copies on both sides of 0 lie as far apart as with these strides.")
            compose(places, mirrored(tiler))
    copies = look_up(story, places, tiler) or walk(story, Digits(flat_modes(places)), tiler)
    with story.step("Pair the block with its copies") as step:
        step.lines.append("The walks must add up without a carry, or copies could overlap.")
        logical_product(block, tiler)
        step.lines.append(f"Mode 0, {block}, moves within a copy.")
        step.lines.append(f"Mode 1, {copies}, moves from copy to copy.")
        step.layout = concatenate((block, copies))
        step._pictures = {"each column is a copy of the block": step.layout}
    return step.layout


def _free_places(block: Layout, tiler: Layout, gaps: Gaps) -> list[Mode]:
    """Return the modes that a product walks. The last has no end, so its extent is for show."""
    count = 2
    if is_static((block, tiler)):
        least, greatest = offset_range(tiler)
        places, in_gaps = greatest - least + 1, size(from_modes(gaps.modes))
        if divide_up(size(block) * places, gaps.span) == 1 and places <= in_gaps:
            return merge(gaps.modes)
        count = max(count, divide_up(places, in_gaps))
    return merge([*gaps.modes, (count, gaps.span)])
