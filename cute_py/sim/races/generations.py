"""The rules for reusing a barrier: who joins which round must not depend on timing."""

from __future__ import annotations

from cute_py.sim.lanes import Mask, first, spell_ranges
from cute_py.sim.machine.execution import Execution, Site
from cute_py.sim.races.clocks import EVERY_LANE, Actor, Clock
from cute_py.sim.races.phases import Use
from cute_py.sim.races.reports import at


class _Visitors(dict[Site, Mask]):
    """The lanes with which a warp first came to each barrier."""


def require_same_lanes(call: Execution) -> None:
    """Refuse a barrier that live lanes skip, or in a loop that only some lanes have left.

    The compiler unrolls such a loop as if the lanes agreed, and they then reach different copies.
    """
    call.require_whole_warp(but_for_exited=True)
    before = call.warp.state(_Visitors).setdefault(call.site, call.mask)
    if before is not call.mask and (gone := (before & ~call.mask).nonzero()[-1].tolist()):
        raise call.error(
            f"{call.site.name} needs the whole warp, but lanes {spell_ranges(gone)} have left its "
            "loop, which is undefined",
            "Give all lanes the same number of iterations, and put an `if` round the work instead.",
        )


class Generations:
    """The detector's view of one named barrier: each warp's last arrival in two rounds."""

    def __init__(self) -> None:
        self._previous: dict[Actor, Use] = {}
        self._current: dict[Actor, Use] = {}
        self._threads = 0

    def arrive(self, call: Execution, clock: Clock, number: int) -> None:
        """Refuse an arrival that could have come before the previous round was complete."""
        use = Use.now(call, first(call.mask)[-1])
        own = self._previous.get(clock.actor)
        if own is None or own.call.site.name == "barrier_arrive":  # else it waited for that round
            known = clock.known(EVERY_LANE)
            for actor, other in self._previous.items():
                if other is not own and not known.lanes(actor, other.time):
                    raise self._too_early(use, other, number)
        self._current[clock.actor] = use

    def complete(self, threads: int) -> None:
        """Begin the next round, now that `threads` have arrived."""
        self._previous, self._current, self._threads = self._current, {}, threads

    def _too_early(self, use: Use, other: Use, number: int) -> Exception:
        return use.error(
            f"this arrival at barrier {number} races with the one{at(other.call.site.line)}, "
            f"so either may count among the {self._threads} threads of the earlier round",
            other.paragraph("arrival"),
            use.paragraph("arrival"),
            "Count every warp that takes part. Arrive again only when the last round is known to "
            "be over: after waiting in it, or on a second barrier for a warp that did.",
        )
