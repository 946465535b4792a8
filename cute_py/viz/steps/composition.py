"""The steps of `coalesce`, and of `composition`: each inner mode walks through the outer ones."""

from __future__ import annotations

from cute_py import layout as algebra
from cute_py.errors import LayoutError
from cute_py.layout import Int, Layout, Mode, Tiler, flat_modes, from_modes, is_one, is_static, size
from cute_py.viz.steps.story import Story, counted, factor, first_values, picked, spelled

_NAMED_SKIPS = 3

_Piece = tuple[Int, Int, int]
"""What a walk cuts from one outer mode: the step within it, the count, and the mode's position."""


def coalesce(story: Story, layout: Layout, profile: Tiler = None) -> Layout:
    return story.by_mode(_coalesce, layout, _as_tiler(profile))


def _as_tiler(profile: Tiler) -> Tiler:
    if isinstance(profile, tuple | list):
        return tuple(map(_as_tiler, profile))
    return 1 if profile is None else profile  # None coalesces too


def _coalesce(story: Story, layout: Layout, _: Layout | Int) -> Layout:
    lines = _merges(flat_modes(layout), apart=True) or ["There is nothing to merge."]
    return story.tell(f"Merge the modes of {layout}", *lines, layout=algebra.coalesce(layout))


def simplify(story: Story, layout: Layout, modes: list[Mode]) -> None:
    """Add a step if the coalesced `modes` that an operation works on differ from `layout`."""
    simpler = from_modes(modes)
    if simpler != layout:
        lines = _merges(flat_modes(layout), apart=False, keep_last=is_one(modes[-1][0]))
        opening = "Only the offset at each index matters here, and not the nesting."
        story.tell(f"Simplify {layout}", opening, *lines, layout=simpler)


def _merges(modes: list[Mode], *, apart: bool, keep_last: bool = False) -> list[str]:
    """Say which modes are dropped or merged, and with `apart` also why the others are not."""
    lines = []
    run: Mode | None = None
    for position, mode in enumerate(modes, 1):
        if is_one(mode[0]):
            if keep_last and position == len(modes):
                lines.append(f"Keep the last mode {spelled(mode)}: indices past the end follow it.")
            else:
                lines.append(f"Drop {spelled(mode)}: a mode of size 1 never moves.")
            continue
        merged = algebra.merge([mode] if run is None else [run, mode])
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


def composition(story: Story, layout: Layout, tiler: Tiler) -> Layout:
    return story.by_mode(_compose, layout, algebra.as_tiler(tiler), drop_others=True)


def _compose(story: Story, outer: Layout, tiler: Layout | Int) -> Layout:
    inner = tiler if isinstance(tiler, Layout) else algebra.unchecked_layout(tiler, 1)
    if looked_up := look_up(story, outer, inner):
        return looked_up
    digits = algebra.Digits(algebra.outer_modes(outer))
    simplify(story, outer, digits.modes)
    result = walk(story, digits, inner, pictured=outer)
    if type(inner.shape) is tuple or digits.doubt():
        with story.step("Put the walks together") as step:
            step.lines.append(f"Each takes the place of its mode in {inner}.")
            step.lines.append("That is safe if their indices add up without a carry between modes.")
            try:
                algebra.compose(outer, inner)
            except algebra.SplitError:
                step.lines += _counterexample(outer, inner, result)
                raise algebra.SplitError(digits.doubt()) from None
            doubted = " The modes leave that open, but the result holds at every index."
            step.lines[-1] += doubted if digits.doubt() else " They do."
            if is_static((outer, inner)) and size(outer) and not gives_coordinates(outer):
                step.lines += _example(outer, inner, result)
            step.layout = result
    return result


def gives_coordinates(layout: Layout) -> bool:
    """Return whether a layout has basis strides."""
    return any(map(algebra.is_vector, algebra.leaves(layout.stride)))


def look_up(story: Story, outer: Layout, inner: Layout) -> Layout | None:
    """Compose in one step if `inner` gives coordinates, which no walk by index follows."""
    if not gives_coordinates(inner):
        return None
    with story.step(f"Look up the coordinates {inner} in {outer}") as step:
        step.lines.append("A stride k@i takes steps of k through mode i alone.")
        step.layout = algebra.compose(outer, inner)
    return step.layout


def _example(outer: Layout, inner: Layout, result: Layout) -> list[str]:
    if size(inner) < 2:
        return []
    last = size(inner) - 1
    return [
        f"At index {last}, say, the right layout gives {inner(last)}, the left one "
        f"takes that to {outer(inner(last))}, and the result gives {result(last)} in one go."
    ]


def _counterexample(outer: Layout, inner: Layout, guess: Layout) -> list[str]:
    index = None
    if algebra.can_enumerate(inner, guess) and algebra.fits_int64(outer):
        index = algebra.first_difference(outer(algebra.offsets(inner)), algebra.offsets(guess))
    if index is None:
        return []
    return [
        f"At index {index}, the right layout picks the left one's index {inner(index)}, which "
        f"holds the offset {outer(inner(index))}. The walks add up to the offset {guess(index)}."
    ]


def walk(
    story: Story,
    digits: algebra.Digits,
    inner: Layout,
    whose: str = "",
    pictured: Layout | None = None,
    *,
    rounds_up: bool = False,
) -> Layout:
    """Add a step for each mode of `inner`, and return the layout of what they become.

    Each step marks its cells in `pictured`, which is the walked layout as the reader knows it.
    With `rounds_up`, as in a divide, a step that does not divide a mode starts afresh in the next.
    """
    outer = from_modes(digits.modes)

    def walk_mode(count: Int, stride: Int) -> Mode:
        mode = algebra.unchecked_layout(count, stride)
        with story.step(f"Walk {whose}{mode} through {outer}") as step:
            if indices := first_values(mode):
                step.lines.append(f"It picks the {'index' if count == 1 else 'indices'} {indices}.")
            before = len(digits.pieces)
            try:
                split = digits.split(count, stride)
            finally:  # a refusal comes after the part of the walk that went well
                pieces = digits.pieces[before:]
                step.lines += _moves(digits.modes, (count, stride), pieces)
            step.layout = algebra.unchecked_layout(*split)
            if rounds_up and indices and _is_uneven(digits, pieces):
                real = [(n, pace * digits.places[digit]) for pace, n, digit in pieces]
                step.lines[0] = (
                    "The step does not divide the mode that it runs through, and starts afresh "
                    f"after each pass. It picks the indices {first_values(from_modes(real))}."
                )
            if pictured and not is_one(count):
                if not digits.doubt() or _composes(pictured, mode):
                    step._pictures = picked(f"what {mode} picks", step.layout, pictured, mode)
                else:  # Its picture would mark cells that the mode does not pick.
                    step.lines.append("That is only a guess, which a later step must check.")
        return split

    return algebra.unchecked_layout(*algebra.split_nested(walk_mode, inner.shape, inner.stride))


def _is_uneven(digits: algebra.Digits, pieces: list[_Piece]) -> bool:
    """Return whether the pieces of one walk leave a mode with a remainder."""
    if len(pieces) < 2 or pieces[-1][2] >= len(digits.places):
        return False
    pace, _, digit = pieces[0]
    return bool(digits.modes[digit][0] % pace)


def _composes(outer: Layout, inner: Layout) -> bool:
    try:
        algebra.compose(outer, inner)
    except (algebra.SplitError, LayoutError):
        return False
    return True


def _moves(modes: list[Mode], inner: Mode, pieces: list[_Piece]) -> list[str]:
    """Describe the pieces that a walk has cut from `modes`."""
    left, pace = inner
    if algebra.is_zero(pace):
        return ["A stride of 0 never moves, so it stays 0."]
    if type(left) is int and left <= 1 and not pieces:
        return ["It never takes a step, so any stride would do."]
    lines = []
    skipped = 0
    while skipped < len(modes) - 1 and algebra.known_multiple(pace, modes[skipped][0]):
        extent = modes[skipped][0]
        before = pace
        pace = algebra.quotient(pace, extent)
        lines.append(
            f"Skip mode {spelled(modes[skipped])}: a step of {before} passes over all of it, and "
            f"is a step of {factor(before)} / {factor(extent)} = {pace} in the next mode."
        )
        skipped += 1
    if skipped > _NAMED_SKIPS:
        lines = [f"Skip {skipped} modes: a step of {inner[1]} is a step of {pace} in the next."]
    for pace, taken, digit in pieces:
        extent, unit = modes[digit]
        stride = algebra.times(unit, pace)
        kept = spelled((taken, stride))
        move = f"{factor(pace)} * {factor(unit)} = {stride}"
        where = f"In mode {spelled(modes[digit])}, a step of {pace} moves the offset by {move}."
        before = left
        left = 1 if taken is left else algebra.quotient(left, taken)
        if not is_one(left):
            lines.append(f"{where} Only {taken} of the {factor(before)} fit there: keep {kept}.")
            lines.append(
                f"That leaves {factor(before)} / {factor(taken)} = {left} such runs, "
                "each one step further along the next mode."
            )
        elif is_static((taken, pace, extent)) and (taken - 1) * abs(pace) >= extent:
            lines.append(f"{where} The last mode runs on past its end, so keep {kept}.")
        else:
            lines.append(f"{where} Take {counted(taken, 'position')} there: keep {kept}.")
    return lines
