"""The thread-level kernels, for gradients and for unaligned, strided or very long rows."""

from __future__ import annotations

import functools

import cute_py as cute
from cute_py.ops.normalization.float64_fallback import recompute_in_float64
from cute_py.ops.normalization.fragments import RowFragment, RowPrefetcher, cache_weights
from cute_py.ops.normalization.heuristic import RESIDENT_THREADS
from cute_py.ops.normalization.problem import RowProblem, reduce_row, thread_position
from cute_py.ops.normalization.reductions import ReductionOp, State, Weights
from cute_py.ops.normalization.tile_kernels import launch_tiles


def launch(problem: RowProblem) -> None:
    """Launch the kernel that suits the problem's tiling."""
    if problem.block_tiling:
        launch_tiles(problem, problem.block_tiling)
    else:
        launch_threads(problem)


def launch_threads(problem: RowProblem) -> None:
    """Launch a thread-level kernel."""
    tiling = problem.tiling
    clusters = cute.ceil_div(cute.size(problem.out, 1), tiling.rows_per_block)
    if tiling.iterations > 1:
        # With few rows, a full wave matters more than iterations.
        resident = RESIDENT_THREADS * cute.target_of(problem.out).sm_count
        wave = cute.ceil_div(resident, tiling.block_size * tiling.cluster)
        first_wave = cute.math.minimum(clusters, wave)
        clusters = cute.math.maximum(cute.ceil_div(clusters, tiling.iterations), first_wave)
        if tiling.access.is_peeled:  # Rows that are a multiple of this apart have the same head.
            clusters = cute.round_up(clusters, tiling.access.vector)
    kernel = two_pass_kernel if tiling.is_two_pass else one_pass_kernel
    grid = clusters * tiling.cluster
    cluster = tiling.cluster if tiling.cluster > 1 else None
    kernel.launch(problem, grid=grid, block=tiling.block_size, cluster=cluster, overlap=True)


@cute.kernel
def one_pass_kernel(problem: RowProblem) -> None:
    """Load a row into registers, reduce it and store it. A persistent block goes on to more."""
    x = problem.inputs[0]
    tiling = problem.tiling
    first_row, local_row, rank = thread_position(tiling)

    def fragment_at(start: cute.Int) -> RowFragment:
        return RowFragment(x, tiling, start + local_row, rank)

    def finish(start: cute.Int, op: ReductionOp) -> None:
        total = reduce_row(op.state, op.merge, tiling)
        _store_results(problem, op, total, rank == 0)
        recompute_in_float64(problem, start, op.is_accurate(total))

    fragment = fragment_at(first_row)
    if tiling.iterations == 1:
        return finish(first_row, _loaded(problem, fragment))

    step = cute.grid_dim().x // tiling.cluster * tiling.rows_per_block
    prefetcher = RowPrefetcher(fragment, problem.inputs)
    one_slot = tiling._replace(vectors=1)
    slot = functools.partial(RowFragment, x, one_slot, first_row + local_row, rank)
    cached = [None if w is None else cache_weights(w, fragment, slot) for w in problem.weights]

    def load_weights() -> Weights:
        return [None if w is None else w.load() for w in cached]

    for start in cute.range(first_row, cute.size(x, 1), step, unroll=1):
        inputs = prefetcher.advance(fragment_at(start + step))
        op = problem.op(fragment_at(start), inputs, load_weights, problem.eps, problem.out.dtype)
        finish(start, op)


@cute.kernel
def two_pass_kernel(problem: RowProblem) -> None:
    """Go through a row in chunks to reduce it, and then again to write it."""
    x = problem.inputs[0]
    first_row, local_row, rank = thread_position(problem.tiling)

    def op_on(chunk: cute.Int) -> ReductionOp:
        return _loaded(problem, RowFragment(x, problem.tiling, first_row + local_row, rank, chunk))

    chunks = cute.ceil_div(cute.size(x, 0), problem.tiling.columns)
    first = op_on(0)
    state = first.state
    for chunk in cute.range(1, chunks, unroll=1):
        state = problem.op.merge(state, op_on(chunk).state)
    total = reduce_row(state, problem.op.merge, problem.tiling)
    # Backwards, since the last chunks are the likeliest to be still in the cache.
    for done in cute.range(chunks, unroll=1):
        _store_results(problem, op_on(chunks - 1 - done), total, (rank == 0) & (done == 0))
    recompute_in_float64(problem, first_row, first.is_accurate(total))


def _loaded(problem: RowProblem, fragment: RowFragment) -> ReductionOp:
    """Return the reduction op on a fragment that it reads from global memory."""

    def load_weights() -> Weights:
        return [None if w is None else fragment.load(w) for w in problem.weights]

    inputs = [fragment.load(tensor) for tensor in problem.inputs]
    return problem.op(fragment, inputs, load_weights, problem.eps, problem.out.dtype)


@cute.jit
def _store_results(problem: RowProblem, op: ReductionOp, total: State, leads: cute.Bool) -> None:
    """Store a thread's results. The one that `leads` its row also stores the statistics."""
    results = op.finish(total)
    op.fragment.store(problem.out, results, op.is_accurate(total) if problem.masks_stores else None)
    if problem.statistics is not None and leads & op.fragment.has_row:
        for i, number in enumerate((1.0, *op.statistics(total))):
            problem.statistics[op.fragment.row, i] = number
