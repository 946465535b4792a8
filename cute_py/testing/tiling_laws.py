"""The laws of the divides and the products, in each of their arrangements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cute_py.layout import IntTuple, Layout, Tiler, as_int_tuple, as_tiler, make_layout, pair_modes
from cute_py.testing import evaluation
from cute_py.testing.evaluation import AnyLayout, Modes, at, modes, size, values
from cute_py.testing.laws import LawCheck

# The law of one mode: it takes the operand, the tile, and the two halves of the result.
PairLaw = Callable[[LawCheck, Layout, Layout, Layout, Layout], None]


def check_logical_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check that `result(i, j) == layout(tiler(i) + complement(tiler)(j))` and nothing is lost.

    An inner mode of the coalesced layout may be rounded up to the next whole step of the tiling.

    >>> matrix, tile = Layout((6, 8)), (2, 4)
    >>> check_logical_divide(matrix, tile, Layout.parse("((2,3),(4,2)):((1,2),(6,24))"))
    >>> check_zipped_divide(matrix, tile, Layout.parse("((2,4),(3,2)):((1,6),(2,24))"))
    >>> check_tiled_divide(matrix, tile, Layout.parse("((2,4),3,2):((1,6),2,24)"))
    >>> check_flat_divide(matrix, tile, Layout.parse("(2,4,3,2):(1,6,2,24)"))
    """
    _check_form("logical", "divide", layout, tiler, result)


def check_zipped_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_divide` does, arranged as ((tile modes), (rest modes))."""
    _check_form("zipped", "divide", layout, tiler, result)


def check_tiled_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_divide` does, arranged as ((tile modes), rest modes...)."""
    _check_form("tiled", "divide", layout, tiler, result)


def check_flat_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_divide` does, arranged as (tile modes..., rest modes...)."""
    _check_form("flat", "divide", layout, tiler, result)


def check_logical_product(block: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check that `result(i, j) == block(i) + complement(block)(tiler(j))`, with no overlap.

    >>> block, copies = Layout((2, 2)), Layout((3, 4))
    >>> check_logical_product(block, copies, Layout.parse("((2,2),(3,4)):((1,2),(4,12))"))
    >>> check_zipped_product(block, copies, Layout.parse("((2,2),(3,4)):((1,2),(4,12))"))
    >>> check_tiled_product(block, copies, Layout.parse("((2,2),3,4):((1,2),4,12)"))
    >>> check_flat_product(block, copies, Layout.parse("(2,2,3,4):(1,2,4,12)"))
    >>> check_blocked_product(block, copies, Layout.parse("((2,3),(2,4)):((1,4),(2,12))"))
    >>> check_raked_product(block, copies, Layout.parse("((3,2),(4,2)):((4,1),(12,2))"))
    """
    _check_form("logical", "product", block, tiler, result)


def check_zipped_product(block: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, arranged as ((block modes), (copy modes))."""
    _check_form("zipped", "product", block, tiler, result)


def check_tiled_product(block: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, arranged as ((block modes), copy modes...)."""
    _check_form("tiled", "product", block, tiler, result)


def check_flat_product(block: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, arranged as (block modes..., copy modes...)."""
    _check_form("flat", "product", block, tiler, result)


def check_blocked_product(block: AnyLayout, layout: Layout, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, with each mode arranged as (block, copies)."""
    _interleaved(LawCheck("blocked_product", (block, layout), result), block, layout, result)


def check_raked_product(block: AnyLayout, layout: Layout, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, with each mode arranged as (copies, block)."""
    _interleaved(LawCheck("raked_product", (block, layout), result), block, layout, result)


def check_tile_to_shape(
    block: AnyLayout, shape: IntTuple, order: IntTuple, result: AnyLayout
) -> None:
    """Check for the blocked product with the mode sizes of `shape`. `order` may be None.

    >>> tiled = Layout.parse("((3,2),(4,2)):((1,12),(3,24))")
    >>> check_tile_to_shape(Layout((3, 4)), (6, 8), None, tiled)
    """
    check = LawCheck("tile_to_shape", (block, shape, order), result)
    _, whole = check.strided_parts(block, result)
    check.refines(whole.shape, tuple(map(size, Layout(shape))))
    counts = tuple(size(mode[-1]) for mode in whole)
    strides = evaluation.ordered_strides(counts, 0 if order is None else as_int_tuple(order))
    _interleaved(check, block, Layout(counts, strides), result)


def _check_form(form: str, kind: str, layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    check = LawCheck(f"{form}_{kind}", (layout, tiler), result)
    layout, result = check.strided_parts(layout, result)
    tiler = as_tiler(tiler)
    if form != "logical":
        leading = tiler if kind == "divide" or isinstance(tiler, tuple) else layout
        leading = layout if leading is None else leading
        split = _leading_modes(result, leading, tiler is None) if form == "flat" else 1
        first = _group(check, result[:split], unpacked=form == "flat")
        second = _group(check, result[split:], unpacked=form != "zipped")
        result = _paired(check, first, second, tiler)
    _by_mode(check, _divide if kind == "divide" else _product, layout, tiler, result)


def _leading_modes(flat: Layout, leading: Any, first_half: bool) -> int:
    """Return how many modes of a flat result came from the tiler or the block `leading`."""
    if isinstance(leading, tuple):
        return len(leading)
    leading = leading if isinstance(leading, Layout) else Layout(leading)
    leading = leading[0] if first_half else leading
    if isinstance(leading.shape, tuple):
        return len(leading)
    # One extent may have been split into several modes.
    return next((n for n in range(1, len(flat)) if size(flat[:n]) == size(leading)), 1)


def _group(check: LawCheck, run: Layout, unpacked: bool) -> Layout:
    """Return the group that a run of the result's modes stands for. A lone mode stays wrapped."""
    if unpacked and len(run) != 1:
        return run
    check.rank(run, 1)
    if unpacked:
        check.rank(run[0], 1)
    return run[0]


def _paired(check: LawCheck, first: Layout, second: Layout, tiler: Tiler) -> Layout:
    """Return the logical form of the two groups of a zipped result."""
    if not isinstance(tiler, tuple):
        return make_layout(first, second)
    check.rank(first, len(tiler))
    check.rank(second, max(len(second), len(tiler)))
    pairs = [_paired(check, *parts) for parts in zip(first, second, tiler, strict=False)]
    return make_layout(*pairs, *second[len(tiler) :])


def _by_mode(check: LawCheck, law: PairLaw, layout: Layout, tiler: Tiler, result: Layout) -> None:
    if tiler is None:
        check.refines(result.shape, layout.shape)
        check.same_function("function", result, layout)
    elif isinstance(tiler, tuple):
        pairs, untouched = pair_modes(layout, tiler)
        check.rank(result, len(layout))
        entries = [*pairs, *((mode, None) for mode in untouched)]
        for (mode, entry), part in zip(entries, result, strict=True):
            _by_mode(check, law, mode, entry, part)
    else:
        check.rank(result, 2)
        tile = tiler if isinstance(tiler, Layout) else Layout(tiler)
        law(check, layout, tile, result[0], result[1])


def _complement(check: LawCheck, layout: Layout) -> tuple[Modes, int]:
    found = evaluation.gaps(modes(layout))
    if found is None:
        check.fail("complement", f"{layout} has none, so the call should have been refused")
    return found


def _divide(check: LawCheck, layout: Layout, tile: Layout, within: Layout, rest: Layout) -> None:
    check.refines(within.shape, tile.shape)
    filling, span = _complement(check, tile)
    if size(layout) == 0:
        check.refines(rest.shape, 0)
        return
    result = make_layout(within, rest)
    evaluation.require_small(size(layout))
    got = values(result)

    def composed(outer: Modes) -> list[int]:
        repeats = -(-math.prod(extent for extent, _ in outer) // span)
        indices = evaluation.offsets([*modes(tile), *filling, (repeats, span)])
        return [at(outer, index) for index in indices]

    expected = composed(modes(layout))
    if got != expected:
        steps = [stride for extent, stride in modes(tile) + filling if extent > 1] + [span]
        rounded = composed(_rounded_up(modes(layout), steps))
        if got == rounded or len(got) == len(rounded) != len(expected):
            expected = rounded
    check.equal("composition", str(result), got, expected)
    reached = set(got)
    for index, offset in enumerate(values(layout)):
        if offset not in reached:
            check.fail("cover", f"offset {offset}, at index {index} of {layout}, is not reached")


def _rounded_up(leaves: Modes, steps: list[int]) -> Modes:
    """Coalesce, and round each inner extent up to the greatest of `steps` that falls within it."""
    merged: Modes = []
    for extent, stride in [leaf for leaf in leaves[:-1] if leaf[0] != 1] + leaves[-1:]:
        if merged and math.prod(merged[-1]) == stride:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        else:
            merged.append((extent, stride))
    below = 1
    for position, (extent, stride) in enumerate(merged[:-1]):
        step = max(max((d // below for d in steps if d < below * extent), default=1), 1)
        merged[position] = (-(-extent // step) * step, stride)
        below *= merged[position][0]
    return merged


def _product(check: LawCheck, block: Layout, tiler: Layout, within: Layout, copies: Layout) -> None:
    check.refines(within.shape, block.shape)
    check.refines(copies.shape, tiler.shape)
    _copies(check, block, tiler, within, copies)


def _copies(check: LawCheck, block: Layout, tiler: Layout, within: Layout, copies: Layout) -> None:
    evaluation.require_small(size(block) * size(tiler))
    check.same_function("function", within, block)
    filling, span = _complement(check, block)
    free = [*filling, (1, span)]
    shifts = values(copies)
    check.equal("composition", str(copies), shifts, [at(free, index) for index in values(tiler)])
    check.disjoint(values(block), shifts)


def _interleaved(check: LawCheck, block: AnyLayout, tiler: Layout, result: AnyLayout) -> None:
    check.layouts(tiler)
    block, result = check.strided_parts(block, result)
    check.rank(result, max(len(block), len(tiler)))
    for mode in result:
        check.rank(mode, 2)
    order = (1, 0) if check.operation == "raked_product" else (0, 1)
    within, copies = (make_layout(*(mode[half] for mode in result)) for half in order)
    for half, operand in ((within, block), (copies, tiler)):
        check.refines(half.shape, (*map(size, operand), *[1] * (len(result) - len(operand))))
    _copies(check, block, tiler, within, copies)
