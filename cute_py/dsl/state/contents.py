"""The children of any Python object, and a guard that it still has them."""

import collections
import functools
import gc
import io
import operator
import pickle
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cute_py.dsl import pytree
from cute_py.dsl.state import arrays, trace_rules as rules
from cute_py.dsl.state.guards import Guard, captured_values, is_equivalent
from cute_py.dsl.state.trace_rules import ABSENT, Category, class_category, instance_dict

T = TypeVar("T")

CONTAINERS = (list, set, dict, collections.deque, bytearray)
"""Python's mutable containers."""
# The children of these nodes cannot be replaced, and so need no guard.
_FIXED_ITEMS = pytree.Registry(
    {
        tuple: pytree.TUPLE,
        frozenset: pytree.SET,
        slice: pytree.attributes("start", "stop", "step"),
        np.flatiter: pytree.attributes("base"),
        weakref.ref: pytree.NodeType(lambda reference: [reference()]),
    }
)
_FIXED_ATTRIBUTES = pytree.Registry(
    {
        types.MethodType: pytree.METHOD,
        types.BuiltinMethodType: pytree.attributes("__self__"),
        types.MethodWrapperType: pytree.attributes("__self__"),
        functools.partial: pytree.PARTIAL,
        functools.partialmethod: pytree.PARTIAL,
        property: pytree.attributes("fget", "fset"),
        staticmethod: pytree.attributes("__func__"),
        classmethod: pytree.attributes("__func__"),
    }
)
# Python and `enum.Flag` fill these in when they like.
_BOOKKEEPING = ("_abc_impl", "__slotnames__", "__warningregistry__", "__annotations__", "__dict__")
_IGNORED_ATTRIBUTES = (*_BOOKKEEPING, "_value2member_map_", "_inverted_")


class Contents(NamedTuple):
    """The objects directly inside one, and a guard on them unless they cannot change."""

    children: pytree.Children
    guard: Guard | None = None


def _guarded(read: Callable[[T], list[object]], owner: T) -> Contents:
    children = read(owner)
    return Contents(children, Guard("{0}({1}({2}), {3})", (_all_equivalent, read, owner, children)))


def _all_equivalent(now: list[object], before: list[object]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(is_equivalent, now, before))


def _entries(mapping: Mapping[T, object]) -> list[object]:
    return [*mapping.keys(), *mapping.values()]


def keys_of(collection: Any) -> Contents:
    return _guarded(list, collection)


def items_of(value: object) -> Contents | None:
    """Return the items of a container, an array or a library's iterator, or else None."""
    children = _FIXED_ITEMS.children(value)
    if children is not None:
        return Contents(tuple(children))
    if isinstance(value, ContextVar):
        return _guarded(lambda variable: [variable.get(ABSENT)], value)
    if isinstance(value, list | set | collections.deque | MappingView):
        return keys_of(value)
    is_library = class_category(type(value)) is Category.LIBRARY
    if isinstance(value, dict) or (is_library and isinstance(value, Mapping)):
        return _guarded(_entries, value)
    if arrays.is_array(value):
        objects = value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
        return Contents(list(objects), arrays.elements_guard(value))
    if is_library and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return _guarded(_progress, value)
    try:
        data = memoryview(value).tobytes()  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it has no buffer
        return None
    return Contents((), Guard("bytes({0}) == {1}", (value, data)))


def _progress(iterator: Iterator[object]) -> list[object]:
    """Return what shows how far a generator or a built-in iterator has got."""
    frame = getattr(iterator, "gi_frame", None)
    position = frame.f_lasti if frame else operator.length_hint(iterator)
    # A `count` only shows in its text, and a `zip` or a `map` in the iterators that it holds.
    held = gc.get_referents(iterator)
    held += [x for group in held if isinstance(group, tuple) for x in group]
    return [position, repr(iterator), *(x for x in held if isinstance(x, Iterator | int))]


def random_state(generator: object) -> Contents:
    """Return a guard that nothing is drawn from a random generator, if its state can be had."""
    try:
        return _guarded(lambda x: [pickle.dumps(x)], generator)
    except (TypeError, pickle.PicklingError):
        return Contents(())


def attributes_of(value: object) -> Contents:
    """Return what an instance, a class or a module holds under names."""
    kind = type(value)
    if class_category(kind) is Category.INTERNAL:  # only the user's objects in it matter
        if pytree.is_frozen_dataclass(value):
            return Contents(pytree.DATACLASS.children(value))
        return Contents([instance_dict(value).get("__wrapped__")])
    children = _FIXED_ATTRIBUTES.children(value)
    if children is None and (hasattr(kind, "__slots__") or kind.__dictoffset__):
        return _guarded(_attribute_entries, value)
    return Contents(children or ())


def _attribute_entries(owner: object) -> list[object]:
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
        if name not in _IGNORED_ATTRIBUTES
        and not (is_module and name.startswith("__"))
        and not isinstance(rules.class_member(kind, name), functools.cached_property)
    }
    return _entries(kept)


def callbacks_of(function: types.FunctionType) -> list[object]:
    """Return what a library's function may call, as a decorator's wrapper calls what it wraps."""
    captured = filter(callable, captured_values(function))
    return [*captured, *map(vars(function).get, ("__wrapped__", "registry"))]
