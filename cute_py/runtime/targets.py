"""What a dispatcher needs to know of the hardware that a call is for."""

import functools

from cute_py.dsl import active, settings
from cute_py.emit import nvrtc
from cute_py.errors import LaunchError, TraceError
from cute_py.hardware import DEFAULT_ARCH, OLDEST, Target
from cute_py.runtime import driver
from cute_py.runtime.arrays import from_dlpack
from cute_py.sim import SM_COUNT
from cute_py.tensor import Device


def target_of(tensor: object = None) -> Target:
    """Return what a call on `tensor` is traced for, minding `with cute.target(...)`.

    In a kernel or a host function it is the trace's target, and needs no `tensor`.

    >>> import numpy as np, cute_py as cute
    >>> with cute.target("sm_80"):
    ...     cute.target_of(np.zeros(1)).arch
    'sm_80'
    """
    if trace := active.get():
        return trace.target
    if tensor is None:
        raise TraceError(
            "this depends on the GPU, so it only works in a @cute.jit or @cute.kernel function",
            "Outside one, `cute.target_of(x)` gives the target of an array.",
        )
    return target_on(from_dlpack(tensor).device)


def target_on(device: Device | None) -> Target:
    """Return what a call on `device` is traced for."""
    if gpu := gpu_of(device):
        return Target(settings().arch or arch_of(gpu), gpu.sm_count, gpu.l2_bytes, gpu.bandwidth)
    arch = settings().arch or DEFAULT_ARCH
    return Target(arch, SM_COUNT) if device else Target(arch)


@functools.cache  # Dispatchers ask on every call.
def arch_of(gpu: driver.Gpu) -> str:
    """Return the architecture that kernels are compiled for, to run on `gpu`."""
    if not OLDEST.met_by(gpu.arch):
        raise LaunchError(
            f"kernels need {OLDEST}, but the {gpu.name} is an {gpu.arch}", driver.SIMULATE
        )
    return nvrtc.nearest_architecture(gpu.arch)


def gpu_of(device: Device | None) -> driver.Gpu | None:
    """Return the GPU that runs a call on `device`, or None for the simulator."""
    return driver.gpu(device.index) if device and device.kind == "cuda" else None
