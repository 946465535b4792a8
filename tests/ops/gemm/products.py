"""Operands amid poison, results amid guard bytes, and the float64 truth to compare them with."""

import ml_dtypes
import numpy as np
import pytest

import cute_py as cute
from cute_py.ops.gemm.dispatch import matmul_with
from cute_py.pipeline import vector_ready
from tests.devices import run

on_each_path = pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
# For sweeps that the quick tests leave to the GPU.
on_each_device_slowly = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)

FORMS = ("rows", "columns", "odd", "shifted", "strided")
_POISON, _MARGIN = 0xFF, 256  # NaN in every float type
# The error of a sum, as a share of the sum of its terms' magnitudes, by the operands' bytes.
_SUM_ERRORS = {1: 2.0**-9, 2: 2.0**-18, 4: 2.0**-20, 8: 2.0**-48}


def numpy_type(dtype):
    return cute.Tensor((), dtype).dtype.numpy


def poisoned(shape, dtype, form="rows"):
    """Return an array in one of FORMS, whose elements, gaps and surroundings are all poison."""
    dtype, strides = numpy_type(dtype), [0] * len(shape)
    order = list(reversed(range(len(shape))))
    if form == "columns":
        order[:2] = order[:2][::-1]
    step = dtype.itemsize * (2 if form == "strided" else 1)
    for axis in order:
        strides[axis] = step
        step = -(-step * shape[axis] // 16) * 16 + (dtype.itemsize if form == "odd" else 16)
    memory = np.full(step + 3 * _MARGIN, _POISON, np.uint8)
    start = _MARGIN + -memory.ctypes.data % _MARGIN + dtype.itemsize * (form == "shifted")
    return np.ndarray(shape, dtype, memory, start, strides)


def operand(shape, dtype, form="rows", seed=0):
    """Return random numbers amid poison."""
    array, random = poisoned(shape, dtype, form), np.random.default_rng([seed, *shape])
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        array[...] = random.integers(limits.min, limits.max, shape, endpoint=True)
    else:
        array[...] = random.standard_normal(shape)
    return array


def pair(m, n, k, dtype, forms=("rows", "columns")):
    """Return A (M, K) and B (K, N), by default both contiguous along K."""
    return operand((m, k), dtype, forms[0], 1), operand((k, n), dtype, forms[1], 2)


def truth(a, b, scale_a=1, scale_b=1, bias=0, epilogue=None, tf32=False, **_):
    """Return the result in float64, and how far from it a right one can be before it is rounded."""
    x, y, scale_a, scale_b, bias = (
        np.asarray(x, np.float64) for x in (a, b, scale_a, scale_b, bias)
    )
    scale = (scale_a[:, None] if scale_a.ndim == 1 and y.ndim > 1 else scale_a) * scale_b
    exact = x @ y * scale + bias
    share = 0 if a.dtype.kind in "iu" else 2.0**-9 if tf32 else _SUM_ERRORS[a.itemsize]
    error = abs(x) @ abs(y) * abs(scale) * share
    if epilogue or (scale != 1).any() or bias.any():
        error = error + (abs(exact) + abs(bias)) * 2.0 ** (-48 if a.itemsize == 8 else -21)
    if epilogue:  # whose slope is at most 1
        exact = np.vectorize(epilogue, [np.float64])(exact)
    return exact, error


def assert_right(result, a, b, **options):
    exact, error = truth(a, b, **options)
    assert result.shape == exact.shape
    if result.dtype.kind not in "iu":
        limits = ml_dtypes.finfo(result.dtype)
        error = (
            error + (abs(exact) + error) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
        )
    found = result.astype(np.float64)
    wrong = np.argwhere(~(abs(found - exact) <= error))
    if len(wrong):
        at = tuple(wrong[0])
        operands = [(x.dtype.name, x.shape, x.strides) for x in (a, b, result)]
        pytest.fail(
            f"{len(wrong)} of {exact.size} are wrong, from {wrong.min(0)} to {wrong.max(0)}: "
            f"{found[at]} for {exact[at]} ± {error[at]}, with {operands} and {list(options)}"
        )


def check(device, function, a, b, dtype=None, form="rows", repeats=1, **options):
    """Check a product into an `out` of `dtype`, its repeats, and the bytes round it."""

    def call(*args, **kwargs):
        assert function(*args, **kwargs) is args[2]

    shape, outputs = np.matmul(np.zeros(a.shape), np.zeros(b.shape)).shape, set()
    for _ in range(repeats):
        out = poisoned(shape, dtype or options.get("out_dtype") or a.dtype, form)
        run(device, call, a, b, out, **options)
        assert_right(out, a, b, **options)
        outputs.add(out.tobytes())
        assert_untouched(out)
    assert len(outputs) == 1


def assert_untouched(out):
    """Poison a `poisoned` array again, and check that all round it still is."""
    out.view(f"u{out.itemsize}")[...] = 256**out.itemsize - 1
    assert (out.base == _POISON).all(), f"it wrote outside {out.shape} with strides {out.strides}"


def tiled(kernel, tiling):
    """Return a function like `matmul` that uses one kernel and tiling."""
    return matmul_with(lambda problem: kernel(problem.with_operands(vector_ready), tiling))


def leaky(x):
    return x if x > 0 else 0.25 * x


def fused(m, n):
    """Return options that treat rows and columns differently."""
    return {"scale_a": operand((m, 1), "f32"), "bias": operand((n,), "f32"), "epilogue": leaky}
