"""`cp.async`: the bytes have reached shared memory at the latest when their thread waits."""

from __future__ import annotations

import numpy as np

from cute_py.sim.lanes import Array, Mask, restrict
from cute_py.sim.machine.async_groups import GroupQueue
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.scheduler import may_complete
from cute_py.sim.races.events import AsyncOperation, Event

_COPY = AsyncOperation(
    "cp.async",
    "The thread that issues a cp.async must call `cp_async_commit`, and then `cp_async_wait` with "
    "a `pending` low enough to cover it.",
)


class _Copies(GroupQueue):
    """A warp's unfinished copies."""


@model("cp_async")
def copy(call: Execution, bytes: int) -> None:
    """Read the source now, and leave the destination undefined until the wait."""
    events: list[Event] = []
    data = call.active(_source(call, bytes, events), bytes)
    destination = call.access("dst", bytes)
    events += destination.begin(_COPY, writes=True)
    has_landed = False

    def land() -> None:
        nonlocal has_landed
        if not has_landed:
            destination.put(data)
        has_landed = True

    def finish(lanes: Mask) -> None:
        land()
        for event in events:
            event.end_at_wait(call.warp.clock, lanes)

    lanes = call.mask if call.mask.ndim == 1 else np.asarray(call.mask.any(axis=0))
    call.warp.state(_Copies).issue(lanes, finish)
    may_complete(call.warp, land)


def _source(call: Execution, size: int, events: list[Event]) -> Array:
    """Return (iteration, lane, byte): the first `read` bytes of the source, then zeros."""
    read = call.value("read")
    if restrict(call.mask, (read < 0) | (read > size)) is not None:
        raise call.error(f"a cp.async of {size} bytes reads from 0 to {size} of them")
    readers = restrict(call.mask, read > 0)
    if readers is None:
        return np.zeros(size, np.uint8)
    call = call.only(readers)
    if restrict(readers, read < size) is None:
        source = call.access("src", size)
        events += source.begin(_COPY, writes=False)
        return call.expand(source.fetch())
    lengths = call.active(read)
    whole = call.access("src", size, reach=lengths)
    rows, columns = np.nonzero(np.arange(size) < lengths[:, None])
    owners = np.asarray(whole.lanes)[rows]
    wanted = whole._replace(cells=whole.cells[rows] * size + columns, size=1, lanes=owners)
    data = np.zeros((len(lengths), size), np.uint8)
    events += wanted.begin(_COPY, writes=False)
    data[rows, columns] = wanted.fetch()[:, 0]
    return call.expand(data)


@model("cp_async_commit")
def commit(call: Execution) -> None:
    """Close each thread's group."""
    call.warp.state(_Copies).commit(call.mask)


@model("cp_async_wait")
def wait(call: Execution, pending: int) -> None:
    """Finish each thread's groups, but for the newest `pending`."""
    call.warp.state(_Copies).wait(call.mask, pending)
