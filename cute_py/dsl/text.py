"""Whether the text of a run-time number is only shown, or is data, such as the key of a table."""

from __future__ import annotations

import sys
from types import FrameType

from cute_py.errors import PACKAGE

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
