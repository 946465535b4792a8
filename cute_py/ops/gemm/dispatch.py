"""`matmul`: checks and broadcasts its arguments as torch would, and picks a kernel."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.checks import shown_shape
from cute_py.ops.gemm import ampere, hopper, split_k
from cute_py.ops.gemm.heuristic import Workload, choose
from cute_py.ops.gemm.problem import (
    Activation,
    BatchedOperand,
    EpilogueFusion,
    GemmProblem,
    Term,
    exceeds_int32,
)
from cute_py.ops.modes import UNIT, Mode, merged, modes_of, with_modes
from cute_py.pipeline import vector_major, vector_ready

_FLOAT8 = (cute.float8_e4m3, cute.float8_e5m2)
_INT8 = (cute.int8, cute.uint8)
_FLOATS = (cute.float16, cute.bfloat16, cute.tfloat32, cute.float32, cute.float64)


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


def make_problem(
    a: cute.Tensor,
    b: cute.Tensor,
    out: cute.Tensor | None,
    out_dtype: cute.DTypeLike | None,
    fusion: EpilogueFusion,
    tf32: bool = False,
) -> tuple[GemmProblem, cute.Tensor]:
    """Return the problem and its result, which is `out` or a new array. Nothing is launched."""
    _check_operands(a, b)
    out_dtype = _out_dtype(out_dtype)
    checks.check_cp_async("matmul", a)
    *batch_a, m, k = modes_of(a) if a.ndim > 1 else [UNIT, *modes_of(a)]
    *batch_b, depth, n = modes_of(b) if b.ndim > 1 else [*modes_of(b), UNIT]
    if k[0] != depth[0]:
        raise cute.LaunchError(
            f"matmul takes (M, K) and (K, N), but `a` is {shown_shape(a)} and `b` is "
            f"{shown_shape(b)}",
            "For a weight stored as (N, K), pass its transpose.",
        )
    batch = _broadcast(batch_a, batch_b, a, b)
    # The result has no mode for the side on which an operand is a vector.
    kept = [True] * len(batch) + [a.ndim > 1, b.ndim > 1]
    shape = tuple(itertools.compress([*batch, m[0], n[0]], kept))

    def as_result(tensor: cute.Tensor, modes: list[Mode]) -> cute.Tensor:
        remaining = iter(modes)
        *batches, row, column = [next(remaining) if is_kept else UNIT for is_kept in kept]
        return _view(tensor, row, column, batches)

    def term(value: Term, name: str) -> Term:
        if not isinstance(value, cute.Tensor):
            return _number(value, name, a.dtype)
        modes = modes_of(value)
        if name == "scale_a" and len(modes) == 1 and b.ndim > 1:  # one for each row
            modes.append(UNIT)
        return as_result(value, _stretched(modes, shape, value, name))

    shaped = {name: term(value, name) for name, value in fusion.terms.items()}
    checks.check_epilogue(fusion.epilogue)
    if out is None:
        out = cute.empty(shape, out_dtype or _usual_dtype(a.dtype, fusion), like=a)
    else:
        _check_out(out, shape, out_dtype, a.dtype, fusion)
        checks.check_writable(out, {"a": a, "b": b, **fusion.terms})
    if out_dtype is None and out.dtype is cute.int32:
        _check_integer_bias(fusion.bias)
    stays_integer = out_dtype is None and out.dtype.is_integer
    fusion = EpilogueFusion(**shaped, epilogue=fusion.epilogue, stays_integer=stays_integer)
    if tf32 and a.dtype is cute.float32:
        a, b = (cute.recast(x, cute.tfloat32) for x in (a, b))
    operands = _operand(a, m, k, batch_a, batch), _operand(b, n, depth, batch_b, batch)
    return GemmProblem(*operands, as_result(out, modes_of(out)), fusion), out


def _view(tensor: cute.Tensor, rows: Mode, columns: Mode, batch: list[Mode]) -> cute.Tensor:
    """Return (rows, columns, batch), with the last mode of `batch` fastest."""
    joined = merged(batch[::-1])
    last = tuple(zip(*joined, strict=True)) if len(joined) > 1 else (*joined, UNIT)[0]
    return with_modes(tensor, rows, columns, last)


def _operand(
    tensor: cute.Tensor, rows: Mode, k: Mode, own: list[Mode], batch: list[cute.Int]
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


def _broadcast(
    first: list[Mode], second: list[Mode], a: cute.Tensor, b: cute.Tensor
) -> list[cute.Int]:
    extents = []
    for (x, _), (y, _) in itertools.zip_longest(first[::-1], second[::-1], fillvalue=UNIT):
        if x != y and x != 1 and y != 1:
            raise cute.LaunchError(
                f"the batches of `a`, {shown_shape(a)}, and `b`, {shown_shape(b)}, do not broadcast"
            )
        extents.append(y if x == 1 else x)
    return extents[::-1]


def _stretched(
    modes: list[Mode], shape: Sequence[cute.Int], term: cute.Tensor, name: str
) -> list[Mode]:
    pairs = list(zip([UNIT] * (len(shape) - len(modes)) + modes, shape, strict=False))
    if len(modes) > len(shape) or any(own != 1 and own != extent for (own, _), extent in pairs):
        raise cute.LaunchError(
            f"`{name}` has the shape {shown_shape(term)}, which does not broadcast to the "
            f"product's {cute.static(tuple(shape))}",
            "A vector has one entry for each row of `a`." if name == "scale_a" else "",
        )
    return [(extent, 0 if own == 1 else stride) for (own, stride), extent in pairs]


def _number(value: Term, name: str, operands: cute.DType) -> Term:
    if value is not None and not checks.is_number(value):
        raise cute.LaunchError(f"`{name}` is an array or a number, not {value!r}")
    # As a run-time value, a Python float would be rounded to float32.
    is_rounded = operands is cute.float64 and getattr(value, "dtype", None) is cute.float32
    return cute.static(value) if is_rounded else value


def _out_dtype(name: cute.DTypeLike | None) -> cute.DType | None:
    if name is float or name is int or (isinstance(name, str) and name in ("float", "int")):
        kind = getattr(name, "__name__", name)
        raise cute.LaunchError(
            f"`out_dtype={kind}` means 32 bits to some libraries and 64 to others",
            f"Say which: cute.{kind}32 or cute.{kind}64.",
        )
    return None if name is None else cute.as_dtype(name)


def _check_integer_bias(bias: Term) -> None:
    if exceeds_int32(bias) and (isinstance(bias, cute.Tensor) or cute.static(exceeds_int32, bias)):
        raise cute.LaunchError(
            f"`bias` is {bias.dtype if isinstance(bias, cute.Tensor) else cute.static(bias)}, "
            "which does not fit in the int32 of a product of integers",
            "Pass `out_dtype`: int64 to keep all its bits, or int32 to wrap.",
        )


def _usual_dtype(dtype: cute.DType, fusion: EpilogueFusion) -> cute.DType:
    if dtype in _INT8:
        return cute.float32 if fusion.has_floats else cute.int32
    if dtype in _FLOAT8:
        return cute.bfloat16
    return cute.float32 if dtype is cute.tfloat32 else dtype


def _check_operands(a: cute.Tensor, b: cute.Tensor) -> None:
    for name, operand in (("a", a), ("b", b)):
        checks.check_array("matmul", name, operand)
        if operand.ndim == 0:
            raise cute.LaunchError(f"matmul takes vectors and matrices, but `{name}` is 0-d")
        if operand.dtype not in (*_FLOATS, *_FLOAT8, *_INT8):
            raise cute.LaunchError(
                f"matmul takes floats or 8-bit integers, but `{name}` is {operand.dtype}",
                "Convert it first.",
            )
    if a.dtype is not b.dtype and {a.dtype, b.dtype} not in ({*_FLOAT8}, {*_INT8}):
        raise cute.LaunchError(f"`b` is {b.dtype}, but `a` is {a.dtype}", "Convert one.")


def _check_out(
    out: cute.Tensor,
    shape: Sequence[cute.Int],
    out_dtype: cute.DType | None,
    operands: cute.DType,
    fusion: EpilogueFusion,
) -> None:
    checks.check_out("matmul", out, shape, None)
    if out_dtype is not None and out.dtype is not out_dtype:
        raise cute.LaunchError(f"`out` is {out.dtype}, but `out_dtype` is {out_dtype}")
    usual = _usual_dtype(operands, fusion)
    if out_dtype is None and not checks.holds(out.dtype, usual):
        raise cute.LaunchError(
            f"`out` is {out.dtype}, but the product of {operands} is {usual}",
            f"That can lose digits or range. If it is meant, also pass `out_dtype={out.dtype!r}`.",
        )
