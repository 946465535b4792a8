"""Decide which expressions are computed once and given a name, and where."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from cute_py.ir.expr import Const, Expr, Op, subexpressions
from cute_py.ir.operands import Named
from cute_py.ir.passes.rewriting import Body, Place, Scope, insert, places
from cute_py.ir.statements import For, ForEach, Let, Statement

_OPERATIONS_PER_LINE = 7


def place_lets(body: Body, named: Mapping[Named, str]) -> Body:
    """Return `body` with a `Let` for each operation that is shared, named, long or invariant."""
    uses = _Uses(body)
    bound: set[Op] = set()
    for op in reversed(uses.operations):  # users come before what they use
        place = uses.covering[op]
        outside = _outside_loops(op, place, uses.depths[op])
        transparent = op.name == "assume" and op not in named
        invariant = outside is not place and not _is_trivial(op)
        if op in named or invariant or (uses.counts[op] > 1 and not transparent):
            bound.add(op)
            uses.covering[op] = place = outside
        for arg in op.args:
            uses.add(arg, place, 1 if op in bound else uses.counts[op])

    additions: dict[Place, Body] = defaultdict(list)
    lengths: dict[Expr, int] = {}
    for op in uses.operations:
        length = 1 + sum(lengths.get(arg, 0) for arg in op.args)
        if op in bound or (length >= _OPERATIONS_PER_LINE and op not in uses.roots):
            place = uses.covering[op]
            additions[place].append(Let(op, line=place.statement.line))
        else:
            lengths[op] = length
    return insert(body, additions)


class _Uses:
    """The operations of a body, operands first, with how often and where they are needed."""

    def __init__(self, body: Body) -> None:
        self.operations: list[Op] = []
        self.roots: set[Expr] = set()
        self.counts: Counter[Expr] = Counter()
        self.covering: dict[Expr, Place] = {}
        self.depths: dict[Expr, int] = {}
        """The depth of the innermost body that defines one of an expression's symbols."""
        seen: set[Expr] = set()
        for place, statement in places(Scope(body)):
            for root in statement.expressions():
                self.roots.add(root)
                self.add(root, place, 1)
                for expr in subexpressions(root, seen):
                    if isinstance(expr, Op):
                        self.operations.append(expr)
                        self.depths[expr] = max(self.depths.get(arg, 0) for arg in expr.args)
            for result in statement.results():
                self.depths[result] = place.scope.depth
            if isinstance(statement, For | ForEach):
                self.depths[statement.index] = place.scope.depth + 1

    def add(self, expr: Expr, place: Place, count: int) -> None:
        """Note that `expr` is needed `count` times at `place`."""
        if isinstance(expr, Op):
            self.counts[expr] += count
            self.covering[expr] = self.covering.get(expr, place).common(place)


def _outside_loops(op: Op, place: Place, depth: int) -> Place:
    while place.scope.depth > depth and _stays_outside(op, place.outer.statement):
        place = place.outer
    return place


def _stays_outside(op: Op, loop: Statement) -> bool:
    if isinstance(loop, For):
        divides = op.name in ("floordiv", "mod") and not isinstance(op.args[1], Const)
        # The compiler takes anything else out again, but never a division, which might fault.
        return divides and (op.made < loop.index.birth or _is_always_positive(op.args[1]))
    return isinstance(loop, ForEach)


def _is_always_positive(expr: Expr) -> bool:
    """What is only assumed may be false outside the branch that says so."""
    assumed = (isinstance(x, Op) and x.name == "assume" for x in subexpressions(expr, set()))
    return expr.facts.low >= 1 and not any(assumed)


def _is_trivial(op: Op) -> bool:
    """Whether `op` costs nothing of its own, so that only its operand is worth moving."""
    return op.name in ("assume", "bitcast")
