"""Calling kernels: signatures, launch plans, the dispatch cache, the driver and memory."""

from cute_py.runtime.arrays import (
    from_dlpack as from_dlpack,
    make_tensor as make_tensor,
    to_device as to_device,
    to_host as to_host,
)
from cute_py.runtime.compilation import (
    AbstractCall as AbstractCall,
    as_tuple as as_tuple,
    compile as compile,
    with_write_check as with_write_check,
)
from cute_py.runtime.functions import (
    DeferredCall as DeferredCall,
    JitFunction as JitFunction,
    jit as jit,
)
from cute_py.runtime.kernels import Launchable as Launchable, kernel as kernel
from cute_py.runtime.plan.host_api import (
    empty as empty,
    shares_memory as shares_memory,
    static as static,
)
from cute_py.runtime.plan.kernel_trace import (
    LaunchOptions as LaunchOptions,
    trace_launch as trace_launch,
)
from cute_py.runtime.plan.simulation import simulation as simulation
from cute_py.runtime.signature.parameters import (
    BoundArguments as BoundArguments,
    Constexpr as Constexpr,
)
from cute_py.runtime.targets import arch_of as arch_of, target_of as target_of
from cute_py.runtime.tuning.autotune import autotune as autotune
from cute_py.runtime.tuning.bench import bench as bench
