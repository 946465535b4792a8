"""The gradients of softmax and the norms. Their sums have a fixed order, so results repeat."""

from dataclasses import replace

import cute_py as cute
from cute_py import tile
from cute_py.ops.normalization.fragments import RowFragment
from cute_py.ops.normalization.heuristic import RowAccess, RowTiling
from cute_py.ops.normalization.kernels import launch
from cute_py.ops.normalization.problem import RowProblem, make_problem
from cute_py.ops.normalization.reductions import LayerNormGradient, RmsNormGradient, SoftmaxGradient

_THREADS = 128
_BLOCKS = 1024  # enough to fill a GPU
_MAX_SPLITS = 512
_MIN_SPLIT_ROWS = 16
_FINAL_COLUMNS = 16


@cute.jit
def softmax_gradient(
    y: cute.Tensor, dy: cute.Tensor, dim: cute.Constexpr[int], out: cute.Tensor
) -> None:
    """Write the gradient of x, given the result `y` and its gradient. No array is empty."""
    launch(make_problem(SoftmaxGradient, [y, dy, out], dim))


@cute.jit
def norm_gradient(
    x: cute.Tensor,
    dy: cute.Tensor,
    weight: cute.Tensor | None,
    eps: cute.Scalar,
    is_centred: cute.Constexpr[bool],
    out: cute.Tensor,
    sums: cute.Tensor | None = None,
) -> None:
    """Write the gradient of x, and in the rows of `sums` those of the weight and the bias."""
    op = LayerNormGradient if is_centred else RmsNormGradient
    problem = replace(make_problem(op, [x, dy, out], x.ndim - 1, (weight, None)), eps=eps)
    if sums is None:
        return launch(problem)
    length, rows = cute.product_each(problem.out.shape)
    problem = replace(problem, statistics=cute.empty((rows, 4), cute.float32, like=x))
    launch(problem)

    # The sums over all rows are split among blocks, and a second kernel adds up the splits.
    access = RowAccess() if problem.tiling.access.is_peeled else problem.tiling.access
    tiling = RowTiling(_THREADS, 1, access=access)
    strips = cute.ceil_div(length, tiling.columns)
    splits = cute.math.minimum(cute.ceil_div(rows, _MIN_SPLIT_ROWS), cute.ceil_div(_BLOCKS, strips))
    splits = cute.math.minimum(splits, _MAX_SPLITS)
    partial = cute.empty((2, splits, length), cute.float32, like=x)
    problem = replace(problem, tiling=tiling, eps=0.0)
    grid = strips, splits
    partial_sums_kernel.launch(problem, partial, grid=grid, block=_THREADS, overlap=True)
    grid = cute.ceil_div(length, _FINAL_COLUMNS), 2
    final_sums_kernel.launch(partial, sums, grid=grid, overlap=True)


@cute.kernel
def partial_sums_kernel(problem: RowProblem, partial: cute.Tensor) -> None:
    """Sum the gradients of the weight and the bias over one split of the rows."""
    assert problem.statistics is not None
    strip, split, _ = cute.block_idx()
    thread = cute.thread_idx().x
    rows = cute.size(problem.inputs[0], 1)
    vector = problem.tiling.access.vector
    statistics = cute.make_tensor(problem.statistics, cute.Layout((rows, 4), (4, 1)))
    sums = cute.make_rmem_tensor((vector, 2), cute.float32)
    sums.fill(0)
    for row in cute.range(split, rows, cute.grid_dim().y, unroll=4):
        fragment = RowFragment(problem.inputs[0], problem.tiling, row, thread, strip)
        prescale, mean, residual, rstd = statistics[row, None].load()
        x, dy = (fragment.load(t)[None, 0].to(cute.float32) for t in problem.inputs)
        centred = cute.math.fma(x, prescale, -mean) - residual
        sums[None, 0] = cute.math.fma(centred * rstd, dy, sums[None, 0])
        sums[None, 1] = sums[None, 1] + dy
    for i in range(2):
        target = cute.local_tile(partial[i, split, None], _THREADS * vector, strip)
        cute.copy(sums[None, i], cute.local_tile(target, vector, thread))


@tile.kernel
def final_sums_kernel(partial: cute.Tensor, sums: cute.Tensor) -> None:
    """Add up the splits of (weight or bias, split, column)."""
    strip, which, _ = cute.block_idx()
    parts = tile.load(partial, (_MAX_SPLITS, _FINAL_COLUMNS), (which, 0, strip))
    tile.store(sums, parts.sum(0), (which, strip))
