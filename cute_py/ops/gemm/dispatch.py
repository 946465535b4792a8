"""`matmul`: checks and broadcasts its arguments as torch would, and picks a kernel."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.checks import shown_shape
from cute_py.ops.gemm import ampere, hopper, split_k
from cute_py.ops.gemm.heuristic import Workload, choose
from cute_py.ops.gemm.problem import Activation, BatchedOperand, EpilogueFusion, GemmProblem, Term
from cute_py.ops.modes import UNIT, Mode, broadcast_modes, merged, modes_of, shape_of, with_modes
from cute_py.pipeline import vector_major, vector_ready

Shape = Sequence[cute.Int]

_FLOAT8 = (cute.float8_e4m3, cute.float8_e5m2)
_INT8 = (cute.int8, cute.uint8)
_DTYPES = (*checks.FLOATS, cute.tfloat32, *_FLOAT8, *_INT8)


@cute.jit
def matmul(
    a: cute.ArrayLike,
    b: cute.ArrayLike,
    out: cute.ArrayLike | None = None,
    *,
    bias: cute.ArrayLike | cute.Scalar | None = None,
    epilogue: Callable[[Any], Any] | None = None,
    out_dtype: cute.DTypeLike | None = None,
    scale_a: cute.ArrayLike | cute.Scalar | None = None,
    scale_b: cute.ArrayLike | cute.Scalar | None = None,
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
    terms = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias}
    return _multiply(_solve, *make_problem(a, b, out, epilogue, out_dtype, tf32, **terms))


def matmul_with(solve: Callable[[GemmProblem], None]) -> Callable[..., object]:
    """Return a `matmul` whose kernel `solve` picks. Its annotations need this module's names."""

    def gemm(a: object, b: object, out: object = None, **options: Any) -> cute.Tensor:
        return _multiply(solve, *make_problem(a, b, out, **options))

    vars(gemm)["__signature__"] = inspect.signature(matmul)
    return cute.jit(gemm)


def _multiply(
    solve: Callable[[GemmProblem], None], problem: GemmProblem, out: cute.Tensor
) -> cute.Tensor:
    if cute.size(out) == 0:
        return out
    if split_k.may_overflow(problem):
        split_k.solve_in_int64(problem, lambda part: solve(part.with_operands(vector_ready)))
    else:
        solve(problem.with_operands(vector_ready))
    return out


def _solve(problem: GemmProblem) -> None:
    if not hopper.can_solve(problem):
        return ampere.gemm(problem)
    majors = vector_major(problem.a.tensor), vector_major(problem.b.tensor), problem.c_major
    sm_count = cute.target_of(problem.c).sm_count
    sizes = cast(tuple[int, ...], problem.sizes)  # as `cute.static` passes them on
    work = Workload(sizes, problem.dtype, majors, not problem.fusion.is_empty, sm_count)
    config, transposes = cute.static(choose, work)
    hopper.gemm(problem.transposed() if transposes else problem, config)


def make_problem(
    a: object,
    b: object,
    out: object = None,
    epilogue: Activation | None = None,
    out_dtype: cute.DTypeLike | None = None,
    tf32: bool = False,
    **terms: object,
) -> tuple[GemmProblem, cute.Tensor]:
    """Return the problem and its result, which is `out` or a new array. Nothing is launched."""
    a, b = map(_checked_operand, "ab", (a, b))
    if a.dtype is not b.dtype and {a.dtype, b.dtype} not in ({*_FLOAT8}, {*_INT8}):
        raise cute.LaunchError(f"`b` is {b.dtype}, but `a` is {a.dtype}", "Convert one.")
    checks.check_cp_async("matmul", a)
    *batch_a, m, k = modes_of(a) if a.ndim > 1 else [UNIT, *modes_of(a)]
    *batch_b, depth, n = modes_of(b) if b.ndim > 1 else [*modes_of(b), UNIT]
    if k[0] != depth[0]:
        raise cute.LaunchError(
            f"matmul takes (M, K) and (K, N), but `a` is {shown_shape(a)} and `b` is "
            f"{shown_shape(b)}",
            "For a weight stored as (N, K), pass its transpose.",
        )
    batch = checks.broadcast_shape("batches of `a` and `b`", [shape_of(x)[:-2] for x in (a, b)])
    # The result has no mode for the side on which an operand is a vector.
    kept = [True] * len(batch) + [a.ndim > 1, b.ndim > 1]
    shape = tuple(itertools.compress([*batch, m[0], n[0]], kept))

    def as_result(tensor: cute.Tensor, modes: list[Mode]) -> cute.Tensor:
        remaining = iter(modes)
        *batches, row, column = [next(remaining) if is_kept else UNIT for is_kept in kept]
        return _view(tensor, row, column, batches)

    shaped: dict[str, Term] = {}
    for name, term in terms.items():
        if isinstance(term, cute.Tensor):
            shaped[name] = as_result(term, _term_modes(name, term, shape, has_columns=b.ndim > 1))
        else:
            shaped[name] = _checked_number(name, term, a.dtype)
    fusion = EpilogueFusion(**shaped, epilogue=epilogue, stays_integer=False)
    result = _result(a, out, shape, _checked_dtype(out_dtype), fusion)
    if result is out:
        checks.check_writable(result, {"a": a, "b": b, **terms})
    if out_dtype is None and result.dtype is cute.int32:
        fusion.check_int32_bias()
    fusion = replace(fusion, stays_integer=out_dtype is None and result.dtype.is_integer)
    if tf32 and a.dtype is cute.float32:
        a, b = (cute.recast(x, cute.tfloat32) for x in (a, b))
    operands = _operand(a, m, k, batch_a, batch), _operand(b, n, depth, batch_b, batch)
    return GemmProblem(*operands, as_result(result, modes_of(result)), fusion), result


def _view(tensor: cute.Tensor, rows: Mode, columns: Mode, batch: list[Mode]) -> cute.Tensor:
    """Return (rows, columns, batch), with the last mode of `batch` fastest."""
    joined = merged(batch[::-1])
    last = tuple(zip(*joined, strict=True)) if len(joined) > 1 else (*joined, UNIT)[0]
    return with_modes(tensor, rows, columns, last)


def _operand(
    tensor: cute.Tensor, rows: Mode, k: Mode, own: list[Mode], batch: Shape
) -> BatchedOperand:
    own = [UNIT] * (len(batch) - len(own)) + own
    own = [UNIT if extent == 1 or stride == 0 else (extent, stride) for extent, stride in own]
    steps = []
    below: cute.Int = 1
    for mode in reversed(own):
        steps.append(0 if mode is UNIT else below)
        below *= mode[0]
    index = cute.coalesce(cute.Layout((*reversed(batch), 1), (*steps, 0)))
    return BatchedOperand(_view(tensor, rows, k, own), index)


def _term_modes(name: str, term: cute.Tensor, shape: Shape, has_columns: bool) -> list[Mode]:
    modes = modes_of(term)
    if name == "scale_a" and len(modes) == 1 and has_columns:  # one for each row
        modes.append(UNIT)
    pairs = zip(modes[::-1], shape[::-1], strict=False)
    if len(modes) > len(shape) or any(own != 1 and own != extent for (own, _), extent in pairs):
        raise cute.LaunchError(
            f"`{name}` has the shape {shown_shape(term)}, which does not broadcast to the "
            f"product's {cute.static(shape)}",
            "A vector has one entry for each row of `a`." if name == "scale_a" else "",
        )
    return broadcast_modes(modes, shape)


def _checked_number(name: str, value: object, operands: cute.DType) -> cute.Scalar | None:
    if value is not None and not checks.is_number(value):
        raise cute.LaunchError(f"`{name}` is an array or a number, not {value!r}")
    # As a run-time value, a Python float would be rounded to float32.
    is_rounded = operands is cute.float64 and getattr(value, "dtype", None) is cute.float32
    return cute.static(value) if is_rounded else value


def _checked_dtype(name: cute.DTypeLike | None) -> cute.DType | None:
    if name is float or name is int or (isinstance(name, str) and name in ("float", "int")):
        kind = getattr(name, "__name__", name)
        raise cute.LaunchError(
            f"`out_dtype={kind}` means 32 bits to some libraries and 64 to others",
            f"Say which: cute.{kind}32 or cute.{kind}64.",
        )
    return None if name is None else cute.as_dtype(name)


def _checked_operand(name: str, operand: object) -> cute.Tensor:
    operand = checks.checked_array("matmul", name, operand, _DTYPES)
    if operand.ndim == 0:
        raise cute.LaunchError(f"matmul takes vectors and matrices, but `{name}` is 0-d")
    return operand


def _result(
    a: cute.Tensor, out: object, shape: Shape, asked: cute.DType | None, fusion: EpilogueFusion
) -> cute.Tensor:
    """Return `out`, checked, or a new array of the type that is `asked` for or else usual."""
    usual = cute.bfloat16 if a.dtype in _FLOAT8 else a.dtype
    if a.dtype in (*_INT8, cute.tfloat32):  # which give the type of their sums
        usual = cute.float32 if fusion.has_floats else a.dtype.accumulator
    if out is None:
        return cute.from_dlpack(cute.empty(shape, asked or usual, like=a))
    out = checks.checked_out("matmul", out, shape)
    if asked is not None and out.dtype is not asked:
        raise cute.LaunchError(f"`out` is {out.dtype}, but `out_dtype` is {asked}")
    if asked is None and not checks.holds(out.dtype, usual):
        raise cute.LaunchError(
            f"`out` is {out.dtype}, but the product of {a.dtype} is {usual}",
            f"That can lose digits or range. If it is meant, also pass `out_dtype={out.dtype!r}`.",
        )
    return out
