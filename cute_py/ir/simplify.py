"""The constructor of expressions, which folds whatever the facts settle."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cute_py.ir.expr import Const, Expr, Facts, Op
from cute_py.ir.facts import Linear, difference_range, infer
from cute_py.ir.semantics import COMPARISONS, function_of
from cute_py.tensor import DType, bool_, convert, float32, int32, int64, uint64

TRUE, FALSE = Const(True, bool_), Const(False, bool_)
_MAX_INTEGER_FACTORS = 64
_MAX_FLOAT_FACTORS = 4  # more would lose more than `pow` does
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "min", "max", "eq", "ne")


def constant(value: Any, dtype: DType) -> Const:
    """Return `value` as a constant of `dtype`, rounding it if that is a float type."""
    if dtype.is_float:
        # A large integer would be rounded twice on its way through a Python float.
        exact = isinstance(value, int) and int64.min <= value <= uint64.max
        with np.errstate(all="ignore"):
            return Const(float(convert(value if exact else float(value), dtype)), dtype)
    return Const(int(value) if dtype.is_integer else bool(value), dtype)


def build(name: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """Apply operation `name`. The operands share one type; only casts need `dtype`."""
    dtype = dtype or (bool_ if name in COMPARISONS else args[-1].dtype)
    if all(isinstance(arg, Const) for arg in args):
        folded = _fold(name, args, dtype)
        if name != "bitcast" or not math.isnan(folded.value):  # a constant NaN has no bits to keep
            return folded
    if name in _COMMUTATIVE and isinstance(args[0], Const):
        args = args[::-1]
    rule = _RULES[args[0].dtype.kind].get(name)
    simpler = rule(*args) if rule else None
    if simpler is not None:
        return simpler
    facts, wraps = infer(name, args, dtype)
    if facts.low == facts.high:
        return Const(int(facts.low), dtype)
    return Op(name, args, dtype, facts, wraps)


def cast(expr: Expr, dtype: DType) -> Expr:
    """Convert `expr`. Floats narrower than float32 convert by way of it, as in torch."""
    if expr.dtype is dtype:
        return expr
    if (is_narrow_float(expr.dtype) or is_narrow_float(dtype)) and float32 not in (
        expr.dtype,
        dtype,
    ):
        return cast(cast(expr, float32), dtype)
    return build("cast", expr, dtype=dtype)


def is_narrow_float(dtype: DType) -> bool:
    """Return whether `dtype` is a float type that has no arithmetic of its own."""
    return dtype.is_float and dtype.name not in ("float32", "float64")


def assume(expr: Expr, facts: Facts) -> Expr:
    """Return `expr` with more known of it."""
    facts = expr.facts.intersection(facts)
    if facts == expr.facts or isinstance(expr, Const):
        return expr
    return Op("assume", (expr,), expr.dtype, facts)


def from_linear(form: Linear, dtype: DType) -> Expr:
    """Return the expression that adds up `form`."""
    total: Expr = Const(0, dtype)
    for term, scale in form.terms.items():
        total = build("add", total, build("mul", term, Const(scale, dtype)))
    return build("add", total, Const(form.constant, dtype))


@functools.lru_cache(1 << 12)
def _fold(name: str, args: tuple[Any, ...], dtype: DType) -> Const:
    with np.errstate(all="ignore"):
        result = function_of(name, dtype)(*(arg.dtype.numpy.type(arg.value) for arg in args))
    return Const(float(result) if dtype.is_float else result.item(), dtype)


def _value(expr: Expr) -> int | None:
    return expr.value if isinstance(expr, Const) else None


def _with_constant(expr: Expr, name: str) -> tuple[Expr, int] | None:
    """Match `x <name> constant`."""
    if isinstance(expr, Op) and expr.name == name and not expr.wraps:
        value = _value(expr.args[1])
        return None if value is None else (expr.args[0], value)
    return None


def _fits(value: int, dtype: DType) -> bool:
    return bool(dtype.min <= value <= dtype.max)


def _add(a: Expr, b: Expr) -> Expr | None:
    addend, inner = _value(b), _with_constant(a, "add")
    if addend == 0:
        return a
    if addend is not None and inner and _fits(inner[1] + addend, a.dtype):
        return build("add", inner[0], Const(inner[1] + addend, a.dtype))
    return None


def _sub(a: Expr, b: Expr) -> Expr | None:
    if isinstance(b, Const):
        return build("add", a, Const(-b.value, a.dtype)) if _fits(-b.value, a.dtype) else None
    low, high = difference_range(a, b)
    return Const(int(low), a.dtype) if low == high and _fits(int(low), a.dtype) else None


def _mul(a: Expr, b: Expr) -> Expr | None:
    factor = _value(b)
    if factor is None or factor == 0:
        return None if factor is None else b
    if factor == 1:
        return a
    if (inner := _with_constant(a, "mul")) and _fits(inner[1] * factor, a.dtype):
        return build("mul", inner[0], Const(inner[1] * factor, a.dtype))
    inner = _with_constant(a, "floordiv")
    if inner and inner[1] == factor and inner[0].facts.divisor % factor == 0:
        return inner[0]
    return None


def _floordiv(a: Expr, b: Expr) -> Expr | None:
    divisor = _value(b)
    if divisor is None or divisor <= 0:
        return None
    if divisor == 1:
        return a
    inner = _with_constant(a, "floordiv")
    if inner and inner[1] > 0 and _fits(inner[1] * divisor, a.dtype):
        return build("floordiv", inner[0], Const(inner[1] * divisor, a.dtype))
    if inner := _with_constant(a, "mul"):
        if inner[1] % divisor == 0:
            return build("mul", inner[0], Const(inner[1] // divisor, a.dtype))
        if inner[1] > 0 and divisor % inner[1] == 0:
            return build("floordiv", inner[0], Const(divisor // inner[1], a.dtype))
    if a.dtype.kind == "int":
        multiples, rest = Linear.of(a).split(divisor)
        low, high = rest.range()
        if (rest.terms or rest.constant) and low >= 0 and high < divisor and _fit(multiples, a):
            return build("floordiv", from_linear(multiples, a.dtype), b)
    return None


def _mod(a: Expr, b: Expr) -> Expr | None:
    divisor = _value(b)
    if divisor is None or divisor <= 0:
        return None
    if a.facts.divisor % divisor == 0:
        return Const(0, a.dtype)
    if a.facts.low >= 0 and a.facts.high < divisor:
        return a
    if (inner := _with_constant(a, "mod")) and inner[1] > 0 and inner[1] % divisor == 0:
        return build("mod", inner[0], b)
    if a.dtype.kind == "int":
        multiples, rest = Linear.of(a).split(divisor)
        if multiples.terms and _fit(rest, a):
            remainder = from_linear(rest, a.dtype)
            if not (isinstance(remainder, Op) and remainder.wraps):
                return build("mod", remainder, b)
    return None


def _fit(form: Linear, like: Expr) -> bool:
    return all(_fits(number, like.dtype) for number in (form.constant, *form.terms.values()))


def _comparison(holds: Callable[[float, float], bool | None]) -> Callable[..., Expr | None]:
    """Make a rule from a verdict on the range of `a - b`."""

    def rule(a: Expr, b: Expr) -> Expr | None:
        verdict = holds(*difference_range(a, b))
        return None if verdict is None else Const(verdict, bool_)

    return rule


def _verdict(true: bool, false: bool) -> bool | None:
    return True if true else False if false else None


def _extreme(sign: int) -> Callable[..., Expr | None]:
    def rule(a: Expr, b: Expr) -> Expr | None:
        low, high = difference_range(a, b)
        larger, smaller = (a, b) if low >= 0 else (b, a) if high <= 0 else (None, None)
        return larger if sign > 0 else smaller

    return rule


def _unless_zero(a: Expr, b: Expr) -> Expr | None:
    return a if _value(b) == 0 else None


def _select(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    if isinstance(condition, Const):
        return a if condition.value else b
    if a is TRUE or b is FALSE:
        return build("or", condition, b) if a is TRUE else build("and", condition, a)
    return a if a is b else None


def _not(a: Expr) -> Expr | None:
    if not isinstance(a, Op):
        return None
    if a.name == "invert":
        return a.args[0]
    if a.name in ("eq", "ne"):
        return build("ne" if a.name == "eq" else "eq", *a.args)
    if a.name in ("lt", "le") and a.args[0].dtype.is_integer:  # NaN is neither less nor greater
        return build("le" if a.name == "lt" else "lt", *a.args[::-1])
    return None


_INTEGER_RULES: dict[str, Callable[..., Expr | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "floordiv": _floordiv,
    "mod": _mod,
    "min": _extreme(-1),
    "max": _extreme(+1),
    "or": _unless_zero,
    "xor": _unless_zero,
    "shl": _unless_zero,
    "shr": _unless_zero,
    "lt": _comparison(lambda low, high: _verdict(high < 0, low >= 0)),
    "le": _comparison(lambda low, high: _verdict(high <= 0, low > 0)),
    "eq": _comparison(lambda low, high: _verdict(low == high == 0, low > 0 or high < 0)),
    "ne": _comparison(lambda low, high: _verdict(low > 0 or high < 0, low == high == 0)),
}

_RULES: dict[str, dict[str, Callable[..., Expr | None]]] = {
    "int": _INTEGER_RULES,
    "uint": _INTEGER_RULES,
    "float": {},  # signed zeros and NaN leave no identity standing
    "bool": {
        "and": lambda a, b: a if b is TRUE or a is b else b if b is FALSE else None,
        "or": lambda a, b: a if b is FALSE or a is b else b if b is TRUE else None,
        "invert": _not,
        "select": _select,
    },
}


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
