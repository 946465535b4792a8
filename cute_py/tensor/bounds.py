"""Predication: which elements of a tile lie inside the tensor that it was cut from.

A tensor's bounds follow its layout through each operation of the algebra.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cute_py import layout as algebra
from cute_py.arithmetic import Bool, Int
from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, Coord, E, IntTuple, Layout, Tiler, plus, size, times
from cute_py.tensor import indexing


@dataclass(frozen=True, eq=False)
class Bound:
    """An element is inside if `offset + index(coord) < limit`.

    `index` has the tensor's modes, though it may split their leaves further.
    """

    index: Layout | ComposedLayout
    offset: Int
    limit: Int

    def position(self, coord: IntTuple) -> Int:
        """Return what is compared with the limit."""
        return plus(self.offset, self.index(coord))

    def with_index(self, index: Layout | ComposedLayout) -> Bound:
        """Return the same limit on another layout."""
        return Bound(index, self.offset, self.limit)

    def addressed_by(self, profile: object, shape: IntTuple) -> Bound:
        """Return this bound of a tensor of `shape`, ready for a coordinate or tiler `profile`."""
        inner = _nest(algebra.inner_layout(self.index, "a bound"), profile, shape)
        return self.with_index(self.index._with_inner(inner))

    def sliced(self, coord: Coord) -> Bound:
        """Return the bound of a slice."""
        index, offset = algebra.slice_and_offset(coord, self.index)
        return Bound(index, plus(self.offset, offset), self.limit)

    def narrowed(self, parts: tuple[indexing.StridedRange | None, ...]) -> Bound:
        """Return the bound of a range of each mode."""
        index, offset = indexing.narrow(self.index, parts)
        return Bound(index, plus(self.offset, offset), self.limit)

    def always_holds(self) -> bool:
        """Return whether no element can overhang."""
        if not isinstance(self.index, Layout):
            return False
        end = plus(self.offset, 1)
        for extent, stride in algebra.flat_modes(self.index):
            if algebra.known_sign(stride) != 1:
                return False
            end = plus(end, times(stride, extent - 1))
        return algebra.known_at_most(end, self.limit)


def _nest(index: Layout, profile: object, shape: IntTuple) -> Layout:
    """Wrap each split leaf that `profile` takes as a tuple of one mode, to keep it one mode."""
    if not isinstance(profile, tuple) or not profile or not isinstance(index.shape, tuple):
        return index
    if not isinstance(shape, tuple):
        return algebra.make_layout(_nest(index, profile[0], shape))
    modes = list(map(_nest, index, profile, shape))
    return algebra.make_layout(*modes, *list(index)[len(modes) :])


def inside(bounds: tuple[Bound, ...], coord: Any) -> Any:
    """Return whether the element at `coord` meets every bound."""
    result: Bool = True
    for bound in bounds:
        result = result & (bound.position(coord) < bound.limit)
    return result


Operation = Callable[[Layout, Tiler], Layout]
_HINT = "A composition reaches that far; take a range with `t[lo:hi]`"
_DIVIDES = (
    algebra.logical_divide,
    algebra.zipped_divide,
    algebra.tiled_divide,
    algebra.flat_divide,
)
_REGROUPINGS: tuple[Callable[..., Layout], ...] = (algebra.select, algebra.group_modes)
_RESHAPES = (algebra.composition, algebra.coalesce, algebra.flatten)
PREDICATED_OPERATIONS = (*_DIVIDES, *_REGROUPINGS, *_RESHAPES)
"""Those that bounds can follow. The others drop or reorder indices."""


def apply_with_bounds(
    operation: Callable[..., Layout],
    layout: Layout | ComposedLayout,
    bounds: tuple[Bound, ...],
    *args: object,
) -> tuple[Layout | ComposedLayout, tuple[Bound, ...], indexing.Indices]:
    """Return `operation(layout, *args)`, its bounds, and the run-time indices left to check."""
    if operation is not algebra.composition and operation not in _DIVIDES:
        result: Layout | ComposedLayout = operation(layout, *args)
        return result, tuple(_follow(bound, layout, operation, args) for bound in bounds), ()
    tiler = algebra.as_tiler(args[0])
    step = algebra.logical_divide if operation in _DIVIDES else operation
    inner = algebra.inner_layout(layout, "a tensor")
    plain, bounds, indices = _retile_bounded(step, inner, bounds, tiler)
    result = layout._with_inner(plain)
    if operation in _DIVIDES:
        result = algebra.regroup(operation, result, tiler)
        bounds = tuple(
            x.with_index(algebra.regroup(operation, x.index, tiler, plain)) for x in bounds
        )
    return result, bounds, indices


def _follow(
    bound: Bound,
    layout: Layout | ComposedLayout,
    operation: Callable[..., Layout],
    args: tuple[object, ...],
) -> Bound:
    if operation in _REGROUPINGS:
        return bound.with_index(operation(bound.addressed_by((None,), layout.shape).index, *args))
    # Coalescing and flattening keep each element's index, and only change the shape.
    index = Layout(operation(layout, *args).shape)
    try:
        return bound.with_index(algebra.composition(bound.index, index))
    except LayoutError:
        return bound.with_index(ComposedLayout(bound.index, 0, index))


def _retile_bounded(
    operation: Operation, layout: Layout, bounds: tuple[Bound, ...], tiler: Tiler
) -> tuple[Layout, tuple[Bound, ...], indexing.Indices]:
    """Apply `composition` or `logical_divide`, and return the result with its bounds.

    A divide may overhang. A composition may not, so it also gives the indices left to check.
    """
    step = _retile(operation, layout, tiler)
    is_divide = operation is not algebra.composition
    fresh = [Bound(index, 0, limit) for index, limit in step.limits if is_divide]
    indices = () if is_divide else _furthest_indices(step.limits, layout, tiler)
    carried = (_carry(bound.addressed_by(tiler, layout.shape), step, layout) for bound in bounds)
    kept = tuple(bound for bound in (*carried, *fresh) if not bound.always_holds())
    return step.layout, kept, indices


def _furthest_indices(
    limits: list[tuple[Layout, Int]], layout: Layout, tiler: Tiler
) -> indexing.Indices:
    indices = []
    for index, limit in limits:
        last = functools.reduce(
            plus, (times(stride, n - 1) for n, stride in algebra.flat_modes(index))
        )
        if algebra.known_at_most(limit, last) and not algebra.is_zero(size(index)):
            raise LayoutError(
                f"composing with {algebra.show(tiler)} reaches past the last element of {layout}",
                "Its strides count the tensor's elements, not memory. Take rows with `t[lo:hi]`, "
                "or a tile that may overhang with cute.local_tile.",
            )
        indices.append(indexing.Index(last, limit, _HINT))
    return tuple(indices)


@dataclass
class _Retiled:
    """A retiled mode. All its layouts have one shape."""

    layout: Layout
    source: Tiler
    """Where each element was before: an index layout, or a tuple of those by mode."""
    limits: list[tuple[Layout, Int]]


def _retile(operation: Operation, layout: Layout, tiler: Tiler) -> _Retiled:
    if tiler is None:
        return _Retiled(layout, None, [])
    if not isinstance(tiler, tuple):
        return _retile_mode(operation, layout, tiler)
    pairs, untouched = algebra.pair_modes(layout, tiler)
    steps = [_retile(operation, mode, entry) for mode, entry in pairs]
    if operation is not algebra.composition:
        steps += [_Retiled(mode, None, []) for mode in untouched]
    limits = [
        (
            algebra.make_layout(
                *(index if step is owner else _zero_strides(step.layout) for step in steps)
            ),
            limit,
        )
        for owner in steps
        for index, limit in owner.limits
    ]
    modes = algebra.make_layout(*(step.layout for step in steps))
    return _Retiled(modes, tuple(step.source for step in steps), limits)


def _retile_mode(operation: Operation, layout: Layout, tiler: Tiler) -> _Retiled:
    if isinstance(tiler, Layout) and any(
        algebra.known_sign(stride) == -1 and not algebra.known_equal(extent, 1)
        for extent, stride in algebra.flat_modes(tiler)
    ):
        raise LayoutError(f"the tiler {tiler} steps backwards, to before the tensor's start")
    # Any coalesced mode may be rounded up, so each is followed by a coordinate of its own.
    extents, strides = zip(*algebra.flat_modes(algebra.coalesce(layout)), strict=True)
    axes = range(len(extents))
    coords = operation(Layout(extents, [E(axis) for axis in axes]), tiler)
    limits = []
    for axis, extent in enumerate(extents):
        along = _dot_with(coords, [int(other == axis) for other in axes])
        if not Bound(along, 0, extent).always_holds():
            limits.append((along, extent))
    source = _dot_with(coords, [size(extents[:axis]) for axis in axes])
    derived = _dot_with(coords, strides)
    # The algebra's own answer is the familiar one, but it may round up another mode.
    with contextlib.suppress(LayoutError):
        usual = operation(layout, tiler)
        same_offsets = not limits or algebra.known_equal(
            algebra.coalesce(usual), algebra.coalesce(derived)
        )
        if algebra.known_equal(usual.shape, derived.shape) and same_offsets:
            return _Retiled(usual, source, limits)
    return _Retiled(derived, source, limits)


def _dot_with(coords: Layout, weights: Sequence[Int]) -> Layout:
    """Return the layout of the sum of each coordinate times its weight."""

    def dot(stride: Int) -> Int:
        total: Int = 0
        for axis, weight in enumerate(weights):
            total = plus(total, times(weight, algebra.component(stride, axis)))
        return total

    return _map_strides(dot, coords)


def _map_strides(function: Callable[[Int], Int], layout: Layout) -> Layout:
    strides = [function(stride) for stride in algebra.leaves(layout.stride)]
    return Layout(layout.shape, algebra.unflatten(strides, layout.shape))


def _zero_strides(like: Layout) -> Layout:
    return _map_strides(lambda _: 0, like)


def _carry(bound: Bound, step: _Retiled, before: Layout) -> Bound:
    """Return an earlier bound in the new coordinates."""
    try:
        return bound.with_index(algebra.composition(bound.index, step.source))
    except LayoutError:
        # No strides say it, so it is evaluated in two steps, through the earlier index.
        whole = _whole_index(before, step.layout, step.source, 1)
        return bound.with_index(ComposedLayout(bound.index, 0, whole))


def _whole_index(before: Layout, after: Layout, source: Tiler, scale: Int) -> Layout:
    """Return the layout from the coordinates of `after` to `scale` times the index in `before`."""
    if isinstance(source, tuple):
        extents = algebra.product_each(before.shape)
        scales = (times(scale, size(extents[:i])) for i in range(len(source)))
        return algebra.make_layout(*map(_whole_index, before, after, source, scales))
    index = source if isinstance(source, Layout) else Layout(after.shape)
    return _map_strides(lambda stride: times(stride, scale), index)
