"""Slices of a kernel: what some statements need, and so what is dead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from cute_py import ir
from cute_py.ir.passes import Body, Cloner, map_bodies
from cute_py.tile.ir.statements import Map, Store, TileStatement, WriteTile, tile_statements
from cute_py.tile.ir.values import TileValue
from cute_py.tile.program import Program


def needed_by(
    body: Body, roots: Iterable[ir.Statement], given: Collection[ir.Statement] = ()
) -> set[ir.Statement]:
    """Return `roots`, what they take values from, and the control flow that leads to those.

    The statements of `given` get their results from elsewhere, and so need no values.
    """
    sources: dict[object, list[ir.Statement]] = defaultdict(list)
    for statement in ir.walk(body):
        for nested in statement.bodies:
            for child in nested:
                sources[child].append(statement)
        if isinstance(statement, ir.Write | ir.Declare):
            sources[statement.registers].append(statement)
        elif isinstance(statement, ir.Exit):
            sources[statement.label].append(statement)
        elif isinstance(statement, WriteTile):
            sources[statement.variable].append(statement)
        written = statement.written_storage() if isinstance(statement, ir.Call) else []
        for thing in (*written, *statement.divergent_storage(), *statement.results()):
            sources[thing].append(statement)
    needed: set[ir.Statement] = set()
    seen: set[ir.Expr] = set()
    pending = list(roots)
    while pending:
        if (statement := pending.pop()) in needed:
            continue
        needed.add(statement)
        operands = [] if statement in given else statement.expressions()
        exprs = [x for root in operands for x in ir.subexpressions(root, seen)]
        labels = [statement.label] if isinstance(statement, ir.Labelled) else []
        for thing in (statement, *labels, *statement.storage(), *exprs):
            pending += sources.pop(thing, ())
    return needed


def only(body: Body, is_kept: Callable[[ir.Statement], bool]) -> Body:
    """Return a copy of `body` with just some statements."""
    return [map_bodies(x, lambda nested: only(nested, is_kept)) for x in body if is_kept(x)]


def _is_root(statement: ir.Statement) -> bool:
    if isinstance(statement, TileStatement):
        return statement.has_effect or (
            isinstance(statement, Map) and statement.function.has_effect
        )
    return isinstance(statement, ir.Call | ir.Check | ir.Exit | ir.Loop)


def _may_run(statement: ir.Statement) -> bool:
    if not isinstance(statement, ir.For):
        return True
    return ir.build("lt", statement.start, statement.stop) is not ir.FALSE


def live_statements(body: Body) -> set[ir.Statement]:
    return needed_by(body, filter(_is_root, ir.walk(body)))


def forward_copies(program: Program) -> None:
    """Drop each map that has become a copy, as a mask that is known to hold does."""
    sources: dict[ir.Expr, ir.Expr] = {}
    for copy in tile_statements(program.body):
        if isinstance(copy, Map) and len(copy.outputs) == 1 and not copy.function.body:
            (source,), (result,) = copy.function.values, copy.outputs
            if isinstance(source, TileValue) and source.layout == result.layout:
                sources[result] = sources.get(source, source)
    body = only(program.body, lambda x: not (isinstance(x, Map) and x.outputs[0] in sources))
    program.body = Cloner(sources, keeps_names=True).body(body)


def remove_dead_code(program: Program) -> None:
    """Drop the statements that have no effect, and the results of atomics that nothing reads."""
    program.body = only(program.body, _may_run)
    program.body = only(program.body, live_statements(program.body).__contains__)
    statements = list(tile_statements(program.body))
    used = {tile for statement in statements for tile in statement.operands()}
    for statement in statements:
        if isinstance(statement, Store) and statement.result not in used:
            statement.result = None
