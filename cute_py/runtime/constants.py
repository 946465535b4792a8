"""Keys for static values: equal if a trace could not tell the values apart."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from cute_py.dsl import tree
from cute_py.errors import LaunchError
from cute_py.layout.basis import Immutable
from cute_py.tensor import dlpack
from cute_py.tensor.dtypes import DType

_MAX_DEPTH = 32
_BY_VALUE = (str, bytes, enum.Enum, type, range, np.dtype, type(None), type(...))
_BY_IDENTITY = (Immutable, DType, types.ModuleType, types.BuiltinFunctionType, np.ufunc)


def constant_key(value: Any, name: str, around: tuple[int, ...] = ()) -> Hashable:
    """Return the key of the argument `name`, or of a part of it inside the objects `around`."""
    kind: Any = type(value)
    if kind is int:
        return value
    if isinstance(value, _BY_VALUE):
        return kind, value
    if isinstance(value, int | float | complex | np.generic):
        return kind, repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
    if isinstance(value, _BY_IDENTITY) or (kind.__module__, kind.__name__) == ("torch", "dtype"):
        return value
    if id(value) in around:
        return "itself", around.index(id(value))
    if len(around) > _MAX_DEPTH:
        raise LaunchError(f"`{name}` is nested more than {_MAX_DEPTH} deep")
    around = (*around, id(value))
    if kind is types.FunctionType:
        kind = value.__code__, id(value.__globals__)
    elif callable(value) and hasattr(value, "__wrapped__"):
        return value
    if kind is tuple and len(value) == 2 and type(value[0]) is str and dlpack.is_array(value[1]):
        name = f"{name}.{value[0]}"  # an attribute, for the refusal
    return kind, *[constant_key(part, name, around) for part in _parts(value, name)]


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
        raise LaunchError(
            f"`{name}` is or holds an array, where only static values can be",
            "Pass the array as an argument, or inside a tuple or a frozen dataclass.",
        )
    if (apart := tree.take_apart(value)) is not None:
        return apart[0]
    constructor: Any = type(value).__new__  # any other may keep state outside the attributes
    is_plain = constructor is object.__new__ and not hasattr(value, "__slots__")
    if isinstance(value, types.SimpleNamespace) or (is_plain and hasattr(value, "__dict__")):
        return vars(value).items()
    raise LaunchError(
        f"`{name}` holds a {type(value).__name__}, whose changes between calls cannot be seen",
        "Pass arrays, numbers, tuples, functions, or objects whose attributes are such values.",
    )


def _captured(function: types.FunctionType) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not bound yet
            yield ...
