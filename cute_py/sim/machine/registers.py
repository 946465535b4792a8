"""Register arrays, stored as (element, lane): their bounds, and their hazards with `wgmma`."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from cute_py.errors import OutOfBoundsError, RaceError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Fragment
from cute_py.sim.lanes import ALL, LANES, Mask, first, first_lane
from cute_py.sim.machine.expressions import ExprCompiler, Lifetime
from cute_py.sim.machine.hierarchy import InFlightRegisters, Warp
from cute_py.tensor import DType


def poison(dtype: DType) -> Any:
    """Return what fresh registers hold: a value that shows in any result that depends on it."""
    if dtype.is_integer:
        return np.frombuffer(b"\xcd" * dtype.numpy.itemsize, dtype.numpy)[0]
    return dtype.numpy.type(np.nan)


@dataclass(slots=True)
class RegisterView:
    """The elements at `index`, in the lanes of `mask`. A fragment is (iteration, element, lane)."""

    storage: np.ndarray
    index: np.ndarray
    mask: Mask

    def read(self) -> np.ndarray:
        index = self.index
        if index.ndim == 0 or index.shape[-1] == 1:  # the same in all lanes
            return self.storage.take(index[..., 0] if index.ndim else index, axis=0)
        return np.asarray(self.storage[index, LANES])

    def write(self, values: np.ndarray | bool) -> None:
        index = self.index
        if self.mask is ALL and (index.ndim == 0 or index.shape[-1] == 1):
            self.storage[index[..., 0] if index.ndim else index] = values
        else:
            places, values, mask = np.broadcast_arrays(index * WARP_SIZE + LANES, values, self.mask)
            self.storage.reshape(-1)[places[mask]] = values[mask]

    def flagged(self, flags: np.ndarray | None = None) -> np.ndarray:
        """Set its flags in an array that has one for each register, and return that."""
        flags = np.zeros(self.storage.shape, bool) if flags is None else flags
        RegisterView(flags, self.index, self.mask).write(True)
        return flags

    def overlap(self, flags: np.ndarray) -> np.ndarray:
        return np.asarray(RegisterView(flags, self.index, self.mask).read() & self.mask)


class RegisterOperand:
    """A fragment of a register array, or the one element at its `start` if it has no offsets."""

    def __init__(self, compiler: ExprCompiler, fragment: Fragment, line: SourceLine | None) -> None:
        self._registers = fragment.registers
        self._line = line
        self._start = compiler.evaluator(fragment.start)
        self._offsets = np.array(fragment.offsets)[:, None] if fragment.offsets else None
        self._constant_index = None
        if compiler.lifetime(fragment.start) is Lifetime.KERNEL:
            index = self._spread(compiler.constants[fragment.start])
            if index.min() >= 0 and index.max() < (self._registers.size or 0):
                self._constant_index = index

    def view(self, warp: Warp, mask: Mask, role: str | None = None) -> RegisterView:
        """Return the registers, having checked the use. A wgmma's `role` puts them in flight."""
        index = self._constant_index
        if index is None:
            index = self._checked_index(warp, mask)
        view = RegisterView(warp.registers[self._registers], index, mask)
        if warp.unfenced is not None:
            self._check_fenced(warp, view, role)
            self._check_not_in_flight(warp, view, role)
            if role is not None:
                held = InFlightRegisters(view.storage, view.flagged(), role, self._line)
                warp.in_flight[-1].append(held)
        return view

    def _spread(self, start: np.ndarray) -> np.ndarray:
        index = start.astype(np.int64)
        return index if self._offsets is None else np.atleast_2d(index)[:, None] + self._offsets

    def _checked_index(self, warp: Warp, mask: Mask) -> np.ndarray:
        index = self._spread(self._start(warp.values))
        size = self._registers.size or 0
        outside = (index < 0) | (index >= size)
        if not np.count_nonzero(outside):
            return index
        if (faults := outside & mask).any():
            wrong = np.broadcast_to(index, faults.shape)[first(faults)]
            problem = f"index {wrong} is outside the {size} registers of {self._name(warp)}"
            raise warp.id.error(self._line, first_lane(faults), problem, kind=OutOfBoundsError)
        return np.where(outside, 0, index)  # in lanes that do not run

    def _check_fenced(self, warp: Warp, view: RegisterView, role: str | None) -> None:
        """Note an ordinary use of registers, or refuse a wgmma that follows one with no fence."""
        assert warp.unfenced is not None
        flags, line = warp.unfenced.get(self._registers, (None, None))
        if role is None:
            warp.unfenced[self._registers] = view.flagged(flags), self._line
        elif flags is not None and (faults := view.overlap(flags)).any():
            lane = first_lane(faults)
            problem = (
                f"the {role} {self._name(warp)} of this wgmma was used at {line}, after the fence"
            )
            advice = f"{warp.id.describe('use', lane, line)}\nPut a wgmma fence between the two."
            raise warp.id.error(self._line, lane, problem, advice, RaceError)

    def _check_not_in_flight(self, warp: Warp, view: RegisterView, role: str | None) -> None:
        """Refuse registers that an unfinished wgmma uses, but for another in the same `role`."""
        for held in itertools.chain(*warp.in_flight):
            if held.storage is not view.storage or held.role == role:
                continue
            if (faults := view.overlap(held.flags)).any():
                lane = first_lane(faults)
                element = np.broadcast_to(view.index, faults.shape)[first(faults)]
                problem = (
                    f"this uses register {element} of {self._name(warp)} while it is the "
                    f"{held.role} of the unfinished wgmma at {held.line}"
                )
                advice = (
                    f"{warp.id.describe('wgmma', lane, held.line)}\nFirst commit it, and call "
                    "`wgmma_wait` with a `pending` low enough to cover it."
                )
                raise warp.id.error(self._line, lane, problem, advice, RaceError)

    def _name(self, warp: Warp) -> str:
        return f"`{warp.grid.kernel.name_of(self._registers)}`"
