"""The kernels that reduce and rewrite rows, and the choice among them.

Two thread-level kernels take every reduction op. Forward passes over aligned rows that one block
holds are as fast at tile level, and run there.
"""

from __future__ import annotations

import functools

import cute_py as cute
from cute_py import tile
from cute_py.ops.normalization import reductions
from cute_py.ops.normalization.float64_fallback import recompute_in_float64
from cute_py.ops.normalization.fragments import RowFragment, RowPrefetcher, cache_weights
from cute_py.ops.normalization.heuristic import RESIDENT_THREADS
from cute_py.ops.normalization.problem import RowProblem, reduce_row, thread_position
from cute_py.ops.normalization.reductions import ReductionOp, State, Weights

_MAX_TILE_COLUMNS = 16_384


def launch(problem: RowProblem) -> None:
    """Launch the kernel that suits the problem's tiling."""
    tiling = problem.tiling
    access = tiling.access
    is_aligned = access.vector > 1 and not access.is_peeled and cute.depth(problem.out) == 1
    is_one_tile = tiling.cluster == tiling.iterations == 1 and not tiling.is_two_pass
    if problem.is_forward and is_aligned and is_one_tile and tiling.columns <= _MAX_TILE_COLUMNS:
        kernel = softmax_kernel if problem.op is reductions.Softmax else norm_kernel
        grid = cute.ceil_div(cute.size(problem.out, 1), tiling.rows_per_block)
        kernel.launch(problem, grid=grid, block=tiling.block_size, overlap=True)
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


@tile.kernel
def softmax_kernel(problem: RowProblem) -> None:
    """Take the softmax of a tile of whole rows."""
    rows = _load_rows(problem, fill=-cute.math.inf)
    powers = cute.math.exp(rows - rows.max(1, keepdims=True), approx=problem.out.dtype.bits < 32)
    scale = cute.math.reciprocal(powers.sum(1, keepdims=True), approx=True)
    _store_rows(problem, powers * scale)


@tile.kernel
def norm_kernel(problem: RowProblem) -> None:
    """Take the layer norm or the RMS norm of a tile of whole rows."""
    rows = _load_rows(problem, fill=0)
    length = cute.size(problem.inputs[0], 0)
    height, width = rows.shape
    weight, bias = problem.weights

    if problem.op is reductions.LayerNorm:
        vector = problem.tiling.access.vector  # Rows are whole vectors, so one test serves each.
        vectors = rows.reshape(height, -1, vector)
        in_bounds = tile.arange(width // vector)[:, None] < length // vector
        for _ in range(2):  # The second pass removes the rounding error of a large mean.
            vectors -= tile.where(in_bounds, vectors.sum((1, 2), keepdims=True) / length, 0.0)
        rows = vectors.reshape(rows.shape)
    variance = (rows * rows).sum(1, keepdims=True) / length + problem.eps
    rows *= cute.math.rsqrt(variance)
    if weight is not None:
        rows *= tile.load(weight, width).to(cute.float32)
    if bias is not None:
        rows += tile.load(bias, width).to(cute.float32)
    is_accurate = reductions.is_in_range(variance)
    _store_rows(problem, rows, is_accurate if problem.masks_stores else None)
    recompute_in_float64(problem, cute.block_idx().x * height, is_accurate.tensor[0])


def _load_rows(problem: RowProblem, fill: float) -> tile.Tile:
    """Return the block's rows in float32, of which each thread has its `RowFragment`."""
    tiling = problem.tiling
    height = tiling.rows_per_block
    vector = tiling.access.vector
    # Left alone, the library would spread every row over all threads, at a reduction for each.
    layout = cute.Layout(
        ((tiling.threads, height), (vector, tiling.vectors)),
        ((height * vector, 1), (height, height * vector * tiling.threads)),
    )
    x = cute.select(problem.inputs[0], (1, 0))
    shape = height, tiling.columns
    return tile.load(x, shape, (cute.block_idx().x, 0), fill=fill, layout=layout).to(cute.float32)


def _store_rows(problem: RowProblem, rows: tile.Tile, mask: tile.Tile | None = None) -> None:
    tile.store(cute.select(problem.out, (1, 0)), rows, (cute.block_idx().x, 0), mask=mask)
