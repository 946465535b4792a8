"""The Hopper GEMM: persistent blocks, a TMA producer, and warpgroups that multiply and store."""

from __future__ import annotations

import functools
from typing import Any

import cute_py as cute
from cute_py.ops.gemm.problem import EpilogueFusion, GemmProblem
from cute_py.ops.gemm.split_k import add_partials, with_partials
from cute_py.pipeline.epilogue import Store, best_store, own_elements
from cute_py.pipeline.mainloop import Mainloop
from cute_py.pipeline.tiling import HopperConfig


def can_solve(problem: GemmProblem) -> bool:
    """Return whether the target has `wgmma` for the problem's operands."""
    has_type = problem.a.tensor.dtype not in (cute.float32, cute.float64)
    return has_type and cute.target_of(problem.c).has("wgmma")


@cute.jit
def gemm(problem: GemmProblem, plan: HopperConfig) -> None:
    """Solve a problem whose operands are `vector_ready`."""
    k_tiles = cute.assume(cute.ceil_div(problem.sizes[2], plan.k) * problem.terms, at_least=1)
    if plan.splits == 1:
        return _launch(problem, plan, k_tiles, k_tiles)
    per_split = cute.assume(cute.ceil_div(k_tiles, plan.splits), at_least=1)
    parts = with_partials(problem, cute.ceil_div(k_tiles, per_split))
    _launch(parts, plan, k_tiles, per_split, problem.sizes[3])
    add_partials(parts.c, problem, problem.sum_dtype)


def _launch(
    problem: GemmProblem, plan: HopperConfig, k_tiles: Any, per_split: Any, batch: Any = None
) -> None:
    a, b, c = problem.a.tensor, problem.b.tensor, problem.c
    atom = cute.atoms.warpgroup_mma((a.dtype, b.dtype), plan.part[1], problem.sum_dtype)
    mma = cute.make_tiled_mma(atom)
    counts = cute.ceil_div(cute.product_each(c.shape), (plan.m, plan.n))
    tiles = cute.TileScheduler(counts, plan.cluster, plan.band) if plan.persists else None
    store = best_store(c, mma, plan, k_tiles if plan.defers else 0)
    loop = Mainloop.of(a, b, mma, plan, store.shared_bytes)
    hopper_gemm_kernel.launch(
        *(plan, loop, problem.fusion, store, tiles, c.shape),
        (problem.a.batch, problem.b.batch, batch, k_tiles, per_split),
        grid=tiles.grid if tiles else (cute.round_up(counts[0], plan.cluster), *counts[1:]),
        block=plan.threads,
        cluster=plan.cluster,
        overlap=plan.overlaps,
    )


@cute.kernel
def hopper_gemm_kernel(
    plan: HopperConfig,
    loop: Mainloop,
    fusion: EpilogueFusion,
    store: Store,
    scheduler: cute.TileScheduler | None,
    extents: tuple[Any, ...],
    layers: tuple[Any, ...],
) -> None:
    batch_a, batch_b, batch, k_tiles, per_split = layers
    tiles, registers = scheduler or [cute.block_idx()], plan.registers

    def along_k(layer: Any) -> tuple[Any, Any, Any]:
        """Return a layer's product, its first tile along K, and how many it has."""
        if batch is None:
            return layer, 0, k_tiles
        split, product = divmod(layer, cute.assume(batch, at_least=1))
        first = split * per_split
        return product, first, cute.assume(min(per_split, k_tiles - first), at_least=1)

    ring = loop.start()
    if cute.warpgroup_idx() == 0:
        if registers:
            cute.set_max_registers(registers[0])
        if cute.elect_one():
            for m, n, layer in tiles:
                product, first, count = along_k(layer)
                of_a, of_b = (None if x is None else x(product) for x in (batch_a, batch_b))
                ring.load((m, of_a), (n, of_b), first, count)
    else:
        if registers:
            cute.set_max_registers(registers[1])
        consumer = cute.assume(cute.warpgroup_idx() - 1, at_least=0)
        part = cute.idx2crd(consumer, plan.warpgroups)
        acc, writer = ring.make_accumulator(), store.start(consumer)
        for m, n, layer in tiles:
            ring.multiply(acc, part, along_k(layer)[2], writer.chores)
            place = (m * plan.warpgroups[0] + part[0], n * plan.warpgroups[1] + part[1], layer)
            if place[0] * plan.part[0] < extents[0] and place[1] * plan.part[1] < extents[1]:
                own = functools.partial(own_elements, mma=loop.mma, part=plan.part, place=place)
                results = fusion.apply(acc, own, extents, store.dtype)
                writer.write_unchecked(results, place)
        writer.finish()
