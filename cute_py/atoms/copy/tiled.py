"""A copy atom repeated over threads, and each thread's part of the source and the destination."""

from __future__ import annotations

from dataclasses import dataclass

from cute_py.atoms.copy.atom import CopyAtom
from cute_py.atoms.mma.tiled import TiledMMA
from cute_py.display import Drawn
from cute_py.errors import LayoutError
from cute_py.layout import (
    Int,
    IntTuple,
    Layout,
    coalesce,
    composition,
    cosize,
    group_modes,
    logical_divide,
    make_layout,
    make_layout_tv,
    product_each,
    rank,
    right_inverse,
    select,
    size,
    zipped_divide,
)
from cute_py.tensor import Tensor, keep_modes, require_tensor


@dataclass(frozen=True, repr=False)
class TiledCopy(Drawn):
    """Atoms that together copy one tile. `size` of it is its number of threads.

    >>> from cute_py import make_identity_tensor
    >>> from cute_py.atoms import vector_copy
    >>> tiled: TiledCopy = make_tiled_copy(vector_copy("f64"), Layout((4, 8)), Layout((1, 2)))
    >>> list(tiled.get_slice(5).partition_S(make_identity_tensor((4, 16))))
    [(1, 2), (1, 3)]
    """

    atom: CopyAtom
    layout_tv: Layout
    """(thread, value) -> column-major index into the tile."""
    tiler: tuple[int, ...]
    _fragment_tile: tuple[int, ...] | None = None
    """If it was made for an MMA, the part of a thread's fragment that one tile holds."""

    def __post_init__(self) -> None:
        if not isinstance(self.atom, CopyAtom):
            raise LayoutError(f"a tiled copy needs a copy atom, not {self.atom!r}")
        threads, values = product_each(self.layout_tv.shape)
        if threads % size(self.atom.thr_id) or values % self.atom.values:
            raise LayoutError(
                f"{self.atom} takes {size(self.atom.thr_id)} threads with {self.atom.values} "
                f"values each, which does not divide {threads} threads with {values} values each",
                "Use a narrower atom or more values; for an MMA, a larger `permutation`.",
            )

    @property
    def layout(self) -> Layout:
        """The layout of its threads."""
        return Layout(size(self.layout_tv, 0))

    def get_slice(self, thread: Int) -> ThreadCopy:
        """Return the slice with which `thread` partitions the source and the destination."""
        return ThreadCopy(self, thread)

    def retile(self, fragment: Tensor) -> Tensor:
        """View an MMA's fragment (MMA, MMA_M, MMA_K or MMA_N) as this copy's (CPY, CPY_M, ...)."""
        if self._fragment_tile is None:
            raise LayoutError("only a copy made by make_tiled_copy_A, _B or _C can retile")
        if rank(require_tensor(fragment, "a fragment")) < 3:
            raise LayoutError(f"a fragment has the modes (MMA, MMA_M, MMA_N), unlike {fragment}")
        tiles = zipped_divide(fragment, self._fragment_tile)
        tiles = logical_divide(tiles, (self.atom.values,))[None, keep_modes(tiles.shape[1])]
        if size(tiles, 1) == 1:
            return tiles[None, 0, ...]
        # The tile is narrower than the atom, whose further columns join the repeats along N.
        return group_modes(select(tiles, (0, 2, 1, *range(3, rank(tiles)))), 2, 4)

    def __repr__(self) -> str:
        return f"TiledCopy({self.atom.name}, tile={self.tiler}, layout_tv={self.layout_tv})"


def operand_layout(copy: TiledCopy, atom_layout: Layout) -> Layout:
    """Return (thread, (value of an atom, atom)) -> index, for the atom's `src` or `dst`."""
    atoms = zipped_divide(copy.layout_tv, product_each(copy.atom.layout_ref.shape))
    to_ref = composition(right_inverse(copy.atom.layout_ref), atom_layout)
    (lane, value), (threads, repeats) = composition(atoms, (to_ref, None))
    layout = make_layout(make_layout(lane, threads), make_layout(value, repeats))
    return coalesce(layout, (1, (1, 1)))


@dataclass(frozen=True, eq=False)
class ThreadCopy:
    """One thread of a `TiledCopy`."""

    copy: TiledCopy
    thread: Int

    def partition_S(self, source: Tensor) -> Tensor:
        """Return this thread's view (CPY, CPY_M, CPY_N, ...) of the source."""
        return self._partition(source, self.copy.atom.layout_src)

    def partition_D(self, destination: Tensor) -> Tensor:
        """Return this thread's view (CPY, CPY_M, CPY_N, ...) of the destination."""
        return self._partition(destination, self.copy.atom.layout_dst)

    def retile(self, fragment: Tensor) -> Tensor:
        """View an MMA's fragment in the order of this copy."""
        return self.copy.retile(fragment)

    def _partition(self, tensor: Tensor, atom_layout: Layout) -> Tensor:
        tiles = zipped_divide(require_tensor(tensor, "what is partitioned"), self.copy.tiler)
        owned = composition(tiles, (operand_layout(self.copy, atom_layout), None))
        return owned[(self.thread, None), keep_modes(owned.shape[1])]


def make_tiled_copy(
    atom: CopyAtom, thr_layout: Layout | IntTuple, val_layout: Layout | IntTuple = 1
) -> TiledCopy:
    """Give each thread of `thr_layout` a block of elements, in the order of `val_layout`.

    >>> from cute_py.atoms import vector_copy
    >>> make_tiled_copy(vector_copy("f16"), Layout((16, 8), (8, 1)), Layout((1, 8))).tiler
    (16, 64)
    """
    tiler, layout_tv = make_layout_tv(thr_layout, val_layout)
    return TiledCopy(atom, layout_tv, tiler)


def make_tiled_copy_A(atom: CopyAtom, mma: TiledMMA) -> TiledCopy:
    """Return the copy in which each thread owns the elements of A that it has in `mma`.

    >>> from cute_py import atoms, make_tiled_mma
    >>> mma = make_tiled_mma(atoms.mma_sync("f16"))
    >>> load = atoms.ldmatrix("f16", count=2)
    >>> make_tiled_copy_A(load, mma).tiler, make_tiled_copy_B(load, mma).tiler
    ((16, 16), (8, 16))
    """
    return _for_mma(atom, mma, "A")


def make_tiled_copy_B(atom: CopyAtom, mma: TiledMMA) -> TiledCopy:
    """Like `make_tiled_copy_A`, for the elements of B."""
    return _for_mma(atom, mma, "B")


def make_tiled_copy_C(atom: CopyAtom, mma: TiledMMA, columns: int | None = None) -> TiledCopy:
    """Return the copy in which each thread owns the elements of C that it has in `mma`.

    With `columns`, its tile is only that wide, so that an epilogue can store C in subtiles.

    >>> from cute_py import atoms, make_tiled_mma
    >>> mma = make_tiled_mma(atoms.warpgroup_mma("f16", 256))
    >>> make_tiled_copy_C(atoms.stmatrix("f16"), mma, columns=64).tiler
    (64, 64)
    """
    whole = _for_mma(atom, mma, "C")
    rows, width = whole.tiler
    if columns is None or columns == width:
        return whole
    threads, values = whole.layout_tv
    divisors = [n for n in range(1, width) if width % n == 0]
    if columns in divisors and size(values, 1) == 1:
        columns = int(columns)
        count = size(values) * columns // width
        piece = make_layout(threads, composition(values, count))
        if cosize(piece) == rows * columns:
            return TiledCopy(atom, piece, (rows, columns), (count, 1, 1))
    raise LayoutError(f"the accumulator of {mma} cannot be cut into pieces of {columns!r} columns")


def _for_mma(atom: CopyAtom, mma: TiledMMA, operand: str) -> TiledCopy:
    if not isinstance(mma, TiledMMA):
        raise LayoutError(f"make_tiled_copy_{operand} needs a TiledMMA, not {mma!r}")
    layout_tv = mma.layout_tv(operand)
    fragment_tile = (size(layout_tv, 1, 0), *product_each(layout_tv.shape[1][1]))
    return TiledCopy(atom, layout_tv, mma.tile(operand), fragment_tile)
