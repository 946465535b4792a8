"""A user's function runs once for each element of a ragged result, and never on its padding."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.ops.gemm import ampere, hopper
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import WarpTiling
from tests.devices import on_each_device, run
from tests.ops.gemm.products import on_each_path, tiled

pytestmark = pytest.mark.filterwarnings("ignore:printf is a function call")
M, N, K = 5, 11, 160


def positive(v):
    assert v > 0
    return v


def shown(v):
    cute.printf("{:.0f}", v)
    return v


def bit_length(v):
    """For 0, this never ends."""
    rest, length = cute.int32(v), 1
    while rest != 1:
        rest, length = rest >> 1, length + 1
    return length


EPILOGUES = {
    "assert": (positive, lambda v: v),
    "divide": (lambda v: 100_000 // cute.int32(v), lambda v: 100_000 // v),
    "loop": (bit_length, lambda v: np.floor(np.log2(v)) + 1),
    "reciprocal": (lambda v: cute.int32(65_536 / v), lambda v: 65_536 // v),
}
KERNELS = {
    "hopper": ("sm_90a", cute.matmul),
    "transposed": (
        "sm_90a",
        tiled(hopper.gemm, HopperConfig(64, 16, warpgroups=(1, 1), swaps=True)),
    ),
    "cluster": ("sm_90a", tiled(hopper.gemm, HopperConfig(128, 16, cluster=2))),
    "split": ("sm_90a", tiled(hopper.gemm, HopperConfig(64, 16, warpgroups=(1, 1), splits=2))),
    "ampere": ("sm_80", cute.matmul),
    "warps along k": ("sm_80", tiled(ampere.gemm, WarpTiling(16, 16, 64, (1, 1, 4), 2))),
    "configured": ("sm_80", cute.Gemm(cute.CtaTile(128, [2, 2, 1]), 64, 32, 32)),
}


def product(device, kernel, epilogue):
    """Return a batch of products through `epilogue`, and their sums, which are not 0."""
    random = np.random.default_rng(0)
    a, b = (random.integers(1, 4, shape).astype(np.float16) for shape in [(2, M, K), (K, N)])
    out, (arch, function) = np.zeros((2, M, N), np.float32), KERNELS[kernel]
    with cute.target(arch):
        run(device, function, a, b, out, epilogue=epilogue)
    return out, a.astype(int) @ b.astype(int)


@on_each_device
@pytest.mark.parametrize(
    ("kernel", "name"),
    [*((kernel, "assert") for kernel in KERNELS), *(("split", x) for x in list(EPILOGUES)[1:])],
)
def test_a_product_does_not_fail_on_padding(device, kernel, name):
    epilogue, truth = EPILOGUES[name]
    result, sums = product(device, kernel, epilogue)
    np.testing.assert_array_equal(result, truth(sums))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_product_prints_each_element_once(kernel, capfd):
    _, sums = product("cpu", kernel, shown)
    assert sorted(map(int, capfd.readouterr().out.split())) == sorted(sums.flat)


@on_each_path
def test_a_true_element_still_fails(arch):
    a = np.float16([[1], [0]])
    with cute.target(arch), pytest.raises(cute.SimulationError, match="assert"):
        cute.matmul(a, a.T, epilogue=positive)


@on_each_path
@pytest.mark.parametrize("axes", [2, 3])
def test_a_convolution_prints_each_element_once(arch, axes, capfd):
    x, weight = np.ones((1, 8, *[3] * axes), np.float16), np.ones((3, 8, *[2] * axes), np.float16)
    convolve = getattr(cute.ops, f"conv{axes}d")
    with cute.target(arch):
        result = convolve(x, weight, np.float32([0, 1, 2]), padding=1, epilogue=shown)
    assert result.min() == 8 and result.max() == 8 * 2**axes + 2
    assert sorted(map(int, capfd.readouterr().out.split())) == sorted(result.flat)


def test_elementwise_prints_each_element_once(capfd):
    x = np.arange(1, 36, dtype=np.float32).reshape(5, 7)
    for view in (x, x[:, :6], x.T[::2]):
        cute.ops.elementwise(shown, view)
        assert sorted(map(int, capfd.readouterr().out.split())) == sorted(view.flat)
