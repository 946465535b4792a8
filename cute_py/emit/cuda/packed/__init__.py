"""Instruction selection for narrow types: two elements at a time, with the bits of the scalar code.

Neither the C++ compiler nor the assembler finds these instructions by itself.
"""

from dataclasses import replace

from cute_py import ir
from cute_py.emit.cuda.packed.forwarding import Definitions, RegisterFacts
from cute_py.emit.cuda.packed.pairs import in_pairs
from cute_py.ir.passes import lower, map_bodies

_Body = list[ir.Statement]


def select_packed_instructions(kernel: ir.Kernel) -> ir.Kernel:
    """Return a lowered kernel in which the `ForEach` loops that gain by it work on pairs."""
    if not any(map(_converts, ir.walk(kernel.body))):
        return kernel
    names = dict(kernel.names)
    facts = RegisterFacts(kernel.body)
    paired: list[ir.ForEach] = []

    def rewritten(body: _Body) -> _Body:
        definitions = Definitions(facts)
        result: _Body = []
        for statement in body:
            if isinstance(statement, ir.Let | ir.OperandFence):  # `lower` places them again
                continue
            statement = map_bodies(statement, rewritten)
            definitions.forget_changed_by(statement)
            if isinstance(statement, ir.ForEach) and _is_elementwise(statement):
                loop = definitions.forward_into(statement)
                if _converts(loop) and (pairs := in_pairs(loop, kernel.arch, names)):
                    paired.append(pairs)
                    statement = pairs
            result.append(statement)
        return result

    body = rewritten(kernel.body)
    return lower(replace(kernel, body=body, names=names), checks=False) if paired else kernel


def _is_elementwise(loop: ir.ForEach) -> bool:
    return all(
        isinstance(x, ir.Read) or (isinstance(x, ir.Write) and x.index is not None)
        for x in loop.body
    )


def _converts(statement: ir.Statement) -> bool:
    """Return whether it is a loop with a cast to a float, as all narrow arithmetic has."""
    if not isinstance(statement, ir.ForEach):
        return False
    seen: set[ir.Expr] = set()
    roots = (root for x in statement.body for root in x.expressions())
    parts = (x for root in roots for x in ir.subexpressions(root, seen))
    return any(
        isinstance(x, ir.Op) and x.name.startswith("cast") and x.dtype.is_float for x in parts
    )
