"""Watching all of a value, because it is handed to code that does not report what it reads."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import io
import numbers
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cute_py.dsl.state import arrays, bytecode, contents, lookups, volatile
from cute_py.dsl.state.guards import (
    ABSENT,
    Guard,
    alike,
    attribute_guard,
    cell_contents,
    cell_guard,
    gives,
    item_guard,
)
from cute_py.dsl.state.trace_rules import (
    Author,
    author_of_class,
    author_of_function,
    author_of_module,
    is_inert,
    is_instrumented,
    is_stateless_class,
    is_users_function,
    is_value_class,
)
from cute_py.dsl.state.tracker import EXTERNAL, Place, Provenance, Recorder
from cute_py.errors import SourceLine

_DYNAMIC = (builtins.globals, builtins.eval, builtins.exec)


def escape(recorder: Recorder, values: Iterable[Any], *, is_read: bool = False) -> None:
    """Watch `values` and all that they reach. With `is_read`, refuse any that cannot be watched."""
    values = [x for x in values if not _is_plain(x)]
    if values:
        walk = _Walk(recorder, guards=True, journals=True)
        walk.run(values, is_read)
        if recorder.horizon and walk.postponed:
            _Walk(recorder, guards=False, journals=True, follows_code=True).run(walk.postponed)


def defer(recorder: Recorder, values: Iterable[Any], *, is_read: bool = False) -> None:
    """Watch `values` as the trace leaves them, and let a branch change them."""
    for value in values:
        if not _is_plain(value) and (is_read or id(value) not in recorder.deferred):
            recorder.deferred[id(value)] = value, is_read


def watch_deferred(recorder: Recorder) -> None:
    """Watch the code that may have run uninstrumented.

    Its reads and its writes cannot be told apart, so what counts is the state at the trace's end.
    """
    recorder.walked.clear()
    walk = _Walk(recorder, guards=True, journals=False, follows_code=True)
    for value, is_read in list(recorder.deferred.values()):
        function = value.__func__ if _is_users_method(value) else value
        if is_read or id(function) not in recorder.entered:  # or cute_py has called its twin
            walk.run([value], is_read)


def _is_plain(value: Any) -> bool:
    return is_inert(value) or (type(value) is tuple and all(map(_is_plain, value)))


def _is_users_method(value: Any) -> bool:
    return type(value) is types.MethodType and is_users_function(value.__func__)


def watch_hidden_settings(recorder: Recorder, name: str) -> None:
    """Guard the settings that the library's function with this full name reads by itself."""
    package = name.partition(".")[0]
    if package == "torch":
        _watch_query(recorder, sys.modules["torch"].get_default_dtype, ())
        _watch_query(recorder, _cpu_autocast, ())
    elif package in ("decimal", "_decimal"):
        _watch_query(recorder, _decimal_context, ())
    elif package == "mpmath":
        _watch_query(recorder, _mpmath_precision, ())


def _cpu_autocast() -> object:
    torch = sys.modules["torch"]
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def _decimal_context() -> tuple[Any, ...]:
    """Return all that results depend on. The flags only record what has happened."""
    context = sys.modules["decimal"].getcontext()
    limits = context.Emin, context.Emax, context.clamp
    return context.prec, context.rounding, *limits, context.capitals, *context.traps.values()


def _mpmath_precision() -> int:
    return sys.modules["mpmath"].mp.prec


def _watch_query(recorder: Recorder, query: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if (place := (id(query), "query", arguments)) not in recorder.guards:
        with contextlib.suppress(Exception):  # the trace may never have made this call
            if alike(answer := query(*arguments), query(*arguments)):
                recorder.guards[place] = gives("{0}(*{1})", (query, arguments), answer)


def watch_definition(recorder: Recorder, function: types.FunctionType, origin: Provenance) -> None:
    """Guard a function's code and defaults, and date what it holds."""
    code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
    if recorder.needs_guard(place := (id(function), "code"), origin):
        recorder.guards[place] = Guard("{0}.__code__ is {1}", (function, code))
        for name, value in (("__defaults__", defaults), ("__kwdefaults__", keywords)):
            if value:
                recorder.guards[id(function), name] = attribute_guard(function, name, value)
        for name in keywords or ():
            recorder.guards[id(keywords), "item", name] = item_guard(keywords, name)
    recorder.meet_all([*(defaults or ()), *(keywords or {}).values()], origin)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        recorder.meet(cell, origin._replace(name=name))


class _Walk:
    """One pass over all that some values reach.

    A value `is_read` if the code is sure to look at it, as at an argument or the items of one. The
    attributes of an object may well be left alone, so those that cannot be watched are no error.
    """

    def __init__(
        self, recorder: Recorder, *, guards: bool, journals: bool, follows_code: bool = False
    ) -> None:
        self._recorder, self._guards, self._journals = recorder, guards, journals
        self._follows_code = follows_code
        self._pending: list[tuple[Any, bool, SourceLine | None]] = []
        self._seen: set[tuple[int, bool]] = set()
        self._line: SourceLine | None = None
        """Where a function without source has named the object that is being visited."""
        self.postponed: list[Any] = []

    def run(self, values: Iterable[Any], is_read: bool = False) -> None:
        recorder = self._recorder
        self._add(list(values), Provenance(recorder.epoch, ""), is_read)
        while self._pending:
            value, is_read, self._line = self._pending.pop()
            origin, key = recorder.origin(value), (id(value), is_read, self._guards)
            if not recorder.has_met(value) or key[:2] in self._seen or key in recorder.walked:
                continue
            self._seen.add(key[:2])
            if origin.epoch == EXTERNAL or origin.epoch < recorder.horizon:
                recorder.walked.add(key)  # a newer object may hold others by the next time
            self._visit(value, origin, is_read)

    def _add(self, parts: Any, origin: Provenance, is_read: bool) -> None:
        if not all(map(is_stateless_class, set(map(type, parts)))):
            self._recorder.meet_all(parts, origin)
            self._pending += [(x, is_read, self._line) for x in parts if not is_inert(x)]

    def _watch(self, place: Place, origin: Provenance, guard: Callable[[], Guard]) -> None:
        if self._guards and self._recorder.needs_guard(place, origin):
            self._recorder.guards[place] = guard()
        if self._journals:
            self._recorder.may_change(place, origin, guard)

    def _take(self, owner: Any, part: str, held: contents.Contents, is_read: bool) -> None:
        origin = self._recorder.origin(owner)
        if (guard := held.guard) is not None:
            self._watch((id(owner), part), origin, lambda: guard)
        self._add(held.parts, origin, is_read)

    def _visit(self, value: Any, origin: Provenance, is_read: bool) -> None:
        kind = type(value)
        if self._guards and isinstance(value, numbers.Number):  # its operators may have a context
            for base in kind.__mro__:
                watch_hidden_settings(self._recorder, base.__module__)
        if kind is types.FunctionType:
            self._visit_function(value, origin, is_read)
        elif issubclass(kind, type | types.ModuleType):
            self._visit_namespace(value, origin)
        elif _is_users_method(value) and not (is_read or self._follows_code):
            self._recorder.meet(value.__self__, origin)
            self._postpone(value, False)
        elif not (is_value_class(kind) or volatile.is_sink_class(kind)):
            self._visit_instance(value, origin, is_read)

    def _visit_instance(self, value: Any, origin: Provenance, is_read: bool) -> None:
        items = contents.items_of(value)
        if is_read and origin.epoch == EXTERNAL:
            if arrays.is_array(value):
                source = None if arrays.is_readable(value) else volatile.DEVICE_ARRAY
            else:
                source = volatile.source_in(value)
            if source and not (source is volatile.OPAQUE and items):
                raise source.refusal(origin.name, self._line)
        is_users = author_of_class(type(value)) is Author.USER
        if volatile.source_in(value) is volatile.RANDOM:
            if origin.epoch == EXTERNAL:
                self._recorder.draws.watch(value)
            else:
                items = contents.random_state(value)
        if items is not None:
            self._take(value, "items", items, is_read and not hasattr(type(value), "__next__"))
        if items is None or is_users:
            is_call = isinstance(value, types.MethodType | types.BuiltinMethodType)
            self._take(value, "attributes", contents.attributes_of(value), is_read and is_call)
        if is_users:
            self._add([type(value)], origin, False)

    def _visit_namespace(self, value: Any, origin: Provenance) -> None:
        is_class = isinstance(value, type)
        author = author_of_class(value) if is_class else author_of_module(value.__name__)
        if author is not Author.USER:
            return
        if not self._follows_code:
            return self._postpone(value, False)
        self._take(value, "attributes", contents.attributes_of(value), False)
        if is_class:
            self._add((*value.__bases__, type(value)), origin, False)

    def _postpone(self, value: Any, is_read: bool) -> None:
        defer(self._recorder, [value], is_read=is_read)
        self.postponed.append(value)

    def _visit_function(
        self, function: types.FunctionType, origin: Provenance, is_read: bool
    ) -> None:
        recorder, code = self._recorder, function.__code__
        if is_instrumented(code) and not (self._follows_code and self._guards):
            # It reports its reads, but cannot tell how old the variables round it are.
            watch_definition(recorder, function, origin)
            return recorder.meet_all([*map(cell_contents, function.__closure__ or ())], origin)
        if author_of_function(function) is not Author.USER:
            return self._add(contents.wrapped_by(function), origin, False)
        if not self._follows_code:
            return self._postpone(function, is_read)
        watch_definition(recorder, function, origin)
        self._add([function.__defaults__, function.__kwdefaults__], origin, False)
        for way in bytecode.reach(code):
            if isinstance(way, bytecode.Import):
                self._follow_import(function, way)
            else:
                self._line = SourceLine(code.co_filename, way.line)
                self._follow_chain(function, way, is_read)

    def _follow_import(self, function: types.FunctionType, statement: bytecode.Import) -> None:
        name = absolute_name(statement, function.__globals__)
        origin = Provenance(EXTERNAL, name)
        self._watch((id(sys.modules), "item", name), origin, lambda: item_guard(sys.modules, name))
        if not statement.names:
            self._add([sys.modules.get(name.partition(".")[0])], origin, False)
        elif module := sys.modules.get(name):
            for member in statement.names:
                self._follow_steps(module, [bytecode.Step(True, member)], None, origin, False)

    def _follow_chain(
        self, function: types.FunctionType, chain: bytecode.Chain, is_read: bool
    ) -> None:
        name, origin = chain.name, Provenance(EXTERNAL, chain.name)
        if chain.is_global:
            for variables in (function.__globals__, vars(builtins)):
                place = (id(variables), "item", name)
                self._watch(place, origin, lambda: item_guard(variables, name))  # noqa: B023
                if (value := variables.get(name, ABSENT)) is not ABSENT:
                    break
        else:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            origin, value = self._recorder.origin(cell), cell_contents(cell)
            self._watch((id(cell), "cell", name), origin, lambda: cell_guard(cell))
        if any(value is x for x in _DYNAMIC):
            self._add([sys.modules.get(function.__module__)], origin, False)
            for key in [x for x in function.__globals__ if not x.startswith("__")]:
                steps = [bytecode.Step(False, key)]
                self._follow_steps(function.__globals__, steps, None, origin, False)
        else:
            self._follow_steps(value, chain.steps, chain.arguments, origin, is_read)

    def _follow_steps(
        self,
        value: Any,
        steps: Sequence[bytecode.Step],
        arguments: tuple[Any, ...] | None,
        origin: Provenance,
        is_read: bool,
    ) -> None:
        """Guard the steps that only look something up, and watch all of where they lead."""
        for number, step in enumerate(steps, 1):
            self._recorder.meet(value, origin)
            origin = self._recorder.origin(value)
            found = lookups.look_up(value, step, arguments if number == len(steps) else None)
            if found is None:
                is_read &= not lookups.only_describes(value, step)
                return self._add([value], origin, is_read)
            if guard := found.guard:
                self._watch((id(value), *found.part), origin, lambda: guard)
            value = found.value
        if callable(value) and self._guards:
            self._watch_call(value, arguments, is_read)
        is_output = isinstance(value, io.IOBase) and not value.closed and value.writable()
        self._add([value], origin, is_read and not is_output)

    def _watch_call(self, function: Any, arguments: tuple[Any, ...] | None, is_read: bool) -> None:
        """Watch what a library's function reads, apart from its arguments."""
        name = volatile.full_name(function)
        given = (ABSENT,) if arguments is None else arguments  # an unknown one may be a seed
        if is_read and (source := volatile.source_called(name, given, {})):
            raise source.refusal(function.__name__, self._line)
        watch_hidden_settings(self._recorder, name)
        if volatile.is_query(name) and arguments is not None:
            _watch_query(self._recorder, function, arguments)
        elif function is os.getenv:
            self._add([os.environ], Provenance(EXTERNAL, name), False)


def absolute_name(statement: bytecode.Import, variables: Mapping[str, Any]) -> str:
    """Return the full name of the module that a function with these globals imports."""
    name = "." * statement.level + statement.module
    return importlib.util.resolve_name(name, variables.get("__package__"))
