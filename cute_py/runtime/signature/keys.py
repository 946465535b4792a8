"""Keys for static values: equal if a trace could not tell the values apart."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from cute_py.dsl import flatten_one_level, is_value_class
from cute_py.errors import LaunchError
from cute_py.layout import Immutable
from cute_py.runtime.signature.lifetimes import Identity, identities
from cute_py.tensor import DType, dlpack

_MAX_DEPTH = 32
_MAX_COMPARED_BYTES = 1024
_NUMBERS = (int, float, complex, np.generic)
_BY_VALUE = (str, bytes, enum.Enum, type, range, np.dtype, type(None), type(...))
_BY_IDENTITY = (Immutable, DType, types.ModuleType, types.BuiltinFunctionType, np.ufunc)
# These are often made anew for each call, so their identity would not repeat.
_ALWAYS_OPENED = frozenset(
    {types.FunctionType, types.MethodType, functools.partial, tuple, list, dict, set, frozenset}
)
_GIVEN, _HELD, _COMPARED = "an argument", "held by a callable", "compared whole"


class _HasNoKey(Exception):
    """The problem and the advice for a value that cannot be compared. It is no refusal yet."""


def constant_key(value: Any, name: str) -> Hashable:
    """Return the key of a value whose reads are not watched, so that all of it must be compared."""
    try:
        return _key(value, name, (), _COMPARED)
    except _HasNoKey as error:
        raise LaunchError(*error.args) from None


def argument_key(value: Any, name: str) -> Hashable:
    """Return the key of a static argument.

    What a callable holds and cannot be compared, such as a model, counts by its identity. The
    trace's guards cover what is read of it.
    """
    try:
        return _key(value, name, (), _GIVEN)
    except _HasNoKey as error:
        raise LaunchError(*error.args) from None


def _key(value: Any, name: str, around: tuple[int, ...], role: str) -> Hashable:
    """Return the key of the argument `name`, or of a part of it inside the objects `around`."""
    kind: Any = type(value)
    if kind is int:
        return value
    if kind not in _ALWAYS_OPENED:
        if isinstance(value, _BY_VALUE):
            return kind, value
        if isinstance(value, _NUMBERS):
            return kind, repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
        is_dtype = kind.__name__ == "dtype" and kind.__module__ == "torch"
        is_callable = callable(value)
        is_wrapper = is_callable and hasattr(value, "__wrapped__")
        if is_dtype or is_wrapper or isinstance(value, _BY_IDENTITY):
            return value
        if role is _HELD or (role is _GIVEN and is_callable):
            return _held_key(value, name, around)
    elif callable(value):
        if kind is not types.FunctionType and hasattr(value, "__wrapped__"):
            return value
        role = _HELD if role is _GIVEN else role
    if id(value) in around:
        return "itself", around.index(id(value))
    if len(around) > _MAX_DEPTH:
        raise _HasNoKey(f"`{name}` is nested more than {_MAX_DEPTH} deep")
    around = (*around, id(value))
    if kind is types.FunctionType:
        kind = value.__code__, id(value.__globals__)
    elif kind is tuple and len(value) == 2 and type(value[0]) is str and dlpack.is_array(value[1]):
        name = f"{name}.{value[0]}"  # an attribute, for the refusal
    return kind, *[_key(part, name, around, role) for part in _parts(value, name)]


def _held_key(value: Any, name: str, around: tuple[int, ...]) -> Hashable:
    """Return a key by value if there is one, so that an equal object shares the trace."""
    if known := identities.get(id(value)):
        return known
    kind: Any = type(value)
    is_small_array = kind is np.ndarray and value.nbytes <= _MAX_COMPARED_BYTES
    # The guards would keep alive what a view or an array of objects holds.
    if is_small_array and value.base is None and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.strides, value.tobytes()
    try:
        return _key(value, name, around, _COMPARED)
    except _HasNoKey:
        return (kind, value, repr(value)) if is_value_class(kind) else Identity(value)


def _parts(value: Any, name: str) -> Iterable[Any]:
    if isinstance(value, tuple | list | set | frozenset):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, types.FunctionType):
        numbers = [x for x in vars(value).items() if isinstance(x[1], int | float)]
        return *_captured(value), value.__defaults__, value.__kwdefaults__, *numbers
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if dlpack.is_array(value):
        raise _HasNoKey(
            f"`{name}` is or holds an array, where only static values can be",
            "Pass the array as an argument, or inside a tuple or a frozen dataclass.",
        )
    if (apart := flatten_one_level(value)) is not None:
        return apart[0]
    constructor: Any = type(value).__new__  # any other may keep state outside the attributes
    is_plain = constructor is object.__new__ and not hasattr(value, "__slots__")
    if isinstance(value, types.SimpleNamespace) or (is_plain and hasattr(value, "__dict__")):
        return vars(value).items()
    raise _HasNoKey(
        f"`{name}` holds a {type(value).__name__}, whose changes between calls cannot be seen",
        "Pass arrays, numbers, tuples, functions, or objects whose attributes are such values.",
    )


def _captured(function: types.FunctionType) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not bound yet
            yield ...
