"""A batch of products, in the one form that every GEMM kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cute_py as cute


@dataclass(frozen=True, eq=False)
class BatchedOperand:
    """The matrices of A or B."""

    tensor: Any
    """(M or N, K, its own batch): a tensor or an `Im2col`."""
    batch: cute.Layout | None
    """From the index of a product to that of its matrix here, which others may share.

    With None, as in a convolution, there is one product, whose K goes through all the matrices.
    """


@dataclass(frozen=True, eq=False)
class EpilogueFusion:
    """What is done to each sum before it is stored: `epilogue(sum * scale_a * scale_b + bias)`.

    Each of the three is None, a number, or a tensor with the shape (M, N, batch) of the result.
    """

    scale_a: Any = None
    scale_b: Any = None
    bias: Any = None
    epilogue: Callable[[Any], Any] | None = None
    stays_integer: bool = False
    """Whether the result is an integer by default, so that a float would be cut unasked."""

    @property
    def is_empty(self) -> bool:
        """Whether the sums are stored as they are."""
        return all(x is None for x in (self.scale_a, self.scale_b, self.bias, self.epilogue))

    @property
    def has_floats(self) -> bool:
        """Whether integer sums become floats. Under any scale they do, or they would wrap."""
        adds_floats = isinstance(self.bias, float) or (
            hasattr(self.bias, "dtype") and self.bias.dtype.is_float
        )
        return adds_floats or self.scale_a is not None or self.scale_b is not None

    def apply(
        self,
        sums: cute.Tensor,
        own: Callable[[cute.Tensor], cute.Tensor],
        shape: tuple[Any, ...],
        dtype: cute.DType,
    ) -> cute.Tensor:
        """Return a thread's part of a result with this `shape` and `dtype`.

        `own` gives its view, shaped as `sums`, of a tensor of that shape.
        """

        def value(term: Any) -> Any:
            return _distinct(own(term)).load() if isinstance(term, cute.Tensor) else term

        if sums.dtype.is_integer:
            sums = sums.to(self._wide_enough(sums.dtype, dtype))
        for scale in (self.scale_a, self.scale_b):
            if scale is not None:
                sums = sums * _widened(value(scale))
        if self.bias is not None:
            sums = sums + _widened(value(self.bias))
        if self.epilogue is not None:
            inside = own(cute.make_identity_tensor(cute.product_each(shape))).in_bounds()
            sums = _mapped(sums, self.epilogue, inside)
        if self.stays_integer and sums.dtype.is_float:
            raise cute.TraceError(
                f"`epilogue` returns a float, but the product of integers is {dtype}",
                f"Pass `out_dtype`: a float type to keep the fraction, or {dtype} to drop it.",
            )
        return sums.to(dtype)

    def _wide_enough(self, sums: cute.DType, result: cute.DType) -> cute.DType:
        """Return the type in which integer `sums` meet the scales, the bias and the epilogue."""
        if self.has_floats:
            return cute.float64 if result.bits == 64 else cute.float32
        may_wrap = self.bias is not None and (result.is_float or exceeds_int32(self.bias))
        return cute.int64 if result.bits == 64 or may_wrap else sums

    def transposed(self) -> EpilogueFusion:
        """Return the fusion for the transposed result."""
        scale_a, scale_b, bias = map(_transposed, (self.scale_a, self.scale_b, self.bias))
        return replace(self, scale_a=scale_a, scale_b=scale_b, bias=bias)


def exceeds_int32(term: Any) -> bool:
    """Return whether `term` is an integer that int32 cannot hold, or has a type with such."""
    if isinstance(term, int):
        return not cute.int32.min <= term <= cute.int32.max
    return getattr(term, "dtype", None) in (cute.int64, cute.uint32, cute.uint64)


def _mapped(sums: cute.Tensor, epilogue: Callable[[Any], Any], inside: cute.Tensor) -> cute.Tensor:
    try:
        return sums.map(epilogue, inside)
    except cute.TraceError as error:
        if not error.problem.startswith(("torch's", "a torch tensor")):
            raise
        advice = (
            "An epilogue works on one number, with operators and cute.math. Pass a tensor as "
            "`scale_a`, `scale_b` or `bias`, which are read on each call."
        )
        raise cute.TraceError(error.problem, advice, error.line) from None


def _distinct(view: cute.Tensor) -> cute.Tensor:
    """Return `view` with extent 1 where it repeats itself; arithmetic stretches that again."""

    def first_only(stride: Any) -> Any:
        if isinstance(stride, tuple):
            return tuple(map(first_only, stride))
        return 1 if isinstance(stride, int) and stride == 0 else None

    return cute.composition(view, first_only(view.layout.stride))


def _widened(term: Any) -> Any:
    """Integer sums would otherwise take the type of a narrow float."""
    is_narrow = isinstance(term, cute.Tensor) and term.dtype.is_float and term.dtype.bits < 32
    return term.to(cute.float32) if is_narrow else term


def _transposed(term: Any) -> Any:
    return cute.select(term, (1, 0, 2)) if isinstance(term, cute.Tensor) else term


@dataclass(frozen=True, eq=False)
class GemmProblem:
    """`c[m, n, l] = fusion(sum over k of a[m, k] * b[n, k])`, for each product l of the batch."""

    a: BatchedOperand
    b: BatchedOperand
    c: cute.Tensor
    fusion: EpilogueFusion = EpilogueFusion()

    @property
    def sizes(self) -> tuple[Any, Any, Any, Any]:
        """M, N, K and the number of products."""
        m, n, batch = cute.product_each(self.c.shape)
        depths = (x.tensor.shape[1] for x in (self.a, self.b))  # one may be padded with zeros
        return m, n, cute.math.minimum(*depths), batch

    @property
    def terms(self) -> Any:
        """Through how many matrices of A and B each sum goes."""
        return self.a.tensor.shape[2] if self.a.batch is None else 1

    @property
    def sum_dtype(self) -> cute.DType:
        """The type in which products are added."""
        dtype = self.a.tensor.dtype
        return cute.int32 if dtype.is_integer else dtype if dtype.bits == 64 else cute.float32

    def transposed(self) -> GemmProblem:
        """Return the same work as B times A, into the transpose of C."""
        return GemmProblem(self.b, self.a, _transposed(self.c), self.fusion.transposed())

    def with_operands(self, change: Callable[[cute.Tensor], cute.Tensor]) -> GemmProblem:
        """Return the problem with `change` applied to the tensors of A and B."""
        a, b = (replace(x, tensor=change(x.tensor)) for x in (self.a, self.b))
        return replace(self, a=a, b=b)
