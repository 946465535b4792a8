"""`matmul`, and its choice among the kernels."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.ops.gemm import ampere, hopper, small, split_k
from cute_py.ops.gemm.arguments import Returned, make_problem
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.ops.gemm.results import finish_reduction
from cute_py.ops.gemm.tuning import heuristic
from cute_py.pipeline import vector_ready

Solver = Callable[[GemmProblem], None]


@cute.jit
def matmul(
    a: cute.ArrayLike,
    b: cute.ArrayLike,
    out: cute.ArrayLike | tuple[cute.ArrayLike | None, ...] | None = None,
    *,
    bias: cute.ArrayLike | cute.Scalar | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_inputs: tuple[cute.ArrayLike | cute.Scalar, ...] = (),
    out_dtype: cute.DTypeLike | tuple[cute.DTypeLike | None, ...] | None = None,
    scale_a: cute.ArrayLike | cute.Scalar | None = None,
    scale_b: cute.ArrayLike | cute.Scalar | None = None,
    tf32: cute.Constexpr[bool] = False,
    batch_invariant: cute.Constexpr[bool] = False,
) -> Any:
    """Return `epilogue(a @ b * scale_a * scale_b + bias, *epilogue_inputs)`, shaped as by torch.

    The result is `out`, or a new row-major array of the kind that `a` is. An epilogue that returns
    a tuple gives several. With `tf32`, float32 operands go through the tensor cores, which keep 10
    bits of each. With `batch_invariant`, a row's bits do not depend on the number of rows.
    torch's gradient is recorded, except with `out`, an epilogue or scales.

    >>> import numpy as np
    >>> matmul(np.ones((2, 3), np.float16), np.ones((3, 2), np.float16), bias=0.5)
    array([[3.5, 3.5],
           [3.5, 3.5]], dtype=float16)
    """
    problem, returned = make_problem(
        a,
        b,
        out,
        bias=bias,
        epilogue=epilogue,
        epilogue_inputs=epilogue_inputs,
        out_dtype=out_dtype,
        scale_a=scale_a,
        scale_b=scale_b,
        tf32=tf32,
        batch_invariant=batch_invariant,
    )
    return _multiply(_solve, problem, returned)


def matmul_with(solve: Solver) -> Callable[..., object]:
    """Return a `matmul` whose kernel `solve` picks. Its annotations need this module's names."""

    def gemm(a: object, b: object, out: object = None, **options: Any) -> Returned:
        return _multiply(solve, *make_problem(a, b, out, **options))

    vars(gemm)["__signature__"] = inspect.signature(matmul)
    return cute.jit(gemm)


def _multiply(solve: Solver, problem: GemmProblem, returned: Returned) -> Returned:
    if cute.size(problem.epilogue.shape) == 0:
        for result in problem.epilogue.results:
            if result.form.op and cute.size(result.tensor) > 0:
                finish_reduction(result, problem.epilogue.partials(result, 0))
    elif split_k.may_overflow(problem):
        split_k.solve_in_int64(problem, solve)
    else:
        solve(problem)
    return returned


def _solve(problem: GemmProblem) -> None:
    problem = problem.with_batch_as_rows()
    if tile := small.tile_for(problem):
        return small.gemm(problem, tile)
    problem = problem.with_operands(vector_ready)
    if hopper.can_solve(problem):
        return hopper.gemm(problem, heuristic.config_for(problem))
    return ampere.gemm(problem)
