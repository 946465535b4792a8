"""Keys for static values: equal if a trace could not tell the values apart."""

import enum
import functools
import types
from collections.abc import Hashable, Iterable

import numpy as np

from cute_py.atoms import Effects
from cute_py.dsl import ABSENT, IMMUTABLES, STATIC_ARGUMENTS, captured_values, is_value_class
from cute_py.errors import LaunchError
from cute_py.layout import Immutable
from cute_py.runtime.signature.lifetimes import Identity, identities
from cute_py.tensor import DType, dlpack, interop

_MAX_DEPTH = 32
_MAX_COMPARED_BYTES = 1024
_NUMBERS = (int, float, complex, np.generic)
_BY_VALUE = (str, bytes, enum.Enum, type, range, np.dtype, Effects, type(None), type(...))
_BY_IDENTITY = (Immutable, DType, types.ModuleType, types.BuiltinFunctionType, np.ufunc)
_BY_CHILDREN = frozenset({types.FunctionType, *STATIC_ARGUMENTS.nodes})

# How a value was reached, which decides what becomes of an object that cannot be compared.
_GIVEN = "as an argument: it is refused, unless it is callable"
_CAPTURED = "through a callable: it counts by its identity"
_COMPARED = "within a value that is compared whole: it is refused"


class _HasNoKey(Exception):
    """The problem and the advice for a value that cannot be compared. A caller may yet recover."""


def argument_key(value: object, name: str, role: str = _GIVEN) -> Hashable:
    """Return the key of a static argument.

    What a callable holds and cannot be compared, such as a model, counts by its identity. The
    trace's guards cover what is read of it.
    """
    try:
        return _key(value, name, (), role)
    except _HasNoKey as error:
        raise LaunchError(*error.args) from None


constant_key = functools.partial(argument_key, role=_COMPARED)
"""Returns the key of a value whose reads leave no guards, so that all of it must be compared."""


def _key(value: object, name: str, parents: tuple[int, ...], role: str) -> Hashable:
    """Return the key of the argument `name`, or of a descendant whose `parents` are these `id`s."""
    kind: type = type(value)
    if kind is int:
        return value
    if kind not in _BY_CHILDREN:
        if isinstance(value, _BY_VALUE):
            return kind, value
        if isinstance(value, _NUMBERS):
            return kind, repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
        is_callable = callable(value)
        is_wrapper = is_callable and hasattr(value, "__wrapped__")
        if is_wrapper or isinstance(value, _BY_IDENTITY) or interop.TORCH.is_dtype(value):
            return value
        if role is _CAPTURED or (role is _GIVEN and is_callable):
            return _captured_key(value, name, parents)
    elif callable(value):
        if kind is not types.FunctionType and hasattr(value, "__wrapped__"):
            return value
        role = _CAPTURED if role is _GIVEN else role
    if id(value) in parents:
        return "itself", parents.index(id(value))
    if len(parents) > _MAX_DEPTH:
        raise _HasNoKey(f"`{name}` is nested more than {_MAX_DEPTH} deep")
    parents = (*parents, id(value))
    head: Hashable = kind
    if type(value) is types.FunctionType:
        head = value.__code__, id(value.__globals__)
    elif type(value) is tuple and len(value) == 2 and type(value[0]) is str:
        name = f"{name}.{value[0]}" if dlpack.is_array(value[1]) else name  # an array attribute
    children = value if type(value) is tuple else _children(value, name)  # the usual case, inline
    return head, *[_key(child, name, parents, role) for child in children]


def _captured_key(value: object, name: str, parents: tuple[int, ...]) -> Hashable:
    """Return a key by value if there is one, so that an equal object shares the trace."""
    if known := identities.get(id(value)):
        return known
    kind: type = type(value)
    if type(value) is np.ndarray and value.nbytes <= _MAX_COMPARED_BYTES:
        # The guards would keep alive what a view or an array of objects holds.
        is_self_contained = value.base is None and not value.dtype.hasobject
        if is_self_contained:
            return kind, value.dtype, value.shape, value.strides, value.tobytes()
    try:
        return _key(value, name, parents, _COMPARED)
    except _HasNoKey:
        return (kind, value, repr(value)) if is_value_class(kind) else Identity(value)


def _children(value: object, name: str) -> Iterable[object]:
    if isinstance(value, types.FunctionType):
        numbers = [x for x in vars(value).items() if isinstance(x[1], int | float)]
        cells = [... if x is ABSENT else x for x in captured_values(value)]
        return *cells, value.__defaults__, value.__kwdefaults__, *numbers
    children = STATIC_ARGUMENTS.children(value)
    if children is not None:
        return children
    if dlpack.is_array(value):
        raise _HasNoKey(
            f"`{name}` is or holds an array, where only static values can be",
            "Pass the array as an argument, or inside a tuple or a frozen dataclass.",
        )
    children = IMMUTABLES.children(value)
    if children is not None:
        return children
    constructor: object = type(value).__new__  # any other may keep state outside the attributes
    is_plain = constructor is object.__new__ and not hasattr(value, "__slots__")
    if isinstance(value, types.SimpleNamespace) or (is_plain and hasattr(value, "__dict__")):
        return vars(value).items()
    raise _HasNoKey(
        f"`{name}` holds a {type(value).__name__}, whose changes between calls cannot be seen",
        "Pass arrays, numbers, tuples, functions, or objects whose attributes are such values.",
    )
