"""Tiles in the IR, and formulas: expressions that stand for each element of a tile.

A formula is an ordinary expression whose symbols may be tiles and coordinates. They broadcast as in
NumPy, so an axis is counted from the last, which is -1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from cute_py import ir
from cute_py.analysis import is_power_of_two
from cute_py.dsl import index_type
from cute_py.tensor import DType
from cute_py.tile.layouts.bits import BitLayout, Shape, padded
from cute_py.tile.layouts.shared import SharedLayout


class TileValue(ir.Symbol):
    """A tile that a statement defines. In a formula it is that tile's element."""

    __slots__ = ("layout", "shape", "shared")

    def __init__(self, shape: Shape, dtype: DType, facts: ir.Facts | None = None) -> None:
        super().__init__("t", dtype, facts)
        self.shape = shape
        self.layout: BitLayout | None = None
        """In registers. One that is set before layouts are chosen is pinned."""
        self.shared: SharedLayout | None = None
        """Its layout, if it is in shared memory instead."""

    def like(self, dtype: DType | None = None) -> TileValue:
        """Return a new tile of this shape."""
        return TileValue(self.shape, dtype or self.dtype)

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_of(math.prod(self.shape))


@dataclass(eq=False)
class TileVariable(ir.Registers):
    """The registers of a tile that takes its value from whichever path comes: a phi."""

    shape: Shape = field(kw_only=True)
    layout: BitLayout | None = None


class Coordinate(ir.Special):
    """An element's index along one axis, whose extent is rounded up to a power of two."""

    __slots__ = ("axis",)

    def __init__(self, axis: int, extent: int, dtype: DType) -> None:
        super().__init__(f"axis{axis}", dtype, ir.Facts(0, extent - 1))
        self.axis = axis


_coordinate = functools.cache(Coordinate)


def coordinates(shape: Shape) -> tuple[ir.Expr, ...]:
    """Return the formula of an element's index along each axis."""
    dtype = index_type()
    return tuple(
        _coordinate(axis, extent, dtype) if extent > 1 else ir.Const(0, dtype)
        for axis, extent in enumerate(padded(shape), -len(shape))
    )


def inside(shape: Shape, axes: Iterable[int] | None = None) -> ir.Expr:
    """Return the formula that is false in the padding of `axes`, or of all."""
    places = coordinates(shape)
    ragged = (x for x in (range(len(shape)) if axes is None else axes))
    return all_of(below(places[x], shape[x]) for x in ragged if not is_power_of_two(shape[x]))


def below(index: ir.Expr, limit: int) -> ir.Expr:
    return ir.build("lt", index, ir.Const(limit, index.dtype))


def all_of(tests: Iterable[ir.Expr]) -> ir.Expr:
    """Return the conjunction of bools."""
    result: ir.Expr = ir.TRUE
    for test in dict.fromkeys(tests):
        result = ir.build("and", result, test)
    return result


def conjuncts(test: ir.Expr) -> Iterator[ir.Expr]:
    """Undo `all_of`."""
    if isinstance(test, ir.Op) and test.name == "and":
        for arg in test.args:
            yield from conjuncts(arg)
    elif test is not ir.TRUE:
        yield test


def symbols_in(*roots: ir.Expr) -> list[ir.Symbol]:
    seen: set[ir.Expr] = set()
    return [x for root in roots for x in ir.subexpressions(root, seen) if isinstance(x, ir.Symbol)]


def tiles_in(*roots: ir.Expr) -> list[TileValue]:
    return [x for x in symbols_in(*roots) if isinstance(x, TileValue)]


def long_axes(shape: Shape) -> frozenset[int]:
    """Return the axes that have more than one element."""
    return frozenset(axis for axis, extent in enumerate(shape, -len(shape)) if extent > 1)


def varying_axes(*formulas: ir.Expr) -> frozenset[int]:
    """Return the axes along which formulas may differ."""
    axes: set[int] = set()
    for symbol in symbols_in(*formulas):
        if isinstance(symbol, Coordinate):
            axes.add(symbol.axis)
        elif isinstance(symbol, TileValue):
            axes |= long_axes(symbol.shape)
    return frozenset(axes)


def least_shape(shape: Shape, axes: frozenset[int]) -> Shape:
    """Return `shape` with an extent of 1 except along `axes`."""
    return tuple(x if axis in axes else 1 for axis, x in enumerate(shape, -len(shape)))
