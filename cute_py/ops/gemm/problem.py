"""A batch of products with its epilogue fusion, in the one form that every GEMM kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cute_py as cute
from cute_py.errors import ForeignOperandError
from cute_py.pipeline import padded_copy, vector_major

Term = cute.Tensor | cute.Scalar | None
Activation = Callable[[cute.Scalar], cute.Scalar]

if TYPE_CHECKING:
    from cute_py.layout import Major


@dataclass(frozen=True, eq=False)
class EpilogueFusion:
    """What is done to each sum before it is stored: `epilogue(sum * scale_a * scale_b + bias)`.

    A term that is a tensor has the shape (M, N, batch) of the result.
    """

    scale_a: Term = None
    scale_b: Term = None
    bias: Term = None
    epilogue: Activation | None = None
    stays_integer: bool = False
    """Whether the result is an integer by default, so that a float would be truncated unasked."""

    @property
    def terms(self) -> dict[str, Term]:
        """The scales and the bias, by their keywords."""
        return {"scale_a": self.scale_a, "scale_b": self.scale_b, "bias": self.bias}

    @property
    def is_empty(self) -> bool:
        """Whether the accumulator is stored as it is."""
        return self.epilogue is None and all(x is None for x in self.terms.values())

    @property
    def has_floats(self) -> bool:
        """Whether integer sums become floats. Under any scale they do, or they would wrap."""
        dtype = getattr(self.bias, "dtype", None)
        adds_floats = isinstance(self.bias, float) or (dtype is not None and dtype.is_float)
        return adds_floats or self.scale_a is not None or self.scale_b is not None

    def apply(
        self,
        acc: cute.Tensor,
        partition: Callable[[cute.Tensor], cute.Tensor],
        shape: tuple[cute.Int, ...],
        dtype: cute.DType,
    ) -> cute.Tensor:
        """Return a thread's part of a result with this `shape` and `dtype`.

        `partition` gives the thread's view, shaped as `acc`, of a tensor of that shape.
        """

        def load(term: cute.Tensor | cute.Scalar) -> cute.Tensor | cute.Scalar:
            if not isinstance(term, cute.Tensor):
                return term
            values = _distinct(partition(term)).load()
            # Integer sums would otherwise take the type of a narrow float.
            return (
                values.to(cute.float32) if term.dtype.is_float and term.dtype.bits < 32 else values
            )

        if acc.dtype.is_integer:
            acc = acc.to(self._wide_enough(acc.dtype, dtype))
        for scale in (self.scale_a, self.scale_b):
            if scale is not None:
                acc = acc * load(scale)
        if self.bias is not None:
            acc = acc + load(self.bias)
        if self.epilogue is not None:
            inside = partition(cute.make_identity_tensor(cute.product_each(shape))).in_bounds()
            acc = _mapped(acc, self.epilogue, inside)
        if self.stays_integer and acc.dtype.is_float:
            raise cute.TraceError(
                f"`epilogue` returns a float, but the product of integers is {dtype}",
                f"Pass `out_dtype`: a float type to keep the fraction, or {dtype} to drop it.",
            )
        return acc.to(dtype)

    def _wide_enough(self, acc: cute.DType, result: cute.DType) -> cute.DType:
        """Return the type in which an integer `acc` meets the terms and the epilogue."""
        if self.has_floats:
            return cute.float64 if result.bits == 64 else cute.float32
        may_wrap = self.bias is not None and (result.is_float or exceeds_int32(self.bias))
        return cute.int64 if result.bits == 64 or may_wrap else acc

    def transposed(self) -> EpilogueFusion:
        """Return the fusion for the transposed result."""
        scale_a, scale_b, bias = (
            cute.select(x, (1, 0, 2)) if isinstance(x, cute.Tensor) else x
            for x in self.terms.values()
        )
        return replace(self, scale_a=scale_a, scale_b=scale_b, bias=bias)


def exceeds_int32(term: Term) -> bool:
    """Return whether `term` is an integer that int32 cannot hold, or has a type with such."""
    if isinstance(term, int):
        return not cute.int32.min <= term <= cute.int32.max
    return getattr(term, "dtype", None) in (cute.int64, cute.uint32, cute.uint64)


def _mapped(acc: cute.Tensor, epilogue: Activation, inside: cute.Tensor) -> cute.Tensor:
    try:
        return acc.map(epilogue, inside)
    except ForeignOperandError as error:
        advice = (
            "An epilogue works on one number, with operators and cute.math. Pass a tensor as "
            "`scale_a`, `scale_b` or `bias`, which are read on each call."
        )
        raise cute.TraceError(error.problem, advice, error.line) from None


def _distinct(view: cute.Tensor) -> cute.Tensor:
    """Return `view` with extent 1 in its broadcast modes, so that each element is loaded once."""

    def first_only(stride: object) -> cute.Tiler:
        if isinstance(stride, tuple):
            return tuple(map(first_only, stride))
        return 1 if isinstance(stride, int) and stride == 0 else None

    return cute.composition(view, first_only(view.layout.stride))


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
