"""Merging the summaries of all threads of a row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.hardware import WARP_SIZE
from cute_py.ops.normalization.heuristic import Access, Tiling

Summary = tuple[Any, ...]
Merge = Callable[[Summary, Summary], Summary]


def row_total(summary: Summary, merge: Merge, access: Access, tiling: Tiling) -> Any:
    """Return the row's summary, merged in the order of its threads."""
    if tiling.threads == 1:
        return summary
    if not access.is_across:
        return cute.cluster_reduce(summary, merge, width=tiling.threads)
    table = cute.make_smem_tensor(((tiling.rows, tiling.threads), len(summary)), summary[0].dtype)
    lane, own = divmod(cute.thread_idx().x, tiling.rows)
    for i, number in enumerate(summary):
        table[(own, lane), i] = number
    cute.sync_threads()
    parts = (tuple(table[(own, i), None]) for i in range(tiling.threads))
    return functools.reduce(merge, parts)


def in_any_row(flag: Any, access: Access, tiling: Tiling) -> Any:
    """Return whether a row's `flag` is set in any of the rows that call `row_total` together."""
    # A row's threads agree anyway, but the vote shows the compiler that warps do not diverge.
    if tiling.rows == 1 or (tiling.threads <= WARP_SIZE and not access.is_across):
        return cute.warp_any(flag)
    return cute.block_reduce(flag, "max")
