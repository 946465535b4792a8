"""What the names, operators and pointers in a printed layout mean."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING

from cute_py.errors import LayoutError
from cute_py.layout.algebra.compose import composition
from cute_py.layout.basis import Basis, E, Stride, is_vector
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.integers.queries import is_symbolic
from cute_py.layout.layout import ColMajor, Layout, RowMajor, make_layout
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import IntTuple, ceil_div

if TYPE_CHECKING:
    from sympy import Expr

MAX_BITS = 4096
_MAX_EXPONENT = 64
_MAX_TERMS = 1000


def _sympy(name: str) -> Callable[..., object]:
    def call(*arguments: object) -> object:
        import sympy

        return getattr(sympy, name)(*map(_number, arguments))

    return call


def _layout(shape: IntTuple, stride: Stride | None = None) -> Layout:
    return make_layout(shape, stride=stride)


def _composed(outer: Swizzle | Layout, offset: IntTuple | str, inner: Layout) -> ComposedLayout:
    if isinstance(offset, str):
        return ComposedLayout(over_pointer(outer, offset), 0, inner)
    return ComposedLayout(outer, offset, inner)


CONSTANTS = {
    **dict.fromkeys(("RowMajor", "LayoutRight", "GenRowMajor"), RowMajor),
    **dict.fromkeys(("ColMajor", "LayoutLeft", "GenColMajor"), ColMajor),
}
CALLS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("Layout", "make_layout"), _layout),
    **dict.fromkeys(
        ("Shape", "Stride", "tuple", "make_shape", "make_stride"), lambda *entries: entries
    ),
    **dict.fromkeys(("C", "Int", "Size", "int32", "int64"), lambda value: value),
    **dict.fromkeys(("Swizzle", "Sw", "S"), Swizzle),
    **{name: _sympy(name) for name in ("floor", "ceiling", "Mod", "Max", "Min")},
    "ComposedLayout": _composed,
    "smem_ptr_flag_bits": lambda bits: f"ptr[{bits}b](unset)",
    "composition": composition,
    "ceil_div": ceil_div,
    "E": E,
}


def named(name: str, symbols: dict[str, object]) -> object:
    """Return the constant, swizzle or symbol that a name without arguments stands for."""
    if name in symbols or name in CONSTANTS:
        return symbols.get(name, CONSTANTS.get(name))
    if fields := re.fullmatch(r"SW_(\d\d?)_(\d\d?)_(\d\d?)", name):  # as pycute prints it
        return Swizzle(*map(int, fields.groups()))
    if name in ("None", "True", "False", "nan", "inf", "int"):
        raise LayoutError(f"{name} is not an integer")
    import sympy

    return sympy.Symbol(name)


def integer(text: str) -> int:
    """Return the value of a literal of Python or C++, or of one of CuTe's static integers."""
    digits = text.lstrip("_").rstrip("uUlL")
    if len(digits) > MAX_BITS // 3:
        raise LayoutError(f"integers may have at most {MAX_BITS} bits")
    return int(_bounded(int(digits, 16 if "x" in digits.lower() else 10)))


def apply(mark: str, left: Expr, right: Expr) -> object:
    """Return the result of a binary operator."""
    left, right = _ungrouped(left), _ungrouped(right)
    if is_vector(left) or is_vector(right):
        if mark == "@" and type(left) is Basis:  # C++ prints the innermost index first
            return Basis(left.scale, E(right, *left.path).path)
        if mark not in ("+", "*"):
            raise LayoutError(f"a basis stride does not take {mark}")
        return _OPERATORS[mark](left, right)
    left, right = _number(left), _number(right)
    if mark in ("/", "//", "%") and right == 0:
        raise LayoutError("this divides by zero")
    return _bounded(_OPERATORS[mark](left, right))


def _divide(left: Expr, right: Expr) -> object:
    return (Fraction(left) if type(left) is int else left) / right


def _power(base: Expr, exponent: Expr) -> object:
    if not is_symbolic(exponent) and exponent not in range(_MAX_EXPONENT + 1):
        raise LayoutError(f"an exponent is from 0 to {_MAX_EXPONENT}, unlike {exponent}")
    return base**exponent


_OPERATORS: dict[str, Callable[[Expr, Expr], object]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "**": _power,
    "/": _divide, "//": operator.floordiv, "%": operator.mod,
    "@": lambda scale, index: E(index) * scale,
}  # fmt: skip


def _ungrouped(value: object) -> object:
    """Beside an operator, `(x)` is x and no tuple."""
    while type(value) is tuple and len(value) == 1:
        value = value[0]
    return value


def _number(value: object) -> int | Fraction | Expr:
    value = _ungrouped(value)
    if not isinstance(value, int | Fraction) and not is_symbolic(value):
        raise LayoutError(f"a number is needed here, not {value}")
    return value


def _weight(formula: Expr) -> int:
    """Return a rough limit on the work of multiplying `formula` out, as the algebra does."""
    if formula.is_Rational:
        return 1 + int(max(abs(formula.p), formula.q)).bit_length() // _MAX_EXPONENT
    weights = list(map(_weight, formula.args))
    if formula.is_Pow and formula.exp.is_Integer:
        power = min(abs(int(formula.exp)), _MAX_TERMS)
        return int(weights[0] ** power) + power // _MAX_EXPONENT
    return math.prod(weights) + len(weights) // 8 if formula.is_Mul else max(sum(weights), 1)


def _bounded(value: Expr) -> Expr:
    if is_symbolic(value) and _weight(value) > _MAX_TERMS:
        raise LayoutError(f"a formula may multiply out to at most about {_MAX_TERMS} terms")
    if not isinstance(value, int | Fraction):
        return value
    if max(abs(value.numerator), value.denominator).bit_length() > MAX_BITS:
        raise LayoutError(f"integers may have at most {MAX_BITS} bits")
    return value.numerator if value.denominator == 1 else value


def over_pointer(swizzle: object, pointer: str) -> Swizzle:
    """Return in elements a swizzle that C++ prints before a pointer, where it acts on bytes."""
    match = re.search(r"\[(\d+)b\]\((\w+)\)", pointer)
    bits, address = match.groups() if match else ("0", "")
    width = int(bits)
    if not isinstance(swizzle, Swizzle) or width.bit_count() != 1:
        raise LayoutError(f"{swizzle} cannot act on {pointer}")
    if address != "unset" and int(address, 16) % swizzle.period:
        raise LayoutError(f"{pointer} points into the middle of the pattern of {swizzle}")
    base = swizzle.base - int(math.log2(width / 8))
    return Swizzle(swizzle.bits, base, swizzle.shift)
