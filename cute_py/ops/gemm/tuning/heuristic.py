"""The choice among the candidates, with near-ties broken towards few kernels for each layer.

A layer is called with many numbers of tokens, and each new kernel must be compiled. So for each
range of M it has a small set of kernels that is good throughout, and a call takes the best of
those. All of that follows from the sizes alone, never from what has been compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import cute_py as cute
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.ops.gemm.tuning.candidates import Column, candidates
from cute_py.ops.gemm.tuning.cost_model import nanoseconds
from cute_py.ops.gemm.tuning.workload import Kind, Sizes, kind_of

_ROW_UNIT = 8  # of the fine side, within which all sizes are alike
_WIDTH_UNIT = 64  # Layers whose N rounds up to the same multiple share their sets.
_NEAR_TIE = 0.01
_OUTLIER_WEIGHT = 25  # with which a loss of 4% counts twice
_ROUND_WEIGHT = 0.2  # of a power of two, in e-folds of the number of tokens
_SURPLUS = 1.5  # A set that is pruned from a larger one keeps fewer compromises.
_COMMON_WIDTH = 32
_USUAL_ROWS = 1024


class _Range(NamedTuple):
    """Numbers of tokens, some samples of them, and the most kernels that they get."""

    samples: Sequence[int]
    kernels: int


_RANGES = (
    _Range(range(8, 65, 8), 4),
    _Range(range(72, 513, 8), 13),
    _Range((*range(520, 1025, 8), *range(1040, 2049, 16), *range(2080, 4097, 32)), 24),
)


def config_for(problem: GemmProblem) -> HopperConfig:
    """Return the configuration for a problem whose operands are `vector_ready`."""
    kind = kind_of(problem)
    m, n, k, batch = problem.sizes
    if problem.has_invariant_reduction:  # whose order follows the tile
        m, batch = _USUAL_ROWS, 1
    k_tiles = cute.ceil_div(k, kind.depth) * problem.taps
    sizes = cute.round_up(m, _ROW_UNIT), cute.round_up(n, _ROW_UNIT), k_tiles, batch
    others = functools.partial(_alternatives, kind)
    index = cute.static(functools.partial(choose, kind), *sizes, alternatives=others)
    return candidates(kind).config(index, kind, sizes)


@functools.lru_cache(4096)
def choose(kind: Kind, *extents: int) -> int:
    """Return the row of `candidates(kind)` for these `Sizes`, whose M is a multiple of 8."""
    sizes = Sizes(*extents)
    if ranges := _ranges(kind, sizes):
        return _choices(kind, ranges[0], sizes.n, sizes.k_tiles)[sizes.m]
    table = candidates(kind)
    is_rare = table.n % _COMMON_WIDTH > 0
    return int(np.argmin(nanoseconds(kind, sizes, table) * (1 + _NEAR_TIE * is_rare)))


def _ranges(kind: Kind, sizes: Sizes) -> list[_Range]:
    """Return the ranges, the nearest to M first, or none if the layer has no set for this M."""
    own = next((i for i, x in enumerate(_RANGES) if sizes.m <= x.samples[-1]), None)
    if own is None or sizes.batch > 1 or kind.taps or kind.majors[0] is cute.ColMajor:
        return []
    return sorted(_RANGES, key=lambda x: abs(_RANGES.index(x) - own))


def _alternatives(kind: Kind, *extents: int) -> list[int]:
    """Return the layer's kernels, with the most likely first."""
    sizes = Sizes(*extents)
    layer = cute.round_up(sizes.n, _WIDTH_UNIT), sizes.k_tiles
    return [row for x in _ranges(kind, sizes) for row in _small_set(kind, x, *layer)]


@functools.lru_cache(1024)
def _choices(kind: Kind, tokens: _Range, n: int, k_tiles: int) -> dict[int, int]:
    """Return the best of the layer's set for each M. All at once take no longer than a few."""
    rows = np.array(_small_set(kind, tokens, cute.round_up(n, _WIDTH_UNIT), k_tiles))
    counts = np.arange(tokens.samples[0], tokens.samples[-1] + 1, _ROW_UNIT)
    times = nanoseconds(kind, (counts[:, None], n, k_tiles, 1), candidates(kind)[rows])
    return dict(zip(counts.tolist(), rows[times.argmin(axis=1)].tolist(), strict=True))


@functools.lru_cache(1024)
def _small_set(kind: Kind, tokens: _Range, n: int, k_tiles: int) -> tuple[int, ...]:
    """Add kernels until each sample has a near-tie with its best, then drop the least missed."""
    samples = np.array(tokens.samples)
    times = nanoseconds(kind, (samples[:, None], n, k_tiles, 1), candidates(kind))
    losses = np.minimum(times / times.min(axis=1, keepdims=True) - 1, 10)
    useful = np.flatnonzero((losses < 10 * _NEAR_TIE).any(axis=0))
    losses = losses[:, useful]
    # Numbers of tokens are taken to be log-uniform, apart from the powers of two.
    weights = np.gradient(samples) / samples + _ROUND_WEIGHT * (samples & (samples - 1) == 0)
    costs: Column = losses * (1 + _OUTLIER_WEIGHT * losses) * weights[:, None]

    def best_beside(others: list[int]) -> int:
        least = costs[:, others].min(axis=1, initial=np.inf, keepdims=True)
        return int(np.argmin(np.minimum(least, costs).sum(axis=0)))

    def settled(rows: list[int]) -> list[int]:
        for _ in range(len(rows)):  # The first were compromises, so choose each again.
            rows = [*rows[1:], best_beside(rows[1:])]
        return list(dict.fromkeys(rows))

    rows = [best_beside([])]
    while len(rows) < tokens.kernels * _SURPLUS and losses[:, rows].min(axis=1).max() > _NEAR_TIE:
        rows.append(best_beside(rows))
    rows = settled(rows)
    while len(rows) > tokens.kernels:
        fewer = ([x for x in rows if x != dropped] for dropped in rows)
        rows = min(fewer, key=lambda kept: costs[:, kept].min(axis=1).sum())
    return tuple(useful[settled(rows)].tolist())
