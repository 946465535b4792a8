"""What one object holds, and guards that it still does."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import io
import operator
import pickle
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from cute_py.dsl import pytree
from cute_py.dsl.state import arrays
from cute_py.dsl.state.guards import ABSENT, Guard, alike, cell_contents
from cute_py.dsl.state.trace_rules import Author, author_of_class, class_member, instance_dict

CONTAINERS = (list, set, dict, collections.deque, bytearray)
"""Python's mutable containers."""
_ELEMENTS = (list, set, collections.deque, MappingView)
# Python and its libraries fill these in when they like.
_BOOKKEEPING = (
    *("_abc_impl", "__slotnames__", "__warningregistry__", "__annotations__", "__dict__"),
    *("_value2member_map_", "_inverted_"),  # of an `enum.Flag`
)


class Contents(NamedTuple):
    """The objects directly inside one, and a guard on them unless they cannot change."""

    parts: Sequence[Any]
    guard: Guard | None = None


def _listed(read: Callable[[Any], list[Any]], owner: Any) -> Contents:
    parts = read(owner)
    return Contents(parts, Guard("{0}({1}({2}), {3})", (_all_alike, read, owner, parts)))


def _all_alike(now: list[Any], before: list[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(alike, now, before))


def _entries(mapping: Mapping[Any, Any]) -> list[Any]:
    return [*mapping.keys(), *mapping.values()]


def keys_of(collection: Any) -> Contents:
    """Return what iterating over a collection gives."""
    return _listed(list, collection)


def items_of(value: Any) -> Contents | None:
    """Return the items of a container, an array or a library's iterator, or else None."""
    if isinstance(value, tuple | frozenset):
        return Contents(tuple(value))
    if isinstance(value, slice):
        return Contents((value.start, value.stop, value.step))
    if isinstance(value, np.flatiter):
        return Contents((value.base,))
    if isinstance(value, weakref.ref):
        return Contents((value(),))
    if isinstance(value, ContextVar):
        return _listed(lambda variable: [variable.get(ABSENT)], value)
    if isinstance(value, _ELEMENTS):
        return keys_of(value)
    is_library = author_of_class(type(value)) is Author.LIBRARY
    if isinstance(value, dict) or (is_library and isinstance(value, Mapping)):
        return _listed(_entries, value)
    if arrays.is_array(value):
        holds_objects = isinstance(value, np.ndarray) and value.dtype == object
        return Contents(list(value.flat) if holds_objects else (), arrays.elements_guard(value))
    if is_library and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return _listed(_progress, value)
    try:
        return Contents((), Guard("bytes({0}) == {1}", (value, memoryview(value).tobytes())))
    except (TypeError, ValueError):  # it has no buffer
        return None


def _progress(iterator: Iterator[Any]) -> list[Any]:
    """Return what shows how far a generator or a built-in iterator has got."""
    frame = getattr(iterator, "gi_frame", None)
    position = frame.f_lasti if frame else operator.length_hint(iterator)
    # A `count` only shows in its text, and a `zip` or a `map` in the iterators that it holds.
    held = gc.get_referents(iterator)
    held += [x for group in held if isinstance(group, tuple) for x in group]
    return [position, repr(iterator), *(x for x in held if isinstance(x, Iterator | int))]


def random_state(generator: Any) -> Contents:
    """Return a guard that nothing is drawn from a random generator, if its state can be had."""
    try:
        return _listed(lambda x: [pickle.dumps(x)], generator)
    except (TypeError, pickle.PicklingError):
        return Contents(())


def attributes_of(value: Any) -> Contents:
    """Return what an instance, a class or a module holds under names."""
    if author_of_class(type(value)) is Author.OWN:  # it only leads to a user's objects
        if pytree.is_frozen_dataclass(value):
            return Contents([getattr(value, field.name) for field in dataclasses.fields(value)])
        return Contents([instance_dict(value).get("__wrapped__")])
    if isinstance(value, types.MethodType):
        return Contents((value.__self__, value.__func__))
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return Contents((value.__self__,))
    if isinstance(value, functools.partial | functools.partialmethod):
        return Contents((value.func, value.args, value.keywords))
    if isinstance(value, property):
        return Contents((value.fget, value.fset))
    if isinstance(value, staticmethod | classmethod):
        return Contents((value.__func__,))
    if not hasattr(type(value), "__slots__") and not type(value).__dictoffset__:
        return Contents(())
    return _listed(_named, value)


def _named(owner: Any) -> list[Any]:
    kind = type(owner)
    variables = dict(vars(owner) if isinstance(owner, type) else instance_dict(owner))
    for base in kind.__mro__:
        members = vars(base) if "__slots__" in vars(base) else {}
        slots = (k for k, v in members.items() if isinstance(v, types.MemberDescriptorType))
        variables |= {name: getattr(owner, name, ABSENT) for name in slots}
    is_module = isinstance(owner, types.ModuleType)
    kept = {
        name: value
        for name, value in variables.items()
        if name not in _BOOKKEEPING
        and not (is_module and name.startswith("__"))
        and not isinstance(class_member(kind, name), functools.cached_property)
    }
    return _entries(kept)


def wrapped_by(function: types.FunctionType) -> list[Any]:
    """Return what a library's function may call back, as one that a decorator has made does."""
    held = filter(callable, map(cell_contents, function.__closure__ or ()))
    return [*held, *map(vars(function).get, ("__wrapped__", "registry"))]
