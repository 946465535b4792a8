"""Which threads of a block can reach a statement, as far as their indices decide it."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from cute_py.ir.analysis.dataflow import ForwardAnalysis
from cute_py.ir.expr import Expr, Special, Symbol
from cute_py.ir.semantics import Evaluator, Numbers
from cute_py.ir.statements import Call, If, Kernel, Labelled, Statement


def threads_reaching(kernel: Kernel, targets: Collection[Statement]) -> int:
    """Return the most threads of a block that may run one of `targets`."""
    analysis = _ActiveThreads(kernel, targets)
    analysis.run(kernel.body, (1 << kernel.threads) - 1)
    return analysis.reaching.bit_count()


class _ActiveThreads(ForwardAnalysis[int]):
    """The state has a bit for each thread that may be running."""

    def __init__(self, kernel: Kernel, targets: Collection[Statement]) -> None:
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

    def transfer(self, statement: Statement, state: int) -> int:
        if statement in self._targets:
            self.reaching |= state
        if isinstance(statement, Call):
            operand = statement.operands.get(statement.instruction.forwards)
            if isinstance(operand, Expr):
                self._forwarded[statement.results()[0]] = self._evaluate(operand)
        return state

    def join(self, first: int, second: int) -> int:
        return first | second

    def enter(self, statement: If | Labelled, state: int, arm: int) -> int:
        holds = self._evaluate(statement.condition) if isinstance(statement, If) else None
        if holds is None:
            return state
        packed = np.packbits(np.broadcast_to(holds, self._threads), bitorder="little")
        taken = int.from_bytes(packed.tobytes(), "little")
        return state & (taken if arm == 0 else ~taken)
