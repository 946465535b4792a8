"""The tile compiler: from a kernel's tile statements to thread-level ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import cute_py as cute
from cute_py import ir
from cute_py.dsl import KernelTrace, typed_constants
from cute_py.ir.passes import Cloner, flatten, simplify_control_flow
from cute_py.runtime import KernelTracer
from cute_py.tile.ir.statements import Extract
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.lower.kernel import lower_kernel
from cute_py.tile.lower.shared_memory import OutOfSharedMemory
from cute_py.tile.passes import block_size, products, scheduling
from cute_py.tile.passes.dead_code import forward_copies, remove_dead_code
from cute_py.tile.passes.layouts import choose_layouts
from cute_py.tile.passes.mainloop import edges
from cute_py.tile.passes.mainloop.coalescing import coalesce_registers
from cute_py.tile.passes.mainloop.overlap import hoist_products, skew_loops
from cute_py.tile.passes.mainloop.ping_pong import take_turns
from cute_py.tile.passes.mainloop.splitting import split_loops
from cute_py.tile.passes.mainloop.waits import place_waits
from cute_py.tile.passes.memory.deferring import defer_stores
from cute_py.tile.passes.memory.pipelining import pipeline_loops
from cute_py.tile.passes.memory.prefetch import prefetch_loads
from cute_py.tile.passes.memory.roles import assign_roles
from cute_py.tile.passes.memory.shared_loads import load_into_shared
from cute_py.tile.passes.memory.stores import choose_tma_stores
from cute_py.tile.passes.overhang.masking import mask_overhang
from cute_py.tile.passes.reductions import fuse_reductions
from cute_py.tile.program import Choices, Options, Program

Pass = Callable[[Program], None]

_MAX_SHORTAGES = 4
_ON_TRACED: dict[str, tuple[Pass, ...]] = {
    "overhang": (remove_dead_code, products.fuse_additions, mask_overhang, remove_dead_code),
    "products": (products.fold_transposes, remove_dead_code, products.place_products),
    "shared loads": (load_into_shared,),
    "hoisting": (hoist_products,),
    "clusters": (scheduling.find_sharers,),
}
_ON_SCHEDULED: dict[str, tuple[Pass, ...]] = {
    "roles": (assign_roles,),
    "pipelining": (pipeline_loops, remove_dead_code),
    "layouts": (choose_layouts, fuse_reductions),
    "prefetching": (prefetch_loads, remove_dead_code),
    "stores": (choose_tma_stores,),
    "skewing": (skew_loops,),
    "ping-pong": (take_turns,),
    "splitting": (split_loops, forward_copies),
    "edges": (edges.mask_before_narrowing, remove_dead_code, edges.branch_round_masks),
    "deferring": (defer_stores,),
    "waits": (coalesce_registers, place_waits),
}


def compile_tiles(
    tracer: KernelTracer,
    threads: int,
    options: Options = Options(),  # noqa: B008  (a tuple)
    *,
    is_block_given: bool = True,
    scheduler: cute.TileScheduler | None = None,
    lists_passes: bool = False,
) -> Choices:
    """Lower a launch's kernel in place, in a host function's trace, and return what was chosen.

    A kernel is compiled again with more threads if it would spill and nothing fixes their number,
    and with fewer stages if it needs too much shared memory.
    """
    traced = tracer.launch.kernel
    body = simplify_control_flow(flatten(traced.body, checks=True))
    is_mixed = _is_mixed(tracer.trace, body)
    may_grow = not (is_block_given or is_mixed) and block_size.is_free(body)
    held_back = shortages = 0
    while True:
        trace = tracer.restart(dataclasses.replace(traced, body=[], block=(threads, 1, 1)))
        program = Program(trace.kernel, Cloner().body(body), trace.target, threads, is_block_given)
        program.tracer, program.options, program.held_back = tracer, options, held_back
        program.is_mixed = is_mixed
        listings = _run_passes(program, trace, scheduler, lists_passes)
        if may_grow and block_size.needs_more_threads(program):
            threads *= 2
            continue
        try:
            with trace.activated(), typed_constants():
                lower_kernel(program, trace)
        except OutOfSharedMemory as error:
            shortages += 1
            if shortages == _MAX_SHORTAGES or held_back > trace.target.max_shared_bytes:
                raise cute.TraceError(error.problem, error.advice, error.line) from None
            held_back = 2 * held_back + max(error.excess, 16 << 10)
            continue
        if scheduler:
            tracer.launch.grid = scheduling.persistent_grid(program, scheduler)
        return Choices(program.threads, program.choices, listings)


def _run_passes(
    program: Program, trace: KernelTrace, scheduler: cute.TileScheduler | None, lists_passes: bool
) -> dict[str, str]:
    """Return the listing after each pass, if `lists_passes`."""
    listings: dict[str, str] = {}

    def run(name: str, *passes: Pass) -> None:
        for each in passes:
            each(program)
        if lists_passes:
            listings[name] = listing(program)

    run("traced")
    for name, passes in _ON_TRACED.items():
        run(name, *passes)
    if scheduler:
        run("persistence", lambda program: scheduling.make_persistent(program, trace, scheduler))
    for name, passes in _ON_SCHEDULED.items():
        run(name, *passes)
    return listings


def _is_mixed(trace: KernelTrace, body: list[ir.Statement]) -> bool:
    """Return whether thread-level code does more than compute and load what all threads share."""
    effects = (x.instruction.effects for x in ir.calls_in(body) if x.instruction.ptx)
    return trace.knows_block or any(
        x.writes or x.opaque or x.synchronises or x.convergent for x in effects
    )


def listing(program: Program) -> str:
    """Return the program as text: the producer's part first, if there is one."""
    roles = [ir.Block(ir.Label("producer"), program.producer)] if program.producer else []
    return ir.format_kernel(dataclasses.replace(program.kernel, body=[*roles, *program.body]))


def layout_so_far(trace: KernelTrace, value: TileValue, is_block_given: bool) -> BitLayout:
    """Return the layout that a tile would get if its kernel ended here."""
    cloner = Cloner()
    body = cloner.body(flatten(trace.kernel.body, checks=True))
    own: TileValue | None = cloner.values.get(value)
    if own is None:
        raise cute.TraceError(
            "this tile comes from a path that is never taken, or from another kernel"
        )
    program = Program(trace.kernel, body, trace.target, trace.kernel.threads, is_block_given)
    program.body.append(Extract(ir.Symbol("kept", own.dtype), own))
    for step in (products.fold_transposes, products.place_products, choose_layouts):
        step(program)
    kept = program.body[-1]
    assert isinstance(kept, Extract)
    layout = kept.source.layout
    assert layout
    return layout
