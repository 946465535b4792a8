"""What a trace may know of a call's arguments, apart from what changes from call to call."""

from __future__ import annotations

import enum
import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from cute_py.dsl import flatten_one_level
from cute_py.errors import LaunchError
from cute_py.layout import Immutable, Layout, cosize, require_numbers, size
from cute_py.runtime.signature.keys import argument_key
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.streams import as_stream, borrow
from cute_py.tensor import (
    Declared,
    Device,
    DType,
    Memory,
    Strided,
    Tensor,
    as_dtype,
    as_strided,
    bool_,
    dlpack,
    float64,
    int32,
    int64,
    span,
    uint64,
    usual_strides,
)
from cute_py.tensor.dlpack import refuse_proxy

ALIGNMENT = 16
NARROW_INDEX_LIMIT = 1 << 30
"""Larger tensors get 64-bit indices. The margin is for overhanging tiles and strided loops."""
_DECLARED_SPACING = 1 << 50  # declared tensors overlap nothing

UNIT, ALIGNED, ANY, NEGATIVE = "stride 1", "a 16-byte stride", "any stride", "a negative stride"
UNIT_ALIGNED = "stride 1 over a multiple of 16 bytes"


class DynamicTensorKey(NamedTuple):
    """A tensor whose extents and strides are numbers of the call."""

    dtype: DType
    aligned: bool
    modes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{_described(self)} whose modes have {'; '.join(self.modes) or 'no extent'}"


class StaticTensorKey(NamedTuple):
    """A tensor with a fixed layout, whose offset is a number of the call."""

    dtype: DType
    aligned: bool
    layout: Any
    bounds: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{_described(self)} with the layout {self.layout}"


def _described(key: DynamicTensorKey | StaticTensorKey) -> str:
    return f"{'a 16-byte aligned' if key.aligned else 'an unaligned'} {key.dtype} tensor"


class ScalarKey(NamedTuple):
    """A run-time number."""

    dtype: DType
    is_python: bool = False
    """Whether it is an `int` or a `float`, whose caller chose no type."""

    def __str__(self) -> str:
        if self.is_python and self.dtype.is_float:
            return "a Python float"
        return f"{'a Python int' if self.is_python else 'a number'} of type {self.dtype}"


class Arguments:
    """One call, split into its signature `keys`, its `numbers`, and its arrays."""

    def __init__(self, bound: BoundArguments) -> None:
        self.bound = bound
        self.numbers: list[Any] = []
        self.pointers: list[int] = []
        self.arrays: list[Any] = []
        """A `Strided` for each tensor, or None if it is only declared."""
        self.given: list[Any] = []
        self.names: list[str] = []
        self.tensor_keys: list[DynamicTensorKey | StaticTensorKey] = []
        self.device: Device | None = None
        self.wide = False
        self.keys = tuple(map(self._key, bound.values, bound.names, bound.static))

    @property
    def declared(self) -> bool:
        """Whether some tensor has no storage."""
        return None in self.arrays

    @property
    def on_torch(self) -> bool:
        """Whether there are arrays, and all are plain torch tensors."""
        torch = sys.modules.get("torch")
        plain = (torch.Tensor, torch.nn.Parameter) if torch else ()
        return bool(self.given) and all(type(array) in plain for array in self.given)

    def _key(self, value: Any, name: str, static: bool) -> Any:
        if static and type(value) is int:
            return value
        if isinstance(value, Tensor) and isinstance(value.engine, Memory | Declared):
            return self._tensor(value, name)
        if isinstance(value, int | float | np.generic):
            if static or isinstance(value, enum.Enum):
                return type(value), repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
            self.numbers.append(value.item() if isinstance(value, np.generic) else value)
            return scalar_key(value, name)
        if dlpack.is_array(value):
            array = borrow(value)
            key = self._dynamic(array.dtype, array.pointer, array.shape, array.strides)
            return self._add(key, array, value, name)
        if not static and (hasattr(value, "wait_event") or hasattr(value, "__cuda_stream__")):
            refuse_proxy(value)  # which has every attribute
            self.numbers.append(as_stream(value))
            return ScalarKey(uint64)
        if isinstance(value, Immutable | DType):
            require_numbers(value, "an argument of a kernel")
            return value
        if (apart := flatten_one_level(value)) is not None:
            return type(value), *[self._key(part, name, True) for part in apart[0]]
        # A list is most likely data, which would be traced anew for each value.
        if isinstance(value, list) and not (static and all(type(x) is int for x in value)):
            raise LaunchError(
                f"`{name}` holds a list",
                "Pass data as an array, such as `np.array(..., np.float32)` or `torch.tensor(...)`."
                " Pass a shape, settings or several arrays as a tuple.",
            )
        return argument_key(value, name)

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        engine: Any = tensor.engine
        layout, dtype = tensor.layout, tensor.dtype
        stored = isinstance(engine, Memory)
        flat = (
            type(layout) is Layout
            and type(layout.shape) is tuple
            and tuple not in map(type, layout.shape)
        )
        if engine.dynamic and flat and not tensor.bounds:
            array = as_strided(tensor) if stored else None
            key = self._dynamic(dtype, array.pointer if array else 0, layout.shape, layout.stride)
            return self._add(key, array, tensor, name)
        self.numbers.append(tensor.offset)
        self.wide |= max(size(layout), abs(tensor.offset) + cosize(layout)) >= NARROW_INDEX_LIMIT
        aligned = engine.alignment >= ALIGNMENT and tensor.alignment >= ALIGNMENT
        bounds = tuple((bound.index, bound.offset, bound.limit) for bound in tensor.bounds)
        static = StaticTensorKey(dtype, aligned, layout, bounds)
        return self._add(static, engine.array if stored else None, tensor, name)

    def _dynamic(self, dtype: DType, pointer: int, shape: Any, strides: Any) -> DynamicTensorKey:
        strides, modes, wide = classify(shape, strides, dtype.bytes)
        self.numbers += shape
        self.numbers += strides
        self.wide |= wide
        return DynamicTensorKey(dtype, pointer % ALIGNMENT == 0, modes)

    def _add(self, key: Any, array: Strided | None, given: Any, name: str) -> Any:
        if array is not None:
            if array.pointer % array.dtype.bytes:
                raise LaunchError(
                    f"`{name}` is not aligned to the size of its {array.dtype} elements"
                )
            if self.device is None:
                self.device = array.device
            elif array.device != self.device:
                first = next(n for n, a in zip(self.names, self.arrays, strict=True) if a)
                raise LaunchError(
                    f"`{name}` is on {array.device}, but `{first}` is on {self.device}",
                    "Move all tensors of a call to one device.",
                )
        self.pointers.append(array.pointer if array else (len(self.arrays) + 1) * _DECLARED_SPACING)
        self.arrays.append(array)
        self.given.append(given)
        self.names.append(name)
        self.tensor_keys.append(key)
        return key


@functools.lru_cache(4096)
def classify(shape: Any, strides: Any, width: int) -> tuple[tuple[int, ...], tuple[str, ...], bool]:
    """Return the strides to pass, what is known of each mode, and whether offsets need 64 bits."""
    strides = usual_strides(shape, strides)
    modes = []
    for extent, stride in zip(shape, strides, strict=True):
        if stride == 1:
            modes.append(UNIT if extent * width % ALIGNMENT else UNIT_ALIGNED)
        else:
            modes.append(NEGATIVE if stride < 0 else ANY if stride * width % ALIGNMENT else ALIGNED)
    low, end = span(shape, strides)
    return strides, tuple(modes), max(end - low, size(shape), *shape, 0) >= NARROW_INDEX_LIMIT


def scalar_key(value: float | np.generic, name: str) -> ScalarKey:
    """Return what the signature holds of a run-time number."""
    if isinstance(value, np.generic):
        return ScalarKey(as_dtype(value.dtype))
    if isinstance(value, bool):
        return ScalarKey(bool_)
    if isinstance(value, float):
        return ScalarKey(float64, is_python=True)
    if int64.min <= value <= int64.max:
        return ScalarKey(int32 if int32.min <= value <= int32.max else int64, is_python=True)
    if 0 <= value <= uint64.max:
        return ScalarKey(uint64)
    raise LaunchError(f"`{name}` is {value}, which does not fit 64 bits")
