"""Recording the reads of one trace, from its start to its guards."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from cute_py.dsl.control.source import note_rewritten, plain_twin
from cute_py.dsl.state.calls import meet_argument
from cute_py.dsl.state.escapes import defer, watch_deferred
from cute_py.dsl.state.guards import Guards
from cute_py.dsl.state.recorder import OUTSIDE, Origin, Recorder


def start_recording(function: Any, names: Iterable[str], arguments: Iterable[Any]) -> Recorder:
    """Return the recorder for a trace of the host function `function` with these arguments."""
    recorder = Recorder(plain_twin)
    for name, value in zip(names, arguments, strict=True):
        meet_argument(recorder, value, Origin(OUTSIDE, name))
    note_rewritten(recorder, function.func if isinstance(function, functools.partial) else function)
    return recorder


def guards_of(recorder: Recorder, arguments: Iterable[Any], functions: Iterable[Any]) -> Guards:
    """Return the guards of a finished trace, in which `functions` have run as they are."""
    if recorder.arguments_escape or not recorder.entered:
        defer(recorder, arguments)
    else:
        defer(recorder, filter(inspect.isfunction, arguments))
    defer(recorder, functions)
    watch_deferred(recorder)
    return Guards(recorder.guards.values())
