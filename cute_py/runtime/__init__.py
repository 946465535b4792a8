"""Calling kernels: signatures, launch plans, the dispatch cache, the driver and memory."""

# mypy: implicit-reexport
from cute_py.runtime.arrays import from_dlpack, make_tensor, to_device, to_host
from cute_py.runtime.compilation import AbstractCall, as_tuple, compile, with_write_check
from cute_py.runtime.functions import DeferredCall, JitFunction, jit
from cute_py.runtime.kernels import Launchable, kernel
from cute_py.runtime.plan.host_api import empty, shares_memory, static
from cute_py.runtime.plan.kernel_trace import (
    KernelTracer,
    LaunchOptions,
    add_launch,
    three_extents,
    trace_kernel,
)
from cute_py.runtime.plan.simulation import simulation
from cute_py.runtime.profiling.recorder import timeline
from cute_py.runtime.profiling.spans import LaunchTimeline, WarpTimeline, is_wait
from cute_py.runtime.profiling.timeline import Timeline
from cute_py.runtime.signature.parameters import BoundArguments, Constexpr
from cute_py.runtime.targets import arch_of, target_of
from cute_py.runtime.tuning.autotune import autotune
from cute_py.runtime.tuning.bench import bench
