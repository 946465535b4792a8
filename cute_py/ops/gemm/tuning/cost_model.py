"""How long each Hopper kernel takes: a model with fitted coefficients, on the GPU's own figures.

`python -m benchmarks.matmul.fit` times the candidates and prints new coefficients.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cute_py.hardware import LINE_BYTES, WGMMA_M
from cute_py.ops.gemm.hopper import FEWEST_K_TILES_IN_A_SPLIT
from cute_py.ops.gemm.tuning.candidates import Candidates, Column
from cute_py.ops.gemm.tuning.workload import Kind, Sizes


class Coefficients(NamedTuple):
    """Times are in nanoseconds."""

    product: float = 0.017
    shared_line: float = 0.42
    issue: float = 110
    load_latency: float = 900
    loaded_line: float = 1.6
    l2_line: float = 0.022
    memory: float = 1.1
    stored_byte: float = 0.03
    launch: float = 2000
    cluster_split: float = 900
    remote_byte: float = 0.04
    second_kernel: float = 2000


FITTED = Coefficients()


def nanoseconds(
    kind: Kind, sizes: Sizes, x: Candidates, c: Coefficients = FITTED, sustained: bool = True
) -> Column:
    m, n, k_tiles, batch = sizes
    rows = np.where(x.swaps, n, m)
    columns = np.where(x.swaps, m, n)
    clusters = np.ceil(rows / (x.m * x.along_m)) * np.ceil(columns / (x.n * x.along_n)) * batch
    filling = np.clip(x.resident // clusters, 1, max(k_tiles // FEWEST_K_TILES_IN_A_SPLIT, 1))
    splits = np.where(x.splits_in_memory, filling, 1)
    clusters = clusters * splits
    waves = np.ceil(clusters / x.resident)
    blocks = clusters / waves * x.along_m * x.along_n * x.along_k
    steps = waves * np.ceil(k_tiles / (splits * x.along_k))
    depth = kind.dtype.bytes_of(kind.depth) / LINE_BYTES
    outputs = x.m * x.n
    lines = x.m + x.n
    limits = (
        outputs * c.product * depth * (0.9 + 0.25 * blocks / 132),
        (lines + x.m / WGMMA_M * (WGMMA_M * x.across + x.n)) * c.shared_line * depth,
        c.issue,
        c.load_latency / (x.stages - 1),
        lines * c.loaded_line * depth,
        blocks * (x.m / x.along_n + x.n / x.along_m) * c.l2_line * depth,
        (m + n)
        * batch
        * k_tiles
        * depth
        * LINE_BYTES
        * 1e9
        / kind.target.bandwidth
        * c.memory
        / steps,
    )
    time = steps * sum(y**6 for y in limits) ** (1 / 6)
    exposed = 1 + (waves - 1) * np.where(x.ping_pong + x.defers, 0.1, 0.6)
    time += exposed * outputs * kind.stored_bits / 8 * c.stored_byte / x.along_k + c.launch
    time += (
        (x.along_k > 1)
        * waves
        * (c.cluster_split + outputs * 4 * c.remote_byte * (1 - 1 / x.along_k))
    )
    time += x.splits_in_memory * (c.second_kernel + m * n * batch * splits * 8 / 3500)
    return (
        time
        + 300 * (1 - x.dependent_launch)
        - 300 * x.shares_sm
        + 100 * (x.along_m * x.along_n > 1)
    )
