"""The schedule: when each warp of a cluster runs, and when asynchronous work completes."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cute_py.analysis import spell_ranges
from cute_py.errors import DeadlockError, RaceError, SimulationError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.sim.lanes import Coordinate, Mask, as_mask, at, quoting, restrict
from cute_py.sim.machine.hierarchy import Cluster, Task, Wait, Warp
from cute_py.sim.races.clocks import WarpClock
from cute_py.sim.races.events import Event

# If the write that an uninitialised read missed merely comes later, their race says more.
_ROUNDS_AFTER_UNINITIALISED_READ = 8


def may_complete(warp: Warp, complete: Callable[[], None]) -> None:
    """Let the schedule call `complete` early. It must do nothing if a wait got there first."""
    if warp.grid.options.schedule == "eager":
        complete()
    elif warp.grid.options.schedule == "random":
        warp.block.cluster.pending.append(complete)


class _AsyncCopy(NamedTuple):
    group: np.ndarray  # the number of the group that it joins in each lane
    lanes: Mask
    complete: Callable[[], object]
    events: list[Event]


class AsyncGroups:
    """A warp's unfinished copies of one kind, which each lane commits in groups and waits for."""

    def __init__(self) -> None:
        self._committed = np.zeros(WARP_SIZE, np.int64)
        self._unfinished: list[_AsyncCopy] = []

    def issue(self, lanes: Mask, complete: Callable[[], object], events: list[Event]) -> None:
        """Add a copy to the open group. Each wait that covers some of `lanes` calls `complete`."""
        self._unfinished.append(_AsyncCopy(self._committed, lanes, complete, events))

    def commit(self, lanes: Mask) -> None:
        self._committed = self._committed + lanes

    def wait(self, lanes: Mask, pending: int, clock: WarpClock | None) -> None:
        """Complete all committed groups but the newest `pending`."""
        limit = np.where(lanes, self._committed - pending, 0)
        copies, self._unfinished = self._unfinished, []
        for copy in copies:
            due = as_mask(copy.lanes & (copy.group < limit))
            if due is None:
                self._unfinished.append(copy)
                continue
            copy.complete()
            if clock:
                for event in copy.events:
                    event.epoch[due] = clock.epoch
            if (rest := restrict(copy.lanes, ~due)) is not None:
                self._unfinished.append(copy._replace(lanes=rest))


def run_to_end(cluster: Cluster, tasks: dict[Warp, Task[Mask | None]]) -> None:
    """Run the warps of a cluster, each until it waits, until all have ended."""
    try:
        _run_rounds(cluster, tasks)
    except SimulationError as error:
        if cluster.uninitialised_read is None or isinstance(error, RaceError):
            raise
    if cluster.uninitialised_read is not None:
        raise cluster.uninitialised_read
    for finish in cluster.at_end:
        finish()


def _run_rounds(cluster: Cluster, tasks: dict[Warp, Task[Mask | None]]) -> None:
    rng = None
    if cluster.grid.options.schedule == "random":
        rng = random.Random(f"{cluster.grid.options.seed} {cluster.blocks[0].index}")
    waits: dict[Warp, Wait | None] = dict.fromkeys(tasks)
    rounds_left = _ROUNDS_AFTER_UNINITIALISED_READ
    while waits and rounds_left:
        if cluster.uninitialised_read is not None:
            rounds_left -= 1
        warps = [warp for warp in waits if not rng or rng.random() < 0.5]
        if rng:
            rng.shuffle(warps)
            while cluster.pending and rng.random() < 0.7:
                cluster.pending.pop(rng.randrange(len(cluster.pending)))()
        moved = [_resume(warp, tasks[warp], waits) for warp in warps]
        if not any(moved):
            stuck = {warp: wait for warp, wait in waits.items() if wait and not wait.is_over()}
            # Polling may have landed a copy that an earlier warp was waiting for.
            if len(stuck) == len(waits) and not any(wait.is_over() for wait in stuck.values()):
                raise _deadlock(stuck)


def _resume(warp: Warp, task: Task[Mask | None], waits: dict[Warp, Wait | None]) -> bool:
    """Run a warp until it waits or ends. Return whether it could run."""
    if (wait := waits[warp]) is not None and not wait.is_over():
        return False
    warp.grid.running = warp
    try:
        waits[warp] = next(task)
    except StopIteration:
        del waits[warp]
        if not any(other in waits for other in warp.block.warps):
            for check in warp.block.at_exit:
                check()
            if lifetime := warp.block.shared.lifetime:
                lifetime.check_exit()
    return True


def _deadlock(waits: dict[Warp, Wait]) -> DeadlockError:
    groups: dict[tuple[Coordinate, SourceLine | None, str], list[int]] = {}
    for warp, wait in waits.items():
        groups.setdefault((warp.block.index, wait.line, wait.describe()), []).append(warp.id.index)
    report = []
    for (block, line, reason), warps in groups.items():
        who = f"warps {spell_ranges(warps)}" if len(warps) > 1 else f"warp {warps[0]}"
        report.append(quoting(f"block {block}, {who}{at(line)}: {reason}", line))
    if any(warp.live is not None and (warp.live & ~w.lanes).any() for warp, w in waits.items()):
        report.append(
            "While some lanes of a warp wait, the simulator holds its other lanes too: "
            "it does not support a wait for another lane of the same warp."
        )
    problem = "deadlock: every warp that has not exited is waiting"
    return DeadlockError(problem, "\n".join(report), next(iter(waits.values())).line)
