"""Brute force, for the rare small cases that the modes alone do not settle."""

from __future__ import annotations

from typing import Any

import numpy as np

from cute_py.arithmetic import Int
from cute_py.layout.basis import is_vector
from cute_py.layout.flat import flat_modes
from cute_py.layout.integers.queries import is_static
from cute_py.layout.layout import Layout
from cute_py.layout.tuples import leaves, product

MAX_ELEMENTS = 1 << 16

# An index, an extent or a sum of strides below this keeps every product within int64.
_MAX_FACTOR = 1 << 31


def can_evaluate(layout: Layout) -> bool:
    """Return whether `layout` gives exact values on the `offsets` of an enumerable layout."""
    return (
        is_static(layout)
        and all(extent < _MAX_FACTOR for extent in leaves(layout.shape))
        and sum(map(_magnitude, leaves(layout.stride))) < _MAX_FACTOR
    )


def can_enumerate(*layouts: Layout) -> bool:
    """Return whether the layouts are static and small enough to list quickly and exactly."""
    return all(
        is_static(layout)
        and product(layout.shape) <= MAX_ELEMENTS
        and sum(extent * _magnitude(stride) for extent, stride in flat_modes(layout)) < _MAX_FACTOR
        for layout in layouts
    )


def offsets(layout: Layout) -> Any:
    """Return the value of `layout` at each of its indices, as an array or a vector of arrays."""
    return layout(np.arange(product(layout.shape)))


def first_difference(a: np.ndarray, b: np.ndarray) -> int | None:
    """Return the first index at which two results of `offsets` differ, or None."""
    # Beside vectors, a layout that never moves gives plain zeros.
    entries = _entries(a + b * -1) if is_vector(a) == is_vector(b) else _entries(a) + _entries(b)
    return min((int(np.flatnonzero(entry)[0]) for entry in entries if np.any(entry)), default=None)


def _entries(value: object) -> tuple[int, ...]:
    return leaves(value.entries if is_vector(value) else value)


def _magnitude(stride: Int) -> int:
    return sum(map(abs, _entries(stride)))
