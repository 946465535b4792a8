"""What runs a kernel: a grid of clusters of blocks, made of warps."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cute_py.errors import SimulationError, SourceLine
from cute_py.ir import GlobalBuffer, Kernel, Label, Registers, TensorMap
from cute_py.sim.lanes import Coordinate, Mask, WarpId, coordinate_of, restrict
from cute_py.sim.machine.expressions import Values
from cute_py.sim.options import Options
from cute_py.sim.races.clocks import Timeline, WarpClock

if TYPE_CHECKING:
    from cute_py.sim.machine.memory import GlobalMemory, Memory

T = TypeVar("T")


@dataclass(eq=False)
class StateHolder:
    """A level of the hierarchy, at which instruction models can keep their state."""

    _states: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def state(self, kind: Callable[[], T], key: Hashable = None) -> T:
        """Return the one instance of `kind` that it holds under `key`."""
        found: T | None = self._states.get((kind, key))
        if found is None:
            found = self._states[kind, key] = kind()
        return found


@dataclass(eq=False)
class LaunchGrid(StateHolder):
    """One launch, whose clusters run one after another."""

    kernel: Kernel
    shape: Coordinate
    options: Options
    hide_progress: Callable[[], None]
    arrays: dict[GlobalBuffer | TensorMap, GlobalMemory] = field(default_factory=dict)
    running: Warp | None = None

    def special_registers(self, thread: Any, block: Coordinate, rank: int) -> dict[str, Any]:
        """Return their values by name, for the number of a thread or an array of them."""
        tid = coordinate_of(thread, self.kernel.block)
        vectors = {"tid": tid, "ctaid": block, "nctaid": self.shape}
        found = {f"{name}.{'xyz'[i]}": v[i] for name, v in vectors.items() for i in range(3)}
        return found | {"cluster_ctarank": rank}


@dataclass(eq=False)
class Cluster(StateHolder):
    """Blocks that run side by side. Without a cluster shape, each block is a cluster."""

    grid: LaunchGrid
    number: int
    columns: int = 0  # of its vector clocks, so far
    blocks: list[ThreadBlock] = field(default_factory=list)
    pending: list[Callable[[], None]] = field(default_factory=list)
    """The asynchronous work that the random schedule may complete before a wait needs it."""
    at_end: list[Callable[[], None]] = field(default_factory=list)
    """Work that goes on after the last thread has exited."""
    uninitialised_read: SimulationError | None = None

    def new_timeline(self) -> Timeline:
        self.columns += 1
        return Timeline(self.number, self.columns - 1)


@dataclass(eq=False)
class ThreadBlock(StateHolder):
    """Warps that share memory. `at_exit` holds the checks for when the last of them has exited."""

    cluster: Cluster
    index: Coordinate
    shared: Memory
    warps: list[Warp] = field(default_factory=list)
    at_exit: list[Callable[[], None]] = field(default_factory=list)

    @property
    def live_warps(self) -> list[Warp]:
        return [warp for warp in self.warps if warp.live is not None]


class InFlightRegisters(NamedTuple):
    """The flagged elements of a register array, which have a `role` in the wgmma at `line`."""

    storage: np.ndarray
    flags: np.ndarray
    role: str
    line: SourceLine | None


@dataclass(eq=False)
class Warp(StateHolder):
    """Up to 32 threads that run in lockstep. `live` has the lanes that have not exited."""

    id: WarpId
    grid: LaunchGrid
    block: ThreadBlock
    values: Values
    live: Mask | None
    clock: WarpClock | None = None  # None if the checks are off
    line: SourceLine | None = None
    registers: dict[Registers, np.ndarray] = field(default_factory=dict)
    """A value for each variable, and an array (element, lane) for each register array."""
    parked: dict[Label, Mask | None] = field(default_factory=dict)
    """The lanes that have left a labelled statement, and wait to reconverge at its end."""
    in_flight: list[list[InFlightRegisters]] = field(default_factory=lambda: [[]])
    """Those of each wgmma group that no wait has covered, ending with the open group."""
    unfenced: dict[Registers, tuple[np.ndarray, SourceLine | None]] | None = None
    """The elements touched since the last wgmma fence, if there was one, and the last such line."""

    def exit_lanes(self, lanes: Mask) -> None:
        if self.live is not None:
            self.live = restrict(self.live, ~lanes)


class Wait(NamedTuple):
    """What a warp yields when it cannot go on."""

    line: SourceLine | None
    lanes: Mask
    is_over: Callable[[], bool]
    describe: Callable[[], str]


Task: TypeAlias = Generator[Wait | None, None, T]
"""Work that may be suspended. Yielding None lets other warps run."""
