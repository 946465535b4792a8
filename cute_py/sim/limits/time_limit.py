"""Refuses a launch that would take too long, by its pace where that can be measured."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from cute_py.errors import LaunchError
from cute_py.ir import Kernel

TRIAL_SECONDS = 0.5
_MOST_SAVED_BYTES = 256 << 20


class TimeLimit:
    """The start of a launch, which is undone if it bears out an estimate above the limit.

    The estimate charges every warp with the longest path, so it can be far too high.
    """

    def __init__(
        self, kernel: Kernel, arguments: Sequence[Any], estimate: float, limit: float
    ) -> None:
        self._name, self._estimate, self._limit = kernel.name, estimate, limit
        pairs = zip(kernel.parameters, arguments, strict=True)
        outputs = [array.numpy() for parameter, array in pairs if parameter in kernel.written]
        if sum(array.nbytes for array in outputs) > _MOST_SAVED_BYTES:
            raise self._refusal(estimate)
        self._saved = [(array, array.copy("K")) for array in outputs]
        self._start, self._is_over = time.thread_time(), False

    def review(self, done: int, total: int) -> None:
        """Give the verdict if it is due, now that `done` of `total` blocks have ended."""
        if self._is_over or done >= total:
            return
        spent = time.thread_time() - self._start
        if spent < min(TRIAL_SECONDS, self._limit):
            return
        seconds = spent * total / done if done else self._estimate
        if seconds > self._limit:
            for array, before in self._saved:
                array[...] = before
            raise self._refusal(seconds)
        self._saved, self._is_over = [], True

    def _refusal(self, seconds: float) -> LaunchError:
        return LaunchError(
            f"the tensors are on the CPU, where simulating {self._name} "
            f"would take about {seconds:.{0 if seconds >= 10 else 2}f} s",
            "Move them to a GPU, check a few blocks with `cute.simulation(blocks=[0, -1])`, "
            "or ask for it: `with cute.simulation(time_limit=None):`.",
        )
