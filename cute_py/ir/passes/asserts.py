"""Turn assertions into the instructions that stop a kernel on a GPU."""

from __future__ import annotations

from cute_py.atoms import TRAP, assert_fail
from cute_py.ir.passes.rewriting import Body, map_bodies
from cute_py.ir.simplify import TRUE, build
from cute_py.ir.statements import Assert, Call, Kernel, Statement, calls_in, walk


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
