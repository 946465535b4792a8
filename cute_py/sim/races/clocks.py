"""Vector clocks, which track happens-before.

A warp's epoch counts its releases and fences. A vector clock holds, for each thread, the last
epoch that happens before some point. Sets of lanes are the bits of an int.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from cute_py.errors import RaceError, SimulationError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.sim.lanes import ALL_BITS, Mask, WarpId, as_bits, from_bits

_UNFENCED = np.zeros((2, WARP_SIZE), np.int32)


class Row(IntEnum):
    """A vector clock's row: the epoch up to which a thread's accesses are known to be..."""

    EXECUTED = 0  # executed, so that what they read may be overwritten
    RELEASED = 1  # released, so that what they wrote may be read
    PROXY_FENCED = 2  # followed by that thread's proxy fence
    INIT_FENCED = 3  # followed by that thread's mbarrier init fence


class SyncScope(IntEnum):
    BLOCK = 0
    CLUSTER = 1
    GPU = 2
    SYSTEM = 2  # there is only one device


def common_scope(a: WarpId, b: WarpId) -> SyncScope:
    """Return the narrowest scope that holds both warps."""
    if a.cluster != b.cluster:
        return SyncScope.GPU
    return SyncScope.BLOCK if a.block == b.block else SyncScope.CLUSTER


class Timeline(NamedTuple):
    """A count of completed asynchronous work, such as phases. It has a column, as a thread does."""

    cluster: int
    column: int


@dataclass(eq=False)
class VectorClock:
    """An immutable table (row, column) for one cluster, and one for each of some earlier ones."""

    cluster: int
    table: np.ndarray
    earlier_tables: dict[int, np.ndarray]
    _covered: dict[tuple[int, ...], int] = field(default_factory=dict)
    """A cache for `covered_lanes`, since all warps ask the same after a barrier."""

    @classmethod
    def zero(cls, cluster: int, columns: int) -> VectorClock:
        return cls(cluster, np.zeros((len(Row), columns), np.int32), {})

    @cached_property
    def all_tables(self) -> dict[int, np.ndarray]:
        """Cached, so that the clocks which acquire this one share it and join quickly."""
        return self.earlier_tables | {self.cluster: self.table}

    def join(self, other: VectorClock | None) -> VectorClock:
        """Return the maximum of both. `other` is from this cluster, or from an earlier one."""
        if other is None or other is self:
            return self
        if other.cluster != self.cluster:
            earlier = _join_tables(self.earlier_tables, other.all_tables)
            return VectorClock(self.cluster, self.table, earlier)
        earlier = _join_tables(self.earlier_tables, other.earlier_tables)
        return VectorClock(self.cluster, _maximum(self.table, other.table), earlier)

    def relaxed(self) -> VectorClock:
        """Return what a relaxed arrival passes on: the order of execution, but no data."""
        table = self.table.copy()
        table[Row.RELEASED] = 0
        return VectorClock(self.cluster, table, {})

    def with_count(self, timeline: Timeline, count: int) -> VectorClock:
        """Add that `timeline` has reached `count`."""
        table = self.table.copy()
        if timeline.column >= table.shape[1]:  # widen it, with room for more timelines
            table = _maximum(table, np.zeros((len(Row), timeline.column + WARP_SIZE), table.dtype))
        table[:, timeline.column] = max(count, table[Row.EXECUTED, timeline.column])
        return VectorClock(self.cluster, table, self.earlier_tables)

    def count(self, timeline: Timeline, row: Row = Row.EXECUTED) -> int:
        """Return how far `timeline` is known to have come."""
        table = self._table(timeline.cluster)
        if table is None or timeline.column >= table.shape[1]:
            return 0
        return int(table[row, timeline.column])

    def covers(self, event: LaneEvent, row: Row = Row.EXECUTED) -> bool:
        """Return whether `event` happens before this point."""
        return bool(self.covered_lanes(event.warp, event.epoch, row) >> event.lane & 1)

    def covered_lanes(self, warp: WarpId, epoch: int | np.ndarray, row: Row = Row.EXECUTED) -> int:
        """Return the lanes of `warp` whose `epoch` happens before this point."""
        if not isinstance(epoch, int):
            return self._compare(warp, epoch, row)
        key = (warp.cluster, warp.column, epoch, row)
        if (lanes := self._covered.get(key)) is None:
            lanes = self._covered[key] = self._compare(warp, epoch, row)
        return lanes

    def _compare(self, warp: WarpId, epoch: int | np.ndarray, row: Row) -> int:
        table = self._table(warp.cluster)
        if table is None:
            return 0
        return as_bits(table[row, warp.column : warp.column + WARP_SIZE] >= epoch)

    def _table(self, cluster: int) -> np.ndarray | None:
        return self.table if cluster == self.cluster else self.earlier_tables.get(cluster)


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a is b:
        return a
    if a.shape == b.shape:
        return np.asarray(np.maximum(a, b))
    narrow, wide = (a, b.copy()) if a.shape < b.shape else (b, a.copy())
    part = wide[:, : narrow.shape[1]]
    np.maximum(part, narrow, out=part)
    return wide


def _join_tables(a: dict[int, np.ndarray], b: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    if a is b or not a or not b:
        return a or b
    return a | {key: _maximum(table, a.get(key, table)) for key, table in b.items()}


class _MemoryFence(NamedTuple):
    """What a memory fence lets later relaxed writes of its lanes release."""

    lanes: int
    scope: SyncScope
    known: VectorClock
    epoch: int
    fence_epochs: np.ndarray


class WarpClock:
    """The vector clock of each lane of a warp. A lane's own program order is left implicit."""

    def __init__(self, warp: WarpId, zero: VectorClock) -> None:
        self.warp = warp
        self.epoch = 1
        self.groups = [(ALL_BITS, zero)]
        """Sets of lanes, each with the clock that they share. There are seldom more than two."""
        self.memory_fences: list[_MemoryFence] = []
        self.unacquired: dict[tuple[int, SyncScope], VectorClock] = {}
        """By lanes and scope: what relaxed reads have brought, and no fence has yet acquired."""
        self.last_wait: LaneEvent | None = None  # on any mbarrier, for the wording of reports
        self.is_last_wait_repeated = False
        self._fence_epochs = _UNFENCED  # each lane's last proxy fence, and its last init fence

    def known(self, lanes: int = ALL_BITS) -> VectorClock:
        """Return the join of the clocks of `lanes`."""
        return reduce(VectorClock.join, [clock for group, clock in self.groups if group & lanes])

    def own_lanes(self, epoch: int | np.ndarray, row: Row) -> int:
        """Like `VectorClock.covered_lanes`, for each lane's view of itself."""
        if row >= Row.PROXY_FENCED:
            return as_bits(self._fence_epochs[row - Row.PROXY_FENCED] >= epoch)
        return ALL_BITS if isinstance(epoch, int) else as_bits(epoch <= self.epoch)

    def release(self, lanes: int = ALL_BITS) -> VectorClock:
        """Return all that `lanes` know and have done, and begin a new epoch."""
        self.epoch += 1
        return self._stamped(self.known(lanes), lanes, self.epoch - 1, self._fence_epochs)

    def release_relaxed(self, lanes: int, scope: SyncScope) -> VectorClock:
        """Like `release`, but the only data is that from before a memory fence of `scope`."""
        return self.release(lanes).relaxed().join(self.released_by_fence(lanes, scope))

    def acquire(self, lanes: int, released: VectorClock | None) -> None:
        if released is not None:
            inside = [(g & lanes, clock.join(released)) for g, clock in self.groups if g & lanes]
            outside = [(g & ~lanes, clock) for g, clock in self.groups if g & ~lanes]
            self.groups = inside + outside

    def observe(self, timeline: Timeline, count: int) -> None:
        """Let all lanes learn that `timeline` has reached `count`."""
        self.groups = [(group, clock.with_count(timeline, count)) for group, clock in self.groups]

    def leave_barrier(self, released: VectorClock) -> None:
        """Like `acquire` in all lanes, for a clock that already includes their own."""
        self.groups = [(ALL_BITS, released)]

    def fence(self, mask: Mask, row: Row) -> None:
        """Note a proxy fence or an mbarrier init fence."""
        self._fence_epochs = self._fence_epochs.copy()
        self._fence_epochs[row - Row.PROXY_FENCED, mask] = self.epoch
        self.epoch += 1

    def acquire_at_fence(self, lanes: int, scope: SyncScope, released: VectorClock) -> None:
        """Let `lanes` acquire at their next memory fence of `scope`, as after a relaxed read."""
        self.unacquired[lanes, scope] = released.join(self.unacquired.get((lanes, scope)))

    def memory_fence(self, lanes: int, scope: SyncScope) -> None:
        """Acquire for earlier relaxed reads, and release for later relaxed writes."""
        waiting, self.unacquired = self.unacquired, {}
        for (readers, needed), released in waiting.items():
            served = readers & lanes if scope >= needed else 0
            self.acquire(served, released)
            if readers & ~served:
                self.acquire_at_fence(readers & ~served, needed, released)
        self.memory_fences = [f for f in self.memory_fences if f.lanes & ~lanes or f.scope > scope]
        self.memory_fences += [
            _MemoryFence(group & lanes, scope, clock, self.epoch, self._fence_epochs)
            for group, clock in self.groups
            if group & lanes
        ]
        self.epoch += 1

    def released_by_fence(self, lanes: int, scope: SyncScope) -> VectorClock | None:
        """Return what `lanes` knew and had done at their last memory fence of at least `scope`."""
        parts = [
            self._stamped(fence.known, fence.lanes & lanes, fence.epoch, fence.fence_epochs)
            for fence in self.memory_fences
            if fence.lanes & lanes and fence.scope >= scope
        ]
        return reduce(VectorClock.join, parts) if parts else None

    def _stamped(
        self, known: VectorClock, lanes: int, epoch: int, fence_epochs: np.ndarray
    ) -> VectorClock:
        table = known.table.copy()
        own = table[:, self.warp.column : self.warp.column + WARP_SIZE]
        where = True if lanes == ALL_BITS else from_bits(lanes)
        np.copyto(own[: Row.PROXY_FENCED], epoch, where=where)
        np.copyto(own[Row.PROXY_FENCED :], fence_epochs, where=where)
        return VectorClock(known.cluster, table, known.earlier_tables)


class LaneEvent:
    """What one lane does now, such as an arrival at a barrier or a wait."""

    def __init__(self, clock: WarpClock, lane: int, line: SourceLine | None) -> None:
        self.clock = clock
        self.warp = clock.warp
        self.lane = lane
        self.epoch = clock.epoch
        self.line = line

    def follows(self, other: LaneEvent, row: Row) -> bool:
        """Return whether `other` happens before the present of this lane."""
        if other.warp is self.warp and other.lane == self.lane:
            return bool(self.clock.own_lanes(other.epoch, row) >> self.lane & 1)
        return self.clock.known(1 << self.lane).covers(other, row)

    def describe(self, action: str) -> str:
        return self.warp.describe(action, self.lane, self.line)

    def race(self, problem: str, *advice: str) -> SimulationError:
        return self.warp.error(self.line, self.lane, problem, "\n".join(advice), RaceError)
