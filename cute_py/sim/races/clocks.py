"""What each thread of a wave knows, and how barriers, fences and waits add to that.

Beside its vector clock, a thread knows its own progress, and that of its warp at their last
`sync_warp`. Keeping those two apart lets the threads of a block go on sharing one clock.
"""

from __future__ import annotations

import bisect
import functools
from typing import NamedTuple, TypeVar

import numpy as np

from cute_py.errors import RaceError, SimulationError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.sim.grid import Grid
from cute_py.sim.lanes import LANES, Index, is_uniform, run_starts
from cute_py.sim.races.events import MAX_TIME, SCOPES, EventLog, Row, SyncScope
from cute_py.sim.races.vector_clock import ReleaseLog, ThreadClocks, VectorClock, union

IntsT = TypeVar("IntsT", int, np.ndarray)
_PRESENT = (Row.EXECUTED, Row.SHARED_DONE, Row.RELEASED)
"""The rows in which a thread's own progress is always up to date."""


class Checker(NamedTuple):
    """What the race detector keeps for a whole launch."""

    grid: Grid
    log: EventLog
    releases: ReleaseLog
    rows: frozenset[Row]
    """Those that the kernel's instructions need."""
    block_timelines: int


@functools.cache
def _layout(needed: frozenset[Row]) -> tuple[list[Row], dict[Row, int], list[int]]:
    """Return the rows of a table, where each `Row` lies in it, and where those of `_PRESENT` do."""
    rows = sorted({Row.RELEASED, *needed})
    places = dict.fromkeys(_PRESENT, rows.index(Row.RELEASED))
    places.update((row, place) for place, row in enumerate(rows))
    return rows, places, sorted({places[row] for row in _PRESENT})


class _Fence(NamedTuple):
    """What each thread knew and had done at its last memory fence of some scope."""

    known: ThreadClocks
    progress: np.ndarray


class Clocks:
    """Threads are given as ascending vectors of their numbers in the wave."""

    def __init__(self, checker: Checker, first_thread: int, blocks: int) -> None:
        self.grid = grid = checker.grid
        self.log = checker.log
        self.releases = checker.releases
        self.first_thread = first_thread
        self._block_timelines = checker.block_timelines
        self._rows, self.row, self._present = _layout(checker.rows)
        columns = grid.cluster_threads + grid.cluster_blocks * checker.block_timelines
        self.zero = VectorClock(np.zeros((len(self._rows), columns), np.int32))
        threads = blocks * grid.block_threads
        self.known = ThreadClocks(threads, self.zero)
        self._progress = np.zeros((len(self._rows), threads), np.int32)
        for place in self._present:
            self._progress[place] = MAX_TIME
        self._warp_synced: np.ndarray | None = None
        self.unacquired: dict[SyncScope, ThreadClocks] = {}
        """What relaxed reads have brought, by the scope of the fence that would acquire it."""
        self._fences: dict[SyncScope, _Fence] = {}
        self._block_settled = [0] * blocks
        self.settled = 0
        """Whatever a thread did until this time, its whole block has since met at a barrier."""
        self.timeline_ends: dict[tuple[int, int], int] = {}
        """By cluster and column, how far each timeline has come."""

    def timeline(self, block: IntsT, number: IntsT) -> IntsT:
        """Return the column of one of a block's timelines."""
        rank = block % self.grid.cluster_blocks
        column: IntsT = self.grid.cluster_threads + rank * self._block_timelines + number
        return column

    def advance(self, threads: np.ndarray, row: Row, time: int | np.ndarray | None = None) -> None:
        """Note that `threads` have fenced, or waited for, what they did until `time` or now."""
        if row in self.row:
            self._progress[self.row[row], threads] = self.log.now if time is None else time

    def progress(self, threads: np.ndarray | int, row: Row) -> np.ndarray:
        return np.asarray(self._progress[self.row[row], threads])

    def release(self, threads: np.ndarray, last_row: Row | None = None) -> VectorClock:
        """Return all that some threads of one cluster know and have done.

        A weaker arrival passes on only the rows up to its `last_row`.
        """
        clock = self._stamped(self.known, self._progress, threads)
        if self._warp_synced is not None:
            warps = threads // WARP_SIZE
            mates = (warps[run_starts(warps), None] * WARP_SIZE + LANES).reshape(-1)
            self._stamp(clock.table, self._warp_synced, mates)
        if last_row is None:
            return clock
        clock.table[bisect.bisect(self._rows, last_row) :] = 0
        return VectorClock(clock.table)

    def with_timeline(
        self, clock: VectorClock, cluster: int, column: int, time: int
    ) -> VectorClock:
        """Add that all the work that was issued on a timeline until `time` is complete."""
        self.timeline_ends[cluster, column] = max(
            time, self.timeline_ends.get((cluster, column), 0)
        )
        table = clock.table.copy()
        table[:, column] = max(time, table.item(0, column))
        return VectorClock(table, clock.releases, clock.proxy_fenced)

    def observe(self, threads: np.ndarray, column: int, time: int) -> None:
        """Let some threads of one cluster learn that a timeline has come to `time`."""
        cluster = threads.item(0) // self.grid.cluster_threads
        for clock, part in self.known.groups(threads):
            self.known.set(threads[part], self.with_timeline(clock, cluster, column, time))

    def sync_warps(self, threads: np.ndarray) -> None:
        """Let the lanes of each warp learn what the others know and have done."""
        if self._warp_synced is None:
            self._warp_synced = np.zeros_like(self._progress)
        done = np.minimum(self._progress.take(threads, 1), self.log.now)
        # One lane's proxy fence may have covered more than the others have done themselves.
        self._warp_synced[:, threads] = np.maximum(done, self._warp_synced.take(threads, 1))
        numbers = self.known.numbers.take(threads)
        if is_uniform(numbers):
            return
        warps = threads // WARP_SIZE
        differ = (numbers[1:] != numbers[:-1]) & (warps[1:] == warps[:-1])
        for warp in np.unique(warps[1:][differ]).tolist():
            lanes = threads[warps.searchsorted(warp) : warps.searchsorted(warp + 1)]
            clocks = (clock for clock, _ in self.known.groups(lanes))
            self.known.set(lanes, functools.reduce(VectorClock.join, clocks))

    def sync_blocks(self, threads: np.ndarray) -> None:
        """Let all threads of some blocks meet. `threads` has a row for each block."""
        states = [self.known.numbers[None]]
        if len(self._rows) > len(self._present):
            states.append(self._progress)
        if self.grid.cluster_blocks == 1 and all(_rows_agree(x, threads) for x in states):
            self.known.set(threads, self._stamped(self.known, self._progress, threads[0]))
        else:
            for block in threads:
                self.known.set(block, self._stamped(self.known, self._progress, block))
        if len(threads) == len(self._block_settled):
            self._warp_synced = None
            self._block_settled = [self.log.now] * len(threads)
            self.settled = self.log.now
        else:
            self.settle((threads[:, 0] // self.grid.block_threads).tolist(), self.log.now)

    def settle(self, blocks: list[int], time: int) -> None:
        for block in blocks:
            self._block_settled[block] = time
        self.settled = min(self._block_settled)

    def acquire_at_fence(self, threads: np.ndarray, scope: SyncScope, clock: VectorClock) -> None:
        """Let `threads` acquire at their next memory fence of `scope`, as after a relaxed read."""
        if scope not in self.unacquired:
            self.unacquired[scope] = ThreadClocks(len(self.known.numbers), self.zero)
        self.unacquired[scope].join(threads, clock)

    def memory_fence(self, threads: np.ndarray, scope: SyncScope) -> None:
        """Acquire for earlier relaxed reads, and release for later relaxed writes."""
        for needed, waiting in self.unacquired.items():
            if needed <= scope:
                for clock, part in waiting.groups(threads):
                    if clock is not self.zero:
                        self.known.join(threads[part], clock)
                waiting.set(threads, self.zero)
        self._absorb_warp_syncs(threads)
        progress = np.minimum(self._progress.take(threads, axis=1), self.log.tick())
        for level in SCOPES[: scope + 1]:
            if level not in self._fences:
                known = ThreadClocks(len(self.known.numbers), self.zero)
                self._fences[level] = _Fence(known, np.zeros_like(self._progress))
            self._fences[level].progress[:, threads] = progress
            for clock, part in self.known.groups(threads):
                self._fences[level].known.set(threads[part], clock)

    def fence_scope(self, threads: np.ndarray) -> SyncScope | None:
        """Return the widest scope of a memory fence that one of `threads` has executed."""
        for scope in reversed(self._fences):
            if np.count_nonzero(self._fences[scope].progress[self._present[0]].take(threads)):
                return scope
        return None

    def released_by_fence(self, threads: np.ndarray, scope: SyncScope) -> VectorClock:
        """Like `release`, as of each thread's last memory fence of at least `scope`."""
        fence = self._fences[scope]
        has_fenced = fence.progress[self._present[0]].take(threads) > 0
        return self._stamped(fence.known, fence.progress, threads[has_fenced])

    def fence_global_proxy(self, threads: np.ndarray) -> None:
        """Order all accesses that `threads` follow, theirs or others', before later TMA copies."""
        if Row.GLOBAL_PROXY_FENCED not in self.row:
            return
        self.advance(threads, Row.GLOBAL_PROXY_FENCED)
        fenced, released = self.row[Row.GLOBAL_PROXY_FENCED], self.row[Row.RELEASED]
        if self._warp_synced is not None:
            mates = np.unique(threads // WARP_SIZE)[:, None] * WARP_SIZE + LANES
            self._warp_synced[fenced, mates] = self._warp_synced[released, mates]
        for clock, part in self.known.groups(threads):
            table = clock.table.copy()
            table[fenced] = table[released]
            releases = union(clock.releases, clock.proxy_fenced)
            self.known.set(threads[part], VectorClock(table, clock.releases, releases))

    def follow(
        self,
        threads: np.ndarray,
        others: np.ndarray,
        times: np.ndarray,
        row: Row,
        timelines: np.ndarray | None = None,
        counts_own: bool = True,
    ) -> np.ndarray:
        """Return whether each of `threads` follows what one of `others` did at one of `times`.

        All are in any order, and `others` may lie outside the wave. With `timelines`, it is the
        completion on those that must be followed.
        """
        place, width = self.row[row], self.grid.cluster_threads
        clusters = others // width
        columns = others - clusters * width if timelines is None else timelines
        by_clock = self.known.groups(threads)
        follows: np.ndarray = clusters == threads // width
        if np.count_nonzero(follows):
            for clock, part in by_clock:
                follows[part] &= clock.table[place].take(columns[part]) >= times[part]
            if np.count_nonzero(follows) == len(follows):
                return follows
            if timelines is None and counts_own:
                follows |= self._know_by_themselves(threads, others, times, place)
        for clock, part in by_clock:
            ways = [(clock.releases, place)] if clock.releases else []
            if row is Row.GLOBAL_PROXY_FENCED and clock.proxy_fenced:
                ways.append((clock.proxy_fenced, self.row[Row.RELEASED]))
            for releases, row_there in ways:
                rest = part
                if np.count_nonzero(follows[part]):
                    rest = np.arange(len(follows))[part][~follows[part]]
                where = clusters[rest] + self.first_thread // width
                covers = self.releases.covers
                follows[rest] = covers(releases, where, row_there, columns[rest], times[rest])
        return follows

    def _know_by_themselves(
        self, threads: np.ndarray, others: np.ndarray, times: np.ndarray, place: int
    ) -> np.ndarray:
        """Like `follow`, by the threads' own progress and that of their warps."""
        follows: np.ndarray = (others == threads) & (self._progress[place].take(threads) >= times)
        if self._warp_synced is not None:
            synced = self._warp_synced[place].take(others, mode="clip")
            follows |= (others // WARP_SIZE == threads // WARP_SIZE) & (synced >= times)
        return follows

    def _stamped(
        self, known: ThreadClocks, progress: np.ndarray, threads: np.ndarray
    ) -> VectorClock:
        """Return a new clock: the join of those of `threads`, with their `progress`."""
        (clock, _), *others = known.groups(threads)
        for other, _ in others:
            clock = clock.join(other)
        table = clock.table.copy()
        self._stamp(table, progress, threads)
        return VectorClock(table, clock.releases, clock.proxy_fenced)

    def _stamp(self, table: np.ndarray, progress: np.ndarray, threads: np.ndarray) -> None:
        first, last = threads.item(0), threads.item(-1)
        shift = first - first % self.grid.cluster_threads
        step = (last - first) // (len(threads) - 1) if last > first else 1
        if last - first < len(threads) or is_uniform(threads[1:] - threads[:-1]):
            own = table[:, first - shift : last - shift + 1 : step]
            np.maximum(own, np.minimum(progress[:, first : last + 1 : step], self.log.now), out=own)
        else:
            columns = threads - shift
            done = np.minimum(progress.take(threads, axis=1), self.log.now)
            table[:, columns] = np.maximum(table.take(columns, axis=1), done)

    def _absorb_warp_syncs(self, threads: np.ndarray) -> None:
        """Move what the warps of `threads` know from `sync_warp` into their lanes' clocks."""
        if self._warp_synced is None:
            return
        synced = self._warp_synced.reshape(len(self._rows), -1, WARP_SIZE)
        warps = np.unique(threads // WARP_SIZE)
        for warp in warps[synced[self._present[0], warps].any(axis=1)].tolist():
            lanes = warp * WARP_SIZE + LANES
            table = np.zeros_like(self.zero.table)
            table[:, lanes % self.grid.cluster_threads] = synced[:, warp]
            self.known.join(lanes, VectorClock(table))
            synced[:, warp] = 0


def _rows_agree(states: np.ndarray, threads: np.ndarray) -> bool:
    """Return whether each row of `threads` has the same `states`, which are (kind, thread)."""
    if len(threads) == 1:
        return True
    picked = states.take(threads, axis=1)
    return not np.count_nonzero(picked != picked[:, :1])


class ThreadEvent:
    """What some threads of one block do now, such as an arrival. Reports name the first."""

    def __init__(self, clocks: Clocks, threads: np.ndarray, line: SourceLine | None) -> None:
        self.clocks = clocks
        self.threads = threads
        self.thread: int = threads.item(0)
        self.block = self.thread // clocks.grid.block_threads
        self.time = clocks.log.tick()
        self.line = line
        self._known: list[tuple[VectorClock, Index]] | None = None

    @property
    def known(self) -> list[tuple[VectorClock, Index]]:
        """The clocks that its threads have, each with their places."""
        if self._known is None:
            self._known = self.clocks.known.groups(self.threads)
        return self._known

    def is_covered(self, clock: VectorClock, row: Row = Row.EXECUTED) -> bool:
        """Return whether `clock` follows this in its first thread."""
        column = self.thread % self.clocks.grid.cluster_threads
        return bool(clock.table.item(self.clocks.row[row], column) >= self.time)

    def uncovered(self, clock: VectorClock, row: Row = Row.EXECUTED) -> ThreadEvent | None:
        """Return this in the threads in which `clock` does not follow it, if there are any."""
        if len(self.threads) == 1:
            return None if self.is_covered(clock, row) else self
        columns = self.threads - (self.thread - self.thread % self.clocks.grid.cluster_threads)
        missing = clock.table[self.clocks.row[row]].take(columns) < self.time
        return self.only(missing) if np.count_nonzero(missing) else None

    def uncovered_warp(self, clock: VectorClock) -> ThreadEvent | None:
        """Return this in a warp of which `clock` follows no lane, if there is one."""
        if len(self.threads) == 1 and self.is_covered(clock):
            return None
        width = self.clocks.grid.cluster_threads
        executed = clock.table[self.clocks.row[Row.EXECUTED], :width].reshape(-1, WARP_SIZE)
        warps = (self.threads - (self.thread - self.thread % width)) // WARP_SIZE
        missing = np.maximum.reduce(executed, 1).take(warps) < self.time
        return self.only(missing) if np.count_nonzero(missing) else None

    def not_following(self, other: ThreadEvent, *rows: Row) -> np.ndarray:
        """Return a flag for each thread whose present lacks `other` in one of `rows`."""
        others, times = (np.full(len(self.threads), x) for x in (other.thread, other.time))
        follows = [self.clocks.follow(self.threads, others, times, row) for row in rows]
        return np.asarray(~np.logical_and.reduce(follows))

    def only(self, part: np.ndarray | slice) -> ThreadEvent:
        event = ThreadEvent(self.clocks, self.threads[part], self.line)
        event.time = self.time
        return event

    def describe(self, action: str) -> str:
        return self.clocks.grid.describe(action, self.clocks.first_thread + self.thread, self.line)

    def race(self, problem: str, *advice: str) -> SimulationError:
        thread = self.clocks.first_thread + self.thread
        return self.clocks.grid.error(self.line, thread, problem, "\n".join(advice), RaceError)
