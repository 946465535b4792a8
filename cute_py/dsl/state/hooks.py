"""All that instrumented code calls. Outside a trace, none of it has any effect."""

import builtins
import functools
from collections.abc import Callable, Container, Iterable
from types import CellType, FunctionType, ModuleType
from typing import Any, cast

from cute_py.dsl.rewrite.instrument import Pattern
from cute_py.dsl.rewrite.recompile import closure_of
from cute_py.dsl.state import accesses, arrays, calls, containers, trace_rules as rules, volatile
from cute_py.dsl.state.escapes import ImportStatement, escape, guard_definition
from cute_py.dsl.state.guards import cell_contents, cell_guard, entry_guard
from cute_py.dsl.state.trace_rules import ABSENT, Category, is_stateless
from cute_py.dsl.state.tracker import LazyGuard, Location, Tracker, active_tracker
from cute_py.dsl.trace import active

_BUILTIN_FUNCTIONS = frozenset(name for name, value in vars(builtins).items() if callable(value))
_NAMESPACES = (type, super, FunctionType, ModuleType)


def _tracker_for(value: object) -> Tracker | None:
    return None if is_stateless(value) else active_tracker.get()


def _needs_proxy(tracker: Tracker, value: object) -> bool:
    """Return whether reading from `value` may read tracked state, or run a user's code."""
    if type(value) is ModuleType:
        return rules.module_category(value.__name__) is not Category.INTERNAL
    is_tracked = tracker.is_tracked(value)
    return is_tracked or isinstance(value, _NAMESPACES) or rules.is_user_class(type(value))


class _ReadProxy:
    """Stands for an object in `object.name` or `object[key]`."""

    __slots__ = ("_of",)

    def __init__(self, tracker: Tracker, owner: object) -> None:
        self._of = tracker, owner

    def __getattribute__(self, name: str) -> object:
        tracker, owner = object.__getattribute__(self, "_of")
        return accesses.get_attribute(tracker, owner, name)

    def __getitem__(self, key: object) -> object:
        tracker, owner = object.__getattribute__(self, "_of")
        return accesses.get_item(tracker, owner, key)


class _WriteProxy:
    """Stands for an object in a statement that sets, updates or deletes a part of it.

    An update such as `counts[key] += 1` reads the old value, but only to write it back, and so
    leaves no guard.
    """

    __slots__ = ("_of",)

    def __init__(self, tracker: Tracker, owner: object, is_update: bool) -> None:
        object.__setattr__(self, "_of", (tracker, owner, is_update))

    def __getattribute__(self, name: str) -> object:
        tracker, owner, _ = object.__getattribute__(self, "_of")
        if not tracker.is_external(owner) and _needs_proxy(tracker, owner):
            return _before_update(tracker, accesses.get_attribute(tracker, owner, name))
        return _old_value(tracker, owner, getattr(owner, name))

    def __getitem__(self, key: object) -> object:
        tracker, owner, _ = object.__getattribute__(self, "_of")
        if accesses.user_method(tracker, owner, "__getitem__"):
            return _before_update(tracker, accesses.get_item(tracker, owner, key))
        return _old_value(tracker, owner, owner[key])

    def __setattr__(self, name: str, value: object) -> None:
        tracker, owner, is_update = object.__getattribute__(self, "_of")
        accesses.set_attribute(tracker, owner, name, value, is_update)

    def __setitem__(self, key: object, value: object) -> None:
        tracker, owner, is_update = object.__getattribute__(self, "_of")
        if is_stateless(owner):
            escape(tracker, (key, value))
            owner[key] = value
        else:
            accesses.set_item(tracker, owner, key, value, is_update)

    def __delattr__(self, name: str) -> None:
        _WriteProxy.__setattr__(self, name, ABSENT)

    def __delitem__(self, key: object) -> None:
        tracker, owner, _ = object.__getattribute__(self, "_of")
        accesses.set_item(tracker, owner, key, ABSENT, is_update=False)


def _old_value(tracker: Tracker, owner: object, value: object) -> object:
    tracker.track(value, tracker.provenance(owner))
    return _before_update(tracker, value)


def _before_update(tracker: Tracker, value: object) -> object:
    if isinstance(value, list | set) or arrays.is_array(value):
        accesses.before_item_write(tracker, value)
    else:
        escape(tracker, [value])
    return value


class StateHooks:
    """What one instrumented function reports to, together with the functions nested in it."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self.cells = closure_of(function)

    def enter(self) -> None:
        if tracker := active_tracker.get():
            tracker.entered.add(id(self._function))
            provenance = tracker.provenance(self._function)
            tracker.track(self._function, provenance)
            guard_definition(tracker, self._function, provenance)

    def variable(self, name: str) -> None:
        """Report that a global or closure variable is about to be read."""
        tracker = active_tracker.get()
        if tracker is None:
            return
        if name in self.cells:
            return self._read_cell(tracker, name, self.cells[name])
        value = _read_global(tracker, self._function.__globals__, name)
        if value is ABSENT and name not in _BUILTIN_FUNCTIONS:
            _read_global(tracker, vars(builtins), name)

    def _read_cell(self, tracker: Tracker, name: str, cell: CellType) -> None:
        location = tracker.locate(cell, "cell", name)
        held_back = tracker.closure_guards.get(id(self._function))
        if held_back is None or location.key in tracker.initial_guards:
            tracker.on_read(location, lambda: cell_guard(cell), cell_contents(cell))
        else:
            held_back.setdefault(location.key, cell_guard(cell))
            tracker.track(cell_contents(cell), location.provenance)

    def will_assign(self, reader: FunctionType) -> None:
        """Report that the global or `nonlocal` which the lambda `reader` reads may be set."""
        if tracker := active_tracker.get():
            tracker.before_write(*_variable_read_by(tracker, reader))

    def assigned(self, reader: FunctionType) -> None:
        """Report that the variable has been set, by other than an update such as `+=`."""
        if tracker := active_tracker.get():
            tracker.on_overwrite(_variable_read_by(tracker, reader)[0])

    def importing(self, module: str, names: tuple[str, ...] | None, level: int) -> None:
        """Report what an `import` statement is about to read."""
        if tracker := active_tracker.get():
            name = ImportStatement(module, names, level).absolute_name(self._function)
            variables = self._function.__globals__
            load = functools.partial(__import__, module, variables, None, names, level)
            found = calls.guarded_import(tracker, name, load)
            for member in names or ():
                calls.prepare(tracker, hasattr, (found, member), {})()

    def reading(self, value: object) -> object:
        """Return what to read an attribute or an item of."""
        tracker = _tracker_for(value)
        return _ReadProxy(tracker, value) if tracker and _needs_proxy(tracker, value) else value

    def writing(self, value: object, is_update: bool) -> object:
        """Return what to set, update or delete an attribute or an item of."""
        tracker = active_tracker.get()
        return _WriteProxy(tracker, value, is_update) if tracker else value

    def before_fstring(self, function: object) -> object:
        """Report a function whose arguments, which are evaluated next, include an f-string."""
        if trace := active.get():
            trace.is_printing = volatile.is_output_only(volatile.full_name(function))
        return function

    def call(self, function: Any, /, *args: object, **kwargs: object) -> Callable[[], object]:
        """Return a thunk that makes this call."""
        if trace := active.get():
            trace.is_printing = False
        if tracker := active_tracker.get():
            return calls.prepare(tracker, function, args, kwargs)
        return functools.partial(function, *args, **kwargs) if callable(function) else function

    def operand(self, value: object) -> object:
        """Report an operand, of which an operator may read all."""
        if tracker := _tracker_for(value):
            escape(tracker, [value], is_read=arrays.is_array(value))
        return value

    def key(self, value: object) -> object:
        """Report an index, or a key of a dict or a set."""
        if tracker := _tracker_for(value):
            accesses.guard_key(tracker, value)
        return value

    def updated(self, value: object) -> object:
        """Report the left side of an operator such as `+=`, which may change it in place."""
        tracker = _tracker_for(value)
        return _before_update(tracker, value) if tracker else value

    def tested(self, value: object) -> object:
        """Report a value whose truth is tested."""
        if tracker := _tracker_for(value):
            containers.guard_size(tracker, bool, value)
        return value

    def membership(self, item: object, collection: object) -> tuple[object, object]:
        """Report the operands of `in`."""
        if tracker := active_tracker.get():
            containers.guard_membership(tracker, item, collection)
        return item, collection

    def contains(self, item: object, collection: Container[object]) -> bool:
        self.membership(item, collection)
        return item in collection

    def mapping(self, value: object) -> object:
        """Report the operand of `**`."""
        if tracker := active_tracker.get():
            containers.guard_items(tracker, value, with_values=True)
        return value

    def unpacked(self, value: object, pattern: Pattern = ()) -> object:
        """Return what to iterate over, or to assign to a target with this `pattern`."""
        tracker = _tracker_for(value)
        return containers.unpackable(tracker, value, pattern) if tracker else value

    def looped(self, value: object, pattern: Pattern) -> object:
        """Return what to loop over, with a target of this `pattern` for each item."""
        items = self.unpacked(value)
        if rules.class_category(type(items)) is Category.INTERNAL:
            return items
        return (self.unpacked(item, pattern) for item in cast(Iterable[object], items))


def _read_global(tracker: Tracker, variables: dict[str, object], name: str) -> object:
    value = variables.get(name, ABSENT)
    is_guarded = (id(variables), "item", name) in tracker.guards
    if not (is_guarded and (value is ABSENT or is_stateless(value))):
        location = Location.of_global(variables, name)
        tracker.on_read(location, lambda: entry_guard(variables, name), value)
    return value


def _variable_read_by(tracker: Tracker, reader: FunctionType) -> tuple[Location, LazyGuard]:
    for name, cell in closure_of(reader).items():
        provenance = tracker.provenance(cell)._replace(name=name)
        return Location((id(cell), "cell", name), provenance), functools.partial(cell_guard, cell)
    variable = reader.__globals__, reader.__code__.co_names[0]
    return Location.of_global(*variable), functools.partial(entry_guard, *variable)
