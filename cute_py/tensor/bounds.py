"""Which elements of a tile lie inside the tensor that it was cut from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cute_py import layout as algebra
from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    E,
    IntTuple,
    Layout,
    Tiler,
    coalesce,
    component,
    composition,
    flat_modes,
    is_zero,
    known_at_most,
    known_equal,
    known_sign,
    leaves,
    make_layout,
    pair_modes,
    plus,
    product_each,
    show,
    size,
    slice_and_offset,
    times,
    unflatten,
)
from cute_py.tensor import indexing


@dataclass(frozen=True, eq=False)
class Bound:
    """An element is inside if `offset + index(coord) < limit`.

    `index` has the tensor's modes, though it may split their leaves further.
    """

    index: Layout | ComposedLayout
    offset: Int
    limit: Int

    def position(self, coord: Any) -> Any:
        """Return what is compared with the limit."""
        return plus(self.offset, self.index(coord))

    def with_index(self, index: Layout | ComposedLayout) -> Bound:
        """Return the same limit on another layout."""
        return Bound(index, self.offset, self.limit)

    def addressed_by(self, profile: Any, shape: IntTuple) -> Bound:
        """Return this bound of a tensor of `shape`, ready for a coordinate or tiler `profile`."""
        if isinstance(self.index, ComposedLayout):
            return self.with_index(self.index._with_inner(_nest(self.index.inner, profile, shape)))
        return self.with_index(_nest(self.index, profile, shape))

    def sliced(self, coord: Any) -> Bound:
        """Return the bound of a slice."""
        index, offset = slice_and_offset(coord, self.index)
        return Bound(index, plus(self.offset, offset), self.limit)

    def cut(self, parts: tuple[indexing.Range | None, ...]) -> Bound:
        """Return the bound of a range of each mode."""
        index, offset = indexing.cut(self.index, parts)
        return Bound(index, plus(self.offset, offset), self.limit)

    def always_holds(self) -> bool:
        """Return whether no element can overhang."""
        if not isinstance(self.index, Layout):
            return False
        end = plus(self.offset, 1)
        for extent, stride in flat_modes(self.index):
            if known_sign(stride) != 1:
                return False
            end = plus(end, times(stride, extent - 1))
        return known_at_most(end, self.limit)


def _nest(index: Layout, profile: Any, shape: IntTuple) -> Layout:
    """Wrap each split leaf that `profile` takes as a tuple of one mode, to keep it one mode."""
    if not isinstance(profile, tuple) or not profile or not isinstance(index.shape, tuple):
        return index
    if not isinstance(shape, tuple):
        return make_layout(_nest(index, profile[0], shape))
    modes = list(map(_nest, index, profile, shape))
    return make_layout(*modes, *list(index)[len(modes) :])


def inside(bounds: tuple[Bound, ...], coord: Any) -> Any:
    """Return whether the element at `coord` meets every bound."""
    result: Any = True
    for bound in bounds:
        result = result & (bound.position(coord) < bound.limit)
    return result


Operation = Callable[[Layout, Any], Layout]
_HINT = "A composition reaches that far; take a range with `t[lo:hi]`"
_DIVIDES = (
    algebra.logical_divide,
    algebra.zipped_divide,
    algebra.tiled_divide,
    algebra.flat_divide,
)


def apply(
    operation: Callable[..., Any], layout: Any, bounds: tuple[Bound, ...], *args: Any
) -> tuple[Any, tuple[Bound, ...], indexing.Indices]:
    """Return `operation(layout, *args)`, its bounds, and the run-time indices left to check."""
    if operation is not composition and operation not in _DIVIDES:
        result = operation(layout, *args)
        return result, tuple(_follow(bound, layout, operation, args) for bound in bounds), ()
    tiler, is_swizzled = algebra.as_tiler(args[0]), isinstance(layout, ComposedLayout)
    step = algebra.logical_divide if operation in _DIVIDES else operation
    plain, bounds, indices = _retile_bounded(
        step, layout.inner if is_swizzled else layout, bounds, tiler
    )
    result = layout._with_inner(plain) if is_swizzled else plain
    if operation in _DIVIDES:
        result = algebra.regroup(operation, result, tiler)
        bounds = tuple(
            x.with_index(algebra.regroup(operation, x.index, tiler, plain)) for x in bounds
        )
    return result, bounds, indices


def _follow(bound: Bound, layout: Any, operation: Callable[..., Any], args: Any) -> Bound:
    if operation in (algebra.select, algebra.group_modes):
        return bound.with_index(operation(bound.addressed_by((None,), layout.shape).index, *args))
    # Coalescing and flattening keep each element's index, and only change the shape.
    index = Layout(operation(layout, *args).shape)
    try:
        return bound.with_index(composition(bound.index, index))
    except LayoutError:
        return bound.with_index(ComposedLayout(bound.index, 0, index))


def _retile_bounded(
    operation: Operation, layout: Layout, bounds: tuple[Bound, ...], tiler: Tiler
) -> tuple[Layout, tuple[Bound, ...], indexing.Indices]:
    """Apply `composition` or `logical_divide`, and return the result with its bounds.

    A divide may overhang. A composition may not, so it also gives the indices left to check.
    """
    step = _retile(operation, layout, tiler)
    fresh = [Bound(index, 0, limit) for index, limit in step.limits]
    indices: indexing.Indices = ()
    if operation is composition:
        fresh, indices = [], _furthest_indices(step.limits, layout, tiler)
    carried = (_carry(bound.addressed_by(tiler, layout.shape), step, layout) for bound in bounds)
    kept = tuple(bound for bound in (*carried, *fresh) if not bound.always_holds())
    return step.layout, kept, indices


def _furthest_indices(
    limits: list[tuple[Layout, Any]], layout: Layout, tiler: Tiler
) -> indexing.Indices:
    indices = []
    for index, limit in limits:
        last = functools.reduce(plus, (times(stride, n - 1) for n, stride in flat_modes(index)))
        if known_at_most(limit, last) and not is_zero(size(index)):
            raise LayoutError(
                f"composing with {show(tiler)} reaches past the last element of {layout}",
                "Its strides count the tensor's elements, not memory. Take rows with `t[lo:hi]`, "
                "or a tile that may overhang with cute.local_tile.",
            )
        indices.append(indexing.Index(last, limit, _HINT))
    return tuple(indices)


@dataclass
class _Step:
    """A retiled mode. All its layouts have one shape."""

    layout: Layout
    source: Any
    """Where each element was before: an index layout, or a tuple of those by mode."""
    limits: list[tuple[Layout, Any]]


def _retile(operation: Operation, layout: Layout, tiler: Tiler) -> _Step:
    if tiler is None:
        return _Step(layout, None, [])
    if not isinstance(tiler, tuple):
        return _retile_mode(operation, layout, tiler)
    pairs, untouched = pair_modes(layout, tiler)
    steps = [_retile(operation, mode, entry) for mode, entry in pairs]
    if operation is not composition:
        steps += [_Step(mode, None, []) for mode in untouched]
    limits = [
        (make_layout(*(index if step is owner else _zero(step.layout) for step in steps)), limit)
        for owner in steps
        for index, limit in owner.limits
    ]
    modes = make_layout(*(step.layout for step in steps))
    return _Step(modes, tuple(step.source for step in steps), limits)


def _retile_mode(operation: Operation, layout: Layout, tiler: Tiler) -> _Step:
    if isinstance(tiler, Layout) and any(
        known_sign(stride) == -1 and not known_equal(extent, 1)
        for extent, stride in flat_modes(tiler)
    ):
        raise LayoutError(f"the tiler {tiler} steps backwards, to before the tensor's start")
    # Any coalesced mode may be rounded up, so each is followed by a coordinate of its own.
    extents, strides = zip(*flat_modes(coalesce(layout)), strict=True)
    axes = range(len(extents))
    coords = operation(Layout(extents, [E(axis) for axis in axes]), tiler)
    limits = []
    for axis, extent in enumerate(extents):
        along = _weighted(coords, [int(other == axis) for other in axes])
        if not Bound(along, 0, extent).always_holds():
            limits.append((along, extent))
    source = _weighted(coords, [size(extents[:axis]) for axis in axes])
    derived = _weighted(coords, strides)
    # The algebra's own answer is the familiar one, but it may round up another mode.
    with contextlib.suppress(LayoutError):
        usual = operation(layout, tiler)
        same_offsets = not limits or known_equal(coalesce(usual), coalesce(derived))
        if known_equal(usual.shape, derived.shape) and same_offsets:
            return _Step(usual, source, limits)
    return _Step(derived, source, limits)


def _weighted(coords: Layout, weights: Sequence[Any]) -> Layout:
    """Return the layout of the sum of each coordinate times its weight."""

    def dot(stride: Any) -> Any:
        total = 0
        for axis, weight in enumerate(weights):
            total = plus(total, times(weight, component(stride, axis)))
        return total

    return _map_strides(dot, coords)


def _map_strides(function: Callable[[Any], Any], layout: Layout) -> Layout:
    strides = [function(stride) for stride in leaves(layout.stride)]
    return Layout(layout.shape, unflatten(strides, layout.shape))


def _zero(like: Layout) -> Layout:
    return _map_strides(lambda _: 0, like)


def _carry(bound: Bound, step: _Step, before: Layout) -> Bound:
    """Return an earlier bound in the new coordinates."""
    try:
        return bound.with_index(composition(bound.index, step.source))
    except LayoutError:
        # No strides say it, so it is evaluated in two steps, through the earlier index.
        whole = _whole_index(before, step.layout, step.source, 1)
        return bound.with_index(ComposedLayout(bound.index, 0, whole))


def _whole_index(before: Layout, after: Layout, source: Any, scale: Any) -> Layout:
    """Return the layout from the coordinates of `after` to `scale` times the index in `before`."""
    if isinstance(source, tuple):
        modes, extents = [], product_each(before.shape)
        for i, entry in enumerate(source):
            modes.append(_whole_index(before[i], after[i], entry, times(scale, size(extents[:i]))))
        return make_layout(*modes)
    index = Layout(after.shape) if source is None else source
    return _map_strides(lambda stride: times(stride, scale), index)
