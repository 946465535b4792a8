"""Tiles take no more registers, shared memory or instructions than their elements need."""

import re

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.tile.harness import check, integers, on_each_target


@tile.kernel
def gemm_kernel(a, b, c, shape):
    m, n, k = shape
    acc = tile.zeros((m, n))
    for step in cute.range(cute.ceil_div(a.shape[1], k)):
        acc += tile.load(a, (m, k), (0, step)) @ tile.load(b, (n, k), (0, step)).T
    tile.store(c, acc)


def ptx_of_gemm(dtype, shape, arch):
    a, c = cute.Tensor((1024, 1024), dtype, dynamic=True), cute.Tensor(shape[:2], "f32")
    call = gemm_kernel.launch(a, a, c, shape, grid=1, block=256)
    return cute.compile(call, arch=arch).asm["ptx"]


@pytest.mark.parametrize("columns", [96, 192])
def test_wgmma_has_just_the_tiles_columns_and_keeps_tma_and_its_overlap(nvrtc, columns):
    ptx = ptx_of_gemm("bf16", (128, columns, 64), "sm_90a")
    assert set(re.findall(r"m64n(\d+)", ptx)) == {str(columns)}
    assert "cp.async.bulk.tensor" in ptx and "wgmma.wait_group.sync.aligned 1" in ptx


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("depth", [48, 96])
def test_a_depth_that_is_no_power_of_two_needs_no_more_steps(arch, depth):
    a, c = cute.Tensor((1024, 1024), "bf16", dynamic=True), cute.Tensor((128, 128), "f32")
    with cute.target(arch):
        found, usual = (gemm_kernel.choices(a, a, c, (128, 128, k)) for k in (depth, 64))
    assert [x.operation for x in found] == [x.operation for x in usual]


def test_the_block_has_room_for_all_accumulators_of_a_loop():
    @tile.kernel
    def gated(x, w, y):
        gate, up = tile.zeros((128, 128)), tile.zeros((128, 128))
        for k in cute.range(8):
            t = tile.load(x, (128, 32), (0, k))
            gate += t @ tile.load(w, (32, 128), (k, 0))
            up += t @ tile.load(w, (32, 128), (k, 1))
        tile.store(y, gate * up)

    with cute.target("sm_80"):
        assert gated.choices(*[cute.Tensor((256, 256), "f16")] * 3).threads == 256


def test_mma_sync_covers_just_the_tiles_columns(nvrtc):
    narrow, wide = (ptx_of_gemm("bf16", (128, n, 32), "sm_80").count("mma.sync") for n in (96, 128))
    assert narrow * 128 == wide * 96


def test_float8_has_its_own_tensor_cores(nvrtc):
    assert ".e4m3.e4m3" in ptx_of_gemm("float8_e4m3", (128, 128, 128), "sm_90a")


@on_each_target
@pytest.mark.parametrize("shape", [(128, 192, 64), (96, 96, 48), (192, 40, 96)])
def test_a_product_whose_extents_are_no_powers_of_two(target, shape):
    m, n, k = shape
    a, b = integers((m - 3, 2 * k + 8), "f16"), integers((n - 1, 2 * k + 8), "f16", 1)
    c = integers((m - 3, n - 1), "f32")
    target.launch(gemm_kernel, a, b, c, shape)
    np.testing.assert_array_equal(c, a.astype(float) @ b.T)


@pytest.mark.parametrize("shape", [(32, 96), (96, 32), (16, 192), (3072,)])
def test_a_thread_holds_just_its_share(nvrtc, shape):
    @tile.kernel
    def exponentiate(x):
        tile.store(x, cute.math.exp2(tile.load(x, shape), approx=True))

    ptx = cute.compile(exponentiate, cute.Tensor(shape, "f32"), grid=1, block=128).asm["ptx"]
    assert ptx.count("ex2.approx") == 3072 // 128


@on_each_target
def test_a_butterfly_is_spread_over_the_threads(target):
    def hadamard(t):
        for j in range(8):
            a, b = tile.split(t.reshape(-1, 2, 1 << j), axis=1)
            t = tile.join(a + b, a - b, axis=1).reshape(256)
        assert cute.size(t.tensor) <= 16
        return t

    x, signs = integers(256, "f32"), np.bitwise_count(np.arange(256)[:, None] & np.arange(256))
    check(target, hadamard, (-1.0) ** signs @ x, x, block=128)


@on_each_target
def test_pipelines_that_follow_each_other_share_their_memory(target):
    @tile.kernel
    def twice(x, y, z):
        total = tile.zeros((64, 128))
        for source, shape in (x, (64, 128)), (y, (128, 64)):  # 128 KiB each
            for _, part in tile.pipeline(tile.tiles(source, shape, (0, None)), stages=4):
                total += part.reshape(64, 128)
        tile.store(z, total)

    x, y, z = integers((64, 256), "f32"), integers((128, 64), "f32", 1), integers((64, 128), "f32")
    target.launch(twice, x, y, z)
    np.testing.assert_array_equal(z, x[:, :128] + x[:, 128:] + y.reshape(64, 128))
