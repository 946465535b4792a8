"""Catching mistakes that would otherwise give wrong numbers without a word."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import cute_py as cute
from cute_py.errors import SourceLine
from cute_py.tile.program import AccessRecord, Node, Program

_UNEQUAL_ROWS_ADVICE = "Put None at the mode that the rows share, or pass `stop=` to end early."


def warn_of_dropped_results(analysis: Program) -> None:
    """Warn of each line with a product or a `+=` of which no result has any effect."""
    written = {access.node for access in analysis.all(AccessRecord) if access.kind != "read"}
    matter: set[Node] = set()
    for node in reversed(analysis.all(Node)):
        has_effect = node in written or node.goes_to or node.uses > len(node.users)
        if has_effect or not matter.isdisjoint(node.users):
            matter.add(node)
    for line, nodes in analysis.expected.items():
        if line and matter.isdisjoint(nodes):
            message = (
                "the tile that this line computes is never used. A tile never changes, so write "
                "`acc = tile.dot(a, b, acc)`, and have a helper return the result of its `+=`"
            )
            warnings.warn_explicit(message, RuntimeWarning, line.file, line.number)


def require_equal_rows(counts: Sequence[cute.Int], line: SourceLine | None) -> None:
    """Refuse a pipeline whose rows differ in length. On the host, that holds for every call."""
    if not all(cute.static(count == counts[0]) for count in counts[1:]):
        numbers = " and ".join(map(str, cute.static(tuple(counts))))
        problem = f"the rows of this pipeline have {numbers} tiles"
        raise cute.TraceError(problem, _UNEQUAL_ROWS_ADVICE, line)


@cute.jit
def assert_equal_rows(counts: Sequence[cute.Int]) -> None:
    """Like `require_equal_rows`, for lengths that only the kernel knows."""
    for count in counts[1:]:
        assert count == counts[0], (
            f"rows of this pipeline have {counts[0]} and {count} tiles. {_UNEQUAL_ROWS_ADVICE}"
        )
