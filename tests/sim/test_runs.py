import functools
import io
import re
import sys
import time
import traceback

import numpy as np
import pytest

import cute_py as cute
from examples import new_instruction


@cute.kernel
def mark(seen):
    block = cute.block_idx()
    if cute.thread_idx().x == 0:
        seen[block.x % 8 + 8 * block.y] = 1


def marked(grid=(8, 2), cluster=None):
    seen = np.zeros(16, np.int32)
    mark.launch(seen, grid=grid, block=32, cluster=cluster)
    return np.flatnonzero(seen).tolist()


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (0, [0]),
        (-1, [15]),
        ((2, 1), [10]),
        ((-1, 0, 0), [7]),
        ([3, (3, 0), np.int64(9), [1, 1]], [3, 9]),
        (range(-2, 1), [0, 14, 15]),
        (slice(13, 100), [13, 14, 15]),
        ((1, slice(None)), [1, 9]),
        (np.array([4, 2]), [2, 4]),
        ({5}, [5]),
        (None, list(range(16))),
    ],
)
def test_only_chosen_blocks_run(blocks, expected):
    with cute.simulation(blocks=blocks) as run:
        assert marked() == expected
    assert run.launches[0].blocks_run == len(expected)
    assert run.clean == (blocks is None) == ("stay unwritten" not in str(run))


def test_whole_clusters_run():
    with cute.simulation(blocks=[3, 2]):
        assert marked(cluster=(2, 2)) == [2, 3, 10, 11]


def test_a_huge_grid_is_refused_unless_blocks_are_chosen():
    for blocks in (None, slice(None), range(0, 2**31 - 1, 2)):
        with cute.simulation(blocks=blocks), pytest.raises(cute.LaunchError, match="would take"):
            marked(2**31 - 1)
    with cute.simulation(blocks=[0, -1]) as run:
        assert marked(2**31 - 1) == [0, 6]
    assert "ran 2 of 2147483647 blocks [(0, 0, 0), (2147483646, 0, 0)]" in str(run)


@cute.kernel
def last_block_counts(done, total):
    if cute.thread_idx().x == 0 and cute.atomic(done, 0).add(1) == cute.grid_dim().x - 1:
        for _ in cute.range(5 * cute.grid_dim().x):
            total[0] += 1


def test_a_loop_that_one_block_runs_is_not_charged_to_all():
    done, total = np.zeros(1, np.int32), np.zeros(1, np.int32)
    last_block_counts.launch(done, total, grid=400, block=512)  # too long, if each warp looped
    assert total[0] == 2000


@pytest.mark.parametrize("size", [32, 1 << 28])
def test_a_refused_launch_leaves_its_outputs_as_they_were(size):
    seen = np.zeros(size, np.int32)  # the pages of the large one are never touched
    seen[-32:] = 7
    start = time.thread_time()
    with cute.simulation() as run, pytest.raises(cute.LaunchError, match="would take"):
        mark.launch(seen[::-2], grid=10**9, block=32)
    assert time.thread_time() - start < 10
    assert (seen[-32:] == 7).all()
    assert any(launch.blocks_run for launch in run.launches) == (size == 32)


def test_a_large_gemm_is_refused_before_its_first_block_ends():
    a, c = np.ones((4096, 4096), np.float16), np.zeros((4096, 4096), np.float16)
    with pytest.raises(cute.LaunchError, match=r"on the CPU.*would take"):
        cute.matmul(a, a, c)
    assert not c.any()


def test_the_time_limit_can_be_lowered_and_lifted():
    with cute.simulation(time_limit=0):
        with pytest.raises(cute.LaunchError, match="time_limit=None"):
            marked()
        with cute.simulation(time_limit=None):
            assert len(marked()) == 16


@pytest.mark.parametrize("blocks", [16, -17, (0, 2), (0, 1, 2), range(17), slice(20, 30)])
def test_blocks_outside_the_grid_are_refused(blocks):
    with cute.simulation(blocks=blocks), pytest.raises(cute.LaunchError, match="no block"):
        marked()


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "checks": ["no", None],
        "schedule": ["lazy", None],
        "seed": [-1, 0.5, "1"],
        "time_limit": [-1, "1", float("nan")],
        "step_limit": [0, 1.5, "none", True],
        "blocks": [[], "0", 1.0, True, (0, 0, 0, 0), slice(0, 1, 0)],
        "unmodelled": ["ignore"],
        "profile": [1],
    }.items(),
)
def test_bad_options_are_refused(name, values):
    for value in values:
        with pytest.raises(cute.LaunchError, match=f"`{name}`"), cute.simulation(**{name: value}):
            pass


def test_nested_runs_inherit_options_and_share_launches():
    with cute.simulation(schedule="random", seed=7, blocks=1) as outer:
        with cute.simulation(checks=False, blocks=None) as inner:
            assert len(marked()) == 16
        assert marked() == [1]
    assert (len(outer.launches), len(inner.launches), inner.clean) == (2, 1, False)
    assert "schedule random (seed 7), checks off" in str(inner)
    assert "not checked: races" in str(inner)


def test_a_run_without_launches_is_not_clean():
    with cute.simulation() as run:
        pass
    assert not run.clean and "nothing was simulated" in str(run)


@cute.kernel
def timed(x):
    if x[0] > 0:
        ticks = cute.inline_ptx("mov.u32 $d, %clock;", d=cute.int32)
        x[1] = ticks
    x[2] = 5


def test_code_without_a_model_is_never_clean():
    x = np.zeros(3, np.int32)
    with cute.simulation() as run:
        timed.launch(x, grid=1, block=1)
    assert run.clean  # it did not run
    x[:] = 1
    with cute.simulation() as run, pytest.raises(cute.SimulationError, match='unmodelled="skip"'):
        timed.launch(x, grid=1, block=1)
    assert "stopped by SimulationError" in str(run)
    with cute.simulation(unmodelled="skip") as run:
        timed.launch(x, grid=1, block=1)
    assert x.tobytes() == b"\1\0\0\0" + b"\xcd" * 4 + b"\5\0\0\0"
    ((line, reason),) = run.not_checked
    assert "%clock" in line.text and f"not checked: {line}: {reason}" in str(run)
    assert not run.clean and "clean" not in str(run)


def test_an_atom_without_a_model_runs_but_is_not_checked(monkeypatch):
    layouts = {"layout_a": "(1,4):(0,1)", "layout_b": "(1,4):(0,1)", "layout_c": "(1,1):(0,0)"}
    atom = cute.atoms.custom_mma(
        "dp4a.s32.s32 $d[0], $a[0], $b[0], $d[0];",
        shape_mnk=(1, 1, 4),
        dtypes=(cute.int8, cute.int8, cute.int32),
        **layouts,
    )
    with cute.simulation() as run:
        new_instruction.main()
    assert run.clean
    monkeypatch.setattr(new_instruction, "DP4A", atom)
    with cute.simulation() as run:
        new_instruction.main()
    ((line, reason),) = run.not_checked
    assert line.text.startswith("cute.gemm(") and "on trust" in reason and not run.clean


def test_a_model_does_not_vouch_for_synchronisation():
    @cute.kernel
    def fenced():
        cute.inline_ptx("fence.sc.gpu;", model=lambda: None)

    with cute.simulation() as run:
        fenced.launch(grid=1, block=32)
    assert "cannot show how it orders" in str(run) and not run.clean


@cute.kernel
def looping(x, n, kind: cute.Constexpr):
    i = x[0]
    if kind == "stuck":
        while i < n:
            for _ in cute.range(3):
                cute.sync_threads()
    elif kind == "overshoots":
        while i != n:
            i += 2
    elif kind == "backwards":
        while i < n:
            i -= 1
    elif kind == "counts":
        while i < n:
            i += 1
    elif kind == "for":
        for _ in cute.range(n):
            i ^= 1
    elif kind == "breaks":
        for _ in cute.range(2**31 - 1):
            if i == n:
                break
            i += 1
    elif kind == "never breaks":
        for _ in cute.range(2**31 - 1):
            if x[0] == n:
                break
    if cute.thread_idx().x == 0:
        x[1] = i


def loop(kind, n):
    x = np.zeros(2, np.int32)
    looping.launch(x, n, kind, grid=1, block=64)
    return x[1]


@functools.cache
def livelock_report(kind):
    with pytest.raises(cute.SimulationError, match="not nearing its end") as caught:
        loop(kind, 101)
    return caught.value


def iterations_until_stopped(kind):
    return int(re.search(r"after (\d+) iterations", livelock_report(kind).problem)[1])


@pytest.mark.parametrize("kind", ["stuck", "overshoots", "backwards", "never breaks"])
def test_endless_loops_are_reported_at_their_line(kind):
    assert livelock_report(kind).line.text.startswith(("while i", "for _ in cute.range(2"))


@pytest.mark.parametrize(("kind", "result"), [("counts", 1), ("breaks", 1), ("for", 0)])
def test_long_loops_that_near_their_end_go_on(kind, result):
    n = 2 * (iterations_until_stopped("backwards") + 1)
    assert loop(kind, n) == result * n


def test_a_warp_may_spin_while_another_runs_a_long_loop():
    @cute.kernel
    def handover(x, n):
        flag = cute.atomic(x, 0)
        if cute.thread_idx().x < 32:
            while flag.load() == 0:
                pass
        else:
            i = 0
            while i < n:
                i += 1
            flag.store(i)

    x, n = np.zeros(1, np.int32), iterations_until_stopped("backwards")
    handover.launch(x, n, grid=1, block=64)
    assert x[0] == n


def test_absurd_bounds_are_reported_at_once():
    with pytest.raises(cute.SimulationError, match=r"(?s)2000000000 iterations.*cute.range\(n\)"):
        loop("for", 2_000_000_000)


@pytest.mark.parametrize("kind", ["counts", "for", "breaks"])
def test_a_step_limit_is_exact(kind):
    with cute.simulation(step_limit=10):
        loop(kind, 10)
        with pytest.raises(cute.SimulationError, match="iterations"):
            loop(kind, 11)


def test_no_step_limit_leaves_loops_alone():
    class Started(BaseException):
        pass

    def stop():
        raise Started

    @cute.kernel
    def long(n):
        for _ in cute.range(n):
            cute.inline_ptx("nanosleep.u32 1;", model=stop)

    with cute.simulation(step_limit=None, time_limit=None), pytest.raises(Started):
        long.launch(2_000_000_000, grid=1, block=1)


def test_ctrl_c_says_where_and_the_next_call_works():
    presses = [KeyboardInterrupt()]

    def press():
        if presses:
            raise presses.pop()

    @cute.kernel
    def slow(x):
        if cute.block_idx().x == 2:
            cute.inline_ptx("nanosleep.u32 1;", model=press)
        x[cute.block_idx().x] = 1

    x = np.zeros(4, np.int32)
    with pytest.raises(KeyboardInterrupt) as caught:
        slow.launch(x, grid=4, block=1)
    (note,) = caught.value.__notes__
    assert "block (2, 0, 0), warp 0" in note and "nanosleep" in note
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert sum("/cute_py/sim/" in file.replace("\\", "/") for file in files) == 1
    slow.launch(x, grid=4, block=1)
    assert x.all()


@pytest.mark.parametrize(
    ("terminal", "seconds", "wanted", "shown"),
    [
        (True, 3, True, True),
        (False, 3, True, False),
        (True, 1, True, False),
        (True, 3, False, False),
    ],
)
def test_a_bar_shows_only_on_long_runs_in_a_terminal(monkeypatch, terminal, seconds, wanted, shown):
    now = [time.monotonic()]

    def sleep():
        now[0] += seconds

    @cute.kernel
    def sleepy():
        cute.inline_ptx("nanosleep.u32 1;", model=sleep)

    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with cute.simulation(progress=wanted):
        sleepy.launch(grid=1, block=1)
    assert ("simulating sleepy" in screen.getvalue()) == shown
