"""What a function without source may read: the access paths in its bytecode, as `config.sizes[0]`.

Paths are followed without running any of the user's code.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import itertools
import os
from collections.abc import Hashable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from cute_py.code_cache import per_code
from cute_py.dsl.rewrite.recompile import nested_code
from cute_py.dsl.state import arrays, guards, trace_rules as rules
from cute_py.dsl.state.trace_rules import ABSENT, Category, class_member

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_FREE = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_DEREF", "DELETE_DEREF")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_METHODS = (classmethod, functools.cached_property, functools.partialmethod)

Arguments = tuple[Hashable, ...]


class Accessor(NamedTuple):
    """`.attribute`, or without one, `[key]`."""

    attribute: str = ""
    key: Hashable = None


class AccessPath(NamedTuple):
    """A global or closure variable, and the accessors that follow it."""

    name: str
    is_global: bool
    line: int
    accessors: tuple[Accessor, ...] = ()
    arguments: Arguments | None = None
    """Those of a call that ends the path, if they are all constants and positional."""


class ImportStatement(NamedTuple):
    """The arguments that an `import` gives to `__import__`."""

    module: str
    names: tuple[str, ...] | None
    level: int

    def absolute_name(self, function: FunctionType) -> str:
        """Return the full name of the module, when the statement stands in `function`."""
        name = "." * self.level + self.module
        return importlib.util.resolve_name(name, function.__globals__.get("__package__"))


@per_code
def external_accesses(code: CodeType) -> list[AccessPath | ImportStatement]:
    """Return the ways in which code and its nested functions reach state outside them."""
    listed = [x for x in dis.get_instructions(code) if x.opcode != dis.EXTENDED_ARG]
    found: list[AccessPath | ImportStatement] = []
    for index, instruction in enumerate(listed):
        name = instruction.argval
        is_global = instruction.opname in _GLOBAL
        if is_global or (instruction.opname in _FREE and name in code.co_freevars):
            line = instruction.positions and instruction.positions.lineno
            path = AccessPath(name, is_global, line or code.co_firstlineno)
            following = (listed[i] for i in range(index + 1, len(listed)))
            is_load = instruction.opname.startswith("LOAD")
            found.append(_extended(path, following) if is_load else path)
        elif instruction.opname == "IMPORT_NAME":
            found.append(ImportStatement(name, listed[index - 1].argval, listed[index - 2].argval))
    for inner in itertools.chain(*map(external_accesses, nested_code(code))):
        if isinstance(inner, ImportStatement) or inner.is_global or inner.name in code.co_freevars:
            found.append(inner)
    return found


def _extended(path: AccessPath, following: Iterable[dis.Instruction]) -> AccessPath:
    """Return a variable's path with the accessors and the call that the next instructions make."""
    accessors: list[Accessor] = []
    constants: list[Hashable] = []
    # After a jump target, as in `(a if p else b).c`, an accessor may apply to another variable.
    for instruction in itertools.takewhile(lambda x: not x.is_jump_target, following):
        name = instruction.opname
        if name in ("LOAD_ATTR", "LOAD_METHOD") and not constants:
            accessors.append(Accessor(instruction.argval))
        elif name in _CONSTANT:
            constants.append(instruction.argval)
        elif (name == "BINARY_SUBSCR" or instruction.argrepr == "[]") and len(constants) == 1:
            accessors.append(Accessor(key=constants.pop()))
        elif name in ("PRECALL", "CALL") and instruction.arg == len(constants):
            return path._replace(accessors=tuple(accessors), arguments=tuple(constants))
        elif name != "PUSH_NULL":
            break
    return path._replace(accessors=tuple(accessors))


class Lookup(NamedTuple):
    """The value that an accessor gives, which may be ABSENT, and a guard unless it is fixed."""

    value: object
    guard: guards.Guard | None = None
    part: tuple[Hashable, ...] = ()
    """The key of the guard's location, after the owner's `id`."""


def look_up(owner: object, accessor: Accessor, arguments: Arguments | None) -> Lookup | None:
    """Apply an accessor, if it only looks something up. `arguments` are those of a call of it."""
    attribute, key = accessor
    if type(owner) is dict or owner is os.environ:
        if attribute == "get" and arguments:
            key = arguments[0]
        elif attribute:
            return None
        if type(owner) is dict:
            return Lookup(owner.get(key, ABSENT), guards.entry_guard(owner, key), ("item", key))
        if isinstance(key, str):
            value = os.environ.get(key, ABSENT)
            return Lookup(value, guards.entry_guard(os.environ, key), ("item", key))
    elif attribute:
        return _look_up_attribute(owner, attribute)
    elif (type(owner) is list or type(owner) is tuple) and type(key) is int:
        with contextlib.suppress(IndexError):
            return Lookup(owner[key], guards.item_guard(owner, key, owner[key]), ("item", key))
    return None


def _look_up_attribute(owner: object, name: str) -> Lookup | None:
    if isinstance(owner, ModuleType):
        is_fixed = rules.module_category(owner.__name__) is Category.INTERNAL
    elif isinstance(owner, type):
        is_fixed = not rules.is_user_class(owner)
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
            return Lookup(value)
        if guards.is_equivalent(getattr(owner, name, ABSENT), value):
            return Lookup(value, guards.attribute_guard(owner, name, value), ("attribute", name))
    return None


def _is_plain_attribute(instance: object, name: str) -> bool:
    """Return whether an instance holds an attribute, or a library's property gives it."""
    kind = type(instance)
    member = class_member(kind, name, ABSENT)
    getters = [class_member(kind, "__getattribute__"), class_member(type(member), "__get__")]
    if isinstance(member, property):
        getters.append(member.fget)
    elif member is ABSENT and name not in rules.instance_dict(instance):
        getters.append(class_member(kind, "__getattr__"))
    is_code = callable(member) or isinstance(member, _METHODS)
    is_internal = rules.class_category(kind) is Category.INTERNAL
    return not (is_code or is_internal or any(map(rules.is_user_function, getters)))


def may_read_contents(owner: object, accessor: Accessor) -> bool:
    """Return whether an accessor may read what is volatile in `owner`, such as a file's data."""
    name = accessor.attribute
    if name in (*arrays.DESCRIPTIONS, "write", "flush", "put"):
        return False
    return not name or name in arrays.VIEWS or callable(class_member(type(owner), name))
