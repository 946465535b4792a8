"""Keeping the stages of a pipeline filled, by `cp.async` or by TMA."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.hardware import LINE_BYTES
from cute_py.tile.lower import shared
from cute_py.tile.lower.accesses import route_to
from cute_py.tile.lower.stages import PipelineRecord, Tiles
from cute_py.tile.program import current
from cute_py.tile.storage import SharedTile, mask_of


class PipelineLoop:
    """One run through a pipeline. Steps count from 0, and `first` is the tile of step 0."""

    def __init__(
        self, record: PipelineRecord, rows: tuple[Tiles, ...], first: cute.Int, count: cute.Int
    ) -> None:
        self.record, self.rows, self.first, self.count = record, rows, first, count
        self.memories = [_stages(row, record.stages) for row in rows]

    def start(self) -> None:
        """Fetch the first tiles."""

    def advance(self, step: cute.Int) -> cute.Int:
        """Return the stage that holds the tiles of `step`, and fetch later ones."""
        return 0

    def finish(self) -> None:
        """Wait for all that is still in flight."""

    def item(self, step: cute.Int) -> tuple[Any, ...]:
        stage = self.advance(step)

        def piece(row: Tiles, memory: cute.Tensor) -> SharedTile:
            masks = mask_of(row.windows[..., self.first + step], row.shape)
            return SharedTile(row.shape, memory[..., stage], self.record)._with_masks(masks)

        return self.first + step, *map(piece, self.rows, self.memories)


def _stages(row: Tiles, count: int) -> cute.Tensor:
    inner, swizzle = getattr(row.layout, "inner", row.layout), getattr(row.layout, "outer", None)
    unit = max(row.tensor.dtype.count_in(LINE_BYTES), swizzle.period if swizzle else 1)
    pitch = cute.ceil_div(cute.cosize(inner), unit) * unit
    layout = cute.make_layout(*inner, cute.Layout(count, pitch))
    layout = cute.composition(swizzle, layout) if swizzle else layout
    return cute.make_smem_tensor(layout, row.tensor.dtype)


class CpAsyncLoop(PipelineLoop):
    """All threads fetch, and meet once in each step. Before sm_80, their copies are plain ones."""

    def start(self) -> None:
        if self.record.depth:
            cute.sync_threads()
        for step in range(self.record.stages - 1):
            self._fetch(step)

    @cute.jit
    def _fetch(self, step: cute.Int) -> None:
        if step < self.count:
            for row, memory in zip(self.rows, self.memories, strict=True):
                window = row.windows[..., self.first + step]
                _fetch(window, row, memory[..., step % self.record.stages])
        if has_cp_async():
            cute.cp_async_commit()

    def advance(self, step: cute.Int) -> cute.Int:
        if has_cp_async():
            cute.cp_async_wait(self.record.stages - 2)
        shared.publish()
        self._fetch(step + self.record.stages - 1)
        return step % self.record.stages

    def finish(self) -> None:
        if has_cp_async():
            cute.cp_async_wait()


def has_cp_async() -> bool:
    """Return whether the target has asynchronous copies."""
    return current().target.has("cp_async")


def _fetch(window: cute.Tensor, row: Tiles, stage: cute.Tensor) -> None:
    layout = route_to(window, row.shape).best
    source, target = layout.partition(window), layout.partition(stage)
    bits = min(map(cute.vector_width, (source, target))) * window.dtype.bits
    is_straight = shared.contiguous_axis(window) == shared.contiguous_axis(stage)
    is_async = has_cp_async() and bits >= 32 and is_straight
    how = f"{bits // 8}-byte cp.async" if is_async else "plain loads and stores"
    current().note("pipeline", how, row.layout)
    atoms = [cute.atoms.async_copy(window.dtype, bits)] if is_async else []
    cute.copy(*atoms, source, target, pred=layout.is_owner())


class TmaLoop(PipelineLoop):
    """One thread fetches. A stage is refilled once all warps have released it."""

    def start(self) -> None:
        self._lag = 2 if self.record.running else 1
        self._taken = cute.Var(0, cute.block_idx().x.dtype)
        for row in self.rows:
            current().note("pipeline", "TMA", row.layout)
        self._fill()

    @cute.jit
    def _fill(self) -> None:
        for step in cute.range(self.record.stages):
            self._fetch(step)

    @cute.jit
    def _fetch(self, step: cute.Int) -> None:
        if (step < self.count) & (cute.warpgroup_idx() == 0) & cute.elect_one():
            with self.record.barriers.produce() as stage:
                for tma, row, memory in zip(
                    self.record.copies, self.rows, self.memories, strict=True
                ):
                    window = row.of(tma.tensor)[..., self.first + step]
                    cute.copy(tma, window, memory[..., stage.index], barrier=stage.full)

    @cute.jit
    def advance(self, step: cute.Int) -> cute.Int:
        if self.record.running:
            cute.wgmma_wait(self.record.running)
        if step >= self._lag:
            self.record.barriers.release()
            self._fetch(step - self._lag + self.record.stages)
        self._taken.value = step + 1
        return self.record.barriers.wait().index

    @cute.jit
    def finish(self) -> None:
        if self.record.running:
            cute.wgmma_wait()
        released = max(self._taken.value - self._lag, 0)
        fetched = min(released + self.record.stages, self.count)
        for _ in cute.range(fetched - self._taken.value):  # those that a `break` has left
            self.record.barriers.wait()
        if self.record.depth:  # an outer loop comes back to these stages
            for _ in cute.range(fetched - released):
                self.record.barriers.release()
