"""Ways to make layouts other than from a shape and a stride, and the normal form of a tiler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar, cast

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.basis import Basis, Stride
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.coordinates import compact_stride
from cute_py.layout.flat import by_increasing_stride, flat_modes, with_zeros_settled
from cute_py.layout.integers.queries import Immutable, is_integer, is_one, is_static, is_zero, times
from cute_py.layout.layout import Layout, Major, concatenate, require_layout, unchecked_layout
from cute_py.layout.tuples import (
    IntTuple,
    as_int_tuple,
    as_shape,
    check_depth,
    leaves,
    product,
    show,
    unflatten,
    wrap,
)

T = TypeVar("T")
Tiler: TypeAlias = Int | Layout | tuple["Tiler", ...] | None
"""A layout, an integer n (the layout n:1), None (leave as it is), or a tuple of these, by mode."""


def make_layout(
    *modes: Layout | ComposedLayout | Stride | Major, stride: Stride | Major | None = None
) -> Layout:
    """Return the layout whose top-level modes are the given layouts; or `Layout(shape, stride)`.

    >>> print(make_layout(Layout(4, 2), Layout((2, 2), (1, 8))), make_layout((4, 8), (8, 1)))
    (4,(2,2)):(2,(1,8)) (4,8):(8,1)
    """
    parts: tuple[Any, ...] = modes if stride is None else (*modes, stride)
    if 1 <= len(parts) <= 2 and not isinstance(parts[0], Immutable):
        return Layout(*parts)
    return concatenate([require_layout(layout, "make_layout") for layout in parts])


def make_ordered_layout(shape: IntTuple, order: IntTuple | Major) -> Layout:
    """Return the compact layout in which the mode of lowest `order` is fastest.

    Modes of equal order, and those nested under one entry of it, go from left to right.

    >>> print(make_ordered_layout((8, 2, 4), (2, 0, 1)))
    (8,2,4):(8,1,2)
    """
    if isinstance(order, Major):
        return Layout(shape, order)
    shape = as_shape(shape)
    order = as_int_tuple(order, "an entry of the order")
    if not is_static(order):
        raise LayoutError(f"the order {show(order)} must be static")
    groups = _ordered_groups(shape, order)
    strides: list[IntTuple] = [0] * len(groups)
    start: Int = 1
    for position in sorted(range(len(groups)), key=leaves(order).__getitem__):
        strides[position] = compact_stride(groups[position], start=start)
        start = times(start, product(groups[position]))
    return unchecked_layout(shape, unflatten(strides, order))


def _ordered_groups(shape: IntTuple, order: IntTuple) -> list[IntTuple]:
    """Return the part of `shape` that lies under each integer of `order`."""
    if type(order) is not tuple:
        return [shape]
    if type(shape) is not tuple or len(shape) != len(order):
        raise LayoutError(f"the order {show(order)} does not match the modes of {show(shape)}")
    return [group for pair in zip(shape, order, strict=True) for group in _ordered_groups(*pair)]


def make_identity_layout(shape: IntTuple) -> Layout:
    """Return the layout that takes each coordinate of `shape` to itself, fully nested.

    >>> identity = make_identity_layout((4, 8))
    >>> print(identity, identity(9))
    (4,8):(1@0,1@1) (1, 2)
    """
    shape = as_shape(shape)
    return unchecked_layout(shape, _unit_strides(shape, ()))


def _unit_strides(shape: IntTuple, path: tuple[int, ...]) -> Stride:
    if type(shape) is tuple:
        return tuple(_unit_strides(mode, (*path, index)) for index, mode in enumerate(shape))
    return Basis(1, path) if path else 1


def as_tiler(value: object, depth: int = 0) -> Tiler:
    """Return user input as a tiler made of ints, layouts, None and tuples."""
    if (type(value) is int and value >= 0) or value is None or isinstance(value, Layout):
        return value
    if isinstance(value, (tuple, list)):
        check_depth(depth)
        return tuple([as_tiler(mode, depth + 1) for mode in value])
    if is_integer(value):
        return cast(Int, as_shape(value))
    raise LayoutError(
        f"a tiler is an integer, a Layout, None or a tuple of these, but got {value!r}"
    )


def pair_modes(
    layout: Layout, tiler: tuple[T, ...]
) -> tuple[Iterator[tuple[Layout, T]], list[Layout]]:
    """Return the modes of `layout` paired with those of `tiler`, and the modes left over."""
    modes = list(map(unchecked_layout, wrap(layout.shape), wrap(layout.stride)))
    if len(tiler) > len(modes):
        raise LayoutError(
            f"{show(tiler)} has {len(tiler)} modes, but {layout} has only {len(modes)}",
            "A tuple applies mode by mode. To treat it as one tile, pass Layout(shape).",
        )
    return zip(modes, tiler), modes[len(tiler) :]  # noqa: B905 (a keyword is slow)


def make_layout_like(layout: Layout | ComposedLayout) -> Layout:
    """Return the compact layout with the same shape and order of strides. Strides of 0 stay.

    >>> print(make_layout_like(Layout((4, 3, 8), (100, 0, 2))))
    (4,3,8):(8,0,1)
    """
    layout = require_layout(layout, "make_layout_like")
    modes = flat_modes(with_zeros_settled(layout))
    moving = [
        (extent, abs(step) if type(step) is int else step, position)
        for position, (extent, step) in enumerate(modes)
        if not is_zero(step) and not is_one(extent)
    ]
    strides: list[Int] = [0] * len(modes)
    start: Int = 1
    for extent, _, position in by_increasing_stride(layout, moving, "make_layout_like"):
        strides[position] = start
        start = times(start, extent)
    return unchecked_layout(layout.shape, unflatten(strides, layout.shape))
