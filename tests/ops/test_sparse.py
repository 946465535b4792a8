"""`spmm` against NumPy in float64, on ragged sizes."""

import itertools

import numpy as np
import pytest

import cute_py as cute
from cute_py.ops.sparse import structured
from tests.devices import normal, on_each_device, run
from tests.ops.gemm.products import on_each_device_slowly
from tests.ops.sparse_products import pruned, tiled_2_4, uneven

TOLERANCES = {"f16": 1e-3, "bf16": 8e-3, "f32": 1e-5, "f64": 1e-13}


def assert_close(found, a, b, dtype):
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert (found.shape, found.dtype) == (exact.shape, b.dtype)
    error = TOLERANCES[dtype] * np.abs(exact).max(initial=0)
    np.testing.assert_allclose(found.astype(np.float64), exact, rtol=0, atol=error)


def from_dense(format):
    return lambda x, b, out=None: cute.spmm(cute.SparseTensor.from_dense(x, format), b, out)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "index", "n"),
    [
        ("f32", np.int32, (136,)),
        ("f32", np.int64, ()),
        ("f32", np.int32, (7,)),
        ("f16", np.int64, (24,)),
        ("bf16", np.int32, (41,)),
        ("f64", np.int64, (2,)),
    ],
)
def test_csr_with_empty_long_unsorted_and_repeated_rows(device, dtype, index, n):
    offsets, columns = (x.astype(index) for x in uneven([0, 3, 600, 0, 1, 4, 257, 30, 0], 50))
    values, b = normal(len(columns), dtype, 1), normal((50, *n), dtype, 2)
    dense = np.zeros((9, 50))
    np.add.at(dense, (np.repeat(range(9), np.diff(offsets)), columns), values.astype(np.float64))

    def multiply(values, offsets, columns, b):
        return cute.spmm(cute.SparseTensor(values, (offsets, columns), dense.shape), b)

    assert_close(run(device, multiply, values, offsets, columns, b), dense, b, dtype)


@on_each_device
@pytest.mark.parametrize(
    ("arch", "dtype", "sizes", "order"),
    [
        ("sm_90a", "bf16", (70, 72, 200), "C"),
        ("sm_90a", "f16", (130, 41, 131), "F"),
        ("sm_80", "bf16", (130, 136, 328), "C"),
        ("sm_80", "f16", (70, 41, 131), "F"),
    ],
)
def test_2_4(device, arch, dtype, sizes, order):
    m, n, k = sizes
    x, b = pruned(m, k, dtype), normal((k, n), dtype) if order == "C" else normal((n, k), dtype).T
    with cute.target(arch):
        assert_close(run(device, from_dense("2:4"), x, b), x, b, dtype)


@on_each_device_slowly
@pytest.mark.parametrize("tiling", structured.CONFIGS[:3], ids=lambda x: f"{x.m}x{x.n}")
def test_each_tiling_where_tiles_overhang(device, tiling):
    m, n, k = (270, 200, 136) if device == "cpu" else (2600, 3000, 584)
    x, b, c = pruned(m, k, "f16"), normal((k, n), "f16"), normal((m, n), "f16")
    run(device, tiled_2_4(tiling), x, b, c)
    assert_close(c, x, b, "f16")


@on_each_device_slowly
@pytest.mark.parametrize("format", ["CSR", "2:4"])
def test_strided_operands_and_out(device, format):
    x, b, whole = pruned(20, 22, "f16"), normal((10, 44), "f16").T[::2], normal((21, 20), "f16")
    before, out = whole.copy(), whole[1::2].T
    run(device, from_dense(format), x, b, out)
    assert_close(out, x, b, "f16")
    assert (whole[::2] == before[::2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["CSR", "2:4"])
@pytest.mark.parametrize(
    "view",
    [
        lambda b: b[::-1, ::-1],
        lambda b: b[:, 3],
        lambda b: b[:, 1:2],
        lambda b: np.broadcast_to(b[0], b.shape),
        lambda b: np.broadcast_to(b[:, :1], b.shape),
    ],
)
def test_reversed_vector_and_broadcast_operands(format, view):
    x, b = pruned(9, 24, "f16"), view(normal((24, 8), "f16"))
    assert_close(from_dense(format)(x, b), x, b, "f16")


@on_each_device
@pytest.mark.parametrize("format", ["CSR", "2:4"])
@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (8, 8, 8)])
def test_empty_and_zero_matrices(device, format, sizes):
    m, n, k = sizes
    x, b = np.zeros((m, k), np.float16), np.ones((k, n), np.float16)
    if device == "cuda":
        x, b = cute.to_device(x), cute.to_device(b)
    found = cute.to_host(from_dense(format)(x, b)).numpy()
    np.testing.assert_array_equal(found, np.zeros((m, n), np.float16), strict=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("format", ["CSR", "2:4"])
def test_empty_extents_on_each_target(arch, format):
    for m, k, *n in [(3, 0, 5), (3, 0), (0, 8, 5), (0, 8), (3, 8, 0), (0, 0, 0)]:
        with cute.target(arch):
            a = cute.SparseTensor.from_dense(np.zeros((m, k), np.float16), format)
            out = cute.spmm(a, np.ones((k, *n), np.float16), np.ones((m, *n), np.float16))
        np.testing.assert_array_equal(out, np.zeros((m, *n)))


def test_2_4_with_one_static_step():
    x, b = np.tile(np.float16([1, 0, 0, 2]), (3, 4)), normal((16, 8), np.float16)
    fixed = cute.make_tensor(b, cute.Layout(b.shape, cute.RowMajor))
    with cute.target("sm_80"):
        found = cute.spmm(cute.SparseTensor.from_dense(x, "2:4"), fixed)
    assert_close(found.numpy(), x, b, "f16")


def test_csr_padding_meets_no_infinity():
    b = np.array([[np.inf, np.nan], [1, 2], [np.inf, np.nan]])
    found = cute.spmm(cute.SparseTensor([3.0], ([0, 1, 1], [1]), (2, 3)), b)
    assert found.tolist() == [[3, 6], [0, 0]]


@on_each_device
@pytest.mark.parametrize("format", ["CSR", "2:4"])
def test_to_dense_returns_every_pattern(device, format):
    masks = [x for x in itertools.product((0, 1), repeat=4) if sum(x) <= 2]
    x = (np.tile(np.ravel(masks), (70, 2))[:, :87] * normal((70, 87))).astype(np.float16)
    x[5, 3], x[6, 7] = -0.0, np.nan
    found = run(device, lambda x: cute.SparseTensor.from_dense(x, format).to_dense(), x)
    np.testing.assert_array_equal(found, x, strict=True)


@pytest.mark.gpu
def test_large_uneven_csr_repeats_bit_for_bit():
    torch = pytest.importorskip("torch")
    lengths = np.random.default_rng(0).permutation(100_000 // np.arange(1, 3001))
    offsets, columns = (torch.from_numpy(x).cuda() for x in uneven(lengths, 2000))
    values, b = torch.randn(len(columns), device="cuda"), torch.randn(2000, 136, device="cuda")
    a = cute.SparseTensor(values, (offsets, columns), (3000, 2000))
    rows = torch.repeat_interleave(offsets.diff())
    dense = b.new_zeros(a.shape).double().index_put_((rows, columns), values.double(), True)
    first = cute.spmm(a, b)
    torch.testing.assert_close(first.double(), dense @ b.double(), rtol=0, atol=5e-3)
    assert all(torch.equal(first, cute.spmm(a, b)) for _ in range(3))


@pytest.mark.slow
def test_a_host_function_can_take_a_sparse_tensor():
    x, b = pruned(9, 24, "f32"), normal((24, 8))

    @cute.jit
    def twice(b, a):
        return cute.spmm(a, cute.matmul(b, cute.select(b, (1, 0))))

    assert_close(twice(b, cute.SparseTensor.from_dense(x)), x, b @ b.T, "f32")


@pytest.mark.slow
@pytest.mark.parametrize("tiling", structured.CONFIGS[:2], ids=lambda x: f"{x.m}x{x.n}")
def test_the_large_tiles_neither_spill_nor_serialise(nvrtc, tiling):
    """The compiler would warn of either, and warnings are errors."""
    a = [cute.Tensor((8, n, 256), t, dynamic=True) for n, t in ((64, "bf16"), (8, "u16"))]
    square = cute.Tensor((512, 512), "bf16", dynamic=True)
    (kernel,) = cute.compile(tiled_2_4(tiling).host(*a, square, square)).kernels
    assert kernel.spill_bytes == 0 and "HGMMA.SP" in kernel.asm["sass"]
