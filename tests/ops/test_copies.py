"""`transpose` and `relayout`, against NumPy and against their layouts, element by element."""

import re

import ml_dtypes
import numpy as np
import pytest

import cute_py as cute
from cute_py.ops import relayout, transpose
from cute_py.ops.copies.transpose import TransposeTiling, copy_strided
from tests.devices import on_each_device, run
from tests.ops.gemm.products import on_each_device_slowly


def distinct(shape, dtype=np.uint16, seed=0):
    """Return an aligned array of random bits, none of whose bytes is zero."""
    array = cute.empty(shape, dtype, like=np.empty(0))
    memory = array.reshape(-1).view(np.uint8)
    memory[:] = np.random.default_rng(seed).integers(1, 256, memory.size)
    return array


@on_each_device_slowly
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((136, 200), np.int16),
        ((2, 136, 1160), np.int16),
        ((520, 72), np.int16),
        ((144, 208), np.int8),
        ((68, 132), np.int32),
        ((34, 70), np.int64),
        ((2, 8, 520), np.int16),
        ((270, 301), np.int16),
        ((136, 141), np.int16),
        ((150, 131), np.int8),
        ((67, 130), np.int32),
        ((33, 70), np.int64),
        ((3, 700), np.int16),
        ((700, 3), np.int16),
        ((3, 67, 65), np.int16),
    ],
)
def test_transpose_writes_every_element_and_nothing_else(device, shape, dtype):
    x = distinct(shape, dtype)
    memory = distinct(x.size + 32, dtype, 1)
    expected = memory.copy()
    expected[16:-16] = x.swapaxes(-2, -1).ravel()
    run(device, transpose, x, out=memory[16:-16].reshape(x.swapaxes(-2, -1).shape))
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize("rows", [256, 259])
def test_blocks_go_across_columns_that_the_cache_cannot_keep(monkeypatch, rows):
    monkeypatch.setattr("cute_py.ops.copies.transpose._CACHE_SHARE", 1 << 20)
    x, out = distinct((rows, 136)), distinct((136, rows), seed=1)
    cute.jit(copy_strided)(x.T, out, TransposeTiling(64, 64, 128))
    np.testing.assert_array_equal(out, x.T)


@pytest.mark.parametrize("shape", [(64, 72), (64, 8), (67, 69)])
def test_transposes_have_wide_stores_at_tile_and_at_thread_level(nvrtc, shape):
    compiled = cute.compile(transpose(cute.Tensor(shape, "bf16", dynamic=True)))
    assert "st.global.v4" in compiled.asm["ptx"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float64, bool])
def test_transpose_keeps_the_type_and_the_bits(dtype):
    x = distinct((17, 20)) % 2 == 0 if dtype is bool else distinct((17, 20), dtype)
    result = transpose(x)
    assert result.dtype == dtype
    assert result.flags.c_contiguous
    assert result.tobytes() == x.T.tobytes()


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((4, 5, 6), (0, 2)),
        ((4, 5, 8), (1, 0)),
        ((2, 3, 4, 5), (1, -1)),
        ((3, 4), (1, 1)),
        ((0, 4), (0, 1)),
        ((1, 1), (0, 1)),
        ((5,), (0, -1)),
    ],
)
def test_transpose_swaps_any_two_modes(shape, dims):
    x = distinct(shape)
    np.testing.assert_array_equal(transpose(x, *dims), x.swapaxes(*dims), strict=True)


def random_view(rng, shape, dtype):
    """Return some memory, and a function that views it with gaps, shifts and reversals."""
    order, pads = rng.permutation(len(shape)), rng.choice([0, 0, 1, 8], len(shape))
    steps, start = rng.choice([1, 1, 1, 1, -1, 2], len(shape)), rng.choice([0, 0, 0, 1])
    whole = [int(n * abs(step) + pad) for n, step, pad in zip(shape, steps, pads, strict=True)]
    cuts = tuple(slice(None, None, step) for step in steps), tuple(map(slice, shape))

    def view(memory):
        stored = memory[start:].reshape([whole[i] for i in order])
        return stored.transpose(np.argsort(order))[cuts[0]][cuts[1]]

    return distinct(int(start + np.prod(whole)), dtype, rng.integers(99)), view


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(i, marks=pytest.mark.slow) for i in range(2, 80))]
)
def test_copies_between_random_views(seed):
    rng = np.random.default_rng(seed)
    shape = [*rng.choice([2, 5, 16, 64, 71, 130], 2), *rng.integers(1, 3, rng.integers(3))]
    dtype = rng.choice(["u1", "u2", "u2", "u4", "u8"])
    (x, source), (y, target) = (random_view(rng, shape, np.dtype(dtype)) for _ in range(2))
    sizes = map(int, (*rng.choice([16, 32, 64], 2), rng.choice([32, 128])))
    tiling = TransposeTiling(*sizes) if seed % 2 else None
    expected = y.copy()
    target(expected)[...] = source(x)
    cute.jit(copy_strided)(source(x), target(y), tiling)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16384, 8192), (2670, 50257), (70001, 70001)])
def test_transposes_move_whole_vectors(shape):
    compiled = cute.compile(transpose(cute.Tensor(shape, "bf16", dynamic=True)))
    assert re.search(r"LDG\.E\S*\.128", compiled.asm["sass"])
    assert "STG.E.128" in compiled.asm["sass"]
    assert compiled.kernels[0].spill_bytes == 0


@pytest.mark.gpu
def test_offsets_past_31_bits():
    torch = pytest.importorskip("torch")
    x = torch.randint(0, 256, (46349, 46351), dtype=torch.uint8, device="cuda")
    assert torch.equal(transpose(x), x.T)
    assert torch.equal(cute.ops.elementwise(lambda v: v ^ 1, x), x ^ 1)


def blocked(n, c, h, w, block):
    blocks, plane = -(-c // block), h * w * block
    return cute.Layout((n, (block, blocks), h, w), (blocks * plane, (1, plane), w * block, block))


def placed(x, layout, size):
    memory = np.zeros(size, x.dtype)
    for coord in np.ndindex(x.shape):
        memory[layout(*coord)] = x[coord]
    return memory


@on_each_device
@pytest.mark.parametrize(
    ("shape", "layout", "memory"),
    [
        ((2, 16, 8, 6), blocked(2, 16, 8, 6, 8), (2, 2, 8, 6, 8)),
        ((2, 11, 3, 5), blocked(2, 11, 3, 5, 8), (2, 2, 3, 5, 8)),
        ((1, 3, 1, 5), blocked(1, 3, 1, 5, 8), (1, 1, 1, 5, 8)),
        ((2, 3, 4, 5), cute.Layout((2, 3, 4, 5), (60, 1, 15, 3)), (2, 4, 5, 3)),
        ((1, 3, 1, 5), cute.Layout((1, 3, 1, 5), cute.RowMajor), (1, 3, 1, 5)),
        ((3, 5), cute.Layout((3, 5), (8, 1)), (3, 8)),
        ((3, 2), cute.Layout((3, 2), (2, 3)), (8,)),
        ((7, 6), cute.Layout(((2, 2, 2), (4, 2)), ((4, 16, 32), (1, 8))), (2, 2, 2, 2, 4)),
        ((5,), cute.Layout(5, 2), (5, 2)),
    ],
    ids=str,
)
def test_relayout_places_each_element_and_zeroes_the_rest(device, shape, layout, memory):
    x, out = distinct(shape, np.int16), distinct(memory, np.int16, 1)
    run(device, relayout, x, layout, out=out)
    np.testing.assert_array_equal(out.ravel(), placed(x, layout, out.size))


@pytest.mark.slow
@pytest.mark.parametrize("block", [3, 4, 16])
def test_relayout_changes_blocks_and_comes_back(block):
    x = distinct((2, 12, 2, 3))
    first, second = blocked(*x.shape, 8), blocked(*x.shape, block)
    memory = relayout(cute.make_tensor(relayout(x, first), first), second).numpy()
    np.testing.assert_array_equal(memory.ravel(), placed(x, second, memory.size))
    back = relayout(cute.make_tensor(memory, second), cute.Layout(x.shape, cute.RowMajor))
    np.testing.assert_array_equal(back.numpy(), x, strict=True)


def test_relayout_of_no_elements_and_of_no_modes():
    assert relayout(np.ones((0, 3)), cute.Layout((0, 3), (3, 1))).shape == (0, 3)
    assert relayout(np.array(2.5), cute.Layout(())) == 2.5


X = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transpose(X, out=X), "`out` overlaps `x`"),
        (lambda: transpose(X, 0, 2), "`dim1` from -2 to 1, not 2"),
        (lambda: transpose(X[0]), "`dim0` from -1 to 0, not -2"),
        (lambda: transpose(X[:3], out=X[:3].copy()), r"shape \(4, 3\), but `out` has \(3, 4\)"),
        (lambda: transpose(X, out=np.zeros((4, 4), "f2")), "float32, but `out` is float16"),
        (lambda: transpose(3), "takes arrays"),
        (lambda: relayout(X, cute.Layout((4, 4), (1, 2))), "not injective"),
        (lambda: relayout(X, cute.Layout((4, 4), (0, 1))), "not injective"),
        (lambda: relayout(X, cute.Layout((4, 4), (-4, 1))), "0 or more"),
        (lambda: relayout(X, cute.Layout((4, 3))), "has room for 3"),
        (lambda: relayout(X, cute.Layout(16)), "has 2 modes"),
        (lambda: relayout(X, "NHWC"), "takes a cute.Layout"),
        (lambda: relayout(X, cute.Layout((4, 4)), out=X.copy().T), "must be contiguous"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(cute.LaunchError, match=message):
        call()
