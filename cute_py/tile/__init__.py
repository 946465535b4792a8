"""Kernels a tile at a time. The library picks layouts, barriers and instructions."""

from typing import TYPE_CHECKING

from cute_py.math import where
from cute_py.tile import advice
from cute_py.tile.api import tile as _first
from cute_py.tile.api.clusters import all_gather
from cute_py.tile.api.creation import arange, full, zeros, zeros_like
from cute_py.tile.api.dot import dot
from cute_py.tile.api.elementwise import map
from cute_py.tile.api.indexing import take_along_axis
from cute_py.tile.api.memory import gather, load, prefetch, scatter, store
from cute_py.tile.api.pipelines import pipeline, tiles
from cute_py.tile.api.reductions import histogram, reduce, scan
from cute_py.tile.api.reshaping import concatenate, join, split
from cute_py.tile.api.sorting import argsort, sort, topk
from cute_py.tile.api.threads import from_registers
from cute_py.tile.api.tile import Tile
from cute_py.tile.kernels import kernel
from cute_py.tile.layouts.public import TileLayout

__all__ = [
    "Tile",
    "TileLayout",
    "all_gather",
    "arange",
    "argsort",
    "concatenate",
    "dot",
    "from_registers",
    "full",
    "gather",
    "histogram",
    "join",
    "kernel",
    "load",
    "map",
    "pipeline",
    "prefetch",
    "reduce",
    "scan",
    "scatter",
    "sort",
    "split",
    "store",
    "take_along_axis",
    "tiles",
    "topk",
    "where",
    "zeros",
    "zeros_like",
]

if not TYPE_CHECKING:  # a type checker would take it for a source of any attribute

    def __getattr__(name: str) -> object:
        raise advice.NAMES.no_attribute(f"module {__name__!r}", name)
