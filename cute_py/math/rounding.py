"""Conversions of floats in a chosen rounding mode."""

from __future__ import annotations

import math
from typing import Literal, get_args

import ml_dtypes

from cute_py import dsl
from cute_py.arithmetic import Scalar, ScalarLike
from cute_py.atoms import check_choice
from cute_py.errors import TraceError
from cute_py.ir import Const, Expr, build, cast, constant
from cute_py.math.elementwise import A, elementwise
from cute_py.tensor import (
    DType,
    DTypeLike,
    as_dtype,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    tfloat32,
    uint32,
)

Rounding = Literal["nearest", "zero", "down", "up", "stochastic"]

_TO_WHOLE = {"nearest": "rint", "zero": "trunc", "down": "floor", "up": "ceil"}
_DIRECTED = ("zero", "down", "up")
_TFLOAT32_MANTISSA = 10


def convert(
    x: A | ScalarLike,
    dtype: DTypeLike,
    rounding: Rounding = "nearest",
    bits: A | ScalarLike | None = None,
) -> A:
    """Return a float as the float or integer type `dtype`, rounded once.

    "nearest" takes ties to even. "stochastic" needs uint32 random `bits`, and picks between the two
    neighbours so that the mean is `x`.

    >>> [convert(-2.5, "int8", mode) for mode in ("nearest", "zero", "down", "up")]
    [-2, -2, -3, -2]
    >>> convert(257.0, "bfloat16", "up"), convert(1e9, "float16", "zero")
    (258.0, 65504.0)
    >>> import numpy as np, cute_py as cute
    >>> noise = cute.random.bits(0, np.arange(10_000))
    >>> print(f"{convert(0.3, 'int32', 'stochastic', noise).mean():.1f}")
    0.3
    """
    target = as_dtype(dtype)
    check_choice("`rounding`", rounding, get_args(Rounding))
    if target is bool_:
        raise TraceError("`convert` rounds to a float or an integer, not to bool", "Use `x != 0`.")
    if rounding == "stochastic" and bits is None:
        raise TraceError(
            "stochastic rounding needs random `bits`",
            "Pass `bits=cute.random.bits(seed, counter)`, with a counter for each element.",
        )
    if rounding != "stochastic" and bits is not None:
        raise TraceError(f"`bits` is for stochastic rounding, but `rounding` is {rounding!r}")

    def rule(number: Scalar, random: Scalar | None = None) -> Scalar:
        source = _source(number)
        noise = None if random is None else _noise(random)
        if source.dtype is target:
            return dsl.typed(source)
        wide = source if source.dtype is float64 else cast(source, float32)
        if target.is_integer:
            whole = wide if rounding == "zero" else _to_whole(wide, rounding, noise)
            return dsl.typed(cast(whole, target))
        return dsl.typed(_to_float(wide, target, rounding, noise))

    return elementwise(rule, x) if bits is None else elementwise(rule, x, bits)


def _source(number: Scalar) -> Expr:
    dtype = dsl.common_type(number)
    if not dtype.is_float:
        raise TraceError(
            f"`convert` rounds floats, not {dtype}",
            "Use `.to(dtype)`, or make it a float first, as in `cute.float64(x)`.",
        )
    return dsl.as_expr(number, float64 if dsl.is_python_number(number) else dtype)


def _noise(random: Scalar) -> Expr:
    is_literal = isinstance(random, int) and not isinstance(random, bool)
    if is_literal and not 0 <= random <= uint32.max:
        raise TraceError(f"`bits` is a uint32, which cannot hold {random}")
    if not is_literal and (dtype := dsl.common_type(random)) is not uint32:
        raise TraceError(
            f"`bits` is a uint32, not {dtype}: with fewer random bits, rounding would be biased",
            "Use `cute.random.bits`, or convert 32 random bits with `.to(cute.uint32)`.",
        )
    return dsl.as_expr(random, uint32)


def _to_whole(x: Expr, rounding: Rounding, noise: Expr | None) -> Expr:
    """Round to a whole number of the same type."""
    if noise is None:
        return build(_TO_WHOLE[rounding], x)
    size = build("abs", x)
    whole = build("floor", size)
    fraction = cast(_with("mul", build("sub", size, whole), 2.0**uint32.bits), uint32)
    carries = build("lt", build("invert", fraction), noise)  # whether their sum passes 32 bits
    return build("copysign", build("select", carries, _with("add", whole, 1), whole), x)


def _to_float(x: Expr, target: DType, rounding: Rounding, noise: Expr | None) -> Expr:
    """Round a float32 or float64."""
    if target in (x.dtype, float64):
        return cast(x, target)
    is_one_cast = float32 in (x.dtype, target) and target is not tfloat32  # whose ties go away
    if rounding == "nearest" and is_one_cast:
        return cast(x, target)
    if rounding in _DIRECTED and x.dtype is float64:  # twice in one direction is the same as once
        return _to_float(build(f"cast_{rounding}", x, dtype=float32), target, rounding, noise)
    if rounding in _DIRECTED and target in (float16, bfloat16):
        return build(f"cast_{rounding}", x, dtype=target)
    if x.dtype is float32 and target in (bfloat16, tfloat32):
        return cast(_round_mantissa(x, target, rounding, noise), target)
    return cast(_round_in_ulps(x, target, rounding, noise), target)


def _round_mantissa(x: Expr, target: DType, rounding: Rounding, noise: Expr | None) -> Expr:
    """Round a float32 to a type with the same exponents: add to its bits, and drop the low ones."""
    dropped = _mantissa_bits(float32) - _mantissa_bits(target)
    mask = (1 << dropped) - 1
    word = build("bitcast", x, dtype=uint32)
    addend: Expr = Const(0, uint32)
    if noise is not None:
        addend = _with("shr", noise, uint32.bits - dropped)
    elif rounding == "nearest":
        addend = _with("add", _with("and", _with("shr", word, dropped), 1), mask // 2)
    elif rounding != "zero":
        is_away = _with("lt", x if rounding == "down" else build("neg", x), 0)
        addend = build("select", is_away, Const(mask, uint32), addend)
    kept = _with("and", build("add", word, addend), uint32.max - mask)
    # A NaN's payload could carry into the sign, or be dropped whole.
    is_nan = build("ne", x, x)
    return build(
        "select", is_nan, constant(math.nan, float32), build("bitcast", kept, dtype=float32)
    )


def _round_in_ulps(x: Expr, target: DType, rounding: Rounding, noise: Expr | None) -> Expr:
    """Divide by the target's ulp, round to a whole number, and multiply back. Scaling is exact.

    The cast that follows overflows. That suits every mode but the directed ones, which come here
    only for float8, where all saturate.
    """
    own = ml_dtypes.finfo(x.dtype.numpy)
    bias = 1 - own.minexp
    word = build("bitcast", build("abs", x), dtype=as_dtype(f"uint{x.dtype.bits}"))
    least = ml_dtypes.finfo(target.numpy).minexp + bias  # subnormals share this exponent's ulp
    exponent = _with(
        "sub", _with("max", _with("shr", word, own.nmant), least), _mantissa_bits(target)
    )
    negated = build("sub", Const(2 * bias, word.dtype), exponent)
    ulp, per_ulp = (
        build("bitcast", _with("shl", field, own.nmant), dtype=x.dtype)
        for field in (exponent, negated)
    )
    return build("mul", _to_whole(build("mul", x, per_ulp), rounding, noise), ulp)


def _mantissa_bits(dtype: DType) -> int:
    return _TFLOAT32_MANTISSA if dtype is tfloat32 else int(ml_dtypes.finfo(dtype.numpy).nmant)


def _with(name: str, x: Expr, number: float) -> Expr:
    return build(name, x, constant(number, x.dtype))
