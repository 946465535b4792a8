"""Iterating over, measuring and searching a container, as instrumented code does."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any

from cute_py.dsl.state import arrays, contents, volatile
from cute_py.dsl.state.accesses import (
    may_change_items,
    plain_key,
    probe,
    reporting,
    users_member,
    watch_key,
)
from cute_py.dsl.state.escapes import escape
from cute_py.dsl.state.guards import ABSENT
from cute_py.dsl.state.trace_rules import (
    Author,
    author_of_class,
    class_member,
    is_inert,
    is_stateless_class,
)
from cute_py.dsl.state.tracker import EXTERNAL, Recorder
from cute_py.dsl.trace import in_kernel
from cute_py.dsl.values import Value

Pattern = tuple["Pattern | None", ...]
"""The shape of an assignment's target, such as `(None, (None, None))` for `a, (b, c)`."""


def watch_items(recorder: Recorder, collection: Any, *, with_values: bool = False) -> None:
    """Watch what iterating over `collection` gives, but not what is inside those objects."""
    kind, origin = type(collection), recorder.origin(collection)
    if is_stateless_class(kind) or (
        author_of_class(kind) is Author.OWN and not arrays.is_array(collection)
    ):
        return
    if users_member(recorder, collection, "__iter__") or arrays.is_array(collection):
        escape(recorder, [collection], is_read=True)
    elif isinstance(collection, tuple | frozenset):
        recorder.meet_all(collection, origin)
    elif isinstance(collection, Iterator) and author_of_class(kind) is Author.LIBRARY:
        if recorder.has_met(collection):
            recorder.iterators[id(collection)] = collection
            escape(recorder, [collection], is_read=True)
    elif isinstance(collection, Collection) and _is_stable(collection):
        is_whole = with_values or not isinstance(collection, Mapping)
        held = contents.items_of(collection) if with_values else None
        parts, guard = held or contents.keys_of(collection)
        if guard is not None:
            place = (id(collection), "items" if is_whole else "keys")
            recorder.read(place, origin, None, lambda: guard)
        recorder.meet_all(parts, origin)
    else:
        escape(recorder, [collection], is_read=True)


def _is_stable(collection: Collection[Any]) -> bool:
    """Return whether iterating again gives the same objects, and runs none of a user's code."""
    if isinstance(collection, contents.CONTAINERS):
        return True
    kind = type(collection)
    is_view = isinstance(collection, Mapping | Set) or kind.__module__ == "builtins"
    is_library = author_of_class(kind) is Author.LIBRARY
    return is_library and (is_view or kind.__module__.startswith("torch.nn"))


def iterable(recorder: Recorder, value: Any) -> Any:
    """Return what to iterate over in place of `value`."""
    method = users_member(recorder, value, "__iter__")
    is_librarys = author_of_class(type(value)) is not Author.OWN and recorder.has_met(value)
    if method is None and is_librarys and not isinstance(value, Collection):
        method = class_member(type(value), "__iter__")  # as of torch's `Sequential`
    if inspect.isfunction(method) and (twin := reporting(recorder, method)):
        iterator = twin(value)
        watch_items(recorder, iterator)
        return iterator
    watch_items(recorder, value)
    return value


def escaping(recorder: Recorder, value: Any) -> Any:
    """Return what to give a library in place of `value`: an iterator has its items watched."""
    kind = type(value)
    if not (hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools")):
        return value

    def watched(item: Any) -> Any:
        if not is_inert(item):
            escape(recorder, [item], is_read=True)
        return item

    return map(watched, value)


def unpackable(recorder: Recorder, value: Any, pattern: Pattern) -> Any:
    """Return what to assign to a target with this `pattern` in place of `value`."""
    value = iterable(recorder, value)
    if not any(pattern) or is_inert(value) or not hasattr(type(value), "__iter__"):
        return value
    inner = dict(enumerate(pattern))
    return (unpackable(recorder, x, p) if (p := inner.get(i)) else x for i, x in enumerate(value))


def measure(recorder: Recorder, function: Callable[[Any], Any], value: Any) -> None:
    """Watch what `len` or `bool` finds of `value`."""
    kind, origin = type(value), recorder.origin(value)
    if origin.epoch != EXTERNAL and author_of_class(kind) is not Author.USER:
        return
    names = ("__len__",) if function is len else ("__bool__", "__len__")
    if any(users_member(recorder, value, name) for name in names):
        escape(recorder, [value])
    elif origin.epoch == EXTERNAL and not isinstance(value, tuple):
        if function is bool and arrays.is_array(value):
            escape(recorder, [value], is_read=True)
        elif any(class_member(kind, name) for name in names):
            probe(recorder, (id(value), function.__name__), function, value)


def search(recorder: Recorder, item: Any, collection: Any) -> None:
    """Watch what `item in collection` looks at."""
    is_hashed = isinstance(collection, Mapping | Set) and not _is_traced(item)
    is_outside = recorder.origin(collection).epoch == EXTERNAL
    if is_hashed and not users_member(recorder, collection, "__contains__"):
        watch_key(recorder, item)
        if not is_outside:
            return
        if (key := plain_key(item)) is not ABSENT:
            if (id(collection), "item", key) not in recorder.stored:
                probe(recorder, (id(collection), "has", key), operator.contains, collection, key)
            return
    escape(recorder, [item, collection], is_read=True)


def _is_traced(item: Any) -> bool:
    if type(item) is tuple:
        return any(map(_is_traced, item))
    return isinstance(item, Value) and in_kernel()


_ADDS_OBJECT = frozenset({"append", "appendleft", "insert", "clear", "reverse", "rotate"})
_ADDS_ITEMS = frozenset({"extend", "extendleft", "update"})
_HASHES = frozenset({"add", "discard", "remove"})
_TAKES = frozenset({"pop", "popleft", "popitem"})


def watch_method(recorder: Recorder, owner: Any, name: str, args: Any) -> bool:
    """Watch a call of a library's method of a container, and return whether that was possible."""
    is_mapping = isinstance(owner, Mapping)
    if not (is_mapping or isinstance(owner, contents.CONTAINERS)):
        return False
    if is_mapping and name in ("get", "setdefault", "pop") and args:
        _watch_entry(recorder, owner, args[0])
    elif author_of_class(type(owner)) is Author.USER and not isinstance(owner, contents.CONTAINERS):
        return False
    elif name == "keys":
        watch_items(recorder, owner)
    elif name in ("items", "values", "copy", *_TAKES):
        watch_items(recorder, owner, with_values=True)
    elif name in _ADDS_ITEMS:
        for source in args:
            watch_items(recorder, source, with_values=True)
            escape(recorder, [source] * (is_mapping and not isinstance(source, Mapping)))
    elif name in _HASHES and isinstance(owner, set):
        watch_key(recorder, args)
    elif name not in _ADDS_OBJECT:
        return False
    is_present = name == "setdefault" and args[0] in owner
    if name not in ("get", "keys", "items", "values", "copy") and not is_present:
        may_change_items(recorder, owner)
    return True


def _watch_entry(recorder: Recorder, mapping: Mapping[Any, Any], key: Any) -> None:
    watch_key(recorder, key)
    if not recorder.has_met(mapping) and isinstance(mapping, dict):
        return
    is_users = any(users_member(recorder, mapping, x) for x in ("__getitem__", "get"))
    is_new = recorder.origin(mapping).epoch != EXTERNAL
    if (is_users and is_new) or (plain := plain_key(key)) is ABSENT:
        escape(recorder, [mapping])
    elif volatile.source_in(mapping):
        escape(recorder, [mapping], is_read=True)
    else:
        place = (id(mapping), "item", plain)
        if place in recorder.guards:  # a guard of `[key]` would not tell an entry from a default
            place = (id(mapping), "entry", plain)
        probe(recorder, place, type(mapping).get, mapping, plain, ABSENT)
