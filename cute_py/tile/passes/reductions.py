"""Fusing independent reductions across warps, such as a row's sum and its sum of squares.

Together they meet at one barrier, and what they are computed from is dead before it.
"""

from __future__ import annotations

from dataclasses import replace

from cute_py import ir
from cute_py.ir.passes import Body
from cute_py.tile.ir.statements import Extract, Function, Map, Reduce, Take, bodies_in
from cute_py.tile.ir.values import symbols_in
from cute_py.tile.program import Program


def fuse_reductions(program: Program) -> None:
    for body in bodies_in(program.body):
        position = 0
        while position < len(body):
            if not _fuse_with_next(body, position):
                position += 1


def _fuse_with_next(body: Body, start: int) -> bool:
    """Move a reduction, and what is computed from it, down to the next one, if they can be one."""
    first = body[start]
    if not (isinstance(first, Reduce) and _crosses_warps(first)):
        return False
    derived = set(first.results())
    before: Body = []
    after: Body = []
    for stop, statement in enumerate(body[start + 1 :], start + 2):
        depends = not derived.isdisjoint(symbols_in(*statement.expressions()))
        if isinstance(statement, Reduce) and not depends and _are_alike(first, statement):
            body[start:stop] = [*before, _fused(first, statement), *after]
            return True
        if not _is_pure(statement):
            return False
        (after if depends else before).append(statement)
        derived.update(statement.results() if depends else ())
    return False


def _crosses_warps(reduce: Reduce) -> bool:
    layout = reduce.sources[0].layout
    assert layout
    return reduce.identity is not None and any(x and x[0] in reduce.axes for x in layout.warps)


def _are_alike(first: Reduce, second: Reduce) -> bool:
    a, b = first.sources[0], second.sources[0]
    is_same = (first.axes, a.layout, a.dtype) == (second.axes, b.layout, b.dtype)
    return is_same and second.identity is not None and a.dtype.is_float


def _is_pure(statement: ir.Statement) -> bool:
    if isinstance(statement, Map):
        return not statement.function.body
    return isinstance(statement, Take | Extract)


def _fused(first: Reduce, second: Reduce) -> Reduce:
    a, b = first.combine, second.combine
    m, n = len(first.sources), len(second.sources)
    parameters = (*a.parameters[:m], *b.parameters[:n], *a.parameters[m:], *b.parameters[n:])
    return replace(
        first,
        outputs=first.outputs + second.outputs,
        sources=first.sources + second.sources,
        combine=Function(a.values + b.values, [*a.body, *b.body], parameters),
        name=f"{first.name} and {second.name}",
    )
