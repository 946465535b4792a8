"""`cute.autotune`, on a driver whose clock the tests control, in the simulator, and on a GPU."""

import ctypes
import gc
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import cute_py as cute
from cute_py.emit.toolchain import nvrtc
from cute_py.runtime import driver
from cute_py.runtime.tuning import autotune
from cute_py.tensor.interop import plain_stream

CONFIGS = [{"threads": 2048}, {"threads": 32}, {"threads": 64}, {"threads": 128}]
SECONDS = {32: 3e-3, 64: 1e-3, 128: 2e-3}
STEP = 1


@cute.kernel
def add_kernel(x, total):
    i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    if i < cute.size(x):
        total[i] += x[i] * STEP


@cute.jit
def add(x, total, threads: cute.Constexpr):
    add_kernel.launch(x, total, grid=cute.ceil_div(cute.size(x), threads), block=threads)


@cute.jit
def add_whole_blocks(x, total, threads: cute.Constexpr):
    cute.assume(cute.size(x), divisible_by=threads)
    add(x, total, threads)


@pytest.fixture(autouse=True)
def short_turns_and_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "_TURN_SECONDS", 0.002)
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUTE_PY_NO_CACHE", raising=False)


@pytest.fixture
def gpu(clocked):
    """A GPU on which `add_kernel` adds its first element, and is fastest with 64 threads."""
    clocked.parameter_sizes = (8, 4, 8)
    clocked.seen = []

    def on_launch(launch):
        x, total = (ctypes.c_int32.from_address(*struct.unpack("Q", p)) for p in launch.values[::2])
        clocked.seen.append((total.value, ctypes.addressof(total) - ctypes.addressof(x)))
        total.value += x.value
        return SECONDS[launch.block[0]]

    clocked.on_launch = on_launch
    yield clocked
    gc.collect()  # A refusal's traceback holds memory, which must go back to this driver.


def ones(count=512):
    return cute.to_device(np.ones(count, np.int32))


def threads_of(gpu, function, *arguments):
    """Return the block size of each launch that a call makes."""
    gpu.launches.clear()
    function(*arguments)
    return [launch.block[0] for launch in gpu.launches]


def test_the_fastest_is_called_once_and_the_table_says_why(gpu):
    traces = []

    @cute.autotune(CONFIGS)
    @cute.jit
    def tuned(x, total, threads: cute.Constexpr):
        traces.append(None)
        add(x, total, threads)

    x, total = ones(), ones()
    assert threads_of(gpu, tuned, x, total)[-1] == 64
    assert cute.to_host(total).numpy()[0] == 2
    assert {before for before, _ in gpu.seen} == {1}  # Each trial starts from the caller's data.
    (table,) = tuned.results
    assert table.best == {"threads": 64}
    assert table.outcomes[1:] == pytest.approx(list(SECONDS.values()))
    assert "threads=2048  skipped: a block of (2048, 1, 1)" in str(table)
    traces.clear()
    assert threads_of(gpu, tuned, ones(400), ones(400)) == [64] and not traces


@pytest.mark.parametrize("count", [512, 8192])
def test_aliases_stay_aliases_in_trials(gpu, count):
    x = ones(count)
    cute.autotune(CONFIGS)(add)(x, x)
    assert set(gpu.seen) == {(1, 0)} and cute.to_host(x).numpy()[0] == 2


def test_only_what_is_both_read_and_written_is_reset_between_trials(gpu):
    from tests.runtime.kernels import double_into

    gpu.on_launch = lambda launch: 1e-3
    cute.autotune([{}])(double_into)(ones(8192), ones(8192))
    assert len(gpu.arguments_of("cuMemcpyDtoDAsync")) == 1


@pytest.mark.parametrize(("key", "count"), [(None, 3), (lambda x: x.shape[0] > 2000, 2)])
def test_each_size_class_is_tuned_once(gpu, key, count):
    tuned = cute.autotune(CONFIGS[2:], key=key)(add)
    for size in (512, 1024, 1000, 4096, 300):
        tuned(ones(size), ones(size))
    assert len(tuned.results) == count


def test_a_size_that_the_winner_refuses_gets_the_next_possible(gpu):
    tuned = cute.autotune(CONFIGS)(add_whole_blocks)
    assert threads_of(gpu, tuned, ones(), ones())[-1] == 64
    assert threads_of(gpu, tuned, ones(480), ones(480)) == [32]
    assert threads_of(gpu, tuned, ones(), ones()) == [64]
    with pytest.raises(cute.CuteError, match="500"):
        tuned(ones(500), ones(500))


def test_results_on_disk_follow_sources_and_gpu_and_survive_damage(gpu, tmp_path, monkeypatch):
    def is_timed():
        return len(threads_of(gpu, cute.autotune(CONFIGS[2:])(add), ones(), ones())) > 1

    assert is_timed() and not is_timed()
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3])
    assert is_timed() and not is_timed()
    monkeypatch.setitem(globals(), "STEP", 2)
    assert is_timed()
    driver.gpu(0).name = "Another"
    assert is_timed()


@pytest.mark.slow
def test_processes_share_results_even_when_they_tune_at_once():
    program = """import os

import numpy as np, cute_py as cute
from cute_py.tensor.interop import plain_stream
from tests.runtime import clocked_driver, fake_driver
with fake_driver.installed(clocked_driver.ClockedDriver()) as fake:
    a = cute.to_device(np.ones((64, 64), np.float16))
    cute.autotune([{"epilogue": lambda x: 2 * x}, {"epilogue": lambda x: x + x}])(cute.matmul)(a, a)
    print(len(fake.launches))
"""
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    firsts = [subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) for _ in range(2)]
    assert max(int(process.communicate(timeout=200)[0]) for process in firsts) > 1
    assert int(subprocess.check_output(command, cwd=root, timeout=200)) == 1


def test_copies_are_freed_at_once(gpu):
    tuned, x, total = cute.autotune(CONFIGS)(add), ones(), ones()
    gc.disable()
    try:
        tuned(x, total)
        assert len(gpu.allocations) == 2
    finally:
        gc.enable()


def test_configurations_compile_at_the_same_time(gpu, monkeypatch):
    meeting, run_compiler = threading.Barrier(2, timeout=20), nvrtc._run_compiler
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(nvrtc, "_run_compiler", lambda *x: (meeting.wait(), run_compiler(*x))[1])
    assert threads_of(gpu, cute.autotune(CONFIGS[2:])(add), ones(), ones())[-1] == 64


def test_a_capture_gets_the_first_possible_and_does_not_settle_the_choice(gpu):
    tuned, x, total = cute.autotune(CONFIGS)(add), ones(), ones()
    token, gpu.capture = plain_stream.set(0x700), []
    try:
        with pytest.warns(RuntimeWarning, match="graph capture"):
            assert threads_of(gpu, tuned, x, total) == [32]
        gpu.capture = None
        assert threads_of(gpu, tuned, x, total)[-1] == 64
        gpu.capture = []
        assert threads_of(gpu, tuned, x, total) == [64]
        assert threads_of(gpu, cute.autotune(CONFIGS)(add), x, total) == [64]  # from the disk
    finally:
        plain_stream.reset(token)


def test_a_nested_call_uses_what_a_direct_one_has_found(gpu):
    tuned = cute.autotune(CONFIGS)(add)

    @cute.jit
    def twice(x, total):
        tuned(x, total)
        tuned(x, cute.empty(x.shape, like=x))

    with pytest.warns(RuntimeWarning, match="another jit function"):
        assert threads_of(gpu, twice, ones(), ones()) == [32, 32]
    tuned(ones(), ones())
    assert threads_of(gpu, twice, ones(), ones()) == [64, 64]


def test_the_simulator_and_declared_tensors_get_the_first_possible():
    @cute.autotune(CONFIGS)
    @cute.jit
    def summed(x, threads: cute.Constexpr, *, total):
        add(x, total, 32)  # A configuration that then fails must leave no launch behind.
        add(x, total, threads)

    total = np.zeros(40, np.int32)
    summed(np.arange(40, dtype=np.int32), total=total)
    assert total.tolist() == list(range(0, 80, 2)) and summed.results == []
    declared = cute.Tensor((64,), "int32")
    compiled = cute.compile(cute.autotune(CONFIGS)(add), declared, declared)
    assert "__launch_bounds__(32" in compiled.asm["cuda"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cute.autotune(add), "list of dicts"),
        (lambda: cute.autotune([]), "list of dicts"),
        (lambda: cute.autotune(CONFIGS)(add_kernel), "above @cute.jit"),
        (lambda: cute.autotune([{"threads": 32, "tile": 1}])(add), "tile"),
        (lambda: cute.autotune([{"threads": 32}, {}])(add), "missing"),
        (lambda: cute.autotune(CONFIGS, key=["x"])(add), "arguments x, total"),
        (
            lambda: cute.autotune([{"threads": 2048}, {"threads": 4096}])(add)(*np.ones((2, 4))),
            "(?s)no configuration.*threads=2048: .*threads=4096: ",
        ),
    ],
)
def test_refusals(mistake, message):
    with pytest.raises(cute.TraceError, match=message):
        mistake()


@pytest.mark.gpu
def test_on_a_gpu_with_aliases_and_graphs(torch):
    tuned = cute.autotune(CONFIGS)(add)
    x = torch.arange(2**22, device="cuda", dtype=torch.int32)
    total, expected = torch.ones_like(x), x + 1
    tuned(x, total)
    assert torch.equal(total, expected)
    assert all(1e-6 < seconds < 1 for seconds in tuned.results[0].outcomes[1:]), tuned.results
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        tuned(x, total)
    graph.replay()
    assert torch.equal(total, expected + x)
    tuned(part := total[1:1001], part)
    assert torch.equal(part, 2 * (expected + x)[1:1001]) and len(tuned.results) == 2


def test_a_call_cannot_give_what_is_tuned():
    with pytest.raises(cute.LaunchError, match="chosen by tuning"):
        cute.autotune(CONFIGS)(add)(1, 2, threads=32)
