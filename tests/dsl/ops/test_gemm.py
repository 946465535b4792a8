"""`gemm` with each family of atoms, on small integers so that results are exact."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import ColMajor, Layout, RowMajor
from tests.devices import on_each_device, run

GUARD = 999


def check_product(device, kernel, mnk, dtype, mma, *args):
    (m, n, k), random = mnk, np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (rows, k)).astype(dtype.numpy) for rows in (m, n))
    c = np.full((m + 1, n + 3), GUARD, mma.atom.dtype_c.numpy)
    expected = c.copy()
    expected[:m, :n] = a.astype(float) @ b.astype(float).T
    run(device, kernel.launch, a, b, c[:m, :n], mma, *args, grid=1, block=cute.size(mma))
    np.testing.assert_array_equal(c, expected)


@cute.kernel
def warp_kernel(a, b, c, mma):
    mine = mma.get_slice(cute.thread_idx().x)
    a, b, c = (cute.local_tile(t, (32, 32), (0, 0)) for t in (a, b, c))
    tA, tB, tC = mine.partition_A(a).load(), mine.partition_B(b).load(), mine.partition_C(c)
    stale, acc = tC.load(), cute.make_fragment_like(tC)
    cute.gemm(mma, stale, tA[..., 0], tB[..., 0], stale, accumulate=a[0, 0] > 100)
    for k in range(1, cute.size(tA, 2)):
        cute.gemm(mma, acc, tA[..., k], tB[..., k], stale)
        stale.store(acc)
    cute.copy(acc, tC)


TYPES = [(cute.float16, "f32"), (cute.float16, "f16"), (cute.bfloat16, "f32")]


@on_each_device
@pytest.mark.parametrize("k", [8, 16])
@pytest.mark.parametrize(("dtype", "accumulator"), TYPES)
def test_mma_sync(device, k, dtype, accumulator):
    mma = cute.make_tiled_mma(cute.atoms.mma_sync(dtype, accumulator, k), Layout((2, 2), (2, 1)))
    check_product(device, warp_kernel, (29, 19, 27), dtype, mma)


@on_each_device
@pytest.mark.parametrize("accumulate", [False, True])
def test_accumulate_may_be_known_only_at_run_time(device, accumulate):
    @cute.kernel
    def kernel(x, accumulate):
        a, acc = (cute.zeros_like(cute.Tensor((1, 1, 1))) + x[i] for i in range(2))
        cute.gemm(cute.atoms.fma("f32"), acc, a, a, acc, accumulate=accumulate)
        x[1] = acc[0]

    x = np.float32([3, 100])
    run(device, kernel.launch, x, accumulate, grid=1, block=1)
    assert x[1] == (109 if accumulate else 9)


def staged(matrix, layout, threads):
    shared = cute.make_smem_tensor(layout, matrix.dtype)
    tile = cute.local_tile(matrix, cute.product_each(layout.shape), (0, 0))
    owners = Layout((threads // 8, 8))
    cute.copy(*(cute.local_partition(t, owners, cute.thread_idx().x) for t in (tile, shared)))
    return shared


@cute.kernel
def warpgroup_kernel(a, b, c, mma, layout_a, layout_b):
    sA, sB = staged(a, layout_a, cute.size(mma)), staged(b, layout_b, cute.size(mma))
    cute.fence_proxy_async()
    cute.sync_threads()
    mine = mma.get_slice(cute.thread_idx().x)
    tA, tB = mine.partition_A(sA), mine.partition_B(sB)
    tC = mine.partition_C(cute.local_tile(c, (cute.size(sA, 0), cute.size(sB, 0)), (0, 0)))
    acc = cute.make_fragment_like(tC)
    cute.gemm(mma, acc, tA.load() if mma.atom.a_in_registers else tA, tB, acc, accumulate=False)
    cute.wgmma_wait()
    cute.copy(acc, tC)


def slabs(rows, width, major):
    """Return a (rows, 64) layout of 16-bit elements whose swizzle is `width` bytes wide."""
    shape = (8, width // 2) if major is RowMajor else (width // 2, 8)
    return cute.tile_to_shape(cute.make_smem_layout(shape, "f16", major), (rows, 64))


@on_each_device
@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("majors", [(RowMajor, ColMajor), (ColMajor, RowMajor)])
def test_wgmma_reads_each_major_and_swizzle(device, width, majors):
    mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 128))
    layouts = slabs(64, width, majors[0]), slabs(128, width, majors[1])
    check_product(device, warpgroup_kernel, (61, 125, 59), cute.float16, mma, *layouts)


@on_each_device
@pytest.mark.parametrize("a_in_registers", [False, True])
@pytest.mark.parametrize(
    ("warpgroups", "types"), list(zip([(2, 1), (1, 2), (1, 1)], TYPES, strict=True))
)
def test_wgmma_repeats_over_warpgroups(device, a_in_registers, warpgroups, types):
    dtype, accumulator = types
    atom = cute.atoms.warpgroup_mma(dtype, 16, accumulator, a_in_registers)
    layouts = (cute.make_smem_layout((rows, 32), dtype) for rows in (128, 64))
    mma = cute.make_tiled_mma(atom, warpgroups)
    check_product(device, warpgroup_kernel, (120, 61, 30), dtype, mma, *layouts)


def test_wgmma_refuses_a_layout_without_a_descriptor():
    mma, plain = (
        cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 64)),
        Layout((64, 64), RowMajor),
    )
    with pytest.raises(cute.LayoutError, match="wgmma cannot read"):
        check_product("cpu", warpgroup_kernel, (64, 64, 64), cute.float16, mma, plain, plain)


def test_wgmma_refuses_a_swizzle_that_starts_within_its_period():
    @cute.kernel
    def kernel(mma):
        storage = cute.make_smem_tensor((64, 65), "f16")
        later = cute.make_tensor(storage, Layout((4096, 2), (1, 64)))[:, 1]
        tile = cute.make_tensor(later, cute.make_smem_layout((64, 64), "f16"))
        mine = mma.get_slice(cute.thread_idx().x)
        acc = cute.make_rmem_tensor(mma.partition_shape_C((64, 64)), "f32")
        cute.gemm(mma, acc, mine.partition_A(tile), mine.partition_B(tile), acc, accumulate=False)

    with pytest.raises(cute.TraceError, match="1024"):
        kernel.launch(cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 64)), grid=1, block=128)
