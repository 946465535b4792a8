"""SymPy expressions as integers: which ones count, how they divide, and how they are written.

This module imports SymPy, so `integers` loads it only once it meets an expression.
"""

from collections.abc import Hashable

import sympy
from sympy import Expr
from sympy.printing.str import StrPrinter

from cute_py.errors import LayoutError
from cute_py.layout.integers.polynomials import (
    bounds as bounds,
    divide_terms as divide_terms,
    exact_quotient as exact_quotient,
    floor_operands,
    known_divisor,
    polynomial,
)


def plain(value: Expr) -> Expr:
    """Return an integer expression as a Python int if it is a number, else as it is."""
    if type(value) is int or value.is_Symbol:
        return value
    terms = polynomial(value)
    return value if any(terms) else int(sum(terms.values()))


def checked(value: Expr, role: str) -> Expr:
    """Return `plain(value)`, and refuse an expression that may not be an integer."""
    if known_divisor(value) is not None:
        return plain(value)
    if not value.free_symbols or value.is_integer is False:
        raise LayoutError(f"{role} must be an integer, but got {value}")
    raise LayoutError(
        f"{role} must be an integer, but {value} is not known to be one",
        "Build it from integers with + - * // % ** Max Min. For a quotient use a // b or "
        "ceil_div(a, b); if it is exact, write the dividend as a product, such as M = 128*m.",
    )


def key(value: Expr) -> Hashable:
    """Return what is equal for expressions that expand to the same terms."""
    return frozenset(polynomial(value).items())


def tidy(value: Expr) -> Expr:
    """Return `value` multiplied out, if that is shorter."""
    if len(polynomial(value)) > len(sympy.Add.make_args(value)) or value.has(sympy.Mod):
        return value
    return min(value, sympy.expand_mul(value), key=sympy.count_ops)


def divide(a: Expr, b: Expr, *, up: bool = False) -> Expr:
    """Return `a / b` rounded down or up, with whatever divides exactly outside the rounding."""
    whole, rest = divide_terms(a, b)
    rounding = sympy.ceiling if up else sympy.floor
    if isinstance(rest, rounding) and bounds(b, 0)[0] >= 0:
        rest = rest.args[0]  # rounding twice in one direction is rounding once
    ratio = rest / b
    top, bottom = ratio.as_numer_denom()
    if top.is_Integer and top > 0 and bounds(bottom, 0)[0] >= 0:
        least = known_divisor(bottom) or 1
        if top < least + up:
            return plain(whole + int(up))
    return plain(whole + (top if bottom == 1 else rounding(ratio)))


def remainder(a: Expr, b: Expr) -> Expr:
    """Return `a % b`."""
    rest = divide_terms(a, b)[1]
    if rest.has(sympy.Mod):  # SymPy miscalculates some remainders of remainders
        return plain(rest - b * divide(rest, b))
    return plain(sympy.Mod(rest, b))


def swizzle(value: Expr, period: int, source: int, target: int, count: int) -> Expr:
    """Return `value` with its `count` bits from `source` up XORed into those from `target` up."""
    periods, rest = divide_terms(value, period)
    result = rest
    for bit in range(count):
        flip, old = (remainder(divide(rest, 1 << (at + bit)), 2) for at in (source, target))
        result += sympy.Mul(1 << (target + bit), flip, 1 - 2 * old)
    return plain(periods * period + result)


def at_most_one(value: Expr) -> Expr:
    """Return 0 where an extent is 0, and 1 elsewhere."""
    return 1 if bounds(value)[0] >= 1 else sympy.Min(1, value)


def how_to_state_multiple(a: Expr, b: Expr) -> str:
    """Return the sentence that tells how to make `a` a known multiple of `b`."""
    a, b = map(sympy.S, (a, b))
    if not a.free_symbols:
        return f"SymPy cannot state that, so give {_names(b)} a number first, with subs."
    top, bottom = (a / b).as_numer_denom()
    for symbol in sorted(top.free_symbols - bottom.free_symbols, key=str):
        multiple = bottom * _new_symbol(symbol.name.lower(), a, b)
        if exact_quotient(a.xreplace({symbol: multiple}), b) is not None:
            return (
                f"To state that, write {symbol} as {multiple} with a new SymPy symbol, "
                f"or use .subs({symbol}, {multiple})."
            )
    return f"To state that, write {b * _new_symbol('k', a, b)} in place of {a}."


def how_to_state_less(a: Expr, b: Expr) -> str:
    """Return the sentence that tells how to make `a` known to be less than `b`."""
    a, b = map(sympy.S, (a, b))
    if not b.free_symbols:
        return f"SymPy cannot state an upper limit, so give {_names(a)} a number first, with subs."
    gap = _new_symbol("pad", a, b)
    return f"If {b} is greater than {a}, write it as {a + gap} with a new SymPy symbol."


def _names(value: Expr) -> str:
    return " and ".join(sorted(map(str, value.free_symbols)))


def _new_symbol(name: str, *others: Expr) -> Expr:
    taken = {symbol.name for value in others for symbol in value.free_symbols}
    while name in taken:
        name += "1"
    return sympy.Symbol(name)


class _SourcePrinter(StrPrinter):  # type: ignore[misc]
    """Writes `//` and `%`, which need no names from SymPy and never pass through a float."""

    def _print_floor(self, value: Expr) -> str:
        a, b, sign = floor_operands(value)
        text = self._operation(a, "//", b)
        return text if sign > 0 else f"(-{text})"

    _print_ceiling = _print_floor

    def _print_Mod(self, value: Expr) -> str:
        return self._operation(value.args[0], "%", value.args[1])

    def _operation(self, a: Expr, operator: str, b: Expr) -> str:
        left, right = (
            self._print(x) if x.is_Atom or x.is_Function else f"({self._print(x)})" for x in (a, b)
        )
        text = f"{left}{operator}{right}"
        return text if self._print_level == 1 else f"({text})"


def source(value: Expr) -> str:
    """Return Python that evaluates to `value`, given its symbols."""
    return str(_SourcePrinter().doprint(value))
