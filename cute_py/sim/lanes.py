"""Values and masks over the lanes of a warp.

A value is a NumPy scalar if all lanes share it, else it has shape (32,). Inside a `ForEach` it may
also have shape (count, 1) or (count, 32).
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from cute_py.hardware import WARP_SIZE

Array: TypeAlias = np.ndarray[Any, Any]
Mask: TypeAlias = np.ndarray[Any, Any]
"""The lanes that run. It is never empty: None stands for no lanes."""

LANES = np.arange(WARP_SIZE)
ALL: Mask = np.ones(WARP_SIZE, bool)
"""The only mask with every lane set, so that the fast paths can test it by identity."""


def as_mask(flags: Array) -> Mask | None:
    """Return `flags` as a mask."""
    count = np.count_nonzero(flags)
    return None if count == 0 else ALL if count == flags.size else flags


def restrict(mask: Mask, condition: Any) -> Mask | None:
    """Return the lanes of `mask` in which `condition` holds."""
    if condition.ndim == 0:
        return mask if condition else None
    return as_mask(mask & condition)


def union(a: Mask | None, b: Mask | None) -> Mask | None:
    """Return the lanes that are in either."""
    return b if a is None else a if b is None else as_mask(a | b)


def first(flags: Array) -> tuple[int, ...]:
    """Return the position of the first flag that is set. Its last entry is the lane."""
    return tuple(int(i) for i in np.argwhere(flags)[0])


def spell_ranges(numbers: list[int]) -> str:
    """Abbreviate ascending numbers.

    >>> spell_ranges([0, 1, 2, 3, 7])
    '0-3, 7'
    """
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
