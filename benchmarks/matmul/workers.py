"""Timing thousands of kernels in minutes: a process on each core, and turns at the GPU.

Each process traces and compiles its own share of the kernels. Nothing may use CUDA before `Workers`
has forked them.
"""

import functools
import math
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import torch

import cute_py as cute
from cute_py.runtime import driver
from cute_py.runtime.tuning.bench import _capture

POOL_BYTES = 3 << 29  # for the operands of each process, and half as many for results
FLUSHED_BYTES = 128 << 20
GRAPH_SECONDS = 250e-6
MOST_CALLS = 32

_turn = multiprocessing.get_context("fork").Lock()


@functools.cache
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
        sets.append((*operands, results[start : start + c.numel()].view(c.shape)))
    return [sets[i % distinct] for i in range(count)]


@functools.cache
def _results(dtype):
    return torch.empty(POOL_BYTES // 2 // dtype.itemsize, device="cuda", dtype=dtype)


def _kernel(job):
    """Return what tells a job's kernel from others."""
    product, config = job
    if config is None:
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


@functools.cache
def _stream():
    return torch.cuda.Stream()


def _graph(product, config):
    guess = 2e-6 + max(product.operations / 7e14, product.elements / 1.5e12)
    calls = min(max(round(GRAPH_SECONDS / guess), 2), MOST_CALLS)
    sets = _input_sets(product, calls)
    function = product.function(config)
    with torch.cuda.stream(_stream()):
        if config is None:
            with _turn:  # cuBLAS sets itself up for each shape and stream
                function(*sets[0])
                torch.cuda.synchronize()
        # torch's own capture runs kernels, which would disturb another process's turn.
        return _capture(lambda: [function(*x) for x in sets], _stream().cuda_stream), calls


def _seconds(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    driver.call("cuGraphLaunch", graph, 0)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _time(jobs):
    times = []
    for product, config in jobs:
        graph, calls = _graph(product, config)
        flushed = _pool(product.dtype)[-FLUSHED_BYTES // product.dtype.itemsize :]
        with _turn:
            samples = []
            for _ in range(3):
                flushed.sum()  # which also hides the host's time to launch the graph
                samples.append(_seconds(graph))
            driver.call("cuGraphExecDestroy", graph)
        times.append(min(samples) / calls)
    return times


def _target():
    return cute.target_of(torch.empty(1, device="cuda")), torch.cuda.get_device_name()


class Workers:
    """The processes. A job is a product and a configuration."""

    def __init__(self):
        context = multiprocessing.get_context("fork")
        self._pools = [ProcessPoolExecutor(1, context) for _ in range(os.cpu_count())]
        self._owners = {}
        self.target, self.device_name = [x.submit(_target) for x in self._pools][0].result()

    def _run(self, function, jobs):
        shares = [[] for _ in self._pools]
        for job in random.sample(jobs, len(jobs)):
            owner = self._owners.setdefault(_kernel(job), len(self._owners) % len(shares))
            shares[owner].append(job)
        futures = [x.submit(function, y) for x, y in zip(self._pools, shares, strict=True)]
        return [(share, future.result()) for share, future in zip(shares, futures, strict=True)]

    def time(self, jobs):
        """Return the seconds of a call for each job, in short bursts that start with a cold L2."""
        jobs = list(dict.fromkeys(jobs))
        self._run(_prepare, jobs)
        shares = self._run(_time, jobs)
        return {job: x for share, times in shares for job, x in zip(share, times, strict=True)}
