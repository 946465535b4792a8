"""Operations that regroup, simplify or pick modes and leave the offsets as they are."""

import builtins
from collections.abc import Sequence
from typing import Any, overload

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.basis import is_vector
from cute_py.layout.composed import ComposedLayout, LayoutHolder, LayoutOrTensor, LayoutT, delegate
from cute_py.layout.coordinates import kept_modes
from cute_py.layout.flat import (
    by_increasing_stride,
    flat_modes,
    from_modes,
    is_empty,
    merge,
    merge_moving,
    specialize_zero_strides,
    with_strides,
)
from cute_py.layout.integers.queries import is_integer, is_one, is_zero, require_nonzero, times
from cute_py.layout.layout import (
    Layout,
    by_mode,
    concatenate,
    require_layout,
    slice_layout,
    unchecked_layout,
)
from cute_py.layout.tuples import Coord, IntTuple, as_int_tuple, leaves, show, unflatten, wrap


def coalesce(layout: LayoutOrTensor, profile: Coord = None) -> LayoutOrTensor:
    """Return the layout with the fewest modes that has the same offset at every index.

    With a `profile`, each mode at which it has an integer is coalesced by itself.

    >>> print(coalesce(Layout((2, (1, 6)), (1, (6, 2)))))
    12:1
    >>> print(coalesce(Layout((2, (1, 6)), (1, (6, 2))), (1, 1)))
    (2,6):(1,2)
    """
    if not isinstance(layout, Layout):
        return delegate(coalesce, layout, profile)
    if profile is not None and isinstance(profile, (tuple, list)):
        return layout._with_inner(by_mode(coalesce, layout, profile))
    modes = flat_modes(layout)
    merged = merge(modes)
    if not merged and modes and is_vector(modes[-1][1]):
        merged = modes[-1:]  # coordinates past the end must still grow
    return layout._with_inner(from_modes(merged))


def filter(layout: LayoutOrTensor, profile: Coord = None) -> LayoutOrTensor:
    """Return `layout` coalesced and without its modes of stride 0, which only repeat offsets.

    >>> print(filter(Layout((4, 3, 2), (1, 0, 4))))
    8:1
    """
    if not isinstance(layout, Layout):
        return delegate(filter, layout, profile)
    if isinstance(profile, (tuple, list)):
        return layout._with_inner(by_mode(filter, layout, profile))
    modes = flat_modes(specialize_zero_strides(layout))
    if is_empty(modes):
        return layout._with_inner(Layout(0, 0))  # dropping the empty mode would invent offsets
    for extent, stride in modes:
        if type(extent) is not int or type(stride) is not int:
            require_nonzero(extent if is_zero(stride) else stride, layout, "filter")
    return layout._with_inner(from_modes(merge_moving(modes)))


@overload
def flatten(layout: LayoutOrTensor) -> LayoutOrTensor: ...
@overload
def flatten(layout: IntTuple) -> Any: ...
def flatten(layout: Layout | LayoutHolder | IntTuple) -> object:
    """Return a layout, tensor or int tuple without its nesting. An integer stays an integer.

    >>> print(flatten(Layout(((2, 8), 16), ((1, 32), 2))), flatten((1, (2, 3))))
    (2,8,16):(1,32,2) (1, 2, 3)
    """
    if isinstance(layout, Layout):
        if type(layout.shape) is not tuple:
            return layout
        return unchecked_layout(leaves(layout.shape), leaves(layout.stride))
    if isinstance(layout, (tuple, list)):
        return leaves(layout)
    return layout if is_integer(layout) else delegate(flatten, layout)


def group_modes(layout: LayoutOrTensor, begin: int, end: int) -> LayoutOrTensor:
    """Return `layout` with its modes `begin <= i < end` nested as one. Negatives count back.

    >>> print(group_modes(Layout((2, 3, 4)), 0, 2))
    ((2,3),4):((1,2),6)
    """
    if not isinstance(layout, Layout):
        return delegate(group_modes, layout, begin, end)
    modes = list(layout)
    bounds = as_int_tuple((begin, end), "a mode index")
    if all(type(bound) is int for bound in bounds):
        first, stop = (bound + len(modes) if bound < 0 else bound for bound in bounds)
        if 0 <= first < stop <= len(modes):
            modes[first:stop] = [concatenate(modes[first:stop])]
            return layout._with_inner(concatenate(modes))
    raise LayoutError(
        f"cannot group modes {begin} up to {end} of {layout}, which has {len(modes)} modes",
        "The range must hold at least one mode, and `end` is not part of it.",
    )


def select(layout: LayoutOrTensor, modes: Sequence[int]) -> LayoutOrTensor:
    """Return the layout made of the given top-level modes, in that order.

    >>> print(select(Layout((2, 3, 4)), (2, 0)))
    (4,2):(6,1)
    """
    if not isinstance(layout, Layout):
        return delegate(select, layout, modes)
    picked = [layout[mode] for mode in wrap(as_int_tuple(modes, "a mode index"))]
    return layout._with_inner(concatenate(picked))


@overload
def append(layout: LayoutT, mode: Layout) -> LayoutT: ...
@overload
def append(layout: IntTuple, mode: IntTuple) -> tuple[Any, ...]: ...
def append(layout: object, mode: object) -> object:
    """Return a layout or int tuple with `mode` as a new last mode.

    >>> print(append(Layout(4, 1), Layout(2, 8)), append(4, 2))
    (4,2):(1,8) (4, 2)
    """
    if isinstance(layout, ComposedLayout):
        return layout._with_inner(append(layout.inner, require_layout(mode, "append")))
    if isinstance(layout, Layout) or hasattr(layout, "layout"):
        return concatenate([*require_layout(layout, "append"), require_layout(mode, "append")])
    return (*wrap(as_int_tuple(layout)), as_int_tuple(mode))


@overload
def prepend(layout: LayoutT, mode: Layout) -> LayoutT: ...
@overload
def prepend(layout: IntTuple, mode: IntTuple) -> tuple[Any, ...]: ...
def prepend(layout: object, mode: object) -> object:
    """Return a layout or int tuple with `mode` as a new first mode.

    >>> print(prepend(Layout(4, 1), Layout(2, 8)), prepend(4, 2))
    (2,4):(8,1) (2, 4)
    """
    if isinstance(layout, ComposedLayout):
        return layout._with_inner(prepend(layout.inner, require_layout(mode, "prepend")))
    if isinstance(layout, Layout) or hasattr(layout, "layout"):
        return concatenate([require_layout(mode, "prepend"), *require_layout(layout, "prepend")])
    return (as_int_tuple(mode), *wrap(as_int_tuple(layout)))


def slice_and_offset(coord: Coord, layout: LayoutT) -> tuple[LayoutT, Int]:
    """Return the modes at which `coord` is None, and the offset that its other entries select.

    A composed layout keeps that offset inside, and 0 is returned with it.

    >>> row, offset = slice_and_offset((2, None), Layout((3, 5), (5, 1)))
    >>> print(row, offset)
    (5):(1) 10
    """
    if isinstance(coord, Layout | ComposedLayout):
        raise LayoutError(f"{coord} is no coordinate", "The order is (coord, layout), as in C++.")
    if isinstance(layout, ComposedLayout):
        return layout._sliced(coord), 0
    modes, offset = slice_layout(coord, require_layout(layout, "slice_and_offset"))
    return layout._with_inner(modes), offset


@overload
def zip(*operands: LayoutOrTensor) -> LayoutOrTensor: ...
@overload
def zip(*operands: IntTuple) -> tuple[Any, ...]: ...
def zip(*operands: object) -> object:
    """Return the layout or int tuple whose mode (i, j) is mode (j, i) of the operand.

    Several operands stand for the one that has them as its modes.

    >>> print(zip(Layout(((2, 3), (4, 5)))), zip((1, 2), (3, 4)))
    ((2,4),(3,5)):((1,6),(2,24)) ((1, 3), (2, 4))
    """
    whole = operands[0] if len(operands) == 1 else operands
    if isinstance(whole, LayoutHolder):
        return delegate(zip, whole)
    if not any(isinstance(operand, Layout) for operand in operands):
        return _transposed(as_int_tuple(whole))
    rows = whole if isinstance(whole, Layout) else operands
    modes = [require_layout(mode, "zip") for mode in rows]
    return unchecked_layout(
        _transposed(tuple(mode.shape for mode in modes)),
        _transposed(tuple(mode.stride for mode in modes)),
    )


def _transposed(rows: IntTuple) -> IntTuple:
    if tuple not in map(type, wrap(rows)):
        return (rows,)
    if len({len(wrap(row)) for row in wrap(rows)}) > 1:
        raise LayoutError(f"cannot zip the modes of {show(rows)}, whose ranks differ")
    return tuple(builtins.zip(*map(wrap, wrap(rows)), strict=True))


@overload
def dice(coord: Coord, layout: LayoutOrTensor) -> LayoutOrTensor: ...
@overload
def dice(coord: Coord, layout: IntTuple) -> Any: ...
def dice(coord: Coord, layout: object) -> object:
    """Return the modes of a layout or int tuple that slicing drops: where `coord` is not None.

    >>> print(dice((1, None, 1), Layout((2, 3, 4))), dice((1, None, 1), (128, 64, 32)))
    (2,4):(1,6) (128, 32)
    """
    return _dice(layout, coord)


def _dice(layout: object, coord: Coord) -> object:
    if isinstance(layout, LayoutHolder):
        return delegate(_dice, layout, coord)
    opposite = unflatten([1 if entry is None else None for entry in leaves(coord)], coord)
    if isinstance(layout, Layout):
        return unchecked_layout(*kept_modes(opposite, layout.shape, layout.stride))
    values = as_int_tuple(layout)
    return kept_modes(opposite, values, values)[0]


def filter_zeros(layout: LayoutOrTensor) -> LayoutOrTensor:
    """Return `layout` with extent 1 wherever its stride is 0: the same offsets and nesting.

    >>> print(filter_zeros(Layout((4, (3, 2)), (1, (0, 4)))))
    (4,(1,2)):(1,(0,4))
    """
    if not isinstance(layout, Layout):
        return delegate(filter_zeros, layout)
    modes = flat_modes(specialize_zero_strides(layout))
    extents = [1 if is_zero(step) and not is_zero(extent) else extent for extent, step in modes]
    return layout._with_inner(unchecked_layout(unflatten(extents, layout.shape), layout.stride))


def make_layout_like(layout: Layout | ComposedLayout) -> Layout:
    """Return the compact layout with the same shape and order of strides. Strides of 0 stay.

    >>> print(make_layout_like(Layout((4, 3, 8), (100, 0, 2))))
    (4,3,8):(8,0,1)
    """
    layout = require_layout(layout, "make_layout_like")
    modes = flat_modes(specialize_zero_strides(layout))
    strided = [
        (extent, abs(step) if type(step) is int else step, position)
        for position, (extent, step) in enumerate(modes)
        if not is_zero(step) and not is_one(extent)
    ]
    strides: list[Int] = [0] * len(modes)
    start: Int = 1
    for extent, _, position in by_increasing_stride(layout, strided, "make_layout_like"):
        strides[position] = start
        start = times(start, extent)
    return with_strides(layout, strides)
