"""On sm_75, which has no `cp.async`, a ready kernel works or names the GPU that it needs."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal
from tests.ops import test_normalization as rows

HALF = np.ones((1, 8, 8, 64), np.float16)


@pytest.fixture(autouse=True)
def turing():
    with cute.target("sm_75"):
        yield


@pytest.mark.parametrize(
    "call",
    [
        lambda: cute.matmul(HALF, HALF[0, 0].T),
        lambda: cute.Gemm(cute.CtaTile(128, [2, 2, 1]), 32, 32, 32)(HALF, HALF[0, 0].T),
        lambda: cute.ops.conv2d(HALF, HALF),
        lambda: cute.ops.attention(HALF, HALF, HALF),
        lambda: cute.spmm(cute.SparseTensor.from_dense(0 * HALF[0, 0], "2:4"), HALF[0, 0].T),
    ],
)
def test_tensor_core_kernels_are_refused(call):
    with pytest.raises(cute.LaunchError, match="needs sm_80 or later") as raised:
        call()
    assert raised.value.line.file == __file__


@rows.each_operation
def test_rows_that_later_gpus_prefetch(name):
    x = normal((1, 8191), "bf16")
    rows.check("cpu", name, x, rows.weights_for(name, 8191, "f32"))


def test_csr_and_copies():
    a, b = normal((4, 300)), normal((300, 64), seed=1)
    np.testing.assert_allclose(cute.spmm(cute.SparseTensor.from_dense(a), b), a @ b, atol=1e-4)
    np.testing.assert_array_equal(cute.ops.transpose(b), b.T)


@tile.kernel
def gemm(a, b, c, stages: cute.Constexpr):
    acc = tile.zeros((32, 32))
    lines = tile.tiles(a, (32, 16), (0, None)), tile.tiles(b, (16, 32), (None, 0))
    for _, left, right in tile.pipeline(*lines, stages=stages):
        acc += left @ right
    tile.store(c, acc)


@pytest.mark.parametrize("stages", [2, 4])
def test_a_pipeline_takes_plain_copies(stages):
    a, b, c = normal((30, 72), "f16"), normal((72, 32), "f16", 1), normal((30, 32))
    gemm.launch(a, b, c, stages, grid=1)
    np.testing.assert_allclose(c, a.astype(float) @ b, atol=1e-4)


def test_they_compile(nvrtc):
    x = cute.Tensor((64, 64), "bf16")
    for call in (cute.ops.softmax(x), cute.ops.layer_norm(x), gemm.launch(x, x, x, 3, grid=1)):
        assert ".target sm_75" in cute.compile(call, arch="sm_75").asm["ptx"]


def test_a_pipeline_that_asks_for_cp_async_is_refused():
    @tile.kernel
    def kernel(x):
        for _ in tile.pipeline(tile.tiles(x, 32), instruction="cp.async"):
            pass

    with pytest.raises(cute.TraceError, match="needs sm_80 or later"):
        kernel.launch(normal(64), grid=1)
