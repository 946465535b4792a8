"""Swizzles that avoid bank conflicts.

`find_swizzle` is given the layout, which need not be linear, and so has to try every swizzle.
`conversion_layout` may choose the layout too, and derives both from the bases of its two accesses.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cute_py.analysis.accesses import (
    AccessPattern,
    WarpAccesses,
    broken_vectors,
    element_type,
    is_tile_and_layout,
    warp_accesses,
)
from cute_py.analysis.functions import as_function
from cute_py.analysis.gf2 import ceil_log2, images_of, swizzles_within
from cute_py.analysis.transactions import phase_ways
from cute_py.atoms import SWIZZLE_WIDTHS, hardware_swizzle
from cute_py.errors import LayoutError
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES, Space
from cute_py.layout import Layout, Swizzle, cosize, offset_range, require_layout
from cute_py.tensor import DType, DTypeLike

T = TypeVar("T")

MAX_SPAN = 1 << 18
"""More elements than any GPU's shared memory holds."""

# Most swizzles fail on the first few instructions, which are tried before the rest.
_SAMPLE = 4


def find_swizzle(
    accesses: AccessPattern | Sequence[AccessPattern],
    layout: Layout,
    dtype: DTypeLike | None = None,
    *,
    vector: int | Sequence[int | None] | None = None,
    store: bool | Sequence[bool] = False,
) -> Swizzle | None:
    """Return a swizzle S such that no access has conflicts in `composition(S, layout)`.

    S keeps each vector whole, and only permutes the offsets of `layout`. It is `Swizzle(0, 0, 0)`
    if none is needed, else one that TMA and `wgmma` follow if that serves, else one of the fewest
    bits. Every swizzle is tried, so None means that there is none. `vector` and `store` are as in
    `bank_conflicts`: one for all accesses, or a list with one for each.

    >>> columns, rows = Layout((32, 32), (1, 32)), Layout((32, 32), (32, 1))
    >>> find_swizzle([rows, columns], Layout((32, 32), (32, 1)), "f32")
    Swizzle(5, 0, 5)
    """
    tile = as_function(require_layout(layout, "find_swizzle"), "find_swizzle")
    several = isinstance(accesses, list | tuple) and not is_tile_and_layout(accesses)
    given: Any = accesses if several else [accesses]
    if not given:
        raise LayoutError("find_swizzle needs at least one access")
    if cosize(layout) > MAX_SPAN or offset_range(layout)[0] < 0:
        raise LayoutError(
            f"find_swizzle needs offsets from 0 to {MAX_SPAN - 1:,}, which {layout} exceeds",
            "Pass the layout of a tile in shared memory.",
        )
    for access in given:  # Each must agree with those before.
        dtype = element_type(access, layout, dtype, "find_swizzle")
    vectors = _for_each(vector, "vector", len(given))
    stores = _for_each(store, "store", len(given))
    complete = [
        warp_accesses(access, layout, dtype, length, is_store, Space.SHARED, "find_swizzle")
        for access, length, is_store in zip(given, vectors, stores, strict=True)
    ]
    samples = [replace(x, offsets=x.offsets[:_SAMPLE], active=x.active[:_SAMPLE]) for x in complete]
    offsets = tile.listed("find_swizzle")
    native = [hardware_swizzle(row, complete[0].dtype) for row in sorted(SWIZZLE_WIDTHS)]
    identity, *others = swizzles_within(int(offsets.max()).bit_length())
    for swizzle in (identity, *native, *others):
        serves = all(_is_conflict_free(trial, swizzle) for trial in samples + complete)
        if serves and np.isin(swizzle(offsets), offsets).all():
            return swizzle
    return None


def _for_each(option: T | Sequence[T], name: str, count: int) -> Sequence[T]:
    if not isinstance(option, Sequence):
        return [option] * count
    if len(option) != count:
        raise LayoutError(f"{name}={option!r} needs one entry for each of {count} accesses")
    return option


def _is_conflict_free(accesses: WarpAccesses, swizzle: Swizzle) -> bool:
    moved = replace(accesses, offsets=swizzle(accesses.offsets))
    if broken_vectors(moved.offsets, moved.active).any():
        return False
    return bool(phase_ways(*moved.lanes(), load=moved.load).max() <= 1)


class WarpBases(NamedTuple):
    """A warp's part of a linear layout. Each basis is one bit of an index into the tile, or 0."""

    registers: tuple[int, ...]
    lanes: tuple[int, ...]


class SharedBases(NamedTuple):
    """A linear layout of shared memory: the bases of the offset, and a swizzle on top."""

    offset: tuple[int, ...]
    swizzle: Swizzle


def conversion_layout(
    writer: WarpBases, reader: WarpBases, bases: Sequence[int], dtype: DType
) -> tuple[SharedBases, int]:
    """Return the shared memory for converting between two layouts, and a warp's wavefronts there.

    The memory spans `bases`. Those that it lacks must be registers on both sides.

    >>> from cute_py.tensor import float32
    >>> low, high = (1, 2, 4, 8, 16), (32, 64, 128, 256, 512)
    >>> conversion_layout(WarpBases(high, low), WarpBases(low, high), low + high, float32)[1]
    64
    """
    common = [basis for basis in writer.registers if basis in reader.registers]
    candidates = [
        _swizzled(bases, [*common, *wider], first, second, dtype)
        for first, second in ((writer, reader), (reader, writer))
        for wider in ((), first.registers)
    ]
    costs = {
        each: _wavefronts(each, writer, dtype, load=False)
        + _wavefronts(each, reader, dtype, load=True)
        for each in candidates
    }
    return min(costs.items(), key=lambda item: item[1])


def _swizzled(
    bases: Sequence[int], vector: Sequence[int], first: WarpBases, second: WarpBases, dtype: DType
) -> SharedBases:
    """Fill a row of banks from `first`'s lanes, and spread `second`'s over it by a swizzle."""

    def unique(*groups: Sequence[int]) -> list[int]:
        return [basis for basis in dict.fromkeys(itertools.chain(*groups)) if basis in bases]

    row_bits = ceil_log2(dtype.count_in(LINE_BYTES))
    vector = unique(vector)[: ceil_log2(dtype.count_in(VECTOR_BYTES))]
    row = unique(vector, first.lanes, second.lanes, bases)[:row_bits]
    # The lanes of one phase of `second` have to reach different banks. Those of their bases that
    # lie outside the row are XORed onto bits of the row that the phase does not use.
    phase = unique(second.lanes[: row_bits - _vector_bits(row, second, dtype)])
    unused = [basis for basis in row[len(vector) :] if basis not in phase]
    offset = unique([basis for basis in row if basis not in unused], unused, phase, bases)
    bits = min(len(unused), sum(basis not in row for basis in phase))
    swizzle = Swizzle(bits, row_bits - bits, bits) if bits else Swizzle(0, 0, 0)
    return SharedBases(tuple(offset), swizzle)


def _vector_bits(offset: Sequence[int], warp: WarpBases, dtype: DType) -> int:
    """Return how many of the lowest bits of the offset a thread can move as one vector."""
    lowest = offset[: ceil_log2(dtype.count_in(VECTOR_BYTES))]
    return len(list(itertools.takewhile(lambda basis: basis in warp.registers, lowest)))


def _wavefronts(memory: SharedBases, warp: WarpBases, dtype: DType, *, load: bool) -> int:
    """Return those of all of a warp's accesses. By linearity, each costs as much as the first."""
    vector_bits = _vector_bits(memory.offset, warp, dtype)
    if memory.swizzle.bits:
        vector_bits = min(vector_bits, memory.swizzle.base)
    offsets = {basis: memory.swizzle(1 << bit) for bit, basis in enumerate(memory.offset)}
    addresses = images_of(dtype.bytes_of(offsets.get(basis, 0)) for basis in warp.lanes)
    ways = phase_ways(addresses, True, dtype.bytes_of(1 << vector_bits), load=load)
    return int(ways.sum()) << (len(warp.registers) - vector_bits)
