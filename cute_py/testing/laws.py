"""The laws of composition, the complement, the inverses and the operations that keep offsets."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NoReturn

from cute_py import layout as algebra
from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, Coord, IntTuple, Layout, Swizzle, Tiler, show
from cute_py.testing import evaluation
from cute_py.testing.evaluation import AnyLayout, at, integers, modes, size, strided, values


@dataclass
class LawCheck:
    """A call and its supposed result. Each method raises `AssertionError` if its clause fails."""

    operation: str
    operands: tuple[object, ...]
    result: object

    def layouts(self, *given: object, composed: bool = False) -> None:
        """Refuse what the check cannot evaluate. That is a misuse, not a broken law."""
        for value in given:
            if not isinstance(value, (Layout, ComposedLayout) if composed else Layout):
                raise LayoutError(
                    f"check_{self.operation} needs a Layout, but got {value!r}",
                    "Pass the operands and then the result. Make one with Layout(shape, stride).",
                )

    def fail(self, clause: str, detail: str) -> NoReturn:
        """Report the call, the clause that it breaks and how."""
        operands = ", ".join("None" if value is None else show(value) for value in self.operands)
        raise AssertionError(
            f"{self.operation}({operands}) = {show(self.result)}\n"
            f"breaks the clause '{clause}': {detail}"
        )

    def equal(self, clause: str, what: str, got: Sequence[int], expected: Sequence[int]) -> None:
        """Require two tables to agree at every index."""
        if len(got) != len(expected):
            self.fail("shape", f"{what} has {len(got)} indices, but should have {len(expected)}")
        for index, (value, right) in enumerate(zip(got, expected, strict=True)):
            if value != right:
                self.fail(clause, f"at index {index}, {what} is {value}, but should be {right}")

    def refines(self, got: IntTuple, shape: IntTuple) -> None:
        """Require every coordinate of `shape` to be one of the shape `got`, and no more."""
        if not _refines(got, shape):
            self.fail("shape", f"{show(got)} does not have the coordinates of {show(shape)}")

    def rank(self, got: Layout, rank: int) -> None:
        """Require a number of top-level modes."""
        if len(got) != rank:
            self.fail("shape", f"{got} has {len(got)} modes, but should have {rank}")

    def same_function(self, clause: str, got: AnyLayout, expected: AnyLayout) -> None:
        """Require two layouts to agree at every index."""
        self.refines(got.shape, size(expected))
        self.equal(clause, str(got), values(got), values(expected))

    def disjoint(self, block: Iterable[int], shifts: Sequence[int]) -> None:
        """Require the copies of `block` at different shifts to share no offset."""
        own = sorted(set(block))
        owner: dict[int, int] = {}
        for index, shift in enumerate(shifts):
            for offset in own:
                first = owner.setdefault(shift + offset, index)
                if shifts[first] != shift:
                    self.fail(
                        "injective",
                        f"at index {index}, the copy shifted by {shift} meets the one shifted by "
                        f"{shifts[first]} at offset {shift + offset}",
                    )

    def strided_parts(self, layout: AnyLayout, result: AnyLayout) -> tuple[Layout, Layout]:
        """Return both without their outer function and offset, which must be the same."""
        self.layouts(layout, result, composed=True)
        before, after = (
            f"{each.outer} o {each.offset}" if isinstance(each, ComposedLayout) else "nothing"
            for each in (layout, result)
        )
        if before != after:
            self.fail("outer", f"the result has {after} outside it, but should have {before}")
        return strided(layout), strided(result)


def _refines(got: IntTuple, shape: IntTuple) -> bool:
    if not isinstance(shape, tuple):
        return math.prod(integers(got)) == shape
    return isinstance(got, tuple) and len(got) == len(shape) and all(map(_refines, got, shape))


def check_composition(layout: AnyLayout | Swizzle, tiler: Tiler, result: AnyLayout) -> None:
    """Check that `result` has the coordinates of `tiler`, and `result(i) == layout(tiler(i))`.

    >>> check_composition(Layout((4, 2), (1, 10)), Layout((3, 2), (1, 2)), Layout((3, 2), (1, 2)))
    Traceback (most recent call last):
    AssertionError: composition((4,2):(1,10), (3,2):(1,2)) = (3,2):(1,2)
    breaks the clause 'composition': at index 5, the result is 4, but should be 10
    """
    check = LawCheck("composition", (layout, tiler), result)
    if isinstance(layout, Swizzle):
        layout = ComposedLayout(layout, 0, Layout(1, 1))
    check.layouts(layout, result, composed=True)
    shape, expected = _composed(strided(layout), algebra.as_tiler(tiler))
    check.refines(result.shape, shape)
    check.equal("composition", "the result", values(result), evaluation.through(layout, expected))


def _composed(layout: Layout, tiler: Tiler) -> tuple[IntTuple, list[int]]:
    """Return the shape and the offsets that a composition must have."""
    if tiler is None:
        return layout.shape, values(layout)
    if isinstance(tiler, tuple):
        parts = [_composed(mode, entry) for mode, entry in algebra.pair_modes(layout, tiler)[0]]
        return tuple(shape for shape, _ in parts), evaluation.sums(part for _, part in parts)
    inner = tiler if isinstance(tiler, Layout) else Layout(tiler, 1)
    outer = modes(layout)
    return inner.shape, [at(outer, index) for index in values(inner)]


def check_complement(layout: Layout, cotarget: IntTuple, result: Layout) -> None:
    """Check that `result` increases, and shifts `layout` to disjoint copies that fill `cotarget`.

    A `cotarget` of None stands for the layout's own span. The only holes allowed are those that a
    padded layout leaves when its gaps are rounded down.

    >>> check_complement(Layout(3, 2), 12, Layout((2, 2), (1, 6)))
    """
    check = LawCheck("complement", (layout, cotarget), result)
    check.layouts(layout, result)
    own = sorted(set(values(layout)))
    shifts = values(result)
    if cotarget is None:
        target = own[-1] - own[0] + 1 if own else 0
    else:
        target = math.prod(integers(algebra.as_shape(cotarget)))
    evaluation.require_small(max(target, len(own) * len(shifts)))
    for index, (before, shift) in enumerate(pairwise(shifts), 1):
        if shift <= before:
            check.fail("ordered", f"at index {index}, the result is {shift}, not above {before}")
    check.disjoint(own, shifts)
    reached = set(evaluation.sums([own, shifts]))
    rounded = evaluation.gaps(modes(layout))
    for offset in range(target):
        if offset not in reached and not (rounded and _is_hole(layout, offset, rounded[1])):
            check.fail("cover", f"no copy reaches offset {offset}, which is below {target}")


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
    check = LawCheck("right_inverse", (layout,), result)
    check.layouts(layout, result)
    own = values(layout)
    got = _look_up(check, own, values(result))
    check.equal("inverse", "layout(result(i))", got, range(len(got)))
    reached = set(own)
    if largest and len(reached) == len(own) and min(own, default=0) >= 0:
        run = next(offset for offset in count() if offset not in reached)
        if len(got) < run:
            detail = f"it ends before index {len(got)}, but {run} offsets are in a row"
            check.fail("largest", detail)


def check_left_inverse(layout: Layout, result: Layout) -> None:
    """Check that `layout(result(layout(i))) == layout(i)`, with every index inside its domain.

    For an injective layout that is `result(layout(i)) == i`.

    >>> check_left_inverse(Layout((3, 2), (1, 8)), Layout((8, 2), (1, 3)))
    """
    check = LawCheck("left_inverse", (layout,), result)
    check.layouts(layout, result)
    own = values(layout)
    inverse = modes(result)
    end = size(result)
    for index, offset in enumerate(own):
        if offset >= end:
            check.fail("domain", f"at index {index}, the offset {offset} is not below {end}")
    got = _look_up(check, own, [at(inverse, offset) for offset in own])
    check.equal("inverse", "layout(result(layout(i)))", got, own)


def _look_up(check: LawCheck, table: list[int], indices: list[int]) -> list[int]:
    for position, index in enumerate(indices):
        if not 0 <= index < len(table):
            problem = f"at index {position}, the result gives {index}"
            check.fail("domain", f"{problem}, but the layout has {len(table)} indices")
    return [table[index] for index in indices]


def check_max_common_layout(a: Layout, b: Layout, result: Layout) -> None:
    """Check that `a(result(i)) == b(result(i)) == i`. A longer run may exist.

    >>> check_max_common_layout(Layout((4, 3), (3, 1)), Layout((4, 3), (9, 1)), Layout(3, 4))
    """
    check = LawCheck("max_common_layout", (a, b), result)
    check.layouts(a, b, result)
    indices = values(result)
    for name, leaves in (("a", modes(a)), ("b", modes(b))):
        got = [at(leaves, index) for index in indices]
        check.equal("function", f"{name}(result(i))", got, range(len(indices)))


def check_coalesce(layout: AnyLayout, result: AnyLayout) -> None:
    """Check that both have the same offset at every index, as after `flatten` or `group_modes`.

    >>> check_coalesce(Layout((2, 6), (1, 2)), Layout(12, 1))
    """
    check = LawCheck("coalesce", (layout,), result)
    check.layouts(layout, result, composed=True)
    check.same_function("function", result, layout)


def check_filter(layout: AnyLayout, result: AnyLayout) -> None:
    """Check that `result` is the function of `layout` without its modes of stride 0.

    >>> check_filter(Layout((4, 3, 2), (1, 0, 4)), Layout(8, 1))
    """
    check = LawCheck("filter", (layout,), result)
    check.layouts(layout, result, composed=True)
    moving = [(extent, stride) for extent, stride in modes(strided(layout)) if stride or not extent]
    expected = evaluation.through(layout, evaluation.offsets(moving))
    check.equal("function", "the result", values(result), expected)


def check_slice_and_offset(coord: Coord, layout: AnyLayout, result: tuple[AnyLayout, int]) -> None:
    """Check that the layout and offset in `result` visit the elements that `coord` selects.

    >>> check_slice_and_offset((2, None), Layout((3, 5), (5, 1)), (Layout(5, 1), 10))
    """
    check = LawCheck("slice_and_offset", (coord, layout), result)
    piece, start = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    check.layouts(layout, piece, composed=True)
    (start,) = integers(algebra.as_integer(start, "the offset beside the slice"))
    expected = evaluation.through(layout, _selected(coord, strided(layout)))
    check.equal("function", "the slice", [start + offset for offset in values(piece)], expected)


def _selected(coord: Coord, layout: Layout) -> list[int]:
    if coord is None:
        return values(layout)
    if isinstance(coord, (tuple, list)):
        parts = algebra.match_modes(coord, layout.shape, layout.stride)
        return evaluation.sums(_selected(entry, Layout(*mode)) for entry, *mode in parts)
    return [at(modes(layout), *integers(algebra.as_integer(coord, "a coordinate")))]


def check_make_ordered_layout(shape: IntTuple, order: IntTuple, result: Layout) -> None:
    """Check that `result` is compact over `shape`, with the mode of lowest `order` fastest.

    >>> check_make_ordered_layout((8, 2, 4), (2, 0, 1), Layout((8, 2, 4), (8, 1, 2)))
    """
    check = LawCheck("make_ordered_layout", (shape, order), result)
    check.layouts(result)
    shape = algebra.as_shape(shape)
    check.refines(result.shape, shape)
    strides = evaluation.ordered_strides(shape, algebra.as_int_tuple(order))
    check.same_function("function", result, Layout(shape, algebra.unflatten(strides, shape)))


def check_upcast(layout: AnyLayout, factor: int, result: AnyLayout) -> None:
    """Check that `result`, and each of its leaves, has the units of `factor` that are touched.

    >>> check_upcast(Layout((32, 4), (1, 64)), 16, Layout((2, 4), (1, 4)))
    """
    check = LawCheck("upcast", (layout, factor), result)
    _same_units(check, layout, result, algebra.as_factor(factor))


def check_downcast(layout: AnyLayout, factor: int, result: AnyLayout) -> None:
    """Check that `result` has each of the `factor` parts of each element, along the same leaves.

    >>> check_downcast(Layout((2, 4), (1, 4)), 16, Layout((32, 4), (1, 64)))
    """
    check = LawCheck("downcast", (layout, factor), result)
    factor = algebra.as_factor(factor)
    _same_units(check, result, layout, factor)
    check.refines(result.shape, size(layout) * factor)
    parts = evaluation.sums([range(factor), [unit * factor for unit in _forwards(layout)]])
    check.equal("function", "the sorted result", sorted(_forwards(result)), sorted(parts))


def _same_units(check: LawCheck, fine: AnyLayout, coarse: AnyLayout, factor: int) -> None:
    check.layouts(fine, coarse, composed=True)
    small, large = (modes(strided(layout)) for layout in (fine, coarse))
    if len(small) != len(large):
        check.fail("shape", f"{fine} has {len(small)} leaves, but {coarse} has {len(large)}")
    touched = sorted({offset // factor for offset in _forwards(fine)})
    check.equal("function", "the sorted units", sorted(set(_forwards(coarse))), touched)
    for (extent, stride), leaf in zip(small, large, strict=True):
        sign = -1 if stride < 0 else 1
        along = [abs(offset) // factor * sign for offset in evaluation.offsets([(extent, stride)])]
        got, expected = (list(dict.fromkeys(each)) for each in (evaluation.offsets([leaf]), along))
        check.equal("function", f"the leaf {leaf[0]}:{leaf[1]}", got, expected)


def _forwards(layout: AnyLayout) -> list[int]:
    """Return the offsets with no stride negative, since units count away from offset 0."""
    leaves = [(extent, abs(stride)) for extent, stride in modes(strided(layout))]
    return evaluation.through(layout, evaluation.offsets(leaves))
