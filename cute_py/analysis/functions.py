"""A layout or a tensor as a function: its offsets, injectivity, equality and preimages.

Each question is settled from the modes if possible, and else by listing the offsets.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cute_py.analysis.gf2 import is_linear_by_stages
from cute_py.analysis.transactions import Ints
from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    Layout,
    Swizzle,
    as_integer,
    coalesce,
    flat_modes,
    from_modes,
    idx2crd,
    inner_layout,
    is_vector,
    is_zero,
    leaves,
    merge,
    offset_range,
    permuted_block,
    product_each,
    size,
)
from cute_py.tensor import Tensor

MAX_LISTED = 1 << 24
MAX_CANDIDATES = 1 << 16

# Leaves room in int64 for the bytes of an element.
_MAX_OFFSET = 1 << 58

_Layout = Layout | ComposedLayout
_Modes = list[tuple[int, int]]


@dataclass(frozen=True)
class OffsetFunction:
    """The function `origin + layout(index)`, in which every integer is a Python int."""

    layout: Layout | ComposedLayout
    origin: int = 0

    @property
    def inner(self) -> Layout:
        """The strided layout that is applied first."""
        return self.layout.inner if isinstance(self.layout, ComposedLayout) else self.layout

    @property
    def size(self) -> int:
        return size(self.layout)

    @property
    def extents(self) -> tuple[int, ...]:
        """The size of each top-level mode."""
        return product_each(self.layout.shape)

    def __call__(self, index: int) -> int:
        return self.origin + self.layout(index)

    def at(self, indices: Ints) -> Ints:
        """Return the offsets of an array of indices below the size."""
        if max(self.size, abs(self.origin) + _reach(self.layout, self.size)) >= _MAX_OFFSET:
            raise LayoutError(f"the offsets of {self} are too large for an array of int64")
        return np.full(indices.shape, self.origin + self.layout(indices), np.int64)

    def listed(self, question: str) -> Ints:
        """Return every offset, or refuse a `question` that only so long a list could settle."""
        if self.size > MAX_LISTED:
            raise LayoutError(
                f"{question} would list the {self.size:,} offsets of {self}, "
                f"and the limit is {MAX_LISTED:,}",
                "Ask about one tile of it.",
            )
        return self.at(np.arange(self.size))

    def __str__(self) -> str:
        return f"{self.layout} at offset {self.origin}" if self.origin else str(self.layout)


def as_function(value: object, operation: str) -> OffsetFunction:
    """Return a layout or a tensor as numbers, and refuse anything else."""
    layout = value.layout if isinstance(value, Tensor) else value
    origin = value.offset if isinstance(value, Tensor) else 0
    if not isinstance(layout, Layout | ComposedLayout):
        raise LayoutError(
            f"{operation} needs a layout or a tensor, but got a {type(value).__name__}",
            "Make a layout with Layout(shape, stride), or from text with Layout.parse.",
        )
    require_ints((*integers_of(layout), origin), value, operation)
    return OffsetFunction(layout, int(origin))


def require_ints(integers: Iterable[object], owner: object, operation: str) -> None:
    """Refuse basis strides, symbols and run-time values among the integers of `owner`."""
    for integer in integers:
        if is_vector(integer):
            raise LayoutError(f"{operation} needs offsets, but {owner} gives coordinates")
        if type(integer) is not int:
            raise LayoutError(
                f"{operation} needs numbers, but {owner} depends on {integer}",
                "Put numbers in place of its symbols or run-time values.",
            )


def integers_of(function: Layout | ComposedLayout | Swizzle) -> tuple[object, ...]:
    """Return every extent, stride and offset."""
    if isinstance(function, ComposedLayout):
        return (*integers_of(function.inner), function.offset, *integers_of(function.outer))
    return leaves((function.shape, function.stride)) if isinstance(function, Layout) else ()


def int_modes(layout: Layout) -> list[tuple[int, int]]:
    """Return (extent, stride) for each leaf of a layout that holds only Python ints."""
    return [(int(extent), int(stride)) for extent, stride in flat_modes(layout)]


def _reach(function: Layout | ComposedLayout | Swizzle, inputs: int) -> int:
    """Return a bound on every number met in evaluating `function` at inputs up to `inputs`."""
    if isinstance(function, Swizzle):
        return inputs + function.period
    if isinstance(function, ComposedLayout):
        between = abs(int(function.offset)) + _reach(function.inner, inputs)
        return max(between, _reach(function.outer, between))
    modes = int_modes(function)
    count = math.prod(extent for extent, _ in modes)
    repeats = max(1, -(-inputs // max(count, 1)))  # an index past the end runs along the last mode
    return max(count, repeats * sum(max(extent, 1) * abs(stride) for extent, stride in modes))


def offsets(layout: Layout | ComposedLayout | Tensor) -> Ints:
    """Return every offset, in an array with an axis for each top-level mode.

    A tensor's offsets count from the start of its storage, overhang included. The limit is 2²⁴.

    >>> offsets(Layout((2, (2, 2)), (1, (4, 2))))
    array([[0, 4, 2, 6],
           [1, 5, 3, 7]])
    """
    function = as_function(layout, "offsets")
    return function.listed("offsets").reshape(function.extents, order="F")


def is_injective(layout: Layout | ComposedLayout | Tensor) -> bool:
    """Return whether no two coordinates have the same offset.

    >>> is_injective(Layout((3, 2), (2, 3))), is_injective(Layout((4, 3), (2, 3)))
    (True, False)
    """
    function = as_function(layout, "is_injective")
    if function.size == 0:
        return True
    if not _has_distinct_sums(function.inner):
        return False
    if isinstance(function.layout, Layout) or isinstance(function.layout.outer, Swizzle):
        return True
    outer = function.layout.outer
    least, greatest = (function.layout.offset + end for end in offset_range(function.inner))
    if least >= 0 and greatest < size(outer) and function.size > MAX_LISTED and is_injective(outer):
        return True
    return _all_differ(function.listed("is_injective"))


def _has_distinct_sums(layout: Layout) -> bool:
    modes = [(extent, abs(stride)) for extent, stride in int_modes(layout) if extent > 1]
    if any(stride == 0 for _, stride in modes):
        return False
    modes = _interleaving_modes(modes)
    if math.prod(extent for extent, _ in modes) > _span(modes) + 1:
        return False
    for (m, a), (n, b) in itertools.combinations(modes, 2):
        if math.lcm(a, b) < min(m * a, n * b):
            return False
    core = OffsetFunction(from_modes([*modes]))
    if core.size > MAX_LISTED:
        side = int(math.isqrt(MAX_LISTED) ** (1 / len(modes))) + 1
        corner = OffsetFunction(
            from_modes([(min(extent, side), stride) for extent, stride in modes])
        )
        if corner.size <= MAX_LISTED and not _all_differ(corner.listed("is_injective")):
            return False
        raise LayoutError(
            f"is_injective cannot decide {layout}: its modes {core} interleave, and have more than "
            f"{MAX_LISTED:,} offsets to compare"
        )
    return _all_differ(core.listed("is_injective"))


def _interleaving_modes(modes: _Modes) -> _Modes:
    """Drop each mode whose digit can be read off any offset, by its size or by a remainder."""
    modes = sorted(modes, key=lambda mode: -mode[1])
    position = 0
    while position < len(modes):
        extent, stride = modes[position]
        others = modes[:position] + modes[position + 1 :]
        divisor = math.gcd(*(step for _, step in others))
        if stride > _span(others) or extent * stride <= math.lcm(divisor, stride):
            modes = others
            position = 0
        else:
            position += 1
    return modes


def _span(modes: _Modes) -> int:
    return sum((extent - 1) * stride for extent, stride in modes)


def _all_differ(values: Ints) -> bool:
    return bool(np.diff(np.sort(values)).all())


def is_bijective(layout: Layout | ComposedLayout | Tensor) -> bool:
    """Return whether the offsets are 0, 1, ..., size - 1 in some order.

    >>> is_bijective(Layout((4, 8), (8, 1))), is_bijective(Layout((4, 8), (9, 1)))
    (True, False)
    """
    function = as_function(layout, "is_bijective")
    count = function.size
    if count == 0:
        return True
    composed = function.layout
    start = _start_if_contiguous(function.inner)
    if isinstance(composed, Layout):
        return start == -function.origin
    if isinstance(composed.outer, Swizzle):
        block = permuted_block(composed.outer)
        least, greatest = (composed.offset + end for end in offset_range(composed.inner))
        if abs(least + function.origin) >= block or greatest + function.origin >= count + block:
            return False
        if function.origin == 0 and count % block == 0:
            return start == -composed.offset
        if function.origin == 0 and start == -composed.offset:
            tail = ComposedLayout(composed.outer, count - count % block, Layout(count % block))
            return bool(OffsetFunction(tail).listed("is_bijective").max() < count)
    return bool(np.array_equal(np.sort(function.listed("is_bijective")), np.arange(count)))


def _start_if_contiguous(layout: Layout) -> int | None:
    """Return the least offset, if the offsets are consecutive numbers in some order."""
    modes = sorted(((n, abs(step)) for n, step in flat_modes(layout)), key=lambda mode: mode[1])
    return int(offset_range(layout)[0]) if merge(modes) in ([], [(size(layout), 1)]) else None


def same_function(a: Layout | ComposedLayout | Tensor, b: Layout | ComposedLayout | Tensor) -> bool:
    """Return whether the two have one size, and the same offset at every index below it.

    >>> same_function(Layout((2, (3, 4))), Layout(24)), same_function(Layout(4), Layout(4, 2))
    (True, False)
    """
    if isinstance(a, _Layout) and isinstance(b, _Layout) and _coalesced(a) == _coalesced(b):
        return True  # which holds for symbols and basis strides too
    f = as_function(a, "same_function")
    g = as_function(b, "same_function")
    if f.size != g.size or f.size == 0:
        return f.size == g.size
    if f.origin == g.origin and _coalesced(f.layout) == _coalesced(g.layout):
        return True
    if any(f(index) != g(index) for index in _probe_indices(f) | _probe_indices(g)):
        return False
    if f.origin == g.origin and is_linear_by_stages(f.layout) and is_linear_by_stages(g.layout):
        return True  # they agree at each power of two
    return bool(np.array_equal(f.listed("same_function"), g.listed("same_function")))


def _coalesced(layout: _Layout) -> _Layout:
    """Return `layout` with its fewest modes. For strides, each function has one such form."""
    inner = from_modes(merge(flat_modes(inner_layout(layout, "same_function"))))
    if isinstance(layout, Layout):
        return inner
    if isinstance(layout.outer, Swizzle) and layout.outer.bits == 0 and is_zero(layout.offset):
        return inner
    return ComposedLayout(layout.outer, layout.offset, inner)


def _probe_indices(function: OffsetFunction) -> set[int]:
    """Return each mode's powers of two and end. Two plain layouts that differ, differ there."""
    indices = {0, function.size - 1}
    for extent, _, below in _indexed_modes(function.inner):
        indices.update(below << bit for bit in range((extent - 1).bit_length()))
        indices.add(below * (extent - 1))
    return indices


def _indexed_modes(layout: Layout) -> list[tuple[int, int, int]]:
    """Return the extent, the stride and the stride in indices of each leaf."""
    extents = leaves(layout.shape)
    return [(n, step, math.prod(extents[:i])) for i, (n, step) in enumerate(int_modes(layout))]


def coordinates_at(layout: Layout | ComposedLayout | Tensor, offset: int) -> list[tuple[int, ...]]:
    """Return every coordinate that has `offset`, in the order of their indices.

    A coordinate has one index for each top-level mode, as the array of `offsets` does.

    >>> padded, repeated = Layout((4, 8), (9, 1)), Layout((2, 4), (0, 1))
    >>> coordinates_at(padded, 11), coordinates_at(padded, 8), coordinates_at(repeated, 3)
    ([(1, 2)], [], [(0, 3), (1, 3)])
    """
    function = as_function(layout, "coordinates_at")
    offset = as_integer(offset, "the offset")
    require_ints((offset,), "the offset", "coordinates_at")
    if function.size == 0:
        return []
    composed = function.layout
    target = offset - function.origin
    if isinstance(composed, Layout):
        indices = _preimage(function, target, offset)
    elif isinstance(composed.outer, Swizzle):
        indices = _preimage(function, composed.outer(target) - int(composed.offset), offset)
    else:
        found = np.flatnonzero(function.listed("coordinates_at") == offset)
        _require_few(len(found), function, offset)
        indices = found.tolist()
    extents = function.extents
    return [idx2crd(index, extents) for index in sorted(indices)]


def _preimage(function: OffsetFunction, target: int, offset: int) -> list[int]:
    """Return the indices at which `function.inner` is `target`, fixing the longest stride first."""
    modes = sorted(_indexed_modes(coalesce(function.inner)), key=lambda mode: -abs(mode[1]))
    # A mode that runs backwards is counted from its far end.
    partial = [(0, target - int(offset_range(function.inner)[0]))]
    for position, (extent, stride, below) in enumerate(modes):
        later = [(n, abs(step)) for n, step, _ in modes[position + 1 :]]
        span = _span(later)
        divisor = math.gcd(*(step for _, step in later))
        choices = [
            _candidate_digits(rest, extent, abs(stride), span, divisor) for _, rest in partial
        ]
        # `len` overflows on a very long range.
        _require_few(sum(len(each[: MAX_CANDIDATES + 1]) for each in choices), function, offset)
        partial = [
            (index + below * (extent - 1 - d if stride < 0 else d), rest - d * abs(stride))
            for (index, rest), digits in zip(partial, choices, strict=True)
            for d in digits
        ]
    return [index for index, rest in partial if rest == 0]


def _candidate_digits(rest: int, extent: int, stride: int, span: int, divisor: int) -> range:
    """Return the digits that leave of `rest` a multiple of `divisor` from 0 to `span`."""
    if stride == 0:
        return range(0 if rest else extent)
    low = max(0, -((span - rest) // stride))
    high = min(extent - 1, rest // stride)
    common = math.gcd(stride, divisor)
    if rest % common:
        return range(0)
    period = divisor // common or 1
    residue = rest // common * pow(stride // common, -1, period)
    return range(low + (residue - low) % period, high + 1, period)


def _require_few(count: int, function: OffsetFunction, offset: int) -> None:
    if count > MAX_CANDIDATES:
        raise LayoutError(
            f"more than {MAX_CANDIDATES:,} coordinates of {function} may have the offset {offset}",
            "Slice away the modes that repeat or overlap.",
        )
