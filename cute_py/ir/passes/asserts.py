"""Turn assertions into the instructions that stop a kernel on a GPU."""

from __future__ import annotations

from cute_py.atoms import TRAP, assert_fail
from cute_py.ir.passes.rewriting import Body, map_bodies
from cute_py.ir.simplify import TRUE, build
from cute_py.ir.statements import Assert, Call, Kernel, Statement, walk

# In a kernel that holds a function call, the assembler serialises or ignores these.
_SPOILED_BY_CALLS = ("wgmma", "wgmma_sp", "set_max_registers")


def lower_asserts(kernel: Kernel) -> Body:
    """Return the kernel's body with a `Call` for each `Assert`."""
    statements = list(walk(kernel.body))
    if not any(isinstance(x, Assert) for x in statements):
        return kernel.body
    families = {x.instruction.family for x in statements if isinstance(x, Call)}
    may_call = families.isdisjoint(_SPOILED_BY_CALLS)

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
