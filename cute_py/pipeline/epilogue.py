"""The ways in which a warpgroup's results reach global memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES, WARPGROUP_SIZE
from cute_py.pipeline.checks import check_coordinate, check_matrices, check_mma
from cute_py.pipeline.operands import vector_major
from cute_py.pipeline.tiling import Tiling

_WIDEST_PIECE = 64
_MOST_SUMS_WITH_ROOM = 128  # a thread then has the registers for half as many again

Place = tuple[Any, Any, Any]
"""A part's row and column among those of C, and its batch."""


def own_elements(whole: cute.Tensor, mma: cute.TiledMMA, part: Any, place: Place) -> cute.Tensor:
    """Return this thread's view (MMA, MMA_M, MMA_N) of one part of a tensor (M, N, batch)."""
    thread = mma.get_slice(cute.thread_idx().x % cute.size(mma))
    return thread.partition_C(cute.local_tile(whole, part, place))


def _check_part(results: cute.Tensor, place: Place, dtype: cute.DType) -> None:
    check_coordinate(place, "place", "row", "column", "batch")
    if results.dtype is not dtype:
        raise cute.TraceError(
            f"this store writes {dtype}, but the results are {results.dtype}",
            "Convert them with `.to(store.dtype)`.",
        )


@dataclass(frozen=True, eq=False)
class DirectStore:
    """Each thread stores its own elements. It works for any type and strides. See `Mainloop`."""

    _c: cute.Tensor
    _mma: cute.TiledMMA
    _part: tuple[int, int]
    shared_bytes = 0
    chores = ()

    @classmethod
    def of(cls, c: cute.Tensor, mma: cute.TiledMMA, tiling: Tiling) -> DirectStore:
        """Return the store into `c` (M, N, batch)."""
        check_mma(mma, tiling)
        check_matrices(c, "c", "M, N")
        return cls(c, mma, tiling.part)

    @property
    def dtype(self) -> cute.DType:
        """The type of the results."""
        return self._c.dtype

    def start(self, consumer: Any) -> DirectStore:
        """Return the writer of a warpgroup, given its number among those that multiply."""
        return self

    @cute.jit
    def write(self, results: cute.Tensor, place: Place) -> None:
        """Store what lies inside C of a part."""
        _check_part(results, place, self.dtype)
        rows, columns, _ = cute.product_each(self._c.shape)
        if place[0] * self._part[0] < rows and place[1] * self._part[1] < columns:
            self.write_unchecked(results, place)

    def write_unchecked(self, results: cute.Tensor, place: Place) -> None:
        """Like `write` with no test, for a part that starts inside C."""
        _check_part(results, place, self.dtype)
        cute.copy(results, own_elements(self._c, self._mma, self._part, place))

    def finish(self) -> None:
        """Nothing is left in flight."""


@dataclass(frozen=True, eq=False)
class TmaStore:
    """Pieces go through shared buffers in turn, and TMA writes them. See `Mainloop`."""

    _tma: Any
    _r2s: cute.TiledCopy
    _mma: cute.TiledMMA
    _tiling: Tiling
    _defers: bool
    """Whether a part waits in registers, and leaves a piece at a time during the next one."""

    @staticmethod
    def can_write(c: cute.Tensor, tiling: Tiling) -> bool:
        """Return whether `c` has aligned 16-bit rows that end on 16 bytes, where TMA clips."""
        check_matrices(c, "c", "M, N")
        fits = c.dtype.bits == 16 and tiling.part[1] % 16 == 0 and vector_major(c) is cute.RowMajor
        return fits and c.shape[1] * c.dtype.bytes % VECTOR_BYTES == 0

    @classmethod
    def of(cls, c: cute.Tensor, mma: cute.TiledMMA, tiling: Tiling, steps: Any = 0) -> TmaStore:
        """Return the store for a main loop with at least `steps` stages in each tile."""
        check_mma(mma, tiling)
        if not cls.can_write(c, tiling):
            raise cute.LayoutError(
                f"TmaStore cannot write parts of {tiling.part} to the {c.dtype} tensor "
                f"{cute.static(c.layout)}",
                "It needs a 16-bit type, contiguous rows that start and end on 16 bytes, and a "
                "multiple of 16 columns in a part. Use DirectStore where `can_write` is False.",
            )
        columns = math.gcd(tiling.part[1], _WIDEST_PIECE)
        r2s = cute.make_tiled_copy_C(cute.atoms.stmatrix(c.dtype), mma, columns=columns)
        layout = cute.make_smem_layout(r2s.tiler, c.dtype)
        tma = cute.make_tma_copy(c, layout, evict=tiling.evict[2])
        outputs, promotes = cute.size(tiling.part), mma.atom.dtype_a.bits == 8
        has_room = outputs <= _MOST_SUMS_WITH_ROOM * WARPGROUP_SIZE and tiling.consumers <= 2
        defers = has_room and not promotes and steps >= outputs // cute.size(r2s.tiler)
        return cls(tma, r2s, mma, tiling, bool(defers))

    @property
    def dtype(self) -> cute.DType:
        """The type of the results."""
        return self._r2s.atom.dtype

    @property
    def _pieces(self) -> int:
        """How many make up a part."""
        return cute.size(self._tiling.part) // cute.size(self._r2s.tiler)

    @property
    def _buffers(self) -> int:
        """How many pieces of a warpgroup can be on their way. Each part starts at the first."""
        return 1 if self._pieces % 2 else 2

    @property
    def shared_bytes(self) -> int:
        """What the block needs."""
        return self._buffers * self._tiling.consumers * self._tma.tile_bytes

    def start(self, consumer: Any) -> _TmaWriter:
        """Return the writer of a warpgroup, given its number among those that multiply."""
        return _TmaWriter(self, consumer)


Store = DirectStore | TmaStore


def best_store(c: cute.Tensor, mma: cute.TiledMMA, tiling: Tiling, steps: Any = 0) -> Store:
    """Return a `TmaStore` if one can write `c`."""
    if TmaStore.can_write(c, tiling):
        return TmaStore.of(c, mma, tiling, steps)
    return DirectStore.of(c, mma, tiling)


class _TmaWriter:
    def __init__(self, store: TmaStore, consumer: Any) -> None:
        dtype, shape = store._r2s.atom.dtype, (store._buffers, store._tiling.consumers)
        layout = cute.make_smem_layout((*store._r2s.tiler, *shape), dtype)
        try:
            sC = cute.make_smem_tensor(layout, dtype)
        except cute.TraceError as error:
            advice = "Pass `store.shared_bytes` to `Mainloop.of` as `reserved`, or fewer stages."
            raise cute.TraceError(error.problem, advice) from None
        self._store, self._sC = store, sC[..., consumer]
        self.chores: list[Callable[[], None]] = []
        self._is_unfinished = self._chores_are_traced = False
        self._refusal = cute.TraceError(  # made now, to name the line that started the writer
            "this writer is not finished, so its last part may be lost",
            "Call `writer.finish()` after the last `write`.",
        )
        cute.at_kernel_end(self._check_finished)
        if store._defers:
            self._held = cute.make_rmem_tensor(
                store._mma.partition_shape_C(store._tiling.part), dtype
            )
            self._held.fill(0)  # Outside a loop, the first chores would read unwritten registers.
            self._place = [cute.Var(0) for _ in range(3)]
            self._is_due = cute.Var(False)
            self.chores = [functools.partial(self._send_held, i) for i in range(store._pieces)]

    def write(self, results: cute.Tensor, place: Place) -> None:
        """Start storing a part."""
        for chore in self.chores:  # These do nothing if `multiply` has done them.
            chore()
        self.write_unchecked(results, place)

    def write_unchecked(self, results: cute.Tensor, place: Place) -> None:
        """Like `write` with no test, when `multiply` has done the chores since the last part."""
        _check_part(results, place, self._store.dtype)
        if self.chores and not self._chores_are_traced:
            raise cute.TraceError(
                "this writer may still hold its last part, which would be lost",
                "Pass `writer.chores` to the `multiply` before this, or call `write`.",
            )
        self._chores_are_traced = False
        self._is_unfinished = True
        if not self._store._defers:
            for piece in range(self._store._pieces):
                self._send(results, place, piece)
            return
        self._held.store(results)
        self._is_due.value = True
        for variable, value in zip(self._place, place, strict=True):
            variable.value = value

    @cute.jit
    def _send_held(self, piece: int) -> None:
        if self._is_due.value:
            self._send(self._held, tuple(x.value for x in self._place), piece)
        if piece == self._store._pieces - 1:
            self._is_due.value, self._chores_are_traced = False, True

    def finish(self) -> None:
        """Store what is held. Wait until the buffers are read: they end with the block."""
        self._is_unfinished = False
        self._drain()

    def _check_finished(self) -> None:
        if self._is_unfinished:
            raise self._refusal

    @cute.jit
    def _drain(self) -> None:
        for chore in self.chores:
            chore()
        if cute.elect_one():
            cute.tma_store_wait(read=True)

    @cute.jit
    def _send(self, results: cute.Tensor, place: Any, piece: int) -> None:
        store, r2s = self._store, self._store._r2s
        gC = cute.local_tile(store._tma.tensor, store._tiling.part, place)
        gC = cute.local_tile(gC, r2s.tiler, (None, None))  # (M, N, m, n)
        where = cute.idx2crd(piece, gC.shape[2:])
        buffer = self._sC[..., piece % store._buffers]
        if cute.elect_one():
            cute.tma_store_wait(pending=store._buffers - 1, read=True)
        cute.sync_warpgroup()
        mine = r2s.get_slice(cute.thread_idx().x % WARPGROUP_SIZE).partition_D(buffer)
        cute.copy(r2s, r2s.retile(results)[None, *where], mine)
        cute.fence_proxy_async()
        cute.sync_warpgroup()
        if cute.elect_one():
            cute.copy(store._tma, buffer, gC[..., *where])
            cute.tma_store_commit()
