"""Liveness analysis: which local names a statement assigns, and which are read later."""

import ast
from collections.abc import Iterable, Iterator

Names = frozenset[str]
_NESTED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under `node` that run in its scope, and the heads of nested scopes."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        yield child
        if isinstance(child, ast.comprehension):  # its target is not a local of the function
            pending += [child.iter, *child.ifs]
        elif not isinstance(child, _NESTED):
            pending += ast.iter_child_nodes(child)


def assigned(node: ast.AST, augmented: bool = True) -> Names:
    """Return the names that `node` binds or deletes; without `augmented`, apart from `+=`."""
    nodes = [node, *own_nodes(node)]
    skipped = () if augmented else [x.target for x in nodes if isinstance(x, ast.AugAssign)]
    names = set()
    for child in nodes:
        if isinstance(child, ast.Name):
            if not isinstance(child.ctx, ast.Load) and child not in skipped:
                names.add(child.id)
        elif isinstance(child, ast.alias):
            names.add((child.asname or child.name).partition(".")[0])
        elif isinstance(name := getattr(child, "name", None), str):
            names.add(name)
    return frozenset(names)


def declared_outside(function: ast.FunctionDef) -> Names:
    """Return the names that a function declares `global` or `nonlocal`."""
    found = (x for x in own_nodes(function) if isinstance(x, ast.Global | ast.Nonlocal))
    return frozenset(name for statement in found for name in statement.names)


def elif_chain(node: ast.If) -> tuple[list[ast.If], list[ast.stmt]]:
    """Return an `if` with its `elif`s, and the block of its `else`."""
    arms = [node]
    rest = node.orelse
    while len(rest) == 1 and isinstance(rest[0], ast.If):
        arms.append(rest[0])
        rest = rest[0].orelse
    return arms, rest


def _read(*nodes: ast.AST) -> Names:
    found = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name))
    return frozenset(x.id for x in found if not isinstance(x.ctx, ast.Store))


def _killed(targets: Iterable[ast.expr]) -> Names:
    """Return the names that an assignment to `targets` definitely overwrites."""
    found = (x for target in targets for x in ast.walk(target) if isinstance(x, ast.Name))
    return frozenset(x.id for x in found if isinstance(x.ctx, ast.Store))


class Liveness:
    """The names that may be read after each statement of a function, and at each loop's head."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.after: dict[ast.AST, Names] = {}
        self.at_head: dict[ast.AST, Names] = {}
        # A nested function or a generator expression may read a name at any later time.
        nested = [x for x in own_nodes(function) if isinstance(x, (*_NESTED, ast.GeneratorExp))]
        self._always_live = frozenset().union(*map(_free_names, nested))
        self._loops: list[ast.AST] = []
        self._block(function.body, frozenset())

    def _block(self, body: list[ast.stmt], live: Names) -> Names:
        for statement in reversed(body):
            self.after[statement] = live = live | self._always_live
            live = self._before(statement, live)
        return live

    def _before(self, node: ast.stmt, live: Names) -> Names:
        match node:
            case ast.If():
                arms, rest = elif_chain(node)
                reads = (_read(arm.test) | self._block(arm.body, live) for arm in arms)
                return self._block(rest, live).union(*reads)
            case ast.For() | ast.While():
                return self._loop(node, live)
            case ast.With(items, body):
                targets = [item.optional_vars for item in items if item.optional_vars]
                return _read(*items) | (self._interruptible(body, live) - _killed(targets))
            case ast.Break():
                return self.after[self._loops[-1]]
            case ast.Continue():
                return self.at_head[self._loops[-1]]
            case ast.Return() | ast.Raise():
                return _read(node)
            case ast.Assign(targets):
                return _read(node) | (live - _killed(targets))
            case ast.AnnAssign(target, value=value) if value is not None:
                return _read(node) | (live - _killed([target]))
            case ast.Try() | ast.TryStar() | ast.Match():
                return self._unstructured(node, live)
            case ast.AugAssign():
                return live | _read(node) | assigned(node)
        return live | _read(node)

    def _loop(self, node: ast.For | ast.While, live: Names) -> Names:
        test = node.test if isinstance(node, ast.While) else None
        endless = isinstance(test, ast.Constant) and test.value
        head = self._always_live | (frozenset() if endless else self._block(node.orelse, live))
        head |= _read(node.target if isinstance(node, ast.For) else node.test)
        bound = _killed([node.target]) if isinstance(node, ast.For) else frozenset()
        self._loops.append(node)
        head |= self.at_head.get(node, frozenset())
        while True:
            self.at_head[node] = head
            head |= self._block(node.body, head) - bound
            if head == self.at_head[node]:
                break
        self._loops.pop()
        return head | _read(node.iter) if isinstance(node, ast.For) else head

    def _unstructured(self, node: ast.stmt, live: Names) -> Names:
        """Analyse a statement whose blocks may run in any order, or in part."""
        live |= _read(node) | assigned(node) - assigned(node, augmented=False)
        parts = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
        for part in parts:
            for field in ("body", "orelse", "finalbody"):
                live |= self._interruptible(getattr(part, field, []), live)
        return live

    def _interruptible(self, body: list[ast.stmt], live: Names) -> Names:
        """Analyse a block that an exception may leave at any point, for code that reads `live`."""
        outer = self._always_live
        self._always_live |= live
        before = self._block(body, live)
        self._always_live = outer
        return before | live


def _free_names(scope: ast.AST) -> Names:
    """Return the names that a nested scope may take from the function around it."""
    nodes = list(ast.walk(scope))
    shared = frozenset(name for x in nodes if isinstance(x, ast.Nonlocal) for name in x.names)
    arguments = getattr(scope, "args", None)
    own = {x.arg for x in ast.walk(arguments) if isinstance(x, ast.arg)} if arguments else set()
    if isinstance(scope, ast.GeneratorExp):
        own |= _killed(x.target for x in scope.generators) - _read(scope.generators[0].iter)
    return (_read(scope) - own) | shared
