"""The value of an expression, in NumPy, given those of its symbols."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from cute_py.ir.expr import Const, Expr, Op, Symbol, subexpressions
from cute_py.ir.semantics import function_of

Numbers: TypeAlias = np.generic | np.ndarray[Any, Any]
"""A NumPy scalar, or an array of many values of one expression."""

_function_of = functools.cache(function_of)


def compute(expr: Const | Op, values: Mapping[Expr, Numbers]) -> Numbers:
    """Return a constant, or the result of one operation whose operands are among `values`."""
    if isinstance(expr, Const):
        return expr.dtype.numpy.type(expr.value)
    return _function_of(expr.name, expr.dtype)(*[values[arg] for arg in expr.args])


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
                value = self._value(expr)
                if value is not None:
                    self._values[expr] = value
        return self._values.get(root)

    def _value(self, expr: Expr) -> Numbers | None:
        if isinstance(expr, Symbol):
            return self._lookup(expr)
        assert isinstance(expr, Const | Op)
        is_known = all(arg in self._values for arg in expr.args)
        return compute(expr, self._values) if is_known else None
