"""Control flow. The lanes of a warp part at branches and exits, and meet again after them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from cute_py.ir import Block, Exit, For, ForEach, If, Labelled, Loop, Statement, may_exit
from cute_py.sim.interpreter.statements import Context, Step, prepare
from cute_py.sim.lanes import Mask, first, restrict, union
from cute_py.sim.limits import livelock
from cute_py.sim.limits.estimate import iteration_seconds
from cute_py.sim.machine.hierarchy import Task, Warp

_ITERATIONS_PER_TURN = 64  # a loop may be spinning on what another warp has yet to write

Body: TypeAlias = Callable[[Warp, Mask], Task[Mask | None]]


def prepare_body(statements: list[Statement], context: Context) -> Body:
    """Return a generator function that runs `statements`, and returns the lanes that go on."""
    steps = [(step, inspect.isgeneratorfunction(step)) for step in _steps(statements, context)]
    is_last = context.is_last

    def body(warp: Warp, mask: Mask) -> Task[Mask | None]:
        for step, is_task in steps:
            if not is_task:
                step(warp, mask)
            elif (remaining := (yield from step(warp, mask))) is None:
                return None
            else:
                mask = remaining
        if is_last:  # at once, since barriers do not wait for lanes that have exited
            warp.retire(mask)
            return None
        return mask

    return body


def _steps(statements: list[Statement], context: Context) -> list[Step]:
    outer_scope = context.expressions.in_scope
    context.expressions.in_scope = set(outer_scope)
    not_last = replace(context, is_last=False)
    steps = [prepare(statement, not_last) for statement in statements[:-1]]
    steps += [prepare(statement, context) for statement in statements[-1:]]
    context.expressions.in_scope = outer_scope
    context.lines.update((step, x.line) for step, x in zip(steps, statements, strict=True) if step)
    return [step for step in steps if step is not None]


def _labelled_body(statement: Labelled, context: Context) -> Body:
    if context.is_last:
        context.last_labels.add(statement.label)
    runs_once = isinstance(statement, Block)
    return prepare_body(statement.body, context if runs_once else replace(context, is_last=False))


@prepare.register
def _for_each(statement: ForEach, context: Context) -> Step | None:
    if statement.count == 0:
        return None
    context.expressions.enumerate(statement.index, statement.count)
    steps = _steps(statement.body, replace(context, iterations=statement.count, is_last=False))

    def for_each(warp: Warp, mask: Mask) -> None:
        for step in steps:
            step(warp, mask)

    return for_each


@prepare.register
def _exit(statement: Exit, context: Context) -> Step:
    label, ends_kernel = statement.label, statement.label in context.last_labels

    def leave(warp: Warp, mask: Mask) -> Task[None]:
        if ends_kernel:
            warp.retire(mask)
        else:
            warp.parked[label] = union(warp.parked.get(label), mask)
        yield from ()

    return leave


@prepare.register
def _if(statement: If, context: Context) -> Step:
    condition = context.expressions.evaluator(statement.condition)
    then = prepare_body(statement.then, context)
    otherwise = prepare_body(statement.otherwise, context)
    # Lanes with nothing to do go first: they may be exiting, which the others can observe.
    then_goes_first = bool(statement.otherwise)

    def branch(warp: Warp, mask: Mask) -> Task[Mask | None]:
        value = condition(warp.values)
        taken = restrict(mask, value)
        if taken is None:
            return (yield from otherwise(warp, mask))
        others = None if taken is mask else restrict(mask, ~value)
        if others is None:
            return (yield from then(warp, mask))
        if then_goes_first:
            return union((yield from then(warp, taken)), (yield from otherwise(warp, others)))
        return union((yield from otherwise(warp, others)), (yield from then(warp, taken)))

    return branch


@prepare.register
def _block(statement: Block, context: Context) -> Step:
    body = _labelled_body(statement, context)

    def block(warp: Warp, mask: Mask) -> Task[Mask | None]:
        remaining = yield from body(warp, mask)
        return union(remaining, warp.parked.pop(statement.label, None))

    return block


def _opener(statement: Labelled, context: Context) -> Callable[[], livelock.LivelockDetector]:
    comparisons = livelock.comparisons_in(statement)
    meter = context.meter
    return lambda: livelock.LivelockDetector(
        statement, comparisons, meter, not context.in_open_loop
    )


@prepare.register
def _loop(statement: Loop, context: Context) -> Step:
    body = _labelled_body(statement, replace(context, in_open_loop=True))
    work, new_open_loop = iteration_seconds(statement), _opener(statement, context)

    def loop(warp: Warp, mask: Mask) -> Task[Mask | None]:
        open_loop, iterations = new_open_loop(), 0
        while (remaining := (yield from body(warp, mask))) is not None:
            mask, iterations = remaining, iterations + 1
            context.meter.spend(work, False)
            open_loop.count(warp, mask)
            if iterations % _ITERATIONS_PER_TURN == 0:
                yield None
        return warp.parked.pop(statement.label, None)

    return loop


@prepare.register
def _for(statement: For, context: Context) -> Step:
    bounds = [context.expressions.evaluator(bound) for bound in statement.expressions()]
    may_leave = may_exit(statement.body)
    body = _labelled_body(
        statement, replace(context, in_open_loop=context.in_open_loop or may_leave)
    )
    dtype = statement.index.dtype.numpy
    work, new_open_loop = iteration_seconds(statement), _opener(statement, context)
    longest = livelock.longest_loop(context.summary.options)

    def loop(warp: Warp, mask: Mask) -> Task[Mask | None]:
        # A wide counter cannot wrap round on its last step.
        counter, stop, step = (bound(warp.values).astype(np.int64) for bound in bounds)
        if (stuck := restrict(mask, step <= 0)) is not None:
            problem = "the step of this loop is zero, or has the wrong sign"
            raise warp.error(statement.line, first(stuck)[-1], problem)
        open_loop, length = None, (stop.astype(np.float64) - counter) / step
        if (too_long := restrict(mask, length > longest)) is not None:
            if not may_leave:
                lane = first(too_long)[-1]
                count = np.ceil(np.broadcast_to(length, too_long.shape)[lane])
                problem = f"this loop has {count:.0f} iterations, and the limit is {longest}"
                raise warp.error(
                    statement.line, lane, problem, f"Check its bounds. {livelock.ADVICE}"
                )
            open_loop = new_open_loop()
        finished: Mask | None = None
        running: Mask | None = mask
        iterations = 0
        while running is not None:
            goes_on: Any = counter < stop
            inside = restrict(running, goes_on)
            if inside is not running:
                finished = union(finished, restrict(running, ~goes_on))
            warp.values[statement.index] = counter.astype(dtype)
            running = None if inside is None else (yield from body(warp, inside))
            counter, iterations = counter + step, iterations + 1
            context.meter.spend(work, open_loop is None and not context.in_open_loop)
            if open_loop and running is not None:
                open_loop.count(warp, running)
            if may_leave and iterations % _ITERATIONS_PER_TURN == 0:
                yield None
        return union(finished, warp.parked.pop(statement.label, None))

    return loop
