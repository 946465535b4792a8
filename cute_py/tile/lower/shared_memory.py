"""Sharing out shared memory by liveness, and placing the barriers that order accesses to memory.

Lowering leaves markers in the thread-level code. Once it is complete, buffers whose lives do not
meet get the same bytes, and a barrier goes wherever a thread could overtake another's access.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

import cute_py as cute
from cute_py import ir
from cute_py.errors import SourceLine
from cute_py.ir.analysis import ForwardAnalysis
from cute_py.ir.passes import Body
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.passes.dependences import Places

_SMALL_BYTES = 1024
"""A buffer up to this size is not reused, since two that alternate spare a barrier."""

Meeting = Literal["warp", "block"]


@dataclass(eq=False)
class Marker(ir.Group):
    """A place in the code, whose body gets a barrier if one is needed there."""


@dataclass(eq=False)
class Barrier(Marker):
    """All threads that hold tiles meet here."""


@dataclass(eq=False)
class Use(Marker):
    """Threads have accessed a buffer up to here."""

    buffer: ir.SharedBuffer
    owner: Hashable = None
    """Set if each warp has kept to a part of its own, and equal where those parts are."""


@dataclass(eq=False)
class Claim(Use):
    """A buffer is about to be filled anew."""

    by_tma: bool = False
    lasts: bool = False
    """Whether the hardware may use it from the start of the outermost loop to the kernel's end."""


@dataclass(eq=False)
class Touch(Marker):
    """A tile statement is about to access a tensor."""

    buffers: frozenset[object]
    kind: str
    """An atomic's name, "read" or "write". Equal atomics need no barrier between them."""
    route: BitLayout | None = None
    """Which threads access which elements. A fetch has none, since threads meet to await it."""
    in_place: frozenset[object] = frozenset()
    """The other buffers that it overwrites in a call in place."""
    fetches: bool = False
    """Whether it is an atomic whose old values are used, and so show its order."""
    moves_on: bool = False
    """Whether each iteration of its loops stores another tile."""
    box: Hashable = None
    """Outside loops, what is equal for the accesses to one strided box."""

    def conflict(self, earlier: Touch) -> tuple[Meeting, str] | None:
        """Return which threads must not make the two at the same time, and why, if any."""
        commute = self.kind == earlier.kind != "write" and not (self.fetches or earlier.fetches)
        if earlier is self:
            return ("block", "between iterations of an atomic") if self.fetches else None
        if not (commute or self.buffers.isdisjoint(earlier.buffers)):
            meeting: Meeting | None = "block"
            if self.box and self.box == earlier.box and self.route and earlier.route:
                meeting = _sharers(self.route, earlier.route)
            return meeting and (meeting, "between two accesses to {}")
        read, write = (self, earlier) if self.kind == "read" else (earlier, self)
        if not (read.route and write.route) or read.kind != "read":
            return None
        if read.buffers.isdisjoint(write.in_place) or (write is earlier and write.moves_on):
            return None
        meeting = _sharers(read.route, write.route)
        return meeting and (meeting, "as {} may be in place")


def _sharers(a: BitLayout, b: BitLayout) -> Meeting | None:
    """Return the least group of threads that has all that hold an element in either layout."""
    if a.shape != b.shape or a.warps != b.warps or None in a.warps:
        return "block"
    return "warp" if a.lanes != b.lanes or None in a.lanes else None


class OutOfSharedMemory(cute.TraceError):
    """A kernel needs more than a block has. Fewer stages may yet make it fit."""

    excess = 0


def allocate(
    kernel: ir.Kernel, buffers: list[ir.SharedBuffer], early: list[ir.SharedBuffer], limit: int
) -> None:
    """Place `buffers` behind the kernel's others. A producer fills `early` ones at once."""
    lives = _lives(kernel.body, early)
    base = kernel.shared_bytes
    placed: list[ir.SharedBuffer] = []
    line: SourceLine | None = None
    for buffer in sorted(buffers, key=lambda x: -x.bytes):
        if buffer not in lives:
            continue
        first, last, own_line = lives[buffer]
        line = line or own_line
        is_small = buffer.bytes <= _SMALL_BYTES and len(buffers) <= 32
        rivals = [x for x in placed if is_small or (lives[x][0] <= last and first <= lives[x][1])]
        alignment = buffer.facts.divisor
        for start in sorted({0, base, *(x.start + x.bytes for x in rivals)}):
            buffer.start = cute.round_up(max(start, base), alignment)
            if not any(_overlap(buffer, x) for x in rivals):
                break
        placed.append(buffer)
    kernel.shared += placed
    if kernel.shared_bytes > limit:
        error = OutOfSharedMemory(
            f"the kernel's tiles need {kernel.shared_bytes} bytes of shared memory at once, but a "
            f"block on {kernel.arch} has at most {limit}",
            "Use smaller tiles or fewer stages.",
            line,
        )
        error.excess = kernel.shared_bytes - limit
        raise error


def _overlap(a: ir.SharedBuffer, b: ir.SharedBuffer) -> bool:
    return a.start < b.start + b.bytes and b.start < a.start + a.bytes


def _lives(
    body: Body, early: list[ir.SharedBuffer]
) -> dict[ir.SharedBuffer, tuple[int, int, SourceLine | None]]:
    """Return for each buffer the numbers of the first and the last statement of its life."""
    places = Places(body)
    markers: dict[ir.SharedBuffer, list[Use]] = {}
    for statement in places.number:
        if isinstance(statement, Use):
            markers.setdefault(statement.buffer, []).append(statement)
    ends = {x: places.end(x) for x in places.number if isinstance(x, ir.For | ir.Loop)}
    lives = {}
    for buffer, own in markers.items():
        claims = [x for x in own if isinstance(x, Claim)]
        lasts = any(x.lasts for x in claims)
        # A loop needs it throughout unless each iteration fills it anew before it reads it.
        filling = (
            []
            if buffer in early or lasts or not isinstance(own[0], Claim)
            else places.loops(own[0])
        )
        loops = [x for marker in own for x in places.loops(marker) if x not in filling]
        first = min(places.number[x] for x in (*own, *loops))
        last = max(places.number[own[-1]], *(ends[x] for x in loops), 0)
        lives[buffer] = (
            0 if buffer in early else first,
            len(places.number) if lasts else last,
            own[0].line,
        )
    return lives


Pending = frozenset[Marker | ir.SharedBuffer]
"""The accesses that some thread may not have finished, and the buffers used since a proxy fence."""


def _after_barrier(state: Pending) -> Pending:
    return frozenset(x for x in state if not isinstance(x, Marker))


def find_meetings(body: Body, name_of: Callable[[Any], str]) -> dict[Marker, tuple[Meeting, str]]:
    """Return the markers at which threads have to meet, with the reason if a user may wonder.

    A loop whose accesses only conflict with what came before it gets a marker in front.
    """
    hazards = _Hazards(name_of)
    hazards.run(body, frozenset())
    if not hazards.rivals:
        return hazards.meetings
    places = Places(body)
    entries: dict[ir.Statement, Touch] = {}
    for touch, rivals in hazards.rivals.items():
        shared = {loop for rival in rivals for loop in places.loops(rival)}
        if loop := next((x for x in places.loops(touch) if x not in shared), None):
            entries.setdefault(loop, touch)
    again = _Hazards(name_of)
    for entered, touch in entries.items():
        barrier = Barrier([], line=touch.line)
        places.body[entered].insert(places.body[entered].index(entered), barrier)
        again.meetings[barrier] = hazards.meetings[touch]
    again.run(body, frozenset())
    return again.meetings


class _Hazards(ForwardAnalysis[Pending]):
    def __init__(self, name_of: Callable[[Any], str]) -> None:
        super().__init__()
        self._name_of = name_of
        self.meetings: dict[Marker, tuple[Meeting, str]] = {}
        self.rivals: dict[Touch, set[Touch]] = {}
        """The earlier accesses on whose account all threads meet before one."""

    def join(self, first: Pending, second: Pending) -> Pending:
        return first | second

    def transfer(self, statement: ir.Statement, state: Pending) -> Pending:
        if isinstance(statement, Barrier):
            return _after_barrier(state)
        if isinstance(statement, Claim):
            self._claim(statement, state)
        elif isinstance(statement, Touch):
            self._touch(statement, state)
        elif not isinstance(statement, Use):
            return state
        assert isinstance(statement, Marker)
        if self.meetings.get(statement, ("warp",))[0] == "block":
            is_fenced = isinstance(statement, Claim) and statement.by_tma
            state = frozenset() if is_fenced else _after_barrier(state)
        return state.union([statement], [statement.buffer] if isinstance(statement, Use) else [])

    def _touch(self, touch: Touch, state: Pending) -> None:
        conflicts = {x: y for x in state if isinstance(x, Touch) and (y := touch.conflict(x))}
        reasons = {x: reason for x, (meeting, reason) in conflicts.items() if meeting == "block"}
        if reasons:
            names = sorted(f"`{self._name_of(x)}`" for x in touch.buffers or touch.in_place)
            self.meetings[touch] = "block", min(reasons.values()).format(" or ".join(names))
            self.rivals.setdefault(touch, set()).update(reasons)
        elif conflicts:
            self.meetings.setdefault(touch, ("warp", ""))

    def _claim(self, claim: Claim, state: Pending) -> None:
        earlier = [x for x in state if isinstance(x, Use) and _overlap(x.buffer, claim.buffer)]
        is_own = all(
            x.buffer is claim.buffer and x.owner == claim.owner is not None for x in earlier
        )
        unfenced = (x for x in state if isinstance(x, ir.SharedBuffer) and claim.by_tma)
        if (earlier and not is_own) or any(_overlap(x, claim.buffer) for x in unfenced):
            self.meetings[claim] = "block", ""
        elif earlier and not claim.lasts:  # a warp meets anyway once TMA has freed its slot
            self.meetings.setdefault(claim, ("warp", ""))
