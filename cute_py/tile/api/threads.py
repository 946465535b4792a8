"""Pinning a tile's layout, and going between tiles and thread-level code."""

from __future__ import annotations

import cute_py as cute
from cute_py import ir
from cute_py.dsl import MemoryEngine, RegisterEngine, kernel_trace, typed
from cute_py.tensor import view
from cute_py.tile.api import elementwise
from cute_py.tile.api.recording import current, record
from cute_py.tile.api.tile import Tile
from cute_py.tile.compiler import layout_so_far
from cute_py.tile.ir.statements import FromThreads, Function, Load, Map, ToShared, ToThreads
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts.bits import BitLayout, coalesced, padded
from cute_py.tile.layouts.public import (
    LayoutLike,
    MemoryLayout,
    TileLayout,
    as_bits,
    shown,
    tiler_and_tv,
)
from cute_py.tile.layouts.shared import SharedLayout, pinned_layout, shared_layout

_EXPOSED_STAGES = 3


def to_layout(tile: Tile, layout: LayoutLike, free: bool) -> Tile:
    tiler_and_tv(layout)
    source = tile._value()
    result = TileValue(tile.shape, tile.dtype, source.facts)
    statement = Map((result,), Function((source,)), (source,), pin=layout, is_free=free)
    return elementwise.recorded(statement)[0]


def to_shared(tile: Tile, layout: MemoryLayout | None) -> Tile:
    source = tile._value()
    value = source.like()
    value.shared = shared_layout(tile.shape, tile.dtype, tile.ndim - 1)
    if layout is not None:
        value.shared = pinned_layout(tile.shape, tile.dtype, layout)
    record(ToShared(value, source))
    result = Tile._of(value)
    result._shared = result, tuple(range(tile.ndim))
    return result


def layout_of(tile: Tile) -> TileLayout | MemoryLayout:
    if tile._shared:
        whole, order = tile._shared
        return cute.select(_pinned_shared(whole._value()).layout, order)
    return shown(_pinned(tile))


def tensor_of(tile: Tile) -> cute.Tensor:
    if tile._shared:
        whole, order = tile._shared
        return cute.select(_exposed(whole), order)
    layout = _pinned(tile)
    source = tile._value()
    source.layout = layout
    registers = cute.make_rmem_tensor(layout.with_padding.count, tile.dtype)
    assert isinstance(registers.engine, RegisterEngine)
    record(ToThreads(source, registers.engine.registers))
    return registers


def _pinned(tile: Tile) -> BitLayout:
    threads = cute.block_dim().x
    if tile._is_formula:
        return coalesced(tile.shape, tile.ndim - 1, 1, threads)
    value = tile._value()
    value.layout = value.layout or layout_so_far(kernel_trace(), value, current().is_block_given)
    return value.layout


def _pinned_shared(value: TileValue) -> SharedLayout:
    assert value.shared
    if not value.shared.is_pinned:
        axis = len(value.shape) - 1 if value.shared.axis is None else value.shared.axis
        rounded = shared_layout(padded(value.shape), value.dtype, axis)
        value.shared = SharedLayout(rounded.layout, value.dtype, is_pinned=True)
    return value.shared


def _exposed(tile: Tile) -> cute.Tensor:
    """Return the memory of a shared tile, which from now on is its own for the whole kernel."""
    value = tile._value()
    shared = _pinned_shared(value)
    cute.block_dim()  # thread-level code that reads it knows the block
    stages = 1
    if isinstance(load := tile._maker, Load) and load.staging:
        stages = load.staging.stages or _EXPOSED_STAGES
        load.staging = load.staging._replace(stages=stages)
    exposed = current().exposed
    if value not in exposed:
        count = value.dtype.count_in(shared.bytes) * stages
        exposed[value] = cute.make_smem_tensor(count, value.dtype, alignment=shared.alignment)
    engine = exposed[value].engine
    assert isinstance(engine, MemoryEngine) and isinstance(engine.buffer, ir.SharedBuffer)
    facts = ir.Facts(0, cute.size(exposed[value]) - 1, value.dtype.count_in(shared.bytes))
    start = ir.Symbol("stage", cute.int32, facts)
    record(ToThreads(value, buffer=engine.buffer, result=start))
    return view(engine, shared.layout, typed(start))


def for_printing(tile: Tile) -> cute.Tensor:
    """Return the elements where any thread can read them."""
    advice = "Call it outside the branch or loop: only one thread prints a line with a tile."
    cute.require_uniform("printf of a tile", advice=advice)
    layout = cute.Layout(padded(tile.shape), cute.RowMajor)
    memory = to_shared(tile, layout).tensor
    return cute.make_tensor(memory, cute.Layout(tile.shape, layout.stride))


def from_registers(registers: cute.Tensor, layout: TileLayout) -> Tile:
    """Return the tile of which each thread brings its elements under `layout`.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def swap_pairs(x):
    ...     t = tile.load(x, 32, layout=cute.Layout((32, 1)))
    ...     tile.store(x, tile.from_registers(cute.warp_shuffle(t.tensor, xor=1), t.layout))
    >>> x = np.arange(4)
    >>> swap_pairs.launch(x, grid=1, block=32)
    >>> x
    array([1, 0, 3, 2])
    """
    is_block_given = current().is_block_given
    threads = cute.block_dim().x
    if not isinstance(layout, TileLayout) or cute.size(layout.tv, 0) != threads:
        in_block = f" in a block of {threads}" if is_block_given else ""
        raise cute.LayoutError(
            f"this needs a TileLayout for all threads{in_block}, not {layout}",
            "Pass a tile's `.layout`, or `TileLayout.of(shape, layout, cute.block_dim().x)`.",
        )
    own = as_bits(layout.shape, layout, threads)
    count = own.with_padding.count
    if not isinstance(registers, cute.Tensor) or cute.size(registers) != count:
        raise cute.TraceError(f"under {layout} a thread has {count} elements, unlike {registers!r}")
    snapshot = cute.make_rmem_tensor(registers.shape, registers.dtype)
    snapshot.store(registers)
    assert isinstance(snapshot.engine, RegisterEngine)
    result = TileValue(own.shape, registers.dtype)
    result.layout = own
    record(FromThreads(result, snapshot.engine.registers))
    return Tile._of(result)
