"""`setmaxnreg`: warpgroups move registers through their block's pool."""

import numpy as np

from cute_py.atoms import setmaxnreg
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE
from cute_py.sim.machine.execution import Blocked, Execution, model, wait_of
from cute_py.sim.machine.hierarchy import Wave
from cute_py.sim.races.clocks import ThreadEvent


class _Pools:
    """By warpgroup: the registers that each of its threads holds, and its last request."""

    def __init__(self, wave: Wave) -> None:
        self.at_entry = setmaxnreg.registers_at_entry(wave.launch.kernel.sm_threads)
        self.held = [self.at_entry] * (wave.live.size // WARPGROUP_SIZE)
        self.requests: dict[int, ThreadEvent] = {}
        self._block_groups = wave.grid.block_threads // WARPGROUP_SIZE

    def free(self, group: int) -> int:
        """Return the registers per thread that a warpgroup could take from its block's pool."""
        first = group - group % self._block_groups
        return sum(self.at_entry - held for held in self.held[first : first + self._block_groups])


def _warpgroups(call: Execution) -> list[int]:
    return list((call.threads[::WARPGROUP_SIZE] // WARPGROUP_SIZE).tolist())


@model("set_max_registers")
def request(call: Execution, count: int, increase: bool) -> None:
    """Refuse a request that goes the wrong way, or that may overtake the warpgroup's last one."""
    call.require_whole_warp()
    pools = call.wave.state(_Pools, call.wave)
    for group, threads in zip(
        _warpgroups(call), call.threads.reshape(-1, WARPGROUP_SIZE), strict=True
    ):
        held = pools.held[group]
        if count != held and (count > held) != increase:
            raise call.error(
                f"setmaxnreg cannot {'raise' if increase else 'lower'} the registers from {held} "
                f"to {count}",
                f"A count above the {pools.at_entry} that a thread starts with raises them, and "
                "any other lowers them.",
                thread=threads[0],
            )
        if call.wave.clocks:
            event = call.event(threads)
            if group in pools.requests:
                _require_after(event, pools.requests[group])
            pools.requests[group] = event


def _require_after(event: ThreadEvent, previous: ThreadEvent) -> None:
    clocks = event.clocks
    for clock, part in event.known:
        if other := previous.uncovered_warp(clock):
            warp = clocks.grid.warp_of(other.thread)
            problem = f"this setmaxnreg races with the previous one of warp {warp}"
            raise event.only(part).race(problem, "Put `sync_warpgroup` between the two.")


@wait_of("set_max_registers")
def wait(call: Execution, count: int, increase: bool) -> Blocked:
    """Give registers to the block's pool, or wait until other warpgroups have given enough."""
    pools = call.wave.state(_Pools, call.wave)
    for group in _warpgroups(call):
        if count - pools.held[group] <= pools.free(group):
            pools.held[group] = count

    def describe(warp: int) -> str:
        group = warp * WARP_SIZE // WARPGROUP_SIZE
        held = pools.held[group]
        return (
            f"setmaxnreg is overdrawn: going from {held} to {count} registers per thread takes "
            f"{WARPGROUP_SIZE * (count - held)} for a warpgroup, and the pool has "
            f"{WARPGROUP_SIZE * pools.free(group)}"
        )

    held = np.array(pools.held)[call.lanes.warps.threads[:, :1] // WARPGROUP_SIZE]
    return Blocked(call.lanes.restrict(held != count), describe)
