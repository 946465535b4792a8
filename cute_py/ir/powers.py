"""Strength reduction of powers with a constant base or exponent."""

from __future__ import annotations

from cute_py.ir.expr import Const, Expr
from cute_py.ir.simplify import build, cast, constant
from cute_py.tensor import int32

_MAX_INTEGER_FACTORS = 64
_MAX_FLOAT_FACTORS = 4  # more would lose more than `pow` does


def power(base: Expr, exponent: Expr) -> Expr:
    """Return `base ** exponent`. They share a type that has arithmetic."""
    dtype = base.dtype
    one = constant(1, dtype)
    known = exponent.value if isinstance(exponent, Const) else None
    most = _MAX_FLOAT_FACTORS if dtype.is_float else _MAX_INTEGER_FACTORS
    if known is not None and known in range(most + 1):
        return _product(base, int(known)) if known else one
    if dtype.is_float:
        if known in (0.5, -0.5):
            return build("sqrt" if known == 0.5 else "rsqrt", base)
        return build("truediv", one, base) if known == -1 else build("pow", base, exponent)
    if isinstance(base, Const) and base.value == 2:
        return build("shl", one, exponent)
    working = int32 if dtype.bits < 32 else dtype
    return cast(build("pow", cast(base, working), cast(exponent, working)), dtype)


def integer_operation(name: str, *args: Expr) -> Expr:
    """Like `build`, for integers, whose powers are exact however they are computed."""
    return power(*args) if name == "pow" else build(name, *args)


def _product(base: Expr, factors: int) -> Expr:
    if factors == 1:
        return base
    half = _product(base, factors // 2)
    square = build("mul", half, half)
    return build("mul", square, base) if factors % 2 else square
