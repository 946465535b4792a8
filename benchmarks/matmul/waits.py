"""How long a layer's first calls wait: `python -m benchmarks.matmul.waits` on a GPU.

Each row is a new process with an empty cache, which calls one layer at every M from 1 to 4,096.
The time runs from the first use of `cute.matmul` until the GPU has finished.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import cute_py as cute

ROWS = 4096
CASES = (
    (4096, 4096, "rising", "plain"),
    (14336, 4096, "shuffled", "plain"),
    (2304, 768, "falling", "bias"),
)


def row(n, k, order, form):
    x, weight, bias = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((ROWS, k), (n, k), n)
    )
    options = {"bias": bias} if form == "bias" else {}
    counts = list(range(1, ROWS + 1))[:: -1 if order == "falling" else 1]
    if order == "shuffled":
        random.Random(0).shuffle(counts)
    seconds = []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for m in counts:
            cute.matmul(x[:m], weight.T, **options)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    kernels = len(list(Path(os.environ["CUTE_PY_CACHE_DIR"]).iterdir()))
    return f"| {n}, {k}, {form} | {order} | {kernels} | {seconds[0]:.1f} | {seconds[1]:.1f} |"


def main():
    if len(sys.argv) > 1:
        return print(row(*CASES[int(sys.argv[1])]))
    print("| N, K | Order of M | Kernels | Seconds | The same calls again |\n|---|---|---|---|---|")
    for index in range(len(CASES)):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "benchmarks.matmul.waits", str(index)]
            subprocess.run(command, env=os.environ | {"CUTE_PY_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main()
