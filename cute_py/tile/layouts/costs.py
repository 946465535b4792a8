"""What a layout costs: estimates in issue slots of one warp, by which layouts are compared."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cute_py as cute
from cute_py.analysis import ceil_log2
from cute_py.hardware import LINE_BYTES, REGISTER_BITS, SECTOR_BYTES, VECTOR_BYTES
from cute_py.tile.layouts.bits import LANE_BITS, Bit, BitLayout, coalesced, fitted
from cute_py.tile.layouts.shuffles import plan_shuffles

SHUFFLE = 3
BARRIER = 40
_WARP_BARRIER = 12
_WAVEFRONT = 2
_PARTIAL_LINE = 3
_SWIZZLE_BITS = 3


def packing(source: BitLayout, target: BitLayout, dtype: cute.DType) -> list[Bit]:
    """Return the bits along which narrow elements can travel in one word."""
    common = [bit for bit in source.values if bit in target.values]
    return common[: ceil_log2(max(REGISTER_BITS // dtype.bits, 1))] if dtype.kind != "bool" else []


def by_shuffles(source: BitLayout, target: BitLayout, dtype: cute.DType) -> float:
    steps = plan_shuffles(source, target)
    if steps is None:
        return float("inf")
    unit = max(dtype.bits // REGISTER_BITS, 1) / (1 << len(packing(source, target, dtype)))
    cost = SHUFFLE * (1 << len(target.values)) * steps.gathers
    before = source
    for swap in steps.swaps:
        trades = before.threads[swap.position] is not None
        cost += (1 << len(before.values)) // 2 * (SHUFFLE + 3 if trades else 1)
        before = swap.result
    return cost * unit


def stays_in_warps(source: BitLayout, target: BitLayout) -> bool:
    return source.warps == target.warps and None not in source.warps


def through_memory(source: BitLayout, target: BitLayout, dtype: cute.DType) -> float:
    common = sum(bit in target.values for bit in source.values)
    width = min(dtype.bytes_of(1 << common), VECTOR_BYTES)
    slots = 1 + _WAVEFRONT * max(width // 4, 1)
    accesses = dtype.bytes_of(source.count + target.count) / width
    return accesses * slots + (_WARP_BARRIER if stays_in_warps(source, target) else BARRIER)


@functools.lru_cache(1 << 14)
def conversion(source: BitLayout, target: BitLayout, dtype: cute.DType) -> float:
    if source.threads == target.threads:
        return 0
    return min(by_shuffles(source, target, dtype), through_memory(source, target, dtype))


class Pattern(NamedTuple):
    """An access to memory that is contiguous along `axis`, in vectors of up to `vector`."""

    dtype: cute.DType
    axis: int
    vector: int
    is_contiguous: bool
    is_global: bool
    writes: bool


class Matrices(NamedTuple):
    """`ldmatrix` or `stmatrix`: the layout of the rows that lanes address, and the registers."""

    rows: BitLayout
    number: int
    transposes: bool
    registers: BitLayout


@functools.lru_cache(1 << 12)
def matrices(layout: BitLayout, pattern: Pattern) -> Matrices | None:
    """Return how 8 × 8 matrices reach a layout: four lanes share a row, or a column."""
    dtype, axis = pattern.dtype, pattern.axis
    if pattern.is_global or dtype.bytes_of(pattern.vector) < VECTOR_BYTES or dtype.bits > 32:
        return None
    pairs = [(x.axis, x.position) for x in layout.digits if x.extent == 2]
    line = tuple((axis, i) for i in range(ceil_log2(pattern.vector)))
    lanes = layout.lanes
    word = line[:-2]
    transposes = lanes[:2] != line[-2:] or not all(bit in pairs for bit in word)
    if transposes:
        if dtype.bits != 16 or lanes[2:] != line or not pairs:
            return None
        word = (pairs[0],)
    others = [bit for bit in pairs if bit not in word][:2]
    rest = [bit for bit in layout.values if bit not in (*word, *others)]
    within = (*word, *lanes[:2]) if transposes else lanes[2:]
    threads = (*within, *others, *[None] * (2 - len(others)), *layout.warps)
    rows = BitLayout(layout.shape, threads, (*line, *rest))
    registers = BitLayout(layout.shape, layout.threads, (*word, *others, *rest))
    if None in within or rows.count >> len(line) != registers.count >> len(word) + len(others):
        return None
    return Matrices(rows, 1 << len(others), transposes, registers)


def bank_conflicts(layout: BitLayout, pattern: Pattern) -> int:
    """Return how many ways lanes conflict in a swizzled tile, which repeats every eight rows."""
    dtype, axis = pattern.dtype, pattern.axis
    size = dtype.bytes_of(layout.vector(axis, pattern.vector))
    if size < VECTOR_BYTES and matrices(layout, pattern):
        return 1
    phase = layout.lanes[: min(ceil_log2(LINE_BYTES // size), LANE_BITS)]
    line = ceil_log2(dtype.count_in(LINE_BYTES))
    unit = line - _SWIZZLE_BITS
    row = max(ceil_log2(math.gcd(layout.shape[axis], 1 << line)), unit)

    def bank_bit(own: int, position: int) -> int | None:
        """Short rows first fill a line. The next bits of a row's number move its 16-byte units."""
        if own == axis:
            return position if position < row else None
        return unit + (row - unit + position) % _SWIZZLE_BITS if position < _SWIZZLE_BITS else None

    bits = [bank_bit(*x) for x in phase if x]
    return 1 << len(bits) - len({*bits} - {None})


@functools.lru_cache(1 << 14)
def access(layout: BitLayout, pattern: Pattern) -> float:
    """Return the cost of reading or writing memory in a layout."""
    dtype, axis = pattern.dtype, pattern.axis
    width = layout.vector(axis, pattern.vector)
    size = dtype.bytes_of(width)
    count = layout.count / width
    if size < VECTOR_BYTES and (found := matrices(layout, pattern)):
        return dtype.bytes_of(layout.count) / 4 * (_WAVEFRONT + 1 / found.number)
    lanes = [bit for bit in layout.lanes if bit]

    def touched(unit: int) -> int:
        within = ceil_log2(dtype.count_in(unit)) if pattern.is_contiguous else 0
        return 1 << sum(bit[0] != axis or bit[1] >= within for bit in lanes)

    ideal = max(size << len(lanes), LINE_BYTES) / LINE_BYTES
    if not pattern.is_global:
        wavefronts = max(ideal * bank_conflicts(layout, pattern), touched(VECTOR_BYTES) / 8)
        return count * (1 + _WAVEFRONT * wavefronts)
    lines = touched(LINE_BYTES)
    line_bits = ceil_log2(dtype.count_in(LINE_BYTES))
    warps_share_lines = any(x and x[0] == axis and x[1] < line_bits for x in layout.warps)
    # A part of a line costs a request of its own, which goes on to L2 if other warps have the rest.
    extra = _PARTIAL_LINE if warps_share_lines else 0.5
    requests = lines + extra * max(lines - ideal, 0)
    sectors = touched(SECTOR_BYTES)
    waste = sectors * SECTOR_BYTES / (size << len(lanes))
    # The L1 cache serves a sector's second load, but each partial store goes to the L2 cache.
    return count * (3 + requests + sectors / 4 * (waste if pattern.writes else 1))


def _with_low_bits_in_registers(layout: BitLayout, bits: Sequence[Bit]) -> BitLayout:
    """Return a layout whose threads count on past `bits`, if it has the registers to trade."""
    axes = {axis for axis, _ in bits}
    spare = sorted(x for x in layout.values if x[0] in axes and x not in bits)
    threads = [*(x for x in layout.threads if x not in bits), *spare][: len(layout.threads)]
    return fitted(layout.shape, threads) if len(threads) == len(layout.threads) else layout


@functools.lru_cache(1 << 12)
def best_route(layout: BitLayout, pattern: Pattern) -> tuple[float, BitLayout]:
    """Return the cheapest layout in which to access global memory, conversion included."""
    axis, dtype = pattern.axis, pattern.dtype
    routes = [layout, coalesced(layout.shape, axis, pattern.vector, 1 << len(layout.threads))]
    # Transposing, a thread takes a square, so that both sides of the conversion have vectors.
    side = ceil_log2(pattern.vector)
    if square := [x for x in layout.values if x[0] != axis and x[1] < side]:
        routes.append(_with_low_bits_in_registers(routes[-1], square))
    # Lanes cover one line and else stay as they are, so that each warp converts by itself.
    line = [(axis, i) for i in range(ceil_log2(dtype.count_in(LINE_BYTES)))]
    line = list(itertools.takewhile(lambda bit: bit in (*layout.lanes, *layout.values), line))
    lanes = [*line[ceil_log2(pattern.vector) :], *(x for x in layout.lanes if x not in line)]
    if len(lanes) >= LANE_BITS:
        routes.append(fitted(layout.shape, [*lanes[:LANE_BITS], *layout.warps]))

    def cost(route: BitLayout) -> float:
        ends = (layout, route) if pattern.writes else (route, layout)
        return access(route, pattern) + conversion(*ends, dtype)

    best = min(routes, key=cost)
    return cost(best), best.sorted_for(axis)


def axis_bits(layout: BitLayout, axes: Sequence[int]) -> list[Bit]:
    """Return the bits along `axes`, from the lowest of a row-major index."""
    own = (bit for bit in (*layout.threads, *layout.values) if bit and bit[0] in axes)
    return sorted(own, key=lambda bit: (-bit[0], bit[1]))


def fold(layout: BitLayout, axes: Sequence[int], is_commutative: bool, work: int) -> float:
    """Return the cost of combining along `axes`, where one combination costs `work`."""
    bits = axis_bits(layout, axes)
    if is_commutative:
        bits.sort(key=lambda bit: (bit not in layout.values, bit not in layout.lanes))
    count: float = layout.count
    cost = 0.0
    for in_warps, run in itertools.groupby(bits, key=lambda bit: bit in layout.warps):
        cost += (BARRIER + 4 * count) * in_warps
        for bit in run:
            count /= 2 if bit in layout.values else 1
            cost += max(count, 1) * (work if bit in layout.values else work + SHUFFLE)
    return cost


def sort(layout: BitLayout, axis: int, kept: int, keys: int) -> float:
    """Return the cost of a bitonic sort of which the first `kept` elements are wanted."""
    bits = axis_bits(layout, [axis])
    low = ceil_log2(kept)

    def stage(bit: Bit) -> float:
        across = 0 if bit in layout.values else 1 + SHUFFLE if bit in layout.lanes else 6
        return keys * (keys + across)

    cost = sum(stage(bit) * (low - i) for i, bit in enumerate(bits[:low])) * layout.count
    count: float = layout.count
    for bit in sorted(bits[low:], key=lambda bit: bit not in layout.values):
        count /= 2 if bit in layout.values else 1
        cost += count * sum(map(stage, (bit, *bits[:low])))
    return cost + 2 * BARRIER * sum(bit in layout.warps for bit in bits)
