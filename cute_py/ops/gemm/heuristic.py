"""The choice of a tiling for Hopper, from a model of each one's time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import cute_py as cute
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES, WGMMA_M
from cute_py.ops.gemm.patches import in_patches
from cute_py.pipeline.operands import is_promoted
from cute_py.pipeline.tiling import HopperConfig, Tiling

_TILES = [
    *((128, n) for n in (256, 224, 208, 192, 160, 144, 128, 112, 96, 64, 32, 16)),
    *((64, n) for n in (128, 96, 64, 32, 16)),
    (256, 192),
]
_WIDEST_CROWDED = 192
_FEWEST_STEPS_IN_A_SPLIT = 4
_MOST_STEPS_TO_DEFER = 128  # after more, the store is too small a part to be worth hiding
_FEWEST_STEPS_IN_PATCHES = 24  # with fewer, an early start gains more
_FEWEST_STEPS_IN_PIECES = 16  # with fewer, another kernel is not worth compiling
_WIDEST_NARROW, _MANY_MISSING_ROWS, _EVEN_TILE = 32, 32, 128 * 128
_BAND_ROWS = 2048
_L2_BYTES, _HALF_RING_BYTES = 50 << 20, 108 << 10
_MOSTLY, _NEARLY_ALL = 0.8, 0.95

# Microseconds, fitted to 19 shapes on an H100 and an H200. A step is 128 bytes along K.
_PER_SHARED_LINE, _PER_STEP_OUTPUT = 4.4e-4, 7.8e-6
_LEAST_STEP, _LEAST_STEP_WITH_MISSING_ROWS = 0.16, 0.28
_PER_STORED_OUTPUT, _PER_SCATTERED_OUTPUT = 1e-4, 5e-4
_SECOND_KERNEL, _PER_PARTIAL_SUM = 2.5, 2.5e-6
_PER_BYTE_OF_MEMORY = 2.7e-7
_SHORT = 8.0
_IDLE_DISCOUNT = 0.5  # idle multiprocessors leave power and bandwidth to the others


class Workload(NamedTuple):
    """What the choice depends on."""

    sizes: tuple[int, int, int, int]
    """M, N, K and the number of products."""
    dtype: cute.DType
    majors: tuple[Any, Any, Any]
    """Of A (M, K), B (N, K) and C (M, N)."""
    is_fused: bool
    sm_count: int

    def transposed(self) -> Workload:
        """Return the case of B times A."""
        (m, n, k, batch), (a, b, c) = self.sizes, self.majors
        other = cute.RowMajor if c is cute.ColMajor else cute.ColMajor
        return self._replace(sizes=(n, m, k, batch), majors=(b, a, other))

    @property
    def steps(self) -> int:
        """The tiles along K."""
        return cute.ceil_div(self.sizes[2] * self.dtype.bytes, LINE_BYTES)

    @property
    def operand_bytes(self) -> int:
        """The size of A and B."""
        m, n, k, batch = self.sizes
        return (m + n) * k * batch * self.dtype.bytes

    @property
    def needs_registers(self) -> bool:
        """Whether a thread holds much beside its sums."""
        return self.is_fused or is_promoted(self.dtype)

    def waves(self, tiling: HopperConfig) -> tuple[int, int]:
        """Return how many tiles the busiest block has, and how many blocks there are."""
        m, n, _, batch = self.sizes
        tiles = -(-m // (tiling.m * tiling.cluster)) * -(-n // tiling.n) * batch * tiling.splits
        waves = -(-tiles // max(self.sm_count // tiling.cluster, 1))
        return waves, -(-tiles // waves) * tiling.cluster


@functools.lru_cache(4096)
def choose(case: Workload) -> tuple[HopperConfig, bool]:
    """Return the tiling that should end soonest, and whether it is for the transposed problem."""
    options = [
        (_microseconds(oriented, tiling), transposes, tiling, oriented)
        for transposes, oriented in enumerate((case, case.transposed()))
        for tiling in _candidates(oriented)
    ]
    time, transposes, tiling, oriented = min(options, key=lambda option: option[0])
    return _refined(oriented, tiling, time), bool(transposes)


def _candidates(case: Workload) -> Iterator[HopperConfig]:
    # float8 has two sets of accumulators, and ragged rows are stored through many addresses.
    is_ragged = case.sizes[1] * cute.bfloat16.bytes % VECTOR_BYTES > 0
    is_crowded = is_promoted(case.dtype) or (case.is_fused and is_ragged)
    for m, n in _TILES:
        lacks_registers = is_crowded and n > _WIDEST_CROWDED
        if m > 2 * WGMMA_M:
            lacks_registers = case.needs_registers
        in_narrow_boxes = case.majors[1] is cute.ColMajor and n > 32 and n % 64
        if lacks_registers or in_narrow_boxes:
            continue
        tiling = _plain(m, n, case.dtype, 1)
        yield tiling
        waves, blocks = case.waves(tiling)
        splits = min(case.sm_count // blocks, case.steps // _FEWEST_STEPS_IN_A_SPLIT)
        if waves == 1 and splits > 1:
            yield _plain(m, n, case.dtype, splits)


@functools.cache  # Each new size of a call goes through all the candidates.
def _plain(m: int, n: int, dtype: cute.DType, splits: int) -> HopperConfig:
    warpgroups = (min(m // WGMMA_M, 2), 1)
    return HopperConfig(m, n, LINE_BYTES // dtype.bytes, warpgroups=warpgroups, splits=splits)


def step_microseconds(tiling: Tiling) -> float:
    """Return how long a busy multiprocessor takes for 128 bytes along K, if its loads keep up."""
    # TMA writes each line once. Each 64 rows of the tile then read their own, and all of B's.
    lines = tiling.m + tiling.n + tiling.m // WGMMA_M * (WGMMA_M + tiling.n)
    return lines * _PER_SHARED_LINE + tiling.m * tiling.n * _PER_STEP_OUTPUT


def _microseconds(case: Workload, tiling: HopperConfig) -> float:
    (m, n, _, batch), (waves, blocks) = case.sizes, case.waves(tiling)
    outputs = tiling.m * tiling.n
    # TMA is slow to fill with zeros, which shows unless a few rows wait for memory anyway.
    lacks_rows = m < tiling.m or (m > 2 * tiling.m and -n % tiling.n >= _MANY_MISSING_ROWS)
    least = _LEAST_STEP_WITH_MISSING_ROWS if lacks_rows else _LEAST_STEP
    step = step_microseconds(tiling)
    share = 1 - _IDLE_DISCOUNT * (1 - blocks / case.sm_count)
    steps = waves * -(-case.steps // tiling.splits)
    # The slowest of three limits counts, and they never overlap perfectly.
    time = max(steps * step * share, steps * least, _reading(case)) + steps * step / 12
    if case.majors[2] is cute.ColMajor:
        time += waves * outputs * _PER_SCATTERED_OUTPUT
    else:  # other tiles leave while the next is multiplied, if there are registers to hold them
        time += outputs * _PER_STORED_OUTPUT * (1 + (waves - 1) / 4 * (tiling.m > 2 * WGMMA_M))
    if tiling.splits > 1:
        time += _SECOND_KERNEL + m * n * batch * tiling.splits * _PER_PARTIAL_SUM
    return time


def _reading(case: Workload) -> float:
    return case.operand_bytes * _PER_BYTE_OF_MEMORY


def _refined(case: Workload, plan: HopperConfig, time: float) -> HopperConfig:
    """Add the options that matter too little to change which tile is best."""
    waves, blocks = case.waves(plan)
    defers = waves > 1 and not case.is_fused and case.steps <= _MOST_STEPS_TO_DEFER
    plan = replace(plan, band=_BAND_ROWS // plan.m, persists=waves > 1, defers=defers)
    plan = replace(plan, cluster=2 if _shares_b(case, plan) else 1, evict=_policies(case, plan))
    if waves == 1 and (plan.m, plan.n) == (128, 128) and not case.needs_registers:
        plan = replace(plan, warpgroups=(1, 1))  # It draws less power than two.
    if plan.n > _WIDEST_NARROW:
        plan = replace(plan, overlaps=_overlaps(case, plan, time), pieces=_pieces(case, plan))
        counts = cute.ceil_div(case.sizes[:2], (plan.m, plan.n))
        return in_patches(plan, *counts) if _waits_for_cache(case, plan) else plan
    if 2 * blocks > case.sm_count and _reading(case) > time * _MOSTLY:
        # Half a ring keeps memory as busy, and lets the next kernel's blocks wait beside these.
        return replace(plan, stages=_HALF_RING_BYTES // ((plan.m + plan.n) * LINE_BYTES))
    return plan


def _overlaps(case: Workload, plan: HopperConfig, time: float) -> bool:
    """Blocks that start early take whatever is free, which only a short product can afford.

    It spreads a partial grid unevenly, and parts small tiles whose requests the cache would merge.
    """
    waves, blocks = case.waves(plan)
    if blocks < _NEARLY_ALL * case.sm_count:
        longest = _SHORT
    elif waves == 1 and plan.m == WGMMA_M and plan.cluster == 1:
        longest = 1.5 * _SHORT
    else:
        longest = math.inf
    return plan.splits == 1 and time < longest


def _waits_for_cache(case: Workload, plan: HopperConfig) -> bool:
    """Small tiles load much for their work, more than the L2 cache gives unless requests merge."""
    outputs = plan.m * plan.n
    is_small = outputs < _EVEN_TILE or (outputs == _EVEN_TILE and not plan.overlaps)
    is_long = case.steps >= _FEWEST_STEPS_IN_PATCHES * plan.splits
    can_merge = not plan.persists and plan.cluster == 1 and case.sizes[0] > 2 * plan.m
    return is_small and is_long and can_merge


def _pieces(case: Workload, plan: HopperConfig) -> tuple[int, int]:
    """A single wave waits for its last tiles, and small ones cannot hide a slow fill with zeros."""
    is_long = case.steps >= _FEWEST_STEPS_IN_PIECES * plan.splits
    shows = is_long and not plan.persists and plan.m * plan.n <= _EVEN_TILE

    def rows(mode: int, tile: int) -> int:
        lacks_rows = -case.sizes[mode] % tile >= _MANY_MISSING_ROWS
        can_cut = case.majors[mode] is cute.RowMajor
        return math.gcd(tile, _MANY_MISSING_ROWS) if shows and lacks_rows and can_cut else 0

    return rows(0, plan.m * plan.cluster), rows(1, plan.n)


def _shares_b(case: Workload, plan: HopperConfig) -> bool:
    """Sharing saves power in a long run, and the L2 cache's bandwidth if few rows read B.

    Where many do at the same moment, the cache merges their requests, unless they are multicast.
    """
    m, (waves, _) = case.sizes[0], case.waves(plan)
    has_few_rows = m <= (4 if plan.n <= 128 else 2) * plan.m
    gains = waves > 1 or (has_few_rows and plan.splits == 1)
    fits = m > plan.m and case.waves(replace(plan, cluster=2))[0] == waves
    return gains and fits and plan.n > _WIDEST_NARROW and case.steps >= 32


def _policies(case: Workload, plan: HopperConfig) -> tuple[str, str, str]:
    """Keep in the L2 cache what will be read again: partial sums, or a band of A."""
    if plan.splits > 1 and case.operand_bytes > _L2_BYTES:
        return "first", "first", "normal"
    _, n, k, _ = case.sizes
    band_bytes, b_bytes = (rows * k * case.dtype.bytes for rows in (plan.band * plan.m, n))
    if plan.persists and band_bytes <= _L2_BYTES / 3 and b_bytes > _L2_BYTES / 2:
        return "normal", "first", "first"
    return plan.evict
