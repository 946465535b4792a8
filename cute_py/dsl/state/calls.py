"""Calls that instrumented code makes: each goes to a twin, or has its arguments watched."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import importlib
import math
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from cute_py.dsl import pytree
from cute_py.dsl.caught_errors import call_with_traced_values, is_traced
from cute_py.dsl.state import accesses, arrays, containers, contents, volatile
from cute_py.dsl.state.escapes import defer, escape, watch_hidden_settings
from cute_py.dsl.state.guards import ABSENT, Guard, item_guard
from cute_py.dsl.state.trace_rules import (
    Author,
    author_of_class,
    author_of_function,
    author_of_module,
    class_member,
    instance_dict,
    is_inert,
    is_instrumented,
    is_value_class,
)
from cute_py.dsl.state.tracker import EXTERNAL, Provenance, Recorder
from cute_py.dsl.values import Value, python_class

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Call = Callable[[], Any]
"""A `partial` where possible, so that the callee finds its caller's frame next on the stack."""

_CACHE = type(functools.cache(len))
_LAUNCH_OPTIONS = ("grid", "block", "cluster")
_NUMBERS = frozenset({bool, int, float})
_ARITHMETIC = frozenset(
    id(function)
    for function in (abs, divmod, float, int, max, min, pow, range, round, *vars(math).values())
    if callable(function)
)


def prepare(recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Call:
    """Return what makes the call `function(*args, **kwargs)` and reports its reads."""
    if id(function) in _ARITHMETIC and _NUMBERS.issuperset(map(type, args)) and not kwargs:
        return functools.partial(function, *args)
    kind, origin = type(function), recorder.origin(function)
    if kind is types.BuiltinFunctionType:
        return _call_library(recorder, function, args, kwargs)
    if kind is types.FunctionType:
        return _call_function(recorder, function, args, kwargs)
    if kind is types.MethodType:
        recorder.meet(function.__self__, origin)
        return _call_method(recorder, function, args, kwargs)
    if kind is functools.partial:
        recorder.meet(function.keywords, origin)
        containers.watch_items(recorder, function.keywords, with_values=True)
        recorder.meet_all((function.func, *function.args), origin)
        return prepare(recorder, function.func, function.args + args, function.keywords | kwargs)
    if method := accesses.users_member(recorder, function, "__call__"):
        return _call_function(recorder, method, (function, *args), kwargs)
    if isinstance(function, type) and author_of_class(function) is Author.USER:
        return _construct(recorder, function, args, kwargs)
    if author_of_class(function if isinstance(function, type) else kind) is Author.OWN:
        return _call_own(recorder, function, args, kwargs)
    if kind is _CACHE or kind is weakref.ref:
        return _call_cache(recorder, function, args, kwargs)
    if isinstance(method := class_member(kind, "__call__"), types.FunctionType):
        return _call_method(recorder, types.MethodType(method, function), args, kwargs)
    if not callable(function):
        return function  # for Python to refuse
    return _call_library(recorder, function, args, kwargs)


def _call_function(recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Call:
    author = author_of_function(function)
    if author is Author.OWN:
        return _call_own(recorder, function, args, kwargs)
    if author is Author.LIBRARY and not is_instrumented(function.__code__):
        return _call_library(recorder, function, args, kwargs)
    if (twin := accesses.reporting(recorder, function)) is None:
        escape(recorder, [function, *args, *kwargs.values()], is_read=True)
        recorder.ran_unreported = True
    return functools.partial(twin or function, *args, **kwargs)


def _call_method(recorder: Recorder, method: Any, args: Args, kwargs: Kwargs) -> Call:
    owner, function = method.__self__, method.__func__
    if type(function) is types.FunctionType:
        is_library = author_of_function(function) is Author.LIBRARY
    else:
        is_library = type(function).__name__.startswith("cython")
    if is_library:
        return _call_library(recorder, method, args, kwargs)
    return prepare(recorder, function, (owner, *args), kwargs)


def _call_own(recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Call:
    """Watch what cute_py is given, unless it only hands that on to a twin."""
    if decorated := _decorated(function, args):
        recorder.meet(inner := decorated.__wrapped__, recorder.origin(decorated))
        if is_instrumented(inner.__code__):
            accesses.reporting(recorder, inner)
        origin = Provenance(recorder.epoch, "")
        for value in (*args, *kwargs.values()):
            track_argument(recorder, value, origin)
        escape(recorder, map(kwargs.get, _LAUNCH_OPTIONS))
    else:
        escape(recorder, (function, *args, *kwargs.values()))
    return functools.partial(function, *args, **kwargs)


def _decorated(function: Any, args: Args) -> Any:
    """Return the user's jit function or kernel that this calls or launches, if it does."""
    if getattr(function, "__name__", "") in ("launch", "_launch"):
        bound = instance_dict(function).get("__wrapped__")
        function = bound.__self__ if bound else args[0]
    elif type(function) is types.FunctionType:
        return None
    inner = instance_dict(function).get("__wrapped__")
    is_users = type(inner) is types.FunctionType and author_of_function(inner) is not Author.OWN
    return function if is_users else None


def track_argument(recorder: Recorder, value: Any, origin: Provenance) -> None:
    """Date the parts of an argument, since a kernel may get a tuple or a dataclass rebuilt."""
    if not is_inert(value):
        recorder.meet(value, origin)
        if isinstance(value, tuple) or pytree.is_frozen_dataclass(value):
            origin = min(origin, recorder.origin(value))
            for part in (pytree.flatten_one_level(value) or [()])[0]:
                track_argument(recorder, part, origin)


def _construct(recorder: Recorder, kind: Any, args: Args, kwargs: Kwargs) -> Call:
    """Make an instance of a user's class."""
    initialise, make = class_member(kind, "__init__"), kind.__new__
    is_usual = class_member(type(kind), "__call__") is vars(type)["__call__"]
    if is_usual and make is object.__new__ and _is_written(initialise):
        accesses.get_attribute(recorder, kind, "__init__")

        def construct() -> Any:
            instance = make(kind)
            prepare(recorder, initialise, (instance, *args), kwargs)()
            return instance

        return construct
    # What `dataclass` and `NamedTuple` generate only stores its arguments.
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    is_record &= not (_is_written(make) or _is_written(initialise))
    if is_usual and is_record and not hasattr(kind, "__post_init__"):
        escape(recorder, [initialise, make])
    else:
        escape(recorder, (kind, *args, *kwargs.values()))
    return functools.partial(kind, *args, **kwargs)


def _is_written(function: Any) -> bool:
    return type(function) is types.FunctionType and function.__code__.co_filename != "<string>"


def _call_cache(recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Call:
    """Guard what a cached function returns, which is all that its callers can see of it."""
    call = functools.partial(function, *args, **kwargs)
    given = (*args, *kwargs.values())
    is_shared = all(_is_shared(recorder, x) for x in given)
    if not is_shared or recorder.origin(function).epoch != EXTERNAL:
        escape(recorder, (instance_dict(function).get("__wrapped__"), *given))
        return call
    return _repeatable(recorder, call, (id(function), *map(id, given), *kwargs))


def _is_shared(recorder: Recorder, value: Any) -> bool:
    """Return whether a later call could pass the same argument, and get the same from it."""
    leaves: list[Any] = []
    pytree.map_leaves(value, leaves.append)
    return not is_traced(leaves) and all(
        is_inert(x) or is_value_class(type(x)) or recorder.origin(x).epoch == EXTERNAL
        for x in leaves
    )


def _repeatable(recorder: Recorder, call: Any, key: tuple[Any, ...]) -> Call:
    """Return a call whose guard makes it again."""
    recorder.meet(call, Provenance(EXTERNAL, getattr(call.func, "__name__", "")))
    return functools.partial(accesses.probe, recorder, (*key, "call"), operator.call, call)


def _call_library(recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Call:
    call = functools.partial(function, *args, **kwargs)
    if (special := _SPECIAL.get(id(function))) and (found := special(recorder, call, *args)):
        return found
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.ModuleType | type):
        owner = None
    recorder.meet(owner, recorder.origin(function))
    is_container = type(owner) in contents.CONTAINERS
    if is_container and containers.watch_method(recorder, owner, function.__name__, args):
        return call
    given, name = (*args, *kwargs.values()), volatile.full_name(function)
    if _is_query(recorder, name, owner, given):
        return _repeatable(recorder, call, (name, id(owner), *map(id, given), *kwargs))
    if volatile.is_sink(name):
        if name.startswith(("threading", "concurrent")):  # another thread is given work
            defer(recorder, given)
        elif name.startswith("tqdm"):  # it passes the items on
            escape(recorder, args[:1])
        return call
    if _is_seeded(recorder, name, owner):
        always_changes = Guard("False", ())
        recorder.may_change((name, "state"), Provenance(EXTERNAL, name), lambda: always_changes)
        escape(recorder, given, is_read=True)
        return call
    label = getattr(function, "__name__", name)
    if source := volatile.source_called(name, (owner,) * (owner is not None) + args, kwargs):
        raise source.refusal(label)
    if owner is not None and (found := _call_on(recorder, owner, function, args, kwargs)):
        return found
    watch_hidden_settings(recorder, name)
    described = _count_described(name, given)
    _describe(recorder, given[:described])
    escape(recorder, (function if owner is None else owner, *given[described:]), is_read=True)
    if not name.startswith(("contextlib.", "inspect.")):  # which want the generator itself
        consumed = [containers.escaping(recorder, value) for value in args]
        call = functools.partial(function, *consumed, **kwargs)
    if is_traced(given):
        call = functools.partial(call_with_traced_values, call)
    return recorder.draws.checked(name, label, call)


def _count_described(name: str, given: Args) -> int:
    """Return how many leading arguments a library's function wants only the shape or type of."""
    if name.endswith((".is_tensor", ".finfo", ".iinfo", ".result_type")):
        return len(given)
    return 1 if name.endswith("_like") else 0


def _is_query(recorder: Recorder, name: str, owner: Any, given: Args) -> bool:
    if not volatile.is_query(name) or arrays.is_array(owner):
        return False
    return all(_is_shared(recorder, x) and not arrays.is_array(x) for x in (owner, *given))


def _is_seeded(recorder: Recorder, name: str, owner: Any) -> bool:
    """Return whether a call uses a library's global random generator, seeded by the trace."""
    library = name.partition(".")[0].lstrip("_")
    is_global = owner is None or recorder.origin(owner).epoch == EXTERNAL
    if library not in ("random", "numpy", "torch") or not is_global:
        return False
    if name.endswith((".seed", ".manual_seed")):
        recorder.draws.seeded.add(library)
        return True
    source = volatile.source_in(owner) or volatile.source_called(name, (), {})
    return library in recorder.draws.seeded and source is volatile.RANDOM


def _describe(recorder: Recorder, values: Args) -> None:
    for value in values:
        if arrays.is_array(value):
            accesses.watch_view(recorder, value, None)
        else:
            escape(recorder, [value])


def _call_on(
    recorder: Recorder, owner: Any, method: Any, args: Args, kwargs: Kwargs
) -> Call | None:
    """Return a call of a library's method, if less than all of `owner` needs watching for it."""
    call, name = functools.partial(method, *args, **kwargs), method.__name__
    if name in ("__setattr__", "__delattr__", "__getattribute__", "__init__") and not hasattr(
        method, "__func__"
    ):
        return _SPECIAL[id(vars(object)[name])](recorder, call, owner, *args)
    if arrays.is_array(owner):
        if name in arrays.DESCRIPTIONS and _is_shared(recorder, args):
            is_outside = recorder.origin(owner).epoch == EXTERNAL
            return _repeatable(recorder, call, (id(owner), name, args)) if is_outside else call
        if name in arrays.VIEWS:
            accesses.watch_view(recorder, owner, view := call())
            return lambda: view
        return None
    # Any other library may give a method such as `get` a meaning of its own.
    is_standard = volatile.full_name(method).startswith(("builtins.", "collections.", "os."))
    if is_standard and containers.watch_method(recorder, owner, name, args):
        return call
    # A twin finds out which few of an object's attributes a method reads, as of an optimiser's.
    is_known = recorder.has_met(owner) or author_of_class(type(owner)) is Author.USER
    function: Any = getattr(method, "__func__", None)
    is_python = type(function) is types.FunctionType
    has_state = not (is_value_class(type(owner)) or volatile.source_in(owner))
    if is_known and is_python and has_state and (twin := recorder.twin(function)):
        return functools.partial(twin, owner, *args, **kwargs)
    return None


Special = Callable[..., Call | None]
_SPECIAL: dict[int, Special] = {}
"""The built-ins that read less than all of their arguments, or more. None means the usual way."""


def _special(*functions: Any) -> Callable[[Special], Special]:
    def register(special: Special) -> Special:
        _SPECIAL.update(dict.fromkeys(map(id, functions), special))
        return special

    return register


@_special(issubclass, id, callable, super, locals, slice)
def _reads_nothing(recorder: Recorder, call: Call, *args: Any) -> Call:
    return call


@_special(isinstance, type)
def _asks_class(recorder: Recorder, call: Any, *args: Any) -> Call:
    """Answer for a run-time number as for the one that it stands for."""
    if not (args and isinstance(args[0], Value)) or call() is True:
        return cast(Call, call)
    return functools.partial(call.func, python_class(args[0])(0), *args[1:])


@_special(print)
def _prints(recorder: Recorder, call: Call, *args: Any) -> Call:
    return lambda: call()  # this frame tells a run-time number that its text is only shown


@_special(object.__init__, object.__new__)
def _makes_object(recorder: Recorder, call: Call, *args: Any) -> Call | None:
    return call if len(args) == 1 else None


@_special(len)
def _measures(recorder: Recorder, call: Call, *args: Any) -> Call:
    if len(args) == 1 and (method := accesses.users_member(recorder, args[0], "__len__")):
        return functools.partial(accesses.run_member, recorder, method, *args)
    for value in args:
        containers.measure(recorder, len, value)
    return call


@_special(enumerate, zip, reversed, list, tuple, dict, iter, next)
def _iterates(recorder: Recorder, call: Any, *args: Any) -> Call | None:
    if call.func is dict and not all(isinstance(x, dict) for x in args):
        return None
    if call.func is iter and len(args) != 1:
        return None
    if call.func in (dict, reversed, next):
        for value in args[:1]:
            containers.watch_items(recorder, value, with_values=call.func is dict)
        return call
    count = len(args) if call.func is zip else 1
    iterables = [containers.iterable(recorder, value) for value in args[:count]]
    return functools.partial(call.func, *iterables, *args[count:], **call.keywords)


@_special(getattr, hasattr)
def _gets_attribute(recorder: Recorder, call: Any, *args: Any) -> Call | None:
    if len(args) not in (2, 3) or not isinstance(args[1], str) or is_inert(args[0]):
        return call

    def get() -> Any:
        try:
            value = accesses.get_attribute(recorder, *args[:2])
        except AttributeError:
            if call.func is getattr and len(args) == 2:
                raise
            return args[2] if call.func is getattr else False
        return value if call.func is getattr else True

    return get


@_special(object.__getattribute__)
def _gets_stored_attribute(recorder: Recorder, call: Call, *args: Any) -> Call:
    return functools.partial(accesses.get_stored_attribute, recorder, *args)


@_special(setattr, delattr)
def _sets_attribute(recorder: Recorder, call: Any, *args: Any) -> Call:
    arguments = args if call.func is setattr else (*args, ABSENT)
    is_valid = len(arguments) == 3 and isinstance(args[1], str)
    return functools.partial(accesses.set_attribute, recorder, *arguments) if is_valid else call


@_special(object.__setattr__, object.__delattr__)
def _sets_stored_attribute(recorder: Recorder, call: Call, *args: Any) -> Call:
    if len(args) >= 2:
        accesses.will_set_attribute(recorder, args[0], args[1], is_update=False)
    return call


@_special(vars)
def _gets_variables(recorder: Recorder, call: Call, *args: Any) -> Call:
    if len(args) != 1 or not hasattr(args[0], "__dict__"):
        return call
    return functools.partial(accesses.get_attribute, recorder, args[0], "__dict__")


@_special(globals, eval, exec)
def _uses_globals(recorder: Recorder, call: Any, *args: Any) -> Call | None:
    frame: Any = sys._getframe()
    while not is_instrumented(frame.f_code):
        frame = frame.f_back
    recorder.meet(frame.f_globals, Provenance(EXTERNAL, "globals()"))
    if call.func is not globals and args and not any(x is not None for x in args[1:]):
        source = args[0].strip() if isinstance(args[0], str) else args[0]
        code = source if type(source) is types.CodeType else compile(source, "<string>", "exec")
        mentioned = [v for k, v in frame.f_locals.items() if k in code.co_names]
        escape(recorder, [types.FunctionType(code, frame.f_globals), *mentioned], is_read=True)
    return call if call.func is globals else None


@_special(importlib.import_module, builtins.__import__)
def _imports(recorder: Recorder, call: Any, *args: Any) -> Call:
    return functools.partial(watch_import, recorder, str(args[0]) if args else "", call)


def watch_import(recorder: Recorder, name: str, load: Call) -> Any:
    """Return `load()`, which imports the module `name`, and guard which module that is."""
    try:
        return load()
    finally:
        if author_of_module(name) is Author.USER:
            place, origin = (id(sys.modules), "item", name), Provenance(EXTERNAL, name)
            recorder.read(place, origin, None, lambda: item_guard(sys.modules, name))
