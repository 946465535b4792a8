"""Which threads of a block can come to a statement, as far as their indices decide it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from cute_py.ir.expr import Const, Expr, Op, Special, subexpressions
from cute_py.ir.semantics import function_of
from cute_py.ir.statements import Call, If, Kernel, Statement


def threads_reaching(kernel: Kernel, targets: Collection[Statement]) -> int:
    """Return the most threads of a block that may run one of `targets`."""
    indices = np.unravel_index(np.arange(kernel.threads), kernel.block, order="F")
    specials = dict(zip(("tid.x", "tid.y", "tid.z"), indices, strict=True))
    known: dict[Expr, Any] = {}
    seen: set[Expr] = set()

    def evaluate(root: Any) -> Any:
        for expr in subexpressions(root, seen):
            if isinstance(expr, Const):
                known[expr] = expr.dtype.numpy.type(expr.value)
            elif isinstance(expr, Special) and expr.name in specials:
                known[expr] = specials[expr.name].astype(expr.dtype.numpy)
            elif isinstance(expr, Op) and all(arg in known for arg in expr.args):
                known[expr] = function_of(expr.name, expr.dtype)(*map(known.get, expr.args))
        return known.get(root)

    def reaching(body: list[Statement]) -> Any:
        found = np.zeros(kernel.threads, bool)
        for statement in body:
            found |= statement in targets
            if isinstance(statement, Call) and statement.instruction.forwards:
                if (
                    value := evaluate(statement.operands[statement.instruction.forwards])
                ) is not None:
                    known[statement.results()[0]] = value  # the index of a warp or a warpgroup
            elif isinstance(statement, If) and (test := evaluate(statement.condition)) is not None:
                found |= np.where(test, *map(reaching, statement.bodies))
            else:
                for nested in statement.bodies:
                    found |= reaching(nested)
        return found

    with np.errstate(all="ignore"):
        return int(reaching(kernel.body).sum())
