"""What a trace may know of a call's arguments, apart from what changes from call to call."""

import enum
import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from cute_py.dsl import IMMUTABLES
from cute_py.errors import LaunchError
from cute_py.hardware import VECTOR_BITS, VECTOR_BYTES
from cute_py.layout import ComposedLayout, Immutable, Layout, cosize, require_numbers, size
from cute_py.runtime.arrays import borrow
from cute_py.runtime.signature.keys import argument_key
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.stream_order import as_stream, is_stream
from cute_py.tensor import (
    ArrayEngine,
    DeclaredEngine,
    Device,
    DType,
    Strided,
    Tensor,
    as_dtype,
    as_strided,
    bool_,
    canonical_strides,
    dlpack,
    float64,
    int32,
    int64,
    span,
    uint64,
)
from cute_py.tensor.interop import TORCH, Ints, refuse_placeholder

NARROW_INDEX_LIMIT = 1 << 30
"""Larger tensors get 64-bit indices. The margin is for overhanging tiles and strided loops."""
_DECLARED_SPACING = 1 << 50  # declared tensors overlap nothing


class ModeKind(enum.StrEnum):
    """What a signature knows of one mode of a dynamic tensor."""

    UNIT = "stride 1"
    UNIT_ALIGNED = f"stride 1 over a multiple of {VECTOR_BYTES} bytes"
    ALIGNED = f"a {VECTOR_BYTES}-byte stride"
    ANY = "any stride"
    NEGATIVE = "a negative stride"


class DynamicTensorKey(NamedTuple):
    """A tensor whose extents and strides are scalar arguments."""

    dtype: DType
    aligned: bool
    modes: tuple[ModeKind, ...]

    def __str__(self) -> str:
        return f"{_described(self)} whose modes have {'; '.join(self.modes) or 'no extent'}"


class StaticTensorKey(NamedTuple):
    """A tensor with a fixed layout, whose offset is a scalar argument."""

    dtype: DType
    aligned: bool
    layout: Layout | ComposedLayout
    bounds: tuple[Hashable, ...]

    def __str__(self) -> str:
        return f"{_described(self)} with the layout {self.layout}"


TensorKey = DynamicTensorKey | StaticTensorKey


def _described(key: TensorKey) -> str:
    alignment = f"a {VECTOR_BYTES}-byte aligned" if key.aligned else "an unaligned"
    return f"{alignment} {key.dtype} tensor"


class ScalarKey(NamedTuple):
    """A scalar argument, whose value is known only at run time."""

    dtype: DType
    is_python: bool = False
    """Whether it is an `int` or a `float`, whose caller chose no type."""

    def __str__(self) -> str:
        if self.is_python and self.dtype.is_float:
            return "a Python float"
        return f"{'a Python int' if self.is_python else 'a number'} of type {self.dtype}"


class Arguments:
    """One call, split into the cache key of each argument, its scalar arguments, and its arrays."""

    def __init__(self, bound: BoundArguments) -> None:
        self.bound = bound
        self.scalars: list[object] = []
        self.pointers: list[int] = []
        self.arrays: list[Strided | None] = []
        """A `Strided` for each tensor, or None if it is only declared."""
        self.given: list[object] = []
        self.names: list[str] = []
        self.tensor_keys: list[TensorKey] = []
        self.device: Device | None = None
        self.wide = False
        self.keys = tuple(map(self._key, bound.values, bound.names, bound.static))
        self.is_inline = TORCH.are_plain(self.given)
        """Whether a plan uses the given arrays as they are, in place of their descriptions."""

    @property
    def declared(self) -> bool:
        """Whether some tensor has no storage."""
        return None in self.arrays

    def _key(self, value: object, name: str, static: bool) -> object:
        if static and type(value) is int:
            return value
        if isinstance(value, Tensor) and isinstance(value.engine, ArrayEngine | DeclaredEngine):
            return self._tensor(value, value.engine, name)
        if isinstance(value, int | float | np.generic):
            if static or isinstance(value, enum.Enum):
                return type(value), repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
            self.scalars.append(value.item() if isinstance(value, np.generic) else value)
            return scalar_key(value, name)
        if dlpack.is_array(value):
            array = borrow(value)
            key = self._dynamic(array.dtype, array.pointer, array.shape, array.strides)
            return self._add(key, array, value, name)
        if not static and is_stream(value):
            refuse_placeholder(value)  # which has every attribute
            self.scalars.append(as_stream(value))
            return ScalarKey(uint64)
        if isinstance(value, Immutable | DType):
            require_numbers(value, "an argument of a kernel")
            return value
        if (children := IMMUTABLES.children(value)) is not None:
            return type(value), *[self._key(part, name, True) for part in children]
        # A list is most likely data, which would be traced anew for each value.
        if isinstance(value, list) and not (static and all(type(x) is int for x in value)):
            raise LaunchError(
                f"`{name}` holds a list",
                "Pass data as an array, such as `np.array(..., np.float32)` or `torch.tensor(...)`."
                " Pass a shape, settings or several arrays as a tuple.",
            )
        return argument_key(value, name)

    def _tensor(self, tensor: Tensor, engine: ArrayEngine | DeclaredEngine, name: str) -> TensorKey:
        layout = tensor.layout
        stored = engine.array if isinstance(engine, ArrayEngine) else None
        if engine.dynamic and type(layout) is Layout and not tensor.bounds:
            shape = layout.shape
            strides = layout.stride
            if stored is None and type(shape) is int:  # It stands for an array of one dimension.
                shape = (shape,)
                strides = (strides,)
            if type(shape) is tuple and tuple not in map(type, shape):
                array = as_strided(tensor) if stored else None
                key = self._dynamic(tensor.dtype, array.pointer if array else 0, shape, strides)
                return self._add(key, array, tensor, name)
        self.scalars.append(tensor.offset)
        reach = abs(int(tensor.offset)) + cosize(layout)
        self.wide |= max(size(layout), reach) >= NARROW_INDEX_LIMIT
        aligned = engine.alignment >= VECTOR_BYTES and tensor.alignment >= VECTOR_BYTES
        bounds = tuple((bound.index, bound.offset, bound.limit) for bound in tensor.bounds)
        static = StaticTensorKey(tensor.dtype, aligned, layout, bounds)
        return self._add(static, stored, tensor, name)

    def _dynamic(self, dtype: DType, pointer: int, shape: Ints, strides: Ints) -> DynamicTensorKey:
        strides, modes, wide = classify(shape, strides, dtype.bits)
        self.scalars += shape
        self.scalars += strides
        self.wide |= wide
        return DynamicTensorKey(dtype, pointer % VECTOR_BYTES == 0, modes)

    def _add(self, key: TensorKey, array: Strided | None, given: object, name: str) -> TensorKey:
        if array is not None:
            if 8 * array.pointer % array.dtype.bits:
                raise LaunchError(f"`{name}` is not aligned to its {array.dtype} elements")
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
def classify(shape: Ints, strides: Ints, bits: int) -> tuple[Ints, tuple[ModeKind, ...], bool]:
    """Return the strides to pass, what is known of each mode, and whether offsets need 64 bits."""
    strides = canonical_strides(shape, strides)
    modes = []
    for extent, stride in zip(shape, strides, strict=True):
        if stride == 1:
            modes.append(ModeKind.UNIT if extent * bits % VECTOR_BITS else ModeKind.UNIT_ALIGNED)
        elif stride < 0:
            modes.append(ModeKind.NEGATIVE)
        else:
            modes.append(ModeKind.ANY if stride * bits % VECTOR_BITS else ModeKind.ALIGNED)
    low, end = span(shape, strides)
    return strides, tuple(modes), max(end - low, size(shape), *shape, 0) >= NARROW_INDEX_LIMIT


def scalar_key(value: float | np.generic, name: str) -> ScalarKey:
    """Return what the signature holds of a scalar argument."""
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
