"""`assert` stops a kernel whose run-time condition fails."""

import contextlib

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device
from tests.dsl.tracing import map_kernel, python, traced


@cute.jit
def checked(x):
    limit = 10
    assert x < limit, f"{x} is {{over}} {limit:03} by {(x - limit) / 4:.2f}"
    if x == 3:
        y = 1
    elif x != 4:
        y = 2
    else:
        assert False, 'no "four" 100% \\ é'  # noqa: B011
    assert x in range(-3, 8) or x == 9
    assert x != 5, 12 // (x - 6)
    return y


@on_each_device
def test_assertions_that_hold(device):
    assert traced(checked, [3, 6, 9], device) == [1, 2, 2]


@pytest.mark.parametrize(
    ("x", "message", "line"),
    [
        (11, "11 is {over} 010 by 0.25", "x < limit"),
        (4, 'no "four" 100% \\ é', "assert False"),
        (8, "x in range(-3, 8) or x == 9", "x in range"),
        (5, "-12", "x != 5"),
    ],
)
def test_the_simulator_gives_the_message_the_thread_and_the_line(x, message, line):
    with pytest.raises(cute.SimulationError) as caught:
        traced(checked, [0, 0, x])
    assert caught.value.problem == f"assertion failed: {message} (block (0, 0, 0), thread 2)"
    assert line in caught.value.line.text


def test_python_values_are_asserted_while_tracing():
    @cute.jit
    def function(x):
        assert x.dtype is cute.float32, "floats only"

    with pytest.raises(AssertionError, match="floats only"):
        traced(function)


def test_a_host_function_asserts_on_every_call():
    @cute.jit
    def function(x):
        assert cute.size(x) % 4 == 0, "whole vectors"

    for size in (4, 8, 6, 12, 6, 7):
        failure = pytest.raises(AssertionError, match="whole vectors")
        with failure if size % 4 else contextlib.nullcontext():
            function(np.zeros(size))


def test_optimised_python_drops_assertions():
    code = "from tests.dsl.control.test_assert import *; print(traced(positive, [-1]))"
    result = python("-O", "-B", "-c", code)
    assert result.stdout == "[-1.0]\n", result.stderr


@cute.jit
def positive(x):
    assert x > 0, f"{x} is not positive"
    return x


def test_a_gpu_is_given_the_message(nvrtc):
    numbers = cute.Tensor(32, cute.int32)
    compiled = cute.compile(map_kernel.launch(checked, numbers, numbers, grid=1, block=32))
    assert compiled.asm["ptx"].count("call __assertfail") == 4


def test_an_assertion_compiles_twice_in_one_kernel(nvrtc):
    numbers, twice = cute.Tensor(32, cute.int32), cute.jit(lambda x: positive(positive(x) - 5))
    compiled = cute.compile(map_kernel.launch(twice, numbers, numbers, grid=1, block=32))
    assert compiled.asm["ptx"].count("call __assertfail") == 2


def test_a_kernel_with_wgmma_only_traps(nvrtc):
    mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 64))

    @cute.kernel
    def kernel(out):
        assert out[0, 0] == 0, "never shown"
        tile = cute.make_smem_tensor(cute.make_smem_layout((64, 64), "f16"), cute.float16)
        mine = mma.get_slice(cute.thread_idx().x)
        target = mine.partition_C(cute.local_tile(out, (64, 64), (0, 0)))
        acc = cute.zeros_like(target)
        cute.gemm(mma, acc, mine.partition_A(tile), mine.partition_B(tile), acc)
        cute.wgmma_wait()
        cute.copy(acc, target)

    with cute.target("sm_90a"):
        compiled = cute.compile(kernel.launch(cute.Tensor((64, 64), "f32"), grid=1, block=128))
    assert "trap;" in compiled.asm["ptx"]
    assert "__assertfail" not in compiled.asm["ptx"]


@pytest.mark.gpu
def test_a_failed_assertion_stops_a_gpu():
    code = "from tests.dsl.control.test_assert import *; traced(positive, [1, 2, -1], 'cuda')"
    result = python("-c", code)
    output = result.stdout + result.stderr
    assert result.returncode != 0, output
    assert "{x} is not positive" in output, output
    assert "thread: [2,0,0]" in output, output


@cute.kernel
def specialised_kernel(x):
    if cute.warpgroup_idx() == 0:
        cute.set_max_registers(40)
    else:
        cute.set_max_registers(232)
        values = cute.local_tile(x, 200, cute.thread_idx().x).load()
        for step in cute.range(x[0]):
            assert step < 3
            values.store(values * values[199] + 1)
        cute.copy(values, cute.local_tile(x, 200, cute.thread_idx().x))


def test_an_assertion_leaves_a_warp_its_raised_registers(nvrtc):
    with cute.target("sm_90a"):
        launch = specialised_kernel.launch(cute.Tensor(384 * 200, "i32"), grid=1, block=384)
        assert cute.compile(launch).kernels[0].binary.spill_bytes == 0


def fail_in_a_specialised_kernel():
    x = cute.to_device(np.full(384 * 200, 9, np.int32))
    specialised_kernel.launch(x, grid=1, block=384)
    cute.to_host(x)


@pytest.mark.gpu
def test_a_failed_assertion_stops_warps_that_trade_registers():
    code = "from tests.dsl.control.test_assert import *; fail_in_a_specialised_kernel()"
    result = python("-c", code)
    assert result.returncode != 0 and "ADDRESS" in result.stderr, result.stderr
