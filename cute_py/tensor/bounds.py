"""Which elements of a tile lie inside the tensor that it was cut from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute_py.arithmetic import Int
from cute_py.layout import (
    ComposedLayout,
    IntTuple,
    Layout,
    flat_modes,
    known_at_most,
    known_sign,
    make_layout,
    plus,
    slice_and_offset,
    times,
)
from cute_py.tensor import ranges


@dataclass(frozen=True, eq=False)
class Bound:
    """An element is inside if `offset + index(coord) < limit`.

    `index` has the tensor's modes, though it may split their leaves further.
    """

    index: Layout | ComposedLayout
    offset: Int
    limit: Int

    def position(self, coord: Any) -> Any:
        """Return what is compared with the limit."""
        return plus(self.offset, self.index(coord))

    def with_index(self, index: Layout | ComposedLayout) -> Bound:
        """Return the same limit on another layout."""
        return Bound(index, self.offset, self.limit)

    def addressed_by(self, profile: Any, shape: IntTuple) -> Bound:
        """Return this bound of a tensor of `shape`, ready for a coordinate or tiler `profile`."""
        if isinstance(self.index, ComposedLayout):
            return self.with_index(self.index._with_inner(_nest(self.index.inner, profile, shape)))
        return self.with_index(_nest(self.index, profile, shape))

    def sliced(self, coord: Any) -> Bound:
        """Return the bound of a slice."""
        index, offset = slice_and_offset(coord, self.index)
        return Bound(index, plus(self.offset, offset), self.limit)

    def cut(self, parts: tuple[ranges.Range | None, ...]) -> Bound:
        """Return the bound of a range of each mode."""
        index, offset = ranges.cut(self.index, parts)
        return Bound(index, plus(self.offset, offset), self.limit)

    def always_holds(self) -> bool:
        """Return whether no element can overhang."""
        if not isinstance(self.index, Layout):
            return False
        end = plus(self.offset, 1)
        for extent, stride in flat_modes(self.index):
            if known_sign(stride) != 1:
                return False
            end = plus(end, times(stride, extent - 1))
        return known_at_most(end, self.limit)


def _nest(index: Layout, profile: Any, shape: IntTuple) -> Layout:
    """Wrap each split leaf that `profile` takes as a tuple of one mode, to keep it one mode."""
    if not isinstance(profile, tuple) or not profile or not isinstance(index.shape, tuple):
        return index
    if not isinstance(shape, tuple):
        return make_layout(_nest(index, profile[0], shape))
    modes = list(map(_nest, index, profile, shape))
    return make_layout(*modes, *list(index)[len(modes) :])


def inside(bounds: tuple[Bound, ...], coord: Any) -> Any:
    """Return whether the element at `coord` meets every bound."""
    result: Any = True
    for bound in bounds:
        result = result & (bound.position(coord) < bound.limit)
    return result
