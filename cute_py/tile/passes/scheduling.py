"""The grid: the loads that a cluster's blocks share, and persistent blocks."""

from __future__ import annotations

import math

import cute_py as cute
from cute_py import ir
from cute_py.dsl import KernelTrace, as_expr, as_index, condition, index_type, typed
from cute_py.hardware import sm_limits
from cute_py.ir.passes import Body, Cloner
from cute_py.runtime import three_extents
from cute_py.tile.ir.statements import AllGather, Load, Store, tile_statements
from cute_py.tile.ir.values import symbols_in
from cute_py.tile.passes import budget
from cute_py.tile.passes.dead_code import needed_by
from cute_py.tile.passes.dependences import Places
from cute_py.tile.program import Program

_BAND = 16


def find_sharers(program: Program) -> None:
    """Note for each load the axes of the cluster along which all blocks make it alike."""
    cluster = program.kernel.cluster
    if cluster is None:
        return
    places = Places(program.body)

    def axes_behind(roots: list[ir.Statement]) -> set[int]:
        exprs = (x for statement in needed_by(program.body, roots) for x in statement.expressions())
        names = {x.name for x in symbols_in(*exprs) if isinstance(x, ir.Special)}
        own = {i for i, axis in enumerate("xyz") if f"ctaid.{axis}" in names and cluster[i] > 1}
        return {0, 1, 2} if "cluster_ctarank" in names else own

    loads = [x for x in tile_statements(program.body) if isinstance(x, Load) and x.result.shared]
    # A stage is free once all the blocks have released it, so all must take the same path.
    if not axes_behind([x for load in loads for x in places.around[load]]):
        for load in loads:
            own = axes_behind([load])
            load.sharers = tuple(1 if axis in own else n for axis, n in enumerate(cluster))


def make_scheduler(
    grid: tuple[cute.Int, ...], cluster: tuple[int, ...] | None
) -> cute.TileScheduler:
    """On the host, return the scheduler of a persistent launch."""
    along_x, along_y, along_z = cluster or (1, 1, 1)
    if along_z > 1:
        raise cute.LaunchError(f"a persistent launch has clusters along x and y, unlike {cluster}")
    return cute.TileScheduler(grid, (along_x, along_y), cute.round_up(_BAND, along_x))


def make_persistent(program: Program, trace: KernelTrace, scheduler: cute.TileScheduler) -> None:
    """Put the body in a loop over the blocks of the grid, in an order that suits the L2 cache."""
    if any(x.instruction.effects.waits_for == "mbarrier" for x in ir.calls_in(program.body)):
        raise cute.TraceError(
            "a persistent block would initialise this kernel's mbarriers again for each tile",
            "Loop over a cute.TileScheduler in the kernel, below where they are made.",
        )
    counts = zip(scheduler.shape, program.kernel.cluster or (), strict=False)
    has_gather = any(isinstance(x, AllGather) for x in ir.walk(program.body))
    if (program.is_mixed or has_gather) and any(
        cute.static(x % n != 0) for x, n in counts if n > 1
    ):
        raise cute.LaunchError(
            f"the grid {cute.static(scheduler.shape)} is not a multiple of the cluster "
            f"{program.kernel.cluster}, as it must be with thread-level code or tile.all_gather",
            "Round it up, and mask what the added blocks do.",
        )
    own: cute.TileScheduler = program.tracer.argument(scheduler, "tiles")
    outer: Body = []
    inner: Body = []
    with trace.activated():
        with trace.recording(outer):
            items = iter(own)
        assert isinstance(items, cute.range) and items.function

        def number(wave: cute.Int) -> cute.Int:
            """Odd waves are dealt backwards, which evens out work that shrinks along the grid."""
            backwards = cute.assume(items.step - 1 - items.start, at_least=0)
            return wave * items.step + cute.math.where(wave % 2 == 0, items.start, backwards)

        index = ir.Symbol("wave", index_type(), ir.Facts(0, math.inf))
        with trace.recording(outer):
            whole = items.stop // items.step
            waves = whole + cute.math.where(number(whole) < items.stop, 1, 0)
            start, stop, step = (as_expr(x, index_type()) for x in (0, waves, 1))
        with trace.recording(inner):
            # Variables keep the divisions out of the loops that use their results.
            place = [cute.Var(x).value for x in items.function(number(typed(index)))]
            # A cluster may reach past the grid. Its other blocks still need those to share loads.
            cluster = cute.cluster_dim()
            extents = zip(place, own.shape, cluster, strict=True)
            tests = [condition(x < extent) for x, extent, blocks in extents if blocks > 1]
            values = {}
            for axis, x, extent, blocks in zip("xyz", place, own.shape, cluster, strict=True):
                own_index = cute.math.minimum(x, extent - 1) if blocks > 1 else x
                values[f"ctaid.{axis}"] = _natural(as_expr(own_index, index_type()), 0)
                values[f"nctaid.{axis}"] = _natural(as_expr(extent, index_type()), 1)
            if program.is_mixed:
                cute.sync_threads()  # threads may still use the last tile's shared memory
    roots = (x for statement in ir.walk(program.body) for x in statement.expressions())
    specials = (x for x in symbols_in(*roots) if isinstance(x, ir.Special) and x.name in values)
    body = Cloner({x: values[x.name] for x in specials}, keeps_names=True).body(program.body)
    for store in tile_statements(body):
        if isinstance(store, Store):
            store.access = store.access.masked(*tests)
    program.body = [
        *outer,
        ir.For(ir.Label("persistent"), [*inner, *body], index, start, stop, step),
    ]


def _natural(index: ir.Expr, least: int) -> ir.Expr:
    """Return an index as opaque and as unbounded as the special register that it replaces."""
    return ir.Op("assume", (index,), index.dtype, ir.Facts(least, math.inf))


def persistent_grid(program: Program, scheduler: cute.TileScheduler) -> list[ir.Expr]:
    """Return the grid of a complete persistent kernel: as many blocks as are resident at once."""
    kernel = program.kernel
    limits = sm_limits(kernel.arch)
    by_memory = limits.shared_bytes // (kernel.shared_bytes + limits.reserved_bytes or 1)
    is_planned = program.producer or kernel.blocks_per_sm > 1
    by_registers = program.blocks if is_planned else budget.blocks_by_registers(program, False)
    blocks = min(by_registers, by_memory)
    return list(map(as_index, three_extents(scheduler.grid_for(blocks), "grid")))
