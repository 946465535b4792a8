"""Timing thousands of kernels in minutes: a process on each core, and turns at the GPU.

Each process traces and compiles its own share of the kernels. Nothing may use CUDA before `Workers`
has forked them.
"""

import functools
import itertools
import math
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import torch

import cute_py as cute
from benchmarks.matmul.products import CHOSEN
from benchmarks.matmul.turns import graph_of, seconds_of, speed_over, warm
from cute_py.runtime.plan import lookahead

POOL_BYTES = 1 << 30  # for the operands of each process, and as many for results
MOST_ELEMENTS = 4e8  # of a product, so that it fits
FLUSHED_BYTES = 128 << 20
GRAPH_SECONDS = 250e-6
MOST_CALLS = 32
MOST_ROTATED = 256
COMPARED_SECONDS = 0.25

_turn = multiprocessing.get_context("fork").Lock()


@functools.lru_cache(1)
def _pool(dtype):
    return torch.randn(POOL_BYTES // dtype.itemsize, device="cuda", dtype=dtype)


def _input_sets(product, count):
    """Return arguments that lie one after another in a pool."""
    pool = _pool(product.dtype)
    used = 0

    def normal(shape, dtype):
        nonlocal used
        start = used
        used += -(-math.prod(shape) // 256) * 256
        return pool[start : start + math.prod(shape)].view(shape)

    distinct = min(count, max(len(pool) // (product.elements + 768), 1))
    results = _results(product.dtype)
    sets = []
    for index in range(distinct):
        *operands, c = product.operands(normal)
        start = index % (len(results) // c.numel()) * c.numel() // 256 * 256
        sets.append((*operands, results.as_strided(c.shape, c.stride(), start)))
    return [sets[i % distinct] for i in range(count)]


@functools.lru_cache(1)
def _results(dtype):
    return torch.empty(POOL_BYTES // dtype.itemsize, device="cuda", dtype=dtype)


def _kernel(job):
    """Return what tells a job's kernel from others."""
    product, config = job
    if config in (None, CHOSEN):
        return job
    kind, _ = product.workload(None)
    return config, kind, getattr(product, "stride", None)


def _check(product, config):
    ((a, b, c),) = _input_sets(product, 1)
    c.fill_(torch.nan)
    product.function(config)(a, b, c)
    if config and not (error := product.error(a, b, c)) < 0.02:
        raise ArithmeticError(f"{config} is wrong by {error} on {product}")


def _prepare(jobs):
    """Compile each kernel, and check it on one product."""
    for job in {_kernel(job): job for job in jobs}.values():
        _check(*job)
    return []


def _time(jobs):
    times = []
    for product, config in jobs:
        guess = 2e-6 + max(product.operations / 7e14, product.elements / 1.5e12)
        sets = _input_sets(product, min(max(round(GRAPH_SECONDS / guess), 2), MOST_CALLS))
        function = product.function(config)
        flushed = _pool(product.dtype)[-FLUSHED_BYTES // product.dtype.itemsize :]
        if config is None:
            with _turn:
                warm(function, sets[0])
        with graph_of(function, sets) as replay, _turn:
            # The flush also hides the host's time to launch the graph.
            times.append(min(seconds_of([flushed.sum, replay] * 3)[1::2]) / len(sets))
    return times


def _compare(jobs):
    speeds = []
    for product, config in jobs:
        count = math.ceil(3 * FLUSHED_BYTES / (product.elements * product.dtype.itemsize))
        sets = _input_sets(product, min(max(count, 4), MOST_ROTATED))
        with _turn:
            functions = product.function(None), product.function(config)
            speeds.append(speed_over(*functions, sets, COMPARED_SECONDS))
    return speeds


def _target():
    return cute.target_of(torch.empty(1, device="cuda")), torch.cuda.get_device_name()


class Workers:
    """The processes. A job is a product and a configuration."""

    def __init__(self):
        os.environ["CUTE_PY_NO_CACHE"] = "1"  # These would crowd out the user's own kernels.
        lookahead.CORES = 1  # for each process
        context = multiprocessing.get_context("fork")
        self._pools = [ProcessPoolExecutor(1, context) for _ in range(os.cpu_count())]
        self._owners = {}
        started = [x.submit(_target) for x in self._pools]
        self.target, self.device_name = started[0].result()

    def _run(self, function, jobs):
        shares = [[] for _ in self._pools]
        for job in random.sample(jobs, len(jobs)):
            owner = self._owners.setdefault(_kernel(job), len(self._owners) % len(shares))
            shares[owner].append(job)
        futures = [x.submit(function, y) for x, y in zip(self._pools, shares, strict=True)]
        results = [x for future in futures for x in future.result()]
        return dict(zip(itertools.chain(*shares), results, strict=False))

    def time(self, jobs):
        """Return the seconds of a call for each job, in short bursts that start with a cold L2."""
        jobs = list(dict.fromkeys(jobs))
        self._run(_prepare, jobs)
        return self._run(_time, jobs)

    def compare(self, jobs):
        """Return the speed of each job over torch's, in shuffled turns."""
        self._run(_prepare, jobs)
        return self._run(_compare, jobs)
