"""DLPack's C structures and codes, and the capsules that carry them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from cute_py.tensor import dtypes

VERSION = (1, 1)

DEVICE_CPU = 1
DEVICE_CUDA = 2
DEVICE_PINNED = 3
DEVICE_MANAGED = 13

FLAG_READ_ONLY = 1
FLAG_COPIED = 2

# Stream 0 is not allowed in the handshake, so the default stream goes by its other handle.
DEFAULT_STREAM = 1
NO_HANDSHAKE = -1

_CODE_OF_KIND = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_OWN_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3: 10, dtypes.float8_e5m2: 12}
TYPE_CODES = {
    dtype: _OWN_CODES.get(dtype, _CODE_OF_KIND[dtype.kind]) for dtype in dtypes.ALL_DTYPES
}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Legacy(ctypes.Structure):
    """`DLManagedTensor`."""

    _fields_ = (("tensor", DLTensor), ("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


def _python_function(name: str, result: type | None, *rest: type) -> Callable[..., Any]:
    # A prototype of our own: other libraries set `argtypes` on the shared `ctypes.pythonapi`.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *rest)((name, ctypes.pythonapi))


capsule_name = _python_function("PyCapsule_GetName", ctypes.c_char_p)
_capsule_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
_rename_capsule = _python_function("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)

_STRUCTURES: dict[bytes, type[Legacy | Versioned]] = {
    b"dltensor": Legacy,
    b"dltensor_versioned": Versioned,
}
_USED_NAMES = {structure: b"used_" + name for name, structure in _STRUCTURES.items()}
# A capsule only borrows its name, and may outlive this module when the interpreter exits.
_python_function("Py_IncRef", None)(tuple(_USED_NAMES.values()))


def is_capsule(value: object) -> bool:
    kind = type(value)
    return kind.__name__ == "PyCapsule" and kind.__module__ == "builtins"


def contents(capsule: object) -> Legacy | Versioned | None:
    """Return a view of the structure in an unused DLPack capsule, or None for other capsules."""
    name = capsule_name(capsule)
    structure = _STRUCTURES.get(name)
    return None if structure is None else structure.from_address(_capsule_pointer(capsule, name))


def mark_used(capsule: object, managed: Legacy | Versioned) -> None:
    """Take over from `capsule` the duty of calling the deleter."""
    _rename_capsule(capsule, _USED_NAMES[type(managed)])
