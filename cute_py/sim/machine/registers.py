"""Register arrays, stored as (element, lane), and the checked indexing of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from cute_py.errors import OutOfBoundsError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Expr, Registers
from cute_py.sim.lanes import ALL, LANES, Array, Mask, first
from cute_py.sim.machine.expressions import ExprCompiler, Lifetime
from cute_py.sim.machine.hierarchy import Warp
from cute_py.tensor import DType

Indexer: TypeAlias = Callable[[Warp, Mask], Any]


def garbage(dtype: DType) -> Any:
    """Return what fresh registers hold: a value that shows in any result that depends on it."""
    if dtype.is_integer:
        return np.frombuffer(b"\xcd" * dtype.numpy.itemsize, dtype.numpy)[0]
    return dtype.numpy.type(np.nan)


def indexer(
    expressions: ExprCompiler,
    registers: Registers,
    start: Expr,
    offsets: tuple[int, ...] | None,
    line: SourceLine | None,
) -> Indexer:
    """Return a function that gives the checked indices of an element or of a fragment.

    A fragment's have the axes (iteration, element, lane), and so must the mask that goes with them.
    """
    size = registers.size or 0
    column = None if offsets is None else np.array(offsets)[:, None]

    def spread(value: Any) -> Any:
        value = value.astype(np.int64)
        return value if column is None else np.atleast_2d(value)[:, None, :] + column

    if expressions.lifetime(start) is Lifetime.KERNEL:
        fixed = spread(expressions.constants[start])
        if fixed.min() >= 0 and fixed.max() < size:
            return lambda warp, mask: fixed
    evaluate = expressions.evaluator(start)

    def checked(warp: Warp, mask: Mask) -> Any:
        index = spread(evaluate(warp.values))
        outside = (index < 0) | (index >= size)
        if not np.count_nonzero(outside):
            return index
        faults = outside & mask
        if faults.any():
            place = first(faults)
            name = warp.block.cluster.kernel.name_of(registers)
            wrong = np.broadcast_to(index, faults.shape)[place]
            problem = f"index {wrong} is outside the {size} registers of `{name}`"
            raise warp.error(line, place[-1], problem, kind=OutOfBoundsError)
        return np.where(outside, 0, index)  # in lanes that do not run

    return checked


def gather(storage: Array, index: Any) -> Array:
    """Return a copy of the elements at `index`, with the lanes as last axis."""
    if index.ndim == 0:
        return storage[index].copy()
    if index.shape[-1] == 1:
        return storage.take(index[..., 0], axis=0)
    return storage[index, LANES]


def scatter(storage: Array, index: Any, value: Any, mask: Mask) -> None:
    """Set the elements at `index`, in the lanes of `mask`."""
    if mask is ALL and (index.ndim == 0 or index.shape[-1] == 1):
        storage[index[..., 0] if index.ndim else index] = value
    else:
        places, value, mask = np.broadcast_arrays(index * WARP_SIZE + LANES, value, mask)
        storage.reshape(-1)[places[mask]] = value[mask]
