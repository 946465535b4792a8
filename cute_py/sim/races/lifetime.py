"""A block's shared memory exists only from its start to its exit, which peers must respect."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cute_py.errors import RaceError, SourceLine
from cute_py.sim.races.clocks import VectorClock, joined
from cute_py.sim.races.reports import side

if TYPE_CHECKING:
    from cute_py.sim.machine.hierarchy import ThreadBlock, Warp

KEEP_ALIVE = (
    "Keep each block alive while others address it: end with `sync_cluster`, or have it wait "
    "for every arrival that it is sent."
)


class _Visits(dict[tuple["Warp", int], tuple[int, SourceLine | None]]):
    """The time and the line of each peer thread's last access to a block."""


def visit(block: ThreadBlock, warp: Warp, lane: int, line: SourceLine | None) -> None:
    """Note that a lane of a peer addresses `block`, which it must know to have started."""
    if warp.clock is None or warp.block is block:
        return
    visits = block.state(_Visits)
    if (warp, lane) not in visits:
        known = warp.clock.known(1 << lane)
        if not any(host.clock and known.lanes(host.clock.actor, 1) for host in block.warps):
            raise warp.error(
                line,
                lane,
                f"this addresses block {block.index}, which may not have started",
                "Call `sync_cluster` before the first access to another block.",
                RaceError,
            )
    visits[warp, lane] = (warp.clock.time, line)


def knowledge_at_exit(block: ThreadBlock) -> VectorClock:
    """Return what some thread of `block` knew when it exited."""
    return joined(warp.clock.release() for warp in block.warps if warp.clock)


def check_exit(block: ThreadBlock) -> None:
    """Refuse an exit that does not follow all that peers did in the block."""
    if not (visits := block.state(_Visits)):
        return
    known = knowledge_at_exit(block)
    for (warp, lane), (time, line) in visits.items():
        if warp.clock and not known.lanes(warp.clock.actor, time) >> lane & 1:
            problem = f"this may reach the shared memory of block {block.index} after its exit"
            advice = f"{side('access', warp.clock.actor, lane, line)}\n{KEEP_ALIVE}"
            raise warp.error(line, lane, problem, advice, RaceError)
