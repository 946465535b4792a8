"""The architecture that kernels are traced and simulated for."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar

from cute_py.dsl.trace import setting
from cute_py.hardware import as_arch

chosen_arch: ContextVar[str | None] = ContextVar("chosen_arch", default=None)


def target(arch: str) -> contextlib.AbstractContextManager[None]:
    """Within this block, trace for `arch` instead of the tensors' GPU, or sm_90a on the CPU."""
    return setting(chosen_arch, as_arch(arch))
