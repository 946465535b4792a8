"""Atomic updates, loads and stores, and memory fences."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cute_py.ir import function_of
from cute_py.sim.lanes import is_uniform, run_starts
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import Access, GlobalMemory
from cute_py.sim.races.events import Atomicity, SyncScope
from cute_py.sim.races.reports import AtomicLog
from cute_py.tensor import DType, float32

_TINY = np.finfo(np.float32).tiny


@model("atomic", interleaves=True)
def atomic(
    call: Execution, operation: str, dtype: DType, count: int, order: str, scope: str
) -> None:
    """Apply each thread's operation in turn."""
    operands = call.site.operands
    updates = operation not in ("ld", "st")
    atomicity = Atomicity(order, SyncScope[scope.upper()], updates, "old" in operands)
    size = dtype.bytes_of(count)
    access = call.access("address", size, writes=operation != "ld", atomicity=atomicity)
    if operation == "ld":
        old = atomic_load(access)
    else:
        given = [call.stored_bytes(name) for name in ("value", "expected") if name in operands]
        flushes = (
            operation == "add" and dtype is float32 and isinstance(access.memory, GlobalMemory)
        )
        old = atomic_write(access, Update(operation, dtype, flushes), *given)
    if atomicity.returns_value:
        call.set_bytes("old", call.lanes.expand(old))


def atomic_load(access: Access) -> np.ndarray:
    """Return the bytes that atomic loads see, as (cell, byte), and let them acquire."""
    launch = access.wave.launch
    values = access.fetch()
    if found := access.event():
        shadow, event = found
        is_late = launch.dice.random() < 0.5 if launch.dice else launch.options.schedule == "late"
        if shadow.sequences and shadow.sequences.load(event, values, may_be_stale=is_late):
            launch.changes += 1  # the next load sees something else
            assert access.kind.atomicity is not None
            kind = access.kind._replace(atomicity=access.kind.atomicity._replace(is_stale=True))
            shadow, event = access._replace(kind=kind).event() or found
        access.check(shadow, event)
        launch.state(AtomicLog).note(event.clocks, event.threads, event.kind)
    return values


def atomic_write(access: Access, update: Update, *operands: np.ndarray) -> np.ndarray:
    """Apply atomic stores or updates, and return the old bytes. All are (cell, byte)."""
    launch = access.wave.launch
    if found := access.event():
        shadow, event = found
        if shadow.sequences is not None:
            shadow.sequences.write(event)
        access.check(shadow, event)
        launch.state(AtomicLog).note(event.clocks, event.threads, event.kind)
    old = update.apply(access, *operands)
    launch.changes += access.fetch().tobytes() != old.tobytes()
    return old


class Update(NamedTuple):
    """An operation of `atom`, or "st". It takes and gives bytes, as (cell, byte)."""

    operation: str
    dtype: DType
    flushes: bool = False
    """Whether it turns subnormal numbers into zeros, as adding float32 in global memory does."""

    def apply(self, access: Access, *operands: np.ndarray) -> np.ndarray:
        """Update the cells, in the order of the threads where they share one. It is unchecked."""
        cells = access.cells
        old = access.fetch()
        if len(cells) == 1 or not np.count_nonzero(cells[1:] <= cells[:-1]):
            access.put(self.step(old, *operands))
            return old
        if is_uniform(cells) and not np.count_nonzero(access.threads[1:] < access.threads[:-1]):
            history = self._history(old[:1], *operands)
            access.part(slice(1)).put(history[-1])
            return history[:-1]
        order = np.lexsort((access.threads, cells))
        starts = run_starts(cells[order])
        lengths = np.diff(starts, append=len(cells))
        longest_first = (-lengths).argsort()
        starts, lengths = starts[longest_first], lengths[longest_first]
        state = old[order[starts]]
        # Take the busiest cells one by one and the others in rounds, for the fewest steps in all.
        busy = int((np.append(lengths, 0) + np.arange(len(lengths) + 1)).argmin())
        for cell in range(busy):
            turns = order[starts[cell] :][: lengths[cell]]
            history = self._history(state[cell : cell + 1], *(x[turns] for x in operands))
            old[turns], state[cell] = history[:-1], history[-1]
        for turn in range(lengths[busy] if busy < len(lengths) else 0):
            part = slice(busy, np.count_nonzero(lengths > turn))
            turns = order[starts[part] + turn]
            old[turns] = state[part]
            state[part] = self.step(state[part], *(x[turns] for x in operands))
        access.part(order[starts]).put(state)
        return old

    def step(self, old: np.ndarray, new: np.ndarray, *expected: np.ndarray) -> np.ndarray:
        if self.operation in ("exch", "st"):
            return new
        if self.operation == "cas":
            return np.where((old == expected[0]).all(axis=1, keepdims=True), new, old)
        a, b = old.view(self.dtype.numpy), new.view(self.dtype.numpy)
        if self.flushes:
            return _flushed(_flushed(a) + _flushed(b)).view(np.uint8)
        return np.asarray(function_of(self.operation, self.dtype)(a, b)).view(np.uint8)

    def _history(self, old: np.ndarray, new: np.ndarray, *expected: np.ndarray) -> np.ndarray:
        """Return what one cell holds before each of many updates, and after the last."""
        history = np.concatenate([old, new])
        if self.operation in ("exch", "st"):
            return history
        combine = None if self.operation == "cas" else function_of(self.operation, self.dtype)
        if isinstance(combine, np.ufunc):
            values = history.view(self.dtype.numpy)
            totals = combine.accumulate(values, axis=0, dtype=values.dtype)
            if not self.flushes or not (_is_subnormal(values) | _is_subnormal(totals)).any():
                return totals.view(np.uint8)
        # Whether each update changes the cell depends on the one before, so go through them.
        if self.operation == "cas":
            word = f"u{old.shape[1]}"
            values, wanted = (x.view(word)[:, 0].tolist() for x in (history, expected[0]))
            for turn, value in enumerate(wanted):
                values[turn + 1] = values[turn + 1] if values[turn] == value else values[turn]
            return np.array(values, word)[:, None].view(np.uint8)
        for turn in range(len(new)):
            history[turn + 1] = self.step(history[turn : turn + 1], new[turn : turn + 1])
        return history


def _is_subnormal(values: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(values) < _TINY) & (values != 0))


def _flushed(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < _TINY, values * np.float32(0), values)


@model("memory_fence", interleaves=True)
def fence(call: Execution, order: str, scope: str) -> None:
    """Order each thread's accesses around its relaxed atomics and arrivals."""
    if clocks := call.wave.clocks:
        clocks.memory_fence(call.threads, SyncScope[scope.upper()])
        if order == "seq_cst":
            clocks.releases.drain(SyncScope[scope.upper()], clocks.log.now)
