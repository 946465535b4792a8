"""Python's `round` as expressions, with ties to even."""

from __future__ import annotations

from cute_py.dsl.trace import kernel_trace
from cute_py.errors import TraceError
from cute_py.ir import Expr, build, cast, constant
from cute_py.tensor import float64, int64

_MOST_DIGITS = 22  # float64 holds the powers of ten up to this one exactly


def check_digits(digits: object) -> None:
    """Refuse a second argument of `round` that a kernel cannot take."""
    if digits is not None and not (isinstance(digits, int) and 0 <= digits <= _MOST_DIGITS):
        raise TraceError(
            f"in a kernel, `round` takes a Python int from 0 to {_MOST_DIGITS} for its digits, "
            f"not {digits!r}",
            "Scale the number yourself, as in `round(x / 100) * 100`.",
        )


def to_integer(number: Expr) -> Expr:
    """Return the int64 that is nearest to a float32 or float64."""
    fits = build("lt", build("abs", number), constant(2.0**63, number.dtype))
    kernel_trace().enforce(fits, "`round` gives an int64, which cannot hold {}", number)
    return cast(build("rint", number), int64)


def to_decimals(number: Expr, digits: int) -> Expr:
    """Return a float64 rounded to `digits` decimals."""
    scale = constant(10**digits, float64)
    scaled = build("mul", number, scale)
    error = build("fma", number, scale, build("neg", scaled))
    # If the product was rounded onto a tie, its error tells on which side the exact one lies.
    is_tie = build("eq", build("sub", scaled, build("floor", scaled)), constant(0.5, float64))
    is_false_tie = build("and", is_tie, build("ne", error, constant(0, float64)))
    nudged = build("add", scaled, build("copysign", constant(0.25, float64), error))
    whole = build("rint", build("select", is_false_tie, nudged, scaled))
    has_fraction = build("lt", build("abs", scaled), constant(2.0**53, float64))
    return build("select", has_fraction, build("truediv", whole, scale), number)
