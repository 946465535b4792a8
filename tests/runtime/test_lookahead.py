"""The alternatives of `cute.static`, which are traced ahead while the compiler works."""

import gc
import threading

import numpy as np
import pytest

import cute_py as cute
from cute_py.runtime.plan import lookahead

WIDTHS = (32, 64, 128, 256)


def width_for(size):
    return next(x for x in WIDTHS if size <= x)


@cute.kernel
def fill_kernel(x):
    if cute.thread_idx().x < x.shape[0]:
        x[cute.thread_idx().x] = cute.block_dim().x


class Layer:
    """A host function that notes its traces, with a compiler that waits for the `last` of them."""

    def __init__(self, monkeypatch, last=WIDTHS[-1], refused=None):
        self.traced = traced = []
        is_done = threading.Event()

        @cute.jit
        def fill(x):
            width = cute.static(width_for, x.shape[0], alternatives=lambda size: WIDTHS)
            note(width)
            if width == refused:
                raise cute.LaunchError(f"not {width}")
            fill_kernel.launch(x, grid=1, block=width)

        def note(width):
            traced.append(width)
            if width == last:
                is_done.set()

        self.fill = fill
        monkeypatch.setattr(lookahead, "CORES", 16)
        compile_early = lookahead.compile_early

        def slow_compiler(kernel):
            if len(traced) > 1:
                is_done.wait(60)
            compile_early(kernel)

        monkeypatch.setattr(lookahead, "compile_early", slow_compiler)

    def call(self, size):
        self.fill(cute.to_device(np.zeros(size, np.int32)))


def test_a_second_choice_brings_the_others_and_each_call_gets_its_own(
    monkeypatch, nvrtc, fake_driver
):
    layer = Layer(monkeypatch)
    layer.call(19)
    assert layer.traced == [32]
    sizes = [19, 51, 201, 99, 21, 203]
    for size in sizes[1:]:
        layer.call(size)
    assert layer.traced == list(WIDTHS)
    assert [x.block[0] for x in fake_driver.launches] == list(map(width_for, sizes))


def test_an_alternative_that_fails_only_fails_the_call_that_needs_it(
    monkeypatch, nvrtc, fake_driver
):
    layer = Layer(monkeypatch, refused=128)
    for size in (19, 51, 201):
        layer.call(size)
    with pytest.raises(cute.LaunchError, match="not 128"):
        layer.call(99)


def test_nothing_is_traced_ahead_on_one_core_or_in_the_simulator(monkeypatch, nvrtc, fake_driver):
    layer = Layer(monkeypatch, last=64)
    monkeypatch.setattr(lookahead, "CORES", 1)
    for size in (19, 51):
        layer.call(size)
        layer.fill(x := np.zeros(size, np.int32))
        assert (x == width_for(size)).all()
    assert layer.traced == [32, 32, 64, 64]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_no_finalizer_runs_while_a_gpu_call_is_traced(request, nvrtc, fake_driver, is_enabled):
    @cute.jit
    def fill(x):
        note()
        fill_kernel.launch(x, grid=1, block=x.shape[0])

    def note():
        seen.append(gc.isenabled())

    seen = []
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    fill(cute.to_device(np.zeros(32, np.int32)))
    with pytest.raises(cute.CuteError):
        fill(cute.to_device(np.zeros(5000, np.int32)))
    assert seen == [False, False] and gc.isenabled() == is_enabled
