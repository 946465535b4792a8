"""All that instrumented code calls. Outside a trace, none of it has any effect."""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any

from cute_py.dsl.state import accesses, arrays, calls, containers, volatile
from cute_py.dsl.state.bytecode import Import
from cute_py.dsl.state.escapes import absolute_name, escape, watch_definition
from cute_py.dsl.state.guards import ABSENT, cell_contents, cell_guard, item_guard
from cute_py.dsl.state.trace_rules import Author, author_of_class, author_of_module, is_inert
from cute_py.dsl.state.tracker import EXTERNAL, Place, Provenance, Recorder, recording
from cute_py.dsl.trace import active

_BUILTIN_FUNCTIONS = frozenset(name for name, value in vars(builtins).items() if callable(value))


def _is_watched(recorder: Recorder, value: Any) -> bool:
    """Return whether using `value` may read state, or run a user's code."""
    kind = type(value)
    if kind is types.ModuleType:
        return author_of_module(value.__name__) is not Author.OWN
    if recorder.has_met(value) or isinstance(value, type | super | types.FunctionType):
        return True
    return author_of_class(kind) is Author.USER or isinstance(value, types.ModuleType)


class _Reading:
    """Stands for an object in `object.name` or `object[key]`."""

    __slots__ = ("_of",)

    def __init__(self, recorder: Recorder, value: Any) -> None:
        self._of = recorder, value

    def __getattribute__(self, name: str) -> Any:
        recorder, owner = object.__getattribute__(self, "_of")
        return accesses.get_attribute(recorder, owner, name)

    def __getitem__(self, key: Any) -> Any:
        recorder, owner = object.__getattribute__(self, "_of")
        return accesses.get_item(recorder, owner, key)


class _Target:
    """Stands for an object in a statement that sets, updates or deletes a part of it.

    An update such as `counts[key] += 1` reads the old value, but the trace does not get to see it.
    """

    __slots__ = ("_of",)

    def __init__(self, recorder: Recorder, value: Any, is_update: bool) -> None:
        object.__setattr__(self, "_of", (recorder, value, is_update))

    def __getattribute__(self, name: str) -> Any:
        recorder, owner, _ = object.__getattribute__(self, "_of")
        if recorder.origin(owner).epoch != EXTERNAL and _is_watched(recorder, owner):
            return Hooks.updated(accesses.get_attribute(recorder, owner, name))
        return _old_value(recorder, owner, getattr(owner, name))

    def __getitem__(self, key: Any) -> Any:
        recorder, owner, _ = object.__getattribute__(self, "_of")
        if accesses.users_member(recorder, owner, "__getitem__"):
            return Hooks.updated(accesses.get_item(recorder, owner, key))
        return _old_value(recorder, owner, owner[key])

    def __setattr__(self, name: str, value: Any) -> None:
        recorder, owner, is_update = object.__getattribute__(self, "_of")
        accesses.set_attribute(recorder, owner, name, value, is_update=is_update)

    def __setitem__(self, key: Any, value: Any) -> None:
        recorder, owner, is_update = object.__getattribute__(self, "_of")
        if is_inert(owner):
            escape(recorder, (key, value))
            owner[key] = value
        else:
            accesses.set_item(recorder, owner, key, value, is_update=is_update)

    def __delattr__(self, name: str) -> None:
        _Target.__setattr__(self, name, ABSENT)

    def __delitem__(self, key: Any) -> None:
        recorder, owner, _ = object.__getattribute__(self, "_of")
        accesses.set_item(recorder, owner, key, ABSENT, is_update=False)


def _old_value(recorder: Recorder, owner: Any, value: Any) -> Any:
    recorder.meet(value, recorder.origin(owner))
    return Hooks.updated(value)


class Hooks:
    """What the twin of one function reports to, together with the functions nested in it."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function
        names = function.__code__.co_freevars
        self.cells = dict(zip(names, function.__closure__ or (), strict=True))

    def enter(self) -> None:
        """Start a call of the function."""
        if recorder := recording.get():
            recorder.entered.add(id(self._function))
            recorder.meet(self._function, origin := recorder.origin(self._function))
            watch_definition(recorder, self._function, origin)

    def variable(self, name: str) -> None:
        """Report that a global or closure variable is about to be read."""
        if (recorder := recording.get()) is None:
            return
        if (cell := self.cells.get(name)) is not None:
            place, value = (id(cell), "cell", name), cell_contents(cell)
            keyed, origin = recorder.keyed.get(id(self._function)), recorder.origin(cell)
            if keyed is None or place in recorder.initial:
                return recorder.read(place, origin, value, lambda: cell_guard(cell))
            keyed.setdefault(place, cell_guard(cell))
            return recorder.meet(value, origin)
        value = _read_global(recorder, self._function.__globals__, name)
        if value is ABSENT and name not in _BUILTIN_FUNCTIONS:
            _read_global(recorder, vars(builtins), name)

    def will_assign(self, variable: Any) -> None:
        """Report that the global or `nonlocal` which the lambda `variable` reads may be set."""
        if recorder := recording.get():
            place, origin = _place_of(recorder, variable)
            if cells := variable.__closure__:
                recorder.may_change(place, origin, lambda: cell_guard(cells[0]))
            else:
                recorder.may_change(
                    place, origin, lambda: item_guard(variable.__globals__, place[2])
                )

    def assigned(self, variable: Any) -> None:
        """Report that it has been set, by a statement other than an update such as `+=`."""
        if recorder := recording.get():
            recorder.store(*_place_of(recorder, variable))

    def importing(self, module: str, names: tuple[str, ...] | None, level: int) -> None:
        """Report what an `import` statement is about to read."""
        if recorder := recording.get():
            variables = self._function.__globals__
            name = absolute_name(Import(module, names, level), variables)
            load = functools.partial(__import__, module, variables, None, names, level)
            found = calls.watch_import(recorder, name, load)
            for member in names or ():
                calls.prepare(recorder, hasattr, (found, member), {})()

    @staticmethod
    def owner(value: Any) -> Any:
        """Return what to read an attribute or an item of."""
        if is_inert(value) or (recorder := recording.get()) is None:
            return value
        return _Reading(recorder, value) if _is_watched(recorder, value) else value

    @staticmethod
    def target(value: Any, is_update: bool) -> Any:
        """Return what to set, update or delete an attribute or an item of."""
        recorder = recording.get()
        return _Target(recorder, value, is_update) if recorder else value

    @staticmethod
    def given_text(function: Any) -> Any:
        """Report a function whose arguments, which are evaluated next, include an f-string."""
        if trace := active.get():
            trace.is_printing = volatile.is_sink(volatile.full_name(function))
        return function

    @staticmethod
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Return what makes this call."""
        if trace := active.get():
            trace.is_printing = False
        if recorder := recording.get():
            return calls.prepare(recorder, function, args, kwargs)
        return functools.partial(function, *args, **kwargs) if callable(function) else function

    @staticmethod
    def operand(value: Any) -> Any:
        """Report an operand, of which an operator may read all."""
        if not is_inert(value) and (recorder := recording.get()):
            escape(recorder, [value], is_read=arrays.is_array(value))
        return value

    @staticmethod
    def key(value: Any) -> Any:
        """Report an index, or a key of a dict or a set."""
        if not is_inert(value) and (recorder := recording.get()):
            accesses.watch_key(recorder, value)
        return value

    @staticmethod
    def updated(value: Any) -> Any:
        """Report the left side of an operator such as `+=`, which may change it in place."""
        if not is_inert(value) and (recorder := recording.get()):
            if isinstance(value, list | set) or arrays.is_array(value):
                accesses.may_change_items(recorder, value)
            else:
                escape(recorder, [value])
        return value

    @staticmethod
    def tested(value: Any) -> Any:
        """Report a value whose truth is tested."""
        if not is_inert(value) and (recorder := recording.get()):
            containers.measure(recorder, bool, value)
        return value

    @staticmethod
    def membership(item: Any, collection: Any) -> tuple[Any, Any]:
        """Report the operands of `in`."""
        if recorder := recording.get():
            containers.search(recorder, item, collection)
        return item, collection

    @staticmethod
    def contains(item: Any, collection: Any) -> bool:
        """`item in collection`."""
        Hooks.membership(item, collection)
        return item in collection

    @staticmethod
    def mapping(value: Any) -> Any:
        """Report the operand of `**`."""
        if recorder := recording.get():
            containers.watch_items(recorder, value, with_values=True)
        return value

    @staticmethod
    def unpacked(value: Any, pattern: containers.Pattern = ()) -> Any:
        """Return what to iterate over, or to assign to a target with this `pattern`."""
        if is_inert(value) or (recorder := recording.get()) is None:
            return value
        return containers.unpackable(recorder, value, pattern)

    @staticmethod
    def looped(value: Any, pattern: containers.Pattern) -> Any:
        """Return what to loop over, with a target of this `pattern` for each item."""
        items = Hooks.unpacked(value)
        if author_of_class(type(items)) is Author.OWN:
            return items
        return (Hooks.unpacked(item, pattern) for item in items)


def _read_global(recorder: Recorder, variables: dict[str, Any], name: str) -> Any:
    place, value = (id(variables), "item", name), variables.get(name, ABSENT)
    if place not in recorder.guards or not (value is ABSENT or is_inert(value)):
        recorder.read(place, Provenance(EXTERNAL, name), value, lambda: item_guard(variables, name))
    return value


def _place_of(recorder: Recorder, variable: Any) -> tuple[Place, Provenance]:
    code = variable.__code__
    if cells := variable.__closure__:
        name = code.co_freevars[0]
        return (id(cells[0]), "cell", name), recorder.origin(cells[0])._replace(name=name)
    return (id(variable.__globals__), "item", code.co_names[0]), Provenance(
        EXTERNAL, code.co_names[0]
    )
