"""Software pipelining without a producer: all threads fetch the tiles of later iterations."""

from __future__ import annotations

import math

import cute_py as cute
from cute_py import ir
from cute_py.ir.passes import Body
from cute_py.pipeline import MIN_STAGES
from cute_py.tile.ir.schedule import Await, Close, Fetch, Open, Ring, TensorView, Transfer
from cute_py.tile.ir.statements import Dot, Load, bodies_in, tile_statements, users
from cute_py.tile.passes import budget
from cute_py.tile.passes.dependences import is_written, rereads_in_place
from cute_py.tile.passes.memory import staging
from cute_py.tile.passes.memory.lookahead import Lookahead
from cute_py.tile.program import Program

_FEW_BOXES = 4
_SMALL_BOX_BYTES = 2048


def pipeline_loops(program: Program) -> None:
    """Give stages to the loads that still need them: several in a loop, and else one."""
    for body in bodies_in(program.body):
        for loop in [x for x in body if isinstance(x, ir.For)]:
            position = body.index(loop)
            body[position : position + 1] = _pipelined(program, loop)
    for body in bodies_in(program.body):
        fetched = []
        while load := next((x for x in body if isinstance(x, Load) and x.result.shared), None):
            fetched.append(_fetch_once(program, body, load))
        uses = staging.LastUses(body)
        for wait in fetched:
            waited = body.index(wait)
            stop = max(uses.position(wait.outputs), waited) + 1
            staging.before_exits(body[waited:stop], [Close(wait.ring, line=wait.line)])
            body.insert(stop, Close(wait.ring, line=wait.line))


def _chosen(program: Program, loop: ir.For, ahead: Lookahead) -> list[Load]:
    """Return the loads of a loop that are to run ahead through stages."""
    loads = [x for x in loop.body if isinstance(x, Load)]
    asked = [x for x in loads if x.staging]
    for load in asked:
        if any(x.buffer in ahead.written for x in load.memory_effects()):
            raise cute.TraceError(
                f"this loop writes `{program.kernel.name_of(load.access.engine.buffer)}`, whose "
                "later tiles the pipeline has already fetched by then",
                "Use tile.load in a plain loop, which is only pipelined where that is safe.",
                load.line,
            )
    nested = (x for statement in loop.body for body in statement.bodies for x in ir.walk(body))
    has_pipeline = any(isinstance(x, Fetch | Await) for x in nested)
    # Past a `break`, an address may not be valid.
    if ir.may_exit(loop.body) or has_pipeline or program.options.stages == 1:
        return asked
    early = [
        x for x in loads if not is_written(x, ahead.written) and ahead.slice_for([x]) is not None
    ]
    needed = [x for x in early if x.result.shared]
    readers = users(loop.body)
    has_operands = needed or any(staging.feeds_product(x, readers) for x in early)
    if not (has_operands or program.options.stages):
        return asked
    addresses = {x for load in needed for x in ahead.slice_for([load]) or ()}
    beside = [
        x
        for x in early
        if staging.could_be_staged(x) and x.result.dtype.bytes_of(x.access.vector) >= 4
        if ahead.varies(x) and not rereads_in_place(x, loop)
    ]
    addresses |= {x for load in beside for x in ahead.slice_for([load]) or ()}
    return [x for x in loads if x in asked or x in needed or (x in beside and x not in addresses)]


def _view(program: Program, load: Load) -> TensorView | None:
    """Return a load's tile of a tensor map, unless one thread had to issue many small boxes."""
    view = staging.view_of(program, load)
    if view is None or (load.staging and load.staging.instruction):
        return view
    boxes = math.prod(x.extent for x in view.atom.repeats)
    return None if boxes > _FEW_BOXES and view.atom.tile_bytes < boxes * _SMALL_BOX_BYTES else view


def _ring(program: Program, loads: list[Load]) -> tuple[Ring, tuple[Transfer, ...]]:
    transfers = tuple(staging.transfer_of(x, _view(program, x)) for x in loads)
    ring = Ring(tuple(map(staging.slot_of, loads)), has_producer=False)
    ring.uses_tma = any(x.view for x in transfers)
    ring.uses_threads = not all(x.view for x in transfers)
    names = (program.kernel.name_of(x.access.engine.buffer) for x in loads)
    ring.name = "_".join(dict.fromkeys(names))
    return ring, transfers


def _pipelined(program: Program, loop: ir.For) -> Body:
    ahead = Lookahead(loop)
    loads = _chosen(program, loop, ahead)
    if not loads:
        return [loop]
    narrow = (x for x in loads if x.result.dtype.bytes_of(x.access.vector) < 4)
    copied = (math.prod(x.result.shape) for x in narrow if not _view(program, x))
    program.reserved_registers = max(program.reserved_registers, sum(copied) // program.threads)
    stages = max((x.staging.stages or 0 for x in loads if x.staging), default=0)
    if not stages:
        others = (x for x in staging.loads_in(program.body) if x.result.shared and x not in loads)
        held = [x.result.bytes for x in others if x.result.birth < loop.index.birth]
        waits = (x for x in tile_statements(program.body) if isinstance(x, Await))
        held += [x.stages * x.stage_bytes for x in {y.ring for y in waits} if x.has_producer]
        stage_bytes = sum(staging.slot_of(x).bytes for x in loads)
        stages, program.blocks = budget.choose_stages(
            program, bool(program.producer), stage_bytes, sum(held)
        )
    if stages < MIN_STAGES:
        return [loop]
    needed = ahead.slice_for(loads) or []
    ring, transfers = _ring(program, loads)
    ring.stages = stages
    # A product that runs on into the next iteration keeps one more stage busy.
    dots = [x for x in tile_statements(loop.body) if isinstance(x, Dot)]
    runs_on = len(dots) > 0 and all(x.acc and x.plan and x.plan.is_async for x in dots)
    ring.lead = stages - 2 if runs_on and stages > MIN_STAGES else stages - 1
    line = loads[0].line
    dtype = loop.index.dtype

    number = ir.Symbol("stage", dtype, ir.Facts(0, ring.lead - 1))
    first = ahead.first(needed, number)
    fetch = Fetch(ring, first.cloner.part(transfers), line=line)
    # Threads count their groups of copies, so they commit one even if there is nothing to fetch.
    nothing = Fetch(ring, (), ir.FALSE, line=line)
    guarded = ir.If(first.exists, [*first.body, fetch], [nothing], line=line)
    start, stop, step = (ir.Const(x, dtype) for x in (0, ring.lead, 1))
    prologue = ir.For(ir.Label("prologue"), [guarded], number, start, stop, step, line=line)

    later = ahead.later(needed, ring.lead)
    loop.body[:] = [
        *later.body,
        Await(ring, tuple(x.result for x in loads), line=line),
        Fetch(ring, later.cloner.part(transfers), later.exists, line=line),
        *(x for x in loop.body if x not in loads),
    ]
    close = Close(ring, ir.may_exit(loop.body), line=line)
    return [Open(ring, line=line), prologue, loop, close]


def _fetch_once(program: Program, body: Body, first: Load) -> Await:
    """Fetch a load together with those that follow before it is needed."""
    start = body.index(first)
    waited = staging.wait_position(body, start, [first.result])
    loads = []
    for statement in body[start:waited]:
        if isinstance(statement, Load) and statement.result.shared:
            loads.append(statement)
        elif statement.bodies or staging.uses(statement, [x.result for x in loads]):
            break
    ring, transfers = _ring(program, loads)
    results = tuple(x.result for x in loads)
    line = first.line
    start = body.index(loads[-1])
    body[start + 1 : start + 1] = [
        Open(ring, line=line),
        fetch := Fetch(ring, transfers, line=line),
    ]
    body[:] = [x for x in body if x not in loads]
    waited = staging.wait_position(body, body.index(fetch) + 1, results)
    body.insert(waited, wait := Await(ring, results, line=line))
    return wait
