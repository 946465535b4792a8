"""Every conversion and operator of every type, against Python's exact numbers."""

import itertools
import math
import operator
from functools import partial

import numpy as np
import pytest

import cute_py as cute
from cute_py.tensor import ALL_DTYPES
from tests.devices import DEVICES
from tests.dsl.scalars import converted, differences, results

pytestmark = [
    pytest.mark.parametrize("device", ["folded", *DEVICES]),
    pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str),
]

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor]
RING = [operator.add, operator.sub, operator.mul]


def held(numbers, dtype):
    """Return the distinct values of `dtype` that `numbers` become, with its limits."""
    values = [converted(x, dtype) for x in (*numbers, dtype.min, dtype.max)]
    if dtype is cute.float8_e5m2:
        values += [math.inf, -math.inf]  # no conversion gives them
    return list({repr(x): x for x in values}.values())


def test_conversions(device, dtype):
    numbers = [0, 1, 17, 19, 127, 128, 250, 257, 259, 464, 500, 2049, 61440, 65519, 65520, 2**16]
    numbers += [2**24 + 1, 2**24 + 2**16 + 1, 2**31, 2**32, 2**53 + 1, 2**60 + 2**36 + 1, 2**63]
    if dtype.is_float:
        numbers += [0.0, 0.1, 0.99, 2.5, 255.9, 2**31 - 0.5, 2.0**64, 1e300, math.inf, math.nan]
        numbers += [1 + 2**-11, 1 + 2**-11 + 2**-40, 2**-10, 3 * 2**-10, 2**-17, 2**-25, 1e-40]
    rows = [(x,) for x in held([*numbers, *(-x for x in numbers)], dtype)]
    casts = [operator.methodcaller("to", target) for target in ALL_DTYPES]
    wrong = []
    for target, actual in zip(ALL_DTYPES, results(device, casts, dtype, rows), strict=True):
        expected = [x if target is dtype else converted(x, target) for (x,) in rows]
        wrong += differences(target, rows, actual, expected)
    assert not wrong, "\n".join(wrong)


def integer_cases(dtype):
    """Return (name, traced function, exact function, type of the result)."""
    bits, one, modulus = dtype.bits, dtype(1), 2**dtype.bits
    same = {f.__name__: f for f in (*RING, *BITWISE)}
    same |= {"neg": lambda a, _: -a, "abs": lambda a, _: abs(a), "invert": lambda a, _: ~a}
    same |= {"cube": lambda a, _: a**3, "to_the_100": lambda a, _: a**100}
    cases = [(name, f, f, dtype) for name, f in same.items()]
    for f in (operator.floordiv, operator.mod):
        traced = partial(lambda f, a, b: f(a, cute.math.where(b == 0, one, b)), f)
        cases.append((f.__name__, traced, partial(lambda f, a, b: f(a, b or 1), f), dtype))

    def shift(b):
        return b if 0 <= b < bits else bits

    def exponent(b):
        return cute.math.maximum(b, 0)

    def quotient(a, b):
        return divided(converted(a, cute.float32), converted(b, cute.float32))

    return [
        *cases,
        ("truediv", operator.truediv, quotient, cute.float32),
        ("shl", operator.lshift, lambda a, b: a << shift(b), dtype),
        ("shr", operator.rshift, lambda a, b: a >> shift(b), dtype),
        ("pow", lambda a, b: a ** exponent(b), lambda a, b: pow(a, max(b, 0), modulus), dtype),
        ("two_to", lambda _, b: 2 ** exponent(b), lambda _, b: pow(2, max(b, 0), modulus), dtype),
        ("max", cute.math.maximum, max, dtype),
        ("min", cute.math.minimum, min, dtype),
        ("fma", lambda a, b: cute.math.fma(a, b, a), lambda a, b: a * b + a, dtype),
        ("mul_hi", cute.math.mul_hi, lambda a, b: a * b >> bits, dtype),
        (
            "popcount",
            lambda a, _: cute.math.popcount(a),
            lambda a, _: (a % modulus).bit_count(),
            cute.int32,
        ),
        (
            "leading_zeros",
            lambda a, _: cute.math.leading_zeros(a),
            lambda a, _: bits - (a % modulus).bit_length(),
            cute.int32,
        ),
    ]


def divided(a, b):
    with np.errstate(all="ignore"):
        return float(np.float64(a) / b)


def float_cases(dtype):
    working = np.float64 if dtype is cute.float64 else np.float32

    def by_numpy(function, a, b):
        with np.errstate(all="ignore"):
            return float(function(working(a), working(b)))

    def extreme(pick, a, b):
        return math.nan if a != a or b != b else pick(a, b, key=lambda x: (x, math.copysign(1, x)))

    def unfused(a, b):
        return converted(a * b, dtype) - a

    same = {f.__name__: f for f in RING} | {"neg": lambda a, _: -a, "abs": lambda a, _: abs(a)}
    return [
        *((name, f, f, dtype) for name, f in same.items()),
        ("truediv", operator.truediv, divided, dtype),
        ("floordiv", operator.floordiv, partial(by_numpy, operator.floordiv), dtype),
        ("mod", operator.mod, partial(by_numpy, operator.mod), dtype),
        ("unfused", lambda a, b: a * b - a, unfused, dtype),
        ("square", lambda a, _: a**2, lambda a, _: a * a, dtype),
        ("inverse", lambda a, _: a**-1, lambda a, _: divided(1, a), dtype),
        ("max", cute.math.maximum, partial(extreme, max), dtype),
        ("min", cute.math.minimum, partial(extreme, min), dtype),
        ("isnan", lambda a, _: cute.math.isnan(a), lambda a, _: a != a, cute.bool_),
        ("isinf", lambda a, _: cute.math.isinf(a), lambda a, _: math.isinf(a), cute.bool_),
        ("finite", lambda a, _: cute.math.isfinite(a), lambda a, _: math.isfinite(a), cute.bool_),
    ]


def bool_cases():
    return [
        *((f.__name__, f, f, cute.bool_) for f in BITWISE),
        *((f.__name__, f, f, cute.int32) for f in RING),
        ("invert", lambda a, _: ~a, lambda a, _: not a, cute.bool_),
    ]


def test_operators(device, dtype):
    if dtype.is_float:
        cases = float_cases(dtype)
        numbers = [0.0, -0.0, 1.0, 0.1, -7.5, 2.0, 1 + 2**-12, 1e-40, math.inf, -math.inf, math.nan]
    else:
        cases = integer_cases(dtype) if dtype.is_integer else bool_cases()
        numbers = [0, 1, 2, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, 0x9E3779B97F4A7C15]
    cases += [(f.__name__, f, f, cute.bool_) for f in COMPARISONS]
    rows = list(itertools.product(held(numbers, dtype), repeat=2))
    columns, wrong = results(device, [case[1] for case in cases], dtype, rows), []
    for (name, _, exact, result), actual in zip(cases, columns, strict=True):
        wrong += differences(name, rows, actual, [converted(exact(*row), result) for row in rows])
    assert not wrong, "\n".join(wrong)
