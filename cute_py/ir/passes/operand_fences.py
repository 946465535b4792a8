"""Operand fences (CUTLASS's `warpgroup_fence_operand`) for the registers of a `wgmma` in flight.

A "memory" clobber does not order registers. Without these, the C++ compiler may move a write below
`wgmma.fence` or a read above the wait, and the assembler then serialises the multiplications.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

from cute_py.ir.analysis import ForwardAnalysis
from cute_py.ir.passes.rewriting import Body, expand
from cute_py.ir.statements import Call, OperandFence, Registers, Statement

# The fences that may be the latest and the registers that may be in flight, as an ordered set.
_State: TypeAlias = dict[Call | Registers, None]


def place_operand_fences(body: Body) -> Body:
    """Return `body` with `OperandFence`s before the fences and after the waits of its `wgmma`s."""
    flow = _InFlight()
    flow.run(body, {})

    def fenced(statement: Statement) -> Body:
        before = [OperandFence(x, line=statement.line) for x in flow.before.get(statement, ())]
        after = [OperandFence(x, line=statement.line) for x in flow.after.get(statement, ())]
        return [*before, statement, *after]

    return expand(body, fenced) if flow.before or flow.after else body


class _InFlight(ForwardAnalysis[_State]):
    """Finds the registers to fence before each `wgmma.fence`, and after each wait."""

    def __init__(self) -> None:
        super().__init__()
        self.before: dict[Statement, dict[Registers, None]] = defaultdict(dict)
        self.after: dict[Statement, dict[Registers, None]] = defaultdict(dict)

    def join(self, first: _State, second: _State) -> _State:
        return first | second

    def transfer(self, statement: Statement, state: _State) -> _State:
        if not isinstance(statement, Call):
            return state
        effects = statement.instruction.effects
        fences = [x for x in state if isinstance(x, Call)]
        in_flight = [x for x in state if isinstance(x, Registers)]
        if effects.fences_registers:
            return dict.fromkeys([*in_flight, statement])
        if effects.completion == "wgmma_group":
            for fence in fences:
                self.before[fence].update(dict.fromkeys(statement.storage()))
            return state | dict.fromkeys(statement.storage())
        if effects.waits_for != "wgmma_group":
            return state
        self.after[statement].update(dict.fromkeys(in_flight))
        drains = effects.pending == 0 and statement.guard is None
        return dict.fromkeys(fences) if drains else state
