"""A stand-in for `cuda.bindings.driver`: its real types, with functions that work on the host."""

import contextlib
import ctypes
import functools
import gc
import math
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from cute_py.runtime import driver
from cute_py.runtime.driver import api

cuda = pytest.importorskip("cuda.bindings.driver")

OK = cuda.CUresult.CUDA_SUCCESS
CONTEXTS = (0x100, 0x200)


class FakeDriver:
    """Two GPUs whose memory is the host's. Like the real driver, it insists on a context."""

    def __init__(self):
        self.version = 13000
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": 9,
            "COMPUTE_CAPABILITY_MINOR": 0,
            "MULTIPROCESSOR_COUNT": 132,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448,
            "L2_CACHE_SIZE": 50 * 2**20,
            "MEMORY_CLOCK_RATE": 2_619_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
            "MEMORY_POOLS_SUPPORTED": 1,
        }
        self.calls = []
        self.foreground_calls = []
        self.launches = []
        self.allocations = {}
        self.parameter_sizes = ()
        """How many bytes of each parameter a launch records."""
        self.captured = {}
        """The streams that are being captured, each with whether it blocks the default one."""
        self.destructors = {}
        """Those of each graph's user objects. A stream records the graph of its own number."""
        self._thread = threading.local()

    def __getattr__(self, name):
        if not name.startswith("cu") or name.startswith("cuuint"):
            return getattr(cuda, name)
        getattr(cuda, name)  # It must exist in the real bindings.

        def function(*arguments):
            if not self.stack[-1]:
                return (cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
            self.calls.append((name, *arguments))
            if threading.current_thread().name != "cute_py":  # which frees memory in the background
                self.foreground_calls.append(name)
            behaviour = getattr(type(self), f"_{name}", None)
            return behaviour(self, *arguments) if behaviour else (OK,)

        return function

    def fail(self, name, status):
        setattr(self, name, lambda *arguments: (getattr(cuda.CUresult, status),))

    def arguments_of(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    @property
    def stack(self):
        """The calling thread's contexts, with the current one last; 0 is none."""
        return vars(self._thread).setdefault("stack", [0])

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGetCount(self):
        return OK, len(CONTEXTS)

    def cuDeviceGet(self, index):
        return OK, cuda.CUdevice(index)

    def cuDeviceGetName(self, length, device):
        return OK, b"Fake H100\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, cuda.CUcontext(CONTEXTS[int(device)])

    def cuCtxGetCurrent(self):
        return OK, cuda.CUcontext(self.stack[-1])

    def cuCtxSetCurrent(self, context):
        self.stack[-1] = int(context)
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.stack.append(int(context))
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, cuda.CUcontext(self.stack.pop())

    def _cuModuleLoadData(self, cubin):
        return OK, cuda.CUmodule(1)

    def _cuModuleGetFunction(self, module, name):
        return OK, cuda.CUfunction(2)

    def _cuFuncGetAttribute(self, attribute, function):
        return OK, 1024

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return OK, min(1024 // threads, 32)  # as if each thread had 64 registers

    def _cuOccupancyMaxActiveClusters(self, function, config):
        """Six GPCs of 22 SMs each."""
        threads = config.blockDimX * config.blockDimY * config.blockDimZ
        blocks = math.prod(_read_attributes(config)["cluster"])
        return OK, 6 * (22 * min(1024 // threads, 32) // blocks)

    def _cuLaunchKernelEx(self, config, function, parameters, extra):
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        attributes = _read_attributes(config)
        if min(grid) == 0 or max(grid[1:]) > 65535 or grid[0] >= 2**31:
            return (cuda.CUresult.CUDA_ERROR_INVALID_VALUE,)
        if grid[0] % attributes.get("cluster", [1])[0]:
            return (cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE,)
        addresses = list((ctypes.c_void_p * len(self.parameter_sizes)).from_address(parameters))
        launch = SimpleNamespace(
            context=self.stack[-1],
            grid=grid,
            block=(config.blockDimX, config.blockDimY, config.blockDimZ),
            shared_bytes=config.sharedMemBytes,
            stream=int(config.hStream),
            attributes=attributes,
            addresses=addresses,
            values=list(map(ctypes.string_at, addresses, self.parameter_sizes)),
        )
        self.launches.append(launch)
        return (OK,)

    def _cuTensorMapEncodeTiled(self, *arguments):
        tensor_map = cuda.CUtensorMap()
        ctypes.memset(tensor_map.getPtr(), 0xFF, 128)
        return OK, tensor_map

    _cuTensorMapEncodeIm2col = _cuTensorMapEncodeTiled

    def _cuStreamCreate(self, flags):
        return OK, cuda.CUstream(0x500)

    def _cuStreamIsCapturing(self, stream):
        if stream in (0, 1) and any(self.captured.values()):
            return cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, None
        return OK, cuda.CUstreamCaptureStatus(int(stream in self.captured))

    def _cuStreamGetCaptureInfo(self, stream):
        return OK, cuda.CUstreamCaptureStatus(int(stream in self.captured)), stream, stream, [], 0

    def _cuUserObjectCreate(self, pointer, destructor, count, flags):
        return OK, functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor), pointer)

    def _cuGraphRetainUserObject(self, graph, user_object, count, flags):
        self.destructors.setdefault(graph, []).append(user_object)
        return (OK,)

    def destroy_graph(self, graph):
        for destructor in self.destructors.pop(graph, ()):
            destructor()

    def _cuEventCreate(self, flags):
        return OK, cuda.CUevent(len(self.calls))

    def _cuEventElapsedTime(self, start, end):
        return OK, 8.0

    def _cuMemAllocAsync(self, size, stream):
        memory = ctypes.create_string_buffer(size + 256)
        pointer = ctypes.addressof(memory) + -ctypes.addressof(memory) % 256
        self.allocations[pointer] = memory
        return OK, cuda.CUdeviceptr(pointer)

    def _cuMemFreeAsync(self, pointer, stream):
        return self._cuMemFree(pointer)

    def _cuMemAlloc(self, size):
        return self._cuMemAllocAsync(size, 0)

    def _cuMemFree(self, pointer):
        is_known = self.allocations.pop(pointer, None) is not None
        return (OK if is_known else cuda.CUresult.CUDA_ERROR_INVALID_VALUE,)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)
        return (OK,)

    _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync = _cuMemcpyHtoDAsync


def _read_attributes(config):
    """Decode a launch's attributes with the bindings' own structures, to check our packing."""
    first = ctypes.c_uint64.from_address(config.getPtr() + 40).value
    found = {}
    for index in range(config.numAttrs):
        attribute = cuda.CUlaunchAttribute(first + 72 * index)
        if attribute.id.name == "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION":
            size = attribute.value.clusterDim
            found["cluster"] = size.x, size.y, size.z
        elif attribute.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION":
            found["overlap"] = attribute.value.programmaticStreamSerializationAllowed
        elif attribute.id.name == "CU_LAUNCH_ATTRIBUTE_COOPERATIVE":
            found["cooperative"] = attribute.value.cooperative
    return found


@contextlib.contextmanager
def installed(fake):
    """Put `fake` in place of the bindings; None makes it look as if they were not installed."""

    def switch_to(module):
        gc.collect(1)  # Memory must go back to the driver that it came from.
        sys.modules[cuda.__name__] = module
        for cached in (api.bindings, driver.gpu, driver.gpu_count):
            cached.cache_clear()

    switch_to(fake)
    try:
        # A real torch on a real GPU would otherwise lend its streams to the imaginary ones.
        torch = sys.modules.get("torch")
        hidden = torch and mock.patch.object(torch.cuda, "is_initialized", return_value=False)
        with hidden or contextlib.nullcontext():
            yield fake
    finally:
        switch_to(cuda)
