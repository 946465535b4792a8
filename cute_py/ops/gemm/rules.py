"""Which choices of a `Gemm` are possible, and the nearest to one that is not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import cute_py as cute
from cute_py.hardware import WARP_SIZE
from cute_py.ops.gemm.block_shapes import CtaTile, nearest_multiple
from cute_py.ops.gemm.warp_tiles import WARP_TILE_UNIT, step_depth
from cute_py.pipeline.operands import is_promoted

_CLUSTERS = (1, 2, 4, 8)
_LEAST_STAGES, _MOST_STAGES = 2, 16
_LARGEST_K = 256
_LARGEST_BOX, _MOST_WARPGROUPS = 256, 4
_BLOCK_REGISTERS, _THREAD_REGISTERS, _OTHER_REGISTERS = 65536, 256, 32
_BARRIER_BYTES, _STORE_BYTES = 2048, 16384  # the second for each warpgroup

Objections = Iterator[tuple[str, dict[str, Any]]]
"""Broken rules, each with changes that go toward keeping it. Only the first can be relied on."""


class Setting(NamedTuple):
    """What only a call tells."""

    dtype: cute.DType
    shared_bytes: int
    has_wgmma: bool


class Choices(NamedTuple):
    """The fields of a `Gemm`, which may be impossible."""

    cta: CtaTile
    m: int
    n: int
    k: int
    stages: int | None
    cluster: int

    def __str__(self) -> str:
        options = f", stages={self.stages}" * bool(self.stages)
        options += f", cluster={self.cluster}" * (self.cluster > 1)
        return f"Gemm({self.cta}, {self.m}, {self.n}, {self.k}{options})"

    def check(self, setting: Setting | None = None) -> None:
        """Refuse impossible choices, and name the nearest that keep every rule known so far."""
        nearest, rules = self, []
        while objection := next(nearest._objections(setting), None):
            rules.append(objection[0])
            nearest = nearest._replace(**objection[1])
        if rules:
            raise cute.LayoutError(f"{self} {rules[0]}", f"The nearest possible is {nearest}.")

    def warpgroups(self, setting: Setting) -> tuple[int, int] | None:
        """Return those along M and N, if the kernel is the one with wgmma."""
        along_m, along_n, along_k = self.cta.warps
        warpgroups = (along_m // 4, along_n)
        makes_warpgroups = along_m % 4 == 0 and along_k == 1
        is_small = cute.size(warpgroups) <= _MOST_WARPGROUPS and max(self.m, self.n) <= _LARGEST_BOX
        return warpgroups if setting.has_wgmma and makes_warpgroups and is_small else None

    def stage_bytes(self, dtype: cute.DType) -> int:
        """Return the size of one tile of A and one of B."""
        return (self.m + self.n) * self.k * dtype.bytes

    def _objections(self, setting: Setting | None) -> Objections:
        units = [WARP_TILE_UNIT * count for count in self.cta.warps[:2]]
        if self.m % units[0] or self.n % units[1]:
            m, n = map(nearest_multiple, (self.m, self.n), units)
            yield f"needs multiples of {units[0]} along M and {units[1]} along N", {"m": m, "n": n}
        if self.k > _LARGEST_K:
            yield f"can be at most {_LARGEST_K} deep", {"k": _LARGEST_K}
        if self.stages and not _LEAST_STAGES <= self.stages <= _MOST_STAGES:
            nearest = min(max(self.stages, _LEAST_STAGES), _MOST_STAGES)
            yield f"needs {_LEAST_STAGES} to {_MOST_STAGES} stages", {"stages": nearest}
        if self.cluster not in (clusters := [x for x in _CLUSTERS if self.n % (8 * x) == 0]):
            nearest = min(clusters, key=lambda x: abs(x - self.cluster))
            yield f"can share B among {clusters} blocks", {"cluster": nearest}
        words = 2 if setting and (setting.dtype.bits == 64 or is_promoted(setting.dtype)) else 1
        needed = self.m * self.n * words * self.cta.warps[2] // self.cta.threads
        room = min(_BLOCK_REGISTERS // self.cta.threads, _THREAD_REGISTERS) - _OTHER_REGISTERS
        if needed > room:
            rule = f"needs {needed} registers of each thread for its sums, but has {room}"
            yield rule, self._halved()
        if setting:
            if self.cluster > 1 and not self.warpgroups(setting):
                yield "does not use wgmma for this call, so it has no clusters", {"cluster": 1}
            yield from self._objections_to_stages(setting)

    def _objections_to_stages(self, setting: Setting) -> Objections:
        dtype, room, _ = setting
        *across, along_k = self.cta.warps
        unit = step_depth(dtype) * along_k
        rule = f"needs a multiple of {unit} along K for {dtype}"
        if unit > _LARGEST_K:
            warps = (*across, _LARGEST_K // step_depth(dtype))
            yield rule, {"cta": CtaTile(WARP_SIZE * cute.size(warps), warps)}
        if self.k % unit:
            yield rule, {"k": min(nearest_multiple(self.k, unit), _LARGEST_K // unit * unit)}
        if warpgroups := self.warpgroups(setting):
            room -= _BARRIER_BYTES + _STORE_BYTES * cute.size(warpgroups)
        stage = self.stage_bytes(dtype)
        if (needed := (self.stages or _LEAST_STAGES) * stage) > room:
            rule = f"needs {needed} bytes of shared memory for {dtype}, but has {room}"
            if room // stage >= _LEAST_STAGES:
                yield rule, {"stages": room // stage}
            k = room * self.k // (_LEAST_STAGES * stage * unit) * unit
            yield rule, {"k": k, "stages": self.stages and _LEAST_STAGES} if k else self._halved()

    def _halved(self) -> dict[str, int]:
        """Return half of the side on which each warp has more."""
        along_m, along_n, _ = self.cta.warps
        is_tall = self.m // along_m > self.n // along_n
        side, extent, warps = ("m", self.m, along_m) if is_tall else ("n", self.n, along_n)
        return {side: cute.ceil_div(extent, 2 * WARP_TILE_UNIT * warps) * WARP_TILE_UNIT * warps}
