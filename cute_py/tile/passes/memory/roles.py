"""Warp specialisation: a producer warp fetches tiles by TMA, as far ahead as the stages allow.

It runs the slice of the kernel that the fetches need: their loops, branches and table lookups. The
other warps wait for each stage before its first use, and release it after the last. They send it
the numbers that it needs of their tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import cute_py as cute
from cute_py import ir
from cute_py.errors import at_line
from cute_py.hardware import MAX_BLOCK_THREADS, WARPGROUP_SIZE
from cute_py.ir.passes import Body, Cloner, expand
from cute_py.pipeline import MIN_STAGES
from cute_py.tile.ir.schedule import Await, Fetch, Receive, Release, Ring, Send, TensorView
from cute_py.tile.ir.statements import (
    Dot,
    Extract,
    Load,
    Store,
    TileStatement,
    bodies_in,
    tile_statements,
    users,
)
from cute_py.tile.ir.values import TileValue
from cute_py.tile.passes import budget
from cute_py.tile.passes.dead_code import needed_by, only
from cute_py.tile.passes.dependences import (
    LOOPS,
    Places,
    is_written,
    may_be_in_place,
    rereads_in_place,
    written_buffers,
)
from cute_py.tile.passes.memory import staging
from cute_py.tile.program import Program

_SMALL_BYTES = 2048  # of a tile that is not worth barriers of its own
_LARGE_BYTES = 8192  # of a result that leaves through shared memory
_ENOUGH_STAGES = 3
STORE_BYTES = 16 << 10
"""What the stages leave for a result to go out through, if they are still in use by then."""


@dataclass(eq=False)
class _Group:
    """Loads of one body that share a stage."""

    loads: list[Load]
    is_deep: bool
    """Whether it is in a mainloop, and so has several stages."""
    ring: Ring = field(init=False)

    @property
    def bytes(self) -> int:
        return sum(staging.slot_of(x).bytes for x in self.loads)


def assign_roles(program: Program) -> None:
    """Hand the loads that TMA can make to a producer, if the kernel has a mainloop for it."""
    obstacle = _obstacle(program)
    if not obstacle and program.options.producer is not False:
        _Roles(program).assign()
    if program.options.producer and not program.producer:
        loads = (f"{x.line}: {x.detail}" for x in program.choices if x.operation == "obstacle")
        obstacle = obstacle or next(loads, "no loop has loads that fit two stages")
        raise cute.TraceError(
            f"this kernel cannot have a producer warp: {obstacle}", "Leave `producer=` out."
        )


def _obstacle(program: Program) -> str | None:
    if not program.target.has("tma"):
        return f"{program.target.arch} has no TMA"
    if program.threads % WARPGROUP_SIZE or program.threads >= MAX_BLOCK_THREADS:
        return f"its block has {program.threads} threads, not 128 to 512"
    if program.is_mixed:
        return "it has thread-level code that writes, synchronises or depends on the block"
    return "it has one stage" if program.options.stages == 1 else None


class _Roles:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._places = Places(program.body)
        self._written = written_buffers(program.body)
        self._last_uses = {id(x): staging.LastUses(x) for x in bodies_in(program.body)}
        self._views: dict[Load, TensorView] = {}
        self._users = users(program.body)
        self._left: list[Load] = []
        """The operands in loops that threads have to fetch, and that need stages too."""
        extracts = (x for x in self._places.number if isinstance(x, Extract))
        self._sendable = {x for x in extracts if not self._is_in_innermost_loop(x)}
        """The producer may wait for these numbers. In a mainloop it could then not run ahead."""

    def _is_in_innermost_loop(self, statement: ir.Statement) -> bool:
        loops = self._places.loops(statement)
        return bool(loops) and not any(isinstance(x, LOOPS) for x in ir.walk(loops[-1].body))

    def assign(self) -> None:
        program = self._program
        loads = staging.loads_in(program.body)
        is_asked = program.options.producer
        wanted = [
            x
            for x in loads
            if x.result.shared or ((is_asked or self._feeds_mainloop(x)) and self._is_optional(x))
        ]
        needed = [*filter(self._can_fetch, wanted)]
        self._left = [
            x for x in wanted if x.result.shared and x not in needed and self._places.loops(x)
        ]
        # Threads that fetch one operand meet in each iteration, and then may as well fetch all.
        busy = [] if is_asked else [self._places.body[x] for x in self._left]
        needed = [x for x in needed if not any(self._places.body[x] is body for body in busy)]
        if not (any(map(self._places.loops, needed)) or len(needed) > 4):
            return
        beside = [x for x in loads if x not in needed and self._is_optional(x)]
        mainloops = [self._places.body[x] for x in needed if self._is_in_mainloop(x, needed)]
        inner = [x for x in beside if any(self._places.body[x] is body for body in mainloops)]
        outer = [x for x in beside if x not in inner and self._can_fetch(x)]
        outer = [x for x in outer if not any(self._places.body[x] is body for body in busy)]
        needed += filter(self._can_fetch, inner)
        for chosen, fewest in (
            ([*needed, *outer], _ENOUGH_STAGES),
            ([*needed, *(x for x in outer if x.result.bytes <= _SMALL_BYTES)], _ENOUGH_STAGES),
            (needed, MIN_STAGES),
        ):
            groups = self._grouped([x for x in loads if x in chosen])
            if self._share_out(groups, fewest):
                return self._rewrite(groups)
        program.blocks = 1

    def _feeds_mainloop(self, load: Load) -> bool:
        return bool(self._places.loops(load)) and staging.feeds_product(load, self._users)

    def _last_use(self, body: Body, tiles: Sequence[TileValue]) -> int:
        return self._last_uses[id(body)].position(tiles)

    def _is_optional(self, load: Load) -> bool:
        """Return whether a load for registers may run early, even in a call in place."""
        places = self._places
        earlier = (x for x in places.number if places.number[x] < places.number[load])
        if not staging.could_be_staged(load) or any(may_be_in_place(load, x) for x in earlier):
            return False
        return not any(rereads_in_place(load, loop) for loop in places.loops(load))

    def _can_fetch(self, load: Load) -> bool:
        """Return whether TMA can make a load, and one thread can work out when and from where."""
        view = staging.view_of(self._program, load, is_multicast=True)
        if view is None:
            return False
        self._views[load] = view
        is_independent = all(
            not isinstance(x, TileStatement) and not is_written(x, self._written)
            for x in needed_by(self._program.body, [load], self._sendable) - {load} - self._sendable
        )
        if not is_independent:
            name = self._program.kernel.name_of(load.access.engine.buffer)
            with at_line(load.line):
                cause = "its place depends on a tile of its loop, or on what the kernel writes"
                self._program.note("obstacle", f"no producer fetches `{name}`: {cause}")
        return is_independent

    def _is_in_mainloop(self, load: Load, loads: Sequence[Load]) -> bool:
        """Return whether a load's loop is one with no other loop of loads in it."""
        own = self._places.loops(load)
        deeper = (loops for x in loads if len(loops := self._places.loops(x)) > len(own))
        return not any(loops[: len(own)] == own for loops in deeper)

    def _grouped(self, loads: list[Load]) -> list[_Group]:
        """Group the loads that the same products are the first and the last to need."""
        groups: dict[object, _Group] = {}
        for load in loads:
            key = self._phase(load)
            if key in groups and self._fits_beside(load, groups[key].loads):
                groups[key].loads.append(load)
            else:
                groups[(*key, load) if key in groups else key] = _Group(
                    [load], self._is_in_mainloop(load, loads)
                )
        return sorted(groups.values(), key=lambda x: self._places.number[x.loads[-1]])

    def _phase(self, load: Load) -> tuple[object, ...]:
        """Return what is equal for the loads that may share a stage."""
        body = self._places.body[load]
        start = body.index(load)
        section = id(body), sum(ir.may_exit([x]) for x in body[:start])
        dots = [i for i, x in enumerate(body) if any(isinstance(y, Dot) for y in ir.walk([x]))]
        ends = (
            staging.wait_position(body, start, [load.result]),
            self._last_use(body, [load.result]),
        )
        first, last = (min(sum(i < end for i in dots), len(dots) - 1) for end in ends)
        if load.result.shared:
            return section, first, last
        # Threads read these tiles themselves, and so fence before they release them. Products'
        # stages stay apart from those, as their release is on the critical path.
        return section, None, last if load.result.bytes > _SMALL_BYTES else None

    def _fits_beside(self, load: Load, others: Sequence[Load]) -> bool:
        """Return whether all of these are issued before any has to be waited for."""
        body = self._places.body[load]
        loads = [load, *others]
        first = min(staging.wait_position(body, body.index(x), [x.result]) for x in loads)
        last = max(map(body.index, loads))
        between = body[first:last]
        if any(ir.may_exit([x]) or isinstance(x, Store) for x in between):
            return False
        if not self._sendable.isdisjoint(ir.walk(between)):  # which may need an earlier load
            return False
        # The producer would wait for a stage that consumers only release after these have come.
        fetched = [x for x in staging.loads_in(between) if x in self._views and x not in loads]
        return len(fetched) < 2 and all(x in between for x in fetched)

    def _span(self, group: _Group) -> tuple[int, int]:
        """Return when a group's stages are in use, as numbers of statements."""
        places = self._places
        first = group.loads[0]
        loops = places.loops(first)
        if group.is_deep and loops and loops[-1].label.name != "persistent":
            return places.number[loops[-1]], places.end(loops[-1])
        body = places.body[first]
        last = max(
            self._last_use(body, [x.result for x in group.loads]), body.index(group.loads[-1])
        )
        return places.number[first], places.end(body[last])

    def _give_rings(self, groups: list[_Group]) -> list[Ring]:
        """Give each group a ring, which those share that come one after another."""
        ends: dict[Ring, int] = {}
        rings: dict[object, list[Ring]] = {}
        for group in groups:
            slots = tuple(map(staging.slot_of, group.loads))
            multicast = [self._views[x].atom.multicast for x in group.loads]
            asked = max((x.staging.stages or 0 for x in group.loads if x.staging), default=0)
            start, end = self._span(group)
            alike = rings.setdefault((slots, tuple(multicast), asked, group.is_deep), [])
            if not any(ends[x] < start for x in alike):
                stages = asked or int(not group.is_deep)
                alike.append(Ring(slots, True, stages, multicast=multicast))
                ends[alike[-1]] = -1
            group.ring = next(x for x in alike if ends[x] < start)
            ends[group.ring] = end
        return list(ends)

    def _starting_rings(self, groups: list[_Group]) -> list[Ring]:
        """Return those of the tiles that a mainloop starts from, in a loop over such mainloops."""
        last = max(self._span(x)[0] for x in groups if x.is_deep)
        repeated = (x for x in groups if not x.is_deep and self._places.loops(x.loads[0]))
        rings = dict.fromkeys(x.ring for x in repeated if self._span(x)[0] < last)
        return [x for x in rings if x.stages == 1 and x.stage_bytes > _SMALL_BYTES]

    def _share_out(self, groups: list[_Group], fewest: int) -> bool:
        """Give the groups their stages. Return whether the mainloops get at least `fewest`."""
        program = self._program
        asked = program.options.stages
        rings = self._give_rings(groups)
        other_bytes = sum(x.stages * x.stage_bytes for x in rings)
        stores = (x for x in tile_statements(program.body) if isinstance(x, Store))
        if any(self._places.loops(x) and x.values[-1].bytes >= _LARGE_BYTES for x in stores):
            other_bytes += STORE_BYTES
        deep = [x for x in rings if not x.stages]
        stage_bytes = sum(x.stage_bytes for x in deep) + sum(x.result.bytes for x in self._left)
        stages, program.blocks = budget.choose_stages(program, True, stage_bytes, other_bytes)
        if stages < min(fewest, asked or fewest):
            return False
        # With a second stage, the next mainloop's start is fetched while this one still runs.
        starting = self._starting_rings(groups)
        doubled = other_bytes + sum(x.stage_bytes for x in starting)
        left = budget.stages_that_fit(program, stage_bytes, doubled, program.blocks)
        if starting and left >= (asked or MIN_STAGES):
            stages, other_bytes = min(stages, left), doubled
            for ring in starting:
                ring.stages = 2
        for ring in deep:
            ring.stages = stages
        return budget.stages_that_fit(program, stage_bytes, other_bytes) >= stages

    def _rewrite(self, groups: list[_Group]) -> None:
        program = self._program
        fetches = []
        for group in groups:
            last = group.loads[-1]
            body = self._places.body[last]
            group.ring.name = "_".join(
                dict.fromkeys(program.kernel.name_of(x.access.engine.buffer) for x in group.loads)
            )
            transfers = tuple(staging.transfer_of(x, self._views[x]) for x in group.loads)
            fetches.append(Fetch(group.ring, transfers, line=last.line))
            body.insert(body.index(last) + 1, fetches[-1])
        needed = needed_by(program.body, fetches, self._sendable)
        receives: dict[ir.Statement, Body] = {}
        for extract in self._places.number:
            if isinstance(extract, Extract) and extract in needed:
                body, mailbox = self._places.body[extract], len(receives)
                body.insert(
                    body.index(extract) + 1, Send(extract.result, mailbox, line=extract.line)
                )
                receives[extract] = [Receive(extract.result, mailbox, line=extract.line)]
        producer = expand(only(program.body, needed.__contains__), lambda x: receives.get(x, [x]))
        program.producer = Cloner().body(producer)
        for group, fetch in zip(groups, fetches, strict=True):
            body = self._places.body[group.loads[0]]
            start = body.index(group.loads[0])
            body[:] = [x for x in body if x is not fetch and x not in group.loads]
            self._consume(group, body, start)

    def _consume(self, group: _Group, body: Body, start: int) -> None:
        results = tuple(x.result for x in group.loads)
        line = group.loads[0].line
        first = staging.wait_position(body, start, results)
        stop = max(self._last_use(body, results) + 1, first)
        release = Release(group.ring, line=line)
        staging.before_exits(body[first:stop], [release])
        body.insert(stop, release)
        body.insert(first, Await(group.ring, results, line=line))
