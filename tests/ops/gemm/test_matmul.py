"""`matmul`'s types, shapes and strides."""

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run
from tests.ops.gemm.products import (
    assert_right,
    check,
    on_each_device_slowly,
    on_each_path,
    operand,
    pair,
)


@on_each_device
@pytest.mark.parametrize(
    ("arch", "first", "second", "result"),
    [
        *((arch, x, x, x) for arch in ("sm_90a", "sm_80") for x in ("f16", "bf16")),
        *(("sm_90a", x, x, x) for x in ("f32", "f64")),
        *((arch, "s8", x, "s32") for arch in ("sm_90a", "sm_80") for x in ("s8", "u8")),
        *((arch, "e4m3", "e5m2", "bf16") for arch in ("sm_90a", "sm_89", "sm_80")),
    ],
)
def test_each_type(device, arch, first, second, result):
    a, b = operand((35, 150), first), operand((150, 40), second, "columns")
    with cute.target(arch):
        check(device, cute.matmul, a, b, result)


@on_each_device
@on_each_path
def test_tf32_is_used_only_when_asked_for(device, arch):
    a, b = pair(20, 24, 40, "f32")
    with cute.target(arch):
        result = run(device, cute.matmul, a, b, tf32=True)
    assert_right(result, a, b, tf32=True)
    assert result.dtype == np.float32
    assert abs(result - a.astype(float) @ b.astype(float)).max() > 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_90a", "sm_89"])
def test_long_float8_sums_keep_their_small_terms(arch):
    a, b = pair(128, 128, 16384, "e4m3")
    a[...], b[...] = abs(a), abs(b)
    with cute.target(arch):
        result = run("cuda", cute.matmul, a, b, out_dtype=cute.float32)
    np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), rtol=2e-3)


@on_each_device_slowly
@on_each_path
@pytest.mark.parametrize(
    ("forms", "dtype", "result"),
    [
        (("rows", "rows", "rows"), "f16", "f16"),
        (("columns", "rows", "odd"), "bf16", "bf16"),
        (("columns", "columns", "columns"), "f16", "f16"),
        (("odd", "shifted", "strided"), "bf16", "bf16"),
        (("strided", "rows", "shifted"), "u8", "s32"),
    ],
)
def test_any_strides(device, arch, forms, dtype, result):
    with cute.target(arch):
        check(device, cute.matmul, *pair(136, 200, 88, dtype, forms), result, forms[2])


@on_each_path
def test_reversed_and_repeated_rows(arch):
    a, b = pair(9, 16, 24, "f16")
    with cute.target(arch):
        for x, y in (a[::-1], b[::-1, ::-1]), (np.broadcast_to(a[0], a.shape), b):
            assert_right(cute.matmul(x, y), x, y)
        out = np.zeros((9, 16), np.float16)[::-1, ::-1]
        assert_right(cute.matmul(a, b, out), a, b)


@on_each_device_slowly
@on_each_path
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((3, 20, 24), (3, 24, 16)),
        ((3, 20, 24), (24, 16)),
        ((2, 1, 5, 24), (3, 24, 7)),
        ((24,), (2, 24, 16)),
        ((2, 20, 24), (24,)),
        ((24,), (24,)),
        ((1, 1), (1, 1)),
        ((9, 1), (1, 8)),
    ],
)
def test_batches_vectors_and_extents_of_one(device, arch, first, second):
    with cute.target(arch):
        check(device, cute.matmul, operand(first, "f16", seed=1), operand(second, "f16", seed=2))


@on_each_device
@on_each_path
def test_empty_extents(device, arch):
    shapes = [((0, 3), (3, 5)), ((5, 3), (3, 0)), ((0, 5, 3), (3, 2)), ((5, 0), (0, 3))]
    with cute.target(arch):
        for first, second in shapes:
            a, b = np.ones(first, np.float16), np.ones(second, np.float16)
            check(device, cute.matmul, a, b, bias=2.0)


def test_returns_the_kind_of_array_it_was_given():
    torch = pytest.importorskip("torch")
    a, b = torch.randn(40, 24).bfloat16(), torch.randn(16, 24).bfloat16()
    c = cute.matmul(a.requires_grad_(), b.T, out_dtype=torch.bfloat16)
    torch.testing.assert_close(c, (a.detach().double() @ b.double().T).bfloat16())
    assert cute.matmul(a, b.T, c, out_dtype=torch.bfloat16) is c
    assert isinstance(cute.matmul(cute.from_dlpack(a), b.T), cute.Tensor)


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("sm_90a", "bf16", "HGMMA"),
        ("sm_90", "bf16", "HMMA"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((x, "bf16", "HMMA") for x in ("sm_80", "sm_89", "sm_100", "sm_120")),
                ("sm_80", "s8", "IMMA"),
                ("sm_80", "tf32", "HMMA"),
                ("sm_89", "e4m3", "QMMA"),
                ("sm_90a", "f32", "FFMA"),
                ("sm_90a", "f64", "DMMA"),
            ]
        ),
    ],
)
def test_machine_code(nvrtc, arch, dtype, instruction):
    a = cute.Tensor((4096, 4096), dtype, dynamic=True)
    b = cute.Tensor((4096, 4096), dtype, cute.ColMajor, dynamic=True)
    compiled = cute.compile(cute.matmul(a, b), arch=arch)
    binary, sass = compiled.kernels[0].binary, compiled.asm["sass"]
    assert instruction in sass
    assert instruction == "HGMMA" or "STG.E.128" in sass
    assert (binary.spill_bytes, binary.stack_bytes, binary.serialized_wgmma) == (0, 0, ())


@pytest.mark.parametrize("k", [256, 512])
def test_a_short_static_k_does_not_spill_the_producers_registers(nvrtc, k):
    a, b = cute.Tensor((4096, k), "f16"), cute.Tensor((k, 4096), "f16")
    (kernel,) = cute.compile(cute.matmul(a, b), arch="sm_90a").kernels
    assert kernel.spill_bytes == 0


@pytest.mark.slow
def test_a_heavy_epilogue_does_not_spill_into_ragged_rows(nvrtc):
    a, b, bias = (cute.Tensor(shape, "bf16") for shape in ((4097, 4099), (4099, 4095), (4095,)))

    def gelu(x):
        return 0.5 * x * (1 + cute.math.tanh(0.8 * (x + 0.045 * x * x * x)))

    call = cute.matmul(a, b, bias=bias, epilogue=gelu)
    assert not any(kernel.spill_bytes for kernel in cute.compile(call).kernels)
