"""Giving a tile's elements another shape, and taking tiles apart or together along an axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import cute_py as cute
from cute_py.analysis import is_power_of_two
from cute_py.hardware import VECTOR_BYTES
from cute_py.tile import advice, shapes
from cute_py.tile.bits import (
    BasisMap,
    Bit,
    BitLayout,
    Shape,
    basis_map,
    bits_of,
    flat,
    grouped,
    rearranged,
)
from cute_py.tile.lower.convert_layout import convert
from cute_py.tile.program import Link, Node, current
from cute_py.tile.storage import RegisterTile, derive, make, whole
from cute_py.tile.values import Tile


def reshape(tile: Tile, shape: Shape) -> Tile:
    """Return the same elements in row-major order. It is free if the padding stays in place."""
    if shape == tile.shape:
        return tile
    source, program = tile._in_registers(), current()
    if _ragged_parts(shape) != _ragged_parts(tile.shape):
        node = program.node(shape, tile.dtype)
        if program.is_analysis:
            source._node.feeds(node)
        return make(node, [], functools.partial(_through_memory, source))
    names = dict(zip(_row_major(tile.shape), _row_major(shape), strict=True))
    return _part(source, shape, names, lambda: source._registers(source._node.layout))


def _ragged_parts(shape: Shape) -> list[int]:
    """Merge each power of two into the extent before it, which moves no padding."""
    parts = [1]
    for extent in shape:
        parts += [extent] if not is_power_of_two(extent) else [parts.pop() * extent]
    return parts


def _row_major(shape: Shape) -> list[Bit]:
    return sorted(bits_of(shape), key=lambda bit: (-bit[0], bit[1]))


def _through_memory(source: RegisterTile, target: BitLayout) -> cute.Tensor:
    program, own = current(), source._node.layout
    size = source.dtype.bytes_of(math.prod(source.shape))
    program.note("conversion", f"{size} bytes through shared memory, to move the padding", target)
    memory = cute.recast(program.scratch(cute.round_up(size, VECTOR_BYTES)), source.dtype)
    before, after = (
        layout.partition(cute.make_tensor(memory, cute.Layout(layout.shape, cute.RowMajor)))
        for layout in (own, target)
    )
    before.store(source._registers(own), pred=own.is_owner())
    cute.sync_threads()
    return after.load()


def _part(
    source: RegisterTile, shape: Shape, names: BasisMap, registers: Callable[[], cute.Tensor]
) -> Tile:
    """Return the tile whose `registers` are in the order of the source's, with bits renamed."""
    program = current()
    node = program.node(shape, source.dtype, owns=False)
    if program.is_analysis:
        source._node.feeds(node)
        program.links.append(Link(node, source._node, names))
    own = source._node
    return make(node, [], lambda x: convert(registers(), own.layout.renamed(shape, names), x))


def _without_axis(shape: Shape, axis: int) -> tuple[Shape, BasisMap, tuple[Bit, ...]]:
    """Return the shape of the slices along an axis, the names of their bits, and its own bits."""
    others = tuple(i for i in range(len(shape)) if i != axis)
    rest = tuple(shape[i] for i in others)
    return rest, basis_map(rest, others), tuple(bit for bit in bits_of(shape) if bit[0] == axis)


def _slices(registers: cute.Tensor, node: Node) -> list[cute.Tensor]:
    """Return a view of a thread's registers for each setting of the tile's `register_bits`."""
    rest = [bit for bit in node.layout.values if bit not in node.register_bits]
    ordered = rearranged(registers, node.layout.values, (*rest, *node.register_bits))
    table = grouped(ordered, 1 << len(rest))
    return [flat(table[None, i]) for i in range(1 << len(node.register_bits))]


@advice.on_keywords
def split(tile: Tile, *, axis: int = -1) -> tuple[Tile, ...]:
    """Return a tile for each index along `axis`, which they lack. `join` puts them together.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def rotate_pairs(x):
    ...     even, odd = tile.split(tile.load(x, 8).reshape(4, 2))
    ...     tile.store(x, tile.join(-odd, even).reshape(8))
    >>> x = np.arange(8)
    >>> rotate_pairs.launch(x, grid=1)
    >>> x
    array([-1,  0, -3,  2, -5,  4, -7,  6])
    """
    if not isinstance(tile, Tile) or tile.ndim < 2:
        raise cute.TraceError(
            f"`split` takes a tile with two axes or more, not {tile!r}",
            "Give the parts an axis first, as in `tile.split(t.reshape(-1, 2))`.",
        )
    (axis,) = shapes.axes_of([axis], tile.shape)
    shape, names, register_bits = _without_axis(tile.shape, axis)
    source = derive(tile.shape, [whole(tile)], owns=False, register_bits=register_bits)
    node = source._node
    slices = [] if current().is_analysis else _slices(source._registers(node.layout), node)
    return tuple(
        _part(source, shape, names, functools.partial(slices.__getitem__, i))
        for i in range(tile.shape[axis])
    )


def join(*tiles: Tile, axis: int = -1) -> Tile:
    """Return tiles of one shape and type side by side, along a new `axis`. See `split`."""
    program = current()
    if not all(isinstance(x, Tile) for x in tiles) or len({(x.shape, x.dtype) for x in tiles}) != 1:
        raise cute.TraceError(
            f"`join` takes tiles of one shape and type, not {tiles!r}",
            "Pass each as an argument, and `axis=` by keyword.",
        )
    first = tiles[0]
    (axis,) = shapes.axes_of([axis], (*first.shape, len(tiles)))
    shape = shapes.as_shape((*first.shape[:axis], len(tiles), *first.shape[axis:]))
    _, names, register_bits = _without_axis(shape, axis)
    node = program.node(shape, first.dtype, register_bits=register_bits)

    def together(layout: BitLayout) -> cute.Tensor:
        result = cute.make_rmem_tensor(1 << len(layout.values), first.dtype)
        part = layout.renamed(first.shape, names)
        for i, target in enumerate(_slices(result, node)):
            target.store(tiles[i]._registers(part) if i < len(tiles) else 0)
        return result

    places = tuple(i for i in range(len(shape)) if i != axis)
    return make(node, [(tile, places) for tile in tiles], together)
