"""The kernels that reduce and rewrite rows, and the choice among them.

Two thread-level kernels take every reduction op. Forward passes over aligned rows that one block
holds are as fast at tile level, and run there.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import cute_py as cute
from cute_py import tile
from cute_py.ops.normalization.float64_fallback import recompute_in_float64
from cute_py.ops.normalization.fragments import RowFragment, RowPrefetcher, cache_weights
from cute_py.ops.normalization.heuristic import (
    RESIDENT_THREADS,
    RowTiling,
    RowWorkload,
    choose_tiling,
)
from cute_py.ops.normalization.problem import RowProblem, reduce_row, thread_position
from cute_py.ops.normalization.reductions import (
    LayerNorm,
    ReductionOp,
    Softmax,
    State,
    WeightLoader,
    is_in_range,
)

_MAX_TILE_COLUMNS = 16_384


def launch(problem: RowProblem, eps: cute.Scalar = 0.0) -> None:
    """Launch with the heuristic's tiling."""
    tiling = cute.static(choose_tiling, _workload(problem))
    if not _suits_tiles(problem, tiling):
        launch_threads(problem, tiling, eps)
        return
    grid = cute.ceil_div(cute.size(problem.out, 1), tiling.rows_per_block)
    if problem.op is Softmax:
        softmax_kernel.launch(problem, tiling, grid=grid, block=tiling.block_size, overlap=True)
    else:
        norm_kernel.launch(problem, tiling, eps, grid=grid, block=tiling.block_size, overlap=True)


def _workload(problem: RowProblem) -> RowWorkload:
    x = problem.inputs[0]
    target = cute.target_of(problem.out)
    # A persistent block's rows must all have the same head, which nested rows do not.
    has_one_head = not problem.access.is_peeled or cute.depth(x) == 1
    return RowWorkload(
        length=cute.size(x, 0),
        access=problem.access,
        inputs=len(problem.inputs),
        element_bytes=x.dtype.bytes_of(1),
        weight_bytes=sum(w.dtype.bytes_of(1) for w in problem.weights if w is not None),
        has_clusters=target.has("clusters"),
        max_shared_bytes=target.max_shared_bytes,
        can_prefetch=target.has("cp_async") and problem.access.vector > 1 and has_one_head,
    )


def _suits_tiles(problem: RowProblem, tiling: RowTiling) -> bool:
    access = problem.access
    is_aligned = access.vector > 1 and not access.is_peeled and cute.depth(problem.out) == 1
    is_one_tile = tiling.cluster == tiling.iterations == 1 and not tiling.is_two_pass
    columns = tiling.threads * tiling.vectors * access.vector
    return problem.is_forward and is_aligned and is_one_tile and columns <= _MAX_TILE_COLUMNS


def launch_threads(problem: RowProblem, tiling: RowTiling, eps: cute.Scalar) -> None:
    """Launch the thread-level kernel that the tiling is for."""
    clusters = cute.ceil_div(cute.size(problem.out, 1), tiling.rows_per_block)
    if tiling.iterations > 1:
        # With few rows, a full wave matters more than iterations.
        resident = RESIDENT_THREADS * cute.target_of(problem.out).sm_count
        wave = cute.ceil_div(resident, tiling.block_size * tiling.cluster)
        first_wave = cute.math.minimum(clusters, wave)
        clusters = cute.math.maximum(cute.ceil_div(clusters, tiling.iterations), first_wave)
        if problem.access.is_peeled:  # Rows that are a multiple of this apart have the same head.
            clusters = cute.round_up(clusters, problem.access.vector)
    kernel = two_pass_kernel if tiling.is_two_pass else one_pass_kernel
    grid = clusters * tiling.cluster
    cluster = tiling.cluster if tiling.cluster > 1 else None
    kernel.launch(
        problem, tiling, eps, grid=grid, block=tiling.block_size, cluster=cluster, overlap=True
    )


@cute.kernel
def one_pass_kernel(problem: RowProblem, tiling: RowTiling, eps: cute.Scalar) -> None:
    """Load a row into registers, reduce it and store it. A persistent block goes on to more."""
    x = problem.inputs[0]
    first_row, local_row, rank = thread_position(problem.access, tiling)

    def fragment_at(start: cute.Int) -> RowFragment:
        return RowFragment(x, problem.access, tiling, start + local_row, rank)

    def process(start: cute.Int, inputs: list[cute.Tensor], load_weights: WeightLoader) -> None:
        op = problem.op(fragment_at(start), inputs, load_weights, eps, problem.out.dtype)
        total = reduce_row(op.state, op.merge, problem.access, tiling)
        _store_results(problem, op, total, rank == 0)
        recompute_in_float64(problem, tiling, eps, start, op.is_accurate(total))

    fragment = fragment_at(first_row)
    if tiling.iterations == 1:
        inputs = [fragment.load(tensor) for tensor in problem.inputs]
        process(first_row, inputs, _weight_loader(fragment, problem.weights))
        return

    step = cute.grid_dim().x // tiling.cluster * tiling.rows_per_block
    prefetcher = RowPrefetcher(fragment, problem.inputs)
    slot_fragment = functools.partial(
        RowFragment, x, problem.access, tiling._replace(vectors=1), first_row + local_row, rank
    )
    cached = [
        None if w is None else cache_weights(w, fragment, slot_fragment) for w in problem.weights
    ]
    for start in cute.range(first_row, cute.size(x, 1), step, unroll=1):
        inputs = prefetcher.advance(fragment_at(start + step))
        process(start, inputs, lambda: [None if w is None else w.load() for w in cached])


@cute.kernel
def two_pass_kernel(problem: RowProblem, tiling: RowTiling, eps: cute.Scalar) -> None:
    """Go through a row in chunks to reduce it, and then again to write it."""
    x = problem.inputs[0]
    first_row, local_row, rank = thread_position(problem.access, tiling)

    def op_on(chunk: cute.Int) -> ReductionOp:
        fragment = RowFragment(x, problem.access, tiling, first_row + local_row, rank, chunk)
        inputs = [fragment.load(tensor) for tensor in problem.inputs]
        load_weights = _weight_loader(fragment, problem.weights)
        return problem.op(fragment, inputs, load_weights, eps, problem.out.dtype)

    chunk_columns = problem.access.vector * tiling.vectors * tiling.threads_per_row
    chunks = cute.ceil_div(cute.size(x, 0), chunk_columns)
    first = op_on(0)
    state = first.state
    for chunk in cute.range(1, chunks, unroll=1):
        state = problem.op.merge(state, op_on(chunk).state)
    total = reduce_row(state, problem.op.merge, problem.access, tiling)
    # Backwards, since the last chunks are the likeliest to be still in the cache.
    for done in cute.range(chunks, unroll=1):
        _store_results(problem, op_on(chunks - 1 - done), total, (rank == 0) & (done == 0))
    recompute_in_float64(problem, tiling, eps, first_row, first.is_accurate(total))


def _weight_loader(fragment: RowFragment, weights: Sequence[cute.Tensor | None]) -> WeightLoader:
    return lambda: [None if w is None else fragment.load(w) for w in weights]


@cute.jit
def _store_results(
    problem: RowProblem, op: ReductionOp, total: State, is_leader: cute.Bool
) -> None:
    """Store a thread's results. The row's leader also stores its statistics."""
    results = op.finish(total)
    op.fragment.store(problem.out, results, op.is_accurate(total) if problem.masks_stores else None)
    if problem.statistics is not None and is_leader & op.fragment.has_row:
        for i, number in enumerate((1.0, *op.statistics(total))):
            problem.statistics[op.fragment.row, i] = number


@tile.kernel
def softmax_kernel(problem: RowProblem, tiling: RowTiling) -> None:
    """Take the softmax of a tile of whole rows."""
    rows = _load_rows(problem, tiling, fill=-cute.math.inf)
    powers = cute.math.exp(rows - rows.max(1, keepdims=True), approx=problem.out.dtype.bits < 32)
    scale = cute.math.reciprocal(powers.sum(1, keepdims=True), approx=True)
    _store_rows(problem, powers * scale)


@tile.kernel
def norm_kernel(problem: RowProblem, tiling: RowTiling, eps: cute.Scalar) -> None:
    """Take the layer norm or the RMS norm of a tile of whole rows."""
    rows = _load_rows(problem, tiling, fill=0)
    length = cute.size(problem.inputs[0], 0)
    height, width = rows.shape
    weight, bias = problem.weights

    if problem.op is LayerNorm:
        vector = problem.access.vector  # Rows are whole vectors, so one test serves each.
        vectors = rows.reshape(height, -1, vector)
        in_bounds = tile.arange(width // vector)[:, None] < length // vector
        for _ in range(2):  # The second pass removes the rounding error of a large mean.
            vectors -= tile.where(in_bounds, vectors.sum((1, 2), keepdims=True) / length, 0.0)
        rows = vectors.reshape(rows.shape)
    variance = (rows * rows).sum(1, keepdims=True) / length + eps
    rows *= cute.math.rsqrt(variance)
    if weight is not None:
        rows *= tile.load(weight, width).to(cute.float32)
    if bias is not None:
        rows += tile.load(bias, width).to(cute.float32)
    is_accurate = is_in_range(variance)
    _store_rows(problem, rows, is_accurate if problem.masks_stores else None)
    recompute_in_float64(problem, tiling, eps, cute.block_idx().x * height, is_accurate.tensor[0])


def _load_rows(problem: RowProblem, tiling: RowTiling, fill: float) -> tile.Tile:
    """Return the block's rows in float32, of which each thread has its `RowFragment`."""
    height = tiling.rows_per_block
    vector = problem.access.vector
    # Left alone, the library would spread every row over all threads, at a reduction for each.
    layout = cute.Layout(
        ((tiling.threads, height), (vector, tiling.vectors)),
        ((height * vector, 1), (height, height * vector * tiling.threads)),
    )
    x = cute.select(problem.inputs[0], (1, 0))
    shape = height, tiling.threads * vector * tiling.vectors
    return tile.load(x, shape, (cute.block_idx().x, 0), fill=fill, layout=layout).to(cute.float32)


def _store_rows(problem: RowProblem, rows: tile.Tile, mask: tile.Tile | None = None) -> None:
    tile.store(cute.select(problem.out, (1, 0)), rows, (cute.block_idx().x, 0), mask=mask)
