"""Tile schedulers: persistent blocks, and the rasterisation order in which they take tiles."""

from dataclasses import dataclass

import cute_py as cute


def rasterize(
    index: cute.Int, rows: cute.Int, columns: cute.Int, band: cute.Int
) -> tuple[cute.Int, cute.Int]:
    """Return (m, n) of tile number `index`, when tiles go down bands of `band` rows.

    Blocks that run together then share their operands in the L2 cache. `band` is Triton's
    `GROUP_M`, and the swizzle size of CUTLASS's rasterization.

    >>> [rasterize(i, 3, 2, band=2) for i in range(6)]
    [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]
    """
    number, within = divmod(index, cute.assume(band * columns, at_least=1))
    top = number * band
    n, row = divmod(within, cute.assume(cute.math.minimum(rows - top, band), at_least=1))
    return top + row, n


@dataclass(frozen=True, eq=False)
class TileScheduler:
    """The persistent scheduler of `shape` = (rows, columns) or (rows, columns, layers) tiles.

    Make it in a host function and launch with its `grid` and `cluster`. In the kernel,
    `for m, n in scheduler`, or `m, n, layer`, gives this block's tiles. The blocks of a cluster get
    adjacent rows of one column, so if `cluster` does not divide the rows, some `m` lie past the
    end. `band` is as in `rasterize`.

    >>> import numpy as np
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

    shape: tuple[cute.Int, ...]
    cluster: int = 1
    band: int = 16

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or len(self.shape) not in (2, 3):
            raise cute.TraceError(
                f"a TileScheduler deals (rows, columns) tiles, not {self.shape!r}"
            )
        if self.cluster < 1 or self.band < 1 or self.band % self.cluster:
            raise cute.TraceError(
                f"clusters of {self.cluster} do not make up a band of {self.band} rows"
            )

    @property
    def grid(self) -> cute.Int:
        """The number of blocks to launch."""
        count: cute.Int = cute.size(self._cluster_tiles())
        resident = max(cute.target_of().sm_count // self.cluster, 1)
        # No more blocks than the fewest waves need: a wave then covers a more compact patch.
        waves = cute.math.maximum(cute.ceil_div(count, resident), 1)
        return cute.ceil_div(count, waves) * self.cluster

    def _cluster_tiles(self) -> tuple[cute.Int, ...]:
        return cute.ceil_div(self.shape[0], self.cluster), *self.shape[1:]

    def __iter__(self) -> cute.range[tuple[cute.Int, ...]]:
        if cute.cluster_dim() != (self.cluster, 1, 1):
            raise cute.TraceError(
                f"this scheduler is for clusters of {self.cluster}, but the launch has "
                f"{tuple(cute.cluster_dim())}"
            )
        clusters = cute.assume(cute.grid_dim().x // self.cluster, at_least=1)
        first = cute.block_idx().x // self.cluster
        return cute.range(first, cute.size(self._cluster_tiles()), clusters).map(self._tile)

    def _tile(self, index: cute.Int) -> tuple[cute.Int, ...]:
        rows, columns, layers = (*self._cluster_tiles(), 1)[:3]
        layer: cute.Int = 0
        if not isinstance(layers, int) or layers > 1:
            layer, index = divmod(index, cute.assume(rows * columns, at_least=1))
        row, n = rasterize(index, rows, columns, self.band // self.cluster)
        return (row * self.cluster + cute.cluster_rank(), n, layer)[: len(self.shape)]
