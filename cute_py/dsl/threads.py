"""Where a thread is in its warp, block, cluster and grid."""

from __future__ import annotations

import functools
import math
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from cute_py.atoms import warp
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import PythonInt, as_expr, typed
from cute_py.errors import TraceError
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE, WARPS_PER_GROUP, has_feature
from cute_py.ir import Const, Expr, Facts, Read, Special, Symbol, Write, build, cast
from cute_py.ir.passes import place_elections
from cute_py.layout import Int
from cute_py.tensor import Bool, DynamicNumber, bool_, int32

_N = TypeVar("_N", bound=Int, covariant=True)


class _Axes(NamedTuple, Generic[_N]):
    x: _N
    y: _N
    z: _N


class Dim3(_Axes[_N]):
    """A position or an extent in three dimensions. A forgotten `.x` is refused."""

    def _refuse(self, other: object) -> NoReturn:
        raise TraceError("this has three dimensions, so it is no number", "Pick one, as in `.x`.")

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other if isinstance(other, tuple) else self._refuse(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = tuple.__hash__


def _special(name: str, low: int, high: float) -> PythonInt:
    trace = kernel_trace()
    if low == high:
        return PythonInt(Const(low, trace.index_type))
    return PythonInt(trace.once(name, lambda: Special(name, trace.index_type, Facts(low, high))))


def thread_idx() -> Dim3[DynamicNumber | Any]:
    """Return this thread's position in its block.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def places(x):
    ...     thread: cute.DynamicNumber = cute.thread_idx().x
    ...     if thread == 161:
    ...         x[0], x[1], x[2] = cute.warpgroup_idx(), cute.warp_idx(), cute.lane_idx()
    ...         x[3] = cute.grid_dim().x
    >>> x: cute.ArrayLike = np.zeros(4, np.int32)
    >>> places.launch(x, grid=1, block=256)
    >>> x.tolist()
    [1, 5, 1, 1]
    """
    kernel_trace("cute.thread_idx")
    block = block_dim()
    return Dim3(*(_special(f"tid.{x}", 0, n - 1) for x, n in zip("xyz", block, strict=True)))


def block_idx() -> Dim3[DynamicNumber | Any]:
    """Return this block's position in the grid."""
    kernel_trace("cute.block_idx")
    return Dim3(*(_special(f"ctaid.{axis}", 0, math.inf) for axis in "xyz"))


def block_dim() -> Dim3[int]:
    """Return the extents of a block, as Python ints."""
    trace = kernel_trace("cute.block_dim")
    trace.knows_block = True
    return Dim3(*trace.kernel.block)


def grid_dim() -> Dim3[DynamicNumber | Any]:
    """Return the extents of the grid, in blocks."""
    kernel_trace("cute.grid_dim")
    return Dim3(*(_special(f"nctaid.{axis}", 1, math.inf) for axis in "xyz"))


def cluster_dim() -> Dim3[int]:
    """Return the extents of a cluster in blocks, as Python ints."""
    return Dim3(*(kernel_trace("cute.cluster_dim").kernel.cluster or (1, 1, 1)))


def cluster_rank() -> DynamicNumber | Any:
    """Return this block's number in its cluster, with x fastest."""
    kernel_trace("cute.cluster_rank")
    return _special("cluster_ctarank", 0, math.prod(cluster_dim()) - 1)


def as_rank(rank: Int) -> Expr:
    """Return a block's rank in the cluster as an operand. The simulator checks a traced one."""
    blocks = math.prod(cluster_dim())
    if isinstance(rank, int) and not 0 <= rank < blocks:
        raise TraceError(f"a cluster of {blocks} blocks has no block of rank {rank}")
    return as_expr(rank, int32)


def thread_rank() -> Int:
    """Return this thread's number in its block, with x fastest."""
    x, y, z = thread_idx()
    width, height, depth = block_dim()
    return x if height == depth == 1 else x + width * (y + height * z)


def lane_idx() -> DynamicNumber | Any:
    """Return this thread's number in its warp."""
    kernel_trace("cute.lane_idx")
    return thread_rank() % WARP_SIZE


def warp_idx() -> DynamicNumber | Any:
    """Return the number of this thread's warp in its block."""
    return _group_idx("warp", WARP_SIZE)


def warpgroup_idx() -> DynamicNumber | Any:
    """Return the number of this thread's group of four warps in its block."""
    return _group_idx("warpgroup", WARPGROUP_SIZE)


def _group_idx(name: str, threads: int) -> Int:
    trace = kernel_trace(f"cute.{name}_idx")
    index = thread_rank() // threads
    if isinstance(as_expr(index), Const) or trace.kernel.threads % WARP_SIZE:
        return index

    def broadcast() -> Symbol:
        # The shuffle shows the compiler that the lanes agree, so that it uses uniform registers.
        result = Symbol(name, int32, as_expr(index).facts)
        trace.call(warp.FIRST_LANE, result=result, value=as_expr(index, int32))
        result.birth = 0  # it is in the prologue, and so older than any branch
        return result

    return PythonInt(cast(trace.once(name, broadcast), trace.index_type))


def elect_one() -> Bool:
    """Return True in one thread of each warpgroup: of the first of its warps to come this way."""
    trace = kernel_trace("cute.elect_one")

    def elect() -> Expr:
        result = Symbol("elected", bool_)
        if has_feature(trace.arch, "elect") and not trace.kernel.threads % WARP_SIZE:
            # Unlike a comparison of the lane, this tells the compiler that just one lane goes on.
            trace.call(warp.ELECT, elected=result)
        else:
            flag = trace.declare("elected", bool_)
            trace.record(Write(flag, as_expr(lane_idx() == 0)))
            trace.record(Read(result, flag))
        result.birth = 0
        if trace.kernel.threads <= WARP_SIZE:
            return result
        election = build("and", as_expr(number % WARPS_PER_GROUP == 0), result)
        uniformity = functools.cache(trace.uniformity)  # few kernels need it

        def place() -> None:
            warpgroup = trace.singletons.get("warpgroup")
            place_elections(trace.kernel, election, as_expr(number), warpgroup, result, uniformity)

        trace.finishers.append(place)
        return election

    number = warp_idx()
    return typed(trace.once("elected", elect))
