"""Values and masks over the lanes of a warp, and the naming of threads in errors.

A value is a NumPy scalar if all lanes share it, else it has shape (32,). Inside a `ForEach` it may
also have shape (count, 1) or (count, 32). All of these are annotated as arrays.
"""

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from cute_py.errors import SimulationError, SourceLine
from cute_py.hardware import WARP_SIZE

Coordinate: TypeAlias = tuple[int, ...]
Mask: TypeAlias = np.ndarray
"""The lanes that run. It is never empty: None stands for no lanes."""

LANES = np.arange(WARP_SIZE)
ALL: Mask = np.ones(WARP_SIZE, bool)
"""The only mask with every lane set, so that the fast paths can test it by identity."""
ALL_BITS = (1 << WARP_SIZE) - 1


def as_mask(flags: np.ndarray) -> Mask | None:
    count = np.count_nonzero(flags)
    return None if count == 0 else ALL if count == flags.size else flags


def restrict(mask: Mask, condition: np.ndarray) -> Mask | None:
    """Return the lanes of `mask` in which `condition` holds."""
    if condition.ndim == 0:
        return mask if condition else None
    return as_mask(mask & condition)


def union(a: Mask | None, b: Mask | None) -> Mask | None:
    return b if a is None else a if b is None else as_mask(a | b)


def first(flags: np.ndarray) -> tuple[int, ...]:
    """Return the position of the first flag that is set. Its last entry is the lane."""
    return tuple(int(i) for i in np.argwhere(flags)[0])


def first_lane(mask: Mask) -> int:
    return int(mask.argmax()) % WARP_SIZE


def as_bits(mask: Mask) -> int:
    """Return a mask of one axis as the bits of an int, on which set operations are quickest."""
    if mask is ALL:
        return ALL_BITS
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


@functools.lru_cache(maxsize=256)
def from_bits(lanes: int) -> Mask:
    return (lanes >> LANES & 1).astype(bool)


def lowest_lane(lanes: int) -> int:
    return (lanes & -lanes).bit_length() - 1


def coordinate_of(number: Any, shape: Coordinate) -> Coordinate:
    """Return the coordinate that has this number, or an array of them, x fastest."""
    x, y, _ = shape
    return number % x, number // x % y, number // (x * y)


def at(line: SourceLine | None) -> str:
    """Return the words that place something at `line`, if that is known."""
    return f" at {line}" if line else ""


def quoting(text: str, line: SourceLine | None) -> str:
    """Return an indented entry of a report, with the source of `line` beneath it."""
    return f"  {text}\n      {line.text}" if line and line.text else f"  {text}"


@dataclass(eq=False, slots=True)
class WarpId:
    """A warp's identity, which outlives it but keeps none of its block's memory alive."""

    cluster: int
    """The number of clusters that ran before its own."""
    column: int
    """The column of its lane 0 in its cluster's vector clocks."""
    block: Coordinate
    index: int
    block_shape: Coordinate

    def describe(self, action: str, lane: int, line: SourceLine | None) -> str:
        """Return a paragraph that names one party to a race."""
        who = f"block {self.block}, warp {self.index}, lane {lane}"
        return quoting(f"{action} by {who}{at(line)}", line)

    def error(
        self,
        line: SourceLine | None,
        lane: int,
        problem: str,
        advice: str = "",
        kind: type[SimulationError] = SimulationError,
    ) -> SimulationError:
        """Return an error that says which thread met `problem`."""
        number = self.index * WARP_SIZE + int(lane)
        is_linear = self.block_shape[1:] == (1, 1)
        thread = number if is_linear else coordinate_of(number, self.block_shape)
        return kind(f"{problem} (block {self.block}, thread {thread})", advice, line)
