"""What can be known of each element of a layout or a tensor, without a GPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cute_py.analysis import integers_of
from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, Layout, as_coord, is_vector, leaves, show
from cute_py.tensor import Coordinates, Memory, Tensor, inside

Viewed = Layout | ComposedLayout | Tensor

ROUNDED = "~"
_MOST_DIGITS = 6


class Elements:
    """A layout or a tensor, read one index at a time so that its size does not matter.

    `origin` is added to every offset.
    """

    def __init__(self, thing: Viewed, origin: Any = 0) -> None:
        self.thing = thing
        tensor = thing if isinstance(thing, Tensor) else None
        self.layout = thing.layout if isinstance(thing, Tensor) else thing
        self.origin = origin if tensor is None else tensor.offset + origin
        self.bounds = () if tensor is None else tensor.bounds
        self.engine = None if tensor is None else tensor.engine
        numbers = [*integers_of(self.layout), self.origin]
        for bound in self.bounds:
            numbers += [*integers_of(bound.index), bound.offset, bound.limit]
        for number in numbers:
            if any(type(entry) is not int for entry in leaves(_entries(number))):
                raise LayoutError(
                    f"{thing} cannot be drawn cell by cell, since it depends on {number}",
                    "Put numbers in place of its symbols or run-time values.",
                )
        self._profile = self._coordinate_profile()
        self._memory: Any = None
        if isinstance(self.engine, Memory) and self.engine.device.kind == "cpu":
            low, end = self.engine.array.span()
            self._memory = self.engine.strided(low, (end - low,), (1,)).numpy()
            self._lowest = low + origin

    def _coordinate_profile(self) -> Any:
        if isinstance(self.engine, Coordinates):
            return self.engine.profile
        last = self.layout
        while isinstance(last, ComposedLayout) and isinstance(last.outer, Layout | ComposedLayout):
            last = last.outer
        vectors = list(filter(is_vector, (*integers_of(last), self.origin)))
        return sum(vectors[1:], vectors[0]).entries if vectors else None

    @property
    def gives_offsets(self) -> bool:
        """Whether its places are offsets, rather than coordinates."""
        return self._profile is None

    @property
    def has_values(self) -> bool:
        """Whether the host can read what it holds."""
        return self._memory is not None

    def place(self, index: int) -> Any:
        """Return the offset or the coordinate that an index leads to."""
        place = self.layout(index) + self.origin
        return place if self._profile is None else as_coord(place, self._profile)

    def is_inside(self, index: int) -> bool:
        """Return whether an index is clear of the overhang."""
        return not self.bounds or bool(inside(self.bounds, index))

    def describe(self, place: Any) -> tuple[str, str]:
        """Return the label of an element that is inside, and the words for its hint."""
        if self._profile is not None:
            return show(place), f"→ {show(place)}"
        if self._memory is None:
            return str(place), f"offset {place}"
        value = self._memory[place - self._lowest]
        return _label(value), f"offset {place}, value {value!s}"


def _label(value: Any) -> str:
    """Return the fewest digits that tell a value from all others of its type, or a marked few."""
    if isinstance(value, np.integer | np.bool_):
        return str(value)
    number = float(value)
    if not math.isfinite(number) or (number.is_integer() and abs(number) < 1e7):
        return f"{number:.0f}"
    with np.errstate(over="ignore"):
        for digits in range(1, _MOST_DIGITS + 1):
            if type(value)(float(text := f"{number:.{digits}g}")) == value:
                return text
    return f"{ROUNDED}{number:.4g}"


def _entries(number: Any) -> Any:
    return number.entries if is_vector(number) else number
