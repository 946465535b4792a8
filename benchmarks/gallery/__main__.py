"""The gallery against its Triton twins: `python -m benchmarks.gallery [kernel ...]` on a GPU.

Every configuration of both sides is compiled into empty caches, checked against torch and timed.
The fastest of each side then take turns. `--tuning` keeps to the shapes that may guide tuning, and
`--all` prints each configuration.
"""

import argparse
import functools
import importlib
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack, suppress

import torch

from benchmarks.gallery.cases import CASES
from benchmarks.gallery.configs import CONFIGS
from benchmarks.matmul.turns import graph_of, in_turns, seconds_of, warm
from cute_py.runtime.plan import lookahead
from examples import tile_gemm

SIDES = ("Triton", "cute")
PATIENCE = 40  # seconds for the last configurations to compile
LEVEL = 0.95  # of a copy's bandwidth, from which on there is nothing to win


def variants(name, side):
    if side == "cute":
        run = importlib.import_module(f"examples.gallery.{name}").run
        return [functools.partial(run, **config) for config in CONFIGS[name]]
    twin = importlib.import_module(f"benchmarks.peers.twins.{name}")
    return [functools.partial(twin.run, **config) for config in twin.CONFIGS]


@functools.lru_cache(1)
def inputs_of(name, shape):
    torch.cuda.empty_cache()
    return CASES[name].inputs(shape, "cuda")


def start_worker():
    """Load both compilers with a kernel from elsewhere, so that the gallery is not charged."""
    lookahead.CORES = 1
    a, c = (torch.ones(256, 256, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    peer = importlib.import_module("benchmarks.peers.triton_matmul")
    peer.matmul(a, a.T, c, peer.TILES[0])
    tile_gemm.gemm(a, a.T, c)


def first_call(job):
    """Return the job, and the seconds that it takes to compile, or None if it does not fit."""
    name, shape, side, number = job
    arguments = inputs_of(name, shape)
    torch.cuda.synchronize()
    start = time.perf_counter()
    try:
        variants(name, side)[number](*arguments)
    except Exception as error:
        print(f"{job}: {type(error).__name__}: {str(error)[:200]}", flush=True)
        return job, None
    return job, time.perf_counter() - start


def jobs_of(cases):
    return [
        (name, shape, side, number)
        for name, shape in sorted(cases, key=lambda x: CASES[x[0]].shapes.index(x[1]))
        for side in SIDES
        for number in range(len(variants(name, side)))
    ]


def fill_caches(jobs, workers):
    """Compile in other processes, before this one uses CUDA. Return the seconds of each job."""
    context = multiprocessing.get_context("fork")
    waits = dict.fromkeys(jobs)
    with context.Pool(min(os.cpu_count(), workers), start_worker) as pool:
        finished = pool.imap_unordered(first_call, jobs)
        with suppress(multiprocessing.TimeoutError):
            for _ in jobs:
                job, waits[job] = finished.next(PATIENCE)
    print("Left out:", [job for job in jobs if waits[job] is None], flush=True)
    return waits


def times_of(functions, arguments):
    """Return the median time of each function, in a few shuffled rounds."""
    for function in functions:
        warm(function, arguments)
    with ExitStack() as stack:
        graphs = [stack.enter_context(graph_of(x, [arguments] * 2)) for x in functions]
        order = [x for _ in range(7) for x in random.sample(graphs, len(graphs))]
        timed = list(zip(order, seconds_of(order), strict=True))[2 * len(graphs) :]
    return [statistics.median(x / 2 for who, x in timed if who is each) for each in graphs]


def compare(name, shape, waits, prints_all):
    """Return the time of the best twin, our best's speed over it, and that one's keywords."""
    case, arguments = CASES[name], inputs_of(name, shape)
    expected = case.reference(*arguments)
    right = []
    for side in SIDES:
        for number, function in enumerate(variants(name, side)):
            try:
                if waits[name, shape, side, number] is not None:
                    case.check(function(*arguments), expected)
                    right.append((side, function))
            except AssertionError as error:
                print(f"WRONG: {name} {shape} {side} {function.keywords}: {error}")
    del expected
    timed = list(zip(times_of([x for _, x in right], arguments), right, strict=True))
    for seconds, (side, function) in timed if prints_all else ():
        print(f"    {1e6 * seconds:8.1f} {side} {list(function.keywords.values())}")
    if {side for side, _ in right} != set(SIDES):
        return math.nan, math.nan, None
    twin, ours = (
        min(((t, x) for t, (own, x) in timed if own == side), key=lambda x: x[0])[1]
        for side in SIDES
    )
    return *in_turns(twin, ours, [arguments], 0.5), ours.keywords


def copy_bandwidth():
    """In a graph, `copy_` leaves the work to a copy engine, which is slower than a kernel."""
    source, target = (torch.ones(1 << 27, device="cuda") for _ in range(2))
    return 2 * source.nbytes / times_of([functools.partial(torch.neg, out=target)], (source,))[0]


def print_compile_times(names, waits):
    """Triton builds a launcher at a kernel's first call, which its later configurations share."""
    print("\n| Kernel | First call, s: Triton | cute | Later configurations: Triton | cute |")
    print("|---|---|---|---|---|")
    for name in names:
        shape = CASES[name].shapes[0]
        own = [[x for job, x in waits.items() if job[:3] == (name, shape, side)] for side in SIDES]
        firsts = [x[0] or math.nan for x in own]
        medians = [statistics.median(filter(None, x[1:])) for x in own]
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in (*firsts, *medians))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(CONFIGS))
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args()
    cases = [
        (x, y) for x in options.kernels for y in CASES[x].shapes[: 1 if options.tuning else None]
    ]
    jobs = jobs_of(cases)
    firsts = [job for job in jobs if job[1] == CASES[job[0]].shapes[0] and job[3] == 0]
    waits = fill_caches(firsts, 8)  # few enough that each has a core to itself
    waits |= fill_caches([job for job in jobs if job not in waits], 16)
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, where a copy moves {bandwidth / 1e12:.2f} TB/s")
    print("| Kernel | Shape | Triton, µs | TFLOPS | Of a copy | Speed over it | Best |")
    print("|---|---|---|---|---|---|---|")
    counted = defaultdict(list)
    for name, shape in cases:
        seconds, speed, config = compare(name, shape, waits, options.all)
        case = CASES[name]
        share = case.bytes(shape) / seconds / bandwidth
        figures = f"{1e6 * seconds:.0f} | {case.flops(shape) / seconds / 1e12:.0f} | {share:.2f}"
        print(f"| {name} | {shape} | {figures} | {speed:.3f} | {config} |", flush=True)
        if share < LEVEL:
            counted["tuning" if shape == case.shapes[0] else "held-out"].append(speed)
    for kind, speeds in counted.items():
        mean, median = statistics.geometric_mean(speeds), statistics.median(speeds)
        figures = f"mean {mean:.3f}, median {median:.3f}, least {min(speeds):.3f}"
        print(f"{len(speeds)} {kind} shapes: {figures}")
    print_compile_times(options.kernels, waits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"CUTE_PY_CACHE_DIR": f"{cache}/cute", "TRITON_CACHE_DIR": f"{cache}/triton"}
        warnings.simplefilter("ignore")  # of configurations that spill
        main()
