"""Getting memory beside a caller's arrays, and copying it between the host and a GPU."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cute_py.errors import LaunchError
from cute_py.runtime import driver
from cute_py.runtime.driver.api import call
from cute_py.runtime.stream_order import Fork
from cute_py.runtime.streams import Untyped, borrow, common_stream, current_stream, source_of
from cute_py.tensor import CPU, Device, DType, Strided, dlpack, float8_e4m3, span, tfloat32
from cute_py.tensor.dlpack import transfers

_HOST_ALIGNMENT = 256  # As on a GPU, so that the simulator gets the signature that a GPU would.
_TORCH_NAMES = {tfloat32: "float32", float8_e4m3: "float8_e4m3fn"}


def allocate(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    device: Device,
    like_owner: object,
) -> Strided:
    """Return uninitialised memory.

    It comes from the library behind `like_owner` if that is torch or, on a GPU, CuPy or JAX: each
    keeps memory that others cannot have, and knows when its own work is done with it. Else its
    owner is a NumPy array or a `DeviceMemory`.
    """
    if len(shape) != len(strides) or (shape and min(shape) < 0):
        raise LaunchError(f"cannot allocate a tensor of shape {shape} with strides {strides}")
    owner: Any
    if dlpack.belongs_to(like_owner, "torch"):
        if strides and min(strides) < 0:
            raise LaunchError(f"a torch tensor cannot have the negative strides {strides}")
        empty_strided = sys.modules["torch"].empty_strided
        owner = empty_strided(shape, strides, dtype=torch_dtype(dtype), device=str(device))
        return Strided(owner.data_ptr(), dtype, shape, strides, device, owner, False)
    lowest, end = span(shape, strides)
    size, origin = (end - lowest) * dtype.bytes, -lowest * dtype.bytes
    byte_strides = tuple(stride * dtype.bytes for stride in strides)
    like = source_of(like_owner)
    if device.kind == "cpu":
        buffer = np.empty(size + _HOST_ALIGNMENT, np.uint8)
        start = buffer.ctypes.data
        origin += -(start + origin) % _HOST_ALIGNMENT
        owner = np.ndarray(shape, dtype.numpy, buffer, origin, byte_strides)
    elif dlpack.belongs_to(like, "cupy"):
        pooled = _cupy_bytes(size, device)
        start, owner = pooled.data.ptr, Untyped(pooled)
        if dtype.numpy.isbuiltin == 1 or dtype.numpy == like.dtype:
            owner = sys.modules["cupy"].ndarray(
                shape, dtype.numpy, pooled[origin:].data, byte_strides
            )
    elif dlpack.belongs_to(like, "jax"):
        lent = _jax_bytes(size, like)
        start, owner = lent.pointer, lent.owner
    else:
        owner = driver.DeviceMemory(driver.gpu(device.index), size, common_stream(device))
        start = owner.pointer
    return Strided(start + origin, dtype, shape, strides, device, owner, False)


def _cupy_bytes(size: int, device: Device) -> Any:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(device.index):
        pooled = cupy.empty(size, np.uint8)
    gpu, stream = driver.gpu(device.index), current_stream(device, (pooled,))
    if gpu.is_capturing(stream):  # CuPy's pool would give it out again between replays.
        with gpu.current():
            gpu.graphs.keep(stream, [pooled])
    return pooled


def _jax_bytes(size: int, like: Any) -> Strided:
    jax = sys.modules["jax"]
    (device,) = like.devices()
    # No one else sees this array, so it may be written. JAX compiles once for each size.
    with jax.ensure_compile_time_eval():
        return borrow(jax.numpy.zeros(max(size, 1), np.uint8, device=device))


def torch_dtype(dtype: DType) -> Any:
    """Return the type in which torch stores `dtype`."""
    return getattr(sys.modules["torch"], _TORCH_NAMES.get(dtype, dtype.name))


def to_device(strided: Strided, index: int) -> Strided:
    """Return `strided` on GPU `index`: itself if it is there, else a copy with the same strides."""
    device = Device("cuda", index)
    if strided.device == device:
        return strided
    source = to_host(strided)
    result = allocate(source.shape, source.strides, source.dtype, device, None)
    _copy("cuMemcpyHtoDAsync", result, source, on_gpu=result)
    return result


def to_host(strided: Strided) -> Strided:
    """Return `strided` on the CPU: itself if it is there, else a copy with the same strides."""
    if strided.device.kind == "cpu":
        return strided
    result = allocate(strided.shape, strided.strides, strided.dtype, CPU, None)
    _copy("cuMemcpyDtoHAsync", result, strided, on_gpu=strided)
    return result


def _copy(function: str, target: Strided, source: Strided, on_gpu: Strided) -> None:
    """Copy the whole span, gaps included, after the current stream's work; and wait for it."""
    lowest, end = source.span()
    if lowest == end:
        return
    offset, size = lowest * source.dtype.bytes, (end - lowest) * source.dtype.bytes
    stream = current_stream(on_gpu.device, (on_gpu.owner,))
    purpose = f"copy {size} bytes from {source.device} to {target.device}"
    gpu = driver.gpu(on_gpu.device.index)
    with gpu.current(), Fork(gpu, [on_gpu], stream):
        call(
            function,
            target.pointer + offset,
            source.pointer + offset,
            size,
            stream,
            purpose=purpose,
        )
        call("cuStreamSynchronize", stream, purpose=purpose)


def _transfer(strided: Strided, device: Device) -> Strided:
    return to_host(strided) if device == CPU else to_device(strided, device.index)


transfers["cuda"] = _transfer
