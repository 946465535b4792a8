"""Definite assignment: refuse the use of a register tensor that no path has written by then.

Reading such registers is no fault yet: a masked write reads them too, and may discard what it got.
So their contents are followed through expressions and other registers to the first instruction.
"""

from typing import NamedTuple, TypeAlias

from cute_py.errors import SourceLine, TraceError
from cute_py.ir.analysis.dataflow import ForwardAnalysis
from cute_py.ir.expr import Expr, Op, subexpressions
from cute_py.ir.simplify import TRUE
from cute_py.ir.statements import Call, Declare, Fragment, Kernel, Read, Registers, Statement, Write


class _Origin(NamedTuple):
    registers: Registers
    line: SourceLine | None


_Unwritten: TypeAlias = dict[Registers, _Origin | None]
"""The arrays that no path has written. One that holds an undefined value has that read."""


def check_written(kernel: Kernel) -> None:
    """Raise a `TraceError` at a read of registers that are unwritten on every path to it."""
    analysis = _DefiniteAssignment()
    analysis.run(kernel.body, {})
    for origin in analysis.faults.values():
        raise TraceError(
            f"this reads the register tensor `{kernel.name_of(origin.registers)}`, but nothing "
            "has been written to it",
            "New registers hold nothing. Fill them first, as cute.zeros_like does, or give the "
            "first `gemm` `accumulate=False`. In `copy`, the source comes first.",
            origin.line,
        )


class _DefiniteAssignment(ForwardAnalysis[_Unwritten]):
    def __init__(self) -> None:
        super().__init__()
        self.faults: dict[Statement, _Origin] = {}
        self._undefined_reads: dict[Expr, _Origin] = {}
        self._undefined: dict[Expr, _Origin] = {}
        self._seen: set[Expr] = set()

    def transfer(self, statement: Statement, state: _Unwritten) -> _Unwritten:
        if isinstance(statement, Declare) and statement.registers.size is not None:
            return state | {statement.registers: None}
        if isinstance(statement, Read):
            self._undefined_reads.pop(statement.result, None)
            if origin := _read(statement.registers, statement, state):
                self._undefined_reads[statement.result] = origin
        elif isinstance(statement, Write) and statement.registers in state:
            if origin := self._origin(statement.value):
                return state | {statement.registers: origin}
            return _without(state, [statement.registers])
        elif isinstance(statement, Call):
            return self._call(statement, state)
        return state

    def join(self, first: _Unwritten, second: _Unwritten) -> _Unwritten:
        return {x: origin or second[x] for x, origin in first.items() if x in second}

    def revisit(self) -> None:
        self._undefined.clear()
        self._seen.clear()

    def _origin(self, root: Expr) -> _Origin | None:
        if not self._undefined_reads:
            return None
        for expr in subexpressions(root, self._seen):
            origins = [self._undefined[arg] for arg in expr.args if arg in self._undefined]
            may_discard = isinstance(expr, Op) and expr.name in ("select", "and", "or")
            if origin := self._undefined_reads.get(expr):
                self._undefined[expr] = origin
            elif len(origins) > (1 if may_discard else 0):
                self._undefined[expr] = origins[0]
        return self._undefined.get(root)

    def _call(self, call: Call, state: _Unwritten) -> _Unwritten:
        instruction = call.instruction
        if instruction.may_ignore_operands:
            return _without(state, call.written_storage())
        defined = instruction.outputs  # an update of an undefined accumulator stays undefined
        if call.operands.get(instruction.updates_if, TRUE) is not TRUE:
            defined += instruction.updates
        fragments = {name: x.registers for name, x in call.operands.items() if type(x) is Fragment}
        origins = [_read(x, call, state) for name, x in fragments.items() if name not in defined]
        origins += map(self._origin, call.expressions())
        self.faults.pop(call, None)
        if origin := next(filter(None, origins), None):
            self.faults[call] = origin
        return _without(state, [x for name, x in fragments.items() if name in defined])


def _read(registers: Registers, statement: Statement, state: _Unwritten) -> _Origin | None:
    return (state[registers] or _Origin(registers, statement.line)) if registers in state else None


def _without(state: _Unwritten, written: list[Registers]) -> _Unwritten:
    if state.keys().isdisjoint(written):
        return state
    return {registers: origin for registers, origin in state.items() if registers not in written}
