"""From an offset back to its coordinates."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cute_py.analysis.numeric_layout import Numeric, numeric, require_ints
from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    Layout,
    Swizzle,
    as_integer,
    flat_modes,
    idx2crd,
    merge,
    offset_range,
)
from cute_py.tensor import Tensor

MAX_CANDIDATES = 1 << 16


def coordinates_at(layout: Layout | ComposedLayout | Tensor, offset: int) -> list[tuple[int, ...]]:
    """Return every coordinate that has `offset`, in the order of their indices.

    A coordinate has one index for each top-level mode, as the array of `offsets` does.

    >>> padded, repeated = Layout((4, 8), (9, 1)), Layout((2, 4), (0, 1))
    >>> coordinates_at(padded, 11), coordinates_at(padded, 8), coordinates_at(repeated, 3)
    ([(1, 2)], [], [(0, 3), (1, 3)])
    """
    function = numeric(layout, "coordinates_at")
    offset = as_integer(offset, "the offset")
    require_ints((offset,), "the offset", "coordinates_at")
    if function.size == 0:
        return []
    composed, target = function.layout, offset - function.origin
    if isinstance(composed, Layout):
        indices = _solve(function, target, offset)
    elif isinstance(composed.outer, Swizzle):
        indices = _solve(function, composed.outer(target) - composed.offset, offset)
    else:
        found = np.flatnonzero(function.listed("coordinates_at") == offset)
        _require_few(len(found), function, offset)
        indices = found.tolist()
    extents = function.extents
    return [idx2crd(index, extents) for index in sorted(indices)]


def _solve(function: Numeric, target: int, offset: int) -> list[int]:
    """Return the indices at which `function.inner` is `target`, fixing the longest stride first."""
    modes, below = [], 1
    for extent, stride in merge(flat_modes(function.inner)):
        modes.append((extent, stride, below))
        below *= extent
    modes.sort(key=lambda mode: -abs(mode[1]))
    # A mode that runs backwards is counted from its far end.
    partial: list[tuple[int, int]] = [(0, target - offset_range(function.inner)[0])]
    for position, (extent, stride, below) in enumerate(modes):
        later = [(n, abs(step)) for n, step, _ in modes[position + 1 :]]
        span, divisor = sum((n - 1) * step for n, step in later), math.gcd(*(s for _, s in later))
        choices = [_digits(rest, extent, abs(stride), span, divisor) for _, rest in partial]
        _require_few(sum(map(_length, choices)), function, offset)
        partial = [
            (index + below * (extent - 1 - d if stride < 0 else d), rest - d * abs(stride))
            for (index, rest), digits in zip(partial, choices, strict=True)
            for d in digits
        ]
    return [index for index, rest in partial if rest == 0]


def _digits(rest: int, extent: int, stride: int, span: int, divisor: int) -> range:
    """Return the digits that leave of `rest` a multiple of `divisor` from 0 to `span`."""
    if stride == 0:
        return range(0 if rest else extent)
    low, high = max(0, -((span - rest) // stride)), min(extent - 1, rest // stride)
    common = math.gcd(stride, divisor)
    if rest % common:
        return range(0)
    period = divisor // common or 1
    residue = rest // common * pow(stride // common, -1, period)
    return range(low + (residue - low) % period, high + 1, period)


def _length(digits: range) -> int:
    return len(digits[: MAX_CANDIDATES + 1])  # `len` overflows on a longer range


def _require_few(count: int, function: Any, offset: int) -> None:
    if count > MAX_CANDIDATES:
        raise LayoutError(
            f"more than {MAX_CANDIDATES:,} coordinates of {function} may have the offset {offset}",
            "Slice away the modes that repeat or overlap.",
        )
