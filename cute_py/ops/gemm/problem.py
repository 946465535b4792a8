"""A batch of products with its epilogue, in the one form that every GEMM kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import cute_py as cute
from cute_py.layout import Major
from cute_py.ops.gemm.results import Epilogue
from cute_py.ops.modes import UNIT, merged, modes_of, with_modes
from cute_py.pipeline import padded_copy, vector_major


@dataclass(frozen=True, eq=False)
class BatchedOperand:
    """The matrices of A or B."""

    tensor: cute.Tensor | cute.Im2col
    """(M or N, K, its own batch)."""
    batch: cute.Layout | None
    """From the index of a product to that of its matrix here, which others may share.

    With None, as in a convolution, there is one product, whose K goes through all the matrices.
    """

    def matrix(self, product: cute.Int) -> cute.Tensor | cute.Im2col:
        if self.batch is None or isinstance(self.tensor, cute.Im2col):
            return self.tensor
        return self.tensor[..., self.batch(product)]

    def changed(self, change: Callable[[cute.Tensor], cute.Tensor]) -> BatchedOperand:
        """Return the operand with `change` applied to its tensor. An `Im2col` stays as it is."""
        x = self.tensor
        return self if isinstance(x, cute.Im2col) else replace(self, tensor=change(x))


@dataclass(frozen=True, eq=False)
class GemmProblem:
    """The `epilogue` of the sums over k of `a[m, k] * b[n, k]`, for each product of a batch."""

    a: BatchedOperand
    b: BatchedOperand
    epilogue: Epilogue
    batch_invariant: bool = False

    @property
    def sizes(self) -> tuple[cute.Int, ...]:
        """M, N, K and the number of products."""
        m, n, batch = self.epilogue.shape
        depths = (x.tensor.shape[1] for x in (self.a, self.b))  # one may be padded with zeros
        return m, n, cute.math.minimum(*depths), batch

    @property
    def taps(self) -> cute.Int:
        """Through how many matrices of A and B each sum goes: a convolution's taps, or else 1."""
        return self.a.tensor.shape[2] if self.a.batch is None else 1

    @property
    def c(self) -> cute.Tensor:
        """What a kernel is laid out for: the shape of the sums, on the first matrix's strides."""
        epilogue = self.epilogue
        first = next(iter(epilogue.matrices.values()), epilogue.results[0])
        m, n, _ = epilogue.shape
        (_, step_m), (_, step_n), batch = modes_of(first.tensor)
        if first.form.is_halved:  # All columns would reach past its memory.
            step_m = step_n = 0
        return with_modes(first.tensor, (m, step_m), (n, step_n), batch)

    @property
    def c_major(self) -> Major:
        """Along which threads get vectors: the side of any pairs, or else C's contiguous one."""
        step_m, step_n, _ = self.c.layout.stride
        if self.epilogue.fusion.is_pairwise:
            return cute.RowMajor if self.epilogue.fusion.column_side else cute.ColMajor
        return cute.ColMajor if step_m == 1 and step_n != 1 else cute.RowMajor

    @property
    def has_invariant_reduction(self) -> bool:
        """Whether it reduces rows, in an order that must not depend on their number."""
        side = self.epilogue.fusion.column_side
        forms = [result.form for result in self.epilogue.results]
        return self.batch_invariant and any(x.op and x.side == side for x in forms)

    @property
    def dtype(self) -> cute.DType:
        return self.a.tensor.dtype

    def transposed(self) -> GemmProblem:
        """Return the same work as B times A, into the transposes of the results."""
        return replace(self, a=self.b, b=self.a, epilogue=self.epilogue.transposed())

    def with_operands(self, change: Callable[[cute.Tensor], cute.Tensor]) -> GemmProblem:
        return replace(self, a=self.a.changed(change), b=self.b.changed(change))

    def sliceable(self, unit_a: int, unit_b: int) -> GemmProblem:
        """Return it with operands whose swizzled tiles can be cut at multiples of these rows."""

        def regular(x: BatchedOperand, unit: int) -> BatchedOperand:
            is_regular = unit.bit_count() == 1 or vector_major(x.tensor) is cute.RowMajor
            return x if is_regular else x.changed(padded_copy)

        return replace(self, a=regular(self.a, unit_a), b=regular(self.b, unit_b))

    def with_batch_as_rows(self) -> GemmProblem:
        """Return one tall product, if the batch shares B and all else goes on from row to row.

        That fills the tiles, and reads B once.
        """
        epilogue = self.epilogue
        m, n, batch = epilogue.shape
        a = self.a.tensor
        if not isinstance(a, cute.Tensor) or cute.size(self.b.tensor.shape[2]) != 1:
            return self
        if batch == 1 or cute.size(a.shape[2]) != batch:  # A may be shared too.
            return self
        tensors = [a, *epilogue.fusion.tensors.values(), *(x.tensor for x in epilogue.results)]
        if any(x.form.op and x.form.side == 0 for x in epilogue.results):
            return self
        if any(cute.depth(x) > 1 or len(merged(modes_of(x)[::2])) > 1 for x in tensors):
            return self

        def tall(tensor: cute.Tensor) -> cute.Tensor:
            rows, columns, products = modes_of(tensor)
            return with_modes(tensor, *merged([rows, products]), columns, UNIT)

        one = cute.Layout(1, 0)
        epilogue = replace(epilogue.with_tensors(tall), shape=(m * batch, n, 1))
        a_rows, b = BatchedOperand(tall(a), one), replace(self.b, batch=one)
        return replace(self, a=a_rows, b=b, epilogue=epilogue)
