"""Integer expressions seen as sums of terms, so that like terms can cancel."""

from __future__ import annotations

from dataclasses import dataclass, field

from cute_py.ir.expr import Const, Expr, Op

_DEPTH_LIMIT = 24  # keeps the view of a long running sum cheap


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
