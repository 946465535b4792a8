"""Converting a tile from one layout to another."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cute_py as cute
from cute_py.tile.bits import (
    LANE_BITS,
    LINE_BYTES,
    VECTOR_BYTES,
    Bit,
    BitLayout,
    flat,
    grouped,
    log2,
    rearranged,
)
from cute_py.tile.program import current

_SCRATCH_BYTES = 16 << 10  # what is left beside the stages of a large product


class _Arrangement(NamedTuple):
    """The bits of an offset in shared memory, lowest first, and a swizzle on top."""

    order: tuple[Bit, ...]
    swizzle: cute.Swizzle

    def side(self, layout: BitLayout) -> BitLayout:
        """Return `layout` with its registers in the order of memory, and the rounds last."""
        rank = {bit: i for i, bit in enumerate(self.order)}
        values = sorted(layout.values, key=lambda bit: (rank.get(bit, len(rank)), bit))
        return BitLayout(layout.shape, layout.threads, tuple(values))

    def offsets(self, layout: BitLayout) -> cute.Layout:
        """Return (thread, value) -> offset before the swizzle."""
        return layout.weighted({bit: 1 << i for i, bit in enumerate(self.order)})

    def wavefronts(self, layout: BitLayout, dtype: cute.DType, store: bool) -> int:
        """Return what one warp's share costs."""
        most = self.swizzle.base if self.swizzle.bits else len(self.order)
        width = min(_vector_bits(self.order, layout, dtype), most)
        lanes = cute.composition(self.offsets(layout)[0], 1 << LANE_BITS)
        access = cute.make_layout(lanes, cute.Layout(1 << width))
        memory = cute.composition(self.swizzle, cute.Layout(1 << len(self.order)))
        cost = cute.analysis.bank_conflicts(access, memory, dtype, vector=1 << width, store=store)
        return cost.wavefronts << len(layout.values) - width


def convert(registers: cute.Tensor, source: BitLayout, target: BitLayout) -> cute.Tensor:
    """Return the registers that `target` gives this thread. It is free if the threads agree."""
    if source.threads == target.threads:
        return rearranged(registers, source.values, target.values)
    return from_owners(registers, source, target)


def from_owners(registers: cute.Tensor, source: BitLayout, target: BitLayout) -> cute.Tensor:
    """Convert through shared memory. Of the threads that share an element, the first gives it."""
    program, dtype = current(), registers.dtype
    arrangement, wavefronts = _arrange(source, target, dtype)
    writer, reader = arrangement.side(source), arrangement.side(target)
    size = dtype.bytes << len(arrangement.order)
    rounds = 1 << sum(bit not in arrangement.order for bit in source.values)
    warps = source.threads[LANE_BITS:]
    within_warps = warps == target.threads[LANE_BITS:] and None not in warps
    sync = cute.sync_warp if within_warps else cute.sync_threads
    program.note(
        "conversion",
        f"{rounds} × {size} bytes through shared memory, within "
        f"{'each warp' if within_warps else 'the block'}, {wavefronts} wavefronts a warp",
        target,
    )
    memory = cute.recast(program.scratch(max(size, VECTOR_BYTES)), dtype)

    def by_round(tensor: cute.Tensor) -> cute.Tensor:
        return grouped(tensor, cute.size(tensor) // rounds)

    def own(layout: BitLayout) -> cute.Tensor:
        offsets = cute.composition(arrangement.swizzle, arrangement.offsets(layout))
        return by_round(cute.make_tensor(memory, offsets)[cute.thread_idx().x, None])[None, 0]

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
def _arrange(source: BitLayout, target: BitLayout, dtype: cute.DType) -> tuple[_Arrangement, int]:
    """Return the cheapest arrangement, and its wavefronts."""
    bits = [bit for bit in (*source.values, *source.threads) if bit]
    common = [bit for bit in source.values if bit in target.values]
    # A bit that is a register's on both sides can count rounds, and so needs no memory.
    while common and dtype.bytes << len(bits) > _SCRATCH_BYTES:
        bits.remove(common.pop())
    options = [
        _swizzled(bits, [*common, *more], first, second, dtype)
        for first, second in ((source, target), (target, source))
        for more in ((), first.values)
    ]
    costs = [
        x.wavefronts(source, dtype, True) + x.wavefronts(target, dtype, False) for x in options
    ]
    return options[costs.index(min(costs))], min(costs)


def _swizzled(
    bits: list[Bit], vector: list[Bit], first: BitLayout, second: BitLayout, dtype: cute.DType
) -> _Arrangement:
    """Fill a line of banks from `first`'s lanes, and spread `second`'s over it by a swizzle."""

    def unique(*groups: Sequence[Any]) -> list[Bit]:
        return [bit for bit in dict.fromkeys(itertools.chain(*groups)) if bit in bits]

    line = log2(LINE_BYTES // dtype.bytes)
    vector = unique(vector)[: log2(VECTOR_BYTES // dtype.bytes)]
    banks = unique(vector, first.threads[:LANE_BITS], second.threads[:LANE_BITS], bits)[:line]
    together = unique(second.threads[: min(LANE_BITS, line - _vector_bits(banks, second, dtype))])
    idle = [bit for bit in banks[len(vector) :] if bit not in together]
    order = unique([bit for bit in banks if bit not in idle], idle, together, bits)
    count = min(len(idle), sum(bit not in banks for bit in together))
    swizzle = cute.Swizzle(count, line - count, count) if count else cute.Swizzle(0, 0, 0)
    return _Arrangement(tuple(order), swizzle)


def _vector_bits(order: Sequence[Bit], layout: BitLayout, dtype: cute.DType) -> int:
    lowest = order[: log2(VECTOR_BYTES // dtype.bytes)]
    return len(list(itertools.takewhile(layout.values.__contains__, lowest)))
