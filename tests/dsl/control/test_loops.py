"""Run-time loops: their ranges, and what they carry."""

import dataclasses

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run
from tests.dsl.tracing import INPUTS, traced, zeros


@on_each_device
@pytest.mark.parametrize("step", [-3, -1, 1, 2])
@pytest.mark.parametrize("run_time", [False, True])
def test_range_steps(device, step, run_time):
    @cute.jit
    def digits(start):
        result = 0
        for i in cute.range(start, 4, cute.Var(step).value if run_time else step, unroll=2):
            result = 3 * result + i
        return result

    expected = [np.polyval([0, *range(start, 4, step)], 3) for start in INPUTS]
    assert traced(digits, device=device) == expected


@on_each_device
@pytest.mark.parametrize("dtype", [cute.int8, cute.uint8, cute.uint32, cute.int64], ids=str)
def test_range_bounds_do_not_wrap(device, dtype):
    @cute.jit
    def count(start):
        result = 0
        for _ in cute.range(dtype(start), dtype(120), dtype(cute.Var(100).value)):
            result += 1
            if result > 5:
                break
        return result

    assert traced(count, [0, 119, 127], device) == [2, 1, 0]


def test_a_run_time_step_of_zero_is_reported():
    @cute.jit
    def count(step):
        for _ in cute.range(0, 4, step):
            step += 1
        return step

    with pytest.raises(cute.SimulationError, match="step of this range is zero"):
        traced(count)


class Ring:
    def __init__(self):
        self.index, self.phase, self.__stages = cute.Var(0), cute.Var(0), 3

    @cute.jit
    def advance(self):
        self.index.value += 1
        if self.index.value == self.__stages:
            self.index.value = 0
            self.phase.value ^= 1


@on_each_device
@pytest.mark.parametrize("advance", [Ring.advance, lambda ring: ring.advance()])
def test_an_object_keeps_its_state_in_vars(device, advance):
    @cute.jit
    def spin(n):
        ring = Ring()
        for _ in cute.range(n):
            advance(ring)
        return 10 * ring.index.value + ring.phase.value

    assert traced(spin, [0, 3, 5, 7], device) == [0, 1, 21, 10]


@on_each_device
def test_the_caller_sees_what_a_helper_sets(device):
    @dataclasses.dataclass
    class State:
        under: cute.Var
        after: int = 0

    @cute.jit
    def update(state, x):
        if x > 0:
            state.under.value = 1
        state.after = 10

    @cute.jit
    def function(x):
        state = State(cute.Var(0))
        before = state.under.value
        update(state, x)
        return state.under.value + state.after + 100 * before

    assert traced(function, [0, 1], device) == [10, 11]


@on_each_device
def test_carried_register_tensors(device):
    @cute.jit
    def function(n):
        a, b, total = zeros(n), zeros(n) + 1, zeros(n)
        view = cute.local_tile(total, 2, 1)
        for i in range(n):
            a, b = b, a + b
            if i == 4:
                a = a * 2
            total += 1
        return a[3] + 1000 * view[0]

    assert traced(function, [0, 4, 5, 6], device) == [0, 4003, 5010, 6008]


@on_each_device
def test_carried_views(device):
    @cute.kernel
    def kernel(a, out):
        thread = cute.thread_idx().x
        row, total = a[0, None], 0
        for i in range(thread):
            total += row[1]
            row = a[i + 1, None]
        if thread == 2:
            row = a[0, None]
        out[thread] = 100 * total + row[2]

    out = np.zeros(4, np.int32)
    run(device, kernel.launch, np.arange(12, dtype=np.int32).reshape(4, 3), out, grid=1, block=4)
    assert out.tolist() == [2, 105, 502, 1211]


@on_each_device
def test_a_carried_view_may_lose_its_alignment(device):
    @cute.kernel
    def kernel(a):
        a = cute.make_tensor(a, cute.Layout((4, 4), (5, 1)))
        row = a[0, None]
        for i in cute.range(3):
            row.fill(1)
            row = a[i + 1, None]

    run(device, kernel.launch, rows := np.zeros((4, 5), np.int32), grid=1, block=1)
    assert rows.tolist() == [[1, 1, 1, 1, 0]] * 3 + [[0] * 5]


@on_each_device
def test_a_layout_of_traced_ints_is_the_same_function(device):
    def function(rows):
        rows = rows % 8 + 1  # so that no stride can overflow
        layout = cute.Layout((rows, (2, 3)), (7, (1, 7 * rows)))
        tiled = cute.zipped_divide(cute.Layout((4 * rows, 6)), (4, 2))
        return layout(2 * rows + 1) + 100 * tiled(9) + 10_000 * cute.cosize(layout)

    assert traced(cute.jit(function), [1, 2, 5], device) == [function(x) for x in (1, 2, 5)]


def test_the_variable_of_a_loop_that_never_ran_cannot_be_read():
    @cute.jit
    def last(n):
        for i in range(n):  # noqa: B007
            pass
        return i

    assert traced(last, [1, 4]) == [0, 3]
    with pytest.raises(cute.SimulationError, match=r"`i` has no value.*thread 1") as caught:
        traced(last, [4, 0])
    assert caught.value.line.text == "return i"


def test_loops_over_one_range_nest_on_the_host():
    steps = cute.range(2)
    assert [(i, j) for i in steps for j in steps] == [(0, 0), (0, 1), (1, 0), (1, 1)]
