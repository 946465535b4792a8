"""Refusing a launch that would pass the time limit, and detecting livelock in a loop.

Both count estimated seconds, not those of a clock, so that they judge alike on every machine. Only
the trial that confirms an estimate is timed.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cute_py import ir
from cute_py.errors import LaunchError
from cute_py.hardware import WARP_SIZE
from cute_py.sim.lanes import Mask, first_lane
from cute_py.sim.machine.hierarchy import Warp
from cute_py.sim.options import Options, Selection

# Seconds for one warp with checks on, within a factor of two on the examples and shipped GEMMs.
_STATEMENT_SECONDS = 4e-6
_INSTRUCTION_SECONDS = 7e-5

_TRIAL_SECONDS = 0.5
_MAX_ROLLBACK_BYTES = 256 << 20

_AUTO_STEP_LIMIT = 10_000_000  # one warp would take minutes over more iterations
_LIVELOCK_SECONDS = 2.0  # that may pass while no loop makes progress
_SAMPLE_SECONDS = 0.02
_MIN_SAMPLES = 8

LIFT_STEP_LIMIT = "If it is meant to be that long, use `with cute.simulation(step_limit=None):`."


def max_trip_count(options: Options) -> float:
    return _AUTO_STEP_LIMIT if options.step_limit == "auto" else options.step_limit or math.inf


def _seconds(body: list[ir.Statement], trip_count: Callable[[ir.For | ir.Loop], int]) -> float:
    """Return one warp's time on the longest path through `body`."""
    total = 0.0
    for statement in body:
        nested = max((_seconds(inner, trip_count) for inner in statement.bodies), default=0)
        if isinstance(statement, ir.For | ir.Loop):
            nested *= trip_count(statement)
        own = _INSTRUCTION_SECONDS if isinstance(statement, ir.Call) else _STATEMENT_SECONDS
        total += own + nested
    return total


def iteration_seconds(loop: ir.Labelled) -> float:
    """Return the time of one warp's iteration, without that of the loops inside it."""
    return _STATEMENT_SECONDS + _seconds(loop.body, lambda inner: 0)


def estimate_seconds(
    kernel: ir.Kernel, grid: tuple[int, ...], arguments: Sequence[Any], options: Options
) -> float:
    """Return the time if every warp loops as often as the first. Other loops count once."""
    given: dict[object, Any] = dict(zip(kernel.parameters, arguments, strict=True))
    extents = {f"nctaid.{axis}": extent for axis, extent in zip("xyz", grid, strict=True)}

    def in_first_thread(symbol: ir.Symbol) -> ir.Numbers | None:
        value = extents.get(symbol.name, 0) if isinstance(symbol, ir.Special) else given.get(symbol)
        is_known = value is not None and symbol.dtype.is_integer
        return np.array(value, symbol.dtype.numpy) if is_known else None

    evaluate = ir.Evaluator(in_first_thread)

    def trip_count(loop: ir.For | ir.Loop) -> int:
        bounds = [int(x) for x in map(evaluate, loop.expressions()) if x is not None]
        if len(bounds) < 3 or bounds[2] <= 0:
            return 1
        start, stop, step = bounds
        count = max(-((start - stop) // step), 0)
        # A longer loop leaves early, or is reported at its line.
        return count if count <= max_trip_count(options) else 1

    blocks = Selection(options.blocks, grid, kernel.cluster or (1, 1, 1)).count
    return blocks * math.ceil(kernel.threads / WARP_SIZE) * _seconds(kernel.body, trip_count)


class TimeLimit:
    """A trial run of a launch whose estimate passes the limit, rolled back if its pace agrees.

    The estimate alone would refuse quick kernels: it charges every warp with a loop that only the
    last block's first thread may run.
    """

    def __init__(
        self, kernel: ir.Kernel, arguments: Sequence[Any], estimate: float, limit: float
    ) -> None:
        self._name = kernel.name
        self._estimate = estimate
        self._limit = limit
        pairs = zip(kernel.parameters, arguments, strict=True)
        outputs = [array.numpy() for parameter, array in pairs if parameter in kernel.written]
        if sum(array.nbytes for array in outputs) > _MAX_ROLLBACK_BYTES:
            raise self._refusal(estimate)
        self._saved: list[tuple[np.ndarray, np.ndarray]] | None = [
            (x, x.copy("K")) for x in outputs
        ]
        self._start = time.thread_time()

    def check(self, done: int, total: int) -> None:
        """End the trial if that is due, now that `done` of `total` blocks have ended."""
        spent = time.thread_time() - self._start
        if self._saved is None or done >= total or spent < min(_TRIAL_SECONDS, self._limit):
            return
        seconds = spent * total / done if done else self._estimate
        if seconds > self._limit:
            for array, before in self._saved:
                array[...] = before
            raise self._refusal(seconds)
        self._saved = None

    def _refusal(self, seconds: float) -> LaunchError:
        return LaunchError(
            f"the tensors are on the CPU, where simulating {self._name} "
            f"would take about {seconds:.{0 if seconds >= 10 else 2}f} s",
            "Move them to a GPU, check a few blocks with `cute.simulation(blocks=[0, -1])`, "
            "or ask for it: `with cute.simulation(time_limit=None):`.",
        )


@dataclass
class WorkMeter:
    """The estimated seconds that the loops of a launch have run for."""

    on_tick: Callable[[], None]
    now: float = 0.0
    last_progress: float = 0.0
    """That of a loop which lies in no unbounded one. Another warp may be spinning until it ends."""
    _next_tick: float = _SAMPLE_SECONDS

    def spend(self, seconds: float, is_progress: bool) -> None:
        self.now += seconds
        if is_progress:
            self.last_progress = self.now
        if self.now >= self._next_tick:
            self._next_tick = self.now + _SAMPLE_SECONDS
            self.on_tick()


def comparisons_in(loop: ir.Labelled) -> list[ir.Op]:
    """Return the comparisons that a loop makes, its checks of indices included."""
    seen: set[ir.Expr] = set()
    roots = (root for statement in ir.walk(loop.body) for root in statement.expressions())
    parts = (part for root in roots for part in ir.subexpressions(root, seen))
    return [part for part in parts if isinstance(part, ir.Op) and part.name in ir.COMPARISONS]


@dataclass
class LivelockDetector:
    """Watches one warp's run of an unbounded loop.

    No fixed count both stops an endless loop within seconds and lets `while i < n` run for minutes.
    So it looks for a ranking function: the distance between the two sides of a comparison, which
    must keep falling, fast enough to reach zero within the step limit.
    """

    loop: ir.Labelled
    comparisons: list[ir.Op]
    meter: WorkMeter
    is_outermost: bool
    iterations: int = 0
    _idle_samples: int = 0
    _closest: dict[ir.Op, tuple[float, int]] = field(default_factory=dict)
    """The least distance of each comparison, and the iteration that had it."""

    def __post_init__(self) -> None:
        self._last_sample = self._last_progress = self.meter.now

    def count_iteration(self, warp: Warp, mask: Mask) -> None:
        """Note that the lanes of `mask` go round again, and stop them if that has gone too far."""
        self.iterations += 1
        limit = warp.grid.options.step_limit
        if limit == "auto" and self._is_livelocked(warp, mask):
            detail = f"{self.iterations} iterations, and is not nearing its end"
            advice = (
                "Check its condition. It cannot wait for another cluster, as those run one at a "
                f"time. {LIFT_STEP_LIMIT}"
            )
        elif isinstance(limit, int) and self.iterations > limit:
            detail = f"{limit} iterations"
            advice = "Check its condition, or raise `step_limit`."
        else:
            return
        problem = f"this loop has not ended after {detail}"
        raise warp.id.error(self.loop.line, first_lane(mask), problem, advice)

    def _is_livelocked(self, warp: Warp, mask: Mask) -> bool:
        meter = self.meter
        if meter.now - self._last_sample < _SAMPLE_SECONDS:
            return False
        self._last_sample = meter.now
        self._idle_samples += 1
        converging = [x for x in self.comparisons if self._is_converging(x, warp, mask)]
        if converging:
            self._last_progress = meter.now
            self._idle_samples = 0
            meter.spend(0, self.is_outermost)
        idle = meter.now - max(self._last_progress, meter.last_progress)
        return idle > _LIVELOCK_SECONDS and self._idle_samples >= _MIN_SAMPLES

    def _is_converging(self, comparison: ir.Op, warp: Warp, mask: Mask) -> bool:
        try:
            a, b = (warp.values[side].astype(np.float64) for side in comparison.args)
        except KeyError:  # in a branch that this warp has not taken
            return False
        distance = float(np.where(mask, abs(a - b), 0).max())
        closest, then = self._closest.get(comparison, (math.inf, 0))
        if not distance < closest:
            return False
        self._closest[comparison] = distance, self.iterations
        rate = (closest - distance) / (self.iterations - then)
        return then > 0 and distance < rate * _AUTO_STEP_LIMIT
