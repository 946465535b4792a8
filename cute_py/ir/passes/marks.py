"""The marks at the ends of regions, and moving them to where a mainloop need not pay for them."""

import bisect
from collections import defaultdict
from typing import NamedTuple

from cute_py.atoms import FOLLOW_PREVIOUS, mbarrier, timeline
from cute_py.ir import statements as ir
from cute_py.ir.expr import Const, Expr, Op, Symbol, subexpressions
from cute_py.ir.passes.rewriting import Body, expand, map_bodies
from cute_py.ir.simplify import build
from cute_py.tensor import bool_

_WORTH_PINNING = 8  # operations. Fewer take no longer than a mark does.


class Mark(NamedTuple):
    """One end of a region."""

    name: str
    enters: bool
    traced: int
    if_blocked: bool


def as_mark(statement: ir.Statement) -> Mark | None:
    """Return the mark that a statement is, if it is one."""
    if isinstance(statement, ir.Call) and statement.instruction.family == "mark":
        return Mark(**statement.instruction.options)
    return None


def takes_no_time(statement: ir.Statement) -> bool:
    """Return whether it only names values, so that a mark may stand on either side of it."""
    if isinstance(statement, ir.Write):
        return statement.index is None
    return isinstance(statement, ir.Declare | ir.Read | ir.Check)


def pin_arithmetic(body: Body) -> Body:
    """Return `body` with long expressions computed before the mark that follows them in Python.

    An expression is otherwise computed where it is first used, which may be in another region.
    """
    pins: dict[ir.Statement, Body] = defaultdict(list)
    seen: set[Expr] = set()
    passed: dict[Expr, int] = {}  # how many marks come before each symbol

    def pin(roots: list[Expr], marks: list[tuple[int, ir.Statement]]) -> None:
        """`marks` has those that every path to the `roots` has passed, with their times."""
        pending = [(root, len(marks)) for root in roots]
        while pending:
            op, users_mark = pending.pop()
            if isinstance(op, Op) and op not in seen:
                own_mark = bisect.bisect(marks, op.made, key=lambda mark: mark[0])
                if own_mark < users_mark:  # A pass may have moved its operands since.
                    own_mark = max(own_mark, *(passed.get(x, 0) for x in subexpressions(op, set())))
                if own_mark < users_mark and _is_worth_pinning(op, seen):
                    pins[marks[own_mark][1]].append(ir.Call(timeline.COMPUTE_NOW, {"value": op}))
                    users_mark = own_mark
                seen.add(op)
                pending += [(arg, users_mark) for arg in op.args]

    def visit(statements: Body, marks: list[tuple[int, ir.Statement]]) -> None:
        for statement in statements:
            if not isinstance(statement, ir.Check):
                pin(statement.expressions(), marks)
            defined = (
                [statement.index]
                if isinstance(statement, ir.For | ir.ForEach)
                else statement.results()
            )
            passed.update(dict.fromkeys(defined, len(marks)))
            for nested in statement.bodies:
                visit(nested, list(marks))
            if mark := as_mark(statement):
                marks.append((mark.traced, statement))

    visit(body, [])
    return expand(body, lambda statement: [*pins.get(statement, ()), statement])


def _is_worth_pinning(root: Op, seen: set[Expr]) -> bool:
    parts = list(subexpressions(root, seen))
    seen.difference_update(parts)
    new = [x for x in parts if isinstance(x, Op)]
    # These may only be valid under the condition round their use.
    divisors = (op.args[1] for op in new if op.name in ("floordiv", "mod"))
    is_safe = all(isinstance(x, Const) for x in divisors) and all(x.name != "assume" for x in new)
    return is_safe and len(new) >= _WORTH_PINNING


def placed_marks(body: Body) -> Body:
    """Return `body` with the marks of waits in place.

    The wait of a programmatic dependent launch gets a region, since no line of the kernel shows it.
    A region that is marked `if_blocked` goes into a branch.
    """
    placed: Body = []
    for statement in body:
        if isinstance(statement, ir.Call) and statement.instruction is FOLLOW_PREVIOUS:
            ends = (timeline.mark("wait previous kernel", enters) for enters in (True, False))
            enter, leave = (ir.Call(end, {}) for end in ends)
            placed += [enter, statement, leave]
        else:
            placed.append(map_bodies(statement, placed_marks))
    optional = [x for x in placed if (mark := as_mark(x)) and mark.if_blocked]
    for first, last in zip(optional[::2], optional[1::2], strict=False):
        inside = slice(placed.index(first), placed.index(last) + 1)
        placed[inside] = _skipped_if_ready(placed[inside])
    return placed


def _skipped_if_ready(region: Body) -> Body:
    """Return a region round one wait, behind a test of its barrier that does not block."""
    enter, *before, wait, leave = region
    test = isinstance(wait, ir.Call) and mbarrier.without_blocking(wait.instruction)
    if not (test and isinstance(wait, ir.Call) and wait.guard is None):  # after a user's pass
        return region
    is_ready = Symbol("is_ready", bool_)
    return [
        *before,
        ir.Call(test, {**wait.operands, test.outputs[0]: is_ready}, line=wait.line),
        ir.If(build("invert", is_ready), [enter, wait, leave], [], line=wait.line),
    ]


def take_final_leaves(loop: Body) -> tuple[str, ...]:
    """Remove the marks that end a loop's body, if its start has one whose reading they can share.

    Return the regions that they left, from the outermost.
    """
    steps = [x for x in loop if not takes_no_time(x)]
    first = as_mark(steps[0]) if steps else None
    names: list[str] = []
    for statement in reversed(steps) if first else ():
        mark = as_mark(statement)
        if mark is None or mark.enters:
            break
        names.append(mark.name)
        loop.remove(statement)
    return tuple(names)


def stores_after_fences(body: Body) -> Body:
    """Return `body` with each store of a record after the fences that it can pass in order."""
    moved = [map_bodies(statement, stores_after_fences) for statement in body]
    last_fence = None
    for position, statement in reversed(list(enumerate(moved))):
        instructions = [call.instruction for call in ir.calls_in([statement])]
        has_store = timeline.APPEND_RECORD in instructions
        if has_store and isinstance(statement, ir.Call):
            if last_fence is not None:
                moved.insert(last_fence, moved.pop(position))
                last_fence -= 1
        elif has_store or may_jump(statement):
            last_fence = None
        elif last_fence is None and any(map(timeline.awaits_stores, instructions)):
            last_fence = position
    return moved


def may_jump(statement: ir.Statement) -> bool:
    """Return whether it has an exit or a loop, across which no reading is held."""
    return any(isinstance(x, ir.Exit | ir.For | ir.Loop) for x in ir.walk([statement]))
