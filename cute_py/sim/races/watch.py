"""Gives a cluster its clocks, and its memories their shadows."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.sim.lanes import Array
from cute_py.sim.races import lifetime
from cute_py.sim.races.clocks import (
    BLOCK,
    CLUSTER,
    GPU,
    ROWS,
    Timeline,
    VectorClock,
    WarpClock,
    WarpId,
)
from cute_py.sim.races.events import AsyncOperation, Event
from cute_py.sim.races.shadow import ShadowMemory

if TYPE_CHECKING:
    from cute_py.sim.machine.hierarchy import Cluster, ThreadBlock
    from cute_py.sim.machine.memory import Access


class GlobalWatch:
    """An argument's part of the shadow that it shares with the arguments that it overlaps."""

    def __init__(self, shadow: ShadowMemory, start: int) -> None:
        self._shadow, self._start = shadow, start

    def record(
        self, access: Access, writes: bool, data: Array | None, operation: AsyncOperation | None
    ) -> Event:
        """Check and remember an access."""
        return self._shadow.record(access, self._start, writes, data, operation)


class SharedWatch:
    """A shadow for each shared buffer, so that narrow accesses to one do not slow the others."""

    def __init__(self, block: ThreadBlock) -> None:
        spans = _disjoint((b.start, b.start + b.bytes) for b in block.cluster.kernel.shared)
        scope = CLUSTER if len(block.cluster.blocks) > 1 else BLOCK
        self._block, self._starts = block, [low for low, _ in spans]
        self._shadows = [ShadowMemory(high - low, scope, False) for low, high in spans]

    def record(
        self, access: Access, writes: bool, data: Array | None, operation: AsyncOperation | None
    ) -> Event:
        """Check and remember an access, which lies in one buffer."""
        if access.warp.block is not self._block and operation is None:
            for lane in np.unique(access.lanes).tolist():
                lifetime.visit(self._block, access.warp, lane, access.line)
        position = int(access.cells[0]) * access.size
        index = bisect.bisect_right(self._starts, position) - 1
        return self._shadows[index].record(access, self._starts[index], writes, data, operation)


def _disjoint(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Round the starts of ranges of bytes down to whole cells, and merge those that overlap."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted((low - low % VECTOR_BYTES, high) for low, high in spans if high > low):
        if merged and low < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


class _Counter:
    """A grid's clusters so far, or the columns of a cluster's tables."""

    count = 0

    def take(self, count: int = 1) -> int:
        self.count += count
        return self.count - count


def watch(cluster: Cluster) -> None:
    """Begin to check the accesses of `cluster`."""
    number = cluster.grid.state(_Counter).take()
    if number == 0:
        _watch_arguments(cluster)
    warps = [warp for block in cluster.blocks for warp in block.warps]
    nothing = VectorClock(number, np.zeros((ROWS, WARP_SIZE * len(warps)), np.int32), {})
    for warp in warps:
        column = cluster.state(_Counter).take(WARP_SIZE)
        warp.clock = WarpClock(WarpId(number, column, warp.block.index, warp.index), nothing)
    for block in cluster.blocks:
        block.shared.watch = SharedWatch(block)


def new_signal(block: ThreadBlock) -> Timeline | None:
    """Return a new count of asynchronous work, unless the checks are off."""
    clock = block.warps[0].clock
    if clock is None:
        return None
    return Timeline(clock.actor.cluster, block.cluster.state(_Counter).take())


def _watch_arguments(cluster: Cluster) -> None:
    """Shadow the arguments that the kernel can write, and those that overlap them."""
    spans: dict[Any, tuple[int, int]] = {
        parameter: (memory.base + memory.extent.low, memory.base + memory.extent.high)
        for parameter, memory in cluster.arrays.items()
    }
    for low, high in _disjoint(spans.values()):
        inside = [parameter for parameter, span in spans.items() if low <= span[0] < high]
        if not cluster.kernel.written.isdisjoint(inside):
            shadow = ShadowMemory(high - low, GPU, True)
            for memory in map(cluster.arrays.__getitem__, inside):
                memory.watch = GlobalWatch(shadow, low - memory.base)
