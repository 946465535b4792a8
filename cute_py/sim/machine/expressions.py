"""The evaluation of expressions, each no more often than its symbols change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from cute_py import ir


class Lifetime(IntEnum):
    """How long a value stays the same."""

    KERNEL = 0  # it depends only on constants and `ForEach` indices
    LAUNCH = 1  # it is the same for a thread of any block
    BLOCK = 2
    STATEMENT = 3


@dataclass(eq=False, repr=False)
class Values(dict[ir.Expr, Any]):
    """The values of expressions. Those that no statement changes are worked out on first use."""

    _lifetimes: dict[ir.Expr, Lifetime]
    _lifetime: Lifetime
    _outer: Values | None = None

    def nested(self) -> Values:
        """Return a table for the next shorter lifetime, which leaves the longer ones to this."""
        return Values(self._lifetimes, Lifetime(self._lifetime + 1), self)

    def __missing__(self, root: ir.Expr) -> Any:
        stack = [root]  # unrolled loops make chains too deep for recursion
        while stack:
            expr = stack[-1]
            if expr in self:
                stack.pop()
            elif self._outer is not None and self._lifetimes[expr] < self._lifetime:
                self[expr] = self._outer[expr]
            elif not isinstance(expr, ir.Const | ir.Op):
                raise KeyError(f"{getattr(expr, 'name', expr)} is used before it is defined")
            elif missing := [arg for arg in expr.args if arg not in self]:
                stack += missing
            else:
                self[expr] = ir.compute(expr, self)
        return self[root]


CompiledExpr: TypeAlias = Callable[[Values], np.ndarray]


class ExprCompiler:
    """Turns the expressions of one kernel into functions of a warp's values."""

    def __init__(self) -> None:
        self._lifetimes: dict[ir.Expr, Lifetime] = {}
        self._classified: set[ir.Expr] = set()
        self.constants = Values(self._lifetimes, Lifetime.KERNEL)
        self.in_scope: set[ir.Expr] = set()
        """What the `Let`s before the statement at hand have computed."""

    def vectorise(self, index: ir.Symbol, count: int) -> None:
        """Give a `ForEach` index all its values at once."""
        self._classified.add(index)
        self._lifetimes[index] = Lifetime.KERNEL
        self.constants[index] = np.arange(count, dtype=index.dtype.numpy)[:, None]

    def lifetime(self, root: ir.Expr) -> Lifetime:
        for expr in ir.subexpressions(root, self._classified):
            of_operands = (self._lifetimes[arg] for arg in expr.args)
            self._lifetimes[expr] = max(of_operands) if expr.args else _lifetime_of_leaf(expr)
        return self._lifetimes[root]

    def specials_used(self) -> dict[ir.Special, Lifetime]:
        return {x: lifetime for x, lifetime in self._lifetimes.items() if isinstance(x, ir.Special)}

    def evaluator(self, root: ir.Expr) -> CompiledExpr:
        """Return a function that computes `root`, and leaves it among the values."""
        self.lifetime(root)
        ops = self._to_be_computed(root)
        steps = [(op, ir.function_of(op.name, op.dtype), op.args) for op in ops]
        if not steps:
            return itemgetter(root)

        def evaluate(values: Values) -> Any:
            for op, function, args in steps:
                values[op] = result = function(*[values[arg] for arg in args])
            return result

        return evaluate

    def _to_be_computed(self, root: ir.Expr) -> list[ir.Op]:
        """Return the parts of `root` that are not at hand, operands first."""
        order: list[ir.Op] = []
        seen: set[ir.Expr] = set()
        stack = [(root, False)]
        while stack:
            expr, expanded = stack.pop()
            if not isinstance(expr, ir.Op) or expr in self.in_scope:
                continue
            if expanded:
                order.append(expr)
            elif expr not in seen and self._lifetimes[expr] is Lifetime.STATEMENT:
                seen.add(expr)
                stack += [(expr, True), *((arg, False) for arg in expr.args)]
        return order


def _lifetime_of_leaf(leaf: ir.Expr) -> Lifetime:
    if isinstance(leaf, ir.Const):
        return Lifetime.KERNEL
    is_thread_index = isinstance(leaf, ir.Special) and leaf.name.startswith("tid")
    if isinstance(leaf, ir.Parameter) or is_thread_index:
        return Lifetime.LAUNCH
    return Lifetime.BLOCK if isinstance(leaf, ir.Input) else Lifetime.STATEMENT
