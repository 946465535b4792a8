"""Subscripts of tensors: Python's spellings of a coordinate, and its range."""

from __future__ import annotations

from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cute_py.arithmetic import Arithmetic, Int
from cute_py.errors import LayoutError, OutOfBoundsError
from cute_py.layout import (
    ComposedLayout,
    CoordVector,
    DynamicInt,
    IntTuple,
    Layout,
    as_integer,
    coalesce,
    divide_up,
    flat_modes,
    is_static,
    known_at_most,
    known_multiple,
    known_sign,
    leaves,
    make_layout,
    plus,
    product,
    require_numbers,
    show,
    times,
    wrap,
)
from cute_py.tensor.dtypes import int64

Subscript: TypeAlias = Int | slice | EllipsisType | tuple["Subscript", ...] | None
"""A coordinate that may also hold `:`, `...` and ranges."""


class Index(NamedTuple):
    """A run-time index, and the extent that it must stay below."""

    value: Int
    extent: Int
    hint: str = ""
    """What to tell whoever lets it get outside."""


Indices = tuple[Index, ...]


def normalise(coord: Any, shape: IntTuple) -> Any:
    """Return `coord` with None for each `:`, and for as many modes as `...` stands for.

    Ranges stay, as entries of the outermost tuple. One that stands alone is for the first mode.
    """
    return _normalise((coord, ...) if _is_range(coord) else coord, shape, 0)


def _is_range(entry: Any) -> bool:
    return isinstance(entry, slice) and any(
        part is not None for part in (entry.start, entry.stop, entry.step)
    )


def _normalise(coord: Any, shape: IntTuple, depth: int) -> Any:
    if _is_range(coord):
        if depth > 1:
            raise LayoutError("a range cuts a whole mode, not a nested one", "Flatten it first.")
        return coord
    if coord is Ellipsis or isinstance(coord, slice):
        return None
    if isinstance(coord, np.ndarray) and coord.ndim:
        raise LayoutError("a tensor takes one coordinate, not an array", "Index its `.numpy()`.")
    if isinstance(coord, Arithmetic) and hasattr(coord, "shape"):
        raise LayoutError(
            f"a tensor takes one coordinate, not {coord!r}",
            "With tiles of indices, use tile.gather or tile.scatter. Otherwise, loop over them.",
        )
    if isinstance(coord, float) or getattr(getattr(coord, "dtype", None), "is_float", False):
        raise LayoutError("an index must be an integer, not a float", "Divide with `//`.")
    if not isinstance(coord, tuple | list | CoordVector):
        return coord
    entries, modes = list(coord), wrap(shape)
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if dots:
        entries[dots[0] : dots[0] + 1] = [None] * (len(modes) - len(entries) + 1)
    if len(entries) != len(modes) or len(dots) > 1:
        raise LayoutError(
            f"this subscript has {len(entries)} entries, but the shape {show(shape)} has "
            f"{len(modes)} modes",
            "Give one entry for each mode, with at most one `...`, or a single index for all.",
        )
    return tuple(
        _normalise(entry, mode, depth + 1) for entry, mode in zip(entries, modes, strict=True)
    )


def assume_natural(coord: Any, shape: IntTuple) -> Any:
    """Return `coord`, taken not to be negative where that saves work. `check` sees to that."""
    if isinstance(coord, tuple):
        return tuple(map(assume_natural, coord, wrap(shape))) + coord[len(wrap(shape)) :]
    is_split = isinstance(coord, DynamicInt) and len(leaves(shape)) > 1
    return coord._as_natural() if is_split else coord


def check(coord: Any, shape: IntTuple, hint: str = "") -> Indices:
    """Refuse a static index outside `shape`; return the run-time ones that may be, with extents."""
    if coord is None:
        return ()
    if isinstance(coord, tuple):
        modes = zip(coord, wrap(shape), strict=False)
        return tuple(index for entry, mode in modes for index in check(entry, mode, hint))
    extent = product(shape)
    if known_at_most(0, coord) and known_at_most(coord + 1, extent):
        return ()
    if is_static(coord) and (coord < 0 or is_static(extent)):
        advice = "Indices do not count back from the end." if coord < 0 else hint and f"{hint}."
        raise OutOfBoundsError(f"index {coord} is outside a mode of size {extent}", advice)
    return (Index(coord, extent, hint),)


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
