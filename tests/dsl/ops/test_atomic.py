"""Atomics, against NumPy's unbuffered `ufunc.at`."""

import contextlib
import math
import operator
import re

import numpy as np
import pytest

import cute_py as cute
from tests.devices import normal, on_each_device, run
from tests.dsl.scalars import rounded, spacing

UPDATES = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor},
}
OPERATIONS = {"int32": 6, "uint32": 6, "int64": 6, "f32": 3, "f64": 3, "f16": 3, "bf16": 3}


@cute.kernel
def updates(x, bins, in_global, in_shared, count: cute.Constexpr):
    i = cute.thread_idx().x
    shared = cute.make_smem_tensor((6, 8), x.dtype)
    if i < 48:
        shared[i] = in_shared[i % 6, i // 6]
    cute.sync_threads()
    for row, name in enumerate(list(UPDATES)[:count]):
        for table in (in_global, shared):
            getattr(cute.atomic(table, (row, bins[i])), name)(x[i])
    cute.sync_threads()
    if i < 48:
        in_shared[i % 6, i // 6] = shared[i]


def update_operands(name):
    dtype, random = cute.Tensor((), name).dtype.numpy, np.random.default_rng(1)
    x, start = (random.integers(-9, 9, shape).astype(dtype) for shape in (64, (6, 8)))
    if "f" in name:
        x[5], start[:, :2] = np.nan, (np.nan, -np.nan)
    return x, random.integers(0, 8, 64).astype(np.int32), start, start.copy(), OPERATIONS[name]


@on_each_device
@pytest.mark.parametrize("name", OPERATIONS)
def test_updates_with_duplicate_addresses(device, name):
    x, bins, in_global, in_shared, count = operands = update_operands(name)
    expected = in_global.copy()
    with np.errstate(invalid="ignore"):
        for row, function in enumerate(list(UPDATES.values())[:count]):
            function.at(expected[row], bins, x)
    run(device, updates.launch, *operands, grid=1, block=64)
    for got in (in_global, in_shared):
        np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64))


@cute.kernel
def fetches(counters, peak, old):
    i = cute.thread_idx().x
    old[0, i] = cute.atomic(counters, 0).add(1)
    old[1, i] = cute.atomic(counters, 1).exchange(i + 1)
    old[2, i] = cute.atomic(counters, 2, order="acq_rel").compare_and_swap(0, i + 1)
    old[3, i] = cute.atomic(counters, 3, pred=i == 7).add(2)
    old[4, i] = cute.atomic(peak, i).max(3.0 - i)


@on_each_device
def test_updates_return_the_old_value(device):
    counters, old = np.array([0, 0, 0, 5], np.int32), np.zeros((5, 64), np.int32)
    peak = np.full(64, -5, np.float32)
    run(device, fetches.launch, counters, peak, old, grid=1, block=64)
    assert sorted(old[0]) == list(range(64)) and counters[0] == 64
    assert sorted([*old[1], counters[1]]) == list(range(65))
    assert old[2].tolist() == [0 if i + 1 == counters[2] else counters[2] for i in range(64)]
    assert old[3].tolist() == [5 * (i == 7) for i in range(64)] and counters[3] == 7
    assert (old[4] == -5).all() and (peak == np.maximum(-5, 3 - np.arange(64))).all()


@cute.kernel
def adds_tiles(x, y, old, fetch: cute.Constexpr):
    def mine(matrix):
        return cute.local_tile(matrix, (2, 8), (cute.thread_idx().x, cute.thread_idx().y))

    before = cute.atomic(mine(y)).add(mine(x))
    if fetch:
        cute.copy(before, mine(old))


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "columns", "fetch"),
    [
        ("f32", 24, False),
        ("f32", 24, True),
        ("f32", 21, True),
        ("f16", 24, True),
        ("bf16", 24, False),
    ],
)
def test_a_register_tensor_adds_into_a_ragged_tile(device, dtype, columns, fetch):
    x, y, old = (normal((8, 32), dtype, seed) for seed in range(3))
    before, expected = y.copy(), y.copy()
    expected[:7, :columns] += x[:7, :columns]
    views = (a[:7, :columns] for a in (x, y, old))
    run(device, adds_tiles.launch, *views, fetch, grid=1, block=(4, 3))
    np.testing.assert_array_equal(y.astype(float), expected.astype(float))
    assert (old == before)[:7, :columns].all() == fetch


@cute.kernel
def takes_turns(x, total, semaphore):
    i, block = cute.thread_idx().x, cute.block_idx().x
    if i == 0:
        while cute.atomic(semaphore, 0, order="acquire").load() != block:
            pass
    cute.sync_threads()
    total[i] = total[i] * 2 + x[block, i]
    cute.sync_threads()
    if i == 0:
        cute.memory_fence()
        cute.atomic(semaphore, 0, order="release").store(block + 1)


@on_each_device
def test_a_semaphore_orders_blocks(device):
    x = np.arange(256, dtype=np.int32).reshape(4, 64)
    total, semaphore = np.zeros(64, np.int32), np.zeros(1, np.int32)
    run(device, takes_turns.launch, x, total, semaphore, grid=4, block=64)
    assert (total == [8, 4, 2, 1] @ x).all() and semaphore[0] == 4


@cute.kernel
def updates_halves(x, y, old, name: cute.Constexpr, space: cute.Constexpr):
    """Two threads share each word, and neither may change the other's half."""
    i = cute.thread_idx().x

    def mine(array):
        return cute.local_tile(array, (2, 1), (0, i))

    table = (
        y if space == "global" else cute.make_smem_tensor(cute.Layout((2, 128), (128, 1)), y.dtype)
    )
    if space == "shared":
        mine(table).store(mine(y).load())
    cute.sync_threads()
    operands = [mine(x), 7] if name == "compare_and_swap" else [mine(x)]
    mine(old).store(getattr(cute.atomic(mine(table)), name)(*operands))
    cute.sync_threads()
    if space == "shared":
        mine(y).store(mine(table).load())


HALF_UPDATES = {
    "add": operator.add,
    "min": lambda a, b: a + b if a != a or b != b else min(a, b, key=with_sign),
    "max": lambda a, b: a + b if a != a or b != b else max(a, b, key=with_sign),
    "exchange": lambda a, b: b,
    "compare_and_swap": lambda a, b: 7.0 if str(with_sign(a)) == str(with_sign(b)) else a,
}


def with_sign(x):
    return x, math.copysign(1, x)


def half_operands(dtype):
    """Return each pair of 16 values, among them subnormals, NaNs, ties and an overflow."""
    tiny = float(spacing(0, dtype))
    sizes = [0, tiny, 1, float(spacing(1, dtype)) * 1.5, float(spacing(1, dtype)) / 2, dtype.max]
    values = np.array([*sizes, np.inf, np.nan]).astype(dtype.numpy).view(np.uint16)
    values = np.concatenate([values, values ^ 0x8000]).view(dtype.numpy)
    x, y = values.repeat(16).reshape(2, 128), np.tile(values, 16).reshape(2, 128)
    return x, y, np.zeros_like(x)


@on_each_device
@pytest.mark.parametrize("arch", ["sm_75", None])
@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize("dtype", [cute.float16, cute.bfloat16], ids=str)
def test_updates_of_16_bit_floats(device, dtype, space, arch):
    for name, update in HALF_UPDATES.items():
        x, y, old = half_operands(dtype)
        before = y.copy()
        pairs = zip(*(a.astype(float).ravel().tolist() for a in (y, x)), strict=True)
        expected = [rounded(update(a, b), dtype) for a, b in pairs]
        with cute.target(arch) if arch else contextlib.nullcontext():
            run(device, updates_halves.launch, x, y, old, name, space, grid=1, block=128)
        assert str(y.astype(float).ravel().tolist()) == str(expected), name
        assert old.tobytes() == before.tobytes(), name


@cute.kernel
def contends(total, extremes, last, seen):
    i = cute.block_idx().x * 64 + cute.thread_idx().x
    seen[0, i] = cute.atomic(total, i % 2).add(1)
    seen[1, i] = cute.atomic(last, 1, order="acq_rel").exchange(i + 1)
    cute.atomic(extremes, 0).min(i * 37 % 256 - 100)
    cute.atomic(extremes, 1, pred=i * 37 % 256 != 255).max(i * 37 % 256 - 100)


@on_each_device
@pytest.mark.parametrize("dtype", [cute.float16, cute.bfloat16], ids=str)
def test_no_update_of_a_16_bit_float_is_lost(device, dtype):
    total, extremes, last = (np.zeros(2, dtype.numpy) for _ in range(3))
    seen = np.zeros((2, 256), np.int32)
    with cute.target("sm_75"):
        run(device, contends.launch, total, extremes, last, seen, grid=4, block=64)
    assert total.tolist() == [128, 128] and sorted(seen[0]) == sorted(2 * list(range(128)))
    assert extremes.tolist() == [-100, 154]
    assert last[0] == 0 and sorted([*seen[1], int(last[1])]) == list(range(257))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_16_bit_floats_loop_only_where_they_must(nvrtc, dtype, arch):
    @cute.kernel
    def everything(x):
        tables = [x, cute.make_smem_tensor(2, dtype)]
        tables += [cute.peer_tensor(tables[1], 1)] if arch == "sm_90a" else []
        for table in tables:
            element = cute.atomic(table, 0)
            element.add(1)
            x[1] = element.min(x[0]) + element.max(x[0]) + element.exchange(x[0])

    cluster = 2 if arch == "sm_90a" else None
    call = cute.jit(lambda x: everything.launch(x, grid=2, block=1, cluster=cluster))
    ptx = cute.compile(call, normal(2, dtype), arch=arch).asm["ptx"]
    adds_natively = dtype == "f16" or arch == "sm_90a"
    assert ptx.count("cas.b16") == (3 if cluster else 2) * (3 if adds_natively else 4)


def opcodes(kernel, *args, arch="sm_90a", block=64):
    compiled = cute.compile(lambda *xs: kernel.launch(*xs, grid=1, block=block), *args, arch=arch)
    return set(re.findall(r"\b(?:atom|red|fence|(?:ld|st)\.(?:acq|rel))\S+", compiled.asm["ptx"]))


@pytest.mark.parametrize(
    ("dtype", "fetch", "arch", "expected"),
    [
        ("f32", False, "sm_90a", "red.relaxed.gpu.global.add.v4.f32"),
        ("f32", True, "sm_90a", "atom.relaxed.gpu.global.add.v4.f32"),
        ("f32", False, "sm_80", "red.relaxed.gpu.global.add.f32"),
        ("bf16", False, "sm_90a", "red.relaxed.gpu.global.add.noftz.v4.bf16x2"),
        ("f16", True, "sm_80", "atom.relaxed.gpu.global.add.noftz.f16x2"),
    ],
)
def test_tiles_add_in_vectors_and_fetch_only_what_is_used(nvrtc, dtype, fetch, arch, expected):
    x = normal((8, 32), dtype)
    call = cute.jit(lambda x: adds_tiles.launch(x, x, x, fetch, grid=1, block=(4, 3)))
    ptx = cute.compile(call, x, arch=arch).asm["ptx"]
    assert set(re.findall(r"\b(?:atom|red)\.\S+", ptx)) == {expected}


def test_every_atomic_compiles(nvrtc):
    for name in OPERATIONS:
        *arrays, count = update_operands(name)
        call = cute.jit(lambda *xs, count=count: updates.launch(*xs, count, grid=1, block=64))
        assert "red.relaxed.cta.shared.add" in cute.compile(call, *arrays).asm["ptx"]
    counters, old = np.zeros(4, np.int32), np.zeros((5, 64), np.int32)
    assert "atom.acq_rel.gpu.global.cas.b32" in opcodes(fetches, counters, normal(64), old)
    assert opcodes(takes_turns, old, counters, counters) == {
        "ld.acquire.gpu.global.b32",
        "st.release.gpu.global.b32",
        "fence.acq_rel.gpu;",
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: cute.atomic(x, 0).add(0.5), "not a float"),
        (lambda x: cute.atomic(x, 0, order="release").load(), "not 'release'"),
        (lambda x: cute.atomic(x, 0, scope="device").add(1), "not 'device'"),
        (lambda x: cute.atomic(x[0]).add(1), "must be a tensor"),
        (lambda x: cute.atomic(cute.make_rmem_tensor(1, "i32")), "global and shared"),
        (lambda x: cute.atomic(cute.make_smem_tensor(1, "i8"), 0).add(1), "no atomic add of int8"),
    ],
)
def test_bad_atomics_are_refused(body, message):
    with pytest.raises(cute.TraceError, match=message):
        cute.kernel(body).launch(np.zeros(4, np.int32), grid=1, block=1)
