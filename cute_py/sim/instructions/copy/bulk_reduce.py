"""`cp.reduce.async.bulk`: a bulk store in which each element is a relaxed atomic of GPU scope.

The operations are those of `atom`, on the old value r and the source s. Unlike `atom`, adding
keeps the subnormals of every type.
"""

from __future__ import annotations

import numpy as np

from cute_py.hardware import VECTOR_BYTES
from cute_py.ir import function_of
from cute_py.sim.instructions.copy.tma import boxes_of, issue_bulk_store, store_accesses
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import Access
from cute_py.sim.races.clocks import SyncScope
from cute_py.sim.races.events import Atomicity
from cute_py.tensor import DType

_ATOMICITY = Atomicity("update", "relaxed", SyncScope.GPU)


@model("bulk_reduce")
def reduce_contiguous(call: Execution, op: str, dtype: DType) -> None:
    """Add the reduction of each lane's `size` bytes to its open bulk group."""
    for lane in call.lanes:
        size = call.integer("size", lane)
        if size % VECTOR_BYTES:
            problem = f"a bulk reduction moves a multiple of {VECTOR_BYTES} bytes, not {size}"
            raise call.error(problem, lane=lane)
        call.site.counts.tma_bytes += size
        source = _contiguous(call, "src", lane, size, VECTOR_BYTES)
        destination = _contiguous(call, "dst", lane, size, dtype.bytes_of(1))
        _issue("bulk reduction", source, destination, op, dtype)


@model("tma_reduce")
def reduce_box(call: Execution, op: str) -> None:
    """Add the reduction of what each lane's box has within the tensor to its open bulk group."""
    for box in boxes_of(call, "src"):
        _issue("TMA reduction", *store_accesses(box), op, box.format.dtype)


def _contiguous(call: Execution, name: str, lane: int, size: int, cell_size: int) -> Access:
    memory, _, _ = call.pointer(name)
    start = call.checked_position(name, lane, size, VECTOR_BYTES)
    cells = np.arange(start, start + size, cell_size) // cell_size
    return call.lane_access(lane, memory, cells, cell_size)


def _issue(name: str, source: Access, destination: Access, op: str, dtype: DType) -> None:
    def reduced(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return _combined(op, dtype, old.view(dtype.numpy), new.view(dtype.numpy)).view(np.uint8)

    def write(target: Access, data: np.ndarray) -> None:
        target.update(reduced, data.reshape(-1, target.size))

    issue_bulk_store(name, source, destination._replace(atomicity=_ATOMICITY), write)


def _combined(op: str, dtype: DType, r: np.ndarray, s: np.ndarray) -> np.ndarray:
    if op == "inc":
        return np.where(r >= s, 0, r + 1)
    if op == "dec":
        return np.where((r == 0) | (r > s), s, r - 1)
    if op in ("min", "max"):  # as in PTX's `min` and `max`, a NaN loses to a number
        r = np.where(r != r, s, r)
        s = np.where(s != s, r, s)
    return np.asarray(function_of(op, dtype)(r, s))
