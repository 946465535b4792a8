"""`all_gather`: each block writes its tiles into the shared memory of all, by `st.async`.

The cluster's barrier would wait for all earlier stores to reach the whole GPU. An mbarrier waits
for these bytes alone. In a loop, two buffers alternate: no block gets two exchanges ahead of
another, since it needs that one's tiles of the exchange between.
"""

from __future__ import annotations

import math

import cute_py as cute
from cute_py.dsl import Mbarrier, PipelineState, condition, element_at, initialise, send_to_block
from cute_py.hardware import REGISTER_BITS, VECTOR_BYTES
from cute_py.tile.ir.statements import AllGather
from cute_py.tile.ir.values import TileValue
from cute_py.tile.lower import accesses
from cute_py.tile.lower.context import Context


class Exchanges:
    """The mbarriers of a kernel's `all_gather`s, which all its threads have to set up."""

    def __init__(self, context: Context, statements: list[AllGather]) -> None:
        self._context = context
        self._barriers = {x: cute.make_mbarriers(2) for x in statements}
        self._states = {x: PipelineState("exchange", 2, 0) for x in statements}
        if statements:
            initialise(dict.fromkeys(self._barriers.values(), 1), across_cluster=True)

    def lower(self, gather: AllGather) -> None:
        context = self._context
        halves = 2 if context.trace.loop_starts else 1
        stage, parity = self._states[gather].advance()
        barrier = self._barriers[gather][stage]
        memories = [_memory(x, halves, stage) for x in gather.outputs]
        size = sum(math.prod(x.shape) * max(x.dtype.bits, REGISTER_BITS) for x in gather.outputs)
        context.program.note("all_gather", f"{size // 8} bytes to each block, by st.async")
        if halves > 1:
            context.barrier()  # sending also says that the block has read the last exchange
        with context.trace.only_if(condition(context.thread == 0)):
            barrier.arrive(expect_bytes=size // 8)
        for source, memory in zip(gather.sources, memories, strict=True):
            self._send(source, memory, barrier)
        barrier.wait(parity)
        for result, memory in zip(gather.outputs, memories, strict=True):
            assert result.layout
            access = accesses.whole_tile(memory, result.layout)
            context.define(result, accesses.read(context, access, result.layout, "read"))

    def _send(self, source: TileValue, memory: cute.Tensor, barrier: Mbarrier) -> None:
        """Write a tile to all blocks. Threads that hold copies of it share the blocks out."""
        context, layout = self._context, source.layout
        assert layout
        blocks = cute.size(memory, 0)
        copies = [i for i, bit in enumerate(layout.threads) if bit is None]
        senders = min(1 << len(copies), blocks)
        sender = context.thread_index(
            [copies.index(i) if i in copies else None for i in range(len(layout.threads))]
        )
        firsts = [context.first_place(layout.threads, axis) for axis in range(len(layout.shape))]
        for first_rank in range(0, blocks, senders):
            sends = sender < min(senders, blocks - first_rank)
            for register, places in enumerate(layout.places.T.tolist()):
                coord = [first + place for first, place in zip(firsts, places, strict=True)]
                wanted = sends
                for index, extent in zip(coord, layout.shape, strict=True):
                    wanted &= index < extent
                with context.trace.only_if(condition(wanted)):
                    value = element_at(context.tensors[source], register)
                    slot = memory[None, *coord]
                    send_to_block(value, slot, cute.cluster_rank(), barrier, first_rank + sender)


def _memory(result: TileValue, halves: int, stage: cute.Int) -> cute.Tensor:
    """Return a stage's tile. Other blocks write it at any time, so it is never reused."""
    step = max(REGISTER_BITS // result.dtype.bits, 1)  # `st.async` moves at least a word
    strides = tuple(step * math.prod(result.shape[i + 1 :]) for i in range(len(result.shape)))
    count = cute.round_up(step * math.prod(result.shape), result.dtype.count_in(VECTOR_BYTES))
    layout = cute.Layout((halves, *result.shape), (count, *strides))
    memory = cute.make_tensor(cute.make_smem_tensor(halves * count, result.dtype), layout)
    return memory[stage % halves, *[None] * len(result.shape)]
