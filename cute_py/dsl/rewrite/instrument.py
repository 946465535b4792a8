"""Making a function report what it reads and changes, by calls of `_cute_state`, its `Hooks`.

`mark` notes on the author's own syntax how each value is used. `instrument` adds the calls, after
any rewriting of control flow, which therefore sees the function as it was written.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from typing import Any

from cute_py.dsl.frames import HOOKS, SUPPORT
from cute_py.dsl.rewrite.liveness import assigned, own_nodes
from cute_py.dsl.rewrite.templates import statements

Use = tuple[Any, ...]
"""The name of a hook that a value passes through, and its further arguments."""
_OPERAND, _KEY, _TESTED, _UNPACKED = ("operand",), ("key",), ("tested",), ("unpacked",)
_MARK = "_cute_uses"
_ANNOTATIONS = ("annotation", "returns", "type_params")
_HOLDS_NO_STATE = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.JoinedStr)


def _nodes(function: ast.FunctionDef) -> list[ast.AST]:
    """Return the nodes of a body that run, parents first. It may nest too deeply for recursion."""
    found: list[ast.AST] = list(function.body)
    for node in found:
        for field, child in ast.iter_fields(node):
            if field not in _ANNOTATIONS and not isinstance(child, ast.pattern):
                children = child if isinstance(child, list) else [child]
                found += [x for x in children if isinstance(x, ast.AST)]
    return found


def mark(function: ast.FunctionDef) -> None:
    """Note on each of the function's expressions how its value is used."""
    nodes = _nodes(function)
    for node in nodes:
        if isinstance(node, ast.expr):
            setattr(node, _MARK, [])
    for node in nodes:
        for child, use in _uses(node):
            _add_use(child, use)


def _add_use(node: ast.expr | None, use: Use) -> None:
    # These give one of their parts, and are replaced when control flow is rewritten.
    if isinstance(node, ast.IfExp):
        _add_use(node.body, use)
        _add_use(node.orelse, use)
    elif isinstance(node, ast.BoolOp):
        for first in node.values[:-1] if use is not _TESTED else ():
            _add_use(first, _OPERAND)  # it is tested too, so nothing may stand in for it
        _add_use(node.values[-1], use)
    elif isinstance(node, ast.Slice):
        for bound in (node.lower, node.upper, node.step):
            _add_use(bound, use)
    elif isinstance(node, ast.Tuple) and use in (_OPERAND, _KEY):
        for element in node.elts:
            _add_use(element, use)
    elif isinstance(node, ast.Starred):
        _add_use(node.value, use)
    elif node is not None and not isinstance(node, _HOLDS_NO_STATE):
        getattr(node, _MARK).append(use)


def _uses(node: ast.AST) -> Iterator[tuple[ast.expr | None, Use]]:
    """Yield the children whose values `node` looks into, rather than just passes on."""
    operands: list[Any] = []
    match node:
        case ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
            yield test, _TESTED
        case ast.Assert(test, message):
            yield test, _TESTED
            operands = [message]
        case ast.match_case(_, guard):
            yield guard, _TESTED
        case ast.BoolOp(_, values):
            yield from ((value, _TESTED) for value in values[:-1])
        case ast.For(target, items) | ast.comprehension(target, items):
            yield from ((test, _TESTED) for test in getattr(node, "ifs", ()))
            yield items, _unpacking(target, "looped") or _UNPACKED
        case ast.Assign([target], value):
            if use := _unpacking(target, "unpacked"):
                yield value, use
        case ast.Assign(targets, value) if any(map(_pattern, targets)):
            operands = [value]
        case ast.Starred(value, ast.Load()) | ast.YieldFrom(value):
            yield value, _UNPACKED
        case ast.keyword(None, value):
            yield value, ("mapping",)
        case ast.Dict(keys, values):
            yield from ((v, ("mapping",)) for k, v in zip(keys, values, strict=True) if k is None)
            yield from ((key, _KEY) for key in keys)
        case ast.Compare(_, [ast.In() | ast.NotIn() | ast.Is() | ast.IsNot()]):
            pass
        case ast.Compare(left, _, others):
            operands = [left, *others]
        case ast.BinOp(left, _, right):
            operands = [left, right]
        case ast.UnaryOp(_, value) | ast.AugAssign(_, _, value):
            operands = [value]
        case ast.FormattedValue(value) | ast.withitem(value) | ast.Match(value):
            operands = [value]
        case ast.Subscript(_, key) | ast.SetComp(key) | ast.DictComp(key):
            yield key, _KEY
        case ast.Set(elements):
            yield from ((key, _KEY) for key in elements)
        case ast.FunctionDef(decorator_list=decorators):
            operands = decorators
        case ast.ClassDef(bases=bases, decorator_list=decorators):
            operands = [*bases, *decorators]
    yield from ((operand, _OPERAND) for operand in operands)


def _pattern(target: ast.expr) -> Any:
    """Return the `Pattern` of a target that takes a value apart, or else None."""
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(_pattern, target.elts)) or (None,)
    return None


def _unpacking(target: ast.expr, hook: str) -> Use | None:
    if (pattern := _pattern(target)) is None:
        return None
    has_star = any(isinstance(x, ast.Starred) for x in ast.walk(target))
    return _OPERAND if has_star and any(pattern) else (hook, pattern)


def instrument(function: ast.FunctionDef, variables: Collection[str]) -> None:
    """Add the calls to a marked function, whose globals and closure variables are `variables`."""
    nodes = _nodes(function)
    updates = {x.target for x in nodes if isinstance(x, ast.AugAssign)}
    # The compiler spells `__name` as `_Class__name` inside a class.
    spellings = {x[x.index("__", 1) :]: x for x in variables if x[0] == "_" and "__" in x[1:-2]}
    spellings |= {x: x for x in variables if not x.startswith(SUPPORT) and x != "__class__"}
    scopes = [x for x in (function, *nodes) if isinstance(x, ast.FunctionDef)]
    foreign = {node: names for x in scopes if (names := _declared(x)) for node in own_nodes(x)}

    def replaced(node: Any) -> list[Any]:
        if isinstance(node, ast.stmt):
            return _statement(node, foreign.get(node, frozenset()), spellings)
        if _is_rewritten_membership(node):
            node.args = [_at(ast.Starred(_hook("membership", node, *node.args), ast.Load()), node)]
        if (uses := vars(node).pop(_MARK, None) if isinstance(node, ast.expr) else None) is None:
            return [node]
        result = _expression(node, spellings, node in updates)
        for name, *arguments in sorted(uses, key=lambda use: use[0] in ("unpacked", "looped")):
            result = _hook(name, node, result, *arguments)
        return [result]

    for parent in reversed([function, *nodes]):  # children first
        for field, child in ast.iter_fields(parent):
            if field == "body" or (parent is not function and field not in _ANNOTATIONS):
                items = child if isinstance(child, list) else [child]
                new = [x for item in items for x in replaced(item)]
                setattr(parent, field, new if isinstance(child, list) else new[0])
    function.body[:0] = statements(f"{HOOKS}.enter()", function)


def _declared(function: ast.FunctionDef) -> frozenset[str]:
    found = (x for x in own_nodes(function) if isinstance(x, ast.Global | ast.Nonlocal))
    return frozenset(name for statement in found for name in statement.names)


def _is_rewritten_membership(node: Any) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), "contains"), [_, _]):
            return name == SUPPORT
    return False


def _at(node: Any, place: ast.AST) -> Any:
    return ast.copy_location(node, place)


def _hook(name: str, place: ast.AST, *arguments: Any) -> ast.Call:
    hook = _at(ast.Attribute(_at(ast.Name(HOOKS, ast.Load()), place), name, ast.Load()), place)
    hook.end_lineno, hook.end_col_offset = hook.lineno, hook.col_offset  # the call takes its line
    given: list[Any] = [
        x if isinstance(x, ast.AST) else _at(ast.Constant(x), place) for x in arguments
    ]
    return _at(ast.Call(hook, given, []), place)


def _expression(node: ast.expr, spellings: dict[str, str], is_update: bool) -> ast.expr:
    match node:
        case ast.Name(name, ast.Load()) if name in spellings:
            return _at(ast.BoolOp(ast.Or(), [_hook("variable", node, spellings[name]), node]), node)
        case ast.Attribute(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()):
            node.value = _hook("owner", node.value, node.value)
        case ast.Attribute() | ast.Subscript():
            node.value = _hook("target", node.value, node.value, is_update)
        case ast.Compare(item, [ast.In() | ast.NotIn() as test], [collection]):
            found = _hook("contains", node, item, collection)
            return found if isinstance(test, ast.In) else _at(ast.UnaryOp(ast.Not(), found), node)
        case ast.Call(function, args, keywords):
            has_text = any(isinstance(x, ast.JoinedStr) for x in args)
            callee = _hook("given_text", node, function) if has_text else function
            prepared = _hook("call", node, callee, *args)
            prepared.keywords = keywords
            call = _at(ast.Call(prepared, [], []), node)
            if isinstance(function, ast.Attribute) and function.end_lineno != node.lineno:
                call.lineno, call.col_offset = function.end_lineno, 0  # as for any method
            return call
    return node


def _statement(node: ast.stmt, foreign: frozenset[str], spellings: dict[str, str]) -> list[Any]:
    """Return a statement, between the reports that its expressions cannot make."""
    before, after = [], []
    match node:
        case ast.Import(aliases):
            before = [f"{HOOKS}.importing({x.name!r}, None, 0)" for x in aliases]
        case ast.ImportFrom(module, aliases, level):
            before = [
                f"{HOOKS}.importing({module or ''!r}, {tuple(x.name for x in aliases)}, {level})"
            ]
        case ast.AugAssign(ast.Name(name)):
            before = [f"{HOOKS}.updated({name})"]
    for name in sorted(foreign and foreign & assigned(node)):
        before.insert(0, f"{HOOKS}.will_assign(lambda: {name})")
        if isinstance(node, ast.Assign):
            after.append(f"{HOOKS}.assigned(lambda: {name})")
    reports = statements("\n".join(before), node) if before else []
    if isinstance(node, ast.Match):
        reports += _pattern_reads(node, spellings)
    return [*reports, node, *(statements("\n".join(after), node) if after else [])]


def _pattern_reads(node: ast.Match, spellings: dict[str, str]) -> list[ast.stmt]:
    """Return reads of the dotted names in patterns, where no call can stand."""
    patterns = (x for case in node.cases for x in ast.walk(case.pattern))
    values = [x.value for x in patterns if isinstance(x, ast.MatchValue)]
    names = [ast.unparse(x) for x in values if isinstance(x, ast.Attribute)]
    if not names:
        return []
    reader: Any = statements(f"def reader(): {', '.join(names)}", node)[0]
    mark(reader)
    instrument(reader, spellings.values())
    return reader.body[1:]
