"""The protocol through which the algebra sees an integer whose value is not known yet."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NoReturn

from cute_py.arithmetic import DynamicNumber, Int
from cute_py.errors import LayoutError


class DynamicInt(DynamicNumber):
    """An integer that is only known when a kernel runs.

    The result of an operator is dynamic even if it is a constant; only an extent or a stride then
    becomes a Python int. A comparison gives a run-time value that has no truth yet, so the
    algebra asks the questions below instead. Each answers True only when that is certain.
    """

    __slots__ = ()

    @property
    def key(self) -> Hashable:
        """A stand-in for hashing and equality: equal keys mean equal values."""
        raise NotImplementedError

    def known_multiple_of(self, divisor: Int) -> bool:
        """Return whether `self % divisor == 0`, for a Python int or another dynamic one."""
        raise NotImplementedError

    def known_range(self) -> tuple[float, float]:
        """Return the least and greatest possible value, infinite where nothing is known.

        Like terms cancel, so `(a - b).known_range()` compares two values.
        """
        raise NotImplementedError

    def split(self, divisor: int) -> tuple[Int, Int]:
        """Return two addends of this value: the terms that `divisor` divides, and the rest."""
        raise NotImplementedError

    def _zero_or_nonzero(self, extent: Int) -> Int:
        """Return this stride as the Python int 0, or see to it that it is not 0 where it counts."""
        return self

    def _as_natural(self) -> Int:
        """Return this index with the fact that it is not negative, which the caller checks."""
        return self

    def _as_index(self) -> Int:
        """Return it in the index type, given that it lies within a mode, and so never wraps."""
        return self

    def _sympy_(self) -> NoReturn:
        """Refuse to be an operand of a SymPy expression, which would turn it into a float."""
        raise LayoutError(
            f"a SymPy expression cannot be combined with the run-time value {self}",
            "Give the symbols numbers first, with subs, or use run-time values in their place.",
        )
