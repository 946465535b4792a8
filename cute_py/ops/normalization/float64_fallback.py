"""At thread level, the norms of the rare rows whose sums leave float32's range, in float64.

A kernel has the registers that its greediest path needs. So this path takes a single element at a
time, and reads the row once for each sum. Each thread keeps the elements of its `RowFragment`, so
no barrier is needed between the two attempts.
"""

from __future__ import annotations

from collections.abc import Callable

import cute_py as cute
from cute_py.ops.normalization.fragments import RowFragment
from cute_py.ops.normalization.problem import RowProblem, in_any_row, reduce_row, thread_position
from cute_py.ops.normalization.reductions import LayerNorm, ReductionOp, State


@cute.jit
def recompute_in_float64(problem: RowProblem, first_row: cute.Int, is_accurate: cute.Bool) -> None:
    """Recompute the thread's row unless it `is_accurate`. The block's rows start at `first_row`."""
    if problem.may_leave_range and in_any_row(not is_accurate, problem.tiling):
        _, local_row, rank = thread_position(problem.tiling)
        row = cute.size(problem.out, 1) if is_accurate else first_row + local_row
        _normalise(_Float64Row(problem, row, rank))


class _Float64Row:
    """A thread's elements of a row, one at a time. It has none of a row past the last."""

    def __init__(self, problem: RowProblem, row: cute.Int, rank: cute.Int) -> None:
        self.problem = problem
        self.rank = rank
        self.tiling = problem.tiling._replace(vectors=1)
        self.fragment = RowFragment(problem.inputs[0], self.tiling, row, rank)

    def read(self, operand: int, column: cute.Int) -> cute.Scalar:
        """Return an element of x (0) or of dy (1)."""
        element: cute.Scalar = self.problem.inputs[operand][column, self.fragment.row]
        return cute.float64(element)

    def affine(self, value: cute.Scalar, column: cute.Int) -> cute.Scalar:
        """Return `value * weight + bias`."""
        weight, bias = self.problem.weights
        value = value if weight is None else value * cute.float64(weight[column])
        return value if bias is None else value + cute.float64(bias[column])

    @cute.jit
    def for_each(self, visit: Callable[[cute.Int], None]) -> None:
        """Call `visit` with each of the thread's columns."""
        fragment = self.fragment
        vector = fragment.access.vector
        end = fragment.length - vector + 1 if fragment.has_row else 0
        for start in cute.range(
            fragment.head + fragment.columns[0], end, self.tiling.columns, unroll=1
        ):
            for column in cute.range(start, start + vector, unroll=1):
                visit(column)
        if fragment.access.is_peeled and fragment.in_bounds[-1]:
            visit(fragment.columns[-1])

    def mean(self, term: Callable[[cute.Int], cute.Scalar]) -> cute.Scalar:
        """Return the mean of `term` over all columns of the row."""
        partial = cute.Var(0, cute.float64)

        def add(column: cute.Int) -> None:
            partial.value += term(column)

        self.for_each(add)
        (total,) = reduce_row((partial.value,), ReductionOp.merge, self.tiling)
        return total / self.fragment.length


@cute.jit
def _normalise(row: _Float64Row) -> None:
    problem = row.problem
    is_centred = issubclass(problem.op, LayerNorm)
    mean = row.mean(lambda column: row.read(0, column)) if is_centred else cute.float64(0)
    variance = row.mean(lambda column: (row.read(0, column) - mean) ** 2)
    rstd = cute.math.rsqrt(variance + problem.eps)

    def x_hat(column: cute.Int) -> cute.Scalar:
        return (row.read(0, column) - mean) * rstd

    def dy(column: cute.Int) -> cute.Scalar:
        return row.affine(row.read(1, column), column)

    if not problem.is_forward:
        dy_mean = row.mean(dy) if is_centred else 0.0
        slope = row.mean(lambda column: x_hat(column) * (dy(column) - dy_mean))

    def write(column: cute.Int) -> None:
        if problem.is_forward:
            result = row.affine(x_hat(column), column)
        else:
            result = (dy(column) - dy_mean - x_hat(column) * slope) * rstd
        problem.out[column, row.fragment.row] = result

    row.for_each(write)
    if problem.statistics is not None and row.rank == 0 and row.fragment.has_row:
        for i, number in enumerate(_statistics(mean, rstd)):
            problem.statistics[row.fragment.row, i] = number


@cute.jit
def _statistics(mean: cute.Scalar, rstd: cute.Scalar) -> State:
    """Return a row of `RowProblem.statistics`, whose prescale keeps the rest within float32."""
    up = cute.float64(2.0**64) if rstd > 2.0**100 else cute.float64(1)
    prescale = cute.float64(0.25) if rstd < 1 else up
    rounded = cute.float32(mean * prescale)
    return prescale, rounded, mean * prescale - rounded, rstd / prescale
