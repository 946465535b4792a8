"""Timing by CUDA graphs, in short shuffled turns that share the swings of the GPU's clock."""

import contextlib
import functools
import itertools
import math
import random

import torch

from cute_py.runtime import driver
from cute_py.runtime.tuning.bench import _capture

TURN_SECONDS = 0.005


@functools.cache
def _stream():
    return torch.cuda.Stream()


@contextlib.contextmanager
def graph_of(function, input_sets):
    """Give what replays a call on each of `input_sets`. Capturing it runs nothing on the GPU."""

    def calls():
        for arguments in input_sets:
            function(*arguments)

    with torch.cuda.stream(_stream()):
        graph = _capture(calls, _stream().cuda_stream)
    try:
        yield functools.partial(driver.call, "cuGraphLaunch", graph, 0)
    finally:
        torch.cuda.synchronize()
        driver.call("cuGraphExecDestroy", graph)


def warm(function, arguments):
    """Let a library set itself up, as it does for each shape and stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        function(*arguments)
    torch.cuda.synchronize()


def seconds_of(turns):
    """Run functions one after another without a pause, and return the GPU's time for each."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    events[0].record()
    for turn, event in zip(turns, events[1:], strict=True):
        turn()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]


def speed_over(peer, function, input_sets, seconds):
    """Return the speed of `function` over that of `peer`. The first quarter is not timed."""
    for each in (peer, function):
        warm(each, input_sets[0])
    with graph_of(peer, input_sets) as theirs, graph_of(function, input_sets) as ours:
        _, once = seconds_of([theirs, theirs])
        repeats = math.ceil(TURN_SECONDS / once)
        rounds = max(round(seconds / (2 * repeats * once)), 4)
        order = [x for _ in range(rounds) for x in random.sample((theirs, ours), 2)]
        times = seconds_of([lambda x=x: [x() for _ in range(repeats)] for x in order])
    timed = list(zip(order, times, strict=True))[rounds // 4 * 2 :]
    return sum(x for who, x in timed if who is theirs) / sum(x for who, x in timed if who is ours)
