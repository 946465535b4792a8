"""The GEMM for sm_80 and later GPUs: a `cp.async` multistage mainloop, with `mma.sync` or FMA."""

import functools
from dataclasses import replace

import cute_py as cute
from cute_py import pipeline
from cute_py.hardware import LINE_BYTES, Target
from cute_py.ops.gemm.problem import BatchedOperand, GemmProblem
from cute_py.ops.gemm.results import Epilogue
from cute_py.pipeline import WarpTiling

_PAIRS_WIDTH = 4  # the neighbouring columns of a thread, whatever the results' alignment


def working_dtype(problem: GemmProblem) -> cute.DType:
    """Return the type in which A is multiplied: before sm_89, float8 becomes float16."""
    is_fp8 = problem.dtype in (cute.float8_e4m3, cute.float8_e5m2)
    return cute.float16 if is_fp8 and not cute.target_of(problem.c).has("fp8") else problem.dtype


def choose_tiling(
    sizes: tuple[int, ...], dtype: cute.DType, target: Target, batch_invariant: bool = False
) -> WarpTiling:
    """Return the largest tiling that keeps most SMs busy and is mostly inside C."""
    m, n, _, batch = sizes
    large, medium, smallest = _tilings(dtype, target)

    def blocks(tiling: WarpTiling) -> int:
        return int(cute.size(cute.ceil_div((m, n), (tiling.m, tiling.n))) * batch)

    def outputs_per_sm(tiling: WarpTiling) -> int:
        return -(-blocks(tiling) // target.sm_count) * tiling.m * tiling.n

    # A large tile of float64 has its SM to itself, so a partial last wave costs a whole one.
    is_uneven = dtype is cute.float64 and outputs_per_sm(large) > 1.08 * outputs_per_sm(medium)
    for tiling in (medium,) if is_uneven else (large, medium):
        if 4 * blocks(tiling) >= 3 * target.sm_count and 2 * m > tiling.m and 2 * n > tiling.n:
            return tiling
    if batch_invariant:  # Warps along K, or float8's promotion at another depth, change the order.
        return replace(smallest, k=medium.k, warps=(2, 2, 1))
    return smallest


@functools.cache
def _tilings(dtype: cute.DType, target: Target) -> tuple[WarpTiling, ...]:
    """Return the candidates, largest first. Most need at most 96 KiB, which every GPU has."""
    k = dtype.count_in(LINE_BYTES)
    if dtype is cute.float64:
        large = WarpTiling(128, 128, k, (2, 4, 1), 4 if target.max_shared_bytes >= 128 << 10 else 3)
    elif dtype is cute.float32 or pipeline.needs_promotion(dtype):  # these need more registers
        large = WarpTiling(128, 128, k, (4, 2, 1))
    else:
        large = WarpTiling(128, 128, k)
    return large, WarpTiling(64, 64, k, (2, 2, 1), 4), WarpTiling(32, 32, 2 * k, (2, 1, 2), 4)


@cute.jit
def gemm(problem: GemmProblem, tiling: WarpTiling | None = None) -> None:
    """Solve a problem whose operands are `vector_ready`."""
    dtype = working_dtype(problem)
    if dtype is not problem.dtype:
        problem = problem.with_operands(lambda x: pipeline.padded_copy(x, dtype))
    if problem.c_major is cute.ColMajor:  # neighbouring threads store along N
        problem = problem.transposed()
        tiling = tiling and _transposed(tiling)
    if tiling is None:
        m, n, k, batch = problem.sizes
        if problem.has_invariant_reduction:  # whose order follows the tile
            m = n = batch = 1
        options = dtype, cute.target_of(problem.c), problem.batch_invariant
        tiling = cute.static(choose_tiling, (m, n, k, batch), *options)
    launch(problem.sliceable(*tiling.warps[:2]), tiling, problem.sizes[2])


def least_epilogue_bytes(problem: GemmProblem, tiling: WarpTiling) -> int:
    """Return the shared memory that `gemm` needs to store in the smallest passes."""
    is_transposed = problem.c_major is cute.ColMajor
    return _store(problem, _transposed(tiling) if is_transposed else tiling, room=0).shared_bytes


def _transposed(tiling: WarpTiling) -> WarpTiling:
    along_m, along_n, along_k = tiling.warps
    return replace(tiling, m=tiling.n, n=tiling.m, warps=(along_n, along_m, along_k))


def _store(problem: GemmProblem, tiling: WarpTiling, room: int) -> pipeline.StagedStore:
    fusion = problem.epilogue.fusion
    is_final = fusion.is_empty and tiling.warps[2] == 1
    staged = problem.c.dtype if is_final else problem.dtype.accumulator
    width = _PAIRS_WIDTH if fusion.is_pairwise else None
    return pipeline.StagedStore.of(problem.c, tiling, staged, room, width=width)


def launch(problem: GemmProblem, tiling: WarpTiling, depth: cute.Int) -> None:
    """Launch the kernel, whose mainloop goes through `depth` columns of A and of B."""
    rows, columns = cute.ceil_div(problem.sizes[:2], (tiling.m, tiling.n))
    room = problem.dtype.bytes_of(tiling.stages * (tiling.m + tiling.n) * tiling.k)
    store = _store(problem, tiling, room)
    with problem.epilogue.reducing(store.layout) as epilogue:
        ampere_gemm_kernel.launch(
            problem.a,
            problem.b,
            store,
            epilogue,
            tiling,
            (rows, columns, depth),
            grid=rows * columns * problem.sizes[3],
            block=tiling.threads,
            overlap=True,
        )


@cute.kernel
def ampere_gemm_kernel(
    a: BatchedOperand,
    b: BatchedOperand,
    store: pipeline.StagedStore,
    epilogue: Epilogue,
    tiling: WarpTiling,
    counts: tuple[cute.Int, ...],
) -> None:
    rows, columns, depth = (cute.assume(x, at_least=1) for x in counts)
    product, index = divmod(cute.block_idx().x, rows * columns)
    tile = pipeline.rasterize(index, rows, columns, tiling.band)
    gA, gB = (x.matrix(product) for x in (a, b))
    loop = pipeline.MultistageMainloop(gA, gB, tiling, tile, store.shared_bytes, depth=depth)
    acc = loop.make_accumulator()
    loop.multiply(acc)
    store.write(acc, loop.mma, loop.memory, (*tile, product), epilogue.store)
