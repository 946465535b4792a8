"""Reductions, searches and prefix sums of tiles."""

from __future__ import annotations

import math
from typing import Any

import cute_py as cute
from cute_py.tile import shapes
from cute_py.tile.api.creation import indices_along
from cute_py.tile.bits import basis_map
from cute_py.tile.lower import reduce as lowering
from cute_py.tile.lower.convert_layout import convert
from cute_py.tile.program import Link, current
from cute_py.tile.storage import RegisterTile, make, whole
from cute_py.tile.values import Axis, Tile


def reduce(tile: Tile, operation: str, axis: Axis, keepdims: bool) -> Any:
    """Return the "sum", "max" or "min" along `axis`: a tile, or with no axis left, a number."""
    axes, source, program = shapes.axes_of(axis, tile.shape), tile._in_registers(), current()
    program.require_uniform()
    dtype = lowering.result_type(operation, tile.dtype)
    kept = [i for i in range(tile.ndim) if keepdims or i not in axes]
    shape = tuple(1 if i in axes else tile.shape[i] for i in kept)
    node = program.node(shape, dtype) if shape else None
    if program.is_analysis:
        source._node.uses += 1
        if node is None:
            return cute.Var(1, dtype).value
        program.links.append(Link(node, source._node, basis_map(shape, tuple(kept))))
        return RegisterTile(node, None)
    layout = source._node.layout
    totals = lowering.reduce(source._registers(layout), layout, axes, operation)
    if node is None:
        return cute.assume(totals[0], uniform=True)
    return RegisterTile(node, convert(totals, layout.projected(shape, tuple(kept)), node.layout))


def cumulative_sum(tile: Tile, axis: int) -> Tile:
    """Return the sum of each element and those before it along `axis`."""
    (axis,) = shapes.axes_of([axis], tile.shape)
    dtype = lowering.result_type("sum", tile.dtype)
    return make(
        current().node(tile.shape, dtype),
        [whole(tile)],
        lambda layout: lowering.cumulative_sum(tile._registers(layout), layout, axis),
    )


def first_extreme(tile: Tile, operation: str, axis: int | None, keepdims: bool) -> Any:
    """Return the index of the first "max" or "min" along `axis`, or in row-major order."""
    axes = shapes.axes_of(None if axis is None else [axis], tile.shape)
    tile = tile._in_registers()
    index: Tile | int = 0
    for own in axes:
        index = index * tile.shape[own] + indices_along(tile.shape, own)
    is_found = tile == getattr(tile, operation)(axis, keepdims=axis is not None)
    if tile.dtype.is_float:  # a NaN wins, but does not equal itself
        is_found |= cute.math.isnan(tile)
    return cute.math.where(is_found, index, math.prod(tile.shape)).min(axis, keepdims=keepdims)
