"""Python's `round` of a run-time number."""

from __future__ import annotations

import functools

from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import PythonFloat, PythonInt, Value, as_expr, common_type, following_python
from cute_py.errors import TraceError
from cute_py.ir import Expr, build, cast, constant
from cute_py.tensor import bool_, float32, float64, int32, int64

_MOST_DIGITS = 22  # float64 holds the powers of ten up to this one exactly


def rounded(value: Value, digits: int | None) -> Value:
    """Return the nearest integer, or the nearest number of `digits` decimals, with ties to even."""
    if digits is not None and not (isinstance(digits, int) and 0 <= digits <= _MOST_DIGITS):
        raise TraceError(
            f"in a kernel, `round` takes a Python int from 0 to {_MOST_DIGITS} for its digits, "
            f"not {digits!r}",
            "Scale the number yourself, as in `round(x / 100) * 100`.",
        )
    if not value.dtype.is_float:
        return PythonInt(as_expr(value, int32)) if value.dtype is bool_ else value
    if digits is not None:
        return following_python(functools.partial(_to_decimals, digits), value)
    is_double = value.dtype is float64 or isinstance(value, PythonFloat)
    number = as_expr(value, float64 if is_double else float32)
    fits = build("lt", build("abs", number), constant(2.0**63, number.dtype))
    kernel_trace().enforce(fits, "`round` gives an int64, which cannot hold {}", number)
    return PythonInt(cast(build("rint", number), int64))


def _to_decimals(digits: int, value: Value) -> Expr:
    number, scale = as_expr(value, float64), constant(10**digits, float64)
    scaled = build("mul", number, scale)
    error = build("fma", number, scale, build("neg", scaled))
    # If the product was rounded onto a tie, its error tells on which side the exact one lies.
    is_tie = build("eq", build("sub", scaled, build("floor", scaled)), constant(0.5, float64))
    is_false_tie = build("and", is_tie, build("ne", error, constant(0, float64)))
    nudged = build("add", scaled, build("copysign", constant(0.25, float64), error))
    whole = build("rint", build("select", is_false_tie, nudged, scaled))
    has_fraction = build("lt", build("abs", scaled), constant(2.0**53, float64))
    result = build("select", has_fraction, build("truediv", whole, scale), number)
    return cast(result, common_type(value))
