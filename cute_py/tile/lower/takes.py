"""Slices, reshapes, reversals and gathers within a tile."""

from __future__ import annotations

import functools

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.statements import Take
from cute_py.tile.ir.takes import Renaming, renaming_of
from cute_py.tile.ir.values import below, tiles_in
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.layouts.shared import shared_layout
from cute_py.tile.lower import accesses, registers
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.convert_layout import broadcast, held_as
from cute_py.tile.lower.shared_memory import Use


def lower_take(context: Context, take: Take) -> None:
    source = take.source
    renaming = renaming_of(take)
    result = _renamed(context, take, renaming) if renaming and source.layout else None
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
    places = np.tile(np.array(renaming.base)[:, None], layout.count)
    for (axis, position), (own, bit) in renaming.names.items():
        places[own] ^= (layout.places[axis] >> position & 1) << bit
    result = registers.picked(held_as(context, source, wanted), wanted.registers_of(places))
    if flipped:
        return cute.warp_shuffle(result, xor=sum(1 << i for i in flipped))
    return result.load() if source in context.program.homes else result  # a home is written again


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
