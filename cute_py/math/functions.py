"""The functions of real numbers."""

from __future__ import annotations

import math
import operator
import typing
from collections.abc import Callable
from functools import partial

from cute_py import dsl
from cute_py.arithmetic import DynamicNumber, Scalar, ScalarLike
from cute_py.ir import Expr, build, cast, constant
from cute_py.math.elementwise import A, T, are_python_numbers, elementwise
from cute_py.tensor import bool_, float32

Formula = Callable[..., Expr]

ln2 = math.log(2)
log2e = math.log2(math.e)
_TANH_SLOPE = math.sqrt(2 / math.pi)

# Those that have no instruction of their own.
_APPROXIMATIONS: dict[str, Formula] = {
    "exp": lambda x: build("approx_exp2", _times(x, log2e)),
    "log": lambda x: _times(build("approx_log2", x), ln2),
    "log10": lambda x: _times(build("approx_log2", x), math.log10(2)),
    "truediv": lambda x, y: build("mul", x, build("approx_reciprocal", y)),
}


def _real(accurate: Formula, *operands: T | ScalarLike, fast: Formula | None = None) -> T:
    """Apply a formula over float32 or float64. `fast` takes its place for float32."""

    def rule(*scalars: ScalarLike) -> Expr:
        dtype = dsl.common_type(*scalars)
        dtype = dtype if dtype.is_float else dsl.float_type()
        args = dsl.in_working_type(scalars, dtype)
        formula = fast if fast and args[0].dtype is float32 else accurate
        result = formula(*args)
        return result if result.dtype is bool_ else cast(result, dtype)

    if are_python_numbers(*operands):
        operands = tuple(float(x) for x in operands if isinstance(x, int | float))
    return elementwise(partial(dsl.following_python, rule), *operands)


def _function(name: str, *operands: T | ScalarLike, approx: bool = False) -> T:
    fast = _APPROXIMATIONS.get(name, partial(build, f"approx_{name}")) if approx else None
    return _real(partial(build, name), *operands, fast=fast)


def _compound(formula: Callable[[DynamicNumber], DynamicNumber], x: T) -> T:
    """Apply a formula of several functions, so that a narrow float is rounded only at the end."""
    return _real(lambda y: dsl.as_expr(formula(dsl.typed(y))), x)


def _times(x: Expr, factor: float) -> Expr:
    return build("mul", x, constant(factor, x.dtype))


def exp(x: T, *, approx: bool = False) -> T:
    """Return e to the power `x`.

    >>> exp(0), exp2(10), expm1(1e-20)
    (1.0, 1024.0, 1e-20)
    """
    return _function("exp", x, approx=approx)


def exp2(x: T, *, approx: bool = False) -> T:
    """Return 2 to the power `x`."""
    return _function("exp2", x, approx=approx)


def expm1(x: T) -> T:
    """Return `exp(x) - 1`, accurately near zero."""
    return _function("expm1", x)


def log(x: T, *, approx: bool = False) -> T:
    """Return the natural logarithm.

    >>> log(1), log2(8), log10(100), log1p(1e-20)
    (0.0, 3.0, 2.0, 1e-20)
    """
    return _function("log", x, approx=approx)


def log2(x: T, *, approx: bool = False) -> T:
    """Return the logarithm to base 2."""
    return _function("log2", x, approx=approx)


def log10(x: T, *, approx: bool = False) -> T:
    """Return the logarithm to base 10."""
    return _function("log10", x, approx=approx)


def log1p(x: T) -> T:
    """Return `log(1 + x)`, accurately near zero."""
    return _function("log1p", x)


def sqrt(x: T, *, approx: bool = False) -> T:
    """Return the square root.

    >>> sqrt(16), rsqrt(16), reciprocal(16), divide(1, 0)
    (4.0, 0.25, 0.0625, inf)
    """
    return _function("sqrt", x, approx=approx)


def rsqrt(x: T, *, approx: bool = False) -> T:
    """Return `1 / sqrt(x)`."""
    return _function("rsqrt", x, approx=approx)


def reciprocal(x: T, *, approx: bool = False) -> T:
    """Return `1 / x`."""
    fast = partial(build, "approx_reciprocal") if approx else None
    return _real(lambda y: build("truediv", constant(1, y.dtype), y), x, fast=fast)


def divide(a: A | ScalarLike, b: A | ScalarLike, *, approx: bool = False) -> A:
    """Return `a / b`. With `approx`, quotients of one divisor share its reciprocal."""
    return _function("truediv", a, b, approx=approx)


def sin(x: T, *, approx: bool = False) -> T:
    """Return the sine of `x` radians.

    >>> sin(0), cos(0), tan(0), atan2(0, -1)
    (0.0, 1.0, 0.0, 3.141592653589793)
    """
    return _function("sin", x, approx=approx)


def cos(x: T, *, approx: bool = False) -> T:
    """Return the cosine of `x` radians."""
    return _function("cos", x, approx=approx)


def tan(x: T) -> T:
    """Return the tangent of `x` radians."""
    return _function("tan", x)


def tanh(x: T, *, approx: bool = False) -> T:
    """Return the hyperbolic tangent."""
    return _function("tanh", x, approx=approx)


def sigmoid(x: T, *, approx: bool = False) -> T:
    """Return `1 / (1 + exp(-x))`."""
    return _compound(lambda y: reciprocal(1 + exp(-y, approx=approx), approx=approx), x)


def silu(x: T, *, approx: bool = False) -> T:
    """Return `x * sigmoid(x)`.

    >>> sigmoid(0), silu(1000), silu(-math.inf), f"{silu(-712):.3g}"
    (0.5, 1000.0, -0.0, '-4.31e-307')
    """

    def formula(y: DynamicNumber) -> DynamicNumber:
        y = maximum(y, float(y.dtype.min))  # or else -inf would meet a factor of 0
        if approx and y.dtype is float32:
            return y * sigmoid(y, approx=True)
        # `exp(y)` loses its bits to underflow before `y * exp(y)` does. Its root keeps them.
        root: DynamicNumber = exp(abs(y) * -0.5)
        numerator = where(y < 0, y * root * root, y)
        denominator: DynamicNumber = fma(root, root, 1)
        if y.dtype is float32:  # From 1 to 2, it needs none of the branches of a division.
            return numerator * reciprocal(denominator, approx=True)
        return numerator / denominator

    return _compound(formula, x)


def gelu(x: T, *, approx: bool = False) -> T:
    """Return `x` times the normal distribution at `x`; with `approx`, its form with a fast tanh.

    >>> print(f"{gelu(1):.5f} {gelu(1, approx=True):.5f} {erf(1):.5f} {tanh(1):.5f}")
    0.84134 0.84119 0.84270 0.76159
    """

    def formula(y: DynamicNumber) -> DynamicNumber:
        half = y * 0.5
        if approx:
            angle = y * fma(y * y, 0.044715 * _TANH_SLOPE, _TANH_SLOPE)
            return fma(half, tanh(angle, approx=True), half)
        return fma(half, erf(y * math.sqrt(0.5)), half)

    return _compound(formula, x)


def erf(x: T) -> T:
    """Return the error function."""
    return _function("erf", x)


def atan2(y: A | ScalarLike, x: A | ScalarLike) -> A:
    """Return the angle of the point (x, y), from -pi to pi."""
    return _function("atan2", y, x)


def copysign(magnitude: A | ScalarLike, sign: A | ScalarLike) -> A:
    """Return `magnitude` with the sign of `sign`.

    >>> copysign(3, -0.0)
    -3.0
    """
    return _function("copysign", magnitude, sign)


def pow(base: A | ScalarLike, exponent: A | ScalarLike) -> A:
    """Return `base ** exponent`.

    >>> pow(2, 10), pow(2, -1), pow(-1, 0.5)
    (1024, 0.5, nan)
    """
    if isinstance(base, int) and isinstance(exponent, int):
        return typing.cast(A, base**exponent if exponent >= 0 else _function("pow", base, exponent))
    return elementwise(partial(dsl.operate, operator.pow), base, exponent)


def fma(a: A | ScalarLike, b: A | ScalarLike, c: A | ScalarLike) -> A:
    """Return `a * b + c` without rounding the product. Integers stay integers.

    >>> fma(0.1, 10, -1), 0.1 * 10 - 1
    (5.551115123125783e-17, 0.0)
    """

    def rule(x: Scalar, y: Scalar, z: Scalar) -> Scalar:
        dtype = dsl.common_type(x, y, z)
        if dtype.is_float:
            return _function("fma", x, y, z)
        first = dsl.following_python(lambda *scalars: dsl.as_expr(scalars[0], dtype), x, y, z)
        return first * y + z

    if isinstance(a, int) and isinstance(b, int) and isinstance(c, int):
        return typing.cast(A, a * b + c)
    return elementwise(rule, a, b, c)


def _to_integral(name: str, x: T) -> T:
    return elementwise(lambda y: _function(name, y) if dsl.common_type(y).is_float else y, x)


def floor(x: T) -> T:
    """Round down, keeping the type.

    >>> floor(-2.5), ceil(-2.5), trunc(-2.5), round(-2.5)
    (-3.0, -2.0, -2.0, -2.0)
    """
    return _to_integral("floor", x)


def ceil(x: T) -> T:
    """Round up, keeping the type."""
    return _to_integral("ceil", x)


def trunc(x: T) -> T:
    """Round towards zero, keeping the type."""
    return _to_integral("trunc", x)


def round(x: T) -> T:
    """Round to the nearest whole number, ties to even, keeping the type."""
    return _to_integral("rint", x)


def maximum(a: A | ScalarLike, b: A | ScalarLike) -> A:
    """Return the larger, or NaN if either is NaN.

    >>> maximum(1, 2.5), minimum(1, math.nan), clamp(7, 0, 5)
    (2.5, nan, 5)
    """
    return elementwise(partial(dsl.operate, max), a, b)


def minimum(a: A | ScalarLike, b: A | ScalarLike) -> A:
    """Return the smaller, or NaN if either is NaN."""
    return elementwise(partial(dsl.operate, min), a, b)


def clamp(
    x: A | ScalarLike, min: A | ScalarLike | None = None, max: A | ScalarLike | None = None
) -> A:
    """Return `x`, raised to `min` and then lowered to `max`. Either may be None."""
    x = x if min is None else maximum(x, min)
    return typing.cast(A, x if max is None else minimum(x, max))


def where(test: A | ScalarLike, if_true: A | ScalarLike, if_false: A | ScalarLike) -> A:
    """Return `if_true` where `test` holds and `if_false` elsewhere, in their common type.

    >>> where(True, 1, 0.5)
    1.0
    """

    def rule(holds: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return dsl.following_python(partial(dsl.select, dsl.condition(holds)), a, b)

    return elementwise(rule, test, if_true, if_false)


def isnan(x: A | ScalarLike) -> A:
    """Return whether `x` is NaN.

    >>> isnan(math.nan), isinf(math.nan), isfinite(math.nan)
    (True, False, False)
    """
    return _real(lambda y: build("ne", y, y), x)


def isinf(x: A | ScalarLike) -> A:
    """Return whether `x` is an infinity."""
    return _real(lambda y: build("eq", build("abs", y), constant(math.inf, y.dtype)), x)


def isfinite(x: A | ScalarLike) -> A:
    """Return whether `x` is neither an infinity nor NaN."""
    return _real(lambda y: build("lt", build("abs", y), constant(math.inf, y.dtype)), x)
