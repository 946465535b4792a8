"""Common subexpression elimination (CSE), and the placement of values and declarations.

Equal expressions are one object already. What remains is to choose those that get a name, and to
compute each where it dominates its uses, outside the loops in which it is invariant.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Generic, TypeVar

from cute_py.ir.expr import Const, Expr, Op, subexpressions
from cute_py.ir.passes.rewriting import Body, expand
from cute_py.ir.statements import Declare, For, ForEach, Let, Named, Registers, Statement

_Used = TypeVar("_Used")

_OPERATIONS_PER_LINE = 7
_FREE = ("assume", "bitcast")  # they cost nothing, so only their operand is worth hoisting


class _Dominators(Generic[_Used]):
    """For each thing, the last statement that dominates its uses, from a body around them all."""

    def __init__(self, body: Body) -> None:
        self.of: dict[_Used, Statement] = {}
        self.paths: dict[Statement, tuple[Statement, ...]] = {}
        """For each statement, in program order: those that enclose it, and then itself."""
        self._positions: dict[Statement, tuple[int, int]] = {}
        self._record(body, (), 0)

    def _record(self, body: Body, enclosing: tuple[Statement, ...], arm: int) -> None:
        for position, statement in enumerate(body):
            self.paths[statement] = path = (*enclosing, statement)
            self._positions[statement] = arm, position
            for number, nested in enumerate(statement.bodies):
                self._record(nested, path, number)

    def add_use(self, thing: _Used, user: Statement) -> None:
        for a, b in zip(self.paths[self.of.get(thing, user)], self.paths[user], strict=False):
            if self._positions[a][0] == self._positions[b][0]:  # unless in two arms of an `If`
                self.of[thing] = a if self._positions[a] <= self._positions[b] else b
            if a is not b:
                break


def hoist_declarations(body: Body) -> Body:
    """Return `body` with each `Declare` where it dominates all the uses of its registers."""
    dominators = _Dominators[Registers](body)
    originals = {x.registers: x for x in dominators.paths if isinstance(x, Declare)}
    for statement in dominators.paths:
        used = [statement.registers] if isinstance(statement, Declare) else statement.storage()
        for registers in used:
            dominators.add_use(registers, statement)
    before: dict[Statement, Body] = defaultdict(list)
    for registers, first in dominators.of.items():
        # The original is gone if it stood in unreachable code.
        before[first].append(originals.get(registers) or Declare(registers, line=first.line))
    return expand(body, lambda x: before[x] if isinstance(x, Declare) else [*before[x], x])


def place_lets(body: Body, named: Mapping[Named, str]) -> Body:
    """Return `body` with a `Let` for each operation that is shared, named, long or invariant."""
    dominators = _Dominators[Expr](body)
    depths = _definition_depths(dominators)
    operations = [x for x in depths if isinstance(x, Op)]
    counts: Counter[Expr] = Counter()
    for statement in dominators.paths:
        for root in statement.expressions():
            if isinstance(root, Op):
                counts[root] += 1
                dominators.add_use(root, statement)
    roots = set(counts)

    bound: set[Op] = set()
    for op in reversed(operations):  # users come before their operands
        *enclosing, hoisted = dominators.paths[dominators.of[op]]
        while len(enclosing) > depths[op] and _can_hoist(op, enclosing[-1]):
            hoisted = enclosing.pop()
        is_invariant = hoisted is not dominators.of[op] and op.name not in _FREE
        if op in named or is_invariant or (counts[op] > 1 and op.name != "assume"):
            bound.add(op)
            dominators.of[op] = hoisted
        for arg in op.args:
            if isinstance(arg, Op):
                counts[arg] += 1 if op in bound else counts[op]
                dominators.add_use(arg, dominators.of[op])

    before: dict[Statement, Body] = defaultdict(list)
    lengths: dict[Expr, int] = {}
    for op in operations:
        length = 1 + sum(lengths.get(arg, 0) for arg in op.args)
        if op in bound or (length >= _OPERATIONS_PER_LINE and op not in roots):
            before[dominators.of[op]].append(Let(op, line=dominators.of[op].line))
        else:
            lengths[op] = length
    return expand(body, lambda x: [*before[x], x])


def _definition_depths(dominators: _Dominators[Expr]) -> dict[Expr, int]:
    """Return the nesting depth of each value's innermost symbol. Operands come before users."""
    depths: dict[Expr, int] = {}
    seen: set[Expr] = set()
    for statement, path in dominators.paths.items():
        for root in statement.expressions():
            for expr in subexpressions(root, seen):
                if isinstance(expr, Op):
                    depths[expr] = max(depths.get(arg, 0) for arg in expr.args)
        for result in statement.results():
            depths[result] = len(path) - 1
        if isinstance(statement, For | ForEach):
            depths[statement.index] = len(path)
    return depths


def _can_hoist(op: Op, loop: Statement) -> bool:
    if not isinstance(loop, For):
        return isinstance(loop, ForEach)
    # The C++ compiler hoists anything else by itself, but a division might fault.
    if op.name not in ("floordiv", "mod") or isinstance(op.args[1], Const):
        return False
    # What is only assumed may be false outside the branch that says so.
    assumed = (isinstance(x, Op) and x.name == "assume" for x in subexpressions(op.args[1], set()))
    return op.made < loop.opened or (op.args[1].facts.low >= 1 and not any(assumed))
