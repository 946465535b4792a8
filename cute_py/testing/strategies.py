"""Hypothesis strategies that construct their values, and so never filter.

Every choice is an integer whose simplest value gives the simplest layout, which is why they shrink.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict, TypeVar, Unpack

from cute_py import layout as algebra
from cute_py.errors import LayoutError
from cute_py.layout import IntTuple, Layout, Mode, Swizzle, Tiler
from cute_py.testing.evaluation import AnyLayout, integers, strided

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

T = TypeVar("T")
Pick = Callable[[int, int], int]  # draws an integer between two bounds, both included
Build = Callable[[Pick], T]

# Factors above this stay whole, so that a huge prime extent costs no time.
_LARGEST_TRIAL_DIVISOR = 1000


class _ShapeLimits(TypedDict, total=False):
    max_size: int
    max_rank: int
    max_depth: int
    min_extent: int
    max_extent: int


class _LayoutLimits(_ShapeLimits, total=False):
    min_stride: int
    max_stride: int


def shapes(
    *,
    max_size: int = 256,
    max_rank: int = 3,
    max_depth: int = 2,
    min_extent: int = 1,
    max_extent: int = 8,
) -> SearchStrategy[IntTuple]:
    """Return a strategy for shapes. `max_rank` holds at each level; `min_extent` may be 0.

    >>> from hypothesis import find
    >>> find(shapes(max_depth=0), lambda shape: shape > 4)
    5
    """
    return _strategy("shapes", _shape(max_size, max_rank, max_depth, min_extent, max_extent))


def layouts(
    *, min_stride: int = 0, max_stride: int = 24, **limits: Unpack[_ShapeLimits]
) -> SearchStrategy[Layout]:
    """Return a strategy for layouts with any strides in a range. `limits` are those of `shapes`.

    >>> from hypothesis import find
    >>> from cute_py.analysis import is_injective
    >>> print(find(layouts(max_depth=0), lambda layout: not is_injective(layout)))
    2:0
    """
    return _strategy("layouts", _layout(min_stride, max_stride, **limits))


def injective_layouts(
    *, max_gap: int = 3, padded: bool = False, **limits: Unpack[_ShapeLimits]
) -> SearchStrategy[Layout]:
    """Return a strategy for layouts that repeat no offset. `limits` are those of `shapes`.

    In some order of the modes, each stride is 1 to `max_gap` times the span of the one before, so
    `max_gap=1` gives bijections. With `padded`, a stride may also be up to 3 more than that.

    >>> from hypothesis import find
    >>> print(find(injective_layouts(max_depth=0), lambda layout: layout(1) > 1))
    1:2
    """
    max_gap = _limit("max_gap", max_gap, 1)
    draw_shape = _shape(**limits)

    def build(pick: Pick) -> Layout:
        shape = draw_shape(pick)
        extents = integers(shape)
        strides = [0] * len(extents)
        span = 1
        for leaf in _shuffled(pick, list(range(len(extents)))):
            strides[leaf] = span * pick(1, max_gap) + (pick(0, 3) if padded else 0)
            span = strides[leaf] * max(extents[leaf], 1)
        return Layout(shape, algebra.unflatten(strides, shape))

    return _strategy("injective_layouts", build)


def composable_pairs(**limits: Unpack[_LayoutLimits]) -> SearchStrategy[tuple[Layout, Layout]]:
    """Return a strategy for pairs `(a, b)` whose composition exists, with `b` inside `a`.

    `limits` are those of `layouts`, and hold for `a`. `b` is flat, and may have a mode of stride 0.

    >>> from hypothesis import given, settings
    >>> from cute_py import composition, testing
    >>> @settings(max_examples=10, deadline=None)
    ... @given(composable_pairs(max_size=64))
    ... def test_composition(pair):
    ...     testing.check_composition(*pair, composition(*pair))
    >>> test_composition()
    """
    draw_layout = _layout(**limits)

    def build(pick: Pick) -> tuple[Layout, Layout]:
        outer = draw_layout(pick)
        chosen = _tile_modes(pick, outer)
        if pick(0, 3) == 3:
            chosen.insert(pick(0, len(chosen)), (pick(1, 3), 0))
        return outer, algebra.from_modes(chosen)

    return _strategy("composable_pairs", build)


def tilers(layout: AnyLayout, *, max_depth: int = 2) -> SearchStrategy[Tiler]:
    """Return a strategy for tilers that `layout` composes with, and that divide it exactly.

    They are integers, layouts, and by-mode tuples of these nested up to `max_depth`.

    >>> from hypothesis import find
    >>> find(tilers(Layout(9)), lambda tiler: type(tiler) is int and tiler > 1)
    3
    """
    plain = algebra.require_layout(strided(layout), "tilers")
    max_depth = _limit("max_depth", max_depth, 0)
    integers(plain.shape)  # refuses symbols now, rather than at the first draw

    def build(pick: Pick, mode: Layout = plain, depth: int = max_depth) -> Tiler:
        kind = pick(0, 3 if depth and isinstance(mode.shape, tuple) and len(mode) else 1)
        if kind == 0:
            factors = _factors(pick, mode)
            return math.prod(factors[: pick(0, len(factors))])
        if kind == 1:
            return algebra.from_modes(_tile_modes(pick, mode))
        return tuple(build(pick, part, depth - 1) for part in mode[: pick(1, len(mode))])

    return _strategy("tilers", build)


def swizzles(
    *, max_bits: int = 3, max_base: int = 4, max_shift: int = 5
) -> SearchStrategy[Swizzle]:
    """Return a strategy for swizzles, with shifts of either sign up to `max_shift`.

    >>> from hypothesis import find
    >>> find(swizzles(), lambda swizzle: swizzle.bits)
    Swizzle(1, 0, 1)
    """
    max_bits = _limit("max_bits", max_bits, 0)
    max_base = _limit("max_base", max_base, 0)
    max_shift = _limit("max_shift", max_shift, 0)

    def build(pick: Pick) -> Swizzle:
        bits = pick(0, min(max_bits, max_shift))
        base = pick(0, max_base)
        return Swizzle(bits, base, pick(bits, max_shift) * (-1 if pick(0, 3) == 3 else 1))

    return _strategy("swizzles", build)


def _strategy(name: str, build: Build[T]) -> SearchStrategy[T]:
    try:
        from hypothesis import strategies
    except ImportError as error:
        raise ImportError(
            f"cute_py.testing.{name} needs Hypothesis. Run: pip install 'cute-py[testing]'"
        ) from error

    def drawn(draw: DrawFn) -> T:
        return build(lambda low, high: draw(strategies.integers(low, high)))

    drawn.__name__ = drawn.__qualname__ = name  # which Hypothesis prints
    return strategies.composite(drawn)()


def _limit(name: str, value: object, least: float = -math.inf) -> int:
    number = algebra.as_integer(value, name)
    if type(number) is not int or number < least:
        raise LayoutError(f"{name} must be an integer from {least} up, but got {value}")
    return number


def _shape(
    max_size: int = 256,
    max_rank: int = 3,
    max_depth: int = 2,
    min_extent: int = 1,
    max_extent: int = 8,
    **unknown: int,
) -> Build[IntTuple]:
    if unknown:
        raise LayoutError(
            f"this strategy has no limit called {' or '.join(unknown)}",
            "A shape's limits are max_size, max_rank, max_depth, min_extent and max_extent.",
        )
    min_extent = _limit("min_extent", min_extent, 0)
    least = max(min_extent, 1)
    max_size = _limit("max_size", max_size, least)
    max_extent = _limit("max_extent", max_extent, least)
    max_rank = _limit("max_rank", max_rank, 1)
    max_depth = _limit("max_depth", max_depth, 0)

    def build(pick: Pick) -> IntTuple:
        room = max_size

        def mode(level: int) -> IntTuple:
            nonlocal room
            # Most shapes are tuples, and most of their modes are not.
            if level < max_depth and pick(0, 4) > (3 if level else 0):
                rank = pick(1, max_rank)
                return tuple(mode(level + 1) for _ in range(rank) if room >= least)
            extent = pick(min_extent, min(max_extent, room))
            room //= max(extent, 1)
            return extent

        return mode(0)

    return build


def _layout(min_stride: int = 0, max_stride: int = 24, **limits: int) -> Build[Layout]:
    low = _limit("min_stride", min_stride)
    high = _limit("max_stride", max_stride, low)
    draw_shape = _shape(**limits)

    def build(pick: Pick) -> Layout:
        shape = draw_shape(pick)
        strides = []
        end = 1
        for extent in integers(shape):
            # A mode that continues the last one matters to the algebra, and is rare by chance.
            continues = pick(0, 3) == 3
            stride = pick(low, high)
            strides.append(end if continues and low <= end <= high else stride)
            end = strides[-1] * extent
        return Layout(shape, algebra.unflatten(strides, shape))

    return build


def _shuffled(pick: Pick, items: list[T]) -> list[T]:
    return [items.pop(pick(0, len(items) - 1)) for _ in range(len(items))]


def _factors(pick: Pick, layout: Layout) -> list[int]:
    """Return the factors of each extent in turn. An index can be cut between any two of them."""
    factors: list[int] = []
    extents = integers(layout.shape)
    for extent in extents if all(extents) else ():
        primes = []
        for divisor in range(2, min(extent, _LARGEST_TRIAL_DIVISOR)):
            while extent % divisor == 0:
                primes.append(divisor)
                extent //= divisor
        if extent > 1:
            primes.append(extent)
        factors += _shuffled(pick, primes) if len(set(primes)) > 1 else primes
    return factors


def _tile_modes(pick: Pick, layout: Layout) -> list[Mode]:
    """Return modes over the indices of `layout` that each take a run of its factors."""
    chosen: list[Mode] = []
    below = 1
    for factor in _factors(pick, layout):
        use = pick(0, 2)  # skip it, start a mode with it, or join it to the last one
        if use == 2 and chosen and chosen[-1][0] * chosen[-1][1] == below:
            chosen[-1] = (chosen[-1][0] * factor, chosen[-1][1])
        elif use:
            chosen.append((factor, below))
        below *= factor
    return _shuffled(pick, chosen)
