"""How Hopper's attention is cut into tiles, and the order in which persistent blocks take them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cute_py as cute
from cute_py.hardware import WGMMA_M
from cute_py.pipeline import rasterize

_BEARABLE_WASTE = 1.2  # about how much faster three consumers get through queries than two


class AttentionConfig(NamedTuple):
    """A block has `queries` of one head, and goes through its keys `keys` at a time."""

    queries: int
    keys: int
    stages: int = 2
    subtile: int = 64
    """The columns of an epilogue subtile."""
    band_waves: int = 4
    """About how many tiles each block gets from one band of causal heads."""

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply, each with one wgmma's rows."""
        return self.queries // WGMMA_M


def choose(
    dim: int, causal: bool, heads: int, queries: int, keys: int, sm_count: int
) -> AttentionConfig:
    """Return the configuration for `heads` pairs of sequences, those of all batches."""

    def rows_per_block(rows: int) -> int:
        return int(cute.ceil_div(heads * cute.ceil_div(queries, rows), sm_count) * rows)

    if dim == 64:
        # The softmax takes as long as the products, and a third warpgroup hides more of it.
        has_three = rows_per_block(192) <= _BEARABLE_WASTE * rows_per_block(128)
        return AttentionConfig(192 if has_three else 128, 128, stages=3, band_waves=6)
    if dim == 256:
        return AttentionConfig(128, 64, subtile=128)
    if not causal and keys >= 4096:  # where the overhang is small
        return AttentionConfig(128, 176)
    return AttentionConfig(128, 128, subtile=128)


class WorkTile(NamedTuple):
    """A `tile` of one head's queries, which sees the first `key_tiles` tiles of keys."""

    tile: cute.Int
    head: cute.Int
    key_head: cute.Int
    batch: cute.Int
    key_tiles: cute.Int


@dataclass(frozen=True, eq=False)
class AttentionScheduler:
    """Make it on the host, launch with its `grid`, and loop over it in the kernel.

    Blocks that run together have few heads, whose keys and values so stay in the L2 cache.
    Causal tiles differ in length. A band of heads is sorted by that, alternately up and down so
    that neighbours are always alike, and ending with the shortest. Dealing one wave forwards and
    the next backwards then gives all blocks nearly the same load.
    """

    config: AttentionConfig
    causal: bool
    tiles: cute.Int
    """Of each head."""
    heads: cute.Int
    group: cute.Int
    """How many heads share their keys."""
    layers: cute.Int
    """The heads of all batches."""
    band: cute.Int
    bands: cute.Int
    keys: cute.Int
    grid: cute.Int

    @classmethod
    def of(
        cls, q: cute.Tensor, k: cute.Tensor, causal: bool, config: AttentionConfig
    ) -> AttentionScheduler:
        """Return the scheduler for (batch, head, sequence, dim) tensors that are not empty."""
        batches, heads, queries, key_heads, keys = map(_positive, (*q.shape[:3], *k.shape[1:3]))
        tiles = _parts(queries, config.queries)
        layers = batches * heads
        resident = cute.target_of(q).sm_count
        band = _parts(layers, _parts(layers, _parts(config.band_waves * resident, tiles)))
        grid = cute.math.minimum(tiles * layers, resident)
        group = _positive(heads // key_heads)
        bands = _parts(layers, band)
        return cls(config, causal, tiles, heads, group, layers, band, bands, keys, grid)

    def keys_seen(self, query: cute.Int) -> cute.Int:
        return cute.math.minimum(query + 1, self.keys) if self.causal else self.keys

    def __iter__(self) -> cute.range[WorkTile]:
        width = _positive(cute.grid_dim().x)
        block = cute.block_idx().x

        def index(wave: cute.Int) -> cute.Int:
            snaking = cute.math.where(wave % 2 == 0, block, width - 1 - block)
            return cute.assume(wave * width + (snaking if self.causal else block), at_least=0)

        count = self.tiles * self.layers
        waves = count // width
        waves += index(waves) < count
        return cute.range(waves, unroll=1).map(lambda wave: self._work(index(wave)))

    def _work(self, index: cute.Int) -> WorkTile:
        tile: cute.Int
        if self.causal:
            layer, rank = rasterize(index, self.layers, self.tiles, self.band)
            band = index // (self.band * self.tiles)
            tile = cute.math.where((self.bands - band) % 2 == 0, rank, self.tiles - 1 - rank)
        else:
            layer, tile = divmod(index, self.tiles)
        tile = cute.assume(tile, at_least=0)
        batch, head = divmod(layer, self.heads)
        key_tiles = _parts(self.keys_seen((tile + 1) * self.config.queries - 1), self.config.keys)
        return WorkTile(tile, head, head // self.group, batch, key_tiles)


def _positive(number: cute.Int) -> cute.Int:
    return cute.assume(number, at_least=1)


def _parts(whole: cute.Int, part: cute.Int) -> cute.Int:
    return _positive(cute.ceil_div(whole, part))
