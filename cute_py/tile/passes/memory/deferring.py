"""Deferred stores: a result waits in registers, and leaves under the next tile's products."""

from __future__ import annotations

from cute_py import ir
from cute_py.errors import at_line
from cute_py.tile.ir.liveness import register_pressure, words
from cute_py.tile.ir.schedule import SendPiece, TmaStore, Turn
from cute_py.tile.ir.statements import Dot, is_async
from cute_py.tile.passes import budget
from cute_py.tile.passes.dependences import LOOPS
from cute_py.tile.program import Program


def defer_stores(program: Program) -> None:
    """Defer the last store of a loop over tiles, if registers allow, into its first mainloop."""
    for outer in (x for x in ir.walk(program.body) if isinstance(x, LOOPS)):
        stores = [x for x in outer.body if isinstance(x, TmaStore) and x.is_per_warp]
        loops = [x for x in outer.body if isinstance(x, ir.For) and any(map(is_async, x.body))]
        if not (program.producer and stores and loops):
            continue
        store, body = stores[-1], loops[0].body
        # Warps that work between their products have no time to spare for it.
        dots = [x for x in body if isinstance(x, Dot)]
        if len(dots) > 1 and not all(x.acc for x in dots):
            continue
        size = words(store.value, program.threads)
        needed = register_pressure(program.body, program.threads, within=loops) + size
        if needed > budget.tile_registers(program) or outer.body.index(store) < outer.body.index(
            loops[-1]
        ):
            continue
        turns = [i for i, x in enumerate(body) if isinstance(x, Turn)]
        issued = turns[-1] if turns else next(i for i, x in enumerate(body) if is_async(x))
        store.is_deferred = True
        body.insert(issued + 1, SendPiece(False, line=store.line))
        # A short loop leaves some, whose registers the next result is then computed into.
        outer.body.insert(outer.body.index(loops[-1]) + 1, SendPiece(True, line=store.line))
        program.reserved_registers = size
        with at_line(store.line):
            program.note("store", "deferred into the next tile's loop")
        return
