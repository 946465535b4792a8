"""Convolution without TMA: each thread works out where its `cp.async` vectors come from."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops.gemm import ampere
from cute_py.ops.gemm.problem import BatchedOperand, GemmProblem
from cute_py.ops.gemm.warp_tiles import WarpTiling, choose_warp_tiling
from cute_py.pipeline.multistage import Feed


class WindowFeed(Feed):
    """The feed of an `Im2col`. K goes through the taps, each padded to whole vectors."""

    @property
    def is_inside(self) -> bool:
        """Every fetch is masked, so every block can take the steady loop."""
        return True

    def fetch(self, k: Any, stage: Any, is_whole: bool = False) -> None:
        """Start copying tile `k` into `stage`."""
        windows, (height, depth) = self.matrix, self.tile
        places = cute.make_identity_tensor(self.tile)
        places = self.g2s.get_slice(cute.thread_idx().x).partition_S(places)  # (CPY, MN, K)
        width, rows, columns = cute.product_each(places.shape)
        for j in range(columns):
            column = k * (depth // width) + places[0, 0, j][1] // width
            tap, vector = divmod(column, _vectors(windows))
            for i in range(rows):
                pixel = self.row * height + places[0, i, j][0]
                source = windows.run(pixel, vector * width, tap, width)
                cute.copy(self.g2s, source, self.stages[None, i, j, stage])


def _vectors(windows: cute.Im2col) -> int:
    """Return how many hold the channels of a pixel."""
    return cute.ceil_div(windows.shape[1] * windows.dtype.bytes, VECTOR_BYTES)


def convolve(problem: GemmProblem, weight: cute.Tensor, tiling: WarpTiling | None = None) -> None:
    """Solve a problem whose A is an `Im2col`, and whose B stands for `weight`."""
    # Each filter is an image with one window, so it too is gathered, with zeros for padding.
    filters = cute.Im2col(weight, weight.shape[2:])
    problem = replace(problem, b=BatchedOperand(filters, None))
    if tiling is None:
        sm_count = cute.target_of(weight).sm_count
        tiling = cute.static(_choose, problem.sizes, weight.dtype, sm_count)
    depth = problem.terms * _vectors(filters) * VECTOR_BYTES // weight.dtype.bytes
    ampere.launch(problem, tiling, depth, WindowFeed)


def _choose(sizes: Any, dtype: cute.DType, sm_count: int) -> WarpTiling:
    tiling = choose_warp_tiling(sizes, dtype, sm_count)
    # With four warps on a large tile, no registers would be left for the rows' coordinates.
    return tiling._replace(warps=(4, 2, 1)) if tiling.m == 128 else tiling
