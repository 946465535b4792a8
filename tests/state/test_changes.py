"""Python state cannot change under run-time control flow, wherever it is kept."""

import collections
import enum
import functools
import heapq
import logging
import os
import random
import threading
import types
import warnings
from operator import setitem

import numpy as np
import pytest

import cute_py as cute
from tests.dsl.tracing import traced
from tests.state.programs import without_source

TOTAL = 0


class Counted:
    count = 0

    def __init__(self):
        self.hidden = [0]

    @property
    def shown(self):
        return self.hidden[0]

    @shown.setter
    def shown(self, value):
        self.hidden[0] = value

    def __iadd__(self, amount):
        self.hidden[0] += amount
        return self

    @functools.cached_property
    def cached(self):
        return 3


def make_counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


def make_state():
    chain = deepest = types.SimpleNamespace(value=0)
    for _ in range(100):
        chain = types.SimpleNamespace(next=chain)
    return types.SimpleNamespace(
        table=np.zeros((200, 200)),
        tensor=cute.from_dlpack(np.zeros(2)),
        module=types.ModuleType("counters"),
        kind=type("Kind", (Counted,), {}),
        counted=Counted(),
        rows=[[0] for _ in range(3)],
        groups=collections.defaultdict(list),
        bump=make_counter(),
        chain=chain,
        deepest=[deepest],
    )


def set_deepest(state):
    link = state.chain
    while hasattr(link, "next"):
        link = link.next
    link.value = 1


def add_to_global(state):
    global TOTAL
    TOTAL += 1


def update_a_view(state):
    row = state.table[150]
    row += 1


def update_by_operator(state):
    counted = state.counted
    counted += 1


def update_in_a_loop(state):
    for _, row in enumerate(state.rows):
        row[0] += 1


CHANGES = {
    "element": lambda state: setitem(state.table, (199, 199), 1),
    "view": update_a_view,
    "flat": lambda state: setitem(state.table.flat, 7, 1),
    "host tensor": lambda state: setitem(state.tensor, 1, 1),
    "out": lambda state: np.add(state.table, 1, out=state.table),
    "module": lambda state: setattr(state.module, "flag", 1),
    "namespace": lambda state: vars(state.module).update(flag=1),
    "class": lambda state: setattr(state.kind, "count", 1),
    "class of an instance": lambda state: setattr(type(state.kind()), "count", 1),
    "setter": lambda state: setattr(state.counted, "shown", 1),
    "operator": update_by_operator,
    "loop": update_in_a_loop,
    "library": lambda state: heapq.heappush(state.rows[1], 1),
    "missing key": lambda state: state.groups["new"],
    "closure": lambda state: state.bump(),
    "deep": set_deepest,
    "global": add_to_global,
    "environment": lambda state: os.environ.update(
        CUTE_TEST_FLAG=os.environ["CUTE_TEST_FLAG"] + "1"
    ),
    "no source": without_source("def change(state): state.rows[2].append(1)")["change"],
}


def in_a_branch(x, state, change):
    if x > 0:
        change(state)


def in_a_loop(x, state, change):
    for _ in range(x):
        change(state)


def in_an_expression(x, state, change):
    return x > 0 and change(state) is None


def after_a_return(x, state, change):
    if x > 0:
        return
    change(state)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("control", [in_a_branch, in_a_loop, in_an_expression, after_a_return])
@pytest.mark.parametrize("is_outside", [False, True], ids=["made in the kernel", "from outside"])
def test_a_change_is_refused(change, control, is_outside, monkeypatch):
    monkeypatch.setenv("CUTE_TEST_FLAG", "0")
    outside, helper = make_state(), cute.jit(control)

    @cute.kernel
    def kernel(x):
        helper(x[0], outside if is_outside else make_state(), change)

    with pytest.raises(cute.TraceError, match="is changed under"):
        kernel.launch(np.ones(1, np.int32), grid=1, block=1)


def test_a_torch_tensor_cannot_change_under_a_branch():
    torch = pytest.importorskip("torch")

    @cute.jit
    def function(x):
        flags = torch.zeros(4)
        if x > 0:
            flags.data[2:].add_(1)
        return flags.sum().item()

    with pytest.raises(cute.TraceError, match="`flags` is changed under"):
        traced(function)


def seeded_globally():
    np.random.seed(1)
    return np.random


@pytest.mark.parametrize(
    "make", [lambda: np.random.default_rng(1), lambda: random.Random(1), seeded_globally]
)
def test_a_run_time_loop_cannot_draw_from_a_generator(make):
    @cute.jit
    def function(x):
        generator, total = make(), 0.0
        for _ in range(x):
            total += generator.random()
        return total

    with pytest.raises(cute.TraceError, match="is changed under"):
        traced(function)


def test_items_after_a_run_time_break_cannot_change():
    @cute.jit
    def function(x):
        boxes = [Counted(), Counted()]
        for box in boxes:
            box.shown = 1
            if x > 0:
                break
        return boxes[1].shown

    with pytest.raises(cute.TraceError, match="is changed under"):
        traced(function)


def test_an_epilogue_cannot_count_its_elements():
    seen = []
    with pytest.raises(cute.TraceError, match="`seen` is changed under"):
        cute.ops.elementwise(lambda x: (seen.append(1) or x) if x > 0 else x, np.ones(8))


def test_new_objects_caches_and_logs_may_change(caplog):
    counted, log = Counted(), logging.getLogger(__name__)
    square = functools.lru_cache(lambda n: n * n)
    flags = enum.Flag("Flags", "BIAS RELU")

    @cute.jit
    def function(x):
        result = 0
        if x > 0:
            state = make_state()
            for change in (update_a_view, update_in_a_loop, set_deepest, update_by_operator):
                change(state)
            state.bump()
            log.warning("x is %s", x)
            with warnings.catch_warnings(action="ignore"):
                warnings.warn("tracing", stacklevel=1)
            result = square(3) + counted.cached + state.rows[2][0] + state.counted.shown
            result += (flags.BIAS | flags.RELU).value
        return result

    assert traced(function, [0, 1]) == [0, 17]
    assert [record.funcName for record in caplog.records] == ["function"]


def test_another_thread_may_change_what_a_branch_does_not_read():
    server, served = types.SimpleNamespace(gain=2, requests=[]), 0

    def serve():
        nonlocal served
        served += 1
        server.requests.append(served)

    @cute.jit
    def function(x):
        if x > 0:
            (thread := threading.Thread(target=serve)).start()
            thread.join()
            x = x * server.gain if server.gain else served
        return x

    assert traced(function, [-1, 3]) == [-1, 6]
