"""Attention's tile scheduler: the order in which persistent blocks take tiles of queries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cute_py as cute
from cute_py.ops.flash_attention.heuristic import AttentionConfig
from cute_py.pipeline import rasterize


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
        """Return how many keys a query sees."""
        return cute.math.minimum(query + 1, self.keys) if self.causal else self.keys

    def __iter__(self) -> cute.range:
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
