"""Layouts made of the modes of another one, picked, transposed or made compact."""

from __future__ import annotations

import builtins
from typing import Any, cast, overload

from cute_py.errors import LayoutError
from cute_py.layout.algebra.complement import by_increasing_stride
from cute_py.layout.composed import ComposedLayout, HasLayout, LayoutOrTensor, pick_modes
from cute_py.layout.coordinates import kept_modes
from cute_py.layout.flat import flat_modes, with_zeros_settled
from cute_py.layout.integers.queries import is_one, is_zero, times
from cute_py.layout.layout import Layout, require_layout, unchecked_layout
from cute_py.layout.tuples import Coord, IntTuple, as_int_tuple, leaves, show, unflatten, wrap


def stride(layout: Layout | ComposedLayout | HasLayout, *mode: int) -> Any:
    """Return the stride of a layout or tensor. `mode` is a path into it.

    >>> stride(Layout((4, (2, 3))), 1, 1)
    8
    """
    layout = require_layout(getattr(layout, "layout", layout), "stride")
    for index in mode:
        layout = layout[index]
    return layout.stride


@overload
def zip(*operands: LayoutOrTensor) -> LayoutOrTensor: ...
@overload
def zip(*operands: IntTuple) -> tuple[Any, ...]: ...
def zip(*operands: Any) -> object:
    """Return the layout or int tuple whose mode (i, j) is mode (j, i) of the operand.

    Several operands stand for the one that has them as its modes.

    >>> print(zip(Layout(((2, 3), (4, 5)))), zip((1, 2), (3, 4)))
    ((2,4),(3,5)):((1,6),(2,24)) ((1, 3), (2, 4))
    """
    whole = operands[0] if len(operands) == 1 else operands
    if hasattr(whole, "_apply_layout_op"):
        return pick_modes(zip, whole)
    if not any(isinstance(operand, Layout) for operand in operands):
        return _transposed(as_int_tuple(whole))
    modes = [require_layout(mode, "zip") for mode in whole]
    return unchecked_layout(
        _transposed(tuple(mode.shape for mode in modes)),
        _transposed(tuple(mode.stride for mode in modes)),
    )


def _transposed(rows: IntTuple) -> IntTuple:
    if tuple not in map(type, wrap(rows)):
        return (rows,)
    if len({len(wrap(row)) for row in rows}) > 1:
        raise LayoutError(f"cannot zip the modes of {show(rows)}, whose ranks differ")
    return tuple(builtins.zip(*map(wrap, rows), strict=True))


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


def _dice(layout: Any, coord: Any) -> Any:
    if hasattr(layout, "_apply_layout_op"):
        return pick_modes(_dice, layout, coord)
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
        return pick_modes(filter_zeros, layout)
    modes = flat_modes(with_zeros_settled(layout))
    extents = [1 if is_zero(step) and not is_zero(extent) else extent for extent, step in modes]
    return cast(LayoutOrTensor, unchecked_layout(unflatten(extents, layout.shape), layout.stride))


def make_layout_like(layout: Layout | ComposedLayout) -> Layout:
    """Return the compact layout with the same shape and order of strides. Strides of 0 stay.

    >>> print(make_layout_like(Layout((4, 3, 8), (100, 0, 2))))
    (4,3,8):(8,0,1)
    """
    modes = flat_modes(with_zeros_settled(require_layout(layout, "make_layout_like")))
    moving = [
        (extent, abs(step) if type(step) is int else step, position)
        for position, (extent, step) in enumerate(modes)
        if not is_zero(step) and not is_one(extent)
    ]
    strides: list[Any] = [0] * len(modes)
    start: Any = 1
    for extent, _, position in by_increasing_stride(layout, moving, "make_layout_like"):
        strides[position], start = start, times(start, extent)
    return unchecked_layout(layout.shape, unflatten(strides, layout.shape))
