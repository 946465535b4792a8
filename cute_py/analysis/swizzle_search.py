"""The search for a swizzle under which given accesses have no bank conflicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cute_py.analysis import transactions
from cute_py.analysis.accesses import (
    Access,
    WarpAccesses,
    element_type,
    is_tile_and_layout,
    warp_accesses,
)
from cute_py.analysis.gf2 import swizzles_within
from cute_py.analysis.numeric_layout import numeric
from cute_py.atoms import SWIZZLE_WIDTHS, hardware_swizzle
from cute_py.errors import LayoutError
from cute_py.layout import Layout, Swizzle, cosize, offset_range, require_layout

MAX_SPAN = 1 << 18
"""More elements than any GPU's shared memory holds."""

# Most swizzles fail on the first few instructions, which are tried before the rest.
_SAMPLE = 4


def find_swizzle(
    accesses: Access | Sequence[Access],
    layout: Layout,
    dtype: Any = None,
    *,
    vector: int | Sequence[int | None] | None = None,
    store: bool | Sequence[bool] = False,
) -> Swizzle | None:
    """Return a swizzle S such that no access has conflicts in `composition(S, layout)`.

    S keeps each vector whole, and only permutes the offsets of `layout`. It is `Swizzle(0, 0, 0)`
    if none is needed, else one that TMA and `wgmma` follow if that serves, else one of the fewest
    bits. Every swizzle is tried, so None means that there is none. `vector` and `store` are as in
    `bank_conflicts`: one for all accesses, or a list with one for each.

    >>> columns, rows = Layout((32, 32), (1, 32)), Layout((32, 32), (32, 1))
    >>> find_swizzle([rows, columns], Layout((32, 32), (32, 1)), "f32")
    Swizzle(5, 0, 5)
    """
    tile = numeric(require_layout(layout, "find_swizzle"), "find_swizzle")
    several = isinstance(accesses, list | tuple) and not is_tile_and_layout(accesses)
    given: Any = accesses if several else [accesses]
    if not given:
        raise LayoutError("find_swizzle needs at least one access")
    if cosize(layout) > MAX_SPAN or offset_range(layout)[0] < 0:
        raise LayoutError(
            f"find_swizzle needs offsets from 0 to {MAX_SPAN - 1:,}, which {layout} exceeds",
            "Pass the layout of a tile in shared memory.",
        )
    for access in given:
        dtype = element_type(access, layout, dtype, "find_swizzle")
    options = _for_each(vector, "vector", len(given)), _for_each(store, "store", len(given))
    wholes = [
        warp_accesses(access, layout, dtype, length, stores, "shared", "find_swizzle")
        for access, length, stores in zip(given, *options, strict=True)
    ]
    trials = [whole.first(_SAMPLE) for whole in wholes] + wholes
    offsets = tile.listed("find_swizzle")
    width = int(offsets.max()).bit_length()
    native = [hardware_swizzle(row, dtype) for row in sorted(SWIZZLE_WIDTHS)]
    identity, *others = swizzles_within(width)
    for swizzle in (identity, *native, *others):
        serves = all(_is_free(trial, swizzle) for trial in trials)
        if serves and np.isin(swizzle(offsets), offsets).all():
            return swizzle
    return None


def _for_each(option: Any, name: str, count: int) -> list[Any]:
    if not isinstance(option, list | tuple):
        return [option] * count
    if len(option) != count:
        raise LayoutError(f"{name}={option!r} needs one entry for each of {count} accesses")
    return list(option)


def _is_free(accesses: WarpAccesses, swizzle: Swizzle) -> bool:
    moved = replace(accesses, offsets=swizzle(accesses.offsets))
    if moved.broken().any():
        return False
    return bool(transactions.phase_ways(*moved.lanes(), load=moved.load).max() <= 1)
