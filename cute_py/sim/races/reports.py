"""The wording of races: both threads, the element, and the synchronisation that is missing."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from cute_py.errors import RaceError, SimulationError, SourceLine
from cute_py.sim.lanes import Coordinate, at, lowest_lane
from cute_py.sim.races.clocks import Row, SyncScope, VectorClock, WarpClock, common_scope
from cute_py.sim.races.events import NEVER, Atomicity, Event, Race, needed_rows, unordered_lanes

_WIDTH = 96
_USE_ATOMIC = (
    'use `cute.atomic(tensor, index).add(1)`, or for a tile `tile.store(..., atomic="add")`.'
)


class AtomicLog:
    """Each block's last atomics, to explain a race that a flag or counter was meant to prevent."""

    def __init__(self) -> None:
        self.reads: dict[Coordinate, SourceLine | None] = {}
        self.writes: dict[Coordinate, tuple[SourceLine | None, SyncScope | None]] = {}
        """The line, and the widest scope to which it releases, if any."""

    def note(
        self, clock: WarpClock, lanes: int, atomic: Atomicity, line: SourceLine | None
    ) -> None:
        if atomic.is_result_used:
            self.reads[clock.warp.block] = line
        if atomic.kind != "load":
            scopes = [min(x.scope, atomic.scope) for x in clock.memory_fences if x.lanes & lanes]
            if atomic.order in ("release", "acq_rel"):
                scopes.append(atomic.scope)
            self.writes[clock.warp.block] = line, max(scopes, default=None)


@dataclass
class RaceReport:
    """A race, with the clocks of the warps in the later thread's block."""

    race: Race
    clocks: list[WarpClock]
    atomics: AtomicLog
    is_shared: bool

    def error(self, element: str) -> SimulationError:
        earlier, earlier_lane, later, later_lane, _ = self.race
        other = _name(earlier)
        if earlier.epoch_of(earlier_lane) == NEVER:
            other = f"unfinished {other}"
        problem = f"this {_name(later)} of {element} races with the {other}{at(earlier.line)}"
        advice = [
            earlier.warp.describe(_name(earlier), earlier_lane, earlier.line),
            later.warp.describe(_name(later), later_lane, later.line),
            *(textwrap.fill(paragraph, _WIDTH) for paragraph in self._advice()),
        ]
        return later.warp.error(later.line, later_lane, problem, "\n".join(advice), RaceError)

    def _advice(self) -> list[str]:
        earlier, earlier_lane, later, later_lane, _ = self.race
        if earlier.atomicity and later.atomicity:
            return ["Give both atomics a `scope` that holds both threads."]
        fence = (
            f"Each thread that makes the {_name(earlier)} must call `fence_proxy_async` after it, "
            "and before the barrier or arrival that follows."
        )
        if self._is_ordered(Row.EXECUTED):
            if Row.RELEASED not in needed_rows(earlier, later) or self._is_ordered(Row.RELEASED):
                return [f"A proxy fence is missing. {fence}"]
            return [
                "Only a relaxed or remote arrival lies between them, which publishes no data. "
                "Use `sync_cluster`, or call `memory_fence` before arriving."
            ]
        if (elected := self._elected_lane()) is not None:
            return [
                f"Lane {elected} of warp {earlier.warp.index} has signalled since, but only for "
                f"itself and not for lane {earlier_lane}. Put `sync_warp` before its arrival or "
                "release."
            ]
        advice = self._ways_to_order()
        if earlier.operation is not None:
            is_own = (earlier.warp, earlier_lane) == (later.warp, later_lane)
            if is_own or earlier.timeline or (earlier.is_async_proxy and earlier.writes):
                advice = []  # the wait alone orders them
            advice.insert(0, earlier.operation.advice)
        if later.is_async_proxy and not earlier.is_async_proxy:
            advice.append(fence)
        if later.is_async_proxy and later.writes:
            advice.append(
                "Refill a stage only when all readers, in every block it reaches, released it."
            )
        if later.operation is not None and later.writes and not earlier.writes:
            advice.append(f"If the read is meant to see this copy: {later.operation.advice}")
        return advice

    def _is_ordered(self, row: Row) -> bool:
        earlier, earlier_lane, later, later_lane, _ = self.race
        unordered = unordered_lanes(earlier, later, self.clocks[later.warp.index], row)
        return unordered is None or not unordered[later_lane] >> earlier_lane & 1

    def _elected_lane(self) -> int | None:
        """Return another lane of the earlier warp, with which the later thread has synchronised."""
        earlier, earlier_lane, later, later_lane, _ = self.race
        is_near = self.is_shared or earlier.warp.block == later.warp.block
        if not is_near or earlier.timeline is not None or earlier.warp is later.warp:
            return None
        known = self.clocks[later.warp.index].known(1 << later_lane)
        lanes = known.covered_lanes(earlier.warp, earlier.epoch_of(earlier_lane))
        return lowest_lane(lanes) if lanes else None

    def _ways_to_order(self) -> list[str]:
        earlier, later = self.race.earlier, self.race.later
        is_plain = not any(event.atomicity or event.operation for event in (earlier, later))
        may_be_update = is_plain and earlier.writes != later.writes
        if may_be_update and later.writes and earlier.footprint == later.footprint:
            return [f"Both threads read and write this element. Leave it to one, or {_USE_ATOMIC}"]
        is_local = earlier.warp.block == later.warp.block
        advice = [self._missing_barrier()]
        if order := self._missing_atomic_order():
            return [*advice, order] if is_local or self.is_shared else [order]
        if may_be_update and is_local and earlier.line == later.line:
            advice.append(f"If both threads update this element, {_USE_ATOMIC}")
        return advice

    def _missing_barrier(self) -> str:
        a, b = self.race.earlier.warp, self.race.later.warp
        if a is b:
            advice = "The lanes of a warp need not run in step: put `sync_warp` between the two"
            if len(self.clocks) > 1:
                advice += ", or `sync_threads` if other warps do the same"
            return f"{advice}."
        if common_scope(a, b) == SyncScope.BLOCK:
            return "Put a barrier between the two: `sync_threads`, a named barrier or an mbarrier."
        if common_scope(a, b) == SyncScope.CLUSTER and self.is_shared:
            return "Put `sync_cluster` between the two, or have each block release the stage first."
        return (
            "Blocks run in no order. Give each its own elements, or use `cute.atomic`: for the "
            'data, or for a flag that one block sets with order="release" after `sync_threads`, '
            'and the other reads with order="acquire".'
        )

    def _missing_atomic_order(self) -> str | None:
        """Say what keeps the two blocks' last atomics from ordering the race."""
        earlier, earlier_lane, later, _, _ = self.race
        write = self.atomics.writes.get(earlier.warp.block)
        read = self.atomics.reads.get(later.warp.block)
        if write is None or read is None or earlier.atomicity or earlier.operation:
            return None
        needed = common_scope(earlier.warp, later.warp)
        scope = f'scope="{needed.name.lower()}"'

        def covers(known: VectorClock) -> int:
            return (
                known.covered_lanes(earlier.warp, earlier.epoch, Row.RELEASED) >> earlier_lane & 1
            )

        if any(covers(known) for clock in self.clocks for known in clock.unacquired.values()):
            return (
                f"An acquire is missing: the first access was released, but the atomic at {read} "
                f'is relaxed. Follow it with `memory_fence({scope})`, or give it order="acquire".'
            )
        if needed != SyncScope.BLOCK and any(covers(clock.known()) for clock in self.clocks):
            return (
                "Only another thread of this block has acquired it. Add `sync_threads` after that."
            )
        line, released = write
        meant = f"If the atomic at {line} is meant to order them,"
        if released is None:
            return (
                f"{meant} a release is missing. Have its own thread call `memory_fence({scope})` "
                'just before it, or give it order="release".'
            )
        if released < needed:
            return (
                f'{meant} its release is too narrow: scope="{released.name.lower()}" does not '
                f"hold both threads. The atomic, and a `memory_fence` before it, need {scope}."
            )
        return (
            f"{meant} do the first access, then `sync_threads`, then that thread's `memory_fence` "
            f"or release. The second access must follow an acquire of its value, with {scope}."
        )


def _name(event: Event) -> str:
    action = "write" if event.writes else "read"
    if event.operation is not None:
        return f"{event.operation.name}'s {action}"
    return f"atomic {event.atomicity.kind}" if event.atomicity else action
