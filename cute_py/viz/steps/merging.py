"""The steps of coalescing, with which most operations start."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.layout import Layout, Mode, flat_modes, from_modes, is_one, merge
from cute_py.viz.steps.story import Story, factor, spelled


def coalesce(story: Story, layout: Layout, profile: Any = None) -> Layout:
    """Tell `cute.coalesce`."""
    return story.by_mode(_coalesce, layout, _as_tiler(profile))


def _as_tiler(profile: Any) -> Any:
    if isinstance(profile, tuple | list):
        return tuple(map(_as_tiler, profile))
    return 1 if profile is None else profile  # None coalesces too


def _coalesce(story: Story, layout: Layout, _: Any) -> Layout:
    lines = _merges(flat_modes(layout), apart=True) or ["There is nothing to merge."]
    return story.tell(f"Merge the modes of {layout}", *lines, layout=cute.coalesce(layout))


def simplify(story: Story, layout: Layout, modes: list[Mode]) -> list[Mode]:
    """Add a step if `modes`, in which an operation sees `layout`, are not its own. Return them."""
    simpler = from_modes(modes)
    if simpler != layout:
        lines = _merges(flat_modes(layout), apart=False, keep_last=is_one(modes[-1][0]))
        opening = "Only the offset at each index matters here, and not the nesting."
        story.tell(f"Simplify {layout}", opening, *lines, layout=simpler)
    return modes


def _merges(modes: list[Mode], *, apart: bool, keep_last: bool = False) -> list[str]:
    """Say which modes go or merge, and with `apart` also why the others do not."""
    lines = []
    run: Mode | None = None
    for position, mode in enumerate(modes, 1):
        if is_one(mode[0]):
            if keep_last and position == len(modes):
                lines.append(f"Keep the last mode {spelled(mode)}: indices past the end follow it.")
            else:
                lines.append(f"Drop {spelled(mode)}: a mode of size 1 never moves.")
            continue
        merged = merge([mode] if run is None else [run, mode])
        if run is not None:
            pair = f"{spelled(run)} and {spelled(mode)}"
            end = f"{factor(run[0])} * {factor(run[1])}"
            if len(merged) == 1:
                lines.append(
                    f"Merge {pair} into {spelled(merged[0])}: "
                    f"the second starts where the first ends, at {end} = {mode[1]}."
                )
            elif apart:
                lines.append(f"Keep {pair} apart: the second would need the stride {end}.")
        run = merged[-1]
    return lines
