"""How TMA fetches one operand's tiles.

It takes longer over a row past the operand's end than over one that it reads. So the last tile can
come in pieces, of which those past the end fetch the first rows again. Their sums are never stored.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cute_py as cute


@dataclass(frozen=True, eq=False)
class Feed:
    """The TMA copies of an operand (MN, K, batch): of a whole tile, and perhaps of a piece."""

    whole: Any
    piece: Any

    @classmethod
    def of(cls, operand: Any, ring: Any, multicast: int, evict: str, piece_rows: int) -> Feed:
        """Return the feed of the stages `ring`. Only a row-major operand can have `piece_rows`."""
        whole = cute.make_tma_copy(operand, cute.select(ring, (0, 1)), multicast, evict)
        if not piece_rows:
            return cls(whole, None)
        layout = cute.make_smem_layout((piece_rows, cute.size(ring, 1)), operand.dtype)
        return cls(whole, cute.make_tma_copy(operand, layout, multicast, evict))

    @cute.jit
    def fetch(self, row: Any, batch: Any, k: Any, shared: cute.Tensor, barrier: Any) -> None:
        """Start to load tile `k` of a row of tiles. Without a batch, all matrices are in a row."""

        def load(tma: Any, row: Any, target: cute.Tensor) -> None:
            tiles = cute.local_tile(tma.tensor, cute.product_each(target.shape), (row, None, batch))
            tiles = cute.group_modes(tiles, 2, 4) if batch is None else tiles
            cute.copy(tma, tiles[..., k], target, barrier=barrier)

        if self.piece is None:
            return load(self.whole, row, shared)
        shape = cute.product_each(self.piece.smem_layout.shape)
        count = cute.size(shared, 0) // shape[0]
        first, present = row * count, cute.ceil_div(self.piece.shape[0], shape[0])
        if first + count <= present:
            load(self.whole, row, shared)
        else:
            for i in range(count):
                piece = cute.local_tile(shared, shape, (i, 0))
                load(self.piece, first + i if first + i < present else 0, piece)
