"""The 2:4 product for sm_80 and later GPUs: a ring of `cp.async` stages, and `mma.sp`."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.ops.sparse import packing
from cute_py.ops.sparse.packing import LINE, POSITION_ROWS, STEP, VALUE_ROWS
from cute_py.pipeline.operands import vector_major

_TILE = (128, 128)
_WARPS = (2, 4)
_THREADS = 256
_STAGES = 3


@cute.jit
def multiply(values: cute.Tensor, positions: cute.Tensor, b: cute.Tensor, c: cute.Tensor) -> None:
    """Set `c` (M, N, 1) from A's (LINE, line, step) and a `vector_ready` `b` (N, K, 1)."""
    blocks = cute.size(cute.ceil_div(c.shape[:2], _TILE))
    ampere_sparse_kernel.launch(
        *(values, positions, b[..., 0], c[..., 0], vector_major(b)),
        grid=blocks,
        block=_THREADS,
        overlap=True,
    )


@cute.kernel
def ampere_sparse_kernel(
    values: cute.Tensor, positions: cute.Tensor, b: cute.Tensor, c: cute.Tensor, major: Any
) -> None:
    thread, steps, rows = cute.thread_idx().x, values.shape[2], _TILE[0]
    if isinstance(b.shape[1], int):  # Then a step past its end must not even be traced.
        steps = cute.ceil_div(b.shape[1], STEP)
    n, m = divmod(cute.block_idx().x, cute.assume(cute.ceil_div(c.shape[0], rows), at_least=1))
    ring_a = cute.make_smem_tensor(cute.Layout((LINE, rows // VALUE_ROWS, _STAGES)), b.dtype)
    ring_e = cute.make_smem_tensor(cute.Layout((LINE, rows // POSITION_ROWS, _STAGES)), cute.uint16)
    sB = cute.make_smem_tensor(
        cute.make_smem_layout((_TILE[1], STEP, _STAGES), b.dtype, major), b.dtype
    )
    sA = cute.make_tensor(ring_a, packing.value_layout(rows, _STAGES))
    sE = cute.make_tensor(ring_e, packing.position_layout(rows, _STAGES))

    def fetch(k: Any) -> None:
        if k < steps:
            _fetch(values[..., k], (0, m), ring_a[..., k % _STAGES], cute.ColMajor)
            _fetch(positions[..., k], (0, m), ring_e[..., k % _STAGES], cute.ColMajor)
            _fetch(b, (n, k), sB[..., k % _STAGES], major)
        cute.cp_async_commit()

    mma = cute.make_tiled_mma(cute.atoms.sparse_mma_sync(b.dtype), _WARPS)
    mine = mma.get_slice(thread)
    load_a = cute.make_tiled_copy_A(cute.atoms.ldmatrix(b.dtype), mma)
    load_b = cute.make_tiled_copy_B(
        cute.atoms.ldmatrix(b.dtype, transpose=major is cute.ColMajor), mma
    )
    rA = cute.make_fragment_like(mine.partition_A(sA[..., 0]))  # (MMA, MMA_M, MMA_K)
    rB = cute.make_fragment_like(mine.partition_B(sB[..., 0]))  # (MMA, MMA_N, MMA_K)
    acc = cute.make_rmem_tensor(mma.partition_shape_C(_TILE), cute.float32)
    acc.fill(0)
    for k in range(_STAGES - 1):
        fetch(k)
    for k in cute.range(steps):
        cute.cp_async_wait(pending=_STAGES - 2)
        cute.sync_threads()  # this stage has landed, and everyone has read the one before
        fetch(k + _STAGES - 1)
        for load, shared, held in ((load_a, sA, rA), (load_b, sB, rB)):
            source = load.get_slice(thread).partition_S(shared[..., k % _STAGES])
            cute.copy(load, source, load.retile(held))
        e = mine.partition_E(sE[..., k % _STAGES]).load() ^ packing.FIRST_TWO
        cute.gemm(mma, acc, rA, rB, acc, metadata=e)
    cute.copy(acc.to(c.dtype), mine.partition_C(cute.local_tile(c, _TILE, (m, n))))


def _fetch(matrix: cute.Tensor, place: Any, stage: cute.Tensor, major: Any) -> None:
    """Start copying one tile of `matrix` with all threads, in the widest pieces that go round."""
    tile, order = cute.product_each(stage.shape), 1 if major is cute.RowMajor else -1
    width = min(cute.size(tile) // _THREADS, 8)
    across = tile[::order][1] // width
    threads = cute.Layout((_THREADS // across, across)[::order], major)
    atom = cute.atoms.async_copy(matrix.dtype, width * matrix.dtype.bits)
    g2s = cute.make_tiled_copy(atom, threads, (1, width)[::order])
    mine = g2s.get_slice(cute.thread_idx().x)
    cute.copy(g2s, mine.partition_S(cute.local_tile(matrix, tile, place)), mine.partition_D(stage))
