"""Refit the cost model of the Hopper GEMM.

    python -m benchmarks.matmul.fit time h100.pickle [seed]   # on each kind of GPU
    python -m benchmarks.matmul.fit fit h100.pickle h200.pickle   # anywhere, with SciPy

The first times, for each of some hundreds of products, the candidates that today's model puts near
the top, and a few others. The second prints new `Coefficients`, and how near their choices come to
the best that was timed.
"""

import pickle
import statistics
import sys
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.matmul import products
from benchmarks.matmul.workers import MOST_ELEMENTS, Workers
from cute_py.ops.gemm.tuning.candidates import Candidates, candidates
from cute_py.ops.gemm.tuning.cost_model import FITTED, Coefficients, nanoseconds
from cute_py.ops.gemm.tuning.workload import Kind, Sizes

COUNTS = {
    products.forward: 80,
    products.prefill: 110,
    products.gradient: 70,
    products.deep: 16,
    products.batched: 60,
    products.convolution: 16,
}
MOST_OPERATIONS = 3e11  # Larger products only have more waves of the same.
SECONDS = 0.005  # for each candidate
LARGE_OPERATIONS, LARGE_SECONDS = 2e10, 0.035  # These must keep the GPU at its limit of power.
BEST, OTHERS = 6, 12
NOISE = 0.15  # by which the others' times are moved before they are ranked
PER_TILE = 4
SOFTNESS = 0.2, 0.04, 0.015  # In each pass, predictions that differ by this share count as ties.


class Sample(NamedTuple):
    """The timed candidates of one product."""

    name: str
    kind: Kind
    sizes: Sizes
    table: Candidates
    nanoseconds: np.ndarray


def promising(kind, sizes, best=BEST, others=OTHERS):
    """Return rows of `candidates(kind)`. The noise is the same for all sizes, to share kernels."""
    table = candidates(kind)
    times = nanoseconds(kind, sizes, table)
    rows = np.argsort(times)[:best].tolist()
    tiles = []
    for row in np.argsort(times * (1 + NOISE * np.random.default_rng(0).random(len(table)))):
        tile = table.swaps[row], table.m[row], table.n[row]
        if len(rows) == best + others or np.isinf(times[row]):
            break
        if row not in rows and tiles.count(tile) < PER_TILE:
            rows.append(int(row))
            tiles.append(tile)
    return rows


def short_runs(workers, jobs):
    small = [job for job in jobs if job[0].operations < LARGE_OPERATIONS]
    large = [job for job in jobs if job[0].operations >= LARGE_OPERATIONS]
    return workers.time(small, SECONDS) | workers.time(large, LARGE_SECONDS)


def time_candidates(seed):
    workers = Workers()
    plans = []
    for draw, count in COUNTS.items():
        for product in products.drawn(draw, count, seed, MOST_OPERATIONS, MOST_ELEMENTS):
            kind, sizes = product.workload(workers.target)
            rows = promising(kind, sizes)
            jobs = [(product, candidates(kind).config(row, kind, sizes)) for row in rows]
            plans.append((str(product), kind, sizes, candidates(kind)[np.array(rows)], jobs))
    timed = short_runs(workers, [job for *_, jobs in plans for job in jobs])
    return [(*plan, beside_torch([timed[job] for job in jobs])) for *plan, jobs in plans]


def beside_torch(timed):
    """Return the nanoseconds of a product's candidates, with torch's kernel as their clock."""
    of_torch, speeds = np.array(timed).T
    return 1e9 * np.median(of_torch) / speeds


class Model:
    """The predictions for all samples, with those of one kind computed together."""

    def __init__(self, samples):
        kinds = {x.kind: [y for y in samples if y.kind == x.kind] for x in samples}
        self.samples = [x for group in kinds.values() for x in group]
        self.measured = np.concatenate([x.nanoseconds for x in self.samples])
        self.counts = [len(x.table) for x in self.samples]
        self._groups = []
        for kind, group in kinds.items():
            sizes = np.repeat([x.sizes for x in group], [len(x.table) for x in group], axis=0)
            columns = ([getattr(x.table, y.name) for x in group] for y in fields(Candidates))
            table = Candidates(*(np.concatenate(x, dtype=np.float64) for x in columns))
            self._groups.append((kind, Sizes(*sizes.T), table))

    def predicted(self, coefficients):
        return np.concatenate(
            [nanoseconds(*group, coefficients, at_one_clock=True) for group in self._groups]
        )

    def by_sample(self, function, values):
        """Return the reduction of each sample's values, once for each of them."""
        starts = np.cumsum([0, *self.counts[:-1]])
        return np.repeat(function.reduceat(values, starts), self.counts)

    def chosen_over_best(self, coefficients):
        """Return for each sample the speed of the model's choice over that of the fastest."""
        parts = np.split(self.predicted(coefficients), np.cumsum(self.counts)[:-1])
        pairs = zip(self.samples, parts, strict=True)
        return [x.nanoseconds.min() / x.nanoseconds[times.argmin()] for x, times in pairs]


def fit(samples, start=FITTED):
    """Fit the times of the good candidates, and even more the choice among them."""
    from scipy.optimize import least_squares

    model = Model(samples)
    losses = model.measured / model.by_sample(np.minimum, model.measured) - 1
    costs = losses * (1 + 10 * losses)  # One large loss is worse than many small ones.
    weights = 1 / np.hypot(1, losses / 0.2)

    def coefficients(x):
        return Coefficients(*(np.exp(x - 1) * start).tolist())

    def residuals(x, softness):
        predicted = np.log(model.predicted(coefficients(x)))
        errors = predicted - np.log(model.measured)
        shared = model.by_sample(np.add, errors * weights) / model.by_sample(np.add, weights)
        odds = np.exp((model.by_sample(np.minimum, predicted) - predicted) / softness)
        regret = model.by_sample(np.add, odds * costs) / model.by_sample(np.add, odds)
        drift = x - 1  # which holds what the samples say little of
        own = errors - 0.7 * shared
        own *= np.where(own < 0, 1.6, 1)  # since a kernel that seems too fast gets chosen
        return np.concatenate([own * weights, regret, 0.25 * drift])

    options = {"loss": "soft_l1", "f_scale": 0.05, "diff_step": 1e-3, "max_nfev": 25}
    found = np.ones(len(start))
    for softness in SOFTNESS:
        found = least_squares(residuals, found, args=(softness,), **options).x
    return Coefficients(*(float(f"{x:.3g}") for x in coefficients(found)))


def main():
    command, *arguments = sys.argv[1:]
    if command == "time":
        path, seed = (*arguments, 0)[:2]
        Path(path).write_bytes(pickle.dumps(time_candidates(seed)))
        return
    files = {x: [Sample(*y) for y in pickle.loads(Path(x).read_bytes())] for x in arguments}
    coefficients = fit([x for samples in files.values() for x in samples])
    for name, value in coefficients._asdict().items():
        print(f"    {name}: float = {value:g}")
    for path, samples in files.items():
        for name, each in (("before", FITTED), ("after", coefficients)):
            ratios = Model(samples).chosen_over_best(each)
            mean = statistics.geometric_mean(ratios)
            print(f"{path}, {name}: chosen over best {mean:.3f}, least {min(ratios):.3f}")


if __name__ == "__main__":
    main()
