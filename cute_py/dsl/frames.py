"""What the frames of the user's code tell about a mistake."""

from __future__ import annotations

import dis
import linecache
import sys
import traceback
from types import CodeType, FrameType

from cute_py.errors import PACKAGE, SourceLine, user_line

SUPPORT = "_cute_"
"""What rewritten code calls the module `support`, and the start of its own variables' names."""
HOOKS = f"{SUPPORT}state"
"""What instrumented code calls the object that it reports its reads to."""


def is_rewritten(code: CodeType) -> bool:
    """Return whether the control flow of `code` may depend on traced values."""
    return SUPPORT in code.co_freevars


def advice_on_run_time_values() -> str:
    """Return the way out for the user's code that is asking for the value of a traced number."""
    line = user_line(in_kernel=True)
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = [x.f_code for x in stack if line and x.f_code.co_filename == line.file]
    # A comprehension counts as part of the function that holds it.
    code = next((x for x in callers if not x.co_name.endswith(("comp>", "expr>"))), None)
    if code is None or is_rewritten(code):
        return (
            "Branch and loop on it with `if`, `for` and `while` statements. A list index, a "
            "comprehension's `if`, `sorted`, `key=`, `match`, and a `:=` that may be skipped "
            "cannot take it. To make an argument static, annotate it with cute.Constexpr."
        )
    if not linecache.getlines(code.co_filename):
        return (
            f"To branch or loop on it, the source of `{code.co_name}` is needed, and there is "
            "none. Define the function in a file or a notebook."
        )
    return (
        f"To branch or loop on it, `{code.co_name}` must be a `def` with @cute.jit or @cute.kernel "
        "and no `yield`. If it is, its file has been edited since it was loaded: load it again. To "
        "make an argument static, annotate it with cute.Constexpr."
    )


def raise_statement(error: BaseException) -> SourceLine | None:
    """Return the line of the `raise` or `assert` in rewritten code that `error` comes from."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not is_rewritten(code := last.tb_frame.f_code):
        return None
    is_explicit = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return SourceLine(code.co_filename, last.tb_lineno) if is_explicit else None


_ENTRIES = ("__repr__", "__str__", "__format__", "call_with_traced_values")
_DISPLAYS = ("logging", "pprint", "traceback", "bdb", "pdb", "IPython")


def is_asked_by_program() -> bool:
    """Return whether the text being made is for the user's code, not for a message or a log."""
    frame: FrameType | None = sys._getframe(1)
    entry = ""
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        entry, frame = frame.f_code.co_name, frame.f_back
    if frame is None or entry not in _ENTRIES:
        return False
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _DISPLAYS
