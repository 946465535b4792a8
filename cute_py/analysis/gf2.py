"""Matrices over GF(2), which Triton calls linear layouts.

A matrix is given by its bases: the images of 1, 2, 4, ... The image of any other number is the XOR
of the bases of its bits. A basis of 0 broadcasts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from cute_py.analysis.transactions import Ints
from cute_py.layout import ComposedLayout, Layout, Swizzle, cosize, from_modes, merge, size


def is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def ceil_log2(count: int) -> int:
    """Return the number of bits that an index below `count` needs."""
    return (count - 1).bit_length()


def bases_of(function: Callable[[int], int], count: int) -> list[int]:
    """Return the bases that a function of the indices below `count` has, if it is linear."""
    return [function(1 << bit) for bit in range(ceil_log2(count))]


def images_of(bases: Iterable[int]) -> Ints:
    """Return the images of 0, 1, 2, ...

    >>> images_of([3, 1]).tolist()
    [0, 3, 1, 2]
    """
    images = np.zeros(1, np.int64)
    for basis in bases:
        images = np.concatenate([images, images ^ basis])
    return images


def inverse(bases: Sequence[int]) -> list[int] | None:
    """Return the inverse by Gauss-Jordan elimination, or None unless it is square and regular."""
    if any(basis >> len(bases) for basis in bases):
        return None
    rows = [(basis, 1 << bit) for bit, basis in enumerate(bases)]
    for bit in range(len(rows)):
        pivot = next((i for i in range(bit, len(rows)) if rows[i][0] >> bit & 1), None)
        if pivot is None:
            return None
        rows[bit], rows[pivot] = rows[pivot], rows[bit]
        for i, (image, source) in enumerate(rows):
            if i != bit and image >> bit & 1:
                rows[i] = image ^ rows[bit][0], source ^ rows[bit][1]
    return [source for _, source in rows]


def are_disjoint(bases: Iterable[int]) -> bool:
    """Return whether no two bases share a bit, so that adding them is the same as XOR."""
    seen = 0
    for basis in bases:
        if basis < 0 or seen & basis:
            return False
        seen |= basis
    return True


def strided_mode(bases: Iterable[int]) -> Layout:
    """Return the coalesced layout that has disjoint `bases`.

    >>> print(strided_mode([4, 8, 1]))
    (4,2):(4,1)
    """
    return from_modes(merge([(2, basis) for basis in bases]))


def is_linear_by_stages(function: Layout | ComposedLayout | Swizzle) -> bool:
    """Return whether each stage of `function` is linear, and stays in the next one's domain."""
    if isinstance(function, Swizzle):
        return True
    if isinstance(function, Layout):
        count = size(function)
        return is_power_of_two(count) and are_disjoint(bases_of(function, count))
    stages = (function.inner, function.outer)
    if function.offset != 0 or not all(map(is_linear_by_stages, stages)):
        return False
    return isinstance(function.outer, Swizzle) or cosize(function.inner) <= size(function.outer)


def swizzles_within(width: int) -> Iterator[Swizzle]:
    """Yield the identity, then every swizzle of the lowest `width` bits, the simplest first."""
    yield Swizzle(0, 0, 0)
    for sign in (1, -1):
        for bits in range(1, width // 2 + 1):
            for shift in range(bits, width - bits + 1):
                for base in range(width - bits - shift + 1):
                    yield Swizzle(bits, base, sign * shift)
