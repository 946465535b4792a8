"""The size of the simulated GPU, and how much of a grid it holds at once."""

import math

from cute_py.atoms import setmaxnreg
from cute_py.hardware import SM_REGISTERS, WARP_SIZE, sm_limits
from cute_py.ir import Kernel, calls_in
from cute_py.layout import round_up

SM_COUNT = 4
"""What persistent kernels are told: few, so that small problems give a block several tiles."""


def resident_clusters(kernel: Kernel, sm_count: int = SM_COUNT) -> int:
    """Return how many clusters are resident at once, or blocks if the kernel has no clusters.

    It is at least one, since a real GPU has enough SMs for any cluster.
    """
    return max(sm_count * _blocks_per_sm(kernel) // math.prod(kernel.cluster or ()), 1)


def _blocks_per_sm(kernel: Kernel) -> int:
    """Registers count only if the kernel fixes them. Otherwise only the assembler knows them."""
    sm = sm_limits(kernel.arch)
    threads = round_up(kernel.threads, WARP_SIZE)
    limits = [sm.blocks, sm.threads // threads]
    if shared_bytes := round_up(kernel.shared_bytes + sm.reserved_bytes, sm.shared_unit):
        limits.append(sm.shared_bytes // shared_bytes)
    if any(call.instruction.effects.resizes_registers for call in calls_in(kernel.body)):
        limits.append(SM_REGISTERS // (threads * setmaxnreg.registers_at_entry(kernel.sm_threads)))
    return min(limits)
