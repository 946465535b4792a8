"""Uniformity analysis: which values and control flow diverge, and which threads are active.

Divergence starts at a thread's index, and at instructions whose results are not uniform. It is
followed through expressions, registers, instructions and control flow.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from cute_py.ir import statements as ir
from cute_py.ir.analysis.dataflow import ForwardAnalysis
from cute_py.ir.expr import Expr, Special, Symbol, subexpressions
from cute_py.ir.semantics import Evaluator, Numbers


class _State(NamedTuple):
    registers: int
    """A bit for each variable or array that may differ."""
    branch: ir.Statement | None
    """The outermost enclosing `If` or loop whose test differs."""
    exits: dict[ir.Label, ir.Statement]
    """The statements that only some threads have left, each with the branch that caused it."""

    @property
    def cause(self) -> ir.Statement | None:
        """The branch because of which some threads may be missing here."""
        return self.branch or next(iter(self.exits.values()), None)


class Uniformity(ForwardAnalysis[_State]):
    """The results for a complete kernel, in which the values of `assumed` count as uniform."""

    def __init__(self, kernel: ir.Kernel, assumed: Collection[Expr]) -> None:
        super().__init__()
        self._assumed = assumed
        self._divergent: set[Expr] = set()
        self._seen: set[Expr] = set()
        self._bits: dict[ir.Registers, int] = {}
        self._causes: dict[ir.Statement, ir.Statement] = {}
        self.run(kernel.body, _State(0, None, {}))

    def differs(self, *roots: Expr) -> bool:
        """Return whether the threads of a block may disagree on one of these values."""
        for root in roots:
            for expr in subexpressions(root, self._seen):
                is_index = isinstance(expr, Special) and expr.name.startswith("tid.")
                if is_index or not self._divergent.isdisjoint(expr.args):
                    self._mark(expr)
        return not self._divergent.isdisjoint(roots)

    def divergent_branch(self, statement: ir.Statement) -> ir.Statement | None:
        """Return the `If` or loop that may keep some threads from `statement`, if there is one."""
        return self._causes.get(statement)

    def transfer(self, statement: ir.Statement, state: _State) -> _State:
        cause = state.cause
        if cause:
            self._causes.setdefault(statement, cause)
        if isinstance(statement, ir.Exit) and cause:
            return state._replace(exits={statement.label: cause} | state.exits)
        if isinstance(statement, ir.For) and self.differs(statement.start, statement.step):
            self._mark(statement.index)
        if not isinstance(statement, ir.Read | ir.Write | ir.Call):
            own = statement.divergent_storage()
            return state._replace(registers=state.registers | self._mask(own)) if own else state
        reads_divergent = state.registers & self._mask(statement.storage()) != 0
        differs = reads_divergent or self.differs(*statement.expressions())
        written = [statement.registers] if isinstance(statement, ir.Write) else []
        if isinstance(statement, ir.Call):
            differs = differs or not statement.instruction.effects.uniform
            written = statement.written_storage()
        if differs:
            self._mark(*statement.results())
        if written and (differs or cause):
            return state._replace(registers=state.registers | self._mask(written))
        return state

    def join(self, first: _State, second: _State) -> _State:
        exits = first.exits | {x: y for x, y in second.exits.items() if x not in first.exits}
        return _State(first.registers | second.registers, first.branch or second.branch, exits)

    def enter(self, statement: ir.If | ir.Labelled, state: _State, arm: int) -> _State:
        if state.branch is None and self.differs(*statement.expressions()):
            return state._replace(branch=statement)
        return state

    def leave(self, statement: ir.If | ir.Labelled, before: _State, after: _State) -> _State:
        """The threads that diverged at `statement`, or that left it early, reconverge."""
        exits = after.exits
        if exits and isinstance(statement, ir.Labelled):
            ended = {x.label for x in ir.walk([statement]) if isinstance(x, ir.Labelled)}
            exits = {label: cause for label, cause in exits.items() if label not in ended}
        return _State(after.registers, before.branch, exits)

    def after_exit(self, state: _State) -> _State | None:
        return state if state.cause else None

    def revisit(self) -> None:
        self._seen.clear()

    def _mark(self, *values: Expr) -> None:
        self._divergent.update(value for value in values if value not in self._assumed)

    def _mask(self, storage: list[ir.Registers]) -> int:
        return sum(1 << self._bits.setdefault(x, len(self._bits)) for x in set(storage))


def threads_reaching(kernel: ir.Kernel, targets: Collection[ir.Statement]) -> int:
    """Return the most threads of a block that may run one of `targets`."""
    analysis = _ActiveThreads(kernel, targets)
    analysis.run(kernel.body, (1 << kernel.threads) - 1)
    return analysis.reaching.bit_count()


class _ActiveThreads(ForwardAnalysis[int]):
    """The state has a bit for each thread that may be running."""

    def __init__(self, kernel: ir.Kernel, targets: Collection[ir.Statement]) -> None:
        super().__init__()
        self.reaching = 0
        self._targets = set(targets)
        self._threads = kernel.threads
        indices = np.unravel_index(np.arange(kernel.threads), kernel.block, order="F")
        self._indices = dict(zip(("tid.x", "tid.y", "tid.z"), indices, strict=True))
        self._forwarded: dict[Symbol, Numbers | None] = {}
        self._evaluate = Evaluator(self._value_of)

    def _value_of(self, symbol: Symbol) -> Numbers | None:
        if isinstance(symbol, Special) and symbol.name in self._indices:
            return self._indices[symbol.name].astype(symbol.dtype.numpy)
        return self._forwarded.get(symbol)

    def transfer(self, statement: ir.Statement, state: int) -> int:
        if statement in self._targets:
            self.reaching |= state
        if isinstance(statement, ir.Call):
            operand = statement.operands.get(statement.instruction.forwards)
            if isinstance(operand, Expr):
                self._forwarded[statement.results()[0]] = self._evaluate(operand)
        return state

    def join(self, first: int, second: int) -> int:
        return first | second

    def enter(self, statement: ir.If | ir.Labelled, state: int, arm: int) -> int:
        holds = self._evaluate(statement.condition) if isinstance(statement, ir.If) else None
        if holds is None:
            return state
        packed = np.packbits(np.broadcast_to(holds, self._threads), bitorder="little")
        taken = int.from_bytes(packed.tobytes(), "little")
        return state & (taken if arm == 0 else ~taken)
