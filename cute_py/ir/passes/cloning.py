"""Cloning statements, with other values in the place of some of their symbols."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from cute_py.ir.expr import Const, Expr, Op, Symbol, now, subexpressions
from cute_py.ir.simplify import build
from cute_py.ir.statements import Declare, For, ForEach, Fragment, Label, Labelled, Statement

T = TypeVar("T")


class Cloner:
    """Makes copies in which each key of `values` is replaced, and expressions simplified again.

    What a copied statement defines is new too, unless the copy `keeps_names`, and so is to take the
    original's place. A field that holds expressions has the method `substituted`.
    """

    def __init__(self, values: Mapping[Any, Any] | None = None, keeps_names: bool = False) -> None:
        self.values: dict[Any, Any] = dict(values or {})
        self._keeps_names = keeps_names
        self._seen: set[Expr] = set(self.values)

    def define(self, old: Expr, new: Expr) -> None:
        """Replace `old` from here on."""
        self.values[old] = new
        self._seen.add(old)

    def expr(self, root: Expr) -> Expr:
        """Return an expression with the replacements made."""
        values = self.values
        for expr in subexpressions(root, self._seen):
            if isinstance(expr, Op) and any(arg in values for arg in expr.args):
                values[expr] = _rebuilt(expr, [values.get(arg, arg) for arg in expr.args])
        result: Expr = values.get(root, root)
        return result

    def body(self, body: Iterable[Statement]) -> list[Statement]:
        """Return copies of statements."""
        return [self.statement(x) for x in body]

    def statement(self, statement: T) -> T:
        """Return a copy of a statement, with its bodies."""
        if isinstance(statement, Statement) and not self._keeps_names:
            self._rename(statement)
        clone = copy.copy(statement)
        for name, value in vars(statement).items():
            if name != "line":
                setattr(clone, name, self.part(value))
        return clone

    def part(self, value: Any) -> Any:
        """Return a copy of a statement's field."""
        if isinstance(value, Expr):
            return self.expr(value)
        if isinstance(value, Statement):
            return self.statement(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.part, value))
        if type(value) is dict:
            return {name: self.part(x) for name, x in value.items()}
        if isinstance(value, Fragment):
            return Fragment(self.part(value.registers), self.expr(value.start), value.offsets)
        if hasattr(type(value), "substituted"):
            return value.substituted(self.expr)
        is_named = dataclasses.is_dataclass(value) and type(value).__eq__ is object.__eq__
        return self.values.get(value, value) if is_named else value

    def _rename(self, statement: Statement) -> None:
        symbols = statement.results()
        if isinstance(statement, For | ForEach):
            symbols = [statement.index]
        for symbol in symbols:
            self.define(symbol, _fresh(symbol))
        if isinstance(statement, Labelled):
            self.values[statement.label] = Label(statement.label.name)
        elif isinstance(statement, Declare):
            self.values[statement.registers] = dataclasses.replace(statement.registers, birth=now())


def _fresh(symbol: Symbol) -> Symbol:
    clone = copy.copy(symbol)
    clone.birth = now()
    return clone


def _rebuilt(op: Op, args: list[Expr]) -> Expr:
    if op.name != "assume":
        rebuilt = build(op.name, *args, dtype=op.dtype)
        if isinstance(rebuilt, Op) and rebuilt.name == op.name:
            rebuilt.made = min(rebuilt.made, op.made)  # which tells where a division is safe
        return rebuilt
    (arg,) = args
    facts = op.facts.intersection(arg.facts)
    if isinstance(arg, Const) or facts == arg.facts:
        return arg
    # An infinite end says that an index never wraps round, which the type's end would not.
    is_index = op.facts.high > arg.facts.high == arg.dtype.max
    return Op("assume", (arg,), op.dtype, facts._replace(high=op.facts.high) if is_index else facts)
