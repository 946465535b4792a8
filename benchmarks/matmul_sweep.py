"""`cute.matmul` against torch on random shapes: `python -m benchmarks.matmul_sweep` on a GPU.

The named shapes of `benchmarks.matmul` guided the choice of tilings. These did not.
"""

import math
import random
import statistics

import torch

import cute_py as cute
from benchmarks.matmul import compare, cublas, operands

COUNT, WORST = 48, 5


def random_shapes(seed=0):
    """Return layers' shapes: any number of rows, and widths in multiples of 128."""
    draws = random.Random(seed)

    def extent(least, step):
        return step * round(2 ** draws.uniform(math.log2(least), 14) / step)

    return [(extent(16, 1), extent(512, 128), extent(512, 128)) for _ in range(COUNT)]


def summary(name, speeds):
    figures = statistics.geometric_mean(speeds), min(speeds), *statistics.quantiles(speeds)
    return f"| {name} | {' | '.join(f'{x:.3f}' for x in (*figures, max(speeds)))} |"


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; speeds over torch's\n")
    speeds, controls = {}, []
    for shape in random_shapes():
        rivals = {"torch": cublas, "cute": cute.matmul}
        times, _ = compare(rivals, operands(*shape), turn_seconds=0.06)
        speeds[shape] = times["torch"] / times["cute"]
        controls.append(times.control)
    print("| | Geometric mean | Least | Lower quartile | Median | Upper quartile | Most |")
    print("|---" * 7 + "|")
    print(summary("cute", list(speeds.values())), summary("torch again", controls), sep="\n")
    print("\nThe slowest:")
    for shape in sorted(speeds, key=speeds.get)[:WORST]:
        print(f"{', '.join(map(str, shape))}: {speeds[shape]:.3f}")


if __name__ == "__main__":
    main()
