"""What an instruction's model sees: its operands, in the lanes that execute it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cute_py.errors import OutOfBoundsError, RaceError, SimulationError
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Address, Call, Expr, Fragment, SharedBuffer
from cute_py.sim.lanes import ALL, LANES, Array, Mask, first, restrict, spell_ranges
from cute_py.sim.machine.expressions import CompiledExpr, ExprCompiler
from cute_py.sim.machine.hierarchy import Task, ThreadBlock, Wait, Warp
from cute_py.sim.machine.memory import (
    RANK_SHIFT,
    SHARED_BASE,
    Access,
    Extent,
    GlobalMemory,
    SharedMemory,
)
from cute_py.sim.machine.register_hazards import check_unclaimed
from cute_py.sim.machine.registers import Indexer, gather, indexer, scatter
from cute_py.sim.profile import Counts
from cute_py.sim.races.lifetime import KEEP_ALIVE

KEEP_ALL_RUNNING = "Keep every thread running, and give those without work a neutral value."

Model = TypeVar("Model", bound=Callable[..., Any])

MODELS: dict[str, Callable[..., Any]] = {}
"""By family: a function of an `Execution` and the options. One that may wait is a generator."""


def model(*families: str) -> Callable[[Model], Model]:
    """Register a function as what the hardware does for instructions of `families`."""

    def register(function: Model) -> Model:
        MODELS.update(dict.fromkeys(families, function))
        return function

    return register


class CallSite:
    """A `Call`, made ready to run. `iterations` is the count of the `ForEach` around it, or 1."""

    def __init__(
        self, call: Call, expressions: ExprCompiler, iterations: int, counts: Counts | None
    ) -> None:
        self.name = call.instruction.family
        """For error messages."""
        self.line = call.line
        self.effects = call.instruction.effects
        self.counts = counts
        """If there is a profile, those of this line. A model adds all its work but its accesses."""
        self.operands: dict[str, Any] = call.operands
        self.shape = (iterations, WARP_SIZE)
        self.evaluators: dict[str, CompiledExpr] = {}
        self.indexers: dict[str, Indexer] = {}
        for name, operand in call.operands.items():
            if isinstance(operand, Address):
                self.evaluators[name] = expressions.evaluator(operand.offset)
            elif isinstance(operand, Fragment):
                self.indexers[name] = indexer(
                    expressions, operand.registers, operand.start, operand.offsets, call.line
                )
            elif isinstance(operand, Expr) and name not in call.instruction.outputs:
                self.evaluators[name] = expressions.evaluator(operand)


class RegisterView(NamedTuple):
    """The registers of a fragment operand, whose values have axes (iteration, element, lane)."""

    storage: Array
    places: Array
    mask: Mask

    def read(self) -> Array:
        """Return the values that the registers hold now."""
        return gather(self.storage, self.places)

    def write(self, values: Array) -> None:
        """Set the registers."""
        scatter(self.storage, self.places, values, self.mask)


@functools.cache
def _every_lane(iterations: int) -> Array:
    return np.tile(LANES, iterations)


class Execution:
    """One warp's execution of an instruction, for all iterations of a `ForEach` at once."""

    __slots__ = ("mask", "site", "warp")

    def __init__(self, site: CallSite, warp: Warp, mask: Mask) -> None:
        self.site, self.warp, self.mask = site, warp, mask

    def only(self, mask: Mask) -> Execution:
        """Return the same execution, in other lanes."""
        return Execution(self.site, self.warp, mask)

    @property
    def issued(self) -> int:
        """The number of iterations in which some lane runs."""
        return int(np.broadcast_to(self.mask, self.site.shape).any(axis=1).sum())

    def value(self, name: str) -> Any:
        """Return a scalar operand, or the offset of an address."""
        return self.site.evaluators[name](self.warp.values)

    def integer(self, name: str, lane: int) -> int:
        """Return one lane's value of a scalar operand."""
        return _in_lane(self.value(name), lane)

    def uniform(self, name: str) -> int:
        """Return an operand that has to be the same in all lanes."""
        (lane, _), *others = self.distinct(name)
        if others:
            problem = f"operand `{name}` of {self.site.name} differs between the lanes of a warp"
            raise self.error(problem, lane=others[0][0])
        return self.integer(name, lane)

    def distinct(self, *names: str) -> list[tuple[int, int]]:
        """Group the lanes by their values of `names`. Return a lane of each group, and its size."""
        lanes = self.mask.nonzero()[0]
        varying = [value for value in map(self.value, names) if value.ndim]
        if not varying or len(lanes) == 1:
            return [(int(lanes[0]), len(lanes))]
        keys = list(zip(*(value[lanes].tolist() for value in varying), strict=True))
        return [(int(lanes[keys.index(key)]), count) for key, count in Counter(keys).items()]

    def active(self, value: Any, *trailing: int) -> Array:
        """Return the entries of `value` for the iterations and lanes that run, along one axis."""
        shape = (*self.site.shape, *trailing)
        if value.shape != shape:
            whole = np.empty(shape, value.dtype)
            whole[...] = value
            value = whole
        if self.mask is ALL:
            return value.reshape(-1, *trailing)
        return value[np.broadcast_to(self.mask, self.site.shape)]

    def expand(self, data: Array) -> Array:
        """Undo `active` on rows of data, with zeros for the lanes that do not run."""
        if self.mask is ALL:
            return data.reshape(*self.site.shape, -1)
        whole = np.zeros((*self.site.shape, data.shape[-1]), data.dtype)
        whole[np.broadcast_to(self.mask, self.site.shape)] = data
        return whole

    def fragment(self, name: str, role: str | None = None) -> RegisterView:
        """Return the registers of a fragment operand. Only a wgmma gives them a `role`."""
        mask = self.mask if self.mask.ndim == 1 else self.mask[:, None, :]
        registers = self.site.operands[name].registers
        places = self.site.indexers[name](self.warp, mask)
        check_unclaimed(self.warp, registers, places, mask, self.site.line, role)
        if len(places) != self.site.shape[0]:
            places = np.broadcast_to(places, (self.site.shape[0], *places.shape[1:]))
        return RegisterView(self.warp.registers[registers], places, mask)

    def get_bytes(self, name: str) -> Array:
        """Return a scalar or a fragment as (iteration, lane, byte)."""
        if name in self.site.indexers:
            values = self.fragment(name).read().swapaxes(1, 2)
        else:
            values = np.broadcast_to(self.value(name), self.site.shape)[..., None]
        return np.array(values, order="C").view(np.uint8)

    def set_bytes(self, name: str, data: Array) -> None:
        """Set a scalar or a fragment from (iteration, lane, byte)."""
        if name in self.site.indexers:
            fragment = self.fragment(name)
            fragment.write(data.view(fragment.storage.dtype).swapaxes(1, 2))
        else:
            values = data.view(self.site.operands[name].dtype.numpy)[..., 0]
            self.define(name, values[0] if len(values) == 1 else values)

    def define(self, name: str, value: Any) -> None:
        """Give a scalar result its value."""
        self.warp.values[self.site.operands[name]] = value

    def pointer(
        self, name: str, peer: ThreadBlock | None = None
    ) -> tuple[GlobalMemory | SharedMemory, Extent, Any]:
        """Return an address's memory, the part of it that may be reached, and the positions."""
        address, block = self.site.operands[name], peer or self.warp.block
        value = self.value(name).astype(np.int64)
        if not isinstance(address, Address):
            positions = value % (1 << RANK_SHIFT) - SHARED_BASE
            extent = block.shared.extent_around(int(self.active(positions)[0]))
            return block.shared, extent, positions
        memory: GlobalMemory | SharedMemory
        if isinstance(address.buffer, SharedBuffer):
            memory, extent = block.shared, block.shared.extent_of(address.buffer)
        else:
            memory = block.cluster.arrays[address.buffer]
            extent = memory.extent
        return memory, extent, value * (address.dtype.bits // 8) + extent.origin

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
        self, name: str, size: int, reach: Any = None, peer: ThreadBlock | None = None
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
        return Access(memory, positions // size, size, self.warp, lanes, self.site.line)

    def checked_position(self, name: str, lane: int, size: int, alignment: int) -> int:
        """Return where one lane's address points, having checked `size` bytes there."""
        _, extent, positions = self.pointer(name)
        position = _in_lane(positions, lane)
        self.check_place(extent, position, size, alignment, lane)
        return position

    def check_place(self, extent: Extent, start: int, size: int, alignment: int, lane: int) -> None:
        """Refuse bytes that lie outside `extent`, or that are not aligned."""
        if extent.low <= start and start + size <= extent.high and start % alignment == 0:
            return
        offset = start - extent.origin
        what = f"{self.site.name} of {size} bytes at byte {offset} of `{extent.name}`"
        if start < extent.low or start + size > extent.high:
            low, high = extent.low - extent.origin, extent.high - extent.origin
            problem = f"{what} is out of bounds: it spans bytes [{low}, {high})"
            edge = extent.low if start < extent.low else extent.high - 1
            nearest = f"The nearest element is {extent.element(edge)}. " if high > low else ""
            raise self.error(
                problem, f"{nearest}Check the index, or mask it.", OutOfBoundsError, lane
            )
        problem = (
            f"{what} is misaligned: the address of {extent.element(start)} must be a multiple of "
            f"{alignment}"
        )
        raise self.error(problem, "Align the data, or use a narrower access.", lane=lane)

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
        """Hold the warp until `is_over()`. This is the one way in which a warp waits."""
        if self.warp.block.cluster.grid.options.schedule == "random":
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
        lane = first(self.mask)[-1] if lane is None else lane
        return self.warp.error(self.site.line, lane, problem, advice, kind)


def _in_lane(value: Any, lane: int) -> int:
    return int(value[lane] if value.ndim else value)
