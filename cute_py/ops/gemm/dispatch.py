"""`matmul`: checks its arguments, allocates the result and picks a kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.ops.gemm import ampere, hopper, split_k
from cute_py.ops.gemm.arguments import make_problem
from cute_py.ops.gemm.cost_model import Workload
from cute_py.ops.gemm.fusion import Activation, EpilogueFusion, Term
from cute_py.ops.gemm.heuristic import choose
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.pipeline import vector_major, vector_ready


@cute.jit
def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    bias: Any = None,
    epilogue: Callable[[Any], Any] | None = None,
    out_dtype: cute.DTypeLike | None = None,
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
    return _multiply(_solve, a, b, out, bias, epilogue, out_dtype, scale_a, scale_b, tf32)


def matmul_with(solve: Callable[[GemmProblem], None]) -> Callable[..., object]:
    """Return a `matmul` whose kernel `solve` picks. Its annotations need this module's names."""
    signature = inspect.signature(matmul)

    def gemm(*args: object, **kwargs: object) -> cute.Tensor:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return _multiply(solve, **call.arguments)

    vars(gemm)["__signature__"] = signature
    return cute.jit(gemm)


def _multiply(
    solve: Callable[[GemmProblem], None],
    a: cute.Tensor,
    b: cute.Tensor,
    out: cute.Tensor | None,
    bias: Term,
    epilogue: Activation | None,
    out_dtype: cute.DTypeLike | None,
    scale_a: Term,
    scale_b: Term,
    tf32: bool,
) -> cute.Tensor:
    """Do `matmul` with the kernel that `solve` picks for a problem that has elements."""
    fusion = EpilogueFusion(scale_a, scale_b, bias, epilogue)
    problem, out = make_problem(a, b, out, out_dtype, fusion, tf32)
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
    a, b = (x.tensor for x in (problem.a, problem.b))
    majors = vector_major(a), vector_major(b), problem.c_major
    sm_count = cute.target_of(problem.c).sm_count
    work = Workload(problem.sizes, a.dtype, majors, not problem.fusion.is_empty, sm_count)
    config, transposes = cute.static(choose, work)
    hopper.gemm(problem.transposed() if transposes else problem, config)
