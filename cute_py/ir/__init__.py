"""The recorded program: typed, structured, and with source lines.

These names are what a pass for `@cute.kernel(passes=[...])` needs; `rewrite` has an example.
Members not in docs/reference/runtime/compiling.md are the compiler's own, and may change.
"""

# mypy: implicit-reexport
from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from cute_py.errors import TraceError
from cute_py.ir.choice import Candidates, Choice, candidates_of
from cute_py.ir.expr import (
    Const,
    Expr,
    Facts,
    Input,
    Op,
    Parameter,
    Special,
    Symbol,
    now,
    subexpressions,
)
from cute_py.ir.facts import Linear, infer, is_at_most
from cute_py.ir.passes import lower as _lower
from cute_py.ir.printer import Printer, format_kernel
from cute_py.ir.semantics import (
    COMPARISONS,
    DIRECTED_CASTS,
    FUNCTIONS,
    OPERATIONS,
    Evaluator,
    Numbers,
    compute,
    function_of,
)
from cute_py.ir.simplify import (
    FALSE,
    TRUE,
    assume,
    build,
    cast,
    constant,
    from_linear,
    integer_operation,
    is_narrow_float,
    power,
)
from cute_py.ir.statements import (
    Address,
    Agreement,
    Assert,
    Block,
    Buffer,
    Call,
    Check,
    Declare,
    Exit,
    For,
    ForEach,
    Fragment,
    GlobalBuffer,
    Group,
    If,
    Kernel,
    KernelParameter,
    Label,
    Labelled,
    Let,
    Loop,
    Memory,
    MemoryEffect,
    Named,
    Operand,
    OperandFence,
    Read,
    Registers,
    SharedBuffer,
    Statement,
    TensorMap,
    Workspace,
    Write,
    calls_in,
    may_exit,
    walk,
)
from cute_py.ir.verifier import verify

__all__ = [
    "Call",
    "Const",
    "Expr",
    "For",
    "If",
    "Kernel",
    "Statement",
    "listing",
    "rewrite",
    "walk",
]


def listing(kernel: Kernel) -> str:
    """Return what `.asm["ir"]` would be for `kernel` as it now stands. See `rewrite`."""
    return format_kernel(_lower(kernel, checks=False))


def rewrite(kernel: Kernel, rule: Callable[[Statement], Sequence[Statement] | None]) -> None:
    """Put `rule(statement)` in the place of each statement, inner ones first.

    The rule returns a list of statements, or None to keep the one it was given. New statements
    take the line of the one they replace.

    >>> import numpy as np, cute_py as cute
    >>> from cute_py import ir
    >>> def run_once(statement: ir.Statement):
    ...     if isinstance(statement, ir.For):
    ...         stop: ir.Expr = statement.stop
    ...         statement.stop = ir.Const(1, stop.dtype)
    ...     return statement.then if isinstance(statement, ir.If) else None
    >>> def simplify(kernel: ir.Kernel):
    ...     ir.rewrite(kernel, run_once)
    ...     print([x.instruction.name for x in ir.walk(kernel.body) if isinstance(x, ir.Call)])
    ...     print("range(0, 1, 1)" in ir.listing(kernel))
    >>> @cute.kernel(passes=[simplify])
    ... def fill(x, count, is_wanted):
    ...     for i in cute.range(count):
    ...         if is_wanted:
    ...             x[i] = 7
    >>> x = np.zeros(3, np.int32)
    >>> fill.launch(x, 3, False, grid=1, block=1)
    ['store_global_s32']
    True
    >>> x.tolist()
    [7, 0, 0]
    """

    def rewritten(body: list[Statement]) -> Iterator[Statement]:
        for old in body:
            for nested in old.bodies:
                nested[:] = rewritten(nested)
            new = rule(old)
            new = [old] if new is None else new
            if not isinstance(new, list | tuple) or not all(isinstance(x, Statement) for x in new):
                raise TraceError(
                    f"a rewrite rule returned a {type(new).__name__} that is no list of statements",
                    "Return `[statement, ...]`, or None to keep the statement.",
                )
            for statement in new:
                statement.line = statement.line or old.line
                yield statement

    kernel.body[:] = rewritten(kernel.body)
