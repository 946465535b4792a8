"""Choose the warp in which `elect_one()` is true, wherever it is used.

It is true in one thread of each warpgroup. That is a thread of the first warp, unless the kernel's
tests keep that warp away, as `if warp_idx() == 1` does. To find out, the kernel is executed
symbolically for each warp's first lane, whose index is a constant that the simplifier can fold.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from cute_py.errors import TraceError
from cute_py.hardware import WARP_SIZE, WARPS_PER_GROUP
from cute_py.ir import statements as ir
from cute_py.ir.analysis import Uniformity
from cute_py.ir.expr import Const, Expr, Input, Op, Special, Symbol, subexpressions
from cute_py.ir.simplify import FALSE, TRUE, assume, build
from cute_py.tensor import bool_

_Known = dict[ir.Registers, Expr]
_Path = tuple[Expr, _Known]
"""A warp's path condition, and the known values of its variables."""
_Users = dict[ir.Statement, list[Expr]]
_Loads = dict[Symbol, dict[tuple[Expr, ...], Symbol]]
"""For the result of each load: its symbol in the warps that load from each address."""


def _substitute(root: Expr, values: dict[Expr, Expr], seen: set[Expr] | None = None) -> Expr:
    """Return `root`, simplified, with `values` substituted. The rebuilt parts are added to them."""
    for expr in subexpressions(root, set() if seen is None else seen):
        if isinstance(expr, Op) and expr not in values and any(x in values for x in expr.args):
            args = [values.get(arg, arg) for arg in expr.args]
            if expr.name == "assume":
                values[expr] = assume(args[0], expr.facts)
            else:
                values[expr] = build(expr.name, *args, dtype=expr.dtype)
    return values.get(root, root)


def place_elections(
    kernel: ir.Kernel,
    election: Expr,
    warp: Expr,
    warpgroup: Expr | None,
    is_first_lane: Expr,
    uniformity: Callable[[], Uniformity],
) -> None:
    """Replace `election`, which picks the first warp, where that warp does not run."""
    users = _users(kernel, election)
    if _warps_agree(users, Uniformity(kernel, (election, warpgroup or election))):
        return
    loads: _Loads = {}
    count = math.ceil(kernel.threads / WARP_SIZE)
    warps = [_Warp(kernel, number, election, users, loads) for number in range(count)]
    for use in dict.fromkeys(use for each in warps for use in each.uses):
        leaders = _leaders(warps, use)
        for number, leads in leaders.items():
            _check_known(use, leads, warps[number].visible[use], uniformity)
        if isinstance(use, ir.If):
            _check_reached(use, warps, leaders)
        if any(number % WARPS_PER_GROUP for number in leaders):
            is_warp = {number: build("eq", warp, Const(number, warp.dtype)) for number in leaders}
            tests = (build("and", is_warp[number], leads) for number, leads in leaders.items())
            _replace(use, {election: build("and", _reduce("or", tests), is_first_lane)})


def _users(kernel: ir.Kernel, election: Expr) -> _Users:
    """Return the statements that depend on `election`, each with the expressions that do."""
    dependent = {election}
    users = {}
    seen: set[Expr] = set()
    for statement in ir.walk(kernel.body):
        roots = statement.expressions()
        for expr in (x for root in roots for x in subexpressions(root, seen)):
            if not dependent.isdisjoint(expr.args):
                dependent.add(expr)
        if found := [root for root in roots if root in dependent]:
            users[statement] = found
    return users


def _warps_agree(users: _Users, in_warpgroup: Uniformity) -> bool:
    """Return whether a warpgroup's warps all take one way, which spares executing each."""
    return not any(
        in_warpgroup.differs(*roots) or any(map(in_warpgroup.divergent_branch, ir.walk([use])))
        for use, roots in users.items()
    )


def _leaders(warps: list[_Warp], use: ir.Statement) -> dict[int, Expr]:
    """Return the warps that may be first in their warpgroup to reach `use`, and when."""
    leaders: dict[int, Expr] = {}
    by_group: dict[int, list[dict[Expr, None]]] = {}
    for warp in warps:
        earlier = by_group.setdefault(warp.number // WARPS_PER_GROUP, [])
        own = _conjuncts(warp.uses.get(use, FALSE))
        if FALSE not in own:
            # Where this warp runs, the tests that it shares with an earlier one hold.
            others = (_reduce("and", [x for x in tests if x not in own]) for tests in earlier)
            is_first = _reduce("and", [build("invert", reaches) for reaches in others])
            if is_first is not FALSE:
                leaders[warp.number] = is_first
            earlier.append(own)
    return leaders


def _conjuncts(test: Expr) -> dict[Expr, None]:
    if isinstance(test, Op) and test.name == "and":
        return _conjuncts(test.args[0]) | _conjuncts(test.args[1])
    return {test: None}


def _reduce(name: str, tests: Iterable[Expr]) -> Expr:
    identity: Expr = TRUE if name == "and" else FALSE
    return functools.reduce(functools.partial(build, name), tests, identity)


def _check_known(
    use: ir.Statement, leads: Expr, visible: set[Expr], uniformity: Callable[[], Uniformity]
) -> None:
    for x in subexpressions(leads, set()):
        is_data = isinstance(x, Symbol) and not isinstance(x, Input)
        if is_data and (x not in visible or uniformity().differs(x)):
            raise TraceError(
                "`elect_one()` picks the first warp to come here, but that depends on data which "
                "the other warps do not have",
                "For one thread of each warp, test `cute.lane_idx() == 0`.",
                use.line,
            )


def _check_reached(use: ir.If, warps: list[_Warp], leaders: Mapping[int, Expr]) -> None:
    for statement in ir.walk(use.then):
        reaching = {warp.number for warp in warps if statement in warp.calls}
        if reaching and reaching.isdisjoint(leaders):
            raise TraceError(
                f"this is for warp {min(reaching)}, but the `elect_one()` at {use.line} has "
                "picked a thread of another warp",
                "Test the warp first, or in the same condition.",
                statement.line,
            )


def _replace(statement: ir.Statement, values: dict[Expr, Expr]) -> None:
    operands = statement.operands if isinstance(statement, ir.Call) else {}
    for fields in (vars(statement), operands):
        fields.update({k: _substitute(x, values) for k, x in fields.items() if isinstance(x, Expr)})


class _Warp:
    """The symbolic execution of one warp's first lane, with its condition at each statement."""

    def __init__(
        self, kernel: ir.Kernel, number: int, election: Expr, users: _Users, loads: _Loads
    ) -> None:
        self.number = number
        self._election = election
        self._users = users
        self._loads = loads
        thread = np.unravel_index(number * WARP_SIZE, kernel.block, order="F")
        self._thread_index = dict(zip(("tid.x", "tid.y", "tid.z"), map(int, thread), strict=True))
        self.uses: dict[ir.Statement, Expr] = {}
        """The statements to which the election matters, each with its path condition."""
        self.calls: set[ir.Statement] = set()
        self.visible: dict[ir.Statement, set[Expr]] = {}
        """The symbols in scope at each use."""
        self._scope: list[Expr] = []
        self._values: dict[Expr, Expr] = {election: election}
        self._seen: set[Expr] = set()
        self._rebuilt: set[Expr] = set()
        self._exits: dict[ir.Label, list[_Path]] = {}
        self._body(kernel.body, (TRUE, {}))

    def _value(self, root: Expr) -> Expr:
        for expr in subexpressions(root, self._seen):
            if isinstance(expr, Special) and expr.name in self._thread_index:
                self._values[expr] = Const(self._thread_index[expr.name], expr.dtype)
        return _substitute(root, self._values, self._rebuilt)

    def _may_hold(self, test: Expr) -> Expr:
        """Return `test`, without the parts that the election itself decides."""
        if test is not self._election and isinstance(test, Op) and test.name in ("and", "or"):
            return build(test.name, *map(self._may_hold, test.args))
        return TRUE if self._election in subexpressions(test, set()) else test

    def _body(
        self, body: list[ir.Statement], path: _Path, owner: ir.Statement | None = None
    ) -> _Path:
        mark = len(self._scope)
        if isinstance(owner, ir.For):
            self._scope.append(owner.index)
        for statement in body:
            if path[0] is not FALSE:
                self._note_use(statement, path[0])
                path = self._statement(statement, *path)
                self._scope += statement.results()
        if not isinstance(owner, ir.Group):
            del self._scope[mark:]
        return path

    def _note_use(self, statement: ir.Statement, reaches: Expr) -> None:
        for value in map(self._value, self._users.get(statement, ())):
            won, lost = (_substitute(value, {self._election: x}) for x in (TRUE, FALSE))
            matters = self._may_hold(won) if lost is FALSE else Const(won is not lost, bool_)
            self.uses[statement] = build("and", reaches, matters)
            self.visible[statement] = set(self._scope)

    def _statement(self, statement: ir.Statement, reaches: Expr, known: _Known) -> _Path:
        if isinstance(statement, ir.Call):
            self._call(statement)
        elif isinstance(statement, ir.Read) and statement.registers in known:
            self._values[statement.result] = known[statement.registers]
        elif isinstance(statement, ir.Write) and statement.index is None:
            return reaches, known | {statement.registers: self._value(statement.value)}
        elif isinstance(statement, ir.Exit):
            self._exits.setdefault(statement.label, []).append((reaches, known))
            return FALSE, known
        elif isinstance(statement, ir.If):
            test = self._value(statement.condition)
            arms = [build("and", reaches, self._may_hold(x)) for x in (test, build("invert", test))]
            ends = [self._body(statement.bodies[i], (arm, known)) for i, arm in enumerate(arms)]
            joined, known = _joined(ends)
            return reaches if arms == [end for end, _ in ends] else joined, known
        elif isinstance(statement, ir.For | ir.Loop):
            written = {x.registers for x in ir.walk(statement.body) if isinstance(x, ir.Write)}
            known = {name: value for name, value in known.items() if name not in written}
            self._body(statement.body, (reaches, known), statement)
        elif isinstance(statement, ir.Block):
            end = self._body(statement.body, (reaches, known))
            joined, known = _joined([end, *self._exits.get(statement.label, ())])
            return FALSE if joined is FALSE else reaches, known
        elif statement.bodies:
            return self._body(statement.bodies[0], (reaches, known), statement)
        return reaches, known

    def _call(self, call: ir.Call) -> None:
        self.calls.add(call)
        if isinstance(forwarded := call.operands.get(call.instruction.forwards), Expr):
            self._values[call.results()[0]] = self._value(forwarded)
        addresses = (x for x in call.operands.values() if isinstance(x, ir.Address))
        offsets = [expr for x in addresses for expr in x.expressions()]
        for result in call.results() if offsets else ():
            address = tuple(map(self._value, offsets))
            by_address = self._loads.setdefault(result, {address: result})
            other = Symbol(result.name, result.dtype, result.facts)
            self._values[result] = by_address.setdefault(address, other)


def _joined(paths: list[_Path]) -> _Path:
    taken = [path for path in paths if path[0] is not FALSE] or paths
    first = taken[0][1]
    known = {name: x for name, x in first.items() if all(own.get(name) is x for _, own in taken)}
    return _reduce("or", (reaches for reaches, _ in taken)), known
