"""From arrays of any strides to a `Problem`, and from that to a launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops.modes import fastest_first, merged, modes_of, with_modes
from cute_py.ops.normalization import reductions
from cute_py.ops.normalization.heuristic import SHORTEST_WITH_EDGES, Access, Case, Tiling, choose
from cute_py.ops.normalization.kernels import launch
from cute_py.ops.normalization.problem import Problem
from cute_py.ops.normalization.tile_kernels import norm_kernel, softmax_kernel

_WIDEST_TILE = 16_384


def make_problem(
    formula: type[reductions.Formula],
    inputs: Sequence[cute.Tensor],
    out: cute.Tensor,
    dim: int,
    weights: Sequence[Any] = (None, None),
) -> Problem:
    """View arrays of one shape, which have elements, as matrices with `dim` first."""
    arrays = [*inputs, out]
    unit = (1, *[0] * len(arrays))
    modes = modes_of(*arrays) or [unit]
    length, *steps = modes.pop(dim)
    order = cute.static(fastest_first, tuple(mode[1] for mode in modes))
    extents, *pitches = zip(*merged([modes[i] for i in order]) or [unit], strict=True)
    access = _access(arrays, length, steps, pitches)
    if not access.has_edges:
        length = cute.assume(length, divisible_by=access.vector)

    def matrix(array: cute.Tensor, step: Any, pitch: tuple[Any, ...]) -> cute.Tensor:
        rows = (extents, pitch) if len(pitch) > 1 else (*extents, *pitch)
        columns = length, 1 if access.vector > 1 else step
        return with_modes(array, columns, rows)

    *matrices, result = map(matrix, arrays, steps, pitches)
    is_in_place = len(inputs) == 1 and cute.shares_memory(out, inputs[0])  # a gradient never is
    return Problem(formula, tuple(matrices), result, access, is_in_place, tuple(weights))


def _access(arrays: Sequence[cute.Tensor], length: Any, steps: Any, pitches: Any) -> Access:
    if any(step != 1 for step in steps):
        return Access(is_across=bool(0 < abs(pitches[0][0]) < abs(steps[0])))
    vector = VECTOR_BYTES // arrays[0].dtype.bytes
    shifts = (a - b for other in pitches[1:] for a, b in zip(pitches[0], other, strict=True))
    if any(x.alignment < VECTOR_BYTES for x in arrays) or any(x % vector != 0 for x in shifts):
        return Access()
    if all(x % vector == 0 for x in (length, *pitches[0])):
        return Access(vector)
    return Access(vector, has_edges=True) if length >= SHORTEST_WITH_EDGES else Access()


def _tiling_for(problem: Problem) -> Tiling:
    """Return the usual tiling."""
    x, access, target = problem.inputs[0], problem.access, cute.target_of(problem.out)
    case = Case(
        x.shape[0],
        access,
        len(problem.inputs),
        x.dtype.bytes,
        sum(w.dtype.bytes for w in problem.weights if w is not None),
        has_clusters=target.has("clusters"),
        shared_bytes=target.max_shared_bytes,
        can_take_turns=target.has("cp_async") and (not access.has_edges or cute.depth(x) == 1),
    )
    return cute.static(choose, case)


def solve(problem: Problem, eps: Any = 0.0) -> None:
    """Launch with the usual tiling, at tile level if that is as fast."""
    tiling, access = _tiling_for(problem), problem.access
    is_plain = access.vector > 1 and not access.has_edges and cute.depth(problem.out) == 1
    is_one_tile = (
        tiling == Tiling(tiling.threads, tiling.vectors, tiling.rows)
        and tiling.threads * tiling.vectors * access.vector <= _WIDEST_TILE
    )
    is_forward = len(problem.inputs) == 1
    (_launch_tiles if is_plain and is_one_tile and is_forward else launch)(problem, tiling, eps)


def _launch_tiles(problem: Problem, tiling: Tiling, eps: Any) -> None:
    """Start a tile kernel whose threads share the rows as `tiling` says."""
    grid = cute.ceil_div(problem.out.shape[1], tiling.rows)
    options = {"grid": grid, "block": tiling.threads * tiling.rows, "overlap": True}
    if problem.formula is reductions.Softmax:
        softmax_kernel.launch(problem, tiling, **options)
    else:
        norm_kernel.launch(problem, tiling, eps, **options)
