"""The Hopper kernels that suit a kind of product, generated from the hardware's limits."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE, WGMMA_M
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.ops.gemm.stores import MOST_UNDIVIDED
from cute_py.ops.gemm.tuning.workload import Kind
from cute_py.pipeline import BARRIER_BYTES, MAX_STAGES, SUBTILE_BYTES, needs_promotion

Column = NDArray[np.float32]

_WIDTHS = range(8, 257, 8)
# The coarse side; the consumers; how many of them lie along the fine side; whether they play
# ping-pong; and the widths of that side.
_FAMILIES = (
    (64, 1, 1, 0, _WIDTHS),
    (128, 2, 1, 0, _WIDTHS),
    (192, 3, 1, 0, range(64, 201, 8)),  # a wgmma must fit the 128 registers that they start with
    (192, 2, 2, 0, range(208, 257, 16)),
    (256, 2, 1, 0, range(64, 209, 8)),
    (64, 2, 1, 1, range(32, 257, 8)),
    (128, 2, 1, 1, range(64, 209, 8)),
)
# Blocks along the coarse side, the fine side and K, and whether K is split in global memory.
_CLUSTERS = (
    *((m, n, 1, 0) for m, n in ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2))),
    *((1, 1, k, 0) for k in (2, 3, 4, 5, 6, 8)),
    (1, 2, 2, 0),
    (4, 1, 2, 0),
    (1, 1, 1, 1),
)
# Of a thread, with one, two and three consumers. Each further row is for an epilogue that needs
# more registers: for its terms, for the addresses of direct stores, or for many results.
_MOST_ACCUMULATORS = ((208, 208, 128), (128, 128, 96), (96, 96, 48), (64, 64, 32))
_FEWEST_STAGES = 3
_FEW_STAGES = 4  # with which one more is worth more than a second buffer for stores
BAND_ROWS = 2048
_PREFETCHED_BYTES = 32 << 10  # by each block
_PATCH = 4  # tiles, along one side of those that a GPC has
_SYSTEM_BYTES = 1024  # of shared memory, for each block


@dataclass(frozen=True, eq=False)
class Candidates:
    """A table of kernels, with an array for each of their properties."""

    swaps: Column
    m: Column
    n: Column
    consumers: Column
    across: Column
    """The consumers along the fine side."""
    ping_pong: Column
    along_m: Column
    along_n: Column
    along_k: Column
    """The blocks of a cluster."""
    splits_in_memory: Column
    shares_sm: Column
    """Whether it leaves half of an SM, in which the next kernel's block can wait."""
    dependent_launch: Column
    persistent: Column
    stages: Column
    double_buffered: Column
    defers: Column
    boxes: Column
    """TMA's instructions for a stage."""
    along_rows: Column
    band: Column
    """The rasterisation, in the tiles of clusters."""
    resident: Column
    """How many clusters run at once."""

    @functools.cached_property
    def cluster_size(self) -> Column:
        return self.along_m * self.along_n * self.along_k

    def __len__(self) -> int:
        return len(self.m)

    def __getitem__(self, rows: NDArray[np.integer] | NDArray[np.bool_]) -> Candidates:
        return Candidates(*(getattr(self, field.name)[rows] for field in fields(self)))

    def config(self, index: int, kind: Kind) -> HopperConfig:
        """Return the configuration in one row."""
        row = {field.name: int(getattr(self, field.name)[index]) for field in fields(self)}
        stage_bytes = kind.dtype.bytes_of((row["m"] + row["n"]) * kind.depth)
        prefetched = max(_PREFETCHED_BYTES // stage_bytes, 3) * row["dependent_launch"]
        tokens = row["n" if row["swaps"] else "m"]
        # B is read only once, so it should not displace what the next kernel needs. But large
        # clusters drift apart, and the later ones would then miss.
        streams_b = not row["persistent"] or (tokens <= WGMMA_M and not kind.is_batched)
        streams_b &= row["along_m"] * row["along_n"] < 4
        policies = ("normal", "first" if streams_b else "normal")
        return HopperConfig(
            row["m"],
            row["n"],
            kind.depth,
            warpgroups=(row["consumers"] // row["across"], row["across"]),
            cluster=(row["along_m"], row["along_n"], row["along_k"]),
            stages=row["stages"],
            evict=(*policies[:: -1 if row["swaps"] else 1], "normal"),
            ping_pong=bool(row["ping_pong"]),
            swaps=bool(row["swaps"]),
            splits=None if row["splits_in_memory"] else 1,
            persistent=bool(row["persistent"]),
            band=row["band"] * row["along_n" if row["along_rows"] else "along_m"],
            along_n=bool(row["along_rows"]),
            defers_stores=bool(row["defers"]),
            double_buffered=bool(row["double_buffered"]),
            dependent_launch=bool(row["dependent_launch"]),
            prefetched=prefetched,
        )


@functools.lru_cache(256)
def candidates(kind: Kind) -> Candidates:
    """Return all kernels that can run a product of this kind, and are not plainly wasteful."""
    swaps, m, consumers, across, ping_pong, n, *options = _combinations()
    along_m, along_n, along_k, in_memory, shares_sm, early, persistent = options
    accumulators = m * n / (WARPGROUP_SIZE * np.where(ping_pong, 1, consumers))
    blocks = along_m * along_n * along_k
    is_split = (along_k > 1) | (in_memory > 0)
    room = kind.target.max_shared_bytes
    room = np.where(shares_sm, (room - _SYSTEM_BYTES) // 2, room) - BARRIER_BYTES
    stages, double_buffered = _stages(kind, m, n, across, consumers, is_split, persistent, room)
    stage_bytes = (m + n) * kind.dtype.bytes_of(kind.depth)
    fits = (stages >= _FEWEST_STAGES) & _has_registers(kind, accumulators, n // across, consumers)
    fits &= (along_k == 1) | (4 * (m + 8) * (n + 8) <= stages * stage_bytes)  # a ClusterStore's
    fits &= _suits_layouts(kind, swaps, n // across, along_m, along_k) & (
        blocks <= kind.target.sm_count
    )
    # Two blocks fit an SM if neither reallocates registers.
    fits &= (shares_sm == 0) | (n <= 32) & (consumers < 3)
    fits &= (shares_sm == 0) | (early > 0) & (stages >= 4) & (ping_pong == 0)
    fits &= (ping_pong == 0) | ~is_split & (blocks <= 2) & (not needs_promotion(kind.dtype))
    is_undivided = accumulators <= np.take(MOST_UNDIVIDED, consumers - 1)
    fits &= is_undivided | (n % 32 == 0) | (not kind.has_function)
    fits &= (n >= 48) | (along_m * along_n == 1)
    fits &= (blocks < 4) | (along_k > 1) | (persistent == 0) | (m * n >= 128 * 128) & (blocks < 8)
    fits &= (in_memory == 0) | (early > 0) & (n % 16 == 0)
    fits &= (ping_pong == 0) | (m > WGMMA_M) | kind.is_batched
    fits &= ~is_split | (not kind.batch_invariant)
    fits &= np.where(persistent, ~is_split, ping_pong == 0)
    defers = (accumulators <= 128) & (consumers < 3) & (ping_pong == 0) & ~is_split & (n > 64)
    defers &= (
        (persistent > 0) & (shares_sm == 0) & (kind.dtype.bits > 8) & (kind.c_major is not None)
    )
    resident = np.array([0, *map(kind.target.resident_clusters, range(1, 9))])[blocks]
    columns = (
        swaps,
        m,
        n,
        consumers,
        across,
        ping_pong,
        along_m,
        along_n,
        along_k,
        in_memory,
        shares_sm,
    )
    columns += (
        early,
        persistent,
        stages,
        double_buffered,
        defers,
        _boxes(kind, swaps, m, n),
        *_rasterization(swaps, m, n, along_m, along_n, persistent),
        resident,
    )
    return Candidates(*(x[fits].astype(np.float32) for x in columns))


@functools.cache
def _combinations() -> NDArray[np.int64]:
    tiles = [(*family, n) for *family, widths in _FAMILIES for n in widths]
    choices = itertools.product((0, 1), tiles, _CLUSTERS, ((0, 1), (1, 1), (0, 0)), (0, 1))
    return np.array(
        [
            (swaps, *tile, *cluster, *start, persistent)
            for swaps, tile, cluster, start, persistent in choices
        ]
    ).T


Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def _stages(
    kind: Kind,
    m: Ints,
    n: Ints,
    across: Ints,
    consumers: Ints,
    is_split: Mask,
    persistent: Ints,
    room: Ints,
) -> tuple[Ints, Mask]:
    """Return how many stages fit beside the epilogue's buffers, and whether those are double."""
    has_buffers = (persistent > 0) & (kind.c_major is not None)  # Others reuse the stages.
    part_bytes = WGMMA_M * n // across * kind.stored_bits // 8
    single = consumers * np.minimum(part_bytes, SUBTILE_BYTES * kind.matrices) * has_buffers
    double = single * np.where((part_bytes > SUBTILE_BYTES) | (m > WGMMA_M * consumers), 2, 1)
    fetched = m * n * kind.fetched_bits // 8 + BARRIER_BYTES * (kind.fetched_bits > 0)
    room = room - fetched * ~is_split
    stage_bytes = (m + n) * kind.dtype.bytes_of(kind.depth)
    with_single, with_double = ((room - x) // stage_bytes for x in (single, double))
    is_double = (with_double == with_single) | (with_double >= _FEW_STAGES)
    is_double &= not kind.fetched_bits and kind.matrices == 1
    return np.minimum(np.where(is_double, with_double, with_single), MAX_STAGES), is_double


def _rasterization(
    swaps: Ints, m: Ints, n: Ints, along_m: Ints, along_n: Ints, persistent: Ints
) -> tuple[Mask, Ints]:
    """Return whether consecutive clusters lie along the fine side, and how many make a band.

    They are in one GPC, which merges their loads of what they share. So they should share the
    operand that is not multicast, or without a cluster a patch of both.
    """
    along_rows = np.where(along_m == along_n, swaps > 0, along_m > along_n)
    band = BAND_ROWS // np.where(along_rows, n * along_n, m * along_m)
    return along_rows, np.where((persistent == 0) & (along_m * along_n == 1), _PATCH, band)


def _boxes(kind: Kind, swaps: Ints, m: Ints, n: Ints) -> Ints:
    """An MN-major tile comes in slabs of its widest swizzle."""
    major_a, major_b = (x is cute.ColMajor for x in kind.majors)
    coarse = np.where(np.where(swaps, major_b, major_a), m // 64, -(-m // 256))
    return np.asarray(coarse + np.where(np.where(swaps, major_a, major_b), n // np.gcd(n, 64), 1))


def _has_registers(kind: Kind, accumulators: NDArray[np.float64], n: Ints, consumers: Ints) -> Mask:
    pressure = kind.is_fused + (kind.c_major is None) + (kind.stored_bits > 48)
    limits = _MOST_ACCUMULATORS[min(pressure, len(_MOST_ACCUMULATORS) - 1)]
    most = np.array([0, *limits])[consumers]
    if needs_promotion(kind.dtype):  # which sums 64 rows apart
        return (accumulators <= most) & (accumulators + n / 2 <= np.where(consumers < 3, 192, 112))
    return accumulators <= most


def _suits_layouts(kind: Kind, swaps: Ints, n: Ints, along_m: Ints, along_k: Ints) -> Mask:
    """Return where the fine side makes boxes of whole sectors, for loads and stores."""
    major_a, major_b = (x is cute.ColMajor for x in kind.majors)
    is_mn_major = np.where(swaps, major_a, major_b)
    is_contiguous_in_c = np.where(
        swaps, kind.c_major is cute.ColMajor, kind.c_major is not cute.ColMajor
    )
    unit = np.where(is_mn_major | is_contiguous_in_c & (along_k > 1), 32, 8)
    unit = np.maximum(unit, np.where(is_contiguous_in_c | kind.dtype.is_integer, 16, 8))
    return (n % unit == 0) | (n < unit) & (n & (n - 1) == 0)
