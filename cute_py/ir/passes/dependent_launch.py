"""Make a kernel safe to start early: each thread waits before it may touch global memory."""

from __future__ import annotations

from dataclasses import replace

from cute_py.atoms import FOLLOW_PREVIOUS
from cute_py.ir.operands import Address, GlobalBuffer, TensorMap
from cute_py.ir.passes.rewriting import Body
from cute_py.ir.statements import Block, Call, Exit, Group, If, Labelled, Statement, walk


def wait_for_previous(body: Body) -> Body:
    """Return `body` with the wait as late as it can be while all threads still come to it."""
    for position, statement in enumerate(body):
        if any(map(_may_touch_global, walk([statement]))) or _may_leave(statement):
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
    calls = (x for x in walk([branch]) if isinstance(x, Call))
    return any(call.instruction.family.startswith("tma_load") for call in calls)


def _may_leave(statement: Statement) -> bool:
    inner = {x.label for x in walk([statement]) if isinstance(x, Labelled)}
    return any(isinstance(x, Exit) and x.label not in inner for x in walk([statement]))


def _may_touch_global(statement: Statement) -> bool:
    if not isinstance(statement, Call) or statement.instruction.family == "tma_prefetch_map":
        return False
    return statement.instruction.opaque or any(
        isinstance(operand, TensorMap)
        or (isinstance(operand, Address) and isinstance(operand.buffer, GlobalBuffer))
        for operand in statement.operands.values()
    )
