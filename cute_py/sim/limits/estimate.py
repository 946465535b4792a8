"""Roughly how long a simulation will take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cute_py.hardware import WARP_SIZE
from cute_py.ir import (
    Call,
    Evaluator,
    For,
    Kernel,
    Labelled,
    Loop,
    Numbers,
    Special,
    Statement,
    Symbol,
)
from cute_py.sim.limits.livelock import longest_loop
from cute_py.sim.options import Options
from cute_py.sim.selection import Selection

# Seconds for one warp with checks on, within a factor of two on the examples and shipped GEMMs.
_STATEMENT, _ITERATION, _INSTRUCTION = 4e-6, 4e-6, 7e-5


def iteration_seconds(loop: Labelled) -> float:
    """Return the time of one warp's iteration, without that of the loops inside it."""

    def cost(statement: Statement) -> float:
        bodies = [] if isinstance(statement, For | Loop) else statement.bodies
        return _own_seconds(statement) + max((sum(map(cost, body)) for body in bodies), default=0)

    return _ITERATION + sum(map(cost, loop.body))


def _own_seconds(statement: Statement) -> float:
    return _INSTRUCTION if isinstance(statement, Call) else _STATEMENT


def estimate_seconds(
    kernel: Kernel, grid: tuple[int, ...], arguments: Sequence[Any], options: Options
) -> float:
    """Return the time if every warp loops as often as the first. Other loops count once."""
    given: dict[object, Any] = dict(zip(kernel.parameters, arguments, strict=True))
    extents = {f"nctaid.{axis}": extent for axis, extent in zip("xyz", grid, strict=True)}

    def in_first_thread(symbol: Symbol) -> Numbers | None:
        if isinstance(symbol, Special):
            return symbol.dtype.numpy.type(extents.get(symbol.name, 0))
        is_known = symbol in given and symbol.dtype.is_integer
        return symbol.dtype.numpy.type(given[symbol]) if is_known else None

    evaluate = Evaluator(in_first_thread)

    def iterations(loop: For) -> int:
        start, stop, step = map(evaluate, loop.expressions())
        if start is None or stop is None or step is None or step.item() <= 0:
            return 1
        count = max(-((start.item() - stop.item()) // step.item()), 0)
        # A longer loop leaves early, or is reported at its line.
        return count if count <= longest_loop(options) else 1

    def cost(statement: Statement) -> float:
        longest = max((sum(map(cost, body)) for body in statement.bodies), default=0)
        if isinstance(statement, For):
            longest *= iterations(statement)
        return _own_seconds(statement) + longest

    blocks = Selection(options.blocks, grid, kernel.cluster or (1, 1, 1)).count
    return blocks * math.ceil(kernel.threads / WARP_SIZE) * sum(map(cost, kernel.body))
