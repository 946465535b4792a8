"""Choose the warp in which `elect_one()` is true, wherever it is used.

It is true in one thread of each warpgroup. That is a thread of the first warp, unless the kernel's
tests keep that warp away, as `if warp_idx() == 1` does. To find out, the kernel is followed once
for each warp, with the warp's number put into its conditions for the simplifier to settle.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from cute_py.atoms.arch import WARP_SIZE, WARPGROUP_SIZE
from cute_py.errors import TraceError
from cute_py.ir.expr import Const, Expr, Facts, Input, Op, Special, Symbol, subexpressions
from cute_py.ir.operands import Registers
from cute_py.ir.simplify import FALSE, TRUE, assume, build, cast
from cute_py.ir.statements import (
    Block,
    Call,
    Exit,
    For,
    If,
    Kernel,
    Label,
    Loop,
    Read,
    Statement,
    Write,
    walk,
)
from cute_py.tensor.dtypes import bool_, int32

_GROUP = WARPGROUP_SIZE // WARP_SIZE
_Path = tuple[Expr, dict[Registers, Expr]]
"""Whether a warp may come this way, and what is known of its variables."""


def substitute(root: Expr, values: dict[Expr, Expr], seen: set[Expr] | None = None) -> Expr:
    """Return `root`, simplified, with `values` in place of its parts. They gain those rebuilt."""
    for expr in subexpressions(root, set() if seen is None else seen):
        if isinstance(expr, Op) and expr not in values and any(x in values for x in expr.args):
            args = [values.get(arg, arg) for arg in expr.args]
            is_assumed = expr.name == "assume"
            values[expr] = (
                assume(args[0], expr.facts)
                if is_assumed
                else build(expr.name, *args, dtype=expr.dtype)
            )
    return values.get(root, root)


def place_elections(kernel: Kernel, election: Expr, warp: Expr, is_first_lane: Expr) -> None:
    """Replace `election`, which picks the first warp, where that warp does not come."""
    warps = [_Warp(kernel, x, election) for x in range(-(-kernel.threads // WARP_SIZE))]
    groups = [warps[start : start + _GROUP] for start in range(0, len(warps), _GROUP)]
    for use in dict.fromkeys(use for each in warps for use in each.uses):
        leaders = {number: x for group in groups for number, x in _leaders(group, use).items()}
        if isinstance(use, If):
            _check_reached(use, warps, leaders)
        if any(number % _GROUP for number in leaders):
            tests = (
                build("and", build("eq", warp, Const(number, warp.dtype)), leads)
                for number, leads in leaders.items()
            )
            is_leader = functools.reduce(functools.partial(build, "or"), tests)
            _replace(use, {election: build("and", is_leader, is_first_lane)})


def _leaders(group: list[_Warp], use: Statement) -> dict[int, Expr]:
    """Return the warps that may be the first of their group to come to `use`, and when they are."""
    leaders: dict[int, Expr] = {}
    earlier: list[dict[Expr, None]] = []
    for warp in group:
        own = _conjuncts(warp.uses.get(use, FALSE))
        if FALSE not in own:
            # Where this warp comes, the tests that it shares with an earlier one hold.
            others = (_all([x for x in tests if x not in own]) for tests in earlier)
            is_first = _all([build("invert", comes) for comes in others])
            if is_first is not FALSE:
                leaders[warp.number] = is_first
            earlier.append(own)
    return leaders


def _conjuncts(test: Expr) -> dict[Expr, None]:
    if isinstance(test, Op) and test.name == "and":
        return _conjuncts(test.args[0]) | _conjuncts(test.args[1])
    return {test: None}


def _all(tests: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(build, "and"), tests) if tests else TRUE


def _check_reached(use: If, warps: list[_Warp], leaders: Mapping[int, Expr]) -> None:
    for statement in walk(use.then):
        reaching = {warp.number for warp in warps if statement in warp.calls}
        if reaching and reaching.isdisjoint(leaders):
            raise TraceError(
                f"this is for warp {min(reaching)}, but the `elect_one()` at {use.line} has "
                "picked a thread of another warp",
                "Test the warp first, or in the same condition.",
                statement.line,
            )


def _replace(statement: Statement, values: dict[Expr, Expr]) -> None:
    operands = statement.operands if isinstance(statement, Call) else {}
    for fields in (vars(statement), operands):
        fields.update({k: substitute(x, values) for k, x in fields.items() if isinstance(x, Expr)})


class _Warp:
    """Where one warp may come. A test that its number does not settle may go either way."""

    def __init__(self, kernel: Kernel, number: int, election: Expr) -> None:
        self.number, self._block, self._election = number, kernel.block, election
        self.uses: dict[Statement, Expr] = {}
        """The statements to which the election matters, each with when this warp comes to it."""
        self.calls: set[Statement] = set()
        lane = Symbol("lane", int32, Facts(0, WARP_SIZE - 1))
        self._rank = build("add", lane, Const(number * WARP_SIZE, int32))
        self._values: dict[Expr, Expr] = {election: election}
        self._seen: set[Expr] = set()
        self._rebuilt: set[Expr] = set()
        self._indices: set[Expr] = set()
        """The variables of the loops in which all threads count alike."""
        self._with_election = {election}
        self._exits: dict[Label, list[_Path]] = {}
        self._body(kernel.body, (TRUE, {}))

    def _value(self, root: Expr) -> Expr:
        for expr in subexpressions(root, self._seen):
            if isinstance(expr, Special) and expr.name.startswith("tid."):
                self._values[expr] = cast(self._coordinate("xyz".index(expr.name[-1])), expr.dtype)
            elif not self._with_election.isdisjoint(expr.args):
                self._with_election.add(expr)
        return substitute(root, self._values, self._rebuilt)

    def _coordinate(self, axis: int) -> Expr:
        rest = self._rank
        for extent in self._block[:axis]:
            rest = build("floordiv", rest, Const(extent, int32))
        return build("mod", rest, Const(self._block[axis], int32))

    def _may_hold(self, test: Expr) -> Expr:
        """Return a condition that all threads agree on, and that holds if `test` does in a lane."""
        if isinstance(test, Op) and test.name in ("and", "or"):
            return build(test.name, *map(self._may_hold, test.args))
        symbols = (x for x in subexpressions(test, set()) if isinstance(x, Symbol))
        is_uniform = all(isinstance(x, Input) or x in self._indices for x in symbols)
        return test if is_uniform else TRUE

    def _body(self, body: list[Statement], path: _Path) -> _Path:
        for statement in body:
            if path[0] is not FALSE:
                self._note(statement, path[0])
                path = self._statement(statement, *path)
        return path

    def _note(self, statement: Statement, comes: Expr) -> None:
        for expr in statement.expressions():
            value = self._value(expr)
            if expr in self._with_election:
                won, lost = (substitute(value, {self._election: x}) for x in (TRUE, FALSE))
                matters = self._may_hold(won) if lost is FALSE else Const(won is not lost, bool_)
                self.uses[statement] = build("and", comes, matters)

    def _statement(self, statement: Statement, comes: Expr, known: dict[Registers, Expr]) -> _Path:
        if isinstance(statement, Call):
            self.calls.add(statement)
            if statement.instruction.family == "first_lane":
                [result], [value] = statement.results(), statement.expressions()
                self._values[result] = self._value(value)
        elif isinstance(statement, Read) and statement.registers in known:
            self._values[statement.result] = known[statement.registers]
        elif isinstance(statement, Write) and statement.index is None:
            return comes, known | {statement.registers: self._value(statement.value)}
        elif isinstance(statement, Exit):
            self._exits.setdefault(statement.label, []).append((comes, known))
            return FALSE, known
        elif isinstance(statement, If):
            test = self._value(statement.condition)
            arms = [build("and", comes, self._may_hold(x)) for x in (test, build("invert", test))]
            ends = [
                self._body(x, (arm, known)) for x, arm in zip(statement.bodies, arms, strict=True)
            ]
            joined, known = _joined(ends)
            return comes if arms == [end for end, _ in ends] else joined, known
        elif isinstance(statement, For | Loop):
            written = {x.registers for x in walk(statement.body) if isinstance(x, Write)}
            known = {name: value for name, value in known.items() if name not in written}
            if isinstance(statement, For) and self._is_uniform(statement):
                self._indices.add(statement.index)
            self._body(statement.body, (comes, known))
        elif isinstance(statement, Block):
            end = self._body(statement.body, (comes, known))
            joined, known = _joined([end, *self._exits.get(statement.label, ())])
            return FALSE if joined is FALSE else comes, known
        elif statement.bodies:
            return self._body(statement.bodies[0], (comes, known))
        return comes, known

    def _is_uniform(self, loop: For) -> bool:
        parts = (x for root in (loop.start, loop.step) for x in subexpressions(root, set()))
        return all(isinstance(x, Const | Op | Input) and x not in self._values for x in parts)


def _joined(paths: list[_Path]) -> _Path:
    taken = [path for path in paths if path[0] is not FALSE] or paths
    first = taken[0][1]
    known = {name: x for name, x in first.items() if all(own.get(name) is x for _, own in taken)}
    return functools.reduce(functools.partial(build, "or"), [comes for comes, _ in taken]), known
