"""Which `Take`s only rename the bits of an element's index, and so need not move it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from cute_py import ir
from cute_py.analysis import ceil_log2, is_power_of_two
from cute_py.tile.ir.statements import Take
from cute_py.tile.ir.values import Coordinate, coordinates, symbols_in
from cute_py.tile.layouts.bits import BasisMap, Bit, BitLayout, Shape, bits_of

_EXCERPT_BITS = 3  # halves and quarters are mostly all wanted, and one conversion serves them all


class Renaming(NamedTuple):
    """A bit of the source's index is one of the result's, or is the same for all elements."""

    names: BasisMap
    """From the result's bits to the source's. The result repeats along its other bits."""
    base: tuple[int, ...]
    """The source's index for the first element."""
    flips: frozenset[Bit] = frozenset()
    """The bits of the source that are inverted, as in a reversal."""

    @property
    def inverse(self) -> BasisMap:
        """From the source's bits to the result's."""
        return {theirs: ours for ours, theirs in self.names.items()}

    def source_places(self, layout: BitLayout) -> np.ndarray:
        """(axis, register): where the first thread's elements of the result are in the source."""
        places = np.tile(np.array(self.base)[:, None], layout.count)
        for (axis, position), (own, bit) in self.names.items():
            places[own] ^= (layout.places[axis] >> position & 1) << bit
        return places


def is_excerpt(take: Take, renaming: Renaming) -> bool:
    """Return whether a statement takes so little, such as one row, that only this should move."""
    dropped = len(bits_of(take.source.shape)) - len(renaming.names)
    return dropped >= _EXCERPT_BITS and not (renaming.flips or take.source.shared)


def renaming_of(take: Take) -> Renaming | None:
    """Return the renaming that a statement is, if it is one."""
    if not all(isinstance(x, Coordinate) for x in symbols_in(*take.indices)):
        return None
    return _renaming(take.result.shape, take.source.shape, take.indices)


@functools.lru_cache(4096)
def _renaming(shape: Shape, source: Shape, indices: tuple[ir.Expr, ...]) -> Renaming | None:
    grids = np.ogrid[tuple(map(slice, shape))]
    lookup: dict[ir.Symbol, np.ndarray] = {
        symbol: grids[symbol.axis].astype(symbol.dtype.numpy)
        for symbol in symbols_in(*indices)
        if isinstance(symbol, Coordinate)
    }
    evaluate = ir.Evaluator(lookup.get)
    tables = [np.broadcast_to(np.asarray(evaluate(index)), shape) for index in indices]
    base = tuple(int(table.flat[0]) for table in tables)
    if not all(0 <= first < extent for first, extent in zip(base, source, strict=True)):
        return None
    names: BasisMap = {}
    expected = [np.asarray(first) for first in base]
    for axis, position in bits_of(shape):
        place = tuple(1 << position if i == axis else 0 for i in range(len(shape)))
        changes = [
            (i, int(x[place]) ^ base[i]) for i, x in enumerate(tables) if x[place] != base[i]
        ]
        if len(changes) > 1 or not all(is_power_of_two(change) for _, change in changes):
            return None
        for i, change in changes:
            if change < source[i]:  # else those elements are out of range, and may as well repeat
                names[axis, position] = i, ceil_log2(change)
            expected[i] = expected[i] ^ (grids[axis] >> position & 1) * change
    if len({*names.values()}) < len(names) or not all(map(_agree, tables, expected)):
        return None
    flips = frozenset((axis, i) for axis, i in names.values() if base[axis] >> i & 1)
    return Renaming(names, base, flips)


def _agree(table: np.ndarray, expected: np.ndarray) -> bool:
    return bool((table == expected).all())


def is_transpose(take: Take) -> bool:
    """Return whether a statement swaps the axes of a matrix."""
    shape = take.result.shape
    return take.source.shape == shape[::-1] and take.indices == coordinates(shape)[::-1]
