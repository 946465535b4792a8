"""Straight-line statements, each turned into a function of a warp and its running lanes."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np

from cute_py.errors import SimulationError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Agreement, Call, Check, Declare, Label, Let, Pin, Read, Statement, Write
from cute_py.sim.interpreter.counting import CountedExecution
from cute_py.sim.interpreter.model_lookup import model_of
from cute_py.sim.lanes import ALL, Mask, first, restrict
from cute_py.sim.limits.livelock import WorkMeter
from cute_py.sim.machine.execution import CallSite, Execution
from cute_py.sim.machine.expressions import ExprCompiler, Lifetime
from cute_py.sim.machine.hierarchy import Task, Warp
from cute_py.sim.machine.register_hazards import check_unclaimed
from cute_py.sim.machine.registers import garbage, gather, indexer, scatter
from cute_py.sim.profile import Counts
from cute_py.sim.summary import UNKNOWN_LINE, LaunchSummary

Step: TypeAlias = Callable[[Warp, Mask], Any]
"""If it may wait or lose lanes, it is a generator that returns the lanes which go on."""


@dataclass
class Context:
    """What is known at the statement being prepared."""

    summary: LaunchSummary
    meter: WorkMeter
    expressions: ExprCompiler = field(default_factory=ExprCompiler)
    iterations: int = 1
    """The count of the enclosing `ForEach`."""
    is_last: bool = False
    """Whether the kernel ends after this statement."""
    last_labels: set[Label] = field(default_factory=set)
    """The labels of the statements after which it ends."""
    in_open_loop: bool = False
    """Whether a loop round this statement might never end."""
    lines: dict[Step, SourceLine | None] = field(default_factory=dict)


@singledispatch
def prepare(statement: Statement, context: Context) -> Step | None:
    """Return the step that runs `statement`, or None if there is nothing to do."""
    problem = f"the simulator cannot run a {type(statement).__name__} statement"
    raise SimulationError(problem, "Lower the kernel first.", statement.line)


@prepare.register
def _pin(statement: Pin, context: Context) -> None:
    return None


@prepare.register
def _declare(statement: Declare, context: Context) -> Step:
    registers = statement.registers
    fresh = garbage(registers.dtype)
    if registers.size is not None:
        fresh = np.full((registers.size, WARP_SIZE), fresh)

    def declare(warp: Warp, mask: Mask) -> None:
        warp.registers[registers] = fresh.copy()

    return declare


@prepare.register
def _let(statement: Let, context: Context) -> Step | None:
    expressions, value = context.expressions, statement.value
    if value in expressions.in_scope or expressions.lifetime(value) is not Lifetime.STATEMENT:
        return None
    evaluate = expressions.evaluator(value)
    expressions.in_scope.add(value)
    return lambda warp, mask: evaluate(warp.values)


@prepare.register
def _read(statement: Read, context: Context) -> Step:
    result, registers = statement.result, statement.registers

    def read_variable(warp: Warp, mask: Mask) -> None:
        warp.values[result] = warp.registers[registers]

    if statement.index is None:
        return read_variable
    index = indexer(context.expressions, registers, statement.index, None, statement.line)

    def read_element(warp: Warp, mask: Mask) -> None:
        places = index(warp, mask)
        check_unclaimed(warp, registers, places, mask, statement.line)
        warp.values[result] = gather(warp.registers[registers], places)

    return read_element


@prepare.register
def _write(statement: Write, context: Context) -> Step:
    registers, evaluate = statement.registers, context.expressions.evaluator(statement.value)

    def write_variable(warp: Warp, mask: Mask) -> None:
        value = evaluate(warp.values)
        if value.ndim == 2:  # in a `ForEach` of one iteration
            value = np.broadcast_to(value[-1], WARP_SIZE)
        if mask is not ALL and mask is not warp.live:
            value = np.where(mask, value, warp.registers[registers])
        warp.registers[registers] = value

    if statement.index is None:
        return write_variable
    index = indexer(context.expressions, registers, statement.index, None, statement.line)

    def write_element(warp: Warp, mask: Mask) -> None:
        places = index(warp, mask)
        check_unclaimed(warp, registers, places, mask, statement.line)
        scatter(warp.registers[registers], places, evaluate(warp.values), mask)

    return write_element


@prepare.register
def _check(statement: Check, context: Context) -> Step | None:
    expressions = context.expressions
    is_constant = expressions.lifetime(statement.condition) is Lifetime.KERNEL
    if is_constant and expressions.constants[statement.condition].all():
        return None
    condition = expressions.evaluator(statement.condition)
    shown = [expressions.evaluator(value) for value in statement.values]
    shape = (context.iterations, WARP_SIZE)

    def check(warp: Warp, mask: Mask) -> None:
        failing = restrict(mask, ~condition(warp.values))
        if failing is not None:
            place = first(np.broadcast_to(failing, shape))
            values = [np.broadcast_to(value(warp.values), shape)[place].item() for value in shown]
            problem = statement.message.format(*values)
            raise warp.error(statement.line, place[-1], problem, kind=statement.error)

    return check


class _Meetings(dict[Any, tuple[list[Any], Counter[Any]]]):
    """For each key of a cluster's agreements, the values so far, and how often each block came."""


@prepare.register
def _agreement(statement: Agreement, context: Context) -> Step:
    evaluators = [context.expressions.evaluator(value) for value in statement.values]

    def agree(warp: Warp, mask: Mask) -> None:
        columns = [np.broadcast_to(value(warp.values), WARP_SIZE) for value in evaluators]
        meetings, block = warp.block.cluster.state(_Meetings), warp.block.index
        for lane in mask.nonzero()[0].tolist():
            values = tuple(column[lane].item() for column in columns)
            key, own = values[: statement.keys], values[statement.keys :]
            agreed, comings = meetings.setdefault(key, ([], Counter()))
            if comings[block] == len(agreed):
                agreed.append(own)
            elif (other := agreed[comings[block]]) != own:
                raise warp.error(statement.line, lane, statement.message.format(own, other))
            comings[block] += 1

    return agree


@prepare.register
def _call(statement: Call, context: Context) -> Step:
    model, options = model_of(statement, context.summary), dict(statement.instruction.options)
    counts = None
    if context.summary.options.profile:
        counts = context.summary.counts.setdefault(statement.line or UNKNOWN_LINE, Counts())
    execution = Execution if counts is None else CountedExecution
    site = CallSite(statement, context.expressions, context.iterations, counts)
    guard = None if statement.guard is None else context.expressions.evaluator(statement.guard)
    zeros = {result: result.dtype.numpy.type(0) for result in statement.results()}

    def call(warp: Warp, mask: Mask) -> Any:
        lanes = mask if guard is None else restrict(mask, guard(warp.values))
        if lanes is None:
            warp.values.update(zeros.items())
            return ()
        return model(execution(site, warp, lanes), **options)

    def call_and_wait(warp: Warp, mask: Mask) -> Task[Mask]:
        yield from call(warp, mask)
        return mask

    return call_and_wait if inspect.isgeneratorfunction(model) else call
