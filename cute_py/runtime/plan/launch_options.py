"""The keywords of a launch that are not the kernel's own, and their checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cute_py.dsl import Value, as_index, condition
from cute_py.errors import LaunchError
from cute_py.hardware import FEATURES, MAX_BLOCK_THREADS, MAX_CLUSTER_SIZE, has_feature
from cute_py.ir import Const, Expr
from cute_py.layout import Int
from cute_py.runtime.codegen import CURRENT_STREAM
from cute_py.runtime.driver import Triple
from cute_py.runtime.plan.host_api import static
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.stream_order import as_stream
from cute_py.tensor import dlpack, uint64

_MAX_BLOCK_Z = 64
# In a signature the grid comes apart, since numbers in a tuple would be static.
_IS_STATIC = dict.fromkeys(("grid_x", "grid_y", "grid_z", "stream"), False)
_IS_STATIC |= dict.fromkeys(("block", "cluster", "overlap"), True)
_ROUND_UP = "`/` gives a float. To divide and round up, write `cute.ceil_div(n, 128)`."


class LaunchOptions(NamedTuple):
    """As the caller gave them, or None. `overlap` asks for programmatic dependent launch (PDL)."""

    grid: object
    block: object
    cluster: object
    stream: object
    overlap: object

    def normalized(self) -> LaunchOptions:
        """Return them with three extents for each shape. A block may still be left open."""
        return self._replace(
            grid=three_extents(self.grid, "grid"),
            block=None if self.block is None else three_extents(self.block, "block"),
            cluster=three_extents(self.cluster or 1, "cluster"),
        )

    def before(self, bound: BoundArguments) -> BoundArguments:
        """Return a kernel's arguments behind these options, as a signature holds them."""
        grid = self.grid if isinstance(self.grid, tuple | list) else [self.grid]
        values = (*(*grid, 1, 1)[:3], self.stream, self.block, self.cluster, self.overlap)
        return BoundArguments(
            (*values, *bound.values),
            (*_IS_STATIC, *bound.names),
            (*_IS_STATIC.values(), *bound.static),
        )

    @staticmethod
    def split(values: Sequence[object]) -> tuple[LaunchOptions, Sequence[object]]:
        """Undo `before`: return the options, and the values of the kernel's arguments."""
        grid_x, grid_y, grid_z, stream, block, cluster, overlap, *own = values
        return LaunchOptions((grid_x, grid_y, grid_z), block, cluster, stream, overlap), own

    def grid_shape(self, host: HostTrace, cluster: Triple | None) -> list[Expr]:
        """Return the blocks of the grid, which may differ between calls."""
        extents = three_extents(self.grid, "grid")
        for extent, blocks in zip(extents, cluster or (1, 1, 1), strict=True):
            message = f"the grid's extent {{}} is not a multiple of the cluster's {blocks}"
            host.require(condition(extent % blocks == 0), message, as_index(extent))
        return [as_index(extent) for extent in extents]

    def stream_handle(self) -> Expr:
        if isinstance(self.stream, Value):
            return as_index(self.stream, "a stream")
        return CURRENT_STREAM if self.stream is None else Const(as_stream(self.stream), uint64)

    def block_shape(self) -> Triple:
        """Return the threads of a block, which are static."""
        extents: Triple = static(three_extents(self.block, "block"))
        threads = math.prod(extents)
        if min(extents) < 1 or threads > MAX_BLOCK_THREADS or extents[2] > _MAX_BLOCK_Z:
            raise LaunchError(
                f"a block of {extents} has {threads} threads, but it may have 1 to "
                f"{MAX_BLOCK_THREADS}, and {_MAX_BLOCK_Z} along z"
            )
        return extents

    def cluster_shape(self, arch: str) -> Triple | None:
        """Return the blocks of a cluster, which are static, or None for a launch without."""
        given = 1 if self.cluster is None else self.cluster
        extents: Triple = static(three_extents(given, "cluster"))
        if extents == (1, 1, 1):
            return None
        if not has_feature(arch, "clusters"):
            raise LaunchError(f"clusters need {FEATURES['clusters']}, but the target is {arch}")
        if min(extents) < 1 or math.prod(extents) > MAX_CLUSTER_SIZE:
            raise LaunchError(f"a cluster has 1 to {MAX_CLUSTER_SIZE} blocks, unlike {extents}")
        return extents


def three_extents(value: object, role: str) -> tuple[Int, Int, Int]:
    """Return one to three integers as (x, y, z)."""
    given = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(given) <= 3:
        raise LaunchError(f"`{role}` is one to three integers, not {static(tuple(given))}")
    extents = [1, 1, 1]
    for axis, extent in enumerate(given):
        if isinstance(extent, int | np.integer):
            extent = int(extent)
        elif not (isinstance(extent, Value) and extent.dtype.is_integer):
            problem, advice = _not_an_extent(extent)
            raise LaunchError(f"`{role}` is one to three integers, but one is {problem}", advice)
        extents[axis] = extent
    return extents[0], extents[1], extents[2]


def _not_an_extent(value: object) -> tuple[str, str]:
    """Return what a value is, and the way to an integer."""
    if callable(value):
        return "a function", "Work it out first, as in `cute.ceil_div(n, 128)`."
    if dlpack.is_array(value):
        return "an array", "Use its shape, as in `cute.ceil_div(x.shape, (64, 64))`."
    shown = static(value)
    problem = f"a {value.dtype if isinstance(value, Value) else type(value).__name__}, {shown!r}"
    if isinstance(value, tuple):
        return problem, "`cute.product_each` gives one integer for each nested mode."
    return problem, _ROUND_UP if isinstance(shown, float | np.floating) else ""
