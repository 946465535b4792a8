"""Global and shared memory, and `Access`, the one way to read and write either."""

import bisect
import contextlib
import ctypes
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from cute_py.analysis import coordinates_at
from cute_py.errors import LayoutError, RaceError, SimulationError, SourceLine, UninitializedError
from cute_py.hardware import LINE_BYTES, SHARED_BASE_ALIGNMENT, VECTOR_BYTES, WARP_SIZE
from cute_py.ir import Kernel, SharedBuffer
from cute_py.layout import ComposedLayout, Layout, round_up
from cute_py.sim.machine.hierarchy import Warp
from cute_py.sim.races.barriers import BlockLifetime
from cute_py.sim.races.clocks import LaneEvent
from cute_py.sim.races.events import NEVER, AsyncOperation, Atomicity, Event, Race
from cute_py.sim.races.reports import AtomicLog, RaceReport
from cute_py.sim.races.shadow import ShadowMemory
from cute_py.tensor import Strided

SHARED_BASE = 1024  # the system keeps the first kibibyte
RANK_SHIFT = 24  # in a cluster, a shared address holds its block's rank from this bit on

_CELL_TYPES = [np.dtype(name) for name in ("u1", "u2", "u4", "u8", "V16")]


class Extent(NamedTuple):
    """The bytes from `low` to `high` of a memory, which a pointer to `origin` may reach."""

    name: str
    origin: int
    low: int
    high: int
    source: SharedBuffer | Strided | None = None

    def element(self, position: int) -> str:
        """Name the element that holds a byte: by its logical coordinate, if it has one."""
        source = self.source
        layout: Layout | ComposedLayout | None
        if source is None:
            return f"byte {position - self.origin} of `{self.name}`"
        if isinstance(source, SharedBuffer):
            dtype, layout = source.element, source.layout
        else:
            dtype, layout = source.dtype, Layout(source.shape or 1, source.strides or 1)
        offset = dtype.count_in(int(position - self.origin))
        with contextlib.suppress(LayoutError):
            for coordinate in [] if layout is None else coordinates_at(layout, offset):
                return f"`{self.name}[{', '.join(map(str, coordinate))}]`"
        return f"`{self.name}` at offset {offset}"


class Memory:
    """Bytes, viewed as cells of each size, and the extent of each buffer among them."""

    def __init__(self, data: np.ndarray, extents: dict[object, Extent]) -> None:
        self.cells = {dtype.itemsize: data.view(dtype) for dtype in _CELL_TYPES}
        self.extents = extents
        self.shadows: list[tuple[int, ShadowMemory]] = []
        """Each with the position at which it starts, in order. Unchecked memory has none."""
        self.lifetime: BlockLifetime | None = None

    def extent_around(self, position: int) -> Extent:
        """Return the longest-reaching buffer that holds `position`, or an extent with no bytes."""
        around = [x for x in self.extents.values() if x.low <= position < x.high]
        return max(around, key=lambda x: x.high) if around else Extent("shared memory", 0, 0, 0)


class GlobalMemory(Memory):
    """An argument's bytes, in place. A position is as aligned as the real address is."""

    def __init__(self, name: str, array: Strided) -> None:
        self.array = array
        low, high = (array.pointer + array.dtype.bytes_of(end) for end in array.span())
        self.base = base = low - low % VECTOR_BYTES
        self.extent = Extent(name, array.pointer - base, low - base, high - base, array)
        size = round_up(high - base, VECTOR_BYTES) if high > low else 0
        data = memoryview((ctypes.c_uint8 * size).from_address(base) if size else b"")
        super().__init__(np.frombuffer(data, np.uint8), {name: self.extent})


def shared_memory(kernel: Kernel) -> Memory:
    data = np.zeros(round_up(kernel.shared_bytes, SHARED_BASE_ALIGNMENT), np.uint8)
    spans = {buffer: (buffer.start, buffer.start + buffer.bytes) for buffer in kernel.shared}
    return Memory(data, {x: Extent(kernel.name_of(x), x.start, *spans[x], x) for x in spans})


class Access(NamedTuple):
    """Aligned cells of `size` bytes that one instruction touches, known to be in bounds."""

    memory: Memory
    cells: np.ndarray  # the position of each, divided by `size`
    size: int
    warp: Warp
    lanes: np.ndarray | int  # the lane that touches each cell, or the one that touches all
    line: SourceLine | None
    atomicity: Atomicity | None = None

    def read(self) -> np.ndarray:
        """Return the bytes, as (cell, byte)."""
        self.record(writes=False)
        return self.fetch()

    def write(self, data: np.ndarray) -> None:
        """Fill the cells with the bytes of `data`, in order."""
        data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        is_plain = self.atomicity is None
        events = self.record(writes=True, data=data if is_plain else None)
        self.put(data)
        if events and is_plain:
            self._check_lanes_agree(data)

    def fetch(self) -> np.ndarray:
        """Like `read`, unchecked."""
        return self.memory.cells[self.size].take(self.cells).view(np.uint8).reshape(-1, self.size)

    def put(self, data: np.ndarray) -> None:
        """Like `write`, unchecked."""
        if self.cells.size:
            cells = self.memory.cells[self.size]
            cells[self.cells] = np.ascontiguousarray(data).reshape(-1).view(cells.dtype)

    def update(self, change: Callable[..., np.ndarray], *operands: np.ndarray) -> np.ndarray:
        """Set each cell to `change(old, *operands)` and return the old bytes, all as (cell, byte).

        Where a cell occurs more than once, each update sees the one before it. It is unchecked.
        """
        cells = self.memory.cells[self.size]
        old = np.empty((len(self.cells), self.size), np.uint8)
        pending = np.arange(len(self.cells))
        while len(pending):
            places, firsts = np.unique(self.cells[pending], return_index=True)
            turn, pending = pending[firsts], np.delete(pending, firsts)
            old[turn] = cells.take(places).view(np.uint8).reshape(-1, self.size)
            new = change(old[turn], *(operand[turn] for operand in operands))
            cells[places] = new.reshape(-1).view(cells.dtype)
        return old

    def record(
        self, writes: bool, operation: AsyncOperation | None = None, data: np.ndarray | None = None
    ) -> list[Event]:
        """Check the access, and return its event if the race detector keeps one.

        An asynchronous `operation` may use the cells until that event has completed. `data` is
        what a plain store writes.
        """
        memory, cells, size, warp, lanes, line, atomicity = self
        if not cells.size:
            return []
        if writes and isinstance(memory, GlobalMemory) and memory.array.readonly:
            problem = f"this writes to `{memory.extent.name}`, which is read-only"
            raise self.error(0, problem, "Pass a writable array.")
        if warp.clock is None or not memory.shadows:
            return []
        if memory.lifetime and memory is not warp.block.shared and operation is None:
            for lane in np.unique(lanes).tolist():
                memory.lifetime.note_peer_access(LaneEvent(warp.clock, lane, line))
        place = bisect.bisect(memory.shadows, int(cells[0]) * size, key=itemgetter(0))
        start, shadow = memory.shadows[place - 1]
        cells = cells - start // size if start else cells
        epoch = warp.clock.epoch if operation is None else np.full(WARP_SIZE, NEVER)
        event = Event(warp.id, line, cells, size, lanes, writes, data, atomicity, operation, epoch)
        byte = shadow.record(event, warp.clock, self._race_error)
        if byte is not None and warp.block.cluster.uninitialised_read is None:
            problem = f"this reads {self._element(byte)}, which is uninitialised"
            advice = "Write it first, with a barrier in between if another thread does that."
            error = self.error(byte // size, problem, advice, UninitializedError)
            warp.block.cluster.uninitialised_read = error
        return [event]

    def _race_error(self, race: Race) -> SimulationError:
        clocks = [warp.clock for warp in self.warp.block.warps if warp.clock]
        is_shared = not isinstance(self.memory, GlobalMemory)
        report = RaceReport(race, clocks, self.warp.grid.state(AtomicLog), is_shared)
        return report.error(self._element(race.byte))

    def _check_lanes_agree(self, data: np.ndarray) -> None:
        """Refuse a finished store in which two lanes gave one cell different values."""
        stored = self.fetch()
        if isinstance(self.lanes, int) or stored.tobytes() == data.tobytes():
            return
        data = data.reshape(stored.shape)
        for which in np.flatnonzero((stored != data).any(axis=1)).tolist():
            differs = (self.cells == self.cells[which]) & (data != data[which]).any(axis=1)
            others = self.lanes[differs & (self.lanes != self.lanes[which])]
            if len(others):
                problem = (
                    f"lanes {self.lanes[which]} and {others[0]} of warp {self.warp.id.index} write "
                    f"different values to {self._element(which * self.size)} at once"
                )
                advice = "Let one lane write it, or combine the values with `cute.atomic`."
                raise self.error(which, problem, advice, RaceError)

    def _element(self, byte: int) -> str:
        """Name the element at one of the bytes that it touches."""
        position = int(self.cells[byte // self.size]) * self.size + byte % self.size
        return self.memory.extent_around(position).element(position)

    def error(
        self, which: int, problem: str, advice: str, kind: type[SimulationError] = SimulationError
    ) -> SimulationError:
        """Return an error that blames the thread behind cell number `which`."""
        lane = self.lanes if isinstance(self.lanes, int) else self.lanes[which]
        return self.warp.id.error(self.line, lane, problem, advice, kind)


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """Permute the 16-byte chunks of shared addresses, as TMA and wgmma do for rows of `width`."""
    rows = (addresses // LINE_BYTES) % (width // VECTOR_BYTES)
    return np.asarray(addresses ^ (rows * VECTOR_BYTES))
