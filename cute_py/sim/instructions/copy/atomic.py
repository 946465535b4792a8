"""Atomic updates, loads and stores, and memory fences."""

import functools

import numpy as np

from cute_py.ir import OPERATIONS
from cute_py.sim.lanes import ALL_BITS, as_bits
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import GlobalMemory
from cute_py.sim.races.clocks import SyncScope
from cute_py.sim.races.events import Atomicity
from cute_py.sim.races.reports import AtomicLog
from cute_py.tensor import DType, float32


@model("atomic")
def atomic(
    call: Execution, operation: str, dtype: DType, count: int, order: str, scope: str
) -> None:
    """Apply each lane's operation in turn."""
    size = dtype.bytes_of(count)
    kind = {"ld": "load", "st": "store"}.get(operation, "update")
    names = [name for name in ("value", "expected") if name in call.site.operands]
    old = np.zeros((*call.site.shape, size), np.uint8)
    atomicity = Atomicity(kind, order, SyncScope[scope.upper()], "old" in call.site.operands)
    for part, access in call.accesses("address", size):
        access = access._replace(atomicity=atomicity)
        operands = [part.active(call.get_bytes(name), size) for name in names]
        if kind == "load":
            old |= part.expand(access.read())
        elif kind == "store":
            access.write(*operands)
        else:
            flushes = dtype is float32 and isinstance(access.memory, GlobalMemory)
            change = functools.partial(_updated, operation, dtype, flushes)
            access.record(writes=True)
            old |= part.expand(access.update(change, *operands))
    if clock := call.warp.clock:
        lanes = as_bits(call.mask) if call.mask.ndim == 1 else ALL_BITS
        call.warp.grid.state(AtomicLog).note(clock, lanes, atomicity, call.site.line)
    if atomicity.is_result_used:
        call.set_bytes("old", old)


def _updated(operation: str, dtype: DType, flushes: bool, *operands: np.ndarray) -> np.ndarray:
    """Return the new bytes of some cells, given the old ones first. All are (cell, byte)."""
    old, new, *expected = operands
    if operation == "exch":
        return new
    if operation == "cas":
        return np.where((old == expected[0]).all(axis=1, keepdims=True), new, old)
    a, b = old.view(dtype.numpy), new.view(dtype.numpy)
    result = _flushed(_flushed(a) + _flushed(b)) if flushes else OPERATIONS[operation](a, b)
    return np.asarray(result).view(np.uint8)


def _flushed(values: np.ndarray) -> np.ndarray:
    """Turn subnormal numbers into zeros, as adding float32 in global memory does."""
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * np.float32(0), values)


@model("memory_fence")
def fence(call: Execution, order: str, scope: str) -> None:
    """Order each lane's accesses around its relaxed atomics and arrivals."""
    if clock := call.warp.clock:
        clock.memory_fence(as_bits(call.mask), SyncScope[scope.upper()])
