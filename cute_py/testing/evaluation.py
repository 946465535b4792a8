"""Layouts evaluated from their definition, so that a fault in the algebra cannot cancel itself."""

import math
from collections.abc import Iterable, Sequence

from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, IntTuple, Layout, Swizzle

MAX_SIZE = 1 << 20

AnyLayout = Layout | ComposedLayout
Modes = list[tuple[int, int]]  # the extent and stride of each leaf


def integers(nested: object) -> list[int]:
    """Return the leaves of an int tuple, which must all be plain integers."""
    if isinstance(nested, tuple):
        return [leaf for entry in nested for leaf in integers(entry)]
    if type(nested) is not int:
        raise LayoutError(
            f"a law is checked by enumeration, which needs integers, but got {nested!r}",
            "Substitute numbers for symbols, and integer strides for basis strides.",
        )
    return [nested]


def modes(layout: Layout) -> Modes:
    """Return the leaves of a layout."""
    return list(zip(integers(layout.shape), integers(layout.stride), strict=True))


def size(layout: AnyLayout) -> int:
    """Return the number of indices."""
    return math.prod(integers(layout.shape))


def require_small(count: int) -> None:
    """Refuse to list more than `MAX_SIZE` elements."""
    if count > MAX_SIZE:
        raise LayoutError(
            f"this check would enumerate {count:,} elements, but the limit is {MAX_SIZE:,}",
            "Check a smaller layout of the same form.",
        )


def at(leaves: Modes, index: int) -> int:
    """Return an offset. An index runs on along the last mode, and a negative one mirrors."""
    left = abs(index)
    total = 0
    for position, (extent, stride) in enumerate(leaves, 1):
        left, digit = divmod(left, extent) if extent and position < len(leaves) else (0, left)
        total += digit * stride
    return -total if index < 0 else total


def sums(parts: Iterable[Sequence[int]]) -> list[int]:
    """Return every sum of one offset from each part, the first part fastest."""
    parts = list(parts)
    count = math.prod(map(len, parts))
    require_small(count)
    totals = [0] if count else []
    for part in parts:
        totals = [total + offset for offset in part for total in totals]
    return totals


def offsets(leaves: Modes) -> list[int]:
    """Return the offset of every index."""
    count = math.prod(extent for extent, _ in leaves)
    require_small(count)
    return sums([i * stride for i in range(extent)] for extent, stride in leaves) if count else []


def strided(layout: AnyLayout) -> Layout:
    """Return the part of a layout that has its coordinates."""
    return layout.inner if isinstance(layout, ComposedLayout) else layout


def through(layout: AnyLayout, inner: list[int]) -> list[int]:
    """Return where `layout` sends offsets of its strided part."""
    if isinstance(layout, Layout):
        return inner
    (start,) = integers(layout.offset)
    outer = layout.outer
    if isinstance(outer, Swizzle):
        return [_swizzled(outer, start + offset) for offset in inner]
    leaves = modes(strided(outer))
    return through(outer, [at(leaves, start + offset) for offset in inner])


def _swizzled(swizzle: Swizzle, offset: int) -> int:
    source = swizzle.base + max(swizzle.shift, 0)
    return offset ^ (offset >> source) % (1 << swizzle.bits) << (source - swizzle.shift)


def values(layout: AnyLayout) -> list[int]:
    """Return the value of a plain or composed layout at every index."""
    return through(layout, offsets(modes(strided(layout))))


def gaps(leaves: Modes) -> tuple[Modes, int] | None:
    """Return the modes that fill a layout's gaps, rounded down, and the offset where it repeats.

    There are none if it is empty, or if its modes interleave or run backwards.
    """
    if any(extent == 0 for extent, _ in leaves):
        return None
    filling = []
    span = 1
    for stride, extent in sorted((d, n) for n, d in leaves if d != 0 and n != 1):
        if stride < span:
            return None
        filling.append((stride // span, span))
        span = stride * extent
    return filling, span


def ordered_strides(shape: IntTuple, order: IntTuple) -> list[int]:
    """Return the flat strides of the compact layout in which the lowest `order` is fastest."""
    extents = integers(shape)
    priorities = _priorities(shape, order)
    strides = [0] * len(extents)
    span = 1
    for leaf in sorted(range(len(extents)), key=priorities.__getitem__):
        strides[leaf] = span
        span *= extents[leaf]
    return strides


def _priorities(shape: IntTuple, order: IntTuple) -> list[int]:
    if not isinstance(order, tuple):
        return integers(order) * len(integers(shape))
    if not isinstance(shape, tuple) or len(shape) != len(order):
        raise LayoutError(f"the order {order} does not match the modes of {shape}")
    return [priority for pair in zip(shape, order, strict=True) for priority in _priorities(*pair)]
