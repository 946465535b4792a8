"""`st.async`: the value is read at once, and lands at the latest when its barrier is waited for."""

from __future__ import annotations

from functools import partial

import numpy as np

from cute_py.sim.instructions.sync.mbarrier import find_barrier
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import Access
from cute_py.sim.races.events import AsyncOperation, Event

_STORE = AsyncOperation(
    "st.async", "It is over only for threads that have waited for its phase of the mbarrier."
)


class _LastStores(dict[int, list[Event]]):
    """The last `st.async` to each position of a block's shared memory."""


@model("async_store")
def store(call: Execution, bytes: int) -> None:
    """Aim each lane's value at the barrier in the block of its `rank`."""
    (values,) = call.get_bytes("value")
    for lane in call.mask.nonzero()[0].tolist():
        peer = call.peer(call.integer("rank", lane), lane)
        barrier = find_barrier(call, lane, peer, for_copy=True)
        position = call.checked_position("address", lane, bytes, bytes)
        cells, last = np.array([position // bytes]), peer.state(_LastStores)
        target = Access(peer.shared, cells, bytes, call.warp, lane, call.site.line)
        _retire(call, lane, last.get(position, []))
        last[position] = events = target.begin(_STORE, writes=True)
        barrier.await_copy(call, lane, bytes, partial(target.put, values[lane]), events)


def _retire(call: Execution, lane: int, events: list[Event]) -> None:
    """Let a lane overwrite a store that it knows to have landed, though it could not read it."""
    for event in events:
        clock, signal = call.warp.clock, event.signal
        if clock and signal is not None and clock.known(1 << lane).count(signal) >= event.time:
            event.writes = False
