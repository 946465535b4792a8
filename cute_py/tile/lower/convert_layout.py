"""Converting a tile from one layout to another."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import cute_py as cute
from cute_py.analysis import WarpBases, ceil_log2, conversion_layout
from cute_py.hardware import VECTOR_BYTES
from cute_py.tile.bits import LANE_BITS, Bit, BitLayout, bits_of, flat, grouped, rearranged
from cute_py.tile.program import current

_SCRATCH_BYTES = 16 << 10  # what is left beside the stages of a large product


def convert(registers: cute.Tensor, source: BitLayout, target: BitLayout) -> cute.Tensor:
    """Return the registers that `target` gives this thread. It is free if the threads agree."""
    if source.threads == target.threads:
        return rearranged(registers, source.values, target.values)
    return from_owners(registers, source, target)


def from_owners(registers: cute.Tensor, source: BitLayout, target: BitLayout) -> cute.Tensor:
    """Convert through shared memory. Of the threads that share an element, the first gives it."""
    dtype = registers.dtype
    strides, swizzle, wavefronts = _arrange(source, target, dtype)
    size = dtype.bytes_of(1 << len(strides))
    rounds = 1 << sum(bit not in strides for bit in source.values)
    warps = source.threads[LANE_BITS:]
    within_warps = warps == target.threads[LANE_BITS:] and None not in warps
    sync = cute.sync_warp if within_warps else cute.sync_threads
    current().note(
        "conversion",
        f"{rounds} × {size} bytes through shared memory, within "
        f"{'each warp' if within_warps else 'the block'}, {wavefronts} wavefronts a warp",
        target,
    )
    memory = cute.recast(current().scratch(max(size, VECTOR_BYTES)), dtype)

    def by_round(tensor: cute.Tensor) -> cute.Tensor:
        return grouped(tensor, cute.size(tensor) // rounds)

    def own(layout: BitLayout) -> cute.Tensor:
        offsets = cute.composition(swizzle, layout.weighted(strides))
        return by_round(cute.make_tensor(memory, offsets)[cute.thread_idx().x, None])[None, 0]

    def in_memory_order(layout: BitLayout) -> BitLayout:
        values = sorted(layout.values, key=lambda bit: (strides.get(bit, math.inf), bit))
        return BitLayout(layout.shape, layout.threads, tuple(values))  # with the rounds last

    writer, reader = in_memory_order(source), in_memory_order(target)
    given = by_round(rearranged(registers, source.values, writer.values))
    result = cute.make_rmem_tensor(1 << len(target.values), dtype)
    for turn in range(rounds):
        if turn:
            sync()
        cute.copy(flat(given[None, turn]), flat(own(writer)), pred=source.is_owner())
        sync()
        cute.copy(flat(own(reader)), flat(by_round(result)[None, turn]))
    return rearranged(result, reader.values, target.values)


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

    writer, reader = (
        WarpBases(bases(side.values), bases(side.threads[:LANE_BITS])) for side in (source, target)
    )
    memory, wavefronts = conversion_layout(writer, reader, bases(bits), dtype)
    strides = {index_bits[ceil_log2(basis)]: 1 << i for i, basis in enumerate(memory.offset)}
    return strides, memory.swizzle, wavefronts
