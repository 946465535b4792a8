"""Errors from inside an operator name the line that called it, not one of torch's."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

import cute_py as cute
from cute_py.errors import SourceLine

_TORCH, _OURS = (os.path.dirname(str(x.__file__)) + os.sep for x in (torch, cute))
_NOT_THE_USERS = (_TORCH, _OURS, "<cute_py", "<frozen", "<eval_with_key>")


def blames_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that torch will call."""

    @functools.wraps(function)
    def wrapped(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except cute.CuteError as error:
            if error.line and error.line.file.startswith(_TORCH):
                error.line = callers_line()
                error.args = (error.problem, error.advice, error.line)
            raise

    return wrapped


def callers_line() -> SourceLine | None:
    """Return the innermost line on the call stack that is neither ours nor torch's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_USERS) and os.path.basename(file) != "contextlib.py":
            return SourceLine(file, number)
    return None
