"""Bank conflicts and global sectors of an access, as reports that print."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cute_py.analysis import transactions
from cute_py.analysis.accesses import AccessPattern, MemoryLayout, WarpAccesses, warp_accesses
from cute_py.hardware import BANK_BYTES, Space
from cute_py.tensor import DTypeLike

_SHOWN_COLLISIONS = 4


class Collision(NamedTuple):
    """Lanes that are served together and want different words of one bank."""

    bank: int
    """The first of their banks, if they move more than 4 bytes each."""
    lanes: tuple[int, ...]
    offsets: tuple[int, ...]
    """Where each lane's vector starts, in elements."""


@dataclass(frozen=True, repr=False, kw_only=True)
class BankConflicts:
    """The cost of an access in shared memory. It is true if there is a conflict.

    >>> from cute_py.layout import Layout
    >>> report: BankConflicts = bank_conflicts(Layout(32), Layout(32, 2), "f32")
    >>> bool(report), report.ways, report.collisions[0]
    (True, 2, Collision(bank=0, lanes=(0, 16), offsets=(0, 32)))
    """

    wavefronts: int
    ideal: int
    ways: int
    """The most words that lanes served together want from one bank: 1 without conflicts."""
    width: int
    """The bytes that a lane moves at once."""
    worst: tuple[int, int]
    """The warp that loses the most wavefronts in one instruction, and which of its own that is."""
    collisions: tuple[Collision, ...]
    """Those of that instruction, the most lanes first."""

    def __bool__(self) -> bool:
        return self.wavefronts > self.ideal

    def __repr__(self) -> str:
        cost = f"{_count(self.wavefronts, 'wavefront')} of {self.width}-byte accesses"
        if not self:
            return f"no bank conflicts: {cost}"
        lines = [
            f"{self.ways}-way bank conflicts: {cost}, ideally {self.ideal}",
            f"worst is instruction {self.worst[1]} of warp {self.worst[0]}:",
        ]
        more = (self.width - 1) // BANK_BYTES
        for bank, lanes, _ in self.collisions[:_SHOWN_COLLISIONS]:
            banks = f"banks {bank}-{bank + more}" if more else f"bank {bank}"
            lines.append(f"  {banks}: lanes {spell_ranges(lanes)}")
        if len(self.collisions) > _SHOWN_COLLISIONS:
            lines.append(f"  and {len(self.collisions) - _SHOWN_COLLISIONS} more")
        return "\n".join(lines)


@dataclass(frozen=True, repr=False, kw_only=True)
class Sectors:
    """The cost of an access in global memory, summed over its instructions.

    >>> from cute_py.layout import Layout
    >>> report: Sectors = sectors(Layout(32), Layout(32, 2), "f32")
    >>> report.used, report.ideal, report.efficiency
    (8, 4, 0.5)
    """

    used: int
    ideal: int
    """The fewest that would hold the distinct bytes of each instruction."""
    width: int
    """The bytes that a lane moves at once."""
    worst: tuple[int, int]
    """The warp that wastes the most sectors in one instruction, and which of its own that is."""

    @property
    def efficiency(self) -> float:
        """`ideal / used`, which is 1 for a coalesced access."""
        return self.ideal / self.used if self.used else 1.0

    def __repr__(self) -> str:
        cost = f"{_count(self.used, 'sector')} for {self.width}-byte accesses"
        if self.used == self.ideal:
            return f"coalesced: {cost}"
        return (
            f"{self.efficiency:.1%} efficient: {cost}, ideally {self.ideal}\n"
            f"worst is instruction {self.worst[1]} of warp {self.worst[0]}"
        )


def bank_conflicts(
    access: AccessPattern,
    memory: MemoryLayout,
    dtype: DTypeLike | None = None,
    *,
    vector: int | None = None,
    store: bool = False,
) -> BankConflicts:
    """Return the wavefronts that `access` takes if `memory` is shared, and the lanes that collide.

    A layout maps (thread, value) to a column-major index into `memory`, and moves `vector` values
    at once, or one. A pair (tile, layout) is repeated over `memory`, and so is a `TiledCopy`, whose
    atom gives the vector. `store` matters for plain loads and stores; other atoms tell which.

    >>> from cute_py.layout import Layout
    >>> bank_conflicts(Layout(32), Layout((32, 32), (32, 1)), "f32")
    32-way bank conflicts: 32 wavefronts of 4-byte accesses, ideally 1
    worst is instruction 0 of warp 0:
      bank 0: lanes 0-31
    """
    accesses = warp_accesses(access, memory, dtype, vector, store, Space.SHARED, "bank_conflicts")
    ways = transactions.phase_ways(*accesses.lanes(), load=accesses.load)
    worst = int(np.argmax(np.maximum(ways - 1, 0).sum(-1)))
    return BankConflicts(
        wavefronts=int(ways.sum()),
        ideal=int(np.count_nonzero(ways)),
        ways=int(ways.max(initial=1)),
        width=accesses.width,
        worst=accesses.locate(worst),
        collisions=_collisions(accesses, worst),
    )


def sectors(
    access: AccessPattern,
    memory: MemoryLayout,
    dtype: DTypeLike | None = None,
    *,
    vector: int | None = None,
) -> Sectors:
    """Return the 32-byte sectors that `access` touches if `memory` is global.

    The arguments are those of `bank_conflicts`.

    >>> from cute_py.layout import Layout
    >>> sectors(Layout(32), Layout((32, 32), (32, 1)), "f32")
    12.5% efficient: 32 sectors for 4-byte accesses, ideally 4
    worst is instruction 0 of warp 0
    """
    accesses = warp_accesses(access, memory, dtype, vector, False, Space.GLOBAL, "sectors")
    used, ideal = transactions.global_sectors(*accesses.lanes())
    worst = accesses.locate(int(np.argmax(used - ideal)))
    return Sectors(used=int(used.sum()), ideal=int(ideal.sum()), width=accesses.width, worst=worst)


def _collisions(accesses: WarpAccesses, instruction: int) -> tuple[Collision, ...]:
    addresses, active, width = accesses.lanes()
    addresses = addresses[instruction]
    active = active[instruction]
    phases = transactions.phases(addresses, active, width, load=accesses.load)
    groups: dict[tuple[int, int], list[int]] = {}
    for lane in np.flatnonzero(active).tolist():
        bank = transactions.bank(int(addresses[lane]))
        groups.setdefault((int(phases[lane]), bank), []).append(lane)
    found = [
        Collision(bank, tuple(lanes), tuple(accesses.offsets[instruction, lanes, 0].tolist()))
        for (_, bank), lanes in groups.items()
        if np.ptp(addresses[lanes] // BANK_BYTES)
    ]
    return tuple(sorted(found, key=lambda collision: -len(collision.lanes)))


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def spell_ranges(numbers: Sequence[int]) -> str:
    """Abbreviate ascending numbers.

    >>> spell_ranges([0, 1, 2, 3, 7])
    '0-3, 7'
    """
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
