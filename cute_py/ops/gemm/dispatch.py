"""`matmul`: checks its arguments, allocates the result and picks a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.ops.gemm import ampere, hopper, split_k
from cute_py.ops.gemm.arguments import make_problem
from cute_py.ops.gemm.heuristic import Workload, choose
from cute_py.ops.gemm.problem import EpilogueFusion, GemmProblem
from cute_py.pipeline.operands import vector_major, vector_ready


@cute.jit
def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    bias: Any = None,
    epilogue: Callable[[Any], Any] | None = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    tf32: cute.Constexpr[bool] = False,
) -> Any:
    """Return `epilogue(a @ b * scale_a * scale_b + bias)`, with the shapes of `torch.matmul`.

    The result is `out`, or a new row-major array of the kind that `a` is. With `tf32`, float32
    operands go through the tensor cores, which keep 10 bits of each.
    torch's gradient is recorded, except with `out`, an epilogue or scales.

    >>> import numpy as np
    >>> matmul(np.ones((2, 3), np.float16), np.ones((3, 2), np.float16), bias=0.5)
    array([[3.5, 3.5],
           [3.5, 3.5]], dtype=float16)
    """
    terms = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, "epilogue": epilogue}
    return multiply_by(_solve, a, b, out, out_dtype, tf32, **terms)


def multiply_by(
    solve: Callable[[GemmProblem], None],
    a: Any,
    b: Any,
    out: Any,
    out_dtype: Any,
    tf32: bool,
    **terms: Any,
) -> Any:
    """Do `matmul` with the kernel that `solve` picks for a problem that has elements."""
    problem, out = make_problem(a, b, out, out_dtype, EpilogueFusion(**terms), tf32)
    if cute.size(problem.c) == 0:
        return out
    if split_k.may_overflow(problem):
        split_k.solve_in_int64(problem, lambda part: solve(part.with_operands(vector_ready)))
    else:
        solve(problem.with_operands(vector_ready))
    return out


def _solve(problem: GemmProblem) -> None:
    if not hopper.can_solve(problem):
        return ampere.gemm(problem)
    a, b, c, fusion = problem.a.tensor, problem.b.tensor, problem.c, problem.fusion
    by_columns = c.layout.stride[1] != 1 and c.layout.stride[0] == 1
    majors = vector_major(a), vector_major(b), cute.ColMajor if by_columns else cute.RowMajor
    case = Workload(problem.sizes, a.dtype, majors, not fusion.is_empty, cute.target_of(c).sm_count)
    tiling, transposes = cute.static(choose, case)
    hopper.gemm(problem.transposed() if transposes else problem, tiling)
