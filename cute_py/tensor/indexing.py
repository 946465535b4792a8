"""Subscripts of tensors: Python's spellings of a coordinate, its range check, and ranges `lo:hi`.

A range has Python's meaning, whether or not its ends are known yet.
"""

from collections.abc import Callable
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cute_py import layout as algebra
from cute_py.arithmetic import Arithmetic, Int
from cute_py.errors import LayoutError, OutOfBoundsError
from cute_py.layout import ComposedLayout, Coord, CoordVector, DynamicInt, IntTuple, Layout, wrap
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


def normalise(coord: Subscript, shape: IntTuple) -> Any:
    """Return `coord` with None for each `:`, and for as many modes as `...` stands for.

    Ranges stay, as entries of the outermost tuple. One that stands alone is for the first mode.
    """
    return _normalise((coord, ...) if _is_range(coord) else coord, shape, 0)


def _is_range(entry: object) -> bool:
    return isinstance(entry, slice) and any(
        part is not None for part in (entry.start, entry.stop, entry.step)
    )


def _normalise(coord: object, shape: IntTuple, depth: int) -> object:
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
    entries = list(coord)
    modes = wrap(shape)
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if dots:
        entries[dots[0] : dots[0] + 1] = [None] * (len(modes) - len(entries) + 1)
    if len(entries) != len(modes) or len(dots) > 1:
        raise LayoutError(
            f"this subscript has {len(entries)} entries, but the shape {algebra.show(shape)} has "
            f"{len(modes)} modes",
            "Give one entry for each mode, with at most one `...`, or a single index for all.",
        )
    return tuple(_normalise(entry, modes[i], depth + 1) for i, entry in enumerate(entries))


def assume_natural(coord: Coord, shape: IntTuple) -> Coord:
    """Return `coord`, taken not to be negative where that saves work. See `check_index`."""
    if isinstance(coord, tuple):
        return tuple(map(assume_natural, coord, wrap(shape))) + coord[len(wrap(shape)) :]
    if isinstance(coord, DynamicInt) and len(algebra.leaves(shape)) > 1:
        return coord._as_natural()
    return coord


def check_index(coord: Coord, shape: IntTuple, hint: str = "") -> Indices:
    """Refuse a static index outside `shape`; return the run-time ones that may be, with extents."""
    if coord is None:
        return ()
    if isinstance(coord, tuple):
        modes = zip(coord, wrap(shape), strict=False)
        return tuple(index for entry, mode in modes for index in check_index(entry, mode, hint))
    extent = algebra.product(shape)
    if algebra.known_at_most(0, coord) and algebra.known_at_most(coord + 1, extent):
        return ()
    if algebra.is_static(coord) and (coord < 0 or algebra.is_static(extent)):
        advice = f"{hint}." if hint else ""
        if coord < 0:
            advice = "Indices do not count back from the end."
        raise OutOfBoundsError(f"index {coord} is outside a mode of size {extent}", advice)
    return (Index(coord, extent, hint),)


_ALIGNMENTS = (16, 8, 4, 2, 1)


class StridedRange(NamedTuple):
    """`extent` indices, `step` apart, from `first` on."""

    first: Int
    extent: Int
    step: int


def resolve(part: slice, extent: Int) -> StridedRange:
    """Return the indices that `part` picks from a mode of this extent."""
    step = 1 if part.step is None else algebra.as_integer(part.step, "the step of a range")
    if type(step) is not int or step < 1:
        raise LayoutError(f"the step of a range is a positive Python int, not {step}")
    start = 0 if part.start is None else algebra.as_integer(part.start, "the start of a range")
    stop = extent if part.stop is None else algebra.as_integer(part.stop, "the end of a range")
    algebra.require_numbers((start, stop, extent), "a range")
    first, end = _wrap_negative(start, extent), _wrap_negative(stop, extent)
    # A start past the end gives no elements, so it may stay there, and keep its alignment.
    unit = next(n for n in _ALIGNMENTS if algebra.known_multiple(first, n))
    if not algebra.is_static(first):
        first = min_or_max(min, first, algebra.times(algebra.divide_up(extent, unit), unit))
    elif algebra.is_static(extent):
        first = min(first, extent)
    end = min_or_max(min, end, extent)
    first, end = (x._as_index() if isinstance(x, DynamicInt) else x for x in (first, end))
    return StridedRange(first, algebra.divide_up(min_or_max(max, end - first, 0), step), step)


def _wrap_negative(end: Int, extent: Int) -> Int:
    """Return an end of a range that may count back, as a distance from the start of the mode."""
    if isinstance(end, DynamicInt) and end.dtype.kind == "uint":
        end = end.to(int64)
    if algebra.known_sign(end) == 1:
        return end
    return min_or_max(max, end + (end < 0) * extent, 0)


def min_or_max(pick: Callable[..., Int], *numbers: Int) -> Int:
    """Return `min` or `max` of static and traced integers."""
    traced = next((x for x in numbers if isinstance(x, DynamicInt)), None)
    return pick(numbers) if traced is None else traced._operate(pick, *numbers)


def narrow(
    layout: Layout | ComposedLayout, ranges: tuple[StridedRange | None, ...]
) -> tuple[Layout | ComposedLayout, Int]:
    """Return a layout with a range taken from some of its modes, and the offset of its origin."""
    modes = list(algebra.inner_layout(layout, "a range"))
    offset: Int = 0
    for i, part in enumerate(ranges):
        if part is not None:
            (_, stride), *others = algebra.flat_modes(algebra.coalesce(modes[i]))
            if others:
                raise LayoutError(
                    f"mode {i} is made of several, so no one stride steps through a range of it",
                    "Take the range before tiling, or cut the mode with cute.local_tile.",
                )
            modes[i] = Layout(part.extent, algebra.times(stride, part.step))
            offset = algebra.plus(offset, algebra.times(stride, part.first))
    inner = algebra.make_layout(*modes)
    if isinstance(layout, ComposedLayout):
        return ComposedLayout(layout.outer, algebra.plus(layout.offset, offset), inner), 0
    return inner, offset
