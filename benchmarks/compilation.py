"""What tracing and emitting cost beside NVRTC: `python -m benchmarks.compilation`.

Times are CPU time, so other work on the machine matters little. "Cold" is the first compile of a
new process, after its imports; "warm" is the best of the compiles that follow.
"""

import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cute_py as cute
from cute_py.emit import emit_cuda, nvrtc
from cute_py.ir.passes import lower
from cute_py.runtime.plan.plan import LaunchPlan
from cute_py.runtime.targets import target_on
from examples import gemm_hopper

KERNEL = """
import cute_py as cute

@cute.jit
def first_above(x, n, limit):
    for j in cute.range(n):
        if x[j] > limit:
            return x[j]
    return limit

@cute.kernel
def grown_kernel(x, y, n):
    i = cute.thread_idx().x
    total = x[i]
{body}
    y[i] = total
"""
PIECES = {
    "straight line": "total = total * x[i + {k}] + {k}",
    "branches": "if x[i + {k}] > total:\n    total = total * 2 + {k}",
    "loops": "for j in cute.range(n):\n    total = total * x[j + {k}] + {k}",
    "early returns": "total = first_above(x, n, total + {k})",
}
TILE_KERNEL = """
import cute_py as cute
from cute_py import tile

def part(tensor, k):
    return tile.load(tensor, 4096, k).reshape(64, 64)

@tile.kernel
def grown_kernel(x, y, n):
    total = part(x, 0)
{body}
    tile.store(y, total.reshape(-1))
"""
TILE_PIECES = {
    "tiles": "total = total * part(x, {k}) + {k}",
    "reductions": "total = total - total.max(1, keepdims=True) * {k}",
    "branches": "if n > {k}:\n    total = total + part(x, {k})",
    "loops": "for j in cute.range(n):\n    total += part(x, j + {k})",
    "products": "total = total + part(x, {k}).to('f16') @ total.to('f16')",
}


def stage_times(call):
    """Return the seconds to trace, lower and emit a deferred call, and its source."""
    gc.collect()
    start = time.process_time()
    (launch,) = LaunchPlan(call.function, call.arguments, target_on(None)).launches
    traced = time.process_time()
    kernel = lower(launch.kernel, checks=False)
    lowered = time.process_time()
    source = emit_cuda(kernel)
    return [traced - start, lowered - traced, time.process_time() - lowered], source


def gemm_times(name):
    """Return the seconds to trace, lower, emit and run NVRTC on a Hopper GEMM."""
    a, b, c = (cute.Tensor((4096, 4096), "bf16", dynamic=True) for _ in range(3))
    times, source = stage_times(
        gemm_hopper.gemm(a, b, c) if name == "example" else cute.matmul(a, b)
    )
    start = time.process_time()
    nvrtc.compile_cuda(source.located, "sm_90a")
    return [*times, time.process_time() - start]


def grown_times(piece, count, unrolled, folder):
    """Return the seconds for `count` pieces, repeated by a Python loop or written out."""
    if unrolled:
        lines = [f"for k in range({count}):", *indented(piece.format(k="k").splitlines())]
    else:
        lines = [line for k in range(count) for line in piece.format(k=k).splitlines()]
    with tempfile.NamedTemporaryFile("w", suffix=".py", dir=folder, delete=False) as file:
        source = TILE_KERNEL if piece in TILE_PIECES.values() else KERNEL
        file.write(source.format(body="\n".join(indented(lines))))
    kernel = runpy.run_path(file.name)["grown_kernel"]
    x = cute.Tensor((1 << 20,), "f32", dynamic=True)
    return stage_times(kernel.launch(x, x, 5, grid=1, block=128))[0]


def indented(lines):
    return ["    " + line for line in lines]


def best(turns):
    return list(map(min, zip(*turns, strict=True)))


def row(name, seconds, ratio):
    print(f"{name:28}" + "".join(f"{1000 * x:8.0f}" for x in seconds) + f"{ratio:8.2f}")


def against_nvrtc():
    print(f"{'Hopper GEMM, ms':28}   trace   lower    emit   NVRTC   ratio")
    for name in ("example", "matmul"):
        command = [sys.executable, "-m", "benchmarks.compilation", name]
        root = Path(__file__).parents[1]
        processes = [json.loads(subprocess.check_output(command, cwd=root)) for _ in range(3)]
        cold = best(turns[0] for turns in processes)
        warm = best(turn for turns in processes for turn in turns[1:])
        for state, seconds in (("cold", cold), ("warm", warm)):
            row(f"{name}, {state}", seconds, sum(seconds[:3]) / seconds[3])


def growth(pieces, counts):
    print(f"\n{f'{counts[1]} pieces, ms':28}   trace   lower    emit  against {counts[0]}")
    with tempfile.TemporaryDirectory() as folder:
        for name, piece in pieces.items():
            for form, unrolled in (("unrolled", True), ("written out", False)):
                small, large = (
                    best(grown_times(piece, count, unrolled, folder) for _ in range(2))
                    for count in counts
                )
                row(f"{name}, {form}", large, sum(large) / sum(small))


def main():
    os.environ["CUTE_PY_NO_CACHE"] = "1"
    if len(sys.argv) == 1:
        against_nvrtc()
        growth(PIECES, (100, 1000))
        growth(TILE_PIECES, (10, 100))
        return
    for name in cute.__all__:  # each is imported when first used
        getattr(cute, name)
    nvrtc.nvrtc_version()
    print(json.dumps([gemm_times(sys.argv[1]) for _ in range(3)]))


if __name__ == "__main__":
    main()
