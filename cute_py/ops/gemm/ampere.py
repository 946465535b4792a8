"""The GEMM for sm_80 and later GPUs: a ring of `cp.async` stages, and `mma.sync` or FMA."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cute_py as cute
from cute_py.ops.gemm.problem import BatchedOperand, GemmProblem
from cute_py.ops.gemm.warp_store import StagedStore
from cute_py.ops.gemm.warp_tiles import WarpTiling, choose_warp_tiling, make_mma
from cute_py.pipeline.multistage import Feed, major_of, multiply
from cute_py.pipeline.operands import is_promoted, packed, sliceable


def working_dtype(problem: GemmProblem) -> cute.DType:
    """Return the type in which A is multiplied: before sm_89, float8 becomes float16."""
    dtype = problem.a.tensor.dtype
    has_fp8 = cute.target_of(problem.c).has("fp8")
    return cute.float16 if is_promoted(dtype) and not has_fp8 else dtype


@cute.jit
def gemm(problem: GemmProblem, tiling: WarpTiling | None = None) -> None:
    """Solve a problem whose operands are `vector_ready`."""
    if (dtype := working_dtype(problem)) is not problem.a.tensor.dtype:
        problem = problem.with_operands(lambda x: packed(x, dtype))
    step_m, step_n, _ = problem.c.layout.stride
    if step_m == 1 and step_n != 1:  # neighbouring threads store along N
        problem, tiling = problem.transposed(), tiling and tiling.transposed()
    if tiling is None:
        sm_count = cute.target_of(problem.c).sm_count
        tiling = cute.static(choose_warp_tiling, problem.sizes, dtype, sm_count)
    a, b = (
        replace(x, tensor=sliceable(x.tensor, warps))
        for x, warps in zip((problem.a, problem.b), tiling.warps, strict=False)
    )
    launch(replace(problem, a=a, b=b), tiling, problem.sizes[2], Feed)


def launch(problem: GemmProblem, tiling: WarpTiling, depth: Any, feeds: type[Feed]) -> None:
    """Launch the kernel, in which `feeds` fetch `depth` columns of A and of B."""
    rows, columns = cute.ceil_div(problem.sizes[:2], (tiling.m, tiling.n))
    ring_bytes = tiling.stages * tiling.stage_bytes(problem.a.tensor.dtype)
    store = StagedStore.of(problem, tiling, ring_bytes)
    ampere_gemm_kernel.launch(
        *(problem.a, problem.b, store, tiling, (rows, columns, depth), feeds),
        grid=rows * columns * problem.sizes[3],
        block=tiling.threads,
        overlap=True,
    )


@cute.kernel
def ampere_gemm_kernel(
    a: BatchedOperand,
    b: BatchedOperand,
    store: StagedStore,
    tiling: WarpTiling,
    counts: tuple[Any, ...],
    feeds: type[Feed],
) -> None:
    rows, columns, depth = (cute.assume(x, at_least=1) for x in counts)
    product, index = divmod(cute.block_idx().x, rows * columns)
    band, index = divmod(index, tiling.band * columns)
    n, m = divmod(index, cute.assume(min(rows - band * tiling.band, tiling.band), at_least=1))
    m += band * tiling.band

    mma = make_mma(a.tensor.dtype, b.tensor.dtype, tiling)
    ring_bytes = tiling.stages * tiling.stage_bytes(a.tensor.dtype)
    shared = cute.make_smem_tensor(max(ring_bytes, store.shared_bytes), cute.uint8)

    def feed(operand: BatchedOperand, row: Any, height: int, rows_before: int) -> Feed:
        matrix = operand.tensor
        if operand.batch is not None:
            matrix = matrix[..., operand.batch(product)]
        row_bytes = ring_bytes // (tiling.m + tiling.n)
        starts = cute.Layout((height * row_bytes, 2), (1, rows_before * row_bytes))
        memory = cute.recast(cute.make_tensor(shared, starts)[None, 1], matrix.dtype)
        shape = (height, tiling.k, tiling.stages)
        layout = cute.make_smem_layout(shape, matrix.dtype, major_of(matrix))
        ring = cute.make_tensor(memory, layout)
        return feeds(matrix, row, ring, mma, tiling, is_a=rows_before == 0)

    acc = multiply(feed(a, m, tiling.m, 0), feed(b, n, tiling.n, tiling.m), depth, mma, tiling)
    store.write(acc, mma, shared, (tiling.m, tiling.n), (m, n, product))
