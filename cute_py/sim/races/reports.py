"""The wording of races: both threads, the element, and the synchronisation that is missing."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cute_py.errors import RaceError, SimulationError, SourceLine, UninitializedError
from cute_py.hardware import WARP_SIZE, Space
from cute_py.sim.races import flags
from cute_py.sim.races.clocks import BLOCK, CLUSTER, EXECUTED, NEVER, RELEASED, WarpClock, WarpId
from cute_py.sim.races.events import Event, Race, needed_rows, unknown_lanes

if TYPE_CHECKING:
    from cute_py.sim.lanes import Array
    from cute_py.sim.machine.memory import Access

_WIDTH = 96


@dataclass
class Postponed:
    """A cluster's first uninitialised read.

    The run goes on for a while: if the write merely comes later, the race with it says more.
    """

    error: SimulationError | None = None


def side(what: str, actor: WarpId, lane: int, line: SourceLine | None) -> str:
    """Return a paragraph that names one party of a race."""
    who = f"  {what} by block {actor.block}, warp {actor.warp}, lane {lane}{at(line)}"
    return f"{who}\n      {line.text}" if line and line.text else who


def at(line: SourceLine | None) -> str:
    """Return the words that place something at `line`, if that is known."""
    return f" at {line}" if line else ""


def note_uninitialised(access: Access, byte: int) -> None:
    """Note that byte number `byte` of all that `access` reads holds no value."""
    postponed = access.warp.block.cluster.state(Postponed)
    if postponed.error is None:
        which, within = divmod(byte, access.size)
        problem = f"this reads {access.element(which, within)}, which is uninitialised"
        advice = "Write it first, with a barrier in between if another thread does that."
        postponed.error = access.error(which, problem, advice, UninitializedError)


def check_stored(access: Access, data: Array) -> None:
    """Refuse a finished store in which two lanes gave one cell different values."""
    stored = access.fetch()
    if isinstance(access.lanes, int) or stored.tobytes() == data.tobytes():
        return
    data = data.reshape(stored.shape)
    for which in np.flatnonzero((stored != data).any(axis=1)).tolist():
        lane, differs = access.lanes[which], (data != data[which]).any(axis=1)
        rivals = access.lanes[(access.cells == access.cells[which]) & differs]
        if len(rivals := rivals[rivals != lane]):
            problem = (
                f"lanes {lane} and {rivals[0]} of warp {access.warp.index} write different values "
                f"to {access.element(which)} at once"
            )
            advice = "Let one lane write it, or combine the values with `cute.atomic`."
            raise access.error(which, problem, advice, RaceError)


def race_error(access: Access, race: Race, clock: WarpClock) -> SimulationError:
    """Return the report of `race`, whose later event is `access`."""
    earlier, later = race.earlier, race.later
    other = _name(earlier)
    if earlier.operation and np.broadcast_to(earlier.time, WARP_SIZE)[race.earlier_lane] == NEVER:
        other = f"unfinished {other}"
    problem = (
        f"this {_name(later)} of {access.element(race.which, race.byte)} "
        f"races with the {other}{at(earlier.line)}"
    )
    advice = [
        side(_name(earlier), earlier.actor, race.earlier_lane, earlier.line),
        side(_name(later), later.actor, race.later_lane, later.line),
        *(textwrap.fill(line, _WIDTH) for line in _missing(race, clock, access).splitlines()),
    ]
    return access.error(race.which, problem, "\n".join(advice), RaceError)


def _name(event: Event) -> str:
    if event.operation is not None:
        return f"{event.operation.name}'s {'write' if event.writes else 'read'}"
    if event.atomicity is not None:
        return f"atomic {event.atomicity.kind}"
    return "write" if event.writes else "read"


def _missing(race: Race, clock: WarpClock, access: Access) -> str:
    earlier, later = race.earlier, race.later

    def lacks(row: int) -> bool:
        unknown = unknown_lanes(earlier, later, clock, row)
        return unknown is not None and bool(unknown[race.later_lane] >> race.earlier_lane & 1)

    if earlier.atomicity and later.atomicity:
        return "Give both atomics a `scope` that holds both threads."
    fence = (
        f"Each thread that makes the {_name(earlier)} must call `fence_proxy_async` after it, "
        "and before the barrier or arrival that follows."
    )
    if not lacks(EXECUTED):
        if RELEASED in needed_rows(earlier, later) and lacks(RELEASED):
            return (
                "Only a relaxed or remote arrival lies between them, which publishes no data. "
                "Use `sync_cluster`, or call `memory_fence` before arriving."
            )
        return f"A proxy fence is missing. {fence}"
    is_near = earlier.actor.reach(later.actor) == BLOCK or access.memory.space is Space.SHARED
    if is_near and (elected := _lane_that_went_ahead(race, clock)) is not None:
        return (
            f"Lane {elected} of warp {earlier.actor.warp} has signalled since, but only for itself "
            f"and not for lane {race.earlier_lane}. Put `sync_warp` before its arrival or release."
        )
    advice = _between_threads(race, access)
    if earlier.operation is not None:
        is_own = (earlier.actor, race.earlier_lane) == (later.actor, race.later_lane)
        has_own_barrier = earlier.signal or (earlier.bypasses and earlier.writes)
        advice = [earlier.operation.advice, *([] if is_own or has_own_barrier else advice)]
    if later.bypasses and not earlier.bypasses:
        advice.append(fence)
    if later.bypasses and later.writes:
        advice.append(
            "Refill a stage only when all readers, in every block it reaches, released it."
        )
    if later.operation is not None and later.writes and not earlier.writes:
        advice.append(f"If the read is meant to see this copy: {later.operation.advice}")
    return "\n".join(advice)


def _lane_that_went_ahead(race: Race, clock: WarpClock) -> int | None:
    """Return another lane of the earlier warp, which the later thread knows to be past it."""
    earlier = race.earlier
    if earlier.signal is not None or earlier.actor == race.later.actor:
        return None
    time = int(np.broadcast_to(earlier.time, WARP_SIZE)[race.earlier_lane])
    lanes = clock.known(1 << race.later_lane).lanes(earlier.actor, time)
    return (lanes & -lanes).bit_length() - 1 if lanes else None


def _between_threads(race: Race, access: Access) -> list[str]:
    """Return the ways to order the two threads."""
    earlier, later, block = race.earlier, race.later, access.warp.block
    is_plain = not any(event.atomicity or event.operation for event in (earlier, later))
    may_be_update = is_plain and earlier.writes != later.writes
    use_atomic = (
        'use `cute.atomic(tensor, index).add(1)`, or for a tile `tile.store(..., atomic="add")`.'
    )
    if may_be_update and later.writes and earlier.footprint == later.footprint:
        return [f"Both threads read and write this element. Leave it to one, or {use_atomic}"]
    is_local = earlier.actor.block == later.actor.block
    is_shared = access.memory.space is Space.SHARED
    advice = [_barrier(earlier.actor, later.actor, is_shared, len(block.warps))]
    if order := flags.missing_order(race, block):
        return [*advice, order] if is_local or is_shared else [order]
    if may_be_update and is_local and earlier.line == later.line:
        advice.append(f"If both threads update this element, {use_atomic}")
    return advice


def _barrier(a: WarpId, b: WarpId, is_shared: bool, warps: int) -> str:
    if a == b:
        wider = ", or `sync_threads` if other warps do the same" * (warps > 1)
        return f"The lanes of a warp need not run in step: put `sync_warp` between the two{wider}."
    if a.reach(b) == BLOCK:
        return "Put a barrier between the two: `sync_threads`, a named barrier or an mbarrier."
    if a.reach(b) == CLUSTER and is_shared:
        return "Put `sync_cluster` between the two, or have each block release the stage first."
    return (
        "Blocks run in no order. Give each its own elements, or use `cute.atomic`: for the data, "
        'or for a flag that one block sets with order="release" after `sync_threads`, and the '
        'other reads with order="acquire".'
    )
