"""Reads and writes of attributes and items, as instrumented code makes them."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cute_py.dsl import pytree
from cute_py.dsl.state import arrays, contents, volatile
from cute_py.dsl.state.escapes import escape, watch_definition
from cute_py.dsl.state.guards import (
    ABSENT,
    Guard,
    alike,
    attribute_guard,
    cell_contents,
    failure_guard,
    gives,
    item_guard,
)
from cute_py.dsl.state.trace_rules import (
    Author,
    author_of_class,
    author_of_module,
    class_member,
    instance_dict,
    is_instrumented,
    is_stateless_class,
    is_torch_tensor,
    is_users_function,
    is_value_class,
)
from cute_py.dsl.state.tracker import EXTERNAL, Place, Recorder
from cute_py.dsl.values import Value

_C_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)


def reporting(recorder: Recorder, function: types.FunctionType) -> Callable[..., Any] | None:
    """Return a form of a Python function that reports what it reads, if it can have one."""
    if not is_instrumented(function.__code__):
        return recorder.twin(function)
    origin = recorder.origin(function)
    watch_definition(recorder, function, origin)
    recorder.meet_all([*map(cell_contents, function.__closure__ or ())], origin)
    return function


def run_member(recorder: Recorder, function: types.FunctionType, *args: Any) -> Any:
    """Call a special method or an accessor, which Python would call without a word."""
    if (twin := reporting(recorder, function)) is None:
        escape(recorder, [function, *args])
    return (twin or function)(*args)


def users_member(recorder: Recorder, owner: Any, name: str) -> types.FunctionType | None:
    """Return the special method that a user's class gives `owner`, if it gives one."""
    kind = type(owner)
    if author_of_class(kind) is not Author.USER:
        return None
    member = class_member(kind, name)
    if not is_users_function(member):
        return None
    _watch_member(recorder, kind, name)
    return member


def _watch_member(recorder: Recorder, kind: type, name: str) -> None:
    """Guard what a class and its bases define as `name`."""
    place, origin = (id(kind), "attribute", name), recorder.origin(kind)
    member = class_member(kind, name, ABSENT)

    def guard() -> Guard:
        binds = hasattr(member, "__get__") and not isinstance(member, types.FunctionType | property)
        if member is not ABSENT and not binds:
            return attribute_guard(kind, name, member)
        return Guard("{0}({1}, {2}, {3}) is {4}", (class_member, kind, name, ABSENT, member))

    if author_of_class(kind) is Author.USER:
        recorder.read(place, origin, member, guard)


def get_attribute(recorder: Recorder, owner: Any, name: str) -> Any:
    """`getattr(owner, name)`."""
    if type(owner) in contents.CONTAINERS:  # their only attributes are fixed
        return getattr(owner, name)
    if isinstance(owner, super):
        return _get_inherited(recorder, owner, name)
    if method := users_member(recorder, owner, "__getattribute__"):
        read = functools.partial(run_member, recorder, method, owner, name)
    else:
        read = functools.partial(get_stored_attribute, recorder, owner, name)
    fallback = users_member(recorder, owner, "__getattr__")
    if fallback is None:
        return read()
    try:
        return read()
    except AttributeError:
        pass
    return run_member(recorder, fallback, owner, name)


def get_stored_attribute(recorder: Recorder, owner: Any, name: str) -> Any:
    """`getattr(owner, name)`, apart from a user's `__getattribute__` and `__getattr__`."""
    kind, origin = type(owner), recorder.origin(owner)
    member, held = class_member(kind, name, ABSENT), instance_dict(owner)
    if name not in held and (getter := _getter(recorder, owner, member)):
        _watch_member(recorder, kind, name)
        return getter()
    descriptor = class_member(owner, name) if isinstance(owner, type) else None
    if method := users_member(recorder, descriptor, "__get__"):
        _watch_member(recorder, owner, name)
        return run_member(recorder, method, descriptor, None, owner)
    is_hooked = any(is_users_function(class_member(kind, x)) for x in _HOOKS)
    read = _base_getattr(kind) if is_hooked else getattr
    if origin.epoch != EXTERNAL or (isinstance(owner, tuple | enum.Enum) and name not in held):
        if name not in held and not isinstance(member, types.MemberDescriptorType):
            _watch_member(recorder, kind, name)
        value = read(owner, name)
        recorder.meet(value, origin)
        return value
    if is_hooked:
        return probe(recorder, (id(owner), "attribute", name), read, owner, name)
    return _get_outside(recorder, owner, name)


_HOOKS = ("__getattribute__", "__getattr__")


def _base_getattr(kind: type) -> Callable[[Any, str], Any]:
    methods = (vars(base).get("__getattribute__") for base in kind.__mro__)
    return next(x for x in methods if isinstance(x, types.WrapperDescriptorType))


def _getter(recorder: Recorder, owner: Any, member: Any) -> Callable[[], Any] | None:
    """Return what runs a user's property or descriptor."""
    if method := users_member(recorder, member, "__get__"):
        return functools.partial(run_member, recorder, method, member, owner, type(owner))
    if isinstance(member, property) and is_users_function(getter := member.fget):
        return functools.partial(run_member, recorder, getter, owner)  # type: ignore[arg-type]
    if isinstance(member, functools.cached_property) and recorder.origin(owner).epoch != EXTERNAL:
        escape(recorder, [member.func, owner])  # outside, it is the cached value that is watched
    return None


def _get_inherited(recorder: Recorder, proxy: Any, name: str) -> Any:
    bases = proxy.__self_class__.__mro__
    later = bases[bases.index(proxy.__thisclass__) + 1 :]
    if base := next((x for x in later if name in vars(x)), None):
        _watch_member(recorder, base, name)
        is_instance = proxy.__self__ is not proxy.__self_class__
        if is_instance and (getter := _getter(recorder, proxy.__self__, vars(base)[name])):
            return getter()
    return getattr(proxy, name)


def _get_outside(recorder: Recorder, owner: Any, name: str) -> Any:
    place, origin = (id(owner), "attribute", name), recorder.origin(owner)
    try:
        value = getattr(owner, name)
    except AttributeError:
        recorder.read(place, origin, None, lambda: attribute_guard(owner, name, ABSENT))
        raise
    if not recorder.needs_guard(place, origin):
        recorder.read(place, origin, value, lambda: attribute_guard(owner, name, value))
    elif _is_fixed(owner, name, value):
        recorder.meet(value, origin)
    elif arrays.is_array(owner) and name in arrays.VIEWS:
        watch_view(recorder, owner, value)
    elif name in instance_dict(owner) or alike(getattr(owner, name), value):
        recorder.read(place, origin, value, lambda: attribute_guard(owner, name, value))
    elif isinstance(value, types.MappingProxyType):  # a new window on the same dict
        recorder.meet(value, origin)
    else:  # it is computed by a library, anew each time
        escape(recorder, [owner], is_read=True)
    return value


def _is_fixed(owner: Any, name: str, value: Any) -> bool:
    """Return whether an attribute is one that programs do not change."""
    if isinstance(owner, types.ModuleType):
        return author_of_module(owner.__name__) is Author.OWN
    if isinstance(owner, type):
        return author_of_class(owner) is not Author.USER
    author = author_of_class(type(owner))
    if author is Author.OWN:
        return name not in instance_dict(owner) or pytree.is_frozen_dataclass(owner)
    is_method = isinstance(value, (types.MethodType, *_C_METHODS)) and value.__self__ is owner
    return is_value_class(type(owner)) or (
        is_method and author is Author.LIBRARY and name not in instance_dict(owner)
    )


def watch_view(recorder: Recorder, array: Any, view: Any) -> None:
    """Note that `view` shares memory with `array`, so that reads of it are reads of that."""
    place, origin = (id(array), "placement"), recorder.origin(array)
    recorder.read(place, origin, view, lambda: arrays.placement_guard(array))
    if origin.epoch == EXTERNAL:
        base = recorder.bases.setdefault(id(array), array)
        if arrays.is_array(view):
            recorder.bases[id(view)] = base


def probe(recorder: Recorder, place: Place, read: Callable[..., Any], *operands: Any) -> Any:
    """Return `read(*operands)`, a read of the first operand that a guard can make again."""
    origin = recorder.origin(operands[0])
    try:
        value = read(*operands)
    except Exception as error:
        kind = type(error)
        recorder.read(place, origin, None, lambda: failure_guard(read, operands, kind))
        raise
    if recorder.needs_guard(place, origin) and not alike(read(*operands), value):
        escape(recorder, operands, is_read=True)  # it makes a new object each time
    else:
        recorder.read(place, origin, value, lambda: _guard_of_call(read, operands, value))
    return value


def _guard_of_call(read: Callable[..., Any], operands: tuple[Any, ...], value: Any) -> Guard:
    if read is operator.getitem:
        return gives("{0}[{1}]", operands, value)
    if read is operator.contains:
        return Guard(f"{{1}} {'in' if value else 'not in'} {{0}}", operands)
    listed = ", ".join(f"{{{i + 1}}}" for i in range(len(operands)))
    return gives(f"{{0}}({listed})", (read, *operands), value)


def watch_key(recorder: Recorder, key: Any) -> None:
    """Watch what hashing and comparing `key` looks at."""
    if type(key) is tuple:
        for part in key:
            watch_key(recorder, part)
    elif not _is_hashed_by_identity(key) or _may_be_index(key):
        escape(recorder, [key])


def _may_be_index(key: Any) -> bool:
    if is_torch_tensor(type(key)):
        return not (key.is_floating_point() or key.is_complex())
    return hasattr(type(key), "__index__")


def _is_hashed_by_identity(key: Any) -> bool:
    kind: Any = type(key)
    return kind.__hash__ is object.__hash__ or is_torch_tensor(kind) or isinstance(key, enum.Enum)


def plain_key(key: Any) -> Any:
    """Return a key as a later call can use it, or ABSENT if it holds more than fixed values."""
    if isinstance(key, Value):  # a lookup makes a host function depend on its value anyway
        return float(key) if key.dtype.is_float else int(key)
    if type(key) is tuple:
        parts = tuple(map(plain_key, key))
        return ABSENT if any(x is ABSENT for x in parts) else parts
    kind = type(key)
    is_fixed = is_stateless_class(kind) or is_value_class(kind) or _is_hashed_by_identity(key)
    return key if is_fixed and kind.__hash__ is not None else ABSENT


def get_item(recorder: Recorder, owner: Any, key: Any) -> Any:
    """`owner[key]`."""
    if method := users_member(recorder, owner, "__getitem__"):
        return run_member(recorder, method, owner, key)
    origin = recorder.origin(owner)
    if isinstance(owner, collections.defaultdict) and key not in owner:
        may_change_items(recorder, owner)
    if isinstance(owner, type) or users_member(recorder, owner, "__missing__"):
        escape(recorder, [owner])
    elif origin.epoch == EXTERNAL and not isinstance(owner, tuple):
        if arrays.is_array(owner):
            return _get_elements(recorder, owner, key)
        if isinstance(key, slice) and isinstance(owner, list):
            return _get_slice(recorder, owner, key)
        if (plain := plain_key(key)) is not ABSENT:
            return probe(recorder, (id(owner), "item", plain), operator.getitem, owner, plain)
        escape(recorder, [owner], is_read=True)
    value = owner[key]
    is_copy = isinstance(key, slice) and isinstance(owner, list | tuple)
    if is_copy or (isinstance(owner, np.ndarray) and not _is_view(value, owner)):
        recorder.meet_all(value if is_copy else [value] * (owner.dtype == object), origin)
    else:
        recorder.meet(value, origin)
    return value


def _is_view(part: Any, array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return isinstance(part, np.ndarray | np.void) and np.may_share_memory(part, array)
    return getattr(part, "_base", getattr(part, "base", None)) is not None


def _get_slice(recorder: Recorder, owner: list[Any], key: slice) -> list[Any]:
    bounds = plain_key((key.start, key.stop, key.step))
    part = owner[key]
    place = (id(owner), "slice", bounds)
    operands = owner, slice(*bounds)
    origin = recorder.origin(owner)
    recorder.read(place, origin, None, lambda: gives("tuple({0}[{1}])", operands, tuple(part)))
    recorder.meet_all(part, origin)
    return part


def _get_elements(recorder: Recorder, array: Any, key: Any) -> Any:
    part = array[key]
    if _is_view(part, array) and not isinstance(part, np.void):
        watch_view(recorder, array, part)
    elif isinstance(part, np.number | np.bool_) and (index := plain_key(key)) is not ABSENT:
        recorder.bases.setdefault(id(array), array)
        probe(recorder, (id(array), "item", index), operator.getitem, array, index)
    else:
        escape(recorder, [array], is_read=True)
    return part


def may_change_items(recorder: Recorder, owner: Any) -> None:
    """Note that a container or an array may be about to change."""
    place, origin = (id(owner), "items"), recorder.origin(owner)
    if recorder.needs_entry(place, origin):
        held = contents.items_of(owner)
        if guard := held and held.guard:
            recorder.may_change(place, origin, lambda: guard)
        else:
            escape(recorder, [owner])


def set_item(recorder: Recorder, owner: Any, key: Any, value: Any, *, is_update: bool) -> None:
    """`owner[key] = value`, or `del owner[key]` if that is ABSENT."""
    arguments = (key,) if value is ABSENT else (key, value)
    name = "__delitem__" if value is ABSENT else "__setitem__"
    if method := users_member(recorder, owner, name):
        return run_member(recorder, method, owner, *arguments)
    if not isinstance(owner, dict | list) or isinstance(key, slice):  # which only hold the value
        escape(recorder, arguments)
    origin = recorder.origin(owner)
    is_entry = isinstance(owner, Mapping) and recorder.has_met(owner)
    is_element = type(owner) is list and type(key) is int and 0 <= key < len(owner)
    if is_entry and (plain := plain_key(key)) is not ABSENT:
        place = (id(owner), "item", plain)
        recorder.may_change(place, origin, lambda: item_guard(owner, plain))
        if not is_update:
            recorder.store(place, origin)
    elif is_element and value is not ABSENT:
        place = (id(owner), "item", key)
        recorder.may_change(place, origin, lambda: gives("{0}[{1}]", (owner, key), owner[key]))
    else:
        may_change_items(recorder, owner)
    return operator.delitem(owner, key) if value is ABSENT else operator.setitem(owner, key, value)


def set_attribute(
    recorder: Recorder, owner: Any, name: str, value: Any, *, is_update: bool = False
) -> None:
    """`setattr(owner, name, value)`, or `delattr(owner, name)` if that is ABSENT."""
    given = () if value is ABSENT else (value,)
    if method := users_member(recorder, owner, "__setattr__" if given else "__delattr__"):
        return run_member(recorder, method, owner, name, *given)
    member = class_member(type(owner), name)
    if method := users_member(recorder, member, "__set__" if given else "__delete__"):
        return run_member(recorder, method, member, owner, *given)
    if given and isinstance(member, property) and is_users_function(setter := member.fset):
        return run_member(recorder, setter, owner, value)  # type: ignore[arg-type]
    if isinstance(member, property | types.GetSetDescriptorType):
        escape(recorder, given)
    will_set_attribute(recorder, owner, name, is_update=is_update)
    return setattr(owner, name, value) if given else delattr(owner, name)


def will_set_attribute(recorder: Recorder, owner: Any, name: str, *, is_update: bool) -> None:
    """Note that an attribute is about to be set or deleted."""
    if volatile.is_sink_class(type(owner)):
        return
    place, origin = (id(owner), "attribute", name), recorder.origin(owner)

    def guard() -> Guard:
        if isinstance(class_member(type(owner), name), functools.cached_property):
            return item_guard(instance_dict(owner), name)
        return attribute_guard(owner, name, getattr(owner, name, ABSENT))

    recorder.may_change(place, origin, guard)
    if not is_update:
        recorder.store(place, origin)
