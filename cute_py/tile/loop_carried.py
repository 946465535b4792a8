"""Carrying tiles through run-time branches and loops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.tile.program import current
from cute_py.tile.storage import derive, link, make, whole
from cute_py.tile.values import Tile


class TilePhi:
    """The registers of a tile where paths of control meet. Each path converts to its layout."""

    def __init__(self, sample: Tile) -> None:
        self._tile = make(
            current().node(sample.shape, lambda: sample.dtype),
            [],
            lambda layout: cute.make_rmem_tensor(1 << len(layout.values), sample.dtype),
        )

    def stage(self, value: Any) -> Callable[[], None]:
        """Read `value`, and return the function that writes it here."""
        own, node = self._tile, self._tile._node
        if not isinstance(value, Tile) or (value.shape, value.dtype) != (own.shape, own.dtype):
            raise cute.TraceError(f"it is {own} on one path and {value!r} on another")
        current().require_uniform()
        link(node, [whole(value)])
        if current().is_rehearsal:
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
