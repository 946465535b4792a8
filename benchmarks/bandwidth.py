"""The memory-bound kernels against a copy and torch: `python -m benchmarks.bandwidth` on a GPU.

Each input is about 256 MiB of bfloat16. Bandwidth counts each input and the result once. The copy
is `torch.neg`, which is faster than `copy_`. An argument is the seed of other random shapes.
"""

import functools
import random
import statistics
import sys

import torch
from torch.nn import functional

import cute_py as cute

ELEMENTS = 1 << 27
SHAPES = 24
ODD_WIDTH = 50_257


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def compare(name, ours, eager, inputs, out):
    """Check the result, and return our bandwidth and torch's over a copy's."""
    ours(*inputs, out=out.fill_(torch.nan))
    exact = eager(*(x.float() for x in inputs))
    # The last place of a bfloat16, and a little for sums that cancel.
    slack = exact.abs() * 2**-7 + 1e-5 * exact.abs().max()
    if not ((out - exact).abs() <= slack).all():
        sys.exit(f"{name} is wrong by {(out - exact).abs().max()}")
    x = inputs[0]
    rivals = {
        "copy": functools.partial(torch.neg, x, out=out.view(x.shape)),
        "cute": functools.partial(ours, *inputs, out=out),
        "torch": functools.partial(eager, *inputs),
    }
    timed = {key: lambda _, rival=rival: rival() for key, rival in rivals.items()}
    times = cute.bench(timed, inputs=[(x,)], turn_seconds=0.01, rounds=3, graph=False)
    traffic = (1 + sum(other.shape == x.shape for other in inputs)) / 2
    speeds = [traffic * times["copy"] / times[key] for key in ("cute", "torch")]
    rate = 2e-9 * x.nbytes / times["copy"]
    print(f"| {name} | {rate:.0f} | {speeds[0]:.3f} | {speeds[1]:.3f} |", flush=True)
    return speeds


def random_shapes(seed):
    """Return any numbers of rows, with a multiple of 8 from each equal part of 2**9 to 2**17."""
    rng = random.Random(seed)
    widths = [8 * round(2 ** (6 + 8 * (i + rng.random()) / SHAPES)) for i in range(SHAPES)]
    return [(round(rng.uniform(0.75, 1.5) * ELEMENTS / width), width) for width in widths]


def row_cases(rows, width):
    """Yield each operation's name, its two rivals, its inputs and its result."""
    x, weight, bias = normal(rows, width), normal(width), normal(width)
    out = torch.empty_like(x)

    def layer_norm(x, weight, bias):
        return functional.layer_norm(x, (width,), weight, bias)

    def rms_norm(x, weight):
        return functional.rms_norm(x, (width,), weight, 1e-6)

    yield "softmax", cute.ops.softmax, lambda x: x.softmax(-1), [x], out
    yield "layer_norm", cute.ops.layer_norm, layer_norm, [x, weight, bias], out
    yield "rms_norm", cute.ops.rms_norm, rms_norm, [x, weight], out
    yield "transpose", cute.ops.transpose, lambda x: x.T.contiguous(), [x], out.view(width, -1)


def main(seed=0):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; bandwidth over a copy's\n")
    print("| Case | Copy, GB/s | cute | Eager torch |\n|---|---|---|---|")
    speeds = {}
    for rows, width in random_shapes(seed):
        for name, *case in row_cases(rows, width):
            speeds.setdefault(name, []).append(compare(f"`{name}`, {rows:,} × {width:,}", *case))
    for name, own in speeds.items():
        for title, summary in ("geometric mean", statistics.geometric_mean), ("least", min):
            ours, eager = map(summary, zip(*own, strict=True))
            print(f"| `{name}`, {title} | | {ours:.3f} | {eager:.3f} |")
    for name, *case in row_cases(ELEMENTS // ODD_WIDTH, ODD_WIDTH):
        compare(f"`{name}`, {ODD_WIDTH:,} columns", *case)
    x, y, out = (normal(ELEMENTS) for _ in range(3))
    for name, fn, inputs in [
        ("2 * x + 1", lambda x: 2 * x + 1, [x]),
        ("x * y + x", lambda x, y: x * y + x, [x, y]),
    ]:
        fused = functools.partial(cute.ops.elementwise, fn)
        compare(f"`elementwise`, {name}", fused, fn, inputs, out)
    compare("`gelu`", cute.ops.gelu, functional.gelu, [x], out)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
