"""Questions about a layout as a function, answered from its modes wherever they settle it."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from cute_py.analysis.gf2 import is_plainly_linear
from cute_py.analysis.numeric_layout import MAX_LISTED, Numeric, numeric
from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    Layout,
    Swizzle,
    flat_modes,
    from_modes,
    is_zero,
    merge,
    offset_range,
    permuted_block,
    size,
)
from cute_py.tensor import Tensor

_Modes = list[tuple[int, int]]


def is_injective(layout: Layout | ComposedLayout | Tensor) -> bool:
    """Return whether no two coordinates have the same offset.

    >>> is_injective(Layout((3, 2), (2, 3))), is_injective(Layout((4, 3), (2, 3)))
    (True, False)
    """
    function = numeric(layout, "is_injective")
    if function.size == 0:
        return True
    if isinstance(function.layout, Layout):
        return _has_distinct_sums(function.layout)
    outer, inner = function.layout.outer, function.inner
    if not _has_distinct_sums(inner):
        return False
    if isinstance(outer, Swizzle):
        return True
    least, greatest = (function.layout.offset + end for end in offset_range(inner))
    if least >= 0 and greatest < size(outer) and function.size > MAX_LISTED and is_injective(outer):
        return True
    return _all_differ(function.listed("is_injective"))


def _has_distinct_sums(layout: Layout) -> bool:
    modes = [(extent, abs(stride)) for extent, stride in flat_modes(layout) if extent > 1]
    if any(stride == 0 for _, stride in modes):
        return False
    modes = _entangled(modes)
    if math.prod(extent for extent, _ in modes) > _span(modes) + 1:
        return False
    for (m, a), (n, b) in itertools.combinations(modes, 2):
        if math.lcm(a, b) < min(m * a, n * b):
            return False
    core = Numeric(from_modes(modes))
    if core.size > MAX_LISTED:
        side = int(math.isqrt(MAX_LISTED) ** (1 / len(modes))) + 1
        corner = Numeric(from_modes([(min(extent, side), stride) for extent, stride in modes]))
        if corner.size <= MAX_LISTED and not _all_differ(corner.listed("is_injective")):
            return False
        raise LayoutError(
            f"is_injective cannot decide {layout}: its modes {core} interleave, and have more than "
            f"{MAX_LISTED:,} offsets to compare"
        )
    return _all_differ(core.listed("is_injective"))


def _entangled(modes: _Modes) -> _Modes:
    """Drop each mode whose digit can be read off any offset, by its size or by a remainder."""
    modes = sorted(modes, key=lambda mode: -mode[1])
    position = 0
    while position < len(modes):
        (extent, stride), others = modes[position], modes[:position] + modes[position + 1 :]
        divisor = math.gcd(*(step for _, step in others))
        if stride > _span(others) or extent * stride <= math.lcm(divisor, stride):
            modes, position = others, 0
        else:
            position += 1
    return modes


def _span(modes: _Modes) -> int:
    return sum((extent - 1) * stride for extent, stride in modes)


def _all_differ(values: Any) -> bool:
    return bool(np.diff(np.sort(values)).all())


def is_bijective(layout: Layout | ComposedLayout | Tensor) -> bool:
    """Return whether the offsets are 0, 1, ..., size - 1 in some order.

    >>> is_bijective(Layout((4, 8), (8, 1))), is_bijective(Layout((4, 8), (9, 1)))
    (True, False)
    """
    function = numeric(layout, "is_bijective")
    count, composed = function.size, function.layout
    if count == 0:
        return True
    if isinstance(composed, Layout):
        return _start_of_run(composed) == -function.origin
    if isinstance(composed.outer, Swizzle):
        swizzle, start = composed.outer, _start_of_run(composed.inner)
        block = permuted_block(swizzle)
        least, greatest = (composed.offset + end for end in offset_range(composed.inner))
        if abs(least + function.origin) >= block or greatest + function.origin >= count + block:
            return False
        if function.origin == 0 and count % block == 0:
            return start == -composed.offset
        if function.origin == 0 and start == -composed.offset:
            tail = Numeric(ComposedLayout(swizzle, count - count % block, Layout(count % block)))
            return bool(tail.listed("is_bijective").max() < count)
    return bool(np.array_equal(np.sort(function.listed("is_bijective")), np.arange(count)))


def _start_of_run(layout: Layout) -> int | None:
    """Return the least offset, if the offsets are consecutive numbers in some order."""
    modes = sorted(((n, abs(step)) for n, step in flat_modes(layout)), key=lambda mode: mode[1])
    return offset_range(layout)[0] if merge(modes) in ([], [(size(layout), 1)]) else None


def same_function(a: Layout | ComposedLayout | Tensor, b: Layout | ComposedLayout | Tensor) -> bool:
    """Return whether the two have one size, and the same offset at every index below it.

    >>> same_function(Layout((2, (3, 4))), Layout(24)), same_function(Layout(4), Layout(4, 2))
    (True, False)
    """
    if isinstance(a, Layout | ComposedLayout) and type(a) is type(b) and _merged(a) == _merged(b):
        return True  # which holds for symbols and basis strides too
    f, g = numeric(a, "same_function"), numeric(b, "same_function")
    if f.size != g.size or f.size == 0:
        return f.size == g.size
    if f.origin == g.origin and _merged(f.layout) == _merged(g.layout):
        return True
    if _merged(f.inner) != _merged(g.inner) and _same_bijection_follows(f, g):
        return False
    if any(f(index) != g(index) for index in _landmarks(f) | _landmarks(g)):
        return False
    if f.origin == g.origin and is_plainly_linear(f.layout) and is_plainly_linear(g.layout):
        return True  # they agree at each power of two
    return bool(np.array_equal(f.listed("same_function"), g.listed("same_function")))


def _merged(layout: Any) -> Any:
    """Return `layout` with its fewest modes. For strides, each function has one such form."""
    if not isinstance(layout, ComposedLayout):
        return from_modes(merge(flat_modes(layout)))
    if isinstance(layout.outer, Swizzle) and layout.outer.bits == 0 and is_zero(layout.offset):
        return _merged(layout.inner)
    return layout._with_inner(_merged(layout.inner))


def _same_bijection_follows(f: Numeric, g: Numeric) -> bool:
    """Return whether the two can differ only by their strides, and show every such difference."""
    a, b = f.layout, g.layout
    if isinstance(a, Layout) or isinstance(b, Layout):
        return isinstance(a, Layout) and isinstance(b, Layout)
    return isinstance(a.outer, Swizzle) and a.outer == b.outer and f.origin == g.origin


def _landmarks(function: Numeric) -> set[int]:
    """Return the indices at which a difference is likely: each mode's powers of two and end."""
    indices, below = {0, function.size - 1}, 1
    for extent, _ in flat_modes(function.inner):
        indices.update(below << bit for bit in range((extent - 1).bit_length()))
        indices.add(below * (extent - 1))
        below *= extent
    return indices
