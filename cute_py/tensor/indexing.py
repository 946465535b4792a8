"""Subscripts of tensors: Python's spellings of a coordinate, and its range."""

from __future__ import annotations

from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cute_py.arithmetic import Arithmetic, Int
from cute_py.errors import LayoutError, OutOfBoundsError
from cute_py.layout import (
    CoordVector,
    DynamicInt,
    IntTuple,
    is_static,
    known_at_most,
    leaves,
    product,
    show,
    wrap,
)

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
