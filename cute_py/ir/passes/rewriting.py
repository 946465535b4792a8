"""Rewriting a body as a copy, and the first such passes: lowering asserts, and flattening."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TypeAlias

from cute_py.atoms import FAULT, TRAP, assert_fail
from cute_py.ir.expr import Const
from cute_py.ir.simplify import TRUE, build
from cute_py.ir.statements import Assert, Call, Check, Group, If, Kernel, Statement, calls_in, walk

Body: TypeAlias = list[Statement]


def map_bodies(statement: Statement, rewrite: Callable[[Body], Body]) -> Statement:
    """Return `statement` with each of its bodies rewritten, as a copy if it has any."""
    if not statement.body_fields:
        return statement
    changed = copy.copy(statement)
    for name in statement.body_fields:
        setattr(changed, name, rewrite(getattr(statement, name)))
    return changed


def expand(body: Body, rule: Callable[[Statement], Iterable[Statement]]) -> Body:
    """Return a copy of `body` with `rule(statement)` for each statement, outer ones first."""
    new = (x for statement in body for x in rule(statement))
    return [map_bodies(x, lambda nested: expand(nested, rule)) for x in new]


def flatten(body: Body, *, checks: bool) -> Body:
    """Return a deep copy without `Group`s. `checks` keeps the statements for the simulator."""
    flat: Body = []
    for statement in body:
        has_no_ptx = isinstance(statement, Call) and not statement.instruction.ptx
        if isinstance(statement, Group):
            flat += flatten(statement.body, checks=checks)
        elif isinstance(statement, If) and isinstance(statement.condition, Const):
            taken = statement.then if statement.condition.value else statement.otherwise
            flat += flatten(taken, checks=checks)
        elif statement.body_fields:
            flat.append(map_bodies(statement, lambda nested: flatten(nested, checks=checks)))
        elif checks or not (has_no_ptx or isinstance(statement, Check)):
            flat.append(copy.copy(statement))
    return flat


def lower_asserts(kernel: Kernel) -> Body:
    """Return the kernel's body with an instruction that stops a GPU for each `Assert`."""
    if not any(isinstance(x, Assert) for x in walk(kernel.body)):
        return kernel.body
    # In a kernel with a function call, the assembler serialises wgmma and ignores `setmaxnreg`.
    effects = [call.instruction.effects for call in calls_in(kernel.body)]
    may_call = not any(x.completion == "wgmma_group" or x.resizes_registers for x in effects)
    silent = FAULT if any(x.resizes_registers for x in effects) else TRAP

    def lowered(statement: Statement) -> Body:
        if not isinstance(statement, Assert):
            return [statement]
        file, number = statement.line or ("", 0)
        stop = assert_fail(statement.text, file, number, kernel.name) if may_call else silent
        fails = build("invert", statement.condition)
        return [Call(stop, {}, None if fails is TRUE else fails, line=statement.line)]

    return expand(kernel.body, lowered)
