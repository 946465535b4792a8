"""The choice of a convolution's tiling for Hopper."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ops.gemm.heuristic import Workload, step_microseconds
from cute_py.pipeline.tiling import HopperConfig

# (pixels, filters, warpgroups), with the pixels along M.
_TILES = [
    *((256, n, (2, 1)) for n in (128, 64, 32, 16)),
    *((128, n, (2, 1)) for n in (256, 192, 128, 64)),
    (192, 256, (1, 2)),
    (192, 128, (3, 1)),
    *((64, n, (1, 1)) for n in (128, 64, 32, 16)),
]
_DEPTHS = (64, 32, 16)
_FEWEST_STEPS_IN_A_SPLIT = 4
_MOST_FUSED_SUMS = 128  # in a thread, which needs other registers for the bias and the epilogue

# Microseconds.
_PER_LOADED_LINE = 1.6e-3
_LEAST_STEP = 0.16
_PER_STORED_OUTPUT = 1e-4
_SECOND_KERNEL, _PER_PARTIAL_SUM = 0.7, 3.5e-6


@functools.lru_cache(4096)
def choose(
    shape: tuple[int, int, int], filters: int, is_fused: bool, sm_count: int
) -> HopperConfig:
    """Return the tiling for an `Im2col` of `shape`."""
    pixels, channels, taps = shape
    depth = min(_DEPTHS, key=lambda k: cute.ceil_div(channels, k) * (k + _DEPTHS[-1]))
    steps = taps * cute.ceil_div(channels, depth)
    majors = (cute.RowMajor,) * 3
    case = Workload((pixels, filters, steps * depth, 1), cute.bfloat16, majors, is_fused, sm_count)
    tiling = min(_candidates(case, depth), key=functools.partial(_microseconds, case))
    waves, blocks = case.waves(tiling)
    overlaps = tiling.splits == 1 and blocks >= 0.95 * sm_count
    defers = waves > 1 and (not is_fused or _sums(tiling) <= _MOST_FUSED_SUMS // 2)
    return replace(tiling, defers=defers, overlaps=overlaps, persists=waves > 1)


def _sums(tiling: HopperConfig) -> int:
    return cute.size(tiling.part) // WARPGROUP_SIZE


def _candidates(case: Workload, depth: int) -> Iterator[HopperConfig]:
    for m, n, warpgroups in _TILES:
        tiling = HopperConfig(m, n, depth, warpgroups=warpgroups)
        if case.is_fused and _sums(tiling) > _MOST_FUSED_SUMS:
            continue
        yield tiling
        waves, blocks = case.waves(tiling)
        splits = min(case.sm_count // blocks, case.steps // _FEWEST_STEPS_IN_A_SPLIT)
        if waves == 1 and splits > 1:
            yield replace(tiling, splits=splits)


def _microseconds(case: Workload, tiling: HopperConfig) -> float:
    (m, n, _, _), (waves, _) = case.sizes, case.waves(tiling)
    step = max(step_microseconds(tiling), (tiling.m + tiling.n) * _PER_LOADED_LINE, _LEAST_STEP)
    time = waves * cute.ceil_div(case.steps, tiling.splits) * step
    time += tiling.m * tiling.n * _PER_STORED_OUTPUT
    if tiling.splits > 1:
        time += _SECOND_KERNEL + m * n * tiling.splits * _PER_PARTIAL_SUM
    return time
