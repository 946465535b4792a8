"""Atomic updates, loads and stores, and memory fences."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from cute_py.ir import OPERATIONS
from cute_py.sim.lanes import Array
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import Atomicity, GlobalMemory
from cute_py.sim.races import flags
from cute_py.sim.races.clocks import SCOPES, as_bits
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
    atomicity = Atomicity(kind, order, scope, "old" in call.site.operands)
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
            old |= part.expand(access.update(change, *operands))
    flags.note(call, atomicity)
    if atomicity.is_observed:
        call.set_bytes("old", old)


def _updated(operation: str, dtype: DType, flushes: bool, old: Array, *operands: Array) -> Array:
    """Return the new bytes of some cells. All arrays are (cell, byte)."""
    if operation == "exch":
        return operands[0]
    if operation == "cas":
        return np.where((old == operands[1]).all(axis=1, keepdims=True), operands[0], old)
    a, b = old.view(dtype.numpy), operands[0].view(dtype.numpy)
    result = _flushed(_flushed(a) + _flushed(b)) if flushes else OPERATIONS[operation](a, b)
    return result.view(np.uint8)


def _flushed(values: Array) -> Any:
    """Turn subnormal numbers into zeros, as adding float32 in global memory does."""
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * np.float32(0), values)


@model("memory_fence")
def fence(call: Execution, order: str, scope: str) -> None:
    """Order each lane's accesses around its relaxed atomics and arrivals."""
    if clock := call.warp.clock:
        clock.memory_fence(as_bits(call.mask), SCOPES[scope])
