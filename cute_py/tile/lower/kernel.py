"""Lowering a whole kernel: its warps' roles, then its shared memory and its barriers."""

from __future__ import annotations

import cute_py as cute
from cute_py import ir
from cute_py.dsl import KernelTrace, condition
from cute_py.errors import at_line
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE
from cute_py.ir.passes import flatten
from cute_py.tile.ir.schedule import Await, TmaStore
from cute_py.tile.ir.statements import Dot
from cute_py.tile.lower import shared_memory
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.statements import Lowering
from cute_py.tile.lower.transfers.rings import ProducedStages
from cute_py.tile.lower.transfers.tma_stores import DeferredStore
from cute_py.tile.passes import budget
from cute_py.tile.passes.dependences import Places
from cute_py.tile.passes.memory.roles import STORE_BYTES
from cute_py.tile.program import Program

_PRODUCER_REGISTERS = 40
_MARGIN = 24  # by which the estimate of registers may be short


def lower_kernel(program: Program, trace: KernelTrace) -> None:
    """Record the thread-level kernel, which `trace` is of."""
    kernel = program.kernel
    trades = _traded_registers(program)
    has_products = any(isinstance(x, Dot) for x in ir.walk(program.body))
    kernel.blocks_per_sm = program.blocks if trades or has_products else 1
    producers = WARPGROUP_SIZE if trades else WARP_SIZE if program.producer else 0
    kernel.block = (program.threads + producers, 1, 1)
    context = Context(program, trace)
    lowering = Lowering(context, _room_for_stores(program))
    consumers = trace.body
    if program.producer:
        roles = ir.If(condition(cute.warpgroup_idx() == program.threads // WARPGROUP_SIZE), [], [])
        trace.record(roles)
        consumers = roles.otherwise
        with context.scope(roles.then):
            if trades:
                cute.set_max_registers(trades[0])
            with trace.only_if(condition(cute.elect_one())):
                lowering.body(program.producer)
    with context.scope(consumers):
        if trades:
            cute.set_max_registers(trades[1])
        for store in ir.walk(program.body):
            if isinstance(store, TmaStore) and store.is_deferred:
                lowering.stores.deferred = DeferredStore(context, lowering.stores, store)
        lowering.body(program.body)
        lowering.stores.finish()
    early = [
        x for own in lowering.rings.values() if isinstance(own, ProducedStages) for x in own.buffers
    ]
    shared_memory.allocate(kernel, context.buffers, early, program.target.max_shared_bytes)
    _place_barriers(context, consumers)
    trace.finish()
    kernel.body = flatten(kernel.body, checks=True)


def _traded_registers(program: Program) -> tuple[int, int] | None:
    """Return the registers of a producer's thread and of a consumer's, if those need more."""
    if not (program.producer and program.target.has("setmaxnreg")):
        return None
    even = budget.even_share(program.threads + WARP_SIZE, program.blocks)
    needed = budget.registers_needed(program)
    for kept in (_PRODUCER_REGISTERS, budget.FEWEST_REGISTERS):
        if (share := budget.traded_share(program.threads, program.blocks, kept)) >= needed:
            break
    return (kept, share) if needed + _MARGIN > even < share else None


def _room_for_stores(program: Program) -> int:
    """Return the shared memory that results can go out through, at no cost in occupancy."""
    places = Places(program.body)
    waits = [x for x in places.number if isinstance(x, Await)]
    stage_bytes = sum(x.stages * x.stage_bytes for x in {wait.ring for wait in waits})
    last = max((places.end((*places.loops(x), x)[0]) for x in waits), default=0)
    stores = [x for x in places.number if isinstance(x, TmaStore)]
    if all(places.number[x] > last for x in stores):
        return stage_bytes - program.held_back  # the stages are free by then
    spare = [budget.stages_that_fit(program, 1, stage_bytes, blocks) for blocks in range(4, 0, -1)]
    return next((x for x in spare if x >= STORE_BYTES), 0)


def _place_barriers(context: Context, body: list[ir.Statement]) -> None:
    program = context.program
    meetings = shared_memory.find_meetings(body, program.kernel.name_of)
    for marker, (meeting, reason) in meetings.items():
        with at_line(marker.line), context.trace.recording(marker.body):
            if isinstance(marker, shared_memory.Claim) and marker.by_tma:
                cute.fence_proxy_async(shared_only=True)
            if meeting == "warp":
                cute.sync_warp()
            else:
                context.meet()
            if reason:
                program.note("barrier", reason)
