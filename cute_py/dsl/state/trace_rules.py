"""Which code is the user's, a library's or cute_py's, and which objects have no state to track."""

import enum
import functools
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import TypeGuard, TypeVar

import numpy as np

from cute_py.errors import PACKAGE, STANDARD_LIBRARY
from cute_py.layout import Immutable
from cute_py.tensor import Arithmetic, ArrayEngine, DType, Engine, Tensor
from cute_py.tensor.interop import TORCH

T = TypeVar("T")

ABSENT = object()
"""Stands for an attribute, an item or a variable that does not exist."""

LOGGERS = ("loguru", "structlog", "rich", "icecream")
"""Packages that do what `logging` and `print` do."""
_ARRAY_LIBRARIES = ("numpy", "torch", "jax", "jaxlib", "cupy", "triton", "ml_dtypes", "einops")
_MATHEMATICS = ("sympy", "mpmath", "scipy", "pandas")
_TOOLS = ("tqdm", "IPython", "ipykernel", "pytest", "_pytest", "typing_extensions", "packaging")
_CONFIGURATION = ("omegaconf", "pydantic", "pydantic_core", "yaml", "jinja2")
# These keep no settings in their functions' globals. Any other package may, as a user's does.
_LIBRARIES = frozenset(_ARRAY_LIBRARIES + _MATHEMATICS + _TOOLS + _CONFIGURATION + LOGGERS)
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9
_CONSTANTS = (int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented))
_NUMPY_CONSTANTS = (np.number, np.bool_, np.dtype, np.ufunc)
_STATELESS = (*_CONSTANTS, *_NUMPY_CONSTANTS, types.CodeType, Arithmetic, Immutable, DType, Engine)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(4096)(function)


class Category(enum.Enum):
    """Whose code a module, a class or a function is. The user's is what gets instrumented."""

    INTERNAL = "cute_py"
    LIBRARY = "the standard library, or a well-known package"
    USER = "anybody else"


def module_category(name: object) -> Category:
    """Return whose the module of this name is."""
    package = str(name).partition(".")[0]
    if package == __name__.partition(".")[0]:
        return Category.INTERNAL
    if package in _LIBRARIES:
        return Category.LIBRARY
    if package not in sys.stdlib_module_names:
        return Category.USER
    # A user's module may have the name of a standard one.
    file = getattr(sys.modules.get(package), "__file__", None)
    is_standard = file is None or file.startswith(STANDARD_LIBRARY) or not file.endswith(".py")
    return Category.LIBRARY if is_standard else Category.USER


def function_category(function: types.FunctionType) -> Category:
    """Return whose a function's code is, whatever `functools.wraps` says."""
    if function.__code__.co_filename.startswith((PACKAGE, "<cute_py")):
        return Category.INTERNAL
    return module_category(function.__globals__.get("__name__"))


@per_class
def class_category(kind: type) -> Category:
    """Return whose a class is."""
    if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:  # written in C
        return Category.LIBRARY
    # A class from `exec` or `make_dataclass` names a module that does not have it.
    is_stray = kind.__module__ in ("builtins", "types", "abc") and (
        getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind
    )
    return Category.USER if is_stray else module_category(kind.__module__)


@per_class
def is_user_class(kind: type) -> bool:
    return class_category(kind) is Category.USER


def is_user_function(value: object) -> TypeGuard[types.FunctionType]:
    return isinstance(value, types.FunctionType) and function_category(value) is Category.USER


@per_class
def is_stateless_class(kind: type) -> bool:
    """Return whether instances of a class neither change nor hold anything that does."""
    return issubclass(kind, _STATELESS) and kind is not Tensor and not is_user_class(kind)


def is_stateless(value: object) -> bool:
    """Return whether a value has no Python state. A traced tensor has none: it is in the kernel."""
    kind = type(value)
    return is_stateless_class(kind) or (kind is Tensor and not is_host_tensor(value))


def is_host_tensor(value: object) -> bool:
    """Return whether a value is a `cute.Tensor` on an array, whose elements Python can read."""
    return type(value) is Tensor and isinstance(value.engine, ArrayEngine)


@per_class
def is_value_class(kind: type) -> bool:
    """Return whether a library's class is hashed by value, as a `Path` is, and so is immutable."""
    has_hash = class_member(kind, "__hash__") not in (None, object.__hash__)
    is_compared_by_value = has_hash and class_member(kind, "__eq__") is not object.__eq__
    holds_objects = issubclass(kind, Collection | slice) or "__call__" in vars(kind)
    is_library = class_category(kind) is Category.LIBRARY
    return is_library and is_compared_by_value and not holds_objects and not is_torch_tensor(kind)


def is_torch_tensor(kind: type) -> bool:
    """Return whether a class is that of a torch tensor, which alone is hashed by identity."""
    return issubclass(kind, TORCH.array_classes())


def class_member(kind: type, name: str, default: object = None) -> object:
    """Return what a class or its bases define as `name`, without running a descriptor."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return default


def instance_dict(value: object) -> Mapping[str, object]:
    """Return the attributes that an object holds itself, without running its `__getattr__`."""
    try:
        attributes: Mapping[str, object] = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes
