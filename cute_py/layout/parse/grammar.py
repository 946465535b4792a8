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
from collections.abc import Callable, Iterable
from typing import TypeVar

from cute_py.errors import LayoutError
from cute_py.layout.algebra.compose import composition
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.integers.queries import is_static, is_symbolic
from cute_py.layout.layout import Layout
from cute_py.layout.parse import names
from cute_py.layout.parse.tokens import Token, Tokens
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import MAX_DEPTH

T = TypeVar("T")

_CLOSERS = {"(": ")", "[": "]", "<": ">"}
_MAX_BRACKETS = 2 * MAX_DEPTH  # calls and formulas add to the nesting of the tuples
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
            outer = self.build(token, names.over_pointer, outer, token.text)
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
            value = self.build(mark, names.apply, mark.kind, value, operand())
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
            value = self.build(mark, names.apply, "**", value, self.atom())
        return value if sign == 1 else self.build(first, names.apply, "*", value, -1)

    def atom(self) -> object:
        token = self.tokens.peek()
        if token.kind == "float":
            raise self.tokens.error(f"extents and strides are integers, unlike {token.text}", token)
        if token.text == "?":
            advice = "Put its value or a name such as M in its place."
            raise self.tokens.error("? stands for a number that is not known", token, advice)
        if self.tokens.take("number"):
            return self.build(token, names.integer, token.text)
        if self.tokens.take("(", "["):
            return tuple(self.entries(token, None))
        name = self.tokens.expect("name", "an integer or a tuple").text
        short = name.replace("::", ".").rpartition(".")[2]
        if opening := self.tokens.take("(", "<"):
            return self.call(token, short, opening)
        if short != name and short not in names.CONSTANTS:
            raise self.tokens.error(f"{name} is not an integer", token)
        return self.build(token, names.named, short, self.symbols)

    def call(self, token: Token, name: str, opening: Token) -> object:
        function = names.CALLS.get(name)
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
