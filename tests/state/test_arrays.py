"""Of an array, a call depends on the elements that its trace has read."""

import functools
from operator import setitem

import numpy as np
import pytest

import cute_py as cute
from tests.state.programs import assert_follows, assert_ignores


def test_numpy_arrays():
    big = np.zeros((300, 300), np.float32)
    for value, read in enumerate(
        [
            lambda: big[7, 5],
            lambda: big[7][5],
            lambda: big.T[5, 7],
            lambda: big.sum(),
            lambda: big[7].tolist()[5],
            lambda: (big * 2)[7, 5],
            lambda: big[[7], [5]][0],
            lambda: big.flat[2105],
        ]
    ):
        assert_follows(read, functools.partial(setitem, big, (7, 5), value + 1))
    assert_ignores(
        lambda: big[7, 5] + big[8].sum() + len(big) + big.shape[1], lambda: setitem(big, 9, 1)
    )


def test_an_array_of_rank_zero_as_an_operand():
    gain = np.array(1.0)

    @cute.kernel
    def kernel(x):
        x[0] = x[0] * gain

    for gain[()] in (2, 3):
        kernel.launch(x := np.ones(1), grid=1, block=1)
        assert x[0] == gain


def test_single_elements_of_a_small_array():
    taps = np.arange(12.0).reshape(3, 4)

    def read():
        return sum(taps[row][column] for row in range(3) for column in range(3)) + taps[2, 3]

    assert_ignores(read, lambda: setitem(taps, (0, 3), 50))
    assert_follows(
        read,
        lambda: setitem(taps, (1, 1), 50),
        lambda: setitem(taps, (2, 3), 50),
        lambda: taps.fill(1),
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda rows: sum(row for row in rows)[0],
        lambda rows: sum(reversed(rows))[0],
        lambda rows: max(map(rows.__getitem__, (0, 1)))[0],
        lambda rows: np.full_like(np.ones(1), rows[1])[0],
    ],
)
def test_arrays_that_only_a_library_looks_into(read):
    rows = [np.ones(1), np.ones(1)]
    assert_follows(lambda: read(rows), lambda: rows[1].fill(3))


@pytest.mark.parametrize(
    "read",
    [
        lambda table: table[1, 0],
        lambda table: (table * 2)[1, 0],
        lambda table: table[1, ...][0],
        lambda table: cute.local_tile(table, (2, 2), (0, 0)).load()[1, 0],
        lambda table: np.from_dlpack(table).sum(),
    ],
)
def test_a_host_tensor(read):
    memory = np.zeros((4, 2), np.float32)
    table = cute.from_dlpack(memory)
    assert_follows(lambda: read(table), lambda: memory.fill(1), lambda: setitem(table, (1, 0), 5))
