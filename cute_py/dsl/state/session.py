"""The start and the end of tracking one trace, and the instrumented functions that run in it."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType

from cute_py.dsl.frames import HOOKS, is_instrumented
from cute_py.dsl.rewrite.recompile import global_names, recompile, with_code
from cute_py.dsl.state import arrays
from cute_py.dsl.state.calls import track_argument
from cute_py.dsl.state.escapes import defer, escape, guard_deferred
from cute_py.dsl.state.guards import ALWAYS_FAILS, Guard, Guards
from cute_py.dsl.state.hooks import StateHooks
from cute_py.dsl.state.trace_rules import Category, function_category, is_user_function
from cute_py.dsl.state.tracker import EXTERNAL, Provenance, Tracker
from cute_py.errors import TraceError


def start_tracking(function: object, names: Iterable[str], arguments: Iterable[object]) -> Tracker:
    """Return the tracker for a trace of the host function `function` with these arguments."""
    tracker = Tracker(_instrumented)
    for name, value in zip(names, arguments, strict=True):
        track_argument(tracker, value, Provenance(EXTERNAL, name))
        if inspect.isfunction(value):
            tracker.closure_guards[id(value)] = {}
    entry_point = function.func if isinstance(function, functools.partial) else function
    escape_if_uninstrumented(tracker, entry_point)
    return tracker


def _instrumented(function: FunctionType) -> FunctionType | None:
    """Return a copy that reports its reads and writes, and keeps its control flow as it is."""
    if "locals" in global_names(function.__code__):  # which would show the hooks
        return None
    instruments = function_category(function) is not Category.INTERNAL
    try:
        code = recompile(function, rewrites=False, instruments=instruments)
    except TraceError:  # it is too deeply nested
        return None
    return code and with_code(function, code, {HOOKS: CellType(StateHooks(function))})


def escape_if_uninstrumented(tracker: Tracker, function: object) -> None:
    """Guard all that a user's kernel or host function can reach, if it has no source."""
    if is_user_function(function) and not is_instrumented(function.__code__):
        escape(tracker, [function], is_read=True)
        tracker.arguments_escape = True


def collect_guards(
    tracker: Tracker, arguments: Iterable[object], result: object, functions: Iterable[object]
) -> Guards:
    """Return the guards of a finished trace, in which `functions` have run uninstrumented."""
    escape(tracker, [result])
    _guard_initial_values(tracker)
    if tracker.arguments_escape or not tracker.entered:
        defer(tracker, arguments)
    else:
        defer(tracker, filter(inspect.isfunction, arguments))
    defer(tracker, functions)
    guard_deferred(tracker)
    ran_uninstrumented = tracker.ran_uninstrumented or tracker.arguments_escape
    if tracker.draws.may_have_drawn(ran_unreported=ran_uninstrumented):
        return Guards([ALWAYS_FAILS])
    return Guards(_grouped_by_array(tracker))


def _guard_initial_values(tracker: Tracker) -> None:
    """Guard what a location held before the trace updated it, if the trace also read it."""
    owners = {key[0] for key in tracker.guards}
    closures = {key for guards in tracker.closure_guards.values() for key in guards}
    for key, guard in tracker.initial_guards.items():
        is_read = key in tracker.guards or key in closures
        if is_read or (key[1] == "items" and key[0] in owners):
            tracker.guards[key] = guard


def _grouped_by_array(tracker: Tracker) -> Iterator[Guard]:
    """Yield the guards, with those on the parts of one array behind a quicker one on all of it."""
    groups: dict[int, tuple[object, list[Guard]]] = {}
    for (owner, part, *_), guard in tracker.guards.items():
        if owner in tracker.view_bases and part in ("placement", "item", "items"):
            base = tracker.view_bases[owner]
            groups.setdefault(id(base), (base, []))[1].append(guard)
        else:
            yield guard
    for base, guards in groups.values():
        yield from arrays.behind_whole_guard(base, guards)
