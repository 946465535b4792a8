"""Make a kernel safe to start early: each thread waits before it may touch global memory."""

from __future__ import annotations

from dataclasses import replace

from cute_py.atoms import FOLLOW_PREVIOUS
from cute_py.hardware import Space
from cute_py.ir.passes.rewriting import Body
from cute_py.ir.statements import (
    Block,
    Call,
    Group,
    If,
    calls_in,
    may_exit,
)


def wait_for_previous(body: Body) -> Body:
    """Return `body` with the wait as late as it can be while all threads still come to it."""
    for position, statement in enumerate(body):
        if any(map(_may_touch_global, calls_in([statement]))) or may_exit([statement]):
            before, after = body[:position], body[position + 1 :]
            if isinstance(statement, Group | Block):
                return [*before, replace(statement, body=wait_for_previous(statement.body)), *after]
            if isinstance(statement, If) and _has_producer(statement):
                then, otherwise = map(wait_for_previous, statement.bodies)
                return [*before, replace(statement, then=then, otherwise=otherwise), *after]
            return [*before, Call(FOLLOW_PREVIOUS, {}, line=statement.line), statement, *after]
    return [*body, Call(FOLLOW_PREVIOUS, {})]


def _has_producer(branch: If) -> bool:
    """All else waits for a producer's first load, so it should have its code fetched by then."""
    return any(
        call.instruction.effects.completion == "mbarrier" and _may_touch_global(call)
        for call in calls_in([branch])
    )


def _may_touch_global(call: Call) -> bool:
    return any(effect.space is Space.GLOBAL for effect in call.memory_effects())
