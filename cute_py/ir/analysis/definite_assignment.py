"""Refusing a kernel that uses a register tensor which no statement can have written by then.

Reading such registers is no fault yet: a masked write reads them too, and may discard what it got.
So their contents are followed through expressions and other registers to the first instruction.
"""

from __future__ import annotations

from typing import NamedTuple

from cute_py.errors import SourceLine, TraceError
from cute_py.ir.expr import Expr, Op, subexpressions
from cute_py.ir.operands import Fragment, Registers
from cute_py.ir.simplify import TRUE
from cute_py.ir.statements import Call, Declare, For, Kernel, Loop, Read, Statement, Write

_ADVICE = (
    "New registers hold nothing. Fill them first, as cute.zeros_like does, or give the first "
    "`gemm` `accumulate=False`. In `copy`, the source comes first."
)


class _Origin(NamedTuple):
    registers: Registers
    line: SourceLine | None


def check_written(kernel: Kernel) -> None:
    """Raise a `TraceError` at a read of registers that are unwritten on every path to it."""
    flow = _Flow()
    flow.body(kernel.body)
    for origin in flow.faults.values():
        raise TraceError(
            f"this reads the register tensor `{kernel.name_of(origin.registers)}`, but nothing "
            "has been written to it",
            _ADVICE,
            origin.line,
        )


class _Flow:
    """Goes through both arms of each branch, so a write on any path counts."""

    def __init__(self) -> None:
        self.faults: dict[Statement, _Origin] = {}
        self._unwritten: dict[Registers, _Origin | None] = {}
        """With the read behind their contents, if they were only set from unwritten registers."""
        self._garbage: dict[Expr, _Origin] = {}
        self._seen: set[Expr] = set()
        self._reads = 0

    def body(self, body: list[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Declare) and statement.registers.size is not None:
                self._unwritten[statement.registers] = None
            elif isinstance(statement, Read):
                if origin := self._read(statement.registers, statement):
                    self._garbage[statement.result] = origin
            elif isinstance(statement, Write) and statement.registers in self._unwritten:
                if origin := self._origin(statement.value):
                    self._unwritten[statement.registers] = origin
                else:
                    del self._unwritten[statement.registers]
            elif isinstance(statement, Call):
                self._call(statement)
            elif isinstance(statement, For | Loop):
                self._loop(statement.body)
            else:
                for nested in statement.bodies:
                    self.body(nested)

    def _loop(self, body: list[Statement]) -> None:
        """An iteration may read what the one before it wrote."""
        while True:
            before, reads, garbage = set(self._unwritten), self._reads, dict(self._garbage)
            self.body(body)
            if reads == self._reads or before <= self._unwritten.keys():
                return
            self._garbage, self._seen = garbage, set()

    def _read(self, registers: Registers, statement: Statement) -> _Origin | None:
        if registers not in self._unwritten:
            return None
        self._reads += 1
        return self._unwritten[registers] or _Origin(registers, statement.line)

    def _origin(self, root: Expr) -> _Origin | None:
        for expr in subexpressions(root, self._seen) if self._garbage else ():
            origins = [self._garbage[arg] for arg in expr.args if arg in self._garbage]
            may_discard = isinstance(expr, Op) and expr.name in ("select", "and", "or")
            if len(origins) > may_discard:
                self._garbage[expr] = origins[0]
        return self._garbage.get(root)

    def _call(self, call: Call) -> None:
        instruction = call.instruction
        fragments = {name: x.registers for name, x in call.operands.items() if type(x) is Fragment}
        written = {*instruction.outputs, *instruction.updates}
        if not instruction.may_ignore_operands:
            if call.operands.get(instruction.updates_if, TRUE) is TRUE:
                written.difference_update(
                    instruction.updates
                )  # a sum is no better than what it started from
            origins = [self._read(x, call) for name, x in fragments.items() if name not in written]
            origins += map(self._origin, call.expressions())
            self.faults.pop(call, None)
            if origin := next(filter(None, origins), None):
                self.faults[call] = origin
        for name in written & fragments.keys():
            self._unwritten.pop(fragments[name], None)
