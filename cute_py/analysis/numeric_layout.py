"""A layout or a tensor as a function from indices to plain numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cute_py.analysis.transactions import Ints
from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    Layout,
    Swizzle,
    flat_modes,
    is_vector,
    leaves,
    product_each,
    size,
)
from cute_py.tensor import Tensor

MAX_LISTED = 1 << 24

# Leaves room in int64 for the bytes of an element.
_MAX_OFFSET = 1 << 58


@dataclass(frozen=True)
class Numeric:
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


def numeric(value: object, operation: str) -> Numeric:
    """Return a layout or a tensor as numbers, and refuse anything else."""
    layout = value.layout if isinstance(value, Tensor) else value
    origin = value.offset if isinstance(value, Tensor) else 0
    if not isinstance(layout, Layout | ComposedLayout):
        raise LayoutError(
            f"{operation} needs a layout or a tensor, but got a {type(value).__name__}",
            "Make a layout with Layout(shape, stride), or from text with Layout.parse.",
        )
    require_ints((*integers_of(layout), origin), value, operation)
    return Numeric(layout, int(origin))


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
    function = numeric(layout, "offsets")
    return function.listed("offsets").reshape(function.extents, order="F")
