"""Accesses as the detector remembers them, and the test of whether two of them race."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cute_py.hardware import WARP_SIZE
from cute_py.sim.lanes import LANES, Array, Mask
from cute_py.sim.races.clocks import (
    EVERY_LANE,
    EXECUTED,
    NEVER,
    PROXY_FENCED,
    RELEASED,
    SCOPES,
    Timeline,
    WarpClock,
    as_flags,
)

if TYPE_CHECKING:
    from cute_py.sim.machine.memory import Access

_LANE_BITS = 1 << LANES


class AsyncOperation(NamedTuple):
    """A kind of asynchronous access."""

    name: str
    advice: str
    """How a thread learns that it is over."""
    needs_proxy_fence: bool = False
    """Whether it bypasses the order of ordinary accesses, as TMA and wgmma do in shared memory."""


class Event:
    """One warp's access. It is over at `time`: its own warp's, or else a count of `signal`."""

    __slots__ = (
        *("_bits", "_footprint", "actor", "atomicity", "cells", "data", "lanes", "line"),
        *("operation", "signal", "size", "time", "writes"),
    )

    def __init__(
        self,
        access: Access,
        cells: Array,
        clock: WarpClock,
        writes: bool,
        data: Array | None,
        operation: AsyncOperation | None,
    ) -> None:
        self.actor, self.line, self.atomicity = clock.actor, access.line, access.atomicity
        self.cells, self.size, self.lanes = cells, access.size, access.lanes
        self.writes, self.operation = writes, operation
        self.data = data
        """What a plain store wrote."""
        self.time: Any = clock.time if operation is None else np.full(WARP_SIZE, NEVER)
        self.signal: Timeline | None = None
        self._bits = 0
        self._footprint: tuple[Any, ...] | None = None

    def end_at_wait(self, clock: WarpClock | None, mask: Mask) -> None:
        """Note that the issuing lanes of `mask` have waited for their part."""
        if clock is not None:
            self.time[mask] = clock.time

    def end_at_signal(self, signal: Timeline, count: int) -> None:
        """Note that it is over for whoever knows that `signal` has reached `count`."""
        self.signal, self.time = signal, count

    @property
    def bits(self) -> int:
        """The lanes that take part."""
        if not self._bits:
            self._bits = int(np.bitwise_or.reduce(_LANE_BITS[self.lanes], axis=None))
        return self._bits

    @property
    def footprint(self) -> tuple[Any, ...]:
        """What is equal if the same threads touch the same bytes."""
        if self._footprint is None:
            lanes = np.asarray(self.lanes).tobytes()
            self._footprint = (self.actor, self.size, self.cells.tobytes(), lanes)
        return self._footprint

    @property
    def bypasses(self) -> bool:
        """Whether it takes a proxy fence to order an ordinary access before this one."""
        return self.operation is not None and self.operation.needs_proxy_fence

    def units(self, grain: int) -> Array:
        """Return its cells, cut into units of `grain` bytes."""
        parts = self.size // grain
        if parts == 1:
            return self.cells
        return (self.cells[:, None] * parts + np.arange(parts)).reshape(-1)

    def owners(self, grain: int) -> Array:
        """Return the lane behind each of the `units`."""
        if isinstance(self.lanes, int):
            return np.full(len(self.cells) * (self.size // grain), self.lanes)
        return self.lanes if self.size == grain else self.lanes.repeat(self.size // grain)


class Race(NamedTuple):
    """A byte that two events touch, with nothing to order them."""

    earlier: Event
    earlier_lane: int
    later: Event
    later_lane: int
    byte: int
    """Counted from the start of the later event's cell number `which`."""
    which: int


def are_atomic_together(a: Event, b: Event) -> bool:
    """Return whether both are atomic, each in a scope that holds the other."""
    if a.atomicity is None or b.atomicity is None:
        return False
    return min(SCOPES[a.atomicity.scope], SCOPES[b.atomicity.scope]) >= a.actor.reach(b.actor)


def needed_rows(earlier: Event, later: Event) -> tuple[int, ...]:
    """Return what the later event's thread must know about the earlier one."""
    passes_data = earlier.writes and not (later.writes and later.bypasses)
    if later.bypasses and not earlier.bypasses:
        return (PROXY_FENCED, RELEASED) if passes_data else (PROXY_FENCED,)
    return (RELEASED,) if passes_data else (EXECUTED,)


def unknown_lanes(earlier: Event, later: Event, clock: WarpClock, row: int) -> Array | None:
    """Return, for each lane of `later`, the lanes of `earlier` that it does not follow, if any."""
    unknown = None
    for group, view in clock.views:
        if group != EVERY_LANE and not group & later.bits:
            continue
        if earlier.signal is not None:
            missing = 0 if view.count(earlier.signal, row) >= earlier.time else EVERY_LANE
        else:
            missing = EVERY_LANE & ~view.lanes(earlier.actor, earlier.time, row)
        if missing and missing & earlier.bits:
            unknown = np.zeros(WARP_SIZE, np.int64) if unknown is None else unknown
            unknown[as_flags(group)] = missing
    if unknown is not None and earlier.signal is None and earlier.actor is clock.actor:
        unknown &= ~(_LANE_BITS & clock.own_lanes(earlier.time, row))
    return unknown


def repeats_privately(earlier: Event, later: Event) -> bool:
    """Return whether each lane just comes back to cells that no other lane touches."""
    return (
        earlier.actor is later.actor
        and earlier.operation is later.operation is None
        and earlier.footprint == later.footprint
        and len(set(later.cells.tolist())) == len(later.cells)
    )


def find_race(earlier: Event, later: Event, unknown: Array) -> tuple[Race | None, bool]:
    """Compare two events byte by byte and lane by lane.

    Also return whether they have unordered stores of equal bytes, which are no race.
    """
    grain = min(earlier.size, later.size)
    old, new = earlier.units(grain), later.units(grain)
    order = old.argsort(kind="stable")
    old, old_lanes = old[order], earlier.owners(grain)[order]
    starts = np.flatnonzero(np.concatenate(([True], old[1:] != old[:-1])))
    units, holders = old[starts], np.bitwise_or.reduceat(_LANE_BITS[old_lanes], starts)
    places = np.minimum(units.searchsorted(new), len(units) - 1)
    new_lanes = later.owners(grain)
    rivals = holders[places] & unknown[new_lanes] * (units[places] == new)
    faults = np.flatnonzero(rivals)
    if not len(faults):
        return None, False
    if earlier.data is not None and later.data is not None:
        before = earlier.data.reshape(-1, grain)[order[starts[places[faults]]]]
        faults = faults[(before != later.data.reshape(-1, grain)[faults]).any(axis=1)]
        if not len(faults):
            return None, True
    fault = int(faults[0])
    lanes = int(rivals[fault])
    which, byte = divmod(fault * grain, later.size)
    lowest = (lanes & -lanes).bit_length() - 1
    return Race(earlier, lowest, later, int(new_lanes[fault]), byte, which), False
