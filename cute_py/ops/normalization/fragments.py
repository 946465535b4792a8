"""A thread's fragment of a row: in registers, and prefetched into shared memory."""

from collections.abc import Callable, Sequence

import cute_py as cute
from cute_py.ops.modes import offset_view
from cute_py.ops.normalization.heuristic import RowTiling


class RowFragment:
    """The elements that thread `rank` of a row has of matrices (column, row).

    The row's aligned vectors go to its threads round-robin, into registers (element, slot). Of a
    peeled head and tail, the first threads take one element each, as the first of one more slot.
    Nothing uses the rest of that slot, so the compiler drops it.
    """

    def __init__(
        self, x: cute.Tensor, tiling: RowTiling, row: cute.Int, rank: cute.Int, chunk: cute.Int = 0
    ) -> None:
        self.length, rows = cute.product_each(x.shape)
        self.access = access = tiling.access
        self.vectors = tiling.vectors
        self.shape = (access.vector, self.vectors + access.is_peeled)
        self.has_row = row < rows
        self.row = cute.math.minimum(row, rows - 1)
        self.head = -x.layout[1](self.row) % access.vector if access.is_peeled else 0
        row_vectors = (self.length - self.head) // access.vector
        first = chunk * self.vectors
        indices = [(first + i) * tiling.threads_per_row + rank for i in range(self.vectors)]
        self.columns = [index * access.vector for index in indices]
        end = cute.math.where(self.has_row, row_vectors, 0)
        self.in_bounds = [index < end for index in indices]
        if access.is_peeled:
            column = cute.math.where(rank < self.head, rank, rank + row_vectors * access.vector)
            self.columns.append(column)
            self.in_bounds.append(self.has_row & (chunk == 0) & (column < self.length))

    def partition(self, tensor: cute.Tensor) -> list[cute.Tensor]:
        """Return a view for each slot, in a matrix or in a vector of weights."""
        step = tensor.layout[0].stride
        origin = tensor.layout[1](self.row) if tensor.ndim > 1 else 0
        body = origin + self.head * step
        if tensor.ndim > 1:
            body = cute.assume(body, divisible_by=self.access.vector)
        starts = [(body, self.access.vector)] * self.vectors
        if self.access.is_peeled:
            starts.append((origin, 1))
        return [
            offset_view(tensor, start + column * step, cute.Layout(count, step))
            for (start, count), column in zip(starts, self.columns, strict=True)
        ]

    def load(self, tensor: cute.Tensor) -> cute.Tensor:
        """Return the thread's elements, with zeros past the row's end."""
        registers = cute.make_rmem_tensor(self.shape, tensor.dtype)
        registers.fill(0)
        for i, view in enumerate(self.partition(tensor)):
            slot = cute.local_tile(registers[None, i], cute.size(view), 0)
            cute.copy(view, slot, pred=self.in_bounds[i])
        return registers

    def store(self, tensor: cute.Tensor, registers: cute.Tensor, mask: cute.Bool | None) -> None:
        """Write the thread's elements in the tensor's type, if `mask` is true or None."""
        registers = registers.to(tensor.dtype)
        for i, view in enumerate(self.partition(tensor)):
            pred = self.in_bounds[i] if mask is None else self.in_bounds[i] & mask
            cute.copy(cute.local_tile(registers[None, i], cute.size(view), 0), view, pred=pred)

    def reduce(self, registers: cute.Tensor, op: str = "sum", neutral: float = 0.0) -> cute.Scalar:
        """Combine those of the thread's elements that are in the row."""
        return self._reduce_slots(registers.reduce(op, 0)[0, None], registers[0, None], op, neutral)

    def dot(self, a: cute.Tensor, b: cute.Tensor) -> cute.Scalar:
        """Return the sum of the products of the elements that are in the row."""
        by_slot = firsts = a[0, None] * b[0, None]
        for i in range(1, self.access.vector):
            by_slot = cute.math.fma(a[i, None], b[i, None], by_slot)
        return self._reduce_slots(by_slot, firsts, "sum", 0.0)

    def count(self) -> cute.Scalar:
        """Return how many of the thread's elements are in the row, as a float."""
        ones = cute.make_rmem_tensor(self.shape, cute.float32)
        ones.fill(1)
        return self.reduce(ones)

    def _reduce_slots(
        self, by_slot: cute.Tensor, firsts: cute.Tensor, op: str, neutral: float
    ) -> cute.Scalar:
        """Combine the slots' results, which costs a mask for each vector, not each element."""
        masked = cute.make_fragment_like(by_slot)
        for i, in_bounds in enumerate(self.in_bounds):
            value = by_slot[i] if i < self.vectors else firsts[i]
            masked[i] = cute.math.where(in_bounds, value, neutral)
        return masked.reduce(op)


class _SharedFragment:
    """A fragment in shared memory, where only its own thread touches it, so without barriers."""

    def __init__(self, fragment: RowFragment, dtype: cute.DType) -> None:
        self._fragment = fragment
        shape = fragment.access.vector, cute.block_dim().x, fragment.vectors
        self.slots = cute.make_smem_tensor(shape, dtype)[None, cute.thread_idx().x, None]
        self.peeled = cute.make_rmem_tensor(1, dtype)  # too narrow for cp.async
        self.peeled.fill(0)

    def load(self) -> cute.Tensor:
        """Return registers as `RowFragment.load` does."""
        registers = cute.make_rmem_tensor(self._fragment.shape, self.peeled.dtype)
        for i in range(self._fragment.vectors):
            cute.copy(self.slots[None, i], registers[None, i])
        if self._fragment.access.is_peeled:
            registers[None, self._fragment.vectors] = self.peeled[0]
        return registers


@cute.jit
def cache_weights(
    weights: cute.Tensor, fragment: RowFragment, slot_fragment: Callable[[cute.Int], RowFragment]
) -> _SharedFragment:
    """Copy a thread's weights into shared memory, where they serve all rows of its block."""
    cached = _SharedFragment(fragment, weights.dtype)
    # After a peeled head, each weight takes a load and a register. Unrolled in full, that would
    # take so many registers that fewer blocks fit in an SM.
    unroll = 4 if fragment.access.is_peeled else fragment.vectors
    for i in cute.range(fragment.vectors, unroll=unroll):
        cute.copy(slot_fragment(i).load(weights)[None, 0], cached.slots[None, i])
    if fragment.access.is_peeled:
        cute.copy(fragment.partition(weights)[-1], cached.peeled, pred=fragment.in_bounds[-1])
    return cached


class RowPrefetcher:
    """Fetches the next row of each input into shared memory, by `cp.async`."""

    def __init__(self, fragment: RowFragment, inputs: Sequence[cute.Tensor]) -> None:
        self._inputs = inputs
        self._buffers = [_SharedFragment(fragment, tensor.dtype) for tensor in inputs]
        for buffer in self._buffers:
            buffer.slots.fill(0)
        self._prefetch(fragment)

    def advance(self, following: RowFragment) -> list[cute.Tensor]:
        """Return the registers of the prefetched row, and prefetch the `following` one."""
        cute.cp_async_wait()
        registers = [buffer.load() for buffer in self._buffers]
        self._prefetch(following)
        return registers

    def _prefetch(self, fragment: RowFragment) -> None:
        for tensor, buffer in zip(self._inputs, self._buffers, strict=True):
            atom = cute.atoms.async_copy(tensor.dtype)
            for i, view in enumerate(fragment.partition(tensor)):
                if i < fragment.vectors:
                    cute.copy(atom, view, buffer.slots[None, i], pred=fragment.in_bounds[i])
                else:
                    cute.copy(view, buffer.peeled, pred=fragment.in_bounds[i])
        cute.cp_async_commit()
