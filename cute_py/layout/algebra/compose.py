"""Composition, from which the divides and products are built."""

from collections.abc import Callable
from typing import Any, overload

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.algebra.digits import Digits, SplitError
from cute_py.layout.basis import Basis, Stride, is_vector
from cute_py.layout.composed import ComposedLayout, LayoutOrTensor, delegate
from cute_py.layout.flat import Mode, flat_modes, from_modes, merge, transpose
from cute_py.layout.integers.queries import is_zero
from cute_py.layout.layout import Layout, Tiler, as_tiler, concatenate, pair_modes, unchecked_layout
from cute_py.layout.sizes import can_enumerate, first_difference, fits_int64, offsets
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import IntTuple, leaves


@overload
def composition(layout: Swizzle, tiler: Layout) -> ComposedLayout: ...
@overload
def composition(layout: LayoutOrTensor, tiler: Tiler) -> LayoutOrTensor: ...
def composition(layout: object, tiler: Any) -> object:
    """Return the layout R with the coordinates of `tiler` and `R(i) == layout(tiler(i))`.

    An integer n stands for `n:1`. A tuple composes mode by mode, keeps a mode at None and drops
    the modes that it does not reach. A swizzle composed with a layout gives a `ComposedLayout`.

    >>> print(composition(Layout((5, 4), (4, 1)), Layout((3, 4), (1, 5))))
    (3,4):(4,1)
    >>> print(composition(Layout((8, 8), (8, 1)), (2, Layout(4, 2))))
    (2,4):(8,2)
    """
    if isinstance(layout, Layout):
        return _compose_tiler(layout, as_tiler(tiler))
    if isinstance(layout, Swizzle):
        return ComposedLayout(layout, 0, tiler)
    return delegate(composition, layout, tiler)


def _compose_tiler(layout: Layout, tiler: Tiler) -> Layout:
    if tiler is None:
        return layout
    if isinstance(tiler, tuple):
        pairs, _ = pair_modes(layout, tiler)
        return concatenate([_compose_tiler(mode, entry) for mode, entry in pairs])
    inner = tiler if isinstance(tiler, Layout) else unchecked_layout(tiler, 1)
    try:
        return compose(layout, inner)
    except SplitError as error:
        raise LayoutError(
            f"cannot compose {layout} with {inner}: {error}",
            f"The left layout coalesces to {from_modes(outer_modes(layout))}. Choose extents and "
            "strides on the right that divide its extents, or compose mode by mode with a tuple.",
        ) from None


def outer_modes(layout: Layout) -> list[Mode]:
    """Return the fewest modes that agree with `layout` at every index, past its end too."""
    modes = flat_modes(layout)
    if len(modes) == 1:
        return modes
    for position, (extent, _) in enumerate(modes):
        if type(extent) is int and extent == 0:
            del modes[position + 1 :]  # no index gets past an empty mode
            break
    return merge(modes, keep_last=True) or [(1, 0)]


def compose(outer: Layout, inner: Layout) -> Layout:
    """Return `outer o inner`, or raise `SplitError` with the reason why it is no layout."""
    # A lone integer stride, as most entries of a tuple have, needs no sorting by basis.
    splitter = Digits(outer_modes(outer)) if type(inner.stride) is int else _Splitter(outer)
    result = unchecked_layout(*split_nested(splitter.split, inner.shape, inner.stride))
    doubt = splitter.doubt()
    if doubt and not any(map(is_zero, leaves(inner.shape))):
        verify_by_enumeration(doubt, outer, inner, result)
    return result


def verify_by_enumeration(doubt: str, outer: Layout, inner: Layout, result: Layout) -> None:
    """Raise `SplitError` unless `result` proves right after all, as when two carries cancel."""
    if can_enumerate(inner, result) and fits_int64(outer):
        index = first_difference(outer(offsets(inner)), offsets(result))
        if index is None:
            return
        wanted = outer(inner(index))
        doubt += f" (at index {index} the offset should be {wanted}, but would be {result(index)})"
    raise SplitError(doubt)


def split_nested(
    splitter: Callable[[Int, Int], tuple[IntTuple, Stride]], shape: IntTuple, stride: Any
) -> tuple[Any, ...]:
    """Return the shape and stride with each leaf replaced by `splitter(extent, stride)`."""
    if not isinstance(shape, tuple):
        return splitter(shape, stride)
    return transpose([split_nested(splitter, mode, stride[i]) for i, mode in enumerate(shape)])


class _Splitter:
    """Sends each inner mode to the digits that it steps: a basis stride names an outer mode."""

    __slots__ = ("digits", "entered", "outer")

    def __init__(self, outer: Layout) -> None:
        self.outer = outer
        self.digits: dict[tuple[int, ...], Digits] = {}
        self.entered: set[tuple[int, ...]] = set()  # the modes of which a part is stepped

    def split(self, count: Int, step: Any) -> tuple[IntTuple, Stride]:
        path: tuple[int, ...] = ()
        if type(step) is Basis:
            path, step = step.path, step.scale
        elif type(step) is not int and is_vector(step):
            raise SplitError(f"the stride {step} steps several modes at once")
        if type(step) is int and step == 0:
            return count, 0
        digits = self.digits.get(path) or self._add_digits(path)
        return digits.split(count, step)

    def _add_digits(self, path: tuple[int, ...]) -> Digits:
        parents = [path[:depth] for depth in range(len(path))]
        if path in self.entered or not self.digits.keys().isdisjoint(parents):
            raise SplitError("its strides index both a mode and a part of that mode")
        self.entered.update(parents)
        mode = self.outer
        for index in path:
            mode = mode[index]
        self.digits[path] = Digits(outer_modes(mode))
        return self.digits[path]

    def doubt(self) -> str:
        for digits in self.digits.values():
            if doubt := digits.doubt():
                return doubt
        return ""
