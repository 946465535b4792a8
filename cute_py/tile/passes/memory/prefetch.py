"""Prefetching into registers: a loop's remaining loads are issued one iteration early."""

from __future__ import annotations

from cute_py import ir
from cute_py.ir.passes import Body, Cloner
from cute_py.tile.ir.liveness import register_pressure
from cute_py.tile.ir.statements import (
    DeclareTile,
    Load,
    Map,
    ReadTile,
    WriteTile,
    bodies_in,
    tile_statements,
)
from cute_py.tile.ir.values import TileVariable, symbols_in
from cute_py.tile.layouts.bits import BitLayout, fitted
from cute_py.tile.passes import budget
from cute_py.tile.passes.dependences import LOOPS, is_written, rereads_in_place
from cute_py.tile.passes.memory import staging
from cute_py.tile.passes.memory.lookahead import Lookahead, is_plain_load
from cute_py.tile.program import Program

_FEW_WORDS = 2
_MOST_WORDS = 48
_ROUNDS = 2  # the second is for the tables that the first one's addresses come from


def prefetch_loads(program: Program) -> None:
    """Do so in each innermost counted loop, as far as the registers last."""
    if program.options.stages == 1:
        return
    spare = budget.tile_registers(program) - register_pressure(program.body, program.threads)
    for body in bodies_in(program.body):
        for loop in [x for x in body if isinstance(x, ir.For) and _is_worth_it(x)]:
            _Prefetcher(program, body, loop, min(spare, _MOST_WORDS)).run()


def _is_worth_it(loop: ir.For) -> bool:
    inner = [x for x in ir.walk(loop.body) if isinstance(x, LOOPS) and x.label.name != "fma"]
    has_tiles = any(True for _ in tile_statements(loop.body))
    return has_tiles and not inner and not ir.may_exit(loop.body) and loop.label.name != "prologue"


def _compact(load: Load) -> BitLayout | None:
    """Return the layout in which a load waits: if lanes hold many copies, one without those."""
    layout = load.result.layout
    assert layout
    if load.operands() or load.pin is not None or layout.words(load.result.dtype) <= 2 * _FEW_WORDS:
        return layout
    spare = sorted(layout.values, key=lambda bit: bit[1])
    lanes = [bit or (spare.pop() if spare else None) for bit in layout.lanes]
    return fitted(layout.shape, [*lanes, *layout.warps], layout.values)


def _spread_at_first_use(body: Body, load: Load, layout: BitLayout | None) -> None:
    """Have a load give `layout`, from which its tile is converted as late as may be."""
    assert layout
    wide, load.result = load.result, load.result.like()
    load.result.layout, load.route = layout, layout.sorted_for(load.access.axis)
    position = next(i for i, x in enumerate(body) if staging.uses(x, [wide]))
    body.insert(position, Map.of(wide, load.result, load.line))


class _Prefetcher:
    def __init__(self, program: Program, outer: Body, loop: ir.For, spare: int) -> None:
        self._program = program
        self._outer = outer
        self._loop = loop
        self._spare = spare

    def run(self) -> None:
        loop = self._loop
        pending = loop.body[::-1]
        for _ in range(_ROUNDS):
            added: Body = []
            for statement in pending:
                if isinstance(statement, Load) or is_plain_load(statement):
                    added += self._prefetch(statement)
            pending = added[::-1]

    def _prefetch(self, load: ir.Statement) -> Body:
        """Move a load if it can be. Return the statements that now compute its next address."""
        loop = self._loop
        ahead = Lookahead(loop)
        (result,) = load.results()
        compact = _compact(load) if isinstance(load, Load) else None
        size = compact.words(result.dtype) if compact else 1
        needed = ahead.slice_for([load])
        if needed is None or size > max(self._spare, _FEW_WORDS) or is_written(load, ahead.written):
            return []
        is_used = any(result in symbols_in(*x.expressions()) for x in tile_statements(loop.body))
        if not (is_used and ahead.varies(load)):
            return []
        if isinstance(load, Load) and rereads_in_place(load, loop):
            return []
        self._spare -= size
        if isinstance(load, Load):
            if compact != load.result.layout:
                _spread_at_first_use(loop.body, load, compact)
            variable = TileVariable(
                "prefetched", result.dtype, shape=load.result.shape, layout=compact
            )
            declare: ir.Statement = DeclareTile(variable)
            read: ir.Statement = ReadTile(load.result, variable)
        else:
            declare = ir.Declare(registers := ir.Registers("prefetched", result.dtype))
            read = ir.Read(result, registers)

        def issued(cloner: Cloner, guard: ir.Expr) -> Body:
            early = cloner.statement(load)
            if isinstance(early, Load):
                early.access = early.access.masked(guard)
                return [early, WriteTile(variable, early.result)]
            assert isinstance(early, ir.Call)
            early.guard = guard if early.guard is None else ir.build("and", early.guard, guard)
            return [early, ir.Write(registers, early.results()[0])]

        first = ahead.first(needed, ir.Const(0, loop.index.dtype))
        before = [declare, ir.If(first.exists, [*first.body, *issued(first.cloner, ir.TRUE)], [])]
        later = ahead.later(needed, 1)
        top = [read, *later.body, *issued(later.cloner, later.exists)]
        for statement in ir.walk([*before, *top]):
            statement.line = statement.line or load.line
        position = self._outer.index(loop)
        self._outer[position:position] = before
        loop.body[:] = [*top, *(x for x in loop.body if x is not load)]
        return later.body
