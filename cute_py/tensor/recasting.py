"""The same bytes as elements of another type."""

from __future__ import annotations

from cute_py import layout as algebra
from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, is_one, known_multiple
from cute_py.tensor.dtypes import DTypeLike, as_dtype
from cute_py.tensor.tensor import Tensor, indices_of, plain_layout, require_tensor, view


def recast(tensor: Tensor, dtype: DTypeLike) -> Tensor:
    """Return a view of the same bytes as another type. The mode of stride 1 grows or shrinks.

    >>> recast(Tensor((4, 8), "f16"), "u32")
    Tensor(uint32, (4,4):(4,1), declared)
    """
    old = require_tensor(tensor, "what is recast").dtype
    new = as_dtype(dtype)
    layout = tensor.layout
    offset = tensor.offset
    if old.bits != new.bits and tensor.bounds:
        raise LayoutError(
            f"cannot recast {tensor} to {new}: its mask counts elements of {old}",
            "Recast the whole tensor, and tile it afterwards.",
        )
    if old.bits > new.bits:
        factor = old.bits // new.bits
        layout = algebra.downcast(layout, factor)
        offset = algebra.times(offset, factor)
        steps = algebra.leaves(algebra.inner_layout(layout, "recast").stride)
        if any(type(step) is int and step == -1 for step in steps):
            if isinstance(layout, ComposedLayout):
                raise LayoutError(
                    f"cannot split the elements of {tensor}, which is both swizzled and reversed",
                    "Recast the tensor before you reverse it.",
                )
            offset = algebra.plus(offset, factor - 1)  # reversed parts start at an element's end
    elif old.bits < new.bits:
        factor = new.bits // old.bits
        _check_whole_elements(tensor, factor, new.bytes_of(1))
        layout = algebra.upcast(layout, factor)
        offset = algebra.quotient(offset, factor)
    return view(tensor.engine.recast(new), layout, offset, tensor.bounds, indices_of(tensor))


def _check_whole_elements(tensor: Tensor, factor: int, width: int) -> None:
    modes = algebra.flat_modes(plain_layout(tensor))
    inner = [(n, step) for n, step in modes if not (is_one(n) or known_multiple(step, factor))]
    if len(inner) != 1 or not is_one(inner[0][1]) or not known_multiple(inner[0][0], factor):
        raise LayoutError(
            f"cannot join the elements of {tensor} in groups of {factor}",
            f"One mode needs stride 1. Its extent and all other strides must be known multiples "
            f"of {factor}.",
        )
    if tensor.alignment < width:
        raise LayoutError(
            f"elements of {width} bytes need that alignment, but {tensor} is only known to be "
            f"{tensor.alignment}-byte aligned"
        )
