"""Sums leave through shared memory, where warps along K meet and rows become whole vectors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.ops.gemm.problem import EpilogueFusion, GemmProblem
from cute_py.ops.gemm.warp_tiles import WARP_TILE_UNIT, WarpTiling
from cute_py.pipeline.operands import vector_major, with_known_alignment

_PADDING = 8  # elements, which keep the rows of an accumulator in different banks


@dataclass(frozen=True, eq=False)
class StagedStore:
    """What the host prepares. Pass it to the kernel, and call `write`."""

    c: cute.Tensor
    fusion: EpilogueFusion
    layout: cute.Layout
    """(rows of one pass, N, warp along K) in shared memory."""
    dtype: cute.DType
    """The type that is staged."""
    s2g: cute.TiledCopy

    @classmethod
    def of(cls, problem: GemmProblem, tiling: WarpTiling, room: int) -> StagedStore:
        """Return the store with the fewest passes that fit in `room` bytes, if any do."""
        c, width = problem.c, VECTOR_BYTES // problem.c.dtype.bytes
        if vector_major(c) is cute.RowMajor and c.shape[1] % width == 0:
            shape = (c.shape[0], cute.assume(c.shape[1], divisible_by=width), c.shape[2])
            c = with_known_alignment(cute.make_tensor(c, cute.Layout(shape, c.layout.stride)))
        else:
            width = 1
        is_final = problem.fusion.is_empty and tiling.warps[2] == 1
        dtype = c.dtype if is_final else problem.sum_dtype
        pitch = tiling.n + max(_PADDING, VECTOR_BYTES // dtype.bytes)
        least = WARP_TILE_UNIT * tiling.warps[0]
        fitting = room // (pitch * tiling.warps[2] * dtype.bytes)
        rows = max(x for x in range(least, max(fitting, least) + 1, least) if tiling.m % x == 0)
        layout = cute.Layout((rows, tiling.n, tiling.warps[2]), (pitch, 1, rows * pitch))
        across = math.gcd(tiling.n // width, WARP_SIZE)
        threads = cute.Layout((tiling.threads // across, across), cute.RowMajor)
        atom = cute.atoms.vector_copy(c.dtype, width * c.dtype.bits)
        return cls(
            c, problem.fusion, layout, dtype, cute.make_tiled_copy(atom, threads, (1, width))
        )

    @property
    def shared_bytes(self) -> int:
        """What the block needs."""
        return cute.cosize(self.layout) * self.dtype.bytes

    @cute.jit
    def write(
        self, acc: cute.Tensor, mma: cute.TiledMMA, shared: cute.Tensor, tile: Any, place: Any
    ) -> None:
        """Store the tile at `place` (m, n, product) through `shared`, which may still be in use."""
        staged = cute.make_tensor(cute.recast(shared, self.dtype), self.layout)
        rows, columns, turns = self.layout.shape
        turn, thread = divmod(cute.thread_idx().x, cute.size(mma))
        target = mma.get_slice(thread).partition_C(staged[..., turn])
        pieces = cute.logical_divide(acc.to(self.dtype), (None, cute.size(target, 1)))
        mine, passes = self.s2g.get_slice(cute.thread_idx().x), tile[0] // rows
        for index in range(passes):

            def own(whole: cute.Tensor, index: int = index) -> cute.Tensor:
                piece = cute.local_tile(whole, tile, place)
                return mine.partition_D(cute.local_tile(piece, (rows, columns), (index, 0)))

            cute.sync_threads()
            cute.copy(pieces[None, (None, index), None], target)
            cute.sync_threads()
            sums = mine.partition_S(staged[..., 0]).load()
            for other in range(1, turns):  # always in this order, so that results repeat
                sums += mine.partition_S(staged[..., other]).load()
            cute.copy(self.fusion.apply(sums, own, self.c.shape, self.c.dtype), own(self.c))
