"""The host's time for a repeat call, and its memory over many: `python -m benchmarks.calls`."""

import gc
import itertools
import os
import random
import statistics
import time

import torch
import triton
import triton.language as tl

import cute_py as cute

CALLS, ROUNDS = 200, 60  # few enough calls that the driver's queue never fills


@cute.kernel
def add_kernel(x, y, out):
    i = cute.block_idx().x * 256 + cute.thread_idx().x
    if i < cute.size(out):
        out[i] = x[i] + y[i]


@cute.jit
def add(x, y, out):
    add_kernel.launch(x, y, out, grid=cute.ceil_div(cute.size(out), 256), block=256)


@triton.jit
def triton_add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


def host_times(candidates):
    """Return each candidate's median microseconds a call, from shuffled turns."""
    samples = {name: [] for name in candidates}
    order = random.Random(0)
    for _ in range(1 + ROUNDS):
        for name in order.sample(list(candidates), len(candidates)):
            torch.cuda.synchronize()
            call, start = candidates[name], time.perf_counter()
            for _ in range(CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def report(candidates):
    times = host_times(candidates)
    peer = next(iter(times.values()))
    for name, microseconds in times.items():
        print(f"{name:28}{microseconds:6.1f} µs{microseconds / peer:7.2f}")
    print()


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def watch_memory():
    """Make a million calls whose sizes and pointers keep changing; one in ten is a matmul."""
    pool = torch.zeros(3, 1 << 18, device="cuda", dtype=torch.bfloat16)
    x, y, out = pool
    weight = y[: 64 * 64].view(64, 64)
    for call in range(1_000_001):
        start, size = call * 8 % 65_528, 1 + call % 99_991
        if call % 10:
            add(x[start : start + size], y[:size], out[:size])
        else:
            cute.matmul(x.as_strided((2 + size % 2003, 64), (64, 1), start), weight)
        if call and call % 250_000 == 0:
            print(f"after {call:9,} calls: {resident_megabytes():7.1f} MB", flush=True)


def main():
    x, y, out = torch.randn(3, 1024, device="cuda")
    compiled = cute.compile(add, x, y, out)
    report(
        {
            "Triton": lambda: triton_add[(4,)](x, y, out, 1024, BLOCK=256),
            "torch.add": lambda: torch.add(x, y, out=out),
            "kernel.launch": lambda: add_kernel.launch(x, y, out, grid=4, block=256),
            "jit function": lambda: add(x, y, out),
            "compiled": lambda: compiled(x, y, out),
        }
    )
    turns = itertools.cycle([(x[:n], y[:n], out[:n], n) for n in range(512, 1024, 16)])
    report(
        {
            "Triton, sizes in turn": lambda: triton_add[(4,)](*next(turns), BLOCK=256),
            "jit function": lambda: add(*next(turns)[:3]),
        }
    )
    a, weight, c = torch.randn(3, 256, 256, device="cuda", dtype=torch.bfloat16)
    b = weight.T
    report({"torch.matmul": lambda: torch.matmul(a, b), "cute.matmul": lambda: cute.matmul(a, b)})
    report(
        {
            "torch.matmul(out=)": lambda: torch.matmul(a, b, out=c),
            "cute.matmul(out=)": lambda: cute.matmul(a, b, out=c),
        }
    )
    watch_memory()


if __name__ == "__main__":
    main()
