"""Stages: a multistage buffer in shared memory for any number of operands, and its protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cute_py as cute
from cute_py.hardware import LINE_BYTES
from cute_py.pipeline.checks import whole_number
from cute_py.pipeline.loaders import CpAsyncLoader, SmemLayout, TmaLoader

MIN_STAGES = 2
"""A mainloop frees a stage only once it is multiplying the next."""
MAX_STAGES = 16
"""The most that are taken unasked. More hide no more latency."""
BARRIER_BYTES = 1024
"""What is set aside for the stages' mbarriers, with the padding up to the next swizzled tile."""


def auto_stage_count(stage_bytes: int, room: int) -> int:
    """Return how many stages fit in `room` bytes with their barriers: CUTLASS's `StageCountAuto`.

    That is at most 16. If not even 2 fit, it returns 2, and allocating them fails.

    >>> auto_stage_count(48 << 10, 227 << 10), auto_stage_count(10 << 10, 227 << 10)
    (4, 16)
    """
    return min(max((room - BARRIER_BYTES) // stage_bytes, MIN_STAGES), MAX_STAGES)


class TmaStages:
    """`count` stages for each of `loaders`, and their `pipeline`. All threads make it together.

    The producer calls `load`. The `consumers` wait for a stage of the pipeline, read it from
    `buffers`, each (the tile's modes..., stage), and release it. See `wgmma_mainloop`.

    How a stage is released is up to the pipeline: `kind` may be a class whose consumers do it in
    another way, such as by one thread's commit. The buffers lie in the bytes `memory`, if given.
    """

    def __init__(
        self,
        loaders: Sequence[TmaLoader],
        count: int,
        consumers: int = 1,
        kind: Callable[..., cute.Pipeline] = cute.Pipeline,
        memory: cute.Tensor | None = None,
    ) -> None:
        _check_loaders(loaders, TmaLoader)
        count = whole_number(count, "count")
        self.loaders = tuple(loaders)
        self.buffers = _buffers(loaders, count, memory)
        shared = [x.multicast for x in loaders if cute.size(x.multicast) > 1]
        self.pipeline = kind(count, consumers, multicast=shared or False)

    def load(self, *coords: Sequence[cute.Int]) -> None:
        """In one thread, wait for a free stage, and start loading each operand's tile into it."""
        if len(coords) != len(self.loaders):
            raise cute.TraceError(
                f"the stages have {len(self.loaders)} operands, but got {len(coords)} coordinates",
                "Pass a tuple for each operand, as in `stages.load((m, k), (n, k))`.",
            )
        with self.pipeline.produce() as stage:
            for loader, buffer, coord in zip(self.loaders, self.buffers, coords, strict=True):
                loader.load(coord, buffer[..., stage.index], stage.full)


class CpAsyncStages:
    """`count` stages for each of `loaders`, through which all threads stream `k_tiles` tiles.

    `buffers` has each operand's (rows, columns, stage). They lie in the bytes `memory`, if that is
    given. A `for` loop gets the index of each stage once it is full, while later ones load.

    >>> import numpy as np
    >>> @cute.kernel
    ... def add_tiles(x, y):
    ...     stages = CpAsyncStages([CpAsyncLoader(x, (32, 8), (0, None))], 3, x.shape[1] // 8)
    ...     for stage in stages:
    ...         y[cute.thread_idx().x] += stages.buffers[0][cute.thread_idx().x, 0, stage]
    >>> add_tiles.launch(np.ones((32, 40), np.float32), y := np.zeros(32), grid=1, block=32)
    >>> float(y[0])
    5.0
    """

    def __init__(
        self,
        loaders: Sequence[CpAsyncLoader],
        count: int,
        k_tiles: cute.Int,
        memory: cute.Tensor | None = None,
    ) -> None:
        _check_loaders(loaders, CpAsyncLoader)
        self.loaders = tuple(loaders)
        self.count = whole_number(count, "count", least=MIN_STAGES)
        self.k_tiles = k_tiles
        self.buffers = _buffers(loaders, self.count, memory)

    def prefetch(self) -> None:
        """Start loading the first k-tiles, into all stages but one."""
        for k in range(self.count - 1):
            self.load(k, k)

    @cute.jit
    def load(self, k: cute.Int, stage: cute.Int) -> None:
        """Start loading k-tile `k`, if there is one. `wait` counts groups, so one is committed."""
        if k < self.k_tiles:
            with cute.region("load"):
                for loader, buffer in zip(self.loaders, self.buffers, strict=True):
                    loader.load(k, buffer[..., stage])
        if cute.target_of(None).has("cp_async"):  # else the loaders made plain copies
            cute.cp_async_commit()

    def wait(self) -> None:
        """Wait until the oldest load has landed, and all threads have read the stage before it."""
        with cute.region("wait full"):
            cute.cp_async_wait(pending=self.count - 2)
            cute.sync_threads()

    def __iter__(self) -> cute.range[cute.Int]:
        def advance(k: cute.Int) -> cute.Int:
            self.wait()
            ahead = k + self.count - 1
            self.load(ahead, ahead % self.count)
            return k % self.count

        self.prefetch()
        return cute.range(self.k_tiles).map(advance)


def _check_loaders(loaders: Sequence[object], kind: type) -> None:
    is_listed = isinstance(loaders, Sequence) and len(loaders) > 0
    if not is_listed or not all(isinstance(x, kind) for x in loaders):
        raise cute.TraceError(f"`loaders` is a tuple with a {kind.__name__} for each operand")


def _buffers(
    loaders: Sequence[TmaLoader | CpAsyncLoader], count: int, memory: cute.Tensor | None
) -> tuple[cute.Tensor, ...]:
    if memory is None:
        return tuple(cute.make_smem_tensor(_staged(x, count), x.dtype) for x in loaders)
    buffers = []
    start = 0
    for loader in loaders:
        layout = _staged(loader, count)
        stop = start + loader.dtype.bytes_of(cute.cosize(layout))
        if stop > cute.size(memory):
            raise cute.TraceError(
                f"the stages need at least {stop} bytes, but `memory` has {cute.size(memory)}"
            )
        buffers.append(cute.make_tensor(cute.recast(memory[start:stop], loader.dtype), layout))
        start = stop
    return tuple(buffers)


def _staged(loader: TmaLoader | CpAsyncLoader, count: int) -> SmemLayout:
    """Return a loader's layout with a last mode of stages, each aligned as the first is."""
    tile = loader.layout
    unit = loader.dtype.count_in(LINE_BYTES)
    if isinstance(tile, cute.ComposedLayout) and isinstance(tile.outer, cute.Swizzle):
        unit = max(unit, tile.outer.period)
    span = cute.cosize(tile.inner if isinstance(tile, cute.ComposedLayout) else tile)
    return cute.append(tile, cute.Layout(count, cute.round_up(span, unit)))
