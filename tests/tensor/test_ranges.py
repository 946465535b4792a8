"""Subscripts `lo:hi`, against NumPy's."""

import itertools

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout
from tests.devices import normal, on_each_device, run

ENDS = (-(2**31), -12, -3, 0, 2, 7, 9, 2**31 - 1)


@pytest.mark.parametrize("step", [None, 3])
def test_on_the_host(step):
    array = np.arange(63).reshape(7, 9)
    tensor = cute.from_dlpack(array)
    for lo, hi in itertools.product((None, *ENDS), repeat=2):
        part = slice(lo, hi, step)
        for coord in (part, (2, part), (..., part), (part, part)):
            assert np.array_equal(tensor[coord].numpy(), array[coord]), coord
    tensor[1:3] = -1
    assert (array == -1).all(axis=1).nonzero()[0].tolist() == [1, 2]


@cute.kernel
def take(x, ends, out, step: cute.Constexpr):
    case = cute.thread_idx().x
    part = x[1, ends[case, 0] : ends[case, 1] : step]
    for i in cute.range(part.shape[0]):
        out[case, i] = part[i]


@on_each_device
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(
    ("dtype", "step"), [(np.int32, 1), (np.int32, 2), (np.int64, 1), (np.uint32, 1), (np.int8, 1)]
)
def test_run_time_ends(device, dtype, step, is_static):
    x, limits = np.arange(18, dtype=np.int32).reshape(2, 9), np.iinfo(dtype)
    fitting = [n for n in (*ENDS, limits.min, limits.max) if limits.min <= n <= limits.max]
    ends = np.array(list(itertools.product(fitting, repeat=2)), dtype)
    out = np.full((len(ends), 9), -1, np.int32)

    def launch(x, ends, out):
        x = cute.make_tensor(x, Layout((2, 9), (9, 1))) if is_static else x
        take.launch(x, ends, out, step, grid=1, block=len(ends))

    run(device, launch, x, ends, out)
    for (lo, hi), row in zip(ends.tolist(), out, strict=True):
        assert row[row >= 0].tolist() == x[1, lo:hi:step].tolist(), (lo, hi)


@cute.kernel
def add_one(x):
    for m in cute.range(cute.ceil_div(x.shape[0], 4)):
        part = cute.local_tile(x, (4, 8), (m, 0))
        part.store(part.load() + 1)


@on_each_device
def test_a_host_function_passes_a_range_on(device):
    @cute.jit
    def host(x, lo, hi):
        add_one.launch(x[lo:hi][1:], grid=1, block=1)

    for lo, hi in ((1, 8), (-7, -1), (5, 2), (0, 99), (99, 100)):
        x, expected = np.zeros((2, 10, 8), np.float32)
        expected[lo:hi][1:] = 1
        run(device, host, x, lo, hi)
        assert np.array_equal(x, expected)


def test_known_alignment_keeps_vectors():
    widths = []

    @cute.kernel
    def kernel(x, lo, hi):
        aligned = [cute.assume(n, divisible_by=8) for n in (lo, hi)]
        for part in (x[lo:hi], x[:, aligned[0] : aligned[1]], x[:, 8:], x[:, -8:], x[:, lo:]):
            widths.append(cute.vector_width(cute.local_tile(part, (2, 8), (0, 0))))

    kernel.launch(normal((9, 64), "f16"), 0, 8, grid=1, block=1)
    assert widths == [8, 8, 8, 8, 1]


def test_registers_take_ranges():
    @cute.kernel
    def kernel(x):
        rest = x[5:]
        held = cute.local_tile(rest, 4, 0).load()
        held[::2] = held[1::2]
        cute.local_tile(rest, 4, 0).store(held)

    kernel.launch(x := np.arange(10), grid=1, block=1)
    assert x.tolist() == [0, 1, 2, 3, 4, 6, 6, 8, 8, 9]


def test_a_loop_carries_a_changing_range():
    @cute.kernel
    def kernel(x):
        for _ in cute.range(2):
            x = x[2:]
        x[0] = -x.shape[0]

    kernel.launch(x := np.arange(10), grid=1, block=1)
    assert x.tolist() == [0, 1, 2, 3, -6, 5, 6, 7, 8, 9]


def test_a_range_of_rows_compiles_to_vector_accesses():
    pytest.importorskip("cuda.bindings")

    @cute.kernel
    def kernel(x, ends):
        cute.local_tile(x[ends[0] : ends[1]], (1, 4), (0, 0)).fill(1)

    host = cute.jit(lambda x, ends: kernel.launch(x, ends, grid=1, block=1))
    ptx = cute.compile(host, normal((9, 8)), np.int64([1, 2]), arch="sm_90a").asm["ptx"]
    assert "st.global.v4" in ptx


def test_a_range_of_a_swizzled_tensor():
    layout = cute.composition(cute.Swizzle(2, 0, 2), Layout((4, 4), (4, 1)))
    tensor = cute.make_tensor(np.arange(16), layout)
    assert np.array_equal(tensor[1:3, 1:].numpy(), tensor.numpy()[1:3, 1:])


@pytest.mark.parametrize(
    ("coord", "reason"),
    [
        (slice(1, 3), "made of several"),
        (((slice(1, 2), 0), 0), "nested"),
        ((0, slice(None, None, -1)), "positive"),
        ((0, slice(0.5, 2)), "must be an integer"),
    ],
)
def test_refusals(coord, reason):
    with pytest.raises(cute.LayoutError, match=reason):
        cute.Tensor(((2, 2), 3), layout=Layout(((2, 2), 3), ((1, 6), 2)))[coord]


def test_a_composition_may_not_leave_its_tensor():
    x, rows = np.arange(24).reshape(6, 4), Layout((2, 4), (4, 1))
    with pytest.raises(cute.LayoutError, match=r"(?s)past the last element.*t\[lo:hi\]"):
        cute.composition(cute.from_dlpack(x)[1, None], rows)

    @cute.kernel
    def kernel(x):
        x[0, 0] = cute.composition(x[1, None], rows)[1, 3]

    with pytest.raises(cute.OutOfBoundsError, match="index 7 is outside a mode of size 4"):
        kernel.launch(x, grid=1, block=1)
    kernel.launch(x.reshape(3, 8), grid=1, block=1)
    assert x[0, 0] == 15
