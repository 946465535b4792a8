"""The steps of the statements that do not branch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import TypeVar

import numpy as np

from cute_py import ir
from cute_py.errors import SimulationError
from cute_py.hardware import WARP_SIZE
from cute_py.sim.interpreter.cohort import Cohort, Step
from cute_py.sim.machine.choices import for_each_choice
from cute_py.sim.machine.execution import CallSite, Execution
from cute_py.sim.machine.expressions import ExprCompiler, Lifetime
from cute_py.sim.machine.hierarchy import Wave
from cute_py.sim.machine.registers import RegisterOperand, WgmmaHazards, poison
from cute_py.sim.usage import KernelUsage

T = TypeVar("T")


@dataclass
class Context:
    """What is known at the statement being compiled."""

    usage: KernelUsage
    compiler: ExprCompiler
    define: Callable[[Hashable], None]
    """Notes that a value begins its life here."""
    partly_written: list[ir.Registers]
    """The registers that may be read before they are written."""
    iterations: int = 1  # the count of the enclosing `ForEach`
    written: set[ir.Registers] | None = None
    """What that `ForEach` writes, if none of its values outlives it."""

    def element(self, statement: ir.Read | ir.Write) -> RegisterOperand:
        assert statement.index is not None
        fragment = ir.Fragment(statement.registers, statement.index, ())
        operand = RegisterOperand(self.compiler, fragment, self.iterations, statement.line)
        operand.is_wgmma_operand = operand.registers in self.usage.wgmma_operands
        return operand

    def site(self, call: ir.Call) -> CallSite:
        site = CallSite(call, self.compiler, self.iterations)
        for operand in site.fragments.values():
            operand.is_wgmma_operand = operand.registers in self.usage.wgmma_operands
        return site


@singledispatch
def step_of(statement: ir.Statement, context: Context) -> Step | None:
    """Return what runs `statement`, or None if there is nothing to do."""
    if isinstance(statement, ir.OperandFence):
        return None
    problem = f"the simulator cannot run a {type(statement).__name__} statement"
    raise SimulationError(problem, "Lower the kernel first.", statement.line)


@step_of.register
def _declare(statement: ir.Declare, context: Context) -> Step:
    registers = statement.registers
    fresh = poison(registers.dtype)
    is_poisoned = registers in context.partly_written
    is_wgmma_operand = registers in context.usage.wgmma_operands
    context.define(registers)

    def declare_variable(cohort: Cohort) -> None:
        cohort.values[registers] = fresh

    def declare_array(cohort: Cohort) -> None:
        wave, lanes = cohort.wave, cohort.lanes
        if (storage := wave.registers.get(registers)) is None:
            shape = (registers.size or 0, wave.warps.count, WARP_SIZE)
            wave.registers[registers] = storage = np.empty(shape, registers.dtype.numpy)
            if is_poisoned:
                storage.fill(fresh)
        elif is_poisoned:
            storage.reshape(len(storage), -1)[:, lanes.threads] = fresh
        if is_wgmma_operand and wave.clocks:
            wave.state(WgmmaHazards, wave).declare(registers, lanes.warps.bits)

    return declare_variable if registers.size is None else declare_array


@step_of.register
def _let(statement: ir.Let, context: Context) -> Step | None:
    compiler = context.compiler
    value = statement.value
    if value in compiler.in_scope or compiler.lifetime(value) is not Lifetime.STATEMENT:
        return None
    evaluate = compiler.evaluator(value)
    compiler.in_scope.add(value)
    context.define(value)

    def let(cohort: Cohort) -> None:
        cohort.values[value] = evaluate(cohort.values)

    return let


@step_of.register
def _read(statement: ir.Read, context: Context) -> Step:
    result, registers = statement.result, statement.registers
    context.define(result)
    if statement.index is None:
        context.compiler.used.append(registers)

        def read_variable(cohort: Cohort) -> None:
            cohort.values[result] = cohort.values[registers]

        return read_variable
    operand = context.element(statement)
    is_stable = context.written is not None and registers not in context.written

    def read_element(cohort: Cohort) -> None:
        wave, lanes = cohort.wave, cohort.lanes
        elements = operand.use(wave, cohort.values, lanes)
        value = elements.read(wave.registers[registers], lanes)
        cohort.values[result] = value if is_stable else value.copy()

    return read_element


@step_of.register
def _write(statement: ir.Write, context: Context) -> Step:
    registers = statement.registers
    evaluate = context.compiler.evaluator(statement.value)
    if statement.index is None:

        def write_variable(cohort: Cohort) -> None:
            value = evaluate(cohort.values)
            cohort.values[registers] = value[-1] if value.ndim == 3 else value

        return write_variable
    operand = context.element(statement)

    def write_element(cohort: Cohort) -> None:
        wave, lanes = cohort.wave, cohort.lanes
        elements = operand.use(wave, cohort.values, lanes)
        elements.write(wave.registers[registers], lanes, evaluate(cohort.values))

    return write_element


@step_of.register
def _check(statement: ir.Check, context: Context) -> Step | None:
    compiler, iterations = context.compiler, context.iterations
    known = compiler.constant(statement.condition)
    if known is not None and known.all():
        return None
    condition = compiler.evaluator(statement.condition)
    shown = [compiler.evaluator(value) for value in statement.values]

    def check(cohort: Cohort) -> None:
        holds = condition(cohort.values)
        if (holds.ndim or not holds) and (
            failing := cohort.lanes.repeated(iterations).restrict(~holds)
        ):
            numbers = [failing.pick(value(cohort.values))[0].item() for value in shown]
            problem = statement.message.format(*numbers)
            thread = int(failing.threads[0])
            raise cohort.wave.error(statement.line, thread, problem, kind=statement.error)

    return check


class _Agreements:
    """By rendezvous: how often each block has come, and the values of each cluster's visits."""

    def __init__(self, wave: Wave) -> None:
        self.visits: Counter[object] = Counter()
        self.agreed: dict[object, list[object]] = {}


@step_of.register
def _agreement(statement: ir.Agreement, context: Context) -> Step:
    evaluators = [context.compiler.evaluator(value) for value in statement.values]

    def agree(cohort: Cohort) -> None:
        wave, lanes = cohort.wave, cohort.lanes
        state = wave.state(_Agreements, wave)
        columns = [lanes.pick(value(cohort.values)).tolist() for value in evaluators]
        for thread, *values in zip(lanes.threads.tolist(), *columns, strict=True):
            key, own = tuple(values[: statement.keys]), tuple(values[statement.keys :])
            block = thread // wave.grid.block_threads
            agreed = state.agreed.setdefault((block // wave.grid.cluster_blocks, key), [])
            visit = state.visits[block, key]
            if visit == len(agreed):
                agreed.append(own)
            elif agreed[visit] != own:
                raise wave.error(
                    statement.line, thread, statement.message.format(own, agreed[visit])
                )
            state.visits[block, key] += 1

    return agree


def call_step(
    statement: ir.Call, site: CallSite, function: Callable[..., T], context: Context
) -> Callable[[Cohort], T | None]:
    """Return what runs one half of an instruction's model, in the threads that pass its guard."""
    model = partial(function, **statement.instruction.options)
    run = for_each_choice(statement, model, context.compiler)
    guard = None if statement.guard is None else context.compiler.evaluator(statement.guard)
    zeros = {result: result.dtype.numpy.type(0) for result in statement.results()}
    iterations = context.iterations
    for result in zeros:
        context.define(result)

    def call(cohort: Cohort) -> T | None:
        lanes = cohort.lanes.repeated(iterations)
        running = lanes if guard is None else lanes.restrict(guard(cohort.values))
        if running is None:
            cohort.values.update(zeros.items())
            return None
        return run(Execution(site, cohort.wave, cohort.values, running))

    return call
