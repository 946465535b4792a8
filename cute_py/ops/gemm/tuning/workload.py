"""What the choice of a configuration depends on."""

from __future__ import annotations

from typing import NamedTuple

import cute_py as cute
from cute_py.hardware import LINE_BYTES, SECTOR_BYTES, Target
from cute_py.layout import Major
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.pipeline import store_major, vector_major

_DEPTH_BYTES = (LINE_BYTES, LINE_BYTES // 2, LINE_BYTES // 4)


class Kind(NamedTuple):
    """All of a product but its sizes. It decides which kernels there are."""

    dtype: cute.DType
    target: Target
    majors: tuple[Major | None, Major | None] = (cute.RowMajor, cute.RowMajor)
    """Of A (M, K) and B (N, K)."""
    c_major: Major | None = cute.RowMajor
    """None if TMA cannot store it."""
    depth: int = 64
    """Of a k-tile."""
    stored_bits: int = 16
    """For each sum."""
    fetched_bits: int = 0
    """For each sum, of terms that are as large as the result."""
    is_fused: bool = False
    has_function: bool = False
    matrices: int = 1
    """The results that are no reductions."""
    taps: int = 0
    """Of a convolution, in which A is an im2col view."""
    batch_invariant: bool = False
    is_batched: bool = False
    skewed: tuple[bool, bool] = (False, False)
    """Whether the lines of A, and those of B, start in the middle of sectors."""


class Sizes(NamedTuple):
    m: int
    n: int
    k_tiles: int
    batch: int = 1


def kind_of(problem: GemmProblem) -> Kind:
    """Return the kind of a problem whose operands are `vector_ready`."""
    epilogue = problem.epilogue
    fusion = epilogue.fusion
    matrices = epilogue.matrices.values()
    c_majors = {store_major(x.tensor) for x in matrices}
    large = fusion.large_tensors.items()
    is_convolution = problem.a.batch is None
    return Kind(
        problem.dtype,
        cute.target_of(problem.c),
        (vector_major(problem.a.tensor), vector_major(problem.b.tensor)),
        next(iter(c_majors), cute.RowMajor) if len(c_majors) <= 1 else None,
        cute.static(k_tile_depth, problem.sizes[2], problem.dtype.bits, is_convolution),
        sum(x.tensor.dtype.bits >> x.form.is_halved for x in matrices),
        sum(tensor.dtype.bits >> fusion.is_halved(index) for index, tensor in large),
        not fusion.is_empty,
        fusion.epilogue is not None,
        len(matrices),
        cute.static(problem.taps) if is_convolution else 0,
        problem.batch_invariant,
        bool(problem.sizes[3] > 1) and not problem.has_invariant_reduction,
        (_is_skewed(problem.a.tensor), _is_skewed(problem.b.tensor)),
    )


def _is_skewed(operand: cute.Tensor | cute.Im2col) -> bool:
    if isinstance(operand, cute.Im2col):
        return False
    pitch = operand.layout.stride[vector_major(operand) is cute.ColMajor]
    return bool(pitch % operand.dtype.count_in(SECTOR_BYTES) != 0)


def k_tile_depth(k: int, bits: int, repeats: bool) -> int:
    """Return the depth of a k-tile: a cache line, unless much of that would be zeros.

    A convolution `repeats` its K, the channels, for each tap.
    """
    depths = [8 * x // bits for x in _DEPTH_BYTES]
    if k > depths[0] and not repeats:
        return depths[0]
    return min(depths, key=lambda depth: -(-k // depth) * (depth + depths[-1]))
