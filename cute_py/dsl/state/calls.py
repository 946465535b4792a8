"""Calls from instrumented code: the callee is instrumented too, or else the arguments escape."""

from __future__ import annotations

import builtins
import dataclasses
import importlib
import math
import operator
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from cute_py.dsl import pytree
from cute_py.dsl.caught_errors import call_with_traced_values, is_traced
from cute_py.dsl.frames import is_instrumented
from cute_py.dsl.state import accesses, arrays, containers, contents, trace_rules as rules, volatile
from cute_py.dsl.state.escapes import defer, escape, guard_hidden_settings
from cute_py.dsl.state.guards import ALWAYS_FAILS, entry_guard
from cute_py.dsl.state.trace_rules import ABSENT, Category, class_member, instance_dict
from cute_py.dsl.state.tracker import EXTERNAL, Location, LocationKey, Provenance, Tracker
from cute_py.dsl.values import Value, python_class

Args = tuple[object, ...]
Kwargs = dict[str, object]
Partial = partial[object]
Callee = Callable[..., object]
Thunk = Callable[[], object]
"""A `partial` where possible, so that the callee finds its caller's frame next on the stack."""

_CACHED_FUNCTION = type(cache(len))
_OBJECT_METHODS = ("__setattr__", "__delattr__", "__getattribute__", "__init__")
_NUMBERS = frozenset({bool, int, float})
_ARITHMETIC = frozenset(
    id(function)
    for function in (abs, divmod, float, int, max, min, pow, range, round, *vars(math).values())
    if callable(function)
)


def prepare(tracker: Tracker, function: Any, args: Args, kwargs: Kwargs) -> Thunk:
    """Return a thunk that makes the call `function(*args, **kwargs)`, with its reads tracked."""
    if id(function) in _ARITHMETIC and _NUMBERS.issuperset(map(type, args)) and not kwargs:
        return partial(function, *args)
    kind = type(function)
    if kind is BuiltinFunctionType:
        return _call_library(tracker, function, args, kwargs)
    if kind is FunctionType:
        return _call_function(tracker, function, args, kwargs)
    if kind is MethodType:
        tracker.track(function.__self__, tracker.provenance(function))
        return _call_method(tracker, function, args, kwargs)
    if kind is partial:
        provenance = tracker.provenance(function)
        tracker.track(function.keywords, provenance)
        containers.guard_items(tracker, function.keywords, with_values=True)
        tracker.track_all((function.func, *function.args), provenance)
        return prepare(tracker, function.func, function.args + args, function.keywords | kwargs)
    return _call_object(tracker, function, args, kwargs)


def _call_object(tracker: Tracker, callee: Any, args: Args, kwargs: Kwargs) -> Thunk:
    """Call a class, or an instance that has `__call__`."""
    kind = type(callee)
    if user_method := accesses.user_method(tracker, callee, "__call__"):
        return _call_function(tracker, user_method, (callee, *args), kwargs)
    category = rules.class_category(callee if isinstance(callee, type) else kind)
    if category is Category.USER and isinstance(callee, type):
        return _construct(tracker, callee, args, kwargs)
    if category is Category.INTERNAL:
        return _call_internal(tracker, callee, args, kwargs)
    if kind is _CACHED_FUNCTION or kind is weakref.ref:
        return _call_cached(tracker, partial(callee, *args, **kwargs))
    method = class_member(kind, "__call__")
    if isinstance(method, FunctionType):
        return _call_method(tracker, MethodType(method, callee), args, kwargs)
    if not callable(callee):
        return cast(Thunk, callee)  # for Python to refuse
    return _call_library(tracker, callee, args, kwargs)


def _call_function(tracker: Tracker, function: FunctionType, args: Args, kwargs: Kwargs) -> Thunk:
    category = rules.function_category(function)
    if category is Category.INTERNAL:
        return _call_internal(tracker, function, args, kwargs)
    if category is Category.LIBRARY and not is_instrumented(function.__code__):
        return _call_library(tracker, function, args, kwargs)
    copy = accesses.instrumented(tracker, function)
    if copy is None:
        escape(tracker, [function, *args, *kwargs.values()], is_read=True)
        tracker.ran_uninstrumented = True
    return partial(copy or function, *args, **kwargs)


def _call_method(tracker: Tracker, method: MethodType, args: Args, kwargs: Kwargs) -> Thunk:
    function = method.__func__
    if type(function) is FunctionType:
        is_library = rules.function_category(function) is Category.LIBRARY
    else:
        is_library = type(function).__name__.startswith("cython")
    if is_library:
        return _call_library(tracker, method, args, kwargs)
    return prepare(tracker, function, (method.__self__, *args), kwargs)


def _call_internal(tracker: Tracker, function: Callee, args: Args, kwargs: Kwargs) -> Thunk:
    """What cute_py is given escapes, unless it only passes that on to a user's traced function."""
    decorated = _decorated_callee(function, args)
    inner = instance_dict(decorated).get("__wrapped__") if decorated is not None else None
    if type(inner) is FunctionType and rules.function_category(inner) != Category.INTERNAL:
        tracker.track(inner, tracker.provenance(decorated))
        if is_instrumented(inner.__code__):
            accesses.instrumented(tracker, inner)
        provenance = Provenance(tracker.generation, "")
        for value in (*args, *kwargs.values()):
            track_argument(tracker, value, provenance)
        escape(tracker, map(kwargs.get, getattr(decorated, "extent_options", ())))
    else:
        escape(tracker, (function, *args, *kwargs.values()))
    return partial(function, *args, **kwargs)


def _decorated_callee(function: object, args: Args) -> object:
    """Return the object that may be a jit function or a kernel, which this calls or launches."""
    if getattr(function, "__name__", "") == "_launch":
        bound = instance_dict(function).get("__wrapped__")
        return bound.__self__ if isinstance(bound, MethodType) else args[0]
    return None if type(function) is FunctionType else function


def track_argument(tracker: Tracker, value: object, provenance: Provenance) -> None:
    """Track an argument and its pytree children, since a kernel may get it unflattened anew."""
    if not rules.is_stateless(value):
        tracker.track(value, provenance)
        if isinstance(value, tuple) or pytree.is_frozen_dataclass(value):
            provenance = min(provenance, tracker.provenance(value))
            for child in pytree.IMMUTABLES.children(value) or ():
                track_argument(tracker, child, provenance)


def _construct(tracker: Tracker, kind: type, args: Args, kwargs: Kwargs) -> Thunk:
    """Make an instance of a user's class."""
    initialise = class_member(kind, "__init__")
    new: object = kind.__new__
    has_plain_metaclass = class_member(type(kind), "__call__") is vars(type)["__call__"]
    if has_plain_metaclass and new is object.__new__ and _is_handwritten(initialise):
        accesses.get_attribute(tracker, kind, "__init__")

        def construct() -> object:
            instance: object = object.__new__(kind)
            prepare(tracker, initialise, (instance, *args), kwargs)()
            return instance

        return construct
    # What `dataclass` and `NamedTuple` generate only stores its arguments.
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    runs_code = any(map(_is_handwritten, (new, initialise))) or hasattr(kind, "__post_init__")
    if has_plain_metaclass and is_record and not runs_code:
        escape(tracker, [initialise, new])
    else:
        escape(tracker, (kind, *args, *kwargs.values()))
    return partial(kind, *args, **kwargs)


def _is_handwritten(function: object) -> bool:
    return type(function) is FunctionType and function.__code__.co_filename != "<string>"


def _call_cached(tracker: Tracker, call: Partial) -> Thunk:
    """Guard what a cached function returns, which is all that its callers can see of it."""
    given = (*call.args, *call.keywords.values())
    if all(_is_repeatable(tracker, x) for x in given) and tracker.is_external(call.func):
        return _guarded_call(tracker, call, (id(call.func), *map(id, given), *call.keywords))
    escape(tracker, (instance_dict(call.func).get("__wrapped__"), *given))
    return call


def _is_repeatable(tracker: Tracker, argument: object) -> bool:
    """Return whether a later call's guard could pass the same argument, to the same effect."""
    leaves = list(pytree.IMMUTABLES.leaves(argument))
    return not is_traced(leaves) and all(
        rules.is_stateless(x) or rules.is_value_class(type(x)) or tracker.is_external(x)
        for x in leaves
    )


def _guarded_call(tracker: Tracker, call: Partial, key: LocationKey) -> Thunk:
    """Return `call`, with a guard that makes it again and compares the result."""
    tracker.track(call, Provenance(EXTERNAL, getattr(call.func, "__name__", "")))
    return partial(accesses.guarded_read, tracker, (*key, "call"), operator.call, call)


def _call_library(tracker: Tracker, function: Callee, args: Args, kwargs: Kwargs) -> Thunk:
    """Call a library's function, with guards on as little as is known to suffice."""
    call = partial(function, *args, **kwargs)
    handler = _HANDLERS.get(id(function))
    if thunk := handler and handler(tracker, call, args):
        return thunk
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType | type):
        owner = None
    tracker.track(owner, tracker.provenance(function))
    is_container = type(owner) in contents.CONTAINERS
    if is_container and containers.guard_method(tracker, owner, function.__name__, args):
        return call
    name = volatile.full_name(function)
    if thunk := _call_by_name(tracker, name, owner, call):
        return thunk
    label = getattr(function, "__name__", name)
    if source := volatile.input_of_call(name, args if owner is None else (owner, *args), kwargs):
        raise source.refusal(label)
    if owner is not None and (thunk := _call_library_method(tracker, owner, call)):
        return thunk
    thunk = _call_unknown(tracker, name, function, owner, args, kwargs)
    return tracker.draws.checked(name, label, thunk)


def _call_by_name(tracker: Tracker, name: str, owner: object, call: Partial) -> Thunk | None:
    """Handle a call that queries a setting, only gives output, or uses a seeded generator."""
    given = (*call.args, *call.keywords.values())
    repeatable = (not arrays.is_array(x) and _is_repeatable(tracker, x) for x in (owner, *given))
    if volatile.is_query(name) and all(repeatable):
        return _guarded_call(tracker, call, (name, id(owner), *map(id, given), *call.keywords))
    if volatile.is_output_only(name):
        if name.startswith(("threading", "concurrent")):  # another thread is given work
            defer(tracker, given)
        elif name.startswith("tqdm"):  # it passes the items on
            escape(tracker, call.args[:1])
        return call
    if _is_seeded(tracker, name, owner):
        state = Location((name, "state"), Provenance(EXTERNAL, name))
        tracker.before_write(state, lambda: ALWAYS_FAILS)
        escape(tracker, given, is_read=True)
        return call
    return None


def _is_seeded(tracker: Tracker, name: str, owner: object) -> bool:
    """Return whether a call uses a library's global random generator, seeded by the trace."""
    library = name.partition(".")[0].lstrip("_")
    is_global = owner is None or tracker.is_external(owner)
    if library not in volatile.GLOBAL_GENERATORS or not is_global:
        return False
    if name.endswith((".seed", ".manual_seed")):
        tracker.draws.seeded.add(library)
        return True
    source = volatile.input_in(owner) or volatile.input_of_call(name, (), {})
    return library in tracker.draws.seeded and source is volatile.RANDOM


def _call_unknown(
    tracker: Tracker, name: str, function: Callee, owner: object, args: Args, kwargs: Kwargs
) -> Thunk:
    """Handle a call that may read all that it is given."""
    guard_hidden_settings(tracker, name)
    given = (*args, *kwargs.values())
    described = volatile.count_described(name, len(given))
    for value in given[:described]:
        if arrays.is_array(value):
            accesses.track_view(tracker, value, None)
        else:
            escape(tracker, [value])
    escape(tracker, (function if owner is None else owner, *given[described:]), is_read=True)
    if not name.startswith(("contextlib.", "inspect.")):  # which want the generator itself
        args = tuple(containers.with_escaping_items(tracker, value) for value in args)
    call = partial(function, *args, **kwargs)
    return partial(call_with_traced_values, call) if is_traced(given) else call


def _call_library_method(tracker: Tracker, owner: object, call: Partial) -> Thunk | None:
    """Handle a call of a library's method, if less than all of `owner` needs a guard for it."""
    name = call.func.__name__
    function = getattr(call.func, "__func__", None)
    if name in _OBJECT_METHODS and function is None:
        return _HANDLERS[id(vars(object)[name])](tracker, call, (owner, *call.args))
    if arrays.is_array(owner):
        if name in arrays.DESCRIPTIONS and _is_repeatable(tracker, call.args):
            key = id(owner), name, call.args
            return _guarded_call(tracker, call, key) if tracker.is_external(owner) else call
        if name in arrays.VIEWS:
            view = call()
            accesses.track_view(tracker, owner, view)
            return lambda: view
        return None
    # Any other library may give a method such as `get` a meaning of its own.
    is_standard = volatile.full_name(call.func).startswith(("builtins.", "collections.", "os."))
    if is_standard and containers.guard_method(tracker, owner, name, call.args):
        return call
    # Instrumented, a method shows which few attributes it reads, as of a torch optimiser.
    is_known = tracker.is_tracked(owner) or rules.is_user_class(type(owner))
    has_state = not (rules.is_value_class(type(owner)) or volatile.input_in(owner))
    if is_known and has_state and type(function) is FunctionType:
        copy = tracker.instrument(function)
        return copy and partial(copy, owner, *call.args, **call.keywords)
    return None


_Handler = Callable[[Tracker, Partial, Args], Thunk | None]
_HANDLERS: dict[int, _Handler] = {}
"""For the built-ins that read less than all of their arguments, or more. None is the usual way."""


def _handles(*functions: object) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


@_handles(issubclass, id, callable, super, locals, slice)
def _reads_nothing(tracker: Tracker, call: Thunk, args: Args) -> Thunk:
    return call


@_handles(isinstance, type)
def _asks_class(tracker: Tracker, call: Partial, args: Args) -> Thunk:
    """Answer for a traced number as for the number that it stands for."""
    if not (args and isinstance(args[0], Value)) or call() is True:
        return call
    return partial(call.func, python_class(args[0])(0), *args[1:])


@_handles(print)
def _prints(tracker: Tracker, call: Thunk, args: Args) -> Thunk:
    return lambda: call()  # this frame tells `is_asked_by_program` that the text is only shown


@_handles(object.__init__, object.__new__)
def _makes_object(tracker: Tracker, call: Thunk, args: Args) -> Thunk | None:
    return call if len(args) == 1 else None


@_handles(len)
def _measures(tracker: Tracker, call: Thunk, args: Args) -> Thunk:
    if len(args) == 1 and (method := accesses.user_method(tracker, args[0], "__len__")):
        return partial(accesses.call_implicit, tracker, method, *args)
    for value in args:
        containers.guard_size(tracker, len, value)
    return call


@_handles(enumerate, zip, reversed, list, tuple, dict, iter, next)
def _iterates(tracker: Tracker, call: Partial, args: Args) -> Thunk | None:
    function: object = call.func
    if function is dict and not all(isinstance(x, dict) for x in args):
        return None
    if function is iter and len(args) != 1:
        return None
    if function in (dict, reversed, next):
        for value in args[:1]:
            containers.guard_items(tracker, value, with_values=function is dict)
        return call
    count = len(args) if function is zip else 1
    iterables = [containers.iterable(tracker, value) for value in args[:count]]
    return partial(call.func, *iterables, *args[count:], **call.keywords)


@_handles(getattr, hasattr)
def _gets_attribute(tracker: Tracker, call: Partial, args: Args) -> Thunk:
    if len(args) not in (2, 3) or not isinstance(args[1], str) or rules.is_stateless(args[0]):
        return call
    read = partial(accesses.get_attribute, tracker, args[0], args[1])
    is_getattr = call.func is getattr

    def get() -> object:
        try:
            value = read()
        except AttributeError:
            return args[2] if is_getattr else False
        return value if is_getattr else True

    return read if is_getattr and len(args) == 2 else get


@_handles(object.__getattribute__)
def _gets_stored_attribute(tracker: Tracker, call: Thunk, args: tuple[Any, ...]) -> Thunk:
    return partial(accesses.get_stored_attribute, tracker, *args)


@_handles(setattr, delattr)
def _sets_attribute(tracker: Tracker, call: Partial, args: Args) -> Thunk:
    match args if call.func is setattr else (*args, ABSENT):
        case owner, str(name), value:
            return partial(accesses.set_attribute, tracker, owner, name, value)
    return call


@_handles(object.__setattr__, object.__delattr__)
def _sets_stored_attribute(tracker: Tracker, call: Thunk, args: Args) -> Thunk:
    if len(args) >= 2 and isinstance(args[1], str):
        accesses.before_attribute_write(tracker, args[0], args[1], is_update=False)
    return call


@_handles(vars)
def _gets_variables(tracker: Tracker, call: Thunk, args: Args) -> Thunk:
    if len(args) != 1 or not hasattr(args[0], "__dict__"):
        return call
    return partial(accesses.get_attribute, tracker, args[0], "__dict__")


@_handles(globals, eval, exec)
def _uses_globals(tracker: Tracker, call: Partial, args: Args) -> Thunk | None:
    frame = sys._getframe()
    while frame.f_back and not is_instrumented(frame.f_code):
        frame = frame.f_back
    tracker.track(frame.f_globals, Provenance(EXTERNAL, "globals()"))
    if call.func is globals:
        return call
    if args and all(namespace is None for namespace in args[1:]):
        source: Any = args[0].strip() if isinstance(args[0], str) else args[0]
        code = source if type(source) is CodeType else compile(source, "<string>", "exec")
        mentioned = [v for k, v in frame.f_locals.items() if k in code.co_names]
        escape(tracker, [FunctionType(code, frame.f_globals), *mentioned], is_read=True)
    return None


@_handles(importlib.import_module, builtins.__import__)
def _imports(tracker: Tracker, call: Thunk, args: Args) -> Thunk:
    return partial(guarded_import, tracker, str(args[0]) if args else "", call)


def guarded_import(tracker: Tracker, name: str, load: Thunk) -> object:
    """Return `load()`, which imports the module `name`, and guard which module that is."""
    try:
        return load()
    finally:
        if rules.module_category(name) is Category.USER:
            guard = partial(entry_guard, sys.modules, name)
            tracker.on_read(Location.of_global(sys.modules, name), guard)
