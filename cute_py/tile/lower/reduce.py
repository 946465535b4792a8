"""Reductions and prefix sums of a thread's registers, across whoever holds the rest of an axis."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import cute_py as cute
from cute_py.tensor import as_operation, neutral, types
from cute_py.tile.bits import LANE_BITS, Bit, BitLayout, bits_of, flat, grouped, rearranged
from cute_py.tile.lower.convert_layout import convert
from cute_py.tile.program import current

_COMBINE: dict[str, Callable[[cute.Tensor, cute.Tensor], cute.Tensor]] = {
    "sum": operator.add,
    "max": cute.math.maximum,
    "min": cute.math.minimum,
}


def result_type(operation: str, dtype: cute.DType) -> cute.DType:
    """Return the type of a reduction, which is that of a tensor's."""
    return types(as_operation(operation), dtype)[1]


def _widened(registers: cute.Tensor, operation: str) -> cute.Tensor:
    dtype, _ = types(as_operation(operation), registers.dtype)
    return registers if dtype is registers.dtype else registers.to(dtype)


def _without(layout: BitLayout, bits: Sequence[Bit]) -> BitLayout:
    threads = tuple(None if bit in bits else bit for bit in layout.threads)
    return BitLayout(layout.shape, threads, tuple(x for x in layout.values if x not in bits))


def _gathered(registers: cute.Tensor, layout: BitLayout, bits: Sequence[Bit]) -> cute.Tensor:
    """Return registers (those without `bits`, all settings of `bits`)."""
    rest = _without(layout, bits)
    together = convert(registers, layout, replace(rest, values=(*rest.values, *bits)))
    return grouped(together, 1 << len(rest.values))


def reduce(
    registers: cute.Tensor, layout: BitLayout, axes: Sequence[int], operation: str
) -> cute.Tensor:
    """Combine along `axes`. All threads that held part of a result get it."""
    final, program = result_type(operation, registers.dtype), current()
    registers = _widened(registers, operation)
    registers = layout.masked(registers, axes, neutral(as_operation(operation), registers.dtype))
    own = [bit for bit in layout.values if bit[0] in axes]
    registers = flat(_gathered(registers, layout, own).reduce(operation, 1))
    layout = _without(layout, own)
    across = {i: bit for i, bit in enumerate(layout.threads) if bit and bit[0] in axes}
    warps = [bit for i, bit in across.items() if i >= LANE_BITS]
    program.note(
        operation,
        f"{1 << len(own)} in a thread, {1 << len(across) - len(warps)} lanes, "
        f"{1 << len(warps)} warps",
    )
    if warps and list(across) == list(range(len(across))):
        totals: cute.Tensor = cute.block_reduce(registers, operation, width=1 << len(across))
        return totals.to(final)
    for i, bit in across.items():
        if i < LANE_BITS:
            registers = _COMBINE[operation](registers, cute.warp_shuffle(registers, xor=1 << i))
            layout = _without(layout, [bit])
    return flat(_gathered(registers, layout, warps).reduce(operation, 1)).to(final)


def cumulative_sum(registers: cute.Tensor, layout: BitLayout, axis: int) -> cute.Tensor:
    """Return the sum of each element and those before it along `axis`."""
    final, registers = result_type("sum", registers.dtype), _widened(registers, "sum")
    bits = [bit for bit in bits_of(layout.shape) if bit[0] == axis]
    return (_sum_before(registers, layout, bits) + registers).to(final)


def _sum_before(registers: cute.Tensor, layout: BitLayout, bits: list[Bit]) -> cute.Tensor:
    """Add pairs along the lowest bit, find what lies before each pair, and hand that back down."""
    if not bits:
        return cute.zeros_like(registers)
    bit, rest = bits[0], _without(layout, bits[:1])
    if bit in layout.values:
        is_second = layout.coordinates(bit[0]) >> bit[1] & 1 == 1
    else:
        is_second = cute.thread_idx().x >> layout.threads.index(bit) & 1 == 1
    if bit in layout.threads[:LANE_BITS]:
        first = cute.warp_shuffle(registers, xor=1 << layout.threads.index(bit))
        totals = first + registers
    else:
        pairs = _gathered(registers, layout, [bit])
        first = flat(pairs[None, 0])
        totals = first + flat(pairs[None, 1])
    before = _sum_before(totals, rest, bits[1:])
    before, after = (rearranged(x, rest.values, layout.values) for x in (before, before + first))
    return cute.math.where(is_second, after, before)
