"""`elect_one` picks one thread of each warpgroup, among the warps that come its way."""

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run


@cute.jit
def anywhere(mark, n):
    if cute.elect_one():
        mark()


@cute.jit
def under_a_warpgroup(mark, n):
    if cute.warpgroup_idx() == 1:
        anywhere(mark, n)


@cute.jit
def under_a_warp(mark, n):
    if cute.warp_idx() == 2:
        anywhere(mark, n)


@cute.jit
def under_the_last_arm(mark, n):
    if cute.warp_idx() < 9:
        pass
    elif cute.elect_one():
        mark()


@cute.jit
def elected_first(mark, n):
    if cute.elect_one() and cute.thread_idx().x // 32 == 7:
        mark()


@cute.jit
def saved_for_later(mark, n):
    is_leader = cute.elect_one()
    if cute.warp_idx() == 3 and is_leader:
        mark()


@cute.jit
def after_the_others_return(mark, n):
    if cute.thread_idx().x < 32 * 11:
        return
    for _ in range(n):
        anywhere(mark, n)


@cute.jit
def chosen_by_an_argument(mark, n):
    if cute.warp_idx() == n + 4:
        anywhere(mark, n)


@cute.jit
def a_warp_for_each_role(mark, n):
    for role in (0, 1, 6):
        if cute.warp_idx() == role:
            anywhere(mark, n)


@cute.jit
def past_a_thread(mark, n):
    if cute.thread_idx().x >= 40 * n and cute.elect_one():
        mark()


@cute.kernel
def mark_elected(choose, n, out):
    def mark():
        out[cute.thread_idx().x] = 1

    choose(mark, n)


@on_each_device
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("choose", "warps"),
    [
        (anywhere, [0, 4, 8]),
        (under_a_warpgroup, [4]),
        (under_a_warp, [2]),
        (under_the_last_arm, [9]),
        (elected_first, [7]),
        (saved_for_later, [3]),
        (after_the_others_return, [11]),
        (chosen_by_an_argument, [5]),
        (a_warp_for_each_role, [0, 1, 6]),
        (past_a_thread, [2, 4, 8]),
    ],
)
def test_who_is_elected(device, arch, choose, warps):
    out = np.zeros(384, np.int32)
    with cute.target(arch):
        run(device, mark_elected.launch, choose, 1, out, grid=1, block=384)
    assert (np.flatnonzero(out) // 32).tolist() == warps


def test_a_warp_test_inside_the_election_is_refused():
    @cute.jit
    def inside_out(mark, n):
        if cute.elect_one():  # noqa: SIM102
            if cute.warp_idx() == 1:
                mark()

    with pytest.raises(cute.TraceError, match=r"for warp 1.*\n.*\nTest the warp first"):
        mark_elected.launch(inside_out, 1, np.zeros(128), grid=1, block=128)


@cute.kernel
def mark_where(comes, data, out):
    if comes(data) and cute.elect_one():
        out[cute.thread_idx().x] = 1


@on_each_device
@pytest.mark.parametrize(
    ("comes", "warps"),
    [
        (lambda data: cute.warp_idx() == data[0], [2]),
        (lambda data: cute.warp_idx() >= data[0], [2, 4]),
        (lambda data: cute.thread_idx().x < data[1], [0]),
        (lambda data: data[cute.warpgroup_idx()] == 70, [4]),
        (lambda data: cute.block_reduce(data[cute.thread_idx().x]) > 0, [0, 4]),
    ],
)
def test_data_that_all_warps_have_may_decide(device, comes, warps):
    data, out = np.resize(np.int32([2, 70]), 256), np.zeros(256, np.int32)
    run(device, mark_where.launch, comes, data, out, grid=1, block=256)
    assert (np.flatnonzero(out) // 32).tolist() == warps


@pytest.mark.parametrize(
    "comes",
    [
        lambda data: data[cute.warp_idx()] == 1,
        lambda data: data[cute.thread_idx().x] > 0,
        lambda data: cute.warp_idx() == cute.warp_reduce(data[cute.thread_idx().x]),
    ],
)
def test_data_that_only_one_warp_has_is_refused(comes):
    with pytest.raises(cute.TraceError, match=r"depends on data.*\n.*\n.*lane_idx"):
        mark_where.launch(comes, np.ones(128, np.int32), np.zeros(128), grid=1, block=128)
