"""Timing by CUDA graphs, in short shuffled turns that share the swings of the GPU's clock."""

import contextlib
import functools
import itertools
import math
import random
import statistics

import torch

from cute_py.runtime import driver
from cute_py.runtime.tuning.bench import _capture

TURN_SECONDS = 0.005
FEWEST_ROUNDS = 6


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


def in_turns(peer, function, input_sets, seconds, lock=None):
    """Return the time of a call of `peer`, and the speed of `function` over it.

    Both are medians of the rounds after the first quarter. The GPU is used only under `lock`.
    """
    lock = lock or contextlib.nullcontext()
    with lock:
        for each in (peer, function):
            warm(each, input_sets[0])
    with graph_of(peer, input_sets) as theirs, graph_of(function, input_sets) as ours, lock:
        _, once = seconds_of([ours, theirs])
        repeats = math.ceil(min(TURN_SECONDS, seconds / (2 * FEWEST_ROUNDS)) / once)
        rounds = max(round(seconds / (2 * repeats * once)), FEWEST_ROUNDS)
        order = [x for _ in range(rounds) for x in random.sample((theirs, ours), 2)]
        times = seconds_of([lambda x=x: [x() for _ in range(repeats)] for x in order])
    timed = list(zip(order, times, strict=True))[rounds // 4 * 2 :]
    of_peer, own = ([x for who, x in timed if who is each] for each in (theirs, ours))
    speed = statistics.median(x / y for x, y in zip(of_peer, own, strict=True))
    return statistics.median(of_peer) / (repeats * len(input_sets)), speed
