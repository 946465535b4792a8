"""Slices, reshapes, reversals and gathers within a tile."""

from __future__ import annotations

import functools

import cute_py as cute
from cute_py import ir
from cute_py.dsl import condition
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.statements import Take
from cute_py.tile.ir.takes import Renaming, is_excerpt, renaming_of
from cute_py.tile.ir.values import below, coordinates, inside, tiles_in
from cute_py.tile.layouts.bits import LANE_BITS, BitLayout
from cute_py.tile.layouts.shared import shared_layout
from cute_py.tile.lower import accesses, registers
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.convert_layout import broadcast, convert, held_as
from cute_py.tile.lower.shared_memory import Use


def lower_take(context: Context, take: Take) -> None:
    source = take.source
    renaming = renaming_of(take)
    result = None
    if renaming and source.layout:
        result = (_excerpt if is_excerpt(take, renaming) else _renamed)(context, take, renaming)
    if result is None and source.layout:
        axis = source.layout.digits[0].axis if source.layout.digits else len(source.shape) - 1
        shared = shared_layout(source.shape, source.dtype, axis)
        assert take.result.layout
        context.program.note("conversion", f"{shared.bytes} bytes through shared memory, to gather")
        operands = functools.partial(broadcast, context, tiles_in(*take.indices))
        operands(take.result.layout)  # which may need scratch memory of their own
        with context.scratch(shared.layout, source.dtype) as memory:
            access = accesses.whole_tile(memory, source.layout)
            accesses.write(context, access, source.layout, context.tensors[source], "write")
            context.barrier()
            result = _from_memory(context, take, memory)
    elif result is None:
        result = _from_memory(context, take, context.tensors[source])
        context.mark(Use([], context.buffer_of[source]))
    context.define(take.result, result)


def _renamed(context: Context, take: Take, renaming: Renaming) -> cute.Tensor | None:
    """Return the elements without a gather, unless threads would have to hold too many."""
    source, layout = take.source, take.result.layout
    assert source.layout and layout
    wanted = layout.renamed(source.shape, renaming.names)
    flipped = [i for i, bit in enumerate(wanted.threads) if bit in renaming.flips]
    is_too_large = wanted.count > 2 * max(source.layout.count, layout.count)
    if is_too_large or any(bit in renaming.flips for bit in wanted.warps):
        return None
    places = renaming.source_places(layout)
    result = registers.picked(held_as(context, source, wanted), wanted.registers_of(places))
    if flipped:
        return cute.warp_shuffle(result, xor=sum(1 << i for i in flipped))
    return result.load() if source in context.program.homes else result  # a home is written again


def _excerpt(context: Context, take: Take, renaming: Renaming) -> cute.Tensor:
    """Return a small part, which the threads that have it hand to the others."""
    source, layout, dtype = take.source.layout, take.result.layout, take.result.dtype
    assert source and layout
    own = source.renamed(layout.shape, renaming.inverse)
    numbers = source.registers_of(renaming.source_places(own))
    values = registers.picked(context.tensors[take.source], numbers).load()
    fixed = {i: bit for i, bit in enumerate(source.threads) if bit and not own.threads[i]}
    holder = sum((renaming.base[axis] >> bit & 1) << i for i, (axis, bit) in fixed.items())
    if max(fixed, default=0) < LANE_BITS:
        if fixed:
            others = context.thread_index([None if i in fixed else i for i in range(LANE_BITS)])
            values = cute.warp_shuffle(values, others + holder)
        return convert(context, values, own, layout)
    shared = shared_layout(layout.shape, dtype, len(layout.shape) - 1)
    context.program.note("conversion", f"{shared.bytes} bytes through shared memory, of a part")
    copies = sum(1 << i for i, bit in enumerate(own.threads) if bit is None)
    with context.scratch(shared.layout, dtype) as memory:
        access = Access.of(memory, layout.shape, coordinates(layout.shape))
        access = access.masked(inside(layout.shape))
        holders = access.masked(condition(context.thread & copies == holder))
        accesses.write(context, holders, own, values, "write", by_all=True)
        context.barrier()
        return accesses.read(context, access, layout, "read")


def _from_memory(context: Context, take: Take, memory: cute.Tensor) -> cute.Tensor:
    layout: BitLayout | None = take.result.layout
    assert layout
    tests = []
    for index, extent in zip(take.indices, take.source.shape, strict=True):
        tests += [ir.build("le", ir.Const(0, index.dtype), index), below(index, extent)]
    indices = tuple(ir.assume(x, ir.Facts(0)) for x in take.indices)
    access = Access.of(memory, layout.shape, indices).masked(*tests)
    operands = functools.partial(broadcast, context, tiles_in(*take.indices))
    return accesses.read(context, access, layout, "read", None, operands)
