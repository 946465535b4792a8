"""TMA: a load lands at the latest when its barrier is waited for, and a store when its group is."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cute_py.atoms import MAX_BOX_EXTENT, MAX_EXTENT, MAX_RANK, STRIDE_LIMIT, TensorMapFormat
from cute_py.errors import LaunchError, OutOfBoundsError, RaceError
from cute_py.hardware import SHARED_BASE_ALIGNMENT, TMA_TILE_ALIGNMENT, VECTOR_BYTES
from cute_py.sim.instructions.sync.mbarrier import barrier_positions, find_barrier
from cute_py.sim.lanes import run_starts
from cute_py.sim.machine.asynchronous import AsyncGroups, may_complete
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import CELL_TYPES, Access, MappedMemory, swizzle
from cute_py.sim.races.events import AccessKind, AsyncOperation, Atomicity, Row
from cute_py.sim.races.mbarrier import Copy
from cute_py.tensor import Strided

_MULTICAST_BITS = 16
_LOAD = AsyncOperation(
    "TMA load",
    "A TMA load is over only for threads that have waited for its phase of the mbarrier, and that "
    "phase must expect its bytes: `arrive(expect_bytes=...)`.",
    is_async_proxy=True,
)


def check_map(name: str, format: TensorMapFormat, array: Strided) -> None:
    """Refuse a tensor map that the driver would not encode, or whose end no coordinate reaches."""
    if 0 in array.shape:  # it is never encoded, and every box is clipped
        return
    bytes_of = format.dtype.bytes_of
    box = format.box
    modes = zip(array.shape, array.strides, strict=True)
    strides = [bytes_of(stride) if extent > 1 else None for extent, stride in modes]
    rules = {
        "have the rank of its box, from 1 to 5": 1 <= format.rank == len(array.shape) <= MAX_RANK,
        "have extents up to 2**31": all(n <= MAX_EXTENT for n in array.shape),
        "start at a multiple of 16 bytes": array.pointer % VECTOR_BYTES == 0,
        "be contiguous in its first dimension": strides[:1] in ([None], [bytes_of(1)]),
        "have strides that are non-negative multiples of 16 bytes, below 2**40": all(
            x is None or (0 <= x < STRIDE_LIMIT and x % VECTOR_BYTES == 0) for x in strides[1:]
        ),
        "have a box with sides from 1 to 256": all(1 <= side <= MAX_BOX_EXTENT for side in box),
        "have box rows that are a multiple of 16 bytes, and as wide as its swizzle": all(
            row % VECTOR_BYTES == 0 and format.swizzle_bytes in (0, row)
            for row in map(bytes_of, box[:1])
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise LaunchError(f"the tensor map `{name}` must {rule}, but is {array} with box {box}")


class Footprint(NamedTuple):
    """The cells of `size` bytes that boxes have in their tensor, as (box, cell)."""

    cells: np.ndarray
    size: int
    inside: np.ndarray | None
    """Which of them exist, unless all do."""


class Boxes:
    """A copy for each thread. A box is numbered densely, the innermost dimension fastest."""

    def __init__(self, call: Execution, shared_operand: str) -> None:
        self.call = call
        self.format: TensorMapFormat = call.site.operands["map"].format
        tensor = call.wave.launch.arrays[call.site.operands["map"]]
        assert isinstance(tensor, MappedMemory)
        self.tensor = tensor
        sides = [call.each(f"x{i}").tolist() for i in range(self.format.rank)]
        self.corners: list[tuple[int, ...]] = list(zip(*sides, strict=True))
        for thread, start in zip(call.threads, sides[0], strict=True):
            if start % self.format.dtype.count_in(VECTOR_BYTES):
                raise call.error(
                    f"a TMA box of `{self.tensor.extent.name}` starts at element {start} of a row, "
                    f"but must start at a multiple of {VECTOR_BYTES} bytes",
                    thread=thread,
                )
        size = self.format.box_bytes
        _, self._positions = call.positions(shared_operand, size, TMA_TILE_ALIGNMENT)
        call.count(tma_bytes=len(self.corners) * size)

    def in_global(self) -> Footprint:
        array, box = self.tensor.map, self.format.box
        pairs = zip(zip(*self.corners, strict=True), box, array.shape, strict=True)
        fits = [min(starts) >= 0 and max(starts) + side <= n for starts, side, n in pairs]
        vector = self.format.dtype.count_in(VECTOR_BYTES)
        step = vector if fits[0] or array.shape[0] % vector == 0 else 1
        corners = np.array(self.corners)
        if all(fits):
            starts = self._cells(corners @ np.array(array.strides), VECTOR_BYTES)
            cells = starts[:, None] + _offsets(box, array.strides, step)
            return self._checked(Footprint(cells, VECTOR_BYTES, None))
        ranges = np.ix_(*(np.arange(0, n, 1 if i else step) for i, n in enumerate(box)))
        starts = corners.T.reshape(len(box), -1, *[1] * len(box))
        return self.elements_at(
            [x + index.T for x, index in zip(starts, ranges, strict=True)], step
        )

    def elements_at(self, indices: Sequence[np.ndarray], step: int = 1) -> Footprint:
        """Return cells of `step` elements, given indices that broadcast to (box, *its sides)."""
        array = self.tensor.map
        size = self.format.dtype.bytes_of(step)
        offsets, inside = np.array(0), np.array(True)
        for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
            offsets = index * stride + offsets
            inside = (index >= 0) & (index < extent) & inside
        cells = self._cells(offsets, size).reshape(len(offsets), -1)
        return self._checked(Footprint(cells, size, inside.reshape(len(cells), -1)))

    def _cells(self, offsets: np.ndarray, size: int) -> np.ndarray:
        """Return the cells at offsets into the map. Like addresses, int64 wraps at 2**64."""
        return np.asarray(
            (offsets * self.format.dtype.bytes_of(1) + self.tensor.map_origin) // size
        )

    def _checked(self, footprint: Footprint) -> Footprint:
        """Refuse elements that the map has, but that lie outside its array."""
        if not self.tensor.overhangs:
            return footprint
        cells, size, inside = footprint
        extent = self.tensor.extent
        stray = (cells < -(-extent.low // size)) | (cells >= extent.high // size)
        for box, cell in np.argwhere(stray if inside is None else stray & inside)[:1]:
            start = int(cells[box, cell]) * size
            self.call.check_place(extent, start, size, size, self.call.threads[box])
        return footprint

    def load(self, footprint: Footprint) -> None:
        """Start filling each box from the tensor where it is inside that, and with zeros."""
        call, wave = self.call, self.call.wave
        boxes, blocks = self._receivers()
        threads = call.threads[boxes]
        moved = (blocks - call.blocks[boxes]) * wave.shared.stride
        places = (barrier_positions(call)[boxes] + moved).tolist()
        barriers = [
            find_barrier(call, *pair) for pair in zip(places, threads.tolist(), strict=True)
        ]
        copies: list[Copy | None] = [None] * len(boxes)
        targets = self._positions[boxes] + moved
        if clocks := wave.clocks:
            issues = [call.event(call.threads[box : box + 1]) for box in range(len(self.corners))]
            for box, barrier in zip(boxes, barriers, strict=True):
                assert barrier.checks is not None
                barrier.checks.check_initialised(issues[box], is_copy=True)
            # The bytes order nothing but their own copy.
            released = [clocks.release(x.threads, Row.INIT_FENCED) for x in issues]
            timelines = np.array([barrier.timeline for barrier in barriers])
            self._record_load(footprint, boxes, targets, timelines)
            copies = [Copy(issues[box], released[box]) for box in boxes]
        for box, start, barrier, copy in zip(
            boxes, targets.tolist(), barriers, copies, strict=True
        ):
            move = functools.partial(self._move_in, footprint, box, start)
            barrier.start_copy(wave, self.format.box_bytes, move, copy)

    def stored(self) -> tuple[Access, Access]:
        """Return the shared source and the global destination of what lies inside the tensor."""
        for corner, thread in zip(self.corners, self.call.threads, strict=True):
            self._check_store(corner, thread)
        footprint = self.in_global()
        _, size, inside = footprint
        # What is clipped need not hold a value.
        whole = None if inside is None else inside[:, :: VECTOR_BYTES // size]
        source = Footprint(
            np.array([*map(self._in_shared, self._positions.tolist())]), VECTOR_BYTES, whole
        )
        threads = self.call.threads
        return self._access(source, threads, True), self._access(footprint, threads, False)

    def _receivers(self) -> tuple[list[int], np.ndarray]:
        """Return a box for each block that receives one, and those blocks."""
        call = self.call
        if "mask" not in call.site.operands:
            return list(range(len(self.corners))), call.blocks
        pairs = itertools.product(enumerate(call.each("mask").tolist()), range(_MULTICAST_BITS))
        chosen = [(box, rank) for (box, mask), rank in pairs if mask >> rank & 1]
        boxes = [box for box, _ in chosen]
        return boxes, call.peers(np.array([rank for _, rank in chosen], int), call.threads[boxes])

    def _in_shared(self, start: int) -> np.ndarray:
        """Return the 16-byte cells of a box that begins at `start`."""
        phase = start % SHARED_BASE_ALIGNMENT
        cells = _swizzled(phase, self.format.box_bytes, self.format.swizzle_bytes or VECTOR_BYTES)
        return np.asarray(cells + (start - phase) // VECTOR_BYTES)

    def _access(self, footprint: Footprint, threads: np.ndarray, is_shared: bool) -> Access:
        cells, size, inside = footprint
        call = self.call
        memory = call.wave.shared if is_shared else self.tensor
        threads = threads.repeat(cells.shape[1] if inside is None else inside.sum(axis=1))
        listed = cells.reshape(-1) if inside is None else cells[inside]
        kind = AccessKind(call.site.line, is_shared, operation=_LOAD)
        return Access(call.wave, memory, listed, size, threads, kind)

    def _record_load(
        self, footprint: Footprint, boxes: list[int], targets: np.ndarray, timelines: np.ndarray
    ) -> None:
        threads = self.call.threads[boxes]
        cells, size, inside = footprint
        try:
            if self.tensor.is_checked:
                inside = None if inside is None else inside[boxes]
                counts = cells.shape[1] if inside is None else inside.sum(axis=1)
                source = self._access(Footprint(cells[boxes], size, inside), threads, False)
                source.record_on(timelines, counts)
            # A box is one range of shared memory, which is recorded in cells as large as can be.
            size = math.gcd(*targets.tolist(), self.format.box_bytes, SHARED_BASE_ALIGNMENT)
            lines = targets[:, None] // size + np.arange(self.format.box_bytes // size)
            target = self._access(Footprint(lines, size, None), threads, True)
            target.record_on(timelines, lines.shape[1])
        except RaceError as race:
            if self.call.lanes.issued == len(self.corners):
                raise
            advice = "Several lanes issue this load: is `if cute.elect_one():` missing?"
            raise RaceError(race.problem, f"{advice}\n{race.advice}", race.line) from None

    def _move_in(self, footprint: Footprint, box: int, start: int) -> None:
        cells, size, inside = footprint
        source = self.tensor.data.view(CELL_TYPES[size])
        if inside is None:
            values = source.take(cells[box])
        else:
            values = np.zeros(cells.shape[1], source.dtype)
            values[inside[box]] = source.take(cells[box][inside[box]])
        vector = CELL_TYPES[VECTOR_BYTES]
        self.call.wave.shared.data.view(vector)[self._in_shared(start)] = values.view(vector)

    def _check_store(self, corner: tuple[int, ...], thread: int) -> None:
        name = self.tensor.extent.name
        shape = self.tensor.map.shape
        if min(corner) < 0:
            problem = f"a TMA store to `{name}` cannot start at the negative coordinate {corner}"
            raise self.call.error(problem, kind=OutOfBoundsError, thread=thread)
        touches = all(start < extent for start, extent in zip(corner, shape, strict=True))
        spill = -self.format.dtype.bytes_of(shape[0]) % VECTOR_BYTES
        if touches and spill and corner[0] + self.format.box[0] > shape[0]:
            raise self.call.error(
                f"a TMA store is clipped in units of {VECTOR_BYTES} bytes, so this one overwrites "
                f"{spill} bytes beyond the {shape[0]} elements in each row of `{name}`",
                f"Make the rows a multiple of {VECTOR_BYTES} bytes long, or use plain stores.",
                OutOfBoundsError,
                thread,
            )


@functools.lru_cache(maxsize=64)
def _swizzled(start: int, size: int, width: int) -> np.ndarray:
    return np.asarray(swizzle(np.arange(start, start + size, VECTOR_BYTES), width) // VECTOR_BYTES)


@functools.lru_cache(maxsize=64)
def _offsets(box: tuple[int, ...], strides: tuple[int, ...], step: int) -> np.ndarray:
    """Return how far each cell of `step` elements lies from the first of a box."""
    offsets = np.arange(box[0] // step)
    for side, stride in zip(box[1:], strides[1:], strict=True):
        offsets = np.ravel(np.arange(side)[:, None] * (stride // step) + offsets)
    return offsets


@model("tma_load")
def load(call: Execution) -> None:
    """Start each thread's copy, which completes on the barrier of each block that receives it."""
    boxes = Boxes(call, "dst")
    boxes.load(boxes.in_global())


@model("tma_store")
def store(call: Execution) -> None:
    """Add a copy to each thread's open group."""
    issue_bulk_store(call, "TMA store", *Boxes(call, "src").stored(), Access.put)


def issue_bulk_store(
    call: Execution,
    name: str,
    source: Access,
    destination: Access,
    write: Callable[[Access, np.ndarray], None],
    atomicity: Atomicity | None = None,
) -> None:
    """Add each thread's store to its open bulk group. They end in `write(destination, bytes)`."""
    wave, line = call.wave, call.site.line
    advice = (
        f"The thread that issues a {name} must call `tma_store_commit`, and then `tma_store_wait` "
        "with a `pending` low enough to cover it"
    )
    reading = AsyncOperation(name, f"{advice}.", Row.BULK_READ, is_async_proxy=True)
    writing = reading._replace(
        advice=f"{advice}, without `read=True`.", completion=Row.BULK_WRITTEN
    )
    source._replace(kind=AccessKind(line, False, None, reading)).record()
    destination._replace(kind=AccessKind(line, True, atomicity, writing)).record()
    fetch = functools.cache(source.fetch)

    @functools.cache
    def move() -> None:
        write(destination, fetch())
        wave.launch.has_stored = True

    # A store completes twice: when its source is read, and when its destination is written.
    wave.state(AsyncGroups, wave, Row.BULK_READ).issue(call.threads, fetch)
    wave.state(AsyncGroups, wave, Row.BULK_WRITTEN).issue(call.threads, move)
    wave.bulk_stores.append(move)
    may_complete(wave, move)
    if (clocks := wave.clocks) is None:
        return
    issued = clocks.log.now

    def check_exit(thread: int) -> None:
        if clocks.progress(thread, Row.BULK_READ) < issued:
            problem = f"the block can exit while this {name} still reads its shared memory"
            raise wave.error(line, thread, problem, f"{advice}.", RaceError)

    for thread in source.threads[run_starts(source.threads)].tolist():
        block = thread // wave.grid.block_threads
        wave.on_exit(block, (Row.BULK_READ, thread), functools.partial(check_exit, thread))


@model("tma_store_commit")
def commit(call: Execution) -> None:
    for row in (Row.BULK_READ, Row.BULK_WRITTEN):
        call.wave.state(AsyncGroups, call.wave, row).commit(call.threads)


@model("tma_store_wait")
def wait(call: Execution, pending: int, read: bool) -> None:
    """Complete each thread's groups but the newest `pending`: wholly, or just their `read`."""
    for row in (Row.BULK_READ,) if read else (Row.BULK_READ, Row.BULK_WRITTEN):
        call.wave.state(AsyncGroups, call.wave, row).wait(call.threads, pending)


@model("bulk_prefetch")
@model("tma_prefetch")
@model("tma_prefetch_map")
def prefetch(call: Execution) -> None:
    """Do nothing: it is a hint."""
