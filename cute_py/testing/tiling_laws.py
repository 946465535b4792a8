"""The laws of the divides and the products, in each of their arrangements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cute_py.layout import (
    IntTuple,
    Layout,
    Tiler,
    as_int_tuple,
    as_shape,
    as_tiler,
    make_layout,
    pair_modes,
    wrap,
)
from cute_py.testing.claims import Claim
from cute_py.testing.evaluation import (
    AnyLayout,
    Modes,
    at,
    gaps,
    integers,
    modes,
    offsets,
    ordered_strides,
    require_small,
    size,
    values,
)

# The law of one mode: it takes the operand, the tile, and the two halves of the result.
PairLaw = Callable[[Claim, Layout, Layout, Layout, Layout], None]


def check_logical_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check that `result(i, j) == layout(tiler(i) + complement(tiler)(j))` and nothing is lost.

    An inner mode of the coalesced layout may be rounded up to the next whole step of the tiling.

    >>> matrix, tile = Layout((6, 8)), (2, 4)
    >>> check_logical_divide(matrix, tile, Layout.parse("((2,3),(4,2)):((1,2),(6,24))"))
    >>> check_zipped_divide(matrix, tile, Layout.parse("((2,4),(3,2)):((1,6),(2,24))"))
    >>> check_tiled_divide(matrix, tile, Layout.parse("((2,4),3,2):((1,6),2,24)"))
    >>> check_flat_divide(matrix, tile, Layout.parse("(2,4,3,2):(1,6,2,24)"))
    """
    _check("logical", "divide", layout, tiler, result)


def check_zipped_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_divide` does, arranged as ((tile modes), (rest modes))."""
    _check("zipped", "divide", layout, tiler, result)


def check_tiled_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_divide` does, arranged as ((tile modes), rest modes...)."""
    _check("tiled", "divide", layout, tiler, result)


def check_flat_divide(layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_divide` does, arranged as (tile modes..., rest modes...)."""
    _check("flat", "divide", layout, tiler, result)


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
    _check("logical", "product", block, tiler, result)


def check_zipped_product(block: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, arranged as ((block modes), (copy modes))."""
    _check("zipped", "product", block, tiler, result)


def check_tiled_product(block: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, arranged as ((block modes), copy modes...)."""
    _check("tiled", "product", block, tiler, result)


def check_flat_product(block: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, arranged as (block modes..., copy modes...)."""
    _check("flat", "product", block, tiler, result)


def check_blocked_product(block: AnyLayout, layout: Layout, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, with each mode arranged as (block, copies)."""
    _interleaved(Claim("blocked_product", (block, layout), result), block, layout, block_at=0)


def check_raked_product(block: AnyLayout, layout: Layout, result: AnyLayout) -> None:
    """Check as `check_logical_product` does, with each mode arranged as (copies, block)."""
    _interleaved(Claim("raked_product", (block, layout), result), block, layout, block_at=1)


def check_tile_to_shape(
    block: AnyLayout, shape: IntTuple, order: IntTuple, result: AnyLayout
) -> None:
    """Check for the blocked product with the mode sizes of `shape`. `order` may be None.

    >>> tiled = Layout.parse("((3,2),(4,2)):((1,12),(3,24))")
    >>> check_tile_to_shape(Layout((3, 4)), (6, 8), None, tiled)
    """
    claim = Claim("tile_to_shape", (block, shape, order), result)
    _, whole = claim.strided_parts(block, result)
    claim.refines(whole.shape, tuple(math.prod(integers(mode)) for mode in wrap(as_shape(shape))))
    counts = tuple(size(mode[-1]) for mode in whole)
    strides = ordered_strides(counts, 0 if order is None else as_int_tuple(order))
    _interleaved(claim, block, Layout(counts, strides), block_at=0)


def _check(form: str, kind: str, layout: AnyLayout, tiler: Tiler, result: AnyLayout) -> None:
    claim = Claim(f"{form}_{kind}", (layout, tiler), result)
    layout, result = claim.strided_parts(layout, result)
    tiler = as_tiler(tiler)
    if form != "logical":
        leading = tiler if kind == "divide" or isinstance(tiler, tuple) else layout
        split = _leading_modes(result, layout if leading is None else leading, tiler is None)
        groups = [result[:split], result[split:]] if form == "flat" else [result[:1], result[1:]]
        unpacked = (form == "flat", form != "zipped")
        first, second = (_group(claim, *each) for each in zip(groups, unpacked, strict=True))
        result = _paired(claim, first, second, tiler)
    _by_mode(claim, _divide if kind == "divide" else _product, layout, tiler, result)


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


def _group(claim: Claim, run: Layout, unpacked: bool) -> Layout:
    """Return the group that a run of the result's modes stands for. A lone mode stays wrapped."""
    if unpacked and len(run) != 1:
        return run
    claim.rank(run, 1)
    if unpacked:
        claim.rank(run[0], 1)
    return run[0]


def _paired(claim: Claim, first: Layout, second: Layout, tiler: Tiler) -> Layout:
    """Return the logical form of the two groups of a zipped result."""
    if not isinstance(tiler, tuple):
        return make_layout(first, second)
    claim.rank(first, len(tiler))
    claim.rank(second, max(len(second), len(tiler)))
    pairs = [_paired(claim, *parts) for parts in zip(first, second, tiler, strict=False)]
    return make_layout(*pairs, *second[len(tiler) :])


def _by_mode(claim: Claim, law: PairLaw, layout: Layout, tiler: Tiler, result: Layout) -> None:
    if tiler is None:
        claim.refines(result.shape, layout.shape)
        claim.same_function("function", result, layout)
    elif isinstance(tiler, tuple):
        pairs, untouched = pair_modes(layout, tiler)
        claim.rank(result, len(layout))
        entries = [*pairs, *((mode, None) for mode in untouched)]
        for (mode, entry), part in zip(entries, result, strict=True):
            _by_mode(claim, law, mode, entry, part)
    else:
        claim.rank(result, 2)
        tile = tiler if isinstance(tiler, Layout) else Layout(tiler)
        law(claim, layout, tile, result[0], result[1])


def _complement(claim: Claim, layout: Layout) -> tuple[Modes, int]:
    found = gaps(modes(layout))
    if found is None:
        claim.fail("complement", f"{layout} has none, so the call should have been refused")
    return found


def _divide(claim: Claim, layout: Layout, tile: Layout, within: Layout, rest: Layout) -> None:
    claim.refines(within.shape, tile.shape)
    filling, span = _complement(claim, tile)
    if size(layout) == 0:
        claim.refines(rest.shape, 0)
        return
    result = make_layout(within, rest)
    own, got = values(layout), values(result)

    def composed(outer: Modes) -> list[int]:
        repeats = -(-math.prod(extent for extent, _ in outer) // span)
        return [at(outer, index) for index in offsets([*modes(tile), *filling, (repeats, span)])]

    expected = composed(modes(layout))
    if got != expected:
        steps = [stride for extent, stride in modes(tile) + filling if extent > 1] + [span]
        rounded = composed(_rounded_up(modes(layout), steps))
        if got == rounded or len(got) == len(rounded) != len(expected):
            expected = rounded
    claim.equal("composition", str(result), got, expected)
    claim.covers("cover", str(layout), got, own)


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


def _product(claim: Claim, block: Layout, tiler: Layout, within: Layout, copies: Layout) -> None:
    claim.refines(within.shape, block.shape)
    claim.refines(copies.shape, tiler.shape)
    _copies(claim, block, tiler, within, copies)


def _copies(claim: Claim, block: Layout, tiler: Layout, within: Layout, copies: Layout) -> None:
    require_small(size(block) * size(tiler))
    claim.same_function("function", within, block)
    filling, span = _complement(claim, block)
    free, shifts = [*filling, (1, span)], values(copies)
    claim.equal("composition", str(copies), shifts, [at(free, index) for index in values(tiler)])
    claim.disjoint(values(block), shifts)


def _interleaved(claim: Claim, block: AnyLayout, tiler: Layout, block_at: int) -> None:
    claim.layouts(tiler)
    block, result = claim.strided_parts(block, claim.result)
    claim.rank(result, max(len(block), len(tiler)))
    for mode in result:
        claim.rank(mode, 2)
    within, copies = (make_layout(*(mode[i] for mode in result)) for i in (block_at, 1 - block_at))
    for half, operand in ((within, block), (copies, tiler)):
        claim.refines(half.shape, (*map(size, operand), *[1] * (len(result) - len(operand))))
    _copies(claim, block, tiler, within, copies)
