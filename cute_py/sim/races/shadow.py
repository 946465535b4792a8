"""Shadow memory: the earlier accesses to each cell, and what its atomic writes have released.

Cells that the same instructions touched share one `_History`. So an access costs a few NumPy calls
and a comparison with each earlier instruction, and lanes are told apart only if that one fails.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from cute_py.hardware import VECTOR_BYTES
from cute_py.sim.lanes import WarpId
from cute_py.sim.races.clocks import SyncScope, VectorClock, WarpClock
from cute_py.sim.races.events import Event, Events, Race, RaceCheck

_KEPT_ACCESSES = 128  # the different reads, and the different atomics, since a cell's last store
_KEPT_EQUAL_STORES = 4
_KEPT_OVERWRITTEN = 8
_PAGE_BITS = 12
_UNPAGED_BYTES = 1 << 18


@dataclass(eq=False, slots=True)
class _History:
    """A cell's last store, and what came after it. Immutable, and compared by identity."""

    stores: Events = ()
    """More than one if unordered threads stored the same value."""
    reads: Events = ()
    atomics: Events = ()
    overwritten: Events = ()
    """What came before the store, which an unordered store of the same value must follow too."""
    has_value: bool = False
    is_narrow: bool = False
    """Whether the scope of one of the atomics leaves out threads that can reach the cell."""


_UNTOUCHED = _History()


def _extended(events: Events, event: Event) -> Events:
    if len(events) >= 2 * _KEPT_ACCESSES:
        newest: dict[object, Event] = {}
        for old in reversed(events):
            newest.setdefault((old.footprint, old.writes, old.operation), old)
        events = tuple(newest.values())[:_KEPT_ACCESSES][::-1]
    return (*events, event)


class ShadowMemory:
    """A history for each grain of `size` bytes, which the threads within `scope` can reach."""

    def __init__(self, size: int, scope: SyncScope) -> None:
        self._scope = scope
        self._is_initialised = scope == SyncScope.GPU  # only shared memory starts without values
        self._releases = _Releases()
        self._grain = VECTOR_BYTES
        is_paged = size > _UNPAGED_BYTES  # a large buffer gets its histories as they are touched
        self._histories = np.full(0 if is_paged else -(-size // VECTOR_BYTES), _UNTOUCHED, object)
        self._page_table = np.zeros((size >> _PAGE_BITS) + 1, np.int32) if is_paged else None
        """For each page, its place among the histories, counted from 1."""
        self._pages = 0

    def record(
        self, event: Event, clock: WarpClock, report: Callable[[Race], Exception]
    ) -> int | None:
        """Check and remember an access. Return the first byte that it reads uninitialised."""
        atomicity = event.atomicity
        # An asynchronous atomic is not its thread's own, so no fence lets it acquire or release.
        is_async_atomic = atomicity is not None and event.operation is not None
        if atomicity is not None and not is_async_atomic:
            self._releases.acquire(event, clock)
        places = self._places(event)
        found: list[_History] = self._histories.take(places).tolist()
        is_uniform = found.count(found[0]) == len(found)
        check = RaceCheck(event, clock, report)
        changes = dict.fromkeys(found[:1] if is_uniform else found, _UNTOUCHED)
        needs_value = not event.writes if atomicity is None else atomicity.kind != "store"
        uninitialised = None
        for history in changes:
            changes[history] = self._after(history, event, check)
            if needs_value and not (history.has_value or self._is_initialised):
                uninitialised = uninitialised or history
        self._histories[places] = (
            changes[found[0]] if is_uniform else np.fromiter(map(changes.get, found), object)
        )
        if event.writes and not is_async_atomic:
            self._releases.release(event, clock)
        return None if uninitialised is None else found.index(uninitialised) * self._grain

    def _places(self, event: Event) -> np.ndarray:
        """Return the indices of the histories that `event` touches."""
        if event.size < self._grain:
            self._histories = self._histories.repeat(self._grain // event.size)
            self._grain = event.size
        units = event.units(self._grain)
        if self._page_table is None:
            return units
        shift = _PAGE_BITS + 1 - self._grain.bit_length()
        pages = units >> shift
        slots = self._page_table.take(pages)
        if np.count_nonzero(slots) < len(slots):
            new = np.unique(pages[slots == 0])
            self._page_table[new] = self._pages + 1 + np.arange(len(new))
            self._pages += len(new)
            if (lack := (self._pages << shift) - len(self._histories)) > 0:
                more = np.full(max(lack, len(self._histories)), _UNTOUCHED, object)
                self._histories = np.concatenate([self._histories, more])
            slots = self._page_table.take(pages)
        return np.asarray(units + ((slots - 1 - pages) << shift))

    def _after(self, old: _History, event: Event, check: RaceCheck) -> _History:
        """Check `event` against a history, and return the next."""
        has_equal_store = check.against(old.stores)
        if event.writes:
            check.against(old.reads)
        if event.atomicity is not None:
            is_narrow = old.is_narrow or event.atomicity.scope < self._scope
            if is_narrow:
                check.against(old.atomics)
            atomics = _extended(old.atomics, event)
            has_value = old.has_value or event.writes
            return _History(old.stores, old.reads, atomics, old.overwritten, has_value, is_narrow)
        if old.atomics:
            check.against(check.unobserved(old.atomics))
        if not event.writes:
            reads = _extended(old.reads, event)
            return _History(
                old.stores, reads, old.atomics, old.overwritten, old.has_value, old.is_narrow
            )
        overwritten = old.overwritten[-_KEPT_OVERWRITTEN:] + old.reads + old.atomics
        if has_equal_store:
            check.against(old.overwritten)
            return _History((*old.stores[-_KEPT_EQUAL_STORES:], event), (), (), overwritten, True)
        overwritten = () if event.stored is None else overwritten + old.stores
        return _History((event,), (), (), overwritten, True)


def shadowed_spans(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Round the starts of ranges of bytes down to whole cells, and merge those that overlap."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted((low - low % VECTOR_BYTES, high) for low, high in spans if high > low):
        if merged and low < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


class _Releases(dict[int, dict[object, VectorClock]]):
    """Release sequences: by byte, the clock that each block, cluster or the GPU may acquire."""

    def acquire(self, event: Event, clock: WarpClock) -> None:
        """Let the lanes of an atomic read acquire, now or at their next fence."""
        assert event.atomicity is not None
        kind, order, scope, _ = event.atomicity
        if not self or kind == "store":
            return
        for byte, lanes in _lanes_by_byte(event).items():
            for level in list(SyncScope)[: scope + 1]:
                released = self.get(byte, {}).get(_scope_instance(clock.warp, level))
                if released is None:
                    continue
                if order in ("acquire", "acq_rel"):
                    clock.acquire(lanes, released)
                else:
                    clock.acquire_at_fence(lanes, level, clock.known(lanes).join(released))

    def release(self, event: Event, clock: WarpClock) -> None:
        """Note a write. An update continues the release sequence, and a store ends it."""
        atomicity = event.atomicity
        if self and (atomicity is None or atomicity.kind == "store"):
            for byte in (event.cells * event.size).tolist():
                self.pop(byte, None)
        releases = atomicity is not None and atomicity.order in ("release", "acq_rel")
        if atomicity is None or not (releases or clock.memory_fences):
            return
        instances = {x: _scope_instance(clock.warp, x) for x in SyncScope if x <= atomicity.scope}
        for byte, lanes in _lanes_by_byte(event).items():
            sequence = self.setdefault(byte, {})
            for instance, old in list(sequence.items()):
                if instance is not None and old.cluster != clock.warp.cluster:
                    del sequence[instance]  # those threads have exited
            own = clock.release(lanes) if releases else None
            for level, instance in instances.items():
                if released := own or clock.released_by_fence(lanes, level):
                    sequence[instance] = released.join(sequence.get(instance))


def _scope_instance(warp: WarpId, scope: SyncScope) -> object:
    """Return a key for the warp's block or cluster, or None for the whole GPU."""
    return (warp.block, warp.cluster, None)[scope]


def _lanes_by_byte(event: Event) -> dict[int, int]:
    found: dict[int, int] = {}
    lanes = event.owners(event.size).tolist()
    for byte, lane in zip((event.cells * event.size).tolist(), lanes, strict=True):
        found[byte] = found.get(byte, 0) | 1 << lane
    return found
