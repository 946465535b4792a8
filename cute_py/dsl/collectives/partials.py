"""How the warps of a block or a cluster pass each other their partial results.

Both functions put each of `scalars` at `slot` of a shared tensor with `slots` elements, and return
those tensors. They are double-buffered, so the next call's wait protects this one's readers. Each
line has its own memory, so that it can never find another's totals.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter

from cute_py.atoms import async_store, barrier as sync
from cute_py.dsl.memory.global_shared import MemoryEngine, address_at
from cute_py.dsl.sync.barriers import sync_warp
from cute_py.dsl.sync.mbarrier import Mbarrier, Mbarriers, initialise, make_mbarriers
from cute_py.dsl.threads import as_rank, cluster_dim, lane_idx, thread_rank
from cute_py.dsl.trace import allocate_shared, kernel_trace
from cute_py.dsl.values import Value, condition
from cute_py.dsl.variables import Var
from cute_py.errors import user_line
from cute_py.hardware import REGISTER_BITS, VECTOR_BYTES, WARP_SIZE
from cute_py.ir import Expr, build, cast
from cute_py.layout import Int, Layout
from cute_py.tensor import Bool, DType, Tensor, bool_, uint8, uint16, uint32, view


def share_in_block(scalars: list[Value], writes: Bool, slot: Int, slots: int) -> list[Tensor]:
    """Share the scalars of the threads that `writes` picks."""
    trace = kernel_trace()
    buffers = _buffers(scalars, slots, _count_call("block", 2), 0)
    with trace.only_if(condition(writes)):
        for buffer, scalar in zip(buffers, scalars, strict=True):
            buffer[slot] = scalar
    trace.call(sync.BLOCK_COLLECTIVE)
    return buffers


def share_in_cluster(scalars: list[Value], slot: Int, slots: int) -> list[Tensor]:
    """Share each warp's scalars, which all its lanes have, so that all `slots` are filled.

    The cluster's barrier would wait for all earlier stores to reach the whole GPU. An mbarrier
    waits for these bytes alone. No warp gets two calls ahead, since it needs every other's scalars.
    """
    trace = kernel_trace()
    blocks = math.prod(cluster_dim())
    lane = lane_idx()
    parity, half = divmod(_count_call("cluster", 4), 2)
    barrier = trace.once(_make_barriers, _make_barriers)[half]
    buffers = _buffers(scalars, slots, half, REGISTER_BITS)  # the least that `st.async` moves
    size = sum(max(scalar.dtype.bits, REGISTER_BITS) for scalar in scalars) // 8 * slots
    with trace.only_if(condition(thread_rank() == 0)):
        barrier.arrive(expect_bytes=size)
    sync_warp()  # sending also says that the whole warp has read the last call's buffers
    # A short warp may have too few lanes to give each block its own.
    ranks = range(blocks) if trace.kernel.threads % WARP_SIZE else [lane]
    with trace.only_if(condition(lane < blocks // len(ranks))):
        for (buffer, scalar), rank in itertools.product(zip(buffers, scalars, strict=True), ranks):
            send_to_block(scalar, buffer, slot, barrier, rank)
    barrier.wait(parity)
    return buffers


def send_to_block(scalar: Value, memory: Tensor, slot: Int, barrier: Mbarrier, rank: Int) -> None:
    """Write a scalar as at least a word in block `rank`, and count it at `barrier` there."""
    word = _as_word(scalar)
    kernel_trace().call(
        async_store(word.dtype.bits),
        address=address_at(memory, slot, write=True),
        barrier=barrier.address(),
        rank=as_rank(rank),
        value=word,
    )


def _count_call(scope: str, period: int) -> Int:
    """Return how many collectives of this scope the thread has run, modulo a power of two."""
    counter = kernel_trace().once((_count_call, scope), lambda: Var(0))
    count = counter.value & period - 1
    counter.value = count + 1
    return count


def _make_barriers() -> Mbarriers:
    barriers = make_mbarriers(2)
    initialise({barriers: 1}, across_cluster=True)
    return barriers


def _buffers(scalars: list[Value], slots: int, half: Int, least_bits: int) -> list[Tensor]:
    used: Counter[DType] = Counter()

    def buffer_for(dtype: DType) -> Tensor:
        used[dtype] += 1
        step = max(least_bits // dtype.bits, 1)
        key = (_buffers, user_line(in_kernel=True), least_bits, slots, dtype, used[dtype])
        memory = kernel_trace().once(
            key, lambda: allocate_shared("partials", dtype, 2 * slots * step, VECTOR_BYTES)
        )
        engine = MemoryEngine(memory, dtype, VECTOR_BYTES)
        return view(engine, Layout(slots, step), half * slots * step)

    return [buffer_for(scalar.dtype) for scalar in scalars]


def _as_word(scalar: Value) -> Expr:
    """Return at least a word, which starts with the scalar's bytes."""
    word = scalar.expr
    if word.dtype.bits >= REGISTER_BITS:
        return word
    if word.dtype is not bool_:
        word = build("bitcast", word, dtype=uint8 if word.dtype.bits == 8 else uint16)
    return cast(word, uint32)
