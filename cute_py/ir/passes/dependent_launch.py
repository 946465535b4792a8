"""Programmatic dependent launch: wait for the previous kernel before touching global memory."""

from cute_py.atoms import FOLLOW_PREVIOUS
from cute_py.hardware import Space
from cute_py.ir.passes.rewriting import Body, map_bodies
from cute_py.ir.statements import Block, Call, Group, If, Statement, calls_in, may_exit


def wait_for_previous(body: Body) -> Body:
    """Return `body` with the wait as late as it can be while all threads still come to it."""
    for position, statement in enumerate(body):
        if any(map(_may_touch_global, calls_in([statement]))) or may_exit([statement]):
            waiting: Body = [Call(FOLLOW_PREVIOUS, {}, line=statement.line), statement]
            if isinstance(statement, Group | Block) or _is_producer_branch(statement):
                waiting = [map_bodies(statement, wait_for_previous)]
            return [*body[:position], *waiting, *body[position + 1 :]]
    return [*body, Call(FOLLOW_PREVIOUS, {})]


def _is_producer_branch(statement: Statement) -> bool:
    """A producer's first TMA load is on the critical path, so it waits inside its own branch."""
    return isinstance(statement, If) and any(
        call.instruction.effects.completion == "mbarrier" and _may_touch_global(call)
        for call in calls_in([statement])
    )


def _may_touch_global(call: Call) -> bool:
    return any(effect.space is Space.GLOBAL for effect in call.memory_effects())
