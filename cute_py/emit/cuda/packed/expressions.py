"""Substitution in expressions, and the values that an index takes over a loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cute_py import ir


def operands_of(expr: ir.Expr, *names: str) -> tuple[ir.Expr, ...]:
    """Return the operands of `expr` if it is one of these operations, and otherwise none."""
    return expr.args if isinstance(expr, ir.Op) and expr.name in names else ()


def with_number(name: str, expr: ir.Expr, number: int) -> ir.Expr:
    return ir.build(name, expr, ir.Const(number, expr.dtype))


def rebuilt(expr: ir.Expr, args: Sequence[ir.Expr]) -> ir.Expr:
    """Return the operation of `expr` on other operands."""
    if not isinstance(expr, ir.Op) or tuple(args) == expr.args:
        return expr
    if expr.name == "assume":
        return ir.assume(args[0], expr.facts)
    return ir.build(expr.name, *args, dtype=expr.dtype)


def substitute(root: ir.Expr, values: dict[ir.Expr, ir.Expr]) -> ir.Expr:
    """Return `root` with `values` in the place of their keys. It adds the parts that it visits."""
    for expr in ir.subexpressions(root, set(values)):
        values[expr] = rebuilt(expr, [values[arg] for arg in expr.args])
    return values[root]


class Positions(NamedTuple):
    """An index in each iteration of a loop: `values`, plus terms known only at run time."""

    terms: dict[ir.Expr, int]
    values: np.ndarray

    @staticmethod
    def of(index: ir.Expr, loop: ir.ForEach) -> "Positions":
        iterations = np.arange(loop.count, dtype=loop.index.dtype.numpy)
        evaluate = ir.Evaluator({loop.index: iterations}.get)
        form = ir.Linear.of(index)
        terms = {}
        values = np.full(loop.count, form.constant, np.int64)
        for term, scale in form.terms.items():
            if (known := evaluate(term)) is None:
                terms[term] = scale
            else:
                values += scale * np.asarray(known, np.int64)
        return Positions(terms, values)

    def equals(self, other: "Positions") -> bool:
        return self.terms == other.terms and np.array_equal(self.values, other.values)


def are_equal(a: ir.Expr, b: ir.Expr, loop: ir.ForEach) -> bool:
    """Return whether two indices are certain to be equal in each iteration."""
    return Positions.of(a, loop).equals(Positions.of(b, loop))


def are_a_pair(low: ir.Expr, high: ir.Expr, loop: ir.ForEach) -> bool:
    """Return whether in each iteration `low` is even and `high` is the next index."""
    terms, values = Positions.of(low, loop)
    has_odd_term = any(term.facts.divisor * scale % 2 for term, scale in terms.items())
    is_even = not has_odd_term and not (values % 2).any()
    return is_even and Positions(terms, values + 1).equals(Positions.of(high, loop))
