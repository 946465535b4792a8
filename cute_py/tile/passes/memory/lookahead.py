"""Computing, in one iteration of a loop, the addresses that a later iteration will load from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cute_py import ir
from cute_py.ir.passes import Body, Cloner
from cute_py.tile.ir.statements import Load, Map, Take
from cute_py.tile.ir.values import TileValue, symbols_in
from cute_py.tile.passes.dependences import is_written, written_buffers


class Iteration(NamedTuple):
    """Statements that prepare a later iteration, whether there is one, and its values."""

    body: Body
    exists: ir.Expr
    cloner: Cloner


def is_plain_load(statement: ir.Statement) -> bool:
    """Return whether a statement only reads one number."""
    if not isinstance(statement, ir.Call) or statement.storage():
        return False
    effects = statement.instruction.effects
    return bool(effects.reads) and not (effects.writes or effects.opaque or effects.synchronises)


class Lookahead:
    """What can be known ahead in one counted loop."""

    def __init__(self, loop: ir.For) -> None:
        self._loop = loop
        self.written = written_buffers(loop.body)
        self._makers = {
            x: statement for statement in ir.walk(loop.body) for x in statement.results()
        }
        self._writes: dict[ir.Registers, list[ir.Statement]] = defaultdict(list)
        for statement in ir.walk(loop.body):
            if isinstance(statement, ir.Write):
                self._writes[statement.registers].append(statement)
            elif isinstance(statement, ir.Call):
                for registers in statement.written_storage():
                    self._writes[registers].append(statement)

    def slice_for(self, statements: Sequence[ir.Statement]) -> Body | None:
        """Return the loop's statements that these take values from, if all can run early."""
        found: set[ir.Statement] = set()
        pending = list(statements)
        while pending:
            for symbol in symbols_in(*pending.pop().expressions()):
                maker = self._makers.get(symbol)
                if maker is None or maker in found:
                    continue
                if maker not in self._loop.body or not self._can_run_early(maker):
                    return None
                found.add(maker)
                pending.append(maker)
        return [x for x in self._loop.body if x in found]

    def varies(self, statement: ir.Statement) -> bool:
        """Return whether a statement's operands may differ between iterations."""
        symbols = symbols_in(*statement.expressions())
        return any(x is self._loop.index or x in self._makers for x in symbols)

    def _can_run_early(self, statement: ir.Statement) -> bool:
        if isinstance(statement, ir.Read):
            return self._increment(statement) is not None
        if any(isinstance(x, TileValue) and x.shared for x in statement.results()):
            return False
        if isinstance(statement, Load) or is_plain_load(statement):
            return not is_written(statement, self.written)
        if isinstance(statement, ir.Call):
            return statement.instruction.effects.pure and not statement.storage()
        return isinstance(statement, Take) or (
            isinstance(statement, Map) and not statement.function.has_effect
        )

    def _increment(self, read: ir.Read) -> ir.Expr | None:
        """Return what each iteration adds to an induction variable."""
        dtype = read.result.dtype
        writes = self._writes[read.registers]
        if not writes:
            return ir.constant(0, dtype)
        body = self._loop.body
        write = writes[0]
        if (
            len(writes) > 1
            or not isinstance(write, ir.Write)
            or write.index
            or not dtype.is_integer
        ):
            return None
        total = write.value
        is_sum = isinstance(total, ir.Op) and total.name == "add" and read.result in total.args
        if not is_sum or write not in body[body.index(read) :]:
            return None
        step = total.args[total.args[0] is read.result]
        return (
            None
            if any(x is self._loop.index or x in self._makers for x in symbols_in(step))
            else step
        )

    def first(self, needed: Body, number: ir.Expr) -> Iteration:
        """Prepare iteration `number`, before the loop. Its statements need a guard."""
        loop = self._loop
        index = ir.build("add", loop.start, ir.build("mul", number, loop.step))
        cloner = Cloner({loop.index: ir.assume(index, loop.index.facts)})
        return Iteration(
            self._cloned(needed, cloner, number), ir.build("lt", index, loop.stop), cloner
        )

    def later(self, needed: Body, distance: int) -> Iteration:
        """Prepare the iteration `distance` ahead, at the top of the loop.

        Where there is none, the statements repeat this one's work, so that they need no guard.
        """
        loop = self._loop
        count = ir.Const(distance, loop.index.dtype)
        index = ir.build("add", loop.index, ir.build("mul", loop.step, count))
        exists = ir.build("lt", index, loop.stop)
        safe = Cloner(
            {loop.index: ir.assume(ir.build("select", exists, index, loop.index), loop.index.facts)}
        )
        body = self._cloned(
            needed, safe, ir.build("select", exists, count, ir.Const(0, count.dtype))
        )
        results = {x: safe.values[x] for statement in needed for x in statement.results()}
        return Iteration(body, exists, Cloner({loop.index: index, **results}))

    def _cloned(self, needed: Body, cloner: Cloner, distance: ir.Expr) -> Body:
        body = []
        for statement in needed:
            body.append(cloner.statement(statement))
            if isinstance(statement, ir.Read) and self._writes[statement.registers]:
                step = self._increment(statement)
                assert step is not None
                added = ir.build("mul", ir.cast(distance, step.dtype), step)
                value = ir.build("add", cloner.values[statement.result], added)
                cloner.define(statement.result, ir.assume(value, statement.result.facts))
        return body
