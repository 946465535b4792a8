"""Two kernels for all formulas: one holds a row in registers, and one reads it twice."""

from __future__ import annotations

import functools
from typing import Any

import cute_py as cute
from cute_py.ops.normalization.float64_fallback import redo_unsound
from cute_py.ops.normalization.fragments import Share
from cute_py.ops.normalization.heuristic import BUSY_THREADS, Tiling
from cute_py.ops.normalization.prefetch import Kept, Prefetch
from cute_py.ops.normalization.problem import Problem, place
from cute_py.ops.normalization.reductions import Formula, Part
from cute_py.ops.normalization.row_reduce import Summary, row_total


def launch(problem: Problem, tiling: Tiling, eps: Any) -> None:
    """Start the kernel that the tiling is for."""
    x = problem.out
    groups = cute.ceil_div(cute.size(x, 1), tiling.rows)
    if tiling.turns > 1:
        # Few rows had better fill the GPU than take turns.
        threads = tiling.threads * tiling.rows * tiling.cluster
        room = cute.ceil_div(BUSY_THREADS * cute.target_of(x).sm_count, threads)
        filling = cute.math.minimum(groups, room)
        groups = cute.math.maximum(cute.ceil_div(groups, tiling.turns), filling)
        if problem.access.has_edges:  # Rows so far apart have their edges in the same columns.
            groups = cute.round_up(groups, problem.access.vector)
    (streaming_kernel if tiling.streams else holding_kernel).launch(
        problem,
        tiling,
        eps,
        grid=groups * tiling.cluster,
        block=tiling.threads * tiling.rows,
        cluster=tiling.cluster if tiling.cluster > 1 else None,
        overlap=True,
    )


@cute.kernel
def holding_kernel(problem: Problem, tiling: Tiling, eps: Any) -> None:
    """Load a row, reduce it and store it. With turns, go on to further rows."""
    x = problem.inputs[0]
    first, own, lane = place(problem, tiling)

    def share_at(start: Any) -> Share:
        return Share(x, problem.access, tiling, start + own, lane)

    def solve(start: Any, inputs: Any, weights: Any) -> None:
        work = _work_on(problem, share_at(start), inputs, weights, eps)
        total = row_total(work.summary, work.merge, problem.access, tiling)
        _finish(problem, work, total, lane == 0)
        redo_unsound(problem, tiling, eps, start, work.is_sound(total))

    share = share_at(first)
    if tiling.turns == 1:
        solve(first, _load(share, problem.inputs), lambda: _load(share, problem.weights))
        return

    step = cute.grid_dim().x // tiling.cluster * tiling.rows
    ahead = Prefetch(share, problem.inputs)
    vector_at = functools.partial(
        Share, x, problem.access, tiling._replace(vectors=1), first + own, lane
    )
    kept = [None if w is None else Kept(share, vector_at, w) for w in problem.weights]
    for start in cute.range(first, cute.size(x, 1), step, unroll=1):
        inputs = ahead.exchange(share_at(start + step))
        solve(start, inputs, lambda: [None if w is None else w.load() for w in kept])


@cute.kernel
def streaming_kernel(problem: Problem, tiling: Tiling, eps: Any) -> None:
    """Go through a row in chunks to sum it up, and then again to write it."""
    x = problem.inputs[0]
    first, own, lane = place(problem, tiling)
    share_at = functools.partial(Share, x, problem.access, tiling, first + own, lane)

    def work_on(chunk: Any) -> Formula:
        share = share_at(chunk)
        weights = functools.partial(_load, share, problem.weights)
        return _work_on(problem, share, _load(share, problem.inputs), weights, eps)

    held = problem.access.vector * tiling.vectors * tiling.threads * tiling.cluster
    chunks = cute.ceil_div(x.shape[0], held)
    first_chunk = work_on(0)
    summary = first_chunk.summary
    for chunk in cute.range(1, chunks, unroll=1):
        summary = problem.formula.merge(summary, work_on(chunk).summary)
    total = row_total(summary, problem.formula.merge, problem.access, tiling)
    # Backwards, since the last chunks are the likeliest to be still in the cache.
    for done in cute.range(chunks, unroll=1):
        _finish(problem, work_on(chunks - 1 - done), total, (lane == 0) & (done == 0))
    redo_unsound(problem, tiling, eps, first, first_chunk.is_sound(total))


def _work_on(problem: Problem, share: Share, inputs: Any, weights: Any, eps: Any) -> Formula:
    length = problem.inputs[0].shape[0]
    return problem.formula(Part(share, inputs, weights, length, eps, problem.out.dtype))


def _load(share: Share, tensors: Any) -> list[Any]:
    return [None if tensor is None else share.load(tensor) for tensor in tensors]


@cute.jit
def _finish(problem: Problem, work: Formula, total: Summary, is_writer: Any) -> None:
    """Store a thread's results, and if it `is_writer`, the row's statistics."""
    work.share.store(problem.out, work.finish(total), problem.store_mask(work.is_sound(total)))
    if problem.statistics is not None and is_writer & work.share.exists:
        for i, number in enumerate((1.0, *work.statistics(total))):
            problem.statistics[work.share.row, i] = number
