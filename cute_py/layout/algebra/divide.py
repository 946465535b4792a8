"""The divides, which cut a layout into tiles and index those tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.algebra.complement import Gaps, find_gaps
from cute_py.layout.algebra.compose import outer_modes, split_nested, verify_by_enumeration
from cute_py.layout.algebra.digits import Digits, SplitError, unsettled
from cute_py.layout.basis import is_vector
from cute_py.layout.composed import LayoutOrTensor, Shaped, delegate
from cute_py.layout.enumeration import can_enumerate, offsets
from cute_py.layout.flat import (
    Mode,
    flat_modes,
    from_modes,
    is_empty,
    merge,
    require_offsets,
    transpose,
)
from cute_py.layout.integers.queries import (
    divide_up,
    is_one,
    is_static,
    is_zero,
    known_equal,
    known_multiple,
    quotient,
    times,
)
from cute_py.layout.layout import Layout, Tiler, as_tiler, by_mode, concatenate, unchecked_layout
from cute_py.layout.sizes import shape as shape_of, size
from cute_py.layout.tuples import wrap


def logical_divide(layout: LayoutOrTensor, tiler: Tiler) -> LayoutOrTensor:
    """Return the layout of (position in a tile, tile): `layout o (tiler, complement(tiler))`.

    A tuple divides mode by mode, and keeps a mode at None or beyond its end. No element is lost:
    the number of tiles is rounded up, within an inner mode if that is where the tile ends, so the
    last tiles may overhang.

    >>> print(logical_divide(Layout(10), 4))
    (4,3):(1,4)
    >>> print(logical_divide(Layout((6, 8)), (2, 4)))
    ((2,3),(4,2)):((1,2),(6,24))
    """
    if not isinstance(layout, Layout):
        return delegate(logical_divide, layout, tiler)
    return layout._with_inner(_divide(layout, as_tiler(tiler)))


def zipped_divide(layout: LayoutOrTensor, tiler: Tiler) -> LayoutOrTensor:
    """Return `logical_divide` arranged as ((tile modes), (rest modes)).

    >>> print(zipped_divide(Layout((6, 8)), (2, 4)))
    ((2,4),(3,2)):((1,6),(2,24))
    """
    return arrange(logical_divide(layout, tiler), tiler, 0)


def tiled_divide(layout: LayoutOrTensor, tiler: Tiler) -> LayoutOrTensor:
    """Return `logical_divide` arranged as ((tile modes), rest modes...).

    >>> print(tiled_divide(Layout((6, 8)), (2, 4)))
    ((2,4),3,2):((1,6),2,24)
    """
    return arrange(logical_divide(layout, tiler), tiler, 1)


def flat_divide(layout: LayoutOrTensor, tiler: Tiler) -> LayoutOrTensor:
    """Return `logical_divide` arranged as (tile modes..., rest modes...).

    >>> print(flat_divide(Layout((6, 8)), (2, 4)))
    (2,4,3,2):(1,6,2,24)
    """
    return arrange(logical_divide(layout, tiler), tiler, 2)


def _divide(layout: Layout, tiler: Tiler) -> Layout:
    if tiler is None:
        return layout
    if isinstance(tiler, tuple):
        return by_mode(_divide, layout, tiler)
    modes = outer_modes(layout)
    static = all(type(extent) is int for extent, _ in modes)
    if len(modes) > 1 and is_empty(modes):
        modes = [(0, modes[0][1])]
    elif not static and is_one(modes[-1][0]):
        modes.pop()  # lets a dynamic extent before a last mode of size 1 overhang
    if not isinstance(tiler, Layout):
        if len(modes) == 1 and not is_zero(tiler):
            return _divide_mode(*modes[0], tiler)
        tiler = unchecked_layout(tiler, 0 if is_one(tiler) else 1)
    require_offsets(tiler, flat_modes(tiler), "a divide's tiler")
    try:
        gaps = find_gaps(tiler)
        if static and is_static(tiler.shape) and is_static(tiler.stride):
            return _divide_static(modes, tiler, gaps)
        return _divide_dynamic(modes, tiler, gaps)
    except LayoutError as error:
        raise LayoutError(f"cannot divide {layout}: {error.problem}", error.advice) from None
    except SplitError as error:
        raise LayoutError(
            f"cannot divide {layout} by {tiler}: {error}",
            f"The layout coalesces to {from_modes(modes)}. Choose a tile without holes that "
            "divides its extents, or divide mode by mode with a tuple.",
        ) from None


def _divide_mode(extent: Int, stride: Int, tile: Int) -> Layout:
    """Divide one mode by an integer: by far the commonest case, and one that cannot fail."""
    count = divide_up(extent, tile)
    # A mode of size 1 gets stride 0 as in C++, unless it must show coordinates past its end.
    keep = type(stride) is not int and is_vector(stride)
    within = 0 if is_one(tile) and not keep else stride
    between = 0 if is_one(count) and not keep else times(stride, tile)
    return unchecked_layout((tile, count), (within, between))


def _divide_static(modes: list[Mode], tiler: Layout, gaps: Gaps) -> Layout:
    count: Int = 1
    span = gaps.span
    for extent, _ in modes:
        count *= -(-extent // span)
        span = -(-span // extent) if extent else 1
    inner = concatenate((tiler, gaps.repeated(count)))
    digits = Digits(modes)
    result = unchecked_layout(*split_nested(digits.split, inner.shape, inner.stride))
    # If every value of every digit is reached, then an uneven step or a carry is only overhang.
    missed = digits.missed()
    if missed:
        outer = from_modes(modes)
        if digits.missed(by_offset=True) and not _reaches_all(result, outer):
            raise SplitError(missed)
        if doubt := digits.doubt():
            verify_by_enumeration(doubt, outer, inner, result)
    elif place := digits.rounded_up_place():
        # A mode that steps over a rounded digit has counted it by its old extent.
        skips = any(extent > 1 and step >= place for extent, step in flat_modes(inner))
        if skips and (doubt := digits.doubt()):
            verify_by_enumeration(doubt, from_modes(modes), inner, result)
    return result


def _reaches_all(result: Layout, layout: Layout) -> bool:
    """Return whether `result` has every offset of `layout`, as it may if that repeats them."""
    if any(is_vector(stride) for _, stride in flat_modes(layout)):
        return False
    return can_enumerate(result, layout) and bool(np.isin(offsets(layout), offsets(result)).all())


def _divide_dynamic(modes: list[Mode], tiler: Layout, gaps: Gaps) -> Layout:
    """Divide where only the last mode may be rounded up, since other results depend on values."""
    if gaps.padded:
        problem = "the tiler's gaps may not be whole multiples of the modes beneath them"
        raise SplitError(unsettled(problem, *gaps.padded))
    digits = Digits(modes)
    tile = unchecked_layout(*split_nested(digits.split, tiler.shape, tiler.stride))
    rest: list[Mode] = []
    for gap in merge(gaps.modes):
        rest += flat_modes(unchecked_layout(*digits.split(*gap)))
    if doubt := digits.doubt():
        raise SplitError(doubt)
    span = gaps.span
    for extent, stride in modes[:-1]:
        if known_multiple(extent, span):
            rest.append((quotient(extent, span), times(stride, span)))
            span = 1
        elif known_multiple(span, extent):
            span = quotient(span, extent)
        elif type(extent) is int and type(span) is int and span < extent:
            rest.append((divide_up(extent, span), times(stride, span)))
            span = 1
        else:
            needed = (span, extent) if type(extent) is int else (extent, span)
            raise SplitError(unsettled(f"a tile may end within mode {extent}:{stride}", *needed))
    extent, stride = modes[-1]
    rest.append((divide_up(extent, span), times(stride, span)))
    return concatenate((tile, from_modes([mode for mode in rest if not is_one(mode[0])])))


def arrange(
    layout: LayoutOrTensor, tiler: Tiler, unpacked: int, like: Layout | None = None
) -> LayoutOrTensor:
    """Return a logical divide or product zipped, with its last `unpacked` groups spread out.

    A group that has a single mode stays as it is. If `layout` splits the leaves of the real result
    further, as a tensor's bounds may, pass that result as `like`.
    """
    if not isinstance(layout, Layout):
        return delegate(arrange, layout, tiler, unpacked, like)
    shape, stride = _unzip(layout.shape, layout.stride, tiler)
    guide = shape if like is None else _unzip(like.shape, like.stride, tiler)[0]
    for group in (1, 0)[:unpacked]:
        if len(wrap(guide[group])) != 1:
            shape = shape[:group] + wrap(shape[group]) + shape[group + 1 :]
            stride = stride[:group] + wrap(stride[group]) + stride[group + 1 :]
    return layout._with_inner(unchecked_layout(shape, stride))


def _unzip(shape: Any, stride: Any, tiler: Tiler) -> tuple[Any, Any]:
    """Gather the first halves and the second halves of the pairs that `tiler` made."""
    if isinstance(tiler, (tuple, list)):
        shapes, strides = map(transpose, transpose(map(_unzip, shape, stride, tiler)))
        rest_shape = shapes[1] + shape[len(tiler) :]
        rest_stride = strides[1] + stride[len(tiler) :]
        return (shapes[0], rest_shape), (strides[0], rest_stride)
    if type(shape) is not tuple or len(shape) != 2:
        raise LayoutError(
            f"None in the tiler reads the mode {unchecked_layout(shape, stride)} as (tile, rest), "
            "so it must have 2 modes",
            "Use the mode's size to keep it whole in the tile, or 1 to keep it in the rest.",
        )
    return shape, stride


def evenly_divides(shape: Shaped, tiler: Tiler) -> bool:
    """Return whether tiles are known to cover a shape with no overhang.

    >>> evenly_divides((128, 96), (64, 32)), evenly_divides((128, 96), (64, 64))
    (True, False)
    """
    whole = Layout(shape_of(shape))
    return known_equal(size(logical_divide(whole, tiler)), size(whole))
