"""Layouts as matrices over GF(2). A matrix is the list of the images of 1, 2, 4, ..."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from cute_py.analysis.numeric_layout import Numeric
from cute_py.layout import ComposedLayout, Layout, Swizzle, flat_modes, size


def is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


def log2(power: int) -> int:
    return power.bit_length() - 1


def are_disjoint(images: Iterable[int]) -> bool:
    """Return whether no two images share a bit, so that adding them is the same as XOR."""
    seen = 0
    for image in images:
        if image < 0 or seen & image:
            return False
        seen |= image
    return True


def matrix_of(function: Numeric, operation: str) -> list[int] | None:
    """Return the matrix of `function`, or None if it is not linear."""
    if not is_power_of_two(function.size) or function(0) != 0:
        return None
    images = [function(1 << bit) for bit in range(log2(function.size))]
    if min(images, default=0) < 0:
        return None
    if function.origin == 0 and is_plainly_linear(function.layout):
        return images
    if function.origin == 0 and is_swizzled_or_plain(function.layout):
        return None  # a swizzle is linear and has an inverse, so it cannot undo a carry
    span = np.zeros(1, np.int64)
    listed = function.listed(operation)
    for image in images:
        span = np.concatenate([span, span ^ image])
    return images if np.array_equal(span, listed) else None


def is_swizzled_or_plain(layout: Layout | ComposedLayout) -> bool:
    return isinstance(layout, Layout) or isinstance(layout.outer, Swizzle)


def is_plainly_linear(function: Layout | ComposedLayout | Swizzle) -> bool:
    """Return whether each stage of `function` is linear, and stays in the next one's domain."""
    if isinstance(function, Swizzle):
        return True
    if isinstance(function, Layout):
        count = size(function)
        return is_power_of_two(count) and are_disjoint(function(1 << b) for b in range(log2(count)))
    greatest = sum((extent - 1) * stride for extent, stride in flat_modes(function.inner))
    return (
        function.offset == 0
        and is_plainly_linear(function.inner)
        and is_plainly_linear(function.outer)
        and (isinstance(function.outer, Swizzle) or greatest < size(function.outer))
    )


def inverse(images: list[int]) -> list[int] | None:
    """Return the inverse of a matrix, or None unless it permutes the numbers of as many bits."""
    rows = [(image, 1 << bit) for bit, image in enumerate(images)]
    if any(image >> len(images) for image in images):
        return None
    for bit in range(len(rows)):
        pivot = next((i for i in range(bit, len(rows)) if rows[i][0] >> bit & 1), None)
        if pivot is None:
            return None
        rows[bit], rows[pivot] = rows[pivot], rows[bit]
        for i, (image, source) in enumerate(rows):
            if i != bit and image >> bit & 1:
                rows[i] = image ^ rows[bit][0], source ^ rows[bit][1]
    return [source for _, source in rows]


def swizzles_within(width: int) -> Iterator[Swizzle]:
    """Yield the identity, then every swizzle of the lowest `width` bits, the simplest first."""
    yield Swizzle(0, 0, 0)
    for sign in (1, -1):
        for bits in range(1, width // 2 + 1):
            for shift in range(bits, width - bits + 1):
                for base in range(width - bits - shift + 1):
                    yield Swizzle(bits, base, sign * shift)
