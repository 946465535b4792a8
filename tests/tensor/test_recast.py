import contextlib
import itertools

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64])
def test_a_recast_views_the_bytes_as_numpy_does(dtype):
    array = np.arange(96, dtype=np.int32).reshape(6, 16)[::-2, 4:12]
    tensor = cute.recast(cute.from_dlpack(array), dtype)
    assert np.array_equal(tensor.numpy(), array.view(dtype))
    row = cute.recast(cute.from_dlpack(array)[2, None], dtype)
    assert np.array_equal(row.load().numpy(), array[2].view(dtype))
    row.fill(0)
    assert not array[2].any() and array[1].all()


@cute.kernel
def mark_bytes(x, dtype: cute.Constexpr):
    parts = cute.recast(x, dtype)
    for i in cute.range(cute.size(parts)):
        parts[i] = 0


def test_a_recast_covers_the_same_bytes_or_is_refused():
    types = [np.uint8, np.uint16, np.uint32, np.uint64]
    cuts = [np.s_[1:3, 2:6], np.s_[::-1, 4:], np.s_[2, 5:1:-1], np.s_[:, ::-1], np.s_[1, 3:4]]
    cuts += [np.s_[:, 1::2], np.s_[2:0:-1, 4, None], np.s_[1, 6:1:-1, None], np.s_[1:1, ::-1]]
    clears = [lambda t, new: cute.recast(t, new).fill(0)]
    clears.append(lambda t, new: mark_bytes.launch(cute.recast(t, new), new, grid=1, block=1))
    clears.append(lambda t, new: mark_bytes.launch(t, new, grid=1, block=1))
    taken = 0
    for old, new, cut, clear in itertools.product(types, types, cuts, clears):
        found, expected = np.full((2, 4, 8), np.iinfo(old).max, old)
        with contextlib.suppress(cute.LayoutError):
            clear(cute.from_dlpack(found[cut]), new)
            expected[cut] = 0
            taken += 1
        assert np.array_equal(found, expected), (old, new, cut)
    assert taken > 250


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_a_recast_of_a_reversed_mode_is_the_reverse_of_the_recast(dtype):
    array = np.arange(24, dtype=np.int64).reshape(3, 8)[:, 2:6]
    tensor = cute.recast(cute.from_dlpack(array[:, ::-1]), dtype)
    assert np.array_equal(tensor.numpy(), array.view(dtype)[:, ::-1])


def test_a_recast_moves_the_swizzle():
    array = np.arange(512, dtype=np.uint16)
    tile = cute.make_tensor(array, cute.make_smem_layout((8, 64), "f16"))
    expected = np.ascontiguousarray(tile.numpy()).view(np.uint32)
    assert np.array_equal(cute.recast(tile, "u32").numpy(), expected)


def test_parts_of_elements_are_refused():
    array = np.zeros((4, 8), np.int16)
    for view, reason in [
        (array[:, :7], "groups of 2"),
        (array[:, ::2], "groups of 2"),
        (array[:, 1:7], "2-byte aligned"),
    ]:
        with pytest.raises(cute.LayoutError, match=reason):
            cute.recast(cute.from_dlpack(view), "i32")
    with pytest.raises(cute.LayoutError, match="its mask"):
        cute.recast(cute.local_tile(cute.from_dlpack(array), (4, 6), (0, 1)), "i32")


@on_each_device
def test_kernels_recast_global_and_shared_memory(device):
    @cute.kernel
    def reverse_pairs(x, y):
        thread = cute.thread_idx().x
        shared = cute.make_smem_tensor(64, x.dtype)
        cute.recast(shared, "u32")[thread] = cute.recast(x, "u32")[31 - thread]
        cute.sync_threads()
        for half in (thread, thread + 32):
            y[half] = shared[half]

    x, y = np.arange(64, dtype=np.float16), np.zeros(64, np.float16)
    run(device, lambda x, y: reverse_pairs.launch(x, y, grid=1, block=32), x, y)
    assert np.array_equal(y, x.reshape(32, 2)[::-1].ravel())
