"""Each kernel with tilings that only large shapes would choose."""

import pytest

import cute_py as cute
from cute_py.hardware import Target
from cute_py.ops.gemm import ampere, hopper
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import WarpTiling
from tests.devices import on_each_device
from tests.ops.gemm.products import check, fused, on_each_device_slowly, operand, pair, tiled

K_MAJOR, MN_MAJOR = ("rows", "columns"), ("columns", "rows")


@on_each_device_slowly
@pytest.mark.parametrize(
    ("tiling", "dtype", "result", "forms", "n"),
    [
        (HopperConfig(128, 256, cluster=2, band=2), "bf16", "bf16", K_MAJOR, 520),
        (HopperConfig(128, 128, cluster=2, stages=2), "f16", "f16", MN_MAJOR, 264),
        (HopperConfig(64, 64, warpgroups=(1, 1), cluster=4), "bf16", "f32", K_MAJOR, 131),
        (HopperConfig(64, 128, warpgroups=(1, 2)), "bf16", "bf16", MN_MAJOR, 264),
        (HopperConfig(128, 128, 32, warpgroups=(2, 2)), "f16", "f16", K_MAJOR, 136),
        (HopperConfig(192, 48, warpgroups=(3, 1)), "bf16", "bf16", K_MAJOR, 104),
        (HopperConfig(256, 64, 128), "e4m3", "bf16", K_MAJOR, 72),
        (HopperConfig(128, 64, 128, splits=2), "s8", "s32", K_MAJOR, 70),
        (HopperConfig(128, 64, cluster=2, splits=4), "bf16", "bf16", MN_MAJOR, 67),
        (HopperConfig(128, 128, cluster=2, persistent=False), "f16", "f16", K_MAJOR, 264),
        (
            HopperConfig(64, 32, warpgroups=(1, 1), splits=3, persistent=False),
            "bf16",
            "f32",
            MN_MAJOR,
            67,
        ),
    ],
)
def test_hopper(device, tiling, dtype, result, forms, n):
    with cute.target("sm_90a"):
        function = tiled(hopper.gemm, tiling)
        check(device, function, *pair(300, n, 328, dtype, forms), result, repeats=2)


@on_each_device
@pytest.mark.parametrize("splits", [1, 3])
def test_hopper_transposed_with_batches_and_fusion(device, splits):
    a, b = operand((2, 11, 200), "bf16"), operand((200, 70), "bf16")
    function = tiled(
        hopper.gemm, HopperConfig(64, 16, warpgroups=(1, 1), splits=splits, swaps=True)
    )
    with cute.target("sm_90a"):
        check(device, function, a, b, **fused(11, 70))


@on_each_device_slowly
@pytest.mark.parametrize(
    ("dtype", "result", "forms"),
    [
        ("bf16", "bf16", K_MAJOR),
        ("f16", "f32", MN_MAJOR),
        ("s8", "s32", K_MAJOR),
        ("e4m3", "bf16", K_MAJOR),
        ("f32", "f32", K_MAJOR),
        ("f64", "f64", K_MAJOR),
        ("f64", "f64", MN_MAJOR),
    ],
)
@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_the_largest_warp_tilings(device, arch, dtype, result, forms):
    a, b = pair(130, 144, 8 + 640 // cute.Tensor((), dtype).dtype.bytes, dtype, forms)
    tiling = ampere.choose_tiling((4096, 4096, 4096, 1), cute.from_dlpack(a).dtype, Target(arch))
    with cute.target(arch):
        check(device, tiled(ampere.gemm, tiling), a, b, result)


@on_each_device
def test_the_last_band_of_rows_may_be_short(device):
    function = tiled(ampere.gemm, WarpTiling(16, 16, 16, (1, 1, 1), stages=2, band=2))
    a, b = operand((2, 40, 40), "f16"), operand((40, 24), "f16")
    with cute.target("sm_80"):
        check(device, function, a, b, **fused(40, 24))


@on_each_device
@pytest.mark.parametrize("splits", [1, 2])
def test_one_wave_rasterised_along_its_rows(device, splits):
    plan = HopperConfig(64, 16, warpgroups=(1, 1), splits=splits, defers_stores=False, band=1)
    with cute.target("sm_90a"):
        check(device, tiled(hopper.gemm, plan), *pair(300, 136, 128, "bf16", K_MAJOR), "bf16")
