"""The order of a single wave's tiles that asks the L2 cache for the least.

Hopper gives consecutive blocks to one group of multiprocessors, and merges the group's requests
for a line. So a group should work on a compact patch of C, which has few lines of A and B.
"""

from __future__ import annotations

from dataclasses import replace

from cute_py.pipeline.tiling import HopperConfig

_GROUP = 16
_BANDS = (1, 2, 4)


def in_patches(plan: HopperConfig, rows: int, columns: int) -> HopperConfig:
    """Return the plan for one wave of `rows` by `columns` tiles.

    It does not overlap the previous kernel, since blocks that start early go wherever is free.
    """

    def lines(band: int) -> float:
        """Return how many a group reads in a step, on average over where it starts."""
        height = min(rows, band + (_GROUP - 1) / columns)
        width = min(columns, 1 + (_GROUP - 1) / band)
        return height * plan.m + width * plan.n

    best = min((rows, *(band for band in _BANDS if 2 * band <= rows)), key=lines)
    if best == rows:  # The grid's own order, which takes no division.
        return replace(plan, overlaps=False)
    return replace(plan, overlaps=False, persists=True, band=best)
