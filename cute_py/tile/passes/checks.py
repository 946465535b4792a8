"""What a traced tile kernel is refused for, or warned of."""

from __future__ import annotations

from collections.abc import Mapping

from cute_py import ir
from cute_py.dsl import check_uniform
from cute_py.errors import SourceLine, TraceError
from cute_py.ir.analysis import Uniformity
from cute_py.tile.ir.statements import tile_statements
from cute_py.tile.ir.values import TileValue
from cute_py.tile.passes.dead_code import live_statements

_PER_THREAD_ADVICE = (
    "Pick elements with tile.arange and `mask=` or tile.where. For a thread's own work, use a "
    "tile's `.tensor` and tile.from_registers."
)


def check_uniformity(kernel: ir.Kernel, uniformity: Uniformity) -> None:
    """Refuse a tile statement unless all threads come to it together, with the same numbers."""
    for statement in tile_statements(kernel.body):
        values = statement.expressions()
        check_uniform(uniformity, statement, "a tile operation", values, _PER_THREAD_ADVICE)


def check_atomics(kernel: ir.Kernel, uniformity: Uniformity) -> None:
    """Refuse an addition that all threads repeat, in a block whose size the compiler picks."""
    for call in ir.calls_in(kernel.body):
        adds = (
            call.instruction.effects.atomic and call.instruction.options.get("operation") == "add"
        )
        is_repeated = adds and not uniformity.divergent_branch(call)
        if is_repeated and not uniformity.differs(*call.expressions()):
            raise TraceError(
                "each thread would add this same number, and the compiler picks how many there are",
                'To add it once, write `tile.store(y, value, coord, atomic="add")`. To add it for '
                "each thread, pass `block=`.",
                call.line,
            )


def warn_of_dropped_results(
    body: list[ir.Statement], expected: Mapping[SourceLine | None, list[TileValue]]
) -> None:
    """Warn of each line with a product or a `+=` of which no result has any effect."""
    matter = {x for statement in live_statements(body) for x in statement.results()}
    for line, tiles in expected.items():
        if line and matter.isdisjoint(tiles):
            line.warn(
                "the tile that this line computes is never used. A tile never changes, so write "
                "`acc = tile.dot(a, b, acc)`, and have a helper return the result of its `+=`"
            )
