"""Escape analysis: a value that is handed to uninstrumented code is guarded with all it reaches.

Of a function without source, that is the access paths in its bytecode, such as `config.sizes[0]`.
They are followed without running any of the user's code.
"""

import builtins
import contextlib
import dis
import functools
import importlib.util
import io
import itertools
import numbers
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from cute_py.code_cache import per_code
from cute_py.dsl.frames import is_instrumented
from cute_py.dsl.pytree import Children
from cute_py.dsl.rewrite.recompile import closure_of, nested_code
from cute_py.dsl.state import arrays, contents, guards, trace_rules as rules, volatile
from cute_py.dsl.state.guards import Guard
from cute_py.dsl.state.trace_rules import ABSENT, Category, class_member, is_stateless
from cute_py.dsl.state.tracker import EXTERNAL, LazyGuard, Location, Provenance, Tracker
from cute_py.errors import SourceLine

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_FREE = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_DEREF", "DELETE_DEREF")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_METHODS = (classmethod, functools.cached_property, functools.partialmethod)
_READ_ANY_GLOBAL = (builtins.globals, builtins.eval, builtins.exec)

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


def escape(tracker: Tracker, values: Iterable[object], *, is_read: bool = False) -> None:
    """Guard `values` and all that they reach. With `is_read`, refuse any that is volatile."""
    values = [x for x in values if _has_state(x)]
    if values:
        walk = _Walk(tracker, adds_guards=True, logs_writes=True)
        walk.run(values, is_read)
        if tracker.branch_generation != EXTERNAL and walk.deferred:
            _Walk(tracker, logs_writes=True, follows_code=True).run(walk.deferred)


def defer(tracker: Tracker, values: Iterable[object], *, is_read: bool = False) -> None:
    """Guard `values` as the trace leaves them, and let a branch change them."""
    for value in values:
        if _has_state(value) and (is_read or id(value) not in tracker.deferred):
            tracker.deferred[id(value)] = value, is_read


def guard_deferred(tracker: Tracker) -> None:
    """Guard the code that may have run uninstrumented.

    Its reads and its writes cannot be told apart, so what counts is the state at the trace's end.
    """
    tracker.escaped.clear()
    walk = _Walk(tracker, adds_guards=True, follows_code=True)
    for value, is_read in list(tracker.deferred.values()):
        function = _user_method_function(value) or value
        if is_read or id(function) not in tracker.entered:  # or cute_py has run it instrumented
            walk.run([value], is_read)


def _has_state(value: object) -> bool:
    return any(map(_has_state, value)) if type(value) is tuple else not is_stateless(value)


def _user_method_function(value: object) -> FunctionType | None:
    function = value.__func__ if type(value) is MethodType else None
    return function if rules.is_user_function(function) else None


def guard_hidden_settings(tracker: Tracker, name: str) -> None:
    """Guard the settings that the library's function with this full name reads by itself."""
    for query in volatile.hidden_settings(name.partition(".")[0]):
        _guard_query(tracker, query, ())


def _guard_query(tracker: Tracker, query: Callable[..., object], args: Arguments) -> None:
    key = id(query), "query", args
    if key not in tracker.guards:
        with contextlib.suppress(Exception):  # the trace may never have made this call
            answer = query(*args)
            if guards.is_equivalent(answer, query(*args)):
                tracker.guards[key] = guards.value_guard("{0}(*{1})", (query, args), answer)


def guard_definition(tracker: Tracker, function: FunctionType, provenance: Provenance) -> None:
    """Guard a function's code and defaults, and track its defaults and cells."""
    defaults = function.__defaults__ or ()
    keywords = function.__kwdefaults__ or {}
    location = Location((id(function), "code"), provenance)
    if tracker.needs_guard(location):
        tracker.guards[location.key] = Guard("{0}.__code__ is {1}", (function, function.__code__))
        for name, value in (("__defaults__", defaults), ("__kwdefaults__", keywords)):
            if value:
                tracker.guards[id(function), name] = guards.attribute_guard(function, name, value)
        for name in keywords:
            tracker.guards[id(keywords), "item", name] = guards.entry_guard(keywords, name)
    tracker.track_all([*defaults, *keywords.values()], provenance)
    for name, cell in closure_of(function).items():
        tracker.track(cell, Provenance(provenance.generation, name))


def track_instrumented(tracker: Tracker, function: FunctionType, provenance: Provenance) -> None:
    """Track what a nested function captures. It reports its reads, but cannot tell their age."""
    guard_definition(tracker, function, provenance)
    tracker.track_all(guards.captured_values(function), provenance)


@dataclass
class _Walk:
    """One pass over all that some values reach. Unless it `follows_code`, a user's is deferred.

    A value `is_read` if the code is sure to look at it, as at an argument or the items of one. The
    attributes of an object may well be left alone, so a volatile one is no error.
    """

    tracker: Tracker
    adds_guards: bool = False
    logs_writes: bool = False
    follows_code: bool = False
    deferred: list[object] = field(default_factory=list)
    _pending: list[tuple[object, bool, SourceLine | None]] = field(default_factory=list)
    _seen: set[tuple[int, bool]] = field(default_factory=set)
    _line: SourceLine | None = None
    """Where a function without source has named the object that is being visited."""

    def run(self, values: Children, is_read: bool = False) -> None:
        tracker = self.tracker
        self._push(values, Provenance(tracker.generation, ""), is_read)
        while self._pending:
            value, is_read, self._line = self._pending.pop()
            key = id(value), is_read, self.adds_guards
            if not tracker.is_tracked(value) or key[:2] in self._seen or key in tracker.escaped:
                continue
            self._seen.add(key[:2])
            provenance = tracker.provenance(value)
            generation = provenance.generation
            if generation == EXTERNAL or generation < tracker.branch_generation:
                tracker.escaped.add(key)  # a newer object may hold others by the next time
            self._visit(value, provenance, is_read)

    def _push(self, values: Children, provenance: Provenance, is_read: bool = False) -> None:
        if not all(map(rules.is_stateless_class, set(map(type, values)))):
            self.tracker.track_all(values, provenance)
            self._pending += [(x, is_read, self._line) for x in values if not is_stateless(x)]

    def _guard(self, location: Location, guard: LazyGuard) -> None:
        if self.adds_guards and self.tracker.needs_guard(location):
            self.tracker.guards[location.key] = guard()
        if self.logs_writes:
            self.tracker.before_write(location, guard)

    def _descend(self, owner: object, part: str, held: contents.Contents, is_read: bool) -> None:
        location = self.tracker.locate(owner, part)
        if guard := held.guard:
            self._guard(location, lambda: guard)
        self._push(held.children, location.provenance, is_read)

    def _defer(self, value: object, is_read: bool = False) -> None:
        defer(self.tracker, [value], is_read=is_read)
        self.deferred.append(value)

    def _visit(self, value: object, provenance: Provenance, is_read: bool) -> None:
        kind = type(value)
        if self.adds_guards and isinstance(value, numbers.Number):
            for base in kind.__mro__:  # its operators may have a context, as `Decimal`'s have
                guard_hidden_settings(self.tracker, base.__module__)
        if type(value) is FunctionType:
            self._visit_function(value, provenance, is_read)
        elif issubclass(kind, (type, ModuleType)):
            self._visit_namespace(value, provenance)
        elif _user_method_function(value) and not (is_read or self.follows_code):
            self.tracker.track(getattr(value, "__self__", None), provenance)
            self._defer(value)
        elif not (rules.is_value_class(kind) or volatile.is_output_only_class(kind)):
            self._visit_instance(value, provenance, is_read)

    def _visit_instance(self, value: object, provenance: Provenance, is_read: bool) -> None:
        items = contents.items_of(value)
        is_external = provenance.generation == EXTERNAL
        source = volatile.input_in(value)
        if arrays.is_array(value) and is_read and is_external:
            source = None if arrays.is_readable(value) else volatile.DEVICE_ARRAY
        if source and is_read and is_external and not (source is volatile.OPAQUE and items):
            raise source.refusal(provenance.name, self._line)
        if source is volatile.RANDOM and is_external:
            self.tracker.draws.watch(value)
        elif source is volatile.RANDOM:
            items = contents.random_state(value)
        if items is not None:
            self._descend(value, "items", items, is_read and not hasattr(type(value), "__next__"))
        has_user_class = rules.is_user_class(type(value))
        if items is None or has_user_class:
            is_method = isinstance(value, MethodType | BuiltinMethodType)
            self._descend(value, "attributes", contents.attributes_of(value), is_read and is_method)
        if has_user_class:
            self._push([type(value)], provenance)

    def _visit_namespace(self, value: object, provenance: Provenance) -> None:
        if isinstance(value, type):
            category = rules.class_category(value)
        else:
            category = rules.module_category(getattr(value, "__name__", ""))
        if category is not Category.USER:
            return
        if not self.follows_code:
            return self._defer(value)
        self._descend(value, "attributes", contents.attributes_of(value), is_read=False)
        if isinstance(value, type):
            self._push((*value.__bases__, type(value)), provenance)

    def _visit_function(
        self, function: FunctionType, provenance: Provenance, is_read: bool
    ) -> None:
        code = function.__code__
        if is_instrumented(code) and not (self.follows_code and self.adds_guards):
            return track_instrumented(self.tracker, function, provenance)
        if rules.function_category(function) is not Category.USER:
            return self._push(contents.callbacks_of(function), provenance)
        if not self.follows_code:
            return self._defer(function, is_read)
        guard_definition(self.tracker, function, provenance)
        self._push([function.__defaults__, function.__kwdefaults__], provenance)
        for access in external_accesses(code):
            if isinstance(access, ImportStatement):
                self._follow_import(access.absolute_name(function), access.names)
            else:
                self._line = SourceLine(code.co_filename, access.line)
                self._follow_variable(function, access, is_read)

    def _guard_entry(self, variables: Mapping[str, object], name: str) -> None:
        location = Location.of_global(variables, name)
        self._guard(location, lambda: guards.entry_guard(variables, name))

    def _follow_import(self, name: str, members: tuple[str, ...] | None) -> None:
        provenance = Provenance(EXTERNAL, name)
        self._guard_entry(sys.modules, name)
        if not members:
            self._push([sys.modules.get(name.partition(".")[0])], provenance)
        elif module := sys.modules.get(name):
            for member in members:
                self._follow(module, [Accessor(member)], provenance)

    def _follow_variable(self, function: FunctionType, path: AccessPath, is_read: bool) -> None:
        if path.is_global:
            provenance = Provenance(EXTERNAL, path.name)
            self._guard_entry(function.__globals__, path.name)
            value = function.__globals__.get(path.name, ABSENT)
            if value is ABSENT:
                self._guard_entry(vars(builtins), path.name)
                value = vars(builtins).get(path.name, ABSENT)
        else:
            cell = closure_of(function)[path.name]
            location = self.tracker.locate(cell, "cell", path.name)
            self._guard(location, lambda: guards.cell_guard(cell))
            provenance = location.provenance
            value = guards.cell_contents(cell)
        if any(value is x for x in _READ_ANY_GLOBAL):
            self._push([sys.modules.get(function.__module__)], provenance)
            for key in [x for x in function.__globals__ if not x.startswith("__")]:
                self._follow(function.__globals__, [Accessor(key=key)], provenance)
        else:
            self._follow(value, path.accessors, provenance, path.arguments, is_read)

    def _follow(
        self,
        value: object,
        accessors: Sequence[Accessor],
        provenance: Provenance,
        arguments: Arguments | None = None,
        is_read: bool = False,
    ) -> None:
        """Guard the accessors that only look something up, and let their result escape."""
        for number, accessor in enumerate(accessors, 1):
            self.tracker.track(value, provenance)
            provenance = self.tracker.provenance(value)
            is_last = number == len(accessors)
            found = look_up(value, accessor, arguments if is_last else None)
            if found is None:
                is_read = is_read and may_read_contents(value, accessor)
                return self._push([value], provenance, is_read)
            if guard := found.guard:
                self._guard(self.tracker.locate(value, *found.part), lambda: guard)
            value = found.value
        if callable(value) and self.adds_guards:
            self._guard_call(value, arguments, is_read)
        is_output = isinstance(value, io.IOBase) and not value.closed and value.writable()
        self._push([value], provenance, is_read and not is_output)

    def _guard_call(
        self, function: Callable[..., object], arguments: Arguments | None, is_read: bool
    ) -> None:
        """Guard what a library's function reads, apart from its arguments."""
        name = volatile.full_name(function)
        given = (ABSENT,) if arguments is None else arguments  # an unknown one may be a seed
        if is_read and (source := volatile.input_of_call(name, given, {})):
            raise source.refusal(function.__name__, self._line)
        guard_hidden_settings(self.tracker, name)
        if volatile.is_query(name) and arguments is not None:
            _guard_query(self.tracker, function, arguments)
        elif function is os.getenv:
            self._push([os.environ], Provenance(EXTERNAL, name))
