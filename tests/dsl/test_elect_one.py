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
