"""Kernels a tile at a time. The library picks layouts, barriers and instructions."""

from typing import TYPE_CHECKING

from cute_py.math import where
from cute_py.tile import advice, values
from cute_py.tile.api.creation import arange, from_registers, full, zeros, zeros_like
from cute_py.tile.api.dot import dot
from cute_py.tile.api.memory import gather, load, scatter, store
from cute_py.tile.api.pipelines import pipeline, tiles
from cute_py.tile.api.reshaping import join, split
from cute_py.tile.kernels import kernel
from cute_py.tile.layouts import TileLayout
from cute_py.tile.values import Tile

__all__ = [
    "Tile",
    "TileLayout",
    "arange",
    "dot",
    "from_registers",
    "full",
    "gather",
    "join",
    "kernel",
    "load",
    "pipeline",
    "scatter",
    "split",
    "store",
    "tiles",
    "where",
    "zeros",
    "zeros_like",
]

if not TYPE_CHECKING:  # a type checker would take it for a source of any attribute

    def __getattr__(name: str) -> object:
        raise advice.NAMES.no_attribute(f"module {__name__!r}", name)
