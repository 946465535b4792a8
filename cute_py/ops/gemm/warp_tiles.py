"""How a product is cut up for warps that multiply in their registers."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute_py as cute
from cute_py.hardware import WARP_SIZE
from cute_py.pipeline.operands import is_promoted

WARP_TILE_UNIT = 16
"""Each warp's share of a tile is a multiple of this, along M and N."""
_FMA_LANES, _FMA_DEPTH = (4, 8), 4


class WarpTiling(NamedTuple):
    """A block's tile of C, and all that goes with it."""

    m: int
    n: int
    k: int
    warps: tuple[int, int, int] = (2, 2, 1)
    """Along M, N and K. Those along K take the steps of each stage in turn."""
    stages: int = 3
    band: int = 8
    """How many rows of tiles run together, and share their operands in the L2 cache."""

    @property
    def threads(self) -> int:
        """The size of the block."""
        return WARP_SIZE * cute.size(self.warps)

    def stage_bytes(self, dtype: cute.DType) -> int:
        """Return the size of one tile of A and one of B."""
        return (self.m + self.n) * self.k * dtype.bytes

    def transposed(self) -> WarpTiling:
        """Return the tiling that does the same work on the transposed problem."""
        along_m, along_n, along_k = self.warps
        return self._replace(m=self.n, n=self.m, warps=(along_n, along_m, along_k))


def step_depth(dtype: cute.DType) -> int:
    """Return how much of K a warp loads and multiplies at a time."""
    return _FMA_DEPTH if dtype is cute.float32 else 32 // dtype.bytes


def make_mma(dtype_a: cute.DType, dtype_b: cute.DType, tiling: WarpTiling) -> cute.TiledMMA:
    """Return one step of the warps along M and N."""
    along_m, along_n, _ = tiling.warps
    if dtype_a is cute.float32:
        rows, columns = _FMA_LANES
        lanes = cute.Layout(
            ((rows, along_m), (columns, along_n)), ((columns, WARP_SIZE), (1, WARP_SIZE * along_m))
        )
        return cute.make_tiled_mma(cute.atoms.fma(dtype_a), lanes)
    tile = (WARP_TILE_UNIT * along_m, WARP_TILE_UNIT * along_n)
    return cute.make_tiled_mma(cute.atoms.mma_sync((dtype_a, dtype_b)), (along_m, along_n), tile)


def choose_warp_tiling(sizes: Any, dtype: cute.DType, sm_count: int) -> WarpTiling:
    """Return the largest tiling that keeps most multiprocessors busy and is mostly inside C.

    None needs more than 96 KiB, which every GPU has.
    """
    m, n, _, batch = sizes
    k = 128 // dtype.bytes
    if dtype is cute.float64:
        large = WarpTiling(128, 64, k, (4, 2, 1), 4)
    elif dtype is cute.float32 or is_promoted(dtype):  # these need more registers for each sum
        large = WarpTiling(128, 128, k, (4, 2, 1))
    else:
        large = WarpTiling(128, 128, k)
    for tiling in (large, WarpTiling(64, 64, k, (2, 2, 1), 4)):
        blocks = cute.size(cute.ceil_div((m, n), (tiling.m, tiling.n))) * batch
        if 4 * blocks >= 3 * sm_count and 2 * m > tiling.m and 2 * n > tiling.n:
            return tiling
    return WarpTiling(32, 32, 2 * k, (2, 1, 2), 4)
