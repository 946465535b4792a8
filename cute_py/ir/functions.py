"""What the mathematical functions compute, in NumPy.

Those that a GPU only approximates are worked out in float64 and rounded, so they lie within the
GPU's error bound but need not have its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

Function = Callable[..., Any]


def _each(function: Function, *operands: Any) -> Any:
    """Apply a function of Python numbers, and give the result the first operand's type."""
    arrays = np.broadcast_arrays(*operands)
    results = list(map(function, *(array.ravel().tolist() for array in arrays)))
    return np.array(results, arrays[0].dtype).reshape(arrays[0].shape)[()]


def _in_float64(function: Function) -> Function:
    def rounded(*operands: Any) -> Any:
        wide = function(*(np.asarray(x, np.float64) for x in operands))
        return np.asarray(wide).astype(operands[0].dtype)[()]

    return rounded


def _flushed(x: Any) -> Any:
    return np.where(abs(x) < np.finfo(np.float32).smallest_normal, x * np.float32(0), x)[()]


def _flushing(function: Function) -> Function:
    """Treat subnormal operands and results as zeros, as `.ftz` does."""
    return lambda x: _flushed(function(_flushed(x)))


def _fma(a: Any, b: Any, c: Any) -> Any:
    if a.dtype == np.float64:
        return _each(_fma_of_doubles, a, b, c)
    product, addend = np.asarray(a, np.float64) * b, np.asarray(c, np.float64)  # both exact
    total = np.asarray(product + addend)
    part = total - product
    error = (product - (total - part)) + (addend - part)
    # An inexact sum moves to its odd neighbour, so that the second rounding sees no false tie.
    moves = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    odd = np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)
    return odd.astype(np.float32)[()]


def _fma_of_doubles(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c  # the product is exact
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        # `np.power` has shortcuts for a lone exponent, so a folded value would differ.
        return _in_float64(np.float_power)(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (abs(base) != 1), 0, whole)[()]


def _leading_zeros(x: Any) -> Any:
    bits = 8 * x.dtype.itemsize
    for step in range(bits.bit_length() - 1):
        x = x | x >> (1 << step)
    return bits - np.bitwise_count(x).astype(np.int32)


def _mul_hi(a: Any, b: Any) -> Any:
    if a.dtype.itemsize == 8:
        return _each(lambda x, y: x * y >> 64, a, b)
    return (a.astype(f"{a.dtype.kind}8") * b >> 32).astype(a.dtype)


_ROUNDED: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10")},
    **{name: getattr(np, name) for name in ("log1p", "sin", "cos", "tan", "tanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: _each(math.erf, x),
    "atan2": np.arctan2,
}
_ACCURATE: dict[str, Function] = {
    **{name: _in_float64(function) for name, function in _ROUNDED.items()},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    "fma": _fma,
    "pow": _power,
}

FUNCTIONS: dict[str, Function] = {
    **_ACCURATE,
    **{
        f"approx_{name}": _flushing(_ACCURATE[name])
        for name in ("exp2", "log2", "sqrt", "rsqrt", "sin", "cos")
    },
    "approx_reciprocal": _flushing(np.reciprocal),
    "approx_tanh": _ACCURATE["tanh"],
    "popcount": lambda x: np.bitwise_count(x).astype(np.int32),
    "leading_zeros": _leading_zeros,
    "mul_hi": _mul_hi,
}
"""By name. Operands have 32 or 64 bits; `approx_` takes float32, and the counts unsigned types."""
