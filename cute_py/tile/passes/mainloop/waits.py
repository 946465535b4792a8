"""Waiting for wgmma as late as possible, so that products run under the arithmetic between them.

A product is waited for when a statement touches its registers or overwrites an operand. One that
accumulates may run on into its loop's next iteration, unless it has an operand in registers: see
`ir.passes.back_edges`. A stage is released once its products have ended.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from cute_py import ir
from cute_py.errors import at_line
from cute_py.ir.passes import Body, map_bodies
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.liveness import Node, live_after, reads, words, writes
from cute_py.tile.ir.schedule import Await, Close, Recall, Release, Ring, RingStatement, WaitDots
from cute_py.tile.ir.statements import Dot, TileStatement, is_async
from cute_py.tile.ir.values import TileValue
from cute_py.tile.passes import budget
from cute_py.tile.program import Program


@dataclass(eq=False)
class _Running:
    """A product in flight, and the releases that wait for it."""

    dot: Dot
    releases: list[Release] = field(default_factory=list)
    is_carried: bool = False
    """Whether it comes from the iteration before, if there was one."""


def place_waits(program: Program) -> None:
    if any(is_async(x) for x in ir.walk(program.body)):
        program.body = _Waits(program).drained(program.body)


class _Waits:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._definitions = tiles.definitions(program.body)
        self._live = live_after(program.body)
        self._queue: list[_Running] = []
        self._out: Body = []
        self._is_later: ir.Expr = ir.TRUE
        """Whether this is not the first iteration of the loop being rewritten."""

    def drained(self, body: Body) -> Body:
        """Return a body that starts and ends with no product of its own in flight."""
        outer = self._queue, self._out
        self._queue, self._out = [], []
        self._statements(body)
        self._retire(len(self._queue))
        result = self._out
        self._queue, self._out = outer
        return result

    def _statements(self, body: Body) -> None:
        for statement in body:
            if isinstance(statement, Release) and (holder := self._last_holder(statement.ring)):
                holder.releases.append(statement)
                continue
            needed = [i for i, x in enumerate(self._queue, 1) if self._must_end(x, statement)]
            self._retire(max(needed, default=0), statement)
            while self._is_short_of_registers(statement):
                self._retire(1, statement)
            if isinstance(statement, ir.For) and any(map(is_async, statement.body)):
                self._loop(statement)
            else:
                self._out.append(map_bodies(statement, self.drained))
            if isinstance(statement, Dot) and is_async(statement):
                self._queue.append(_Running(statement))

    def _loop(self, loop: ir.For) -> None:
        """Rewrite a loop twice: to find what may run on, and then with that at its start."""
        outer = self._out, self._is_later
        self._is_later = ir.build("lt", loop.start, loop.index)
        carried = self._iteration(loop, None)
        while len(left := self._iteration(loop, carried)) < len(carried):
            carried = left
        body = self._out
        self._out = [*outer[0], replace(loop, body=body)]
        self._is_later = ir.build("lt", loop.start, loop.stop)
        self._queue = [replace(x, is_carried=True) for x in left]
        for running in left:
            with at_line(running.dot.line):
                self._program.note("dot", "left running into the next iteration")
        self._retire(len(self._queue))
        self._is_later = outer[1]

    def _iteration(self, loop: ir.For, carried: list[_Running] | None) -> list[_Running]:
        """Rewrite the body. Return what is left running: with `carried`, no more than those."""
        is_trial = carried is None
        carried = carried or []
        self._queue = [replace(x, releases=list(x.releases), is_carried=True) for x in carried]
        self._out = []
        self._statements(loop.body)
        dots = [x.dot for x in carried]
        ended = [
            i
            for i, x in enumerate(self._queue, 1)
            if x.is_carried
            or x.dot.result not in self._program.homes
            or not (x.dot.a.shared and x.dot.b.shared)
            or not (is_trial or x.dot in dots)
        ]
        self._retire(max(ended, default=0))
        return self._queue

    def _retire(self, count: int, before: ir.Statement | None = None) -> None:
        if not count:
            return
        ended, self._queue = self._queue[:count], self._queue[count:]
        operands = tuple(x for running in ended for x in (running.dot.a, running.dot.b) if x.shared)
        line = (before and before.line) or ended[-1].dot.line
        self._out.append(WaitDots(len(self._queue), operands, line=line))
        for running in ended:
            guard = self._is_later if running.is_carried else ir.TRUE
            self._out += [
                replace(x, guard=ir.build("and", x.guard, guard)) for x in running.releases
            ]

    def _is_short_of_registers(self, statement: ir.Statement) -> bool:
        """Return whether the operands of running products leave too few for another's result.

        The assembler would then serialise every wgmma of the kernel.
        """
        if not (isinstance(statement, Dot) and statement.acc is None):
            return False
        live = self._live[statement]
        operands = {x for own in self._queue for x in (own.dot.a, own.dot.b) if not x.shared}
        needed = sum(words(x, self._program.threads) for x in live | operands)
        return bool(operands - live) and needed > budget.tile_registers(self._program)

    def _ring_of(self, value: TileValue) -> Ring | None:
        maker = self._definitions[value]
        return maker.ring if isinstance(maker, Await | Recall) else None

    def _holds(self, running: _Running, ring: Ring) -> bool:
        operands = running.dot.a, running.dot.b
        return any(self._ring_of(x) is ring for x in operands) or any(
            x.ring is ring for x in running.releases
        )

    def _last_holder(self, ring: Ring) -> _Running | None:
        """Return the product that a release must follow: it reads the stage, or an older one."""
        holders = [x for x in self._queue if self._holds(x, ring)]
        if holders and holders[-1].is_carried:  # whose releases are skipped in the first iteration
            self._retire(self._queue.index(holders[-1]) + 1)
            return None
        return holders[-1] if holders else None

    def _must_end(self, running: _Running, statement: ir.Statement) -> bool:
        if statement.bodies or isinstance(statement, ir.Exit):
            inner = list(ir.walk([statement]))[1:]
            is_busy = any(isinstance(x, Dot | RingStatement) for x in inner)
            return (
                is_busy
                or ir.may_exit([statement])
                or any(self._must_end(running, x) for x in inner if not x.bodies)
            )
        if isinstance(statement, Close):
            return self._holds(running, statement.ring)
        if isinstance(statement, Await):
            return self._starves(running, statement.ring)
        return isinstance(statement, TileStatement) and self._touches(running.dot, statement)

    def _starves(self, running: _Running, awaited: Ring) -> bool:
        """Return whether a product holds a stage that is needed before `awaited` can be full."""
        if not awaited.has_producer:
            return self._holds(running, awaited) and awaited.stages - awaited.lead < 2
        held = [x.ring for other in self._queue for x in other.releases]
        return any(held.count(x.ring) >= x.ring.stages for x in running.releases)

    def _touches(self, dot: Dot, statement: TileStatement) -> bool:
        homes = self._program.homes

        def storage(nodes: list[Node]) -> set[Node]:
            return {homes.get(x, x) for x in nodes}

        read, written = storage(reads(statement)), storage(writes(statement))
        if isinstance(statement, tiles.ReadTile | tiles.WriteTile) and read == written:
            return False
        if not written.isdisjoint(storage(self._operand_storage(dot))):
            return True
        if (
            isinstance(statement, Dot)
            and not is_async(statement)
            and statement.plan
            and statement.plan.instruction == "wgmma"
        ):
            return True  # it waits for its own instructions, and so for all earlier ones
        (own,) = storage([dot.result])
        if isinstance(statement, Dot) and statement.acc and statement.plan and dot.plan:
            is_in_place = storage([statement.acc]) == written == {own}
            is_alike = statement.plan.atom.shape_mnk == dot.plan.atom.shape_mnk
            if is_in_place and is_alike:
                return False
        return own in read or own in written

    def _operand_storage(self, dot: Dot) -> list[Node]:
        """Return the tiles whose registers, or whose own shared memory, a product reads."""
        found: list[Node] = []
        for value in (dot.a, dot.b):
            while not self._ring_of(value):
                found.append(value)
                if not isinstance(take := self._definitions[value], tiles.Take):
                    break
                value = take.source
        return found
