"""TMA: a load lands at the latest when its barrier is waited for, and a store when its group is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cute_py.atoms import MAX_BOX_EXTENT, MAX_EXTENT, MAX_RANK, STRIDE_LIMIT, TensorMapFormat
from cute_py.errors import LaunchError, OutOfBoundsError, RaceError
from cute_py.hardware import TMA_TILE_ALIGNMENT, VECTOR_BYTES
from cute_py.sim.instructions.sync.mbarrier import find_barrier
from cute_py.sim.lanes import LANES
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.hierarchy import ThreadBlock
from cute_py.sim.machine.memory import Access, GlobalMemory, swizzle
from cute_py.sim.machine.scheduler import AsyncGroups, may_complete
from cute_py.sim.races.events import NEVER, AsyncOperation
from cute_py.tensor import Strided

_MULTICAST_BITS = 16
_WAIT_FOR_LOAD = (
    "A TMA load is over only for threads that have waited for its phase of the mbarrier, and that "
    "phase must expect its bytes: `arrive(expect_bytes=...)`."
)
_LOAD_SOURCE = AsyncOperation("TMA load", _WAIT_FOR_LOAD)
_LOAD_DESTINATION = AsyncOperation("TMA load", _WAIT_FOR_LOAD, needs_proxy_fence=True)


def check_map(name: str, format: TensorMapFormat, array: Strided) -> None:
    """Refuse a tensor map that the driver would not encode, or whose end no coordinate reaches."""
    bytes_of = format.dtype.bytes_of
    box = format.box
    modes = zip(array.shape, array.strides, strict=True)
    strides = [bytes_of(stride) if extent > 1 else None for extent, stride in modes]
    rules = {
        "have the rank of its box, from 1 to 5": 1 <= format.rank == len(array.shape) <= MAX_RANK,
        "have extents from 1 to 2**31": all(1 <= n <= MAX_EXTENT for n in array.shape),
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


class TmaBox(NamedTuple):
    """One thread's copy. Its elements are numbered densely, the innermost dimension fastest."""

    call: Execution
    lane: int
    format: TensorMapFormat
    tensor: GlobalMemory
    corner: tuple[int, ...]
    position: int  # where it starts in shared memory

    def in_global(self) -> tuple[Access, np.ndarray]:
        """Return the elements that lie inside the tensor, and a flag for each of the box."""
        sides = zip(self.corner, self.format.box, strict=True)
        ranges = [np.arange(start, start + side) for start, side in sides]
        return self.elements_at(np.ix_(*ranges[::-1])[::-1])

    def elements_at(self, indices: Sequence[np.ndarray]) -> tuple[Access, np.ndarray]:
        """Like `in_global`, given the indices along each dimension, which broadcast to the box."""
        array = self.tensor.array
        size = self.format.dtype.bytes_of(1)
        cells = np.array(self.tensor.extent.origin // size)
        inside = np.array(True)
        for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
            cells = index * stride + cells
            inside = (index >= 0) & (index < extent) & inside
        return self.call.lane_access(self.lane, self.tensor, cells[inside], size), inside.ravel()

    def in_shared(self, block: ThreadBlock) -> Access:
        """Return the box's 16-byte cells in `block`."""
        positions = np.arange(self.position, self.position + self.format.box_bytes, VECTOR_BYTES)
        cells = swizzle(positions, self.format.swizzle_bytes or VECTOR_BYTES) // VECTOR_BYTES
        return self.call.lane_access(self.lane, block.shared, cells, VECTOR_BYTES)


def boxes_of(call: Execution, shared_operand: str) -> list[TmaBox]:
    """Return each running lane's box, having checked the limits that hold at issue."""
    tensor_map = call.site.operands["map"]
    format = tensor_map.format
    tensor = call.warp.grid.arrays[tensor_map]
    boxes = []
    for lane in call.lanes:
        corner = tuple(call.integer(f"x{i}", lane) for i in range(format.rank))
        if corner[0] % format.dtype.count_in(VECTOR_BYTES):
            raise call.error(
                f"a TMA box of `{tensor.extent.name}` starts at element {corner[0]} of a row, "
                f"but must start at a multiple of {VECTOR_BYTES} bytes",
                lane=lane,
            )
        position = call.checked_position(shared_operand, lane, format.box_bytes, TMA_TILE_ALIGNMENT)
        boxes.append(TmaBox(call, lane, format, tensor, corner, position))
    call.site.counts.tma_bytes += len(boxes) * format.box_bytes
    return boxes


@model("tma_load")
def load(call: Execution) -> None:
    """Start each lane's copy, which completes on the barrier of each block that receives it."""
    for earlier, box in enumerate(boxes_of(call, "dst")):
        try:
            issue_load(box, *box.in_global())
        except RaceError as race:
            if not earlier:
                raise
            advice = "Several lanes issue this load: is `if cute.elect_one():` missing?"
            raise RaceError(race.problem, f"{advice}\n{race.advice}", race.line) from None


def issue_load(box: TmaBox, source: Access, inside: np.ndarray) -> None:
    """Start filling `box` with `source` where it is `inside`, and elsewhere with zeros."""
    call = box.call
    receivers = [call.warp.block]
    if "mask" in call.site.operands:
        ranks = call.integer("mask", box.lane)
        receivers = [call.peer(r, box.lane) for r in range(_MULTICAST_BITS) if ranks >> r & 1]
    for block in receivers:
        barrier = find_barrier(call, box.lane, block, for_copy=True)
        destination = box.in_shared(block)
        events = source.record(writes=False, operation=_LOAD_SOURCE)
        events += destination.record(writes=True, operation=_LOAD_DESTINATION)
        move = functools.partial(_move_in, source, inside, destination)
        barrier.start_copy(call, box.lane, box.format.box_bytes, move, events)


def _move_in(source: Access, inside: np.ndarray, destination: Access) -> None:
    elements = np.zeros(len(inside), f"u{source.size}")
    elements[inside] = source.fetch().view(elements.dtype)[:, 0]
    destination.put(elements)


@model("tma_store")
def store(call: Execution) -> None:
    """Add a copy to each thread's open group."""
    for box in boxes_of(call, "src"):
        issue_bulk_store("TMA store", *store_accesses(box), Access.put)


def store_accesses(box: TmaBox) -> tuple[Access, Access]:
    """Return the shared source and the global destination of the part of `box` in its tensor."""
    _check_store(box)
    destination, inside = box.in_global()
    source = box.in_shared(box.call.warp.block)
    # What is clipped need not hold a value.
    cells = source.cells[inside[:: VECTOR_BYTES // destination.size]]
    return source._replace(cells=cells), destination


def _check_store(box: TmaBox) -> None:
    name = box.tensor.extent.name
    shape = box.tensor.array.shape
    if min(box.corner) < 0:
        problem = f"a TMA store to `{name}` cannot start at the negative coordinate {box.corner}"
        raise box.call.error(problem, kind=OutOfBoundsError, lane=box.lane)
    touches = all(start < extent for start, extent in zip(box.corner, shape, strict=True))
    spill = -box.format.dtype.bytes_of(shape[0]) % VECTOR_BYTES
    if touches and spill and box.corner[0] + box.format.box[0] > shape[0]:
        raise box.call.error(
            f"a TMA store is clipped in units of {VECTOR_BYTES} bytes, so this one overwrites "
            f"{spill} bytes beyond the {shape[0]} elements in each row of `{name}`",
            f"Make the rows a multiple of {VECTOR_BYTES} bytes long, or use plain stores.",
            OutOfBoundsError,
            box.lane,
        )


def issue_bulk_store(
    name: str, source: Access, destination: Access, write: Callable[[Access, np.ndarray], None]
) -> None:
    """Add one lane's store to its open bulk group. It ends in `write(destination, bytes)`."""
    warp = source.warp
    advice = (
        f"The thread that issues a {name} must call `tma_store_commit`, and then `tma_store_wait` "
        "with a `pending` low enough to cover it"
    )
    reading = AsyncOperation(name, f"{advice}.", needs_proxy_fence=True)
    writing = AsyncOperation(name, f"{advice}, without `read=True`.")
    reads = source.record(writes=False, operation=reading)
    writes = destination.record(writes=True, operation=writing)
    fetch = functools.cache(source.fetch)
    move = functools.cache(lambda: write(destination, fetch()))
    lane = np.equal(LANES, source.lanes)
    # A store completes twice: when its source is read, and when its destination is written.
    warp.state(AsyncGroups, "bulk reads").issue(lane, fetch, reads)
    warp.state(AsyncGroups, "bulk writes").issue(lane, move, writes)

    def check_exit() -> None:
        if any(event.epoch[source.lanes] == NEVER for event in reads):
            problem = f"the block can exit while this {name} still reads its shared memory"
            raise source.error(0, problem, f"{advice}.", RaceError)

    warp.block.at_exit.append(check_exit)
    warp.block.cluster.at_end.append(move)
    may_complete(warp, move)


@model("tma_store_commit")
def commit(call: Execution) -> None:
    call.warp.state(AsyncGroups, "bulk reads").commit(call.mask)
    call.warp.state(AsyncGroups, "bulk writes").commit(call.mask)


@model("tma_store_wait")
def wait(call: Execution, pending: int, read: bool) -> None:
    """Complete each thread's groups but the newest `pending`: wholly, or just their `read`."""
    call.warp.state(AsyncGroups, "bulk reads").wait(call.mask, pending, call.warp.clock)
    if not read:
        call.warp.state(AsyncGroups, "bulk writes").wait(call.mask, pending, call.warp.clock)


@model("tma_prefetch_map")
def prefetch_map(call: Execution) -> None:
    """Do nothing: it is a hint."""
