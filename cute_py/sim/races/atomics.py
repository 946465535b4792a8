"""The order that atomic accesses give: a write releases to whoever acquires its value."""

from __future__ import annotations

import numpy as np

from cute_py.sim.races.clocks import BLOCK, CLUSTER, GPU, SCOPES, VectorClock, WarpClock, WarpId
from cute_py.sim.races.events import Event


class Releases:
    """What the present value of each cell carries, for each group of threads that may take it."""

    def __init__(self) -> None:
        self._carried: dict[int, dict[object, VectorClock]] = {}

    def acquire(self, event: Event, clock: WarpClock) -> None:
        """Let the lanes of an atomic read learn, now or at their next fence."""
        assert event.atomicity is not None
        kind, order, scope, _ = event.atomicity
        if not self._carried or kind == "store":
            return
        for byte, lanes in _lanes_by_byte(event).items():
            carried = self._carried.get(byte, {})
            for level in range(SCOPES[scope] + 1):
                if (knowledge := carried.get(_audience(clock.actor, level))) is None:
                    continue
                if order in ("acquire", "acq_rel"):
                    clock.acquire(lanes, knowledge)
                else:
                    clock.acquire_at_fence(lanes, level, clock.known(lanes).join(knowledge))

    def release(self, event: Event, clock: WarpClock) -> None:
        """Note a write. An update passes on what the old value carried, and a store does not."""
        kind, order, scope, _ = event.atomicity or ("store", "relaxed", "", False)
        if kind == "store" and self._carried:
            for byte in (event.cells * event.size).tolist():
                self._carried.pop(byte, None)
        releases = order in ("release", "acq_rel")
        if event.atomicity is None or not (releases or clock.has_fenced):
            return
        audiences = [_audience(clock.actor, level) for level in range(SCOPES[scope] + 1)]
        for byte, lanes in _lanes_by_byte(event).items():
            carried = self._carried.setdefault(byte, {})
            for audience, old in list(carried.items()):
                if audience != GPU and old.cluster != clock.actor.cluster:
                    del carried[audience]  # those threads have exited
            released = clock.release(lanes) if releases else None
            for level, audience in enumerate(audiences):
                if (knowledge := released or clock.fenced(lanes, level)) is not None:
                    carried[audience] = knowledge.join(carried.get(audience))


def _audience(actor: WarpId, scope: int) -> object:
    return {BLOCK: actor.block, CLUSTER: (actor.cluster,), GPU: GPU}[scope]


def _lanes_by_byte(event: Event) -> dict[int, int]:
    found: dict[int, int] = {}
    lanes = np.broadcast_to(event.lanes, event.cells.shape).tolist()
    for byte, lane in zip((event.cells * event.size).tolist(), lanes, strict=True):
        found[byte] = found.get(byte, 0) | 1 << lane
    return found
