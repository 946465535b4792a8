"""Fragments: which elements of a tile of the result each thread holds, for epilogues."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import cute_py as cute
from cute_py.hardware import WARP_SIZE
from cute_py.layout import Major
from cute_py.pipeline.tiling import Place

_LANE_BITS = WARP_SIZE.bit_length() - 1


class Leaf(NamedTuple):
    """`extent` threads or values, whose elements are `step` apart along `side` 0 or 1 of a tile."""

    extent: int
    side: int
    step: int


# The lanes, and then the first values, of the 8 × 8 matrices that `ldmatrix` and `stmatrix` move.
_MATRIX = tuple(Leaf(2, *x) for x in ((1, 2), (1, 4), (0, 1), (0, 2), (0, 4), (1, 1)))


@dataclass(frozen=True)
class FragmentLayout:
    """A thread-value layout over a `tile` (rows, columns), each of whose leaves has one side.

    So it can tell which values and lanes share a row. The first five `threads` are a lane's bits.
    If they and the `values` do not span the tile, a thread covers it in several passes.

    >>> mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 24))
    >>> layout = FragmentLayout.of_accumulator(mma, (128, 24))
    >>> layout.shape, layout.paired(1).halved(1).tile
    ((2, 2, 3, 2), (128, 12))
    """

    tile: tuple[int, int]
    threads: tuple[Leaf, ...]
    values: tuple[Leaf, ...]

    @classmethod
    def of_accumulator(cls, mma: cute.TiledMMA, tile: tuple[int, int]) -> FragmentLayout:
        """Return the layout of an accumulator (MMA, MMA_M, MMA_N) of one warp or warpgroup."""
        m, n = mma.tile("C")
        threads, values = (
            [
                Leaf(x.shape, 0, x.stride) if x.stride < m else Leaf(x.shape, 1, x.stride // m)
                for x in cute.flatten(mode)
            ]
            for mode in mma.layout_tv("C")
        )
        return cls._of(tile, threads, [*values, Leaf(tile[0] // m, 0, m), Leaf(tile[1] // n, 1, n)])

    @classmethod
    def of_vectors(
        cls, tile: tuple[int, int], threads: int, side: int, width: int, lines: int = 1
    ) -> FragmentLayout:
        """Return the layout in which neighbouring threads hold vectors of `width` along `side`.

        In a pass, a thread has its share of so many `lines`.
        """
        across = math.gcd(tile[side] // width, WARP_SIZE)
        down = threads // across
        run = width * across
        return cls._of(
            tile,
            [Leaf(across, side, width), Leaf(down, 1 - side, 1)],
            [Leaf(width, side, 1), Leaf(tile[side] // run, side, run), Leaf(lines, 1 - side, down)],
        )

    @classmethod
    def _of(
        cls, tile: tuple[int, int], threads: Iterable[Leaf], values: Iterable[Leaf]
    ) -> FragmentLayout:
        split: list[Leaf] = []
        for extent, side, step in threads:
            while len(split) < _LANE_BITS and extent > 1:
                split.append(Leaf(2, side, step))
                extent //= 2
                step *= 2
            split += [Leaf(extent, side, step)] if extent > 1 else []
        kept = [x for x in values if x.extent > 1]
        return cls(tile, tuple(split), tuple(kept) or (Leaf(1, 0, 0),))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a thread's values."""
        return tuple(x.extent for x in self.values)

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns of one pass."""
        reach = [1, 1]
        for extent, side, step in (*self.threads, *self.values):
            reach[side] += (extent - 1) * step
        return reach[0], reach[1]

    @property
    def layout_tv(self) -> cute.Layout:
        """(thread, value) -> column-major index into one pass."""
        units = 1, self.span[0]
        threads, values = (
            cute.Layout([x.extent for x in leaves], [x.step * units[x.side] for x in leaves])
            for leaves in (self.threads, self.values)
        )
        return cute.make_layout(cute.coalesce(threads), values)

    def partition(self, tile: cute.Tensor, thread: cute.Int) -> cute.Tensor:
        """Return a thread's view of a tensor that has the shape of one pass."""
        return cute.composition(tile, self.layout_tv)[thread, (None,) * len(self.values)]

    def shaped(self, registers: cute.Tensor) -> cute.Tensor:
        """Return a view of a thread's values, such as an accumulator, that has `shape`."""
        return cute.composition(registers, cute.Layout(self.shape))

    def lanes_along(self, side: int) -> list[int]:
        """Return the bits of a lane's number that change only its place along `side`."""
        return [1 << bit for bit, x in enumerate(self.threads[:_LANE_BITS]) if x.side == side]

    def paired(self, side: int) -> FragmentLayout:
        """Return the layout whose first leaf of values is two neighbours along `side`."""
        pair = Leaf(2, side, 1)
        first, *others = self.values
        rest = (Leaf(first.extent // 2, first.side, 2 * first.step), *others)
        first = first._replace(extent=2)
        threads = [first if x == pair else x for x in self.threads]
        return self._of(self.tile, threads, (pair, *rest))

    def halved(self, side: int) -> FragmentLayout:
        """Return the layout of one element for each pair of a `paired` layout."""
        threads, values = (
            [x._replace(step=x.step // 2) if x.side == side else x for x in leaves]
            for leaves in (self.threads, self.values[1:])
        )
        return self._of(_with(self.tile, side, self.tile[side] // 2), threads, values)

    def reduced(self, side: int) -> FragmentLayout:
        """Return the layout of partial results along `side`: one for each warp and pass."""
        threads = []
        warps = 1
        for index, leaf in enumerate(self.threads):
            is_warp = index >= _LANE_BITS
            threads.append(leaf._replace(step=warps * is_warp) if leaf.side == side else leaf)
            warps *= leaf.extent if is_warp and leaf.side == side else 1
        passes = -(-self.tile[side] // self.span[side])
        values = [x for x in self.values if x.side != side]
        return self._of(_with(self.tile, side, warps * passes), threads, values)

    def subtiles(self, shape: tuple[int, int]) -> Iterator[Subtile]:
        """Yield the tile in parts of `shape`, rows first. The last along a side may be smaller."""
        for column in range(0, self.tile[1], shape[1]):
            for row in range(0, self.tile[0], shape[0]):
                yield self._subtile((row, column), shape)

    def _subtile(self, corner: tuple[int, int], shape: tuple[int, int]) -> Subtile:
        tile = min(shape[0], self.tile[0] - corner[0]), min(shape[1], self.tile[1] - corner[1])
        values = list(self.values)
        ranges = [slice(None)] * len(values)
        for side in (0, 1):
            if tile[side] < self.tile[side]:
                step, outermost = max((x.step, i) for i, x in enumerate(values) if x.side == side)
                values[outermost] = Leaf(tile[side] // step, side, step)
                ranges[outermost] = slice(corner[side] // step, (corner[side] + tile[side]) // step)
        return Subtile(corner, self._of(tile, self.threads, values), tuple(ranges))

    def shared_writer(
        self, buffers: cute.Tensor, major: Major, thread: cute.Int
    ) -> Callable[[cute.Tensor, int], None]:
        """Return `write(values, index)` for shared `buffers` (M, N, index), mostly `stmatrix`."""
        r2s = self._matrix_copy(cute.atoms.stmatrix, buffers.dtype, major)
        if r2s is None:
            return lambda values, index: cute.copy(
                self.shaped(values), self.partition(buffers[..., index], thread)
            )
        target = r2s.get_slice(thread).partition_D(buffers)
        return lambda values, index: cute.copy(
            r2s, cute.group_modes(values, 0, cute.rank(values)), target[..., index]
        )

    def from_shared(self, tile: cute.Tensor, major: Major, thread: cute.Int) -> cute.Tensor:
        """Return a thread's values of a shared tile, read with `ldmatrix` if that can."""
        s2r = self._matrix_copy(cute.atoms.ldmatrix, tile.dtype, major)
        if s2r is None:
            return self.partition(tile, thread).load()
        values = cute.make_rmem_tensor(cute.size(self.shape), tile.dtype)
        cute.copy(s2r, s2r.get_slice(thread).partition_S(tile), values)
        return self.shaped(values)

    def _matrix_copy(
        self, make_atom: Callable[..., cute.atoms.CopyAtom], dtype: cute.DType, major: Major
    ) -> cute.TiledCopy | None:
        if dtype.bits != 16 or (*self.threads[:_LANE_BITS], self.values[0]) != _MATRIX:
            return None
        count = math.gcd(cute.size(self.shape[1:3]), 4)
        atom = make_atom(dtype, count, transpose=major is cute.ColMajor)
        return cute.TiledCopy(atom, self.layout_tv, self.span)


class Subtile(NamedTuple):
    """A part of a tile: where it starts, its own layout, and its ranges of a thread's values."""

    corner: tuple[int, int]
    layout: FragmentLayout
    ranges: tuple[slice, ...]

    def of(self, values: cute.Tensor) -> cute.Tensor:
        """Return its share of a thread's values, which have extent 1 where they are broadcast."""
        extents = cute.product_each(values.shape)
        share = values[
            *(x if n > 1 else slice(None) for x, n in zip(self.ranges, extents, strict=True))
        ]
        kept = [
            n
            for n, x in zip(cute.product_each(share.shape), self.ranges, strict=True)
            if not _is_one_index(x)
        ]
        return cute.composition(share, cute.Layout(tuple(kept) or (1,)))


def _is_one_index(part: slice) -> bool:
    return part.stop is not None and bool(part.stop - part.start == 1)


def _with(pair: tuple[int, int], side: int, value: int) -> tuple[int, int]:
    return (pair[0], value) if side else (value, pair[1])


@dataclass(frozen=True, eq=False)
class Fragment:
    """Where a `thread`'s values lie in a result (M, N, batch): in one pass of the tile at `place`.

    See `FragmentLayout`, and `EpilogueLoader` for an example.
    """

    layout: FragmentLayout
    thread: cute.Int
    place: Place
    step: tuple[cute.Int, cute.Int] = (0, 0)
    """The pass, along rows and along columns."""

    def partition(self, tensor: cute.Tensor) -> cute.Tensor:
        """Return the thread's view of a tensor shaped as the result, such as a bias."""
        tile = cute.local_tile(tensor, self.layout.tile, self.place)
        if self.layout.span != self.layout.tile:
            tile = cute.local_tile(tile, self.layout.span, self.step)
        return self.layout.partition(tile, self.thread)

    def starts_inside(self, shape: tuple[cute.Int, ...]) -> cute.Bool:
        """Return whether its tile has any element of a result with this shape."""
        rows, columns = self.layout.tile
        is_inside: cute.Bool = (self.place[0] * rows < shape[0]) & (
            self.place[1] * columns < shape[1]
        )
        return is_inside

    def with_layout(self, layout: FragmentLayout) -> Fragment:
        """Return the fragment at the same place of a result that is tiled by `layout`."""
        return replace(self, layout=layout)

    def pair_up(self, values: cute.Tensor, side: int) -> cute.Tensor:
        """Return the values in the layout `paired(side)`, trading with another lane if need be."""
        paired = self.layout.paired(side)
        values = paired.shaped(values)
        if paired.threads == self.layout.threads:
            return values
        lane = 1 << self.layout.threads.index(paired.values[0])
        is_odd = self.thread & lane != 0
        first, second = (values[i : i + 1] for i in range(2))
        received = cute.warp_shuffle(cute.math.where(is_odd, first, second), xor=lane)
        result = cute.make_fragment_like(values)
        result[0:1].store(cute.math.where(is_odd, received, first))
        result[1:2].store(cute.math.where(is_odd, second, received))
        return result
