"""Putting numbers, or other expressions, in place of the symbols of a layout."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import sympy
from sympy import Expr

from cute_py.arithmetic import DynamicInt, Int
from cute_py.errors import LayoutError
from cute_py.layout.integers import symbols
from cute_py.layout.integers.polynomials import bounds, symbol_bounds
from cute_py.layout.integers.queries import Immutable, as_integer, is_symbolic, known_multiple

T = TypeVar("T")
Pair = tuple[str | Expr, Int]
"""A symbol or its name, and its value."""

_USAGE = "Call it as subs(M=256), subs(M, 256), subs({M: 256}) or subs([(M, 256)])."


def substitute(layout: T, args: tuple[object, ...], by_name: dict[str, Int], at_once: bool) -> T:
    """Return what `layout.subs(*args, simultaneous=at_once, **by_name)` does."""
    pairs = [_pair(old, new) for old, new in (*_as_pairs(args), *by_name.items())]
    steps = [pairs] if at_once or not args else [[pair] for pair in pairs]
    result = layout
    try:
        for step in steps:
            result = _replace(result, step)
    except LayoutError as error:
        given = ", ".join(f"{old} = {new}" for old, new in pairs)
        raise LayoutError(
            f"cannot put {given} in {layout}: {error.problem}", error.advice
        ) from None
    return result


def _as_pairs(args: tuple[Any, ...]) -> list[Pair]:
    if len(args) != 1:
        pairs: list[Any] = [args] if args else []
    elif isinstance(args[0], (Mapping, sympy.Dict)):
        # As in SymPy, what has no order of its own goes by size and then by name.
        pairs = sorted(args[0].items(), key=lambda pair: (-_size(pair[0]), str(pair[0])))
    elif isinstance(args[0], (set, frozenset)):
        pairs = sorted(args[0], key=str)
    else:
        pairs = list(args[0]) if hasattr(args[0], "__iter__") else [args]
    if not all(isinstance(pair, (tuple, list, sympy.Tuple)) and len(pair) == 2 for pair in pairs):
        raise LayoutError(f"subs needs pairs of a symbol and its value, but got {args}", _USAGE)
    return pairs


def _size(old: object) -> int:
    return sympy.count_ops(old) if is_symbolic(old) else 0


def _pair(old: object, new: object) -> Pair:
    if not (isinstance(old, str) or (is_symbolic(old) and old.free_symbols)):
        raise LayoutError(f"subs replaces a symbol or its name, but got {old!r}", _USAGE)
    if isinstance(new, DynamicInt):
        raise LayoutError(
            f"the symbol {old} cannot take the run-time value {new}",
            "Build the layout from that value itself.",
        )
    return old, as_integer(new, f"the value of {old}")


def _replace(layout: T, pairs: list[Pair]) -> T:
    present = set(_symbols_in(layout))
    counted = set(_symbols_in(layout, offsets=False))
    values = {}
    for old, new in pairs:
        if isinstance(old, str) or (old.is_Symbol and old not in present):
            # By name, since a parsed layout's symbols lack the assumptions of the user's.
            matches = [symbol for symbol in present if symbol.name == str(old)]
        else:
            matches = [old] if old.free_symbols <= present else []
        for match in matches:
            _check(match, new, least=1 if match.free_symbols & counted else 0)
            values[match] = new
    return _map_symbolic(layout, lambda value: _evaluate(value, values)) if values else layout


def _symbols_in(value: object, offsets: bool = True) -> Iterator[Expr]:
    if isinstance(value, (tuple, Immutable)):
        parts = value if isinstance(value, tuple) else value._parts()
        if not offsets and hasattr(value, "offset"):
            parts = (parts[0], parts[2])
        for part in parts:
            yield from _symbols_in(part, offsets)
    elif is_symbolic(value):
        yield from value.free_symbols


def _map_symbolic(value: object, function: Callable[[Expr], Int]) -> Any:
    """Return `value` built again by its constructors, which check it, from new expressions."""
    if isinstance(value, tuple):
        return tuple([_map_symbolic(part, function) for part in value])
    if isinstance(value, Immutable):
        return type(value)(*_map_symbolic(value._parts(), function))
    return function(value) if is_symbolic(value) else value


def _check(old: Expr, new: Int, least: int) -> None:
    """Refuse a value that the algebra may have ruled out when it worked with `old`."""
    low, high = symbol_bounds(old, least) if old.is_Symbol else bounds(old, least)
    start, end = bounds(new)
    if start < low or end > high:
        limit = f"at least {low}" if start < low else f"at most {high}"
        advice = ""
        if old.is_Symbol and old.is_nonnegative is None and high == math.inf:
            advice = (
                f"Declare sympy.Symbol('{old}', nonnegative=True) if it may be 0, "
                f"and write a negative stride as -{old}."
            )
        doubt = "" if type(new) is int else f", which {new} is not known to be"
        raise LayoutError(f"{old} is taken to be {limit}{doubt}", advice)
    if old.is_even and not known_multiple(new, 2):
        raise LayoutError(f"{old} is even")
    if old.is_Symbol:
        for fact in ("odd", "prime", "composite", "zero"):
            declared = old.assumptions0.get(fact)
            if declared is not None and getattr(sympy.S(new), f"is_{fact}") is (not declared):
                raise LayoutError(f"{old} is {'' if declared else 'not '}{fact}")


def _evaluate(value: Expr, values: dict[Expr, Int]) -> Expr:
    compound = {old: new for old, new in values.items() if not old.is_Symbol}
    if compound:
        stand_ins = {old: sympy.Dummy() for old in compound}
        value = value.subs(stand_ins)
        values = values | {stand_ins[old]: new for old, new in compound.items()}
    return symbols.checked(_xreplace(value, values), f"{value}")


def _xreplace(value: Expr, values: dict[Expr, Int]) -> Expr:
    """Replace symbols, dividing as the algebra does: SymPy would leave `floor(m)` or `nan`."""
    if value.is_Atom:
        return sympy.S(values.get(value, value))
    if value.free_symbols.isdisjoint(values):
        return value
    if isinstance(value, (sympy.floor, sympy.ceiling)):
        a, b = (_xreplace(part, values) for part in value.args[0].as_numer_denom())
        return sympy.S(symbols.divide(a, b, up=isinstance(value, sympy.ceiling)))
    parts = [_xreplace(part, values) for part in value.args]
    if isinstance(value, sympy.Mod):
        return sympy.S(symbols.remainder(*parts))
    return value.func(*parts)
