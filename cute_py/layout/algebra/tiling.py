"""Tiling: divides cut a layout into tiles, and products repeat a block by another layout."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.algebra.complement import Gaps, find_gaps
from cute_py.layout.algebra.compose import (
    compose,
    composition,
    outer_modes,
    split_nested,
    verify_by_enumeration,
)
from cute_py.layout.algebra.digits import Digits, SplitError, unsettled
from cute_py.layout.algebra.inverse import right_inverse
from cute_py.layout.basis import is_vector
from cute_py.layout.composed import LayoutOrTensor, LayoutT, Shaped, delegate, inner_layout
from cute_py.layout.flat import (
    Mode,
    filtered_modes,
    flat_modes,
    from_modes,
    is_empty,
    merge,
    require_offsets,
    transpose,
    with_positive_strides,
)
from cute_py.layout.integers.queries import (
    divide_up,
    if_multiple,
    is_one,
    is_static,
    is_zero,
    known_equal,
    known_multiple,
    known_sign,
    quotient,
    times,
)
from cute_py.layout.layout import (
    ColMajor,
    Layout,
    Major,
    Tiler,
    as_tiler,
    by_mode,
    concatenate,
    make_ordered_layout,
    require_layout,
    unchecked_layout,
)
from cute_py.layout.sizes import can_enumerate, offset_range, offsets, shape as shape_of, size
from cute_py.layout.tuples import IntTuple, as_shape, product, product_each, show, wrap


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


def logical_product(block: LayoutT, tiler: Tiler) -> LayoutT:
    """Return the layout of (position in a block, copy): `(block, complement(block) o tiler)`.

    Copies at different offsets of `tiler` never overlap. A tuple multiplies mode by mode, each
    mode without regard to the others.

    >>> print(logical_product(Layout((2, 2), (4, 1)), 6))
    ((2,2),(2,3)):((4,1),(2,8))
    """
    return _on_block(_multiply, block, as_tiler(tiler))


def zipped_product(block: LayoutT, tiler: Tiler) -> LayoutT:
    """Return `logical_product` arranged as ((block modes), (copy modes)).

    >>> print(zipped_product(Layout((2, 2)), Layout((3, 4))))
    ((2,2),(3,4)):((1,2),(4,12))
    """
    return arrange(logical_product(block, tiler), tiler, 0)


def tiled_product(block: LayoutT, tiler: Tiler) -> LayoutT:
    """Return `logical_product` arranged as ((block modes), copy modes...).

    >>> print(tiled_product(Layout((2, 2)), Layout((3, 4))))
    ((2,2),3,4):((1,2),4,12)
    """
    return arrange(logical_product(block, tiler), tiler, 1)


def flat_product(block: LayoutT, tiler: Tiler) -> LayoutT:
    """Return `logical_product` arranged as (block modes..., copy modes...).

    >>> print(flat_product(Layout((2, 2)), Layout((3, 4))))
    (2,2,3,4):(1,2,4,12)
    """
    return arrange(logical_product(block, tiler), tiler, 2)


def blocked_product(block: LayoutT, layout: Layout) -> LayoutT:
    """Return the product whose mode i is (mode i of the block, mode i of the copies).

    >>> print(blocked_product(Layout((2, 2)), Layout((3, 4))))
    ((2,3),(2,4)):((1,4),(2,12))
    """
    return _on_block(partial(_interleave, block_first=True), block, layout)


def raked_product(block: LayoutT, layout: Layout) -> LayoutT:
    """Return the product whose mode i is (mode i of the copies, mode i of the block).

    >>> print(raked_product(Layout((2, 2)), Layout((3, 4))))
    ((3,2),(4,2)):((4,1),(12,2))
    """
    return _on_block(partial(_interleave, block_first=False), block, layout)


def tile_to_shape(
    block: LayoutT, shape: IntTuple, order: IntTuple | Major | None = None
) -> LayoutT:
    """Return the blocked product that has the mode sizes of `shape`.

    The copies are laid out by `order`, as in `make_ordered_layout`; column-major by default.

    >>> print(tile_to_shape(Layout((3, 4)), (6, 8)))
    ((3,2),(4,2)):((1,12),(3,24))
    """
    inner = inner_layout(block, "tile_to_shape")
    targets = product_each(as_shape(shape))
    if len(inner) > len(targets):
        raise LayoutError(f"cannot tile {inner} to {show(shape)}, which has fewer modes")
    counts = []
    extents = product_each(padded_to_rank(inner, len(targets)).shape)
    for mode, (target, extent) in enumerate(zip(targets, extents, strict=True)):
        if not known_multiple(target, extent):
            raise LayoutError(
                f"cannot tile {inner} to {show(shape)}: in mode {mode}, {target} is not "
                f"{'a' if is_static((target, extent)) else 'known to be a'} multiple of {extent}",
                if_multiple(target, extent) or "Round the shape up, or use a smaller block.",
            )
        counts.append(1 if is_zero(extent) else quotient(target, extent))
    copies = make_ordered_layout(tuple(counts), ColMajor if order is None else order)
    return blocked_product(block, copies)


def _multiply(block: Layout, tiler: Tiler) -> Layout:
    if tiler is None:
        return block
    if isinstance(tiler, tuple):
        return by_mode(_multiply, block, tiler)
    copies = _copies(block, tiler if isinstance(tiler, Layout) else Layout(tiler))
    return concatenate((block, copies))


def _copies(block: Layout, tiler: Layout) -> Layout:
    """Return the offsets of the copies of `block`, with the coordinates of `tiler`."""
    require_offsets(tiler, filtered_modes(tiler), "a product")
    gaps = find_gaps(block)
    free = merge([*gaps.modes, (2, gaps.span)])  # the last mode extends as far as is needed
    try:
        if is_static(block) and is_static(tiler):
            least, greatest = offset_range(tiler)
            count = divide_up(product(block.shape) * (greatest - least + 1), gaps.span)
            if count == 1 and greatest - least < product([extent for extent, _ in gaps.modes]):
                free = merge(gaps.modes)  # as in C++, which shows in the strides of size-1 modes
        if len(free) > 1 and len({known_sign(step) for _, step in filtered_modes(tiler)}) > 1:
            # Copies on both sides of 0 are as far apart as with every stride made positive.
            compose(from_modes(free), with_positive_strides(tiler))
        return compose(from_modes(free), tiler)
    except SplitError as error:
        raise LayoutError(
            f"cannot multiply {block} by {tiler}: {error}",
            f"The block leaves room for copies at {from_modes(free)}. Choose extents and strides "
            "for the tiler that divide those extents.",
        ) from None


def _interleave(block: Layout, layout: Layout, block_first: bool) -> Layout:
    require_layout(layout, "a product")
    if type((block if block_first else layout).shape) is not tuple and len(block) == len(layout):
        # As in C++, a bare integer pairs with the other side whole, parentheses and all.
        copies = _copies(block, layout)
        return concatenate([concatenate((block, copies) if block_first else (copies, block))])
    rank = max(len(block), len(layout))
    block = padded_to_rank(block, rank)
    copies = _copies(block, padded_to_rank(layout, rank))
    halves = (block, copies) if block_first else (copies, block)
    return concatenate([concatenate(pair) for pair in zip(*halves, strict=True)])


def padded_to_rank(layout: Layout, rank: int) -> Layout:
    """Return `layout` with as many modes of size 1 after it as give it `rank`."""
    return concatenate([*layout] + [unchecked_layout(1, 0)] * (rank - len(layout)))


def make_layout_tv(
    thr_layout: Layout | IntTuple, val_layout: Layout | IntTuple
) -> tuple[tuple[int | Any, ...], Layout]:
    """Return the tile in which each thread has a block of values, and who owns what in it.

    `thr_layout` gives the thread at each block, and `val_layout` the value at each place in a
    block. The layout takes (thread, value) to a column-major index into the tile.

    >>> print(*make_layout_tv(Layout((4, 32), (32, 1)), Layout((4, 8), (8, 1))))
    (16, 256) ((32,4),(8,4)):((128,4),(16,1))
    """
    threads, values = (x if isinstance(x, Layout) else Layout(x) for x in (thr_layout, val_layout))
    for role, layout in (("thread", threads), ("value", values)):
        if not known_equal(size(right_inverse(layout)), size(layout)):
            raise LayoutError(f"the {role} layout {layout} must give each {role} one place")
    owners = raked_product(threads, values)
    layout_tv = composition(right_inverse(owners), Layout((size(threads), size(values))))
    return product_each(owners.shape), layout_tv


def _on_block(operation: Callable[..., Layout], block: LayoutT, tiler: Tiler) -> LayoutT:
    """Return `operation(block, tiler)`. A composed block keeps its outer function."""
    inner = operation(inner_layout(block, "a product"), tiler)
    return cast(LayoutT, block._with_inner(inner))
