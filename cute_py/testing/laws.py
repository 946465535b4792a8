"""The laws of composition, the complement, the inverses and the operations that keep offsets."""

from __future__ import annotations

import math
from itertools import count, pairwise
from typing import Any

from cute_py.layout import (
    ComposedLayout,
    IntTuple,
    Layout,
    Swizzle,
    Tiler,
    as_factor,
    as_int_tuple,
    as_integer,
    as_shape,
    as_tiler,
    match_modes,
    pair_modes,
    unflatten,
)
from cute_py.testing.claims import Claim
from cute_py.testing.evaluation import (
    AnyLayout,
    at,
    gaps,
    integers,
    modes,
    offsets,
    ordered_strides,
    require_small,
    size,
    strided,
    sums,
    through,
    values,
)


def check_composition(layout: AnyLayout | Swizzle, tiler: Tiler, result: AnyLayout) -> None:
    """Check that `result` has the coordinates of `tiler`, and `result(i) == layout(tiler(i))`.

    >>> check_composition(Layout((4, 2), (1, 10)), Layout((3, 2), (1, 2)), Layout((3, 2), (1, 2)))
    Traceback (most recent call last):
    AssertionError: composition((4,2):(1,10), (3,2):(1,2)) = (3,2):(1,2)
    breaks the clause 'composition': at index 5, the result is 4, but should be 10
    """
    claim = Claim("composition", (layout, tiler), result)
    if isinstance(layout, Swizzle):
        layout = ComposedLayout(layout, 0, Layout(1, 1))
    claim.layouts(layout, result, composed=True)
    shape, expected = _composed(strided(layout), as_tiler(tiler))
    claim.refines(result.shape, shape)
    claim.equal("composition", "the result", values(result), through(layout, expected))


def _composed(layout: Layout, tiler: Tiler) -> tuple[IntTuple, list[int]]:
    """Return the shape and the offsets that a composition must have."""
    if tiler is None:
        return layout.shape, values(layout)
    if isinstance(tiler, tuple):
        parts = [_composed(mode, entry) for mode, entry in pair_modes(layout, tiler)[0]]
        return tuple(shape for shape, _ in parts), sums(part for _, part in parts)
    inner, outer = tiler if isinstance(tiler, Layout) else Layout(tiler, 1), modes(layout)
    return inner.shape, [at(outer, index) for index in values(inner)]


def check_complement(layout: Layout, cotarget: IntTuple, result: Layout) -> None:
    """Check that `result` increases, and shifts `layout` to disjoint copies that fill `cotarget`.

    A `cotarget` of None stands for the layout's own span. The only holes allowed are those that a
    padded layout leaves when its gaps are rounded down.

    >>> check_complement(Layout(3, 2), 12, Layout((2, 2), (1, 6)))
    """
    claim = Claim("complement", (layout, cotarget), result)
    claim.layouts(layout, result)
    own, shifts = sorted(set(values(layout))), values(result)
    if cotarget is None:
        target = own[-1] - own[0] + 1 if own else 0
    else:
        target = math.prod(integers(as_shape(cotarget)))
    require_small(max(target, len(own) * len(shifts)))
    for index, (before, shift) in enumerate(pairwise(shifts), 1):
        if shift <= before:
            claim.fail("ordered", f"at index {index}, the result is {shift}, not above {before}")
    claim.disjoint(own, shifts)
    reached = set(sums([own, shifts]))
    rounded = gaps(modes(layout))
    for offset in range(target):
        if offset not in reached and not (rounded and _is_hole(layout, offset, rounded[1])):
            claim.fail("cover", f"no copy reaches offset {offset}, which is below {target}")


def _is_hole(layout: Layout, offset: int, span: int) -> bool:
    """Return whether `offset` lies in what is left of a gap after the whole copies that fit."""
    left = offset % span
    moving = sorted(((d, n) for n, d in modes(layout) if d != 0 and n != 1), reverse=True)
    for (stride, _), (lower_stride, lower_extent) in pairwise(moving):
        beneath = lower_stride * lower_extent
        if left % stride >= stride - stride % beneath:
            return True
        left = left % stride % beneath
    return False


def check_right_inverse(layout: Layout, result: Layout, *, largest: bool = True) -> None:
    """Check that `layout(result(i)) == i`.

    With `largest`, the inverse of an injective layout without negative strides must also go on
    as far as the layout's offsets run 0, 1, 2...

    >>> check_right_inverse(Layout((3, 4), (4, 1)), Layout((4, 3), (3, 1)))
    """
    claim = Claim("right_inverse", (layout,), result)
    claim.layouts(layout, result)
    own = values(layout)
    got = _look_up(claim, own, values(result))
    claim.equal("inverse", "layout(result(i))", got, range(len(got)))
    reached = set(own)
    if largest and len(reached) == len(own) and min(own, default=0) >= 0:
        run = next(offset for offset in count() if offset not in reached)
        if len(got) < run:
            claim.fail(
                "largest", f"it ends before index {len(got)}, but {run} offsets are in a row"
            )


def check_left_inverse(layout: Layout, result: Layout) -> None:
    """Check that `layout(result(layout(i))) == layout(i)`, with every index inside its domain.

    For an injective layout that is `result(layout(i)) == i`.

    >>> check_left_inverse(Layout((3, 2), (1, 8)), Layout((8, 2), (1, 3)))
    """
    claim = Claim("left_inverse", (layout,), result)
    claim.layouts(layout, result)
    own, inverse, end = values(layout), modes(result), size(result)
    for index, offset in enumerate(own):
        if offset >= end:
            claim.fail("domain", f"at index {index}, the offset {offset} is not below {end}")
    got = _look_up(claim, own, [at(inverse, offset) for offset in own])
    claim.equal("inverse", "layout(result(layout(i)))", got, own)


def _look_up(claim: Claim, table: list[int], indices: list[int]) -> list[int]:
    for position, index in enumerate(indices):
        if not 0 <= index < len(table):
            claim.fail(
                "domain",
                f"at index {position}, the result gives {index}, "
                f"but the layout has {len(table)} indices",
            )
    return [table[index] for index in indices]


def check_max_common_layout(a: Layout, b: Layout, result: Layout) -> None:
    """Check that `a(result(i)) == b(result(i)) == i`. A longer run may exist.

    >>> check_max_common_layout(Layout((4, 3), (3, 1)), Layout((4, 3), (9, 1)), Layout(3, 4))
    """
    claim = Claim("max_common_layout", (a, b), result)
    claim.layouts(a, b, result)
    indices = values(result)
    for name, leaves in (("a", modes(a)), ("b", modes(b))):
        got = [at(leaves, index) for index in indices]
        claim.equal("function", f"{name}(result(i))", got, range(len(indices)))


def check_coalesce(layout: AnyLayout, result: AnyLayout) -> None:
    """Check that both have the same offset at every index, as after `flatten` or `group_modes`.

    >>> check_coalesce(Layout((2, 6), (1, 2)), Layout(12, 1))
    """
    claim = Claim("coalesce", (layout,), result)
    claim.layouts(layout, result, composed=True)
    claim.same_function("function", result, layout)


def check_filter(layout: AnyLayout, result: AnyLayout) -> None:
    """Check that `result` is the function of `layout` without its modes of stride 0.

    >>> check_filter(Layout((4, 3, 2), (1, 0, 4)), Layout(8, 1))
    """
    claim = Claim("filter", (layout,), result)
    claim.layouts(layout, result, composed=True)
    moving = [(extent, stride) for extent, stride in modes(strided(layout)) if stride or not extent]
    claim.equal("function", "the result", values(result), through(layout, offsets(moving)))


def check_slice_and_offset(coord: Any, layout: AnyLayout, result: tuple[AnyLayout, int]) -> None:
    """Check that the layout and offset in `result` visit the elements that `coord` selects.

    >>> check_slice_and_offset((2, None), Layout((3, 5), (5, 1)), (Layout(5, 1), 10))
    """
    claim = Claim("slice_and_offset", (coord, layout), result)
    piece, start = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    claim.layouts(layout, piece, composed=True)
    (start,) = integers(as_integer(start, "the offset beside the slice"))
    expected = through(layout, _selected(coord, strided(layout)))
    claim.equal("function", "the slice", [start + offset for offset in values(piece)], expected)


def _selected(coord: Any, layout: Layout) -> list[int]:
    if coord is None:
        return values(layout)
    if isinstance(coord, (tuple, list)):
        parts = match_modes(coord, layout.shape, layout.stride)
        return sums(_selected(entry, Layout(shape, stride)) for entry, shape, stride in parts)
    return [at(modes(layout), *integers(as_integer(coord, "a coordinate")))]


def check_make_ordered_layout(shape: IntTuple, order: IntTuple, result: Layout) -> None:
    """Check that `result` is compact over `shape`, with the mode of lowest `order` fastest.

    >>> check_make_ordered_layout((8, 2, 4), (2, 0, 1), Layout((8, 2, 4), (8, 1, 2)))
    """
    claim = Claim("make_ordered_layout", (shape, order), result)
    claim.layouts(result)
    shape = as_shape(shape)
    claim.refines(result.shape, shape)
    strides = unflatten(ordered_strides(shape, as_int_tuple(order)), shape)
    claim.same_function("function", result, Layout(shape, strides))


def check_upcast(layout: AnyLayout, factor: int, result: AnyLayout) -> None:
    """Check that `result`, and each of its leaves, has the units of `factor` that are touched.

    >>> check_upcast(Layout((32, 4), (1, 64)), 16, Layout((2, 4), (1, 4)))
    """
    claim = Claim("upcast", (layout, factor), result)
    _same_units(claim, layout, result, as_factor(factor))


def check_downcast(layout: AnyLayout, factor: int, result: AnyLayout) -> None:
    """Check that `result` has each of the `factor` parts of each element, along the same leaves.

    >>> check_downcast(Layout((2, 4), (1, 4)), 16, Layout((32, 4), (1, 64)))
    """
    claim = Claim("downcast", (layout, factor), result)
    factor = as_factor(factor)
    _same_units(claim, result, layout, factor)
    claim.refines(result.shape, size(layout) * factor)
    parts = sums([range(factor), [unit * factor for unit in _forwards(layout)]])
    claim.equal("function", "the sorted result", sorted(_forwards(result)), sorted(parts))


def _same_units(claim: Claim, fine: AnyLayout, coarse: AnyLayout, factor: int) -> None:
    claim.layouts(fine, coarse, composed=True)
    small, large = modes(strided(fine)), modes(strided(coarse))
    if len(small) != len(large):
        claim.fail("shape", f"{fine} has {len(small)} leaves, but {coarse} has {len(large)}")
    touched = sorted({offset // factor for offset in _forwards(fine)})
    claim.equal("function", "the sorted units", sorted(set(_forwards(coarse))), touched)
    for (extent, stride), leaf in zip(small, large, strict=True):
        sign = -1 if stride < 0 else 1
        along = [abs(offset) // factor * sign for offset in offsets([(extent, stride)])]
        got, expected = (list(dict.fromkeys(each)) for each in (offsets([leaf]), along))
        claim.equal("function", f"the leaf {leaf[0]}:{leaf[1]}", got, expected)


def _forwards(layout: AnyLayout) -> list[int]:
    """Return the offsets with no stride negative, since units count away from offset 0."""
    return through(layout, offsets([(n, abs(d)) for n, d in modes(strided(layout))]))
