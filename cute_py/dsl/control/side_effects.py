"""Refusing side effects on Python state in code that may or may not run."""

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import TypeVar

from cute_py.code_cache import line_number
from cute_py.dsl.frames import HOOKS, SUPPORT, is_instrumented
from cute_py.dsl.state.accesses import before_item_write
from cute_py.dsl.state.escapes import escape
from cute_py.dsl.state.guards import is_same_leaf
from cute_py.dsl.state.tracker import active_tracker
from cute_py.dsl.trace import kernel_trace
from cute_py.errors import SourceLine, TraceError

T = TypeVar("T")


def new_generation(frame: FrameType) -> int:
    """Start a generation that all objects which `frame` can reach are older than, and return it."""
    tracker = active_tracker.get()
    if tracker is None:
        return 0
    variables = _user_variables(frame) if is_instrumented(frame.f_code) else {}
    return tracker.new_generation(variables.items())


def _user_variables(frame: FrameType) -> dict[str, object]:
    return {k: v for k, v in frame.f_locals.items() if not k.startswith(SUPPORT)}


class _Mutations:
    """The writes from here on to objects older than `generation`, except to `exempt` cells."""

    def __init__(self, generation: int, exempt: Collection[str] = ()) -> None:
        tracker = active_tracker.get()
        self._log = tracker.mutations if tracker else []
        self._start = tracker.enter_branch() if tracker else 0
        self._generation = generation
        self._exempt = exempt

    def first_changed(self) -> str | None:
        """Return the name of the first object that these writes have left different."""
        checked = set()
        for (key, provenance), guard in self._log[self._start :]:
            is_exempt = key[1] == "cell" and key[2] in self._exempt
            is_older = provenance.generation < self._generation
            if is_older and key not in checked and not is_exempt:
                checked.add(key)  # a later entry's guard may be on the changed value
                if not guard.holds():
                    return provenance.name
        return None


class SideEffectCheck:
    """Finds changes to what a frame can reach, except to the names that a statement assigns.

    With `since`, a generation, only changes to objects that are older than that count.
    """

    def __init__(self, frame: FrameType, assigned: Collection[str], since: int = 0) -> None:
        # The frame holds this check. A cycle would keep every caller's arrays until a collection.
        self._frame_id = id(frame)
        self._line = line_number(frame)
        self._culprit: SourceLine | None = None
        code = frame.f_code
        variables = _user_variables(frame)
        # Another thread may set a closure variable, so only the tracker's log can tell who did.
        hooks = frame.f_locals.get(HOOKS)
        ignored = {*assigned, *(hooks.cells if hooks else ())}
        self._unassigned = {k: v for k, v in variables.items() if k not in ignored}
        cells = (*code.co_cellvars, *code.co_freevars)
        self._unbound = [k for k in cells if k not in variables and k not in ignored]
        # A nested function shares these variables, and so follows them through every phi.
        shared = [name for name in code.co_cellvars if name in assigned]
        self._mutations = _Mutations(since or new_generation(frame), shared)
        if hooks and (tracker := active_tracker.get()):
            # A loop that has begun advances its iterator without passing a hook.
            iterators = [x for x in variables.values() if hasattr(type(x), "__next__")]
            for iterator in (*iterators, *tracker.iterators.values()):
                before_item_write(tracker, iterator)

    def _find_frame(self) -> FrameType:
        frame = sys._getframe(1)
        while id(frame) != self._frame_id and frame.f_back:
            frame = frame.f_back
        return frame

    def note_statement(self) -> None:
        """Blame the statement that the frame has just run, if it is the first to change things."""
        if self._mutations.first_changed() is None:
            self._culprit = None
        elif self._culprit is None:
            frame = self._find_frame()
            self._culprit = SourceLine(frame.f_code.co_filename, frame.f_lineno)

    def verify(self) -> None:
        """Refuse if anything has changed."""
        current = self._find_frame().f_locals
        changed = [k for k, v in self._unassigned.items() if not is_same_leaf(current.get(k), v)]
        changed += [k for k in self._unbound if k in current and not k.startswith(SUPPORT)]
        name = changed[0] if changed else self._mutations.first_changed()
        if name is not None:
            raise _refusal(name, f"the run-time control flow of line {self._line}", self._culprit)


def run_conditionally(operand: Callable[[], T]) -> T:
    """Return `operand()`, which only some threads evaluate, and so must have no side effects."""
    tracker = active_tracker.get()
    if tracker:
        escape(tracker, [operand])  # which tracks its variables
    mutations = _Mutations(tracker.new_generation() if tracker else 0)
    try:
        result = operand()
    except Exception as error:
        kernel_trace().abandon(error)
        raise
    name = mutations.first_changed()
    if name is not None:
        raise _refusal(name, "the run-time condition in this expression")
    return result


def _refusal(name: str, where: str, line: SourceLine | None = None) -> TraceError:
    what = f"`{name}`" if name else "a Python object"
    return TraceError(
        f"{what} is changed under {where}, "
        "but that code is traced once, whether and however often it runs",
        "Keep state that changes in a local variable, a cute.Var or a register tensor.",
        line,
    )
