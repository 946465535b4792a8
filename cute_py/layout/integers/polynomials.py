"""What is certain about a SymPy expression of integers, read from its form as a polynomial.

SymPy's own assumptions know nothing of a bare symbol and take milliseconds to ask. Here the
unknowns of a polynomial are symbols and whatever else does not expand, such as `floor` and `Mod`.
"""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import cast

import sympy
from sympy import Expr

from cute_py import versions
from cute_py.errors import LayoutError

versions.require(sympy)

Monomial = frozenset[tuple[Expr, int]]  # each unknown with its power
Polynomial = dict[Monomial, Fraction]
Interval = tuple[float, float]  # exact ints or Fractions, or else infinite

# A product that would expand to more terms stays one unknown, which only loses knowledge.
_MAX_TERMS = 256
_MAX_POWER = 8

memoised = functools.lru_cache(4096, typed=True)


@memoised
def polynomial(value: Expr) -> Polynomial:
    """Return the terms of an int or an expression. The result is shared: do not change it."""
    if type(value) is int or value.is_Rational:
        return {frozenset(): Fraction(value.numerator, value.denominator)} if value else {}
    if value.is_Add:
        return _sum(term for part in value.args for term in polynomial(part).items())
    expanded = None
    if value.is_Mul:
        expanded = _product(list(map(polynomial, value.args)))
    elif value.is_Pow and value.exp.is_Integer and 0 < value.exp <= _MAX_POWER:
        expanded = _product([polynomial(value.base)] * int(value.exp))
    elif isinstance(value, (sympy.floor, sympy.ceiling)):
        expanded = _rounded(value)
    elif isinstance(value, sympy.Mod):
        expanded = _remainder(*(expression(polynomial(part)) for part in value.args))
    return _unknown(value) if expanded is None else expanded


def expression(terms: Polynomial) -> Expr:
    """Return the expression that has these terms."""
    products = [
        sympy.Mul(sympy.Rational(factor), *[unknown**power for unknown, power in monomial])
        for monomial, factor in terms.items()
    ]
    return sympy.Add(*products)


def _unknown(value: Expr) -> Polynomial:
    return {frozenset([(value, 1)]): Fraction(1)}


def _sum(terms: Iterable[tuple[Monomial, Fraction]]) -> Polynomial:
    total: Polynomial = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    return {monomial: factor for monomial, factor in total.items() if factor}


def _product(factors: list[Polynomial]) -> Polynomial | None:
    result = polynomial(1)
    for terms in factors:
        if len(result) * len(terms) > _MAX_TERMS:
            return None
        result = _sum((_joined(a, b), x * y) for a, x in result.items() for b, y in terms.items())
    return result


def _joined(a: Monomial, b: Monomial) -> Monomial:
    powers = dict(a)
    for unknown, power in b:
        powers[unknown] = powers.get(unknown, 0) + power
    return frozenset(powers.items())


def floor_operands(rounded: Expr) -> tuple[Expr, Expr, int]:
    """Return `a`, `b` and a sign such that a `floor` or `ceiling` is `sign * (a // b)`."""
    a, b = rounded.args[0].as_numer_denom()
    if isinstance(rounded, sympy.floor):
        return a, b, 1
    return (a + b - 1, b, 1) if bounds(b)[0] >= 0 else (-a, b, -1)


def _rounded(value: Expr) -> Polynomial:
    """Give `ceiling(M/4)`, `(M + 3)//4` and `(M - 1)//4 + 1` the same terms."""
    a, b, sign = floor_operands(value)
    a, b = expression(polynomial(a)), expression(polynomial(b))
    whole, rest = divide_terms(a, b)
    if b.is_Integer:
        constant = rest.as_coeff_Add()[0]
        whole += constant // b
        rest += constant % b - constant
    part = sympy.floor(rest / b)
    terms = _unknown(part) if isinstance(part, sympy.floor) else polynomial(part)
    return _sum((m, sign * x) for m, x in (*polynomial(whole).items(), *terms.items()))


def _remainder(a: Expr, b: Expr) -> Polynomial:
    """Give one form to remainders whose operands differ by multiples of `b`."""
    rest = divide_terms(a, b)[1]
    if b.is_Integer:
        terms = polynomial(rest).items()
        rest = expression(_sum((m, x % int(b) if x.denominator == 1 else x) for m, x in terms))
    if rest == 0 or (rest.is_Integer and b.is_Integer):
        return polynomial(rest)
    return _unknown(sympy.Mod(rest, b, evaluate=False))


@memoised
def known_divisor(value: Expr) -> int | None:
    """Return a number that divides `value`, or None if it is not certainly an integer."""
    if value.is_Integer:
        return abs(int(value))
    if value.is_Symbol:
        if value.is_integer is False:
            return None
        return 2 if value.is_even else 1
    if isinstance(value, (sympy.floor, sympy.ceiling)):
        return None if None in map(known_divisor, value.args[0].as_numer_denom()) else 1
    scale, parts = value.as_coeff_mul() if value.is_Mul else (sympy.S.One, value.args)
    divisors = [x for x in map(known_divisor, parts) if x is not None]
    if len(divisors) < len(parts):
        return None
    if value.is_Mul:
        multiple = scale * math.prod(divisors)
        return abs(int(multiple)) if multiple.is_Integer else None
    if value.is_Pow:
        least = bounds(value.exp)[0]
        return divisors[0] ** min(least, 64) if least >= 0 else None
    if isinstance(value, (sympy.Add, sympy.Mod, sympy.Max, sympy.Min)):
        return math.gcd(*divisors)
    return None


@memoised
def exact_quotient(a: Expr, b: Expr) -> Expr:
    """Return the integer expression `q` with `a == q * b` for all values, or None."""
    a, b = map(sympy.S, (a, b))
    if b == 0:
        return None if polynomial(a) else b
    ratio = a / b
    if known_divisor(ratio) is not None:
        return ratio
    if not (a.has(sympy.Add, sympy.Function) or b.has(sympy.Add, sympy.Function)):
        return None
    top, bottom = polynomial(a), polynomial(b)
    if not top or not bottom:
        return None if top else sympy.S.Zero
    if len(bottom) == 1:
        divisor = expression(bottom)
        ratio = sympy.Add(*[term / divisor for term in sympy.Add.make_args(expression(top))])
    elif len(top) > 1 and _unknowns(bottom) <= _unknowns(top):
        names = {unknown: sympy.Dummy() for unknown in _unknowns(top)}
        a, b = expression(top).xreplace(names), expression(bottom).xreplace(names)
        ratio, rest = sympy.div(a, b, *names.values(), domain=sympy.QQ)
        if rest != 0:
            return None
        ratio = ratio.xreplace({name: unknown for unknown, name in names.items()})
    return None if known_divisor(ratio) is None else ratio


def _unknowns(terms: Polynomial) -> set[Expr]:
    return {unknown for monomial in terms for unknown, _ in monomial}


def divide_terms(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return `q` and `rest` with `a == q * b + rest`: the terms that `b` divides go into `q`."""
    if b == 0:
        raise LayoutError(f"cannot divide {a} by 0")
    whole = exact_quotient(a, b)
    if whole is not None:
        return whole, sympy.S.Zero
    quotients = [(term, exact_quotient(term, b)) for term in sympy.Add.make_args(sympy.S(a))]
    rest = sympy.Add(*[term for term, part in quotients if part is None])
    return sympy.Add(*[part for _, part in quotients if part is not None]), rest


def symbol_bounds(symbol: Expr, least: int = 1) -> Interval:
    """Return the range of a symbol. One that was declared without a sign starts at `least`."""
    if symbol.is_positive is False:
        return -math.inf, -1 if symbol.is_negative else 0
    if symbol.is_positive:
        return 1, math.inf
    return 0 if symbol.is_nonnegative else least, math.inf


@memoised
def bounds(value: Expr, least: int = 1) -> Interval:
    """Return the least and greatest value of an integer expression, with `symbol_bounds`."""
    terms = polynomial(value)
    ranges = {unknown: _unknown_bounds(unknown, least) for unknown in _unknowns(terms)}
    low, high = _interval(terms, ranges)
    if (low, high) == (-math.inf, math.inf):
        # Counting each unknown from its least value lets terms cancel, as in `M*N - M`.
        starts = {x: 0 if start == -math.inf else start for x, (start, _) in ranges.items()}
        shifted = []
        for monomial, factor in terms.items():
            factors = [polynomial(x + starts[x]) for x, power in monomial for _ in range(power)]
            product = _product(factors)
            if product is None:
                return low, high
            shifted += [(key, factor * scale) for key, scale in product.items()]
        ranges = {x: (a - starts[x], b - starts[x]) for x, (a, b) in ranges.items()}
        total = _sum(shifted)
        if _unknowns(total) <= ranges.keys():
            low, high = _interval(total, ranges)
    return low if low == -math.inf else math.ceil(low), high if high == math.inf else high // 1


def _interval(terms: Polynomial, ranges: dict[Expr, Interval]) -> Interval:
    low: float = 0
    high: float = 0
    for monomial, factor in terms.items():
        factors = [ranges[unknown] for unknown, power in monomial for _ in range(power)]
        start, end = functools.reduce(_range_product, factors, cast(Interval, (factor, factor)))
        low += start
        high += end
    return low, high


def _range_product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _unknown_bounds(value: Expr, least: int) -> Interval:
    if value.is_Symbol:
        return symbol_bounds(value, least)
    if isinstance(value, sympy.floor):
        a, b = value.args[0].as_numer_denom()
        if b.is_Integer:
            low, high = (x if abs(x) == math.inf else x // int(b) for x in bounds(a, least))
            return low, high
        if bounds(a, least)[0] >= 0 and bounds(b, least)[0] >= 0:
            return 0, bounds(a, least)[1]
        return -math.inf, math.inf
    parts = [bounds(part, least) for part in value.args]
    if value.is_Mul:
        return functools.reduce(_range_product, parts)
    if isinstance(value, (sympy.Max, sympy.Min)):
        pick = max if isinstance(value, sympy.Max) else min
        return pick(low for low, _ in parts), pick(high for _, high in parts)
    if isinstance(value, sympy.Mod) and parts[1][0] >= 0:
        return 0, parts[1][1] - 1
    if value.is_Pow and parts[0][0] >= 0 and parts[1][0] >= 0:
        return parts[0][0] and parts[0][0] ** min(parts[1][0], 64), math.inf
    return -math.inf, math.inf
