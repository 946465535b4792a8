"""What the heuristics of matmul and convolution share of their model of Hopper's time.

Times are microseconds, fitted to 19 shapes on an H100 and an H200. A k-tile is 128 bytes deep.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import cute_py as cute
from cute_py.hardware import LINE_BYTES, WGMMA_M
from cute_py.ops.gemm.hopper import HopperConfig

if TYPE_CHECKING:
    from cute_py.layout import Major

FITTED_STAGES = 12
"""The heuristics ask for so many, since the times were measured with no more."""
LEAST_K_TILE = 0.16
PER_STORED_OUTPUT = 1e-4
NEARLY_ALL_SMS = 0.95
_PER_SHARED_LINE = 4.4e-4
_PER_MULTIPLIED_OUTPUT = 7.8e-6
_FEWEST_K_TILES_IN_A_SPLIT = 4


class Workload(NamedTuple):
    """What a heuristic's choice depends on."""

    sizes: tuple[Any, ...]
    """M, N, K and the number of products: traced, until `cute.static` passes them as ints."""
    dtype: cute.DType
    majors: tuple[Major | None, ...]
    """Of A (M, K), B (N, K) and C (M, N)."""
    is_fused: bool
    sm_count: int

    def transposed(self) -> Workload:
        """Return the workload of B times A."""
        m, n, k, batch = self.sizes
        a, b, c = self.majors
        other = cute.RowMajor if c is cute.ColMajor else cute.ColMajor
        return self._replace(sizes=(n, m, k, batch), majors=(b, a, other))

    @property
    def k_tiles(self) -> int:
        """The length of the mainloop."""
        return -(-self.sizes[2] // self.dtype.count_in(LINE_BYTES))

    def waves(self, config: HopperConfig) -> tuple[int, int]:
        """Return how many tiles the busiest block has, and how many blocks there are."""
        m, n, _, batch = self.sizes
        return config.waves(m, n, batch, self.sm_count)

    def with_split_k(self, config: HopperConfig) -> Iterator[HopperConfig]:
        """Yield `config`, and if it leaves most SMs idle, its variant that splits K among them."""
        yield config
        waves, blocks = self.waves(config)
        splits = min(self.sm_count // blocks, self.k_tiles // _FEWEST_K_TILES_IN_A_SPLIT)
        if waves == 1 and splits > 1:
            yield _split(config, splits)


@functools.cache  # Each new size of a call goes through all the candidates.
def _split(config: HopperConfig, splits: int) -> HopperConfig:
    return replace(config, splits=splits)


def k_tile_microseconds(config: HopperConfig) -> float:
    """Return how long a busy SM takes for a k-tile, if its loads keep up."""
    # TMA writes each line once. Each 64 rows of the tile then read their own, and all of B's.
    lines = config.m + config.n + config.m // WGMMA_M * (WGMMA_M + config.n)
    return lines * _PER_SHARED_LINE + config.m * config.n * _PER_MULTIPLIED_OUTPUT


class ReductionCost(NamedTuple):
    """The time of the second kernel of split-K."""

    launch: float
    per_partial_sum: float

    def microseconds(self, work: Workload, splits: int) -> float:
        """Return what it adds to a product in so many `splits`."""
        m, n, _, batch = work.sizes
        return self.launch + m * n * batch * splits * self.per_partial_sum if splits > 1 else 0.0


# It is one kernel, but each heuristic was fitted apart, and either value would change the other's
# choices. Convolutions so split K more readily.
MATMUL_REDUCTION = ReductionCost(2.5, 2.5e-6)
CONVOLUTION_REDUCTION = ReductionCost(0.7, 3.5e-6)
