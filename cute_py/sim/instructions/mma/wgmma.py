"""`wgmma`: a group runs once all four warps have committed it, at the latest when one waits."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cute_py.analysis import spell_ranges
from cute_py.hardware import VECTOR_BYTES, WARPS_PER_GROUP
from cute_py.sim.instructions.mma import mma_sync
from cute_py.sim.instructions.mma.sparse_mma import kept_columns
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.hierarchy import Task
from cute_py.sim.machine.memory import SHARED_BASE, Access, swizzle
from cute_py.sim.machine.registers import RegisterView
from cute_py.sim.machine.scheduler import may_complete
from cute_py.sim.races.clocks import Timeline
from cute_py.sim.races.events import AsyncOperation
from cute_py.tensor import DType

_WIDTH_BY_MODE = (16, 128, 64, 32)
_OPERAND = AsyncOperation(
    "wgmma",
    "Cover the wgmma with `wgmma_wait` before its operands are released or reused: `pending=1` "
    "covers only the one before the last.",
    needs_proxy_fence=True,
)


class _SharedOperand(NamedTuple):
    """A matrix (rows, k) in shared memory."""

    descriptor: int
    rows: int
    k: int
    dtype: DType
    mn_major: bool

    def access(self, call: Execution) -> Access:
        shared = call.warp.block.shared
        cells, low, high = _chunks(self)
        call.check_place(shared.extent_around(low), low, high - low, VECTOR_BYTES, 0)
        return call.lane_access(0, shared, cells, VECTOR_BYTES)

    def read(self, call: Execution) -> np.ndarray:
        """Return the matrix, in the type that it is multiplied in."""
        values = mma_sync.widened(self.access(call).fetch().view(self.dtype.numpy))
        return values.reshape(self.k, -1).T if self.mn_major else values.reshape(-1, self.k)


@functools.lru_cache(maxsize=1024)
def _chunks(operand: _SharedOperand) -> tuple[np.ndarray, int, int]:
    """Decode a descriptor into the operand's 16-byte cells, and the range of bytes they lie in."""
    start, leading, stride = ((operand.descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    width = _WIDTH_BY_MODE[operand.descriptor >> 62]
    bytes_of = operand.dtype.bytes_of
    if operand.mn_major:
        k, byte = np.ogrid[: operand.k, : bytes_of(operand.rows) : VECTOR_BYTES]
        if width == VECTOR_BYTES:
            offsets = byte // width * stride + k // 8 * leading + k % 8 * width
        else:
            offsets = byte // width * leading + byte % width + k // 8 * stride + k % 8 * width
    else:
        row, byte = np.ogrid[: operand.rows, : bytes_of(operand.k) : VECTOR_BYTES]
        along_k = byte // width * leading if width == VECTOR_BYTES else byte
        offsets = row // 8 * stride + row % 8 * width + along_k
    positions = swizzle(start + offsets, width).reshape(-1) - SHARED_BASE
    return positions // VECTOR_BYTES, int(positions.min()), int(positions.max()) + VECTOR_BYTES


class _Multiply(NamedTuple):
    """One warp's quarter of an instruction."""

    call: Execution
    d: RegisterView
    a: RegisterView | _SharedOperand
    b: _SharedOperand
    accumulate: bool
    saturate: bool
    columns: np.ndarray | None  # for a sparse A, that of each kept element

    @property
    def signature(self) -> tuple[object, ...]:
        """What the four warps must agree on."""
        return (self.a if isinstance(self.a, _SharedOperand) else None, self.b, self.accumulate)


@dataclass
class _Queue:
    """One warp's instructions."""

    open_group: list[_Multiply] = field(default_factory=list)
    unfinished: deque[list[_Multiply]] = field(default_factory=deque)
    committed: int = 0
    is_fenced: bool = False


class _Warpgroup:
    """Four warps' queues. Once one has joined, `timeline` counts their finished groups."""

    def __init__(self) -> None:
        self.queues = [_Queue() for _ in range(WARPS_PER_GROUP)]
        self.timeline: Timeline | None = None
        self.finished = 0

    def check_exit(self, call: Execution) -> None:
        """Refuse groups that only some warps committed. No wait has to have covered them."""
        counts = [queue.committed for queue in self.queues]
        if len(set(counts)) > 1:
            raise call.error(
                f"wgmma needs the whole warpgroup, but its four warps commit {counts} groups",
                "Branch on `warpgroup_idx()`, in a block of a multiple of 128 threads.",
            )

    def finish(self, call: Execution, count: int) -> None:
        """Compute the first `count` groups, which all four warps have committed."""
        while self.finished < count:
            self.finished += 1
            groups = [queue.unfinished.popleft() for queue in self.queues]
            if len({tuple(part.signature for part in group) for group in groups}) > 1:
                raise call.error(
                    "the four warps of a warpgroup did not issue the same wgmma instructions",
                    "Their descriptors, and whether they accumulate, must be equal.",
                )
            for quarters in zip(*groups, strict=True):
                _compute(quarters)


def _find(call: Execution) -> tuple[_Warpgroup, _Queue]:
    call.require_whole_warp()
    block = call.warp.block
    number, place = divmod(call.warp.id.index, WARPS_PER_GROUP)
    warpgroup = block.state(_Warpgroup, number)
    if warpgroup.timeline is None:
        warpgroup.timeline = block.cluster.new_timeline()
        block.at_exit.append(functools.partial(warpgroup.check_exit, call))
    return warpgroup, warpgroup.queues[place]


@model("wgmma_fence")
def fence(call: Execution) -> None:
    """Let wgmmas use the registers that the warp has touched so far."""
    _find(call)[1].is_fenced = True
    if call.warp.clock:
        call.warp.unfenced = {}


@model("wgmma", "wgmma_sp")
def multiply(
    call: Execution,
    shape: tuple[int, int, int],
    dtype_a: DType,
    dtype_b: DType,
    transpose_a: bool,
    transpose_b: bool,
    saturate: bool,
    selector: int | None = None,
) -> None:
    """Queue the product, with the descriptors that the registers hold now."""
    warpgroup, queue = _find(call)
    if not queue.is_fenced:
        raise call.error("a warp's first wgmma must follow a wgmma fence")
    m, n, k = shape
    columns = None
    if selector is not None:
        metadata = call.fragment("metadata", role="metadata")
        columns = kept_columns(call, metadata.read(), selector)[0]
    a: RegisterView | _SharedOperand
    if "a" in call.site.operands:
        a = call.fragment("a", role="A fragment")
    else:
        stored = k if selector is None else k // 2
        a = _SharedOperand(_descriptor(call, "a"), m, stored, dtype_a, transpose_a)
    b = _SharedOperand(_descriptor(call, "b"), n, k, dtype_b, transpose_b)
    accumulate = bool(call.uniform("accumulate"))
    d = call.fragment("d", role="accumulator")
    sources = [operand.access(call) for operand in (a, b) if isinstance(operand, _SharedOperand)]
    call.site.counts.wgmma += 1
    call.site.counts.wgmma_bytes += sum(len(x.cells) * x.size for x in sources) // WARPS_PER_GROUP
    assert warpgroup.timeline is not None
    for source in sources:
        for event in source.record(writes=False, operation=_OPERAND):
            event.complete_at(warpgroup.timeline, queue.committed + 1)
    queue.open_group.append(_Multiply(call, d, a, b, accumulate, saturate, columns))


def _descriptor(call: Execution, name: str) -> int:
    low, high = (call.uniform(f"{name}_{half}") & 0xFFFFFFFF for half in ("low", "high"))
    if high >> 17 & 7:
        raise call.error("the simulator has no model of a wgmma descriptor with a base offset")
    return high << 32 | low


@model("wgmma_commit")
def commit(call: Execution) -> None:
    warpgroup, queue = _find(call)
    queue.unfinished.append(queue.open_group)
    queue.open_group = []
    call.warp.in_flight.append([])
    queue.committed += 1
    if all(other.committed >= queue.committed for other in warpgroup.queues):
        may_complete(call.warp, functools.partial(warpgroup.finish, call, queue.committed))


@model("wgmma_wait")
def wait(call: Execution, pending: int) -> Task[None]:
    """Finish all groups but the newest `pending`, once all four warps have issued them.

    So one thread may release the operands for its whole warpgroup, as is usual on the hardware.
    """
    warpgroup, own = _find(call)
    due = own.committed - pending
    leader = call.warp.id.index // WARPS_PER_GROUP * WARPS_PER_GROUP

    def late() -> list[int]:
        return [leader + i for i, queue in enumerate(warpgroup.queues) if queue.committed < due]

    yield from call.wait_until(
        lambda: not late(),
        lambda: f"wgmma needs the whole warpgroup, but warps {spell_ranges(late())} are missing",
    )
    warpgroup.finish(call, due)
    del call.warp.in_flight[: -1 - pending]
    if call.warp.clock and warpgroup.timeline and due > 0:
        call.warp.clock.observe(warpgroup.timeline, due)


def _compute(quarters: tuple[_Multiply, ...]) -> None:
    call, _, a, b, accumulate, saturate, columns = quarters[0]
    if isinstance(a, _SharedOperand):
        left = a.read(call)
    else:
        held = np.concatenate([q.a.read() for q in quarters if isinstance(q.a, RegisterView)])
        k = b.k if columns is None else b.k // 2
        left = mma_sync.assemble(held, mma_sync.places_of_a(k, held.itemsize), k).reshape(-1, k)
    right = b.read(call).T
    if columns is None:
        product = left @ right
    else:
        columns = np.concatenate([q.columns for q in quarters if q.columns is not None])
        product = left[:, None] @ right[columns]
    for quarter, rows in zip(quarters, product.reshape(WARPS_PER_GROUP, 1, -1), strict=True):
        total = rows.take(mma_sync.places_of_accumulator(b.rows), axis=1)
        if accumulate:
            total += quarter.d.read()
        quarter.d.write(mma_sync.narrowed(total, quarter.d.storage.dtype, saturate))
