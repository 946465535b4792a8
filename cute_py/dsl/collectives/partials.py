"""How the warps of a block or a cluster pass each other their partial results.

Both functions put `items` at `place`, and return them with a shared tensor of `places` elements for
each scalar. Calls alternate between two halves of the memory, so the next call's wait protects this
one's readers. Each line has its own memory, so that it can never find another's totals.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from cute_py.atoms import async_store, barrier as sync
from cute_py.dsl.combining import map_item
from cute_py.dsl.memory.global_shared import MemoryEngine, address_at
from cute_py.dsl.smem_allocation import allocate_shared
from cute_py.dsl.sync.barriers import cluster_arrive, cluster_wait, fence_mbarrier_init, sync_warp
from cute_py.dsl.sync.mbarrier import Mbarriers, make_mbarriers
from cute_py.dsl.threads import cluster_dim, lane_idx, thread_rank
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, condition
from cute_py.dsl.variables import Var
from cute_py.errors import user_line
from cute_py.hardware import REGISTER_BITS, VECTOR_BYTES, WARP_SIZE
from cute_py.ir import Expr, build, cast
from cute_py.layout import Layout
from cute_py.tensor import DType, Tensor, bool_, int32, uint8, uint16, uint32, view


def share_in_block(items: list[Any], writes: Any, place: Any, places: int) -> list[Any]:
    """Share the items of the threads that `writes` picks."""
    trace = kernel_trace()
    tables, entries = _tables(items, places, _take_turn("block", 2), 0)
    with trace.only_if(condition(writes)):
        for table, scalar in entries:
            table[place] = scalar
    trace.call(sync.BLOCK_COLLECTIVE)
    return tables


def share_in_cluster(items: list[Any], place: Any, places: int) -> list[Any]:
    """Share each warp's items, which all its lanes have, so that all `places` are filled.

    The cluster's barrier would wait for all earlier stores to reach the whole GPU. An mbarrier
    waits for these bytes alone. No warp gets two calls ahead, since it needs every other's items.
    """
    trace, blocks, lane = kernel_trace(), math.prod(cluster_dim()), lane_idx()
    parity, half = divmod(_take_turn("cluster", 4), 2)
    barrier = trace.once("barriers of partials", _start_barriers)[half]
    tables, entries = _tables(items, places, half, REGISTER_BITS)  # the least that `st.async` moves
    words = [(table, _as_word(scalar)) for table, scalar in entries]
    with trace.only_if(condition(thread_rank() == 0)):
        barrier.arrive(expect_bytes=sum(word.dtype.bytes_of(places) for _, word in words))
    sync_warp()  # sending also says that the whole warp has read the last call's tables
    # A short warp may have too few lanes to give each block its own.
    ranks = range(blocks) if trace.kernel.threads % WARP_SIZE else [lane]
    with trace.only_if(condition(lane < blocks // len(ranks))):
        for table, word in words:
            for rank in ranks:
                trace.call(
                    async_store(word.dtype.bits),
                    address=address_at(table, place, write=True),
                    barrier=barrier.address(),
                    rank=as_expr(rank, int32),
                    value=word,
                )
    barrier.wait(parity)
    return tables


def _take_turn(scope: str, period: int) -> Any:
    counter = kernel_trace().once(("turn", scope), lambda: Var(0))
    turn = counter.value & period - 1
    counter.value = turn + 1
    return turn


def _start_barriers() -> Mbarriers:
    barriers = make_mbarriers(2)
    with kernel_trace().only_if(condition(thread_rank() == 0)):
        for barrier in barriers:
            barrier.init(1)
        fence_mbarrier_init()
    cluster_arrive(relaxed=True)
    cluster_wait()
    return barriers


def _tables(
    items: list[Any], places: int, half: Any, least_bits: int
) -> tuple[list[Any], list[tuple[Tensor, Value]]]:
    """Return the items with a table for each scalar, and each table with its scalar."""
    used: Counter[DType] = Counter()
    entries: list[tuple[Tensor, Value]] = []

    def table_for(scalar: Value) -> Tensor:
        dtype = scalar.dtype
        used[dtype] += 1
        step = max(least_bits // dtype.bits, 1)
        key = ("partials", user_line(in_kernel=True), least_bits, places, dtype, used[dtype])
        buffer = kernel_trace().once(
            key, lambda: allocate_shared("partials", dtype, 2 * places * step, VECTOR_BYTES)
        )
        table = view(
            MemoryEngine(buffer, dtype, VECTOR_BYTES), Layout(places, step), half * places * step
        )
        entries.append((table, scalar))
        return table

    return [map_item(table_for, item) for item in items], entries


def _as_word(scalar: Value) -> Expr:
    """Return at least a word, which starts with the scalar's bytes."""
    value, dtype = scalar.expr, scalar.dtype
    if dtype.bits >= REGISTER_BITS:
        return value
    if dtype is not bool_:
        value = build("bitcast", value, dtype=uint8 if dtype.bits == 8 else uint16)
    return cast(value, uint32)
