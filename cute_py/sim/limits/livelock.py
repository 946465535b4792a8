"""Tells a loop that will never end from one that is merely long.

A loop is taken to be getting somewhere while the two sides of one of its comparisons draw closer
than ever before, fast enough to meet. Work is counted in estimated seconds, not by a real clock,
so a verdict is the same on every machine.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cute_py.hardware import WARP_SIZE
from cute_py.ir import COMPARISONS, Expr, Labelled, Op, subexpressions, walk
from cute_py.sim.lanes import Mask, first
from cute_py.sim.machine.hierarchy import Warp
from cute_py.sim.options import Options

LONGEST_LOOP = 10_000_000
"""Iterations. One warp would take minutes over more, so they are taken for a mistake."""
PATIENCE = 2.0
"""The work that may pass while no loop gets anywhere."""
_INTERVAL = 0.02
_FEWEST_LOOKS = 8

ADVICE = "If it is meant to be that long, use `with cute.simulation(step_limit=None):`."


def longest_loop(options: Options) -> float:
    """Return the most iterations that a loop may be known to need."""
    limit = options.step_limit
    return LONGEST_LOOP if limit == "auto" else limit or math.inf


def comparisons_in(loop: Labelled) -> list[Expr]:
    """Return the comparisons that a loop makes, its checks of indices included."""
    seen: set[Expr] = set()
    roots = (root for statement in walk(loop.body) for root in statement.expressions())
    parts = (part for root in roots for part in subexpressions(root, seen))
    return [part for part in parts if isinstance(part, Op) and part.name in COMPARISONS]


class WorkMeter:
    """The work that the loops of a launch have done."""

    def __init__(self, on_tick: Callable[[], None]) -> None:
        self.now = 0.0
        self.last_advance = 0.0
        """When a loop got somewhere that lies in no loop which might be endless."""
        self._on_tick, self._next_tick = on_tick, _INTERVAL

    def spend(self, work: float, is_advance: bool) -> None:
        """Count one iteration."""
        self.now += work
        if is_advance:
            self.last_advance = self.now
        if self.now >= self._next_tick:
            self._next_tick = self.now + _INTERVAL
            self._on_tick()


class LivelockDetector:
    """One warp's way through a loop whose length is not known."""

    def __init__(
        self, loop: Labelled, comparisons: list[Expr], meter: WorkMeter, is_outermost: bool
    ) -> None:
        self._loop, self._comparisons = loop, comparisons
        self._meter, self._is_outermost = meter, is_outermost
        self._last_look = self._last_advance = meter.now
        self._iterations = self._idle_looks = 0
        self._closest: dict[Expr, tuple[float, int]] = {}
        """The least gap of each comparison, and the iteration that had it."""

    def count(self, warp: Warp, mask: Mask) -> None:
        """Note that the lanes of `mask` go round again, and stop them if that has gone too far."""
        self._iterations += 1
        limit, meter = warp.block.cluster.grid.options.step_limit, self._meter
        if limit != "auto":
            if limit is not None and self._iterations > limit:
                self._stop(warp, mask, limit, "", "Check its condition, or raise `step_limit`.")
        elif meter.now - self._last_look >= _INTERVAL:
            self._last_look = meter.now
            self._idle_looks += 1
            if sum(self._is_closing(x, warp, mask) for x in self._comparisons):
                self._last_advance, self._idle_looks = meter.now, 0
                meter.spend(0, self._is_outermost)
            idle = meter.now - max(self._last_advance, meter.last_advance)
            if idle > PATIENCE and self._idle_looks >= _FEWEST_LOOKS:
                advice = "Check its condition. It cannot wait for another cluster, as those run "
                advice += f"one at a time. {ADVICE}"
                self._stop(warp, mask, self._iterations, ", and is not nearing its end", advice)

    def _is_closing(self, comparison: Expr, warp: Warp, mask: Mask) -> bool:
        try:
            a, b = (warp.values[side].astype(np.float64) for side in comparison.args)
        except KeyError:  # in a branch that this warp has not taken
            return False
        gaps: Any = np.abs(a - b)
        gap = float(np.broadcast_to(gaps, (*gaps.shape[:-1], WARP_SIZE))[..., mask].max())
        closest, then = self._closest.get(comparison, (math.inf, 0))
        if not gap < closest:
            return False
        self._closest[comparison] = gap, self._iterations
        return then > 0 and gap * (self._iterations - then) < (closest - gap) * LONGEST_LOOP

    def _stop(self, warp: Warp, mask: Mask, iterations: int, detail: str, advice: str) -> None:
        problem = f"this loop has not ended after {iterations} iterations{detail}"
        raise warp.error(self._loop.line, first(mask)[-1], problem, advice)
