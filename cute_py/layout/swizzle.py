"""Swizzles: the XOR of one field of an offset's bits into another."""

from typing import Any, overload

import numpy as np

from cute_py.arithmetic import DynamicInt, IntT
from cute_py.display import Drawn
from cute_py.errors import LayoutError
from cute_py.layout.integers.queries import (
    Immutable,
    as_index,
    as_integer,
    is_symbolic,
    plus,
    symbols,
)

_OFFSET_BITS = 63


class Swizzle(Immutable, Drawn):
    """The function that XORs the `bits` bits at `base + shift` into those at `base`.

    With a negative shift, the bits at `base` go into those at `base - shift`. A swizzle is its
    own inverse. It acts in the unit of the offsets that it is given: the hardware's 128-byte
    swizzle is (3, 4, 3) on bytes and (3, 3, 3) on 2-byte elements.

    >>> Swizzle(3, 4, 3)(128), Swizzle(3, 3, 3)(64)
    (144, 72)
    """

    __slots__ = ("base", "bits", "shift")
    bits: int
    base: int
    shift: int

    def __init__(self, bits: int, base: int, shift: int) -> None:
        for name, value in (("bits", bits), ("base", base), ("shift", shift)):
            number = as_integer(value, f"a swizzle's {name}")
            if type(number) is not int:
                raise LayoutError(f"a swizzle's {name} must be static, but got {value}")
            object.__setattr__(self, name, number)
        if self.bits < 0 or self.base < 0:
            raise LayoutError(f"{self!r} has a negative number of bits or a negative base")
        if self.bits + self.base + abs(self.shift) > _OFFSET_BITS:
            raise LayoutError(f"{self!r} reaches past the {_OFFSET_BITS} bits of an offset")
        if abs(self.shift) < self.bits:
            raise LayoutError(
                f"the two fields of {self!r} overlap", "Make abs(shift) at least as large as bits."
            )

    def _parts(self) -> tuple[int, int, int]:
        return self.bits, self.base, self.shift

    @property
    def period(self) -> int:
        """The size of the pattern: `swizzle(x + period) == swizzle(x) + period`."""
        return 1 << (self.bits + self.base + abs(self.shift))

    @overload
    def __call__(self, offset: IntT) -> IntT: ...
    @overload
    def __call__(self, offset: np.ndarray) -> np.ndarray: ...
    def __call__(self, offset: object) -> object:
        """Return the swizzled offset of an integer of any kind, or of an array of ints."""
        value: Any = offset if type(offset) is int else as_index(offset, "the offset to swizzle")
        if self.bits == 0:
            return value
        source = self.base + max(self.shift, 0)
        if type(value) is not int and is_symbolic(value):
            target = source - self.shift
            return symbols().swizzle(value, self.period, source, target, self.bits)
        # Whole periods stay outside the XOR, where a compiler can fold them into an address.
        periods, rest = value.split(self.period) if isinstance(value, DynamicInt) else (0, value)
        field = rest & (((1 << self.bits) - 1) << source)
        moved = field >> self.shift if self.shift > 0 else field << -self.shift
        return plus(periods, rest ^ moved)

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"

    def __repr__(self) -> str:
        return f"Swizzle({self.bits}, {self.base}, {self.shift})"


def permuted_block(swizzle: Swizzle) -> int:
    """Return the size of the aligned blocks that no offset leaves: those of the changed bits."""
    return swizzle.period >> max(swizzle.shift, 0) if swizzle.bits else 1
