"""The GEMM for batches of small matrices: a warp has a tile, and loads it straight to registers."""

import functools
from typing import cast

import cute_py as cute
from cute_py import pipeline
from cute_py.hardware import LINE_BYTES, WARP_SIZE
from cute_py.ops.gemm.problem import BatchedOperand, GemmProblem
from cute_py.ops.gemm.results import Epilogue
from cute_py.ops.modes import assume_multiple

_WARPS = 4
_SIDE = 16
_STEP_BYTES = 32  # along K
# A block's tile of the other kernels, and each of its k-tiles, take as long as so many steps.
_STEPS_PER_TILE = 4
_STEPS_PER_K_TILE = 6
_WARPS_OF_AN_SM = 16


def tile_for(problem: GemmProblem) -> tuple[int, int, int] | None:
    """Return a warp's tile, if there are many products that would each fill little of a stage.

    The sums of float8 would need promotion, and the order of all sums is not a mainloop's.
    """
    if pipeline.needs_promotion(problem.dtype) or problem.batch_invariant:
        return None
    m, n, k, batch = problem.sizes
    sm_count = cute.target_of(problem.c).sm_count
    if batch < sm_count or k == 0:
        return None
    unit = problem.dtype.count_in(_STEP_BYTES)
    k_tiles = cute.ceil_div(k, problem.dtype.count_in(LINE_BYTES))
    steps = cute.size(cute.ceil_div((m, n, k), (_SIDE, _SIDE, unit)))
    hides_latency = (k_tiles <= 2) | (batch >= _WARPS_OF_AN_SM * sm_count)
    if not (hides_latency & (steps <= _STEPS_PER_TILE + _STEPS_PER_K_TILE * k_tiles)):
        return None
    return _SIDE, _SIDE, unit if k <= unit else 2 * unit


def gemm(problem: GemmProblem, tile: tuple[int, int, int]) -> None:
    """Solve a problem with operands of any strides, in a warp's tiles (m, n, k)."""
    m, n, _, batch = problem.sizes
    mma = pipeline.warp_mma(problem.a.tensor.dtype, problem.b.tensor.dtype)
    # Counts of 1 need no division, and extents that the tile divides no predicates.
    counts = [
        1 if x <= unit else cute.ceil_div(x, unit) for x, unit in zip((m, n), tile[:2], strict=True)
    ]
    a, b = (
        x.changed(functools.partial(_with_multiples, tile=(unit, tile[2])))
        for x, unit in ((problem.a, tile[0]), (problem.b, tile[1]))
    )
    sums = pipeline.FragmentLayout.of_accumulator(mma, tile[:2])
    tiles = (*counts, batch)
    grid = cute.ceil_div(cute.size(tiles), _WARPS)
    with problem.epilogue.reducing(sums) as epilogue:
        small_gemm_kernel.launch(
            a,
            b,
            epilogue,
            mma,
            sums,
            tile,
            tiles,
            grid=grid,
            block=_WARPS * WARP_SIZE,
            overlap=True,
        )


def _with_multiples(matrices: cute.Tensor, tile: tuple[int, int]) -> cute.Tensor:
    rows, depth, batch = matrices.shape
    shape = [
        unit if x == unit else assume_multiple(x, unit)
        for x, unit in zip((rows, depth), tile, strict=True)
    ]
    return cute.make_tensor(matrices, cute.Layout((*shape, batch), matrices.layout.stride))


@cute.kernel
def small_gemm_kernel(
    a: BatchedOperand,
    b: BatchedOperand,
    epilogue: Epilogue,
    mma: cute.TiledMMA,
    sums: pipeline.FragmentLayout,
    tile: tuple[int, int, int],
    tiles: tuple[cute.Int, ...],
) -> None:
    index = cute.block_idx().x * _WARPS + cute.warp_idx()
    if index < cute.size(tiles):
        m, n, product = cute.idx2crd(index, tuple(cute.assume(x, at_least=1) for x in tiles))
        gA, gB = (cast(cute.Tensor, x.matrix(product)) for x in (a, b))
        acc = pipeline.warp_mainloop(mma, gA, gB, tile, (m, n))
        epilogue.store(acc, pipeline.Fragment(sums, cute.lane_idx(), (m, n, product)))
