"""The shapes, axes and types that users write, checked and made regular."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cute_py as cute
from cute_py.tile.layouts.bits import Shape, padded

MOST_ELEMENTS = 1 << 17  # twice the registers of a block, as 16-bit numbers would fill them


def as_shape(shape: object) -> Shape:
    """Return the extents of a tile."""
    extents = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if any(isinstance(x, cute.Arithmetic) and hasattr(x, "shape") for x in extents):
        raise cute.TraceError(
            f"this needs the shape of a tile, not {shape!r}",
            "Pass its `.shape`. To index by tiles, use tile.gather.",
        )
    if not extents or not all(isinstance(x, int | np.integer) and x > 0 for x in extents):
        raise cute.TraceError(
            f"the shape of a tile is made of positive Python ints, not {shape!r}",
            "If an extent is an argument of the kernel, annotate it with cute.Constexpr.",
        )
    extents = tuple(map(int, extents))
    if math.prod(padded(extents)) > MOST_ELEMENTS:
        raise cute.TraceError(
            f"a tile has at most {MOST_ELEMENTS} elements, once its extents are rounded up to "
            f"powers of two, unlike {extents}",
            "Loop over smaller tiles.",
        )
    return extents


def shape_at(shape: object, coord: object) -> Shape:
    """Like `as_shape`, in a call whose next argument is a coordinate."""
    try:
        return as_shape(shape)
    except cute.TraceError as error:
        entries = coord if isinstance(coord, tuple | list) else (coord,)
        if not all(isinstance(x, int) and x > 0 for x in entries):
            raise
        advice = f"The shape comes before the coordinate. {error.advice}"
        raise cute.TraceError(error.problem, advice) from None


def require_numbers(*values: object) -> None:
    """Refuse what cannot stand beside a tile."""
    for value in values:
        is_traced = isinstance(value, cute.Arithmetic) and not isinstance(value, cute.Tensor)
        if not (is_traced or isinstance(value, int | float | np.generic)):
            raise cute.TraceError(
                f"this needs a tile or a number, not {value!r}",
                "Read a tensor with `tile.load(x, shape, coord)`, or by index with tile.gather: it "
                "is no pointer. Read a cute.Var with `.value`.",
            )


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape in which tiles meet, by NumPy's rule."""
    try:
        return as_shape(np.broadcast_shapes(*shapes))
    except ValueError:
        raise cute.LayoutError(
            f"tiles of the shapes {' and '.join(map(str, shapes))} do not broadcast",
            "Axes are matched from the last. Add one with `t[:, None]`, or use `keepdims=True`.",
        ) from None


def reshaped(shape: Shape, extents: Sequence[Any]) -> Shape:
    """Return the shape that the arguments of `reshape` give, of which one may be -1."""
    extents = extents[0] if len(extents) == 1 and isinstance(extents[0], tuple | list) else extents
    is_open = [isinstance(x, int) and x == -1 for x in extents]
    known = as_shape([1 if test else x for x, test in zip(extents, is_open, strict=True)])
    rest, left_over = divmod(math.prod(shape), math.prod(known))
    if left_over or sum(is_open) > 1 or (rest != 1 and not any(is_open)):
        raise cute.LayoutError(
            f"a tile of {shape} cannot be reshaped to {tuple(extents)}",
            f"Keep its {math.prod(shape)} elements. One extent may be -1, for the rest.",
        )
    return as_shape([rest if test else x for x, test in zip(known, is_open, strict=True)])


def axes_of(axis: int | Sequence[int] | None, shape: Shape) -> list[int]:
    """Return the axes that an `axis=` names."""
    rank = len(shape)
    named = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = [int(i) % rank for i in named if isinstance(i, int | np.integer) and -rank <= i < rank]
    if len({*axes}) < len(named):
        raise cute.LayoutError(f"{axis!r} does not name distinct axes of a tile of {shape}")
    return axes


def axis_of(axis: object, shape: Shape) -> int:
    """Return the one axis that an `axis=` names."""
    if not (isinstance(axis, int | np.integer) and -len(shape) <= axis < len(shape)):
        raise cute.LayoutError(f"{axis!r} is not the number of an axis of a tile of {shape}")
    return int(axis) % len(shape)


def permutation(axes: Sequence[Any], shape: Shape) -> tuple[int, ...]:
    """Return the order that the arguments of `transpose` give."""
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
    order = axes_of(tuple(axes), shape) or list(reversed(range(len(shape))))
    if len(order) != len(shape):
        raise cute.LayoutError(f"{tuple(axes)} does not order all axes of a tile of {shape}")
    return tuple(order)
