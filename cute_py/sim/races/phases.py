"""What an mbarrier orders, and the rules for its first use and its reuse."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cute_py.errors import RaceError
from cute_py.sim.races import lifetime
from cute_py.sim.races.clocks import (
    CLUSTER,
    INIT_FENCED,
    PROXY_FENCED,
    RELEASED,
    Timeline,
    VectorClock,
    WarpClock,
    WarpId,
)
from cute_py.sim.races.events import Event
from cute_py.sim.races.reports import at, side

if TYPE_CHECKING:
    from cute_py.sim.machine.execution import Execution
    from cute_py.sim.machine.hierarchy import ThreadBlock

_LAPPED = (
    "A parity tells only neighbouring phases apart, so no phase may end before every waiter has "
    "passed the one before. Check that `init` counts all threads that arrive, that those first "
    "wait for the waiters on a second barrier, and the parities of both waits."
)


class LaneEvent(NamedTuple):
    """One lane's use of a barrier."""

    call: Execution
    lane: int
    time: int

    @classmethod
    def now(cls, call: Execution, lane: int) -> LaneEvent:
        """Return the use that `lane` is making."""
        return cls(call, lane, _clock(call).time)

    @property
    def actor(self) -> WarpId:
        """The lane's warp."""
        return _clock(self.call).actor

    def paragraph(self, what: str) -> str:
        """Name it in a report."""
        return side(what, self.actor, self.lane, self.call.site.line)

    def error(self, problem: str, *advice: str) -> Exception:
        """Return a report at this use."""
        return self.call.error(problem, "\n".join(advice), RaceError, self.lane)


class _LastWait:
    """A warp's last wait on any mbarrier, and whether it had already waited for that phase."""

    use: LaneEvent | None = None
    is_repeated = False


class _Arrival(NamedTuple):
    """An arrival of some `threads` at once, and the `_LastWait` before it."""

    use: LaneEvent
    threads: int
    wait: LaneEvent | None
    is_wait_repeated: bool


def _clock(call: Execution) -> WarpClock:
    assert call.warp.clock is not None
    return call.warp.clock


class MbarrierChecks:
    """The detector's view of one mbarrier. Its `signal` counts the phases that have ended."""

    def __init__(
        self, name: str, block: ThreadBlock, signal: Timeline, init: LaneEvent, arrivals: int
    ) -> None:
        self._name, self._block, self._signal, self._init = name, block, signal, init
        self._arrivals = arrivals
        self._last_arrival: _Arrival | None = None
        self._closing_arrival: _Arrival | None = None
        """The last of the last phase to end."""
        self._ended = 0
        self._gathered = _clock(init.call).known(1 << init.lane).without_data()
        self._published: VectorClock | None = None
        self._waits: dict[WarpId, LaneEvent] = {}
        """Those that the last phase to end has let pass."""
        self._visitors: dict[tuple[WarpId, int], tuple[LaneEvent, int]] = {}
        """Each peer thread's last arrival, and the phase that it counted in."""
        self._copy: LaneEvent | None = None
        self._ended_with_copies = self._ends_with_copies = 0
        self._cleared: set[tuple[WarpId, int, bool]] = set()

    def check_initialised(self, call: Execution, lane: int, is_copy: bool) -> None:
        """Refuse a use that is not ordered after the `init`."""
        clock, init = _clock(call), self._init
        if (clock.actor, lane, is_copy) in self._cleared:
            return

        def follows(row: int) -> bool:
            return clock.follows(lane, init.actor, init.lane, init.time, row)

        if follows(INIT_FENCED) or (follows(RELEASED) and (not is_copy or follows(PROXY_FENCED))):
            self._cleared.add((clock.actor, lane, is_copy))
            return
        use = LaneEvent.now(call, lane)
        barrier = "sync_threads" if call.warp.block is self._block else "sync_cluster"
        raise use.error(
            f"this use of {self._name} races with its `init`{at(init.call.site.line)}",
            init.paragraph("init"),
            use.paragraph("use"),
            f"Follow the `init` with `fence_mbarrier_init` in that thread, and then `{barrier}`.",
        )

    def arrive(self, call: Execution, lane: int, lanes: int) -> None:
        """Take what `lanes` release. Arrivals from another block bring no data."""
        clock, use, wait = _clock(call), LaneEvent.now(call, lane), call.warp.state(_LastWait)
        self._last_arrival = _Arrival(use, lanes.bit_count(), wait.use, wait.is_repeated)
        if call.warp.block is self._block:
            released = clock.release(lanes)
        else:
            lifetime.visit(self._block, call.warp, lane, call.site.line)
            self._visitors[clock.actor, lane] = use, self._ended
            released = clock.release_relaxed(lanes, CLUSTER)
        if released.count(self._signal) < self._ended_with_copies:
            raise use.error(
                f"this may arrive on {self._name} while phase {self._ended_with_copies - 1} "
                "still waits for its bytes, which would be one arrival too many",
                "Check the stage. Arrive only after a wait for that phase, here or in a thread "
                "that this one has since waited for.",
            )
        self._gathered = self._gathered.join(released)

    def issue(self, call: Execution, lane: int) -> tuple[LaneEvent, VectorClock]:
        """Return what `land` needs to know about a copy that `lane` issues now."""
        return LaneEvent.now(call, lane), _clock(call).release(1 << lane).without_data()

    def land(self, use: LaneEvent, known: VectorClock, events: list[Event]) -> None:
        """Make a copy's `events` part of the current phase."""
        if known.count(self._signal) < self._ended_with_copies:
            raise self._stray_copy(use, self._ended_with_copies - 1)
        for event in events:
            event.end_at_signal(self._signal, self._ended + 1)
        self._gathered = self._gathered.join(known)
        self._copy, self._ends_with_copies = use, self._ended + 1

    def _stray_copy(self, use: LaneEvent, phase: int) -> Exception:
        """Return the report of a copy that may or may not count in `phase`."""
        return use.error(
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
            if not self._gathered.lanes(wait.actor, wait.time):
                raise self._lapped(wait, self._ended, self._ended - 1)
        self._waits.clear()
        self._ended += 1
        self._ended_with_copies = self._ends_with_copies
        self._published = self._gathered = self._gathered.with_signal(self._signal, self._ended)

    def begin_wait(self, call: Execution, lane: int, ended: int) -> None:
        """Refuse to wait for `ended` phases if two fewer could have let the lane pass."""
        known = _clock(call).known(1 << lane).count(self._signal)
        if ended - known >= 2:
            raise self._lapped(LaneEvent.now(call, lane), self._ended - 1, known)

    def _lapped(self, wait: LaneEvent, phase: int, known: int) -> Exception:
        """Return the report that `phase` can end while `wait` knows of just `known` that have."""
        problem = (
            f"{self._name} can reach phase {phase + 1} while the wait{at(wait.call.site.line)} "
            f"takes it to be in phase {known}"
        )
        count = f"{self._arrivals} arrival{'s' * (self._arrivals > 1)}"
        parties = [self._init.paragraph(f"init for {count}"), wait.paragraph("wait")]
        if (arrival := self._closing_arrival) is None:
            return wait.error(problem, *parties, _LAPPED)
        parties.append(arrival.use.paragraph(f"last arrival of phase {phase}"))
        if arrival.threads > self._arrivals:
            return arrival.use.error(
                f"{arrival.threads} threads arrive here, but a phase has {count}, so {problem}",
                *parties,
                "Give `init` the number of threads that arrive, or let fewer arrive.",
            )
        if arrival.wait and arrival.is_wait_repeated:
            return arrival.wait.error(
                f"this waits again for a phase that it has seen end, so {problem}",
                *parties,
                "Flip the parity each time that a barrier is reused.",
            )
        unpaced = ["That arrival follows no wait on any mbarrier."] * (arrival.wait is None)
        return wait.error(problem, *parties, *unpaced, _LAPPED)

    def end_wait(self, call: Execution, lane: int, lanes: int, ended: int) -> None:
        """Let `lanes`, which waited for `ended` phases, learn what those published."""
        if ended < self._ended:
            self.begin_wait(call, lane, self._ended)
        clock = _clock(call)
        clock.acquire(lanes, self._published)
        last, before = call.warp.state(_LastWait), self._waits.get(clock.actor)
        last.is_repeated = before is not None and before.lane == lane
        last.use = self._waits[clock.actor] = LaneEvent.now(call, lane)

    def check_exit(self, in_flight: LaneEvent | None) -> None:
        """Refuse the block's exit unless it has seen the last copy and peers' arrivals land."""
        copy = in_flight or self._copy
        if copy is None and not self._visitors:
            return
        known = lifetime.knowledge_at_exit(self._block)
        ended = known.count(self._signal)
        if copy is not None and (in_flight or ended < self._ends_with_copies):
            raise copy.error(
                f"block {self._block.index} can exit while this copy into it is in flight",
                f"Have one of its threads wait on {self._name} for every copy, "
                "in a phase that expects its bytes.",
            )
        for use, phase in self._visitors.values():
            # A later arrival on another barrier proves nothing: being relaxed, it may overtake.
            if ended <= phase and not known.lanes(use.actor, use.time, RELEASED) >> use.lane & 1:
                raise use.error(
                    f"this may reach {self._name} of block {self._block.index} after its exit",
                    use.paragraph("arrival"),
                    lifetime.KEEP_ALIVE,
                )
