"""The grammar of printed layouts.

chain   = part {"o" part}
part    = pointer | sum [":" sum]
sum     = product {("+" | "-") product}
product = unary {("*" | "/" | "//" | "%" | "@") unary}
unary   = {"-" | "+"} atom ["**" atom]
atom    = number | name [bracketed entries] | bracketed entries
"""

from __future__ import annotations

import inspect
import math
import operator
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import TYPE_CHECKING, TypeVar

from cute_py.errors import LayoutError
from cute_py.layout.algebra.compose import composition
from cute_py.layout.basis import Basis, E, Stride, is_vector
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.integers.queries import is_static, is_symbolic
from cute_py.layout.layout import ColMajor, Layout, RowMajor, make_layout
from cute_py.layout.parse.tokens import Token, Tokens
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import MAX_DEPTH, IntTuple, ceil_div

if TYPE_CHECKING:
    from sympy import Expr

T = TypeVar("T")

_CLOSERS = {"(": ")", "[": "]", "<": ">"}
_MAX_BRACKETS = 2 * MAX_DEPTH  # calls and formulas add to the nesting of the tuples
_MAX_BITS = 4096
_MAX_EXPONENT = 64
_MAX_TERMS = 1000
_FUNCTIONS = (Layout, ComposedLayout, Swizzle)


def parse_layout(text: str, symbols: Iterable[object] = ()) -> Layout | ComposedLayout:
    """Return the layout that C++ or Python printed as `text`, which is never evaluated.

    A name stands for the one of `symbols` that has it, or else for a new SymPy symbol.

    >>> Layout.parse("(_4,_8):(_1,_4)"), Layout.parse("Sw<1,0,1> o _0 o 4:1")
    (Layout((4, 8), (1, 4)), ComposedLayout(Swizzle(1, 0, 1), 0, Layout(4, 1)))
    """
    return _Parser(Tokens(text), {str(symbol): symbol for symbol in symbols}).chain()


class _Parser:
    def __init__(self, tokens: Tokens, symbols: dict[str, object]) -> None:
        self.tokens = tokens
        self.symbols = symbols
        self.brackets = 0

    def chain(self) -> Layout | ComposedLayout:
        first = self.tokens.peek()
        if self.tokens.take("pointer"):  # a printed tensor, of which only the layout matters
            self.tokens.expect("compose", "'o' and a layout")
        result = self.part()
        for _ in range(MAX_DEPTH):
            if not self.tokens.take("compose") and self.tokens.peek().kind != "pointer":
                break
            result = self.composed_with_next(result)
        self.tokens.expect("end", "the end")
        if isinstance(result, Swizzle):
            advice = f"Add the layout that it acts on, as in {result} o (8,64):(64,1)."
            raise self.tokens.error("a swizzle alone has no shape", first, advice)
        if is_symbolic(result):
            raise self.tokens.error(f"{result} is neither a shape nor a layout", first)
        if isinstance(result, Layout | ComposedLayout):
            return result
        return self.build(first, Layout, result)

    def composed_with_next(self, outer: object) -> object:
        token = self.tokens.peek()
        has_pointer = self.tokens.take("pointer")
        offset = 0 if has_pointer else self.part()
        if has_pointer:
            outer = self.build(token, _over_pointer, outer, token.text)
        elif isinstance(offset, _FUNCTIONS):
            return self.build(token, composition, outer, offset)
        self.tokens.expect("compose", "':' and a stride, or 'o' and a layout")
        return self.build(token, ComposedLayout, outer, offset, self.part())

    def part(self) -> object:
        shape = self.sum()
        colon = self.tokens.take(":")
        return self.build(colon, Layout, shape, self.sum()) if colon else shape

    def sum(self) -> object:
        return self.operations(self.product, "+", "-")

    def product(self) -> object:
        return self.operations(self.unary, "*", "/", "//", "%", "@")

    def operations(self, operand: Callable[[], object], *marks: str) -> object:
        value = operand()
        while self.tokens.peek().kind == "//" and self.starts_comment(value):
            self.tokens.skip_line()
        while mark := self.tokens.take(*marks):
            value = self.build(mark, _apply, mark.kind, value, operand())
        return value

    def starts_comment(self, left: object) -> bool:
        """Return whether the `//` after `left` is C++'s comment rather than Python's division."""
        if isinstance(left, _FUNCTIONS) or (type(left) is tuple and len(left) != 1):
            return True
        if not self.brackets and self.tokens.peek(1).kind == "name" and is_static(left):
            advice = "Remove the comment, or write the quotient as floor(a/b)."
            raise self.tokens.error(
                "this may divide or start a comment", self.tokens.peek(), advice
            )
        return False

    def unary(self) -> object:
        first = self.tokens.peek()
        sign = 1
        while mark := self.tokens.take("-", "+"):
            sign *= -1 if mark.kind == "-" else 1
        value = self.atom()
        if mark := self.tokens.take("**"):
            value = self.build(mark, _apply, "**", value, self.atom())
        return value if sign == 1 else self.build(first, _apply, "*", value, -1)

    def atom(self) -> object:
        token = self.tokens.peek()
        if token.kind == "float":
            raise self.tokens.error(f"extents and strides are integers, unlike {token.text}", token)
        if token.text == "?":
            advice = "Put its value or a name such as M in its place."
            raise self.tokens.error("? stands for a number that is not known", token, advice)
        if self.tokens.take("number"):
            return self.build(token, _integer, token.text)
        if self.tokens.take("(", "["):
            return tuple(self.entries(token, None))
        name = self.tokens.expect("name", "an integer or a tuple").text
        short = name.replace("::", ".").rpartition(".")[2]
        if opening := self.tokens.take("(", "<"):
            return self.call(token, short, opening)
        if short != name and short not in _CONSTANTS:
            raise self.tokens.error(f"{name} is not an integer", token)
        return self.build(token, _named, short, self.symbols)

    def call(self, token: Token, name: str, opening: Token) -> object:
        function = _CALLS.get(name)
        if function is None:
            raise self.tokens.error(f"{token.text} is no part of a layout's notation", token)
        keywords: dict[str, object] = {}
        arguments = self.entries(opening, keywords)
        try:
            bound = inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise self.tokens.error(f"{name}: {error}", token) from None
        return self.build(token, function, *bound.args)

    def entries(self, opening: Token, keywords: dict[str, object] | None) -> list[object]:
        """Read up to the bracket that closes `opening`. Named entries go into `keywords`."""
        self.brackets += 1
        if self.brackets > _MAX_BRACKETS:
            raise self.tokens.error(f"tuples may be nested at most {MAX_DEPTH} deep", opening)
        closer = _CLOSERS[opening.kind]
        entries = []
        while not self.tokens.take(closer):
            if keywords is not None and self.tokens.peek(1).kind == "=":
                keyword = self.tokens.expect("name", "a name")
                if keyword.text in keywords:
                    raise self.tokens.error(f"{keyword.text} is given twice", keyword)
                self.tokens.take("=")
                keywords[keyword.text] = self.sum()
            else:
                entries.append(self.sum())
            if self.tokens.peek().kind != closer:
                self.tokens.expect(",", f"',' or {closer!r}")
        self.brackets -= 1
        return entries

    def build(self, token: Token, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`, with a refusal pointed at `token`."""
        try:
            return function(*arguments)
        except LayoutError as error:
            raise self.tokens.error(error.problem, token, error.advice) from None
        except (TypeError, ValueError, ArithmeticError) as error:  # from operators and SymPy
            raise self.tokens.error(str(error), token) from None


def _sympy(name: str) -> Callable[..., object]:
    def call(*arguments: object) -> object:
        import sympy

        return getattr(sympy, name)(*map(_number, arguments))

    return call


def _layout(shape: IntTuple, stride: Stride | None = None) -> Layout:
    return make_layout(shape, stride=stride)


def _composed(outer: Swizzle | Layout, offset: IntTuple | str, inner: Layout) -> ComposedLayout:
    if isinstance(offset, str):
        return ComposedLayout(_over_pointer(outer, offset), 0, inner)
    return ComposedLayout(outer, offset, inner)


_CONSTANTS = {
    **dict.fromkeys(("RowMajor", "LayoutRight", "GenRowMajor"), RowMajor),
    **dict.fromkeys(("ColMajor", "LayoutLeft", "GenColMajor"), ColMajor),
}
_CALLS: dict[str, Callable[..., object]] = {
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


def _named(name: str, symbols: dict[str, object]) -> object:
    """Return the constant, swizzle or symbol that a name without arguments stands for."""
    if name in symbols or name in _CONSTANTS:
        return symbols.get(name, _CONSTANTS.get(name))
    if fields := re.fullmatch(r"SW_(\d\d?)_(\d\d?)_(\d\d?)", name):  # as pycute prints it
        return Swizzle(*map(int, fields.groups()))
    if name in ("None", "True", "False", "nan", "inf", "int"):
        raise LayoutError(f"{name} is not an integer")
    import sympy

    return sympy.Symbol(name)


def _integer(text: str) -> int:
    """Return the value of a literal of Python or C++, or of one of CuTe's static integers."""
    digits = text.lstrip("_").rstrip("uUlL")
    if len(digits) > _MAX_BITS // 3:
        raise LayoutError(f"integers may have at most {_MAX_BITS} bits")
    return int(_bounded(int(digits, 16 if "x" in digits.lower() else 10)))


def _apply(mark: str, left: Expr, right: Expr) -> object:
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
    if max(abs(value.numerator), value.denominator).bit_length() > _MAX_BITS:
        raise LayoutError(f"integers may have at most {_MAX_BITS} bits")
    return value.numerator if value.denominator == 1 else value


def _over_pointer(swizzle: object, pointer: str) -> Swizzle:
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
