"""Refusing changes to plain Python state in code that may or may not run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, cast

from cute_py.code_cache import line_number
from cute_py.dsl.control.phi import same
from cute_py.dsl.frames import HOOKS, SUPPORT
from cute_py.dsl.state.accesses import may_change_items
from cute_py.dsl.state.escapes import escape
from cute_py.dsl.state.trace_rules import is_instrumented
from cute_py.dsl.state.tracker import recording
from cute_py.dsl.trace import kernel_trace
from cute_py.errors import SourceLine, TraceError


def start_epoch(frame: FrameType) -> int:
    """Return an epoch that all objects which `frame` can reach are older than."""
    recorder = recording.get()
    if recorder is None:
        return 0
    return recorder.advance(_variables(frame).items() if is_instrumented(frame.f_code) else ())


def _variables(frame: FrameType) -> dict[str, Any]:
    return {k: v for k, v in frame.f_locals.items() if not k.startswith(SUPPORT)}


class _Changes:
    """Those that are made from here on, to objects older than `epoch`."""

    def __init__(self, epoch: int, exempt: Collection[str] = ()) -> None:
        recorder = recording.get()
        self._journal, self._start = (recorder.journal, recorder.branch()) if recorder else ([], 0)
        self._epoch, self._exempt = epoch, exempt

    def first(self) -> str | None:
        """Return a name through which something looks different, if there is one."""
        checked = set()
        for place, origin, guard in self._journal[self._start :]:
            is_exempt = place[1] == "cell" and place[2] in self._exempt
            if origin.epoch < self._epoch and place not in checked and not is_exempt:
                checked.add(place)  # a later entry may have been made after a change
                if not guard.holds():
                    return origin.name
        return None


class Watch:
    """What a frame can reach, but for the local names that a statement is known to assign.

    With `epoch`, only the objects that are older than that are watched.
    """

    def __init__(
        self, frame: FrameType, assigned: Collection[str], epoch: int | None = None
    ) -> None:
        # The frame holds this watch. A cycle would keep every caller's arrays until a collection.
        self._frame_id, self._line = id(frame), line_number(frame)
        code, variables = frame.f_code, _variables(frame)
        # Another thread may set a variable from outside, so only the journal can tell who did.
        hooks = frame.f_locals.get(HOOKS)
        others = {*assigned, *(hooks.cells if hooks else ())}
        self._unassigned = {k: v for k, v in variables.items() if k not in others}
        cells = (*code.co_cellvars, *code.co_freevars)
        self._unbound = [k for k in cells if k not in variables and k not in others]
        self._culprit: SourceLine | None = None
        # A nested function shares these variables, and so follows them through every join.
        shared = [name for name in code.co_cellvars if name in assigned]
        self._changes = _Changes(start_epoch(frame) if epoch is None else epoch, shared)
        if hooks and (recorder := recording.get()):
            # A loop that has begun takes further items without a report.
            iterators = [x for x in variables.values() if hasattr(type(x), "__next__")]
            for iterator in (*iterators, *recorder.iterators.values()):
                may_change_items(recorder, iterator)

    @classmethod
    def of_objects(cls, frame: FrameType, epoch: int) -> Watch:
        """Return a watch that lets all of the frame's own variables be assigned."""
        return cls(frame, {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}, epoch)

    @property
    def _frame(self) -> FrameType:
        frame = sys._getframe(1)
        while id(frame) != self._frame_id:
            frame = cast(FrameType, frame.f_back)
        return frame

    def note_statement(self) -> None:
        """Blame the statement that the frame has just run, if it is the first to change things."""
        if self._changes.first() is None:
            self._culprit = None
        elif self._culprit is None:
            self._culprit = SourceLine(self._frame.f_code.co_filename, self._frame.f_lineno)

    def check(self) -> None:
        """Refuse if anything has changed."""
        current = self._frame.f_locals
        changed = [k for k, v in self._unassigned.items() if not same(current.get(k), v)]
        changed += [k for k in self._unbound if k in current and not k.startswith(SUPPORT)]
        if (name := changed[0] if changed else self._changes.first()) is not None:
            where = f"the run-time control flow of line {self._line}"
            raise refusal(name, where, self._culprit)


def run_conditionally(side: Callable[[], Any]) -> Any:
    """Return `side()`, which only some threads evaluate, and so must change no Python state."""
    recorder = recording.get()
    if recorder:
        escape(recorder, [side])  # which dates its variables
    changes = _Changes(recorder.advance(()) if recorder else 0)
    try:
        result = side()
    except Exception as error:
        kernel_trace().abandon(error)
        raise
    if (name := changes.first()) is not None:
        raise refusal(name, "the run-time condition in this expression")
    return result


def refusal(name: str, where: str, line: SourceLine | None = None) -> TraceError:
    """Return the error for Python state that is changed by code that may not run."""
    what = f"`{name}`" if name else "a Python object"
    return TraceError(
        f"{what} is changed under {where}, "
        "but that code is traced once, whether and however often it runs",
        "Keep state that changes in a local variable, a cute.Var or a register tensor.",
        line,
    )
