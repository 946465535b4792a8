"""A thin layer over the CUDA driver. Nothing is loaded until a GPU is asked for."""

from cute_py.runtime.driver.api import (
    SIMULATE as SIMULATE,
    call as call,
    check_compiler as check_compiler,
)
from cute_py.runtime.driver.device import DEFAULT_STREAM_HANDLES, Gpu, gpu, gpu_count
from cute_py.runtime.driver.events import time_on_gpu
from cute_py.runtime.driver.function import LoadedKernel
from cute_py.runtime.driver.memory import DeviceMemory
from cute_py.runtime.driver.tensor_map import encode_tensor_map

__all__ = [
    "DEFAULT_STREAM_HANDLES",
    "DeviceMemory",
    "Gpu",
    "LoadedKernel",
    "encode_tensor_map",
    "gpu",
    "gpu_count",
    "time_on_gpu",
]
