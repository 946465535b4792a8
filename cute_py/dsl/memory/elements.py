"""Addressing the elements of traced tensors, one at a time or all in an unrolled loop."""

import contextlib
from collections.abc import Iterator

from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import as_index, condition, typed
from cute_py.errors import OutOfBoundsError, TraceError
from cute_py.ir import TRUE, Expr, Facts, ForEach, Symbol, build
from cute_py.layout import Int, coalesce, is_static, plus, product_each, size
from cute_py.tensor import Tensor, indices_of, int32

MAX_ELEMENTS = 4096
"""The most elements that one thread may hold or copy at once."""


@contextlib.contextmanager
def for_each(count: int) -> Iterator[Int]:
    """Record a straight-line body for each index below `count`, in independent iterations."""
    if count == 1:
        yield 0
        return
    trace = kernel_trace()
    loop = ForEach(Symbol("i", int32, Facts(0, max(count - 1, 0))), count, [])
    if count:
        trace.record(loop)
    with trace.recording(loop.body):
        # Times a static stride of global memory, the index could pass 32 bits.
        yield typed(loop.index).to(trace.index_type)


def element_count(tensor: Tensor) -> int:
    """Return the size of a tensor that a thread is about to go through, element by element."""
    kernel_trace("working on all elements of a tensor")
    count = size(tensor)
    if not is_static(count):
        raise TraceError(
            f"this works on every element of {tensor}, whose shape is only known at run time",
            "Index one element, or cut a tile of static shape with cute.local_tile. A tile size "
            "that is an argument needs the annotation cute.Constexpr.",
        )
    if count > MAX_ELEMENTS:
        raise TraceError(
            f"a thread handles at most {MAX_ELEMENTS} elements at once, not {tensor}",
            "Partition it among threads, or loop over smaller tiles.",
        )
    return count


def check_same_shape(first: Tensor, *others: Tensor) -> None:
    """Refuse tensors whose modes differ in size. Modes of size 1 and nesting do not matter."""
    element_count(first)
    for other in others:
        element_count(other)
        if _extents(other) != _extents(first):
            raise TraceError(
                f"the shapes {product_each(first.shape)} and {product_each(other.shape)} do not "
                f"match, in {first} and {other}"
            )


def _extents(tensor: Tensor) -> list[int]:
    return [extent for extent in product_each(tensor.shape) if extent != 1]


def offset_at(tensor: Tensor, index: Int) -> Int:
    return plus(tensor.offset, coalesce(tensor.layout)(index))


def mask_at(tensor: Tensor, index: Int) -> Expr:
    """Return whether the element at `index` is in bounds."""
    mask: Expr = TRUE
    for bound in tensor.bounds:
        position = plus(bound.offset, coalesce(bound.index)(index))
        mask = build("and", mask, condition(position < bound.limit))
    return mask


def check_indices(tensor: Tensor, enabled: Expr = TRUE) -> None:
    """Have the simulator check the run-time indices that led to `tensor`, where it is accessed."""
    trace = kernel_trace("reading or writing a tensor")
    for index, extent, hint in indices_of(tensor):
        inside = condition((index >= 0) & (index < extent))
        is_safe = build("or", build("invert", enabled), inside)
        problem = f"index {{}} is outside a mode of size {{}}, in a view of {tensor.engine}"
        message = f"{problem}. {hint}" if hint else problem
        trace.require(is_safe, message, as_index(index), as_index(extent), error=OutOfBoundsError)
