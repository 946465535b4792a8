"""Compiling in parallel: while NVRTC works, the plans that later calls may want are traced.

That only uses time in which the call would wait anyway. Which plan a call gets never depends on
it, since such a plan has the same guards as any other.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Hashable

from cute_py.errors import CuteError
from cute_py.runtime import driver
from cute_py.runtime.compiled_kernel import compile_early
from cute_py.runtime.plan.plan import LaunchPlan
from cute_py.runtime.signature.arguments import Arguments

CORES = os.cpu_count() or 1
_CACHE_HIT_SECONDS = 0.02


class Lookahead:
    """The plans of one signature that no call has needed yet."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._gpu = gpu
        self._waiting: dict[LaunchPlan, list[threading.Thread]] = {}
        self._traced: set[Hashable] = set()

    def plan_for(self, arguments: Arguments, trace: Callable[..., LaunchPlan]) -> LaunchPlan:
        """Return a plan for a call, with its kernels compiled. `trace(*forced)` makes one."""
        # A first call does not look ahead: sizes that have not changed may never do so.
        is_first = not self._traced
        plan = next((x for x in list(self._waiting) if x.accepts(arguments)), None) or trace()
        threads = self._waiting.pop(plan, None) or self._compile(plan)
        if len(plan.choices) == 1:
            (choice,) = plan.choices
            self._traced.add(choice.key)
            for thread in threads:
                thread.join(_CACHE_HIT_SECONDS)
            # Even a first call lists them, in case that is slow and the function caches it.
            for key, value in choice.alternatives() if _count_alive(threads) else ():
                if is_first or not _count_alive(threads) or not self._has_free_core(threads):
                    break
                if key not in self._traced:
                    self._traced.add(key)
                    with contextlib.suppress(CuteError):  # A call that needs it will be told.
                        other = trace(value)
                        self._waiting[other] = self._compile(other)
        for thread in threads:
            thread.join()
        return plan

    def _compile(self, plan: LaunchPlan) -> list[threading.Thread]:
        """Start a thread for each kernel. NVRTC releases the GIL."""
        kernels = [launch.compiled(self._gpu) for launch in plan.launches]
        threads = [threading.Thread(target=compile_early, args=(x,)) for x in kernels]
        for kernel, thread in zip(kernels, threads, strict=True):
            _ = kernel.source  # This step holds the GIL, so it would gain nothing from the thread.
            thread.start()
        return threads

    def _has_free_core(self, own: list[threading.Thread]) -> bool:
        return _count_alive(sum(list(self._waiting.values()), own)) < CORES


def _count_alive(threads: list[threading.Thread]) -> int:
    return sum(x.is_alive() for x in threads)
