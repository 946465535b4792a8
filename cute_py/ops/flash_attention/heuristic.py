"""The choice of the Hopper kernel's tiles."""

from __future__ import annotations

from typing import NamedTuple

import cute_py as cute
from cute_py.hardware import WGMMA_M

_BEARABLE_WASTE = 1.2  # about how much faster three consumers get through queries than two


class AttentionConfig(NamedTuple):
    """A block has `queries` of one head, and goes through its keys `keys` at a time."""

    queries: int
    keys: int
    stages: int = 2
    subtile: int = 64
    """The columns of an epilogue subtile."""
    band_waves: int = 4
    """About how many tiles each block gets from one band of causal heads."""

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply, each with one wgmma's rows."""
        return self.queries // WGMMA_M


def choose(
    dim: int, causal: bool, heads: int, queries: int, keys: int, sm_count: int
) -> AttentionConfig:
    """Return the configuration for `heads` pairs of sequences, those of all batches."""

    def rows_per_block(rows: int) -> int:
        return int(cute.ceil_div(heads * cute.ceil_div(queries, rows), sm_count) * rows)

    if dim == 64:
        # The softmax takes as long as the products, and a third warpgroup hides more of it.
        has_three = rows_per_block(192) <= _BEARABLE_WASTE * rows_per_block(128)
        return AttentionConfig(192 if has_three else 128, 128, stages=3, band_waves=6)
    if dim == 256:
        return AttentionConfig(128, 64, subtile=128)
    if not causal and keys >= 4096:  # where the overhang is small
        return AttentionConfig(128, 176)
    return AttentionConfig(128, 128, subtile=128)
