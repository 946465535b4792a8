"""The order in which persistent blocks take the tiles of a matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute_py.dsl import (
    RunTimeRange,
    Value,
    any_trace,
    block_idx,
    cluster_dim,
    cluster_rank,
    grid_dim,
    operate,
    with_facts,
)
from cute_py.errors import TraceError
from cute_py.ir import Facts
from cute_py.layout import ceil_div, is_one, size


@dataclass(frozen=True, eq=False)
class TileScheduler:
    """Deals `shape` = (rows, columns) or (rows, columns, layers) tiles to the multiprocessors.

    Make it in a host function and launch with its `grid` and `cluster`. In the kernel,
    `for m, n in scheduler`, or `m, n, layer`, gives this block's tiles. The blocks of a cluster get
    adjacent rows of one column, so if `cluster` does not divide the rows, some `m` lie past the
    end. Tiles go down bands of `band` rows, so that blocks that run together share their operands
    in the L2 cache.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def number(x, tiles):
    ...     for m, n in tiles:
    ...         x[m, n] = 10 * m + n
    >>> @cute.jit
    ... def host(x):
    ...     tiles = cute.TileScheduler(x.shape)
    ...     number.launch(x, tiles, grid=tiles.grid, block=1)
    >>> host(x := np.zeros((2, 3), np.int32))
    >>> x.tolist()
    [[0, 1, 2], [10, 11, 12]]
    """

    shape: tuple[Any, ...]
    cluster: int = 1
    band: int = 16

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or len(self.shape) not in (2, 3):
            raise TraceError(f"a TileScheduler deals (rows, columns) tiles, not {self.shape!r}")
        if self.cluster < 1 or self.band < 1 or self.band % self.cluster:
            raise TraceError(
                f"clusters of {self.cluster} do not make up a band of {self.band} rows"
            )

    @property
    def grid(self) -> Any:
        """The number of blocks to launch."""
        count = size(self._cluster_tiles())
        resident = max(any_trace("a scheduler's grid").sm_count // self.cluster, 1)
        # No more blocks than the fewest waves need: a wave then covers a more compact patch.
        waves = with_facts(_greatest(ceil_div(count, resident), 1), Facts(1))
        return ceil_div(count, waves) * self.cluster

    def _cluster_tiles(self) -> tuple[Any, ...]:
        return ceil_div(self.shape[0], self.cluster), *self.shape[1:]

    def __iter__(self) -> RunTimeRange:
        if cluster_dim() != (self.cluster, 1, 1):
            raise TraceError(
                f"this scheduler is for clusters of {self.cluster}, but the launch has "
                f"{tuple(cluster_dim())}"
            )
        clusters = with_facts(grid_dim().x // self.cluster, Facts(1))
        first = block_idx().x // self.cluster
        return RunTimeRange(first, size(self._cluster_tiles()), clusters).map(self._tile)

    def _tile(self, number: Any) -> tuple[Any, ...]:
        (rows, columns, *layers), height = self._cluster_tiles(), self.band // self.cluster
        layer = 0
        if layers and not is_one(layers[0]):
            layer, number = divmod(number, with_facts(rows * columns, Facts(1)))
        band, within = divmod(number, with_facts(columns * height, Facts(1)))
        top = band * height
        n, row = divmod(within, with_facts(_least(rows - top, height), Facts(1)))
        return ((top + row) * self.cluster + cluster_rank(), n, layer)[: len(self.shape)]


def _least(a: Any, b: int) -> Any:
    return operate(min, a, b) if isinstance(a, Value) else min(a, b)


def _greatest(a: Any, b: int) -> Any:
    return operate(max, a, b) if isinstance(a, Value) else max(a, b)
