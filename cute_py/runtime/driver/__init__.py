"""A thin layer over the CUDA driver. Nothing is loaded until a GPU is asked for."""

from cute_py.runtime.driver.api import (
    SIMULATE as SIMULATE,
    bindings as bindings,
    call as call,
    check_compiler as check_compiler,
)
from cute_py.runtime.driver.device import (
    DEFAULT_STREAM_HANDLES as DEFAULT_STREAM_HANDLES,
    Gpu as Gpu,
    gpu as gpu,
    gpu_count as gpu_count,
    time_on_gpu as time_on_gpu,
)
from cute_py.runtime.driver.function import Triple as Triple, check_grid as check_grid
from cute_py.runtime.driver.memory import DeviceMemory as DeviceMemory
from cute_py.runtime.driver.tensor_map import encode_tensor_map as encode_tensor_map
