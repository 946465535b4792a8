"""Pin the registers of `wgmma`, which goes on using them after it has been issued.

A "memory" clobber does not order registers. Unpinned, the C++ compiler may move a write below the
fence or a read above the wait, and the assembler then runs the multiplications one at a time.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

from cute_py.ir.analysis import ForwardAnalysis
from cute_py.ir.operands import Registers
from cute_py.ir.passes.rewriting import Body, map_bodies
from cute_py.ir.statements import Call, Pin, Statement

# The fences that may be the latest and the registers that may be in flight, as an ordered set.
_State: TypeAlias = dict[Call | Registers, None]


def place_pins(body: Body) -> Body:
    """Return `body` with `Pin`s before the fences and after the waits of its `wgmma`s."""
    flow = _InFlight()
    flow.run(body, {})

    def rewrite(old: Body) -> Body:
        new: Body = []
        for statement in old:
            new += [Pin(x, line=statement.line) for x in flow.before.get(statement, ())]
            new.append(map_bodies(statement, rewrite))
            new += [Pin(x, line=statement.line) for x in flow.after.get(statement, ())]
        return new

    return rewrite(body) if flow.before or flow.after else body


class _InFlight(ForwardAnalysis[_State]):
    """Finds the registers to pin before each fence, and after each wait."""

    def __init__(self) -> None:
        super().__init__()
        self.before: dict[Statement, dict[Registers, None]] = defaultdict(dict)
        self.after: dict[Statement, dict[Registers, None]] = defaultdict(dict)

    def join(self, first: _State, second: _State) -> _State:
        return first | second

    def transfer(self, statement: Statement, state: _State) -> _State:
        return self._call(statement, state) if isinstance(statement, Call) else state

    def _call(self, call: Call, state: _State) -> _State:
        effects = call.instruction.effects
        fences = [x for x in state if isinstance(x, Call)]
        in_flight = [x for x in state if isinstance(x, Registers)]
        if effects.fences_registers:
            return dict.fromkeys([*in_flight, call])
        if effects.completion == "wgmma_group":
            for fence in fences:
                self.before[fence].update(dict.fromkeys(call.storage()))
            return state | dict.fromkeys(call.storage())
        if effects.waits_for != "wgmma_group":
            return state
        self.after[call].update(dict.fromkeys(in_flight))
        drains = effects.pending == 0 and call.guard is None
        return dict.fromkeys(fences) if drains else state
