"""Making the masks at a tensor's edge cheap between products, where few tiles reach an edge."""

from __future__ import annotations

from typing import NamedTuple

from cute_py import ir
from cute_py.hardware import REGISTER_BITS
from cute_py.ir.passes import Body, Cloner
from cute_py.tile.ir.access import holds_throughout
from cute_py.tile.ir.statements import (
    DeclareTile,
    Dot,
    Function,
    Map,
    ReadTile,
    TileStatement,
    WriteTile,
    bodies_in,
    definitions,
    users,
)
from cute_py.tile.ir.values import (
    TileValue,
    TileVariable,
    conjuncts,
    tiles_in,
)
from cute_py.tile.program import Program

_FEWEST_ELEMENTS = 16  # of a thread, to be worth a branch
_MOST_STEPS = 32  # from one mask to the next


class _Mask(NamedTuple):
    """A statement that gives `source` where `test` holds, and a constant elsewhere."""

    statement: Map
    test: ir.Expr
    source: TileValue
    fill: ir.Const


def _formula(statement: ir.Statement | None, name: str) -> ir.Op | None:
    """Return the one operation of a plain map, if it has that name."""
    if not isinstance(statement, Map) or statement.function.body or len(statement.outputs) > 1:
        return None
    (value,) = statement.function.values
    return value if isinstance(value, ir.Op) and value.name == name else None


def _as_mask(statement: ir.Statement) -> _Mask | None:
    if not (isinstance(statement, Map) and (select := _formula(statement, "select"))):
        return None
    test, source, fill = select.args
    is_plain = isinstance(source, TileValue) and source.layout == statement.outputs[0].layout
    if not (is_plain and isinstance(source, TileValue) and isinstance(fill, ir.Const)):
        return None
    return _Mask(statement, test, source, fill)


def mask_before_narrowing(program: Program) -> None:
    """Zero a float32 and then round it. Masking half a register takes three instructions."""
    makers = definitions(program.body)
    for body in bodies_in(program.body):
        zeroed: dict[ir.Expr, TileValue] = {}
        for mask in [
            x for x in map(_as_mask, body) if x and x.fill is ir.constant(0, x.fill.dtype)
        ]:
            cast = _formula(makers[mask.source], "cast")
            wide = cast.args[0] if cast else None
            if not isinstance(wide, TileValue) or wide.layout != mask.source.layout:
                zeroed[mask.statement.function.values[0]] = mask.statement.outputs[0]
            elif mask.source.dtype.bits < REGISTER_BITS == wide.dtype.bits:
                formula = ir.build("select", mask.test, wide, ir.constant(0, wide.dtype))
                if formula not in zeroed:
                    zeroed[formula] = wide.like()
                    zeroed[formula].layout = wide.layout
                    earlier = Map.of(zeroed[formula], formula, mask.statement.line)
                    body.insert(body.index(mask.statement), earlier)
                mask.statement.function = Function((ir.cast(zeroed[formula], mask.source.dtype),))


def branch_round_masks(program: Program) -> None:
    """Apply each such mask in place, under a branch that whole tiles do not take."""
    readers = users(program.body)
    for body in bodies_in(program.body):
        if sum(isinstance(x, Dot) for x in body) > 1:
            inside = set(body)
            masks = [x for x in map(_as_mask, body) if x and _is_in_place(x, inside, readers)]
            cloner = Cloner(keeps_names=True)
            old, body[:] = list(body), []
            for statement in old:
                mask = next((x for x in masks if x.statement is statement), None)
                body.append(cloner.statement(statement))
                layout = mask and mask.source.layout
                is_whole = mask and layout and holds_throughout(mask.test, layout.reach)
                if mask and is_whole and is_whole is not ir.FALSE:
                    body[-1:] = _under_branch(body[-1], is_whole)
                    cloner = Cloner({**cloner.values, mask.source: mask.statement.outputs[0]}, True)


def _is_in_place(
    mask: _Mask, body: set[ir.Statement], readers: dict[ir.Expr, list[TileStatement]]
) -> bool:
    """Return whether all else that is computed from a mask's source is masked in turn."""
    layout = mask.source.layout
    if not layout or layout.count < _FEWEST_ELEMENTS:
        return False
    pending = [mask.source]
    seen = {mask.source}
    while pending:
        tile = pending.pop()
        for reader in readers[tile]:
            later = _as_mask(reader)
            if (
                len(seen) > _MOST_STEPS
                or reader not in body
                or not isinstance(reader, Map)
                or reader.function.body
            ):
                return False
            if (
                later
                and tile not in tiles_in(later.test)
                and {*conjuncts(mask.test)} <= {*conjuncts(later.test)}
            ):
                continue
            if reader.shape != tile.shape:
                return False
            pending += [x for x in reader.outputs if x not in seen]
            seen.update(reader.outputs)
    return True


def _under_branch(statement: ir.Statement, is_whole: ir.Expr) -> Body:
    mask = _as_mask(statement)
    assert mask
    (result,), line = mask.statement.outputs, statement.line
    variable = TileVariable("masked", result.dtype, shape=result.shape, layout=result.layout)
    masking = Cloner().body([statement, WriteTile(variable, result, line=line)])
    return [
        DeclareTile(variable, line=line),
        ir.If(is_whole, [WriteTile(variable, mask.source, line=line)], masking, line=line),
        ReadTile(result, variable, line=line),
    ]
