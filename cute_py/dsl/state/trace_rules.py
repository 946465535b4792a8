"""Whose code something is, and which objects have no state to watch."""

from __future__ import annotations

import enum
import functools
import os
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from cute_py.errors import PACKAGE
from cute_py.layout import Immutable
from cute_py.tensor import Arithmetic, DType, Engine, Memory, Tensor

T = TypeVar("T")

INSTRUMENTED = "<instrumented by cute_py>"
"""The last constant of instrumented code, and of all code nested in it."""

LOGGERS = ("loguru", "structlog", "rich", "icecream")
"""Packages that do what `logging` and `print` do."""
# These keep no settings in their functions' globals. Any other package may, as a user's does.
_LIBRARIES = (
    *("numpy", "torch", "sympy", "mpmath", "ml_dtypes", "scipy", "pandas", "jax", "jaxlib", "cupy"),
    *("triton", "tqdm", "IPython", "ipykernel", "pytest", "_pytest", "typing_extensions"),
    *("omegaconf", "pydantic", "pydantic_core", "yaml", "jinja2", "packaging", "einops", *LOGGERS),
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_ATOMS = (
    *(int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)),
    *(np.number, np.bool_, np.dtype, np.ufunc, types.CodeType),
    *(Arithmetic, Immutable, DType, Engine),
)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a fact about classes."""
    return functools.lru_cache(4096)(function)


class Author(enum.Enum):
    """Who wrote a module, a class or a function."""

    OWN = "cute_py"
    LIBRARY = "the standard library, or a well-known package"
    USER = "anybody else"


def author_of_module(name: Any) -> Author:
    """Return who wrote the module of this name."""
    package = str(name).partition(".")[0]
    if package == __name__.partition(".")[0]:
        return Author.OWN
    if package in _LIBRARIES:
        return Author.LIBRARY
    if package not in sys.stdlib_module_names:
        return Author.USER
    # A user's module may have the name of a standard one.
    file = getattr(sys.modules.get(package), "__file__", None)
    is_standard = file is None or file.startswith(_STANDARD_LIBRARY) or not file.endswith(".py")
    return Author.LIBRARY if is_standard else Author.USER


def author_of_function(function: types.FunctionType) -> Author:
    """Return who wrote a function's code, whatever `functools.wraps` says."""
    if function.__code__.co_filename.startswith((PACKAGE, "<cute_py")):
        return Author.OWN
    return author_of_module(function.__globals__.get("__name__"))


@per_class
def author_of_class(kind: type) -> Author:
    """Return who wrote a class."""
    if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
        return Author.LIBRARY
    author = author_of_module(kind.__module__)
    # A class from `exec` or `make_dataclass` names a module that does not have it.
    is_stray = kind.__module__ in ("builtins", "types", "abc") and (
        getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind
    )
    return Author.USER if is_stray else author


@per_class
def is_stateless_class(kind: type) -> bool:
    """Return whether instances of a class neither change nor hold anything that does."""
    is_users = author_of_class(kind) is Author.USER
    return issubclass(kind, _ATOMS) and kind is not Tensor and not is_users


def is_inert(value: Any) -> bool:
    """Return whether a value has no Python state: it is an atom, or a tensor of the trace."""
    kind = type(value)
    return is_stateless_class(kind) or (kind is Tensor and not is_host_tensor(value))


def is_host_tensor(value: Any) -> bool:
    """Return whether a value is a `cute.Tensor` on an array, whose elements Python can read."""
    return type(value) is Tensor and isinstance(value.engine, Memory)


@per_class
def is_value_class(kind: Any) -> bool:
    """Return whether a library's class is hashed by value, as a `Path` is, and so is immutable."""
    has_own = kind.__hash__ not in (None, object.__hash__) and kind.__eq__ is not object.__eq__
    holds_objects = issubclass(kind, Collection | slice) or "__call__" in vars(kind)
    is_library = author_of_class(kind) is Author.LIBRARY
    return is_library and has_own and not holds_objects and not is_torch_tensor(kind)


def is_torch_tensor(kind: type) -> bool:
    """Return whether a class is that of a torch tensor."""
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_instrumented(code: types.CodeType) -> bool:
    """Return whether code reports what it reads and changes."""
    return bool(code.co_consts) and code.co_consts[-1] == INSTRUMENTED


def class_member(kind: type, name: str, default: Any = None) -> Any:
    """Return what a class or its bases define as `name`, without running a descriptor."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return default


def is_users_function(value: Any) -> bool:
    """Return whether a value is a Python function that neither cute_py nor a library defines."""
    return isinstance(value, types.FunctionType) and author_of_function(value) is Author.USER


def instance_dict(value: Any) -> Any:
    """Return the attributes that an object holds itself, without running its `__getattr__`."""
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
