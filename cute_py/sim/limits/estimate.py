"""Roughly how long a simulation will take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cute_py.hardware import WARP_SIZE
from cute_py.ir import (
    Call,
    Const,
    Expr,
    For,
    Kernel,
    Labelled,
    Loop,
    Op,
    Parameter,
    Special,
    Statement,
    function_of,
    subexpressions,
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
    known: dict[Expr, Any] = {
        parameter: parameter.dtype.numpy.type(argument)
        for parameter, argument in zip(kernel.parameters, arguments, strict=True)
        if isinstance(parameter, Parameter) and parameter.dtype.is_integer
    }
    seen = set(known)

    def value(root: Expr) -> Any:
        for expr in subexpressions(root, seen):
            if isinstance(expr, Special):
                is_extent = expr.name.startswith("nctaid")
                known[expr] = expr.dtype.numpy.type(
                    grid["xyz".index(expr.name[-1])] if is_extent else 0
                )
            elif isinstance(expr, Const):
                known[expr] = expr.dtype.numpy.type(expr.value)
            elif isinstance(expr, Op) and all(arg in known for arg in expr.args):
                known[expr] = function_of(expr.name, expr.dtype)(*map(known.get, expr.args))
        return known.get(root)

    def cost(statement: Statement) -> float:
        longest = max((sum(map(cost, body)) for body in statement.bodies), default=0)
        if isinstance(statement, For):
            bounds = [value(expr) for expr in statement.expressions()]
            if None not in bounds and bounds[2] > 0:
                start, stop, step = map(int, bounds)
                count = max(-((start - stop) // step), 0)
                # A longer loop leaves early, or is reported at its line.
                longest *= count if count <= longest_loop(options) else 1
        return _own_seconds(statement) + longest

    blocks = Selection(options.blocks, grid, kernel.cluster or (1, 1, 1)).count
    with np.errstate(all="ignore"):
        return blocks * math.ceil(kernel.threads / WARP_SIZE) * sum(map(cost, kernel.body))
