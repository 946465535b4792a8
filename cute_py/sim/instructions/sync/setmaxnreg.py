"""`setmaxnreg`: warpgroups move registers through their block's pool."""

import functools
from collections import defaultdict
from typing import NamedTuple

from cute_py.atoms import setmaxnreg
from cute_py.errors import RaceError
from cute_py.hardware import WARP_SIZE, WARPS_PER_GROUP
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.hierarchy import Task, Warp

_WHOLE_GROUP = "All four warps of a warpgroup must ask for the same. Branch on `warpgroup_idx()`."


class _RegisterRequest(NamedTuple):
    registers: int
    epoch: int  # of its warp, if the checks are on


class _Pool:
    """By warp: its requests, and the registers per thread that it has gained since entry."""

    def __init__(self) -> None:
        self.requests: defaultdict[Warp, list[_RegisterRequest]] = defaultdict(list)
        self.extra: dict[Warp, int] = {}

    def free(self) -> int:
        """Return the registers per thread that one warp could take."""
        return -sum(self.extra.values())


@model("set_max_registers")
def set_max_registers(call: Execution, count: int, increase: bool) -> Task[None]:
    """Give registers to the block's pool, or wait until other warps have given enough."""
    call.require_whole_warp()
    pool = call.warp.block.state(_Pool)
    at_entry = setmaxnreg.registers_at_entry(call.warp.grid.kernel.threads)
    held = at_entry + pool.extra.get(call.warp, 0)
    if count != held and (count > held) != increase:
        raise call.error(
            f"setmaxnreg cannot {'raise' if increase else 'lower'} the registers from {held} to "
            f"{count}",
            f"A count above the {at_entry} that a thread starts with raises them, and any other "
            "lowers them.",
        )
    _note_request(call, pool, count)
    yield from call.wait_until(
        lambda: count - held <= pool.free(),
        lambda: (
            f"setmaxnreg is overdrawn: going from {held} to {count} registers per thread takes "
            f"{WARP_SIZE * (count - held)} for a warp, and the pool has {WARP_SIZE * pool.free()}"
        ),
    )
    pool.extra[call.warp] = count - at_entry


def _note_request(call: Execution, pool: _Pool, count: int) -> None:
    """Refuse a request that differs from the warpgroup's, or that may overtake its last one."""
    warp = call.warp
    number = len(pool.requests[warp])
    start = warp.id.index - warp.id.index % WARPS_PER_GROUP
    for other in warp.block.warps[start : start + WARPS_PER_GROUP]:
        theirs = pool.requests[other]
        if len(theirs) > number and theirs[number].registers != count:
            raise call.error(
                f"warp {warp.id.index} asks for {count} registers, but warp {other.id.index} for "
                f"{theirs[number].registers}",
                _WHOLE_GROUP,
            )
        if number and other is not warp and warp.clock:
            known = warp.clock.known()
            if len(theirs) < number or not known.covered_lanes(other.id, theirs[number - 1].epoch):
                problem = f"this setmaxnreg races with the previous one of warp {other.id.index}"
                raise call.error(problem, "Put `sync_warpgroup` between the two.", RaceError)
        warp.block.at_exit.append(functools.partial(_check_made, call, other, theirs, number))
    pool.requests[warp].append(_RegisterRequest(count, warp.clock.epoch if warp.clock else 0))


def _check_made(call: Execution, other: Warp, made: list[_RegisterRequest], number: int) -> None:
    if len(made) <= number:
        raise call.error(f"warp {other.id.index} does not execute this setmaxnreg", _WHOLE_GROUP)
