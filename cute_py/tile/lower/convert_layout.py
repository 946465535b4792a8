"""Converting a tile from one layout to another: by shuffles, or through shared memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.analysis import WarpBases, ceil_log2, conversion_layout
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts import costs
from cute_py.tile.layouts.bits import Bit, BitLayout, bits_of
from cute_py.tile.layouts.shuffles import Swap, plan_shuffles
from cute_py.tile.lower import accesses, registers
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.shared_memory import Use

_SCRATCH_BYTES = 16 << 10  # what is left beside the stages of a large product


def held_as(context: Context, value: TileValue, layout: BitLayout) -> cute.Tensor:
    """Return the registers that `layout` gives this thread of a tile, wherever that is."""
    tensor = context.tensors[value]
    if value.layout and value.layout.threads == layout.threads:
        return registers.reordered(tensor, value.layout, layout)
    # A shared tile is read again after a barrier, so that it takes no registers across one.
    key = value, layout, None if value.layout else context.barriers
    if key not in context.converted:
        if value.layout:
            result = convert(context, tensor, value.layout, layout)
        else:
            # The layout that wrote it may have had less padding, and left stale bytes there.
            access = accesses.whole_tile(tensor, layout, with_padding=False)
            result = accesses.read(context, access, layout, "read")
            context.mark(Use([], context.buffer_of[value]))
        context.converted[key] = result
    return context.converted[key]


def broadcast(
    context: Context, tiles: Iterable[TileValue], layout: BitLayout
) -> dict[ir.Expr, cute.Tensor]:
    """Return what each tile has along each of this thread's elements of a larger one."""
    found: dict[ir.Expr, cute.Tensor] = {}
    for tile in tiles:
        own = layout.projected(tile.shape)
        found[tile] = held_as(context, tile, own)
        if tile.shape != layout.shape:
            places = layout.places[len(layout.shape) - len(tile.shape) :]
            found[tile] = registers.picked(found[tile], own.registers_of(places))
    return found


def convert(
    context: Context, values: cute.Tensor, source: BitLayout, target: BitLayout
) -> cute.Tensor:
    """Return the registers that `target` gives this thread. It is free if the threads agree."""
    if source.threads == target.threads:
        return registers.reordered(values, source, target)
    ends = source, target, values.dtype
    if costs.by_shuffles(*ends) <= costs.through_memory(*ends):
        return _by_shuffles(context, values, source, target)
    return from_owners(context, values, source, target)


def _by_shuffles(
    context: Context, values: cute.Tensor, source: BitLayout, target: BitLayout
) -> cute.Tensor:
    dtype = values.dtype
    packed = costs.packing(source, target, dtype)
    start, end = (x.with_padding.without(packed) for x in (source, target))
    first, last = (BitLayout(x.shape, x.threads, (*packed, *x.values)) for x in (start, end))
    values = registers.reordered(values, source, first)
    values = registers.as_words(values, 1 << len(packed)) if packed else values
    steps = plan_shuffles(start, end)
    assert steps
    layout = start
    shuffles = end.count * steps.gathers
    for swap in steps.swaps:
        shuffles += layout.count // 2 * (layout.threads[swap.position] is not None)
        values, layout = _swapped(context, values, layout, swap), swap.result
    values = (
        _gathered(context, values, layout, end)
        if steps.gathers
        else registers.reordered(values, layout, end)
    )
    if shuffles:
        context.program.note("conversion", f"{shuffles} shuffles", target)
    values = registers.from_words(values, 1 << len(packed), dtype) if packed else values
    return registers.reordered(values, last, target)


def _swapped(context: Context, values: cute.Tensor, layout: BitLayout, swap: Swap) -> cute.Tensor:
    is_high = context.thread_bit(swap.position)
    low, high = (registers.half(values, layout, swap.bit, x) for x in (0, 1))
    displaced = layout.threads[swap.position]
    if displaced is None:
        return registers.selected(is_high, high, low)
    got = cute.warp_shuffle(registers.selected(is_high, low, high), xor=1 << swap.position)
    halves = registers.selected(is_high, got, low), registers.selected(is_high, high, got)
    return registers.merged(halves, swap.result, displaced)


def _gathered(
    context: Context, values: cute.Tensor, source: BitLayout, target: BitLayout
) -> cute.Tensor:
    """Read each register from the lane that has it, where no register's bit goes to the threads."""
    lanes = {bit: i for i, bit in enumerate(source.lanes) if bit}
    lane = context.thread_index([lanes.get(bit) if bit else None for bit in target.threads])
    arriving = [bit for bit in target.values if bit in lanes]
    ordered = BitLayout(target.shape, target.threads, (*source.values, *arriving))
    result = cute.make_rmem_tensor(target.count, values.dtype)
    for number in range(1 << len(arriving)):
        own = sum((number >> i & 1) << lanes[bit] for i, bit in enumerate(arriving))
        part = registers.picked(result, np.arange(source.count) + number * source.count)
        registers.assign(part, cute.warp_shuffle(values, lane + own))
    return registers.reordered(result, ordered, target)


def from_owners(
    context: Context, values: cute.Tensor, source: BitLayout, target: BitLayout
) -> cute.Tensor:
    """Convert through shared memory. Of the threads that share an element, the first gives it."""
    if source.count < 1 << len(source.values) or target.count < 1 << len(target.values):
        ends = source.with_padding, target.with_padding  # whose digits all are bits
        result = from_owners(context, registers.reordered(values, source, ends[0]), *ends)
        return registers.reordered(result, ends[1], target)
    dtype = values.dtype
    strides, swizzle, wavefronts = _arrange(source, target, dtype)
    rounds = [x for x in source.digits if (x.axis, x.position) not in strides]
    turns = math.prod(x.extent for x in rounds)
    within_warps = costs.stays_in_warps(source, target)
    sync = cute.sync_warp if within_warps else context.barrier
    context.program.note(
        "conversion",
        f"{turns} × {dtype.bytes_of(1 << len(strides))} bytes through shared memory, within "
        f"{'each warp' if within_warps else 'the block'}, {wavefronts} wavefronts a warp",
        target,
    )

    def in_memory_order(layout: BitLayout) -> BitLayout:
        bits = sorted(layout.values, key=lambda bit: (strides.get(bit, math.inf), bit))
        return BitLayout(layout.shape, layout.threads, tuple(bits))  # with the rounds last

    def own(memory: cute.Tensor, layout: BitLayout) -> cute.Tensor:
        digits = [x for x in layout.digits if x not in rounds]
        steps = (*(strides[x.axis, x.position] for x in digits), 0)
        places = cute.coalesce(cute.Layout((*(x.extent for x in digits), 1), steps))
        first = context.thread_index([bit and ceil_log2(strides[bit]) for bit in layout.threads])
        return cute.make_tensor(
            memory, cute.ComposedLayout(swizzle, first, cute.make_layout(places))
        )

    writer, reader = in_memory_order(source), in_memory_order(target)
    given = registers.reordered(values, source, writer)
    result = cute.make_rmem_tensor(target.count, dtype)
    owner = (source.warps, *strides.items()) if within_warps else None
    with context.scratch(cute.Layout(1 << len(strides)), dtype, owner) as memory:
        for turn in range(turns):
            if turn:
                sync()
            parts = (
                registers.picked(x, np.arange(cute.size(x)).reshape(turns, -1)[turn])
                for x in (given, result)
            )
            cute.copy(next(parts), own(memory, writer), pred=context.is_owner(source))
            sync()
            cute.copy(own(memory, reader), next(parts))
    return registers.reordered(result, reader, target)


@functools.lru_cache(1024)
def _arrange(
    source: BitLayout, target: BitLayout, dtype: cute.DType
) -> tuple[dict[Bit, int], cute.Swizzle, int]:
    """Return the cheapest shared layout, as the bits' strides and a swizzle, and its wavefronts."""
    bits = [bit for bit in (*source.values, *source.threads) if bit]
    common = [bit for bit in source.values if bit in target.values]
    # A bit that is a register's on both sides can count rounds, and so needs no memory.
    while common and dtype.bytes_of(1 << len(bits)) > _SCRATCH_BYTES:
        bits.remove(common.pop())
    index_bits = bits_of(source.shape)

    def bases(own: Iterable[Bit | None]) -> tuple[int, ...]:
        return tuple(1 << index_bits.index(bit) if bit else 0 for bit in own)

    writer, reader = (WarpBases(bases(side.values), bases(side.lanes)) for side in (source, target))
    memory, wavefronts = conversion_layout(writer, reader, bases(bits), dtype)
    strides = {index_bits[ceil_log2(basis)]: 1 << i for i, basis in enumerate(memory.offset)}
    return strides, memory.swizzle, wavefronts
