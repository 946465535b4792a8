"""Reductions, searches and prefix sums of tiles."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cute_py as cute
from cute_py.tensor import accumulator_types, as_operation, identity_element
from cute_py.tile import shapes
from cute_py.tile.api.creation import indices_along
from cute_py.tile.bits import (
    LANE_BITS,
    Bit,
    BitLayout,
    basis_map,
    bits_of,
    flat,
    grouped,
    rearranged,
)
from cute_py.tile.lower.convert_layout import convert
from cute_py.tile.program import Link, current
from cute_py.tile.storage import RegisterTile, make, whole
from cute_py.tile.values import Axis, Tile

_COMBINE: dict[str, Callable[[cute.Tensor, cute.Tensor], cute.Tensor]] = {
    "sum": operator.add,
    "max": cute.math.maximum,
    "min": cute.math.minimum,
}


def reduce(tile: Tile, operation: str, axis: Axis, keepdims: bool) -> Any:
    """Return the "sum", "max" or "min" along `axis`: a tile, or with no axis left, a number."""
    axes = shapes.axes_of(axis, tile.shape)
    source = tile._in_registers()
    program = current()
    program.require_uniform()
    _, dtype = accumulator_types(as_operation(operation), tile.dtype)
    kept = [i for i in range(tile.ndim) if keepdims or i not in axes]
    shape = tuple(1 if i in axes else tile.shape[i] for i in kept)
    node = program.node(shape, dtype) if shape else None
    if program.is_analysis:
        source._node.uses += 1
        if node is None:
            return cute.Var(1, dtype).value
        program.links.append(Link(node, source._node, basis_map(shape, tuple(kept))))
        return RegisterTile(node, None)
    layout = source._node.layout
    totals = _reduce_registers(source._registers(layout), layout, axes, operation)
    if node is None:
        return cute.assume(totals[0], uniform=True)
    return RegisterTile(node, convert(totals, layout.projected(shape, tuple(kept)), node.layout))


def cumulative_sum(tile: Tile, axis: int) -> Tile:
    """Return the sum of each element and those before it along `axis`."""
    (axis,) = shapes.axes_of([axis], tile.shape)
    wide, final = accumulator_types(operator.add, tile.dtype)
    bits = [bit for bit in bits_of(tile.shape) if bit[0] == axis]

    def compute(layout: BitLayout) -> cute.Tensor:
        registers = _widened(tile._registers(layout), wide)
        return (_sum_before(registers, layout, bits) + registers).to(final)

    return make(current().node(tile.shape, final), [whole(tile)], compute)


def first_extreme(tile: Tile, operation: str, axis: int | None, keepdims: bool) -> Any:
    """Return the index of the first "max" or "min" along `axis`, or in row-major order."""
    axes = shapes.axes_of(None if axis is None else [axis], tile.shape)
    tile = tile._in_registers()
    index: Tile | int = 0
    for own in axes:
        index = index * tile.shape[own] + indices_along(tile.shape, own)
    is_found = tile == getattr(tile, operation)(axis, keepdims=axis is not None)
    if tile.dtype.is_float:  # a NaN wins, but does not equal itself
        is_found |= cute.math.isnan(tile)
    return cute.math.where(is_found, index, math.prod(tile.shape)).min(axis, keepdims=keepdims)


def _widened(registers: cute.Tensor, dtype: cute.DType) -> cute.Tensor:
    return registers if dtype is registers.dtype else registers.to(dtype)


def _without(layout: BitLayout, bits: Sequence[Bit]) -> BitLayout:
    threads = tuple(None if bit in bits else bit for bit in layout.threads)
    return BitLayout(layout.shape, threads, tuple(x for x in layout.values if x not in bits))


def _gathered(registers: cute.Tensor, layout: BitLayout, bits: Sequence[Bit]) -> cute.Tensor:
    """Return registers (those without `bits`, all settings of `bits`)."""
    rest = _without(layout, bits)
    together = BitLayout(rest.shape, rest.threads, (*rest.values, *bits))
    return grouped(convert(registers, layout, together), 1 << len(rest.values))


def _reduce_registers(
    registers: cute.Tensor, layout: BitLayout, axes: Sequence[int], operation: str
) -> cute.Tensor:
    """Combine along `axes`. All threads that held part of a result get it."""
    function = as_operation(operation)
    wide, final = accumulator_types(function, registers.dtype)
    registers = layout.masked(_widened(registers, wide), axes, identity_element(function, wide))
    own = [bit for bit in layout.values if bit[0] in axes]
    registers = flat(_gathered(registers, layout, own).reduce(operation, 1))
    layout = _without(layout, own)
    across = {i: bit for i, bit in enumerate(layout.threads) if bit and bit[0] in axes}
    warps = [bit for i, bit in across.items() if i >= LANE_BITS]
    current().note(
        operation,
        f"{1 << len(own)} in a thread, {1 << len(across) - len(warps)} lanes, "
        f"{1 << len(warps)} warps",
    )
    if warps and list(across) == list(range(len(across))):
        return cute.block_reduce(registers, operation, width=1 << len(across)).to(final)
    for i, bit in across.items():
        if i < LANE_BITS:
            registers = _COMBINE[operation](registers, cute.warp_shuffle(registers, xor=1 << i))
            layout = _without(layout, [bit])
    return flat(_gathered(registers, layout, warps).reduce(operation, 1)).to(final)


def _sum_before(registers: cute.Tensor, layout: BitLayout, bits: list[Bit]) -> cute.Tensor:
    """Add pairs along the lowest bit, find what lies before each pair, and hand that back down."""
    if not bits:
        return cute.zeros_like(registers)
    bit, rest = bits[0], _without(layout, bits[:1])
    if bit in layout.values:
        is_second: cute.Tensor | cute.Bool = layout.coordinates(bit[0]) >> bit[1] & 1 == 1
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
