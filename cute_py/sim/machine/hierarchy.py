"""What runs a kernel: clusters of blocks, made of warps."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from cute_py.errors import SimulationError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.ir import GlobalBuffer, Kernel, Label, Registers, TensorMap
from cute_py.sim.lanes import Mask, restrict
from cute_py.sim.machine.expressions import Values
from cute_py.sim.options import Options
from cute_py.sim.progress import Progress
from cute_py.sim.selection import Coordinate, coordinate_of

if TYPE_CHECKING:
    from cute_py.sim.machine.memory import GlobalMemory, SharedMemory
    from cute_py.sim.machine.register_hazards import InFlightRegisters
    from cute_py.sim.races.clocks import WarpClock

T = TypeVar("T")


@dataclass(eq=False)
class StateHolder:
    """A level of the machine, at which instruction models can keep their state."""

    _states: dict[Any, Any] = field(default_factory=dict, init=False)

    def state(self, kind: Callable[[], T]) -> T:
        """Return this unit's one instance of `kind`."""
        found = self._states.get(kind)
        if found is None:
            found = self._states[kind] = kind()
        return found


@dataclass(eq=False)
class Grid(StateHolder):
    """One launch, whose clusters run one after another."""

    shape: Coordinate
    options: Options
    progress: Progress


@dataclass(eq=False)
class Cluster(StateHolder):
    """Blocks that run side by side. Without a cluster shape, each block is a cluster."""

    grid: Grid
    kernel: Kernel
    arrays: dict[GlobalBuffer | TensorMap, GlobalMemory]
    blocks: list[ThreadBlock] = field(default_factory=list)
    at_end: list[Callable[[], None]] = field(default_factory=list)
    """Work that goes on after the last thread has exited."""


@dataclass(eq=False)
class ThreadBlock(StateHolder):
    """Warps that share memory."""

    cluster: Cluster
    index: tuple[int, ...]
    shared: SharedMemory
    warps: list[Warp] = field(default_factory=list)
    at_exit: list[Callable[[], None]] = field(default_factory=list)
    """Checks for when its last thread has exited."""

    @property
    def live_warps(self) -> list[Warp]:
        """The warps in which some thread has not exited."""
        return [warp for warp in self.warps if warp.live is not None]


@dataclass(eq=False)
class Warp(StateHolder):
    """Up to 32 threads that run in step."""

    block: ThreadBlock
    index: int
    values: Values
    live: Mask | None
    """The lanes that have not exited."""
    registers: dict[Registers, Any] = field(default_factory=dict)
    """A value for each variable, and an array (element, lane) for each register array."""
    parked: dict[Label, Mask | None] = field(default_factory=dict)
    """The lanes that have left a labelled statement, and wait at its end for the others."""
    claims: dict[int, list[InFlightRegisters]] = field(default_factory=dict)
    """What unfinished wgmmas use of each register array, by the identity of its storage."""
    unfenced: dict[Registers, InFlightRegisters] | None = None
    """The registers that it has touched since its last wgmma fence, if there was one."""
    clock: WarpClock | None = None
    """What its lanes know of other threads, unless the checks are off."""

    def retire(self, lanes: Mask) -> None:
        """Let `lanes` exit from the kernel."""
        if self.live is not None:
            self.live = restrict(self.live, ~lanes)

    def error(
        self,
        line: SourceLine | None,
        lane: int,
        problem: str,
        advice: str = "",
        kind: type[SimulationError] = SimulationError,
    ) -> SimulationError:
        """Return an error that says which thread met `problem`."""
        shape, number = self.block.cluster.kernel.block, self.index * WARP_SIZE + int(lane)
        thread = number if shape[1:] == (1, 1) else coordinate_of(number, shape)
        return kind(f"{problem} (block {self.block.index}, thread {thread})", advice, line)


class Wait(NamedTuple):
    """What a warp yields when it cannot go on."""

    line: SourceLine | None
    lanes: Mask
    is_over: Callable[[], bool]
    describe: Callable[[], str]


Task: TypeAlias = Generator[Wait | None, None, T]
"""Work that may be interrupted. Yielding None lets other warps have a turn."""
