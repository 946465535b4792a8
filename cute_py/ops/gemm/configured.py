"""`Gemm`: `matmul` with a tile and warps that the user picks, and the rules for them."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import cute_py as cute
from cute_py import hardware, pipeline
from cute_py.hardware import MAX_BLOCK_THREADS, WARP_SIZE
from cute_py.ops.gemm import ampere, hopper
from cute_py.ops.gemm.dispatch import matmul, matmul_with
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.pipeline import MAX_STAGES, MIN_STAGES, WARP_TILE_UNIT, k_block, whole_number

LARGEST_TILE = 256
"""The longest side of TMA's box, and wgmma's largest N."""
_USUAL_STAGES = 3
_CLUSTERS = (1, 2, 4, 8)
_MOST_WARPGROUPS = 4
_OTHER_REGISTERS = 32  # of a thread, beside its accumulator

Violations = Iterator[tuple[str, Mapping[str, object]]]
"""Broken rules, with the changes of fields that go toward keeping them. Only the first counts."""


@dataclass(frozen=True)
class CtaTile:
    """A block's `threads`, and how its `warps` lie along M, N and K.

    Too many warps are halved along K, then N, then M, with a warning.

    >>> CtaTile(256, [4, 2, 1])
    CtaTile(256, [4, 2, 1])
    """

    threads: int
    warps: Sequence[int]

    def __post_init__(self) -> None:
        threads = whole_number(self.threads, "threads")
        if not hasattr(self.warps, "__len__") or len(self.warps) != 3:
            raise cute.LayoutError(f"`warps` has three counts, for M, N and K, not {self.warps!r}")
        asked = [whole_number(count, "a count of warps") for count in self.warps]
        warps = list(asked)
        room = min(cute.round_up(threads, WARP_SIZE), MAX_BLOCK_THREADS)
        for axis in (2, 1, 0):
            while WARP_SIZE * cute.product(warps) > room and warps[axis] > 1:
                warps[axis] //= 2
        used = WARP_SIZE * cute.product(warps)
        if used != threads:
            raise cute.LayoutError(
                f"the warps {asked} do not fill {threads} threads"
                if threads == room
                else f"a block is whole warps, up to {MAX_BLOCK_THREADS} threads, not {threads}",
                f"The nearest possible is CtaTile({used}, {warps}).",
            )
        vars(self).update(threads=threads, warps=tuple(warps))
        if warps != asked:
            message = f"the warps {asked} need more than {threads} threads, so this is {self}"
            warnings.warn(message, stacklevel=3)

    def __repr__(self) -> str:
        return f"CtaTile({self.threads}, {list(self.warps)})"


def auto_tile(
    extent: cute.Int,
    min_size: int = 1,
    max_size: int = LARGEST_TILE,
    multiple_of: int | None = None,
    *,
    granularity: int | None = None,
) -> int:
    """Return the tile size that covers `extent` in the fewest tiles, with the least overhang.

    It is a multiple of `multiple_of`, which is also called `granularity` and is 16 by default.

    >>> auto_tile(4096, max_size=128), auto_tile(300, max_size=256, multiple_of=32), auto_tile(5)
    (128, 160, 16)
    """
    units = {whole_number(x, "multiple_of") for x in (multiple_of, granularity) if x is not None}
    if len(units) > 1:
        raise cute.LayoutError(
            f"`multiple_of` is {multiple_of}, but its synonym `granularity` is {granularity}",
            "Pass one of them.",
        )
    unit = units.pop() if units else WARP_TILE_UNIT
    least = cute.round_up(whole_number(min_size, "min_size"), unit)
    most = whole_number(max_size, "max_size") // unit * unit
    if least > most:
        raise cute.LayoutError(
            f"no multiple of {unit} lies between {min_size} and {max_size}",
            f"The nearest possible is max_size={least}.",
        )
    return int(cute.static(_evenest, extent, least, most, unit))


def _evenest(extent: int, least: int, most: int, unit: int) -> int:
    extent = max(whole_number(extent, "extent", least=0), 1)
    return max(cute.ceil_div(extent, cute.ceil_div(extent, most) * unit) * unit, least)


@cute.breaks_graph
@dataclass(frozen=True)
class Gemm:
    """A product in which each block of `cta` makes an `m` × `n` tile, `k` deep at a time.

    Call it as `matmul`. `stages` is the depth of the pipeline in shared memory, and `cluster` the
    number of blocks along M that share their tiles of B.

    >>> import numpy as np
    >>> gemm = Gemm(CtaTile(256, [4, 2, 1]), 128, 128, 32)
    >>> gemm(np.ones((1, 3), np.float16), np.ones((3, 2), np.float16))
    array([[3., 3.]], dtype=float16)
    """

    cta: CtaTile
    m: int
    n: int
    k: int
    _: KW_ONLY
    stages: int | None = None
    cluster: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.cta, CtaTile):
            raise cute.LayoutError(f"Gemm starts with a cute.CtaTile, not {self.cta!r}")
        for name in ("m", "n", "k", "cluster", "stages"):
            if name != "stages" or self.stages is not None:
                vars(self)[name] = whole_number(getattr(self, name), name)
        _check(self, None)

    def __repr__(self) -> str:
        stages = f", stages={self.stages}" if self.stages else ""
        cluster = f", cluster={self.cluster}" if self.cluster > 1 else ""
        return f"Gemm({self.cta}, {self.m}, {self.n}, {self.k}{stages}{cluster})"

    if TYPE_CHECKING:
        __call__ = staticmethod(matmul)
    else:  # With no Python frame in between, a repeat call is as quick as `matmul`'s.
        __call__ = property(operator.attrgetter("_function"))

    @functools.cached_property
    def _function(self) -> Callable[..., object]:
        return _function_of(replace(self))  # a copy, which does not lead back to the function

    def _solve(self, problem: GemmProblem) -> None:
        problem = problem.with_operands(pipeline.vector_ready)
        _check(self, problem)
        tile = self.m, self.n, self.k
        if warpgroups := _warpgroups(self, problem):
            config = hopper.HopperConfig(
                *tile,
                warpgroups=warpgroups,
                cluster=self.cluster,
                stages=self.stages,
                fewest_stages=self.stages or _USUAL_STAGES,
            )
            return hopper.gemm(problem.sliceable(*config.part), config)
        fitting = cute.target_of(problem.c).max_shared_bytes // _stage_bytes(self, problem)
        stages = self.stages or min(fitting, _USUAL_STAGES)
        return ampere.gemm(problem, pipeline.WarpTiling(*tile, tuple(self.cta.warps), stages))


@functools.lru_cache(256)  # equal Gemms share their traces
def _function_of(configuration: Gemm) -> Callable[..., object]:
    return matmul_with(configuration._solve)


def _warpgroups(gemm: Gemm, problem: GemmProblem) -> tuple[int, int] | None:
    """Return the consumers along M and N, if the kernel is the one with wgmma."""
    along_m, along_n, along_k = gemm.cta.warps
    rows, spare_warps = divmod(along_m, hardware.WARPS_PER_GROUP)
    is_small = rows * along_n <= _MOST_WARPGROUPS and max(gemm.m, gemm.n) <= LARGEST_TILE
    fits = hopper.can_solve(problem) and is_small and spare_warps == 0 and along_k == 1
    return (rows, along_n) if fits else None


def _stage_bytes(gemm: Gemm, problem: GemmProblem) -> int:
    return ampere.working_dtype(problem).bytes_of((gemm.m + gemm.n) * gemm.k)


def _check(gemm: Gemm, problem: GemmProblem | None) -> None:
    """Refuse an impossible choice, and name the nearest that keeps every rule known so far."""
    if first := next(_violations(gemm, problem), None):
        nearest = object.__new__(Gemm)  # a copy, which the constructor would refuse
        vars(nearest).update(vars(gemm))
        while violation := next(_violations(nearest, problem), None):  # One may break another.
            vars(nearest).update(violation[1])
        raise cute.LayoutError(f"{gemm} {first[0]}", f"The nearest possible is {nearest}.")


def _violations(gemm: Gemm, problem: GemmProblem | None) -> Violations:
    """Without a problem, only the rules that hold for any are known."""
    dtype = ampere.working_dtype(problem) if problem else cute.float32
    yield from _range_violations(gemm)
    words = 2 if dtype.bits == 64 or pipeline.needs_promotion(dtype) else 1
    needed = gemm.m * gemm.n * words * gemm.cta.warps[2] // gemm.cta.threads
    most = cute.round_up(hardware.MAX_THREAD_REGISTERS, hardware.REGISTER_UNIT)
    room = min(hardware.SM_REGISTERS // gemm.cta.threads, most) - _OTHER_REGISTERS
    if needed > room:
        rule = f"needs {needed} registers of each thread for its accumulator, but has {room}"
        yield rule, _halved(gemm)
    if problem:
        if gemm.cluster > 1 and not _warpgroups(gemm, problem):
            yield "does not use wgmma for this call, so it has no clusters", {"cluster": 1}
        yield from _depth_violations(gemm, dtype)
        yield from _shared_memory_violations(gemm, problem, dtype)


def _range_violations(gemm: Gemm) -> Violations:
    rows, columns = (WARP_TILE_UNIT * count for count in gemm.cta.warps[:2])
    if gemm.m % rows or gemm.n % columns:
        changes = {"m": _nearest_multiple(gemm.m, rows), "n": _nearest_multiple(gemm.n, columns)}
        yield f"needs multiples of {rows} along M and {columns} along N", changes
    if gemm.k > LARGEST_TILE:
        yield f"can be at most {LARGEST_TILE} deep", {"k": LARGEST_TILE}
    if gemm.stages and not MIN_STAGES <= gemm.stages <= MAX_STAGES:
        nearest = min(max(gemm.stages, MIN_STAGES), MAX_STAGES)
        yield f"needs {MIN_STAGES} to {MAX_STAGES} stages", {"stages": nearest}
    clusters = [x for x in _CLUSTERS if gemm.n % (8 * x) == 0]
    if gemm.cluster not in clusters:
        nearest = min(clusters, key=lambda x: abs(x - gemm.cluster))
        yield f"can share B among {clusters} blocks", {"cluster": nearest}


def _depth_violations(gemm: Gemm, dtype: cute.DType) -> Violations:
    *across, along_k = gemm.cta.warps
    unit = k_block(dtype) * along_k
    rule = f"needs a multiple of {unit} along K for {dtype}"
    if unit > LARGEST_TILE:
        warps = (*across, LARGEST_TILE // k_block(dtype))
        yield rule, {"cta": CtaTile(WARP_SIZE * cute.size(warps), warps)}
    elif gemm.k % unit:
        yield rule, {"k": min(_nearest_multiple(gemm.k, unit), LARGEST_TILE // unit * unit)}


def _shared_memory_violations(gemm: Gemm, problem: GemmProblem, dtype: cute.DType) -> Violations:
    room = cute.target_of(problem.c).max_shared_bytes
    if warpgroups := _warpgroups(gemm, problem):
        room -= pipeline.BARRIER_BYTES + 2 * pipeline.SUBTILE_BYTES * cute.size(warpgroups)
    stage = _stage_bytes(gemm, problem)
    needed = (gemm.stages or MIN_STAGES) * stage
    rule = f"needs {needed} bytes of shared memory for {dtype}, but has {room}"
    if MIN_STAGES * stage > room:
        unit = k_block(dtype) * gemm.cta.warps[2]
        k = room * gemm.k // (MIN_STAGES * stage * unit) * unit
        yield rule, {"k": k, "stages": gemm.stages and MIN_STAGES} if k else _halved(gemm)
    elif needed > room:
        yield rule, {"stages": room // stage}
    tiling = pipeline.WarpTiling(gemm.m, gemm.n, gemm.k, tuple(gemm.cta.warps))
    needed = 0 if warpgroups else ampere.least_epilogue_bytes(problem, tiling)
    if needed > room:
        rule = f"needs {needed} bytes of shared memory for its epilogue, but has {room}"
        yield rule, _halved(gemm)


def _halved(gemm: Gemm) -> dict[str, int]:
    """Return half of the side on which each warp has more."""
    along_m, along_n, _ = gemm.cta.warps
    side, warps = ("m", along_m) if gemm.m // along_m > gemm.n // along_n else ("n", along_n)
    return {side: cute.round_up(getattr(gemm, side) // 2, WARP_TILE_UNIT * warps)}


def _nearest_multiple(value: int, unit: int) -> int:
    return max((value + unit // 2) // unit, 1) * unit
