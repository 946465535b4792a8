"""Norms of the rare rows whose sums leave the range of float32: they are done again in float64.

A kernel has the registers that its greediest path needs. So this one takes a single element at a
time, and reads the row once for each sum. Each thread has the elements of its `Share`, so no
barrier is needed between the two attempts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.ops.normalization.fragments import Share
from cute_py.ops.normalization.heuristic import Tiling
from cute_py.ops.normalization.problem import Problem, place
from cute_py.ops.normalization.reductions import Formula, LayerNorm
from cute_py.ops.normalization.row_reduce import in_any_row, row_total


@cute.jit
def redo_unsound(problem: Problem, tiling: Tiling, eps: Any, first: Any, is_sound: Any) -> None:
    """Solve the thread's row unless it `is_sound`. The block's rows start at `first`."""
    if problem.may_leave_range and in_any_row(not is_sound, problem.access, tiling):
        _, own, lane = place(problem, tiling)
        row = cute.size(problem.out, 1) if is_sound else first + own
        _solve(_Row(problem, tiling, row, lane), eps)


class _Row:
    """A thread's elements of a row, in float64. It has none of a row past the last."""

    def __init__(self, problem: Problem, tiling: Tiling, row: Any, lane: Any) -> None:
        self.problem, self.tiling, self.lane = problem, tiling, lane
        self.share = Share(problem.inputs[0], problem.access, tiling._replace(vectors=1), row, lane)
        self.length = problem.inputs[0].shape[0]

    def read(self, which: int, column: Any) -> Any:
        """Return an element of x, or of the gradient."""
        return cute.float64(self.problem.inputs[which][column, self.share.row])

    def weighted(self, value: Any, column: Any) -> Any:
        """Return `value * weight + bias`."""
        weight, bias = self.problem.weights
        value = value if weight is None else value * cute.float64(weight[column])
        return value if bias is None else value + cute.float64(bias[column])

    @cute.jit
    def for_each(self, visit: Callable[[Any], None]) -> None:
        """Call `visit` with each of the thread's columns."""
        share, vector = self.share, self.problem.access.vector
        stride = vector * self.tiling.threads * self.tiling.cluster
        end = self.length - vector + 1 if share.exists else 0
        for start in cute.range(share.head + share.columns[0], end, stride, unroll=1):
            for column in cute.range(start, start + vector, unroll=1):
                visit(column)
        if share.access.has_edges and share.inside[-1]:
            visit(share.columns[-1])

    def mean(self, term: Callable[[Any], Any]) -> Any:
        """Return the mean of `term` over all columns of the row."""
        total = cute.Var(0, cute.float64)

        def add(column: Any) -> None:
            total.value += term(column)

        self.for_each(add)
        (whole,) = row_total((total.value,), Formula.merge, self.problem.access, self.tiling)
        return whole / self.length


@cute.jit
def _solve(row: _Row, eps: Any) -> None:
    problem = row.problem
    centres = issubclass(problem.formula, LayerNorm)
    mean = row.mean(lambda column: row.read(0, column)) if centres else cute.float64(0)
    variance = row.mean(lambda column: (row.read(0, column) - mean) ** 2)
    scale = cute.math.rsqrt(variance + eps)

    def normalised(column: Any) -> Any:
        return (row.read(0, column) - mean) * scale

    def gradient(column: Any) -> Any:
        return row.weighted(row.read(1, column), column)

    is_forward = len(problem.inputs) == 1
    if not is_forward:
        offset = row.mean(gradient) if centres else 0.0
        slope = row.mean(lambda column: normalised(column) * (gradient(column) - offset))

    def write(column: Any) -> None:
        if is_forward:
            result = row.weighted(normalised(column), column)
        else:
            result = (gradient(column) - offset - normalised(column) * slope) * scale
        problem.out[column, row.share.row] = result

    row.for_each(write)
    if problem.statistics is not None and row.lane == 0 and row.share.exists:
        for i, number in enumerate(_statistics(mean, scale)):
            problem.statistics[row.share.row, i] = number


@cute.jit
def _statistics(mean: Any, scale: Any) -> tuple[Any, ...]:
    """Return a row of `Problem.statistics`, whose power of two keeps the rest within float32."""
    up, down = cute.float64(2.0**64), cute.float64(0.25)
    prescale = down if scale < 1 else up if scale > 2.0**100 else cute.float64(1)
    rough = cute.float32(mean * prescale)
    return prescale, rough, mean * prescale - rough, scale / prescale
