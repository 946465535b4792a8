"""Scales, bias, epilogues and the type of the result."""

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device
from tests.ops.gemm.products import (
    assert_right,
    check,
    leaky,
    on_each_device_slowly,
    on_each_path,
    operand,
    pair,
)

M, N, K = 70, 40, 48


def clipped(x):
    if x > 3:
        return 3
    return x


@on_each_device
@on_each_path
def test_scales_then_bias_then_the_epilogue(device, arch):
    scales = {"scale_a": operand((M,), "f32"), "scale_b": operand((N,), "f32")}
    options = {"bias": operand((N,), "bf16", seed=3), "epilogue": lambda x: max(x, 0), **scales}
    with cute.target(arch):
        check(device, cute.matmul, *pair(M, N, K, "e4m3"), "bf16", **options)


CASES = {
    "numbers": ("e5m2", "bf16", {"scale_a": 0.5, "scale_b": 3, "bias": -1.5}),
    "per tensor": ("e4m3", "bf16", {"scale_a": (), "scale_b": (1, 1)}),
    "per row": ("s8", "f32", {"scale_a": (M, 1), "scale_b": (1, N)}),
    "integer scale": ("u8", "f32", {"scale_b": 100_000}),
    "bias of rows": ("f16", "f16", {"bias": (M, 1), "epilogue": cute.math.tanh}),
    "whole bias": ("bf16", "bf16", {"bias": (M, N), "epilogue": leaky}),
    "integer bias": ("u8", "s32", {"bias": 7, "epilogue": lambda x: min(x, 800_000)}),
    "statements": ("f16", "f32", {"epilogue": clipped, "out_dtype": cute.float32}),
    "float8 result": ("bf16", "e4m3", {"out_dtype": "e4m3"}),
    "float64": ("f64", "f64", {"scale_a": np.float64(0.1), "bias": 0.1, "epilogue": leaky}),
}


@on_each_device_slowly
@on_each_path
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_term(device, arch, case):
    dtype, result, given = CASES[case]
    options = {k: operand(x, "f32", seed=3) if type(x) is tuple else x for k, x in given.items()}
    with cute.target(arch):
        check(device, cute.matmul, *pair(M, N, K, dtype), result, **options)


@on_each_device_slowly
@on_each_path
def test_terms_broadcast_over_batches(device, arch):
    a, b = operand((2, 3, 9, K), "f16"), operand((3, K, N), "f16")
    options = {"scale_a": operand((2, 1, 9, 1), "f32"), "bias": operand((3, 1, N), "f16")}
    with cute.target(arch):
        check(device, cute.matmul, a, b, form="columns", **options)


def test_a_closure_is_traced_again_for_another_value():
    a, b = pair(4, 8, 8, "f16")
    for epilogue in map(lambda top: lambda x: min(x, top), (0.5, 2.0)):
        assert_right(cute.matmul(a, b, epilogue=epilogue), a, b, epilogue=epilogue)


def test_a_float_epilogue_of_integers_needs_the_result_type():
    a = np.ones((1, 3), np.int8)
    with pytest.raises(cute.TraceError, match="returns a float"):
        cute.matmul(a, a.T, epilogue=lambda x: x / 2)
    assert cute.matmul(a, a.T, epilogue=lambda x: x / 2, out_dtype="f32") == 1.5
    assert cute.matmul(a, a.T, epilogue=lambda x: x // 2 if x > 0 else 0) == 1


@on_each_path
@pytest.mark.parametrize("bias", [2**33, np.int64(-(2**33)), np.full(1, 2**32 - 1, np.uint32)])
def test_a_bias_wider_than_int32_is_never_dropped(arch, bias):
    a = np.ones((1, 3), np.int8)
    with cute.target(arch):
        assert cute.matmul(a, a.T, bias=np.int64(5)) == 8
        with pytest.raises(cute.LaunchError, match="does not fit in the int32"):
            cute.matmul(a, a.T, bias=bias)
        assert cute.matmul(a, a.T, bias=bias, out_dtype="s64") == np.int64(3) + bias


def test_a_sum_that_outgrows_int32_wraps_only_on_request():
    a, exact = np.full((1, 34_000), 255, np.uint8), 34_000 * 255 * 255
    assert cute.matmul(a, a.T // 2) == 34_000 * 255 * 127
    with pytest.raises(cute.SimulationError, match="overflows int32"):
        cute.matmul(a, a.T)
    assert cute.matmul(a, a.T, out_dtype="s32") == exact - 2**32


def test_an_epilogue_that_uses_torch_is_told_where_tensors_go():
    torch, a = pytest.importorskip("torch"), np.ones((1, 8), np.float16)
    for epilogue in (lambda v: v * torch.tensor(2.0), torch.relu):
        with pytest.raises(cute.TraceError, match="Pass a tensor as `scale_a`"):
            cute.matmul(a, a.T, epilogue=epilogue)
