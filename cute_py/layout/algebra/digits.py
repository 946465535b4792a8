"""The core of composition: which digits of a layout's index each mode of another one steps.

A coalesced layout reads its index as a mixed-radix number, one digit for each mode, and is linear
in those digits. So `outer(inner(i))` is a layout if each mode of `inner` splits into pieces that
step a single digit, and the pieces that share a digit never add up to a carry out of it.
"""

from bisect import bisect_right
from typing import Any

from cute_py.arithmetic import Int
from cute_py.layout.flat import Mode, transpose
from cute_py.layout.integers.queries import (
    if_multiple,
    is_one,
    is_static,
    is_zero,
    known_at_most,
    known_multiple,
    known_sign,
    plus,
    quotient,
    times,
)


class SplitError(Exception):
    """A mode cannot be split along the digits. The caller adds the operands to the reason."""


def unsettled(problem: str, a: Int, b: Int) -> str:
    """Return the reason for a `SplitError` that would not arise if `a` were a multiple of `b`."""
    return f"{problem}. {if_multiple(a, b)}".rstrip(". ")


class Digits:
    """The coalesced modes of an outer layout, with the pieces that have stepped each so far."""

    __slots__ = ("modes", "pieces", "places", "uneven")

    def __init__(self, modes: list[Mode]) -> None:
        self.modes = modes
        self.pieces: list[tuple[Int, Int, int]] = []  # (step in units of the digit, count, digit)
        self.uneven = ""  # why a mode ran over into the next digit with a remainder, if one did
        self.places = places = [1]  # each digit's place value, as far as those are static
        for extent, _ in modes[:-1]:
            if type(extent) is not int:
                break
            places.append(places[-1] * extent)

    def split(self, count: Int, step: Int) -> tuple[Any, ...]:
        """Return the shape and stride that the inner mode `count:step` becomes, as in CuTe C++."""
        if type(step) is int and step == 0:
            return count, 0
        modes = self.modes
        last = len(modes) - 1
        if not last:
            self.pieces.append((step, count, 0))
            return count, times(modes[0][1], step)
        if type(count) is int and count <= 1:
            return count, self._idle_stride(step)
        split: list[Mode] = []
        left = count
        first, pace = self._skip_digits(step)
        for digit in range(first, last):
            extent, unit = modes[digit]
            if known_multiple(pace, extent):
                pace = quotient(pace, extent)
                continue
            taken, left = self._take(left, pace, modes[digit], (count, step))
            self.pieces.append((pace, taken, digit))
            split.append((taken, times(unit, pace)))
            if is_one(left):
                break
            pace = -1 if type(pace) is int and pace < 0 else 1
        else:
            self.pieces.append((pace, left, last))
            split.append((left, times(modes[last][1], pace)))
        return split[0] if len(split) == 1 else transpose(split)

    def _skip_digits(self, step: Int) -> tuple[int, Int]:
        """Return a digit beneath which `step` changes nothing, and the step in its units.

        Walking up from digit 0 for every inner mode would take quadratic time.
        """
        if type(step) is int:
            digit = bisect_right(self.places, abs(step)) - 1
            pace, remainder = divmod(step, self.places[digit])
            if not remainder:
                return digit, pace
        return 0, step

    def _idle_stride(self, step: Int) -> Int:
        """Return C++'s stride for a mode that never steps, for which any stride is right."""
        if type(step) is not int or len(self.places) < len(self.modes):
            return 0
        place = self.places[-1]
        return times(self.modes[-1][1], -(-step // place) if step > 0 else step // place)

    def _take(self, count: Int, step: Int, outer: Mode, inner: Mode) -> tuple[Int, Int]:
        """Return how many of `count` steps fall in one digit, and how many such runs there are."""
        extent = outer[0]
        if type(count) is int and type(step) is int and type(extent) is int:
            room: Int = -(-extent // abs(step))
            if count <= room:
                return count, 1
            if room > 1 and count % room == 0:
                if extent % step:
                    self.uneven = _reason(inner, outer, f"the step {step} does not divide {extent}")
                return room, count // room
            if extent % step:
                problem = f"neither of the step {step} and the extent {extent} divides the other"
            else:
                problem = f"its {count} steps are not a multiple of the {room} that fit there"
            raise SplitError(_reason(inner, outer, problem))
        step = abs(step) if type(step) is int else step
        needed: Mode = (extent, times(step, count)) if type(extent) is not int else (step, extent)
        if known_sign(step) != 1:
            needed = (step, extent)
        else:
            if _fits(times(step, count - 1) + 1, extent, times(step, count)):
                return count, 1
            if known_multiple(extent, step):
                room = quotient(extent, step)
                if known_multiple(count, room):
                    return room, quotient(count, room)
                if type(room) is int:
                    needed = (count, room)
        problem = f"mode {_show(inner)} may run past the end of mode {_show(outer)}"
        raise SplitError(unsettled(problem, *needed))

    def doubt(self) -> str:
        """Return why the pieces may not add up to the composition, or "" if they certainly do."""
        if self.uneven or len(self.pieces) < 2 or len(self.modes) < 2:
            return self.uneven
        stepped: dict[int, list[Mode]] = {}
        for step, count, digit in self.pieces:
            stepped.setdefault(digit, []).append((count, step))
        # A negative index mirrors a positive one, so steps of one sign are as good as positive.
        if len(stepped) > 1 and len({known_sign(step) for step, _, _ in self.pieces}) > 1:
            return "strides of opposite signs borrow from one mode for another"
        stepped.pop(len(self.modes) - 1, None)  # the last digit has no end to carry out of
        for digit, pieces in sorted(stepped.items()):
            if len(pieces) > 1 and (carry := _carry(pieces, self.modes[digit])):
                return carry
        return ""

    def rounded_up_place(self) -> int | None:
        """Return the place value above the lowest static digit that a piece runs past, if any."""
        last = len(self.modes) - 1
        digits = [d for step, n, d in self.pieces if d < last and step * n > self.modes[d][0]]
        return self.places[min(digits) + 1] if digits else None

    def missed(self, *, by_offset: bool = False) -> str:
        """Return which static digit's value no sum of pieces reaches, or "" if all are reached.

        With `by_offset`, digits of stride 0 do not count, since their values share one offset.
        """
        reach: list[Int] = [1] * len(self.modes)
        for step, count, digit in sorted(self.pieces):
            if 0 < step <= reach[digit]:
                reach[digit] += step * (count - 1)
        for digit, outer in enumerate(self.modes):
            if reach[digit] < outer[0] and not (by_offset and is_zero(outer[1])):
                return f"no tile holds position {reach[digit]} of mode {_show(outer)}"
        return ""


def _carry(pieces: list[Mode], outer: Mode) -> str:
    """Return how the pieces within one digit may add up to a carry, or "" if they cannot."""
    pieces = [(count, abs(step) if type(step) is int else step) for count, step in pieces]
    reach: Int = 1
    for count, step in pieces:
        reach = plus(reach, times(step, count - 1))
    for count, step in pieces:
        if _fits(reach, outer[0], times(step, count)):
            return ""
    if known_multiple(outer[0], reach):
        return ""
    carry = "carries" if is_static((reach, outer[0])) else "may carry"
    problem = (
        f"the steps {' and '.join(map(_show, pieces))} add up to {reach - 1} "
        f"within mode {_show(outer)}, which {carry} into the next mode"
    )
    spans = [times(step, count) for count, step in pieces]
    return unsettled(problem, outer[0], next((s for s in spans if known_at_most(reach, s)), reach))


def _fits(reach: Int, extent: Int, span: Int) -> bool:
    """Return whether `reach <= extent`, given that an outer layout of extent 0 has no values."""
    if type(reach) is int and type(extent) is int:
        return reach <= extent
    return known_at_most(reach, extent) or (
        known_at_most(reach, span) and known_multiple(extent, span)
    )


def _show(mode: Mode) -> str:
    return f"{mode[0]}:{mode[1]}"


def _reason(inner: Mode, outer: Mode, problem: str) -> str:
    return f"mode {_show(inner)} runs past the end of mode {_show(outer)}, and {problem}"
