"""Timing thousands of kernels in minutes: a process on each core, and turns at the GPU.

Each process traces and compiles its own share of the kernels. Nothing may use CUDA before `Workers`
has forked them.
"""

import functools
import itertools
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

import cute_py as cute
from benchmarks.matmul.products import CHOSEN
from benchmarks.matmul.turns import in_turns
from cute_py.runtime.plan import lookahead

POOL_BYTES = 1 << 30  # for the operands of each process, and as many for results
MOST_ELEMENTS = 4e8  # of a product, so that it fits
ROTATED_BYTES = 200 << 20  # four times the L2 cache
MOST_ROTATED = 256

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
    if config == CHOSEN:
        return job
    kind, _ = product.workload(None)
    return config, kind, getattr(product, "stride", None)


def _check(product, config):
    ((a, b, c),) = _input_sets(product, 1)
    c.fill_(torch.nan)
    product.function(config)(a, b, c)
    if not (error := product.error(a, b, c)) < 0.02:
        raise ArithmeticError(f"{config} is wrong by {error} on {product}")


def _prepare(jobs):
    """Compile each kernel, and check it on one product."""
    for job in {_kernel(job): job for job in jobs}.values():
        _check(*job)
    return []


def _time(seconds, jobs):
    results = []
    for product, config in jobs:
        count = math.ceil(ROTATED_BYTES / (product.elements * product.dtype.itemsize))
        sets = _input_sets(product, min(max(count, 4), MOST_ROTATED))
        functions = product.function(None), product.function(config)
        results.append(in_turns(*functions, sets, seconds, _turn))
    return results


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
        # Like sizes run together, so that the large ones reach the limit of power.
        for job in sorted(jobs, key=lambda job: job[0].operations):
            owner = self._owners.setdefault(_kernel(job), len(self._owners) % len(shares))
            shares[owner].append(job)
        futures = [x.submit(function, y) for x, y in zip(self._pools, shares, strict=True)]
        results = [x for future in futures for x in future.result()]
        return dict(zip(itertools.chain(*shares), results, strict=False))

    def time(self, jobs, seconds):
        """Return torch's time for each job, and the job's speed over it, from so many `seconds`."""
        jobs = list(dict.fromkeys(jobs))
        self._run(_prepare, jobs)
        return self._run(functools.partial(_time, seconds), jobs)
