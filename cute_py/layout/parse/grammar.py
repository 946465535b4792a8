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
from typing import Any

from cute_py.errors import LayoutError
from cute_py.layout.algebra.compose import composition
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.integers.queries import is_static, is_symbolic
from cute_py.layout.layout import Layout
from cute_py.layout.parse import names
from cute_py.layout.parse.tokens import Token, Tokens
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import MAX_DEPTH

_CLOSERS = {"(": ")", "[": "]", "<": ">"}
_MAX_BRACKETS = 2 * MAX_DEPTH  # calls and formulas add to the nesting of the tuples
_FUNCTIONS = (Layout, ComposedLayout, Swizzle)


def parse_layout(text: str, symbols: Iterable[Any] = ()) -> Layout | ComposedLayout:
    """Return the layout that `text` spells, with the names of `symbols` standing for them."""
    return _Parser(Tokens(text), {str(symbol): symbol for symbol in symbols}).whole()


class _Parser:
    def __init__(self, tokens: Tokens, symbols: dict[str, Any]) -> None:
        self.tokens, self.symbols = tokens, symbols
        self.brackets = 0

    def whole(self) -> Layout | ComposedLayout:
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
        return self.made(first, Layout, result)

    def composed_with_next(self, outer: Any) -> Any:
        token = self.tokens.peek()
        offset: Any = 0
        if self.tokens.take("pointer"):
            outer = self.made(token, names.over_pointer, outer, token.text)
        elif isinstance(offset := self.part(), _FUNCTIONS):
            return self.made(token, composition, outer, offset)
        self.tokens.expect("compose", "':' and a stride, or 'o' and a layout")
        return self.made(token, ComposedLayout, outer, offset, self.part())

    def part(self) -> Any:
        shape = self.sum()
        colon = self.tokens.take(":")
        return self.made(colon, Layout, shape, self.sum()) if colon else shape

    def sum(self) -> Any:
        return self.operations(self.product, "+", "-")

    def product(self) -> Any:
        return self.operations(self.unary, "*", "/", "//", "%", "@")

    def operations(self, operand: Callable[[], Any], *marks: str) -> Any:
        value = operand()
        while self.tokens.peek().kind == "//" and self.starts_comment(value):
            self.tokens.skip_line()
        while mark := self.tokens.take(*marks):
            value = self.made(mark, names.apply, mark.kind, value, operand())
        return value

    def starts_comment(self, left: Any) -> bool:
        """Return whether the `//` after `left` is C++'s comment rather than Python's division."""
        if isinstance(left, _FUNCTIONS) or (type(left) is tuple and len(left) != 1):
            return True
        if not self.brackets and self.tokens.peek(1).kind == "name" and is_static(left):
            advice = "Remove the comment, or write the quotient as floor(a/b)."
            raise self.tokens.error(
                "this may divide or start a comment", self.tokens.peek(), advice
            )
        return False

    def unary(self) -> Any:
        first, sign = self.tokens.peek(), 1
        while mark := self.tokens.take("-", "+"):
            sign *= -1 if mark.kind == "-" else 1
        value = self.atom()
        if mark := self.tokens.take("**"):
            value = self.made(mark, names.apply, "**", value, self.atom())
        return value if sign == 1 else self.made(first, names.apply, "*", value, -1)

    def atom(self) -> Any:
        token = self.tokens.peek()
        if token.kind == "float":
            raise self.tokens.error(f"extents and strides are integers, unlike {token.text}", token)
        if token.text == "?":
            advice = "Put its value or a name such as M in its place."
            raise self.tokens.error("? stands for a number that is not known", token, advice)
        if self.tokens.take("number"):
            return self.made(token, names.integer, token.text)
        if self.tokens.take("(", "["):
            return tuple(self.entries(token, None))
        name = self.tokens.expect("name", "an integer or a tuple").text
        short = name.replace("::", ".").rpartition(".")[2]
        if opening := self.tokens.take("(", "<"):
            return self.call(token, short, opening)
        if short != name and short not in names.CONSTANTS:
            raise self.tokens.error(f"{name} is not an integer", token)
        return self.made(token, names.named, short, self.symbols)

    def call(self, token: Token, name: str, opening: Token) -> Any:
        function = names.CALLS.get(name)
        if function is None:
            raise self.tokens.error(f"{token.text} is no part of a layout's notation", token)
        keywords: dict[str, Any] = {}
        arguments = self.entries(opening, keywords)
        try:
            bound = inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise self.tokens.error(f"{name}: {error}", token) from None
        return self.made(token, function, *bound.args)

    def entries(self, opening: Token, keywords: dict[str, Any] | None) -> list[Any]:
        """Read up to the bracket that closes `opening`. Named entries go into `keywords`."""
        self.brackets += 1
        if self.brackets > _MAX_BRACKETS:
            raise self.tokens.error(f"tuples may be nested at most {MAX_DEPTH} deep", opening)
        closer, entries = _CLOSERS[opening.kind], []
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

    def made(self, token: Token, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, with a refusal pointed at `token`."""
        try:
            return function(*arguments)
        except LayoutError as error:
            raise self.tokens.error(error.problem, token, error.advice) from None
        except (TypeError, ValueError, ArithmeticError) as error:  # from operators and SymPy
            raise self.tokens.error(str(error), token) from None
