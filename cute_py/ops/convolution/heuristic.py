"""The choice of a convolution's configuration, with TMA or with gathering."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ops.gemm import ampere, cost_model
from cute_py.ops.gemm.cost_model import Workload
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import WarpTiling

# (pixels, filters, warpgroups), with the pixels along M.
_TILES = [
    *((256, n, (2, 1)) for n in (128, 64, 32, 16)),
    *((128, n, (2, 1)) for n in (256, 192, 128, 64)),
    (192, 256, (1, 2)),
    (192, 128, (3, 1)),
    *((64, n, (1, 1)) for n in (128, 64, 32, 16)),
]
_DEPTHS = (64, 32, 16)
_MOST_FUSED_ACCUMULATORS = 128  # of a thread, which needs other registers for the epilogue
_PER_LOADED_LINE = 1.6e-3  # microseconds


@functools.lru_cache(4096)
def choose(
    shape: tuple[int, int, int], filters: int, is_fused: bool, sm_count: int
) -> HopperConfig:
    """Return Hopper's configuration for an `Im2col` of `shape`."""
    pixels, channels, taps = shape
    depth = min(_DEPTHS, key=lambda k: cute.ceil_div(channels, k) * (k + _DEPTHS[-1]))
    sizes = (pixels, filters, taps * cute.round_up(channels, depth), 1)
    work = Workload(sizes, cute.bfloat16, (cute.RowMajor,) * 3, is_fused, sm_count)
    config = min(_candidates(work, depth), key=functools.partial(_microseconds, work))
    waves, blocks = work.waves(config)
    is_early = config.splits == 1 and blocks >= cost_model.NEARLY_ALL_SMS * sm_count
    defers = waves > 1 and (not is_fused or _accumulators(config) <= _MOST_FUSED_ACCUMULATORS // 2)
    return replace(config, defers_stores=defers, dependent_launch=is_early, persistent=waves > 1)


def _accumulators(config: HopperConfig) -> int:
    return cute.size(config.part) // WARPGROUP_SIZE


def _candidates(work: Workload, depth: int) -> Iterator[HopperConfig]:
    for m, n, warpgroups in _TILES:
        config = HopperConfig(m, n, depth, warpgroups=warpgroups, stages=cost_model.FITTED_STAGES)
        if not work.is_fused or _accumulators(config) <= _MOST_FUSED_ACCUMULATORS:
            yield from work.with_split_k(config)


def _microseconds(work: Workload, config: HopperConfig) -> float:
    waves, _ = work.waves(config)
    loading = (config.m + config.n) * _PER_LOADED_LINE
    each = max(cost_model.k_tile_microseconds(config), loading, cost_model.LEAST_K_TILE)
    time = waves * cute.ceil_div(work.k_tiles, config.splits) * each
    time += config.m * config.n * cost_model.PER_STORED_OUTPUT
    return time + cost_model.CONVOLUTION_REDUCTION.microseconds(work, config.splits)


def choose_for_gathering(
    sizes: tuple[int, int, int, int], dtype: cute.DType, sm_count: int
) -> WarpTiling:
    """Return the tiling of the `cp.async` kernel."""
    tiling = ampere.choose_tiling(sizes, dtype, sm_count)
    # With four warps on a large tile, no registers would be left for the rows' coordinates.
    return replace(tiling, warps=(4, 2, 1)) if tiling.m == 128 else tiling
