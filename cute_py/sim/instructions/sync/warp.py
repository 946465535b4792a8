"""Shuffles, votes, `elect` and `redux`. None of them orders accesses to memory."""

import numpy as np

from cute_py.analysis import spell_ranges
from cute_py.hardware import WARP_SIZE
from cute_py.ir import OPERATIONS
from cute_py.sim.lanes import ALL, LANES, first, first_lane
from cute_py.sim.machine.execution import KEEP_ALL_RUNNING, Execution, model


@model("shuffle")
def shuffle(call: Execution, mode: str, control: int) -> None:
    """Give each lane the value of its source lane, or its own if that is past the limit."""
    call.require_whole_warp(but_for_exited=True)
    operand = call.value("lane") % WARP_SIZE
    clamp = control % WARP_SIZE
    segment = (control >> 8) % WARP_SIZE
    limit = LANES & segment | clamp & ~segment
    if mode == "idx":
        source = LANES & segment | operand & ~segment
    elif mode == "bfly":
        source = LANES ^ operand
    else:
        source = LANES - operand if mode == "up" else LANES + operand
    source = np.where(source >= limit if mode == "up" else source <= limit, source, LANES)
    source = np.broadcast_to(source, call.site.shape)
    if call.mask is not ALL and (absent := call.mask & ~call.mask[source]).any():
        place = first(absent)
        problem = f"this needs the value of lane {source[place]}, which does not execute it"
        raise call.error(problem, KEEP_ALL_RUNNING, lane=place[-1])
    call.set_bytes("result", np.take_along_axis(call.get_bytes("value"), source[..., None], 1))


@model("vote")
def vote(call: Execution, mode: str) -> None:
    """Combine a bool of each lane that has not exited."""
    call.require_whole_warp(but_for_exited=True)
    flags = call.values("value") & call.mask
    if mode == "ballot":
        result = (flags << LANES).sum(axis=1).astype(np.uint32)
    else:
        result = flags.any(axis=1) if mode == "any" else (flags == call.mask).all(axis=1)
    call.set_result("result", result[0] if len(result) == 1 else result[:, None])


@model("redux")
def redux(call: Execution, operation: str) -> None:
    threads = call.warp.grid.kernel.threads
    missing = ~call.mask & (call.warp.id.index * WARP_SIZE + LANES < threads)
    if missing.any():
        lanes = spell_ranges(np.flatnonzero(missing).tolist())
        raise call.error(
            f"this needs the whole warp, but lanes {lanes} do not execute it", KEEP_ALL_RUNNING
        )
    values = call.values("value")[:, call.mask]
    combine = OPERATIONS[operation]
    assert isinstance(combine, np.ufunc)
    result = combine.reduce(values, axis=1, dtype=values.dtype)
    call.set_result("result", result[0] if len(result) == 1 else result[:, None])


@model("elect")
def elect(call: Execution) -> None:
    """Pick the first lane."""
    call.require_whole_warp(but_for_exited=True)
    call.set_result("elected", np.equal(LANES, first_lane(call.mask)))


@model("first_lane")
def broadcast_first_lane(call: Execution) -> None:
    """Give all lanes the value of lane 0."""
    call.require_whole_warp(but_for_exited=True)
    if not call.mask[0]:
        raise call.error("this reads a value from lane 0, which has exited")
    value = call.value("value")
    call.set_result("result", value[0] if value.ndim else value)


@model("unfused_add")
def unfused_add(call: Execution) -> None:
    """Add, and round to nearest."""
    call.set_result("result", call.value("a") + call.value("b"))
