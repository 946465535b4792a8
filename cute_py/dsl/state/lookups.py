"""Taking the steps of a chain such as `config.sizes[0]`, without running any of a user's code."""

from __future__ import annotations

import contextlib
import functools
import os
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

from cute_py.dsl.state import arrays
from cute_py.dsl.state.bytecode import Step
from cute_py.dsl.state.guards import ABSENT, Guard, alike, attribute_guard, gives, item_guard
from cute_py.dsl.state.trace_rules import (
    Author,
    author_of_class,
    author_of_module,
    class_member,
    instance_dict,
    is_users_function,
)

_METHODS = (classmethod, functools.cached_property, functools.partialmethod)


class Found(NamedTuple):
    """Where a step leads, which may be ABSENT, and a guard on that unless it is fixed."""

    value: Any
    guard: Guard | None = None
    part: tuple[Hashable, ...] = ()
    """Which part of the owner the guard is on."""


def look_up(owner: Any, step: Step, arguments: tuple[Any, ...] | None) -> Found | None:
    """Take a step, if it is only a look-up. `arguments` are those of a call of its result."""
    kind, key = type(owner), step.key
    if kind is dict or owner is os.environ:
        if step == Step(True, "get") and arguments:
            key = arguments[0]
        elif step.is_attribute:
            return None
        if isinstance(key, str) or kind is dict:
            return Found(owner.get(key, ABSENT), item_guard(owner, key), ("item", key))
    elif step.is_attribute:
        return _attribute(owner, key)
    elif kind in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
        return Found(owner[key], gives("{0}[{1}]", (owner, key), owner[key]), ("item", key))
    return None


def _attribute(owner: Any, name: str) -> Found | None:
    if isinstance(owner, types.ModuleType):
        is_fixed = author_of_module(owner.__name__) is Author.OWN
    elif isinstance(owner, type):
        is_fixed = author_of_class(owner) is not Author.USER
        member = class_member(owner, name, ABSENT)
        if not is_fixed and (member is ABSENT or hasattr(type(member), "__get__")):
            return None
    elif _is_plain_attribute(owner, name):
        is_fixed = False
    else:
        return None
    with contextlib.suppress(Exception):  # the function may never get there
        value = getattr(owner, name, ABSENT)
        if is_fixed:
            return Found(value)
        if alike(getattr(owner, name, ABSENT), value):
            return Found(value, attribute_guard(owner, name, value), ("attribute", name))
    return None


def _is_plain_attribute(instance: Any, name: str) -> bool:
    """Return whether an instance holds an attribute, or a library's property gives it."""
    kind = type(instance)
    member = class_member(kind, name, ABSENT)
    accessors = [class_member(kind, "__getattribute__"), class_member(type(member), "__get__")]
    if isinstance(member, property):
        accessors.append(member.fget)
    elif member is ABSENT and name not in instance_dict(instance):
        accessors.append(class_member(kind, "__getattr__"))
    is_code = callable(member) or isinstance(member, _METHODS)
    is_own = author_of_class(kind) is Author.OWN
    return not (is_code or is_own or any(map(is_users_function, accessors)))


def only_describes(owner: Any, step: Step) -> bool:
    """Return whether a step leaves alone whatever in `owner` cannot be watched."""
    if not step.is_attribute:
        return False
    is_method = callable(class_member(type(owner), step.key))
    is_harmless = step.key in (*arrays.DESCRIPTIONS, "write", "flush", "put")
    return is_harmless or not (is_method or step.key in arrays.VIEWS)
