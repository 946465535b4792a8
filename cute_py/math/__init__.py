"""Elementwise functions of Python numbers, traced scalars and tensors, in any mix.

Integers give float32 where a float is needed, and narrower floats are computed in float32. Python
numbers alone give a Python number, in double precision. `approx=True` allows the hardware's fast
instructions, which float64 does not have. `docs/reference/language/numbers.md` has error bounds.

>>> exp2(3), maximum(1, 2.5), round(2.5), popcount(0b1011)
(8.0, 2.5, 2.0, 3)
"""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from cute_py.advice import Spellings
from cute_py.math.bits import bitcast, leading_zeros, mul_hi, pack, popcount, unpack
from cute_py.math.functions import (
    atan2,
    ceil,
    clamp,
    copysign,
    cos,
    divide,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    gelu,
    isfinite,
    isinf,
    isnan,
    ln2,
    log,
    log1p,
    log2,
    log2e,
    log10,
    maximum,
    minimum,
    pow,
    reciprocal,
    round,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    tan,
    tanh,
    trunc,
    where,
)
from cute_py.math.rounding import convert

__all__ = [
    "atan2",
    "bitcast",
    "ceil",
    "clamp",
    "convert",
    "copysign",
    "cos",
    "divide",
    "e",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fma",
    "gelu",
    "inf",
    "isfinite",
    "isinf",
    "isnan",
    "leading_zeros",
    "ln2",
    "log",
    "log1p",
    "log2",
    "log2e",
    "log10",
    "maximum",
    "minimum",
    "mul_hi",
    "nan",
    "pack",
    "pi",
    "popcount",
    "pow",
    "reciprocal",
    "round",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "unpack",
    "where",
]

if not TYPE_CHECKING:  # a type checker would take it for a source of any attribute

    def __getattr__(name: str) -> object:
        advice = {"relu": "use maximum(x, 0)", "max min": "use {name}imum, or a tensor's .{name}()"}
        raise Spellings(advice).no_attribute(f"module {__name__!r}", name)
