"""Passing tiles between the blocks of a cluster."""

from __future__ import annotations

import math
from typing import Any

import cute_py as cute
from cute_py.tensor import ScalarLike
from cute_py.tile.api import creation
from cute_py.tile.api.recording import current, record
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import AllGather
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts import shapes


def all_gather(*values: Tile | ScalarLike) -> Any:
    """Return each value of all the cluster's blocks, along a new first axis in the order of ranks.

    All blocks must come to it. Values that are passed together cost one wait. It does not order
    other accesses to memory.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def normalise(x):
    ...     part = tile.load(x, 2, cute.block_idx().x)
    ...     tile.store(x, part / tile.all_gather(part.sum()).sum(), cute.block_idx().x)
    >>> normalise.launch(x := np.float32([1, 2, 5]), grid=2, cluster=2)
    >>> x.tolist()
    [0.125, 0.25, 0.625]
    """
    current()
    if not values:
        raise cute.TraceError("`all_gather` takes at least one tile or number")
    shapes.require_numbers(*(x for x in values if not isinstance(x, Tile)))
    tiles = [creation.as_tile(x) for x in values]
    blocks = math.prod(cute.cluster_dim())
    if blocks == 1:
        stacked = [x[None] for x in tiles]
    else:
        outputs = tuple(TileValue(shapes.as_shape((blocks, *x.shape)), x.dtype) for x in tiles)
        record(AllGather(outputs, tuple(x._value() for x in tiles)))
        stacked = list(map(Tile._of, outputs))
    results = [x if isinstance(v, Tile) else x[:, 0] for x, v in zip(stacked, values, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)
