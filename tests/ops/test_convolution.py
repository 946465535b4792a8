"""Convolutions against torch in float64, amid poison."""

import ml_dtypes
import numpy as np
import pytest

import cute_py as cute
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import WarpTiling
from tests.devices import on_each_device, run
from tests.ops.convolutions import planned
from tests.ops.gemm.products import leaky, on_each_device_slowly, on_each_path, operand, poisoned

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The error of a sum, as a share of the sum of its terms' magnitudes, by the operands' bytes.
_SUM_ERRORS = {2: 2.0**-18, 4: 2.0**-20, 8: 2.0**-48}


def array(shape, dtype, form, axes, seed=None):
    """Return random numbers, or with no seed poison. "dense" and "last" are channels-last."""
    channel = len(shape) - axes - 1
    make = poisoned if seed is None else lambda *args: operand(*args, seed)
    if form not in ("dense", "last"):
        return make(shape, dtype, form)
    stored = (*shape[:channel], *shape[channel + 1 :], shape[channel])
    made = make((int(np.prod(stored)),) if form == "dense" else stored, dtype, "rows")
    return np.moveaxis(made.reshape(stored), -1, channel)


def truth(x, weight, bias, epilogue=None, **spacing):
    """Return the result, and how far from it a right one can be."""
    convolve = getattr(torch.nn.functional, f"conv{weight.ndim - 2}d")
    wide = [torch.from_numpy(z.astype(np.float64)) for z in (x, weight, bias) if z is not None]
    exact, scale = (convolve(*zs, **spacing).numpy() for zs in (wide, map(abs, wide)))
    exact = np.vectorize(epilogue)(exact) if epilogue else exact
    limits = ml_dtypes.finfo(x.dtype)
    rounding = abs(exact) * float(limits.eps) * 0.51 + float(limits.smallest_subnormal)
    return exact, scale * _SUM_ERRORS[x.itemsize] + rounding


def check(device, x, weight, dtype="bf16", forms=("dense",) * 3, fused=False, plan=None, **spacing):
    """Check a convolution of arrays of these shapes, and the bytes round its result."""
    axes = len(weight) - 2
    x, weight = array(x, dtype, forms[0], axes, 1), array(weight, dtype, forms[1], axes, 2)
    bias, epilogue = (operand(weight.shape[:1], dtype), leaky) if fused else (None, None)
    exact, error = truth(x, weight, bias, epilogue, **spacing)
    out = array(exact.shape, dtype, forms[2], axes)
    function = planned(plan) if plan else getattr(cute.ops, f"conv{axes}d")
    run(device, function, x, weight, bias, epilogue=epilogue, out=out, **spacing)
    wrong = np.argwhere(~(abs(out.astype(np.float64) - exact) <= error))
    if len(wrong):
        at = tuple(wrong[0])
        pytest.fail(
            f"{len(wrong)} of {exact.shape} are wrong, from {wrong.min(0)} to {wrong.max(0)}: "
            f"{out[at]} for {exact[at]} at {at}, with {x.shape}, {weight.shape} and {spacing}"
        )
    out.view(f"u{out.itemsize}")[...] = 256**out.itemsize - 1
    while isinstance(out.base, np.ndarray):
        out = out.base
    assert (out == 0xFF).all(), "it wrote outside its result"


@on_each_device
@on_each_path
def test_images(device, arch):
    with cute.target(arch):
        check(device, (3, 72, 9, 7), (40, 72, 3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))


@on_each_device_slowly
@on_each_path
def test_volumes_with_a_bias_and_an_epilogue(device, arch):
    spacing = {"stride": (1, 2, 3), "padding": (1, 0, 2), "dilation": (2, 1, 1)}
    with cute.target(arch):
        check(device, (2, 16, 4, 7, 8), (24, 16, 2, 3, 3), "f16", fused=True, **spacing)


@on_each_device_slowly
@on_each_path
def test_three_channels_with_poison_between_pixels(device, arch):
    with cute.target(arch):
        forms = ("last", "last", "dense")
        check(device, (2, 3, 9, 10), (5, 3, 4, 3), "f16", forms, padding="same")


@on_each_device_slowly
def test_one_image_with_any_strides(device):
    check(device, (5, 8, 9), (7, 5, 3, 3), forms=("odd", "rows", "strided"), padding="valid")


@on_each_device_slowly
def test_one_channel_of_float32(device):
    check(device, (2, 1, 6, 7), (9, 1, 3, 3), "f32", ("last", "last", "dense"), True, padding=1)


@on_each_device_slowly
def test_what_tma_cannot_follow_is_gathered(device):
    check(device, (2, 8, 20, 30), (8, 8, 2, 3), stride=(1, 9), padding=1)


@on_each_device_slowly
@pytest.mark.parametrize(
    "plan",
    [
        HopperConfig(256, 64),
        HopperConfig(192, 128, warpgroups=(3, 1), cluster=2),
        HopperConfig(128, 64, splits=4),
        WarpTiling(128, 128, 64, (4, 2, 1)),
    ],
    ids=str,
)
def test_tilings(device, plan):
    check(device, (5, 80, 11, 13), (136, 80, 3, 3), fused=True, plan=plan, padding=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "weight", "stride"),
    [((21, 64, 55, 57), (64, 64, 3, 3), 1), ((3, 128, 9, 27, 29), (264, 128, 3, 3, 3), 2)],
)
def test_many_tiles(x, weight, stride):
    check("cuda", x, weight, stride=stride, padding=1)


@pytest.mark.slow
@on_each_path
@pytest.mark.parametrize("seed", range(24))
def test_random_layers(arch, seed):
    random = np.random.default_rng(seed)
    axes, channels, filters = 2 + seed % 2, *random.choice([1, 3, 5, 8, 24, 65], 2).tolist()
    taps, stride, padding, dilation, slack = random.integers(1, 4, (5, axes))
    padding = padding - 1
    extents = np.maximum((taps - 1) * dilation + 1 - 2 * padding, 1) + 2 * (slack - 1)
    forms = random.choice(["dense", "last", "rows", "odd", "shifted", "strided"], 3)
    with cute.target(arch):
        check(
            *("cpu", (1 + seed % 3, channels, *extents.tolist())),
            (filters, channels, *taps.tolist()),
            ["bf16", "f16", "bf16", "f32", "f64"][seed % 5],
            forms,
            fused=seed % 4 < 2,
            stride=stride.tolist(),
            padding=padding.tolist(),
            dilation=tuple(dilation),
        )


def half(*shape):
    return torch.ones(shape, dtype=torch.float16)


@pytest.mark.parametrize("memory", [torch.channels_last, torch.contiguous_format])
def test_a_new_result_is_laid_out_like_the_input(memory):
    x, weight = half(2, 8, 4, 5).to(memory_format=memory), half(16, 8, 3, 3)
    y = cute.ops.conv2d(x, weight, None, [1, 2], (1,))
    assert y.is_contiguous(memory_format=memory)
    assert torch.equal(y, torch.nn.functional.conv2d(x, weight, None, [1, 2], (1,)))


@pytest.mark.slow
def test_a_trace_follows_the_sizes_and_a_list_that_changes():
    weight, stride = half(8, 8, 3, 3).to(memory_format=torch.channels_last), [1, 1]
    for shape, stride[1] in [((2, 8, 5, 6), 1), ((3, 8, 7, 4), 1), ((3, 8, 7, 4), 2)]:
        x = half(*shape).to(memory_format=torch.channels_last)
        expected = torch.nn.functional.conv2d(x, weight, None, stride, 1)
        assert torch.equal(cute.ops.conv2d(x, weight, None, stride, 1), expected)


def test_an_empty_batch():
    assert cute.ops.conv3d(half(0, 2, 3, 4, 5), half(6, 2, 3, 3, 3)).shape == (0, 6, 1, 2, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": half(2, 4, 5, 5).int()}, "`x` is int32"),
        ({"weight": half(6, 4, 3, 3).float()}, "`weight` is float32, but `x` is float16"),
        ({"weight": half(6, 2, 3, 3)}, r"\(2, 4, 5, 5\) and \(6, 2, 3, 3\)"),
        ({"x": half(5, 5)}, r"takes `x` as \(N, C, H, W\)"),
        ({"weight": half(6, 4, 0, 3)}, "no empty image or filter"),
        ({"x": half(2, 4, 5, 2)}, r"filter \(3, 3\).*is larger than.*=2"),
        ({"bias": half(4)}, r"one entry for each filter.*\(4,\)"),
        ({"bias": 1.5}, "`bias` is 1.5"),
        ({"stride": 0}, "`stride` takes whole numbers from 1, not 0"),
        ({"stride": (1, 1, 1)}, "each of 2 axes"),
        ({"dilation": 1.5}, "`dilation` takes whole numbers"),
        ({"padding": (1, -1)}, "`padding` takes whole numbers from 0"),
        ({"padding": "full"}, '"same" or "valid"'),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"epilogue": 1}, "`epilogue` is a function"),
        ({"out": half(2, 6, 5, 5)}, r"has the shape \(2, 6, 3, 3\)"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(cute.LaunchError, match=message):
        cute.ops.conv2d(**{"x": half(2, 4, 5, 5), "weight": half(6, 4, 3, 3), **change})


def test_an_out_that_overlaps_the_input_is_refused():
    x = half(2, 4, 5, 5)
    with pytest.raises(cute.LaunchError, match="`out` overlaps `x`"):
        cute.ops.conv2d(x, half(4, 4, 1, 1), out=x)


@pytest.mark.slow
def test_the_producer_finds_its_first_pixel_once_a_tile(nvrtc):
    x, weight = (
        half(*shape).to(memory_format=torch.channels_last_3d)
        for shape in ((16, 128, 8, 28, 28), (128, 128, 3, 3, 3))
    )
    compiled = cute.compile(cute.ops.conv3d, x, weight, padding=1, arch="sm_90a")
    assert "UTMALDG.5D.IM2COL" in compiled.asm["sass"]
    step = compiled.asm["cuda"].partition("for (int k = 0; k < 54")[2].partition("arrive_expect")[0]
    assert "tma_load_im2col_5d" in step and "/ t_" not in step and "% t_" not in step
