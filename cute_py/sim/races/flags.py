"""Explains a race that an atomic flag or counter seems meant to prevent."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cute_py.errors import SourceLine
from cute_py.sim.races.clocks import EVERY_LANE, RELEASED, SCOPES, VectorClock, as_bits

if TYPE_CHECKING:
    from cute_py.sim.machine.execution import Execution
    from cute_py.sim.machine.hierarchy import ThreadBlock
    from cute_py.sim.machine.memory import Atomicity
    from cute_py.sim.races.events import Race

_SCOPE_NAMES = list(SCOPES)


class _Write(NamedTuple):
    """An atomic write, and the widest scope to which it releases, if any."""

    line: SourceLine | None
    scope: int | None


class _LastWrites(dict[tuple[int, ...], _Write]):
    """Each block's last atomic write. The grid keeps them, since a report may come much later."""


class _LastRead:
    """A block's last atomic whose result is used."""

    line: SourceLine | None = None


def note(call: Execution, atomicity: Atomicity) -> None:
    """Remember an atomic, for the wording of reports alone."""
    clock, block = call.warp.clock, call.warp.block
    if clock is None:
        return
    if atomicity.is_observed:
        block.state(_LastRead).line = call.site.line
    if atomicity.kind != "load":
        scope: int | None = SCOPES[atomicity.scope]
        if atomicity.order not in ("release", "acq_rel"):
            fence = clock.widest_fence(as_bits(call.mask) if call.mask.ndim == 1 else EVERY_LANE)
            scope = None if fence is None else min(fence, SCOPES[atomicity.scope])
        block.cluster.grid.state(_LastWrites)[block.index] = _Write(call.site.line, scope)


def missing_order(race: Race, block: ThreadBlock) -> str | None:
    """Say what keeps the atomics from ordering `race`, whose later event is in `block`."""
    earlier = race.earlier
    write = block.cluster.grid.state(_LastWrites).get(earlier.actor.block)
    read = block.state(_LastRead).line
    if write is None or read is None or earlier.atomicity or earlier.operation:
        return None
    reach = earlier.actor.reach(race.later.actor)
    scope = f'scope="{_SCOPE_NAMES[reach]}"'

    def covers(knowledge: VectorClock) -> bool:
        return bool(knowledge.lanes(earlier.actor, earlier.time, RELEASED) >> race.earlier_lane & 1)

    clocks = [warp.clock for warp in block.warps if warp.clock]
    if any(covers(knowledge) for clock in clocks for knowledge in clock.unacquired):
        return (
            f"An acquire is missing: the first access was released, but the atomic at {read} is "
            f'relaxed. Follow it with `memory_fence({scope})`, or give it order="acquire".'
        )
    if earlier.actor.block != block.index and any(covers(c.known(EVERY_LANE)) for c in clocks):
        return "Only another thread of this block has acquired it. Add `sync_threads` after that."
    meant = f"If the atomic at {write.line} is meant to order them,"
    if write.scope is None:
        return (
            f"{meant} a release is missing. Have its own thread call `memory_fence({scope})` "
            'just before it, or give it order="release".'
        )
    if write.scope < reach:
        return (
            f'{meant} its release is too narrow: scope="{_SCOPE_NAMES[write.scope]}" does not '
            f"hold both threads. The atomic, and a `memory_fence` before it, need {scope}."
        )
    return (
        f"{meant} do the first access, then `sync_threads`, then that thread's `memory_fence` or "
        f"release. The second access must follow an acquire of its value, with {scope}."
    )
