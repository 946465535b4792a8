"""Fast paths for the accesses that an edge would make slow, although few elements lie near it.

If an edge may be no multiple of a vector, only a thread with a vector that it cuts takes single
elements. Where elements come singly anyway, a tile that reaches no edge goes without masks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import cute_py as cute
from cute_py import ir
from cute_py.hardware import REGISTER_BITS
from cute_py.tile.ir.access import Access, holds_throughout
from cute_py.tile.ir.values import all_of, conjuncts, varying_axes
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.lower import registers
from cute_py.tile.lower.accesses import Operands
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.elements import Elements

_FEWEST_MASKS = 16  # of a thread, to be worth a second copy of the access


def with_fast_path(
    context: Context,
    access: Access,
    layout: BitLayout,
    operands: Operands,
    record: Callable[[Access, Operands], cute.Tensor | None],
) -> cute.Tensor | None:
    """Have `record` make the access, and return the registers that it gives, if any."""
    ordered = layout.sorted_for(access.axis)
    found = _by_vectors(context, access, ordered, operands) or _unmasked(access, ordered)
    if not found:
        return record(access, operands)
    fast, test = found
    held = operands(ordered)  # before the branch, since a conversion needs all threads
    result = cute.make_rmem_tensor(layout.count, access.engine.dtype)
    branch = ir.If(test, [], [])
    context.trace.record(branch)
    noted = len(context.program.choices)
    paths = [(branch.then, fast), (branch.otherwise, access)]
    for body, own in sorted(paths, key=lambda path: path[1].vector):
        del context.program.choices[noted:]  # which tell of the wider path, or of the masked one
        with context.scope(body):
            if (values := record(own, lambda _: held)) is not None:
                registers.assign(result, values)
    return None if values is None else result


def _by_vectors(
    context: Context, access: Access, layout: BitLayout, operands: Operands
) -> tuple[Access, ir.Expr] | None:
    interior, cuts = access.interior
    width = layout.vector(access.axis, interior.vector)
    if width <= access.vector or width * access.engine.dtype.bits < REGISTER_BITS:
        return None
    elements = Elements(context, layout, cuts, operands(layout))
    vectors = map(elements.at, range(0, layout.count, width))
    return interior, all_of(ir.build("invert", own.expr(cut)) for own in vectors for cut in cuts)


def _unmasked(access: Access, layout: BitLayout) -> tuple[Access, ir.Expr] | None:
    if layout.vector(access.axis, access.vector) > 1 or layout.count < _FEWEST_MASKS:
        return None
    tests = {x: holds_throughout(x, layout.reach) for x in conjuncts(access.mask)}
    edges = {x: test for x, test in tests.items() if test not in (None, ir.FALSE)}
    if not varying_axes(*edges):
        return None
    mask = all_of(x for x in tests if x not in edges)
    return replace(access, mask=mask), all_of(filter(None, edges.values()))
