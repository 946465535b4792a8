"""A simulated launch: binds the arguments, and makes the waves that the scheduler runs."""

from __future__ import annotations

import bdb
import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from cute_py.errors import LaunchError, SimulationError
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Expr, GlobalBuffer, Kernel, Parameter, TensorMap
from cute_py.sim.grid import Grid
from cute_py.sim.instructions.copy import tma
from cute_py.sim.interpreter.program import Program, program_of
from cute_py.sim.interpreter.scheduler import Scheduler
from cute_py.sim.machine import empty
from cute_py.sim.machine.expressions import FixedValues, Lifetime, squeezed
from cute_py.sim.machine.hierarchy import Launch, Wave
from cute_py.sim.machine.memory import (
    RANK_SHIFT,
    SHARED_BASE,
    GlobalMemory,
    MappedArray,
    MappedMemory,
    SharedMemory,
)
from cute_py.sim.options import Options
from cute_py.sim.progress import ProgressBar
from cute_py.sim.races.clocks import Checker
from cute_py.sim.races.events import EventLog, SyncScope
from cute_py.sim.races.shadow import ShadowMemory, Usage, shadowed_spans
from cute_py.sim.races.vector_clock import ReleaseLog
from cute_py.sim.summary import LaunchSummary, SimulationRun
from cute_py.tensor import Strided, convert

# Once glibc has freed a mapping so large, it keeps smaller arrays on its heap. Otherwise each
# temporary is mapped and faulted in anew, which takes a quarter of the time.
np.empty(16 << 20, np.uint8)


def simulate(
    kernel: Kernel,
    shape: tuple[int, int, int],
    arguments: Sequence[Any],
    options: Options,
    runs: Sequence[SimulationRun] = (),
) -> None:
    """Run a lowered kernel on the CPU, changing its arrays in place, if that is within the limit.

    `arguments` has a number for each scalar parameter, and a `Strided` for each pointer, and a
    `MappedArray` for each tensor map. Each of `runs` gets a summary of the launch. The grid's
    `shape` is a multiple of the kernel's cluster shape.
    """
    program = program_of(kernel)
    grid = Grid(shape, options.blocks, kernel.block, kernel.cluster or (1, 1, 1))
    summary = LaunchSummary(kernel.name, shape, kernel.threads, options)
    for run in runs:
        run.launches.append(summary)
    progress = ProgressBar(kernel.name, grid.most_clusters * grid.cluster_blocks, options.progress)
    checker = None
    if options.checks:
        usage = program.usage
        checker = Checker(
            grid, EventLog(), ReleaseLog(), frozenset(usage.rows), usage.block_timelines
        )
    launch = Launch(
        kernel,
        grid,
        options,
        summary,
        checker,
        lambda: progress.show(summary.blocks_run),
        progress.close,
    )
    if options.schedule == "random":
        launch.dice = random.Random(options.seed)
    waves = _Waves(launch, program)
    scheduler = Scheduler(launch, program, program.wave_clusters, waves.start)
    try:
        _require_quick(launch, program, arguments)
        with np.errstate(all="ignore"):
            waves.bind(arguments)
            scheduler.run()
    except BaseException as error:
        summary.error = type(error).__name__
        if isinstance(error, KeyboardInterrupt):
            error.add_note(f"Simulating {kernel.name}, {scheduler.position()}")
        if isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
            raise error.with_traceback(None) from None  # the simulator's own stack says nothing
        if isinstance(error, SimulationError):
            for line, reason in summary.not_checked:
                if line != error.line:
                    error.add_note(f"This may follow from {line}, where {reason}.")
        raise
    finally:
        progress.close()
        waves.close()


def _require_quick(launch: Launch, program: Program, arguments: Sequence[Any]) -> None:
    """Refuse a launch that was probably meant for a GPU."""
    options = launch.options
    if options.time_limit is None:
        return
    seconds = program.estimator.seconds(launch.grid, program.wave_clusters, arguments, options)
    if seconds > options.time_limit:
        raise LaunchError(
            f"the tensors are on the CPU, where simulating {launch.kernel.name} "
            f"would take about {seconds:.{0 if seconds >= 10 else 2}f} s",
            "Move them to a GPU, check a few blocks with `cute.simulation(blocks=[0, -1])`, "
            "or ask for it: `with cute.simulation(time_limit=None):`.",
        )


class _Waves:
    """Makes the waves of a launch, with the values and the memories that they start with."""

    def __init__(self, launch: Launch, program: Program) -> None:
        self._launch = launch
        self._program = program
        self._scalars: dict[Expr, Any] = {}
        self._by_size: dict[int, FixedValues] = {}
        """What is the same in all waves of some number of blocks."""

    def bind(self, arguments: Sequence[Any]) -> None:
        launch = self._launch
        for parameter, argument in zip(launch.kernel.parameters, arguments, strict=True):
            if isinstance(parameter, Parameter):
                dtype = parameter.dtype
                value = convert(argument, dtype) if dtype.is_float else dtype(argument)
                self._scalars[parameter] = value
            else:
                launch.arrays[parameter] = self._memory(parameter, argument)
        if launch.checker:
            self._shadow_arguments(launch.checker.log)

    def start(self, blocks: range) -> Wave:
        launch, grid, kernel = self._launch, self._launch.grid, self._launch.kernel
        fixed = self._of_launch(len(blocks)).nested()
        numbers = np.arange(blocks.start, blocks.stop).repeat(grid.block_warps)[:, None]
        registers = grid.block_registers(numbers if len(blocks) > 1 else blocks.start)
        fixed.update(self._specials(registers, Lifetime.BLOCK))
        if kernel.shared:
            rank = squeezed(np.asarray(registers["cluster_ctarank"], np.int32))[()]
            base = SHARED_BASE + (rank << RANK_SHIFT)
            fixed.update({buffer: base + buffer.start for buffer in kernel.shared})
        shared = SharedMemory(kernel, len(blocks))
        if launch.checker:
            reach = SyncScope.CLUSTER if grid.cluster_blocks > 1 else SyncScope.BLOCK
            for start, usage in self._program.usage.shared_spans.items():
                shared.shadows[start] = ShadowMemory(
                    len(shared.data), reach, usage, launch.checker.log
                )
        return Wave(launch, blocks, fixed, shared)

    def close(self) -> None:
        launch = self._launch
        is_whole = launch.summary.blocks_run == math.prod(launch.grid.shape)
        self._by_size.clear()
        for parameter, memory in launch.arrays.items():
            if parameter in launch.kernel.written:
                empty.after_writing(memory, is_whole and not launch.summary.not_checked)
            if shadow := memory.shadow[0]:
                shadow.close()

    def _of_launch(self, blocks: int) -> FixedValues:
        if blocks not in self._by_size:
            grid = self._launch.grid
            if len(self._by_size) > 1:
                self._by_size.popitem()  # the first size is the usual one
            fixed = self._by_size[blocks] = self._program.compiler.constants.nested()
            threads = np.arange(blocks * grid.block_threads, dtype=np.int32).reshape(-1, WARP_SIZE)
            fixed.update(self._scalars)
            fixed.update(self._specials(grid.thread_registers(threads), Lifetime.LAUNCH))
        return self._by_size[blocks]

    def _specials(self, known: dict[str, Any], lifetime: Lifetime) -> dict[Expr, Any]:
        specials = self._program.specials[lifetime]
        for special in specials:
            if special.name not in known:
                raise SimulationError(f"the simulator has no special register `{special.name}`")
        return {x: squeezed(np.asarray(known[x.name], x.dtype.numpy))[()] for x in specials}

    def _memory(
        self, parameter: GlobalBuffer | TensorMap, argument: Strided | MappedArray
    ) -> GlobalMemory:
        name = self._launch.kernel.name_of(parameter)
        mapped = argument if isinstance(argument, MappedArray) else MappedArray(argument, argument)
        array = mapped.array
        if array.device.kind != "cpu":
            raise LaunchError(f"`{name}` is on {array.device}, but the simulator needs CPU arrays")
        if isinstance(parameter, TensorMap):
            tma.check_map(name, parameter.format, mapped.map)
            memory: GlobalMemory = MappedMemory(name, mapped)
        else:
            memory = GlobalMemory(name, array)
        memory.is_written = empty.written_flags(memory, parameter in self._program.usage.read)
        return memory

    def _shadow_arguments(self, events: EventLog) -> None:
        """Shadow the arguments that the kernel can write. Those that overlap share one shadow."""
        arrays, usages = self._launch.arrays, self._program.usage.buffers
        threads = self._launch.grid.most_clusters * self._launch.grid.cluster_threads
        spans = {p: (x.base + x.extent.low, x.base + x.extent.high) for p, x in arrays.items()}
        for low, high in shadowed_spans(spans.values()):
            inside = [parameter for parameter, span in spans.items() if low <= span[0] < high]
            if not self._launch.kernel.written.isdisjoint(inside):
                usage = functools.reduce(Usage.join, (usages.get(x, Usage()) for x in inside))
                shadow = ShadowMemory(high - low, SyncScope.GPU, usage, events, threads)
                for parameter in inside:
                    arrays[parameter].shadow = shadow, low - arrays[parameter].base
