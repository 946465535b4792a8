"""What each operation computes, in NumPy: the truth for constant folding and for the simulator.

Functions that a GPU only approximates are worked out in float64 and rounded, so they lie within the
GPU's error bound but need not have its bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from cute_py.ir.expr import Const, Expr, Op, Symbol, subexpressions
from cute_py.tensor import DType, convert

Numbers: TypeAlias = np.generic | np.ndarray
"""A NumPy scalar, or an array of many values of one expression."""
_Function: TypeAlias = Callable[..., Numbers]

COMPARISONS = ("lt", "le", "eq", "ne")
DIRECTED_CASTS = ("cast_zero", "cast_down", "cast_up")
"""From float64 to float32, and from float32 to float16 or bfloat16."""


def _select(condition: Numbers, a: Numbers, b: Numbers) -> Numbers:
    return np.where(condition, a, b)[()]


def _each(function: Callable[..., float], *operands: Numbers) -> Numbers:
    """Apply a function of Python numbers, and give the result the first operand's type."""
    arrays = np.broadcast_arrays(*operands)
    results = list(map(function, *(array.ravel().tolist() for array in arrays)))
    return np.array(results, arrays[0].dtype).reshape(arrays[0].shape)[()]


def _in_float64(function: _Function) -> _Function:
    def rounded(*operands: Numbers) -> Numbers:
        wide = function(*(np.asarray(x, np.float64) for x in operands))
        return np.asarray(wide).astype(operands[0].dtype)[()]

    return rounded


def _flushing(function: _Function) -> _Function:
    """Treat subnormal operands and results as zeros, as `.ftz` does."""

    def flush(x: Any) -> Numbers:
        is_tiny = np.abs(x) < np.finfo(np.float32).smallest_normal
        return _select(is_tiny, x * np.float32(0), x) if np.count_nonzero(is_tiny) else x

    return lambda x: flush(function(flush(x)))


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Numbers:
    if a.dtype == np.float64:
        return _each(_fma_of_doubles, a, b, c)
    total = np.asarray(np.multiply(a, b, dtype=np.float64) + c)  # the product is exact
    rounded = total.astype(np.float32)
    # Rounding twice errs only from a tie, whose low bits are zero.
    doubtful = (total.view(np.int64) & 0xFFFFFFF == 0) & (rounded != total)
    if np.count_nonzero(doubtful):
        operands = (np.broadcast_to(x, total.shape)[doubtful] for x in (a, b, c))
        rounded[doubtful] = _fma_by_odd(*operands)
    return rounded[()]


def _fma_by_odd(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = np.asarray(a, np.float64) * b
    addend = np.asarray(c, np.float64)
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    # Round an inexact sum to odd, so that the second rounding sees no false tie.
    moves = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    odd = np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)
    return np.asarray(odd, np.float32)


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


def _extreme(name: str, a: Numbers, b: Numbers) -> Numbers:
    """NumPy leaves the order of the two zeros open. On a GPU, -0.0 is the lesser."""
    result: Numbers = OPERATIONS[name](a, b)
    if np.count_nonzero(are_equal := a == b):
        return _select(are_equal, _select(np.signbit(a if name == "min" else b), a, b), result)
    return result


def _directed_cast(name: str, dtype: DType, x: np.ndarray) -> Numbers:
    """Round to nearest, and where that went the wrong way, step to the next bit pattern."""
    nearest = np.asarray(convert(x, dtype))
    is_away = np.asarray({"cast_zero": False, "cast_down": x < 0, "cast_up": x > 0}[name])
    size = np.abs(nearest.astype(x.dtype))
    bits = nearest.view(f"u{dtype.bytes}")
    stepped = bits + (is_away & (size < np.abs(x))) - (~is_away & (size > np.abs(x)))
    return np.asarray(stepped).view(dtype.numpy)[()]


def _power(base: np.ndarray, exponent: np.ndarray) -> Numbers:
    if base.dtype.kind == "f":
        # `np.power` has shortcuts for a lone exponent, so a folded value would differ.
        return _in_float64(np.float_power)(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (abs(base) != 1), 0, whole)[()]


def _leading_zeros(x: np.ndarray) -> Numbers:
    bits = 8 * x.dtype.itemsize
    for step in range(bits.bit_length() - 1):
        x = x | x >> (1 << step)
    return np.asarray(bits - np.bitwise_count(x), np.int32)[()]


def _mul_hi(a: np.ndarray, b: np.ndarray) -> Numbers:
    if a.dtype.itemsize == 8:
        return _each(lambda x, y: x * y >> 64, a, b)
    return np.asarray(a.astype(f"{a.dtype.kind}8") * b >> 32).astype(a.dtype)[()]


_ROUNDED = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh")
_APPROXIMATE = ("exp2", "log2", "sqrt", "rsqrt", "sin", "cos")
_ACCURATE: dict[str, _Function] = {
    **{name: _in_float64(getattr(np, name)) for name in _ROUNDED},
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "erf": _in_float64(lambda x: _each(math.erf, x)),
    "atan2": _in_float64(np.arctan2),
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    "fma": _fma,
    "pow": _power,
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_ACCURATE,
    **{f"approx_{name}": _flushing(_ACCURATE[name]) for name in _APPROXIMATE},
    "approx_reciprocal": _flushing(np.reciprocal),
    "approx_tanh": _ACCURATE["tanh"],
    "popcount": lambda x: np.bitwise_count(x).astype(np.int32),
    "leading_zeros": _leading_zeros,
    "mul_hi": _mul_hi,
}
"""By name. Operands have 32 or 64 bits; `approx_` takes float32, and the counts unsigned types."""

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


@functools.cache
def function_of(name: str, dtype: DType) -> Callable[..., Any]:
    """Return the NumPy function of operation `name` with a result of type `dtype`."""
    if name == "cast":
        return lambda x: convert(x, dtype)
    if name in DIRECTED_CASTS:
        return functools.partial(_directed_cast, name, dtype)
    if name == "bitcast":
        return lambda x: np.asarray(x).view(dtype.numpy)[()]
    if dtype.is_float and name in ("min", "max"):
        return functools.partial(_extreme, name)
    return OPERATIONS[name]


def compute(expr: Const | Op, values: Mapping[Expr, Numbers]) -> Numbers | Any:
    """Return a constant, or the result of one operation whose operands are among `values`."""
    if isinstance(expr, Const):
        return expr.dtype.numpy.type(expr.value)
    return function_of(expr.name, expr.dtype)(*[values[arg] for arg in expr.args])


class Evaluator:
    """Computes expressions, and each shared part once. `lookup` gives a symbol's value, or None.

    >>> from cute_py import int32, ir
    >>> n = Symbol("n", int32)
    >>> half = ir.build("floordiv", n, Const(2, int32))
    >>> Evaluator({n: np.int32([7, -7])}.get)(half).tolist(), Evaluator({}.get)(half)
    ([3, -4], None)
    """

    def __init__(self, lookup: Callable[[Symbol], Numbers | None]) -> None:
        self._lookup = lookup
        self._values: dict[Expr, Numbers] = {}
        self._seen: set[Expr] = set()

    def __call__(self, root: Expr) -> Numbers | None:
        """Return the value of `root`, or None if that of one of its symbols is unknown."""
        with np.errstate(all="ignore"):
            for expr in subexpressions(root, self._seen):
                if isinstance(expr, Symbol) and (value := self._lookup(expr)) is not None:
                    self._values[expr] = value
                elif isinstance(expr, Const | Op) and all(x in self._values for x in expr.args):
                    self._values[expr] = compute(expr, self._values)
        return self._values.get(root)
