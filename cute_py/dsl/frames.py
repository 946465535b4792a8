"""What the Python stack tells the tracer: which code is transformed, and who is asking."""

import dis
import linecache
import sys
import traceback
from types import CodeType, FrameType

from cute_py.errors import PACKAGE, SourceLine, user_line

DSL_PACKAGE = __name__.rpartition(".")[0]
SUPPORT = "_cute_"
"""Rewritten code's name for the module `control.support`, and the prefix of its own variables."""
HOOKS = f"{SUPPORT}state"
"""Instrumented code's name for its `StateHooks`."""
INSTRUMENTED = "<instrumented by cute_py>"
"""The last constant of instrumented code, and of all code nested in it."""

_FORMATTERS = ("__repr__", "__str__", "__format__", "call_with_traced_values")
_DISPLAYS = ("logging", "pprint", "traceback", "bdb", "pdb", "IPython")


def is_rewritten(code: CodeType) -> bool:
    """Return whether the control flow of `code` may depend on traced values."""
    return SUPPORT in code.co_freevars


def is_instrumented(code: CodeType) -> bool:
    """Return whether `code` reports its reads and writes of Python state."""
    return bool(code.co_consts) and code.co_consts[-1] == INSTRUMENTED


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
    if last is None or not is_rewritten(last.tb_frame.f_code):
        return None
    code = last.tb_frame.f_code
    is_explicit = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return SourceLine(code.co_filename, last.tb_lineno) if is_explicit else None


def is_asked_by_program() -> bool:
    """Return whether the user's code is formatting a traced number, which may then serve as data.

    Text that goes to a message, a log or a debugger is only shown, and needs no guard.
    """
    frame: FrameType | None = sys._getframe(1)
    entry_point = ""
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        entry_point = frame.f_code.co_name
        frame = frame.f_back
    if frame is None or entry_point not in _FORMATTERS:
        return False
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _DISPLAYS
