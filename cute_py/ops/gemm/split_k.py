"""Split-K: blocks store partial sums, and a second kernel adds them in a fixed order."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import cute_py as cute
from cute_py.hardware import LINE_BYTES
from cute_py.ops.gemm.problem import EpilogueFusion, GemmProblem
from cute_py.ops.modes import dense_strides

_THREADS = 128
_WIDTH = 4  # the columns of a thread


def with_partials(problem: GemmProblem, splits: cute.Int) -> GemmProblem:
    """Return the problem whose result is scratch memory (M, N, batch * splits) for plain sums."""
    m, n, _, batch = problem.sizes
    shape = (m, n, batch * splits)
    strides = dense_strides(shape, (1, 0, 2), _WIDTH)
    partials = cute.empty(shape, problem.dtype.accumulator, like=problem.c, strides=strides)
    return replace(problem, c=partials, fusion=EpilogueFusion())


def may_overflow(problem: GemmProblem) -> bool:
    """Return whether int32 sums could wrap, unless the caller has asked for just that."""
    if problem.dtype.accumulator is not cute.int32:
        return False
    fusion = problem.fusion
    wraps = problem.c.dtype is cute.int32 and fusion.is_empty and not fusion.stays_integer
    return not wraps and bool(problem.sizes[2] > _safe_depth(problem))


def _safe_depth(problem: GemmProblem) -> int:
    """Return how many terms always fit in an int32 sum, in whole lines so that parts align."""
    a, b = (max(-x.tensor.dtype.min, x.tensor.dtype.max) for x in (problem.a, problem.b))
    return int(cute.int32.max // (a * b) // LINE_BYTES * LINE_BYTES)


def solve_in_int64(problem: GemmProblem, solve: Callable[[GemmProblem], None]) -> None:
    """Cut K into parts whose sums fit in int32, `solve` each, and add them up in int64."""
    _, _, depth, batch = problem.sizes
    step = _safe_depth(problem)
    splits = cute.static(cute.ceil_div(depth, step))
    parts = with_partials(problem, splits)
    for split in range(splits):
        terms = slice(split * step, depth if split == splits - 1 else (split + 1) * step)
        part = parts.with_operands(operator.itemgetter((None, terms, None)))
        solve(replace(part, c=parts.c[None, None, split * batch : (split + 1) * batch]))
    add_partials(parts.c, problem, cute.int64)


def add_partials(partials: cute.Tensor, problem: GemmProblem, dtype: cute.DType) -> None:
    """Finish `problem` from its partial sums, which are added in `dtype`."""
    m, n, _, batch = problem.sizes
    shape = (cute.ceil_div(n, _WIDTH), m, batch)
    grid = cute.ceil_div(cute.size(shape), _THREADS)
    add_partials_kernel.launch(
        partials, problem.c, problem.fusion, shape, dtype, grid=grid, block=_THREADS, overlap=True
    )


@cute.kernel
def add_partials_kernel(
    partials: cute.Tensor,
    c: cute.Tensor,
    fusion: EpilogueFusion,
    shape: tuple[cute.Int, ...],
    dtype: cute.DType,
) -> None:
    index = cute.block_idx().x * _THREADS + cute.thread_idx().x
    if index < cute.size(shape):
        column, row, product = cute.idx2crd(index, shape)

        def partition(tensor: cute.Tensor, layer: cute.Int = product) -> cute.Tensor:
            return cute.local_tile(tensor[row, None, layer], _WIDTH, column)

        sums = cute.zeros_like(partition(partials), dtype)
        for layer in cute.range(product, partials.shape[2], shape[2], unroll=8):
            sums += partition(partials, layer).load()
        may_wrap = dtype is cute.int64 and c.dtype is cute.int32 and fusion.stays_integer
        results = fusion.apply(sums, partition, c.shape, dtype if may_wrap else c.dtype)
        if may_wrap:
            results = results.map(_as_int32, partition(c).in_bounds())
        cute.copy(results, partition(c))


def _as_int32(result: cute.Scalar) -> cute.Scalar:
    assert cute.int32(result) == result, "a product overflows int32; pass `out_dtype=cute.int64`"
    return cute.int32(result)
