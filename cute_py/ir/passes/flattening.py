"""The first passes: dissolve the tracer's groups, and lower or drop the simulator's checks."""

from __future__ import annotations

import copy

from cute_py.atoms import TRAP, assert_fail
from cute_py.ir.expr import Const
from cute_py.ir.passes.rewriting import Body, map_bodies
from cute_py.ir.simplify import TRUE, build
from cute_py.ir.statements import Assert, Call, Check, Group, If, Kernel, Statement, calls_in, walk


def flatten(body: Body, *, checks: bool) -> Body:
    """Return a copy of `body` in which no statement occurs twice and none is a `Group`."""

    def rewrite(old: Body) -> Body:
        new: Body = []
        for statement in old:
            if isinstance(statement, Group):
                new += rewrite(statement.body)
            elif isinstance(statement, If) and isinstance(statement.condition, Const):
                new += rewrite(statement.then if statement.condition.value else statement.otherwise)
            elif statement.body_fields:
                new.append(map_bodies(statement, rewrite))
            elif checks or not _is_for_simulator(statement):
                new.append(copy.copy(statement))
        return new

    return rewrite(body)


def _is_for_simulator(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return not statement.instruction.ptx
    return isinstance(statement, Check)


def lower_asserts(kernel: Kernel) -> Body:
    """Return the kernel's body with a `Call` for each `Assert`."""
    if not any(isinstance(x, Assert) for x in walk(kernel.body)):
        return kernel.body
    # In a kernel with a function call, the assembler serialises wgmma and ignores `setmaxnreg`.
    effects = (call.instruction.effects for call in calls_in(kernel.body))
    may_call = not any(x.completion == "wgmma_group" or x.resizes_registers for x in effects)

    def lowered(statement: Statement) -> Statement:
        if not isinstance(statement, Assert):
            return map_bodies(statement, rewrite)
        file, number = statement.line or ("", 0)
        stop = assert_fail(statement.text, file, number, kernel.name) if may_call else TRAP
        fails = build("invert", statement.condition)
        return Call(stop, {}, None if fails is TRUE else fails, line=statement.line)

    def rewrite(body: Body) -> Body:
        return [lowered(statement) for statement in body]

    return rewrite(kernel.body)
