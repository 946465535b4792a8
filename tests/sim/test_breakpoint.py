import bdb
import io
import subprocess
import sys

import numpy as np
import pytest

import cute_py as cute


@pytest.fixture
def typed(monkeypatch, capsys):
    """Run a launch with these lines typed at the prompt, and return what pdb showed."""

    def session(launch, *commands):
        monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{x}\n" for x in commands)))
        launch()
        return capsys.readouterr().out.replace("(Pdb) ", "").splitlines()

    return session


@cute.kernel
def rows(x, out, choice: cute.Constexpr):
    thread, factor = cute.thread_idx().x, 3
    row = cute.block_idx().x * 64 + thread
    mine = cute.local_tile(x, (1, 4), (row, 0))[0, None]
    held = mine.load() * factor  # noqa: F841
    shared = cute.make_smem_tensor(cute.Layout((2, 32), (32, 1)), cute.int32)
    shared[thread // 32, thread % 32] = row
    cute.sync_threads()
    total = cute.Var(0.0)
    for step in cute.range(3):
        total.value += 3 * mine[step]
        if choice is not None:
            cute.breakpoint(block=choice[0], thread=choice[1], when=step >= choice[2])
    out[row] = total.value


def launch(*choice):
    x, out = np.arange(128 * 3, dtype=np.float32).reshape(128, 3), np.zeros(128, np.float32)
    rows.launch(x, out, choice, grid=2, block=64)
    np.testing.assert_array_equal(out, 3 * x.sum(1))


def test_variables_have_the_chosen_threads_values(typed):
    commands = ["p thread, row, step, factor, total", "p held.tolist(), mine.tolist()"]
    commands += ["p x.shape, shared.shape, shared[1, :2].tolist(), x[2, 1].item()", "c"]
    shown = typed(lambda: launch(1, 37, 2), *commands)
    assert shown[0] == "rows: block (1, 0, 0), thread 37"
    assert shown[3:] == [
        "(37, 101, 2, 3, 2736.0)",
        "([909.0, 912.0, 915.0, 0.0], [303.0, 304.0, 305.0, None])",
        "((128, 3), (2, 32), [96, 97], 7.0)",
    ]


def test_the_source_is_listed(typed):
    shown = "\n".join(typed(lambda: launch(0, 0, 2), "list", "ll", "where", "c"))
    assert "->\t            cute.breakpoint(block=choice[0]" in shown
    assert "def rows(x, out" in shown
    assert "cute_py/sim" not in shown


def test_the_first_thread_to_arrive_is_followed(typed):
    shown = typed(lambda: launch(None, None, 1), "p step, row", "c", "p step, row", "next")
    thread = shown[0].split()[-1]
    assert [line for line in shown if line[0] == "("] == [f"(1, {thread})", f"(2, {thread})"]


def test_negative_numbers_and_coordinates_choose_too(typed):
    assert typed(lambda: launch((-1, 0), -1, 2), "p row", "c")[-1] == "127"


def test_quitting_ends_the_launch(typed):
    with pytest.raises(bdb.BdbQuit, match=r"test_breakpoint.py:\d+: quit in rows: block") as caught:
        typed(lambda: launch(0, 0, 0), "q")
    assert not any("control.py" in str(entry.path) for entry in caught.traceback)
    with pytest.raises(cute.TraceError, match="only works inside a kernel"):
        cute.thread_idx()


def test_the_prompt_knows_the_threads_position(typed):
    @cute.kernel
    def kernel():
        cute.breakpoint(block=(3, 1), thread=(5, 9))

    commands = [
        "p [tuple(f()) for f in (cute.thread_idx, cute.block_idx, cute.block_dim, cute.grid_dim)]",
        "p cute.lane_idx(), cute.warp_idx(), cute.warpgroup_idx(), cute.cluster_rank()",
        "p cute.sync_threads()",
    ]
    shown = typed(lambda: kernel.launch(grid=(4, 2), block=(16, 16), cluster=2), *commands, "c")
    assert shown[3:5] == ["[(5, 9, 0), (3, 1, 0), (16, 16, 1), (4, 2, 1)]", "(21, 4, 1, 1)"]
    assert "cannot run instructions" in shown[5]


def test_mbarriers_show_their_state(typed):
    @cute.kernel
    def kernel():
        bars = cute.make_mbarriers(2)
        mine = bars[cute.thread_idx().x]
        if cute.thread_idx().x == 1:
            mine.init(2)
            for _ in range(3):
                mine.arrive()
            mine.expect(64)
            cute.breakpoint()

    shown = typed(lambda: kernel.launch(grid=1, block=2), "p mine", "p bars", "c")
    state = "<mbarrier `bars[1]` is in phase 1, with 1 of 2 arrivals missing and 64 bytes missing>"
    assert shown[3:] == [state, f"[<mbarrier `bars[0]` is not initialised>, {state}]"]


def test_the_environment_turns_breakpoints_off(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    launch(0, 0, 0)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("choice", "message"),
    [((0, 64, 0), "no thread 64"), ((2, 0, 0), "no block 2"), (("0", 0, 0), "static number")],
)
def test_impossible_choices_are_refused(typed, choice, message):
    with pytest.raises(cute.CuteError, match=message):
        typed(lambda: launch(*choice))


def test_values_in_containers_and_layouts(typed):
    @cute.kernel
    def kernel(x):
        thread = cute.thread_idx().x
        half = cute.make_rmem_tensor(2, cute.bfloat16)
        half.fill(1.5)
        nested = {"a": [thread + 1, (thread > 0, cute.Layout(thread + 2))]}  # noqa: F841
        loaded = x[thread]
        if loaded > 0:
            cute.breakpoint(thread=5)

    x = np.ones(32, np.float32)
    commands = ["p nested['a'][0], nested['a'][1][0], str(nested['a'][1][1])", "p half.tolist()"]
    shown = typed(lambda: kernel.launch(x, grid=1, block=32), *commands, "c")
    assert shown[3:] == ["(6, True, '7:1')", "[1.5, 1.5]"]


def test_a_variable_is_never_shown_with_a_stale_value(typed):
    @cute.kernel
    def kernel(x):
        previous = chosen = carried = 0
        if x[0] > 0:
            chosen = 7  # noqa: F841
        for i in cute.range(3):
            cute.breakpoint(when=i == 2)
            previous = i  # noqa: F841
            carried += 2
        x[0] = carried

    x = np.ones(1, np.int32)
    command = "p sorted(locals()), carried"
    shown = typed(lambda: kernel.launch(x, grid=1, block=1), command, "c")
    assert shown[3:] == ["(['carried', 'i', 'x'], 4)"]


def test_a_gpu_gets_the_same_code_without_it():
    pytest.importorskip("cuda.bindings.nvrtc")

    @cute.jit
    def host(x, out, choice: cute.Constexpr):
        rows.launch(x, out, choice, grid=2, block=64)

    tensors = cute.Tensor((128, 3)), cute.Tensor(128)
    stopping, plain = (cute.compile(host, *tensors, x).asm["ptx"] for x in ((0, 0, 1), None))
    assert stopping == plain


def test_it_works_in_ipython():
    pytest.importorskip("IPython")
    lines = [
        "import numpy as np, cute_py as cute",
        "@cute.kernel\ndef k(x):\n    y = x[cute.thread_idx().x] * 2",
        "    cute.breakpoint(thread=3)\n",
        "k.launch(np.arange(32), grid=1, block=32)",
        *("p y + 1000", "list", "c", "print('after', 'wards')"),
    ]
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--HistoryManager.enabled=False"]
    done = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, timeout=60
    )
    assert all(x in done.stdout for x in ("1006", "cute.breakpoint(thread=3)", "after wards"))


def test_a_switched_tensor_shows_the_chosen_memory(typed):
    @cute.kernel
    def kernel(a, b):
        first, second = (cute.make_smem_tensor(1, a.dtype) for _ in range(2))
        first[0], second[0] = 8, 9
        for _ in cute.range(2):
            cute.breakpoint()
            a, b, first, second = b, a, second, first

    show = "p a.tolist(), first.tolist()"
    arrays = np.arange(2), np.arange(3, 6)
    shown = typed(lambda: kernel.launch(*arrays, grid=1, block=1), show, "c", show, "c")
    assert [line for line in shown if line[0] == "("] == ["([0, 1], [8])", "([3, 4, 5], [9])"]
