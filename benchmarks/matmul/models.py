"""`cute.matmul` against torch on models' shapes: `python -m benchmarks.matmul.models [seed]`.

A seed that no fit has used draws shapes that did not guide the tuning. Short runs pick the best
of the candidates that the cost model puts near the top. It is then timed anew, like the chosen one,
since the fastest of several noisy runs would flatter it.
"""

import statistics
import sys

from benchmarks.matmul import products
from benchmarks.matmul.fit import promising, short_runs
from benchmarks.matmul.products import CHOSEN
from benchmarks.matmul.workers import MOST_ELEMENTS, Workers
from cute_py.ops.gemm.tuning.candidates import candidates

# How each set is drawn, its size, and how many other candidates are timed for each product.
SETS = {
    "Forward": (products.forward, 80, 6),
    "Gradients": (products.gradient, 32, 4),
    "Batched": (products.batched, 32, 4),
    "Large squares": (products.square, 10, 4),
    "float64": (products.double, 8, 0),
}
SLOWEST = 4
COMPARED_SECONDS = 0.2


def others(product, target, count):
    if not count:
        return []
    kind, sizes = product.workload(target)
    rows = promising(kind, sizes, count // 2, count // 2)
    return [candidates(kind).config(row, kind, sizes) for row in rows]


def mean_and_least(ratios):
    return f"{statistics.geometric_mean(ratios):.3f} ({min(ratios):.2f})"


def measure(workers, draw, count, other_count, seed):
    """Return by product: ours over torch's, the best over torch's, and ours over the best."""
    drawn = products.drawn(draw, count, seed, most_elements=MOST_ELEMENTS)
    jobs = {x: [(x, y) for y in (CHOSEN, *others(x, workers.target, other_count))] for x in drawn}
    short = short_runs(workers, [job for x in drawn for job in jobs[x]])
    finalists = {x: (jobs[x][0], max(jobs[x], key=lambda job: short[job][1])) for x in drawn}
    long = workers.time([job for x in drawn for job in finalists[x]], COMPARED_SECONDS)
    speeds = {x: [long[job][1] for job in finalists[x]] for x in drawn}
    return {x: (each[0], max(each), each[0] / max(each)) for x, each in speeds.items()}


def main():
    seed = sys.argv[1] if len(sys.argv) > 1 else "fresh"
    workers = Workers()
    print(f"{workers.device_name}; geometric means, with the least in brackets\n")
    print(
        "| Set | Shapes | Speed over torch's | Best candidate | Chosen over best | Median speed |"
    )
    print("|---|---|---|---|---|---|")
    notes = []
    for name, (draw, count, other_count) in SETS.items():
        rows = measure(workers, draw, count, other_count, seed)
        figures = " | ".join(map(mean_and_least, zip(*rows.values(), strict=True)))
        median = statistics.median(speed for speed, *_ in rows.values())
        print(f"| {name} | {count} | {figures} | {median:.3f} |", flush=True)
        slowest = sorted(rows, key=rows.get)[:SLOWEST]
        notes.append(f"{name}: " + "; ".join(f"{x}: {rows[x][0]:.2f}" for x in slowest))
    print("\nThe slowest:", *notes, sep="\n")


if __name__ == "__main__":
    main()
