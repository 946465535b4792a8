"""Global and shared memory, and `Access`, the one way to read and write either."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
from typing import NamedTuple

import numpy as np

from cute_py.analysis import coordinates_at
from cute_py.errors import LayoutError, SimulationError, UninitializedError
from cute_py.hardware import LINE_BYTES, SHARED_BASE_ALIGNMENT, VECTOR_BYTES
from cute_py.ir import Kernel, SharedBuffer
from cute_py.layout import ComposedLayout, Layout, round_up
from cute_py.sim.machine.hierarchy import Wave
from cute_py.sim.races.barriers import PeerAccesses
from cute_py.sim.races.events import TIME_SHIFT, AccessKind
from cute_py.sim.races.ordering import Event, Race
from cute_py.sim.races.reports import AtomicLog, RaceReport
from cute_py.sim.races.shadow import ShadowMemory
from cute_py.tensor import Strided

SHARED_BASE = 1024  # the system keeps the first kibibyte
RANK_SHIFT = 24  # in a cluster, a shared address holds its block's rank from this bit on

CELL_TYPES = {x.itemsize: x for x in map(np.dtype, ("u1", "u2", "u4", "u8", "V16"))}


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
    """Bytes, and the extent of each buffer among them."""

    def __init__(self, data: np.ndarray, extents: dict[object, Extent]) -> None:
        self.data = data
        self.extents = extents

    def extent_around(self, position: int) -> Extent:
        """Return the longest-reaching buffer that holds `position`, or an extent with no bytes."""
        around = [x for x in self.extents.values() if x.low <= position < x.high]
        return max(around, key=lambda x: x.high) if around else Extent("shared memory", 0, 0, 0)

    def element(self, position: int) -> str:
        raise NotImplementedError

    def shadow_at(self, position: int) -> tuple[ShadowMemory | None, int]:
        """Return the shadow of a byte, if it has one, and the position at which that starts."""
        raise NotImplementedError


class GlobalMemory(Memory):
    """An argument's bytes, in place. A position is as aligned as the real address is."""

    def __init__(self, name: str, array: Strided) -> None:
        self.array = array
        low, high = _byte_span(array)
        self.base = base = low - low % VECTOR_BYTES
        self.extent = Extent(name, array.pointer - base, low - base, high - base, array)
        size = round_up(high - base, VECTOR_BYTES) if high > low else 0
        super().__init__(bytes_at(base, size), {name: self.extent})
        self.shadow: tuple[ShadowMemory | None, int] = (None, 0)
        self.is_written: np.ndarray | None = None
        """A flag for each byte, if it comes from `cute.empty` and some have no value yet."""

    @property
    def is_checked(self) -> bool:
        """Whether a read of it could be at fault."""
        return self.shadow[0] is not None or self.is_written is not None

    def element(self, position: int) -> str:
        return self.extent.element(position)

    def shadow_at(self, position: int) -> tuple[ShadowMemory | None, int]:
        return self.shadow


class MappedArray(NamedTuple):
    """The dimensions of a tensor map, innermost first, and the array that it points into."""

    map: Strided
    array: Strided


class MappedMemory(GlobalMemory):
    """What a tensor map reaches of its array, which it may overhang."""

    def __init__(self, name: str, mapped: MappedArray) -> None:
        self.map, array = mapped
        (first, end), (low, high) = _byte_span(self.map), _byte_span(array)
        self.overhangs = first < end and (first < low or end > high)
        super().__init__(name, array if self.overhangs else self.map)
        self.map_origin = self.map.pointer - self.base
        """The position of the map's first element."""


def _byte_span(array: Strided) -> tuple[int, int]:
    low, high = (array.pointer + array.dtype.bytes_of(end) for end in array.span())
    return low, high


def bytes_at(address: int, size: int) -> np.ndarray:
    data = memoryview((ctypes.c_uint8 * size).from_address(address) if size else b"")
    return np.frombuffer(data, np.uint8)


class SharedMemory(Memory):
    """That of all blocks of a wave, each `stride` bytes after the last. Extents are a block's."""

    def __init__(self, kernel: Kernel, blocks: int) -> None:
        self.stride: int = round_up(kernel.shared_bytes, SHARED_BASE_ALIGNMENT)
        extents: dict[object, Extent] = {
            x: Extent(kernel.name_of(x), x.start, x.start, x.start + x.bytes, x)
            for x in kernel.shared
        }
        super().__init__(np.zeros(blocks * self.stride, np.uint8), extents)
        self.shadows: dict[int, ShadowMemory] = {}
        """By where their buffers start, in order. Each buffer has one, for a grain of its own."""

    def element(self, position: int) -> str:
        return self.extent_around(position % self.stride).element(position % self.stride)

    def shadow_at(self, position: int) -> tuple[ShadowMemory | None, int]:
        starts = list(self.shadows)
        return self.shadows[starts[bisect.bisect(starts, position % self.stride) - 1]], 0

    def close(self) -> None:
        for shadow in self.shadows.values():
            shadow.close()


class Access(NamedTuple):
    """Aligned cells of `size` bytes that one instruction touches, known to be in bounds."""

    wave: Wave
    memory: Memory
    cells: np.ndarray  # the position of each, divided by `size`
    size: int
    threads: np.ndarray  # the thread that touches each cell
    kind: AccessKind

    def read(self) -> np.ndarray:
        """Return the bytes, as (cell, byte)."""
        self.record()
        return self.fetch()

    def write(self, data: np.ndarray) -> None:
        """Fill the cells with the bytes of `data`, in order."""
        data = np.ascontiguousarray(data).view(np.uint8)
        self.record(data)
        self.put(data)
        self.wave.launch.has_stored = True

    def fetch(self) -> np.ndarray:
        """Like `read`, unchecked."""
        cells = self.memory.data.view(CELL_TYPES[self.size])
        return cells.take(self.cells).view(np.uint8).reshape(-1, self.size)

    def put(self, data: np.ndarray) -> None:
        """Like `write`, unchecked."""
        if self.cells.size:
            cell = CELL_TYPES[self.size]
            self.memory.data.view(cell)[self.cells] = np.ascontiguousarray(data).ravel().view(cell)

    def part(self, which: np.ndarray | slice) -> Access:
        return self._replace(cells=self.cells[which], threads=self.threads[which])

    def record(self, stored: np.ndarray | None = None) -> None:
        """Check an access that is over at once, or when its thread waits. It writes `stored`."""
        if (found := self.event(stored)) is not None:
            self.check(*found)

    def record_on(self, timelines: np.ndarray, counts: np.ndarray | int) -> None:
        """Check asynchronous accesses: `counts` cells in turn complete on each of `timelines`."""
        if (found := self.event(None, timelines, counts)) is not None:
            self.check(*found)

    def event(
        self,
        stored: np.ndarray | None = None,
        timelines: np.ndarray | None = None,
        counts: np.ndarray | int = 1,
    ) -> tuple[ShadowMemory, Event] | None:
        """Give the access a time, and return it with its shadow if it can race."""
        wave, memory, cells, size, threads, kind = self
        if not cells.size:
            return None
        if isinstance(memory, GlobalMemory):
            self._check_argument(memory)
        if wave.clocks is None:
            return None
        shadow, start = memory.shadow_at(int(cells[0]) * size)
        if shadow is None:
            return None
        time = wave.clocks.log.add(kind, timelines)
        stamps = threads + ((time << TIME_SHIFT) + wave.first_thread)
        if timelines is not None:
            stamps += (np.arange(len(timelines)) << TIME_SHIFT).repeat(counts)
        elif kind.is_remote and kind.operation is None:
            wave.state(PeerAccesses, wave.clocks).note_all(self._owners(), threads, kind.line, wave)
        cells = cells - start // size if start else cells
        is_shared = memory is wave.shared
        event = Event(
            kind, wave.clocks, is_shared, cells, size, threads, stamps, stored, self.fetch
        )
        return shadow, event

    def check(self, shadow: ShadowMemory, event: Event) -> None:
        try:
            byte = shadow.record(event)
        except Race as race:
            report = RaceReport(event, race, self.wave.launch.state(AtomicLog), self.wave.live)
            raise report.error(self._element(race.byte)) from None
        if byte is not None:
            advice = "Write it first, with a barrier in between if another thread does that."
            self._note_uninitialised(byte, advice)

    def error(
        self, which: int, problem: str, advice: str, kind: type[SimulationError] = SimulationError
    ) -> SimulationError:
        """Return an error that blames the thread behind cell number `which`."""
        return self.wave.error(self.kind.line, int(self.threads[which]), problem, advice, kind)

    def _owners(self) -> np.ndarray:
        return np.asarray(self.cells * self.size // self.wave.shared.stride)

    def _check_argument(self, memory: GlobalMemory) -> None:
        kind = self.kind
        if kind.writes and memory.array.readonly:
            problem = f"this writes to `{memory.extent.name}`, which is read-only"
            raise self.error(0, problem, "Pass a writable array.")
        if memory.is_written is None:
            return
        flags = memory.is_written.view(CELL_TYPES[self.size])
        if self.wave.clocks and (not kind.writes or (kind.atomicity and kind.atomicity.updates)):
            is_written = flags.take(self.cells).view(bool)
            if np.count_nonzero(is_written) < len(is_written):
                advice = "It comes from `cute.empty`. Write it first, or start from zeros."
                self._note_uninitialised(int(is_written.argmin()), advice)
        if kind.writes:
            flags[self.cells] = np.ones(self.size, bool).view(flags.dtype)

    def _note_uninitialised(self, byte: int, advice: str) -> None:
        """Keep the error for a while: if the write merely comes later, their race says more."""
        launch = self.wave.launch
        if launch.uninitialised_read is None:
            problem = f"this reads {self._element(byte)}, which is uninitialised"
            error = self.error(byte // self.size, problem, advice, UninitializedError)
            launch.uninitialised_read = error

    def _element(self, byte: int) -> str:
        """Name the element at one of the bytes that it touches."""
        return self.memory.element(
            int(self.cells[byte // self.size]) * self.size + byte % self.size
        )


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """Permute the 16-byte chunks of shared addresses, as TMA and wgmma do for rows of `width`."""
    rows = (addresses // LINE_BYTES) & (width // VECTOR_BYTES - 1)
    return np.asarray(addresses ^ (rows * VECTOR_BYTES))
