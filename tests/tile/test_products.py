"""Products and pipelines, on each instruction."""

import contextlib

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from examples import tile_gemm
from tests.devices import normal, on_each_device, run
from tests.ops.gemm.products import check, pair
from tests.tile import harness
from tests.tile.harness import integers, on_each_target

on_each_path = pytest.mark.parametrize("arch", ["sm_80", None])


def targeting(arch):
    return cute.target(arch) if arch else contextlib.nullcontext()


def reported(kernel, *arguments, **options):
    return " ".join(choice.detail for choice in kernel.choices(*arguments, **options))


@on_each_device
@on_each_path
@pytest.mark.parametrize(("m", "n", "k"), [(130, 264, 328), (1, 7, 3)])
def test_the_example(device, arch, m, n, k):
    def product(a, b, c):
        tile_gemm.gemm(a, b, c)
        return c

    with targeting(arch):
        check(device, product, *pair(m, n, k, "bf16"))


@tile.kernel
def gemm_kernel(a, b, c, shape, instruction=None, warps=None):
    m, n, k = shape
    acc = tile.zeros((m, n), c.dtype)
    rows, columns = tile.tiles(a, (m, k), (0, None)), tile.tiles(b, (k, n), (None, 0))
    for _, left, right in tile.pipeline(rows, columns):
        acc = tile.dot(left, right, acc, instruction=instruction, warps=warps)
    tile.store(c, acc)


@on_each_device
@pytest.mark.parametrize("majors", ["CC", "FF"])
@pytest.mark.parametrize(
    ("dtype", "sums", "options", "atom"),
    [
        ("f16", "f32", {}, "SM90_64x64x16"),
        ("f16", "f32", {"warps": (4, 2)}, "SM90_64x32x16"),
        ("bf16", "f32", {"instruction": "mma.sync", "warps": (1, 4)}, "SM80_16x8x16"),
        ("f16", "f32", {"instruction": "fma"}, "fma"),
        ("tf32", "f32", {}, "SM90_64x64x8"),
        ("i8", "i32", {}, "SM90_64x64x32"),
        ("e5m2", "f32", {}, "F32E5M2E5M2"),
        ("f32", "f32", {}, "fma"),
        ("f64", "f64", {}, "SM80_8x8x4"),
    ],
)
def test_each_type_and_instruction(device, majors, dtype, sums, options, atom):
    stored = "f32" if dtype == "tf32" else dtype
    a, b = integers((64, 160), stored, 1), integers((160, 64), stored, 2)
    a, b = (a, b) if majors == "CC" else (b.T, a.T)
    c = normal((64, 64), sums)

    @cute.jit
    def product(a, b, c):
        a, b = (cute.recast(x, dtype) for x in (a, b))
        gemm_kernel.launch(a, b, c, (64, 64, 32), **options, grid=1)

    run(device, product, a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    declared = cute.Tensor((64, 64), dtype, dynamic=True)
    assert atom in reported(gemm_kernel, declared, declared, c, (64, 64, 32), **options)


def check_tma_pipeline(device, arch):
    """Go twice round the stages, with tiles that overhang along M, N and K."""
    a, b, c = integers((60, 200), "f16", 1), integers((200, 56), "f16", 2), normal((60, 56))
    with cute.target(arch):
        run(device, gemm_kernel.launch, a, b, c, (64, 64, 32), grid=1)
        assert "TMA" in reported(gemm_kernel, a, b, c, (64, 64, 32))
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))


@on_each_device
def test_tma_feeds_mma_sync_on_hopper_without_wgmma(device):
    check_tma_pipeline(device, "sm_90")


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120"])
def test_tma_feeds_mma_sync_on_blackwell(arch):
    check_tma_pipeline("cpu", arch)


@pytest.mark.parametrize("arch", ["sm_90", "sm_100a", "sm_120"])
def test_a_tma_pipeline_compiles_without_wgmma(nvrtc, arch):
    matrix, sums = (cute.Tensor((256, 256), dtype, dynamic=True) for dtype in ("f16", "f32"))
    compiled = cute.compile(gemm_kernel, matrix, matrix, sums, (64, 64, 32), grid=1, arch=arch)
    ptx = compiled.asm["ptx"]
    assert "cp.async.bulk.tensor" in ptx and "mma.sync" in ptx and "wgmma" not in ptx


@tile.kernel
def gated_kernel(x, w, y):
    for m in cute.range(cute.ceil_div(x.shape[0], 64)):
        gate = up = tile.zeros((64, 32))
        weights = (tile.tiles(w, (32, 32), (i, 0, None)) for i in range(2))
        for _, a, b, c in tile.pipeline(tile.tiles(x, (64, 32), (m, None)), *weights, start=m):
            gate, up = a @ b.T + gate, up + a @ c.T
        tile.store(y, gate * up, (m, 0))


@on_each_device
@on_each_path
def test_two_accumulators_in_a_pipeline_that_repeats(device, arch):
    x, w, y = integers((200, 96), "f16"), integers((2, 32, 96), "f16", 1), normal((200, 32))
    with targeting(arch):
        run(device, gated_kernel.launch, x, w, y, grid=1)
        assert ("left running" in reported(gated_kernel, x, w, y)) == (arch is None)
    skipped = np.arange(96) // 32 < np.arange(200)[:, None] // 64
    gate, up = np.where(skipped, 0, x.astype(float)) @ w.mT
    np.testing.assert_array_equal(y, gate * up)


@on_each_device
@on_each_path
@pytest.mark.parametrize("last", [0, 4, 9])
def test_break_leaves_a_pipeline_ready_for_its_next_run(device, arch, last):
    @tile.kernel
    def sums(x, y, last):
        for row in cute.range(x.shape[0]):
            total = tile.zeros(256)
            for k, piece in tile.pipeline(tile.tiles(x, 256, (row, None))):
                if k == 1:
                    continue
                total += piece
                if k == last:
                    break
            tile.store(y, total, (row, 0))

    x, y = integers((3, 7 * 256), "f32"), normal((3, 256))
    with targeting(arch):
        run(device, sums.launch, x, y, last, grid=1, block=128)
    taken = [k for k in range(7) if k != 1 and k <= last]
    np.testing.assert_array_equal(y, x.reshape(3, 7, 256)[:, taken].sum(1))


@on_each_device
def test_an_accumulator_that_is_used_again_is_not_overwritten(device):
    @tile.kernel
    def reuse(x, y, count):
        a = tile.load(x, (64, 64))
        start, square = a.to(cute.float32), a @ a
        for i in cute.range(count):
            tile.store(y, tile.dot(a, a, start), (i, 0, 0))
        tile.store(y, (square + start) + square, (2, 0, 0))

    x, y = integers((64, 64), "f16"), normal((3, 64, 64))
    run(device, reuse.launch, x, y, 2, grid=1)
    np.testing.assert_array_equal(y, [n * (x.astype(float) @ x) + x for n in (1, 1, 2)])


def test_a_product_that_is_added_later_keeps_its_operands():
    @tile.kernel
    def late(x, y):
        a, b = (tile.load(x, (64, 64), (i, 0)) for i in range(2))
        first, second, third = a @ a, a @ b, b @ b
        seen = tile.from_registers(third.tensor, third.layout)
        tile.store(y, (seen + third) + (second * 2 + first))

    x, y = integers((128, 64), "f16"), normal((64, 64))
    late.launch(x, y, grid=1)
    a, b = x.astype(float).reshape(2, 64, 64)
    np.testing.assert_array_equal(y, 2 * b @ b + 2 * a @ b + a @ a)


@tile.kernel
def attention_kernel(q, k, v, out):
    query = tile.load(q, (64, 32))
    peak, total, acc = tile.full((64, 1), -cute.math.inf), tile.zeros((64, 1)), tile.zeros((64, 32))
    for _, keys, values in tile.pipeline(*(tile.tiles(x, (32, 32), (None, 0)) for x in (k, v))):
        scores = query @ keys.T
        higher = cute.math.maximum(peak, scores.max(1, keepdims=True))
        weights, fade = cute.math.exp(scores - higher), cute.math.exp(peak - higher)
        total, peak = total * fade + weights.sum(1, keepdims=True), higher
        acc = acc * fade + weights.to(q.dtype) @ values
    tile.store(out, acc / total)


@on_each_device
@on_each_path
def test_a_result_is_the_next_operand_with_no_conversion(device, arch):
    q, k, v = (normal((n, 32), "f16", seed) for seed, n in enumerate((64, 128, 128)))
    out = normal((64, 32))
    with targeting(arch):
        run(device, attention_kernel.launch, q, k, v, out, grid=1)
        choices = attention_kernel.choices(q, k, v, out)
    assert all("tile.load" in x.line.text for x in choices if x.operation == "conversion")
    weights = np.exp(q.astype(float) @ k.T)
    np.testing.assert_allclose(out, weights @ v / weights.sum(1)[:, None], atol=2e-3)


@pytest.mark.parametrize("kernel", [attention_kernel, gated_kernel])
def test_wgmma_is_not_serialised(nvrtc, kernel):
    matrix, batch = (cute.Tensor((64,) * rank, "f16", dynamic=True) for rank in (2, 3))
    arguments = [matrix] * 4 if kernel is attention_kernel else [matrix, batch, matrix]
    binary = cute.compile(kernel, *arguments, grid=1).kernels[0].binary
    assert (binary.spill_bytes, binary.serialized_wgmma) == (0, ())


@on_each_device
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_pipeline_over_odd_rows_fetches_single_elements(device, dtype):
    @tile.kernel
    def gemm(a, b, c):
        m, n = cute.block_idx()[:2]
        rows, columns = tile.tiles(a, (64, 32), (m, None)), tile.tiles(b, (32, 64), (None, n))
        acc = tile.zeros((64, 64), c.dtype)
        for _, left, right in tile.pipeline(rows, columns, stages=2):
            acc += left @ right
        tile.store(c, acc, (m, n))

    a, b, c = (normal((97, 97), dtype, seed) for seed in range(3))
    run(device, gemm.launch, a, b, c, grid=(2, 2))
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), atol=1e-4)
    assert f"{a.itemsize}-byte cp.async" in reported(gemm, a, b, c)


@on_each_target
@pytest.mark.parametrize(("columns", "block"), [(40, 256), (96, 256), (192, 512)])
def test_warpgroups_share_columns_that_are_no_power_of_two(target, columns, block):
    a, b = integers((64, 32), "f16"), integers((columns, 32), "f16", 1)
    harness.check(target, lambda a, b: a @ b.T, a.astype(float) @ b.T, a, b, block=block)


@on_each_target
def test_the_rows_that_an_instruction_adds_are_not_stored(target):
    @tile.kernel
    def product(a, b, c):
        tile.store(c, tile.load(a, (48, 32)) @ tile.load(b, (32, 64)))

    a, b, c = integers((64, 32), "f16"), integers((32, 64), "f16", 1), integers((64, 64), "f32")
    expected = np.concatenate([a[:48].astype(float) @ b, c[48:]])
    target.launch(product, a, b, c)
    np.testing.assert_array_equal(c, expected)


@on_each_target
@pytest.mark.parametrize("depth", [160, 256, 320])
def test_float8_is_summed_in_parts_of_a_long_k(target, depth):
    a, b = integers((64, depth), "e4m3"), integers((32, depth), "e4m3", 1)
    harness.check(target, lambda a, b: a @ b.T, a.astype(float) @ b.astype(float).T, a, b)


@on_each_target
@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((2, 16, 16), (2, 16, 16), "f16"),
        ((3, 64, 32), (32, 24), "bf16"),
        ((2, 1, 5, 7), (3, 7, 4), "f32"),
        ((1, 16, 32), (2, 32, 8), "i8"),
    ],
)
def test_batches_broadcast(target, left, right, dtype):
    a, b = integers(left, dtype), integers(right, dtype, 1)
    product = a.astype(float) @ b.astype(float)
    harness.check(target, lambda a, b: tile.dot(a, b, a @ b), 2 * product, a, b)
