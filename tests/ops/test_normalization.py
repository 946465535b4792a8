"""Softmax and the norms against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest

import cute_py as cute
from cute_py.ops.normalization import kernels, problem, reductions
from cute_py.ops.normalization.heuristic import (
    RESIDENT_THREADS,
    BlockTiling,
    RowAccess,
    RowTiling,
    RowWorkload,
    choose_block_tiling,
    choose_tiling,
)
from cute_py.sim import SM_COUNT
from tests.devices import normal, on_each_device, run

OPERATIONS = ["softmax", "layer_norm", "rms_norm"]
EPS = {"layer_norm": 1e-5, "rms_norm": 1e-6}
REDUCTION_OPS = dict(
    zip(OPERATIONS, [reductions.Softmax, reductions.LayerNorm, reductions.RmsNorm], strict=True)
)
each_operation = pytest.mark.parametrize("name", OPERATIONS)
_TOLERANCES = {"float32": 4e-6, "float16": 6e-4, "bfloat16": 4e-3}


def exact(name, x, weight=None, bias=None, dim=-1):
    x = x.astype(float)
    with np.errstate(invalid="ignore"):
        if name == "softmax":
            powers = np.exp(x - x.max(dim, keepdims=True))
            return powers / powers.sum(dim, keepdims=True)
        x = x - x.mean(-1, keepdims=True) if name == "layer_norm" else x
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS[name])
    x = x if weight is None else x * weight.astype(float)
    return x if bias is None else x + bias.astype(float)


def assert_close(name, result, expected):
    """A softmax is right relative to each element, and a norm also relative to 1."""
    floor = 1e-5 if name != "softmax" else 6e-8 if result.dtype == np.float16 else 1e-30
    np.testing.assert_allclose(
        result.astype(float), expected, _TOLERANCES[result.dtype.name], floor
    )


def weights_for(name, length, dtype):
    return [normal(length, dtype, seed) for seed in range(1, 1 + [0, 2, 1][OPERATIONS.index(name)])]


def check(device, name, x, weights=None, function=None):
    weights = weights_for(name, x.shape[-1], x.dtype) if weights is None else weights
    result = run(device, function or getattr(cute.ops, name), x, *weights)
    assert result.dtype == x.dtype and result.shape == x.shape
    assert_close(name, result, exact(name, x, *weights))


def tiled(name, tiling):
    """Return the operation with a tiling of its own, to reach long rows' paths with short ones."""

    @cute.jit
    def operation(x, weight=None, bias=None, out=None):
        out = cute.empty(x.shape, like=x) if out is None else out
        rows = problem.make_problem(REDUCTION_OPS[name], [x, out], 1, (weight, bias))
        rows = replace(rows, eps=EPS.get(name, 0.0))
        if isinstance(tiling, BlockTiling):
            kernels.launch(replace(rows, block_tiling=tiling))
        else:
            kernels.launch_threads(replace(rows, tiling=tiling._replace(access=rows.tiling.access)))
        return out

    return operation


@on_each_device
@each_operation
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 1), "f32"),
        ((37, 7), "f16"),
        ((19, 64), "bf16"),
        ((9, 65), "bf16"),
        ((2, 3, 1000), "f16"),
        ((5, 2047), "f32"),
        ((300,), "f32"),
    ],
)
def test_short_rows(device, name, shape, dtype):
    check(device, name, normal(shape, dtype))


@each_operation
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    ("length", "dtype", "arch"),
    [
        (8192, "bf16", "sm_90a"),
        (12_000, "f32", "sm_90a"),
        (16_000, "f16", "sm_80"),
        (32_000, "bf16", "sm_90a"),
        (70_008, "bf16", "sm_90a"),
        (100_004, "f32", "sm_90a"),
        (20_001, "f32", "sm_90a"),
        (50_257, "bf16", "sm_90a"),
        (65_536, "f16", "sm_90a"),
        (300_001, "bf16", "sm_90a"),
        (16_001, "bf16", "sm_80"),
        (50_257, "f16", "sm_80"),
    ],
)
def test_long_rows(device, name, length, dtype, arch):
    with cute.target(arch):
        check(device, name, normal((2 if device == "cpu" else 3_000_000 // length, length), dtype))


@on_each_device
@pytest.mark.parametrize(
    ("name", "tiling", "length"),
    [
        ("softmax", RowTiling(32, 2, cluster=2), 515),
        ("softmax", RowTiling(32, 2, cluster=2, iterations=3), 771),
        ("softmax", RowTiling(32, 1, cluster=2, is_two_pass=True), 1203),
        ("layer_norm", RowTiling(16, 1, rows_per_block=2, is_two_pass=True), 403),
        ("layer_norm", RowTiling(64, 1, cluster=2, iterations=3), 601),
        ("layer_norm", RowTiling(32, 2, iterations=3), 301),
        ("rms_norm", RowTiling(64, 1, cluster=2, iterations=3), 1000),
        ("rms_norm", RowTiling(32, 2, rows_per_block=2, iterations=3), 259),
    ],
)
def test_every_path_in_place_keeps_to_its_rows(device, name, tiling, length):
    sm_count = 132 if device == "cuda" else SM_COUNT
    filling = RESIDENT_THREADS * sm_count // (tiling.threads * tiling.cluster)
    rows = 2 * filling + 3 if tiling.iterations > 1 or device == "cuda" else 9
    memory = normal((rows + 1, length + 8), "f16")
    x, weights, before = memory[:-1, :length], weights_for(name, length, "f16"), memory.copy()
    run(device, tiled(name, tiling), x, *weights, out=x)
    assert_close(name, x, exact(name, before[:-1, :length], *weights))
    before[:-1, :length] = x
    np.testing.assert_array_equal(memory, before)


@on_each_device
@each_operation
@pytest.mark.parametrize(
    ("length", "tiling"),
    [
        (8, None),
        (200, None),
        (1200, None),
        (1200, BlockTiling(1, 512, 32, cluster=4)),
        (1520, BlockTiling(1, 768, 32, cluster=2, chunks=3)),
        (1200, BlockTiling(2, 1024, 64, cluster=2, chunks=2)),
    ],
)
def test_tiles_in_place_keep_to_their_rows(device, name, length, tiling):
    memory = normal((20, length + 8), "f16")
    x, before = memory[:-1, :length], memory.copy()
    weights = [w[1:] for w in weights_for(name, length + 1, "f16")]  # not aligned
    run(device, tiled(name, tiling) if tiling else getattr(cute.ops, name), x, *weights, out=x)
    assert_close(name, x, exact(name, before[:-1, :length], *weights))
    before[:-1, :length] = x
    np.testing.assert_array_equal(memory, before)


@on_each_device
@pytest.mark.parametrize("name", OPERATIONS[:2])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[:, :, 1:], id="unaligned"),
        pytest.param(lambda x: x[:, :3, :131], id="nested rows"),
        pytest.param(lambda x: x[:, :, ::2], id="every other"),
        pytest.param(lambda x: x.transpose(0, 2, 1), id="transposed"),
        pytest.param(lambda x: np.broadcast_to(x[0, 0], (3, 139)), id="broadcast"),
    ],
)
def test_strides(device, name, view):
    check(device, name, view(normal((2, 4, 139), "f16")))


@each_operation
def test_negative_strides(name):
    x, weights = normal((9, 131)), [w[::-1] for w in weights_for(name, 131, "f32")]
    check("cpu", name, x[::-1], weights)
    check("cpu", name, x[:, ::-1], weights)


@on_each_device
@pytest.mark.parametrize(("shape", "dim"), [((3, 40, 35), 1), ((3, 5, 4), -3), ((700, 3), 0)])
def test_softmax_along_any_dim(device, shape, dim):
    x = normal(shape)
    assert_close("softmax", run(device, cute.ops.softmax, x, dim), exact("softmax", x, dim=dim))


@on_each_device
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("length", "tiling"),
    [
        (301, None),
        (304, None),
        (304, BlockTiling(1, 256, 32, cluster=4)),
        (304, BlockTiling(1, 512, 32, cluster=2, chunks=2)),
    ],
)
def test_softmax_of_infinities_and_extremes_is_torchs(device, dtype, length, tiling):
    x = normal((7, length), dtype)
    x[0, :290], x[1], x[2, 5], x[3, 299] = -np.inf, -np.inf, np.inf, np.nan
    x[4], x[5, 7], x[5, 8] = -3e38, 3e38, -3e38
    x[6] += 10_000
    check(device, "softmax", x, function=tiling and tiled("softmax", tiling))


@on_each_device
@pytest.mark.parametrize("length", [3000, 3001])
def test_layer_norm_loses_nothing_to_a_large_mean_or_an_outlier(device, length):
    x = normal((4, length))
    x[0] += 1e6
    x[1], x[2], x[3, 0] = 12345.678, -3.3e12, 1e5
    result = run(device, cute.ops.layer_norm, x)
    np.testing.assert_allclose(result[[0, 3]], exact("layer_norm", x)[[0, 3]], 4e-6, 1e-5)
    np.testing.assert_array_equal(result[1:3], 0)


@on_each_device
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("tiling", [None, BlockTiling(2, 512, 32, cluster=2, chunks=2)])
def test_layer_norm_of_means_on_both_sides_of_its_second_pass(device, dtype, tiling):
    x = normal((7, 1000), dtype)
    x[:-1] += np.array([[0], [2.7], [3], [7.5], [8.5], [100]], x.dtype)
    x[-1] = 0.1
    check(device, "layer_norm", x, function=tiling and tiled("layer_norm", tiling))


@on_each_device
def test_weights_may_be_wider_or_missing(device):
    x, weight = normal((3, 200), "bf16"), normal(200, "f32", 1)
    check(device, "layer_norm", x, [None, weight])
    check(device, "rms_norm", x, [weight])
    check(device, "rms_norm", x, [])


def test_eps_is_used():
    x = np.array([1, -1], np.float32)
    np.testing.assert_allclose(cute.ops.rms_norm(x, eps=3), x / 2, 1e-6)
    np.testing.assert_allclose(cute.ops.layer_norm(x, eps=15.0), x / 4, 1e-6)


@each_operation
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,)])
def test_empty(name, shape):
    assert getattr(cute.ops, name)(np.empty(shape, np.float16)).shape == shape


def test_softmax_of_one_number():
    assert cute.ops.softmax(np.array(3, np.float32)) == 1


def test_lengths_of_one_class_share_a_trace(capsys):
    @cute.jit
    def softmax(x):
        print("traced")
        return cute.ops.softmax(x)

    for rows, length in [(2, 131), (3, 133), (5, 255), (2, 257)]:
        check("cpu", "softmax", normal((rows, length)), function=softmax)
    assert capsys.readouterr().out.count("traced") == 2


@pytest.mark.parametrize("has_clusters", [False, True])
@pytest.mark.parametrize(
    "access",
    [RowAccess(), RowAccess(8), RowAccess(4, True), RowAccess(8, True), RowAccess(1, False, True)],
)
@pytest.mark.parametrize("inputs", [1, 2])
def test_every_choice_covers_its_rows_and_fits_a_block(has_clusters, access, inputs):
    for length in (2**i for i in range(7 if access.is_peeled else 0, 31)):
        for weight_bytes in (0, 2, 8):
            size, shared = 4 if access.vector == 4 else 2, (227 if has_clusters else 99) << 10
            limits = (
                cute.hardware.Target("sm_90" if has_clusters else "sm_86", 132),
                access.vector > 1,
            )
            tiling = choose_tiling(RowWorkload(length, access, inputs, size, weight_bytes, *limits))
            lanes, block = tiling.threads * tiling.cluster, tiling.threads * tiling.rows_per_block
            assert tiling.is_two_pass or lanes * tiling.vectors * access.vector >= length
            assert not access.is_peeled or lanes >= 2 * access.vector - 2
            assert block in range(32, 1025, 32) and tiling.vectors > 0
            assert tiling.cluster <= (8 if has_clusters else 1)
            kept = block * tiling.vectors * access.vector * (inputs * size + weight_bytes)
            assert tiling.iterations == 1 or (access.vector > 1 and kept < shared)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize(("size", "weight_bytes"), [(2, 0), (2, 2), (2, 8), (4, 0), (4, 8)])
def test_every_tile_covers_its_rows_and_few_serve_all_lengths(arch, size, weight_bytes):
    target, access = cute.hardware.Target(arch), RowAccess(16 // size)
    tilings = set()
    for length in range(8, 131_073, 8):
        work = RowWorkload(length, access, 1, size, weight_bytes, target, True)
        tiling = choose_block_tiling(work, weight_bytes > 0)
        assert tiling or (length > 16_384 and not target.has("clusters"))
        if tiling:
            assert length <= tiling.columns * tiling.cluster < max(1.5 * length, 1024)
            tilings.add(tiling)
    assert len(tilings) <= 48
    for tiling in tilings:
        assert tiling.columns * tiling.rows % (tiling.threads * access.vector * tiling.chunks) == 0
        assert tiling.rows * tiling.columns * size < target.max_shared_bytes


_X = normal((4, 8), "f16")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cute.ops.softmax(_X, 2), "`dim` from -2 to 1"),
        (lambda: cute.ops.softmax(np.ones(3)), "`x` is float64"),
        (lambda: cute.ops.softmax(3.0), "takes arrays"),
        (lambda: cute.ops.softmax(_X, out=_X[:2]), "has the shape"),
        (lambda: cute.ops.softmax(_X[:3], out=_X[1:]), "not element for element"),
        (lambda: cute.ops.softmax(_X, out=normal((4, 8), "bf16")), "`out` is bfloat16"),
        (lambda: cute.ops.rms_norm(_X, _X[0], out=_X), "overlaps `weight`"),
        (lambda: cute.ops.rms_norm(_X, normal(7, "f16")), r"shape \(8,\), not \(7,\)"),
        (lambda: cute.ops.rms_norm(_X, normal(8, "bf16")), "`weight` is bfloat16"),
        (lambda: cute.ops.rms_norm(_X, 1e-5), "`weight` is"),
        (lambda: cute.ops.layer_norm(_X, eps=None), "a number as `eps`"),
        (lambda: cute.ops.layer_norm(_X, (8,), _X[0], _X[1]), "not torch's `normalized_shape`"),
        (lambda: cute.ops.layer_norm(_X, [8]), "not torch's `normalized_shape`"),
        (lambda: cute.ops.rms_norm(_X, 8), "not torch's `normalized_shape`"),
        (lambda: cute.ops.softmax([1.0, 2.0]), r"(?s)holds a list.*np\.array"),
        (lambda: cute.ops.softmax((1.0, 2.0)), r"(?s)takes arrays.*np\.array"),
        (lambda: cute.ops.softmax(_X, axis=0), r"softmax\(x, dim=-1, \*, out=None\).*'axis'"),
        (lambda: cute.ops.layer_norm(_X, eps=-1.0), "at least 0"),
        (lambda: cute.ops.layer_norm(_X, None, normal((1, 8), "f16")), "`bias` has the shape"),
        (lambda: cute.ops.layer_norm(np.array(1, np.float32)), "0-d"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(cute.LaunchError, match=message):
        call()


@each_operation
@pytest.mark.parametrize("length", [1024, 5120, 50_257, 50_264])
def test_benchmark_shapes_compile_to_wide_accesses_without_spills(nvrtc, name, length):
    x, weight = (cute.Tensor(shape, "bf16", dynamic=True) for shape in [(4096, length), (length,)])
    weights = [weight] * len(weights_for(name, 1, "f32"))
    (kernel,) = cute.compile(getattr(cute.ops, name)(x, *weights)).kernels
    assert kernel.spill_bytes == 0 and "st.global.v4" in kernel.asm["ptx"]
    assert "MEMBAR" not in kernel.asm["sass"]
    assert kernel.registers <= 128 or nvrtc.nvrtc_version() != (13, 0)  # the one that was timed
    assert "ld.global.v4" in kernel.asm["ptx"].replace(".nc", "") or "LDGSTS" in kernel.asm["sass"]


@pytest.mark.gpu
@each_operation
def test_offsets_past_32_bits_and_equal_bits_on_each_run(name):
    import torch

    x = torch.empty((43_000, 50_257), dtype=torch.float16, device="cuda").normal_()
    weights = [torch.from_numpy(w).cuda() for w in weights_for(name, 50_257, "f16")]
    last, operation = x[-3:].cpu().numpy(), getattr(cute.ops, name)
    assert torch.equal(operation(x[:999], *weights), operation(x[:999], *weights))
    operation(x, *weights, out=x)
    expected = exact(name, last, *(w.cpu().numpy() for w in weights))
    assert_close(name, x[-3:].cpu().numpy(), expected)
