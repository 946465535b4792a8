"""Keeping padding and masked elements from an author's function, and from integer divisions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType

import numpy as np

import cute_py as cute
from cute_py.tile.bits import BitLayout, padded
from cute_py.tile.program import current
from cute_py.tile.storage import RematerialisedTile, derive, make, result_type, whole
from cute_py.tile.values import Tile

_DIVISIONS = (operator.floordiv, operator.mod)


def map_inside(tile: Tile, function: Callable[[cute.Scalar], cute.Scalar]) -> Tile:
    """Return `function` of each element. It has no effect on the padding."""
    dtype = result_type([whole(tile)], lambda registers: registers.map(function))

    def compute(layout: BitLayout) -> cute.Tensor:
        registers = tile._registers(layout)
        if padded(tile.shape) == tile.shape:
            return registers.map(function)
        inside = layout.masked(~cute.zeros_like(registers, cute.bool_), range(tile.ndim), False)
        return registers.map(function, inside)

    node = current().node(tile.shape, dtype)
    return make(node, [whole(tile)], compute)._with_masks(tile._masks)


def guarded(function: object, left: object, right: Tile) -> Tile:
    """Return the right operand of `function`, with ones where it could fault for no real reason."""
    if _is_float(left) or _is_float(right):
        return right
    if function in _DIVISIONS and right._masks:
        right = derive(right.shape, [whole(right), *right._masks], _without_filled_zeros)
    is_opaque = not isinstance(function, BuiltinFunctionType)  # as cute.math.pow is
    may_fault = is_opaque or function in (*_DIVISIONS, operator.pow)
    return _padded_with_ones(right) if may_fault and padded(right.shape) != right.shape else right


def _is_float(operand: object) -> bool:
    is_traced_float = getattr(getattr(operand, "dtype", None), "is_float", False)
    return is_traced_float or isinstance(operand, float | np.floating)


def _without_filled_zeros(registers: cute.Tensor, *masks: cute.Tensor) -> cute.Tensor:
    is_kept = functools.reduce(operator.and_, masks) | (registers != 0)
    return cute.math.where(is_kept, registers, registers.dtype(1))


def _padded_with_ones(tile: Tile) -> Tile:
    def compute(layout: BitLayout) -> cute.Tensor:
        return layout.masked(tile._registers(layout), range(tile.ndim), 1)

    if isinstance(tile, RematerialisedTile):
        return RematerialisedTile(tile.shape, tile.dtype, compute, tile._length + 1)
    node = current().node(tile.shape, tile.dtype)
    return make(node, [whole(tile)], compute)._with_masks(tile._masks)
