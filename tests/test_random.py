"""`cute.random`, against Random123's known answers and a plain Python Philox."""

import math

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from cute_py.ir import Const
from cute_py.random.philox import _philox
from tests.devices import on_each_device, run
from tests.emit.on_cpu import launch

MASK = 0xFFFFFFFF
# Counter, key and result, from Random123's `kat_vectors`.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([MASK] * 4, [MASK] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
NORMAL_ERROR = 1e-5


def philox(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        a, b = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b & MASK, a >> 32 ^ c3 ^ k1, a & MASK
        k0, k1 = (k0 + 0x9E3779B9) & MASK, (k1 + 0xBB67AE85) & MASK
    return [c0, c1, c2, c3]


def expected(seed, counter):
    """Return the bits, the uniform number and the normal one."""
    words = philox([counter & MASK, counter >> 32 & MASK, 0, 0], [seed & MASK, seed >> 32 & MASK])
    radius = math.sqrt(-2 * math.log(np.float32((int(np.float32(words[0])) + 0.5) / 2**32)))
    angle = 2 * math.pi * (words[1] >> 8) / 2**24 - math.pi
    return words[0], (words[0] >> 8) / 2**24, radius * math.cos(angle)


def check(seed, counters, bits, uniform, normal):
    wanted = np.array([expected(seed, int(x)) for x in np.ravel(counters)]).T
    assert np.array_equal(np.ravel(bits), wanted[0])
    assert np.array_equal(np.ravel(uniform), wanted[1])
    np.testing.assert_allclose(np.ravel(normal), wanted[2], rtol=0, atol=NORMAL_ERROR)


def draws(seed, counter):
    return [f(seed, counter) for f in (cute.random.bits, cute.random.uniform, cute.random.normal)]


def results(count):
    return [np.zeros(count, dtype) for dtype in (np.uint32, np.float32, np.float32)]


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_known_answers(counter, key, answer):
    assert philox(counter, key) == answer
    words = _philox(*([Const(x, cute.uint32) for x in part] for part in (counter, key)))
    assert [x.value for x in words] == answer


@pytest.mark.parametrize("seed", [0, 42, -1, 1 << 32, 2**64 - 3, -(2**63)])
def test_python_numbers(seed):
    for counter in (0, 1, MASK, 1 << 32, 2**64 - 1, -5):
        found = draws(seed, counter)
        assert list(map(type, found)) == [int, float, float]
        check(seed, [counter], *found)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8"])
def test_arrays(dtype):
    counters = np.frombuffer(np.random.default_rng(0).bytes(256), dtype).reshape(4, -1)
    found = draws(2**63 + 9, counters)
    assert [x.dtype for x in found] == [np.uint32, np.float32, np.float32]
    # As in Triton, only a counter of 64 bits has a high word.
    check(2**63 + 9, counters if dtype[1] == "8" else counters.astype(np.uint32), *found)
    assert cute.random.bits(counters, 3).ravel().tolist() == [
        expected(int(seed), 3)[0] for seed in counters.ravel()
    ]


def test_host_tensors():
    counters = np.arange(8)
    check(1 << 40, counters, *(x.numpy() for x in draws(1 << 40, cute.from_dlpack(counters))))


@cute.kernel
def from_numbers(seed, start, *outs):
    i = cute.thread_idx().x
    for out, value in zip(outs, draws(seed, start + i), strict=True):
        out[i] = value


@cute.kernel
def from_registers(seed, counters, *outs):
    def mine(x):
        return cute.local_tile(x, 4, cute.thread_idx().x)

    for out, values in zip(outs, draws(seed[0], mine(counters).load()), strict=False):
        mine(out).store(values)


@tile.kernel
def from_tiles(seed, counters, *outs):
    for out, values in zip(outs, draws(seed, tile.load(counters, 128, 0)), strict=True):
        tile.store(out, values, 0)


@on_each_device
@pytest.mark.parametrize(("seed", "start"), [(7, 0), (-7, 2**31 - 9), (2**63 - 1, 2**32 - 9)])
def test_traced_numbers(device, seed, start):
    outs = results(32)
    run(device, from_numbers.launch, seed, start, *outs, grid=1, block=32)
    check(seed, start + np.arange(32), *outs)


@on_each_device
def test_registers_and_tiles(device):
    seed = 0x123456789ABCDEF
    counters = np.random.default_rng(1).integers(1 << 63, size=128)
    outs = results(128)
    run(device, from_registers.launch, np.array([seed]), counters, *outs, grid=1, block=32)
    check(seed, counters, *outs)
    outs = results(128)
    run(device, from_tiles.launch, seed, counters, *outs, grid=1)
    check(seed, counters, *outs)


def test_the_emitted_bits():
    counters = np.random.default_rng(2).integers(1 << 63, size=128)
    bits = np.zeros(128, np.uint32)
    launch("sm_80", from_registers, np.array([-3]), counters, bits, grid=1, block=32)
    assert bits.tolist() == [expected(-3, int(x))[0] for x in counters]


def test_the_distributions():
    count = 200_000
    _, uniform, normal = draws(11, np.arange(count))
    cumulative = [(1 + math.erf(x / math.sqrt(2))) / 2 for x in normal.tolist()]
    for sample in (uniform, cumulative):  # Kolmogorov and Smirnov's test, at a level of 0.1%
        assert abs(np.sort(sample) - np.arange(count) / count).max() < 1.95 / math.sqrt(count)


@pytest.mark.parametrize("word", [0, MASK])
def test_the_extreme_words_stay_in_range(monkeypatch, word):
    monkeypatch.setattr("cute_py.random.philox._philox", lambda *_: [Const(word, cute.uint32)] * 4)
    assert 0 <= cute.random.uniform(0, 0) < 1
    assert abs(cute.random.normal(0, 0)) < 6.8


@pytest.mark.parametrize(
    ("seed", "counter", "message"),
    [
        (0.5, 0, "seed is an integer, not a float"),
        (0, np.zeros(2, np.float32), "counter is an integer, not a float32"),
        (True, 0, "not a bool"),
        (1 << 64, 0, "at most 64 bits"),
        (0, -(1 << 63) - 1, "at most 64 bits"),
        (None, 0, "not a NoneType"),
    ],
)
def test_bad_operands_are_refused(seed, counter, message):
    with pytest.raises(cute.TraceError, match=message):
        cute.random.bits(seed, counter)
