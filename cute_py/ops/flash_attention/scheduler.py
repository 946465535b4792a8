"""The order in which persistent blocks take tiles of queries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import cute_py as cute
from cute_py.ops.flash_attention.heuristic import AttentionConfig


class WorkTile(NamedTuple):
    """A `tile` of one head's queries, which sees the first `steps` tiles of keys."""

    tile: Any
    head: Any
    key_head: Any
    batch: Any
    steps: Any


@dataclass(frozen=True, eq=False)
class AttentionScheduler:
    """Make it on the host, launch with its `grid`, and loop over it in the kernel.

    Blocks that run together have few heads, whose keys and values so stay in the L2 cache.
    Causal tiles differ in length. A band of heads is sorted by that, alternately up and down so
    that neighbours are always alike, and ending with the shortest. Dealing one wave forwards and
    the next backwards then gives all blocks nearly the same sum.
    """

    tiling: AttentionConfig
    causal: bool
    tiles: Any
    """Of each head."""
    heads: Any
    group: Any
    """How many heads share their keys."""
    layers: Any
    """The heads of all batches."""
    band: Any
    bands: Any
    keys: Any
    grid: Any

    @classmethod
    def of(
        cls, q: cute.Tensor, k: cute.Tensor, causal: bool, tiling: AttentionConfig
    ) -> AttentionScheduler:
        """Return the schedule for (batch, head, sequence, dim) tensors that are not empty."""
        batches, heads, queries, key_heads, keys = map(_positive, (*q.shape[:3], *k.shape[1:3]))
        tiles, layers = _parts(queries, tiling.queries), batches * heads
        resident = cute.target_of(q).sm_count
        band = _parts(layers, _parts(layers, _parts(tiling.band_waves * resident, tiles)))
        grid = cute.math.minimum(tiles * layers, resident)
        group, bands = _positive(heads // key_heads), _parts(layers, band)
        return cls(tiling, causal, tiles, heads, group, layers, band, bands, keys, grid)

    def keys_seen(self, query: Any) -> Any:
        """Return how many keys a query sees."""
        return cute.math.minimum(query + 1, self.keys) if self.causal else self.keys

    def __iter__(self) -> Any:
        width, place = _positive(cute.grid_dim().x), cute.block_idx().x

        def number(wave: Any) -> Any:
            turned = cute.math.where(wave % 2 == 0, place, width - 1 - place)
            return cute.assume(wave * width + (turned if self.causal else place), at_least=0)

        count = self.tiles * self.layers
        waves = count // width
        waves += number(waves) < count
        return cute.range(waves, unroll=1).map(lambda wave: self._work(number(wave)))

    def _work(self, number: Any) -> WorkTile:
        if self.causal:
            band, within = divmod(number, self.band * self.tiles)
            first = band * self.band
            rank, layer = divmod(
                within, _positive(cute.math.minimum(self.layers - first, self.band))
            )
            tile = cute.math.where((self.bands - band) % 2 == 0, rank, self.tiles - 1 - rank)
            layer += first
        else:
            layer, tile = divmod(number, self.tiles)
        tile, (batch, head) = cute.assume(tile, at_least=0), divmod(layer, self.heads)
        steps = _parts(self.keys_seen((tile + 1) * self.tiling.queries - 1), self.tiling.keys)
        return WorkTile(tile, head, head // self.group, batch, steps)


def _positive(number: Any) -> Any:
    return cute.assume(number, at_least=1)


def _parts(whole: Any, part: Any) -> Any:
    return _positive(cute.ceil_div(whole, part))
