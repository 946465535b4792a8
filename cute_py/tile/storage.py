"""Where a tile's elements are: in registers, in shared memory, or rematerialised for each use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cute_py as cute
from cute_py.tile import shapes
from cute_py.tile.bits import Axes, BitLayout, Shape, basis_map, coalesced
from cute_py.tile.inference import infer_layouts
from cute_py.tile.layouts import MemoryLayout, TileLayout, shown
from cute_py.tile.lower import shared
from cute_py.tile.lower.convert_layout import convert
from cute_py.tile.program import Link, Node, current
from cute_py.tile.values import Tile

_MAX_REMATERIALISED_OPS = 64

TileOperand = tuple[Tile, Axes]
Compute = Callable[..., cute.Tensor]


class RegisterTile(Tile):
    """A tile in registers."""

    _node: Node

    def __init__(self, node: Node, registers: Any) -> None:
        self._node, self.shape, self.dtype = node, node.shape, node.dtype
        self._own: cute.Tensor = registers  # None in the analysis trace

    def _registers(self, layout: BitLayout) -> cute.Tensor:
        return convert(self._own, self._node.layout, layout)

    def _in_registers(self) -> RegisterTile:
        return self

    @property
    def layout(self) -> TileLayout:
        self._node.layout = self._node.layout or infer_layouts(current())[self._node]
        return shown(self._node.layout)

    @property
    def tensor(self) -> cute.Tensor:
        if not current().is_analysis:
            return self._own
        self._node.uses += 2  # which rules out all that a tile with one use is spared
        return cute.make_rmem_tensor(cute.size(self.layout.tv, 1), self.dtype)


class RematerialisedTile(Tile):
    """A tile of coordinates and numbers alone, which is computed afresh for each use."""

    def __init__(self, shape: Shape, dtype: cute.DType, compute: Compute, length: int = 1) -> None:
        self.shape, self.dtype, self._compute, self._length = shape, dtype, compute, length

    def _registers(self, layout: BitLayout) -> cute.Tensor:
        return self._compute(layout)

    @property
    def layout(self) -> TileLayout:
        return shown(coalesced(self.shape, self.ndim - 1, 1, current().threads))

    @property
    def tensor(self) -> cute.Tensor:
        return self._compute(self.layout._bits)


class SharedTile(Tile):
    """A tile in shared memory, whose padding holds zeros."""

    def __init__(self, shape: Shape, memory: cute.Tensor, pipeline: object = None) -> None:
        self.shape, self.dtype, self._memory, self._pipeline = shape, memory.dtype, memory, pipeline

    def _registers(self, layout: BitLayout) -> cute.Tensor:
        return shared.read(self._memory, layout)

    def transpose(self, *axes: int | Sequence[int]) -> Tile:
        order = shapes.permutation(axes, self.shape)
        shape = tuple(self.shape[axis] for axis in order)
        masks = _masks_of([(self, tuple(map(order.index, range(self.ndim))))])
        memory = cute.select(self._memory, order)
        return SharedTile(shape, memory, self._pipeline)._with_masks(masks)

    @property
    def layout(self) -> MemoryLayout:
        return self._memory.layout

    @property
    def tensor(self) -> cute.Tensor:
        return self._memory


def whole(tile: Tile) -> TileOperand:
    """Return a tile as the operand of one of its own shape."""
    return aligned(tile, tile.shape)


def aligned(tile: Tile, shape: Shape) -> TileOperand:
    """Return a tile as an operand that is broadcast to `shape`."""
    return tile, tuple(range(len(shape) - tile.ndim, len(shape)))


def link(node: Node, operands: Sequence[TileOperand]) -> None:
    """In the analysis trace, record that `node` is made from `operands`."""
    program = current()
    for tile, axes in operands:
        if program.is_analysis and tile._node:
            tile._node.feeds(node)
            program.links.append(Link(tile._node, node, basis_map(tile.shape, axes)))


def make(
    node: Node, operands: Sequence[TileOperand], compute: Callable[[BitLayout], cute.Tensor | None]
) -> RegisterTile:
    """Return the tile of `node`. Only the real trace computes its registers."""
    link(node, operands)
    return RegisterTile(node, None if current().is_analysis else compute(node.layout))


def mask_of(window: cute.Tensor, shape: Shape) -> tuple[TileOperand, ...]:
    """Return the masks of a tile that is read from `window`."""
    inside = RematerialisedTile(shape, cute.bool_, lambda own: own.partition(window).in_bounds())
    return (whole(inside),) if window.bounds else ()


def _masks_of(operands: Sequence[TileOperand]) -> tuple[TileOperand, ...]:
    found = {
        (id(mask), placed): (mask, placed)
        for tile, axes in operands
        for mask, own in tile._masks
        for placed in [tuple(None if axis is None else axes[axis] for axis in own)]
    }
    return tuple(found.values())


def result_type(operands: Sequence[TileOperand], compute: Compute) -> cute.DType:
    """Find the type by computing on stand-ins, in code that only the analysis trace records."""

    def find() -> cute.DType:
        return compute(*(cute.make_rmem_tensor(1, tile.dtype) for tile, _ in operands)).dtype

    return current().record(cute.DType, find)


def _computed(operands: Sequence[TileOperand], compute: Compute, layout: BitLayout) -> cute.Tensor:
    return compute(*(tile._along(layout, axes) for tile, axes in operands))


def _same(registers: cute.Tensor) -> cute.Tensor:
    return registers


def derive(
    shape: Shape, operands: Sequence[TileOperand], compute: Compute = _same, **fields: Any
) -> RegisterTile:
    """Return the tile that `compute` makes from each thread's registers of `operands`."""
    node = current().node(shape, result_type(operands, compute), **fields)
    result = make(node, operands, functools.partial(_computed, operands, compute))
    return result._with_masks(_masks_of(operands))


def lazily(shape: Shape, operands: Sequence[TileOperand], compute: Compute = _same) -> Tile:
    """Like `derive`, but a function of rematerialised tiles is one too."""
    length = 1 + sum(getattr(tile, "_length", _MAX_REMATERIALISED_OPS) for tile, _ in operands)
    if length > _MAX_REMATERIALISED_OPS:
        return derive(shape, operands, compute, owns=compute is not _same)
    rematerialise = functools.partial(_computed, operands, compute)
    return RematerialisedTile(shape, result_type(operands, compute), rematerialise, length)


def stage(
    tile: Tile, key: Hashable, axis: int | None = None, given: MemoryLayout | None = None
) -> SharedTile:
    """Return `tile` in the shared memory named `key`, contiguous along `axis` if that is given."""
    source, program = tile._in_registers(), current()
    program.require_uniform()
    if program.is_analysis:
        source._node.uses += 1
    elif axis is None and source.dtype.bits == 16:  # tensor cores read these either way
        axis = next((x for x, position in source._node.layout.values if position == 0), None)
    layout = shared.shared_layout(tile.shape, tile.dtype, axis, given)
    memory = program.buffer((key, layout, tile.dtype), layout, tile.dtype)
    if not program.is_analysis:
        shared.write(source._registers(source._node.layout), source._node.layout, memory)
    return SharedTile(tile.shape, memory)._with_masks(tile._masks)


class TilePhi:
    """The registers of a tile where paths of control meet. Each path converts to its layout."""

    def __init__(self, sample: Tile) -> None:
        node = current().node(sample.shape, sample.dtype)
        self._tile = make(node, [], lambda x: cute.make_rmem_tensor(1 << len(x.values), node.dtype))

    def stage(self, value: object) -> Callable[[], None]:
        """Read `value`, and return the function that writes it here."""
        own, node = self._tile, self._tile._node
        if not isinstance(value, Tile) or (value.shape, value.dtype) != (own.shape, own.dtype):
            raise cute.TraceError(f"it is {own} on one path and {value!r} on another")
        current().require_uniform()
        link(node, [whole(value)])
        if current().is_analysis:
            node.writes += 1
            if value._node:
                value._node.goes_to = node
            return lambda: None
        target, source = own._registers(node.layout), value._registers(node.layout)
        if source is target:  # as after a product, which may still be running
            return lambda: None
        snapshot = source.load()
        return lambda: target.store(snapshot)

    def load(self) -> Tile:
        """Return the tile that came by whichever path was taken."""
        return derive(self._tile.shape, [whole(self._tile)], comes_from=self._tile._node)
