"""Reads and writes of attributes and items, made as Python makes them, and tracked on the way."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from cute_py.dsl import pytree
from cute_py.dsl.frames import is_instrumented
from cute_py.dsl.state import arrays, contents, guards, trace_rules as rules, volatile
from cute_py.dsl.state.escapes import escape, track_instrumented
from cute_py.dsl.state.guards import Guard, Operands, attribute_guard, is_equivalent
from cute_py.dsl.state.trace_rules import ABSENT, Category, class_member, instance_dict
from cute_py.dsl.state.tracker import EXTERNAL, Location, LocationKey, Tracker
from cute_py.dsl.values import Value

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_ATTRIBUTE_OVERRIDES = ("__getattribute__", "__getattr__")


def instrumented(tracker: Tracker, function: types.FunctionType) -> types.FunctionType | None:
    """Return a Python function in instrumented form, or None if it has no source."""
    if not is_instrumented(function.__code__):
        return tracker.instrument(function)
    track_instrumented(tracker, function, tracker.provenance(function))
    return function


def call_implicit(tracker: Tracker, function: types.FunctionType, *args: object) -> object:
    """Call a special method or a property, which Python would call without passing a hook."""
    copy = instrumented(tracker, function)
    if copy is None:
        escape(tracker, [function, *args])
    return (copy or function)(*args)


def user_method(tracker: Tracker, owner: object, name: str) -> types.FunctionType | None:
    """Return the special method that a user's class gives `owner`, if it gives one."""
    kind = type(owner)
    member = class_member(kind, name) if rules.is_user_class(kind) else None
    if not rules.is_user_function(member):
        return None
    _guard_member(tracker, kind, name)
    return member


def _guard_member(tracker: Tracker, kind: type, name: str) -> None:
    """Guard what a user's class and its bases define as `name`."""
    if not rules.is_user_class(kind):
        return
    member = class_member(kind, name, ABSENT)

    def guard() -> Guard:
        binds = hasattr(member, "__get__") and not isinstance(member, types.FunctionType | property)
        if member is not ABSENT and not binds:
            return attribute_guard(kind, name, member)
        return Guard("{0}({1}, {2}, {3}) is {4}", (class_member, kind, name, ABSENT, member))

    tracker.on_read(tracker.locate(kind, "attribute", name), guard, member)


def get_attribute(tracker: Tracker, owner: object, name: str) -> object:
    """`getattr(owner, name)`."""
    if type(owner) in contents.CONTAINERS:  # their only attributes are fixed
        return getattr(owner, name)
    if isinstance(owner, super):
        return _get_inherited(tracker, owner, name)
    override = user_method(tracker, owner, "__getattribute__")
    fallback = user_method(tracker, owner, "__getattr__")
    try:
        if override:
            return call_implicit(tracker, override, owner, name)
        return get_stored_attribute(tracker, owner, name)
    except AttributeError:
        if fallback is None:
            raise
    return call_implicit(tracker, fallback, owner, name)


def get_stored_attribute(tracker: Tracker, owner: object, name: str) -> object:
    """`getattr(owner, name)`, apart from a user's `__getattribute__` and `__getattr__`."""
    kind = type(owner)
    provenance = tracker.provenance(owner)
    member = class_member(kind, name, ABSENT)
    in_instance = name in instance_dict(owner)
    if not in_instance and (getter := _user_getter(tracker, owner, member)):
        _guard_member(tracker, kind, name)
        return getter()
    if isinstance(owner, type):
        descriptor = class_member(owner, name)
        if method := user_method(tracker, descriptor, "__get__"):
            _guard_member(tracker, owner, name)
            return call_implicit(tracker, method, descriptor, None, owner)
    is_overridden = any(rules.is_user_function(class_member(kind, x)) for x in _ATTRIBUTE_OVERRIDES)
    read = _base_getattr(kind) if is_overridden else getattr
    is_immutable = isinstance(owner, tuple | enum.Enum) and not in_instance
    if provenance.generation != EXTERNAL or is_immutable:
        if not in_instance and not isinstance(member, types.MemberDescriptorType):
            _guard_member(tracker, kind, name)
        value = read(owner, name)
        tracker.track(value, provenance)
        return value
    if is_overridden:
        return guarded_read(tracker, (id(owner), "attribute", name), read, owner, name)
    return _get_external(tracker, owner, name)


def _base_getattr(kind: type) -> Callable[[object, str], object]:
    methods = (vars(base).get("__getattribute__") for base in kind.__mro__)
    return next(x for x in methods if isinstance(x, types.WrapperDescriptorType))


def _user_getter(tracker: Tracker, owner: object, member: object) -> Callable[[], object] | None:
    """Return a call of `member`, if that is a user's property or descriptor."""
    if method := user_method(tracker, member, "__get__"):
        return functools.partial(call_implicit, tracker, method, member, owner, type(owner))
    if isinstance(member, property) and rules.is_user_function(member.fget):
        return functools.partial(call_implicit, tracker, member.fget, owner)
    if isinstance(member, functools.cached_property) and not tracker.is_external(owner):
        escape(tracker, [member.func, owner])  # of an external owner, the cached value is guarded
    return None


def _get_inherited(tracker: Tracker, proxy: Any, name: str) -> object:
    """`super().name`."""
    bases = proxy.__self_class__.__mro__
    later = bases[bases.index(proxy.__thisclass__) + 1 :]
    if base := next((x for x in later if name in vars(x)), None):
        _guard_member(tracker, base, name)
        is_instance = proxy.__self__ is not proxy.__self_class__
        if is_instance and (getter := _user_getter(tracker, proxy.__self__, vars(base)[name])):
            return getter()
    return getattr(proxy, name)


def _get_external(tracker: Tracker, owner: object, name: str) -> object:
    location = tracker.locate(owner, "attribute", name)
    try:
        value = getattr(owner, name)
    except AttributeError:
        tracker.on_read(location, lambda: attribute_guard(owner, name, ABSENT))
        raise
    guard = functools.partial(attribute_guard, owner, name, value)
    if not tracker.needs_guard(location):
        tracker.on_read(location, guard, value)
    elif _is_fixed(owner, name, value):
        tracker.track(value, location.provenance)
    elif arrays.is_array(owner) and name in arrays.VIEWS:
        track_view(tracker, owner, value)
    elif name in instance_dict(owner) or is_equivalent(getattr(owner, name), value):
        tracker.on_read(location, guard, value)
    elif isinstance(value, types.MappingProxyType):  # a new proxy of the same dict
        tracker.track(value, location.provenance)
    else:  # a library computes it anew each time
        escape(tracker, [owner], is_read=True)
    return value


def _is_fixed(owner: object, name: str, value: object) -> bool:
    """Return whether an attribute is one that programs do not change."""
    if isinstance(owner, types.ModuleType):
        return rules.module_category(owner.__name__) is Category.INTERNAL
    if isinstance(owner, type):
        return not rules.is_user_class(owner)
    category = rules.class_category(type(owner))
    in_class = name not in instance_dict(owner)
    if category is Category.INTERNAL:
        return in_class or pytree.is_frozen_dataclass(owner)
    is_method = isinstance(value, _METHODS) and value.__self__ is owner and in_class
    return rules.is_value_class(type(owner)) or (is_method and category is Category.LIBRARY)


def track_view(tracker: Tracker, array: object, view: object) -> None:
    """Note that `view` shares memory with `array`, so that reading one is reading the other."""
    location = tracker.locate(array, "placement")
    tracker.on_read(location, lambda: arrays.placement_guard(array), view)
    if tracker.is_external(array):
        base = tracker.view_bases.setdefault(id(array), array)
        if arrays.is_array(view):
            tracker.view_bases[id(view)] = base


def guarded_read(
    tracker: Tracker, part: LocationKey, read: Callable[..., object], *operands: object
) -> object:
    """Return `read(*operands)`, a read of the first operand, with a guard that repeats it."""
    location = Location(part, tracker.provenance(operands[0]))
    try:
        value = read(*operands)
    except Exception as error:
        guard = Guard("{0}({1}, {2}) is {3}", (_exception_of, read, operands, type(error)))
        tracker.on_read(location, lambda: guard)
        raise
    if tracker.needs_guard(location) and not is_equivalent(read(*operands), value):
        escape(tracker, operands, is_read=True)  # it makes a new object each time
    else:
        tracker.on_read(location, lambda: _call_guard(read, operands, value), value)
    return value


def _exception_of(read: Callable[..., object], operands: Operands) -> type | None:
    try:
        read(*operands)
    except Exception as error:
        return type(error)
    return None


def _call_guard(read: Callable[..., object], operands: Operands, value: object) -> Guard:
    if read is operator.getitem:
        return guards.item_guard(operands[0], operands[1], value)
    if read is operator.contains:
        return Guard("{1} in {0}" if value else "{1} not in {0}", operands)
    listed = ", ".join(f"{{{i + 1}}}" for i in range(len(operands)))
    return guards.value_guard(f"{{0}}({listed})", (read, *operands), value)


def guard_key(tracker: Tracker, key: object) -> None:
    """Guard the state that hashing `key`, comparing it, or using it as an index reads."""
    for leaf in pytree.PLAIN_TUPLES.leaves(key):
        if not _is_hashed_by_identity(leaf) or _may_be_index(leaf):
            escape(tracker, [leaf])


def _may_be_index(key: Any) -> bool:
    if rules.is_torch_tensor(type(key)):
        return not (key.is_floating_point() or key.is_complex())
    return hasattr(type(key), "__index__")


def _is_hashed_by_identity(key: object) -> bool:
    has_default_hash = class_member(type(key), "__hash__") is object.__hash__
    return has_default_hash or rules.is_torch_tensor(type(key)) or isinstance(key, enum.Enum)


def guardable_key(key: object) -> Hashable:
    """Return a key as a later call's guard can use it, or ABSENT if it holds mutable state."""
    if isinstance(key, Value):  # a lookup makes a host function depend on its value anyway
        return float(key) if key.dtype.is_float else int(key)
    if type(key) is tuple:
        children = tuple(map(guardable_key, key))
        return ABSENT if any(x is ABSENT for x in children) else children
    kind = type(key)
    is_immutable = rules.is_stateless_class(kind) or rules.is_value_class(kind)
    is_fixed = is_immutable or _is_hashed_by_identity(key)
    return key if is_fixed and kind.__hash__ is not None else ABSENT


def get_item(tracker: Tracker, owner: Any, key: object) -> object:
    """`owner[key]`."""
    if method := user_method(tracker, owner, "__getitem__"):
        return call_implicit(tracker, method, owner, key)
    provenance = tracker.provenance(owner)
    if isinstance(owner, collections.defaultdict) and key not in owner:
        before_item_write(tracker, owner)
    if isinstance(owner, type) or user_method(tracker, owner, "__missing__"):
        escape(tracker, [owner])
    elif provenance.generation == EXTERNAL and not isinstance(owner, tuple):
        if arrays.is_array(owner):
            return _get_elements(tracker, owner, key)
        if isinstance(key, slice) and isinstance(owner, list):
            return _get_slice(tracker, owner, key)
        fixed = guardable_key(key)
        if fixed is not ABSENT:
            return guarded_read(tracker, (id(owner), "item", fixed), operator.getitem, owner, fixed)
        escape(tracker, [owner], is_read=True)
    value = operator.getitem(owner, key)
    if isinstance(key, slice) and isinstance(owner, list | tuple):  # a new list of old objects
        tracker.track_all(value, provenance)
    elif not isinstance(owner, np.ndarray) or owner.dtype == object or _is_view(value, owner):
        tracker.track(value, provenance)
    return value


def _is_view(part: object, array: object) -> bool:
    if isinstance(array, np.ndarray):
        return isinstance(part, np.ndarray | np.void) and np.may_share_memory(part, array)
    return getattr(part, "_base", getattr(part, "base", None)) is not None


def _get_slice(tracker: Tracker, owner: list[object], key: slice) -> list[object]:
    bounds = guardable_key((key.start, key.stop, key.step))
    items = owner[key]
    if isinstance(bounds, tuple):
        guard = guards.value_guard("tuple({0}[{1}])", (owner, slice(*bounds)), tuple(items))
        tracker.on_read(tracker.locate(owner, "slice", bounds), lambda: guard)
    else:  # a bound is mutable, such as a 0-d array
        escape(tracker, [owner])
    tracker.track_all(items, tracker.provenance(owner))
    return items


def _get_elements(tracker: Tracker, array: Any, key: object) -> object:
    part = array[key]
    index = guardable_key(key) if isinstance(part, np.number | np.bool_) else ABSENT
    if _is_view(part, array) and not isinstance(part, np.void):
        track_view(tracker, array, part)
    elif index is not ABSENT:
        tracker.view_bases.setdefault(id(array), array)
        guarded_read(tracker, (id(array), "item", index), operator.getitem, array, index)
    else:
        escape(tracker, [array], is_read=True)
    return part


def before_item_write(tracker: Tracker, owner: object) -> None:
    """Note that any item of a container or an array may be about to change."""
    location = tracker.locate(owner, "items")
    if tracker.cares_about_write(location):
        items = contents.items_of(owner)
        if guard := items and items.guard:
            tracker.before_write(location, lambda: guard)
        else:
            escape(tracker, [owner])


def set_item(tracker: Tracker, owner: Any, key: object, value: object, is_update: bool) -> None:
    """`owner[key] = value`, or `del owner[key]` if the value is ABSENT."""
    arguments = (key,) if value is ABSENT else (key, value)
    if method := user_method(tracker, owner, "__delitem__" if value is ABSENT else "__setitem__"):
        call_implicit(tracker, method, owner, *arguments)
        return
    only_holds_value = isinstance(owner, dict | list) and not isinstance(key, slice)
    if not only_holds_value:
        escape(tracker, arguments)
    is_entry = isinstance(owner, Mapping) and tracker.is_tracked(owner)
    fixed = guardable_key(key) if is_entry else ABSENT
    if fixed is not ABSENT:
        location = tracker.locate(owner, "item", fixed)
        tracker.before_write(location, lambda: guards.entry_guard(owner, fixed))
        if not is_update:
            tracker.on_overwrite(location)
    elif type(owner) is list and type(key) is int and 0 <= key < len(owner) and value is not ABSENT:
        guard = functools.partial(guards.item_guard, owner, key, owner[key])
        tracker.before_write(tracker.locate(owner, "item", key), guard)
    else:
        before_item_write(tracker, owner)
    if value is ABSENT:
        del owner[key]
    else:
        owner[key] = value


def set_attribute(
    tracker: Tracker, owner: object, name: str, value: object, is_update: bool = False
) -> object:
    """`setattr(owner, name, value)`, or `delattr(owner, name)` if the value is ABSENT."""
    given = () if value is ABSENT else (value,)
    if method := user_method(tracker, owner, "__setattr__" if given else "__delattr__"):
        return call_implicit(tracker, method, owner, name, *given)
    member = class_member(type(owner), name)
    if method := user_method(tracker, member, "__set__" if given else "__delete__"):
        return call_implicit(tracker, method, member, owner, *given)
    if given and isinstance(member, property) and rules.is_user_function(member.fset):
        return call_implicit(tracker, member.fset, owner, value)
    if isinstance(member, property | types.GetSetDescriptorType):
        escape(tracker, given)
    before_attribute_write(tracker, owner, name, is_update)
    write: Callable[..., object] = setattr if given else delattr
    return write(owner, name, *given)


def before_attribute_write(tracker: Tracker, owner: object, name: str, is_update: bool) -> None:
    """Note that an attribute is about to be set or deleted."""
    if volatile.is_output_only_class(type(owner)):
        return
    location = tracker.locate(owner, "attribute", name)

    def guard() -> Guard:
        if isinstance(class_member(type(owner), name), functools.cached_property):
            return guards.entry_guard(instance_dict(owner), name)
        return attribute_guard(owner, name, getattr(owner, name, ABSENT))

    tracker.before_write(location, guard)
    if not is_update:
        tracker.on_overwrite(location)
