"""A batch of products with its epilogue fusion, in the one form that every GEMM kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import cute_py as cute
from cute_py.errors import ForeignOperandError
from cute_py.layout import Major
from cute_py.pipeline import padded_copy, vector_major

Term = cute.Tensor | cute.Scalar | None
Activation = Callable[[cute.Scalar], cute.Scalar]
Partition = Callable[[cute.Tensor], cute.Tensor]
"""Gives a thread's view, shaped as its accumulator, of a tensor shaped as the result."""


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

    def __post_init__(self) -> None:
        if self.epilogue is not None and not callable(self.epilogue):
            raise cute.LaunchError(f"`epilogue` is a function of one number, not {self.epilogue!r}")

    @property
    def is_empty(self) -> bool:
        """Whether the accumulator is stored as it is."""
        return all(x is None for x in (self.scale_a, self.scale_b, self.bias, self.epilogue))

    @property
    def has_floats(self) -> bool:
        """Whether integer sums become floats. Under any scale they do, or they would wrap."""
        dtype = getattr(self.bias, "dtype", None)
        adds_floats = isinstance(self.bias, float) or (dtype is not None and dtype.is_float)
        return adds_floats or self.scale_a is not None or self.scale_b is not None

    def check_int32_bias(self) -> None:
        """Refuse a bias that an int32 result could not hold."""
        bias = self.bias
        is_array = isinstance(bias, cute.Tensor)
        if _exceeds_int32(bias) and (is_array or cute.static(_exceeds_int32, bias)):
            raise cute.LaunchError(
                f"`bias` is {bias.dtype if isinstance(bias, cute.Tensor) else cute.static(bias)}, "
                "which does not fit in the int32 of a product of integers",
                "Pass `out_dtype`: int64 to keep all its bits, or int32 to wrap.",
            )

    def apply(
        self, acc: cute.Tensor, partition: Partition, shape: cute.IntTuple, dtype: cute.DType
    ) -> cute.Tensor:
        """Return a thread's part of a result with this `shape` and `dtype`."""

        def load(term: cute.Tensor | cute.Scalar) -> cute.Tensor | cute.Scalar:
            if not isinstance(term, cute.Tensor):
                return term
            values = _distinct(partition(term)).load()
            # Integer sums would otherwise take the type of a narrow float.
            is_narrow = term.dtype.is_float and term.dtype.bits < 32
            return values.to(cute.float32) if is_narrow else values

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
        may_wrap = self.bias is not None and (result.is_float or _exceeds_int32(self.bias))
        return cute.int64 if result.bits == 64 or may_wrap else acc

    def transposed(self) -> EpilogueFusion:
        scale_a, scale_b, bias = (
            cute.select(x, (1, 0, 2)) if isinstance(x, cute.Tensor) else x
            for x in (self.scale_a, self.scale_b, self.bias)
        )
        return replace(self, scale_a=scale_a, scale_b=scale_b, bias=bias)


def _exceeds_int32(term: Term) -> bool:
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
        if self.batch is None or isinstance(self.tensor, cute.Im2col):
            return self.tensor
        return self.tensor[..., self.batch(product)]

    def changed(self, change: Callable[[cute.Tensor], cute.Tensor]) -> BatchedOperand:
        """Return the operand with `change` applied to its tensor. An `Im2col` stays as it is."""
        x = self.tensor
        return self if isinstance(x, cute.Im2col) else replace(self, tensor=change(x))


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
    def dtype(self) -> cute.DType:
        return self.a.tensor.dtype

    def transposed(self) -> GemmProblem:
        """Return the same work as B times A, into the transpose of C."""
        return GemmProblem(self.b, self.a, cute.select(self.c, (1, 0, 2)), self.fusion.transposed())

    def with_operands(self, change: Callable[[cute.Tensor], cute.Tensor]) -> GemmProblem:
        return replace(self, a=self.a.changed(change), b=self.b.changed(change))

    def sliceable(self, unit_a: int, unit_b: int) -> GemmProblem:
        """Return it with operands whose swizzled tiles can be cut at multiples of these rows."""

        def regular(x: BatchedOperand, unit: int) -> BatchedOperand:
            is_regular = unit.bit_count() == 1 or vector_major(x.tensor) is cute.RowMajor
            return x if is_regular else x.changed(padded_copy)

        return replace(self, a=regular(self.a, unit_a), b=regular(self.b, unit_b))
