"""The Hopper kernels that suit a kind of product, generated from the hardware's limits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import cute_py as cute
from cute_py.hardware import LINE_BYTES, MAX_CLUSTER_SIZE, WARPGROUP_SIZE, WGMMA_M
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.ops.gemm.stores import MOST_UNDIVIDED
from cute_py.ops.gemm.tuning.workload import Kind
from cute_py.pipeline import BARRIER_BYTES, MAX_STAGES, SUBTILE_BYTES, needs_promotion

Column = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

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
_MOST_OF_THREE_WITH_FUNCTION = 64
_FEWEST_STAGES = 3
_FEW_STAGES = 4  # with which one more is worth more than a second buffer for stores
_SHALLOW_STAGES = 5
_SHALLOW_BYTES = 168 << 10
BAND_ROWS = 2048
_PREFETCHED_BYTES = 32 << 10  # by each block
_PATCH = 4  # tiles, along one side of those that a GPC has
_STREAMED_K_TILES = 4  # up to which the results are most of the traffic
_STREAMED_L2_SIZES = 2  # Smaller results gain nothing.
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
    has_narrow_boxes: Column
    """Whether the fine side is MN-major, in slabs of less than a line."""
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

    def __getitem__(self, rows: Ints | Mask) -> Candidates:
        return Candidates(*(getattr(self, field.name)[rows] for field in fields(self)))

    def config(self, index: int, kind: Kind, sizes: Sequence[cute.Int]) -> HopperConfig:
        """Return the configuration in one row, for `Sizes` that may be symbolic."""
        row = {field.name: int(getattr(self, field.name)[index]) for field in fields(self)}
        stage_bytes = kind.dtype.bytes_of((row["m"] + row["n"]) * kind.depth)
        prefetched = max(_PREFETCHED_BYTES // stage_bytes, 3) * row["dependent_launch"]
        of_a, of_b, of_c = _evictions(row, kind, sizes)
        return HopperConfig(
            row["m"],
            row["n"],
            kind.depth,
            warpgroups=(row["consumers"] // row["across"], row["across"]),
            cluster=(row["along_m"], row["along_n"], row["along_k"]),
            stages=row["stages"],
            evict=(of_b, of_a, of_c) if row["swaps"] else (of_a, of_b, of_c),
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


def _evictions(row: dict[str, int], kind: Kind, sizes: Sequence[cute.Int]) -> list[str]:
    """Return the L2 cache's policies for A, B and C. What is used only once should go first."""
    m, n, k_tiles, batch = sizes
    tokens = row["n"] * row["along_n"] if row["swaps"] else row["m"] * row["along_m"]
    streams_b = row["along_m"] * row["along_n"] < 4  # Large clusters drift apart, and then miss.
    if kind.is_batched:
        streams_b = streams_b and bool(m <= (min(tokens, WGMMA_M) if row["persistent"] else tokens))
    elif row["persistent"]:  # A layer's kernel serves many M, so the tile stands for it.
        streams_b &= row["n" if row["swaps"] else "m"] <= WGMMA_M
    most_bits = 8 * _STREAMED_L2_SIZES * kind.target.l2_bytes
    streams_c = k_tiles <= _STREAMED_K_TILES and m * n * batch * kind.stored_bits > most_bits
    streams_a = row["splits_in_memory"]  # which spares the partial sums
    return ["first" if x else "normal" for x in (streams_a, streams_b, streams_c)]


class _Options(NamedTuple):
    """The columns of `Candidates` that are free choices, in every combination."""

    swaps: Ints
    m: Ints
    consumers: Ints
    across: Ints
    ping_pong: Ints
    n: Ints
    along_m: Ints
    along_n: Ints
    along_k: Ints
    splits_in_memory: Ints
    shares_sm: Ints
    dependent_launch: Ints
    persistent: Ints

    @property
    def accumulators(self) -> Ints:
        """Of a thread."""
        sharers = self.consumers - self.ping_pong
        count: Ints = self.m * self.n // (WARPGROUP_SIZE * sharers)
        return count

    @property
    def blocks(self) -> Ints:
        return self.along_m * self.along_n * self.along_k

    @property
    def is_split(self) -> Mask:
        return (self.along_k > 1) | (self.splits_in_memory > 0)

    def stage_bytes(self, kind: Kind) -> Ints:
        line: int = kind.dtype.bytes_of(kind.depth)
        return (self.m + self.n) * line


@functools.cache
def _options() -> _Options:
    tiles = [(*family, n) for *family, widths in _FAMILIES for n in widths]
    launches = (0, 1), (1, 1), (0, 0)
    factors = [
        np.array(x).reshape(len(x), -1) for x in ((0, 1), tiles, _CLUSTERS, launches, (0, 1))
    ]
    picks = np.indices([len(x) for x in factors]).reshape(len(factors), -1)
    return _Options(*np.vstack([x.T[:, pick] for x, pick in zip(factors, picks, strict=True)]))


@functools.lru_cache(256)
def candidates(kind: Kind) -> Candidates:
    """Return all kernels that can run a product of this kind, and are not plainly wasteful."""
    x = _options()
    stages, double_buffered = _stages(kind, x)
    fits = _can_run(kind, x, stages) & _has_registers(kind, x) & _suits_layouts(kind, x)
    fits &= _is_sensible(kind, x, stages)
    along_rows, band = _rasterization(x)
    columns = x._asdict() | {
        "stages": stages,
        "double_buffered": double_buffered,
        "defers": _defers(kind, x),
        "has_narrow_boxes": _is_fine_mn_major(kind, x)
        & (x.n % kind.dtype.count_in(LINE_BYTES) > 0),
        "along_rows": along_rows,
        "band": band,
        "resident": np.array([0, *map(kind.target.resident_clusters, range(1, 9))])[x.blocks],
    }
    return Candidates(**{name: y[fits].astype(np.float32) for name, y in columns.items()})


def _can_run(kind: Kind, x: _Options, stages: Ints) -> Mask:
    fits = (stages >= _FEWEST_STAGES) & (x.blocks <= kind.target.sm_count)
    partial_sums = 4 * (x.m + 8) * (x.n + 8)  # A ClusterStore has them in the stages' memory.
    fits &= (x.along_k == 1) | (partial_sums <= stages * x.stage_bytes(kind))
    fits &= np.where(x.persistent, ~x.is_split, x.ping_pong == 0)
    # Two blocks fit an SM if neither reallocates registers.
    fits &= (x.shares_sm == 0) | (x.n <= 32) & (x.consumers < 3) & (x.ping_pong == 0)
    return fits & (~x.is_split | (not kind.batch_invariant))


def _is_sensible(kind: Kind, x: _Options, stages: Ints) -> Mask:
    """Leave out what never won in the measurements, and would only slow the choice."""
    fits: Mask = (x.shares_sm == 0) | (stages >= _FEW_STAGES)
    fits &= (x.ping_pong == 0) | (x.blocks <= 2) & (not needs_promotion(kind.dtype))
    fits &= (x.ping_pong == 0) | (x.m > WGMMA_M) | kind.is_batched
    # Only the simulator has so few SMs, and it is half as fast if warpgroups take turns.
    fits &= (x.ping_pong == 0) | (kind.target.sm_count >= MAX_CLUSTER_SIZE)
    fits &= (x.n >= 48) | (x.along_m * x.along_n == 1)
    fits &= (x.persistent == 0) | (x.blocks < 4) | (x.blocks < 8) & (x.m * x.n >= 128 * 128)
    fits &= (x.splits_in_memory == 0) | (x.n % 16 == 0)
    is_undivided = x.accumulators <= np.take(MOST_UNDIVIDED, x.consumers - 1)
    fits &= is_undivided | (x.n % 32 == 0) | (not kind.has_function)
    return fits


def _has_registers(kind: Kind, x: _Options) -> Mask:
    has_many_results = kind.stored_bits > 48 or kind.matrices + (kind.fetched_bits > 0) > 2
    pressure = kind.is_fused + (kind.c_major is None) + has_many_results + (kind.matrices > 2)
    pressure = min(pressure, len(_MOST_ACCUMULATORS) - 1)
    fits: Mask = x.accumulators <= np.take(_MOST_ACCUMULATORS[pressure], x.consumers - 1)
    if kind.has_function:  # which may need many itself
        fits &= (x.consumers < 3) | (x.accumulators <= _MOST_OF_THREE_WITH_FUNCTION)
    if needs_promotion(kind.dtype):  # which sums 64 rows apart
        fits &= x.accumulators + x.n // x.across // 2 <= np.where(x.consumers < 3, 192, 112)
    return fits


def _suits_layouts(kind: Kind, x: _Options) -> Mask:
    """Return where the fine side makes boxes of whole sectors, for loads and stores."""
    is_mn_major = _is_fine_mn_major(kind, x)
    is_contiguous_in_c = (x.swaps > 0) == (kind.c_major is cute.ColMajor)
    may_be_contiguous = is_contiguous_in_c | (kind.c_major is None)
    unit = np.where(is_mn_major | may_be_contiguous & (x.along_k > 1), 32, 8)
    unit = np.maximum(unit, np.where(is_contiguous_in_c | kind.dtype.is_integer, 16, 8))
    width = x.n // x.across
    fits: Mask = (width % unit == 0) | (width < unit) & (width & (width - 1) == 0)
    return fits


def _is_fine_mn_major(kind: Kind, x: _Options) -> Mask:
    of_a, of_b = (major is cute.ColMajor for major in kind.majors)
    return np.where(x.swaps, of_a, of_b)


def _stages(kind: Kind, x: _Options) -> tuple[Ints, Mask]:
    """Return how many stages fit beside the epilogue's buffers, and whether those are double."""
    whole = kind.target.max_shared_bytes
    room = np.where(x.shares_sm, (whole - _SYSTEM_BYTES) // 2, whole) - BARRIER_BYTES
    if kind.fetched_bits:
        room -= (x.m * x.n * kind.fetched_bits // 8 + BARRIER_BYTES) * ~x.is_split
    has_buffers = (x.persistent > 0) & (kind.c_major is not None)  # Others reuse the stages.
    part_bytes = WGMMA_M * x.n // x.across * kind.stored_bits // 8
    single = x.consumers * np.minimum(part_bytes, SUBTILE_BYTES * kind.matrices) * has_buffers
    has_subtiles = (part_bytes > SUBTILE_BYTES) | (x.m > WGMMA_M * x.consumers)
    with_single = (room - single) // x.stage_bytes(kind)
    with_double = (room - single * (1 + has_subtiles)) // x.stage_bytes(kind)
    is_double = (with_double == with_single) | (with_double >= _FEW_STAGES)
    is_double &= not kind.fetched_bits and kind.matrices == 1
    return np.minimum(np.where(is_double, with_double, with_single), _useful(kind, x)), is_double


def _useful(kind: Kind, x: _Options) -> Ints:
    """Return the most stages that help.

    Blocks that start apart and have no multicast are slower with a deep ring. The likely cause is
    that the leaders then never stall, so the others never catch up and have their loads merged.
    """
    starts_apart = x.is_split | (x.dependent_launch > x.persistent)
    shallow = np.clip(_SHALLOW_BYTES // x.stage_bytes(kind), _SHALLOW_STAGES, MAX_STAGES)
    return np.where(starts_apart & (x.along_m * x.along_n == 1), shallow, MAX_STAGES)


def _defers(kind: Kind, x: _Options) -> Mask:
    """Return where the results have registers to wait in, and are many enough to be worth it."""
    has_registers = (x.accumulators <= 128) & (x.consumers < 3) & (kind.dtype.bits > 8)
    has_next_tile = (x.persistent > 0) & (x.ping_pong == 0)
    defers: Mask = has_registers & has_next_tile & (x.n > 64) & (kind.c_major is not None)
    return defers


def _rasterization(x: _Options) -> tuple[Mask, Ints]:
    """Return whether consecutive clusters lie along the fine side, and how many make a band.

    They are in one GPC, which merges their loads of what they share. So they should share the
    operand that is not multicast, or without a cluster a patch of both.
    """
    along_rows = np.where(x.along_m == x.along_n, x.swaps > 0, x.along_m > x.along_n)
    band = BAND_ROWS // np.where(along_rows, x.n * x.along_n, x.m * x.along_m)
    return along_rows, np.where((x.persistent == 0) & (x.along_m * x.along_n == 1), _PATCH, band)
