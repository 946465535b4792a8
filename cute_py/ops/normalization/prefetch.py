"""A thread's share in shared memory. Only that thread touches it, so it needs no barrier."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cute_py as cute
from cute_py.ops.normalization.fragments import Share


class _Stash:
    """Vectors in shared memory, and the element of the edges in a register."""

    def __init__(self, share: Share, dtype: cute.DType) -> None:
        vector, threads, self.shape = share.access.vector, cute.block_dim().x, share.shape
        slots = cute.make_smem_tensor((vector, threads, share.vectors), dtype)
        self.slots = slots[None, cute.thread_idx().x, None]  # (vector, vectors)
        self.edge = cute.make_rmem_tensor(1, dtype)
        self.edge.fill(0)

    def load(self) -> cute.Tensor:
        """Return registers as `Share.load` does."""
        registers = cute.make_rmem_tensor(self.shape, self.edge.dtype)
        vectors = cute.size(self.slots, 1)
        for i in range(vectors):
            cute.copy(self.slots[None, i], registers[None, i])
        if self.shape[1] > vectors:
            registers[None, vectors] = self.edge[0]
        return registers


class Kept(_Stash):
    """Weights that serve many rows."""

    def __init__(self, share: Share, vector_at: Callable[[Any], Share], weights: Any) -> None:
        super().__init__(share, weights.dtype)
        self._fill(share, vector_at, weights)

    @cute.jit
    def _fill(self, share: Share, vector_at: Callable[[Any], Share], weights: Any) -> None:
        # Beside edges, each element takes a load and a register. All at once would take so many
        # that fewer blocks fit in an SM.
        unroll = 4 if share.access.has_edges else share.vectors
        for i in cute.range(share.vectors, unroll=unroll):
            cute.copy(vector_at(i).load(weights)[None, 0], self.slots[None, i])
        if share.access.has_edges:
            cute.copy(share.pieces(weights)[-1], self.edge, pred=share.inside[-1])


class Prefetch:
    """The next row of each input, on its way."""

    def __init__(self, share: Share, inputs: Sequence[cute.Tensor]) -> None:
        self.inputs, self.stashes = inputs, [_Stash(share, tensor.dtype) for tensor in inputs]
        for stash in self.stashes:
            stash.slots.fill(0)
        self._start(share)

    def exchange(self, following: Share) -> list[cute.Tensor]:
        """Return the share that was asked for last, and ask for another."""
        cute.cp_async_wait()
        held = [stash.load() for stash in self.stashes]
        self._start(following)
        return held

    def _start(self, share: Share) -> None:
        for tensor, stash in zip(self.inputs, self.stashes, strict=True):
            atom = cute.atoms.async_copy(tensor.dtype)
            for i, piece in enumerate(share.pieces(tensor)):
                if i < share.vectors:
                    cute.copy(atom, piece, stash.slots[None, i], pred=share.inside[i])
                else:  # too narrow for cp.async
                    cute.copy(piece, stash.edge, pred=share.inside[i])
        cute.cp_async_commit()
