"""CuPy's arrays, which have a memory pool and a current stream of their own."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from cute_py.tensor.dtypes import DType
from cute_py.tensor.interop.adapter import Adapter, Ints, RawBytes, cuda_device
from cute_py.tensor.interop.numpy import describe_in_bytes
from cute_py.tensor.storage import Device, Strided, span

if TYPE_CHECKING:
    from cupy import cuda, ndarray  # type: ignore[import-not-found, unused-ignore]


class CupyAdapter(Adapter["ndarray"]):
    module = "cupy"
    array_class = "ndarray"
    has_streams = True

    def describe(self, array: ndarray) -> Strided:
        return describe_in_bytes(array, array.data.ptr, cuda_device(array.device.id), False)

    def current_stream(self, device: Device) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device.index).ptr)

    def stream_owner(self, device: Device) -> cuda.Stream:
        return sys.modules["cupy"].cuda.get_current_stream(device.index)

    def stream_handle(self, stream: object) -> int | None:
        is_stream = hasattr(stream, "wait_event")  # CuPy's pointers have `ptr` too.
        return getattr(stream, "ptr", None) if is_stream else None

    @contextlib.contextmanager
    def side_stream(self, device: Device, spare: int) -> Iterator[int]:
        with sys.modules["cupy"].cuda.Device(device.index), _side_stream(device) as stream:
            yield stream.ptr

    def empty(
        self, shape: Ints, strides: Ints, dtype: DType, device: Device, like: ndarray
    ) -> Strided:
        cupy = sys.modules["cupy"]
        lowest, end = span(shape, strides)
        with cupy.cuda.Device(device.index):
            block = cupy.empty(dtype.bytes_of(end - lowest), np.uint8)
        origin = dtype.bytes_of(-lowest)
        array = Strided(block.data.ptr + origin, dtype, shape, strides, device, None, False)
        typed = self.view(block, origin, array, like)
        array.owner = RawBytes(block) if typed is None else typed
        return array

    def view(self, block: ndarray, offset: int, model: Strided, like: ndarray) -> ndarray | None:
        dtype = model.dtype.numpy
        if dtype.isbuiltin != 1 and dtype != like.dtype:  # CuPy lacks most narrow floats.
            return None
        strides = tuple([stride * dtype.itemsize for stride in model.strides])
        return sys.modules["cupy"].ndarray(model.shape, dtype, block[offset:].data, strides)


@functools.cache  # It lives for ever, since memory that was allocated on it is freed on it.
def _side_stream(device: Device) -> cuda.Stream:
    return sys.modules["cupy"].cuda.Stream(non_blocking=True)
