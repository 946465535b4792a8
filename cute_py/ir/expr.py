"""Expressions: immutable, free of side effects, and shared wherever they are equal.

An expression has no place in the program. It is valid wherever its symbols are, and a pass decides
where the shared ones are computed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cute_py.tensor import DType


class Facts(NamedTuple):
    """What is known of an integer.

    An infinite end marks an extent or an index: it has no known limit, yet it fits its type,
    because the index type was chosen to hold it. Other integers may wrap round.
    """

    low: float = -math.inf
    high: float = math.inf
    divisor: int = 1

    @staticmethod
    def of_type(dtype: DType) -> Facts:
        """Return the facts that hold for any value of `dtype`."""
        return Facts(dtype.min, dtype.max) if dtype.is_integer else Facts()

    def union(self, other: Facts) -> Facts:
        """Return the facts that hold for both."""
        divisor = math.gcd(self.divisor, other.divisor)
        return Facts(min(self.low, other.low), max(self.high, other.high), divisor)

    def intersection(self, other: Facts) -> Facts:
        """Return the facts of a value for which both hold."""
        divisor = math.lcm(self.divisor, other.divisor)
        return Facts(max(self.low, other.low), min(self.high, other.high), divisor)


class Expr:
    """A typed scalar. Equal expressions are the same object, so they compare by identity."""

    __slots__ = ("__weakref__", "birth", "dtype", "facts")

    dtype: DType
    facts: Facts
    birth: int
    """When its newest symbol was made, on the clock of `now`."""

    args: tuple[Expr, ...] = ()


_clock = itertools.count(1)
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def now() -> int:
    """Return a time later than the birth of every expression so far."""
    return next(_clock)


class Const(Expr):
    """A number that `dtype` holds exactly."""

    __slots__ = ("value",)
    value: Any

    def __new__(cls, value: Any, dtype: DType) -> Const:
        value = math.nan if value != value else value  # whatever its sign
        key = (dtype, repr(value))  # `repr` tells 0.0 from -0.0 and makes NaN equal to itself
        self = _interned.get(key)
        if self is None:
            self = _interned[key] = super().__new__(cls)
            self.value, self.dtype, self.birth = value, dtype, 0
            self.facts = Facts(value, value, abs(value)) if dtype.is_integer else Facts()
        return self


class Op(Expr):
    """An operation of `semantics.OPERATIONS`. Build one with `simplify.build`."""

    __slots__ = ("args", "made", "name", "wraps")
    name: str
    made: int
    """When it was first built, on the clock of `now`."""
    wraps: bool
    """Whether the exact result may lie outside the type."""

    def __new__(
        cls, name: str, args: tuple[Expr, ...], dtype: DType, facts: Facts, wraps: bool = False
    ) -> Op:
        key = (name, dtype, facts, *map(id, args))  # the entry keeps `args` alive, hence their ids
        self = _interned.get(key)
        if self is None:
            self = _interned[key] = super().__new__(cls)
            self.name, self.args, self.dtype = name, args, dtype
            self.facts, self.wraps, self.made = facts, wraps, now()
            self.birth = max(arg.birth for arg in args)
        return self


class Symbol(Expr):
    """A value that a statement defines: a read, an instruction's result or a loop's index."""

    __slots__ = ("name",)

    def __init__(self, name: str, dtype: DType, facts: Facts | None = None) -> None:
        self.name, self.dtype, self.birth = name, dtype, now()
        self.facts = Facts.of_type(dtype) if facts is None else facts


class Input(Symbol):
    """A value that a thread has from the start and that never changes."""

    __slots__ = ()

    def __init__(self, name: str, dtype: DType, facts: Facts | None = None) -> None:
        super().__init__(name, dtype, facts)
        self.birth = 0


class Parameter(Input):
    """A scalar argument."""

    __slots__ = ()


class Special(Input):
    """A special register, by its PTX name: `tid.x`, `ctaid.y`, `nctaid.z`, `cluster_ctarank`."""

    __slots__ = ()


def subexpressions(root: Expr, seen: set[Expr]) -> Iterator[Expr]:
    """Yield the parts of `root` that are not in `seen`, operands first, and add them to it."""
    stack = [(root, False)]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))
