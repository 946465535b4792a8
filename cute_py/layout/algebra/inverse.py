"""Right and left inverses, and the run of offsets that two layouts share."""

import contextlib
from itertools import combinations

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.hardware import VECTOR_BITS
from cute_py.layout.algebra.compose import composition, outer_modes
from cute_py.layout.composed import ComposedLayout, LayoutLike
from cute_py.layout.flat import (
    Mode,
    by_increasing_stride,
    flat_modes,
    from_modes,
    is_empty,
    merge,
    require_offsets,
    specialize_zero_strides,
)
from cute_py.layout.integers.queries import (
    has_symbols,
    if_beyond,
    if_multiple,
    is_one,
    is_static,
    is_zero,
    known_at_most,
    known_equal,
    known_multiple,
    plus,
    quotient,
    require_nonzero,
    symbols,
    times,
)
from cute_py.layout.layout import Layout, require_layout, unchecked_layout
from cute_py.layout.tuples import product

IndexedMode = tuple[Int, Int, Int]
"""An extent, a stride, and the stride in indices."""


def _indexed_modes(layout: Layout, operation: str) -> list[IndexedMode]:
    """Return the coalesced modes of `layout`."""
    modes = merge(flat_modes(layout))
    require_offsets(layout, modes, operation)
    indexed = []
    below: Int = 1
    for extent, stride in modes:
        indexed.append((extent, stride, below))
        below = times(below, extent)
    return indexed


def _sorted_by_stride(modes: list[IndexedMode]) -> list[IndexedMode]:
    """Sort static modes. Equal strides come out in C++'s order, which exchanges pairs."""
    strides = [mode[1] for mode in modes if mode[1] > 0]
    if len(set(strides)) == len(strides):
        return sorted(modes, key=lambda mode: mode[1])
    for i, j in combinations(range(len(modes)), 2):
        if modes[j][1] < modes[i][1]:
            modes[i], modes[j] = modes[j], modes[i]
    return modes


def right_inverse(layout: Layout | ComposedLayout) -> Layout:
    """Return a layout R with `layout(R(i)) == i`, as large as whole modes of `layout` allow.

    A mode with a dynamic stride is used only if it is known to continue the run of offsets.
    With symbols, a mode that continues it for only some of their values is refused.

    >>> print(right_inverse(Layout((3, 4), (4, 1))))
    (4,3):(3,1)
    """
    inverse, reached, unused = _partial_right_inverse(require_layout(layout, "right_inverse"))
    for extent, stride, _ in unused:
        require_nonzero(extent, layout, "right_inverse")
        if type(stride) is int and type(reached) is int:
            continue
        if has_symbols((stride, reached)) and not _known_apart(stride, reached):
            lower, upper = (stride, reached) if type(stride) is int else (reached, stride)
            raise LayoutError(
                f"cannot invert {layout}: mode {extent}:{stride} continues the run of offsets "
                f"only if {upper} equals {lower}, which is not known",
                f"If it does, write {lower} in its place. "
                + symbols().how_to_state_less(lower, upper),
            )
    return inverse


def _known_apart(a: Int, b: Int) -> bool:
    return is_zero(a) or known_at_most(plus(a, 1), b) or known_at_most(plus(b, 1), a)


def _partial_right_inverse(layout: Layout) -> tuple[Layout, Int, list[IndexedMode]]:
    """Return the right inverse that is certain, its size, and the modes that it leaves unused."""
    left = _indexed_modes(layout, "right_inverse")
    if is_empty(flat_modes(layout)):
        return unchecked_layout(0, 0), 0, []
    static = _sorted_by_stride([mode for mode in left if type(mode[1]) is int])
    left = static + [mode for mode in left if type(mode[1]) is not int]
    inverse: list[Mode] = []
    reached: Int = 1
    position = 0
    while position < len(left):
        if known_equal(left[position][1], reached):
            extent, _, below = left.pop(position)
            inverse.append((extent, below))
            reached = times(reached, extent)
            position = position if type(reached) is int else 0  # dynamic strides are not sorted
        else:
            position += 1
    return from_modes(merge(inverse)), reached, left


def left_inverse(layout: Layout | ComposedLayout) -> Layout:
    """Return a layout R with `R(layout(i)) == i`.

    Along a mode of stride 0, R picks coordinate 0. Other modes must not overlap.

    >>> print(left_inverse(Layout((3, 2), (1, 8))))
    (8,2):(1,3)
    """
    layout = specialize_zero_strides(require_layout(layout, "left_inverse"))
    modes = [mode for mode in _indexed_modes(layout, "left_inverse") if not is_zero(mode[1])]
    if is_empty(flat_modes(layout)):
        return unchecked_layout(0, 0)
    if not modes:
        return unchecked_layout(product(layout.shape), 0)
    inverse: list[Mode] = []
    lower: IndexedMode = (1, 1, 0)
    for extent, stride, below in by_increasing_stride(layout, modes, "left_inverse"):
        lower_extent, lower_stride, lower_below = lower
        if not known_multiple(stride, lower_stride):
            raise LayoutError(
                f"cannot invert {layout}: the stride of mode {extent}:{stride} is not "
                f"{'a' if is_static(layout) else 'known to be a'} multiple of {lower_stride}",
                if_multiple(stride, times(lower_stride, lower_extent))
                or "Each stride must be a multiple of the next smaller one.",
            )
        room = quotient(stride, lower_stride)
        if not (known_multiple(room, lower_extent) or known_at_most(lower_extent, room)):
            raise LayoutError(
                f"cannot invert {layout}: modes {lower_extent}:{lower_stride} and "
                f"{extent}:{stride} {'overlap' if is_static(layout) else 'may overlap'}",
                if_beyond(stride, times(lower_stride, lower_extent)),
            )
        inverse.append((room, lower_below))
        lower = (extent, stride, below)
    extent, _, below = lower
    return from_modes(merge([*inverse, (extent, below)]))


def max_common_layout(a: LayoutLike, b: LayoutLike) -> Layout:
    """Return the layout R of the longest run of offsets from 0 with `a(R(i)) == b(R(i)) == i`.

    Of a dynamic extent only the power of two known to divide it counts, so R is static. With
    symbols R is a run that is shared for all their values; some values may have a longer one.

    >>> print(max_common_layout(Layout((4, 3), (3, 1)), Layout((4, 3), (9, 1))))
    3:4
    """
    a, b = (require_layout(getattr(x, "layout", x), "a common run of offsets") for x in (a, b))
    if not is_static((a, b)) and has_symbols((a, b)):
        with contextlib.suppress(LayoutError):  # the static prefix is certain in any case
            return _symbolic_common_layout(a, _partial_right_inverse(b)[0])
    inverse = _partial_right_inverse(_static_prefix(b))[0]
    length = _common_length(outer_modes(_static_prefix(a)), flat_modes(inverse))
    return composition(inverse, length) if length > 1 else unchecked_layout(1, 0)


def max_common_vector(a: LayoutLike, b: LayoutLike) -> Int:
    """Return the size of `max_common_layout`: how many elements are contiguous in both.

    >>> max_common_vector(Layout((8, 4), (1, 8)), Layout((8, 4), (1, 16)))
    8
    """
    return product(max_common_layout(a, b).shape)


def _symbolic_common_layout(layout: Layout, inverse: Layout) -> Layout:
    """Return the leading modes of `inverse` that `layout` takes to 0, 1, 2..."""
    modes = merge(flat_modes(composition(layout, inverse)))
    if not modes or not is_one(modes[0][1]):
        return unchecked_layout(1, 0)
    return composition(inverse, modes[0][0])


def _static_prefix(layout: Layout) -> Layout:
    """Return the part of `layout` whose indices are static, closed by a mode that goes nowhere."""
    modes = flat_modes(layout)
    for position, (extent, stride) in enumerate(modes):
        if type(extent) is not int:
            width = VECTOR_BITS  # no instruction moves more elements at once
            while not known_multiple(extent, width):
                width //= 2
            return from_modes([*modes[:position], (width, stride), (1, 0)])
    return layout


def _common_length(modes: list[Mode], inverse: list[Mode]) -> int:
    """Return how far the layout of `modes` takes the indices of `inverse` to 0, 1, 2..."""
    length = 1
    used: list[Int] = [0] * len(modes)
    for count, step in inverse:
        if type(count) is not int or count <= 1:
            break
        digit = 0
        while digit < len(modes) - 1 and step % modes[digit][0] == 0:
            step //= modes[digit][0]
            digit += 1
        extent, unit = modes[digit]
        if not known_equal(times(unit, step), length):
            break
        room = count if digit == len(modes) - 1 else -(-(extent - used[digit]) // step)
        if room < count:
            return length * int(room)
        used[digit] += step * (count - 1)
        length *= count
    return length
