"""Other libraries' arrays: borrowing them, allocating beside them, and copying to and from GPUs."""

from __future__ import annotations

import functools

import numpy as np

from cute_py.errors import LaunchError
from cute_py.layout import ComposedLayout, IntTuple, Layout
from cute_py.runtime import driver, stream_order
from cute_py.runtime.stream_order import common_stream, current_stream, source_of
from cute_py.tensor import (
    CPU,
    Device,
    DType,
    Strided,
    Tensor,
    as_strided,
    dlpack,
    from_strided,
    interop,
    relaid,
    span,
)


class _CudaDevice(dlpack.GpuDevice):
    """The device of every GPU array from `borrow` or `allocate`. Exports reach the driver by it."""

    __slots__ = ()

    def hand_over(self, array: Strided, stream: int) -> object:
        return stream_order.hand_over(array, stream)

    def transfer(self, array: Strided, device: Device) -> Strided:
        return copy_to_host(array) if device == CPU else copy_to_device(array, self.index)


_cuda_device = functools.lru_cache(typed=True)(functools.partial(_CudaDevice, "cuda"))


def borrow(array: object) -> Strided:
    """Return where an array lies, with its pending work ordered before the current stream."""
    strided = dlpack.describe(array, common_stream)
    if strided.device.kind == "cuda":
        device = strided.device = _cuda_device(strided.device.index)
        if type(strided.owner) is dlpack.Lease:
            # The lender does not know our stream, and would reuse the memory under a kernel.
            strided.owner.postpone = stream_order.HandBack(device, common_stream(device))
    return strided


def allocate(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    device: Device,
    like_owner: object,
) -> Strided:
    """Return uninitialised memory, from the library behind `like_owner` if that has an allocator.

    Such a library keeps memory that others cannot have, and knows when its work is done with it.
    """
    if len(shape) != len(strides) or (shape and min(shape) < 0):
        raise LaunchError(f"cannot allocate a tensor of shape {shape} with strides {strides}")
    like = source_of(like_owner)
    adapter = interop.adapter_of(like)
    device = CPU if device.kind == "cpu" else _cuda_device(device.index)
    array = adapter.empty(shape, strides, dtype, device, like)
    if device is CPU:
        return array or interop.empty_on_host(shape, strides, dtype)
    if array:
        if not adapter.has_graph_pools:
            _keep_for_graph(array, adapter.current_stream(device) or 0)
        return array
    lowest, end = span(shape, strides)
    size = dtype.bytes_of(end - lowest)
    owner: object
    if (lender := adapter.lend_bytes(size, like)) is not None:
        lent = borrow(lender)
        owner = lent.owner
        start = lent.pointer
    else:
        owner = driver.DeviceMemory(driver.gpu(device.index), size, common_stream(device))
        start = owner.pointer
    return Strided(start + dtype.bytes_of(-lowest), dtype, shape, strides, device, owner, False)


def _keep_for_graph(array: Strided, stream: int) -> None:
    """Stop a library's pool from giving captured memory out again between replays."""
    gpu = driver.gpu(array.device.index)
    if gpu.is_capturing(stream):
        with gpu.current():
            gpu.graphs.keep(stream, [array.owner])


def copy_to_device(strided: Strided, index: int) -> Strided:
    """Return `strided` on GPU `index`: itself if it is there, else a copy with the same strides."""
    device = Device("cuda", index)
    if strided.device == device:
        return strided
    source = copy_to_host(strided)
    result = allocate(source.shape, source.strides, source.dtype, device, None)
    _copy("cuMemcpyHtoDAsync", result, source, on_gpu=result)
    return result


def copy_to_host(strided: Strided) -> Strided:
    """Return `strided` on the CPU: itself if it is there, else a copy with the same strides."""
    if strided.device.kind == "cpu":
        return strided
    result = interop.empty_on_host(strided.shape, strided.strides, strided.dtype)
    _copy("cuMemcpyDtoHAsync", result, strided, on_gpu=strided)
    return result


def _copy(function: str, target: Strided, source: Strided, on_gpu: Strided) -> None:
    """Copy the whole span, gaps included, after the current stream's work; and wait for it."""
    addresses = stream_order.byte_range(source)
    if not addresses:
        return
    destination = stream_order.byte_range(target).start
    stream = current_stream(on_gpu.device, (on_gpu.owner,))
    purpose = f"copy {len(addresses)} bytes from {source.device} to {target.device}"
    gpu = driver.gpu(on_gpu.device.index)
    with gpu.current(), stream_order.Fork(gpu, [on_gpu], stream):
        driver.call(function, destination, addresses.start, len(addresses), stream, purpose=purpose)
        driver.call("cuStreamSynchronize", stream, purpose=purpose)


def from_dlpack(array: object) -> Tensor:
    """Return a tensor that shares the memory of an array of any library, or of a DLPack capsule.

    Kernels take its extents and strides at run time. It keeps the memory alive.

    >>> array = np.zeros((2, 3), np.int32)
    >>> from_dlpack(array)[1, 2] = 7
    >>> array.tolist()
    [[0, 0, 0], [0, 0, 7]]
    """
    return array if isinstance(array, Tensor) else from_strided(borrow(array))


def make_tensor(array: object, layout: Layout | ComposedLayout | IntTuple) -> Tensor:
    """Return a view of a dense array's memory through `layout`, which kernels take as static.

    >>> make_tensor(np.arange(8), Layout((2, 4), (4, 1))).numpy()
    array([[0, 1, 2, 3],
           [4, 5, 6, 7]])
    """
    is_sequence = isinstance(array, list | tuple | range)
    return relaid(from_dlpack(np.array(array) if is_sequence else array), layout)


def to_device(array: object, index: int = 0) -> Tensor:
    """Return an array or tensor on GPU `index`, copied there unless it is there already.

    >>> x = np.arange(3.0)
    >>> x = to_device(x)  # doctest: +SKIP
    >>> to_host(x).numpy()
    array([0., 1., 2.])
    """
    return from_strided(copy_to_device(as_strided(from_dlpack(array)), index))


def to_host(array: object) -> Tensor:
    """Return an array or tensor on the CPU, copied there once the current stream's work is done.

    See `to_device` for an example.
    """
    return from_strided(copy_to_host(as_strided(from_dlpack(array))))


def like_given(array: Strided, given: object) -> object:
    """Return memory yet to be written as the kind of array that `given` is, or else as a tensor."""
    return array.owner if isinstance(given, type(array.owner)) else from_strided(array)


def as_result(array: Strided, given: object) -> object:
    """Like `like_given`, once all writers are launched, so that an immutable array will do too."""
    result = like_given(array, given)
    if not isinstance(result, Tensor):
        return result
    return interop.adapter_of(given).adopt(result, array, given)
