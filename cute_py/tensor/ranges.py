"""Subscripts `lo:hi`, with Python's meaning, whether or not their ends are known yet."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    DynamicInt,
    Layout,
    as_integer,
    coalesce,
    divide_up,
    flat_modes,
    is_static,
    known_multiple,
    known_sign,
    make_layout,
    plus,
    require_numbers,
    times,
)
from cute_py.tensor.dtypes import int64

_ALIGNMENTS = (16, 8, 4, 2, 1)


class Range(NamedTuple):
    """`extent` indices, `step` apart, from `first` on."""

    first: Any
    extent: Any
    step: int


def resolve(part: slice, extent: Any) -> Range:
    """Return the indices that `part` picks from a mode of this extent."""
    step = 1 if part.step is None else as_integer(part.step, "the step of a range")
    if type(step) is not int or step < 1:
        raise LayoutError(f"the step of a range is a positive Python int, not {step}")
    start = 0 if part.start is None else as_integer(part.start, "the start of a range")
    stop = extent if part.stop is None else as_integer(part.stop, "the end of a range")
    require_numbers((start, stop, extent), "a range")
    first, end = _from_start(start, extent), _from_start(stop, extent)
    # A start past the end gives no elements, so it may stay there, and keep its alignment.
    unit = next(n for n in _ALIGNMENTS if known_multiple(first, n))
    if not is_static(first):
        first = _pick(min, first, times(divide_up(extent, unit), unit))
    elif is_static(extent):
        first = min(first, extent)
    end = _pick(min, end, extent)
    first, end = _as_index(first), _as_index(end)
    return Range(first, divide_up(_pick(max, end - first, 0), step), step)


def _from_start(end: Any, extent: Any) -> Any:
    """Return an end of a range that may count back, as a distance from the start of the mode."""
    if isinstance(end, DynamicInt) and end.dtype.kind == "uint":
        end = end.to(int64)
    if known_sign(end) == 1:
        return end
    return _pick(max, end + (end < 0) * extent, 0)


def _pick(extreme: Any, *numbers: Any) -> Any:
    traced: Any = next((x for x in numbers if isinstance(x, DynamicInt)), None)
    return extreme(numbers) if traced is None else traced._operate(extreme, *numbers)


def _as_index(number: Any) -> Any:
    return number if is_static(number) else number._as_index()


def cut(layout: Any, ranges: tuple[Range | None, ...]) -> tuple[Any, Any]:
    """Return a layout with a range taken from some of its modes, and the offset of its origin."""
    if isinstance(layout, ComposedLayout):
        inner, offset = cut(layout.inner, ranges)
        return ComposedLayout(layout.outer, plus(layout.offset, offset), inner), 0
    modes, offset = list(layout), 0
    for i, part in enumerate(ranges):
        if part is not None:
            (_, stride), *others = flat_modes(coalesce(modes[i]))
            if others:
                raise LayoutError(
                    f"mode {i} is made of several, so no one stride steps through a range of it",
                    "Take the range before tiling, or cut the mode with cute.local_tile.",
                )
            modes[i] = Layout(part.extent, times(stride, part.step))
            offset = plus(offset, times(stride, part.first))
    return make_layout(*modes), offset
