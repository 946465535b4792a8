"""Calling kernels: signatures, plans, the driver and memory."""

from cute_py.runtime.arrays import (
    from_dlpack as from_dlpack,
    make_tensor as make_tensor,
    to_device as to_device,
    to_host as to_host,
)
from cute_py.runtime.autograd import (
    Refusal as Refusal,
    allow_new_history as allow_new_history,
    refuse_gradient as refuse_gradient,
    withhold_gradient as withhold_gradient,
)
from cute_py.runtime.codegen import FunctionGuard as FunctionGuard, Writer as Writer
from cute_py.runtime.compilation import compile as compile
from cute_py.runtime.dispatch.dispatch_cache import DispatchCache as DispatchCache
from cute_py.runtime.functions import (
    DeferredCall as DeferredCall,
    JitFunction as JitFunction,
    defer as defer,
    jit as jit,
)
from cute_py.runtime.kernels import kernel as kernel
from cute_py.runtime.memory import torch_dtype as torch_dtype
from cute_py.runtime.plan.aliasing import shares_memory as shares_memory
from cute_py.runtime.plan.allocation import empty as empty
from cute_py.runtime.plan.host_trace import HostTrace as HostTrace
from cute_py.runtime.plan.plan import Plan as Plan
from cute_py.runtime.plan.simulation import simulation as simulation
from cute_py.runtime.plan.static import static as static
from cute_py.runtime.plan.steps import Allocation as Allocation, Launch as Launch
from cute_py.runtime.plan.writes import flows_of as flows_of
from cute_py.runtime.signature.annotations import Constexpr as Constexpr
from cute_py.runtime.signature.arguments import (
    ALIGNMENT as ALIGNMENT,
    Arguments as Arguments,
    ScalarKey as ScalarKey,
)
from cute_py.runtime.targets import (
    arch_of as arch_of,
    target_of as target_of,
    target_on as target_on,
)
from cute_py.runtime.tuning.autotune import autotune as autotune
from cute_py.runtime.tuning.bench import bench as bench
