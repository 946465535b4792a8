"""Where a tile's elements are in memory, and what follows from that: vectors, and strided boxes."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cute_py as cute
from cute_py import ir
from cute_py.dsl import MemoryEngine, as_index, condition, index_type, typed
from cute_py.hardware import REGISTER_BITS, VECTOR_BYTES, Space
from cute_py.ir.passes import Cloner
from cute_py.tile.ir.values import (
    Coordinate,
    TileValue,
    all_of,
    conjuncts,
    coordinates,
    long_axes,
    symbols_in,
    tiles_in,
    varying_axes,
)
from cute_py.tile.layouts.bits import Shape

Substitute = Callable[[ir.Expr], ir.Expr]


@dataclass(frozen=True, eq=False)
class Access:
    """Each element of `shape` for which `mask` holds is at `base + swizzle(offset)` in `engine`."""

    engine: MemoryEngine
    shape: Shape
    base: ir.Expr
    offset: ir.Expr
    mask: ir.Expr = ir.TRUE
    swizzle: cute.Swizzle | None = None
    evict: str = "normal"

    @staticmethod
    def of(tensor: cute.Tensor, shape: Shape, indices: tuple[ir.Expr, ...]) -> Access:
        """Return the access to `tensor[indices]`, masked by the tensor's bounds."""
        assert isinstance(tensor.engine, MemoryEngine)
        numbers = tuple(x.value if isinstance(x, ir.Const) else typed(x) for x in indices)
        coord = numbers if isinstance(tensor.shape, tuple) else numbers[0]
        layout = tensor.layout
        swizzle = getattr(layout, "outer", None)
        if isinstance(layout, cute.ComposedLayout) and isinstance(swizzle, cute.Swizzle):
            offset = layout.offset + layout.inner(coord)
        else:
            offset, swizzle = layout(coord), None
        limits = (x.addressed_by(coord, tensor.shape) for x in tensor.bounds)
        mask = all_of(condition(x.position(coord) < x.limit) for x in limits)
        return Access(
            tensor.engine, shape, as_index(tensor.offset), as_index(offset), mask, swizzle
        )

    def expressions(self) -> list[ir.Expr]:
        return [self.base, self.offset, self.mask, *self.engine.expressions()]

    def substituted(self, function: Substitute) -> Access:
        base, offset, mask = map(function, (self.base, self.offset, self.mask))
        engine = self.engine.substituted(function)
        return replace(self, engine=engine, base=base, offset=offset, mask=mask)

    def masked(self, *tests: ir.Expr) -> Access:
        return replace(self, mask=all_of(x for y in (self.mask, *tests) for x in conjuncts(y)))

    def describe(self, printer: ir.Printer) -> str:
        offset = printer.expr(self.offset, nested=True)
        offset = f"{self.swizzle}({offset})" if self.swizzle else offset
        text = f"{printer.memory(self.engine.buffer)}[{printer.expr(self.base, True)} + {offset}]"
        return text if self.mask is ir.TRUE else f"{text} where {printer.expr(self.mask)}"

    @functools.cached_property
    def axis(self) -> int:
        """The axis along which addresses are adjacent, or else the last."""
        axes = sorted(long_axes(self.shape), reverse=True)
        adjacent = (x for x in axes if self._runs(x, 2).step(self.offset)[0] == 1)
        return next(adjacent, axes[0] if axes else -1) % len(self.shape)

    @functools.cached_property
    def is_contiguous(self) -> bool:
        """Whether neighbours along `axis` are known to be neighbours in memory."""
        return self._runs(self.axis, 2).step(self.offset)[0] == 1

    @functools.cached_property
    def vector(self) -> int:
        """How many neighbours along `axis` are aligned, and under one mask."""
        dtype = self.engine.dtype
        width = dtype.count_in(min(VECTOR_BYTES, self.engine.alignment))
        width = math.gcd(width, self.base.facts.divisor)
        if self.swizzle and self.swizzle.bits:
            width = min(width, 1 << self.swizzle.base)
        while width > 1 and width * dtype.bits >= REGISTER_BITS and dtype is not cute.bool_:
            runs = self._runs(self.axis, width)
            step, divisor = runs.step(self.offset)
            if step == 1 and divisor % width == 0 and runs.is_uniform(self.mask):
                return width
            width //= 2
        return 1

    @functools.cached_property
    def interior(self) -> Interior:
        """The wider access that serves unless an edge falls inside a vector, as few of them do."""
        place = coordinates(self.shape)[self.axis]
        edges = [x for x in conjuncts(self.mask) if _is_threshold(x, place)]
        others = all_of(x for x in conjuncts(self.mask) if x not in edges)
        width = replace(self, mask=others).vector
        if width == self.vector or self.engine.space is not Space.GLOBAL:
            return Interior(self, ())
        unit = ir.Const(width, place.dtype)
        start = ir.build("mul", ir.build("floordiv", place, unit), unit)
        end = ir.build("add", start, ir.Const(width - 1, place.dtype))
        first, last = Cloner({place: start}), Cloner({place: end})
        cutting = [x for x in edges if not self._runs(self.axis, width).is_uniform(x)]
        mask = all_of(first.expr(x) if x in cutting else x for x in conjuncts(self.mask))
        cuts = tuple(ir.build("ne", first.expr(x), last.expr(x)) for x in cutting)
        return Interior(replace(self, mask=mask), cuts)

    def _runs(self, axis: int, width: int) -> Runs:
        return Runs(self.shape, axis, width)

    @functools.cached_property
    def box(self) -> Box | None:
        """The access as a strided box that is only cut off at its far ends, if it is one."""
        return None if self.swizzle else _as_box(self)


class Interior(NamedTuple):
    """An access with one mask for each vector, which is right unless one of `cuts` holds."""

    access: Access
    cuts: tuple[ir.Expr, ...]


class Runs:
    """How formulas change along aligned runs of `width` elements of one axis."""

    def __init__(self, shape: Shape, axis: int, width: int) -> None:
        self._axis = axis % len(shape) - len(shape)
        self._width = width
        dtype = index_type()
        place = coordinates(shape)[axis]
        self._within = ir.Symbol("within", dtype, ir.Facts(0, width - 1))
        run = ir.Symbol("run", dtype, ir.Facts(0, max(place.facts.high // width, 1)))
        start = ir.build("mul", run, ir.Const(width, dtype))
        is_long = place.facts.high >= width - 1
        self._split = Cloner({place: ir.build("add", start, self._within)} if is_long else {})
        self._steps: dict[ir.Expr, tuple[int | None, int]] = {}

    def step(self, formula: ir.Expr) -> tuple[int | None, int]:
        """Return its step from one element to the next, or None, and a divisor of the first.

        Integers may wrap round: a power of two divides the place where they do.
        """
        root = self._split.expr(formula)
        for expr in ir.subexpressions(root, set(self._steps)):
            self._steps[expr] = self._step(expr)
        return self._steps[root]

    def is_uniform(self, formula: ir.Expr) -> bool:
        return self.step(formula)[0] == 0

    def _step(self, expr: ir.Expr) -> tuple[int | None, int]:
        if expr is self._within:
            return 1, 0
        if isinstance(expr, TileValue) and self._axis in long_axes(expr.shape):
            return None, 1
        parts = [self._steps[arg] for arg in expr.args]
        if all(step == 0 for step, _ in parts):
            return 0, expr.facts.divisor
        assert isinstance(expr, ir.Op)
        (first, divisor), (last, other) = parts[0], parts[-1]
        if first is None or last is None or not expr.args[0].dtype.is_integer:
            return None, 1
        if expr.name in ("assume", "cast") and expr.dtype.is_integer:
            return first, divisor
        if expr.name in ("add", "sub"):
            return first + (last if expr.name == "add" else -last), math.gcd(divisor, other)
        if expr.name == "mul" and isinstance(factor := expr.args[1], ir.Const):
            return first * factor.value, divisor * abs(factor.value)
        if expr.name in ("mod", "floordiv") and isinstance(unit := expr.args[1], ir.Const):
            if first != 1 or math.gcd(divisor, unit.value) % self._width:
                return None, 1
            return (1, math.gcd(divisor, unit.value)) if expr.name == "mod" else (0, 1)
        if expr.name == "le" and (first, last) == (1, 0):  # a <= b is a < b + 1
            other = ir.build("add", expr.args[1], ir.Const(1, expr.args[1].dtype)).facts.divisor
        is_threshold = (expr.name, first, last) in (("lt", 1, 0), ("le", 1, 0), ("le", 0, 1))
        return (0, 1) if is_threshold and math.gcd(divisor, other) % self._width == 0 else (None, 1)


class Polynomial:
    """An integer expression multiplied out, exactly, so that like terms cancel."""

    _MAX_TERMS = 64

    def __init__(self, terms: dict[tuple[ir.Expr, ...], int]) -> None:
        self.terms = {factors: scale for factors, scale in terms.items() if scale}

    @classmethod
    def of(cls, expr: ir.Expr, in_terms_of: ir.Expr | None = None) -> Polynomial:
        if isinstance(expr, ir.Const):
            return cls({(): expr.value})
        if isinstance(expr, ir.Op) and not expr.wraps and expr.args[0].dtype.is_integer:
            # What is assumed of a number is worth keeping, but a formula has to be seen into.
            if expr.name in ("assume", "cast") and (
                varying_axes(expr) or in_terms_of in symbols_in(expr)
            ):
                return cls.of(expr.args[0], in_terms_of)
            if expr.name in ("add", "sub", "mul"):
                a, b = (cls.of(x, in_terms_of) for x in expr.args)
                if len(a.terms) * len(b.terms) <= cls._MAX_TERMS:
                    return a * b if expr.name == "mul" else a + b if expr.name == "add" else a - b
        return cls({(expr,): 1})

    def __add__(self, other: Polynomial) -> Polynomial:
        terms = Counter(self.terms)
        terms.update(other.terms)
        return Polynomial(terms)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + Polynomial({factors: -scale for factors, scale in other.terms.items()})

    def __mul__(self, other: Polynomial) -> Polynomial:
        terms = Counter[tuple[ir.Expr, ...]]()
        for a, scale in self.terms.items():
            for b, factor in other.terms.items():
                terms[tuple(sorted(a + b, key=_age))] += scale * factor
        return Polynomial(terms)

    def where(self, test: Callable[[tuple[ir.Expr, ...], int], bool]) -> Polynomial:
        """Return the terms for whose factors and scale `test` holds."""
        return Polynomial({x: scale for x, scale in self.terms.items() if test(x, scale)})

    def coefficient(self, symbol: ir.Expr) -> Polynomial:
        """Return the sum of the terms that have `symbol` as a factor, divided by it."""
        having = self.where(lambda factors, _: symbol in factors).terms.items()
        return Polynomial({x[: x.index(symbol)] + x[x.index(symbol) + 1 :]: n for x, n in having})

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def factors(self) -> list[ir.Expr]:
        return [factor for factors in self.terms for factor in factors]

    @property
    def is_natural(self) -> bool:
        """Whether it is certainly not negative."""
        return min(self.terms.values(), default=0) >= 0 and all(
            x.facts.low >= 0 for x in self.factors
        )

    def expr(self, dtype: cute.DType | None = None) -> ir.Expr:
        dtype = dtype or index_type()
        total: ir.Expr = ir.Const(0, dtype)
        for factors, scale in self.terms.items():
            term: ir.Expr = ir.Const(scale, dtype)
            for factor in factors:
                term = ir.build("mul", ir.cast(factor, dtype), term)
            total = ir.build("add", total, term)
        return total


def _age(expr: ir.Expr) -> tuple[int, int, str]:
    """Order factors the same way in every process, so that the emitted code repeats."""
    return expr.birth, getattr(expr, "made", 0), getattr(expr, "name", "")


def slack(test: ir.Expr, in_terms_of: ir.Expr | None = None) -> Polynomial | None:
    """Return the integer that is positive exactly where a comparison holds."""
    if not (isinstance(test, ir.Op) and test.name in ("lt", "le")):
        return None
    if test.args[0].dtype.kind != "int":
        return None
    low, high = (Polynomial.of(x, in_terms_of) for x in test.args)
    return high - low + Polynomial({(): int(test.name == "le")})


def _is_threshold(test: ir.Expr, place: ir.Expr) -> bool:
    """Return whether a test changes at most once along the axis of a coordinate."""
    room = slack(test)
    if room is None or not room.coefficient(place).constant:
        return False
    return varying_axes(place).isdisjoint(
        varying_axes(*(x for x in room.factors if x is not place))
    )


def least_over(room: Polynomial, shape: Shape) -> Polynomial | None:
    """Return the least value over a tile of a sum of terms that are bounded over it."""
    for place in {x for x in room.factors if varying_axes(x) and not tiles_in(x)}:
        scale = room.coefficient(place).constant
        if scale is None:
            return None
        low, high, *_ = place.facts
        high = shape[place.axis] - 1 if isinstance(place, Coordinate) else high
        if not math.isfinite(high - low):
            return None
        room -= Polynomial({(place,): scale, (): -int(min(scale * low, scale * high))})
    return room


def holds_throughout(test: ir.Expr, shape: Shape) -> ir.Expr | None:
    """Return a test of numbers alone which implies that some edges lie beyond a tile."""
    parts = []
    for part in conjuncts(test):
        if len(varying_axes(part)) == 1:
            room = slack(part)
            if not (room := room and least_over(room, shape)):
                return None
            part = ir.build("lt", ir.Const(0, cute.int64), room.expr(cute.int64))
        if tiles_in(part) or varying_axes(part):
            return None
        parts.append(part)
    return all_of(parts)


class Box(NamedTuple):
    """The element at (i, j, ...) is at `start + i * strides[0] + ...`, for the long `axes`."""

    axes: tuple[int, ...]
    start: Polynomial
    strides: tuple[Polynomial, ...]
    counts: tuple[tuple[Polynomial, ...], ...]
    """For each axis, the numbers that an element's index must be below."""
    condition: ir.Expr
    """The rest of the mask, which is the same for all elements."""


def _as_box(access: Access) -> Box | None:
    shape = access.shape
    axes = tuple(sorted(axis % len(shape) for axis in long_axes(shape)))
    places = [coordinates(shape)[axis] for axis in axes]
    start = Polynomial.of(access.base) + Polynomial.of(access.offset)
    strides = tuple(map(start.coefficient, places))
    for place, stride in zip(places, strides, strict=True):
        start -= stride * Polynomial.of(place)
    counts: list[tuple[Polynomial, ...]] = [() for _ in axes]
    conditions = []
    for test in conjuncts(access.mask):
        if not varying_axes(test):
            conditions.append(test)
            continue
        room = slack(test)
        limited = [i for i, x in enumerate(places) if room and room.coefficient(x).constant == -1]
        if room is None or len(limited) != 1:
            return None
        counts[limited[0]] += (room + Polynomial.of(places[limited[0]]),)
    numbers = [start, *strides, *(count for limits in counts for count in limits)]
    parts = [*(factor for number in numbers for factor in number.factors), *conditions]
    if any(isinstance(x, TileValue) for part in parts for x in ir.subexpressions(part, set())):
        return None
    return (
        None
        if varying_axes(*parts)
        else Box(axes, start, strides, tuple(counts), all_of(conditions))
    )
