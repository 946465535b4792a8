"""The same memory in larger or smaller units."""

from collections.abc import Callable
from typing import cast

import numpy as np

from cute_py.errors import LayoutError
from cute_py.layout.composed import ComposedLayout, LayoutT
from cute_py.layout.flat import Mode, flat_modes, require_offsets, transpose, with_positive_strides
from cute_py.layout.integers.queries import (
    as_integer,
    divide_up,
    if_multiple,
    is_one,
    known_multiple,
    quotient,
    times,
)
from cute_py.layout.layout import Layout, require_layout, unchecked_layout
from cute_py.layout.sizes import can_enumerate, offsets
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import unflatten


def upcast(layout: LayoutT, factor: int) -> LayoutT:
    """Return the layout of the units of `factor` elements that `layout` touches.

    Along a negative stride, as in C++, units are counted backwards from offset 0.

    >>> print(upcast(Layout((32, 4), (1, 64)), 16))
    (2,4):(1,4)
    """
    return _recast(_upcast, layout, as_factor(factor))


def _upcast(layout: Layout, factor: int) -> Layout:
    modes = flat_modes(layout)
    require_offsets(layout, modes, "upcast")
    units: list[Mode] = []
    reach = 0  # how far into one unit the modes of small stride get together
    for extent, stride in modes:
        if known_multiple(stride, factor):
            units.append((extent, quotient(stride, factor)))
        elif type(stride) is int and factor % stride == 0:
            per_unit = factor // abs(stride)
            units.append((divide_up(extent, per_unit), 1 if stride > 0 else -1))
            in_unit = min(extent, per_unit) if type(extent) is int else per_unit
            reach += abs(stride) * (in_unit - 1)
        elif is_one(extent):
            units.append((1, 0))
        else:
            raise LayoutError(
                f"cannot upcast {layout} by {factor}: the stride of mode {extent}:{stride} is not "
                f"known to be a multiple or a divisor of {factor}",
                if_multiple(stride, factor),
            )
    result = _nested_like(layout, units)
    if reach >= factor and not _same_units(layout, result, factor):
        raise LayoutError(
            f"cannot upcast {layout} by {factor}: its modes of stride below {factor} add up to "
            f"{reach}, which carries into the next unit"
        )
    return result


def downcast(layout: LayoutT, factor: int) -> LayoutT:
    """Return the layout of the `factor` parts of each element. The mode of stride 1 grows.

    >>> print(downcast(Layout((2, 4), (1, 4)), 16))
    (32,4):(1,64)
    """
    return _recast(_downcast, layout, as_factor(factor))


def _downcast(layout: Layout, factor: int) -> Layout:
    if factor == 1:
        return layout
    modes = flat_modes(layout)
    require_offsets(layout, modes, "downcast")
    contiguous = [i for i, (_, step) in enumerate(modes) if type(step) is int and abs(step) == 1]
    if not contiguous:
        raise LayoutError(
            f"cannot downcast {layout} by {factor}: no mode has stride 1 to hold the parts",
            "Add one with append(layout, Layout(1, 1)).",
        )
    grown = min(contiguous, key=lambda position: is_one(modes[position][0]))
    parts = [
        (times(extent, factor), stride) if position == grown else (extent, times(stride, factor))
        for position, (extent, stride) in enumerate(modes)
    ]
    return _nested_like(layout, parts)


def as_factor(factor: object) -> int:
    """Return user input as the ratio of two element sizes."""
    factor = as_integer(factor, "the factor")
    if type(factor) is not int or factor < 1:
        raise LayoutError(f"the factor must be a static integer from 1 up, but got {factor}")
    return factor


def _nested_like(layout: Layout, modes: list[Mode]) -> Layout:
    return unchecked_layout(*(unflatten(part, layout.shape) for part in transpose(modes)))


def _same_units(layout: Layout, result: Layout, factor: int) -> bool:
    return can_enumerate(layout) and np.array_equal(
        np.unique(offsets(with_positive_strides(layout)) // factor),
        np.unique(offsets(with_positive_strides(result))),
    )


def _recast(operation: Callable[[Layout, int], Layout], layout: LayoutT, factor: int) -> LayoutT:
    """Recast a layout. The fields of its swizzle move by as many bits."""
    name = operation.__name__.lstrip("_")
    if not isinstance(layout, ComposedLayout):
        return cast(LayoutT, operation(require_layout(layout, name), factor))
    refusal = f"cannot {name} {layout} by {factor}"
    swizzle = layout.outer
    bits = factor.bit_length() - 1
    if not isinstance(swizzle, Swizzle) or factor != 1 << bits:
        raise LayoutError(f"{refusal}: that needs a swizzle outside and a power of two")
    if operation is _downcast:
        base = swizzle.base + bits
        offset = times(layout.offset, factor)
    elif swizzle.bits and swizzle.base < bits:
        raise LayoutError(
            f"{refusal}: the swizzle keeps only {1 << swizzle.base} elements together"
        )
    elif not known_multiple(layout.offset, factor):
        raise LayoutError(
            f"{refusal}: the offset is not known to be a multiple of {factor}",
            if_multiple(layout.offset, factor),
        )
    else:
        base = max(swizzle.base - bits, 0)
        offset = quotient(layout.offset, factor)
    inner = operation(layout.inner, factor)
    return cast(LayoutT, ComposedLayout(Swizzle(swizzle.bits, base, swizzle.shift), offset, inner))
