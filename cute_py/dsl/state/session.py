"""Recording the reads of one trace, from its start to its guards."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from cute_py.dsl.control.traceable import note_rewritten, plain_twin
from cute_py.dsl.state import arrays
from cute_py.dsl.state.calls import track_argument
from cute_py.dsl.state.escapes import defer, escape, watch_deferred
from cute_py.dsl.state.guards import Guard, Guards
from cute_py.dsl.state.tracker import EXTERNAL, Provenance, Recorder


def start_tracking(function: Any, names: Iterable[str], arguments: Iterable[Any]) -> Recorder:
    """Return the recorder for a trace of the host function `function` with these arguments."""
    recorder = Recorder(plain_twin)
    for name, value in zip(names, arguments, strict=True):
        track_argument(recorder, value, Provenance(EXTERNAL, name))
        if inspect.isfunction(value):
            recorder.keyed[id(value)] = {}
    note_rewritten(recorder, function.func if isinstance(function, functools.partial) else function)
    return recorder


def collect_guards(
    recorder: Recorder, arguments: Iterable[Any], result: Any, functions: Iterable[Any]
) -> Guards:
    """Return the guards of a finished trace, in which `functions` have run as they are."""
    escape(recorder, [result])
    _depend_on_initial_values(recorder)
    if recorder.arguments_escape or not recorder.entered:
        defer(recorder, arguments)
    else:
        defer(recorder, filter(inspect.isfunction, arguments))
    defer(recorder, functions)
    watch_deferred(recorder)
    ran_unreported = recorder.ran_unreported or recorder.arguments_escape
    if recorder.draws.may_have_drawn(ran_unreported=ran_unreported):
        return Guards([Guard("False", ())])
    return Guards(_grouped_by_array(recorder))


def _depend_on_initial_values(recorder: Recorder) -> None:
    """Guard what a place held before the trace updated it, if the trace then read the result."""
    owners = {place[0] for place in recorder.guards}
    closures = {place for guards in recorder.keyed.values() for place in guards}
    for place, guard in recorder.initial.items():
        is_read = place in recorder.guards or place in closures
        if is_read or (place[1] == "items" and place[0] in owners):
            recorder.guards[place] = guard


def _grouped_by_array(recorder: Recorder) -> Iterator[Guard]:
    """Yield the guards, with those on the parts of one array behind a quicker one on all of it."""
    groups: dict[int, tuple[Any, list[Guard]]] = {}
    for (owner, part, *_), guard in recorder.guards.items():
        if owner in recorder.bases and part in ("placement", "item", "items"):
            base = recorder.bases[owner]
            groups.setdefault(id(base), (base, []))[1].append(guard)
        else:
            yield guard
    for base, guards in groups.values():
        yield from arrays.with_shortcut(base, guards)
