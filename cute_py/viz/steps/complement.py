"""The steps of a complement: the gaps between the modes, from the smallest stride up."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.layout import (
    Gaps,
    Layout,
    as_shape,
    by_increasing_stride,
    concatenate,
    cosize,
    divide_up,
    find_gaps,
    flat_modes,
    from_modes,
    is_empty,
    is_one,
    is_static,
    known_at_most,
    known_multiple,
    merge,
    moving_modes,
    product,
    quotient,
    require_layout,
    show,
    size,
    times,
)
from cute_py.viz.steps.story import Story, counted, factor, first_values, spelled


def complement(story: Story, layout: Layout, cotarget: Any = None) -> Layout:
    """Tell `cute.complement`."""
    gaps = fill_gaps(story, require_layout(layout, "complement"))
    with story.step("Repeat the filled run") as step:
        result = cute.complement(layout, cotarget)
        target = cosize(layout) if cotarget is None else product(as_shape(cotarget))
        count = divide_up(target, gaps.span)
        if cotarget is None:
            step.lines.append(f"Without a target, the layout's own span of {target} is covered.")
        step.lines.append(f"To cover {counted(target, 'offset')}, {repeats(target, gaps.span)}.")
        if gaps.repeated(count) != result:
            count = quotient(size(result), size(from_modes(gaps.modes)))
            step.lines.append(f"Rounding {show(as_shape(cotarget))} up by mode makes it {count}.")
        if not is_one(count):
            step.lines.append(f"Add the mode {spelled((count, gaps.span))} after the gaps' modes.")
        step.layout = gaps.repeated(count)
        if starts := first_values(step.layout):
            step.lines.append(f"So the copies of the layout start at {starts}.")
        copies = concatenate((layout, step.layout))
        step._pictures = {"each column is a copy of the layout": copies}
    return step.layout


def repeats(total: Any, span: Any, noun: str = "run") -> str:
    """Return the clause that says how many of `span` it takes to cover `total`."""
    division = f"{factor(total)} / {factor(span)}"
    count = counted(divide_up(total, span), noun)
    if known_multiple(total, span):
        return f"it takes {division} = {count}"
    return f"it takes {count}, which is {division} rounded up"


def fill_gaps(story: Story, layout: Layout, whose: str = "") -> Gaps:
    """Add the step that finds the gaps of `layout`, and return them."""
    with story.step(f"Find the gaps in {whose}{layout}") as step:
        modes = moving_modes(layout)
        if is_empty(flat_modes(layout)):
            find_gaps(layout)
        ordered = by_increasing_stride(layout, modes, "complement")
        if from_modes(modes) != from_modes(flat_modes(layout)):
            step.lines.append(f"Merged, the modes that move the offset are {from_modes(modes)}.")
        if ordered:
            step.lines.append("Start with a run of 1 offset. Add the modes by increasing stride.")
        span: Any = 1
        try:
            gaps = find_gaps(layout)
        finally:  # a refusal comes after the modes that went well
            for extent, stride in ordered:
                if not (line := _gap(extent, stride, span)):
                    break
                span = times(stride, extent)
                step.lines.append(f"{line} The run now spans {counted(span, 'offset')}.")
        step.layout = from_modes(merge(gaps.modes))
        if is_one(size(step.layout)):
            step.layout = None
    return gaps


def _gap(extent: Any, stride: Any, span: Any) -> str:
    """Describe the gap beneath a mode, or return "" if the mode may start within `span`."""
    if not (known_multiple(stride, span) or known_at_most(span, stride)):
        return ""
    room = quotient(stride, span)
    line = f"Mode {spelled((extent, stride))} "
    if not is_one(room):
        line += f"steps by {stride}, so {factor(room)} such runs fit in each of its steps. "
        line += f"Fill the gap with {spelled((room, span))}."
    elif known_multiple(stride, span):
        line += "steps to just where the run ends: no gap."
    else:
        line += f"steps by {stride}, which leaves no room for a second such run."
    if is_static((stride, span)) and stride % span:
        line += f" A hole of {counted(stride % span, 'offset')} stays."
    return line
