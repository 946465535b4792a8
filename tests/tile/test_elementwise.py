"""Functions of numbers on tiles: `map`, random numbers, rounding, inline PTX and `assert`."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal
from tests.test_random import check as check_random
from tests.tile.harness import SIMULATOR, check, integers, on_each_target


def euclid(a, b, scale):
    steps = 0
    while b != 0:
        a, b, steps = b, a % b, steps + 1
    return a * scale, steps > 2


@on_each_target
def test_map_takes_tiles_that_broadcast_and_numbers_and_gives_several(target):
    a, b = integers((5, 1), low=1, high=99), integers(24, seed=1, low=0, high=99)
    expected = np.vectorize(euclid)(a, b, 0.5)
    check(target, lambda a, b: tile.map(euclid, a, b, 0.5), expected, a, b)


@on_each_target
def test_map_may_read_a_table(target):
    @tile.kernel
    def look_up(x, table):
        tile.store(x, tile.load(x, 64).map(lambda i: table[i - 10]))

    x, table = integers(50, low=10, high=20), integers(10, seed=1)
    expected = table[x - 10]
    target.launch(look_up, x, table)
    np.testing.assert_array_equal(x, expected)


@on_each_target
@pytest.mark.parametrize("block", [32, 256])
def test_random_numbers_depend_on_the_counter_alone(target, block):
    @tile.kernel
    def draw(seed, given, bits, uniform, normal):
        counters = tile.arange(6)[:, None] * 20 + tile.arange(20)
        tile.store(bits, cute.random.bits(seed, counters))
        tile.store(uniform, cute.random.uniform(seed, tile.load(given, (6, 20))))
        tile.store(normal, cute.random.normal(seed, counters.T).T)

    counters = np.arange(120).reshape(6, 20)
    results = [np.zeros((6, 20), dtype) for dtype in ("u4", "f4", "f4")]
    target.launch(draw, 1234, counters, *results, block=block)
    check_random(1234, counters, *results)


@on_each_target
def test_directed_rounding(target):
    def function(t):
        modes = "nearest", "zero", "down", "up"
        return tuple(cute.math.convert(t, to, mode) for to in ("int32", "f16") for mode in modes)

    x = normal((5, 24)) * 50
    near = x.astype("f2")
    down = np.where(near > x, np.nextafter(near, np.float16(-np.inf)), near)
    up = np.where(near < x, np.nextafter(near, np.float16(np.inf)), near)
    whole = np.rint(x), np.trunc(x), np.floor(x), np.ceil(x)
    check(target, function, (*whole, near, np.where(x < 0, up, down), down, up), x)


@on_each_target
def test_stochastic_rounding_picks_a_neighbour_without_bias(target):
    @tile.kernel
    def rounded(y):
        bits = cute.random.bits(7, tile.arange(2048))
        tile.store(y, cute.math.convert(tile.full(2048, 256.5), "bf16", "stochastic", bits))

    y = np.zeros(2048, np.float32)
    target.launch(rounded, y)
    assert set(y) == {256, 258} and abs(y.mean() - 256.5) < 0.07


@on_each_target
def test_inline_ptx(target):
    def function(a, b):
        return cute.inline_ptx(
            "sad.s32 $d, $a, $b, $c; max.s32 $e, $a, $b;",
            **{"d": cute.int32, "e": cute.int32, "a": a, "b": b, "c": 100},
            pred=a != 0,
            pure=True,
            model=lambda a, b, c: (abs(a - b) + c, np.maximum(a, b)),
        )

    a, b = integers((5, 24)), integers(24, seed=1)
    check(target, function, ((abs(a - b) + 100) * (a != 0), np.maximum(a, b) * (a != 0)), a, b)


def test_inline_ptx_must_be_pure():
    with pytest.raises(cute.TraceError, match="on tiles must be pure"):
        check(SIMULATOR, lambda t: cute.inline_ptx("not.b32 $d, $a;", d=t.dtype, a=t), 0, normal(1))


@tile.kernel
def positive_kernel(x, y):
    t = tile.load(x, (8, 24))
    assert t > 0, "not positive"
    tile.store(y, t)


@on_each_target
def test_an_assert_holds_for_the_elements_that_are_there(target):
    x, y = integers((5, 20), low=1), integers((5, 20))
    target.launch(positive_kernel, x, y)
    np.testing.assert_array_equal(x, y)


def test_an_assert_fails_for_one_element():
    x = integers((5, 20), low=1)
    x[4, 19] = 0
    with pytest.raises(cute.SimulationError, match="not positive") as caught:
        SIMULATOR.launch(positive_kernel, x, x.copy())
    assert "assert t > 0" in str(caught.value)
