"""Registers that an unfinished `wgmma` uses, and that nothing else may touch until its wait."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cute_py.errors import RaceError, SourceLine
from cute_py.ir import Registers
from cute_py.sim.lanes import ALL, Array, Mask, first
from cute_py.sim.machine.registers import gather, scatter
from cute_py.sim.races.reports import side

if TYPE_CHECKING:
    from cute_py.sim.machine.hierarchy import Warp


class InFlightRegisters(NamedTuple):
    """Part of a register array, in the `role` that it has in the wgmma at `line`."""

    storage: Array
    flags: Array
    role: str
    line: SourceLine | None


def claim(warp: Warp, storage: Array, places: Array, role: str, line: SourceLine | None) -> None:
    """Set the elements at `places` aside until `release`."""
    flags = np.zeros(storage.shape, bool)
    scatter(flags, places, True, ALL)
    # The claim keeps its storage alive, so the identity stays unique.
    warp.claims.setdefault(id(storage), []).append(InFlightRegisters(storage, flags, role, line))


def release(warp: Warp, storage: Array) -> None:
    """End the oldest claim on `storage`, since a warp's wgmmas finish in order."""
    claims = warp.claims[id(storage)]
    del claims[0]
    if not claims:
        del warp.claims[id(storage)]


def check_unclaimed(
    warp: Warp,
    registers: Registers,
    index: Any,
    mask: Mask,
    line: SourceLine | None,
    role: str | None = None,
) -> None:
    """Refuse to touch claimed elements, unless another wgmma gives them the same `role`."""
    storage = warp.registers[registers]
    if warp.unfenced is not None:
        _check_fenced(warp, registers, index, mask, line, role)
    for held in warp.claims.get(id(storage), ()):
        if held.role == role:
            continue
        faults = gather(held.flags, index) & mask
        if faults.any():
            place = first(faults)
            element = np.broadcast_to(index, faults.shape)[place]
            name = warp.block.cluster.kernel.name_of(registers)
            problem = (
                f"this uses register {element} of `{name}` while it is the {held.role} "
                f"of the unfinished wgmma at {held.line}"
            )
            advice = (
                f"{_side('wgmma', warp, place[-1], held.line)}\n"
                "First commit it, and call `wgmma_wait` with a `pending` low enough to cover it."
            )
            raise warp.error(line, place[-1], problem, advice, RaceError)


def _check_fenced(
    warp: Warp,
    registers: Registers,
    index: Any,
    mask: Mask,
    line: SourceLine | None,
    role: str | None,
) -> None:
    """Note an ordinary use of registers, or refuse a wgmma that follows one with no fence."""
    assert warp.unfenced is not None
    storage = warp.registers[registers]
    touched = warp.unfenced.get(registers)
    if role is None:
        flags = np.zeros(storage.shape, bool) if touched is None else touched.flags
        scatter(flags, index, True, mask)
        warp.unfenced[registers] = InFlightRegisters(storage, flags, "", line)
    elif touched is not None and (faults := gather(touched.flags, index)).any():
        name, lane = warp.block.cluster.kernel.name_of(registers), first(faults)[-1]
        problem = f"the {role} `{name}` of this wgmma was used at {touched.line}, after the fence"
        advice = f"{_side('use', warp, lane, touched.line)}\nPut a wgmma fence between the two."
        raise warp.error(line, lane, problem, advice, RaceError)


def _side(what: str, warp: Warp, lane: int, line: SourceLine | None) -> str:
    assert warp.clock is not None
    return side(what, warp.clock.actor, lane, line)
