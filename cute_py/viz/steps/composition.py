"""The steps of a composition: each mode on the right walks through the modes on the left."""

from __future__ import annotations

from typing import Any

from cute_py.errors import LayoutError
from cute_py.layout import (
    Digits,
    Layout,
    Mode,
    SplitError,
    as_tiler,
    can_enumerate,
    can_evaluate,
    compose,
    first_difference,
    flat_modes,
    from_modes,
    is_one,
    is_static,
    is_vector,
    is_zero,
    known_multiple,
    offsets,
    outer_modes,
    product,
    quotient,
    split_nested,
    times,
    unchecked_layout,
)
from cute_py.viz.steps.merging import simplify
from cute_py.viz.steps.story import Story, counted, factor, first_values, picked, spelled

_NAMED_SKIPS = 3


def composition(story: Story, layout: Layout, tiler: Any) -> Layout:
    """Tell `cute.composition`."""
    return story.by_mode(_compose, layout, as_tiler(tiler), drop_others=True)


def _compose(story: Story, outer: Layout, tiler: Any) -> Layout:
    inner = tiler if isinstance(tiler, Layout) else unchecked_layout(tiler, 1)
    if looked_up := look_up(story, outer, inner):
        return looked_up
    digits = Digits(simplify(story, outer, outer_modes(outer)))
    result = walk(story, digits, inner, pictured=outer)
    if type(inner.shape) is tuple or digits.doubt():
        with story.step("Put the walks together") as step:
            step.lines.append(f"Each takes the place of its mode in {inner}.")
            step.lines.append("That is safe if their indices add up without a carry between modes.")
            try:
                compose(outer, inner)
            except SplitError:
                step.lines += _counterexample(outer, inner, result)
                raise SplitError(digits.doubt()) from None
            doubted = " The modes leave that open, but the result holds at every index."
            step.lines[-1] += doubted if digits.doubt() else " They do."
            step.lines += _example(outer, inner, result)
            step.layout = result
    return result


def look_up(story: Story, outer: Layout, inner: Layout) -> Layout | None:
    """Compose in one step if `inner` gives coordinates, which no walk by index follows."""
    if not any(is_vector(stride) for _, stride in flat_modes(inner)):
        return None
    with story.step(f"Look up the coordinates {inner} in {outer}") as step:
        step.lines.append("A stride k@i takes steps of k through mode i alone.")
        step.layout = compose(outer, inner)
    return step.layout


def _example(outer: Layout, inner: Layout, result: Layout) -> list[str]:
    if not is_static((outer, inner)) or product(inner.shape) < 2 or not product(outer.shape):
        return []
    if any(is_vector(stride) for _, stride in flat_modes(outer)):
        return []
    last = product(inner.shape) - 1
    return [
        f"At index {last}, say, the right layout gives {inner(last)}, the left one "
        f"takes that to {outer(inner(last))}, and the result gives {result(last)} in one go."
    ]


def _counterexample(outer: Layout, inner: Layout, guess: Layout) -> list[str]:
    if not (can_enumerate(inner, guess) and can_evaluate(outer)):
        return []
    index = first_difference(outer(offsets(inner)), offsets(guess))
    return [
        f"At index {index}, the right layout picks the left one's index {inner(index)}, which "
        f"holds the offset {outer(inner(index))}. The walks add up to the offset {guess(index)}."
    ]


def walk(
    story: Story,
    digits: Digits,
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

    def walk_mode(count: Any, stride: Any) -> Mode:
        with story.step(f"Walk {whose}{spelled((count, stride))} through {outer}") as step:
            if indices := first_values(unchecked_layout(count, stride)):
                step.lines.append(f"It picks the {'index' if count == 1 else 'indices'} {indices}.")
            before = len(digits.pieces)
            try:
                split = digits.split(count, stride)
            finally:  # a refusal comes after the part of the walk that went well
                step.lines += _moves(digits.modes, (count, stride), digits.pieces[before:])
            step.layout = unchecked_layout(*split)
            if rounds_up and indices and _is_uneven(digits, pieces := digits.pieces[before:]):
                real = from_modes([(n, pace * digits.places[digit]) for pace, n, digit in pieces])
                step.lines[0] = (
                    "The step does not divide the mode that it runs through, and starts afresh "
                    f"after each pass. It picks the indices {first_values(real)}."
                )
            if pictured and not is_one(count):
                mode = unchecked_layout(count, stride)
                if not digits.doubt() or _composes(pictured, mode):
                    step._pictures = picked(f"what {mode} picks", step.layout, pictured, mode)
                else:  # Its picture would mark cells that the mode does not pick.
                    step.lines.append("That is only a guess, which a later step must check.")
        return split

    return unchecked_layout(*split_nested(walk_mode, inner.shape, inner.stride))


def _is_uneven(digits: Digits, pieces: list[tuple[Any, Any, int]]) -> bool:
    """Return whether the pieces of one walk leave a mode with a remainder."""
    if len(pieces) < 2 or pieces[-1][2] >= len(digits.places):
        return False
    pace, _, digit = pieces[0]
    return bool(digits.modes[digit][0] % pace)


def _composes(outer: Layout, inner: Layout) -> bool:
    try:
        compose(outer, inner)
    except (SplitError, LayoutError):
        return False
    return True


def _moves(modes: list[Mode], inner: Mode, pieces: list[tuple[Any, Any, int]]) -> list[str]:
    """Describe the pieces, each (pace, count, mode), that a walk has cut from `modes`."""
    left, pace = inner
    if is_zero(pace):
        return ["A stride of 0 never moves, so it stays 0."]
    if type(left) is int and left <= 1 and not pieces:
        return ["It never takes a step, so any stride would do."]
    lines = []
    skipped = 0
    while skipped < len(modes) - 1 and known_multiple(pace, modes[skipped][0]):
        extent = modes[skipped][0]
        before, pace = pace, quotient(pace, extent)
        lines.append(
            f"Skip mode {spelled(modes[skipped])}: a step of {before} passes over all of it, and "
            f"is a step of {factor(before)} / {factor(extent)} = {pace} in the next mode."
        )
        skipped += 1
    if skipped > _NAMED_SKIPS:
        lines = [f"Skip {skipped} modes: a step of {inner[1]} is a step of {pace} in the next."]
    for pace, taken, digit in pieces:
        extent, unit = modes[digit]
        kept = spelled((taken, times(unit, pace)))
        stride = f"{factor(pace)} * {factor(unit)} = {times(unit, pace)}"
        where = f"In mode {spelled(modes[digit])}, a step of {pace} moves the offset by {stride}."
        before, left = left, 1 if taken is left else quotient(left, taken)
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
