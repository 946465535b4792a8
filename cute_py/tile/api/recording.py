"""What the trace of a tile kernel keeps beside its IR, and how scalar functions enter that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import cute_py as cute
from cute_py import ir
from cute_py.atoms import PURE
from cute_py.dsl import KernelTrace, active, kernel_trace
from cute_py.errors import SourceLine
from cute_py.ir.passes import flatten
from cute_py.tile.ir.statements import TileStatement
from cute_py.tile.ir.values import TileValue

T = TypeVar("T")


class EqualRows(NamedTuple):
    """The lengths of a pipeline's rows, and where the kernel checks them if the host cannot."""

    counts: Sequence[ir.Expr]
    place: list[ir.Statement]
    line: SourceLine | None


@dataclass(eq=False)
class TileTrace:
    """The tile level's part of one trace."""

    is_block_given: bool
    expected: dict[SourceLine | None, list[TileValue]] = field(default_factory=dict)
    """By line, the tiles that a user would not make without using them."""
    equal_rows: list[EqualRows] = field(default_factory=list)
    exposed: dict[TileValue, cute.Tensor] = field(default_factory=dict)
    """The shared memory of the tiles that thread-level code has asked for."""

    def expect_use(self, value: TileValue) -> None:
        """Note a result that a user may take for a change in place, and so drop."""
        self.expected.setdefault(cute.source_line(), []).append(value)


def current() -> TileTrace:
    """Return the tile level's part of the trace in progress."""
    trace = active.get()
    found = trace.singletons.get(TileTrace) if isinstance(trace, KernelTrace) else None
    if not isinstance(found, TileTrace):
        raise cute.TraceError(
            "tiles only exist inside a tile kernel",
            "Decorate the kernel with @cute.tile.kernel, and start it with `.launch(...)`.",
        )
    return found


def record(statement: ir.Statement) -> None:
    """Add a statement to the tile kernel that is being traced."""
    current()
    kernel_trace().record(statement)


def captured(function: Callable[[], T]) -> tuple[T, list[ir.Statement]]:
    """Return the result of scalar code, and the statements that it records, which run nowhere."""
    body: list[ir.Statement] = []
    with kernel_trace().recording(body):
        result = function()
    for statement in ir.walk(body):
        if isinstance(statement, TileStatement):
            raise cute.TraceError(
                "this function of single elements works on tiles", "Pass those tiles as operands."
            )
        effects = statement.instruction.effects if isinstance(statement, ir.Call) else PURE
        if effects.writes or effects.convergent or effects.synchronises:
            raise cute.TraceError(
                "a function of a tile's elements cannot write memory or work with other threads, "
                "since any number of threads may call it for one element",
                "Use tile.scatter, or work on the tile's `.tensor`.",
                statement.line,
            )
    return result, flatten(body, checks=True)
