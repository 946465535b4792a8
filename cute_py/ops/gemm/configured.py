"""`Gemm`: `matmul` with a tile and an arrangement of warps that the user picks."""

from __future__ import annotations

import functools
import inspect
import operator
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

import cute_py as cute
from cute_py.ops.checks import positive
from cute_py.ops.gemm import ampere, hopper
from cute_py.ops.gemm.block_shapes import CtaTile
from cute_py.ops.gemm.dispatch import matmul, multiply_by
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.ops.gemm.rules import Choices, Setting
from cute_py.ops.gemm.warp_tiles import WarpTiling
from cute_py.pipeline.operands import sliceable
from cute_py.pipeline.tiling import HopperConfig

_USUAL_STAGES = 3


@dataclass(frozen=True)
class Gemm:
    """A product in which each block of `cta` makes an `m` × `n` tile, `k` deep at a time.

    Call it as `matmul`. `stages` is the depth of the ring in shared memory, and `cluster` the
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
        for name in ("m", "n", "k", "cluster", *["stages"] * (self.stages is not None)):
            object.__setattr__(self, name, positive(getattr(self, name), name))
        self._choices.check()

    def __repr__(self) -> str:
        return str(self._choices)

    if TYPE_CHECKING:
        __call__ = staticmethod(matmul)
    else:  # With no Python frame in between, a repeat call is as quick as `matmul`'s.
        __call__ = property(operator.attrgetter("_function"))

    @functools.cached_property
    def _function(self) -> Any:
        return _function_of(replace(self))  # a copy, which does not lead back to the function

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def _choices(self) -> Choices:
        return Choices(**self.__getstate__())

    def _solve(self, problem: GemmProblem) -> None:
        dtype, room = ampere.working_dtype(problem), cute.target_of(problem.c).max_shared_bytes
        choices, setting = self._choices, Setting(dtype, room, hopper.can_solve(problem))
        choices.check(setting)
        if warpgroups := choices.warpgroups(setting):
            shares = (self.m // warpgroups[0], self.n // warpgroups[1])
            a, b = (
                replace(x, tensor=sliceable(x.tensor, share))
                for x, share in zip((problem.a, problem.b), shares, strict=True)
            )
            options: dict[str, Any] = {"cluster": self.cluster, "stages": self.stages}
            plan = HopperConfig(self.m, self.n, self.k, warpgroups=warpgroups, **options)
            return hopper.gemm(replace(problem, a=a, b=b), plan)
        stages = self.stages or min(room // choices.stage_bytes(dtype), _USUAL_STAGES)
        warps: Any = self.cta.warps
        return ampere.gemm(problem, WarpTiling(self.m, self.n, self.k, warps, stages))


# torch.compile follows these two names, and so ends its graph at a call as it does for `matmul`.
setattr(Gemm, "__script_if_tracing_wrapper", True)
setattr(Gemm, "__original_fn", staticmethod(matmul))


@functools.lru_cache(256)  # equal Gemms share their traces
def _function_of(configuration: Gemm) -> Any:
    signature = inspect.signature(matmul)

    def gemm(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return multiply_by(configuration._solve, **call.arguments)

    vars(gemm)["__signature__"] = signature
    return cute.jit(gemm)
