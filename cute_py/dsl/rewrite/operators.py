"""Rewriting the expressions that a traced value cannot overload, such as `and` and `in`."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence

from cute_py.dsl.frames import SUPPORT
from cute_py.dsl.rewrite.liveness import Names
from cute_py.dsl.rewrite.templates import expression, replace_children

_OVERLOADED_BUILTINS = ("range", "min", "max", "all", "any", "bool", "int", "float")
_AS_CALLS: dict[type, str] = {
    ast.Eq: f"{SUPPORT}.equals($A, $B)",
    ast.NotEq: f"{SUPPORT}.differs($A, $B)",
    ast.In: f"{SUPPORT}.contains($A, $B)",
    ast.NotIn: f"{SUPPORT}.logical_not({SUPPORT}.contains($A, $B))",
    ast.Is: f"{SUPPORT}.identical($A, $B)",
    ast.IsNot: f"not {SUPPORT}.identical($A, $B)",
}


def _needs_own_scope(*nodes: ast.AST) -> bool:
    """Return whether an expression would change its meaning inside a lambda."""
    found = (x for node in nodes for x in ast.walk(node))
    return any(isinstance(x, ast.NamedExpr) or getattr(x, "id", "") == "super" for x in found)


def _comparison(left: ast.expr, operator: ast.cmpop, right: ast.expr, at: ast.expr) -> ast.expr:
    if type(operator) in _AS_CALLS:
        return expression(_AS_CALLS[type(operator)], at, A=left, B=right)
    return ast.copy_location(ast.Compare(left, [operator], [right]), at)


def check_reads(function: ast.FunctionDef, names: Names) -> None:
    """Make each read of `names`, in nested scopes too, go through `support.read`."""
    if not names:
        return

    def checked(node: object) -> Sequence[object]:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
            return [expression(f"{SUPPORT}.read($A, {node.id!r})", node, A=node)]
        if isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) in names:
            name = ast.unparse(node.target)
            value = expression(f"{SUPPORT}.read({name}, {name!r})", node)
            return [ast.copy_location(ast.Assign([copy.copy(node.target)], value), node), node]
        return [node]

    nodes = [x for statement in function.body for x in ast.walk(statement)]
    patterns = {x for node in nodes if isinstance(node, ast.pattern) for x in ast.walk(node)}
    for parent in (x for x in nodes if x not in patterns):
        replace_children(parent, parent._fields, checked)
    replace_children(function, ["body"], checked)


class OperatorRewriter(ast.NodeTransformer):
    """Turns short-circuit operators, comparisons and some built-ins into calls."""

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrite a condition. Only the truth of its operands matters, so types may differ."""
        if isinstance(node, ast.BoolOp):
            node.values = [expression(f"{SUPPORT}.truth($A)", x, A=x) for x in node.values]
        result: ast.expr = self.visit(node)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        lazy = not _needs_own_scope(*node.values[1:])
        self.generic_visit(node)
        if not lazy:
            return node
        function = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        result = node.values[-1]
        for first in reversed(node.values[:-1]):
            result = expression(f"{SUPPORT}.{function}($A, lambda: $B)", node, A=first, B=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            return expression(f"{SUPPORT}.logical_not($A)", node, A=node.operand)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        lazy = not _needs_own_scope(node.body, node.orelse)
        self.generic_visit(node)
        if not lazy:
            return node
        template = f"{SUPPORT}.choose($TEST, lambda: $A, lambda: $B)"
        return expression(template, node, TEST=node.test, A=node.body, B=node.orelse)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        lazy = not _needs_own_scope(*node.comparators)
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _comparison(node.left, node.ops[0], node.comparators[0], node)
        if not lazy:
            return node
        left = expression("a", node)
        right = expression("b", node)
        holes = {f"X{i}": operand for i, operand in enumerate(node.comparators)}
        holes |= {f"T{i}": _comparison(left, x, right, node) for i, x in enumerate(node.ops)}
        links = ", ".join(f"(lambda a, b: $T{i}, lambda: $X{i})" for i in range(len(node.ops)))
        return expression(f"{SUPPORT}.compare($LEFT, {links})", node, LEFT=node.left, **holes)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = expression(f"{SUPPORT}.comprehended($A)", node.iter, A=node.iter)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in _OVERLOADED_BUILTINS:
            node.func = expression(f"{SUPPORT}.builtin($F)", node, F=node.func)
        return node
