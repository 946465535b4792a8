"""Vector clocks. Sets of lanes are the bits of an int here, since that is quickest."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cute_py.hardware import WARP_SIZE
from cute_py.sim.lanes import ALL, LANES, Array, Mask

# The rows of a table: the time up to which a thread's accesses are known to be...
EXECUTED = 0  # executed, so that what they read may be overwritten
RELEASED = 1  # released, so that what they wrote may be read
PROXY_FENCED = 2  # followed by that thread's proxy fence
INIT_FENCED = 3  # followed by that thread's mbarrier init fence
ROWS = 4

EVERY_LANE = (1 << WARP_SIZE) - 1
NEVER = np.iinfo(np.int32).max
BLOCK, CLUSTER, GPU = range(3)
SCOPES = {"block": BLOCK, "cluster": CLUSTER, "gpu": GPU, "system": GPU}

_UNFENCED = np.zeros((2, WARP_SIZE), np.int32)


def as_bits(mask: Mask) -> int:
    """Return the lanes of `mask`, which has one axis."""
    if mask is ALL:
        return EVERY_LANE
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


@functools.lru_cache(maxsize=256)
def as_flags(lanes: int) -> Mask:
    """Undo `as_bits`."""
    flags: Mask = lanes >> LANES & 1 == 1
    return flags


class WarpId(NamedTuple):
    """A warp, in a form that keeps none of its block's memory alive."""

    cluster: int
    column: int
    """That of its lane 0, in its cluster's tables."""
    block: tuple[int, ...]
    warp: int

    def reach(self, other: WarpId) -> int:
        """Return the narrowest scope that holds both."""
        return (
            GPU
            if self.cluster != other.cluster
            else BLOCK
            if self.block == other.block
            else CLUSTER
        )


class Timeline(NamedTuple):
    """A count of finished asynchronous work, such as an mbarrier's phases. It has a column too."""

    cluster: int
    column: int


@dataclass(eq=False)
class VectorClock:
    """All that happened before some point, as a table (row, column) for each cluster. Immutable."""

    cluster: int
    table: Array
    elsewhere: dict[int, Array]
    _answers: dict[tuple[int, ...], int] = field(default_factory=dict)
    """Those of `lanes`, since all warps ask the same after a barrier."""

    @functools.cached_property
    def everywhere(self) -> dict[int, Array]:
        """All its tables. Those who acquire it share them, which makes their joins quick."""
        return self.elsewhere | {self.cluster: self.table}

    def join(self, other: VectorClock | None) -> VectorClock:
        """Return what either knows. `other` is from this cluster, or from an earlier one."""
        if other is None or other is self:
            return self
        if other.cluster == self.cluster:
            table, theirs = _later(self.table, other.table), other.elsewhere
        else:
            table, theirs = self.table, other.everywhere
        return VectorClock(self.cluster, table, _merged(self.elsewhere, theirs))

    def without_data(self) -> VectorClock:
        """Return what a relaxed arrival passes on."""
        table = self.table.copy()
        table[RELEASED] = 0
        return VectorClock(self.cluster, table, {})

    def with_signal(self, signal: Timeline, count: int) -> VectorClock:
        """Add that `signal` has reached `count`."""
        table = _widened(self.table, signal.column + 1)
        table[:, signal.column] = max(count, table[EXECUTED, signal.column])
        return VectorClock(self.cluster, table, self.elsewhere)

    def count(self, signal: Timeline, row: int = EXECUTED) -> int:
        """Return how far `signal` is known to have come."""
        table = self._table(signal.cluster)
        if table is None or signal.column >= table.shape[1]:
            return 0
        return int(table[row, signal.column])

    def lanes(self, actor: WarpId, time: Any, row: int = EXECUTED) -> int:
        """Return the lanes of `actor` that are known to have come as far as `time`."""
        if not isinstance(time, int):
            return self._lanes(actor, time, row)
        question = (actor.cluster, actor.column, time, row)
        if (answer := self._answers.get(question)) is None:
            answer = self._answers[question] = self._lanes(actor, time, row)
        return answer

    def _lanes(self, actor: WarpId, time: Any, row: int) -> int:
        table = self._table(actor.cluster)
        if table is None:
            return 0
        return as_bits(table[row, actor.column : actor.column + WARP_SIZE] >= time)

    def _table(self, cluster: int) -> Array | None:
        return self.table if cluster == self.cluster else self.elsewhere.get(cluster)


def _widened(table: Array, columns: int) -> Array:
    if table.shape[1] >= columns:
        return table.copy()
    wider = np.zeros((ROWS, columns + WARP_SIZE), table.dtype)  # with room for more signals
    wider[:, : table.shape[1]] = table
    return wider


def _later(a: Array, b: Array) -> Array:
    if a is b:
        return a
    if a.shape == b.shape:
        later: Array = np.maximum(a, b)
        return later
    narrow, wide = (a, b.copy()) if a.shape < b.shape else (b, a.copy())
    part = wide[:, : narrow.shape[1]]
    np.maximum(part, narrow, out=part)
    return wide


def _merged(a: dict[int, Array], b: dict[int, Array]) -> dict[int, Array]:
    if a is b or not a or not b:
        return a or b
    return a | {key: _later(table, a.get(key, table)) for key, table in b.items()}


def joined(parts: Iterable[VectorClock]) -> VectorClock:
    """Return what any of `parts` knows."""
    return functools.reduce(VectorClock.join, parts)


class _Fence(NamedTuple):
    """What a memory fence lets later relaxed writes of its lanes release."""

    lanes: int
    scope: int
    knowledge: VectorClock
    time: int
    fenced_at: Array


class WarpClock:
    """What each lane of a warp knows. That a lane follows its own past goes without saying."""

    def __init__(self, actor: WarpId, nothing: VectorClock) -> None:
        self.actor, self.time = actor, 1
        self.views = [(EVERY_LANE, nothing)]
        """Groups of lanes that know the same. There are seldom more than two."""
        self._fenced_at = _UNFENCED
        self._fences: list[_Fence] = []
        self._unacquired: dict[tuple[int, int], VectorClock] = {}

    @property
    def has_fenced(self) -> bool:
        """Whether some lane has executed a memory fence."""
        return bool(self._fences)

    @property
    def unacquired(self) -> Iterable[VectorClock]:
        """What relaxed reads have brought, and no fence has yet acquired."""
        return self._unacquired.values()

    def widest_fence(self, lanes: int) -> int | None:
        """Return the widest scope of a memory fence that one of `lanes` has executed."""
        return max((fence.scope for fence in self._fences if fence.lanes & lanes), default=None)

    def known(self, lanes: int) -> VectorClock:
        """Return what any of `lanes` has learned."""
        return joined(view for group, view in self.views if group & lanes)

    def own_lanes(self, time: Any, row: int) -> int:
        """Return the lanes that have themselves come as far as `time`."""
        if row >= PROXY_FENCED:
            return as_bits(self._fenced_at[row - PROXY_FENCED] >= time)
        return EVERY_LANE if isinstance(time, int) else as_bits(time <= self.time)

    def follows(self, lane: int, actor: WarpId, other: int, time: int, row: int) -> bool:
        """Return whether `lane` knows that lane `other` of `actor` has come as far as `time`."""
        if actor is self.actor and lane == other:
            return bool(self.own_lanes(time, row) >> lane & 1)
        return bool(self.known(1 << lane).lanes(actor, time, row) >> other & 1)

    def release(self, lanes: int = EVERY_LANE) -> VectorClock:
        """Return all that `lanes` know and have done."""
        self.time += 1
        return self._stamped(self.known(lanes), lanes, self.time - 1, self._fenced_at)

    def release_relaxed(self, lanes: int, scope: int) -> VectorClock:
        """Like `release`, but the only data is that from before a memory fence of `scope`."""
        return self.release(lanes).without_data().join(self.fenced(lanes, scope))

    def acquire(self, lanes: int, knowledge: VectorClock | None) -> None:
        """Let `lanes` learn."""
        if knowledge is not None:
            self.views = [
                *((group & lanes, v.join(knowledge)) for group, v in self.views if group & lanes),
                *((group & ~lanes, v) for group, v in self.views if group & ~lanes),
            ]

    def observe(self, signal: Timeline, count: int) -> None:
        """Let all lanes learn that `signal` has reached `count`."""
        self.views = [(group, view.with_signal(signal, count)) for group, view in self.views]

    def leave_barrier(self, knowledge: VectorClock) -> None:
        """Let all lanes learn `knowledge`, which includes all that they knew."""
        self.views = [(EVERY_LANE, knowledge)]

    def fence(self, mask: Mask, row: int) -> None:
        """Note a proxy fence or an mbarrier init fence."""
        self._fenced_at = self._fenced_at.copy()
        self._fenced_at[row - PROXY_FENCED, mask] = self.time
        self.time += 1

    def acquire_at_fence(self, lanes: int, scope: int, knowledge: VectorClock) -> None:
        """Let `lanes` learn at their next memory fence of `scope`, as after a relaxed read."""
        self._unacquired[lanes, scope] = knowledge.join(self._unacquired.get((lanes, scope)))

    def memory_fence(self, lanes: int, scope: int) -> None:
        """Acquire for earlier relaxed reads, and release for later relaxed writes."""
        waiting, self._unacquired = self._unacquired, {}
        for (readers, needed), knowledge in waiting.items():
            served = readers & lanes if scope >= needed else 0
            self.acquire(served, knowledge)
            if readers & ~served:
                self.acquire_at_fence(readers & ~served, needed, knowledge)
        self._fences = [f for f in self._fences if f.lanes & ~lanes or f.scope > scope]
        for group, view in self.views:
            if group & lanes:
                self._fences.append(_Fence(group & lanes, scope, view, self.time, self._fenced_at))
        self.time += 1

    def fenced(self, lanes: int, scope: int) -> VectorClock | None:
        """Return what `lanes` knew and had done at their last memory fence of at least `scope`."""
        parts = [
            self._stamped(fence.knowledge, fence.lanes & lanes, fence.time, fence.fenced_at)
            for fence in self._fences
            if fence.lanes & lanes and fence.scope >= scope
        ]
        return joined(parts) if parts else None

    def _stamped(self, known: VectorClock, lanes: int, time: int, fenced_at: Array) -> VectorClock:
        table = known.table.copy()
        own = table[:, self.actor.column : self.actor.column + WARP_SIZE]
        where = True if lanes == EVERY_LANE else as_flags(lanes)
        np.copyto(own[:PROXY_FENCED], time, where=where)
        np.copyto(own[PROXY_FENCED:], fenced_at, where=where)
        return VectorClock(known.cluster, table, known.elsewhere)
