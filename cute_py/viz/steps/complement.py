"""The steps of the complement and the inverses, which all take the modes by increasing stride."""

from collections.abc import Iterable, Iterator

from cute_py import layout as algebra
from cute_py.layout import Int, IntTuple, Layout, Mode, flat_modes, from_modes, is_one, size
from cute_py.viz.steps.composition import simplify
from cute_py.viz.steps.story import Story, counted, factor, first_values, listed, spelled


def complement(story: Story, layout: Layout, cotarget: IntTuple | None = None) -> Layout:
    gaps = fill_gaps(story, algebra.require_layout(layout, "complement"))
    with story.step("Repeat the filled run") as step:
        result = algebra.complement(layout, cotarget)
        shape = algebra.cosize(layout) if cotarget is None else algebra.as_shape(cotarget)
        target = size(shape)
        count = algebra.divide_up(target, gaps.span)
        if cotarget is None:
            step.lines.append(f"Without a target, the layout's own span of {target} is covered.")
        step.lines.append(f"To cover {counted(target, 'offset')}, {repeats(target, gaps.span)}.")
        if gaps.repeated(count) != result:
            count = algebra.quotient(size(result), size(from_modes(gaps.modes)))
            step.lines.append(f"Rounding {algebra.show(shape)} up by mode makes it {count}.")
        if not is_one(count):
            step.lines.append(f"Add the mode {spelled((count, gaps.span))} after the gaps' modes.")
        step.layout = result
        if starts := first_values(result):
            step.lines.append(f"So the copies of the layout start at {starts}.")
        copies = algebra.concatenate((layout, result))
        step._pictures = {"each column is a copy of the layout": copies}
    return result


def repeats(total: Int, span: Int, noun: str = "run") -> str:
    """Return the clause that says how many of `span` it takes to cover `total`."""
    division = f"{factor(total)} / {factor(span)}"
    count = counted(algebra.divide_up(total, span), noun)
    if algebra.known_multiple(total, span):
        return f"it takes {division} = {count}"
    return f"it takes {count}, which is {division} rounded up"


def fill_gaps(story: Story, layout: Layout, whose: str = "") -> algebra.Gaps:
    """Add the step that finds the gaps of `layout`, and return them."""
    with story.step(f"Find the gaps in {whose}{layout}") as step:
        modes = algebra.filtered_modes(layout)
        if algebra.is_empty(flat_modes(layout)):
            algebra.find_gaps(layout)  # which refuses it
        ordered = algebra.by_increasing_stride(layout, modes, "complement")
        if from_modes(modes) != from_modes(flat_modes(layout)):
            step.lines.append(f"Merged, the modes that move the offset are {from_modes(modes)}.")
        if ordered:
            step.lines.append("Start with a run of 1 offset. Add the modes by increasing stride.")
        span: Int = 1
        try:
            gaps = algebra.find_gaps(layout)
        finally:  # a refusal comes after the modes that went well
            for extent, stride in ordered:
                if not (line := _gap(extent, stride, span)):
                    break
                span = algebra.times(stride, extent)
                step.lines.append(f"{line} The run now spans {counted(span, 'offset')}.")
        filling = from_modes(algebra.merge(gaps.modes))
        step.layout = None if is_one(size(filling)) else filling
    return gaps


def _gap(extent: Int, stride: Int, span: Int) -> str:
    """Describe the gap beneath a mode, or return "" if the mode may start within `span`."""
    if not (algebra.known_multiple(stride, span) or algebra.known_at_most(span, stride)):
        return ""
    room = algebra.quotient(stride, span)
    line = f"Mode {spelled((extent, stride))} "
    if not is_one(room):
        line += f"steps by {stride}, so {factor(room)} such runs fit in each of its steps. "
        line += f"Fill the gap with {spelled((room, span))}."
    elif algebra.known_multiple(stride, span):
        line += "steps to just where the run ends: no gap."
    else:
        line += f"steps by {stride}, which leaves no room for a second such run."
    if algebra.is_static((stride, span)) and stride % span:
        line += f" A hole of {counted(stride % span, 'offset')} stays."
    return line


def right_inverse(story: Story, layout: Layout) -> Layout:
    _index_strides(story, algebra.require_layout(layout, "right_inverse"))
    with story.step("Follow the offsets 0, 1, 2... as far as they go") as step:
        step.layout = algebra.right_inverse(layout)
        for offset, (extent, stride) in _place_values(flat_modes(step.layout)):
            step.lines.append(
                f"The offset moves by {offset} when the index moves by {stride}, "
                f"for {counted(extent, 'position')}: keep {spelled((extent, stride))}."
            )
        if size(step.layout) != size(layout):
            end = size(step.layout)
            step.lines.append(f"No mode that is left has the stride {end}, so the run ends.")
    return step.layout


def left_inverse(story: Story, layout: Layout) -> Layout:
    _index_strides(story, algebra.require_layout(layout, "left_inverse"))
    modes = algebra.merge(flat_modes(layout))
    broadcast = listed(spelled(mode) for mode in modes if algebra.is_zero(mode[1]))
    with story.step("Read each mode's position back out of the offset") as step:
        if broadcast and not algebra.is_empty(modes):
            step.lines = [
                f"The layout is not injective: the offset stays put along {broadcast}.",
                "No layout can undo that, so the result gives the first index that holds each "
                "offset.",
            ]
        step.lines.append("From the smallest stride up, each mode owns the offsets up to the next.")
        step.layout = algebra.left_inverse(layout)
        for offset, mode in _place_values(flat_modes(step.layout)):
            effect = "is no mode's" if algebra.is_zero(mode[1]) else f"moves the index by {mode[1]}"
            step.lines.append(f"A step of {offset} in the offset {effect}: keep {spelled(mode)}.")
    return step.layout


def _index_strides(story: Story, layout: Layout) -> None:
    modes = algebra.merge(flat_modes(layout))
    if not modes or algebra.is_empty(modes):
        return
    simplify(story, layout, modes)
    lines = [
        f"A step along {spelled(mode)} moves the index by {index}, and the offset by {mode[1]}."
        for index, mode in _place_values(modes)
    ]
    story.tell(f"Compare indices and offsets in {from_modes(modes)}", *lines, layout=None)


def _place_values(modes: Iterable[Mode]) -> Iterator[tuple[Int, Mode]]:
    """Yield each mode of several elements, after the product of the extents before it."""
    place: Int = 1
    for extent, stride in modes:
        if not (is_one(extent) or algebra.is_zero(extent)):
            yield place, (extent, stride)
            place = algebra.times(place, extent)
