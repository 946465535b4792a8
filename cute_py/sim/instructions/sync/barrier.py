"""Barriers of warps, blocks and clusters, and the proxy fence."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from cute_py.hardware import NAMED_BARRIERS, WARP_SIZE
from cute_py.sim.lanes import Mask, first, spell_ranges
from cute_py.sim.machine.execution import KEEP_ALL_RUNNING, CallSite, Execution, model
from cute_py.sim.machine.hierarchy import Task, ThreadBlock, Warp
from cute_py.sim.races.clocks import CLUSTER, EVERY_LANE, PROXY_FENCED, VectorClock
from cute_py.sim.races.generations import NamedBarrierChecks
from cute_py.sim.races.reports import at, side

_ONE_SYNC_WARP = (
    "Move it out of code that only some threads of a warp run. A GPU also lets lanes meet at "
    "different calls of `sync_warp`; that they must share one is a limit of the simulator."
)


@dataclass
class _Round:
    """One meeting at a barrier."""

    knowledge: VectorClock | None = None
    first: Execution | None = None
    """The first `sync_threads` to join it."""
    has_met_exited: bool = False

    def bring(self, knowledge: VectorClock) -> None:
        self.knowledge = knowledge.join(self.knowledge)

    def bring_exited(self, warps: list[Warp]) -> None:
        """Count an exit as an arrival, since the barrier waits for one or the other."""
        if not self.has_met_exited:
            self.has_met_exited = True
            for warp in warps:
                if warp.live is None and warp.clock:
                    self.bring(warp.clock.release())


@dataclass
class _NamedBarrier:
    """One of a block's numbered barriers. A warp counts as 32 threads, whatever lanes it has."""

    threads: int | None = None
    """How many take part in this round; None for all that have not exited."""
    arrived: int = 0
    round: _Round = field(default_factory=_Round)
    checks: NamedBarrierChecks = field(default_factory=NamedBarrierChecks)

    def expected(self, block: ThreadBlock) -> int:
        return self.threads or WARP_SIZE * len(block.live_warps)

    def release_if_complete(self, block: ThreadBlock) -> None:
        if self.arrived >= self.expected(block):
            if self.threads is None:
                self.round.bring_exited(block.warps)
            self.checks.complete(self.arrived)
            self.arrived, self.round = 0, _Round()


class _Barriers(defaultdict[int, _NamedBarrier]):
    """A block's barriers, by number."""

    def __init__(self) -> None:
        super().__init__(_NamedBarrier)


class _FirstLanes(dict[CallSite, Mask]):
    """The lanes with which a warp first came to each barrier."""


def _require_same_lanes(call: Execution) -> None:
    """Refuse a barrier that live lanes skip, or in a loop that only some lanes have left.

    The compiler unrolls such a loop as if the lanes agreed, and they then reach different copies.
    """
    call.require_whole_warp(but_for_exited=True)
    before = call.warp.state(_FirstLanes).setdefault(call.site, call.mask)
    if before is not call.mask and (gone := (before & ~call.mask).nonzero()[-1].tolist()):
        raise call.error(
            f"{call.site.name} needs the whole warp, but lanes {spell_ranges(gone)} have left its "
            "loop, which is undefined",
            "Give all lanes the same number of iterations, and put an `if` round the work instead.",
        )


def _arrive(
    call: Execution, number: int, threads: int | None, waits: bool
) -> tuple[_NamedBarrier, _Round]:
    """Count the warp in. Return the barrier, and the round that the warp has joined."""
    _require_same_lanes(call)
    block = call.warp.block
    if not 0 <= number < NAMED_BARRIERS:
        raise call.error(f"barriers are numbered from 0 to {NAMED_BARRIERS - 1}, not {number}")
    if threads is not None and (threads <= 0 or threads % WARP_SIZE):
        raise call.error(f"a barrier counts a positive multiple of 32 threads, not {threads}")
    barrier = block.state(_Barriers)[number]
    everyone = WARP_SIZE * len(block.warps)
    ours, theirs = threads or everyone, barrier.threads or everyone
    if barrier.arrived and ours != theirs:
        raise call.error(f"barrier {number} is given {ours} threads here, but {theirs} elsewhere")
    joined = barrier.round
    if clock := call.warp.clock:
        barrier.checks.arrive(call, clock, number, waits)
        joined.bring(clock.release())
    barrier.threads = threads
    barrier.arrived += WARP_SIZE
    barrier.release_if_complete(block)
    return barrier, joined


def _check_same_line(call: Execution) -> None:
    joined = call.warp.block.state(_Barriers)[0].round
    other = joined.first = joined.first or call
    if other.site.line != call.site.line and other.warp.clock:
        raise call.error(
            f"this `sync_threads` meets another one{at(other.site.line)}, which is undefined",
            f"{side('reached', other.warp.clock.actor, first(other.mask)[-1], other.site.line)}\n"
            "Have all warps run the same call, or use `barrier_sync` where they differ.",
        )


def _meet(call: Execution, number: int, threads: int | None) -> Task[None]:
    block = call.warp.block
    barrier, joined = _arrive(call, number, threads, waits=True)

    def is_over() -> bool:
        if barrier.round is joined:  # the warps that were missing may have exited
            barrier.release_if_complete(block)
        return barrier.round is not joined

    yield from call.wait_until(
        is_over,
        lambda: f"barrier {number} has {barrier.arrived} of {barrier.expected(block)} threads",
    )
    if call.warp.clock and joined.knowledge:
        call.warp.clock.leave_barrier(joined.knowledge)


@model("sync_threads")
def sync_threads(call: Execution) -> Task[None]:
    """Wait for all threads of the block that have not exited."""
    if call.warp.clock:
        _check_same_line(call)
    yield from _meet(call, 0, None)


@model("barrier_sync")
def barrier_sync(call: Execution) -> Task[None]:
    """Arrive at a numbered barrier, and wait for the others."""
    yield from _meet(call, call.uniform("id"), call.uniform("threads"))


@model("barrier_arrive")
def barrier_arrive(call: Execution) -> None:
    """Arrive at a numbered barrier, and go on."""
    _arrive(call, call.uniform("id"), call.uniform("threads"), waits=False)


@model("sync_warp")
def sync_warp(call: Execution) -> None:
    """Order the lanes' accesses. Here they run in step anyway."""
    call.require_whole_warp(but_for_exited=True, advice=_ONE_SYNC_WARP)
    if clock := call.warp.clock:
        clock.leave_barrier(clock.release())


class _ClusterBarrier:
    """How often each warp has arrived, and how often it has waited."""

    def __init__(self) -> None:
        self.arrivals: Counter[Warp] = Counter()
        self.waits: Counter[Warp] = Counter()
        self.rounds: defaultdict[int, _Round] = defaultdict(_Round)


@model("cluster_arrive")
def cluster_arrive(call: Execution, relaxed: bool) -> None:
    """Arrive at the cluster's barrier."""
    _require_same_lanes(call)
    barrier = call.warp.block.cluster.state(_ClusterBarrier)
    if barrier.arrivals[call.warp] > barrier.waits[call.warp]:
        raise call.error("this arrives at the cluster barrier twice without waiting in between")
    barrier.arrivals[call.warp] += 1
    if clock := call.warp.clock:
        released = clock.release_relaxed(EVERY_LANE, CLUSTER) if relaxed else clock.release()
        barrier.rounds[barrier.arrivals[call.warp]].bring(released)


@model("cluster_wait")
def cluster_wait(call: Execution) -> Task[None]:
    """Wait for all threads of the cluster that have not exited."""
    call.require_whole_warp(but_for_exited=True)
    cluster = call.warp.block.cluster
    barrier = cluster.state(_ClusterBarrier)
    barrier.waits[call.warp] += 1

    def missing() -> int:
        warps = (warp for block in cluster.blocks for warp in block.live_warps)
        return sum(barrier.arrivals[warp] < barrier.waits[call.warp] for warp in warps)

    yield from call.wait_until(
        lambda: not missing(), lambda: f"the cluster barrier lacks {missing()} warps"
    )
    if clock := call.warp.clock:
        number = barrier.waits[call.warp]
        warps = (warp for block in cluster.blocks for warp in block.warps)
        barrier.rounds[number].bring_exited([w for w in warps if barrier.arrivals[w] < number])
        clock.acquire(EVERY_LANE, barrier.rounds[number].knowledge)
        barrier.rounds.pop(number - 2, None)


class _Attendance(Counter[tuple[CallSite, Warp]]):
    """How often each warp has come to each collective."""


@model("block_collective")
def block_collective(call: Execution) -> Task[None]:
    """Wait for all threads of the block, none of which may be elsewhere."""
    visits = call.warp.block.state(_Attendance)
    visits[call.site, call.warp] += 1
    yield from _meet(call, 0, None)
    for warp in call.warp.block.warps:
        if visits[call.site, warp] < visits[call.site, call.warp]:
            raise call.error(
                f"this needs the whole block, but warp {warp.index} of block "
                f"{warp.block.index} does not execute it",
                KEEP_ALL_RUNNING,
            )


@model("fence_proxy_async")
def fence(call: Execution) -> None:
    """Order each lane's accesses to shared memory before later ones by TMA and wgmma."""
    if clock := call.warp.clock:
        clock.fence(call.mask, PROXY_FENCED)
