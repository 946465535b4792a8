"""The rules for reusing a barrier: who joins which round must not depend on timing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cute_py.sim.lanes import first
from cute_py.sim.races.clocks import EVERY_LANE, WarpClock, WarpId
from cute_py.sim.races.phases import LaneEvent
from cute_py.sim.races.reports import at

if TYPE_CHECKING:
    from cute_py.sim.machine.execution import Execution


class NamedBarrierChecks:
    """The detector's view of one named barrier: each warp's last arrival in two rounds."""

    def __init__(self) -> None:
        self._previous: dict[WarpId, LaneEvent] = {}
        self._current: dict[WarpId, LaneEvent] = {}
        self._has_waited: dict[WarpId, bool] = {}
        """Whether each warp's last arrival was a wait too."""
        self._threads = 0

    def arrive(self, call: Execution, clock: WarpClock, number: int, waits: bool) -> None:
        """Refuse an arrival that could have come before the previous round was complete."""
        use = LaneEvent.now(call, first(call.mask)[-1])
        own = self._previous.get(clock.actor)
        if own is None or not self._has_waited[clock.actor]:
            known = clock.known(EVERY_LANE)
            for actor, other in self._previous.items():
                if other is not own and not known.lanes(actor, other.time):
                    raise self._too_early(use, other, number)
        self._current[clock.actor] = use
        self._has_waited[clock.actor] = waits

    def complete(self, threads: int) -> None:
        """Begin the next round, now that `threads` have arrived."""
        self._previous, self._current, self._threads = self._current, {}, threads

    def _too_early(self, use: LaneEvent, other: LaneEvent, number: int) -> Exception:
        return use.error(
            f"this arrival at barrier {number} races with the one{at(other.call.site.line)}, "
            f"so either may count among the {self._threads} threads of the earlier round",
            other.paragraph("arrival"),
            use.paragraph("arrival"),
            "Count every warp that takes part. Arrive again only when the last round is known to "
            "be over: after waiting in it, or on a second barrier for a warp that did.",
        )
