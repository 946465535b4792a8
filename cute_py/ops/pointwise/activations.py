"""`gelu`, in few enough instructions that memory sets its speed."""

from __future__ import annotations

import math
from typing import Any, Literal

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.modes import shape_of
from cute_py.ops.pointwise.elementwise import map_operands

# A weighted minimax fit of log2(erfc(t / √2) / 2), the highest power first: within 4e-5 up to 4.5.
_LOG_TAIL = (
    -9.9131532e-7,
    4.290918e-5,
    -7.7309089e-4,
    7.86563e-3,
    -0.05264263,
    -0.45971547,
    -1.1508409,
    -1.0,
)
_TAIL_END = 15.0  # where the tail has underflowed
_SLOPE = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)


@cute.jit
def gelu(x: Any, approximate: Literal["none", "tanh"] = "none", *, out: Any = None) -> Any:
    """Return `x` times the normal distribution at `x`, or with "tanh", the usual approximation.

    >>> import numpy as np
    >>> gelu(np.array([-1, 0, 1], np.float16))
    array([-0.1587,  0.    ,  0.8413], dtype=float16)
    """
    checks.check_array("gelu", "x", x, checks.FLOATS)
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise cute.LaunchError(
            f'`approximate` is "none" or "tanh", not {cute.static(approximate)!r}'
        )
    if out is not None:
        checks.check_out("gelu", out, shape_of(x), x.dtype)
    dtype = x.dtype if out is None else out.dtype
    exact = _gelu_by_polynomial if dtype.bits == 16 else cute.math.gelu
    function = exact if approximate == "none" else _gelu_by_tanh
    return map_operands("gelu", function, {"x": x}, out)


def _gelu_by_polynomial(x: cute.Scalar) -> cute.Scalar:
    """Return gelu well enough for 16 bits, in half the instructions of `erf`."""
    distance = min(abs(x), _TAIL_END)
    exponent: cute.Scalar = _LOG_TAIL[0]
    for coefficient in _LOG_TAIL[1:]:
        exponent = cute.math.fma(exponent, distance, coefficient)
    return cute.math.fma(-distance, cute.math.exp2(exponent, approx=True), max(x, 0))


def _gelu_by_tanh(x: cute.Scalar) -> cute.Scalar:
    """Use (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which does not cancel for negative `x`."""
    power = cute.math.exp2(x * cute.math.fma(x * x, 0.044715 * _SLOPE, _SLOPE), approx=True)
    return cute.math.divide(x, 1 + power, approx=True)
