"""`wgmma`: a group runs once all four warps have committed it, at the latest when one waits."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cute_py.hardware import VECTOR_BYTES, WARPS_PER_GROUP
from cute_py.sim.instructions.mma.mma_sync import (
    assemble,
    narrowed,
    places_of_a,
    places_of_accumulator,
    widened,
)
from cute_py.sim.instructions.mma.sparse_mma import kept_columns
from cute_py.sim.lanes import Array, spell_ranges
from cute_py.sim.machine.execution import Execution, RegisterView, model
from cute_py.sim.machine.hierarchy import Task
from cute_py.sim.machine.memory import SHARED_BASE, Access, swizzle
from cute_py.sim.machine.register_hazards import claim, release
from cute_py.sim.machine.scheduler import may_complete
from cute_py.sim.races.clocks import Timeline
from cute_py.sim.races.events import AsyncOperation
from cute_py.sim.races.watch import new_signal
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
        """Return the matrix's cells."""
        shared = call.warp.block.shared
        cells, low, high = _chunks(self)
        call.check_place(shared.extent_around(low), low, high - low, VECTOR_BYTES, 0)
        return Access(shared, cells, VECTOR_BYTES, call.warp, 0, call.site.line)

    def read(self, call: Execution) -> Array:
        """Return the matrix, in the type that it is multiplied in."""
        values = widened(self.access(call).fetch().view(self.dtype.numpy))
        return values.reshape(self.k, -1).T if self.mn_major else values.reshape(-1, self.k)


@functools.lru_cache(maxsize=1024)
def _chunks(operand: _SharedOperand) -> tuple[Array, int, int]:
    """Decode a descriptor into the operand's 16-byte cells, and the range of bytes they lie in."""
    start, leading, stride = ((operand.descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    width = _WIDTH_BY_MODE[operand.descriptor >> 62]
    bytes_of = operand.dtype.bytes_of
    if operand.mn_major:
        k, byte = np.arange(operand.k)[:, None], np.arange(0, bytes_of(operand.rows), VECTOR_BYTES)
        if width == VECTOR_BYTES:
            offsets = byte // 16 * stride + k // 8 * leading + k % 8 * 16
        else:
            offsets = byte // width * leading + byte % width + k // 8 * stride + k % 8 * width
    else:
        row, byte = (
            np.arange(operand.rows)[:, None],
            np.arange(0, bytes_of(operand.k), VECTOR_BYTES),
        )
        along_k = byte // 16 * leading if width == VECTOR_BYTES else byte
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
    metadata: RegisterView | None
    columns: Array | None
    """For a sparse A, the column of each kept element."""

    @property
    def signature(self) -> tuple[object, ...]:
        """What the four warps must agree on."""
        return (self.a if isinstance(self.a, _SharedOperand) else None, self.b, self.accumulate)

    def release_registers(self) -> None:
        """Let other instructions use the registers."""
        for operand in (self.a, self.d, self.metadata):
            if isinstance(operand, RegisterView) and self.call.warp.clock:
                release(self.call.warp, operand.storage)


@dataclass
class _Queue:
    """One warp's instructions."""

    open_group: list[_Multiply] = field(default_factory=list)
    unfinished: deque[list[_Multiply]] = field(default_factory=deque)
    unawaited: deque[list[_Multiply]] = field(default_factory=deque)
    committed: int = 0
    fenced: bool = False


class _Warpgroup:
    """Four warps' queues. The `signal` counts their finished groups."""

    def __init__(self, signal: Timeline | None) -> None:
        self.queues = [_Queue() for _ in range(WARPS_PER_GROUP)]
        self.signal, self.finished = signal, 0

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
                _finish(quarters)


class _Warpgroups(dict[int, _Warpgroup]):
    """A block's warpgroups, by number."""


def _find(call: Execution) -> tuple[_Warpgroup, _Queue]:
    call.require_whole_warp()
    block, (number, place) = call.warp.block, divmod(call.warp.index, WARPS_PER_GROUP)
    warpgroups = block.state(_Warpgroups)
    if number not in warpgroups:
        warpgroups[number] = _Warpgroup(new_signal(block))
        block.at_exit.append(functools.partial(warpgroups[number].check_exit, call))
    return warpgroups[number], warpgroups[number].queues[place]


@model("wgmma_fence")
def fence(call: Execution) -> None:
    """Let wgmmas use the registers that the warp has touched so far."""
    _find(call)[1].fenced = True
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
    if not queue.fenced:
        raise call.error("a warp's first wgmma must follow a wgmma fence")
    m, n, k = shape
    metadata, columns, stored = None, None, k
    if selector is not None:
        metadata, stored = _claimed(call, "metadata", "metadata"), k // 2
        columns = kept_columns(call, metadata.read(), selector)[0]
    a: RegisterView | _SharedOperand
    if "a" in call.site.operands:
        a = _claimed(call, "a", "A fragment")
    else:
        a = _SharedOperand(_descriptor(call, "a"), m, stored, dtype_a, transpose_a)
    b = _SharedOperand(_descriptor(call, "b"), n, k, dtype_b, transpose_b)
    accumulate = bool(call.uniform("accumulate"))
    d = _claimed(call, "d", "accumulator")
    sources = [operand.access(call) for operand in (a, b) if isinstance(operand, _SharedOperand)]
    if counts := call.site.counts:
        counts.wgmma += 1
        counts.wgmma_bytes += sum(len(x.cells) * x.size for x in sources) // WARPS_PER_GROUP
    if warpgroup.signal is not None:
        for source in sources:
            for event in source.begin(_OPERAND, writes=False):
                event.end_at_signal(warpgroup.signal, queue.committed + 1)
    queue.open_group.append(_Multiply(call, d, a, b, accumulate, saturate, metadata, columns))


def _claimed(call: Execution, name: str, role: str) -> RegisterView:
    fragment = call.fragment(name, role)
    if call.warp.clock:
        claim(call.warp, fragment.storage, fragment.places, role, call.site.line)
    return fragment


def _descriptor(call: Execution, name: str) -> int:
    low, high = (call.uniform(f"{name}_{half}") & 0xFFFFFFFF for half in ("low", "high"))
    if high >> 17 & 7:
        raise call.error("the simulator has no model of a wgmma descriptor with a base offset")
    return high << 32 | low


@model("wgmma_commit")
def commit(call: Execution) -> None:
    """Close the warp's group."""
    warpgroup, queue = _find(call)
    queue.unfinished.append(queue.open_group)
    queue.unawaited.append(queue.open_group)
    queue.open_group = []
    queue.committed += 1
    if all(other.committed >= queue.committed for other in warpgroup.queues):
        may_complete(call.warp, functools.partial(warpgroup.finish, call, queue.committed))


@model("wgmma_wait")
def wait(call: Execution, pending: int) -> Task[None]:
    """Finish all groups but the newest `pending`, once all four warps have issued them.

    So one thread may release the operands for its whole warpgroup, as is usual on the hardware.
    """
    warpgroup, own = _find(call)
    due, leader = own.committed - pending, call.warp.index // WARPS_PER_GROUP * WARPS_PER_GROUP

    def late() -> list[int]:
        return [leader + i for i, queue in enumerate(warpgroup.queues) if queue.committed < due]

    yield from call.wait_until(
        lambda: not late(),
        lambda: f"wgmma needs the whole warpgroup, but warps {spell_ranges(late())} are missing",
    )
    warpgroup.finish(call, due)
    while len(own.unawaited) > pending:
        for part in own.unawaited.popleft():
            part.release_registers()
    if (clock := call.warp.clock) and warpgroup.signal and due > 0:
        clock.observe(warpgroup.signal, due)


def _finish(quarters: tuple[_Multiply, ...]) -> None:
    call, _, a, b, accumulate, saturate, metadata, _ = quarters[0]
    if isinstance(a, _SharedOperand):
        left = a.read(call)
    else:
        held = np.concatenate([q.a.read() for q in quarters if isinstance(q.a, RegisterView)])
        k = b.k if metadata is None else b.k // 2
        left = assemble(held, places_of_a(k, held.itemsize), k).reshape(-1, k)
    right = b.read(call).T
    if metadata is None:
        product = left @ right
    else:
        columns = np.concatenate([q.columns for q in quarters if q.columns is not None])
        product = left[:, None] @ right[columns]
    for quarter, rows in zip(quarters, product.reshape(WARPS_PER_GROUP, 1, -1), strict=True):
        total = rows.take(places_of_accumulator(b.rows), axis=1)
        if accumulate:
            total += quarter.d.read()
        quarter.d.write(narrowed(total, quarter.d.storage.dtype, saturate))
