"""`require_uniform`: refusing what the threads of a block would not do alike.

Once the kernel is complete, differences are followed from where they start (a thread's index, an
election, an atomic) through expressions, registers, instructions and control flow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import Value
from cute_py.errors import SourceLine, TraceError, user_line
from cute_py.ir import (
    Call,
    Exit,
    Expr,
    For,
    Fragment,
    Group,
    If,
    Label,
    Labelled,
    Loop,
    Read,
    Registers,
    Special,
    Statement,
    Write,
    subexpressions,
)
from cute_py.tensor import Tensor, plain_layout

_WAY_OUT = "If the threads do agree, say so with `cute.assume(value, uniform=True)`."


class _Demand(NamedTuple):
    what: str
    values: list[Expr]
    advice: str
    line: SourceLine | None


def require_uniform(what: str, *values: Any, advice: str = "") -> None:
    """Refuse the kernel if threads of a block may differ on coming here, or on any of `values`.

    These are numbers, views of memory and tuples of them. `what` names the operation in the error.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def divergent():
    ...     cute.require_uniform("my_barrier", cute.thread_idx().x)
    >>> try:
    ...     divergent.launch(grid=1, block=32)
    ... except cute.TraceError as error:
    ...     print(error.problem.partition(",")[0])
    all threads of the block must give my_barrier the same numbers
    """
    trace, place = kernel_trace("cute.require_uniform"), Group([])

    def start() -> dict[Statement, _Demand]:
        trace.finishers.append(lambda: _Differences(trace, demands).check())
        return {}

    demands = trace.once(require_uniform, start)
    demands[place] = _Demand(what, list(_expressions(values)), advice, user_line(in_kernel=True))
    trace.body.append(place)


def note_uniform(value: Any) -> None:
    """Take it that all threads of the block have the same numbers in `value`."""
    known: set[Expr] = kernel_trace().once(note_uniform, set)
    known.update(_expressions(value))


def difference_test(trace: KernelTrace) -> Callable[[Expr], bool]:
    """Return what tells, once the kernel is complete, whether threads may differ on a value."""
    differences = _Differences(trace, {})
    find_all = functools.cache(differences.check)

    def differs(value: Expr) -> bool:
        find_all()
        return differences.differ(value)

    return differs


def _expressions(value: Any) -> Iterator[Expr]:
    if isinstance(value, Value):
        yield value.expr
    elif isinstance(value, Tensor):
        layout, bounds = plain_layout(value), [(x.offset, x.limit) for x in value.bounds]
        inner_offset = getattr(value.layout, "offset", 0)
        yield from _expressions((value.offset, inner_offset, layout.shape, layout.stride, bounds))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _expressions(part)


_Exits = dict[Label, Statement]
"""The statements that only some threads have left, each with the test that parted them."""


class _Differences:
    """What may differ between the threads of a block. Each pass over the kernel finds more."""

    def __init__(self, trace: KernelTrace, demands: dict[Statement, _Demand]) -> None:
        self._kernel, self._demands = trace.kernel, demands
        self._uniform: set[Expr] = trace.once(note_uniform, set)
        self._found: set[Expr | Registers] = set()
        self._ragged_loops: _Exits = {}
        self._seen: set[Expr] = set()

    def check(self) -> None:
        """Find all differences, and raise the error of a demand that is not met."""
        count = -1
        while count < (count := len(self._found) + len(self._ragged_loops)):
            self._seen.clear()
            self._body(self._kernel.body, None, {})

    def differ(self, *roots: Expr) -> bool:
        """Return whether any of these is among the differences found so far."""
        for root in roots:
            for expr in subexpressions(root, self._seen):
                is_index = isinstance(expr, Special) and expr.name.startswith("tid.")
                if is_index or any(arg in self._found for arg in expr.args):
                    self._add(expr)
        return any(root in self._found for root in roots)

    def _add(self, *things: Expr | Registers) -> None:
        self._found.update(x for x in things if x not in self._uniform)

    def _body(self, body: list[Statement], test: Statement | None, exits: _Exits) -> _Exits:
        """Go through a body under a `test` on which threads differ, or None. Return the exits."""
        for statement in body:
            exits = self._statement(statement, test, exits)
        return exits

    def _statement(self, statement: Statement, test: Statement | None, exits: _Exits) -> _Exits:
        parted = test or next(iter(exits.values()), None)
        differs = self.differ(*statement.expressions())
        if isinstance(statement, If):
            test = test or (statement if differs else None)
            then, otherwise = (self._body(arm, test, exits) for arm in statement.bodies)
            return then | otherwise
        if isinstance(statement, Labelled):
            return self._labelled(statement, test or (statement if differs else None), exits)
        if isinstance(statement, Exit) and parted:
            return {statement.label: parted} | exits
        if isinstance(statement, Write) and (differs or parted):
            self._add(statement.registers)
        elif isinstance(statement, Read) and (differs or statement.registers in self._found):
            self._add(statement.result)
        elif isinstance(statement, Call):
            self._call(statement, differs, parted is not None)
        elif statement in self._demands:
            self._meet(self._demands[statement], parted)
        for nested in statement.bodies:
            exits = self._body(nested, test, exits)
        return exits

    def _labelled(self, statement: Labelled, test: Statement | None, exits: _Exits) -> _Exits:
        label = statement.label
        if isinstance(statement, For) and self.differ(statement.start, statement.step):
            self._add(statement.index)
        after = self._body(statement.body, test or self._ragged_loops.get(label), exits)
        if isinstance(statement, For | Loop) and after:  # those that left miss later iterations
            self._ragged_loops.setdefault(label, next(iter(after.values())))
        return {other: cause for other, cause in after.items() if other is not label}

    def _call(self, call: Call, differs: bool, is_parted: bool) -> None:
        instruction = call.instruction
        differs |= any(registers in self._found for registers in call.storage())
        differs |= not instruction.effects.uniform
        if differs:
            self._add(*call.results())
        if differs or is_parted:
            written = (call.operands[name] for name in (*instruction.outputs, *instruction.updates))
            self._add(*(x.registers for x in written if isinstance(x, Fragment)))

    def _meet(self, demand: _Demand, parted: Statement | None) -> None:
        if parted:
            kind = "condition" if isinstance(parted, If) else "loop"
            problem = (
                f"all threads of the block must come to {demand.what} together, but the {kind} "
                f"at {parted.line} differs between them"
            )
        elif self.differ(*demand.values):
            problem = (
                f"all threads of the block must give {demand.what} the same numbers, but here one "
                "differs between them"
            )
        else:
            return
        raise TraceError(problem, f"{demand.advice}\n{_WAY_OUT}".lstrip(), demand.line)
