"""Keeping an author's function away from a tile's padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.tile.bits import BitLayout, padded
from cute_py.tile.program import current
from cute_py.tile.storage import make, result_type, whole
from cute_py.tile.values import Tile


def map_inside(tile: Tile, function: Callable[[Any], Any]) -> Tile:
    """Return `function` of each element. It has no effect on the padding."""
    dtype = result_type([whole(tile)], lambda registers: registers.map(function))

    def compute(layout: BitLayout) -> cute.Tensor:
        registers = tile._registers(layout)
        if padded(tile.shape) == tile.shape:
            return registers.map(function)
        inside = layout.masked(~cute.zeros_like(registers, cute.bool_), range(tile.ndim), False)
        return registers.map(function, inside)

    node = current().node(tile.shape, lambda: dtype)
    return make(node, [whole(tile)], compute)._with_masks(tile._masks)
