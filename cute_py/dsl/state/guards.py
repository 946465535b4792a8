"""Guards: tests that Python state is still as it was, as text that joins a call's code."""

from __future__ import annotations

import functools
import keyword
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cute_py.dsl.control.phi import same
from cute_py.dsl.state.trace_rules import is_value_class

ABSENT: Any = object()
"""Stands for an attribute, an item or a variable that does not exist."""


class Guard(NamedTuple):
    """An expression that is true while some state is unchanged. `{i}` stands for `operands[i]`."""

    template: str
    operands: tuple[Any, ...]

    def holds(self) -> bool:
        """Return whether the state is unchanged. It has changed if it cannot be read any more."""
        try:
            return bool(_function(self.template, len(self.operands))(*self.operands))
        except Exception:
            return False


@functools.lru_cache(1024)
def _function(template: str, count: int) -> Callable[..., Any]:
    names = [f"x{i}" for i in range(count)]
    source = f"lambda {', '.join(names)}: {template.format(*names)}"
    return eval(compile(source, "<cute_py guard>", "eval"))


class Guards:
    """All that one trace has read."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)

    def hold(self) -> bool:
        """Return whether the trace is still up to date."""
        return all(guard.holds() for guard in self._guards)

    def lines(self, constant: Callable[[Any], str], otherwise: str) -> list[str]:
        """Return code that runs `otherwise` unless they hold. `constant` names an object."""
        tests = (x.template.format(*map(constant, x.operands)) for x in self._guards)
        if not (test := " and ".join(tests)):
            return []
        return ["try:", f"    if not ({test}): {otherwise}", f"except Exception: {otherwise}"]


def alike(a: Any, b: Any) -> bool:
    """Return whether a trace could not tell two values apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    if isinstance(a, np.generic):
        return a.tobytes() == b.tobytes() and a.dtype == b.dtype
    if isinstance(a, float | complex):
        return repr(a) == repr(b)  # 0.0 and -0.0 are equal, and NaNs are not
    if isinstance(a, types.MethodType | types.BuiltinMethodType) or is_value_class(type(a)):
        return bool(a == b)
    return same(a, b)


def gives(read: str, operands: tuple[Any, ...], value: Any) -> Guard:
    """Return a guard that the expression `read`, a template, gives `value` again."""
    expected, compare = f"{{{len(operands)}}}", f"{{{len(operands) + 1}}}"
    if isinstance(value, types.MethodType):  # each read binds a new one
        return Guard(f"{read} == {expected}", (*operands, value))
    template = f"((found := {read}) is {expected} or {compare}(found, {expected}))"
    return Guard(template, (*operands, value, alike))


def attribute_guard(owner: Any, name: str, value: Any) -> Guard:
    """Return a guard that an attribute has `value`, or is ABSENT."""
    if value is ABSENT:
        return Guard("not hasattr({0}, {1})", (owner, name))
    if name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
        return gives(f"{{0}}.{name}", (owner,), value)
    return gives("getattr({0}, {1})", (owner, name), value)


def item_guard(mapping: Any, key: Any) -> Guard:
    """Return a guard that a dict keeps its entry for `key`, or its lack of one."""
    if (value := mapping.get(key, ABSENT)) is ABSENT:
        return Guard("{1} not in {0}", (mapping, key))
    return gives("{0}[{1}]", (mapping, key), value)


def cell_guard(cell: types.CellType) -> Guard:
    """Return a guard that a closure variable keeps its value."""
    if (value := cell_contents(cell)) is ABSENT:
        return Guard("{0}({1}) is {2}", (cell_contents, cell, ABSENT))
    return gives("{0}.cell_contents", (cell,), value)


def cell_contents(cell: types.CellType) -> Any:
    """Return the value of a closure variable, which is ABSENT until it is bound."""
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def failure_guard(read: Callable[..., Any], operands: tuple[Any, ...], kind: type) -> Guard:
    """Return a guard that `read(*operands)` raises an error of this `kind` again."""
    return Guard("{0}({1}, {2}) is {3}", (_failure, read, operands, kind))


def _failure(read: Callable[..., Any], operands: tuple[Any, ...]) -> type | None:
    try:
        read(*operands)
    except Exception as error:
        return type(error)
    return None
