"""A batch of products, in the one form that every GEMM kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cute_py as cute
from cute_py.ops.gemm.fusion import EpilogueFusion
from cute_py.pipeline import padded_copy, vector_major

if TYPE_CHECKING:
    from cute_py.layout import Major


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
        """Return what one product reads."""
        if self.batch is None or isinstance(self.tensor, cute.Im2col):
            return self.tensor
        return self.tensor[..., self.batch(product)]

    def changed(self, change: Callable[[cute.Tensor], cute.Tensor]) -> BatchedOperand:
        """Return the operand with `change` applied to its tensor. An `Im2col` stays as it is."""
        if isinstance(self.tensor, cute.Im2col):
            return self
        return replace(self, tensor=change(self.tensor))

    def sliceable(self, unit: int) -> BatchedOperand:
        """Return an operand whose swizzled tiles can be cut along M or N at multiples of `unit`."""
        is_regular = unit.bit_count() == 1 or vector_major(self.tensor) is cute.RowMajor
        return self if is_regular else self.changed(padded_copy)


@dataclass(frozen=True, eq=False)
class GemmProblem:
    """`c[m, n, l] = fusion(sum over k of a[m, k] * b[n, k])`, for each product l of the batch."""

    a: BatchedOperand
    b: BatchedOperand
    c: cute.Tensor
    fusion: EpilogueFusion

    @property
    def sizes(self) -> tuple[cute.Int, ...]:
        """M, N, K and the number of products."""
        m, n, batch = cute.product_each(self.c.shape)
        depths = (x.tensor.shape[1] for x in (self.a, self.b))  # one may be padded with zeros
        return m, n, cute.math.minimum(*depths), batch

    @property
    def taps(self) -> cute.Int:
        """Through how many matrices of A and B each sum goes: a convolution's taps, or else 1."""
        return self.a.tensor.shape[2] if self.a.batch is None else 1

    @property
    def c_major(self) -> Major:
        """ColMajor if only the columns of C are contiguous, and else RowMajor."""
        step_m, step_n, _ = self.c.layout.stride
        return cute.ColMajor if step_m == 1 and step_n != 1 else cute.RowMajor

    @property
    def accumulator_dtype(self) -> cute.DType:
        """The type in which products are added."""
        dtype = self.a.tensor.dtype
        if dtype.is_integer:
            return cute.int32
        return dtype if dtype is cute.float64 else cute.float32

    def transposed(self) -> GemmProblem:
        """Return the same work as B times A, into the transpose of C."""
        return GemmProblem(self.b, self.a, cute.select(self.c, (1, 0, 2)), self.fusion.transposed())

    def with_operands(self, change: Callable[[cute.Tensor], cute.Tensor]) -> GemmProblem:
        """Return the problem with `change` applied to the tensors of A and B."""
        return replace(self, a=self.a.changed(change), b=self.b.changed(change))

    def sliceable(self, unit_a: int, unit_b: int) -> GemmProblem:
        """Return the problem with `BatchedOperand.sliceable` operands."""
        return replace(self, a=self.a.sliceable(unit_a), b=self.b.sliceable(unit_b))
