"""What each operation computes, in NumPy: the truth for constant folding and for the simulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cute_py.ir.functions import FUNCTIONS
from cute_py.tensor import DType, convert as convert

COMPARISONS = ("lt", "le", "eq", "ne")


def _select(condition: Any, a: Any, b: Any) -> Any:
    return np.asarray(np.where(condition, a, b))[()]


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "invert": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": _select,
    "assume": lambda x: x,
    **FUNCTIONS,
}

# NumPy leaves the order of the two zeros open. On a GPU, -0.0 is the lesser.
_FLOAT_EXTREMES: dict[str, Callable[..., Any]] = {
    "min": lambda a, b: _select((a == b) & np.signbit(a) | (a < b) | (a != a), a, b),
    "max": lambda a, b: _select((a == b) & np.signbit(b) | (a > b) | (a != a), a, b),
}


def function_of(name: str, dtype: DType) -> Callable[..., Any]:
    """Return the NumPy function of operation `name` with a result of type `dtype`."""
    if name == "cast":
        return lambda x: convert(x, dtype)
    if name == "bitcast":
        return lambda x: np.asarray(x).view(dtype.numpy)[()]
    if dtype.is_float and name in _FLOAT_EXTREMES:
        return _FLOAT_EXTREMES[name]
    return OPERATIONS[name]
