"""Converting a layout within warps: the steps that it takes, if it can be done."""

from __future__ import annotations

import functools
from typing import NamedTuple

from cute_py.tile.layouts.bits import Bit, BitLayout


class Swap(NamedTuple):
    """A bit of the register's number goes to a `position` of the thread's number.

    The bit that was there comes to the registers, for which lanes trade half their elements. If
    threads held copies there, each just keeps its half.
    """

    position: int
    bit: Bit
    result: BitLayout


class Shuffles(NamedTuple):
    swaps: tuple[Swap, ...]
    gathers: bool
    """Whether each lane then has to read all its elements from others."""


@functools.lru_cache(1 << 14)
def plan_shuffles(source: BitLayout, target: BitLayout) -> Shuffles | None:
    """Return the steps, or None if elements have to go from one warp to another."""
    for have, want in zip(source.warps, target.warps, strict=True):
        if have != want and (have is not None or want in source.warps):
            return None
    swaps = []
    layout = source
    # Those in the warps' positions go first, as they can go nowhere else.
    for wanted, bit in reversed(list(enumerate(target.threads))):
        if bit is None or bit not in layout.values:
            continue
        free = [i for i, x in enumerate(layout.lanes) if x is None or x in target.values]
        is_direct = layout.threads[wanted] is None or wanted in free
        if not (is_direct or free):
            return None
        position = wanted if is_direct else free[0]
        threads = list(layout.threads)
        displaced, threads[position] = threads[position], bit
        values = (displaced if x == bit else x for x in layout.values)
        layout = BitLayout(layout.shape, tuple(threads), tuple(x for x in values if x))
        swaps.append(Swap(position, bit, layout))
    return Shuffles(tuple(swaps), layout.threads != target.threads)
