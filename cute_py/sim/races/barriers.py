"""Races in synchronisation itself: with a block's start or exit, or between a barrier's phases."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from cute_py.sim.lanes import WarpId, at
from cute_py.sim.races.clocks import LaneEvent, Row, SyncScope, Timeline, VectorClock, WarpClock
from cute_py.sim.races.events import Event

KEEP_ALIVE = (
    "Keep each block alive while others address it: end with `sync_cluster`, or have it wait "
    "for every arrival that it is sent."
)
_PHASE_OVERRUN = (
    "A parity tells only neighbouring phases apart, so no phase may end before every waiter has "
    "passed the one before. Check that `init` counts all threads that arrive, that those first "
    "wait for the waiters on a second barrier, and the parities of both waits."
)


class BlockLifetime:
    """A block's shared memory exists only from its start to its exit, which peers must respect."""

    def __init__(self, clocks: list[WarpClock]) -> None:
        self.clocks = clocks
        self.index = clocks[0].warp.block
        self._peer_accesses: dict[tuple[WarpId, int], LaneEvent] = {}  # each thread's last

    def note_peer_access(self, access: LaneEvent) -> None:
        """Refuse an access from another block that does not follow this block's start."""
        if (access.warp, access.lane) not in self._peer_accesses:
            known = access.clock.known(1 << access.lane)
            if not any(known.covered_lanes(clock.warp, 1) for clock in self.clocks):
                raise access.race(
                    f"this addresses block {self.index}, which may not have started",
                    "Call `sync_cluster` before the first access to another block.",
                )
        self._peer_accesses[access.warp, access.lane] = access

    def clock_at_exit(self) -> VectorClock:
        return functools.reduce(VectorClock.join, (clock.release() for clock in self.clocks))

    def check_exit(self) -> None:
        """Refuse an exit that does not follow all that peers did in the block."""
        known = self.clock_at_exit() if self._peer_accesses else None
        for access in self._peer_accesses.values():
            if known and not known.covers(access):
                problem = f"this may reach the shared memory of block {self.index} after its exit"
                raise access.race(problem, access.describe("access"), KEEP_ALIVE)


class NamedBarrierChecks:
    """Which warps join which round of a named barrier must not depend on timing."""

    def __init__(self) -> None:
        self._previous: dict[WarpId, LaneEvent] = {}  # each warp's last arrival in that round
        self._current: dict[WarpId, LaneEvent] = {}
        self._has_waited: dict[WarpId, bool] = {}  # whether its last arrival was a wait too
        self._threads = 0

    def arrive(self, arrival: LaneEvent, number: int, waits: bool) -> None:
        """Refuse an arrival that could have come before the previous round was complete."""
        if arrival.warp not in self._previous or not self._has_waited[arrival.warp]:
            known = arrival.clock.known()
            for warp, other in self._previous.items():
                if warp is not arrival.warp and not known.covered_lanes(warp, other.epoch):
                    raise arrival.race(
                        f"this arrival at barrier {number} races with the one{at(other.line)}, so "
                        f"either may count among the {self._threads} threads of the earlier round",
                        other.describe("arrival"),
                        arrival.describe("arrival"),
                        "Count every warp that takes part. Arrive again only when the last round "
                        "is known to be over: after waiting in it, or on a second barrier for a "
                        "warp that did.",
                    )
        self._current[arrival.warp] = arrival
        self._has_waited[arrival.warp] = waits

    def end_round(self, threads: int) -> None:
        self._previous, self._current = self._current, {}
        self._threads = threads


class _Arrival(NamedTuple):
    """An arrival of some `threads` at once, and their warp's last wait before it."""

    event: LaneEvent
    threads: int
    wait: LaneEvent | None
    is_wait_repeated: bool


@dataclass
class MbarrierChecks:
    """What an mbarrier orders, and the rules for its use. Its timeline counts its ended phases."""

    _name: str
    _block: BlockLifetime
    _timeline: Timeline
    _init: LaneEvent
    _arrivals: int

    def __post_init__(self) -> None:
        self._follow_init: set[tuple[WarpId, int, bool]] = set()  # a cache
        self._ended = 0
        self._gathered = self._init.clock.known(1 << self._init.lane).relaxed()
        self._published: VectorClock | None = None
        self._last_arrival: _Arrival | None = None
        self._closing_arrival: _Arrival | None = None  # the last arrival of the previous phase
        self._waits: dict[WarpId, LaneEvent] = {}  # those that the previous phase let pass
        self._remote_arrivals: dict[tuple[WarpId, int], tuple[LaneEvent, int]] = {}
        """Each peer thread's last arrival, and the phase that it counted in."""
        self._last_copy: LaneEvent | None = None
        self._last_copy_end = 0  # the count at which that copy completes
        self._completed_copy_end = 0  # the same, for the last copy whose phase has ended

    def check_initialised(self, use: LaneEvent, is_copy: bool) -> None:
        """Refuse a use that is not ordered after the `init`."""
        if (use.warp, use.lane, is_copy) in self._follow_init:
            return
        init = self._init
        rows = (Row.RELEASED, Row.PROXY_FENCED) if is_copy else (Row.RELEASED,)
        if not use.follows(init, Row.INIT_FENCED) and not all(
            use.follows(init, row) for row in rows
        ):
            sync = "sync_threads" if use.warp.block == self._block.index else "sync_cluster"
            raise use.race(
                f"this use of {self._name} races with its `init`{at(init.line)}",
                init.describe("init"),
                use.describe("use"),
                f"Follow the `init` with `fence_mbarrier_init` in that thread, and then `{sync}`.",
            )
        self._follow_init.add((use.warp, use.lane, is_copy))

    def arrive(self, arrival: LaneEvent, lanes: int) -> None:
        """Take what `lanes` release. Arrivals from another block bring no data."""
        clock = arrival.clock
        self._last_arrival = _Arrival(
            arrival, lanes.bit_count(), clock.last_wait, clock.is_last_wait_repeated
        )
        if arrival.warp.block == self._block.index:
            released = clock.release(lanes)
        else:
            self._block.note_peer_access(arrival)
            self._remote_arrivals[arrival.warp, arrival.lane] = arrival, self._ended
            released = clock.release_relaxed(lanes, SyncScope.CLUSTER)
        if released.count(self._timeline) < self._completed_copy_end:
            raise arrival.race(
                f"this may arrive on {self._name} while phase {self._completed_copy_end - 1} "
                "still waits for its bytes, which would be one arrival too many",
                "Check the stage. Arrive only after a wait for that phase, here or in a thread "
                "that this one has since waited for.",
            )
        self._gathered = self._gathered.join(released)

    def land(self, issue: LaneEvent, released: VectorClock, events: list[Event]) -> None:
        """Make a copy's `events`, and what its `issue` released, part of the current phase."""
        if released.count(self._timeline) < self._completed_copy_end:
            raise self._stray_copy(issue, self._completed_copy_end - 1)
        self._last_copy = issue
        self._last_copy_end = self._ended + 1
        for event in events:
            event.complete_at(self._timeline, self._last_copy_end)
        self._gathered = self._gathered.join(released)

    def _stray_copy(self, issue: LaneEvent, phase: int) -> Exception:
        """Return the report of a copy that may or may not count in `phase`."""
        return issue.race(
            f"phase {phase} of {self._name} can end while this copy is in flight",
            "The phase expects too few bytes or arrivals. Or the copy belongs to the next phase, "
            "and must not be issued until a wait for this one has passed.",
        )

    def end_phase(self, in_flight: LaneEvent | None) -> None:
        """Publish what has been gathered, having checked that no copy or waiter is left behind."""
        if in_flight is not None:
            raise self._stray_copy(in_flight, self._ended)
        self._closing_arrival = self._last_arrival
        for wait in self._waits.values():
            if not self._gathered.covered_lanes(wait.warp, wait.epoch):
                raise self._overrun(wait, self._ended, self._ended - 1)
        self._waits.clear()
        self._ended += 1
        self._completed_copy_end = self._last_copy_end
        self._published = self._gathered = self._gathered.with_count(self._timeline, self._ended)

    def begin_wait(self, wait: LaneEvent, phases: int) -> None:
        """Refuse to wait for the end of `phases` if two fewer could have let the lane pass."""
        known = wait.clock.known(1 << wait.lane).count(self._timeline)
        if phases - known >= 2:
            raise self._overrun(wait, self._ended - 1, known)

    def _overrun(self, wait: LaneEvent, phase: int, known: int) -> Exception:
        """Return the report that `phase` can end while `wait` has seen only `known` phases end."""
        problem = (
            f"{self._name} can reach phase {phase + 1} while the wait{at(wait.line)} "
            f"takes it to be in phase {known}"
        )
        count = "1 arrival" if self._arrivals == 1 else f"{self._arrivals} arrivals"
        parties = [self._init.describe(f"init for {count}"), wait.describe("wait")]
        if (arrival := self._closing_arrival) is None:
            return wait.race(problem, *parties, _PHASE_OVERRUN)
        parties.append(arrival.event.describe(f"last arrival of phase {phase}"))
        if arrival.threads > self._arrivals:
            return arrival.event.race(
                f"{arrival.threads} threads arrive here, but a phase has {count}, so {problem}",
                *parties,
                "Give `init` the number of threads that arrive, or let fewer arrive.",
            )
        if arrival.wait is None:
            parties.append("That arrival follows no wait on any mbarrier.")
        elif arrival.is_wait_repeated:
            return arrival.wait.race(
                f"this waits again for a phase that it has seen end, so {problem}",
                *parties,
                "Flip the parity each time that a barrier is reused.",
            )
        return wait.race(problem, *parties, _PHASE_OVERRUN)

    def end_wait(self, wait: LaneEvent, lanes: int, phases: int) -> None:
        """Let `lanes`, which waited for the end of `phases`, acquire what those published."""
        if phases < self._ended:
            self.begin_wait(wait, self._ended)
        wait.clock.acquire(lanes, self._published)
        before = self._waits.get(wait.warp)
        wait.clock.is_last_wait_repeated = before is not None and before.lane == wait.lane
        wait.clock.last_wait = self._waits[wait.warp] = wait

    def check_exit(self, in_flight: LaneEvent | None) -> None:
        """Refuse the block's exit unless it has seen the last copy and peers' arrivals land."""
        copy = in_flight or self._last_copy
        if copy is None and not self._remote_arrivals:
            return
        known = self._block.clock_at_exit()
        ended = known.count(self._timeline)
        if copy is not None and (in_flight or ended < self._last_copy_end):
            raise copy.race(
                f"block {self._block.index} can exit while this copy into it is in flight",
                f"Have one of its threads wait on {self._name} for every copy, "
                "in a phase that expects its bytes.",
            )
        for arrival, phase in self._remote_arrivals.values():
            # A later arrival on another barrier proves nothing: being relaxed, it may overtake.
            if ended <= phase and not known.covers(arrival, Row.RELEASED):
                problem = f"this may reach {self._name} of block {self._block.index} after its exit"
                raise arrival.race(problem, arrival.describe("arrival"), KEEP_ALIVE)
