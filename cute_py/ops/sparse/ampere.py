"""The 2:4 product for sm_80 and later GPUs: `cp.async` stages, and `mma.sp`."""

from __future__ import annotations

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.ops.sparse import packing
from cute_py.ops.sparse.packing import K_TILE, LINE, POSITION_ROWS, VALUE_ROWS
from cute_py.pipeline import CpAsyncLoader, CpAsyncStages, vector_major

_TILE = (128, 128)
_WARPS = (2, 4)
_THREADS = WARP_SIZE * cute.size(_WARPS)
_STAGES = 3


@cute.jit
def multiply(values: cute.Tensor, positions: cute.Tensor, b: cute.Tensor, c: cute.Tensor) -> None:
    """Set `c` (M, N, 1) from A's (LINE, line, k-tile) and a `vector_ready` `b` (N, K, 1)."""
    blocks = cute.size(cute.ceil_div(c.shape[:2], _TILE))
    is_k_major = vector_major(b) is cute.RowMajor
    ampere_sparse_kernel.launch(
        values,
        positions,
        b[..., 0],
        c[..., 0],
        is_k_major,
        grid=blocks,
        block=_THREADS,
        overlap=True,
    )


@cute.kernel
def ampere_sparse_kernel(
    values: cute.Tensor,
    positions: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor,
    is_k_major: cute.Constexpr[bool],
) -> None:
    thread = cute.thread_idx().x
    rows, columns = _TILE
    k_tiles = values.shape[2]
    if isinstance(b.shape[1], int):  # Then a k-tile past its end must not even be traced.
        k_tiles = cute.ceil_div(b.shape[1], K_TILE)
    n, m = divmod(cute.block_idx().x, cute.assume(cute.ceil_div(c.shape[0], rows), at_least=1))
    lines_a, lines_e = (cute.Layout((LINE, rows // x)) for x in (VALUE_ROWS, POSITION_ROWS))
    loaders = (
        CpAsyncLoader(values, lines_a, (0, m, None), _g2s(values.dtype, lines_a.shape, False)),
        CpAsyncLoader(positions, lines_e, (0, m, None), _g2s(cute.uint16, lines_e.shape, False)),
        CpAsyncLoader(
            b, (columns, K_TILE), (n, None), _g2s(b.dtype, (columns, K_TILE), is_k_major)
        ),
    )
    stages = CpAsyncStages(loaders, _STAGES, k_tiles)
    *lines, sB = stages.buffers
    sA, sE = packing.as_matrices(*lines)

    mma = cute.make_tiled_mma(cute.atoms.sparse_mma_sync(b.dtype), _WARPS)
    mine = mma.get_slice(thread)
    s2r_a = cute.make_tiled_copy_A(cute.atoms.ldmatrix(b.dtype), mma)
    s2r_b = cute.make_tiled_copy_B(cute.atoms.ldmatrix(b.dtype, transpose=not is_k_major), mma)
    rA = cute.make_fragment_like(mine.partition_A(sA[..., 0]))  # (MMA, MMA_M, MMA_K)
    rB = cute.make_fragment_like(mine.partition_B(sB[..., 0]))  # (MMA, MMA_N, MMA_K)
    acc = cute.make_rmem_tensor(mma.partition_shape_C(_TILE), cute.float32)
    acc.fill(0)
    for stage in stages:
        for s2r, shared, fragment in ((s2r_a, sA, rA), (s2r_b, sB, rB)):
            source = s2r.get_slice(thread).partition_S(shared[..., stage])
            cute.copy(s2r, source, s2r.retile(fragment))
        e = mine.partition_E(sE[..., stage]).load() ^ packing.FIRST_TWO
        cute.gemm(mma, acc, rA, rB, acc, metadata=e)
    cute.copy(acc.to(c.dtype), mine.partition_C(cute.local_tile(c, _TILE, (m, n))))


def _g2s(dtype: cute.DType, tile: tuple[int, int], is_row_major: bool) -> cute.TiledCopy:
    """Return the copy in which threads cover whole lines, with the widest vectors that go round."""
    major, order = (cute.RowMajor, 1) if is_row_major else (cute.ColMajor, -1)
    width = min(cute.size(tile) // _THREADS, dtype.count_in(VECTOR_BYTES))
    across = tile[::order][1] // width
    threads = cute.Layout((_THREADS // across, across)[::order], major)
    atom = cute.atoms.async_copy(dtype, width * dtype.bits)
    return cute.make_tiled_copy(atom, threads, (1, width)[::order])
