"""Which thread holds which element of a tile.

Extents are rounded up to powers of two. A layout is then a linear layout over GF(2), in which the
basis of each bit of a thread's number, and of a register's, is a single bit of a coordinate.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import cute_py as cute
from cute_py.analysis import bases_of, ceil_log2, is_power_of_two, strided_mode
from cute_py.hardware import WARP_SIZE

Shape = tuple[int, ...]
Bit = tuple[int, int]
"""An axis, and the position of a bit in its coordinate."""
Axes = tuple[int | None, ...]
"""For each axis of one tile, the axis of another along which it lies. None is for an extent 1."""
BasisMap = dict[Bit, Bit]
"""For bits of one tile, the bits of another that they stand for."""

LANE_BITS = ceil_log2(WARP_SIZE)


def padded(shape: Shape) -> Shape:
    """Return the extents rounded up to powers of two."""
    return tuple(1 << ceil_log2(extent) for extent in shape)


def bits_of(shape: Shape) -> list[Bit]:
    """Return all bits of a coordinate, in the order of a column-major index."""
    return [(axis, i) for axis, extent in enumerate(shape) for i in range(ceil_log2(extent))]


def basis_map(shape: Shape, axes: Axes) -> BasisMap:
    """Return the names in a tile of `shape` for the bits of one along whose `axes` it lies."""
    return {(along, i): (own, i) for own, i in bits_of(shape) if (along := axes[own]) is not None}


def rearranged(registers: cute.Tensor, have: Sequence[object], want: Sequence[Bit]) -> cute.Tensor:
    """Return a view of registers in another order of bits, repeating along those they lack."""
    if tuple(have) == tuple(want):
        return registers
    index = strided_mode([1 << have.index(bit) if bit in have else 0 for bit in want])
    return flat(cute.composition(registers, index))


def flat(tensor: cute.Tensor) -> cute.Tensor:
    """Return a view with one mode."""
    return cute.composition(tensor, cute.make_layout(cute.Layout(cute.size(tensor))))


def grouped(registers: cute.Tensor, *counts: int) -> cute.Tensor:
    """Return a view whose modes have these extents, and a last one that has the rest."""
    rest = cute.size(registers) // math.prod(counts)
    return cute.composition(registers, cute.Layout((*counts, rest)))


@dataclass(frozen=True)
class BitLayout:
    """How the threads of a block share a tile. Users see it as a `TileLayout`."""

    shape: Shape
    threads: tuple[Bit | None, ...]
    """With None where threads hold copies of the same elements."""
    values: tuple[Bit, ...]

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

    def masked(self, registers: cute.Tensor, axes: Iterable[int], fill: cute.Scalar) -> cute.Tensor:
        """Return `registers` with `fill` where they lie past the tile's end along `axes`."""
        for axis in axes:
            if not is_power_of_two(self.shape[axis]):
                inside = self.coordinates(axis) < self.shape[axis]
                registers = cute.math.where(inside, registers, registers.dtype(fill))
        return registers

    def is_owner(self) -> cute.Bool | None:
        """Return whether this thread is the first of those that hold the same elements."""
        copies = sum(1 << i for i, bit in enumerate(self.threads) if bit is None)
        return cute.thread_idx().x & copies == 0 if copies else None

    def projected(self, shape: Shape, axes: Axes) -> BitLayout:
        """Return the layout in which a thread holds what lies along its elements of this tile."""
        return self.renamed(shape, basis_map(shape, axes))

    def renamed(self, shape: Shape, names: BasisMap) -> BitLayout:
        """Return the layout of another tile. Bits that have no name in it are dropped."""
        threads = (bit and names.get(bit) for bit in self.threads)
        return fitted(shape, threads, map(names.get, self.values))

    def with_register_bits(self, bits: Collection[Bit]) -> BitLayout:
        """Return a layout close to this one, in which `bits` only count registers."""
        rest = [bit for bit in self.threads if bit not in bits]
        if not (missing := len(self.threads) - len(rest)):
            return self
        spare = [bit for bit in self.values if bit not in bits][-missing:]
        return fitted(self.shape, [*rest, *spare, *[None] * (missing - len(spare))], self.values)

    def sorted_for(self, contiguous: int) -> BitLayout:
        """Return the same ownership, with neighbours along an axis in neighbouring registers."""
        values = sorted(self.values, key=lambda bit: (bit[0] != contiguous, bit))
        return BitLayout(self.shape, self.threads, tuple(values))

    def vector(self, axis: int, most: int) -> int:
        """Return how many neighbours along `axis` a thread holds, up to `most`."""
        width = ceil_log2(most)
        return 1 << next((i for i in range(width) if (axis, i) not in self.values), width)

    def contiguity(self, axis: int, vector: int) -> int:
        """Return how many neighbours along `axis` a warp reaches, with vectors of that length."""
        own = ceil_log2(self.vector(axis, vector))
        lanes = self.threads[:LANE_BITS]
        return 1 << next(i for i in itertools.count(own) if (axis, i) not in lanes)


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
    own = bits_of(shape)
    lanes = tuple(bit if bit in own else None for bit in threads)
    in_order = dict.fromkeys(bit for bit in (*values, *own) if bit in own)
    return BitLayout(shape, lanes, tuple(bit for bit in in_order if bit and bit not in lanes))


def coalesced(shape: Shape, axis: int, vector: int, threads: int) -> BitLayout:
    """Return a layout whose threads hold neighbouring vectors along `axis`."""
    order = sorted(bits_of(shape), key=lambda bit: (bit[0] != axis, -bit[0], bit[1]))
    count = ceil_log2(threads)
    width = max(min(ceil_log2(vector), ceil_log2(shape[axis]), len(order) - count), 0)
    return fitted(shape, [*order[width:], *[None] * count][:count], order)
