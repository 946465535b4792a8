"""`require_uniform` in a kernel of threads. tests/tile has the cases of control flow."""

import numpy as np
import pytest

import cute_py as cute


@cute.kernel
def demanding(x, pick):
    value = pick(x)
    cute.require_uniform("my_operation", value, advice="Pass the block's number.")
    x[cute.thread_idx().x, 1] = 1


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: (0, [cute.thread_idx().x]),
        lambda x: x[cute.thread_idx().x, None],
        lambda x: cute.local_tile(x[cute.thread_idx().x, None], 4, 0).load()[0],
    ],
)
def test_numbers_and_views_of_one_thread_are_refused(pick):
    with pytest.raises(cute.TraceError, match="give my_operation the same numbers") as caught:
        demanding.launch(np.zeros((32, 4), np.int32), pick, grid=1, block=32)
    assert "require_uniform" in caught.value.line.text and "Pass the block's" in str(caught.value)


def test_an_assumption_keeps_the_value():
    @cute.kernel
    def kernel(x):
        thread = cute.thread_idx().x
        value = cute.assume(thread * x[0] + 8, divisible_by=4, uniform=True)
        cute.require_uniform("this", value, cute.assume(0.5 * value + thread * x[0], uniform=True))
        x[thread + 1] = value

    x = np.zeros(33, np.int32)
    kernel.launch(x, grid=1, block=32)
    assert (x[1:] == 8).all()


def differs_from_the_second_iteration(x):
    value = 0
    for _ in cute.range(x.shape[0]):
        for _ in cute.range(x.shape[1]):
            cute.require_uniform("this", value * 2)
        value += cute.thread_idx().x


def misses_later_iterations(x):
    for i in cute.range(x.shape[0]):
        cute.require_uniform("this")
        if i == cute.thread_idx().x:
            break


def leaves_with_a_flag(x):
    flag = 0
    while True:
        if x[cute.thread_idx().x, 0] == 0:
            flag = 1
            break
        if x[0, 1] == 0:
            break
    cute.require_uniform("this", flag)


def differs_only_afterwards(x):
    value = cute.Var(0)
    cute.require_uniform("this", value.value)
    value.value = cute.thread_idx().x


def meets_again_after_a_loop(x):
    for i in cute.range(x.shape[0]):
        if i == cute.thread_idx().x:
            break
    cute.require_uniform("this")


def launch(function):
    cute.kernel(function).launch(np.zeros((32, 4), np.int32), grid=1, block=32)


@pytest.mark.parametrize(
    "function", [differs_from_the_second_iteration, misses_later_iterations, leaves_with_a_flag]
)
def test_divergence_is_followed_round_loops_and_along_jumps(function):
    with pytest.raises(cute.TraceError, match="all threads of the block must"):
        launch(function)


@pytest.mark.parametrize("function", [differs_only_afterwards, meets_again_after_a_loop])
def test_divergence_elsewhere_does_no_harm(function):
    launch(function)
