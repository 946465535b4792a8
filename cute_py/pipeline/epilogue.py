"""Epilogues that take a warpgroup's results to global memory: directly, or by TMA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.atoms import TmaCopy
from cute_py.hardware import (
    LINE_BYTES,
    REGISTER_BITS,
    SHARED_BASE_ALIGNMENT,
    VECTOR_BYTES,
    WARPGROUP_SIZE,
    WGMMA_M,
)
from cute_py.layout import Major
from cute_py.pipeline.checks import check_matrices, check_tuple, whole_number
from cute_py.pipeline.fragments import FragmentLayout
from cute_py.pipeline.loaders import SmemLayout
from cute_py.pipeline.operands import assume_vectors, store_major
from cute_py.pipeline.tiling import WGMMA_N_UNIT, Place, Tiling, check_mma

_MAX_RANK = 5  # of a tensor map
_MOST_HELD = 192  # a thread's registers for its accumulator and for deferred results
SUBTILE_BYTES = WGMMA_M * LINE_BYTES
"""The most that a buffer of a `TmaStore` has by default. Each consumer has one or two."""


@dataclass(frozen=True, eq=False)
class _WarpgroupStore:
    """What the epilogues of wgmma share. A `place` is (row, column, batch), in warpgroup tiles."""

    _mma: cute.TiledMMA
    _tiling: Tiling
    _dtype: cute.DType
    _rank: int

    @property
    def dtype(self) -> cute.DType:
        """The type of the results."""
        return self._dtype

    def partition(self, tensor: cute.Tensor, place: Place) -> cute.Tensor:
        """Return this thread's view (MMA, MMA_M, MMA_N) of a tensor shaped as C, like a bias."""
        mine = self._mma.get_slice(cute.thread_idx().x % WARPGROUP_SIZE)
        return mine.partition_C(cute.local_tile(tensor, self._tiling.part, place))

    def _check_write(self, results: cute.Tensor, place: object) -> None:
        check_tuple(place, "place", "row", "column", *["batch"] * (self._rank - 2))
        if results.dtype is not self._dtype:
            raise cute.TraceError(
                f"this store writes {self._dtype}, but the results are {results.dtype}",
                "Convert them with `.to(store.dtype)`.",
            )


@dataclass(frozen=True, eq=False)
class DirectStore(_WarpgroupStore):
    """The epilogue in which each thread stores its own elements, of any type and strides."""

    _c: cute.Tensor
    shared_bytes = 0
    chores = ()

    @classmethod
    def of(cls, c: cute.Tensor, mma: cute.TiledMMA, tiling: Tiling) -> DirectStore:
        """Return the store into `c` (M, N, batch), which may have up to three batch modes."""
        _check_tiling(mma, tiling)
        check_matrices(c, "c", "M, N", _MAX_RANK)
        return cls(mma, tiling, c.dtype, cute.rank(c), c)

    def start(self, consumer: cute.Int) -> DirectStore:
        """Return the writer of a warpgroup, given its number among the consumers."""
        return self

    @cute.jit
    def write(self, results: cute.Tensor, place: Place) -> None:
        """Store what lies inside C of a warpgroup tile."""
        self._check_write(results, place)
        height, width = self._tiling.part
        if place[0] * height < cute.size(self._c, 0) and place[1] * width < cute.size(self._c, 1):
            self.write_unchecked(results, place)

    def write_unchecked(self, results: cute.Tensor, place: Place) -> None:
        """Like `write` with no test, for a warpgroup tile that starts inside C."""
        self._check_write(results, place)
        with cute.region("store"):
            cute.copy(results, self.partition(self._c, place))

    def finish(self) -> None:
        """Nothing is left in flight."""


@dataclass(frozen=True, eq=False)
class TmaStore(_WarpgroupStore):
    """The epilogue in which `stmatrix` puts subtiles in shared buffers, and TMA stores them."""

    layout: FragmentLayout
    """Of the results that it takes."""
    _major: Major
    _subtile: tuple[int, int]
    _tmas: tuple[TmaCopy, ...]
    """For a subtile, and for the last of a row if that is narrower."""
    _buffers: int
    _defers: bool
    _in_place: bool

    @staticmethod
    def can_write(c: cute.Tensor, tiling: Tiling, layout: FragmentLayout | None = None) -> bool:
        """Return whether `c` has rows or columns that start and end on 16 bytes, as TMA needs."""
        check_matrices(c, "c", "M, N", _MAX_RANK)
        major = store_major(c) if c.dtype.bits <= 32 and c.dtype is not cute.bool_ else None
        _, columns = layout.tile if layout else tiling.part
        unit = c.dtype.count_in(VECTOR_BYTES) if major is cute.RowMajor else WGMMA_N_UNIT
        return major is not None and columns % unit == 0

    @classmethod
    def of(
        cls,
        c: cute.Tensor,
        mma: cute.TiledMMA,
        tiling: Tiling,
        steps: cute.Int = 0,
        *,
        subtile: int | None = None,
        double_buffered: bool = True,
        in_place: bool = True,
        layout: FragmentLayout | None = None,
        room: int = 0,
    ) -> TmaStore:
        """Return the store into `c` (M, N, batch), in epilogue subtiles of `subtile` columns.

        A column-major `c` is transposed on the way, so swapping A and B costs nothing.

        `steps` is the least number of k-tiles in a mainloop. If it has one for each subtile and
        registers allow, stores are deferred: the results wait in registers, and the writer's
        `chores` send them during the next mainloop. `in_place=False` promises that no thread
        accesses the memory of `c` itself, which saves a proxy fence on global memory. `layout` is
        that of the results, if it is not the accumulator's. Each subtile has its own buffer if all
        of those fit in `room` bytes.
        """
        _check_tiling(mma, tiling)
        layout = layout or FragmentLayout.of_accumulator(mma, tiling.part)
        major = store_major(c) if cls.can_write(c, tiling, layout) else None
        if major is None:
            raise cute.LayoutError(
                f"TmaStore cannot write parts of {layout.tile} to the {c.dtype} tensor "
                f"{cute.static(c.layout)}",
                "It needs a type of up to 32 bits, and contiguous rows or columns that start and "
                "end on 16 bytes, also in a part. Use DirectStore where `can_write` is False.",
            )
        c = assume_vectors(c, int(major is cute.RowMajor), whole=True)
        rows, width = layout.tile
        rows //= tiling.part[0] // WGMMA_M
        columns = _subtile_columns(width, c.dtype, subtile)
        tmas = tuple(
            cute.make_tma_copy(c, _buffer_layout((rows, x), c.dtype, major), evict=tiling.evict[2])
            for x in (columns, width % columns)
            if x
        )
        subtiles = cute.size(cute.ceil_div(layout.tile, (rows, columns)))
        buffers = 2 if double_buffered and subtiles > 1 else 1
        if subtiles * tiling.consumers * tmas[0].tile_bytes <= room:
            buffers = subtiles
        bits = cute.size(tiling.part) * REGISTER_BITS + cute.size(layout.tile) * c.dtype.bits
        has_registers = bits <= _MOST_HELD * REGISTER_BITS * WARPGROUP_SIZE
        can_defer = has_registers and tiling.consumers <= 2 and mma.atom.dtype_a.bits > 8
        defers = can_defer and bool(steps >= subtiles)
        options = layout, major, (rows, columns), tmas, buffers, defers, in_place
        return cls(mma, tiling, c.dtype, cute.rank(c), *options)

    @property
    def shared_bytes(self) -> int:
        """What the block needs."""
        return self._buffers * self._tiling.consumers * self._tmas[0].tile_bytes

    def start(self, consumer: cute.Int, memory: cute.Tensor | None = None) -> _TmaWriter:
        """Return the writer of a warpgroup, given its number among the consumers.

        Its buffers lie in the bytes `memory`, if given, such as those of a drained `Ring`.
        """
        if memory is None:
            memory = self._allocate()
        elif cute.size(memory) < self.shared_bytes:
            raise cute.TraceError(
                f"this store needs {self.shared_bytes} bytes, but `memory` has {cute.size(memory)}",
                "Pass `store.shared_bytes` to the mainloop's `start`.",
            )
        return _TmaWriter(self, consumer, cute.recast(memory, self.dtype))

    def _allocate(self) -> cute.Tensor:
        try:
            size = self.dtype.count_in(self.shared_bytes)
            sC = cute.make_smem_tensor(size, self.dtype, alignment=SHARED_BASE_ALIGNMENT)
        except cute.TraceError as error:
            advice = "Pass `store.shared_bytes` to `Mainloop.of` as `reserved`, or fewer stages."
            raise cute.TraceError(error.problem, advice) from None
        return sC


def _check_tiling(mma: cute.TiledMMA, tiling: Tiling) -> None:
    check_mma(mma, tiling)
    if tiling.cluster_shape[2] > 1:
        raise cute.LayoutError(
            f"the cluster {tiling.cluster} splits K, so each block has only partial sums",
            "Store them with a `ClusterStore`.",
        )


def _subtile_columns(width: int, dtype: cute.DType, asked: int | None) -> int:
    if asked is None:
        return min(width, dtype.count_in(LINE_BYTES))
    unit = max(WGMMA_N_UNIT, dtype.count_in(VECTOR_BYTES))
    if width % whole_number(asked, "subtile") or asked % unit:
        raise cute.LayoutError(
            f"`subtile` is a multiple of {unit} that divides a part's {width} columns, not {asked}"
        )
    return asked


def _buffer_layout(shape: tuple[int, int], dtype: cute.DType, major: Major) -> SmemLayout:
    """Narrow swizzles would take many small boxes, and an odd pitch spreads rows over the banks."""
    row_bytes = dtype.bytes_of(shape[1])
    if major is cute.RowMajor and row_bytes < LINE_BYTES and row_bytes.bit_count() > 1:
        return cute.Layout(shape, major)
    return cute.make_smem_layout(shape, dtype, major)


def best_store(
    c: cute.Tensor, mma: cute.TiledMMA, tiling: Tiling, steps: cute.Int = 0, **options: Any
) -> TmaStore | DirectStore:
    """Return `TmaStore.of` these if it can write `c`, and else a `DirectStore`. See `Mainloop`."""
    if TmaStore.can_write(c, tiling):
        return TmaStore.of(c, mma, tiling, steps, **options)
    return DirectStore.of(c, mma, tiling)


class _TmaWriter:
    def __init__(self, store: TmaStore, consumer: cute.Int, sC: cute.Tensor) -> None:
        self._store = store
        self._sCs = [  # (M, N, buffer)
            cute.make_tensor(sC, self._with_buffers(store, tma))[..., consumer]
            for tma in store._tmas
        ]
        self._subtiles = list(store.layout.subtiles(store._subtile))
        thread = cute.thread_idx().x % WARPGROUP_SIZE
        layouts = {x.layout: None for x in self._subtiles}  # one for each TMA copy
        self._r2s = [
            layout.shared_writer(sC, store._major, thread)
            for layout, sC in zip(layouts, self._sCs, strict=True)
        ]
        self._gCs = [cute.local_tile(x.tensor, store.layout.tile, ()) for x in store._tmas]
        self.chores: list[Callable[[], None]] = []
        self._is_unfinished = self._chores_are_traced = False
        self._line = cute.source_line()
        cute.at_kernel_end(self._check_finished)
        if store._defers:
            self._deferred = cute.make_rmem_tensor(store.layout.shape, store.dtype)
            self._deferred.fill(0)  # Outside a loop, the first chores would read it unwritten.
            self._place = [cute.Var(0) for _ in range(store._rank)]
            self._is_due = cute.Var(False)
            for index in range(len(self._subtiles)):
                self.chores.append(functools.partial(self._send_deferred, index))

    @staticmethod
    def _with_buffers(store: TmaStore, tma: TmaCopy) -> SmemLayout:
        """Return (M, N, buffer, consumer). A narrower subtile lies in the same buffers."""
        size = cute.size(store._subtile)
        layout = cute.append(tma.smem_layout, cute.Layout(store._buffers, size))
        return cute.append(layout, cute.Layout(store._tiling.consumers, store._buffers * size))

    def write(self, results: cute.Tensor, place: Place) -> None:
        """Start storing a warpgroup tile."""
        for chore in self.chores:  # These do nothing if the mainloop has run them.
            chore()
        self.write_unchecked(results, place)

    def write_unchecked(self, results: cute.Tensor, place: Place) -> None:
        """Like `write` with no test, when a mainloop has run the chores since the last write."""
        self._store._check_write(results, place)
        if self.chores and not self._chores_are_traced:
            raise cute.TraceError(
                "this writer may still hold its last part, which would be lost",
                "Pass `writer.chores` to the `multiply` before this, or call `write`.",
            )
        self._chores_are_traced = False
        self._is_unfinished = True
        results = self._store.layout.shaped(results)
        if not self._store._defers:
            with cute.region("store"):
                for index in range(len(self._subtiles)):
                    self._send(results, place, index)
            return
        self._deferred.store(results)
        self._is_due.value = True
        for variable, value in zip(self._place, place, strict=True):
            variable.value = value

    @cute.jit
    def finish(self) -> None:
        """Store what is deferred. Wait until the buffers are read: they end with the block."""
        self._is_unfinished = False
        for chore in self.chores:
            chore()
        if cute.elect_one():
            with cute.region("wait store"):
                cute.tma_store_wait(read=True)

    def _check_finished(self) -> None:
        if self._is_unfinished:
            raise cute.TraceError(
                "this writer is not finished, so its last part may be lost",
                "Call `writer.finish()` after the last `write`.",
                self._line,
            )

    @cute.jit
    def _send_deferred(self, index: int) -> None:
        if self._is_due.value:
            with cute.region("store"):
                self._send(self._deferred, tuple(x.value for x in self._place), index)
        if index == len(self._subtiles) - 1:
            self._is_due.value = False
            self._chores_are_traced = True

    @cute.jit
    def _send(self, results: cute.Tensor, place: Place, index: int) -> None:
        store = self._store
        subtile = self._subtiles[index]
        kind = int(subtile.layout.tile != store._subtile)
        # After an odd number of subtiles, the first buffer is also the one that was used last.
        is_newest = index == 0 and len(self._subtiles) % store._buffers > 0
        with cute.region("wait store", detail=True):
            if cute.elect_one():
                cute.tma_store_wait(pending=0 if is_newest else store._buffers - 1, read=True)
            cute.sync_warpgroup()
        self._r2s[kind](subtile.of(results), index % store._buffers)
        cute.fence_proxy_async(shared_only=not store._in_place)
        cute.sync_warpgroup()
        if cute.elect_one():
            (row, column), (rows, columns) = subtile.corner, subtile.layout.tile
            box = self._gCs[kind][row : row + rows, column : column + columns, *place]
            cute.copy(store._tmas[kind], self._sCs[kind][..., index % store._buffers], box)
            cute.tma_store_commit()
