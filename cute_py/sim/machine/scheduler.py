"""Takes turns among the warps of a cluster, and explains it when none can go on."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from cute_py.errors import DeadlockError, RaceError, SimulationError, SourceLine
from cute_py.sim.lanes import spell_ranges
from cute_py.sim.machine.hierarchy import Cluster, Task, Wait, Warp
from cute_py.sim.races import lifetime
from cute_py.sim.races.reports import Postponed
from cute_py.sim.races.watch import watch

_ROUNDS_POSTPONED = 8


class _Pending(list[Callable[[], None]]):
    """The asynchronous work that the random schedule may complete before anyone waits for it."""


def may_complete(warp: Warp, complete: Callable[[], None]) -> None:
    """Let the schedule call `complete` early. It must do nothing if a wait got there first."""
    cluster = warp.block.cluster
    if cluster.grid.options.schedule == "eager":
        complete()
    elif cluster.grid.options.schedule == "random":
        cluster.state(_Pending).append(complete)


def run_to_end(tasks: dict[Warp, Task[Any]]) -> None:
    """Run the warps of a cluster, each until it waits, until all have ended."""
    cluster = next(iter(tasks)).block.cluster
    if cluster.grid.options.checks:
        watch(cluster)
    postponed = cluster.state(Postponed)
    try:
        _take_turns(cluster, tasks)
    except SimulationError as error:
        if postponed.error is None or isinstance(error, RaceError):
            raise
    if postponed.error is not None:
        raise postponed.error


def _take_turns(cluster: Cluster, tasks: dict[Warp, Task[Any]]) -> None:
    options, postponed = cluster.grid.options, cluster.state(Postponed)
    dice = None
    if options.schedule == "random":
        dice = random.Random(f"{options.seed} {cluster.blocks[0].index}")
    waits: dict[Warp, Wait | None] = dict.fromkeys(tasks)
    patience = _ROUNDS_POSTPONED
    while waits and patience:
        patience -= postponed.error is not None
        turns = [warp for warp in waits if not dice or dice.random() < 0.5]
        if dice:
            dice.shuffle(turns)
            _complete_some(cluster.state(_Pending), dice)
        moved = [_take_turn(warp, tasks[warp], waits) for warp in turns]
        if not any(moved):
            stuck = {warp: wait for warp, wait in waits.items() if wait and not wait.is_over()}
            # Asking may have landed a copy that an earlier warp was waiting for.
            if len(stuck) == len(waits) and not any(wait.is_over() for wait in stuck.values()):
                raise _deadlock(stuck)


def _take_turn(warp: Warp, task: Task[Any], waits: dict[Warp, Wait | None]) -> bool:
    """Run a warp until it waits or ends. Return whether it could run."""
    if (wait := waits[warp]) is not None and not wait.is_over():
        return False
    try:
        waits[warp] = next(task)
    except StopIteration:
        del waits[warp]
        if not any(other in waits for other in warp.block.warps):
            for check in warp.block.at_exit:
                check()
            lifetime.check_exit(warp.block)
    return True


def _complete_some(pending: _Pending, dice: random.Random) -> None:
    while pending and dice.random() < 0.7:
        pending.pop(dice.randrange(len(pending)))()


def _deadlock(waits: dict[Warp, Wait]) -> DeadlockError:
    groups: dict[tuple[tuple[int, ...], SourceLine | None, str], list[int]] = {}
    for warp, wait in waits.items():
        groups.setdefault((warp.block.index, wait.line, wait.describe()), []).append(warp.index)
    report = []
    for (block, line, reason), warps in groups.items():
        who = f"block {block}, warp{'s' * (len(warps) > 1)} {spell_ranges(warps)}"
        report.append(f"  {who}{f' at {line}' if line else ''}: {reason}")
        if line and line.text:
            report.append(f"      {line.text}")
    if any(warp.live is not None and (warp.live & ~w.lanes).any() for warp, w in waits.items()):
        report.append(
            "While some lanes of a warp wait, the simulator holds its other lanes too: "
            "it does not support a wait for another lane of the same warp."
        )
    problem = "deadlock: every warp that has not exited is waiting"
    return DeadlockError(problem, "\n".join(report), next(iter(waits.values())).line)
