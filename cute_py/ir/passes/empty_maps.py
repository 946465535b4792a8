"""Keep TMA stores from writing to the stand-in for an empty tensor.

A tensor map has no extent of 0, so a launch maps a few spare bytes instead: zeros if the kernel
loads through the map, and otherwise bytes that nothing reads. Only a store through a map that is
also loaded from must therefore test whether its tensor is empty.
"""

from dataclasses import replace

from cute_py.atoms import tma
from cute_py.ir.expr import Expr
from cute_py.ir.passes.rewriting import Body, expand
from cute_py.ir.statements import Call, Statement, TensorMap, calls_in


def loaded_maps(body: Body) -> set[TensorMap]:
    """Return the tensor maps that `body` may load through."""
    loads = (x for x in calls_in(body) if x.instruction.effects.completion == "mbarrier")
    sources = (effect.buffer for call in loads for effect in call.memory_effects())
    return {source for source in sources if isinstance(source, TensorMap)}


def guard_empty_stores(body: Body) -> Body:
    """Return `body` with each store's `tma.HAS_ELEMENTS` as its guard, or else dropped."""
    if not any(tma.HAS_ELEMENTS in call.operands for call in calls_in(body)):
        return body
    loaded = loaded_maps(body)

    def guarded(statement: Statement) -> Body:
        if not isinstance(statement, Call) or tma.HAS_ELEMENTS not in statement.operands:
            return [statement]
        operands = dict(statement.operands)
        has_elements = operands.pop(tma.HAS_ELEMENTS)
        is_loaded = any(effect.buffer in loaded for effect in statement.memory_effects())
        if is_loaded and isinstance(has_elements, Expr):
            return [replace(statement, operands=operands, guard=has_elements)]
        return [replace(statement, operands=operands)]

    return expand(body, guarded)
