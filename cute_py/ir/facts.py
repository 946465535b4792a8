"""What is known of integers: ranges and divisors through each operation, and sums of terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from cute_py.ir.expr import Const, Expr, Facts, Op
from cute_py.tensor import DType

_DEPTH_LIMIT = 24  # keeps the view of a long running sum cheap


def infer(name: str, args: tuple[Expr, ...], dtype: DType) -> tuple[Facts, bool]:
    """Return the facts of an operation's result, and whether it may wrap round."""
    operands = args[1:] if name == "select" else args
    return _infer(name, dtype, *[(arg.dtype, arg.facts) for arg in operands])


@functools.lru_cache(1 << 13)
def _infer(name: str, dtype: DType, *operands: tuple[DType, Facts]) -> tuple[Facts, bool]:
    whole_type = Facts.of_type(dtype)
    types, known = zip(*operands, strict=True)
    if not dtype.is_integer or not all(x.is_integer for x in types):
        from_bool = name == "cast" and dtype.is_integer and types[0].kind == "bool"
        return (Facts(0, 1) if from_bool else whole_type), False
    if name in ("popcount", "leading_zeros"):
        return Facts(0, types[0].bits), False
    rule = _RULES.get(name)
    facts = rule(*known) if rule else None
    if facts is None:
        return whole_type, name == "shl"
    is_index_type = dtype.kind == "int" and dtype.bits >= 32
    narrowed = name == "cast" and dtype.bits < types[0].bits
    if all(
        dtype.min <= end <= dtype.max or (math.isinf(end) and is_index_type and not narrowed)
        for end in (facts.low, facts.high)
    ):
        return facts, False
    # Wrapping round keeps the low bits, and with them the powers of two.
    power_of_two = min(facts.divisor & -facts.divisor, 1 << (dtype.bits - 1))
    return whole_type._replace(divisor=power_of_two or 1), True


def _times(a: float, b: float) -> float:
    return 0 if a == 0 or b == 0 else a * b  # infinity times zero is zero here


def _add(a: Facts, b: Facts) -> Facts:
    return Facts(a.low + b.low, a.high + b.high, math.gcd(a.divisor, b.divisor))


def _neg(a: Facts) -> Facts:
    return Facts(-a.high, -a.low, a.divisor)


def _mul(a: Facts, b: Facts) -> Facts:
    corners = [_times(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return Facts(min(corners), max(corners), a.divisor * b.divisor)


def _floordiv(a: Facts, b: Facts) -> Facts:
    if b.low < 0:
        largest = max(abs(a.low), abs(a.high))
        return Facts(-largest, largest)
    least = max(b.low, 1)  # dividing by zero is an error
    if b.low != b.high:
        return Facts(_quotient(min(a.low, 0), least), _quotient(max(a.high, 0), least))
    divisor = a.divisor // int(least) if a.divisor % least == 0 else 1
    return Facts(_quotient(a.low, least), _quotient(a.high, least), divisor)


def _quotient(end: float, divisor: float) -> float:
    return end if math.isinf(end) else end // divisor


def _mod(a: Facts, b: Facts) -> Facts | None:
    if b.low < 0:
        return None
    divisor = math.gcd(a.divisor, b.divisor) or 1
    high = max(b.high - divisor, 0)
    return Facts(0, min(high, a.high) if a.low >= 0 else high, divisor)


def _and(a: Facts, b: Facts) -> Facts | None:
    limits = [x.high for x in (a, b) if x.low >= 0]
    divisor = max(a.divisor & -a.divisor, b.divisor & -b.divisor)
    return Facts(0, min(limits), divisor) if limits else None


def _or(a: Facts, b: Facts) -> Facts | None:
    if a.low < 0 or b.low < 0:
        return None
    high = max(a.high, b.high)
    common = math.gcd(a.divisor, b.divisor)
    all_ones = high if math.isinf(high) else (1 << int(high).bit_length()) - 1
    return Facts(0, all_ones, common & -common)


def _power_of_two(amount: Facts) -> Facts | None:
    if amount.low < 0 or amount.high > 64:
        return None
    return Facts(1 << int(amount.low), 1 << int(amount.high), 1 << int(amount.low))


def _shift(scale: Callable[[Facts, Facts], Facts]) -> Callable[[Facts, Facts], Facts | None]:
    def rule(a: Facts, amount: Facts) -> Facts | None:
        factor = _power_of_two(amount)
        return None if factor is None else scale(a, factor)

    return rule


def _extreme(pick: Callable[[float, float], float]) -> Callable[[Facts, Facts], Facts]:
    return lambda a, b: Facts(pick(a.low, b.low), pick(a.high, b.high), a.union(b).divisor)


_RULES: dict[str, Callable[..., Facts | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "abs": lambda a: Facts(max(a.low, -a.high, 0), max(a.high, -a.low), a.divisor),
    "mul": _mul,
    "floordiv": _floordiv,
    "mod": _mod,
    "and": _and,
    "or": _or,
    "xor": _or,
    "shl": _shift(_mul),
    "shr": _shift(_floordiv),
    "min": _extreme(min),
    "max": _extreme(max),
    "select": Facts.union,
    "cast": lambda a: a,
}


@dataclass
class Linear:
    """`constant + sum(coefficient * term)`, exactly: sums that may wrap round are single terms."""

    terms: dict[Expr, int] = field(default_factory=dict)
    constant: int = 0

    @classmethod
    def of(cls, expr: Expr, minus: Expr | None = None) -> Linear:
        """Return the terms of `expr`, or of `expr - minus`."""
        form = cls()
        form._add(expr, 1, _DEPTH_LIMIT)
        if minus is not None:
            form._add(minus, -1, _DEPTH_LIMIT)
        form.terms = {term: scale for term, scale in form.terms.items() if scale}
        return form

    def _add(self, expr: Expr, scale: int, depth: int) -> None:
        if isinstance(expr, Const):
            self.constant += scale * expr.value
            return
        if isinstance(expr, Op) and not expr.wraps and depth > 0:
            first = expr.args[0]
            last = expr.args[-1]
            if expr.name in ("add", "sub"):
                # Sums grow on the left, so the right side gets less depth.
                self._add(first, scale, depth - 1)
                self._add(last, scale if expr.name == "add" else -scale, depth - 3)
                return
            if expr.name == "mul" and isinstance(last, Const):
                self._add(first, scale * last.value, depth - 1)
                return
            if expr.name == "floordiv" and isinstance(last, Const) and last.value > 0:
                exact = first.facts.divisor % last.value == 0
                if exact and scale % last.value == 0:
                    self._add(first, scale // last.value, depth - 1)
                    return
        self.terms[expr] = self.terms.get(expr, 0) + scale

    def substituted(self, term: Expr, value: Expr) -> Linear:
        """Return the sum with `value` in the place of one of its terms."""
        form = Linear(dict(self.terms), self.constant)
        form._add(value, form.terms.pop(term), _DEPTH_LIMIT)
        form.terms = {x: scale for x, scale in form.terms.items() if scale}
        return form

    def range(self) -> tuple[float, float]:
        """Return the least and the greatest value of the sum."""
        low: float = self.constant
        high: float = self.constant
        for term, scale in self.terms.items():
            ends = term.facts.low * scale, term.facts.high * scale
            low += min(ends)
            high += max(ends)
        return low, high

    def split(self, divisor: int) -> tuple[Linear, Linear]:
        """Return the part that `divisor` divides, and the rest."""
        remainder = self.constant % divisor
        multiples = Linear({}, self.constant - remainder)
        rest = Linear({}, remainder)
        for term, scale in self.terms.items():
            part = multiples if scale * term.facts.divisor % divisor == 0 else rest
            part.terms[term] = scale
        return multiples, rest


def difference_range(a: Expr, b: Expr) -> tuple[float, float]:
    """Return the least and the greatest value of `a - b`, computed without wrapping round."""
    low, high = Linear.of(a, minus=b).range()
    return max(low, a.facts.low - b.facts.high), min(high, a.facts.high - b.facts.low)


def is_at_most(a: Expr, b: Expr) -> bool:
    """Return whether `a <= b` is certain. Unlike a range, this knows that `max(x, y) >= x`."""
    return _is_never_negative(Linear.of(b, minus=a))


def _is_never_negative(form: Linear) -> bool:
    if form.range()[0] >= 0:
        return True
    return any(
        _is_never_negative(form.substituted(term, operand))
        for term, scale in form.terms.items()
        if scale > 0 and isinstance(term, Op) and term.name == "max"
        for operand in term.args
        if not isinstance(operand, Const)  # the term's range has that bound already
    )
