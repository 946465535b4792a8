"""A ring of shared-memory stages that one thread fills by TMA and warpgroups consume."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cute_py.dsl import threads
from cute_py.dsl.sync import barriers
from cute_py.dsl.sync.mbarrier import Mbarrier, make_mbarriers
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import condition, where, with_facts
from cute_py.dsl.variables import Var
from cute_py.errors import SourceLine, TraceError, user_line
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE
from cute_py.ir import Address, Call, Facts, Statement, walk
from cute_py.ir.analysis import threads_reaching
from cute_py.tensor import int32


@dataclass(frozen=True, eq=False)
class Stage:
    """One slot of a pipeline."""

    index: Any
    full: Mbarrier
    """The barrier for the loads that fill it."""

    def __repr__(self) -> str:
        return "a Stage, whose slot is its `.index`"


class _Cursor:
    """A thread's place in the ring, and the parity of its lap."""

    def __init__(self, name: str, stages: int, parity: int) -> None:
        self._stages = stages
        self._index, self._parity = Var(0, int32), Var(parity, int32)
        self._index.registers.name, self._parity.registers.name = f"{name}_stage", f"{name}_parity"

    def take(self) -> tuple[Any, Any]:
        """Return the stage and the parity, and move on."""
        index = with_facts(self._index.value, Facts(0, self._stages - 1))
        parity, last = self._parity.value, index == self._stages - 1
        self._index.value = where(last, 0, index + 1)
        self._parity.value = where(last, parity ^ 1, parity)
        return index, parity

    def is_level_with(self, other: _Cursor) -> Any:
        return (self._index.value == other._index.value) & (
            self._parity.value == other._parity.value
        )


@contextlib.contextmanager
def _recording_as(line: SourceLine | None, place: list[Statement]) -> Iterator[None]:
    """Record into the empty `place` for `line`. Finishers run with no kernel line on the stack."""
    with kernel_trace().recording(place):
        yield
    for statement in walk(place):
        statement.line = line


class Pipeline:
    """Barriers for `stages` slots. All threads of the block make it together, outside any loop.

    One thread calls `produce`. All threads of `consumer_warpgroups` warpgroups call `wait` and
    `release`, once for each stage produced. With `multicast`, loads may go to the whole cluster,
    so a stage is only free when every block has released it.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def add_tiles(tma, y):
    ...     shared, pipe = cute.make_smem_tensor((128, 2), y.dtype), cute.Pipeline(2)
    ...     tiles, i = cute.local_tile(tma.tensor, 128, None), cute.thread_idx().x
    ...     for k in cute.range(tiles.shape[1]):
    ...         if i < 128:
    ...             y[i] += shared[i, pipe.wait().index]
    ...             pipe.release()
    ...         elif cute.elect_one():
    ...             with pipe.produce() as stage:
    ...                 cute.copy(tma, tiles[:, k], shared[:, stage.index], barrier=stage.full)
    >>> @cute.jit
    ... def host(x, y):
    ...     add_tiles.launch(cute.make_tma_copy(x, cute.Layout(128)), y, grid=1, block=256)
    >>> host(np.ones(640, np.int32), y := np.zeros(128, np.int32))
    >>> int(y[0])
    5
    """

    def __init__(
        self, stages: int, consumer_warpgroups: int = 1, *, multicast: bool = False
    ) -> None:
        trace = kernel_trace("cute.Pipeline")
        available = trace.kernel.threads // WARPGROUP_SIZE
        if not isinstance(consumer_warpgroups, int) or not 1 <= consumer_warpgroups <= available:
            raise TraceError(
                f"a block of {trace.kernel.threads} threads cannot have {consumer_warpgroups!r} "
                "consumer warpgroups"
            )
        self.stages = stages
        self._blocks = math.prod(threads.cluster_dim()) if multicast else 1
        self._full, self._empty = make_mbarriers(stages), make_mbarriers(stages)
        self._full.buffer.name, self._empty.buffer.name = "full", "empty"
        self._write = _Cursor("write", stages, parity=1)  # the first lap finds every stage free
        self._read = _Cursor("read", stages, parity=0)
        self._release = _Cursor("release", stages, parity=0)
        self._is_producer = Var(False)
        self._is_producer.registers.name = "is_producer"
        self._before_release: list[tuple[list[Statement], SourceLine | None]] = []
        self._line = user_line(in_kernel=True)
        self._consumers = consumer_warpgroups * WARPGROUP_SIZE
        self._arrivals: list[Statement] = []
        self._wait_per_tile: SourceLine | None = None
        self._initialise(self._consumers // WARP_SIZE * self._blocks)
        trace.finishers += [self._check_releases, self._fence_plain_reads, self._outlive_peers]

    def _initialise(self, releases: int) -> None:
        with kernel_trace().only_if(condition(threads.thread_rank() == 0)):
            for full, empty in zip(self._full, self._empty, strict=True):
                full.init(1)
                empty.init(releases)
            barriers.fence_mbarrier_init()
        if self._blocks == 1:
            barriers.sync_threads()
        else:
            barriers.cluster_arrive(relaxed=True)  # the fence above is all that peers need
            barriers.cluster_wait()

    @contextlib.contextmanager
    def produce(self) -> Iterator[Stage]:
        """Wait for a free stage. It is full once the loads on `stage.full` in this block land."""
        index, parity = self._write.take()
        self._empty[index].wait(parity)
        self._is_producer.value = True
        expected = Var(0, int32)
        expected.registers.name = "expected_bytes"

        def count(size: int, multicast: bool) -> None:
            if multicast and self._blocks == 1:
                raise TraceError(
                    "a multicast could overwrite a stage that another block still reads",
                    "Make the pipeline with `multicast=True`.",
                )
            expected.value += size

        yield Stage(index, Mbarrier(self._full.buffer, index, count))
        # Bytes may land first: until this arrival, the phase cannot end.
        self._full[index].arrive(expect_bytes=expected.value)

    def wait(self) -> Stage:
        """Wait until the next stage is full, and return it."""
        index, parity = self._read.take()
        if len(kernel_trace().loop_starts) > 1:
            self._wait_per_tile = user_line(in_kernel=True)
        self._full[index].wait(parity)
        return Stage(index, self._full[index])

    def release(self) -> None:
        """Hand back the oldest stage not yet released. Every read of it must be complete."""
        trace, (index, _), lane = kernel_trace(), self._release.take(), threads.lane_idx()
        self._before_release.append((trace.place(), user_line(in_kernel=True)))
        self._arrivals.append(trace.body[-1])  # that place stands for this call
        with trace.only_if(condition(lane < self._blocks)):
            self._empty[index].arrive(rank=lane if self._blocks > 1 else None)

    def _check_releases(self) -> None:
        """Refuse too few consumers, and a loop of tiles that would starve if it had more."""
        trace = kernel_trace()
        releasing = threads_reaching(trace.kernel, self._arrivals)
        if self._arrivals and releasing < self._consumers:
            raise TraceError(
                f"this pipeline needs {self._consumers} consumer threads to release each stage, "
                f"but only {releasing} of the block's {trace.kernel.threads} come to `release`",
                f"A block needs {WARPGROUP_SIZE} threads for each consumer warpgroup, and as many "
                "for a warpgroup that only produces.",
                self._line,
            )
        if self._wait_per_tile:
            with _recording_as(self._wait_per_tile, trace.place()):
                trace.require(
                    condition(self._read.is_level_with(self._release)),
                    "a stage from this `wait` is never released, so a block with more tiles may "
                    "deadlock. Release the last stage of each tile too",
                )

    def _fence_plain_reads(self) -> None:
        """If threads read TMA's destinations themselves, order that before the next load."""
        trace = kernel_trace()
        calls = [call for call in walk(trace.kernel.body) if isinstance(call, Call)]

        def buffers(operand: str, *families: str) -> set[Any]:
            found = (
                call.operands[operand] for call in calls if call.instruction.family in families
            )
            return {address.buffer for address in found if isinstance(address, Address)}

        loaded = buffers("dst", "tma_load", "tma_load_im2col")
        if loaded & buffers("address", "load", "ldmatrix", "store", "stmatrix"):
            for place, line in self._before_release:
                with _recording_as(line, place):
                    barriers.fence_proxy_async()
                    barriers.sync_warp()

    def _outlive_peers(self) -> None:
        """Keep the block alive until the other blocks have made their last arrivals in it."""
        if self._blocks > 1:
            trace = kernel_trace()
            with (
                _recording_as(self._line, trace.place()),
                trace.only_if(condition(self._is_producer.value)),
            ):
                for _ in range(self.stages):
                    index, parity = self._write.take()
                    self._empty[index].wait(parity)
