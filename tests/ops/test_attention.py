"""`cute.ops.attention` against torch in float64."""

import contextlib

import numpy as np
import pytest
import torch

import cute_py as cute
from cute_py.ops.flash_attention.scheduler import AttentionConfig, AttentionScheduler
from tests.devices import normal, on_each_device, run
from tests.ops.attentions import assert_close, exact, inputs, tiled
from tests.ops.gemm.products import on_each_device_slowly

on_each_path = pytest.mark.parametrize("arch", [None, "sm_80"])


def attention(device, arch, q, k, v, *options, out=None):
    if out is None:
        out = cute.empty(q.shape, like=q)
        out[...] = np.nan
    with cute.target(arch) if arch else contextlib.nullcontext():
        run(device, cute.ops.attention, q, k, v, *options, out=out)
    return out


def check(device, arch, q, k, v, *options, out=None):
    assert_close(attention(device, arch, q, k, v, *options, out=out), exact(q, k, v, *options))


@on_each_device
@on_each_path
def test_grouped_causal_heads_with_ragged_ends(device, arch):
    check(device, arch, *inputs(70, 130, batch=2, heads=(4, 2)), True)


@on_each_device_slowly
@pytest.mark.parametrize(
    ("arch", "dim", "dtype", "causal"),
    [
        (None, 128, "f16", False),
        (None, 128, "bf16", True),
        (None, 256, "bf16", True),
        ("sm_80", 128, "bf16", False),
        ("sm_80", 256, "f16", True),
    ],
)
def test_dims_types_and_lengths(device, arch, dim, dtype, causal):
    for queries, keys in [(129, 391), (391, 129), (256, 256), (1, 1)]:
        check(device, arch, *inputs(queries, keys, dim, dtype, heads=(2, 1)), causal)


@on_each_device_slowly
@pytest.mark.parametrize(
    ("dim", "causal", "tiling"),
    [
        (64, True, AttentionConfig(192, 128, stages=3, band_waves=1)),
        (128, False, AttentionConfig(128, 176)),
        (256, False, AttentionConfig(128, 64, subtile=128)),
    ],
)
def test_blocks_take_several_tiles(device, dim, causal, tiling):
    """A GPU has enough heads for several waves."""
    q, k, v = inputs(650, 400, dim, heads=(3 if device == "cpu" else 75, 1))
    out = normal(q.shape, "f16")
    run(device, tiled, q, k, v, out, causal, tiling)
    assert_close(out, exact(q, k, v, causal))


@on_each_device_slowly
@on_each_path
def test_huge_and_infinite_scores(device, arch):
    q, k, v = inputs(16, 200, dtype="bf16", heads=(1, 1))
    q[..., 0], k[..., 0] = 0, 0
    q[0, 0, :8] *= (10.0 ** np.array([4, 6, 7, 8, 9, 12, 20, 30]))[:, None].astype(q.dtype)
    # Products that overflow to -inf: a whole first step, in either order, and all of one row.
    k[0, 0, :64, 0], k[0, 0, 128:, 0], q[0, 0, 8, 0] = -1e30, -1e30, 1e30
    k[..., 1], q[..., 1], q[0, 0, 9, 1] = -1e30, 0, 1e30
    expected = exact(q, k, v)
    expected[0, 0, 9] = 0
    assert_close(attention(device, arch, q, k, v), expected)


@on_each_device_slowly
def test_the_largest_float16_scores(device):
    q, k, v = inputs(8, 150)
    q[...], k[...] = np.sign(q) * 60000, k * 10000
    check(device, None, q, k, v, True)


@on_each_device_slowly
@pytest.mark.parametrize("scale", [0, -3.0])
def test_scales(device, scale):
    check(device, None, *inputs(40, 150), True, scale)


@on_each_device_slowly
@on_each_path
def test_views_and_what_lies_round_them(device, arch):
    """The arrays are parts of (batch, sequence, heads, dim), among NaN."""

    def among_nan(x):
        whole = normal((1, x.shape[2] + 9, x.shape[1], 80), "f16")
        whole[...] = np.nan
        view = whole.transpose(0, 2, 1, 3)[:, :, 3:-6, 8:72]
        view[...] = x
        return whole, view

    q, k, v = (among_nan(x)[1] for x in inputs(33, 70, heads=(2, 2)))
    whole, out = among_nan(q)
    check(device, arch, q, k, v, True, out=out)
    assert np.isnan(whole).sum() == whole.size - out.size


@on_each_device_slowly
def test_strides_that_need_a_copy(device):
    q, k, v = inputs(20, 40, heads=(2, 2))
    k = np.ascontiguousarray(k.swapaxes(2, 3)).swapaxes(2, 3)
    v = np.broadcast_to(v[:, :1], v.shape)
    check(device, None, q, k, v, True, out=normal((1, 2, 20, 65), "f16")[..., 1:])


@pytest.mark.slow
def test_aligned_views_are_read_in_place(nvrtc):
    strides = (300 * 4 * 128, 128, 4 * 128, 1)
    x = cute.Tensor((2, 4, 300, 128), "bf16", cute.Layout((2, 4, 300, 128), strides), dynamic=True)
    (kernel,) = cute.compile(cute.ops.attention(x, x, x)).kernels
    assert (kernel.spill_bytes, kernel.binary.serialized_wgmma) == (0, ())


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_the_softmax_lies_between_a_product_and_its_wait(nvrtc, dim, causal):
    x = cute.Tensor((4, 16, 8192, dim), "bf16", dynamic=True)
    (kernel,) = cute.compile(cute.ops.attention(x, x, x, causal)).kernels
    assert (kernel.spill_bytes, kernel.binary.serialized_wgmma) == (0, ())
    _, *steps = kernel.asm["sass"].split("WARPGROUP.DEPBAR.LE gsb0, 0x1")
    assert steps and all(x.partition("WARPGROUP.DEPBAR")[0].count("MUFU.EX2") >= 32 for x in steps)


@pytest.mark.parametrize("shape", [(0, 2, 5, 64), (1, 0, 5, 64), (1, 2, 0, 64)])
def test_no_queries(shape):
    q, k = torch.ones(shape).half(), torch.ones(*shape[:2], 3, 64).half()
    assert cute.ops.attention(q, k, k).shape == shape


def test_no_keys_give_zeros():
    q, k, v = inputs(5, 0)
    assert (attention("cpu", None, q, k, v) == 0).all()


@pytest.mark.slow
def test_the_result_is_a_new_array_of_the_same_kind():
    q, k, v = inputs(5, 9)
    result = cute.ops.attention(*map(torch.from_numpy, (q, k, v)), scale=np.float64(0.2))
    assert result.is_contiguous() and result.dtype == torch.float16
    assert_close(result.numpy(), exact(q, k, v, scale=0.2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": None}, "takes arrays, but `q`"),
        ({"q": normal((1, 4, 8, 64))}, "`q` is float32"),
        ({"k": normal((1, 2, 8, 64), "bf16")}, "one element type"),
        ({"q": normal((4, 8, 64), "f16")}, r"`q` has the shape \(4, 8, 64\)"),
        ({"v": normal((1, 2, 9, 64), "f16")}, "keys and values of one shape"),
        ({"q": normal((2, 4, 8, 64), "f16")}, "same batch and dim"),
        ({"q": normal((1, 3, 8, 64), "f16")}, "heads of the keys to divide"),
        (dict(zip("qkv", inputs(8, 8, dim=96), strict=True)), "dim of 64, 128 or 256"),
        ({"causal": "yes"}, "True or False"),
        ({"causal": 0.125}, "True or False"),
        ({"causal": np.ones((8, 8), bool)}, "True or False"),
        ({"scale": "1"}, "a number as `scale`"),
        ({"scale": np.ones(2)}, "a number as `scale`"),
        ({"scale": float("nan")}, "not nan"),
        ({"scale": float("inf")}, "not inf"),
        ({"out": normal((1, 4, 9, 64), "f16")}, "has the shape"),
        ({"out": normal((1, 4, 8, 64), "s32")}, "`out` is int32"),
    ],
)
def test_refusals(changes, message):
    arguments = dict(zip("qkv", inputs(8, 8, heads=(4, 2)), strict=True))
    with pytest.raises(cute.LaunchError, match=message):
        cute.ops.attention(**arguments | changes)


def test_out_may_not_be_an_input():
    q, k, v = inputs(8, 8)
    with pytest.raises(cute.LaunchError, match="overlaps `k`"):
        cute.ops.attention(q, k, v, out=k)


@cute.kernel
def dealing_kernel(schedule, visits, steps):
    for work in schedule:
        cute.atomic(visits, (work.batch, work.head, work.tile)).add(1)
        cute.atomic(steps, cute.block_idx().x).add(work.key_tiles)


@cute.jit
def deal(q, visits, steps, causal: cute.Constexpr):
    schedule = AttentionScheduler.of(q, q, causal, AttentionConfig(128, 128))
    dealing_kernel.launch(schedule, visits, steps, grid=schedule.grid, block=1)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_each_tile_is_dealt_once_and_the_blocks_get_like_shares(causal):
    for shape in [(1, 1, 1), (1, 3, 2), (3, 5, 7), (2, 7, 4), (1, 2, 33)]:
        visits = np.zeros(shape, np.int32)
        steps = np.zeros(cute.target_of(visits).sm_count, np.int32)
        deal(np.empty((*shape[:2], 128 * shape[2] - 5, 1)), visits, steps, causal)
        assert (visits == 1).all()
        assert np.ptp(steps) <= shape[2]


@pytest.mark.parametrize("causal", [False, True])
def test_a_static_layout_with_one_tile_of_keys(causal):
    v = np.arange(8, dtype=np.float16).repeat(64).reshape(1, 1, 8, 64)
    fixed = [cute.make_tensor(x, cute.Layout(v.shape, cute.RowMajor)) for x in (0 * v, v, v)]
    means = np.arange(8) / 2 if causal else np.full(8, 3.5)
    found = cute.ops.attention(*fixed, causal).numpy()
    np.testing.assert_allclose(found[0, 0], means.repeat(64).reshape(8, 64), 1e-3)
