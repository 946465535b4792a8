"""Basis strides, with which a layout yields coordinates in place of offsets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import zip_longest
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.integers.queries import (
    Immutable,
    as_integer,
    equal,
    is_integer,
    is_symbolic,
    is_zero,
    key_of,
    plus,
    source_of,
    times,
)
from cute_py.layout.tuples import IntTuple, transform_leaf, wrap


class _Vector(Immutable):
    """The addition that `Basis` and `CoordVector` share."""

    __slots__ = ()
    __array_ufunc__ = None  # `array * vector` is one vector of arrays, not an array of vectors
    entries: tuple[IntTuple, ...]
    """The plain nested tuple, as far as its last mentioned entry."""

    def __add__(self, other: object) -> _Vector:
        if isinstance(other, _Vector):
            return CoordVector(_add(self.entries, other.entries))
        if is_zero(other):
            return self
        if isinstance(other, tuple):
            return CoordVector(_add(self.entries, other))
        raise LayoutError(f"cannot add the offset {other} to the coordinate {self.entries}")

    __radd__ = __add__


class Basis(_Vector):
    """The stride that steps entry `path` of a coordinate by `scale`. `E` makes one."""

    __slots__ = ("path", "scale")
    scale: Int
    path: tuple[int, ...]

    def __init__(self, scale: Int, path: tuple[int, ...]) -> None:
        if type(scale) is not int and is_integer(scale):
            scale = as_integer(scale, "the scale of a basis stride")
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "path", path)

    def _parts(self) -> tuple[IntTuple, ...]:
        return self.scale, self.path

    @property
    def entries(self) -> tuple[IntTuple, ...]:  # type: ignore[override]
        nested: IntTuple = self.scale
        for index in reversed(self.path):
            nested = (0,) * index + (nested,)
        return wrap(nested)

    def __mul__(self, factor: Int) -> Basis:
        return Basis(times(self.scale, factor), self.path) if _is_scalar(factor) else NotImplemented

    __rmul__ = __mul__

    def __str__(self) -> str:
        # As in C++, the innermost index is printed first.
        scale = _grouped(str(self.scale), self.scale)
        return "@".join(map(str, (scale, *reversed(self.path))))

    def __repr__(self) -> str:
        unit = f"E({', '.join(map(str, self.path))})"
        scale = _grouped(source_of(self.scale), self.scale)
        return unit if key_of(self.scale) == 1 else f"{scale} * {unit}"


class CoordVector(_Vector):
    """A sum of basis strides: a nested tuple whose `+` and `*` work entry by entry.

    >>> 2 * E(0) + 3 * E(1, 1)
    (2, (0, 3))
    """

    __slots__ = ("entries",)

    def __init__(self, entries: Iterable[IntTuple]) -> None:
        object.__setattr__(self, "entries", tuple(entries))

    def _parts(self) -> tuple[IntTuple, ...]:
        return (self.entries,)

    @property
    def _key(self) -> Hashable:
        return key_of(self.entries)

    def __mul__(self, factor: Int) -> CoordVector:
        if not _is_scalar(factor):
            return NotImplemented
        scaled = transform_leaf(lambda x: 0 if is_zero(x) else times(x, factor), self.entries)
        return CoordVector(scaled)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> Any:
        if isinstance(other, (tuple, CoordVector)):
            return equal(self.entries, tuple(other))
        return NotImplemented

    __hash__ = Immutable.__hash__

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[IntTuple]:
        return iter(self.entries)

    def __getitem__(self, index: int) -> Any:
        return self.entries[index]

    def __repr__(self) -> str:
        return source_of(self.entries)


Stride: TypeAlias = Int | Basis | CoordVector | tuple["Stride", ...]
"""Inside the algebra a basis stride is annotated `Int`, as CuTe counts it among the integrals."""


def E(*path: int) -> Basis:
    """Return the unit stride along one entry of a coordinate; `E(1, 0)` is entry 0 of entry 1.

    >>> print(4 * E(1))
    4@1
    """
    if not path or not all(isinstance(index, (int, np.integer)) and index >= 0 for index in path):
        raise LayoutError(f"E takes one or more mode indices from 0 up, but got {path}")
    return Basis(1, tuple(map(int, path)))


def is_vector(value: object) -> TypeGuard[Basis | CoordVector]:
    """Return whether `value` is a `Basis` or a `CoordVector`."""
    return isinstance(value, _Vector)


def as_coord(value: object, profile: IntTuple) -> Any:
    """Return 0, a `Basis` or a `CoordVector` as a plain tuple nested like `profile`.

    >>> as_coord(3 * E(1, 0), (4, (5, 6), 7))
    (0, (3, 0), 0)
    """
    plain = value.entries if isinstance(value, _Vector) else value
    if not isinstance(profile, (tuple, list)):
        while isinstance(plain, tuple) and len(plain) == 1:
            plain = plain[0]
        if not isinstance(plain, tuple):
            return plain
    elif is_zero(plain) or (isinstance(plain, tuple) and len(plain) <= len(profile)):
        pairs = zip_longest(wrap(plain or ()), profile, fillvalue=0)
        return tuple(as_coord(entry, mode) for entry, mode in pairs)
    raise LayoutError(f"the coordinate {plain} does not have the nesting of {profile}")


def with_sums(stride: Stride, spell: Callable[[Basis], str]) -> object:
    """Return strides with each `CoordVector`, which prints like more modes, as a sum in text."""
    if type(stride) is tuple:
        return tuple([with_sums(mode, spell) for mode in stride])
    return " + ".join(map(spell, _terms(stride, ()))) if type(stride) is CoordVector else stride


def _terms(entries: IntTuple | CoordVector, path: tuple[int, ...]) -> list[Basis]:
    if not isinstance(entries, tuple | CoordVector):
        return [Basis(entries, path)]
    return [term for i, entry in enumerate(entries) for term in _terms(entry, (*path, i))]


def _grouped(text: str, scale: Int) -> str:
    return f"({text})" if is_symbolic(scale) and not scale.is_Symbol else text


def _is_scalar(value: object) -> bool:
    return is_integer(value) or isinstance(value, np.ndarray)


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(_add(x, y) for x, y in zip_longest(a, b, fillvalue=0))
    if (isinstance(a, tuple) or isinstance(b, tuple)) and not (is_zero(a) or is_zero(b)):
        raise LayoutError(f"cannot add the coordinates {a} and {b}: their nesting differs")
    return plus(a, b)
