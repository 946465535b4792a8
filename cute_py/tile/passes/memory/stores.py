"""Which stores may leave by TMA, which runs on while the threads do."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import cute_py as cute
from cute_py import ir
from cute_py.errors import at_line
from cute_py.hardware import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Space
from cute_py.ir.passes import Body, expand
from cute_py.tile.ir.schedule import TmaStore
from cute_py.tile.ir.statements import Load, Store
from cute_py.tile.layouts import costs
from cute_py.tile.layouts.bits import BitLayout, bits_of, fitted
from cute_py.tile.layouts.shared import shared_layout
from cute_py.tile.passes.dependences import (
    Places,
    may_be_in_place,
    moves_on,
    overwritten_in_place,
    reads_in,
)
from cute_py.tile.passes.layouts import pattern_of
from cute_py.tile.passes.memory.tensor_maps import tensor_view
from cute_py.tile.program import Program

_FEWEST_BYTES = 4096
_FEWEST_ROWS = 16  # which one `stmatrix` writes


def choose_tma_stores(program: Program) -> None:
    """Use it for the sums, and the stores that would need a conversion, that nothing waits for."""
    places = Places(program.body)
    reads = reads_in(program)

    def rule(store: ir.Statement) -> Body:
        if not isinstance(store, Store) or not _gains(store):
            return [store]
        if any(_follows(other, store, places) for other in places.number):
            return [store]
        with at_line(store.line), contextlib.suppress(cute.TraceError, cute.LayoutError):
            repeats = not (store.atomic or all(moves_on(store, x) for x in places.loops(store)))
            sources = overwritten_in_place(program, store, reads, by_tma=True)
            return [replace(_by_tma(program, store), may_overwrite=repeats, in_place=sources)]
        return [store]

    if program.target.has("tma"):
        program.body = expand(program.body, rule)


def _gains(store: Store) -> bool:
    value, access = store.values[-1], store.access
    assert store.route and value.layout
    if value.bytes < _FEWEST_BYTES or store.pin is not None or None in value.layout.threads:
        return False
    if store.atomic:
        return store.atomic == ("add", "relaxed", None) and store.result is None
    staging = pattern_of(access, writes=True)._replace(is_global=False)
    if costs.bank_conflicts(value.layout, staging) > 1:
        return False
    is_narrow = store.route.vector(access.axis, access.vector) < access.vector
    return is_narrow or store.route.threads != value.layout.threads


def _by_tma(program: Program, store: Store) -> TmaStore:
    value, access = store.values[-1], store.access
    assert value.layout
    if value.dtype.bytes_of(access.vector) < VECTOR_BYTES or len(value.shape) != 2:
        raise cute.TraceError("TMA stores whole units of 16 bytes, here of matrices")
    piece, is_per_warp = _piece(value.layout, access.axis, value.dtype)
    shared = shared_layout(piece.shape, value.dtype, access.axis)
    view = tensor_view(program, access, shared.layout, reduction=store.atomic and "add")
    assert access.box
    return TmaStore(value, view, access.box.condition, piece, is_per_warp, shared, line=store.line)


def _piece(layout: BitLayout, axis: int, dtype: cute.DType) -> tuple[BitLayout, bool]:
    """Return the least box with long rows that a warp holds, or else that the block does."""
    for is_per_warp in (True, False):
        threads = layout.lanes if is_per_warp else layout.threads
        shape = [math.gcd(extent, _FEWEST_ROWS) for extent in layout.shape]
        shape[axis] = math.gcd(layout.shape[axis], dtype.count_in(LINE_BYTES))
        for own, position in filter(None, threads):
            shape[own] = max(shape[own], 2 << position)
        bits = bits_of(tuple(shape))
        is_held = all(bit in threads or bit in layout.values for bit in bits)
        divides = all(n % x == 0 and x >= 8 for n, x in zip(layout.shape, shape, strict=True))
        if is_held and divides and dtype.bytes_of(shape[axis]) >= SECTOR_BYTES:
            others = [None] * (len(layout.threads) - len(threads))
            return fitted(tuple(shape), [*threads, *others], layout.values), is_per_warp
    raise cute.TraceError("no box of it has whole sectors")


def _follows(other: ir.Statement, store: Store, places: Places) -> bool:
    """Return whether another access could depend on a store's order."""
    loops = [x for x in places.loops(store) if x in places.loops(other)]
    repeats = not all(moves_on(store, loop) for loop in loops)
    if other is store:
        return False
    own = set(store.access.engine.candidates)
    if any(
        x.buffer in own or x.buffer is None
        for x in other.memory_effects()
        if x.space is Space.GLOBAL
    ):
        is_sum = isinstance(other, Store) and other.atomic == store.atomic and not other.result
        return not (is_sum and store.atomic)
    is_later = repeats or places.number[other] > places.number[store]
    return is_later and isinstance(other, Load) and may_be_in_place(other, store)
