"""How many elements of a tensor one access can safely move."""

import contextlib
import math
from typing import NamedTuple

from cute_py.errors import LayoutError
from cute_py.hardware import REGISTER_BITS, VECTOR_BYTES
from cute_py.layout import (
    ComposedLayout,
    Int,
    Layout,
    Swizzle,
    coalesce,
    composition,
    flat_modes,
    is_one,
    is_zero,
    known_multiple,
    known_sign,
    leaves,
    size,
    unflatten,
)
from cute_py.tensor import Bound, Tensor, bool_, plain_layout, require_tensor, view


def vector_width(tensor: Tensor) -> int:
    """Return how many elements of a thread's view of memory `copy` would move at once."""
    require_tensor(tensor, "the argument of cute.vector_width")
    return widest(contiguous_first(tensor, tensor)[0])


def widest(tensor: Tensor) -> int:
    """Return the most elements that every access, in index order, can move under one mask."""
    width = tensor.dtype.count_in(VECTOR_BYTES)
    while width * tensor.dtype.bits >= REGISTER_BITS and width > 1 and tensor.dtype is not bool_:
        if not obstacle(tensor, width) and all(is_uniform(b, width) for b in tensor.bounds):
            return width
        width //= 2
    return 1


def obstacle(tensor: Tensor, width: int) -> str:
    """Return why runs of `width` elements are not contiguous and aligned, or "" if they are."""
    layout = tensor.layout
    offsets = [tensor.offset]
    if isinstance(layout, ComposedLayout):
        outer = layout.outer
        if not isinstance(outer, Swizzle) or (outer.bits and 1 << outer.base < width):
            return f"{outer} takes runs of {width} elements apart"
        offsets.append(layout.offset)
    (extent, stride), *others = flat_modes(coalesce(plain_layout(tensor)))
    if width > 1 and (not is_one(stride) or extent % width):
        return f"in {layout}, runs of {width} elements are not known to be contiguous"
    if tensor.engine.alignment < tensor.dtype.bytes_of(width):
        return f"it is only known to be {tensor.engine.alignment}-byte aligned"
    for role, numbers in (("stride", [step for _, step in others]), ("offset", offsets)):
        for number in numbers:
            if not known_multiple(number, width):
                return _misaligned(role, number, width)
    return ""


def _misaligned(role: str, number: Int, width: int) -> str:
    multiple = f"a multiple of {width} elements"
    if type(number) is int:
        return f"its {role} {number} is not {multiple}"
    if role == "stride":
        return f"it has a run-time stride that is not known to be {multiple}"
    return (
        f"a thread's part starts at a run-time offset that is not known to be {multiple}, "
        "as happens when the stride between rows is no such multiple"
    )


def steps_within(bound: Bound, width: int) -> Int | None:
    """Return the bound's stride along every run of `width` elements, if it has one."""
    if width == 1:
        return 0
    if not isinstance(bound.index, Layout):
        return None
    extent, stride = flat_modes(coalesce(bound.index))[0]
    return stride if extent % width == 0 and (is_zero(stride) or is_one(stride)) else None


def is_uniform(bound: Bound, width: int) -> bool:
    """Return whether each run of `width` elements is wholly inside the bound or wholly outside."""
    step = steps_within(bound, width)
    if step != 1 or not isinstance(bound.index, Layout):
        return step is not None and is_zero(step)
    others = [stride for _, stride in flat_modes(coalesce(bound.index))[1:]]
    return all(known_multiple(number, width) for number in (bound.offset, bound.limit, *others))


def _contiguous_leaf(tensor: Tensor) -> int | None:
    """Return which leaf has stride 1, unless it is the first of an extent above 1."""
    modes = flat_modes(plain_layout(tensor))
    moving = [i for i, (extent, _) in enumerate(modes) if extent > 1]
    contiguous = next((i for i in moving if is_one(modes[i][1])), None)
    return None if moving[:1] == [contiguous] else contiguous


def register_order(tensor: Tensor) -> Layout:
    """Return a compact layout of the tensor's shape that is contiguous where the tensor is."""
    first = _contiguous_leaf(tensor)
    if first is None:
        return Layout(tensor.shape)
    extents = leaves(tensor.shape)
    strides = [
        size(extents[:i]) * (extents[first] if i < first else 1) for i in range(len(extents))
    ]
    strides[first] = 1
    return Layout(tensor.shape, unflatten(strides, tensor.shape))


class Broadcast(NamedTuple):
    """A view with modes of stride 0, taken apart."""

    distinct: Tensor
    """The view without those modes."""
    source: Layout
    """From an index of the view to that of the same address in `distinct`."""


def broadcast_of(tensor: Tensor) -> Broadcast | None:
    """Return the parts of a view that repeats addresses along modes of stride 0."""
    modes = flat_modes(plain_layout(tensor))
    repeats = [extent > 1 and is_zero(stride) for extent, stride in modes]
    # An address is then in bounds for its first element, if it is for any.
    bounds_rise = all(
        isinstance(index, Layout) and all(known_sign(x) == 1 for x in leaves(index.stride))
        for index in (bound.index for bound in tensor.bounds)
    )
    if not any(repeats) or not bounds_rise:
        return None
    extents = [extent for extent, _ in modes]
    kept = [1 if is_repeat else extent for extent, is_repeat in zip(extents, repeats, strict=True)]
    firsts = Layout(kept, [math.prod(extents[:i]) for i in range(len(modes))])
    source = Layout(extents, [0 if repeats[i] else math.prod(kept[:i]) for i in range(len(modes))])
    unchecked = view(tensor.engine, tensor.layout, tensor.offset, tensor.bounds)
    with contextlib.suppress(LayoutError):  # then each element is loaded
        return Broadcast(composition(unchecked, coalesce(firsts)), coalesce(source))
    return None


def contiguous_first(tensor: Tensor, partner: Tensor) -> tuple[Tensor, Tensor]:
    """Reorder two tensors of one shape alike, so that the first starts with its contiguous leaf."""
    first = _contiguous_leaf(tensor)
    if first is not None:
        modes = flat_modes(Layout(tensor.shape))
        order = Layout(*zip(modes.pop(first), *modes, strict=True))
        with contextlib.suppress(LayoutError):  # then they are copied an element at a time
            return composition(tensor, order), composition(partner, order)
    return tensor, partner
