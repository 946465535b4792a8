"""The Philox generator, and the distributions that are drawn from its words."""

from __future__ import annotations

import math
from collections.abc import Callable

from cute_py.arithmetic import Scalar, ScalarLike
from cute_py.dsl import as_expr, common_type, is_python_number, typed
from cute_py.errors import TraceError
from cute_py.ir import Const, Expr, build, cast, constant
from cute_py.math.elementwise import A, elementwise
from cute_py.tensor import float32, int64, uint32, uint64

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

_FLOAT32_PRECISION = 24


def bits(seed: A | ScalarLike, counter: A | ScalarLike) -> A:
    """Return 32 random bits as a uint32. They equal Triton's `tl.randint(seed, counter)`.

    >>> hex(bits(0, 0))
    '0x6627e8d5'
    """
    return _draw(lambda words: words[0], seed, counter)


def uniform(seed: A | ScalarLike, counter: A | ScalarLike) -> A:
    """Return a float32 in [0, 1): the upper 24 of `bits(seed, counter)`, as a fraction.

    >>> uniform(0, 0) == 0x6627E8 / 2**24
    True
    """
    return _draw(lambda words: _fraction(words[0]), seed, counter)


def normal(seed: A | ScalarLike, counter: A | ScalarLike) -> A:
    """Return a float32 from the standard normal distribution. It lies within ±6.8.

    >>> import numpy as np
    >>> x = normal(1, np.arange(100_000))
    >>> print(f"{abs(x.mean()):.1f} {x.std():.1f}")
    0.0 1.0
    """
    return _draw(_box_muller, seed, counter)


def _draw(sample: Callable[[list[Expr]], Expr], seed: A | ScalarLike, counter: A | ScalarLike) -> A:
    def rule(seed: Scalar, counter: Scalar) -> Scalar:
        key = _words(_integer("seed", seed))
        zero = Const(0, uint32)
        position = _integer("counter", counter)
        if not is_python_number(counter) and position.dtype.bits <= uint32.bits:
            position = cast(position, uint32)  # as in Triton, its sign does not reach the high word
        return typed(sample(_philox([*_words(position), zero, zero], key)))

    return elementwise(rule, seed, counter)


def _integer(role: str, number: Scalar) -> Expr:
    if not (dtype := common_type(number)).is_integer:
        raise TraceError(
            f"a random {role} is an integer, not a {dtype}",
            "Convert it with `.to(dtype)`, or take its bits with `cute.math.bitcast`.",
        )
    if not isinstance(number, int):
        return as_expr(number)
    if not int64.min <= number <= uint64.max:
        raise TraceError(f"a random {role} has at most 64 bits, unlike {number}")
    return Const(number & uint64.max, uint64)


def _words(number: Expr) -> list[Expr]:
    """Return the low and the high word of an integer, extended to 64 bits."""
    wide = cast(number, uint64)
    return [cast(number, uint32), cast(build("shr", wide, Const(uint32.bits, uint64)), uint32)]


def _philox(counter: list[Expr], key: list[Expr]) -> list[Expr]:
    """Return the four words that Philox 4x32-10 makes of four of counter and two of key."""
    for _ in range(_ROUNDS):
        low0, high0 = _product(counter[0], _MULTIPLIERS[0])
        low2, high2 = _product(counter[2], _MULTIPLIERS[1])
        counter = [
            build("xor", high2, build("xor", counter[1], key[0])),
            low2,
            build("xor", high0, build("xor", counter[3], key[1])),
            low0,
        ]
        key = [
            build("add", x, Const(step, uint32)) for x, step in zip(key, _KEY_STEPS, strict=True)
        ]
    return counter


def _product(word: Expr, factor: int) -> list[Expr]:
    """A product in 64 bits is one instruction, where `mul` and `mul_hi` would be two."""
    return _words(build("mul", cast(word, uint64), Const(factor, uint64)))


def _fraction(word: Expr) -> Expr:
    """Only as many bits as a float32 holds, since more could round up to 1."""
    upper = build("shr", word, Const(uint32.bits - _FLOAT32_PRECISION, uint32))
    return build("mul", cast(upper, float32), constant(2.0**-_FLOAT32_PRECISION, float32))


def _box_muller(words: list[Expr]) -> Expr:
    def scaled(x: Expr, factor: float, addend: float) -> Expr:
        return build("fma", x, constant(factor, float32), constant(addend, float32))

    # Half a step keeps it above 0, and so the logarithm finite.
    tail = scaled(cast(words[0], float32), 2.0**-32, 2.0**-33)
    radius = build("approx_sqrt", scaled(build("log", tail), -2, 0))
    # The fast root and cosine have no slow paths, and the cosine is accurate within ±π.
    angle = scaled(_fraction(words[1]), 2 * math.pi, -math.pi)
    return build("mul", radius, build("approx_cos", angle))
