"""The choice of matmul's configuration on Hopper, by a cost model that convolutions share.

Times are microseconds, fitted to 19 shapes on an H100 and an H200. A k-tile is 128 bytes deep.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cute_py as cute
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES, WGMMA_M
from cute_py.layout import Major
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import needs_promotion

_TILES = [
    *((128, n) for n in (256, 224, 208, 192, 160, 144, 128, 112, 96, 64, 32, 16)),
    *((64, n) for n in (128, 96, 64, 32, 16)),
    (256, 192),
]
_MAX_N_UNDER_PRESSURE = 192  # when a thread needs many registers beside its accumulator
_WIDEST_NARROW = 32  # N, of a tile that is bound by memory
_BALANCED_TILE = 128 * 128  # A smaller one is bound by its loads from the L2 cache.
_MANY_MISSING_ROWS = 32
_MOST_K_TILES_TO_DEFER = 128  # after more, the epilogue is too small a part to be worth hiding
_FEWEST_K_TILES_FOR_GPCS = 24  # to rasterise by GPC; with fewer, a dependent launch gains more
_FEWEST_K_TILES_IN_PIECES = 16  # with fewer, another kernel is not worth compiling
_FEWEST_K_TILES_TO_MULTICAST = 32
_FEWEST_K_TILES_IN_A_SPLIT = 4
_FITTED_STAGES = 12  # the times were measured with no more
_BAND_ROWS = 2048
_GPC_SMS = 16
_L2_BYTES = 50 << 20
_HALF_SM_SHARED_BYTES = 108 << 10  # with which two blocks fit an SM
_MEMORY_BOUND = 0.8  # the share of a kernel's time that reading its operands takes
NEARLY_ALL_SMS = 0.95

# The cost model, in microseconds.
LEAST_K_TILE = 0.16
_LEAST_K_TILE_WITH_MISSING_ROWS = 0.28
_PER_SHARED_LINE = 4.4e-4
_PER_MULTIPLIED_OUTPUT = 7.8e-6
PER_STORED_OUTPUT = 1e-4
_PER_SCATTERED_OUTPUT = 5e-4
_PER_BYTE_OF_MEMORY = 2.7e-7
_SHORT_KERNEL = 8.0
_REDUCTION = (2.5, 2.5e-6)  # split-K's second kernel: its launch, and each partial sum
_IDLE_DISCOUNT = 0.5  # idle SMs leave power and bandwidth to the others


class Workload(NamedTuple):
    """What a heuristic's choice depends on."""

    sizes: tuple[int, ...]
    """M, N, K and the number of products."""
    dtype: cute.DType
    majors: tuple[Major | None, ...]
    """Of A (M, K), B (N, K) and C (M, N)."""
    is_fused: bool
    sm_count: int

    def transposed(self) -> Workload:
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

    @property
    def operand_bytes(self) -> int:
        m, n, k, batch = self.sizes
        return self.dtype.bytes_of((m + n) * k * batch)

    @property
    def needs_registers(self) -> bool:
        """Whether a thread holds much beside its accumulator."""
        return self.is_fused or needs_promotion(self.dtype)

    def configs(
        self, m: int, n: int, k: int, warpgroups: tuple[int, int]
    ) -> Iterator[HopperConfig]:
        """Yield a tile's configuration, and if it leaves most SMs idle, one that splits K."""
        config = _config(m, n, k, warpgroups, 1)
        yield config
        waves, blocks = self.waves(config)
        splits = min(self.sm_count // blocks, self.k_tiles // _FEWEST_K_TILES_IN_A_SPLIT)
        if waves == 1 and splits > 1:
            yield _config(m, n, k, warpgroups, splits)

    def reduction_microseconds(self, splits: int, launch: float, per_partial_sum: float) -> float:
        """Return the time of the second kernel of split-K, if there is one."""
        m, n, _, batch = self.sizes
        return launch + m * n * batch * splits * per_partial_sum if splits > 1 else 0.0


@functools.cache  # Each new size of a call goes through all the candidates.
def _config(m: int, n: int, k: int, warpgroups: tuple[int, int], splits: int) -> HopperConfig:
    return HopperConfig(m, n, k, warpgroups=warpgroups, stages=_FITTED_STAGES, splits=splits)


def k_tile_microseconds(config: HopperConfig) -> float:
    """Return how long a busy SM takes for a k-tile, if its loads keep up."""
    # TMA writes each line once. Each 64 rows of the tile then read their own, and all of B's.
    lines = config.m + config.n + config.m // WGMMA_M * (WGMMA_M + config.n)
    return lines * _PER_SHARED_LINE + config.m * config.n * _PER_MULTIPLIED_OUTPUT


@functools.lru_cache(4096)
def choose(work: Workload) -> tuple[HopperConfig, bool]:
    """Return the configuration that should end soonest, and whether it is for B times A."""
    options = [
        (_microseconds(oriented, config), transposes, config, oriented)
        for transposes, oriented in ((False, work), (True, work.transposed()))
        for config in _candidates(oriented)
    ]
    time, transposes, config, oriented = min(options, key=lambda option: option[0])
    return _refined(oriented, config, time), transposes


def _candidates(work: Workload) -> Iterator[HopperConfig]:
    # float8 has two sets of accumulators, and ragged rows are stored through many addresses.
    is_ragged = cute.bfloat16.bytes_of(work.sizes[1]) % VECTOR_BYTES > 0
    has_pressure = needs_promotion(work.dtype) or (work.is_fused and is_ragged)
    k = work.dtype.count_in(LINE_BYTES)
    for m, n in _TILES:
        is_tall = m > 2 * WGMMA_M
        lacks_registers = (
            work.needs_registers if is_tall else has_pressure and n > _MAX_N_UNDER_PRESSURE
        )
        in_narrow_boxes = work.majors[1] is cute.ColMajor and n > 32 and n % 64
        if not (lacks_registers or in_narrow_boxes):
            yield from work.configs(m, n, k, (min(m // WGMMA_M, 2), 1))


def _microseconds(work: Workload, config: HopperConfig) -> float:
    m, n, _, _ = work.sizes
    waves, blocks = work.waves(config)
    outputs = config.m * config.n
    # TMA is slow to fill with zeros, which shows unless a few rows wait for memory anyway.
    lacks_rows = m < config.m or (m > 2 * config.m and -n % config.n >= _MANY_MISSING_ROWS)
    least = _LEAST_K_TILE_WITH_MISSING_ROWS if lacks_rows else LEAST_K_TILE
    each = k_tile_microseconds(config)
    share = 1 - _IDLE_DISCOUNT * (1 - blocks / work.sm_count)
    k_tiles = waves * -(-work.k_tiles // config.splits)
    reading = work.operand_bytes * _PER_BYTE_OF_MEMORY
    # The slowest of three limits counts, and they never overlap perfectly.
    time = max(k_tiles * each * share, k_tiles * least, reading) + k_tiles * each / 12
    if work.majors[2] is cute.ColMajor:
        time += waves * outputs * _PER_SCATTERED_OUTPUT
    else:  # Deferred stores hide all epilogues but the last, if there are registers for them.
        exposed = 1 + (waves - 1) / 4 if config.m > 2 * WGMMA_M else 1
        time += outputs * PER_STORED_OUTPUT * exposed
    return time + work.reduction_microseconds(config.splits, *_REDUCTION)


def _refined(work: Workload, config: HopperConfig, time: float) -> HopperConfig:
    """Add the options that matter too little to change which tile is best."""
    waves, blocks = work.waves(config)
    defers = waves > 1 and not work.is_fused and work.k_tiles <= _MOST_K_TILES_TO_DEFER
    band = _BAND_ROWS // config.m
    config = replace(config, band=band, persistent=waves > 1, defers_stores=defers)
    cluster = 2 if _multicasts_b(work, config) else 1
    config = replace(config, cluster=cluster, evict=_eviction_policies(work, config))
    if waves == 1 and (config.m, config.n) == (128, 128) and not work.needs_registers:
        config = replace(config, warpgroups=(1, 1))  # It draws less power than two.
    if config.n > _WIDEST_NARROW:
        is_early = _launches_early(work, config, time)
        config = replace(config, dependent_launch=is_early, piece_rows=_piece_rows(work, config))
        return _rasterized_for_gpcs(work, config) if _is_bound_by_l2(work, config) else config
    is_memory_bound = work.operand_bytes * _PER_BYTE_OF_MEMORY > time * _MEMORY_BOUND
    if 2 * blocks > work.sm_count and is_memory_bound:
        # Half the stages keep memory as busy, and let the next kernel's blocks wait beside these.
        stage_bytes = (config.m + config.n) * LINE_BYTES
        return replace(config, stages=_HALF_SM_SHARED_BYTES // stage_bytes)
    return config


def _launches_early(work: Workload, config: HopperConfig, time: float) -> bool:
    """Return whether to use programmatic dependent launch.

    It puts blocks on whichever SMs free up first. That unbalances a partial wave, and separates
    small tiles whose loads a GPC would merge, so those use it only if the kernel is short.
    """
    waves, blocks = work.waves(config)
    if blocks < NEARLY_ALL_SMS * work.sm_count:
        longest = _SHORT_KERNEL
    elif waves == 1 and config.m == WGMMA_M and config.cluster == 1:
        longest = 1.5 * _SHORT_KERNEL
    else:
        longest = math.inf
    return config.splits == 1 and time < longest


def _is_bound_by_l2(work: Workload, config: HopperConfig) -> bool:
    """Small tiles load much for their work, more than the L2 cache gives unless requests merge."""
    outputs = config.m * config.n
    is_small = outputs < _BALANCED_TILE if config.dependent_launch else outputs <= _BALANCED_TILE
    is_long = work.k_tiles >= _FEWEST_K_TILES_FOR_GPCS * config.splits
    can_merge = not config.persistent and config.cluster == 1 and work.sizes[0] > 2 * config.m
    return is_small and is_long and can_merge


def _rasterized_for_gpcs(work: Workload, config: HopperConfig) -> HopperConfig:
    """Return the rasterisation of a single wave that asks the L2 cache for the least.

    Hopper gives consecutive blocks to one GPC, and merges its SMs' requests for a line. So a GPC
    should have a compact patch of C. A dependent launch would scatter the blocks.
    """
    rows, columns = map(int, cute.ceil_div(work.sizes[:2], (config.m, config.n)))

    def lines(band: int) -> float:
        """Return how many a GPC reads for a k-tile, on average over where it starts."""
        height = min(rows, band + (_GPC_SMS - 1) / columns)
        width = min(columns, 1 + (_GPC_SMS - 1) / band)
        return height * config.m + width * config.n

    best = min((rows, *(band for band in (1, 2, 4) if 2 * band <= rows)), key=lines)
    if best == rows:  # The grid's own order, which takes no division.
        return replace(config, dependent_launch=False)
    return replace(config, dependent_launch=False, persistent=True, band=best)


def _piece_rows(work: Workload, config: HopperConfig) -> tuple[int, int]:
    """A single wave waits for its last tiles, and small ones cannot hide TMA's slow zero fill."""
    is_long = work.k_tiles >= _FEWEST_K_TILES_IN_PIECES * config.splits
    shows = is_long and not config.persistent and config.m * config.n <= _BALANCED_TILE

    def rows(mode: int, tile: int) -> int:
        lacks_rows = -work.sizes[mode] % tile >= _MANY_MISSING_ROWS
        can_cut = work.majors[mode] is cute.RowMajor
        return math.gcd(tile, _MANY_MISSING_ROWS) if shows and lacks_rows and can_cut else 0

    return rows(0, config.m * config.cluster), rows(1, config.n)


def _multicasts_b(work: Workload, config: HopperConfig) -> bool:
    """Multicast saves power in a long run, and the L2 cache's bandwidth if few rows read B.

    Where many do at the same moment, the cache merges their requests, unless they are multicast.
    """
    m = work.sizes[0]
    waves, _ = work.waves(config)
    has_few_rows = m <= (4 if config.n <= 128 else 2) * config.m
    gains = waves > 1 or (has_few_rows and config.splits == 1)
    fits = m > config.m and work.waves(replace(config, cluster=2))[0] == waves
    is_long = work.k_tiles >= _FEWEST_K_TILES_TO_MULTICAST
    return gains and fits and is_long and config.n > _WIDEST_NARROW


def _eviction_policies(work: Workload, config: HopperConfig) -> tuple[str, str, str]:
    """Keep in the L2 cache what will be read again: partial sums, or a band of A."""
    if config.splits > 1 and work.operand_bytes > _L2_BYTES:
        return "first", "first", "normal"
    _, n, k, _ = work.sizes
    band_bytes, b_bytes = (work.dtype.bytes_of(rows * k) for rows in (config.band * config.m, n))
    if config.persistent and band_bytes <= _L2_BYTES / 3 and b_bytes > _L2_BYTES / 2:
        return "normal", "first", "first"
    return config.evict
