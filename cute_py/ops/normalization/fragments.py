"""The part of a row that one thread works on."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.ops.modes import offset_view
from cute_py.ops.normalization.heuristic import Access, Tiling


class Share:
    """A thread's elements of one row of matrices (column, row), as registers (vector, vectors).

    A row is whole aligned vectors, dealt out in turn, between two short edges.
    The first threads take one element of the edges each, at the top of a further column of
    registers. Nothing uses the rest of that column, so the compiler drops it.
    """

    def __init__(
        self, x: cute.Tensor, access: Access, tiling: Tiling, row: Any, lane: Any, chunk: Any = 0
    ) -> None:
        (length, rows), vector = cute.product_each(x.shape), access.vector
        lanes = tiling.threads * tiling.cluster
        self.access, self.exists, self.row = access, row < rows, cute.math.minimum(row, rows - 1)
        self.shape = (vector, tiling.vectors + access.has_edges)
        self.vectors = tiling.vectors
        self.head = -x.layout[1](self.row) % vector if access.has_edges else 0
        whole = (length - self.head) // vector
        places = [(chunk * tiling.vectors + i) * lanes + lane for i in range(tiling.vectors)]
        self.columns = [place * vector for place in places]
        present = cute.math.where(self.exists, whole, 0)
        self.inside = [place < present for place in places]
        if access.has_edges:
            self.columns.append(cute.math.where(lane < self.head, lane, lane + whole * vector))
            self.inside.append(self.exists & (chunk == 0) & (self.columns[-1] < length))

    def pieces(self, tensor: cute.Tensor) -> list[cute.Tensor]:
        """Return a view for each column of registers, in a matrix or in a vector of weights."""
        vector, step = self.access.vector, tensor.layout[0].stride
        origin = tensor.layout[1](self.row) if tensor.ndim > 1 else 0
        body = origin + self.head * step
        if tensor.ndim > 1:
            body = cute.assume(body, divisible_by=vector)
        starts = [(body, vector)] * len(self.columns)
        if self.access.has_edges:
            starts[-1] = (origin, 1)
        return [
            offset_view(tensor, start + column * step, cute.Layout(count, step))
            for (start, count), column in zip(starts, self.columns, strict=True)
        ]

    def load(self, tensor: cute.Tensor) -> cute.Tensor:
        """Return the thread's elements, with zeros past the row's end."""
        registers = cute.make_rmem_tensor(self.shape, tensor.dtype)
        registers.fill(0)
        for i, piece in enumerate(self.pieces(tensor)):
            cute.copy(piece, _top(registers[None, i], piece), pred=self.inside[i])
        return registers

    def store(self, tensor: cute.Tensor, registers: cute.Tensor, mask: Any) -> None:
        """Write the thread's elements in the tensor's type, if `mask` is true or None."""
        registers = registers.to(tensor.dtype)
        for i, piece in enumerate(self.pieces(tensor)):
            pred = self.inside[i] if mask is None else self.inside[i] & mask
            cute.copy(_top(registers[None, i], piece), piece, pred=pred)

    def reduce(self, registers: cute.Tensor, op: str = "sum", empty: float = 0.0) -> Any:
        """Combine those of the thread's elements that are in the row."""
        return self._join(registers.reduce(op, 0)[0, None], registers[0, None], op, empty)

    def dot(self, a: cute.Tensor, b: cute.Tensor) -> Any:
        """Return the sum of their products."""
        totals = tops = a[0, None] * b[0, None]
        for i in range(1, self.access.vector):
            totals = cute.math.fma(a[i, None], b[i, None], totals)
        return self._join(totals, tops, "sum", 0.0)

    def _join(self, totals: cute.Tensor, tops: cute.Tensor, op: str, empty: float) -> Any:
        """Combine the columns' totals, which costs a mask for each vector, not each element."""
        masked, last = cute.make_fragment_like(totals), self.shape[1] - 1
        for i, is_inside in enumerate(self.inside):
            total = tops[i] if self.access.has_edges and i == last else totals[i]
            masked[i] = cute.math.where(is_inside, total, empty)
        return masked.reduce(op)

    def count(self) -> Any:
        """Return how many those are, as a float."""
        ones = cute.make_rmem_tensor(self.shape, cute.float32)
        ones.fill(1)
        return self.reduce(ones)


def _top(registers: cute.Tensor, like: cute.Tensor) -> cute.Tensor:
    return cute.local_tile(registers, cute.size(like), 0)
