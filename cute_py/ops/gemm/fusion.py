"""Epilogue fusion: the scales, the bias and the user's function, applied to the accumulator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import cute_py as cute
from cute_py.errors import ForeignOperandError

Term = cute.Tensor | cute.Scalar | None
Activation = Callable[[cute.Scalar], cute.Scalar]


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
