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
from cute_py.ops.gemm import hopper
from cute_py.ops.gemm.dispatch import matmul_with
from cute_py.pipeline import vector_ready

POOL_BYTES = 3 << 30
FLUSHED_BYTES = 128 << 20
GRAPH_SECONDS = 250e-6
MOST_CALLS = 32
TURN_SECONDS = 0.04  # after as long again, in which the clock follows the kernel's power

_turn = multiprocessing.get_context("fork").Lock()


@functools.cache
def _pool(dtype):
    return torch.randn(POOL_BYTES // dtype.itemsize, device="cuda", dtype=dtype)


def _input_sets(product, count):
    """Return arguments that lie one after another in a pool, with the results in its far end."""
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
    return torch.empty(POOL_BYTES // 3 // dtype.itemsize, device="cuda", dtype=dtype)


@functools.cache
def function_of(config):
    """Return a function like `matmul` for a configuration, or torch's for None."""
    if config is None:
        return lambda a, b, c: torch.matmul(a, b, out=c)
    return matmul_with(lambda problem: hopper.gemm(problem.with_operands(vector_ready), config))


def _check(product, config):
    """Run a kernel, which compiles it, and compare a random projection of its result."""
    ((a, b, c),) = _input_sets(product, 1)
    c.fill_(torch.nan)
    function_of(config)(a, b, c)
    v = torch.randn(product.n, 1, device="cuda")
    exact = a.float() @ (b.float() @ v)
    error = float((c.float() @ v - exact).norm() / exact.norm())
    if not error < 0.01:
        raise ArithmeticError(f"{config} is wrong by {error} on {product}")


def _prepare(jobs):
    checked = set()
    for product, config in jobs:
        if (key := (config, product.order, product.batch > 1)) not in checked:
            checked.add(key)
            _check(product, config)


@functools.cache
def _stream():
    return torch.cuda.Stream()


def _graph(product, config):
    guess = 2e-6 + max(product.operations / 7e14, product.elements / 1.5e12)
    calls = min(max(round(GRAPH_SECONDS / guess), 2), MOST_CALLS)
    sets = _input_sets(product, calls)
    graph = torch.cuda.CUDAGraph()
    function = function_of(config)
    with torch.cuda.stream(_stream()):
        if config is None:
            with _turn:  # cuBLAS sets itself up for each shape and stream
                function(*sets[0])
                torch.cuda.synchronize()
        graph.capture_begin(capture_error_mode="relaxed")
        for arguments in sets:
            function(*arguments)
        graph.capture_end()
    return graph, calls


def _seconds(graph, replays):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / replays


def _time(jobs, sustained):
    times = []
    for product, config in jobs:
        graph, calls = _graph(product, config)
        flushed = _pool(product.dtype)[-FLUSHED_BYTES // product.dtype.itemsize :]
        with _turn:
            samples = []
            for _ in range(3):
                flushed.sum()  # which also hides the host's time to launch the graph
                samples.append(_seconds(graph, 1))
            if sustained:
                replays = math.ceil(TURN_SECONDS / min(samples))
                samples = [_seconds(graph, replays) for _ in range(2)][1:]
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

    def _run(self, function, jobs, *arguments):
        shares = [[] for _ in self._pools]
        for job in random.sample(jobs, len(jobs)):
            key = job if job[1] is None else (job[1], job[0].order, job[0].batch > 1)
            shares[self._owners.setdefault(key, len(self._owners) % len(shares))].append(job)
        futures = [x.submit(function, y, *arguments) for x, y in zip(self._pools, shares)]
        return [(share, future.result()) for share, future in zip(shares, futures)]

    def time(self, jobs, sustained=False):
        """Return the seconds of each job: in a burst, or `sustained` at the limit of power."""
        jobs = list(dict.fromkeys(jobs))
        if not sustained:
            self._run(_prepare, jobs)
        shares = self._run(_time, jobs, sustained)
        return {job: x for share, times in shares for job, x in zip(share, times)}
