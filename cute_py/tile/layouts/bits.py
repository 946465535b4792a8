"""Which thread holds which element of a tile.

Extents are rounded up to powers of two. A layout is then a linear layout over GF(2), in which the
basis of each bit of a thread's number, and of a register's, is a single bit of a coordinate.

Padding costs nothing where the top bits of its axis count registers: those bits make one digit
with only as many values as the extent needs. So 192 columns are 3 × 64, and not 256.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import cute_py as cute
from cute_py.analysis import bases_of, ceil_log2, is_power_of_two, strided_mode
from cute_py.hardware import REGISTER_BITS, WARP_SIZE

Shape = tuple[int, ...]
Bit = tuple[int, int]
"""An axis, and the position of a bit in its coordinate."""
BasisMap = dict[Bit, Bit]
"""For bits of one tile, the bits of another that they stand for."""

LANE_BITS = ceil_log2(WARP_SIZE)


def padded(shape: Shape) -> Shape:
    """Return the extents rounded up to powers of two."""
    return tuple(1 << ceil_log2(extent) for extent in shape)


def bits_of(shape: Shape) -> list[Bit]:
    """Return all bits of a coordinate, in the order of a column-major index."""
    return [(axis, i) for axis, extent in enumerate(shape) for i in range(ceil_log2(extent))]


def broadcast_names(whole: Shape, part: Shape) -> BasisMap:
    """Return the names of a tile's bits in one that is broadcast to it."""
    added = len(whole) - len(part)
    return {(axis + added, i): (axis, i) for axis, i in bits_of(part)}


def flat(tensor: cute.Tensor) -> cute.Tensor:
    """Return a view with one mode."""
    return cute.composition(tensor, cute.make_layout(cute.Layout(cute.size(tensor))))


class Digit(NamedTuple):
    """A part of a register's number that counts `extent` steps of `1 << position` along `axis`."""

    axis: int
    position: int
    extent: int


@dataclass(frozen=True)
class BitLayout:
    """How the threads of a block share a tile. Users see it as a `TileLayout`."""

    shape: Shape
    threads: tuple[Bit | None, ...]
    """With None where threads hold copies of the same elements."""
    values: tuple[Bit, ...]

    @functools.cached_property
    def digits(self) -> tuple[Digit, ...]:
        """The digits of a register's number, from the lowest."""
        tops = {axis: self._top_digit(axis) for axis in range(len(self.shape))}
        digits = []
        for axis, position in self.values:
            top = tops[axis]
            if position < top.position:
                digits.append(Digit(axis, position, 2))
            elif position == top.position and top.extent > 1:
                digits.append(top)
        return tuple(digits)

    def _top_digit(self, axis: int) -> Digit:
        position = ceil_log2(self.shape[axis])
        while (axis, position - 1) in self.values:
            position -= 1
        extent = cute.ceil_div(self.shape[axis], 1 << position)
        twos = ceil_log2(extent & -extent)
        return Digit(axis, position + twos, extent >> twos)

    @functools.cached_property
    def count(self) -> int:
        """How many elements a thread holds."""
        return math.prod(digit.extent for digit in self.digits)

    @functools.cached_property
    def places(self) -> np.ndarray:
        """(axis, register): the coordinates of the first thread's elements."""
        places = np.zeros((len(self.shape), self.count), int)
        number = np.arange(self.count)
        for axis, position, extent in self.digits:
            number, digit = np.divmod(number, extent)
            places[axis] += digit << position
        return places

    def distance(self, axis: int, register: cute.Int) -> cute.Int:
        """Return how far a register's element is from its thread's first, along an axis."""
        extents = [x.extent for x in self.digits]
        strides = [(x.axis == axis % len(self.shape)) << x.position for x in self.digits]
        return cute.coalesce(cute.Layout((*extents, 1), (*strides, 0)))(register)

    def registers_of(self, places: np.ndarray) -> np.ndarray:
        """Return the register of each of `places` (axis, ...), in whichever thread holds it."""
        number = np.zeros(places.shape[1:], int)
        for axis, position, extent in reversed(self.digits):
            digit = places[axis] >> position
            number = number * extent + (digit & 1 if extent == 2 else np.minimum(digit, extent - 1))
        return number

    def words(self, dtype: cute.DType) -> int:
        """Return how many machine registers a thread needs."""
        return cute.ceil_div(self.count * dtype.bits, REGISTER_BITS)

    @property
    def lanes(self) -> tuple[Bit | None, ...]:
        return self.threads[:LANE_BITS]

    @property
    def warps(self) -> tuple[Bit | None, ...]:
        return self.threads[LANE_BITS:]

    @functools.cached_property
    def reach(self) -> Shape:
        """The extents of the elements that threads hold, padding included."""
        lasts = self.places[:, -1].copy()
        for axis, position in filter(None, self.threads):
            lasts[axis] += 1 << position
        return tuple((lasts + 1).tolist())

    @property
    def with_padding(self) -> BitLayout:
        """The same bits, with a register for all of the padding too."""
        return BitLayout(padded(self.shape), self.threads, self.values)

    def without(self, bits: Collection[Bit | None]) -> BitLayout:
        """Return the layout of a tile that is the same all along `bits`."""
        threads = tuple(None if bit in bits else bit for bit in self.threads)
        return BitLayout(self.shape, threads, tuple(x for x in self.values if x not in bits))

    @property
    def tv(self) -> cute.Layout:
        """(thread, value) -> column-major index, in the shape rounded up to powers of two."""
        return self.weighted({bit: 1 << i for i, bit in enumerate(bits_of(self.shape))})

    def weighted(self, strides: dict[Bit, int]) -> cute.Layout:
        """Return (thread, value) -> the sum of the strides of a coordinate's bits."""
        modes = [strides.get(bit, 0) if bit else 0 for bit in (*self.threads, *self.values)]
        cut = len(self.threads)
        return cute.make_layout(strided_mode(modes[:cut]), strided_mode(modes[cut:]))

    def partition(self, tensor: cute.Tensor, thread: cute.Int | None = None) -> cute.Tensor:
        """Return a thread's view of a tensor of the tile's shape, in the order of its registers."""
        if cute.product_each(tensor.shape) != padded(self.shape):
            tensor = cute.local_tile(tensor, padded(self.shape), (0,) * len(self.shape))
        thread = cute.thread_idx().x if thread is None else thread
        return flat(cute.composition(tensor, self.tv)[thread, None])

    def coordinates(self, axis: int) -> cute.Tensor:
        """Return registers with the coordinate along `axis` of each element of this thread."""
        along = self.weighted({bit: 1 << bit[1] for bit in bits_of(self.shape) if bit[0] == axis})
        line = cute.make_identity_tensor(padded(self.shape)[axis])
        return flat(cute.composition(line, along)[cute.thread_idx().x, None]).load()

    def projected(self, shape: Shape) -> BitLayout:
        """Return the layout in which a thread holds what a tile broadcasts to its elements."""
        if shape == self.shape:
            return self
        return self.renamed(shape, broadcast_names(self.shape, shape))

    def renamed(self, shape: Shape, names: BasisMap) -> BitLayout:
        """Return the layout of another tile. Bits that have no name in it are dropped."""
        threads = (bit and names.get(bit) for bit in self.threads)
        return fitted(shape, threads, map(names.get, self.values))

    def with_register_bits(self, bits: Collection[Bit]) -> BitLayout:
        """Return a layout close to this one, in which `bits` only count registers."""
        spare = [bit for bit in self.values if bit not in bits]
        threads = [(spare.pop() if spare else None) if x in bits else x for x in self.threads]
        return fitted(self.shape, threads, self.values)

    def sorted_for(self, contiguous: int) -> BitLayout:
        """Return the same ownership, with neighbours along an axis in neighbouring registers."""
        values = sorted(self.values, key=lambda bit: (bit[0] != contiguous, bit))
        return BitLayout(self.shape, self.threads, tuple(values))

    def vector(self, axis: int, most: int) -> int:
        """Return how many neighbours along `axis` a thread holds, up to `most`."""
        width = ceil_log2(most)
        return 1 << next((i for i in range(width) if (axis, i, 2) not in self.digits), width)


def decomposed(tv: cute.Layout, shape: Shape) -> tuple[list[Bit | None], list[Bit]]:
    """Return the bits of the threads and of the values in a layout over `shape`."""
    known: dict[int, Bit | None] = {1 << i: bit for i, bit in enumerate(bits_of(shape))}
    strides = [bases_of(mode, cute.size(mode)) for mode in tv]
    moving = [x for x in strides[0] if x] + strides[1]
    is_binary = all(map(is_power_of_two, (*shape, *map(cute.size, tv))))
    if not is_binary or len({*moving}) < len(moving) or not all(x in known for x in moving):
        raise cute.LayoutError(
            f"{tv} over {shape} is no layout of a tile",
            "Extents and strides are powers of two, and only threads may repeat, with stride 0.",
        )
    return [known.get(x) for x in strides[0]], [bit for x in strides[1] if (bit := known[x])]


def fitted(
    shape: Shape, threads: Iterable[Bit | None], values: Iterable[Bit | None] = ()
) -> BitLayout:
    """Return a layout without the bits that `shape` lacks, and with registers for its others."""
    own = dict.fromkeys(bits_of(shape))
    lanes = tuple(bit if bit in own else None for bit in threads)
    in_order = dict.fromkeys(bit for bit in (*values, *own) if bit in own)
    return BitLayout(shape, lanes, tuple(bit for bit in in_order if bit and bit not in lanes))


def coalesced(
    shape: Shape, axis: int, vector: int, threads: int, across: int | None = None
) -> BitLayout:
    """Return a layout whose threads hold neighbouring vectors along `axis`.

    If `across` is given, only so many bits of a thread's number go along it while others remain.
    """
    order = sorted(bits_of(shape), key=lambda bit: (bit[0] != axis, -bit[0], bit[1]))
    count = ceil_log2(threads)
    length = ceil_log2(shape[axis])
    width = max(min(ceil_log2(vector), length, len(order) - count), 0)
    cut = length if across is None else min(width + across, length)
    chosen = [*order[width:cut], *order[length:]][:count]
    chosen[cut - width : cut - width] = order[cut:length][: count - len(chosen)]
    return fitted(shape, [*chosen, *[None] * count][:count], order)
