"""The architecture that kernels are traced and simulated for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from cute_py.hardware import as_arch

chosen_arch: ContextVar[str | None] = ContextVar("chosen_arch", default=None)


@contextlib.contextmanager
def target(arch: str) -> Iterator[None]:
    """Within this block, trace for `arch` instead of the tensors' GPU, or sm_90a on the CPU."""
    token = chosen_arch.set(as_arch(arch))
    try:
        yield
    finally:
        chosen_arch.reset(token)
