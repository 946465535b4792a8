"""The products, which repeat a block by another layout, and the thread-value layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from cute_py.errors import LayoutError
from cute_py.layout.algebra.complement import find_gaps
from cute_py.layout.algebra.compose import compose, composition
from cute_py.layout.algebra.digits import SplitError
from cute_py.layout.algebra.divide import arrange
from cute_py.layout.algebra.inverse import right_inverse
from cute_py.layout.composed import LayoutT, inner_layout
from cute_py.layout.flat import from_modes, merge, mirrored, moving_modes, require_offsets
from cute_py.layout.integers.queries import (
    divide_up,
    if_multiple,
    is_static,
    is_zero,
    known_equal,
    known_multiple,
    known_sign,
    quotient,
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
from cute_py.layout.sizes import offset_range, size
from cute_py.layout.tuples import IntTuple, as_shape, product, product_each, show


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
    require_offsets(tiler, moving_modes(tiler), "a product")
    gaps = find_gaps(block)
    free = merge([*gaps.modes, (2, gaps.span)])  # the last mode extends as far as is needed
    try:
        if is_static(block) and is_static(tiler):
            least, greatest = offset_range(tiler)
            count = divide_up(product(block.shape) * (greatest - least + 1), gaps.span)
            if count == 1 and greatest - least < product([extent for extent, _ in gaps.modes]):
                free = merge(gaps.modes)  # as in C++, which shows in the strides of size-1 modes
        if len(free) > 1 and len({known_sign(step) for _, step in moving_modes(tiler)}) > 1:
            # Copies on both sides of 0 are as far apart as with every stride made positive.
            compose(from_modes(free), mirrored(tiler))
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
