"""`cp.async`: the bytes have reached shared memory at the latest when their thread waits."""

import functools

import numpy as np

from cute_py.sim.lanes import restrict
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.scheduler import AsyncGroups, may_complete
from cute_py.sim.races.events import AsyncOperation, Event

_COPY = AsyncOperation(
    "cp.async",
    "The thread that issues a cp.async must call `cp_async_commit`, and then `cp_async_wait` with "
    "a `pending` low enough to cover it.",
)


@model("cp_async")
def copy(call: Execution, bytes: int) -> None:
    """Read the source now, and leave the destination undefined until the wait."""
    data, events = _read_source(call, bytes)
    destination = call.access("dst", bytes)
    events += destination.record(writes=True, operation=_COPY)
    rows = call.active(data, bytes)
    land = functools.cache(lambda: destination.put(rows))
    lanes = call.mask if call.mask.ndim == 1 else np.asarray(call.mask.any(axis=0))
    call.warp.state(AsyncGroups, "cp.async").issue(lanes, land, events)
    may_complete(call.warp, land)


def _read_source(call: Execution, size: int) -> tuple[np.ndarray, list[Event]]:
    """Return (iteration, lane, byte), the first `read` bytes and then zeros, and their events."""
    read = call.value("read")
    if restrict(call.mask, (read < 0) | (read > size)) is not None:
        raise call.error(f"a cp.async of {size} bytes reads from 0 to {size} of them")
    readers = restrict(call.mask, read > 0)
    if readers is None:
        return np.zeros(size, np.uint8), []
    call = call.only(readers)
    if restrict(readers, read < size) is None:
        source = call.access("src", size)
        return call.expand(source.fetch()), source.record(writes=False, operation=_COPY)
    lengths = call.active(read)
    whole = call.access("src", size, reach=lengths)
    rows, columns = np.nonzero(np.arange(size) < lengths[:, None])
    owners = np.asarray(whole.lanes)[rows]
    source = whole._replace(cells=whole.cells[rows] * size + columns, size=1, lanes=owners)
    data = np.zeros((len(lengths), size), np.uint8)
    data[rows, columns] = source.fetch()[:, 0]
    return call.expand(data), source.record(writes=False, operation=_COPY)


@model("cp_async_commit")
def commit(call: Execution) -> None:
    call.warp.state(AsyncGroups, "cp.async").commit(call.mask)


@model("cp_async_wait")
def wait(call: Execution, pending: int) -> None:
    call.warp.state(AsyncGroups, "cp.async").wait(call.mask, pending, call.warp.clock)
