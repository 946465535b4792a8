"""Adds the cost of each access to memory to a profile."""

from __future__ import annotations

from typing import Any

import numpy as np

from cute_py.analysis import global_sectors, shared_wavefronts
from cute_py.sim.lanes import Mask
from cute_py.sim.machine.execution import Execution
from cute_py.sim.machine.hierarchy import ThreadBlock
from cute_py.sim.machine.memory import Access, GlobalMemory


class CountedExecution(Execution):
    """An execution whose site has counts."""

    __slots__ = ()

    def only(self, mask: Mask) -> Execution:
        return CountedExecution(self.site, self.warp, mask)

    def access(
        self, name: str, size: int, reach: Any = None, peer: ThreadBlock | None = None
    ) -> Access:
        access = super().access(name, size, reach, peer)
        counts = self.site.counts
        effects = self.site.effects
        assert counts is not None
        active = np.broadcast_to(self.mask, self.site.shape)
        addresses = np.zeros(self.site.shape, np.int64)
        addresses[active] = access.cells * size
        reads = name in effects.reads
        if not (effects.completion and reads):  # an asynchronous copy counts once, as its write
            counts.widths[size] += self.issued
        if isinstance(access.memory, GlobalMemory):
            # Positions, not CPU addresses: an array starts a sector, as it does on a GPU.
            cost = global_sectors(addresses, active, size)
            counts.sectors += int(cost.actual.sum())
            counts.ideal_sectors += int(cost.ideal.sum())
            return access
        is_plain_load = reads and not (effects.atomic or effects.convergent)
        cost = shared_wavefronts(addresses, active, size, load=is_plain_load)
        is_plain = not (effects.opaque or effects.synchronises)
        if is_plain and access.memory is self.warp.block.shared:
            counts.wavefronts += int(cost.actual.sum())
            counts.ideal_wavefronts += int(cost.ideal.sum())
        else:
            counts.other_wavefronts += int(cost.actual.sum())
            counts.ideal_other_wavefronts += int(cost.ideal.sum())
        return access
