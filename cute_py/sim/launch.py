"""A simulated launch: binds the arguments, and runs the grid one cluster at a time."""

from __future__ import annotations

import bdb
from collections.abc import Sequence
from typing import Any

import numpy as np

from cute_py.errors import LaunchError, SimulationError
from cute_py.hardware import WARP_SIZE
from cute_py.ir import GlobalBuffer, Kernel, Parameter, Special, TensorMap, convert
from cute_py.sim.instructions.copy import tma
from cute_py.sim.interpreter.control import prepare_body
from cute_py.sim.interpreter.interruption import describe_interruption
from cute_py.sim.interpreter.statements import Context
from cute_py.sim.lanes import LANES, as_mask
from cute_py.sim.limits.livelock import WorkMeter
from cute_py.sim.limits.time_limit import TimeLimit
from cute_py.sim.machine.expressions import Values
from cute_py.sim.machine.hierarchy import Cluster, Grid, Task, ThreadBlock, Warp
from cute_py.sim.machine.memory import RANK_SHIFT, SHARED_BASE, GlobalMemory, SharedMemory
from cute_py.sim.machine.scheduler import run_to_end
from cute_py.sim.options import Options
from cute_py.sim.progress import Progress
from cute_py.sim.selection import Selection, coordinate_of
from cute_py.sim.summary import LaunchSummary, Run

SM_COUNT = 4
"""What persistent kernels are told: few, so that small problems give a block several tiles."""


def simulate(
    kernel: Kernel,
    grid: tuple[int, int, int],
    arguments: Sequence[Any],
    options: Options | None = None,
    runs: Sequence[Run] = (),
    time_limit: TimeLimit | None = None,
) -> None:
    """Run a lowered kernel on the CPU, changing its arrays in place.

    `arguments` has a number for each scalar parameter, and a `Strided` for each pointer and tensor
    map. The dimensions of a tensor map's run from the innermost outwards. Each of `runs` gets a
    summary of the launch. A `time_limit` may stop it.
    """
    shape = kernel.cluster or (1, 1, 1)
    if any(blocks % size for blocks, size in zip(grid, shape, strict=True)):
        raise LaunchError(f"the grid {grid} is not a multiple of the cluster shape {shape}")
    options = options or Options()
    selection = Selection(options.blocks, grid, shape)
    summary = LaunchSummary(kernel.name, grid, kernel.threads, options)
    for run in runs:
        run.launches.append(summary)
    progress = Progress(kernel.name, selection.count, options.progress)

    def advance(blocks: int = 0) -> None:
        progress.advance(blocks)
        if time_limit:
            time_limit.review(summary.blocks_run, selection.count)

    context = Context(summary, WorkMeter(advance), is_last=True)
    tasks: dict[Warp, Task[Any]] = {}
    try:
        with np.errstate(all="ignore"):
            launch = _Launcher(kernel, Grid(grid, options, progress), arguments, context)
            for indices in selection:
                cluster = launch.new_cluster(indices)
                tasks = launch.tasks_of(cluster)
                run_to_end(tasks)
                for finish in cluster.at_end:
                    finish()
                summary.note_blocks(indices)
                advance(len(indices))
    except BaseException as error:
        summary.error = type(error).__name__
        if isinstance(error, KeyboardInterrupt):
            error.add_note(describe_interruption(error, kernel.name, tasks.values(), context.lines))
        if isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
            raise error.with_traceback(None) from None
        if isinstance(error, SimulationError):
            for line, reason in summary.not_checked:
                if line != error.line:
                    error.add_note(f"This may follow from {line}, where {reason}.")
        raise
    finally:
        progress.close()


class _Launcher:
    """What all blocks of a launch share."""

    def __init__(
        self, kernel: Kernel, grid: Grid, arguments: Sequence[Any], context: Context
    ) -> None:
        self.kernel, self.grid = kernel, grid
        self.body = prepare_body(kernel.body, context)
        self.specials = context.expressions.specials()
        self.arrays: dict[GlobalBuffer | TensorMap, GlobalMemory] = {}
        scalars: dict[Any, Any] = {}
        for parameter, argument in zip(kernel.parameters, arguments, strict=True):
            if isinstance(parameter, Parameter):
                dtype = parameter.dtype
                scalars[parameter] = convert(argument, dtype) if dtype.is_float else dtype(argument)
            else:
                self.arrays[parameter] = _bind_array(kernel, parameter, argument)
        self.values_by_warp: list[Values] = []
        for start in range(0, kernel.threads, WARP_SIZE):
            values = context.expressions.constants.nested()
            values.update(scalars)
            index = coordinate_of(start + LANES, kernel.block)
            values.update(self._read_specials(_by_axis("tid", index)).items())
            self.values_by_warp.append(values)

    def new_cluster(self, indices: list[tuple[int, ...]]) -> Cluster:
        """Return a cluster of the blocks at `indices`, which are in the order of their ranks."""
        cluster = Cluster(self.grid, self.kernel, self.arrays)
        cluster.blocks = [self._block(cluster, index, rank) for rank, index in enumerate(indices)]
        return cluster

    def tasks_of(self, cluster: Cluster) -> dict[Warp, Task[Any]]:
        """Return the work of each warp."""
        warps = (warp for block in cluster.blocks for warp in block.warps)
        return {warp: self.body(warp, warp.live) for warp in warps if warp.live is not None}

    def _block(self, cluster: Cluster, index: tuple[int, ...], rank: int) -> ThreadBlock:
        block = ThreadBlock(cluster, index, SharedMemory(self.kernel))
        known = _by_axis("ctaid", index) | _by_axis("nctaid", self.grid.shape)
        inputs = self._read_specials(known | {"cluster_ctarank": rank})
        for special in self.specials:
            if special not in inputs and special not in self.values_by_warp[0]:
                raise SimulationError(f"the simulator has no special register `{special.name}`")
        base = SHARED_BASE + (rank << RANK_SHIFT)
        addresses = {buffer: np.int32(base + buffer.start) for buffer in self.kernel.shared}
        for number, outer in enumerate(self.values_by_warp):
            values = outer.nested()
            values.update([*inputs.items(), *addresses.items()])
            live = as_mask(number * WARP_SIZE + LANES < self.kernel.threads)
            block.warps.append(Warp(block, number, values, live))
        return block

    def _read_specials(self, known: dict[str, Any]) -> dict[Special, Any]:
        return {s: convert(known[s.name], s.dtype) for s in self.specials if s.name in known}


def _bind_array(kernel: Kernel, parameter: GlobalBuffer | TensorMap, array: Any) -> GlobalMemory:
    name = kernel.name_of(parameter)
    if array.device.kind != "cpu":
        raise LaunchError(f"`{name}` is on {array.device}, but the simulator needs CPU arrays")
    if isinstance(parameter, TensorMap):
        tma.check_map(name, parameter.format, array)
    return GlobalMemory(name, array)


def _by_axis(name: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}.{axis}": value for axis, value in zip("xyz", values, strict=True)}
