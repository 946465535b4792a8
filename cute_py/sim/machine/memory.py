"""Global and shared memory, and `Access`, the one way to read and write either."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cute_py.errors import LayoutError, SimulationError, SourceLine
from cute_py.hardware import SHARED_BASE_ALIGNMENT, VECTOR_BYTES, Space
from cute_py.ir import Kernel, SharedBuffer
from cute_py.layout import ComposedLayout, Layout, round_up
from cute_py.sim.lanes import Array
from cute_py.sim.machine.hierarchy import Warp
from cute_py.sim.races.events import AsyncOperation, Event
from cute_py.sim.races.reports import check_stored
from cute_py.tensor import Strided

if TYPE_CHECKING:
    from cute_py.sim.races.watch import GlobalWatch, SharedWatch

SHARED_BASE = 1024  # the system keeps the first kibibyte
RANK_SHIFT = 24  # in a cluster, a shared address holds its block's rank from this bit on

_CELLS: dict[int, Any] = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: "V16"}


def _as_cells(data: Array) -> dict[int, Array]:
    return {size: data.view(cell) for size, cell in _CELLS.items()}


class Extent(NamedTuple):
    """The bytes of a memory that a pointer may reach."""

    name: str
    origin: int
    """Where the pointer points."""
    low: int
    high: int
    source: SharedBuffer | Strided | None = None

    def element(self, position: int) -> str:
        """Name the element that holds a byte: by its logical coordinate, if it has one."""
        from cute_py.analysis import coordinates_at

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


class GlobalMemory:
    """An argument's bytes, in place. A position is as aligned as the real address is."""

    space = Space.GLOBAL

    def __init__(self, name: str, array: Strided) -> None:
        self.array = array
        low, high = (array.pointer + array.dtype.bytes_of(end) for end in array.span())
        self.base = base = low - low % VECTOR_BYTES
        self.extent = Extent(name, array.pointer - base, low - base, high - base, array)
        size = round_up(high - base, VECTOR_BYTES) if high > low else 0
        data: Any = (ctypes.c_uint8 * size).from_address(base) if size else b""
        self.cells = _as_cells(np.frombuffer(data, np.uint8))
        self.watch: GlobalWatch | None = None

    def extent_around(self, position: int) -> Extent:
        """Return its one extent."""
        return self.extent


class SharedMemory:
    """A block's shared memory."""

    space = Space.SHARED

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.cells = _as_cells(
            np.zeros(round_up(kernel.shared_bytes, SHARED_BASE_ALIGNMENT), np.uint8)
        )
        self.watch: SharedWatch | None = None

    def extent_of(self, buffer: SharedBuffer) -> Extent:
        """Return the bytes of `buffer`."""
        name = self._kernel.name_of(buffer)
        return Extent(name, buffer.start, buffer.start, buffer.start + buffer.bytes, buffer)

    def extent_around(self, position: int) -> Extent:
        """Return the longest-reaching buffer that holds `position`, or an extent with no bytes."""
        around = [b for b in self._kernel.shared if b.start <= position < b.start + b.bytes]
        if not around:
            return Extent("shared memory", 0, 0, 0)
        return self.extent_of(max(around, key=lambda buffer: buffer.start + buffer.bytes))


class Atomicity(NamedTuple):
    """What makes an access atomic: it races with no other such access within both scopes."""

    kind: str
    """One of load, store and update."""
    order: str
    """One of relaxed, acquire, release and acq_rel."""
    scope: str
    """One of block, cluster, gpu and system."""
    is_observed: bool = False
    """Whether the kernel uses the value that it reads."""


class Access(NamedTuple):
    """Aligned cells of `size` bytes that one instruction touches, known to be in bounds."""

    memory: GlobalMemory | SharedMemory
    cells: Array
    """The position of each, divided by `size`."""
    size: int
    warp: Warp
    lanes: Array | int
    """The lane that touches each cell, or the one that touches all."""
    line: SourceLine | None
    atomicity: Atomicity | None = None

    def read(self) -> Array:
        """Return the bytes, as (cell, byte)."""
        self._record(writes=False)
        return self.fetch()

    def write(self, data: Array) -> None:
        """Fill the cells with the bytes of `data`, in order."""
        data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        is_plain = self.atomicity is None
        is_watched = self._record(writes=True, data=data if is_plain else None) is not None
        self.put(data)
        if is_watched and is_plain:
            check_stored(self, data)

    def begin(self, operation: AsyncOperation, writes: bool) -> list[Event]:
        """Begin an asynchronous access, which may use the cells until its events have ended."""
        event = self._record(writes, operation=operation)
        return [] if event is None else [event]

    def fetch(self) -> Array:
        """Like `read`, unchecked."""
        return self.memory.cells[self.size].take(self.cells).view(np.uint8).reshape(-1, self.size)

    def put(self, data: Array) -> None:
        """Like `write`, unchecked."""
        if self.cells.size:
            cells = self.memory.cells[self.size]
            cells[self.cells] = np.ascontiguousarray(data).reshape(-1).view(cells.dtype)

    def _record(
        self, writes: bool, data: Array | None = None, operation: AsyncOperation | None = None
    ) -> Event | None:
        memory = self.memory
        if not self.cells.size:
            return None
        if writes and isinstance(memory, GlobalMemory) and memory.array.readonly:
            problem = f"this writes to `{memory.extent.name}`, which is read-only"
            raise self.error(0, problem, "Pass a writable array.")
        return memory.watch.record(self, writes, data, operation) if memory.watch else None

    def update(self, change: Callable[..., Array], *operands: Array) -> Array:
        """Set each cell to `change(old, *operands)` and return the old bytes, all as (cell, byte).

        Where a cell occurs more than once, each update sees the one before it.
        """
        self._record(writes=True)
        return self.apply(change, *operands)

    def apply(self, change: Callable[..., Array], *operands: Array) -> Array:
        """Like `update`, unchecked."""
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

    def element(self, which: int, byte: int = 0) -> str:
        """Name the element at a byte of cell number `which`."""
        position = int(self.cells[which]) * self.size + byte
        return self.memory.extent_around(position).element(position)

    def error(
        self, which: int, problem: str, advice: str, kind: type[SimulationError] = SimulationError
    ) -> SimulationError:
        """Return an error that blames the thread behind cell number `which`."""
        lane = self.lanes if isinstance(self.lanes, int) else self.lanes[which]
        return self.warp.error(self.line, lane, problem, advice, kind)


def swizzle(addresses: Array, width: int) -> Array:
    """Permute the 16-byte chunks of shared addresses, as TMA and wgmma do for rows of `width`."""
    return addresses ^ (((addresses >> 7) & (width // 16 - 1)) << 4)
