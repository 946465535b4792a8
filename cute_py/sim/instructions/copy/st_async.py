"""`st.async`: the value is read at once, and lands at the latest when its barrier is waited for."""

from functools import partial

import numpy as np

from cute_py.sim.instructions.sync.mbarrier import find_barrier
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.races.events import AsyncOperation, Event

_STORE = AsyncOperation(
    "st.async", "It is over only for threads that have waited for its phase of the mbarrier."
)


@model("async_store")
def store(call: Execution, bytes: int) -> None:
    """Send each lane's value to the block of its `rank`, to complete on the barrier there."""
    (values,) = call.get_bytes("value")
    for lane in call.lanes:
        peer = call.peer(call.integer("rank", lane), lane)
        barrier = find_barrier(call, lane, peer, for_copy=True)
        position = call.checked_position("address", lane, bytes, bytes)
        target = call.lane_access(lane, peer.shared, np.array([position // bytes]), bytes)
        last: list[Event] = peer.state(list, ("last st.async", position))
        for event in last:
            # A lane may overwrite a store that it knows has landed, though it could not read it.
            known = call.event(lane).clock.known(1 << lane)
            if event.timeline is not None and known.count(event.timeline) >= event.epoch:
                event.writes = False
        last[:] = events = target.record(writes=True, operation=_STORE)
        barrier.start_copy(call, lane, bytes, partial(target.put, values[lane]), events)
