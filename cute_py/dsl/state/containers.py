"""Guards for iterating over, measuring and searching a container, and for calling its methods."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from typing import Any, cast

from cute_py.dsl import pytree
from cute_py.dsl.rewrite.instrument import Pattern
from cute_py.dsl.state import accesses, arrays, contents, trace_rules as rules, volatile
from cute_py.dsl.state.accesses import guard_key, guardable_key, guarded_read, user_method
from cute_py.dsl.state.escapes import escape
from cute_py.dsl.state.trace_rules import ABSENT, Category, class_category, is_stateless
from cute_py.dsl.state.tracker import Tracker
from cute_py.dsl.trace import in_kernel
from cute_py.dsl.values import Value

# The methods of Python's containers, by what they do.
_READS = ("get", "keys", "items", "values", "copy")
_READS_VALUES = ("items", "values", "copy", "pop", "popleft", "popitem")
_READS_NOTHING = ("append", "appendleft", "insert", "clear", "reverse", "rotate")
_ITERATES_ARGUMENT = ("extend", "extendleft", "update")
_HASHES_ARGUMENT = ("add", "discard", "remove")


def guard_items(tracker: Tracker, collection: object, *, with_values: bool = False) -> None:
    """Guard which objects iterating over `collection` gives, but not what is inside those."""
    kind = type(collection)
    category = class_category(kind)
    is_array = arrays.is_array(collection)
    if rules.is_stateless_class(kind) or (category is Category.INTERNAL and not is_array):
        return
    provenance = tracker.provenance(collection)
    if user_method(tracker, collection, "__iter__") or is_array:
        escape(tracker, [collection], is_read=True)
    elif isinstance(collection, tuple | frozenset):
        tracker.track_all(collection, provenance)
    elif isinstance(collection, Iterator) and category is Category.LIBRARY:
        if tracker.is_tracked(collection):
            tracker.iterators[id(collection)] = collection
            escape(tracker, [collection], is_read=True)
    elif isinstance(collection, Collection) and _is_stable(collection):
        part = "keys" if isinstance(collection, Mapping) and not with_values else "items"
        items = contents.items_of(collection) if with_values else None
        children, guard = items or contents.keys_of(collection)
        if guard is not None:
            tracker.on_read(tracker.locate(collection, part), lambda: guard)
        tracker.track_all(children, provenance)
    else:
        escape(tracker, [collection], is_read=True)


def _is_stable(collection: Collection[object]) -> bool:
    """Return whether iterating again gives the same objects, and runs none of a user's code."""
    if isinstance(collection, contents.CONTAINERS):
        return True
    kind = type(collection)
    is_view = isinstance(collection, Mapping | Set) or kind.__module__ == "builtins"
    is_library = class_category(kind) is Category.LIBRARY
    return is_library and (is_view or kind.__module__.startswith("torch.nn"))


def iterable(tracker: Tracker, value: object) -> object:
    """Return what to iterate over in place of `value`."""
    method: object = user_method(tracker, value, "__iter__")
    has_state = class_category(type(value)) is not Category.INTERNAL and tracker.is_tracked(value)
    if method is None and has_state and not isinstance(value, Collection):
        method = rules.class_member(type(value), "__iter__")  # as of torch's `Sequential`
    if inspect.isfunction(method) and (copy := accesses.instrumented(tracker, method)):
        value = copy(value)
    guard_items(tracker, value)
    return value


def with_escaping_items(tracker: Tracker, value: object) -> object:
    """Return what to give a library in place of `value`: an iterator's items escape one by one."""
    kind = type(value)
    if not (hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools")):
        return value

    def escaped(item: object) -> object:
        escape(tracker, [item], is_read=True)
        return item

    return map(escaped, cast(Iterator[object], value))


def unpackable(tracker: Tracker, value: object, pattern: Pattern) -> object:
    """Return what to assign to a target with this `pattern` in place of `value`."""
    items = iterable(tracker, value)
    if not any(pattern) or is_stateless(items) or not isinstance(items, Iterable):
        return items
    nested = {i: inner for i, inner in enumerate(pattern) if inner}
    return (unpackable(tracker, x, nested[i]) if i in nested else x for i, x in enumerate(items))


def guard_size(tracker: Tracker, function: Callable[[Any], object], value: object) -> None:
    """Guard what `function`, which is `len` or `bool`, finds of `value`."""
    is_external = tracker.is_external(value)
    if not (is_external or rules.is_user_class(type(value))):
        return
    names = ("__len__",) if function is len else ("__bool__", "__len__")
    if any(user_method(tracker, value, name) for name in names):
        escape(tracker, [value])
    elif is_external and not isinstance(value, tuple):
        if function is bool and arrays.is_array(value):
            escape(tracker, [value], is_read=True)
        elif any(rules.class_member(type(value), name) for name in names):
            guarded_read(tracker, (id(value), function.__name__), function, value)


def guard_membership(tracker: Tracker, item: object, collection: object) -> None:
    """Guard what `item in collection` reads."""
    is_traced = in_kernel() and any(isinstance(x, Value) for x in pytree.PLAIN_TUPLES.leaves(item))
    is_hashed = isinstance(collection, Mapping | Set) and not is_traced
    is_external = tracker.is_external(collection)
    if is_hashed and not user_method(tracker, collection, "__contains__"):
        guard_key(tracker, item)
        if not is_external:
            return
        key = guardable_key(item)
        if key is not ABSENT:
            if (id(collection), "item", key) not in tracker.overwritten:
                location = id(collection), "has", key
                guarded_read(tracker, location, operator.contains, collection, key)
            return
    escape(tracker, [item, collection], is_read=True)


def guard_method(tracker: Tracker, owner: object, name: str, args: tuple[object, ...]) -> bool:
    """Guard a call of a library's method of a container, and return whether that was possible."""
    is_builtin = isinstance(owner, contents.CONTAINERS)
    if isinstance(owner, Mapping) and name in ("get", "setdefault", "pop") and args:
        _guard_entry(tracker, owner, args[0])
        if name == "setdefault" and args[0] in owner:
            return True
    elif not is_builtin and (rules.is_user_class(type(owner)) or not isinstance(owner, Mapping)):
        return False
    elif name == "keys" or name in _READS_VALUES:
        guard_items(tracker, owner, with_values=name != "keys")
    elif name in _ITERATES_ARGUMENT:
        for source in args:
            guard_items(tracker, source, with_values=True)
            if isinstance(owner, Mapping) and not isinstance(source, Mapping):
                escape(tracker, [source])  # its pairs are unpacked too
    elif name in _HASHES_ARGUMENT and isinstance(owner, set):
        guard_key(tracker, args)
    elif name not in _READS_NOTHING:
        return False
    if name not in _READS:
        accesses.before_item_write(tracker, owner)
    return True


def _guard_entry(tracker: Tracker, mapping: Mapping[object, object], key: object) -> None:
    guard_key(tracker, key)
    if not tracker.is_tracked(mapping) and isinstance(mapping, dict):
        return
    runs_user_code = any(user_method(tracker, mapping, x) for x in ("__getitem__", "get"))
    fixed = ABSENT if runs_user_code and not tracker.is_external(mapping) else guardable_key(key)
    if fixed is ABSENT:
        escape(tracker, [mapping])
    elif volatile.input_in(mapping):
        escape(tracker, [mapping], is_read=True)
    else:
        # An earlier guard of `[key]` would not tell an entry from a default.
        part = "entry" if (id(mapping), "item", fixed) in tracker.guards else "item"
        guarded_read(tracker, (id(mapping), part, fixed), type(mapping).get, mapping, fixed, ABSENT)
