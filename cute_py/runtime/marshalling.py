"""From a call's arrays and scalar arguments to the values of a kernel's parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cute_py.atoms import Im2colFormat
from cute_py.errors import LaunchError
from cute_py.ir import Expr, GlobalBuffer, KernelParameter, TensorMap
from cute_py.runtime import driver
from cute_py.runtime.codegen import Writer
from cute_py.runtime.memory import borrow
from cute_py.tensor import DType, Strided, float32, float64

_STRUCT_CODES = {"l": "q", "L": "Q"}  # where NumPy's letter has another size in `struct`
_CACHED_MAPS = 512


class ParameterSource(NamedTuple):
    """Where a kernel's parameter comes from."""

    parameter: KernelParameter
    slot: int
    """The array behind a pointer or a tensor map."""
    values: list[Expr]
    """A scalar, or a tensor map's offset, extents and strides."""

    def for_gpu(self, code: Writer, pointers: list[str], gpu: driver.Gpu) -> tuple[str, str]:
        """Return the parameter's `struct` format, and the code for its value."""
        parameter = self.parameter
        if isinstance(parameter, GlobalBuffer):
            return "Q", pointers[self.slot]
        if isinstance(parameter, TensorMap):
            encode = code.constant(_map_encoder(gpu, parameter))
            return "128s", f"{encode}({pointers[self.slot]}, {code.listed(self.values)})"
        dtype = parameter.dtype
        value = code.name(self.values[0])
        if dtype is float32:  # `struct` refuses what rounds to infinity
            return "f", f"{value} if abs({value}) < 3e38 else {code.constant(dtype)}({value})"
        if dtype.is_float and dtype is not float64:
            return f"{dtype.numpy.itemsize}s", f"{code.constant(dtype)}({value}).tobytes()"
        return _STRUCT_CODES.get(dtype.numpy.char, dtype.numpy.char), value

    def for_simulator(self, arrays: Sequence[object], values: tuple[int, ...]) -> Strided | float:
        """Return the parameter's value: a number, or the array that it stands for."""
        parameter = self.parameter
        if isinstance(parameter, GlobalBuffer):
            return described(arrays[self.slot])
        if isinstance(parameter, TensorMap):
            array = described(arrays[self.slot])
            start, extents, strides = _mapped(array.pointer, array.dtype, values)
            strides = (1, *strides)
            return Strided(
                start, array.dtype, extents, strides, array.device, array.owner, array.readonly
            )
        (number,) = values
        dtype = parameter.dtype
        if dtype.is_integer and not dtype.min <= number <= dtype.max:
            raise LaunchError(f"`{parameter.name}` is {number}, which does not fit {dtype}")
        return number


def described(array: object) -> Strided:
    """Return one of a runner's arrays, which may be a library's own, as a `Strided`."""
    return array if isinstance(array, Strided) else borrow(array)


def _map_encoder(gpu: driver.Gpu, tensor_map: TensorMap) -> Callable[..., bytes]:
    format = tensor_map.format
    dtype = format.dtype
    walk = format.walk if isinstance(format, Im2colFormat) else None

    @functools.lru_cache(_CACHED_MAPS)
    def encode(pointer: int, *numbers: int) -> bytes:
        start, extents, strides = _mapped(pointer, dtype, numbers)
        in_bytes = tuple(map(dtype.bytes_of, strides))
        return driver.encode_tensor_map(
            gpu, dtype, start, extents, in_bytes, format.box, format.swizzle_bytes, walk
        )

    return encode


def _mapped(
    pointer: int, dtype: DType, numbers: tuple[int, ...]
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Return a tensor map's address, its extents, and its strides but for the innermost."""
    rank = len(numbers) // 2
    return pointer + dtype.bytes_of(numbers[0]), numbers[1 : 1 + rank], numbers[2 + rank :]
