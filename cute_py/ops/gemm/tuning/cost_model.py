"""How long each Hopper kernel takes: a model with fitted coefficients, on the GPU's own figures.

`python -m benchmarks.matmul.fit` times the candidates and prints new coefficients. A line is 128
bytes of one row of a k-tile, and a step is one k-tile of one block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cute_py.hardware import LINE_BYTES, MAX_CLUSTER_SIZE, WGMMA_M
from cute_py.ops.gemm.hopper import FEWEST_K_TILES_IN_A_SPLIT
from cute_py.ops.gemm.tuning.candidates import BAND_ROWS, Candidates, Column
from cute_py.ops.gemm.tuning.workload import Kind
from cute_py.pipeline import needs_promotion


class Coefficients(NamedTuple):
    """Nanoseconds for one of what each names, or else a share or a factor."""

    # What limits a step.
    product: float = 0.0212
    product_on_busy_gpu: float = 0.000481
    written_line: float = 0.158
    read_line: float = 0.527
    step: float = 149
    load_latency: float = 707
    scattered_latency: float = 1.85
    requested_line: float = 1.03
    missing_line: float = 2.11
    gathered_line: float = 1.4
    # The L2 cache, as a GPC sees it.
    gpc_line: float = 0.205
    gpc_share: float = 0.115
    merged_share: float = 0.983
    merged_if_multicast: float = 0.111
    merged_if_scattered: float = 0.869
    merged_share_of_clusters: float = 0.689
    leftover_split: float = 0.0821
    crowding: float = 0.984
    crowding_beside: float = 0.0152
    crowding_of_clusters_beside: float = 0.198
    drifted_line: float = 0.014
    drifting_step: float = 0.0015
    scattered_drift: float = 0.25
    lockstep: float = 0.04
    broken_line: float = 0.0281
    # Global memory, over its peak.
    memory_read: float = 1.12
    memory_write: float = 1.2
    last_written: float = 0.553
    l2_kept_share: float = 0.482
    # Each tile's epilogue.
    tile: float = 623
    stored_byte: float = 0.0418
    deferred_share: float = 0.12
    ping_pong_stored_byte: float = 0.00346
    turn: float = 50
    # Once for a kernel.
    launch: float = 852
    late_launch: float = 1140
    waiting_beside: float = 49.9
    first_line: float = 4.46
    first_wave_line: float = 0.00266
    persistent: float = 225
    ping_pong: float = 300
    multicast: float = 494
    cluster_block: float = 4.57
    last_byte: float = 0.00324
    last_wave_byte: float = 0.000143
    cluster_split: float = 445
    split_byte: float = 0.0352
    second_kernel: float = 1300
    partial_byte: float = 0.000984


FITTED = Coefficients()

# The limit of power, from runs of over a second on an H100 and an H200.
_POWER_LINE = 0.443
_POWER_REQUESTED_LINE = 0.14
_POWER_PRODUCT = 0.00875
_IDLE_POWER = 0.5
_SUSTAINED_SHARE = 0.2
_NEAR_POWER_LIMIT = 0.05
_UNSHARED = 0.02  # Near that limit, ties go to multicast, which draws less and varies less.

# Estimates for kinds that the fit has no samples of, in nanoseconds for each sum.
_FUNCTION = 0.04
_FETCHED_BYTE = 0.01
_DIRECT_STORE = 0.6

_PROMOTION = 100  # nanoseconds for which a consumer waits after each 64 rows of float8


class _Schedule(NamedTuple):
    rows: Column
    columns: Column
    """The extents of the coarse and the fine side."""
    tall: Column
    wide: Column
    """How many clusters cover them."""
    splits: Column
    """Of split-K in global memory."""
    waves: Column
    blocks: Column
    """At work in each wave."""
    k_tiles: Column
    """Of each block's tile."""


def nanoseconds(
    kind: Kind,
    sizes: Sequence[ArrayLike],
    x: Candidates,
    c: Coefficients = FITTED,
    *,
    at_one_clock: bool = False,
) -> Column:
    """Return the time of each candidate, which is infinite if it does not suit these sizes.

    The `Sizes` may be arrays that broadcast with the candidates. The fit times kernels in short
    turns, `at_one_clock`. In a long run, one that draws more power lowers its own clock.
    """
    m, n, k_tiles, batch = (np.asarray(size, np.float32) for size in sizes)
    plan = _schedule(m, n, k_tiles, batch, x)
    mainloop = plan.k_tiles * _step(kind, x, plan, c)
    stored = x.m * x.n * np.where(x.splits_in_memory, np.float32(4), kind.stored_bits / 8)
    stored *= x.along_k == 1
    fusion = x.m * x.n * _per_sum(kind) / x.along_k
    epilogue = c.tile + fusion + stored * c.stored_byte * (1 - x.defers * (1 - c.deferred_share))
    alone = c.tile + 1.5 * fusion + stored * c.ping_pong_stored_byte  # in a single warpgroup
    in_turns = _slowest(3, mainloop, (mainloop + alone) / 2) + c.turn
    tiles = mainloop + (plan.waves - 1) * np.where(x.ping_pong, in_turns, mainloop + epilogue)
    time = _slowest(2, tiles, _memory(kind, k_tiles, batch, x, plan, c))
    time += _start(x, plan, c) + fusion + stored * (c.last_byte + plan.blocks * c.last_wave_byte)
    time += (x.along_k > 1) * (c.cluster_split + 4 * x.m * x.n * c.split_byte)
    partials = 4 * m * n * batch * plan.splits
    time += x.splits_in_memory * (c.second_kernel + partials * c.partial_byte)
    if not at_one_clock:
        excess = _at_power_limit(kind, x, plan) - time
        requested = (x.m / x.along_n + x.n / x.along_m) / (x.m + x.n)
        is_hot = excess > -_NEAR_POWER_LIMIT * time
        unshared = is_hot * np.maximum(3 * requested - 2, 0)  # 0 if it saves a third
        time += np.maximum(excess, 0) * _SUSTAINED_SHARE + time * unshared * _UNSHARED
    fits = ((x.persistent > 0) | (plan.waves == 1)) & (x.along_k <= k_tiles)
    return np.where(fits, time, np.inf)


def _schedule(m: Column, n: Column, k_tiles: Column, batch: Column, x: Candidates) -> _Schedule:
    rows = np.where(x.swaps, n, m)
    columns = np.where(x.swaps, m, n)
    tall = np.ceil(rows / (x.m * x.along_m))
    wide = np.ceil(columns / (x.n * x.along_n))
    clusters = tall * wide * batch
    filling = np.minimum(np.floor(x.resident / clusters), k_tiles // FEWEST_K_TILES_IN_A_SPLIT)
    splits = np.maximum(filling * x.splits_in_memory, 1)
    waves = np.ceil(clusters * splits / x.resident)
    blocks = clusters * splits / waves * x.cluster_size
    k_tiles = np.ceil(k_tiles / (splits * x.along_k))
    return _Schedule(rows, columns, tall, wide, splits, waves, blocks, k_tiles)


def _slowest(sharpness: int, first: Column, *others: Column) -> Column:
    """Return a soft maximum, as limits never overlap perfectly: the norm of order 2^sharpness."""
    total: Column = np.ones_like(first)
    for limit in others:
        ratio = np.minimum(limit / first, 1e4)
        for _ in range(sharpness):
            ratio *= ratio
        total += ratio
    for _ in range(sharpness):
        total = np.sqrt(total)
    return first * total


def _step(kind: Kind, x: Candidates, plan: _Schedule, c: Coefficients) -> Column:
    """Return the time of a k-tile: of tensor cores, shared memory, TMA or the L2 cache."""
    depth = kind.dtype.bytes_of(kind.depth) / LINE_BYTES
    # The clock falls as more SMs draw power.
    each = c.product + plan.blocks * (c.product_on_busy_gpu / kind.target.sm_count)
    products = x.m * x.n * (depth * each)
    if needs_promotion(kind.dtype):
        products += x.m * x.across / (WGMMA_M * x.consumers) * _PROMOTION
    shared = ((x.m + x.n) * c.written_line + _read_lines(x) * c.read_line) * depth
    refilled = np.maximum(1 - x.stages / (plan.k_tiles * plan.waves), 0)
    latency = c.load_latency * refilled / (x.stages - 1)
    is_scattered = (x.dependent_launch > 0) & (x.along_m * x.along_n == 1)
    latency *= np.where(is_scattered, np.float32(c.scattered_latency), 1)
    of_a, of_b = x.m / x.along_n, x.n / x.along_m
    loads = (of_a + of_b) * depth * c.requested_line
    # TMA is slow to fill a row with zeros, and the last tiles of a wave hold up all of it.
    missing = np.maximum(
        np.minimum(plan.tall * (x.m * x.along_m) - plan.rows, of_a),
        np.minimum(plan.wide * (x.n * x.along_n) - plan.columns, of_b),
    )
    loads = loads + missing * c.missing_line
    if kind.taps:  # It is also slow to find each pixel of a window.
        loads += np.where(x.swaps, of_b, of_a) * c.gathered_line
    l2 = _gpc_lines(kind, x, plan, c) * (depth * c.gpc_line)
    unmerged = _unmerged(kind, x, c) * plan.blocks * depth
    time = _slowest(3, products, shared, np.full_like(x.m, c.step), latency, loads, l2, unmerged)
    # Blocks drift apart over a long K, or start so. Once they have, none of their lines merge.
    drift = np.minimum(plan.k_tiles * c.drifting_step + x.dependent_launch * c.scattered_drift, 1)
    apart = (of_a + of_b) * plan.blocks * (depth * c.drifted_line)
    time += drift * np.maximum(apart - time, 0)
    is_in_lockstep = (x.cluster_size == MAX_CLUSTER_SIZE) & (x.along_m * x.along_n > 1)
    time *= 1 + is_in_lockstep * np.float32(c.lockstep)
    return time


def _unmerged(kind: Kind, x: Candidates, c: Coefficients) -> Column:
    """Return the time of a block's lines that are not whole, which the L2 cache serves singly."""
    for_a, for_b = (np.float32(c.broken_line * skewed) for skewed in kind.skewed)
    coarse, fine = np.where(x.swaps, for_b, for_a), np.where(x.swaps, for_a, for_b)
    fine = np.maximum(fine, x.has_narrow_boxes * c.broken_line)
    time: Column = x.m / x.along_n * coarse + x.n / x.along_m * fine
    return time


def _read_lines(x: Candidates) -> Column:
    """Each wgmma reads its 64 lines of A from shared memory, and its own of B."""
    return x.m / WGMMA_M * (WGMMA_M * x.across + x.n)


def _at_power_limit(kind: Kind, x: Candidates, plan: _Schedule) -> Column:
    """Return the time once the clock has fallen to what the GPU's power allows."""
    lines = x.m + x.n + _read_lines(x)
    energy = lines * _POWER_LINE + x.m * x.n * _POWER_PRODUCT
    energy += (x.m / x.along_n + x.n / x.along_m) * _POWER_REQUESTED_LINE
    depth = kind.dtype.bytes_of(kind.depth) / LINE_BYTES
    busy = plan.blocks / kind.target.sm_count
    return plan.waves * plan.k_tiles * energy * depth * (_IDLE_POWER + (1 - _IDLE_POWER) * busy)


def _gpc_lines(kind: Kind, x: Candidates, plan: _Schedule, c: Coefficients) -> Column:
    """Return how many lines the busiest GPC gets from the L2 cache in a step.

    It has consecutive clusters, and merges their requests for one line, unless those are multicast.
    A dependent launch puts blocks wherever there is room first. That fills some GPCs even if the
    wave is partial, and scatters neighbours. So do the last blocks of a full wave.
    """
    idle = np.minimum(1 - plan.blocks / (x.resident * x.cluster_size), 0.5)
    beside = c.crowding_beside + (x.cluster_size > 1) * np.float32(c.crowding_of_clusters_beside)
    crowding = x.dependent_launch * np.where(x.shares_sm, beside, c.crowding * idle)
    clusters = np.maximum(plan.blocks * (1 + crowding) * (c.gpc_share / x.cluster_size), 1)
    fast = np.where(x.along_rows, plan.wide, plan.tall)
    run = np.minimum(fast, x.band)
    in_run = np.maximum(np.minimum(clusters, run), clusters * fast / (plan.tall * plan.wide))
    runs = 1 + (clusters - 1) / run
    leftover = np.maximum(plan.blocks * (11 / kind.target.sm_count) - 10, 0)
    alone = c.merged_share * (1 - x.dependent_launch * (1 - c.merged_if_scattered))
    merged = np.where(x.cluster_size == 1, alone, c.merged_share_of_clusters)
    merged = merged * (1 - (x.along_k > 1) * leftover * c.leftover_split)

    def lines(rows: Column, distinct: Column, sharers: Column) -> Column:
        share = merged * np.where(sharers > 1, np.float32(c.merged_if_multicast), 1)
        requests: Column = clusters - np.minimum(share, 1) * (clusters - distinct)
        return rows * requests

    of_a = lines(x.m * x.along_m, np.where(x.along_rows, runs, in_run), x.along_n)
    of_b = lines(x.n * x.along_n, np.where(x.along_rows, in_run, runs), x.along_m)
    total: Column = (of_a + of_b) * x.along_k
    return total


def _memory(
    kind: Kind, k_tiles: Column, batch: Column, x: Candidates, plan: _Schedule, c: Coefficients
) -> Column:
    """Return the time of global memory. What the L2 cache cannot keep is read again."""
    row_bytes = k_tiles * kind.dtype.bytes_of(kind.depth)
    kept_rows = c.l2_kept_share * kind.target.l2_bytes / row_bytes
    banded = np.where(x.along_rows, plan.columns, plan.rows)
    crossed = plan.rows + plan.columns - banded
    bands = np.minimum(np.ceil(banded / BAND_ROWS), plan.waves)

    def reads(working_set: Column, passes: Column) -> Column:
        missed: Column = np.clip(working_set / kept_rows - 0.5, 0, 1)
        return 1 + np.maximum(passes - 1, 0) * missed

    rows = banded * reads(banded / bands, plan.waves / (bands * batch))
    rows += crossed * reads(crossed, bands)
    outputs = plan.rows * plan.columns
    read = rows * row_bytes / (kind.taps or 1) + outputs * (kind.fetched_bits / 8)
    # Some of the last wave's results stay in the L2 cache.
    written = outputs * (kind.stored_bits / 8) * (1 - (1 - c.last_written) / plan.waves)
    traffic: Column = (read * c.memory_read + written * c.memory_write) * batch
    return traffic * (1e9 / kind.target.bandwidth)


def _start(x: Candidates, plan: _Schedule, c: Coefficients) -> Column:
    """Return the time from the end of the previous kernel until the first stage is full."""
    time: Column = (
        c.launch + (1 - x.dependent_launch) * c.late_launch - x.shares_sm * c.waiting_beside
    )
    time += (
        x.persistent * c.persistent + x.ping_pong * c.ping_pong + x.cluster_size * c.cluster_block
    )
    time += (x.along_m * x.along_n > 1) * np.float32(c.multicast)
    return time + (x.m + x.n) * (c.first_line + plan.blocks * c.first_wave_line)


def _per_sum(kind: Kind) -> float:
    """Return what an epilogue's arithmetic, its inputs and its stores without TMA take."""
    time = _FUNCTION * kind.has_function + _FETCHED_BYTE * kind.fetched_bits / 8
    return time + _DIRECT_STORE * (kind.c_major is None)
