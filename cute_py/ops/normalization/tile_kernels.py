"""The forward passes at tile level, for aligned rows that one block holds."""

from __future__ import annotations

import math
from typing import Any

import cute_py as cute
from cute_py import tile
from cute_py.ops.normalization.float64_fallback import redo_unsound
from cute_py.ops.normalization.heuristic import Tiling
from cute_py.ops.normalization.problem import Problem
from cute_py.ops.normalization.reductions import LayerNorm, is_in_range


@tile.kernel
def softmax_kernel(problem: Problem, tiling: Tiling) -> None:
    """Take the softmax of a tile of whole rows."""
    rows = _load_rows(problem, tiling, fill=-math.inf)
    powers = cute.math.exp(rows - rows.max(1, keepdims=True), approx=problem.out.dtype.bits < 32)
    scale = cute.math.reciprocal(powers.sum(1, keepdims=True), approx=True)
    _store_rows(problem, powers * scale)


@tile.kernel
def norm_kernel(problem: Problem, tiling: Tiling, eps: Any) -> None:
    """Take the layer norm or the RMS norm of a tile of whole rows."""
    rows = _load_rows(problem, tiling, fill=0)
    length, width = problem.inputs[0].shape[0], rows.shape[1]
    weight, bias = problem.weights

    if problem.formula is LayerNorm:
        vector = problem.access.vector  # Rows are whole vectors, so one test serves each.
        vectors = rows.reshape(tiling.rows, -1, vector)
        inside = tile.arange(width // vector)[:, None] < length // vector
        for _ in range(2):  # The second pass removes the rounding error of a large mean.
            vectors -= tile.where(inside, vectors.sum((1, 2), keepdims=True) / length, 0.0)
        rows = vectors.reshape(rows.shape)
    variance = (rows * rows).sum(1, keepdims=True) / length + eps
    rows *= cute.math.rsqrt(variance)
    if weight is not None:
        rows *= tile.load(weight, width).to(cute.float32)
    if bias is not None:
        rows += tile.load(bias, width).to(cute.float32)
    is_sound = is_in_range(variance)
    _store_rows(problem, rows, problem.store_mask(is_sound))
    redo_unsound(problem, tiling, eps, cute.block_idx().x * tiling.rows, is_sound.tensor[0])


def _load_rows(problem: Problem, tiling: Tiling, fill: float) -> tile.Tile:
    """Return the block's rows in float32, of which each thread has the elements of its `Share`."""
    rows, threads, vector = tiling.rows, tiling.threads, problem.access.vector
    # Left alone, the library would spread every row over all threads, at a reduction for each.
    shares = cute.Layout(
        ((threads, rows), (vector, tiling.vectors)),
        ((rows * vector, 1), (rows, rows * vector * threads)),
    )
    x, shape = cute.select(problem.inputs[0], (1, 0)), (rows, cute.size(shares) // rows)
    return tile.load(x, shape, (cute.block_idx().x, 0), fill=fill, layout=shares).to(cute.float32)


def _store_rows(problem: Problem, rows: tile.Tile, mask: tile.Tile | None = None) -> None:
    tile.store(cute.select(problem.out, (1, 0)), rows, (cute.block_idx().x, 0), mask=mask)
