"""Waiting, at the end of a loop's body, for each wgmma whose A the loop puts in registers.

The assembler keeps such registers for a running wgmma only up to a back edge. Past it, it gives
them to other values, although the PTX leaves them alone until a wait. On an H100 the product is
then silently wrong.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from cute_py.atoms import wgmma
from cute_py.ir.analysis import ForwardAnalysis
from cute_py.ir.passes.rewriting import Body, expand
from cute_py.ir.statements import Call, For, Fragment, Loop, Registers, Statement, Write, walk

# For each A that may be in flight, the fewest commits that may have followed its wgmma.
_Ages: TypeAlias = dict[Registers, int]
_OLDEST = 64


def wait_before_back_edges(body: Body) -> Body:
    """Return `body` with the waits that it lacks."""
    if not any(map(_a_of, walk(body))):
        return body
    waits: dict[Statement, set[Registers]] = {}

    def with_wait(loop: Statement) -> Body:
        if not isinstance(loop, For | Loop):
            return [loop]
        wait = Call(wgmma.wait(0), {}, line=loop.line)
        waits[wait] = {x for statement in walk(loop.body) for x in _written_by(statement)}
        return [replace(loop, body=[*loop.body, wait])]

    body = expand(body, with_wait)
    flow = _InFlight(waits)
    flow.run(body, {})
    return expand(body, lambda x: [] if x in waits and x not in flow.needed else [x])


def _a_of(statement: Statement) -> Registers | None:
    if isinstance(statement, Call) and statement.instruction.effects.completion == "wgmma_group":
        a = statement.operands.get("a")
        return a.registers if isinstance(a, Fragment) else None
    return None


def _written_by(statement: Statement) -> list[Registers]:
    if isinstance(statement, Call):
        return statement.written_storage()
    return [statement.registers] if isinstance(statement, Write) else []


class _InFlight(ForwardAnalysis[_Ages]):
    def __init__(self, waits: dict[Statement, set[Registers]]) -> None:
        super().__init__()
        self._waits = waits
        self.needed: set[Statement] = set()

    def join(self, first: _Ages, second: _Ages) -> _Ages:
        return {x: min(first.get(x, _OLDEST), second.get(x, _OLDEST)) for x in first | second}

    def transfer(self, statement: Statement, state: _Ages) -> _Ages:
        if statement in self._waits:
            if not self._waits[statement].isdisjoint(state):
                self.needed.add(statement)
            return {} if statement in self.needed else state
        if a := _a_of(statement):
            return state | {a: 0}
        if not isinstance(statement, Call) or statement.guard is not None:
            return state
        effects = statement.instruction.effects
        if statement.instruction is wgmma.COMMIT:
            return {x: min(age + 1, _OLDEST) for x, age in state.items()}
        if effects.waits_for == "wgmma_group":
            return {x: age for x, age in state.items() if age <= effects.pending}
        return state
