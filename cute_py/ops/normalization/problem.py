"""Arrays of any strides as matrices of rows, and how a block's threads meet over those rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.ops.modes import Ints, common_modes, modes_of, with_modes
from cute_py.ops.normalization.heuristic import (
    BlockTiling,
    RowAccess,
    RowTiling,
    RowWorkload,
    choose_block_tiling,
    choose_tiling,
)
from cute_py.ops.normalization.reductions import Norm, ReductionOp, State, Weights

_MIN_PEELED_LENGTH = 65


@dataclass(frozen=True)
class RowProblem:
    """What a kernel computes. Matrices are (column, row), and their rows may be a nested mode."""

    op: type[ReductionOp]
    inputs: tuple[cute.Tensor, ...]
    """x, or for a gradient, x and dy."""
    out: cute.Tensor
    tiling: RowTiling
    is_in_place: bool
    weights: Weights
    statistics: cute.Tensor | None = None
    """For each row, the four numbers in `x_hat = (x * prescale - mean - residual) * rstd`."""
    eps: cute.Scalar = 0.0
    block_tiling: BlockTiling | None = None
    """Set if a tile kernel can take the problem."""

    @property
    def is_forward(self) -> bool:
        return len(self.inputs) == 1

    @property
    def may_leave_range(self) -> bool:
        """Whether this is a norm whose sums can overflow or underflow, unlike those of float16."""
        return issubclass(self.op, Norm) and self.inputs[0].dtype is not cute.float16

    @property
    def masks_stores(self) -> bool:
        """Whether inaccurate rows must stay unwritten, since the float64 fallback reads x again.

        The mask costs registers, so only a call in place has one.
        """
        return self.is_in_place and self.may_leave_range


def make_problem(
    op: type[ReductionOp], arrays: Sequence[cute.Tensor], dim: int, weights: Weights = (None, None)
) -> RowProblem:
    """View the inputs and then the result, which are not empty, as matrices with `dim` first."""
    modes = modes_of(*arrays) or [(1, *[0] * len(arrays))]
    length, *steps = modes.pop(dim)
    extents, *pitches = zip(*common_modes(modes, len(arrays)), strict=True)
    access = _row_access(arrays, length, steps, pitches)
    if not access.is_peeled:
        length = cute.assume(length, divisible_by=access.vector)

    def matrix(array: cute.Tensor, step: cute.Int, pitch: tuple[cute.Int, ...]) -> cute.Tensor:
        rows = (extents, pitch) if len(pitch) > 1 else (extents[0], pitch[0])
        return with_modes(array, (length, 1 if access.vector > 1 else step), rows)

    *inputs, out = map(matrix, arrays, steps, pitches)
    is_in_place = len(inputs) == 1 and cute.shares_memory(*arrays)  # a gradient never is
    work = _workload(inputs, access, weights)
    tiling = cute.static(choose_tiling, work)._replace(access=access)
    problem = RowProblem(op, tuple(inputs), out, tiling, is_in_place, weights)
    if problem.is_forward and access.vector > 1 and not access.is_peeled and cute.depth(out) == 1:
        return replace(
            problem, block_tiling=cute.static(choose_block_tiling, work, issubclass(op, Norm))
        )
    return problem


def _row_access(
    arrays: Sequence[cute.Tensor], length: cute.Int, steps: Ints, pitches: Sequence[Ints]
) -> RowAccess:
    if any(step != 1 for step in steps):
        return RowAccess(is_interleaved=bool(0 < abs(pitches[0][0]) < abs(steps[0])))
    vector = arrays[0].dtype.count_in(VECTOR_BYTES)
    # A row must have the same head in all arrays.
    shifts = (a - b for other in pitches[1:] for a, b in zip(pitches[0], other, strict=True))
    if any(x.alignment < VECTOR_BYTES for x in arrays) or any(x % vector != 0 for x in shifts):
        return RowAccess()
    if all(x % vector == 0 for x in (length, *pitches[0])):
        return RowAccess(vector)
    return RowAccess(vector, is_peeled=True) if length >= _MIN_PEELED_LENGTH else RowAccess()


def _workload(inputs: Sequence[cute.Tensor], access: RowAccess, weights: Weights) -> RowWorkload:
    x = inputs[0]
    target = cute.target_of(x)
    # A persistent block's rows must all have the same head, which nested rows do not.
    has_one_head = not access.is_peeled or cute.depth(x) == 1
    can_prefetch = target.has("cp_async") and access.vector > 1 and has_one_head
    sizes = x.dtype.bytes_of(1), sum(w.dtype.bytes_of(1) for w in weights if w is not None)
    return RowWorkload(cute.size(x, 0), access, len(inputs), *sizes, target, can_prefetch)


def thread_position(tiling: RowTiling) -> tuple[cute.Int, cute.Int, cute.Int]:
    """Return the block's first row, the thread's row within the block, and its rank in that row."""
    cluster, block_rank = divmod(cute.block_idx().x, tiling.cluster)
    if tiling.access.is_interleaved:
        rank, local_row = divmod(cute.thread_idx().x, tiling.rows_per_block)
    else:
        local_row, rank = divmod(cute.thread_idx().x, tiling.threads)
    return cluster * tiling.rows_per_block, local_row, block_rank * tiling.threads + rank


def reduce_row(state: State, merge: Callable[[State, State], State], tiling: RowTiling) -> State:
    """Merge the partial states of a row's threads, in the order of their ranks."""
    if tiling.threads == 1:
        return state
    if not tiling.access.is_interleaved:
        return cute.cluster_reduce(state, merge, width=tiling.threads)
    assert not isinstance(state[0], int | float)
    shape = (tiling.rows_per_block, tiling.threads), len(state)
    states = cute.make_smem_tensor(shape, state[0].dtype)
    _, local_row, rank = thread_position(tiling)
    for i, number in enumerate(state):
        states[(local_row, rank), i] = number
    cute.sync_threads()
    partials = (tuple(states[(local_row, i), None]) for i in range(tiling.threads))
    return functools.reduce(merge, partials)


def in_any_row(flag: cute.Bool, tiling: RowTiling) -> cute.Bool:
    """Return whether a row's `flag` is set in any of the rows that call `reduce_row` together."""
    # A row's threads agree anyway, but the vote shows the compiler that warps do not diverge.
    is_in_warp = tiling.threads <= WARP_SIZE and not tiling.access.is_interleaved
    if tiling.rows_per_block == 1 or is_in_warp:
        return cute.warp_any(flag)
    return cute.block_reduce(flag, "max")
