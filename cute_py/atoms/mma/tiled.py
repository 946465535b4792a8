"""An MMA atom repeated over threads, and each thread's part of the matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from cute_py.atoms.mma.atom import MmaAtom
from cute_py.display import Drawn
from cute_py.errors import LayoutError
from cute_py.layout import (
    Int,
    IntTuple,
    Layout,
    Tiler,
    as_tiler,
    coalesce,
    composition,
    is_static,
    logical_divide,
    make_layout,
    rank,
    right_inverse,
    size,
    tiled_product,
    zipped_divide,
)
from cute_py.tensor import (
    Tensor,
    guarded_by_thread,
    is_bijective,
    keep_modes,
    require_tensor,
    thread_coord,
)

_Matrix = TypeVar("_Matrix", Layout, Tensor)
_Mode = TypeVar("_Mode", bound=int | Layout)

_AXES = {"A": (0, 2), "B": (1, 2), "C": (0, 1), "E": (0, 2)}  # which of M, N and K each matrix has
_SPARSE_SHRINK = {"A": 2, "E": 8}  # an atom's K over its columns; those of E serve two atoms


@dataclass(frozen=True, repr=False)
class TiledMMA(Drawn):
    """An MMA atom tiled over threads. `size` of it is its number of threads.

    >>> from cute_py import make_identity_tensor
    >>> from cute_py.atoms import mma_sync
    >>> mma: TiledMMA = make_tiled_mma(mma_sync("f16"))
    >>> list(mma.get_slice(5).partition_C(make_identity_tensor((16, 8))))
    [(1, 2), (1, 3), (9, 2), (9, 3)]
    """

    atom: MmaAtom
    layout: Layout
    """(thread of the atom, atom along M, along N, along K) -> thread."""
    permutation: tuple[int | Layout, ...]

    @property
    def tile_mnk(self) -> tuple[int, ...]:
        """The extents that it covers at once."""
        return tuple(size(mode) for mode in self.permutation)

    def get_slice(self, thread: Int) -> ThreadMMA:
        """Return the slice with which `thread` partitions A, B and C."""
        return ThreadMMA(self, thread, thread_coord(self.layout, thread))

    def partition_shape_C(self, shape: IntTuple) -> tuple[Any, ...]:
        """Return the shape (MMA, MMA_M, MMA_N) of a thread's accumulator for a tile (M, N)."""
        values, repeats = self._split("C", Layout(shape)).shape[1]
        return (values, *repeats)

    def _split(self, operand: str, matrix: _Matrix) -> _Matrix:
        """Divide A, B or C into ((atom's thread, (atoms)), (value, (repeats, other modes...)))."""
        axes = _AXES[operand]
        if rank(matrix) < 2:
            raise LayoutError(f"matrix {operand} needs at least 2 modes, but it is {matrix}")
        permuted = logical_divide(matrix, self._stored(operand, self.permutation))
        atom_tile = tuple(map(Layout, self._stored(operand, self.atom.shape_mnk)))
        atoms = zipped_divide(permuted, atom_tile)
        owned = composition(atoms, (getattr(self.atom, f"layout_{operand.lower()}"), None))
        return zipped_divide(owned, (None, tuple(Layout(size(self.layout, i + 1)) for i in axes)))

    def layout_tv(self, operand: str) -> Layout:
        """Return (thread, value) -> column-major index into one tile of A, B or C."""
        axes = _AXES[operand]
        threads, values = self._split(operand, Layout(self.tile(operand)))
        by_axis = [
            threads[1][axes.index(i)] if i in axes else Layout(size(self.layout, i + 1), 0)
            for i in range(3)
        ]
        by_thread = composition(make_layout(threads[0], *by_axis), right_inverse(self.layout))
        return make_layout(by_thread, values)

    def tile(self, operand: str) -> tuple[int, ...]:
        """Return the shape of one tile of A, B or C."""
        return self._stored(operand, self.tile_mnk)

    def _stored(self, operand: str, mnk: tuple[_Mode, ...]) -> tuple[_Mode | int, ...]:
        """Return an operand's two modes. A sparse A and its metadata are shorter than K."""
        rows, columns = (mnk[i] for i in _AXES[operand])
        if self.atom.layout_e is None and operand == "E":
            raise LayoutError(f"{self.atom} is dense, so it has no positions to partition")
        if self.atom.layout_e is None or operand not in _SPARSE_SHRINK:
            return rows, columns
        return rows, size(columns) // _SPARSE_SHRINK[operand]

    def __repr__(self) -> str:
        return f"TiledMMA({self.atom.name}, threads={self.layout}, tile={self.tile_mnk})"


@dataclass(frozen=True, eq=False)
class ThreadMMA:
    """One thread of a `TiledMMA`."""

    mma: TiledMMA
    thread: Int
    coord: tuple[Int, ...]

    def partition_A(self, a: Tensor) -> Tensor:
        """Return this thread's view (MMA, MMA_M, MMA_K, ...) of a tensor (M, K, ...)."""
        return self._partition("A", a)

    def partition_B(self, b: Tensor) -> Tensor:
        """Return this thread's view (MMA, MMA_N, MMA_K, ...) of a tensor (N, K, ...)."""
        return self._partition("B", b)

    def partition_C(self, c: Tensor) -> Tensor:
        """Return this thread's view (MMA, MMA_M, MMA_N, ...) of a tensor (M, N, ...)."""
        return self._partition("C", c)

    def partition_E(self, e: Tensor) -> Tensor:
        """Return this thread's view (2, MMA_M, MMA_K / 2, ...) of metadata (M, K / 16, ...)."""
        return self._partition("E", e)

    def _partition(self, operand: str, matrix: Tensor) -> Tensor:
        parts = self.mma._split(operand, require_tensor(matrix, f"matrix {operand}"))
        coord = (self.coord[0], tuple(self.coord[i + 1] for i in _AXES[operand]))
        part = parts[coord, (None, keep_modes(parts.shape[1][1]))]
        return guarded_by_thread(part, self.thread, size(self.mma))


def make_tiled_mma(
    atom: MmaAtom, atom_layout: Layout | IntTuple = (1, 1, 1), permutation: Tiler = None
) -> TiledMMA:
    """Place atoms along M, N and K as `atom_layout` numbers them.

    `permutation` is a tiler over (M, N, K). A size makes the tile larger than the atoms cover, so
    that each thread repeats its atom; a layout also reorders that mode.

    >>> from cute_py.atoms import mma_sync
    >>> mma = make_tiled_mma(mma_sync("f16"), Layout((2, 2, 1)))
    >>> size(mma), mma.tile_mnk
    (128, (32, 16, 16))
    """
    if not isinstance(atom, MmaAtom):
        raise LayoutError(f"make_tiled_mma needs an MMA atom, not {atom!r}")
    modes = list(atom_layout if isinstance(atom_layout, Layout) else Layout(atom_layout))
    atoms = make_layout(*modes, *[Layout(1, 0)] * (3 - len(modes)))
    if len(modes) > 3 or not is_static(atoms) or not size(atoms) or not is_bijective(atoms):
        raise LayoutError(
            f"the atom layout {atom_layout} must number the atoms along M, N and K once each"
        )
    chosen = as_tiler(permutation or ())
    if not isinstance(chosen, tuple) or len(chosen) > 3:
        raise LayoutError(f"the permutation {permutation} must be a tuple over M, N and K")
    tile: list[Any] = []
    for i, axis in enumerate("MNK"):
        covered = atom.shape_mnk[i] * size(atoms, i)
        tile.append(covered if i >= len(chosen) or chosen[i] is None else chosen[i])
        if not is_static(tile[i]) or size(tile[i]) < 1:
            raise LayoutError(f"a tile has a static, positive extent along {axis}, not {tile[i]}")
        if size(tile[i]) % covered:
            raise LayoutError(
                f"the atoms cover {covered} along {axis}, which does not divide {tile[i]}"
            )
    permutes_k = isinstance(tile[2], Layout) and coalesce(tile[2]) != Layout(size(tile[2]))
    if atom.layout_e is not None and (size(atoms, 2) > 1 or permutes_k):
        raise LayoutError(f"the sparse {atom} cannot be placed or reordered along K")
    threads = tiled_product(atom.thr_id, atoms)
    if not is_bijective(threads):
        raise LayoutError(
            f"{size(atoms)} atoms with the threads {atom.thr_id} leave gaps between threads",
            "Place enough of them to fill whole warps.",
        )
    return TiledMMA(atom, threads, tuple(tile))
