"""The main loop without TMA: `cp.async` fills a ring of stages, and warps multiply them."""

from __future__ import annotations

import math
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops.gemm.warp_tiles import WarpTiling, step_depth
from cute_py.pipeline.operands import is_promoted

_LINE_VECTORS = 8


class Feed:
    """A or B on its way from global memory, through the ring, into a thread's fragments."""

    def __init__(
        self,
        matrix: Any,
        row: Any,
        ring: cute.Tensor,
        mma: cute.TiledMMA,
        tiling: WarpTiling,
        is_a: bool,
    ) -> None:
        """`row` is the block's among the tiles of `matrix` (MN, K). `ring` is (MN, K, stage)."""
        dtype, thread = matrix.dtype, cute.thread_idx().x
        self.matrix, self.row, self.tile = matrix, row, cute.product_each(ring.shape)[:2]
        major = major_of(matrix)
        order, width = 1 if major is cute.RowMajor else -1, VECTOR_BYTES // dtype.bytes
        across = math.gcd(self.tile[::order][1] // width, _LINE_VECTORS)
        threads = cute.Layout((tiling.threads // across, across)[::order], major)
        self.g2s = cute.make_tiled_copy(cute.atoms.async_copy(dtype), threads, (1, width)[::order])
        self.stages = self.g2s.get_slice(thread).partition_D(ring)  # (CPY, CPY_MN, CPY_K, stage)

        self._turns = tiling.warps[2]
        self._turn, thread = divmod(thread, cute.size(mma))
        steps = cute.local_tile(ring, (self.tile[0], step_depth(dtype)), (0, None))
        mine = mma.get_slice(thread)
        self._steps = (mine.partition_A if is_a else mine.partition_B)(steps)
        self.fragments = [  # each (MMA, MMA_MN, MMA_K)
            cute.make_fragment_like(self._steps[..., 0, 0])
            for _ in range(cute.size(steps, 2) // self._turns)
        ]
        self._s2r = None
        if dtype not in (cute.float32, cute.float64):
            atom = cute.atoms.ldmatrix(dtype, transpose=major is cute.ColMajor)
            self._s2r = (cute.make_tiled_copy_A if is_a else cute.make_tiled_copy_B)(atom, mma)
            self._steps = self._s2r.get_slice(thread).partition_S(steps)

    @property
    def is_inside(self) -> Any:
        """Whether the matrix has all of the block's rows."""
        return self.row < self.matrix.shape[0] // self.tile[0]

    def fetch(self, k: Any, stage: Any, is_whole: bool = False) -> None:
        """Start copying tile `k` into `stage`. One that `is_whole` needs no masks."""
        matrix = self.matrix
        if is_whole:
            shape = [x // unit * unit for x, unit in zip(matrix.shape, self.tile, strict=True)]
            matrix = cute.make_tensor(matrix, cute.Layout(shape, matrix.layout.stride))
        tile = cute.local_tile(matrix, self.tile, (self.row, k))
        source = self.g2s.get_slice(cute.thread_idx().x).partition_S(tile)
        cute.copy(self.g2s, source, self.stages[..., stage])

    def load(self, stage: Any, step: int) -> None:
        """Load the fragment for one of this warp's steps through `stage`."""
        source, fragment = (
            self._steps[..., step * self._turns + self._turn, stage],
            self.fragments[step],
        )
        if self._s2r:
            cute.copy(self._s2r, source, self._s2r.retile(fragment))
        else:
            fragment.store(source.load())


def major_of(matrix: cute.Tensor | cute.Im2col) -> Any:
    """Return RowMajor or ColMajor for a matrix that is `vector_ready`."""
    if isinstance(matrix, cute.Im2col):
        return cute.RowMajor
    along_k = matrix.layout.stride[1]
    return cute.RowMajor if isinstance(along_k, int) and along_k == 1 else cute.ColMajor


@cute.jit
def multiply(a: Feed, b: Feed, depth: Any, mma: cute.TiledMMA, tiling: WarpTiling) -> cute.Tensor:
    """Return this thread's sums (MMA, MMA_M, MMA_N), of its warp's steps along `depth`."""
    stages, steps = tiling.stages, len(a.fragments)
    acc = cute.make_rmem_tensor(mma.partition_shape_C((tiling.m, tiling.n)), mma.atom.dtype_c)
    acc.fill(0)
    promotes = is_promoted(mma.atom.dtype_a)
    sums = cute.make_fragment_like(acc) if promotes else acc
    k_tiles = cute.ceil_div(depth, tiling.k)
    ring = cute.Var(stages - 1), cute.Var(0)  # the stage to fill, and the one to read

    def fetch(k: Any, stage: Any) -> None:
        if k < k_tiles:
            a.fetch(k, stage)
            b.fetch(k, stage)
        cute.cp_async_commit()

    def load(stage: Any, step: int) -> None:
        if step == 0:
            cute.cp_async_wait(pending=stages - 2)
            cute.sync_threads()  # this stage has landed, and everyone has loaded the one before
        a.load(stage, step)
        b.load(stage, step)

    def consume(k: Any, is_steady: bool) -> None:
        # Knowing their range takes the swizzle's arithmetic out of the loop.
        free, stage = (min(cute.assume(x.value, at_least=0), stages - 1) for x in ring)
        ahead = k + stages - 1
        following = 0 if stage == stages - 1 else stage + 1
        ring[0].value, ring[1].value = stage, following
        if not is_steady:
            fetch(ahead, free)
        for step in range(steps):  # each step's fragments are loaded during the step before
            if step + 1 < steps:
                load(stage, step + 1)
            if is_steady and step == 0:
                a.fetch(ahead, free, is_whole=True)
            if is_steady and step == min(1, steps - 1):
                b.fetch(ahead, free, is_whole=True)
                cute.cp_async_commit()
            if step + 1 == steps > 1 and (is_steady or k + 1 < k_tiles):
                load(following, 0)
            left, right = a.fragments[step], b.fragments[step]
            cute.gemm(mma, sums, left, right, sums, accumulate=step > 0 or not promotes)
        if steps == 1 and (is_steady or k + 1 < k_tiles):
            load(following, 0)
        if promotes:
            acc.store(acc + sums)

    for k in range(stages - 1):
        fetch(k, k)
    load(0, 0)
    # Most of the work needs neither masks nor branches, so it has a loop of its own.
    steady = cute.assume(max(depth // tiling.k - (stages - 1), 0), at_least=0)
    if a.is_inside and b.is_inside and steady > 0:
        for k in cute.range(steady):
            consume(k, True)
    else:
        steady = 0
    for k in cute.range(cute.assume(steady, at_least=0), k_tiles):
        consume(k, False)
    return acc
