"""A layout followed by a function that no strides can express, most often a swizzle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, Self, TypeAlias, TypeVar, overload

import numpy as np

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.basis import CoordVector, is_vector
from cute_py.layout.coordinates import has_underscore
from cute_py.layout.integers.queries import as_integer, check_unmixed, plus, source_of
from cute_py.layout.layout import BaseLayout, Layout, require_layout, slice_layout
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import Coord, IntTuple, as_int_tuple


class LayoutHolder:
    """What the algebra takes in place of a layout: a composed layout or a tensor."""

    __slots__ = ()

    def _apply_layout_op(self, operation: Callable[..., Layout], *args: object) -> Self:
        """Return the same function or data over the layout `operation(layout, *args)`."""
        raise NotImplementedError


class ComposedLayout(BaseLayout, LayoutHolder):
    """The function `outer(offset + inner(coord))`.

    Its coordinates are those of `inner`, so whatever reshapes the domain acts on `inner` alone.
    A slice's offset stays inside, since `outer` does not distribute over addition.

    >>> swizzled = ComposedLayout(Swizzle(2, 0, 2), 0, Layout((4, 4), (4, 1)))
    >>> row = swizzled(1, None)
    >>> print(row, [row(i) for i in range(4)])
    Sw<2,0,2> o 4 o (4):(1) [5, 4, 7, 6]
    """

    __slots__ = ("inner", "offset", "outer")
    outer: Swizzle | Layout | ComposedLayout
    offset: Int
    inner: Layout

    def __init__(
        self,
        outer: Swizzle | Layout | ComposedLayout,
        offset: IntTuple | CoordVector,
        inner: Layout,
    ) -> None:
        if not isinstance(outer, (Swizzle, Layout, ComposedLayout)):
            raise LayoutError(
                f"the outer function must be a Swizzle, Layout or ComposedLayout, but got {outer!r}"
            )
        if isinstance(offset, tuple):
            offset = CoordVector(as_int_tuple(offset, "an entry of the offset"))
        elif not is_vector(offset):
            offset = as_integer(offset, "the offset")
        object.__setattr__(self, "outer", outer)
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "inner", require_layout(inner, "ComposedLayout"))
        check_unmixed(self)

    def _parts(self) -> tuple[object, ...]:
        return self.outer, self.offset, self.inner

    @property
    def shape(self) -> Any:
        """The shape of `inner`."""
        return self.inner.shape

    @property
    def stride(self) -> NoReturn:
        """It has none."""
        raise AttributeError(
            f"no strides describe {self}; those of its last part are .inner.stride"
        )

    def _with_inner(self, inner: Layout) -> Self:
        return type(self)(self.outer, self.offset, inner)

    def _apply_layout_op(self, operation: Callable[..., Layout], *args: object) -> Self:
        return self._with_inner(operation(self.inner, *args))

    def _sliced(self, coord: object) -> Self:
        """Return the modes at which `coord` is None, with the other modes' offset moved inside."""
        inner, offset = slice_layout(coord, self.inner)
        return type(self)(self.outer, plus(self.offset, offset), inner)

    @overload
    def __call__(self, *coord: IntTuple) -> int | Any: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *coord: IntTuple | np.ndarray) -> np.ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *coord: Coord) -> ComposedLayout: ...
    def __call__(self, *coord: Any) -> object:
        """Return the offset of a coordinate, or the slice if it holds a None."""
        whole = coord[0] if len(coord) == 1 else coord
        if has_underscore(whole):
            return self._sliced(whole)
        return self.outer(plus(self.offset, self.inner(whole)))

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[ComposedLayout]:
        return map(self._with_inner, self.inner)

    def __getitem__(self, mode: int | slice) -> ComposedLayout:
        return self._with_inner(self.inner[mode])

    def __str__(self) -> str:
        return f"{self.outer} o {self.offset} o {self.inner}"

    def __repr__(self) -> str:
        return f"ComposedLayout({self.outer!r}, {source_of(self.offset)}, {self.inner!r})"


class HasLayout(Protocol):
    """A tensor, a tiled MMA or a tiled copy, none of which this package can name."""

    @property
    def layout(self) -> Layout | ComposedLayout: ...


LayoutLike: TypeAlias = Layout | ComposedLayout | HasLayout
Shaped: TypeAlias = IntTuple | LayoutLike

T = TypeVar("T")
# An operation gives back the kind of thing that it was given.
LayoutOrTensor = TypeVar("LayoutOrTensor", bound=Layout | LayoutHolder)
LayoutT = TypeVar("LayoutT", bound=Layout | ComposedLayout)


def inner_layout(layout: object, operation: str) -> Layout:
    """Return a layout without its outer function, and refuse anything else to `operation`."""
    return layout.inner if isinstance(layout, ComposedLayout) else require_layout(layout, operation)


def delegate(operation: Any, holder: T, *args: object) -> T:
    """Apply an operation on the domain to a `LayoutHolder`, and refuse anything else."""
    if isinstance(holder, LayoutHolder):
        return holder._apply_layout_op(operation, *args)
    advice = "Make a layout with Layout(shape, stride)."
    if hasattr(holder, "__dlpack__"):
        advice = "View it with cute.from_dlpack."
    name = operation.__name__.removeprefix("logical_")  # the other divides start from that one
    raise LayoutError(f"{name} needs a layout or a tensor, not a {type(holder).__name__}", advice)
