"""What each cell of a buffer has seen.

Cells that the same instructions touched share one `_History`. So an access costs a few NumPy calls
and a comparison with each earlier instruction, and lanes are told apart only if that one fails.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from cute_py.hardware import VECTOR_BYTES
from cute_py.sim.lanes import Array
from cute_py.sim.races import reports
from cute_py.sim.races.atomics import Releases
from cute_py.sim.races.clocks import EXECUTED, SCOPES, WarpClock
from cute_py.sim.races.events import (
    AsyncOperation,
    Event,
    are_atomic_together,
    find_race,
    needed_rows,
    repeats_privately,
    unknown_lanes,
)

if TYPE_CHECKING:
    from cute_py.sim.machine.memory import Access

REMEMBERED = 128
"""The different reads, and the different atomics, that a cell remembers since its last store."""
_EQUAL_STORES = 4
_REPLACED = 8
_PAGE_BITS = 12
_UNPAGED_BYTES = 1 << 18

Events = tuple[Event, ...]


class _History:
    """A cell's last store, and what came after it. Immutable, and compared by identity."""

    __slots__ = ("atomics", "has_value", "is_narrow", "reads", "replaced", "stores")

    def __init__(
        self,
        stores: Events = (),
        reads: Events = (),
        atomics: Events = (),
        replaced: Events = (),
        has_value: bool = False,
        is_narrow: bool = False,
    ) -> None:
        self.stores = stores
        """More than one if unordered threads stored the same value."""
        self.reads, self.atomics, self.has_value = reads, atomics, has_value
        self.replaced = replaced
        """What came before the store, which an unordered store of the same value must follow."""
        self.is_narrow = is_narrow
        """Whether the scope of one of the atomics leaves out threads that can reach the cell."""


_UNTOUCHED = _History()


def _extended(events: Events, event: Event) -> Events:
    if len(events) >= 2 * REMEMBERED:
        newest: dict[object, Event] = {}
        for old in reversed(events):
            newest.setdefault((old.footprint, old.writes, old.operation), old)
        events = tuple(newest.values())[:REMEMBERED][::-1]
    return (*events, event)


def _went_into(earlier: Event, read: Event) -> bool:
    """Return whether an atomic `read` has surely seen `earlier`, which was recorded before it."""
    return earlier.writes and earlier.operation is None and are_atomic_together(earlier, read)


class _Cells:
    """A history for each `grain` bytes. A large buffer gets them page by page, when touched."""

    def __init__(self, size: int) -> None:
        self.grain = VECTOR_BYTES
        is_paged = size > _UNPAGED_BYTES
        self.histories = np.full(0 if is_paged else -(-size // VECTOR_BYTES), _UNTOUCHED, object)
        self._slots = np.zeros((size >> _PAGE_BITS) + 1, np.int32) if is_paged else None
        """For each page, its place among the histories, counted from 1."""
        self._pages = 0

    def places(self, event: Event) -> Array:
        """Return the indices of the histories that `event` touches."""
        if event.size < self.grain:
            self.histories = self.histories.repeat(self.grain // event.size)
            self.grain = event.size
        units = event.units(self.grain)
        if self._slots is None:
            return units
        shift = _PAGE_BITS + 1 - self.grain.bit_length()
        pages = units >> shift
        slots = self._slots.take(pages)
        if np.count_nonzero(slots) < len(slots):
            new = np.unique(pages[slots == 0])
            self._slots[new] = self._pages + 1 + np.arange(len(new))
            self._pages += len(new)
            if (lack := (self._pages << shift) - len(self.histories)) > 0:
                more = np.full(max(lack, len(self.histories)), _UNTOUCHED, object)
                self.histories = np.concatenate([self.histories, more])
            slots = self._slots.take(pages)
        places: Array = units + (slots - 1 - pages << shift)
        return places


class ShadowMemory:
    """The accesses to `size` bytes, which threads within `scope` can reach."""

    def __init__(self, size: int, scope: int, starts_with_values: bool) -> None:
        self._cells, self._scope, self._has_values = _Cells(size), scope, starts_with_values
        self._releases = Releases()

    def record(
        self,
        access: Access,
        start: int,
        writes: bool,
        data: Array | None,
        operation: AsyncOperation | None,
    ) -> Event:
        """Check and remember an access, in whose memory this shadow begins at byte `start`."""
        clock = access.warp.clock
        assert clock is not None
        cells = access.cells - start // access.size if start else access.cells
        event = Event(access, cells, clock, writes, data, operation)
        # An asynchronous atomic is not its thread's own, so no fence lets it acquire or release.
        is_async_atomic = access.atomicity is not None and operation is not None
        if access.atomicity is not None and not is_async_atomic:
            self._releases.acquire(event, clock)
        places = self._cells.places(event)
        found = self._cells.histories.take(places).tolist()
        is_uniform = found.count(found[0]) == len(found)
        changes = dict.fromkeys(found[:1] if is_uniform else found, _UNTOUCHED)
        comparison = _Comparison(access, event, clock)
        needs_value = not writes if event.atomicity is None else event.atomicity.kind != "store"
        for history in changes:
            changes[history] = self._after(history, event, comparison)
            if needs_value and not (history.has_value or self._has_values):
                reports.note_uninitialised(access, found.index(history) * self._cells.grain)
        self._cells.histories[places] = (
            changes[found[0]] if is_uniform else np.fromiter(map(changes.get, found), object)
        )
        if writes and not is_async_atomic:
            self._releases.release(event, clock)
        return event

    def _after(self, old: _History, event: Event, comparison: _Comparison) -> _History:
        """Check `event` against a history, and return the next."""
        has_twin = comparison.check(old.stores)
        if event.writes:
            comparison.check(old.reads)
        if event.atomicity is not None:
            is_narrow = old.is_narrow or SCOPES[event.atomicity.scope] < self._scope
            if is_narrow:
                comparison.check(old.atomics)
            atomics, has_value = _extended(old.atomics, event), old.has_value or event.writes
            return _History(old.stores, old.reads, atomics, old.replaced, has_value, is_narrow)
        if old.atomics:
            comparison.check(comparison.unobserved(old.atomics))
        if not event.writes:
            reads = _extended(old.reads, event)
            return _History(
                old.stores, reads, old.atomics, old.replaced, old.has_value, old.is_narrow
            )
        replaced = old.replaced[-_REPLACED:] + old.reads + old.atomics
        if has_twin:
            comparison.check(old.replaced)
            return _History((*old.stores[-_EQUAL_STORES:], event), (), (), replaced, True)
        return _History((event,), (), (), () if event.data is None else replaced + old.stores, True)


class _Comparison:
    """Compares a new event with earlier ones, once each."""

    def __init__(self, access: Access, event: Event, clock: WarpClock) -> None:
        self._access, self._event, self._clock = access, event, clock
        self._is_twin: dict[Event, bool] = {}

    def check(self, events: Events) -> bool:
        """Raise for a race. Return whether one of `events` is an unordered, equal store."""
        has_twin = False
        for earlier in events:
            is_twin = self._is_twin.get(earlier)
            if is_twin is None:
                is_twin = self._is_twin[earlier] = self._compare(earlier)
            has_twin |= is_twin
        return has_twin

    def unobserved(self, atomics: Events) -> Events:
        """Drop the writes that went into a value which was read before the new, plain access.

        PTX orders those before it, even if all are relaxed. A read is held to a fence all the same,
        since it is more often a count taken too soon, by a thread that came last by luck.
        """
        if self._event.writes or self._clock.has_fenced:
            for place in reversed(range(len(atomics))):
                last = atomics[place]
                if last.atomicity and last.atomicity.is_observed and self._follows(last):
                    before = atomics[:place]
                    kept = (x for x in before if not _went_into(x, last))
                    return (*kept, *atomics[place:])
        return atomics

    def _follows(self, earlier: Event) -> bool:
        unknown = unknown_lanes(earlier, self._event, self._clock, EXECUTED)
        return unknown is None or find_race(earlier, self._event, unknown)[0] is None

    def _compare(self, earlier: Event) -> bool:
        later, is_twin = self._event, False
        if not (earlier.writes or later.writes) or are_atomic_together(earlier, later):
            return False
        if repeats_privately(earlier, later):
            return False
        for row in needed_rows(earlier, later):
            unknown = unknown_lanes(earlier, later, self._clock, row)
            if unknown is not None:
                race, is_twin = find_race(earlier, later, unknown)
                if race is not None:
                    raise reports.race_error(self._access, race, self._clock)
        return is_twin
