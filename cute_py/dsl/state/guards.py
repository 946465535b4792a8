"""Guards: tests that Python state is unchanged, as source text for a plan's generated function."""

import functools
import keyword
import types
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from cute_py.dsl.state.trace_rules import ABSENT, is_value_class
from cute_py.dsl.values import PythonFloat, Value
from cute_py.layout import Immutable, key_of

Key = TypeVar("Key")
Operands = tuple[object, ...]


class Guard(NamedTuple):
    """An expression that is true while some state is unchanged. `{i}` stands for `operands[i]`."""

    template: str
    operands: Operands

    def holds(self) -> bool:
        """Return whether the state is unchanged. It has changed if it cannot be read any more."""
        try:
            return bool(_compiled(self.template, len(self.operands))(*self.operands))
        except Exception:
            return False


ALWAYS_FAILS = Guard("False", ())


@functools.lru_cache(1024)
def _compiled(template: str, count: int) -> types.FunctionType:
    names = [f"x{i}" for i in range(count)]
    source = f"lambda {', '.join(names)}: {template.format(*names)}"
    function: types.FunctionType = eval(compile(source, "<cute_py guard>", "eval"))
    return function


class Guards:
    """The guards of one trace."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)

    def hold(self) -> bool:
        return all(guard.holds() for guard in self._guards)

    def lines(self, constant: Callable[[object], str], otherwise: str) -> list[str]:
        """Return code that runs `otherwise` if a guard fails. `constant` names an object."""
        if not self._guards:
            return []
        test = " and ".join(x.template.format(*map(constant, x.operands)) for x in self._guards)
        return ["try:", f"    if not ({test}): {otherwise}", f"except Exception: {otherwise}"]


def is_same_leaf(a: object, b: object) -> bool:
    """Return whether two values are one object, or equal numbers, strings or layouts."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, PythonFloat) and isinstance(b, PythonFloat):
        return a.expr is b.expr and a.double is b.double
    if isinstance(a, Value) and isinstance(b, Value):
        return a.expr is b.expr
    if isinstance(a, int | float | str | bytes):
        return repr(a) == repr(b)
    return isinstance(a, Immutable) and key_of(a) == key_of(b)


def is_equivalent(a: object, b: object) -> bool:
    """Return whether a trace could not tell two values apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(is_equivalent, a, b))
    if isinstance(a, np.generic) and isinstance(b, np.generic):
        return a.tobytes() == b.tobytes() and a.dtype == b.dtype
    if isinstance(a, float | complex):
        return repr(a) == repr(b)  # 0.0 and -0.0 are equal, and NaNs are not
    if isinstance(a, types.MethodType | types.BuiltinMethodType) or is_value_class(type(a)):
        return bool(a == b)
    return is_same_leaf(a, b)


def value_guard(read: str, operands: Operands, value: object) -> Guard:
    """Return a guard that the expression `read`, a template, gives `value` again."""
    expected = f"{{{len(operands)}}}"
    if isinstance(value, types.MethodType):  # each read binds a new method object
        return Guard(f"{read} == {expected}", (*operands, value))
    compare = f"{{{len(operands) + 1}}}"
    template = f"((found := {read}) is {expected} or {compare}(found, {expected}))"
    return Guard(template, (*operands, value, is_equivalent))


def attribute_guard(owner: object, name: str, value: object) -> Guard:
    if value is ABSENT:
        return Guard("not hasattr({0}, {1})", (owner, name))
    if name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
        return value_guard(f"{{0}}.{name}", (owner,), value)
    return value_guard("getattr({0}, {1})", (owner, name), value)


def item_guard(owner: object, key: object, value: object) -> Guard:
    return value_guard("{0}[{1}]", (owner, key), value)


def entry_guard(mapping: Mapping[Key, object], key: Key) -> Guard:
    """Return a guard that a dict keeps its entry for `key`, or its lack of one."""
    value = mapping.get(key, ABSENT)
    if value is ABSENT:
        return Guard("{1} not in {0}", (mapping, key))
    return item_guard(mapping, key, value)


def cell_guard(cell: types.CellType) -> Guard:
    value = cell_contents(cell)
    if value is ABSENT:
        return Guard("{0}({1}) is {2}", (cell_contents, cell, ABSENT))
    return value_guard("{0}.cell_contents", (cell,), value)


def cell_contents(cell: types.CellType) -> object:
    """Return the value of a closure variable, which is ABSENT until it is bound."""
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def captured_values(function: types.FunctionType) -> list[object]:
    return list(map(cell_contents, function.__closure__ or ()))
