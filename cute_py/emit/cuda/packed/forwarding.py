"""What a loop can know of the integers that earlier loops left in registers.

In `((w >> shift) & 15).to(bfloat16) - 8` each operator may be a loop of its own, and only the whole
chain shows a field of four bits.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cute_py import ir
from cute_py.emit.cuda.packed.expressions import Positions, substitute
from cute_py.emit.cuda.packed.small_integers import small_integer

_DECODING = {"add", "and", "assume", "cast", "floordiv", "mod", "mul", "shl", "shr", "sub", "xor"}
_DECODING |= {"le", "lt", "select"}  # which interleave two arrays
_MOST_PARTS = 64  # of a value that is computed again where it is read


class RegisterFacts(dict[ir.Registers, ir.Facts]):
    """For arrays of integers, the facts that hold for every value that is ever written to them."""

    def __init__(self, body: list[ir.Statement]) -> None:
        statements = list(ir.walk(body))
        writes = Counter(registers for x in statements for registers in _changed_by(x))
        so_far: dict[ir.Registers, ir.Facts] = {}
        reads: dict[ir.Expr, ir.Read] = {}
        for x in statements:
            if isinstance(x, ir.Read) and x.registers in self:
                reads[x.result] = x
            elif isinstance(x, ir.Write) and x.index is not None and x.registers.dtype.is_integer:
                used = (reads[y] for y in ir.subexpressions(x.value, set()) if y in reads)
                facts = substitute(x.value, {y.result: self.result_of(y) for y in used}).facts
                so_far[x.registers] = facts.union(so_far.get(x.registers, facts))
                writes[x.registers] -= 1
                if not writes[x.registers]:
                    self[x.registers] = so_far[x.registers]

    def result_of(self, read: ir.Read) -> ir.Symbol:
        """Return a new symbol for what `read` gives."""
        old = read.result
        return ir.Symbol(
            old.name, old.dtype, old.facts.intersection(self.get(read.registers, old.facts))
        )


class _Definition(NamedTuple):
    """A loop has set a whole array: element `positions[i]` to `value`, which uses `reads`."""

    iteration: ir.Symbol
    positions: Positions
    value: ir.Expr
    reads: list[ir.Read]


class Definitions:
    """Goes through one body, and knows the arrays that hold a step in decoding small integers."""

    def __init__(self, facts: RegisterFacts) -> None:
        self._facts = facts
        self._known: dict[ir.Registers, _Definition] = {}

    def forget_changed_by(self, statement: ir.Statement) -> None:
        changed = {registers for x in ir.walk([statement]) for registers in _changed_by(x)}
        self._known = {
            registers: definition
            for registers, definition in self._known.items()
            if changed.isdisjoint([registers, *(x.registers for x in definition.reads)])
        }

    def forward_into(self, loop: ir.ForEach) -> ir.ForEach:
        """Note what `loop` defines. If it converts small integers, return it with their origins."""
        values: dict[ir.Expr, ir.Expr] = {}
        body: list[ir.Statement] = []
        for statement in loop.body:
            if isinstance(statement, ir.Read):
                self._read(statement, loop, values, body)
            elif isinstance(statement, ir.Write) and statement.index is not None:
                value, index = (substitute(x, values) for x in (statement.value, statement.index))
                body.append(replace(statement, value=value, index=index))
        forwarded = replace(loop, body=body)
        self._note(forwarded)
        return forwarded if any(map(small_integer, values.values())) else loop

    def _read(
        self,
        read: ir.Read,
        loop: ir.ForEach,
        values: dict[ir.Expr, ir.Expr],
        body: list[ir.Statement],
    ) -> None:
        index = None if read.index is None else substitute(read.index, values)
        definition = self._known.get(read.registers)
        if definition and index and (iteration := _writer_of(index, loop, definition)):
            inner: dict[ir.Expr, ir.Expr] = {definition.iteration: iteration}
            for source in definition.reads:
                self._read(replace(source, line=read.line), loop, inner, body)
            values[read.result] = substitute(definition.value, inner)
        elif earlier := _same_read(read.registers, index, body):
            values[read.result] = earlier.result
        else:
            result = values[read.result] = self._facts.result_of(read)
            body.append(replace(read, result=result, index=index))

    def _note(self, loop: ir.ForEach) -> None:
        writes = [x for x in loop.body if isinstance(x, ir.Write)]
        written = Counter(x.registers for x in writes)
        for write in writes:
            is_whole = write.registers.size == loop.count and written[write.registers] == 1
            if write.index is None or not is_whole:
                continue
            # Arithmetic on an unbounded index is taken not to wrap, unlike that on an element.
            is_bounded = math.isfinite(write.value.facts.high - write.value.facts.low)
            if not is_bounded and not small_integer(write.value):
                continue
            parts: set[ir.Expr] = set()
            list(ir.subexpressions(write.value, parts))
            is_decoding = all(x.name in _DECODING for x in parts if isinstance(x, ir.Op))
            reads = _reads_for(parts, loop)
            if (
                not is_decoding
                or len(parts) > _MOST_PARTS
                or any(written[x.registers] for x in reads)
            ):
                continue
            positions = Positions.of(write.index, loop)
            if not positions.terms and len(np.unique(positions.values)) == loop.count:
                self._known[write.registers] = _Definition(
                    loop.index, positions, write.value, reads
                )


def _same_read(
    registers: ir.Registers, index: ir.Expr | None, body: list[ir.Statement]
) -> ir.Read | None:
    """Return a read in `body` of one element, which nothing has written since."""
    for statement in reversed(body):
        if registers in _changed_by(statement):
            break
        if (
            isinstance(statement, ir.Read)
            and statement.registers is registers
            and statement.index is index
        ):
            return statement
    return None


def _reads_for(parts: set[ir.Expr], loop: ir.ForEach) -> list[ir.Read]:
    """Return the reads of `loop` that are among `parts`, and those that their indices need."""
    needed = set(parts)
    reads = []
    for read in reversed(loop.body):
        if isinstance(read, ir.Read) and read.result in needed:
            reads.append(read)
            needed.update(x for root in read.expressions() for x in ir.subexpressions(root, set()))
    return reads[::-1]


def _writer_of(index: ir.Expr, loop: ir.ForEach, definition: _Definition) -> ir.Expr | None:
    """Return the iteration of `definition` that wrote the element which `loop` reads at `index`."""
    written = definition.positions.values
    if Positions.of(index, loop).equals(definition.positions):
        return ir.cast(loop.index, definition.iteration.dtype)
    if np.array_equal(written, np.arange(len(written))):
        return ir.cast(index, definition.iteration.dtype)
    return None


def _changed_by(statement: ir.Statement) -> list[ir.Registers]:
    if isinstance(statement, ir.Call):
        return statement.written_storage()
    return [] if isinstance(statement, ir.Read) else statement.storage()
