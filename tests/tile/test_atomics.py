"""Atomic stores and scatters of each kind, and the hints that accesses give the caches."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.tile.harness import integers, on_each_target

UPDATES = {"add": np.add, "max": np.maximum, "min": np.minimum, "exchange": lambda _, new: new}


@on_each_target
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i64"])
@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("width", [64, 13])
def test_an_update_gives_the_old_values(target, dtype, name, width):
    @tile.kernel
    def update(x, new, old):
        tile.store(old, tile.store(x, tile.load(new, (4, 64)), atomic=name))

    x, new, old = (integers((3, width), dtype, seed) for seed in range(3))
    before = x.copy()
    target.launch(update, x, new, old)
    assert (old == before).all() and (x == UPDATES[name](before, new)).all()


@on_each_target
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["add", "max", "min"])
def test_blocks_scatter_to_the_same_narrow_floats(target, dtype, name):
    @tile.kernel
    def update(x, places, values):
        block = cute.block_idx().x
        tile.scatter(x, tile.load(places, 32, block), tile.load(values, 32, block), atomic=name)

    x, places, values = integers(7, dtype), integers(90, low=0, high=7), integers(90, dtype, 1)
    expected = x.astype(float)
    UPDATES[name].at(expected, places, values.astype(float))
    target.launch(update, x, places, values, grid=3)
    np.testing.assert_array_equal(x.astype(float), expected)


@on_each_target
@pytest.mark.parametrize("dtype", ["f16", "i32", "f32", "i64"])
def test_compare_and_swap(target, dtype):
    @tile.kernel
    def swap(x, guess, old):
        expected = tile.load(guess, 64)
        tile.store(old, tile.store(x, 9, atomic="compare_and_swap", expected=expected))

    x, guess, old = (integers(50, dtype, seed, 0, 2) for seed in range(3))
    before = x.copy()
    target.launch(swap, x, guess, old)
    assert (old == before).all() and (x == np.where(before == guess, 9, before)).all()


@on_each_target
def test_one_element_wins_each_place(target):
    @tile.kernel
    def claim(owners, places, won):
        names = tile.arange(64)
        old = tile.scatter(
            owners, tile.load(places, 64), names, atomic="compare_and_swap", expected=-1
        )
        tile.store(won, old == -1)

    owners, places, won = np.full(5, -1, np.int32), integers(40, low=0, high=5), np.zeros(40, bool)
    target.launch(claim, owners, places, won)
    assert sorted(owners) == np.flatnonzero(won).tolist() and places[owners].tolist() == [*range(5)]


@on_each_target
def test_the_last_block_to_count_sees_what_the_others_stored(target):
    @tile.kernel
    def total(x, parts, counter, y):
        block = cute.block_idx().x
        tile.store(parts, tile.load(x, (4, 256), (block, 0)).sum(0), (block, 0))
        if tile.store(counter, 1, atomic="add", order="acq_rel")[0] == 3:
            tile.store(y, tile.load(parts, (4, 256)).sum(0))

    x, parts, y = integers((16, 256)), integers((4, 256)), integers(256)
    target.launch(total, x, parts, np.zeros(1, np.int32), y, grid=4, block=128)
    np.testing.assert_array_equal(y, x.sum(0))


@on_each_target
def test_a_lock_guards_a_tile(target):
    @tile.kernel
    def add(x, lock, y):
        while tile.store(lock, 1, atomic="compare_and_swap", expected=0, order="acquire")[0]:
            pass
        tile.store(y, tile.load(y, 256) + tile.load(x, 256, (cute.block_idx().x, 0)))
        tile.store(lock, 0, atomic="exchange", order="release")

    x, y = integers((3, 256)), np.zeros(256, np.int32)
    target.launch(add, x, np.zeros(1, np.int32), y, grid=3, block=128)
    np.testing.assert_array_equal(y, x.sum(0))


def ptx_of(kernel, *arguments, arch="sm_90a"):
    return cute.compile(kernel, *arguments, grid=1, arch=arch).asm["ptx"]


def test_order_and_scope_reach_the_instruction(nvrtc):
    @tile.kernel
    def count(x):
        tile.store(x, tile.arange(32), atomic="add", order="release", scope="system")

    assert ".release.sys" in ptx_of(count, cute.Tensor(32, "i32"))


@tile.kernel
def hinted_kernel(x, y, z, evict):
    acc = tile.zeros((64, 64))
    for k in cute.range(2):
        t = tile.load(x, (64, 64), (0, k), evict=evict)
        acc += t @ t
    tile.store(y, acc, evict=evict)
    places = tile.arange(64)
    tile.scatter(z, places, tile.gather(x, (places, places), evict=evict), evict=evict)


@on_each_target
@pytest.mark.parametrize("evict", ["first", "last"])
def test_a_cache_hint_changes_no_result(target, evict):
    x, y, z = integers((64, 128), "f16"), integers((64, 64), "f32"), integers(64, "f16")
    target.launch(hinted_kernel, x, y, z, evict)
    np.testing.assert_array_equal(y, sum(t.astype(float) @ t for t in np.split(x, 2, axis=1)))
    np.testing.assert_array_equal(z, x.diagonal())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_cache_hint_reaches_each_access(nvrtc, arch):
    tensors = cute.Tensor((64, 128), "f16"), cute.Tensor((64, 64), "f32"), cute.Tensor(64, "f16")
    lines = ptx_of(hinted_kernel, *tensors, "first", arch=arch).splitlines()
    accesses = [x for x in lines if ".global" in x and "cvta" not in x]
    assert accesses and all("evict_first" in x or "cache_hint" in x for x in accesses)
