"""The interpreter, which turns each statement into a function of a warp and its running lanes.

The lanes of a warp diverge at branches and exits, and reconverge after them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, singledispatch
from typing import TypeAlias

import numpy as np

from cute_py import ir
from cute_py.errors import SimulationError, SourceLine
from cute_py.hardware import WARP_SIZE
from cute_py.sim import limits
from cute_py.sim.lanes import ALL, Mask, first, first_lane, restrict, union
from cute_py.sim.machine.execution import CallSite, Execution
from cute_py.sim.machine.expressions import ExprCompiler, Lifetime
from cute_py.sim.machine.hierarchy import Task, Warp
from cute_py.sim.machine.registers import RegisterOperand, poison
from cute_py.sim.summary import LaunchSummary
from cute_py.sim.unmodelled import model_of

_ITERATIONS_PER_YIELD = 64  # a loop may be spinning on what another warp has yet to write

CompiledBody: TypeAlias = Callable[[Warp, Mask], Task[Mask | None]]
"""Its task returns the lanes that go on."""
CompiledStatement: TypeAlias = Callable[[Warp, Mask], Task[Mask | None] | None]
"""It returns such a task only if it may wait or lose lanes."""


@dataclass
class Context:
    """What is known at the statement being compiled."""

    summary: LaunchSummary
    meter: limits.WorkMeter
    compiler: ExprCompiler = field(default_factory=ExprCompiler)
    iterations: int = 1  # the count of the enclosing `ForEach`
    is_last: bool = True  # whether the kernel ends after this statement
    last_labels: set[ir.Label] = field(default_factory=set)  # those after which it ends
    in_unbounded_loop: bool = False


def compile_body(statements: list[ir.Statement], context: Context) -> CompiledBody:
    steps = _compile_each(statements, context)
    is_last = context.is_last

    def body(warp: Warp, mask: Mask) -> Task[Mask | None]:
        for step, line in steps:
            warp.line = line or warp.line
            if (task := step(warp, mask)) is not None:
                remaining = yield from task
                if remaining is None:
                    return None
                mask = remaining
        if is_last:  # at once, since barriers do not wait for lanes that have exited
            warp.exit_lanes(mask)
            return None
        return mask

    return body


def _compile_each(
    statements: list[ir.Statement], context: Context
) -> list[tuple[CompiledStatement, SourceLine | None]]:
    outer_scope = context.compiler.in_scope
    context.compiler.in_scope = set(outer_scope)
    not_last = replace(context, is_last=False)
    steps = [_compile(statement, not_last) for statement in statements[:-1]]
    steps += [_compile(statement, context) for statement in statements[-1:]]
    context.compiler.in_scope = outer_scope
    return [(step, x.line) for step, x in zip(steps, statements, strict=True) if step]


@singledispatch
def _compile(statement: ir.Statement, context: Context) -> CompiledStatement | None:
    """Return what runs `statement`, or None if there is nothing to do."""
    if isinstance(statement, ir.OperandFence):
        return None
    problem = f"the simulator cannot run a {type(statement).__name__} statement"
    raise SimulationError(problem, "Lower the kernel first.", statement.line)


@_compile.register
def _declare(statement: ir.Declare, context: Context) -> CompiledStatement:
    registers = statement.registers
    fresh = poison(registers.dtype)
    if registers.size is not None:
        fresh = np.full((registers.size, WARP_SIZE), fresh)

    def declare(warp: Warp, mask: Mask) -> None:
        warp.registers[registers] = fresh.copy()

    return declare


@_compile.register
def _let(statement: ir.Let, context: Context) -> CompiledStatement | None:
    compiler = context.compiler
    value = statement.value
    if value in compiler.in_scope or compiler.lifetime(value) is not Lifetime.STATEMENT:
        return None
    evaluate = compiler.evaluator(value)
    compiler.in_scope.add(value)

    def let(warp: Warp, mask: Mask) -> None:
        evaluate(warp.values)

    return let


@_compile.register
def _read(statement: ir.Read, context: Context) -> CompiledStatement:
    def read_variable(warp: Warp, mask: Mask) -> None:
        warp.values[statement.result] = warp.registers[statement.registers]

    if statement.index is None:
        return read_variable
    fragment = ir.Fragment(statement.registers, statement.index, ())
    element = RegisterOperand(context.compiler, fragment, statement.line)

    def read_element(warp: Warp, mask: Mask) -> None:
        warp.values[statement.result] = element.view(warp, mask).read()

    return read_element


@_compile.register
def _write(statement: ir.Write, context: Context) -> CompiledStatement:
    registers = statement.registers
    evaluate = context.compiler.evaluator(statement.value)
    if statement.index is not None:
        fragment = ir.Fragment(registers, statement.index, ())
        element = RegisterOperand(context.compiler, fragment, statement.line)
        return lambda warp, mask: element.view(warp, mask).write(evaluate(warp.values))

    def write_variable(warp: Warp, mask: Mask) -> None:
        value = evaluate(warp.values)
        if value.ndim == 2:  # in a `ForEach` of one iteration
            value = np.broadcast_to(value[-1], WARP_SIZE)
        if mask is not ALL and mask is not warp.live:
            value = np.where(mask, value, warp.registers[registers])
        warp.registers[registers] = value

    return write_variable


@_compile.register
def _check(statement: ir.Check, context: Context) -> CompiledStatement | None:
    compiler = context.compiler
    is_constant = compiler.lifetime(statement.condition) is Lifetime.KERNEL
    if is_constant and compiler.constants[statement.condition].all():
        return None
    condition = compiler.evaluator(statement.condition)
    shown = [compiler.evaluator(value) for value in statement.values]
    shape = (context.iterations, WARP_SIZE)

    def check(warp: Warp, mask: Mask) -> None:
        failing = restrict(mask, ~condition(warp.values))
        if failing is not None:
            place = first(np.broadcast_to(failing, shape))
            values = [np.broadcast_to(value(warp.values), shape)[place].item() for value in shown]
            problem = statement.message.format(*values)
            raise warp.id.error(statement.line, place[-1], problem, kind=statement.error)

    return check


@_compile.register
def _agreement(statement: ir.Agreement, context: Context) -> CompiledStatement:
    evaluators = [context.compiler.evaluator(value) for value in statement.values]

    def agree(warp: Warp, mask: Mask) -> None:
        columns = [np.broadcast_to(value(warp.values), WARP_SIZE) for value in evaluators]
        visits: Counter[object] = warp.block.state(Counter, "agreements")
        for lane in mask.nonzero()[0].tolist():
            values = tuple(column[lane].item() for column in columns)
            key, own = values[: statement.keys], values[statement.keys :]
            agreed: list[object] = warp.block.cluster.state(list, ("agreement", key))
            if visits[key] == len(agreed):
                agreed.append(own)
            elif (other := agreed[visits[key]]) != own:
                raise warp.id.error(statement.line, lane, statement.message.format(own, other))
            visits[key] += 1

    return agree


@_compile.register
def _call(statement: ir.Call, context: Context) -> CompiledStatement:
    model = partial(model_of(statement, context.summary), **statement.instruction.options)
    site = CallSite(statement, context.compiler, context.iterations, context.summary)
    guard = None if statement.guard is None else context.compiler.evaluator(statement.guard)
    zeros = {result: result.dtype.numpy.type(0) for result in statement.results()}

    def call(warp: Warp, mask: Mask) -> Task[Mask] | None:
        lanes = mask if guard is None else restrict(mask, guard(warp.values))
        if lanes is None:
            warp.values.update(zeros.items())
            return None
        task = model(Execution(site, warp, lanes))
        return None if task is None else _keeping_lanes(task, mask)

    return call


def _keeping_lanes(task: Task[None], mask: Mask) -> Task[Mask]:
    yield from task
    return mask


@_compile.register
def _for_each(statement: ir.ForEach, context: Context) -> CompiledStatement | None:
    if statement.count == 0:
        return None
    context.compiler.vectorise(statement.index, statement.count)
    inside = replace(context, iterations=statement.count, is_last=False)
    steps = _compile_each(statement.body, inside)

    def for_each(warp: Warp, mask: Mask) -> None:
        for step, _ in steps:
            step(warp, mask)

    return for_each


@_compile.register
def _exit(statement: ir.Exit, context: Context) -> CompiledStatement:
    ends_kernel = statement.label in context.last_labels

    def leave(warp: Warp, mask: Mask) -> Task[None]:
        if ends_kernel:
            warp.exit_lanes(mask)
        else:
            warp.parked[statement.label] = union(warp.parked.get(statement.label), mask)
        yield from ()

    return leave


@_compile.register
def _if(statement: ir.If, context: Context) -> CompiledStatement:
    condition = context.compiler.evaluator(statement.condition)
    then = compile_body(statement.then, context)
    otherwise = compile_body(statement.otherwise, context)

    def branch(warp: Warp, mask: Mask) -> Task[Mask | None]:
        value = condition(warp.values)
        taken = restrict(mask, value)
        if taken is None:
            return (yield from otherwise(warp, mask))
        others = None if taken is mask else restrict(mask, ~value)
        if others is None:
            return (yield from then(warp, mask))
        if statement.otherwise:
            return union((yield from then(warp, taken)), (yield from otherwise(warp, others)))
        # Lanes with nothing to do go first: they may be exiting, which the others can observe.
        return union((yield from otherwise(warp, others)), (yield from then(warp, taken)))

    return branch


def _labelled_body(statement: ir.Labelled, context: Context, is_unbounded: bool) -> CompiledBody:
    if context.is_last:
        context.last_labels.add(statement.label)
    is_last = context.is_last and isinstance(statement, ir.Block)
    is_unbounded |= context.in_unbounded_loop
    inside = replace(context, is_last=is_last, in_unbounded_loop=is_unbounded)
    return compile_body(statement.body, inside)


@_compile.register
def _block(statement: ir.Block, context: Context) -> CompiledStatement:
    body = _labelled_body(statement, context, is_unbounded=False)

    def block(warp: Warp, mask: Mask) -> Task[Mask | None]:
        remaining = yield from body(warp, mask)
        return union(remaining, warp.parked.pop(statement.label, None))

    return block


@_compile.register
def _loop(statement: ir.Loop, context: Context) -> CompiledStatement:
    body = _labelled_body(statement, context, is_unbounded=True)
    seconds = limits.iteration_seconds(statement)
    comparisons = limits.comparisons_in(statement)
    is_outermost = not context.in_unbounded_loop

    def loop(warp: Warp, mask: Mask) -> Task[Mask | None]:
        detector = limits.LivelockDetector(statement, comparisons, context.meter, is_outermost)
        running = yield from body(warp, mask)
        while running is not None:
            context.meter.spend(seconds, is_progress=False)
            detector.count_iteration(warp, running)
            if detector.iterations % _ITERATIONS_PER_YIELD == 0:
                yield None
            running = yield from body(warp, running)
        return warp.parked.pop(statement.label, None)

    return loop


@_compile.register
def _for(statement: ir.For, context: Context) -> CompiledStatement:
    bounds = [context.compiler.evaluator(bound) for bound in statement.expressions()]
    may_leave = ir.may_exit(statement.body)
    body = _labelled_body(statement, context, is_unbounded=may_leave)
    seconds = limits.iteration_seconds(statement)
    comparisons = limits.comparisons_in(statement) if may_leave else []
    is_outermost = not context.in_unbounded_loop
    limit = limits.max_trip_count(context.summary.options)

    def is_unbounded(warp: Warp, mask: Mask, distance: np.ndarray, step: np.ndarray) -> bool:
        """Return whether only an exit can end the loop within the limit."""
        if (stuck := restrict(mask, step <= 0)) is not None:
            problem = "the step of this loop is zero, or has the wrong sign"
            raise warp.id.error(statement.line, first_lane(stuck), problem)
        too_long = restrict(mask, distance / step > limit)
        if too_long is not None and not may_leave:
            lane = first_lane(too_long)
            count = np.broadcast_to(np.ceil(distance / step), WARP_SIZE)[lane]
            problem = f"this loop has {count:.0f} iterations, and the limit is {limit}"
            advice = f"Check its bounds. {limits.LIFT_STEP_LIMIT}"
            raise warp.id.error(statement.line, lane, problem, advice)
        return too_long is not None

    def loop(warp: Warp, mask: Mask) -> Task[Mask | None]:
        # A wide counter cannot wrap round on its last step.
        counter, stop, step = (bound(warp.values).astype(np.int64) for bound in bounds)
        detector = None
        if is_unbounded(warp, mask, stop.astype(np.float64) - counter, step):
            detector = limits.LivelockDetector(statement, comparisons, context.meter, is_outermost)
        finished: Mask | None = None
        running: Mask | None = mask
        iterations = 0
        while running is not None:
            inside = restrict(running, counter < stop)
            if inside is not running:
                finished = union(finished, restrict(running, counter >= stop))
            warp.values[statement.index] = counter.astype(statement.index.dtype.numpy)
            running = None if inside is None else (yield from body(warp, inside))
            counter = counter + step
            iterations += 1
            context.meter.spend(seconds, is_progress=is_outermost and detector is None)
            if detector and running is not None:
                detector.count_iteration(warp, running)
            if may_leave and iterations % _ITERATIONS_PER_YIELD == 0:
                yield None
        return union(finished, warp.parked.pop(statement.label, None))

    return loop
