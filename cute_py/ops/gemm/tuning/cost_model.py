"""How long each Hopper kernel takes: a model with fitted coefficients, on the GPU's own figures.

`python -m benchmarks.matmul.fit` times the candidates and prints new coefficients. A line is 128
bytes of a row of a k-tile, and a step is one k-tile of one block.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cute_py.hardware import LINE_BYTES, WGMMA_M
from cute_py.ops.gemm.hopper import FEWEST_K_TILES_IN_A_SPLIT
from cute_py.ops.gemm.tuning.candidates import BAND_ROWS, Candidates, Column
from cute_py.ops.gemm.tuning.workload import Kind, Sizes


class Coefficients(NamedTuple):
    """Nanoseconds for one of what each names, or else a share."""

    # The limits of a step.
    product: float = 0.0128
    product_on_busy_gpu: float = 0.00646
    lone_warpgroup: float = 1.09
    shared_line: float = 0.396
    step: float = 110
    load_latency: float = 1110
    multicast_latency: float = 4.32
    requested_line: float = 0.37
    received_line: float = 0.0483
    missing_line: float = 1.29
    box: float = 23
    gpc_line: float = 0.07
    most_idle: float = 0.394
    merged_if_multicast: float = 0.19
    window_line: float = 2.34
    lone_share: float = 0.0119
    missing_on_coarse_side: float = 1.15
    merged: float = 0.591
    merged_if_scattered: float = 0.58
    gpc_share: float = 0.243
    crowding: float = 1.01
    crowding_beside: float = 0.056
    crowding_of_clusters_beside: float = 0.18
    missing_decay: float = 0.195
    memory_overlap: float = 2.77
    memory_read: float = 1.06
    memory_write: float = 1.08
    l2_kept_share: float = 0.81
    overlap: float = 7
    # Each tile.
    tile: float = 530
    stored_byte: float = 0.0165
    deferred_share: float = 0.049
    ping_pong_stored_byte: float = 0.00753
    # Once.
    last_stored_byte: float = 0.000797
    last_stored_byte_in_ping_pong: float = 3.86e-05
    last_wave_byte: float = 0.000272
    first_line: float = 0.752
    launch: float = 1570
    late_launch: float = 626
    waiting_beside: float = 0.661
    crowded_share: float = 0.00146
    persistent: float = 279
    multicast: float = 270
    cluster_split: float = 644
    cluster_block: float = 7.25
    staged_byte: float = 0.0237
    remote_byte: float = 0.0215
    second_kernel: float = 1420
    partial_byte: float = 0.000297


FITTED = Coefficients()


class _Schedule(NamedTuple):
    rows: Column
    columns: Column
    """The extents of the coarse and the fine side."""
    splits: Column
    """Of split-K in global memory."""
    waves: Column
    blocks: Column
    """At work in each wave."""
    k_tiles: Column
    """Of each block's tile."""
    tall: Column
    wide: Column
    """The clusters' tiles of one product, along each side."""


def nanoseconds(kind: Kind, sizes: Sizes, x: Candidates, c: Coefficients = FITTED) -> Column:
    """Return the time of each candidate, which is infinite if it does not suit these sizes.

    The sizes may be arrays that broadcast with the candidates.
    """
    sizes = Sizes(*(np.asarray(size, np.float32) for size in sizes))
    plan = _schedule(sizes, x)
    stored = x.m * x.n * np.where(x.splits_in_memory, 4, np.float32(kind.stored_bits / 8)) * (x.along_k == 1)
    mainloop = plan.k_tiles * _step(kind, sizes, x, plan, c)
    epilogue = c.tile + stored * c.stored_byte * (1 - x.defers * (1 - c.deferred_share))
    # In ping-pong, the two warpgroups' tiles overlap.
    in_turns = _slowest(
        c.overlap, mainloop, (mainloop + c.tile + stored * c.ping_pong_stored_byte) / 2
    )
    tiles = mainloop + (plan.waves - 1) * np.where(x.ping_pong, in_turns, mainloop + epilogue)
    # A kernel that starts beside the last one may get two blocks on one SM, and none on another.
    tiles *= 1 + c.crowded_share * x.shares_sm * (x.m * x.n / 4096)
    time = _slowest(c.memory_overlap, tiles, _memory(kind, sizes, x, plan, c))
    time += _start(kind, x, c) + _end(kind, sizes, x, plan, stored, c)
    fits = (x.persistent > 0) | (plan.waves == 1)
    return np.where(fits & (x.along_k <= sizes.k_tiles), time, np.inf)


def _schedule(sizes: Sizes, x: Candidates) -> _Schedule:
    m, n, k_tiles, batch = sizes
    rows = np.where(x.swaps, n, m)
    columns = np.where(x.swaps, m, n)
    tall = np.ceil(rows / (x.m * x.along_m))
    wide = np.ceil(columns / (x.n * x.along_n))
    clusters = tall * wide * batch
    filling = np.minimum(np.floor(x.resident / clusters), k_tiles // FEWEST_K_TILES_IN_A_SPLIT)
    splits = np.maximum(filling * x.splits_in_memory, 1)
    waves = np.ceil(clusters * splits / x.resident)
    blocks = clusters * splits / waves * (x.along_m * x.along_n * x.along_k)
    k_tiles = np.ceil(k_tiles / (splits * x.along_k))
    return _Schedule(rows, columns, splits, waves, blocks, k_tiles, tall, wide)


def _slowest(overlap: float, *limits: Column) -> Column:
    """Return a soft maximum, since limits never overlap perfectly."""
    first, *others = limits
    total = 1 + sum((x / first) ** np.float32(overlap) for x in others)
    return np.asarray(first * total ** np.float32(1 / overlap))


def _step(kind: Kind, sizes: Sizes, x: Candidates, plan: _Schedule, c: Coefficients) -> Column:
    depth = kind.dtype.bytes_of(kind.depth) / LINE_BYTES
    busy = plan.blocks / kind.target.sm_count
    is_alone = np.maximum(x.consumers == 1, x.ping_pong)
    products = x.m * x.n * depth * (c.product + c.product_on_busy_gpu * busy)
    # TMA writes each line once. Each wgmma then reads its 64 of A, and its own of B.
    shared = (x.m + x.n + x.m / WGMMA_M * (WGMMA_M * x.across + x.n)) * depth * c.shared_line
    is_multicast = x.along_m * x.along_n > 1
    refilled = np.maximum(1 - x.stages / (plan.k_tiles * plan.waves), 0)
    latency = (c.load_latency + c.multicast_latency * is_multicast) * refilled / (x.stages - 1)
    requested = x.m / x.along_n + x.n / x.along_m
    # TMA is slow to fill a row with zeros, and the last tiles of a wave hold up all of it.
    missing = np.maximum(
        c.missing_on_coarse_side * _missing(plan.rows, x.m, x.along_m, c), _missing(plan.columns, x.n, x.along_n, c)
    )
    loads = (requested * c.requested_line + (x.m + x.n) * c.received_line) * depth
    loads = loads + missing * c.missing_line + x.boxes * c.box
    l2 = _gpc_lines(x, plan, c) * depth * c.gpc_line
    if kind.taps:
        loads += np.where(x.swaps, x.n / x.along_m, x.m / x.along_n) * c.window_line
    issue = products * (1 + c.lone_share * (x.consumers == 1)) + c.lone_warpgroup * is_alone
    return _slowest(c.overlap, issue, shared, c.step + 0 * issue, latency, loads, l2)


def _gpc_lines(x: Candidates, plan: _Schedule, c: Coefficients) -> Column:
    """Return how many lines the busiest GPC gets from the L2 cache in a step.

    It has consecutive clusters, and merges their requests for one line, unless those are multicast.
    A dependent launch puts blocks wherever there is room first. That fills some GPCs even if the
    wave is partial, and scatters neighbours.
    """
    blocks = x.along_m * x.along_n * x.along_k
    idle = np.minimum(1 - plan.blocks / (x.resident * blocks), c.most_idle)
    beside = np.where(blocks > 1, np.float32(c.crowding_of_clusters_beside), np.float32(c.crowding_beside))
    crowding = x.dependent_launch * np.where(x.shares_sm, beside, c.crowding * idle)
    clusters = np.maximum(plan.blocks * (1 + crowding) * c.gpc_share / blocks, 1)
    fast, slow = np.where(x.along_rows, (plan.wide, plan.tall), (plan.tall, plan.wide))
    run = np.minimum(fast, x.band)
    in_run = np.maximum(np.minimum(clusters, run), clusters / slow)
    runs = 1 + (clusters - 1) / run
    merged = np.where(x.dependent_launch, np.float32(c.merged_if_scattered), np.float32(c.merged))

    def lines(rows: Column, distinct: Column, sharers: Column) -> Column:
        share = merged * np.where(sharers > 1, np.float32(c.merged_if_multicast), 1)
        return rows * (clusters - np.minimum(share, 1) * (clusters - distinct))

    of_a = lines(x.m * x.along_m, np.where(x.along_rows, runs, in_run), x.along_n)
    of_b = lines(x.n * x.along_n, np.where(x.along_rows, in_run, runs), x.along_m)
    return (of_a + of_b) * x.along_k


def _missing(extent: Column, tile: Column, blocks: Column, c) -> Column:
    """Return the rows that the last tiles along a side lack, less so if they are among many."""
    count = np.ceil(extent / (tile * blocks))
    return np.minimum(count * tile * blocks - extent, tile) / count**c.missing_decay


def _memory(kind: Kind, sizes: Sizes, x: Candidates, plan: _Schedule, c: Coefficients) -> Column:
    """Return the time of global memory. What the L2 cache cannot keep is read again."""
    row_bytes = sizes.k_tiles * kind.dtype.bytes_of(kind.depth)
    kept = c.l2_kept_share * kind.target.l2_bytes
    bands = np.ceil(plan.rows / BAND_ROWS)

    def reads(working_set: Column, passes: Column) -> Column:
        return 1 + (np.maximum(passes, 1) - 1) * np.clip(working_set * row_bytes / kept - 0.5, 0, 1)

    coarse = plan.rows * reads(np.minimum(plan.rows, BAND_ROWS), plan.waves / (bands * sizes.batch))
    fine = plan.columns * reads(plan.columns, np.minimum(bands, plan.waves))
    if kind.taps:  # The windows overlap.
        coarse, fine = np.where(x.swaps, (coarse, fine / kind.taps), (coarse / kind.taps, fine))
    outputs = plan.rows * plan.columns
    read = (coarse + fine) * row_bytes + outputs * (kind.fetched_bits / 8)
    written = outputs * (kind.stored_bits / 8) * (1 - 1 / plan.waves)
    traffic = (read * c.memory_read + written * c.memory_write) * sizes.batch
    return np.asarray(traffic * (1e9 / kind.target.bandwidth))


def _start(kind: Kind, x: Candidates, c: Coefficients) -> Column:
    time = c.launch + (x.m + x.n) * c.first_line + x.persistent * c.persistent
    time += (1 - x.dependent_launch) * c.late_launch - x.shares_sm * c.waiting_beside
    return np.asarray(time + (x.along_m * x.along_n > 1) * np.float32(c.multicast))


def _end(
    kind: Kind, sizes: Sizes, x: Candidates, plan: _Schedule, stored: Column, c: Coefficients
) -> Column:
    """Return the time of the last tile's epilogue, and of adding up split-K."""
    each = c.last_stored_byte + x.ping_pong * c.last_stored_byte_in_ping_pong
    time = stored * (each + plan.blocks * c.last_wave_byte)
    sums = 4 * x.m * x.n
    in_cluster = c.cluster_split + x.along_k * c.cluster_block + sums * c.staged_byte
    time += (x.along_k > 1) * (in_cluster + sums * (1 - 1 / x.along_k) * c.remote_byte)
    partials = 4 * plan.rows * plan.columns * sizes.batch * plan.splits
    return np.asarray(time + x.splits_in_memory * (c.second_kernel + partials * c.partial_byte))
