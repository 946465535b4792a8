"""Accesses as the race detector records them, and the test of whether two of them race."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cute_py.errors import SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.sim.lanes import ALL_BITS, LANES, WarpId, from_bits, lowest_lane
from cute_py.sim.races.clocks import Row, SyncScope, Timeline, WarpClock, common_scope

NEVER = np.iinfo(np.int32).max
"""The epoch of an asynchronous access that nothing has waited for."""
_LANE_BITS = 1 << LANES


class Atomicity(NamedTuple):
    """What makes an access atomic: it races with no other such access within both scopes."""

    kind: str  # load, store or update
    order: str  # relaxed, acquire, release or acq_rel
    scope: SyncScope
    is_result_used: bool = False


class AsyncOperation(NamedTuple):
    """A kind of asynchronous access, and the advice on how to wait for it."""

    name: str
    advice: str
    needs_proxy_fence: bool = False
    """Whether it is in the async proxy, as TMA and wgmma are in shared memory."""


@dataclass(eq=False, slots=True)
class Event:
    """One warp's access to cells of `size` bytes."""

    warp: WarpId
    line: SourceLine | None
    cells: np.ndarray
    size: int
    lanes: np.ndarray | int
    writes: bool
    stored: np.ndarray | None  # the bytes, if it is a plain store
    atomicity: Atomicity | None
    operation: AsyncOperation | None
    epoch: Any
    """When it completes: its warp's epoch, an array of one for each lane, or `timeline`'s count."""
    timeline: Timeline | None = None
    _bits: int = 0
    _footprint: tuple[object, ...] | None = None

    def complete_at(self, timeline: Timeline, count: int) -> None:
        """Note that it is complete for whoever knows that `timeline` has reached `count`."""
        self.timeline = timeline
        self.epoch = count

    def epoch_of(self, lane: int) -> int:
        return self.epoch if isinstance(self.epoch, int) else int(self.epoch[lane])

    @property
    def bits(self) -> int:
        """The lanes that take part."""
        if not self._bits:
            self._bits = int(np.bitwise_or.reduce(_LANE_BITS[self.lanes], axis=None))
        return self._bits

    @property
    def footprint(self) -> tuple[object, ...]:
        """A key that is equal if the same threads touch the same bytes."""
        if self._footprint is None:
            lanes = np.asarray(self.lanes).tobytes()
            self._footprint = (self.warp, self.size, self.cells.tobytes(), lanes)
        return self._footprint

    @property
    def is_async_proxy(self) -> bool:
        return self.operation is not None and self.operation.needs_proxy_fence

    def units(self, grain: int) -> np.ndarray:
        """Return its cells, cut into units of `grain` bytes."""
        parts = self.size // grain
        if parts == 1:
            return self.cells
        return np.ravel(self.cells[:, None] * parts + np.arange(parts))

    def owners(self, grain: int) -> np.ndarray:
        """Return the lane behind each of the `units`."""
        if isinstance(self.lanes, int):
            return np.full(len(self.cells) * (self.size // grain), self.lanes)
        return self.lanes if self.size == grain else self.lanes.repeat(self.size // grain)


Events = tuple[Event, ...]


class Race(NamedTuple):
    """A byte that two events touch, with nothing to order them."""

    earlier: Event
    earlier_lane: int
    later: Event
    later_lane: int
    byte: int  # among all those of the later event


def _are_mutually_atomic(a: Event, b: Event) -> bool:
    """Return whether both are atomic, each in a scope that holds the other's thread."""
    if a.atomicity is None or b.atomicity is None:
        return False
    return min(a.atomicity.scope, b.atomicity.scope) >= common_scope(a.warp, b.warp)


def needed_rows(earlier: Event, later: Event) -> tuple[Row, ...]:
    """Return the rows of the later thread's vector clock that must cover the earlier event."""
    passes_data = earlier.writes and not (later.writes and later.is_async_proxy)
    if later.is_async_proxy and not earlier.is_async_proxy:
        return (Row.PROXY_FENCED, Row.RELEASED) if passes_data else (Row.PROXY_FENCED,)
    return (Row.RELEASED,) if passes_data else (Row.EXECUTED,)


def unordered_lanes(earlier: Event, later: Event, clock: WarpClock, row: Row) -> np.ndarray | None:
    """Return, for each lane of `later`, the lanes of `earlier` that it does not follow, if any."""
    unordered = None
    for group, known in clock.groups:
        if group != ALL_BITS and not group & later.bits:
            continue
        if earlier.timeline is not None:
            missing = 0 if known.count(earlier.timeline, row) >= earlier.epoch else ALL_BITS
        else:
            missing = ALL_BITS & ~known.covered_lanes(earlier.warp, earlier.epoch, row)
        if missing and missing & earlier.bits:
            unordered = np.zeros(WARP_SIZE, np.int64) if unordered is None else unordered
            unordered[from_bits(group)] = missing
    if unordered is not None and earlier.timeline is None and earlier.warp is clock.warp:
        unordered &= ~(_LANE_BITS & clock.own_lanes(earlier.epoch, row))
    return unordered


def _is_private_repeat(earlier: Event, later: Event) -> bool:
    """Return whether each lane just comes back to cells that no other lane touches."""
    return (
        earlier.warp is later.warp
        and earlier.operation is later.operation is None
        and earlier.footprint == later.footprint
        and len(set(later.cells.tolist())) == len(later.cells)
    )


def _find_race(earlier: Event, later: Event, unordered: np.ndarray) -> tuple[Race | None, bool]:
    """Compare two events byte by byte and lane by lane.

    Also return whether they have unordered stores of equal bytes, which are a benign race.
    """
    grain = min(earlier.size, later.size)
    old, new = earlier.units(grain), later.units(grain)
    order = old.argsort(kind="stable")
    old = old[order]
    starts = np.flatnonzero(np.concatenate(([True], old[1:] != old[:-1])))
    units = old[starts]
    old_lanes = np.bitwise_or.reduceat(_LANE_BITS[earlier.owners(grain)[order]], starts)
    places = np.minimum(units.searchsorted(new), len(units) - 1)
    new_lanes = later.owners(grain)
    conflicts = np.where(units[places] == new, old_lanes[places] & unordered[new_lanes], 0)
    faults = np.flatnonzero(conflicts)
    if not len(faults):
        return None, False
    if earlier.stored is not None and later.stored is not None:
        before = earlier.stored.reshape(-1, grain)[order[starts[places[faults]]]]
        faults = faults[(before != later.stored.reshape(-1, grain)[faults]).any(axis=1)]
        if not len(faults):
            return None, True
    fault = int(faults[0])
    earlier_lane = lowest_lane(int(conflicts[fault]))
    return Race(earlier, earlier_lane, later, int(new_lanes[fault]), fault * grain), False


@dataclass(slots=True)
class RaceCheck:
    """Compares a new event with earlier ones, once each."""

    event: Event
    clock: WarpClock
    report: Callable[[Race], Exception]
    _is_equal_store: dict[Event, bool] = field(default_factory=dict)

    def against(self, events: Events) -> bool:
        """Raise for a race. Return whether one of `events` is an unordered, equal store."""
        has_equal_store = False
        for earlier in events:
            is_equal = self._is_equal_store.get(earlier)
            if is_equal is None:
                is_equal = self._is_equal_store[earlier] = self._compare(earlier)
            has_equal_store |= is_equal
        return has_equal_store

    def unobserved(self, atomics: Events) -> Events:
        """Drop the atomic writes whose value was read before the new, plain access.

        PTX orders those before it, even if all are relaxed. A read is held to a fence all the same,
        since it is more often a count taken too soon, by a thread that came last by luck.
        """
        if self.event.writes or self.clock.memory_fences:
            for place in reversed(range(len(atomics))):
                read = atomics[place]
                if read.atomicity and read.atomicity.is_result_used and self._follows(read):
                    kept = (x for x in atomics[:place] if not _is_observed_by(x, read))
                    return (*kept, *atomics[place:])
        return atomics

    def _follows(self, earlier: Event) -> bool:
        unordered = unordered_lanes(earlier, self.event, self.clock, Row.EXECUTED)
        return unordered is None or _find_race(earlier, self.event, unordered)[0] is None

    def _compare(self, earlier: Event) -> bool:
        later = self.event
        if not (earlier.writes or later.writes) or _are_mutually_atomic(earlier, later):
            return False
        if _is_private_repeat(earlier, later):
            return False
        is_equal_store = False
        for row in needed_rows(earlier, later):
            unordered = unordered_lanes(earlier, later, self.clock, row)
            if unordered is not None:
                race, is_equal_store = _find_race(earlier, later, unordered)
                if race is not None:
                    raise self.report(race)
        return is_equal_store


def _is_observed_by(earlier: Event, read: Event) -> bool:
    """Return whether an atomic `read` has surely seen `earlier`, which was recorded before it."""
    return earlier.writes and earlier.operation is None and _are_mutually_atomic(earlier, read)
