"""The limit on how much code one kernel may unroll into."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from cute_py.errors import TraceError

MAX_STEPS = 75_000
"""Statements and operators in all: two seconds of tracing. A ready kernel has under 5,000."""
_SAMPLE = 10_000  # a loop that has taken fewer steps may still be about to `break`
_MARGIN = 2  # later iterations may do less, as in a triangular loop nest


class UnrollBudget:
    """Counts the steps that a trace has taken."""

    def __init__(self) -> None:
        self.steps = 0

    def spend(self) -> None:
        """Count a statement or an operator."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise _too_long()

    def forecast(self, start: int, done: int, items: Iterator[object]) -> None:
        """Refuse a loop that began at step `start`, if its `done` iterations predict too many."""
        spent = self.steps - start
        if spent > _SAMPLE and spent * operator.length_hint(items) > _MARGIN * MAX_STEPS * done:
            raise _too_long()


def _too_long() -> TraceError:
    return TraceError(
        f"this kernel unrolls into more than {MAX_STEPS:,} operations",
        "Loop with `for ... in cute.range(...)`, which stays a loop, or work on whole tensors.",
    )
