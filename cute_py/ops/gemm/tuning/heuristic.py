"""The choice among the candidates, with near-ties broken towards few kernels for each layer."""

from __future__ import annotations

import functools
from typing import cast

import numpy as np

import cute_py as cute
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.ops.gemm.tuning.candidates import candidates
from cute_py.ops.gemm.tuning.cost_model import nanoseconds
from cute_py.ops.gemm.tuning.workload import Kind, Sizes, kind_of


def config_for(problem: GemmProblem) -> HopperConfig:
    kind = kind_of(problem)
    m, n, k, batch = problem.sizes
    k_tiles = cute.ceil_div(k, kind.depth) * problem.taps
    return cast(HopperConfig, cute.static(functools.partial(choose, kind), m, n, k_tiles, batch))


@functools.lru_cache(4096)
def choose(kind: Kind, *sizes: int) -> HopperConfig:
    table = candidates(kind)
    return table.config(int(np.argmin(nanoseconds(kind, Sizes(*sizes), table))), kind)
