"""The steps of the inverses: the modes by increasing stride, each with its stride in indices."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.layout import (
    Layout,
    flat_modes,
    from_modes,
    is_empty,
    is_one,
    is_zero,
    merge,
    require_layout,
    size,
    times,
)
from cute_py.viz.steps.merging import simplify
from cute_py.viz.steps.story import Story, counted, listed, spelled


def right_inverse(story: Story, layout: Layout) -> Layout:
    """Tell `cute.right_inverse`."""
    _index_strides(story, require_layout(layout, "right_inverse"))
    with story.step("Follow the offsets 0, 1, 2... as far as they go") as step:
        step.layout = cute.right_inverse(layout)
        reached: Any = 1
        for extent, stride in flat_modes(step.layout):
            if not (is_one(extent) or is_zero(extent)):
                step.lines.append(
                    f"The offset moves by {reached} when the index moves by {stride}, "
                    f"for {counted(extent, 'position')}: keep {spelled((extent, stride))}."
                )
                reached = times(reached, extent)
        if size(step.layout) != size(layout):
            step.lines.append(f"No mode that is left has the stride {reached}, so the run ends.")
    return step.layout


def left_inverse(story: Story, layout: Layout) -> Layout:
    """Tell `cute.left_inverse`."""
    _index_strides(story, require_layout(layout, "left_inverse"))
    with story.step("Read each mode's position back out of the offset") as step:
        step.lines += _repeats(layout)
        step.lines.append("From the smallest stride up, each mode owns the offsets up to the next.")
        step.layout = cute.left_inverse(layout)
        reached: Any = 1
        for extent, stride in flat_modes(step.layout):
            if not (is_one(extent) or is_zero(extent)):
                effect = "is no mode's" if is_zero(stride) else f"moves the index by {stride}"
                step.lines.append(
                    f"A step of {reached} in the offset {effect}: keep {spelled((extent, stride))}."
                )
                reached = times(reached, extent)
    return step.layout


def _repeats(layout: Layout) -> list[str]:
    modes = flat_modes(layout)
    idle = [mode for mode in merge(modes) if is_zero(mode[1]) and not is_one(mode[0])]
    if not idle or is_empty(modes):
        return []
    return [
        f"The layout is not injective: the offset stays put along {listed(map(spelled, idle))}.",
        "No layout can undo that, so the result gives the first index that holds each offset.",
    ]


def _index_strides(story: Story, layout: Layout) -> None:
    modes = merge(flat_modes(layout))
    if not modes or is_empty(modes):
        return
    lines = []
    below: Any = 1
    for extent, stride in simplify(story, layout, modes):
        lines.append(
            f"A step along {spelled((extent, stride))} moves the index by {below}, "
            f"and the offset by {stride}."
        )
        below = times(below, extent)
    story.tell(f"Compare indices and offsets in {from_modes(modes)}", *lines)
