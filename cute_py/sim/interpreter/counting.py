"""Fills a profile while instructions run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from cute_py.analysis import Cost, global_sectors, shared_wavefronts
from cute_py.hardware import WARPS_PER_GROUP
from cute_py.sim.lanes import Mask
from cute_py.sim.machine.execution import Execution, Site
from cute_py.sim.machine.hierarchy import Task, Warp
from cute_py.sim.machine.memory import Access, GlobalMemory
from cute_py.sim.profile import Counts

_PLAIN = ("load", "store", "ldmatrix", "stmatrix")


def counted(model: Callable[..., Any], counts: Counts) -> Callable[..., Any]:
    """Return `model`, made to add what it does to `counts`."""

    def run(call: Execution, **options: Any) -> Any:
        _count_instruction(call, options, counts)
        return model(_CountedExecution(call.site, call.warp, call.mask, counts), **options)

    def run_and_wait(call: Execution, **options: Any) -> Task[None]:
        yield from run(call, **options)

    return run_and_wait if inspect.isgeneratorfunction(model) else run


def _count_instruction(call: Execution, options: dict[str, Any], counts: Counts) -> None:
    family, active = call.site.name, np.broadcast_to(call.mask, call.site.shape)
    if family in ("mma", "mma_sp", "custom_mma"):
        counts.mma += int(active.any(axis=1).sum())
    elif family == "fma":
        counts.fma += int(active.any(axis=1).sum())
    elif family in ("wgmma", "wgmma_sp"):
        m, n, k = options["shape"]
        a_bytes = 0 if "a" in call.site.operands else m * k * options["dtype_a"].bytes
        a_bytes //= 2 if family == "wgmma_sp" else 1
        counts.wgmma += 1
        counts.wgmma_bytes += (a_bytes + n * k * options["dtype_b"].bytes) // WARPS_PER_GROUP
    elif family in ("tma_load", "tma_load_im2col", "tma_store"):
        counts.tma_bytes += int(active.sum()) * call.site.operands["map"].format.box_bytes


class _CountedExecution(Execution):
    __slots__ = ("counts",)

    def __init__(self, site: Site, warp: Warp, mask: Mask, counts: Counts) -> None:
        super().__init__(site, warp, mask)
        self.counts = counts

    def only(self, mask: Mask) -> Execution:
        return _CountedExecution(self.site, self.warp, mask, self.counts)

    def access(self, name: str, *args: Any, **named: Any) -> Access:
        access, counts, family = super().access(name, *args, **named), self.counts, self.site.name
        active = np.broadcast_to(self.mask, self.site.shape)
        addresses = np.zeros(self.site.shape, np.int64)
        addresses[active] = access.cells * access.size
        if (family, name) != ("cp_async", "src"):  # one instruction, with two addresses
            counts.widths[access.size] += int(active.any(axis=1).sum())
        if isinstance(access.memory, GlobalMemory):
            # Positions, not CPU addresses: an array starts a sector, as it does on a GPU.
            actual, ideal = _totals(global_sectors(addresses, active, access.size))
            counts.sectors += actual
            counts.ideal_sectors += ideal
            return access
        is_load = family == "load" or name == "src"
        cost = shared_wavefronts(addresses, active, access.size, load=is_load)
        actual, ideal = _totals(cost)
        if family in _PLAIN and access.memory is self.warp.block.shared:
            counts.wavefronts += actual
            counts.ideal_wavefronts += ideal
        else:
            counts.other_wavefronts += actual
            counts.ideal_other_wavefronts += ideal
        return access


def _totals(cost: Cost) -> tuple[int, int]:
    return int(cost.actual.sum()), int(cost.ideal.sum())
