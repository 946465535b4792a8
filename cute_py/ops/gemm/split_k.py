"""Split-K through global memory: a second kernel adds the partial sums, in a fixed order."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import cute_py as cute
from cute_py.hardware import LINE_BYTES
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.ops.gemm.results import Epilogue
from cute_py.ops.modes import dense_strides
from cute_py.pipeline import Fragment, FragmentLayout

_THREADS = 128
_WIDTH = 4  # the columns of a thread
_SUMS = FragmentLayout.of_vectors((8, 64), _THREADS, 1, _WIDTH)


def make_partials(problem: GemmProblem, splits: cute.Int) -> cute.Tensor:
    """Return scratch memory (M, N, batch * splits) for plain sums."""
    m, n, _, batch = problem.sizes
    shape = (m, n, batch * splits)
    strides = dense_strides(shape, (1, 0, 2), _WIDTH)
    return cute.from_dlpack(
        cute.empty(shape, problem.dtype.accumulator, like=problem.c, strides=strides)
    )


def may_overflow(problem: GemmProblem) -> bool:
    """Return whether int32 sums could wrap, unless the caller has asked for just that."""
    if problem.dtype.accumulator is not cute.int32:
        return False
    result = problem.epilogue.results[0]
    is_asked = result.tensor.dtype is cute.int32 and not result.stays_integer
    wraps = is_asked and problem.epilogue.fusion.is_empty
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
    partials = make_partials(problem, splits)
    for split in range(splits):
        terms = slice(split * step, depth if split == splits - 1 else (split + 1) * step)
        part = problem.with_operands(operator.itemgetter((None, terms, None)))
        own = partials[None, None, split * batch : (split + 1) * batch]
        solve(replace(part, epilogue=Epilogue.into(own)))
    add_partials(partials, problem.epilogue, cute.int64)


def add_partials(partials: cute.Tensor, epilogue: Epilogue, dtype: cute.DType) -> None:
    """Run `epilogue` on the partial sums, which are added in `dtype`."""
    counts = cute.ceil_div(epilogue.shape, _SUMS.tile)
    with epilogue.reducing(_SUMS) as launched:
        add_partials_kernel.launch(
            partials, launched, counts, dtype, grid=cute.size(counts), block=_THREADS, overlap=True
        )


@cute.kernel
def add_partials_kernel(
    partials: cute.Tensor, epilogue: Epilogue, counts: tuple[cute.Int, ...], dtype: cute.DType
) -> None:
    rows, columns, batch = (cute.assume(x, at_least=1) for x in counts)
    n, m, product = cute.idx2crd(cute.block_idx().x, (columns, rows, batch))
    thread = cute.thread_idx().x
    sums = cute.make_rmem_tensor(_SUMS.shape, dtype)
    sums.fill(0)
    for layer in cute.range(product, partials.shape[2], batch, unroll=8):
        sums += Fragment(_SUMS, thread, (m, n, layer)).partition(partials).load()
    epilogue.store(sums, Fragment(_SUMS, thread, (m, n, product)))
