"""Refusing changes to plain Python state in code that may or may not run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FrameType
from typing import Any, cast

from cute_py.code_cache import line_number, per_code
from cute_py.dsl.control.carry import same
from cute_py.dsl.control.frames import SUPPORT
from cute_py.dsl.snapshot import Namespace, Snapshot
from cute_py.dsl.trace import kernel_trace
from cute_py.errors import SourceLine, TraceError


@per_code
def _nested(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if isinstance(x, CodeType)]


class Watch:
    """What a frame can reach, but for the local names that a statement is known to assign.

    With `roots`, only the objects that those values reach are watched, besides the globals.
    """

    def __init__(
        self, frame: FrameType, assigned: Collection[str], roots: Mapping[str, Any] | None = None
    ) -> None:
        # The frame holds this watch. A cycle would keep every caller's arrays until a collection.
        self._frame_id, self._line = id(frame), line_number(frame)
        code = frame.f_code
        variables = {k: v for k, v in frame.f_locals.items() if not k.startswith(SUPPORT)}
        self._unassigned = {k: v for k, v in variables.items() if k not in assigned}
        cells = (*code.co_cellvars, *code.co_freevars)
        self._unbound = [k for k in cells if k not in variables and k not in assigned]
        self._undefined = [k for k in code.co_names if k not in frame.f_globals]
        self._culprit: SourceLine | None = None
        named = (variables if roots is None else roots).items()
        # A nested function shares these variables, and so follows them through every join.
        nested = _nested(code)
        shared = {(x, name) for x in nested for name in x.co_freevars if name in assigned}
        self._snapshot = Snapshot([*named, ("", Namespace(frame.f_globals, code))], shared)

    @classmethod
    def of_objects(cls, frame: FrameType, roots: Mapping[str, Any]) -> Watch:
        """Return a watch that lets all of the frame's own variables be assigned."""
        return cls(frame, {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}, roots)

    @property
    def _frame(self) -> FrameType:
        frame = sys._getframe(1)
        while id(frame) != self._frame_id:
            frame = cast(FrameType, frame.f_back)
        return frame

    def note_statement(self) -> None:
        """Blame the statement that the frame has just run, if it is the first to change things."""
        if not self._snapshot.changed():
            self._culprit = None
        elif self._culprit is None:
            self._culprit = SourceLine(self._frame.f_code.co_filename, self._frame.f_lineno)

    def check(self) -> None:
        """Refuse if anything has changed."""
        current = self._frame.f_locals
        changed = [k for k, v in self._unassigned.items() if not same(current.get(k), v)]
        changed += [k for k in self._unbound if k in current and not k.startswith(SUPPORT)]
        changed += [k for k in self._undefined if k in self._frame.f_globals]
        if name := next(iter(changed), None) or self._snapshot.changed():
            where = f"the run-time control flow of line {self._line}"
            raise refusal(f"`{name}`", where, self._culprit)


def run_conditionally(side: Callable[[], Any]) -> Any:
    """Return `side()`, which only some threads evaluate, and so must change no Python state."""
    snapshot = Snapshot([("side", side)])
    try:
        result = side()
    except Exception as error:
        kernel_trace().abandon(error)
        raise
    if snapshot.changed():
        raise refusal("a Python object", "the run-time condition in this expression")
    return result


def refusal(what: str, where: str, line: SourceLine | None = None) -> TraceError:
    """Return the error for Python state that is changed by code that may not run."""
    return TraceError(
        f"{what} is changed under {where}, "
        "but that code is traced once, whether and however often it runs",
        "Keep state that changes in a local variable, a cute.Var or a register tensor.",
        line,
    )
