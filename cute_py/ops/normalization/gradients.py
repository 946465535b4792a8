"""The gradients of softmax and the norms. Their sums have a fixed order, so results repeat."""

from __future__ import annotations

import dataclasses
from typing import Any

import cute_py as cute
from cute_py import tile
from cute_py.ops.normalization import reductions
from cute_py.ops.normalization.fragments import Share
from cute_py.ops.normalization.heuristic import Access, Tiling
from cute_py.ops.normalization.problem import Problem
from cute_py.ops.normalization.problems import make_problem, solve

_THREADS = 128
_BLOCKS = 1024  # enough to fill a GPU
_MOST_PARTS, _FEWEST_ROWS = 512, 16
_SUMMED_COLUMNS = 16


@cute.jit
def softmax_gradient(y: Any, gradient: Any, dim: cute.Constexpr[int], out: Any) -> None:
    """Write the gradient of x, given the result `y` and its own. The arrays have elements."""
    solve(make_problem(reductions.SoftmaxGradient, [y, gradient], out, dim))


@cute.jit
def norm_gradient(
    x: Any,
    gradient: Any,
    weight: Any,
    eps: Any,
    centres: cute.Constexpr[bool],
    out: Any,
    sums: Any = None,
) -> None:
    """Write the gradient of x, and in the rows of `sums` those of the weight and the bias."""
    formula = reductions.LayerNormGradient if centres else reductions.RmsNormGradient
    problem = make_problem(formula, [x, gradient], out, x.ndim - 1, (weight, None))
    if sums is None:
        solve(problem, eps)
        return
    length, rows = cute.product_each(problem.out.shape)
    statistics = cute.empty((rows, 4), cute.float32, like=x)
    problem = dataclasses.replace(problem, statistics=statistics)
    solve(problem, eps)

    access = Access(1 if problem.access.has_edges else problem.access.vector)
    strips = cute.ceil_div(length, _THREADS * access.vector)
    parts = cute.math.minimum(cute.ceil_div(rows, _FEWEST_ROWS), cute.ceil_div(_BLOCKS, strips))
    parts = cute.math.minimum(parts, _MOST_PARTS)
    partial = cute.empty((2, parts, length), cute.float32, like=x)
    problem = dataclasses.replace(problem, access=access)
    partial_sums_kernel.launch(problem, partial, grid=(strips, parts), block=_THREADS, overlap=True)
    grid = cute.ceil_div(length, _SUMMED_COLUMNS), 2
    final_sums_kernel.launch(partial, sums, grid=grid, overlap=True)


@cute.kernel
def partial_sums_kernel(problem: Problem, partial: cute.Tensor) -> None:
    """Sum the gradients of the weight and the bias over every so many rows."""
    (x, gradient), block, thread = problem.inputs, cute.block_idx(), cute.thread_idx().x
    vector = problem.access.vector
    statistics = cute.make_tensor(problem.statistics, cute.Layout((cute.size(x, 1), 4), (4, 1)))
    sums = cute.make_rmem_tensor((vector, 2), cute.float32)
    sums.fill(0)
    for row in cute.range(block.y, cute.size(x, 1), cute.grid_dim().y, unroll=4):
        share = Share(x, problem.access, Tiling(_THREADS, 1), row, thread, block.x)
        prescale, rough, error, scale = statistics[row, None].load()
        values, own = (share.load(t)[None, 0].to(cute.float32) for t in (x, gradient))
        centred = cute.math.fma(values, prescale, -rough) - error
        sums[None, 0] = cute.math.fma(centred * scale, own, sums[None, 0])
        sums[None, 1] = sums[None, 1] + own
    for i in range(2):
        target = cute.local_tile(partial[i, block.y, None], _THREADS * vector, block.x)
        cute.copy(sums[None, i], cute.local_tile(target, vector, thread))


@tile.kernel
def final_sums_kernel(partial: cute.Tensor, sums: cute.Tensor) -> None:
    """Add up the parts of (2, part, column)."""
    strip, which = cute.block_idx().x, cute.block_idx().y
    parts = tile.load(partial, (_MOST_PARTS, _SUMMED_COLUMNS), (which, 0, strip))
    tile.store(sums, parts.sum(0), (which, strip))
