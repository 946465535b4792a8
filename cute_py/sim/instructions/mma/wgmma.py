"""`wgmma`: it runs at the latest when its warpgroup waits for it.

The four warps come to each of these instructions together, so the models see whole warpgroups.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cute_py.hardware import (
    SHARED_BASE_ALIGNMENT,
    VECTOR_BYTES,
    WARP_SIZE,
    WARPGROUP_SIZE,
    WARPS_PER_GROUP,
    WGMMA_M,
)
from cute_py.sim.instructions.mma import mma_sync
from cute_py.sim.instructions.mma.sparse_mma import kept_columns
from cute_py.sim.machine.asynchronous import may_complete
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.hierarchy import Wave
from cute_py.sim.machine.memory import CELL_TYPES, SHARED_BASE, Access, swizzle
from cute_py.sim.machine.registers import RegisterView, WgmmaHazards
from cute_py.sim.races.clocks import IntsT
from cute_py.sim.races.events import AccessKind, AsyncOperation
from cute_py.sim.races.records import cut
from cute_py.tensor import DType

_WIDTH_BY_MODE = (16, 128, 64, 32)
_MAX_PENDING = 64  # more groups than a wait can leave in flight
_OPERAND = AsyncOperation(
    "wgmma",
    "Cover the wgmma with `wgmma_wait` before its operands are released or reused: `pending=1` "
    "covers only the one before the last.",
    is_async_proxy=True,
    is_collective=True,
)


class _SharedOperand(NamedTuple):
    """A matrix (rows, k) in shared memory."""

    descriptor: int
    rows: int
    k: int
    dtype: DType
    mn_major: bool


def _chunks(operand: _SharedOperand) -> np.ndarray:
    """Decode a descriptor into the operand's 16-byte cells."""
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
    return np.asarray((swizzle(start + offsets, width) - SHARED_BASE) // VECTOR_BYTES)


class _Matrices:
    """Where a chain of operands lies for one warpgroup, as if they were one with a longer K."""

    def __init__(self, operands: tuple[_SharedOperand, ...]) -> None:
        first = operands[0]
        parts = [_chunks(x).reshape(x.k if x.mn_major else x.rows, -1) for x in operands]
        self.cells = np.concatenate(parts, axis=0 if first.mn_major else 1)
        """Its 16-byte cells, as (row, k) or, if it is MN-major, as (k, row)."""
        distinct = np.unique(self.cells)
        self.low = int(distinct[0]) * VECTOR_BYTES
        self.high = int(distinct[-1] + 1) * VECTOR_BYTES
        self.size = SHARED_BASE_ALIGNMENT * 2
        """The race detector gets the largest aligned `lines` that it fills, of this size."""
        self.lines = distinct[:0]
        while len(self.lines) * self.size != len(distinct) * VECTOR_BYTES:
            self.size //= 2
            self.lines = np.unique(distinct * VECTOR_BYTES // self.size)


_matrices = functools.lru_cache(maxsize=1024)(_Matrices)


class _Instruction(NamedTuple):
    """Its `a` is registers as (warp, row, k), or like `b` a matrix for each warpgroup."""

    d: RegisterView
    a: np.ndarray | list[_SharedOperand]
    b: list[_SharedOperand]
    accumulates: list[int]
    saturates: bool
    columns: np.ndarray | None  # for a sparse A, that of each kept element

    def continues(self, first: _Instruction) -> bool:
        """Return whether both are one product along a longer K."""
        d = self.d
        return (
            d.storage is first.d.storage
            and d.elements.run is not None
            and d.elements.run == first.d.elements.run
            and d.storage.dtype != np.float16
            and all(self.accumulates)
            and not self.saturates
            and self.columns is None
        )


class _Product(NamedTuple):
    """A chain of instructions, the first of which has this `number` in the wave."""

    number: int
    length: int
    first: _Instruction
    a: Callable[[], np.ndarray]
    b: Callable[[], np.ndarray]
    """They return (warpgroup, row, k), in the type that it is multiplied in."""


class _Commit(NamedTuple):
    issued: int  # the number of the wave's next instruction
    time: int


class _TensorCores:
    """A wave's unfinished products, and the last groups that each warpgroup has committed."""

    def __init__(self, wave: Wave) -> None:
        self.hazards = wave.state(WgmmaHazards, wave)
        self.chain: list[_Instruction] = []
        """Instructions that follow each other at once, and are checked and computed as one."""
        self.unfinished: deque[_Product] = deque()
        self.commits: defaultdict[int, deque[_Commit]] = defaultdict(
            lambda: deque(maxlen=_MAX_PENDING)
        )
        self.fenced_warps = 0

    def close_chain(self, call: Execution) -> None:
        chain, self.chain = self.chain, []
        a, b = (
            _reader(call, operands) for operands in ([x.a for x in chain], [x.b for x in chain])
        )
        self.unfinished.append(
            _Product(self.hazards.issued - len(chain), len(chain), chain[0], a, b)
        )

    def finish(self, count: int) -> None:
        """Compute the first `count` instructions. Other warpgroups' thereby finish early."""
        while self.unfinished and self.unfinished[0].number < count:
            _compute(self.unfinished.popleft())


def _leaders(call: Execution) -> np.ndarray:
    """Return the first thread of each warpgroup."""
    call.require_whole_warp()
    return call.threads[::WARPGROUP_SIZE]


def _timeline(wave: Wave, leader: IntsT) -> IntsT:
    assert wave.clocks is not None
    block, thread = divmod(leader, wave.grid.block_threads)
    return wave.clocks.timeline(block, thread // WARPGROUP_SIZE)


@model("wgmma_fence")
def fence(call: Execution) -> None:
    """Let wgmmas use the registers that the warps have touched so far."""
    call.require_whole_warp()
    cores = call.wave.state(_TensorCores, call.wave)
    cores.fenced_warps |= call.lanes.warps.bits
    cores.hazards.fence(call.lanes.warps.bits)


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
    """Queue the product, with the descriptors and the A fragments that the registers hold now."""
    call.require_whole_warp()
    cores, warps = call.wave.state(_TensorCores, call.wave), call.lanes.warps
    if warps.bits & ~cores.fenced_warps:
        unfenced = call.lanes.in_warps(~cores.fenced_warps) or call.lanes
        raise call.only(unfenced).error("a warp's first wgmma must follow a wgmma fence")
    m, n, k = shape
    stored = k if selector is None else k // 2
    b = _described(call, "b", n, k, dtype_b, transpose_b)
    shared_bytes = dtype_b.bytes_of(n * k)
    a: np.ndarray | list[_SharedOperand]
    if "a" in call.site.operands:
        held = call.fragment("a", role="A fragment").read_by_warp()
        a = mma_sync.assemble(held, mma_sync.places_of_a(stored, held.itemsize), stored)
    else:
        a = _described(call, "a", m, stored, dtype_a, transpose_a)
        shared_bytes += dtype_a.bytes_of(m * stored)
    columns = None
    if selector is not None:
        metadata = call.fragment("metadata", role="metadata").read_by_warp()
        columns = kept_columns(call, metadata, selector).reshape(-1, m, stored)
    d = call.fragment("d", role="accumulator")
    call.count(wgmma=warps.count, wgmma_bytes=len(b) * shared_bytes)
    instruction = _Instruction(d, a, b, _per_warpgroup(call, "accumulate"), saturate, columns)
    if cores.chain and not instruction.continues(cores.chain[0]):
        cores.close_chain(call)
    cores.chain.append(instruction)
    cores.hazards.issued += 1
    if not call.site.is_repeated:
        cores.close_chain(call)


def _per_warpgroup(call: Execution, name: str) -> list[int]:
    values = call.per_warp(name)
    first = values[::WARPS_PER_GROUP]
    for warp in range(1, WARPS_PER_GROUP):
        if values[warp::WARPS_PER_GROUP] != first:
            raise call.error(
                "the four warps of a warpgroup did not issue the same wgmma instructions",
                "Their descriptors, and whether they accumulate, must be equal.",
            )
    return first


def _described(
    call: Execution, name: str, rows: int, k: int, dtype: DType, mn_major: bool
) -> list[_SharedOperand]:
    """Return the matrix that an operand's descriptor names in each warpgroup."""
    halves = [
        *zip(_per_warpgroup(call, f"{name}_low"), _per_warpgroup(call, f"{name}_high"), strict=True)
    ]
    operands = {}
    for low, high in set(halves):
        if high >> 17 & 7:
            raise call.error("the simulator has no model of a wgmma descriptor with a base offset")
        descriptor = (high & 0xFFFFFFFF) << 32 | low & 0xFFFFFFFF
        operands[low, high] = _SharedOperand(descriptor, rows, k, dtype, mn_major)
    return [operands[pair] for pair in halves]


def _reader(call: Execution, chain: list[Any]) -> Callable[[], np.ndarray]:
    """Check the reading of one operand of a chain, and return the function that does it."""
    wave, shared = call.wave, call.wave.shared
    leaders = _leaders(call)
    if isinstance(chain[0], np.ndarray):
        return lambda: np.concatenate(chain, axis=-1).reshape(len(leaders), WGMMA_M, -1)
    matrices = list(map(_matrices, zip(*chain, strict=True)))
    for matrix in set(matrices):
        size, leader = matrix.high - matrix.low, leaders[matrices.index(matrix)]
        call.check_place(shared.extent_around(matrix.low), matrix.low, size, VECTOR_BYTES, leader)
    starts = leaders // wave.grid.block_threads * shared.stride
    if wave.clocks:
        _record(call, matrices, starts)
    _, _, _, dtype, mn_major = chain[0][0]

    def read() -> np.ndarray:
        cells = np.array([x.cells for x in matrices]) + starts[:, None, None] // VECTOR_BYTES
        values = mma_sync.widened(
            shared.data.view(CELL_TYPES[VECTOR_BYTES]).take(cells).view(dtype.numpy)
        )
        return values.swapaxes(1, 2) if mn_major else values

    return read


def _record(call: Execution, matrices: list[_Matrices], starts: np.ndarray) -> None:
    """Record the reads of each warpgroup. A warp that knows something else reads for itself."""
    wave = call.wave
    assert wave.clocks is not None
    warps = call.threads[::WARP_SIZE].reshape(-1, WARPS_PER_GROUP)
    clocks = wave.clocks.known.numbers.take(warps)
    is_reader = clocks != clocks[:, :1]
    is_reader[:, 0] = True
    rows = is_reader.nonzero()[0]
    size = min(matrix.size for matrix in matrices)
    parts = [cut(matrices[row].lines, matrices[row].size // size) for row in rows.tolist()]
    counts = np.array([len(part) for part in parts])
    cells = np.concatenate(parts) + (starts[rows] // size).repeat(counts)
    kind = AccessKind(call.site.line, False, operation=_OPERAND)
    access = Access(wave, wave.shared, cells, size, warps[is_reader].repeat(counts), kind)
    access.record_on(_timeline(wave, warps[rows, 0]), counts)


@model("wgmma_commit")
def commit(call: Execution) -> None:
    wave = call.wave
    cores = wave.state(_TensorCores, wave)
    group = _Commit(cores.hazards.issued, wave.clocks.log.now if wave.clocks else 0)
    for leader in _leaders(call).tolist():
        cores.commits[leader].append(group)
    may_complete(wave, functools.partial(cores.finish, group.issued))


@model("wgmma_wait")
def wait(call: Execution, pending: int) -> None:
    """Finish all groups but the newest `pending`.

    All four warps are here, so one thread may then release the operands for its whole warpgroup.
    """
    wave = call.wave
    cores = wave.state(_TensorCores, wave)
    due: defaultdict[_Commit, list[int]] = defaultdict(list)
    for leader in _leaders(call).tolist():
        if len(cores.commits[leader]) > pending:
            due[cores.commits[leader][-1 - pending]].append(leader)
    for (issued, time), leaders in due.items():
        cores.finish(issued)
        group = (1 << WARPS_PER_GROUP) - 1
        cores.hazards.finish(sum(group << leader // WARP_SIZE for leader in leaders), issued)
        for leader in leaders if wave.clocks else ():
            assert wave.clocks is not None
            threads = np.arange(leader, leader + WARPGROUP_SIZE)
            wave.clocks.observe(threads, _timeline(wave, leader), time)


def _compute(product: _Product) -> None:
    d, _, _, accumulates, saturates, columns = product.first
    left, right = product.a(), product.b().swapaxes(1, 2)
    groups, _, n = right.shape
    places, holders = _places(groups * WARPS_PER_GROUP, n)
    if any(accumulates):
        total = d.read().take(holders)
        total[np.logical_not(accumulates)] = 0
    else:
        total = np.zeros(holders.shape, d.storage.dtype)
    step = left.shape[2] // product.length
    for first in range(0, left.shape[2], step):  # Each instruction rounds.
        if columns is None:
            sums = left[..., first : first + step] @ right[:, first : first + step]
        else:
            sums = (left[:, :, None] @ right[np.arange(groups)[:, None, None], columns])[:, :, 0]
        sums += total
        total = mma_sync.narrowed(sums, total.dtype, saturates)
    d.write(total.take(places))


@functools.lru_cache(maxsize=16)
def _places(warps: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Map a fragment (1, element, warp, lane) to indices into (warpgroup, 64, `n`), and back."""
    in_warp = mma_sync.places_of_accumulator(n)[None, :, None]
    places = np.asarray(in_warp + np.arange(warps)[:, None] * 16 * n)
    return places, np.argsort(places, axis=None).reshape(-1, WGMMA_M, n)
