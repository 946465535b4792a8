"""The layout, a function from coordinates to offsets; its constructors; and tilers."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast, overload

import numpy as np

from cute_py.arithmetic import Int
from cute_py.display import Drawn
from cute_py.errors import LayoutError
from cute_py.layout.basis import Basis, Stride, is_vector, with_sums
from cute_py.layout.coordinates import (
    as_stride,
    check_congruent,
    compact_stride,
    evaluate,
    has_underscore,
    kept_modes,
)
from cute_py.layout.integers.queries import (
    Immutable,
    check_unmixed,
    is_integer,
    is_static,
    is_zero,
    source_of,
    times,
)
from cute_py.layout.tuples import (
    MAX_DEPTH,
    Coord,
    IntTuple,
    as_int_tuple,
    as_shape,
    check_depth,
    leaves,
    product,
    show,
    unflatten,
    wrap,
)
from cute_py.pickles import Reduced, reduced

if TYPE_CHECKING:
    from cute_py.layout.composed import ComposedLayout


class Major(enum.Enum):
    """Which end of a shape is contiguous."""

    ColMajor = "first"
    RowMajor = "last"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> Reduced:
        return reduced(self.name)


ColMajor = Major.ColMajor
RowMajor = Major.RowMajor


class BaseLayout(Immutable, Drawn):
    """What a plain and a composed layout share."""

    __slots__ = ()

    def _with_inner(self, inner: Layout) -> Self:
        """Return this kind of layout with `inner` in place of its shape and stride."""
        raise NotImplementedError

    def subs(self, /, *args: object, simultaneous: bool = False, **by_name: Int) -> Self:
        """Return the layout with values for its SymPy symbols, given as to SymPy or by name.

        >>> from sympy.abc import M, N
        >>> print(Layout((M, N), (N, 1)).subs(N=8), Layout((M, N)).subs(N, 2 * M))
        (M,8):(8,1) (M,2*M):(1,M)
        """
        from cute_py.layout.substitution import substitute  # which imports SymPy

        return substitute(self, args, by_name, simultaneous)

    def __bool__(self) -> bool:
        return True  # even with no modes, as slicing leaves


class Layout(BaseLayout):
    """A function from the coordinates of `shape` to their inner product with `stride`.

    Without a stride the layout is compact and column-major. Any mode takes a single index in
    place of a nested coordinate, the leftmost extent fastest. An index past the end continues
    along the last extent.

    >>> layout = Layout((4, (2, 2)), (2, (1, 8)))
    >>> layout(1, (1, 1)), layout(1, 3), layout(13)
    (11, 11, 11)
    >>> print(layout[1], Layout((4, 8), RowMajor))
    (2,2):(1,8) (4,8):(8,1)
    """

    __slots__ = ("shape", "stride")
    shape: Any
    """An int tuple. Its nesting is a matter of values, which a type checker cannot know."""
    stride: Any

    def __init__(
        self,
        shape: IntTuple | Sequence[IntTuple],
        stride: Stride | Sequence[Stride] | Major | None = None,
    ) -> None:
        if stride is None or isinstance(stride, Major):
            if not _is_plain(shape, shape):
                shape = as_shape(shape)
                check_unmixed(shape)
            stride = compact_stride(shape, reverse=stride is RowMajor)
        elif not _is_plain(shape, stride):
            shape = as_shape(shape)
            stride = as_stride(stride)
            check_congruent(shape, stride)
            check_unmixed((shape, stride))
        _set_shape(self, shape)
        _set_stride(self, stride)

    if TYPE_CHECKING:  # The parser is built on the algebra, so the package's `__init__` binds it.

        @staticmethod
        def parse(text: str, symbols: Iterable[object] = ()) -> Layout | ComposedLayout: ...

    def _parts(self) -> tuple[IntTuple, Stride]:
        return self.shape, self.stride

    def _with_inner(self, inner: Layout) -> Self:
        return inner  # type: ignore[return-value]

    @overload
    def __call__(self, *coord: IntTuple) -> int | Any: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *coord: IntTuple | np.ndarray) -> np.ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *coord: Coord) -> Layout: ...
    def __call__(self, *coord: object) -> object:
        """Return the offset of a coordinate, or the modes at which it is None.

        A slice that starts anywhere but at offset 0 is refused: use `slice_and_offset`.
        """
        whole = coord[0] if len(coord) == 1 else coord
        try:
            offset = evaluate(whole, self.shape, self.stride)
        except ValueError as error:  # from NumPy
            raise LayoutError(
                f"the arrays of this coordinate do not fit together: {error}"
            ) from None
        if not has_underscore(whole):
            return offset
        if not all(map(is_zero, leaves(offset.entries if is_vector(offset) else offset))):
            raise LayoutError(
                f"the slice {show(whole)} of {self} starts at {offset}, which a layout cannot hold",
                "Use slice_and_offset(coord, layout), which returns both.",
            )
        return unchecked_layout(*kept_modes(whole, self.shape, self.stride))

    def __len__(self) -> int:
        return len(self.shape) if type(self.shape) is tuple else 1

    def __iter__(self) -> Iterator[Layout]:
        return map(unchecked_layout, wrap(self.shape), wrap(self.stride))

    def __getitem__(self, mode: int | slice) -> Layout:
        """Return one top-level mode, or a run of them."""
        shapes = wrap(self.shape)
        if not isinstance(mode, slice):
            if not isinstance(mode, (int, np.integer)):
                raise LayoutError(
                    f"a mode of {self} is picked by a Python int, but got {mode!r}",
                    "To evaluate a layout at a coordinate, call it: layout(i, j).",
                )
            if not -len(shapes) <= mode < len(shapes):
                raise LayoutError(f"{self} has {len(shapes)} modes, so it has no mode {mode}")
        return unchecked_layout(shapes[mode], wrap(self.stride)[mode])

    def __str__(self) -> str:
        return f"{show(self.shape)}:{show(with_sums(self.stride, str))}"

    def __repr__(self) -> str:
        return f"Layout({source_of(self.shape)}, {source_of(with_sums(self.stride, repr))})"


# The slots' own setters get past `Immutable.__setattr__` at the least cost.
_set_shape = vars(Layout)["shape"].__set__
_set_stride = vars(Layout)["stride"].__set__


def _is_plain(shape: object, stride: object, depth: int = 0) -> bool:
    """Return whether a shape and stride are valid as they stand, and hold only Python ints."""
    if type(shape) is not tuple:
        return type(shape) is int and type(stride) is int and shape >= 0
    if type(stride) is not tuple or len(shape) != len(stride) or depth >= MAX_DEPTH:
        return False
    for position, extent in enumerate(shape):
        if not _is_plain(extent, stride[position], depth + 1):
            return False
    return True


def unchecked_layout(shape: IntTuple, stride: Stride) -> Layout:
    """Return the layout of a shape and stride that are already normalised and congruent."""
    layout = object.__new__(Layout)
    _set_shape(layout, shape)
    _set_stride(layout, stride)
    return layout


def concatenate(modes: Sequence[Layout]) -> Layout:
    """Return the layout whose top-level modes are the given layouts."""
    shape = tuple([mode.shape for mode in modes])
    return unchecked_layout(shape, tuple([mode.stride for mode in modes]))


def slice_layout(coord: object, layout: Layout) -> tuple[Layout, Int]:
    """Return the modes at which `coord` is None, and the offset of its other entries."""
    offset = evaluate(coord, layout.shape, layout.stride)
    return unchecked_layout(*kept_modes(coord, layout.shape, layout.stride)), offset


def require_layout(value: object, operation: str) -> Layout:
    """Return `value` if it is a plain layout, and refuse anything else."""
    if isinstance(value, Layout):
        return value
    advice = "Make one with Layout(shape, stride)."
    if hasattr(value, "layout"):
        advice = "Pass its .layout."
    elif hasattr(value, "inner"):
        advice = "It has no answer for a swizzled layout. cute.analysis.offsets lists its values."
    raise LayoutError(f"{operation} needs a Layout, but got a {type(value).__name__}", advice)


T = TypeVar("T")
Tiler: TypeAlias = Int | Layout | tuple["Tiler", ...] | None
"""A layout, an integer n (the layout n:1), None (leave as it is), or a tuple of these, by mode."""


def make_layout(
    *modes: Layout | ComposedLayout | Stride | Major, stride: Stride | Major | None = None
) -> Layout:
    """Return the layout whose top-level modes are the given layouts; or `Layout(shape, stride)`.

    >>> print(make_layout(Layout(4, 2), Layout((2, 2), (1, 8))), make_layout((4, 8), (8, 1)))
    (4,(2,2)):(2,(1,8)) (4,8):(8,1)
    """
    parts: tuple[Any, ...] = modes if stride is None else (*modes, stride)
    if 1 <= len(parts) <= 2 and not isinstance(parts[0], Immutable):
        return Layout(*parts)
    return concatenate([require_layout(layout, "make_layout") for layout in parts])


def make_ordered_layout(shape: IntTuple, order: IntTuple | Major) -> Layout:
    """Return the compact layout in which the mode of lowest `order` is fastest.

    Modes of equal order, and those nested under one entry of it, go from left to right.

    >>> print(make_ordered_layout((8, 2, 4), (2, 0, 1)))
    (8,2,4):(8,1,2)
    """
    if isinstance(order, Major):
        return Layout(shape, order)
    shape = as_shape(shape)
    order = as_int_tuple(order, "an entry of the order")
    if not is_static(order):
        raise LayoutError(f"the order {show(order)} must be static")
    groups = _ordered_groups(shape, order)
    strides: list[IntTuple] = [0] * len(groups)
    start: Int = 1
    for position in sorted(range(len(groups)), key=leaves(order).__getitem__):
        strides[position] = compact_stride(groups[position], start=start)
        start = times(start, product(groups[position]))
    return unchecked_layout(shape, unflatten(strides, order))


def _ordered_groups(shape: IntTuple, order: IntTuple) -> list[IntTuple]:
    """Return the part of `shape` that lies under each integer of `order`."""
    if type(order) is not tuple:
        return [shape]
    if type(shape) is not tuple or len(shape) != len(order):
        raise LayoutError(f"the order {show(order)} does not match the modes of {show(shape)}")
    return [group for pair in zip(shape, order, strict=True) for group in _ordered_groups(*pair)]


def make_identity_layout(shape: IntTuple) -> Layout:
    """Return the layout that takes each coordinate of `shape` to itself, fully nested.

    >>> identity = make_identity_layout((4, 8))
    >>> print(identity, identity(9))
    (4,8):(1@0,1@1) (1, 2)
    """
    shape = as_shape(shape)
    return unchecked_layout(shape, _unit_strides(shape, ()))


def _unit_strides(shape: IntTuple, path: tuple[int, ...]) -> Stride:
    if type(shape) is tuple:
        return tuple(_unit_strides(mode, (*path, index)) for index, mode in enumerate(shape))
    return Basis(1, path) if path else 1


def as_tiler(value: object, depth: int = 0) -> Tiler:
    """Return user input as a tiler made of ints, layouts, None and tuples."""
    if (type(value) is int and value >= 0) or value is None or isinstance(value, Layout):
        return value
    if isinstance(value, (tuple, list)):
        check_depth(depth)
        return tuple([as_tiler(mode, depth + 1) for mode in value])
    if is_integer(value):
        return cast(Int, as_shape(value))
    raise LayoutError(
        f"a tiler is an integer, a Layout, None or a tuple of these, but got {value!r}"
    )


def pair_modes(
    layout: Layout, tiler: Sequence[T]
) -> tuple[Iterator[tuple[Layout, T]], list[Layout]]:
    """Return the modes of `layout` paired with those of `tiler`, and the modes left over."""
    modes = list(map(unchecked_layout, wrap(layout.shape), wrap(layout.stride)))
    if len(tiler) > len(modes):
        raise LayoutError(
            f"{show(tiler)} has {len(tiler)} modes, but {layout} has only {len(modes)}",
            "A tuple applies mode by mode. To treat it as one tile, pass Layout(shape).",
        )
    return zip(modes, tiler), modes[len(tiler) :]  # noqa: B905 (a keyword is slow)


def by_mode(operation: Callable[[Layout, T], Layout], layout: Layout, args: Sequence[T]) -> Layout:
    """Apply `operation` to each mode and its entry of `args`, and keep the modes left over."""
    pairs, untouched = pair_modes(layout, args)
    return concatenate([operation(mode, entry) for mode, entry in pairs] + untouched)
