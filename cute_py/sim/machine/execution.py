"""What an instruction's model sees: its operands, in the lanes that execute it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from cute_py.analysis import global_sectors, shared_wavefronts, spell_ranges
from cute_py.errors import OutOfBoundsError, RaceError, SimulationError
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Address, Call, Expr, Fragment, SharedBuffer
from cute_py.sim.lanes import ALL, LANES, Mask, as_bits, first_lane, restrict
from cute_py.sim.machine.expressions import CompiledExpr, ExprCompiler
from cute_py.sim.machine.hierarchy import Task, ThreadBlock, Wait, Warp
from cute_py.sim.machine.memory import RANK_SHIFT, SHARED_BASE, Access, Extent, GlobalMemory, Memory
from cute_py.sim.machine.registers import RegisterOperand, RegisterView
from cute_py.sim.races.barriers import KEEP_ALIVE
from cute_py.sim.races.clocks import LaneEvent
from cute_py.sim.summary import UNKNOWN_LINE, Counts, LaunchSummary

KEEP_ALL_RUNNING = "Keep every thread running, and give those without work a neutral value."

Model: TypeAlias = Callable[..., Task[None] | None]
"""A function of an `Execution` and the instruction's options. One that may wait is a generator."""
ModelT = TypeVar("ModelT", bound=Model)

MODELS: dict[str, Model] = {}


def model(*families: str) -> Callable[[ModelT], ModelT]:
    """Register a function as what the hardware does for instructions of `families`."""

    def register(function: ModelT) -> ModelT:
        MODELS.update(dict.fromkeys(families, function))
        return function

    return register


class CallSite:
    """A `Call`, made ready to run. `iterations` is the count of the `ForEach` around it, or 1."""

    def __init__(
        self, call: Call, compiler: ExprCompiler, iterations: int, summary: LaunchSummary
    ) -> None:
        self.name = call.instruction.family
        self.line = call.line
        self.effects = call.instruction.effects
        self.is_profiled = summary.options.profile
        self.counts = summary.counts[call.line or UNKNOWN_LINE]
        """Those of this line. A model adds all its work but its accesses."""
        self.operands: dict[str, Any] = call.operands
        self.shape = (iterations, WARP_SIZE)
        self.evaluators: dict[str, CompiledExpr] = {}
        self.fragments: dict[str, RegisterOperand] = {}
        for name, operand in call.operands.items():
            if isinstance(operand, Address):
                self.evaluators[name] = compiler.evaluator(operand.offset)
            elif isinstance(operand, Fragment):
                self.fragments[name] = RegisterOperand(compiler, operand, call.line)
            elif isinstance(operand, Expr) and name not in call.instruction.outputs:
                self.evaluators[name] = compiler.evaluator(operand)


@functools.cache
def _every_lane(iterations: int) -> np.ndarray:
    return np.tile(LANES, iterations)


@dataclass(eq=False, slots=True)
class Execution:
    """One warp's execution of an instruction, for all iterations of a `ForEach` at once."""

    site: CallSite
    warp: Warp
    mask: Mask

    def only(self, mask: Mask) -> Execution:
        return Execution(self.site, self.warp, mask)

    @property
    def lanes(self) -> list[int]:
        """The lanes that run, outside a `ForEach`."""
        return self.mask.nonzero()[0].tolist()

    @property
    def issued(self) -> int:
        """The number of iterations in which some lane runs."""
        return self.site.shape[0] if self.mask.ndim == 1 else int(self.mask.any(axis=1).sum())

    def value(self, name: str) -> np.ndarray:
        """Return a scalar operand, or the offset of an address."""
        return self.site.evaluators[name](self.warp.values)

    def values(self, name: str) -> np.ndarray:
        """Like `value`, as (iteration, lane)."""
        return np.broadcast_to(self.value(name), self.site.shape)

    def integer(self, name: str, lane: int) -> int:
        value = self.value(name)
        return int(value[lane] if value.ndim else value)

    def uniform(self, name: str) -> int:
        """Return an operand that has to be the same in all lanes."""
        value = self.value(name)
        common = int(value[first_lane(self.mask)] if value.ndim else value)
        if value.ndim and (others := restrict(self.mask, value != common)) is not None:
            problem = f"operand `{name}` of {self.site.name} differs between the lanes of a warp"
            raise self.error(problem, lane=first_lane(others))
        return common

    def lane_groups(self, *names: str) -> Iterator[tuple[int, int]]:
        """Group the lanes by their values of `names`. Yield each group's first, and all as bits."""
        varying = [value for value in map(self.value, names) if value.ndim]
        rest: Mask | None = self.mask
        while rest is not None:
            lane = first_lane(rest)
            group = rest
            for value in varying:
                group = group & (value == value[lane])
            yield lane, as_bits(group)
            rest = None if group is rest else restrict(rest, ~group)

    def event(self, lane: int) -> LaneEvent:
        """Return this execution in one lane, for the race detector."""
        assert self.warp.clock is not None
        return LaneEvent(self.warp.clock, lane, self.site.line)

    def active(self, value: np.ndarray, *trailing: int) -> np.ndarray:
        """Return the entries of `value` for the iterations and lanes that run, along one axis."""
        shape = (*self.site.shape, *trailing)
        if value.shape != shape:
            whole = np.empty(shape, value.dtype)
            whole[...] = value
            value = whole
        if self.mask is ALL:
            return value.reshape(-1, *trailing)
        return np.asarray(value[np.broadcast_to(self.mask, self.site.shape)])

    def expand(self, data: np.ndarray) -> np.ndarray:
        """Undo `active` on rows of data, with zeros for the lanes that do not run."""
        if self.mask is ALL:
            return data.reshape(*self.site.shape, -1)
        whole = np.zeros((*self.site.shape, data.shape[-1]), data.dtype)
        whole[np.broadcast_to(self.mask, self.site.shape)] = data
        return whole

    def fragment(self, name: str, role: str | None = None) -> RegisterView:
        mask = self.mask if self.mask.ndim == 1 else self.mask[:, None, :]
        view = self.site.fragments[name].view(self.warp, mask, role)
        if len(view.index) != self.site.shape[0]:
            view.index = np.broadcast_to(view.index, (self.site.shape[0], *view.index.shape[1:]))
        return view

    def get_bytes(self, name: str) -> np.ndarray:
        """Return a scalar or a fragment as (iteration, lane, byte)."""
        if name in self.site.fragments:
            values = self.fragment(name).read().swapaxes(1, 2)
        else:
            values = self.values(name)[..., None]
        return np.array(values, order="C").view(np.uint8)

    def set_bytes(self, name: str, data: np.ndarray) -> None:
        """Set a scalar or a fragment from (iteration, lane, byte)."""
        if name in self.site.fragments:
            fragment = self.fragment(name)
            fragment.write(data.view(fragment.storage.dtype).swapaxes(1, 2))
        else:
            values = data.view(self.site.operands[name].dtype.numpy)[..., 0]
            self.set_result(name, values[0] if len(values) == 1 else values)

    def set_result(self, name: str, value: np.ndarray) -> None:
        self.warp.values[self.site.operands[name]] = value

    def pointer(
        self, name: str, peer: ThreadBlock | None = None
    ) -> tuple[Memory, Extent, np.ndarray]:
        """Return an address's memory, the part of it that may be reached, and the positions."""
        address = self.site.operands[name]
        shared = (peer or self.warp.block).shared
        value = self.value(name).astype(np.int64)
        if not isinstance(address, Address):  # a raw shared address
            positions = value % (1 << RANK_SHIFT) - SHARED_BASE
            return shared, shared.extent_around(int(self.active(positions)[0])), positions
        offsets = value * address.dtype.bytes_of(1)
        if isinstance(address.buffer, SharedBuffer):
            extent = shared.extents[address.buffer]
            return shared, extent, offsets + extent.origin
        memory = self.warp.grid.arrays[address.buffer]
        return memory, memory.extent, offsets + memory.extent.origin

    def peer(self, rank: int, lane: int | None = None) -> ThreadBlock:
        """Return the block of the cluster that `lane`, or else every lane, addresses."""
        blocks = self.warp.block.cluster.blocks
        if not 0 <= rank < len(blocks):
            problem = f"a cluster of {len(blocks)} blocks has no block of rank {rank}"
            raise self.error(problem, kind=OutOfBoundsError, lane=lane)
        if not blocks[rank].live_warps:
            problem = f"this addresses block {blocks[rank].index}, which has exited"
            raise self.error(problem, KEEP_ALIVE, RaceError, lane)
        return blocks[rank]

    def accesses(self, name: str, size: int) -> Iterator[tuple[Execution, Access]]:
        """Yield the lanes and the access for each memory, which an operand `rank` may choose."""
        if "rank" not in self.site.operands:
            yield self, self.access(name, size)
            return
        ranks = self.value("rank")
        for rank in np.unique(self.active(ranks)).tolist():
            mask = restrict(self.mask, ranks == rank)
            part = self if mask is None else self.only(mask)
            yield part, part.access(name, size, peer=part.peer(rank))

    def access(
        self, name: str, size: int, reach: np.ndarray | None = None, peer: ThreadBlock | None = None
    ) -> Access:
        """Return the `size` bytes at each lane's address, of which `reach` must be in bounds."""
        memory, extent, positions = self.pointer(name, peer)
        positions = self.active(positions)
        lanes = _every_lane(self.site.shape[0]) if self.mask is ALL else self.active(LANES)
        ends = positions + (size if reach is None else reach)
        faults = (positions < extent.low) | (ends > extent.high) | (positions & (size - 1) != 0)
        if np.count_nonzero(faults):
            i = int(faults.argmax())
            self.check_place(extent, positions[i], ends[i] - positions[i], size, lanes[i])
        access = Access(memory, positions // size, size, self.warp, lanes, self.site.line)
        if self.site.is_profiled:
            self._count(self.site.counts, access, name in self.site.effects.reads)
        return access

    def lane_access(self, lane: int, memory: Memory, cells: np.ndarray, size: int) -> Access:
        """Return one lane's access to many cells, which the caller has checked."""
        return Access(memory, cells, size, self.warp, lane, self.site.line)

    def _count(self, counts: Counts, access: Access, reads: bool) -> None:
        effects = self.site.effects
        active = np.broadcast_to(self.mask, self.site.shape)
        addresses = self.expand(access.cells[:, None] * access.size)[..., 0]
        if not (effects.completion and reads):  # an asynchronous copy counts once, as its write
            counts.widths[access.size] += self.issued
        if isinstance(access.memory, GlobalMemory):
            # Positions, not CPU addresses: an array starts a sector, as it does on a GPU.
            cost = global_sectors(addresses, active, access.size)
            counts.sectors += int(cost.actual.sum())
            counts.ideal_sectors += int(cost.ideal.sum())
            return
        is_plain_load = reads and not (effects.atomic or effects.convergent)
        cost = shared_wavefronts(addresses, active, access.size, load=is_plain_load)
        if access.memory is self.warp.block.shared and not (effects.opaque or effects.synchronises):
            counts.wavefronts += int(cost.actual.sum())
            counts.ideal_wavefronts += int(cost.ideal.sum())
        else:
            counts.other_wavefronts += int(cost.actual.sum())
            counts.ideal_other_wavefronts += int(cost.ideal.sum())

    def checked_position(self, name: str, lane: int, size: int, alignment: int) -> int:
        """Return where one lane's address points, having checked `size` bytes there."""
        _, extent, positions = self.pointer(name)
        position = int(positions[lane] if positions.ndim else positions)
        self.check_place(extent, position, size, alignment, lane)
        return position

    def check_place(self, extent: Extent, start: int, size: int, alignment: int, lane: int) -> None:
        """Refuse bytes that lie outside `extent`, or that are not aligned."""
        name, origin, low, high, _ = extent
        is_inside = low <= start and start + size <= high
        if is_inside and start % alignment == 0:
            return
        what = f"{self.site.name} of {size} bytes at byte {start - origin} of `{name}`"
        if is_inside:
            rule = f"the address of {extent.element(start)} must be a multiple of {alignment}"
            advice = "Align the data, or use a narrower access."
            raise self.error(f"{what} is misaligned: {rule}", advice, lane=lane)
        problem = f"{what} is out of bounds: it spans bytes [{low - origin}, {high - origin})"
        advice = "Check the index, or mask it."
        if high > low:
            nearest = extent.element(low if start < low else high - 1)
            advice = f"The nearest element is {nearest}. {advice}"
        raise self.error(problem, advice, OutOfBoundsError, lane)

    def require_whole_warp(self, but_for_exited: bool = False, advice: str = "") -> None:
        """Refuse a collective instruction that some lanes execute and others do not."""
        if self.mask is ALL:
            return
        expected = self.warp.live if but_for_exited and self.warp.live is not None else ALL
        mask = np.atleast_2d(self.mask)
        missing = expected & ~mask & mask.any(axis=1, keepdims=True)
        if missing.any():
            lanes = spell_ranges(np.flatnonzero(missing.any(axis=0)).tolist())
            raise self.error(
                f"{self.site.name} needs the whole warp, but lanes {lanes} do not execute it",
                advice or "Move it out of code that only some threads of a warp run.",
            )

    def wait_until(self, is_over: Callable[[], bool], describe: Callable[[], str]) -> Task[None]:
        """Suspend the warp until `is_over()`. This is the one way in which a warp waits."""
        if self.warp.grid.options.schedule == "random":
            yield None
        if not is_over():
            yield Wait(self.site.line, self.mask, is_over, describe)

    def error(
        self,
        problem: str,
        advice: str = "",
        kind: type[SimulationError] = SimulationError,
        lane: int | None = None,
    ) -> SimulationError:
        """Return an error at this instruction, blaming `lane` or else the first that runs."""
        lane = first_lane(self.mask) if lane is None else lane
        return self.warp.id.error(self.site.line, lane, problem, advice, kind)
