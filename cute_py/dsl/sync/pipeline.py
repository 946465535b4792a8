"""Producer and consumer pipelines: a full and an empty mbarrier for each shared-memory stage."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cute_py.atoms import mbarrier
from cute_py.dsl import threads
from cute_py.dsl.regions import Region, region
from cute_py.dsl.sync import barriers
from cute_py.dsl.sync.mbarrier import Mbarrier, initialise, make_mbarriers
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import condition, where, with_facts
from cute_py.dsl.variables import Var
from cute_py.errors import SourceLine, TraceError, user_line
from cute_py.hardware import MAX_CLUSTER_SIZE, WARP_SIZE, WARPGROUP_SIZE, Space
from cute_py.ir import Call, Expr, Facts, For, Group, If, Loop, Statement, calls_in, walk
from cute_py.ir.analysis import threads_reaching
from cute_py.layout import Int, crd2idx, idx2crd
from cute_py.tensor import DType, bool_, int32

Multicast = int | Sequence[int]
_DIGIT_BITS = (MAX_CLUSTER_SIZE - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Stage:
    """One slot of a pipeline."""

    index: Int
    full: Mbarrier
    """The barrier for the loads that fill it."""

    def __repr__(self) -> str:
        return "a Stage, whose slot is its `.index`"


class PipelineState:
    """A thread's stage and phase parity, as in CUTLASS."""

    def __init__(self, name: str, stages: int, parity: int) -> None:
        self._stages = stages
        self._index = _named_var(f"{name}_stage", 0)
        self._parity = _named_var(f"{name}_parity", parity)

    def advance(self) -> tuple[Int, Int]:
        """Return the stage and the parity, and move on."""
        index = with_facts(self._index.value, Facts(0, self._stages - 1))
        parity = self._parity.value
        last = index == self._stages - 1
        self._index.value = where(last, 0, index + 1)
        self._parity.value = where(last, parity ^ 1, parity)
        return index, parity

    def skip(self, count: Int) -> None:
        laps, self._index.value = divmod(self._index.value + count, self._stages)
        self._parity.value ^= laps % 2

    def equals(self, other: PipelineState) -> Expr:
        same_stage = self._index.value == other._index.value
        return condition(same_stage & (self._parity.value == other._parity.value))


def _named_var(name: str, value: int, dtype: DType = int32) -> Var:
    variable = Var(value, dtype)
    variable.registers.name = name
    return variable


@contextlib.contextmanager
def _recording_as(line: SourceLine | None, place: list[Statement]) -> Iterator[None]:
    """Record into the empty `place` for `line`. Finishers run with no kernel line on the stack."""
    with kernel_trace().recording(place):
        yield
    for statement in walk(place):
        statement.line = line


class BarrierRing:
    """The barriers of `stages` slots that one thread fills by TMA, in each of `blocks` blocks.

    A subclass says how consumers hand a stage back. It takes the stage's barrier from
    `_oldest_unreleased`, and causes `releases` arrivals on it in all: by threads that arrive, or by
    an instruction that commits to it.
    """

    def __init__(self, stages: int, releases: int, blocks: int) -> None:
        if kernel_trace().loop_starts:
            raise TraceError(
                "this pipeline is made in a run-time loop, so it would initialise its mbarriers "
                "again while they are live, which is undefined",
                "Make it once, before the loop. It carries on from one iteration to the next.",
            )
        self.stages = stages
        self._blocks = blocks
        self._line = user_line(in_kernel=True)
        self._full = make_mbarriers(stages)
        self._full.buffer.name = "full"
        self._empty = make_mbarriers(stages)
        self._empty.buffer.name = "empty"
        self._write = PipelineState("write", stages, parity=1)  # at first every stage is free
        self._read = PipelineState("read", stages, parity=0)
        self._release = PipelineState("release", stages, parity=0)
        self._is_producer = _named_var("is_producer", False, bool_)
        self._wait_per_tile: SourceLine | None = None
        _full_barriers().append(self._full.buffer)
        initialise({self._full: 1, self._empty: releases}, across_cluster=blocks > 1)
        kernel_trace().finishers += [self._check_all_released, self._producer_tail]

    @contextlib.contextmanager
    def produce(self) -> Iterator[Stage]:
        """Wait for a free stage. It is full once the loads on `stage.full` in this block land."""
        index = self._acquire()
        self._is_producer.value = True
        expected = _named_var("expected_bytes", 0)

        def count(size: int, multicast: bool) -> None:
            if multicast and self._blocks == 1:
                raise TraceError(
                    "a multicast could overwrite a stage that another block still reads",
                    "Make the pipeline with `multicast=True`.",
                )
            expected.value += size

        with region("load"):
            yield Stage(index, Mbarrier(self._full.buffer, index, count))
            # Bytes may land first: until this arrival, the phase cannot end.
            self._full[index].arrive(expect_bytes=expected.value)

    def wait(self) -> Stage:
        """Wait until the next stage is full, and return it."""
        index, parity = self._read.advance()
        if len(kernel_trace().loop_starts) > 1:
            self._wait_per_tile = user_line(in_kernel=True)
        with Region("wait full", if_blocked=True):
            self._full[index].wait(parity)
        return Stage(index, self._full[index])

    def skip(self, count: Int) -> None:
        """Move past the next `count` stages, which other consumers wait for and release.

        They must have waited for all of those before this thread's next `wait`.
        """
        self._read.skip(count)
        self._release.skip(count)

    def _acquire(self) -> Int:
        """Wait until the producer's next stage is empty, and return its index."""
        index, parity = self._write.advance()
        with region("wait empty"):
            self._empty[index].wait(parity)
        return index

    def _oldest_unreleased(self) -> Mbarrier:
        """Return the empty barrier of the stage that is to be released now."""
        index, _ = self._release.advance()
        return self._empty[index]

    def _check_all_released(self) -> None:
        """Refuse a loop over tiles that would starve if it had more of them."""
        if self._wait_per_tile:
            trace = kernel_trace()
            with _recording_as(self._wait_per_tile, trace.place()):
                trace.require(
                    self._read.equals(self._release),
                    "a stage from this `wait` is never released, so a block with more tiles may "
                    "deadlock. Release the last stage of each tile too",
                )

    def _producer_tail(self) -> None:
        """Keep the block alive until the other blocks have made their last arrivals in it."""
        if self._blocks > 1:
            trace = kernel_trace()
            with (
                _recording_as(self._line, trace.place()),
                trace.only_if(condition(self._is_producer.value)),
            ):
                for _ in range(self.stages):
                    self._acquire()


class Pipeline(BarrierRing):
    """Barriers for `stages` slots. All threads of the block make it together, outside any loop.

    One thread calls `produce`. All threads of `consumer_warpgroups` warpgroups call `wait` and
    `release`, once for each stage produced. With `multicast`, loads may go to the whole cluster,
    so a stage is only free when every block has released it. If they go to rows or columns of
    blocks, it is a list with the `multicast` of each TMA copy. If a stage may be accessed through
    the generic proxy, as by a plain load, `release` includes the proxy fence.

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
        self,
        stages: int,
        consumer_warpgroups: int = 1,
        *,
        multicast: bool | Sequence[Multicast] = False,
    ) -> None:
        trace = kernel_trace("cute.Pipeline")
        available = trace.kernel.threads // WARPGROUP_SIZE
        if not isinstance(consumer_warpgroups, int) or not 1 <= consumer_warpgroups <= available:
            raise TraceError(
                f"a block of {trace.kernel.threads} threads cannot have {consumer_warpgroups!r} "
                "consumer warpgroups"
            )
        self._peers = _peers(multicast, threads.cluster_dim())
        blocks = len(self._peers)
        self._consumers = consumer_warpgroups * WARPGROUP_SIZE
        super().__init__(stages, self._consumers // WARP_SIZE * blocks, blocks)
        self._releases: list[Group] = []
        """For each call of `release`, the place where a proxy fence would go."""
        trace.finishers += [self._check_consumers, self._add_proxy_fences]

    def release(self) -> None:
        """Hand back the oldest stage not yet released. Every read of it must be complete."""
        trace = kernel_trace()
        empty = self._oldest_unreleased()
        self._releases.append(Group([]))
        trace.record(self._releases[-1])
        lane = threads.lane_idx()
        with trace.only_if(condition(lane < self._blocks)):  # a lane for each block
            if self._blocks == 1:
                empty.arrive()
            else:  # `wgmma_wait` or the proxy fence has completed the reads, so no fence is due
                arrival = mbarrier.ARRIVE_REMOTE_UNFENCED
                trace.call(arrival, barrier=empty.address(), rank=threads.as_rank(self._peer(lane)))

    def _peer(self, lane: Int) -> Int:
        """Return the rank of the block that a lane tells of a release."""
        cluster = tuple(threads.cluster_dim())
        if self._blocks == math.prod(cluster):
            return lane
        coord = list(idx2crd(threads.cluster_rank(), cluster))
        for axis, extent in enumerate(cluster):
            table = sum(peer[axis] << _DIGIT_BITS * i for i, peer in enumerate(self._peers))
            distance = (table >> _DIGIT_BITS * (lane % MAX_CLUSTER_SIZE)) % MAX_CLUSTER_SIZE
            coord[axis] = (coord[axis] + distance) % extent
        return crd2idx(tuple(coord), cluster)

    def _check_consumers(self) -> None:
        kernel = kernel_trace().kernel
        releasing = threads_reaching(kernel, self._releases)
        if self._releases and releasing < self._consumers:
            raise TraceError(
                f"this pipeline needs {self._consumers} consumer threads to release each stage, "
                f"but only {releasing} of the block's {kernel.threads} come to `release`",
                f"A block needs {WARPGROUP_SIZE} threads for each consumer warpgroup, and as many "
                "for a warpgroup that only produces.",
                self._line,
            )

    def _add_proxy_fences(self) -> None:
        """Order the consumers' own accesses to a stage before the load that refills it."""
        if self._mixes_proxies():
            for release in self._releases:
                with _recording_as(release.line, release.body):
                    barriers.fence_proxy_async(shared_only=True)
                    barriers.sync_warp()

    def _mixes_proxies(self) -> bool:
        """Return whether the generic proxy may touch a stage before a release."""
        trace = kernel_trace()
        others = set(_full_barriers()) - {self._full.buffer}
        later = _calls_after(trace.kernel.body, self._releases)
        loaded = set()
        touched = set()
        for call in walk(trace.kernel.body):
            for effect in call.memory_effects():
                if effect.space is Space.GLOBAL:
                    continue
                if effect.proxy == "generic" and call not in later:
                    touched.add(effect.buffer)
                elif effect.proxy == "async" and effect.writes and isinstance(call, Call):
                    loaded |= set() if call.buffer_of("barrier") in others else {effect.buffer}
        is_anywhere = None in loaded or None in touched
        return bool(loaded and touched) and (is_anywhere or not loaded.isdisjoint(touched))


def _full_barriers() -> list[object]:
    """Return those of all the kernel's rings so far."""
    return kernel_trace().once("full barriers", list)


def _peers(multicast: bool | Sequence[Multicast], cluster: Sequence[int]) -> list[tuple[int, ...]]:
    """Return how far along each axis the blocks are that load into this one's stages.

    Only those may be told of a release. Any other could be a whole phase behind.
    """
    copies = multicast if isinstance(multicast, Sequence) else [tuple(cluster) if multicast else 1]
    spans = [(*x, 1, 1)[:3] if isinstance(x, Sequence) else (x, 1, 1) for x in copies]
    if any(n not in (1, extent) for x in spans for n, extent in zip(x, cluster, strict=True)):
        raise TraceError(
            f"a multicast spans whole axes of the cluster {tuple(cluster)}, unlike {multicast}"
        )
    return sorted({(0, 0, 0)}.union(*(itertools.product(*map(range, x)) for x in spans)))


def _calls_after(body: list[Statement], releases: Sequence[Statement]) -> set[Call]:
    """Return the calls that follow all `releases`, in the branch that has those."""
    holders = [x for x in body if any(inner in releases for inner in walk([x]))]
    if not holders:
        return set()
    last = holders[-1]
    following = set(calls_in(body[body.index(last) + 1 :]))
    arms = [arm for arm in last.bodies if any(inner in releases for inner in walk(arm))]
    if len(holders) > 1 or len(arms) != 1 or isinstance(last, Loop | For):
        return following
    inside = _calls_after(arms[0], releases)
    return inside if isinstance(last, If) else inside | following
