"""Tile schedulers: persistent blocks, and the rasterisation order in which they take tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cute_py as cute
from cute_py.pipeline.checks import checked_cluster, three_counts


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
    `for m, n in scheduler`, or `m, n, layer`, gives this block's tiles. `cluster` is as in
    `Tiling`. Its blocks get adjacent rows and columns, so some tiles lie past the end unless it
    divides `shape`. Blocks along K get the same tile. `band` is as in `rasterize`, or with
    `along_n` counts columns. Without `persistent`, there is a block for each tile.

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
    cluster: int | tuple[int, ...] = 1
    band: int = 16
    persistent: bool = True
    along_n: bool = False
    _count: cute.Int = field(init=False, repr=False)
    """Of the clusters' tiles. As a kernel's parameter, it takes no register in the tile loop."""

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or len(self.shape) not in (2, 3):
            raise cute.TraceError(
                f"a TileScheduler deals (rows, columns) tiles, not {self.shape!r}"
            )
        blocks = three_counts(checked_cluster(self.cluster))[self.along_n]
        if self.band < 1 or self.band % blocks:
            raise cute.TraceError(
                f"clusters of {self.cluster} do not make up a band of {self.band} tiles"
            )
        object.__setattr__(self, "_count", cute.size(self._cluster_tiles()))

    def __setstate__(self, state: dict[str, object]) -> None:
        """Open a pickle of version 1, which has only the constructor's arguments."""
        vars(self).update(state)
        self.__post_init__()

    @property
    def grid(self) -> cute.Int | tuple[cute.Int, ...]:
        """The blocks to launch: a number, or a tuple if `cluster` is one."""
        return self.grid_for(1)

    def grid_for(self, blocks: int) -> cute.Int | tuple[cute.Int, ...]:
        """Return `grid` for a kernel of which an SM holds so many `blocks`."""
        count = self._count
        if self.persistent:
            resident = blocks * cute.target_of().resident_clusters(cute.size(self.cluster))
            # No more blocks than the fewest waves need: a wave then covers a more compact patch.
            waves = cute.math.maximum(cute.ceil_div(count, resident), 1)
            count = cute.ceil_div(count, waves)
        along_m, *others = three_counts(self.cluster)
        return (count * along_m, *others) if isinstance(self.cluster, tuple) else count * along_m

    def _cluster_tiles(self) -> tuple[cute.Int, ...]:
        return *cute.ceil_div(self.shape[:2], three_counts(self.cluster)[:2]), *self.shape[2:]

    def first(self) -> tuple[cute.Int, ...]:
        """In the kernel, return this block's first tile."""
        return self._tile(cute.block_idx().x // three_counts(self.cluster)[0])

    def __iter__(self) -> cute.range[tuple[cute.Int, ...]] | Iterator[tuple[cute.Int, ...]]:
        cluster = three_counts(self.cluster)
        if cute.cluster_dim() != cluster:
            raise cute.TraceError(
                f"this scheduler is for clusters of {self.cluster}, but the launch has "
                f"{tuple(cute.cluster_dim())}"
            )
        if not self.persistent:
            return iter([self.first()])
        first = cute.block_idx().x // cluster[0]
        clusters = cute.assume(cute.grid_dim().x // cluster[0], at_least=1)
        return cute.range(first, self._count, clusters).map(self._tile)

    def _tile(self, index: cute.Int) -> tuple[cute.Int, ...]:
        rows, columns, layers = (*self._cluster_tiles(), 1)[:3]
        layer: cute.Int = 0
        if not isinstance(layers, int) or layers > 1:
            layer, index = divmod(index, cute.assume(rows * columns, at_least=1))
        along_m, along_n, _ = cluster = three_counts(self.cluster)
        if self.along_n:
            column, row = rasterize(index, columns, rows, self.band // along_n)
        else:
            row, column = rasterize(index, rows, columns, self.band // along_m)
        own_m, own_n, _ = cute.idx2crd(cute.cluster_rank(), cluster)
        return (row * along_m + own_m, column * along_n + own_n, layer)[: len(self.shape)]
