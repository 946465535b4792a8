"""The complement: the offsets at which copies of a layout fill out a larger space."""

from typing import NamedTuple

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.flat import (
    Mode,
    by_increasing_stride,
    flat_modes,
    from_modes,
    is_empty,
    merge,
    merge_moving,
    specialize_zero_strides,
)
from cute_py.layout.integers.queries import (
    divide_up,
    has_symbols,
    if_beyond,
    if_multiple,
    is_one,
    is_static,
    known_at_most,
    known_multiple,
    quotient,
    times,
)
from cute_py.layout.layout import Layout, require_layout
from cute_py.layout.sizes import cosize
from cute_py.layout.tuples import IntTuple, as_shape, ceil_div, product


class Gaps(NamedTuple):
    """What lies between the modes of a layout."""

    modes: list[Mode]  # the modes that fill the gaps, by increasing stride
    span: Int  # the offset at which the filled-in layout repeats
    padded: tuple[Int, ...]  # a stride and the span that may not divide it, which leaves holes

    def repeated(self, count: Int) -> Layout:
        """Return the complement that repeats the filled-in layout `count` times."""
        return from_modes(merge([*self.modes, (count, self.span)]))


def complement(layout: Layout | ComposedLayout, cotarget: IntTuple | None = None) -> Layout:
    """Return the increasing layout R whose offsets shift `layout` to disjoint copies.

    The copies reach every offset below the size of `cotarget`, by default `cosize(layout)`. The
    exception is a padded layout, whose gaps are not whole multiples of the modes beneath them:
    gaps are rounded down, and holes stay.

    >>> print(complement(Layout(3, 2), 12), complement(Layout(4, 1), 10))
    (2,2):(1,6) 3:4
    """
    layout = require_layout(layout, "complement")
    gaps = find_gaps(layout)
    target = cosize(layout) if cotarget is None else as_shape(cotarget)
    count = divide_up(product(target), gaps.span)
    if type(target) is tuple and is_static((target, gaps.span)):
        # C++ rounds a shape up mode by mode, which can also fall short of its size.
        by_mode = product(ceil_div(target, gaps.span))
        count = max(count, by_mode)
    return gaps.repeated(count)


def find_gaps(layout: Layout) -> Gaps:
    """Return the gaps of `layout`, or refuse if its modes interleave or overlap."""
    modes = flat_modes(specialize_zero_strides(layout))
    if is_empty(modes):
        raise LayoutError(f"{layout} has no complement: it is empty, so its copies fill nothing")
    gaps: list[Mode] = []
    span: Int = 1
    padded: tuple[Int, ...] = ()
    ordered = by_increasing_stride(layout, merge_moving(modes), "complement")
    for extent, stride in ordered:
        if not known_multiple(stride, span):
            if not known_at_most(span, stride):
                starts = "starts" if is_static((span, stride)) else "may start"
                raise LayoutError(
                    f"{layout} has no complement: mode {extent}:{stride} {starts} within the "
                    f"{span} offsets that the modes of smaller stride span",
                    if_beyond(stride, span),
                )
            padded = (stride, span)
            if has_symbols(layout):
                _check_padding(layout, ordered[: len(gaps) + 1], gaps, span)
        gaps.append((quotient(stride, span), span))
        span = times(stride, extent)
    return Gaps(gaps, span, padded)


def _check_padding(layout: Layout, modes: list[Mode], gaps: list[Mode], span: Int) -> None:
    """Refuse holes before the last of `modes` that would move if a symbolic extent were 1."""
    top, stride = modes[-1]
    beneath = zip(modes, gaps, strict=False)
    for extent in (top, *[mode[0] for mode, gap in beneath if not is_one(gap[0])]):
        if not known_at_most(2, extent):
            raise LayoutError(
                f"the complement of {layout} has holes that depend on whether {extent} is 1",
                f"{if_multiple(stride, span)} If {extent} is at least 2, write it as a SymPy "
                "symbol plus 1.".strip(),
            )
