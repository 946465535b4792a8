"""The choice of a convolution's configuration on Hopper, by the GEMM's cost model."""

import functools
from dataclasses import replace

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ops.gemm import heuristic
from cute_py.ops.gemm.hopper import HopperConfig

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
_REDUCTION = (0.7, 3.5e-6)  # as matmul's, but fitted apart: convolutions split K more readily


@functools.lru_cache(4096)
def choose_config(
    shape: tuple[int, ...], filters: int, is_fused: bool, sm_count: int
) -> HopperConfig:
    """Return Hopper's configuration for an `Im2col` of `shape`."""
    pixels, channels, taps = shape
    depth = min(_DEPTHS, key=lambda k: cute.ceil_div(channels, k) * (k + _DEPTHS[-1]))
    sizes = (pixels, filters, taps * cute.round_up(channels, depth), 1)
    work = heuristic.Workload(sizes, cute.bfloat16, (cute.RowMajor,) * 3, is_fused, sm_count)
    configs = [x for m, n, warpgroups in _TILES for x in work.configs(m, n, depth, warpgroups)]
    fitting = [x for x in configs if not is_fused or _accumulators(x) <= _MOST_FUSED_ACCUMULATORS]
    config = min(fitting, key=functools.partial(_microseconds, work))
    waves, blocks = work.waves(config)
    is_early = config.splits == 1 and blocks >= heuristic.NEARLY_ALL_SMS * sm_count
    defers = waves > 1 and (not is_fused or _accumulators(config) <= _MOST_FUSED_ACCUMULATORS // 2)
    return replace(config, defers_stores=defers, dependent_launch=is_early, persistent=waves > 1)


def _accumulators(config: HopperConfig) -> int:
    return cute.size(config.part) // WARPGROUP_SIZE


def _microseconds(work: heuristic.Workload, config: HopperConfig) -> float:
    waves, _ = work.waves(config)
    loading = (config.m + config.n) * _PER_LOADED_LINE
    each = max(heuristic.k_tile_microseconds(config), loading, heuristic.LEAST_K_TILE)
    time = waves * cute.ceil_div(work.k_tiles, config.splits) * each
    time += config.m * config.n * heuristic.PER_STORED_OUTPUT
    return time + work.reduction_microseconds(config.splits, *_REDUCTION)
