"""Instrumenting a function, so that it reports its reads and writes to its `StateHooks`.

`mark_uses` notes on the user's own syntax how each value is used. `instrument` adds the calls,
after any rewriting of control flow, which therefore sees the function as it was written.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

from cute_py.dsl.frames import HOOKS, SUPPORT
from cute_py.dsl.rewrite.liveness import Names, assigned, declared_outside, own_nodes
from cute_py.dsl.rewrite.templates import replace_children, statements

Pattern = tuple["Pattern | None", ...]
"""The shape of an assignment's target, such as `(None, (None, None))` for `a, (b, c)`."""
_Use = tuple[str, *tuple[Pattern, ...]]
"""The name of a hook that a value passes through, and the hook's further arguments."""
_OPERAND = ("operand",)
_KEY = ("key",)
_TESTED = ("tested",)
_UNPACKED = ("unpacked",)
_MARK = "_cute_uses"
_ANNOTATIONS = ("annotation", "returns", "type_params")
_HOLDS_NO_STATE = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.JoinedStr)
_at = ast.copy_location


def _nodes(function: ast.FunctionDef) -> list[ast.AST]:
    """Return the nodes of a body that run, parents first. It may nest too deeply for recursion."""
    found: list[ast.AST] = list(function.body)
    for node in found:
        for field, child in ast.iter_fields(node):
            if field not in _ANNOTATIONS and not isinstance(child, ast.pattern):
                children = child if isinstance(child, list) else [child]
                found += [x for x in children if isinstance(x, ast.AST)]
    return found


def mark_uses(function: ast.FunctionDef) -> None:
    """Note on each of the function's expressions how its value is used."""
    nodes = _nodes(function)
    for node in nodes:
        if isinstance(node, ast.expr):
            setattr(node, _MARK, [])
    for node in nodes:
        for child, use in _uses(node):
            _add_use(child, use)


def _add_use(node: ast.expr | None, use: _Use) -> None:
    # These evaluate to one of their children, and are replaced when control flow is rewritten.
    if isinstance(node, ast.IfExp):
        _add_use(node.body, use)
        _add_use(node.orelse, use)
    elif isinstance(node, ast.BoolOp):
        if use is not _TESTED:
            for first in node.values[:-1]:
                _add_use(first, _OPERAND)  # it is tested too, so no proxy may replace it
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


def _uses(node: ast.AST) -> Iterator[tuple[ast.expr | None, _Use]]:
    """Yield the children whose values `node` looks into, rather than just passes on."""
    operands: Sequence[ast.expr | None] = []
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
        case ast.Assign([target], value) if use := _unpacking(target, "unpacked"):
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


def _pattern(target: ast.expr) -> Pattern | None:
    """Return the pattern of a target that unpacks its value, or else None."""
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(_pattern, target.elts)) or (None,)
    return None


def _unpacking(target: ast.expr, hook: str) -> _Use | None:
    pattern = _pattern(target)
    if pattern is None:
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
    outside_names: dict[ast.AST, Names] = {}
    for scope in scopes:
        if names := declared_outside(scope):
            outside_names |= dict.fromkeys(own_nodes(scope), names)

    def replaced(node: object) -> Sequence[object]:
        if isinstance(node, ast.stmt):
            return _statement(node, outside_names.get(node, frozenset()), spellings)
        if not isinstance(node, ast.expr):
            return [node]
        _report_rewritten_membership(node)
        uses = vars(node).pop(_MARK, None)
        if uses is None:  # the rewriter made this node
            return [node]
        result = _expression(node, spellings, node in updates)
        for name, *arguments in sorted(uses, key=lambda use: use[0] in ("unpacked", "looped")):
            result = _hook(name, node, result, *arguments)
        return [result]

    for parent in reversed(nodes):  # children first
        replace_children(parent, (x for x in parent._fields if x not in _ANNOTATIONS), replaced)
    replace_children(function, ["body"], replaced)
    function.body[:0] = statements(f"{HOOKS}.enter()", function)


def _report_rewritten_membership(node: ast.expr) -> None:
    """Pass the operands of an `in`, which has become a call of `contains`, through a hook."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), "contains"), [_, _]) if name == SUPPORT:
            operands = _hook("membership", node, *node.args)
            node.args = [_at(ast.Starred(operands, ast.Load()), node)]


def _hook(name: str, place: ast.AST, *arguments: Any) -> ast.Call:
    hook = _at(ast.Attribute(_at(ast.Name(HOOKS, ast.Load()), place), name, ast.Load()), place)
    hook.end_lineno = hook.lineno  # which a traceback shows as the line of the call
    hook.end_col_offset = hook.col_offset
    given = [x if isinstance(x, ast.expr) else _at(ast.Constant(x), place) for x in arguments]
    return _at(ast.Call(hook, given, []), place)


def _expression(node: ast.expr, spellings: dict[str, str], is_update: bool) -> ast.expr:
    match node:
        case ast.Name(name, ast.Load()) if name in spellings:
            return _at(ast.BoolOp(ast.Or(), [_hook("variable", node, spellings[name]), node]), node)
        case ast.Attribute(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()):
            node.value = _hook("reading", node.value, node.value)
        case ast.Attribute() | ast.Subscript():
            node.value = _hook("writing", node.value, node.value, is_update)
        case ast.Compare(item, [ast.In() | ast.NotIn() as test], [collection]):
            found = _hook("contains", node, item, collection)
            return found if isinstance(test, ast.In) else _at(ast.UnaryOp(ast.Not(), found), node)
        case ast.Call(function, args, keywords):
            has_fstring = any(isinstance(x, ast.JoinedStr) for x in args)
            callee = _hook("before_fstring", node, function) if has_fstring else function
            prepared = _hook("call", node, callee, *args)
            prepared.keywords = keywords
            call = _at(ast.Call(prepared, [], []), node)
            if isinstance(function, ast.Attribute) and function.end_lineno != node.lineno:
                call.lineno = function.end_lineno or node.lineno  # as Python has it for a method
                call.col_offset = 0
            return call
    return node


def _statement(node: ast.stmt, outside_names: Names, spellings: dict[str, str]) -> list[ast.stmt]:
    """Return a statement, between the hooks that its expressions cannot call."""
    before: list[str] = []
    after: list[str] = []
    match node:
        case ast.Import(aliases):
            before = [f"{HOOKS}.importing({x.name!r}, None, 0)" for x in aliases]
        case ast.ImportFrom(module, aliases, level):
            members = tuple(x.name for x in aliases)
            before = [f"{HOOKS}.importing({module or ''!r}, {members}, {level})"]
        case ast.AugAssign(ast.Name(name)):
            before = [f"{HOOKS}.updated({name})"]
    for name in sorted(outside_names & assigned(node)) if outside_names else ():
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
    reader = cast(ast.FunctionDef, statements(f"def reader(): {', '.join(names)}", node)[0])
    mark_uses(reader)
    instrument(reader, spellings.values())
    return reader.body[1:]
