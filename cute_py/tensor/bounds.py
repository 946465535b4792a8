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


def in_bounds_at(bounds: tuple[Bound, ...], coord: Any) -> Any:
    """Return whether the element at `coord` meets every bound."""
    result: Bool = True
    for bound in bounds:
        result = result & (bound.position(coord) < bound.limit)
    return result


Operation = Callable[[Layout, Tiler], Layout]
REACH_HINT = "A composition reaches that far; take a range with `t[lo:hi]`"
_RETILINGS = (algebra.composition, algebra.logical_divide)
_REGROUPINGS: tuple[object, ...] = (algebra.select, algebra.group_modes)
_RESHAPES = (algebra.arrange, algebra.coalesce, algebra.flatten)
PREDICATED_OPERATIONS = (*_RETILINGS, *_REGROUPINGS, *_RESHAPES)
"""Those that bounds can follow. The others drop or reorder indices."""


def apply_with_bounds(
    operation: Callable[..., Layout],
    layout: Layout | ComposedLayout,
    bounds: tuple[Bound, ...],
    *args: Any,
) -> tuple[Layout | ComposedLayout, tuple[Bound, ...], indexing.Indices]:
    """Return `operation(layout, *args)`, its bounds, and the run-time indices left to check.

    A divide may overhang, and so adds bounds. A composition may not, and so adds indices.
    """
    inner = algebra.inner_layout(layout, "a tensor")
    if operation not in _RETILINGS:
        followed = (_follow(bound, inner, operation, *args) for bound in bounds)
        return operation(layout, *args), tuple(followed), ()
    tiler = algebra.as_tiler(args[0])
    step = _retile(operation, inner, tiler)
    indices = _furthest_indices(step, inner, tiler) if operation is algebra.composition else ()
    result = [_carry(bound.addressed_by(tiler, inner.shape), step, inner) for bound in bounds]
    if operation is algebra.logical_divide:
        result += [Bound(index, 0, limit) for index, limit in step.limits]
    kept = tuple(bound for bound in result if not bound.always_holds())
    return layout._with_inner(step.layout), kept, indices


def _follow(bound: Bound, layout: Layout, operation: Callable[..., Layout], *args: Any) -> Bound:
    """Return a bound after an operation that only regroups or picks the modes of `layout`."""
    if operation is algebra.arrange:
        tiler, unpacked, _ = args
        return bound.with_index(algebra.arrange(bound.index, tiler, unpacked, like=layout))
    if operation in _REGROUPINGS:
        return bound.with_index(operation(bound.addressed_by((None,), layout.shape).index, *args))
    # Coalescing and flattening keep each element's index, and only change the shape.
    index = Layout(operation(layout, *args).shape)
    return _carry(bound, _Retiled(index, index), layout)


def _furthest_indices(step: _Retiled, layout: Layout, tiler: Tiler) -> indexing.Indices:
    indices = []
    for index, limit in step.limits:
        reaches = [times(stride, extent - 1) for extent, stride in algebra.flat_modes(index)]
        last = functools.reduce(plus, reaches)
        if algebra.known_at_most(limit, last) and not algebra.is_zero(size(index)):
            raise LayoutError(
                f"composing with {algebra.show(tiler)} reaches past the last element of {layout}",
                "Its strides count the tensor's elements, not memory. Take rows with `t[lo:hi]`, "
                "or a tile that may overhang with cute.local_tile.",
            )
        indices.append(indexing.Index(last, limit, REACH_HINT))
    return tuple(indices)


@dataclass
class _Retiled:
    """A retiled mode. All its layouts have one shape."""

    layout: Layout
    source: Tiler = None
    """Where each element was before: an index layout, or a tuple of those by mode."""
    limits: Sequence[tuple[Layout, Int]] = ()


def _retile(operation: Operation, layout: Layout, tiler: Tiler) -> _Retiled:
    if tiler is None:
        return _Retiled(layout)
    if not isinstance(tiler, tuple):
        return _retile_mode(operation, layout, tiler)
    pairs, untouched = algebra.pair_modes(layout, tiler)
    steps = [_retile(operation, mode, entry) for mode, entry in pairs]
    if operation is not algebra.composition:
        steps += [_Retiled(mode) for mode in untouched]
    limits = []
    for owner in steps:
        for index, limit in owner.limits:
            parts = [index if x is owner else _map_strides(lambda _: 0, x.layout) for x in steps]
            limits.append((algebra.make_layout(*parts), limit))
    modes = algebra.make_layout(*(step.layout for step in steps))
    return _Retiled(modes, tuple(step.source for step in steps), limits)


def _retile_mode(operation: Operation, layout: Layout, tiler: Tiler) -> _Retiled:
    for extent, stride in algebra.flat_modes(tiler) if isinstance(tiler, Layout) else ():
        if algebra.known_sign(stride) == -1 and not algebra.known_equal(extent, 1):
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
        entries = algebra.as_coord(stride, (0,) * len(weights))
        return functools.reduce(plus, map(times, weights, entries))

    return _map_strides(dot, coords)


def _map_strides(function: Callable[[Int], Int], layout: Layout) -> Layout:
    return Layout(layout.shape, algebra.transform_leaf(function, layout.stride))


def _carry(bound: Bound, step: _Retiled, before: Layout) -> Bound:
    """Return an earlier bound in the new coordinates."""
    try:
        return bound.with_index(algebra.composition(bound.index, step.source))
    except LayoutError:
        # No strides express it, so it is evaluated in two steps, through the earlier index.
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
