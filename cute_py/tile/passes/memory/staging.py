"""What both ways of pipelining share: the loads that go through stages, and their waits."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence

import cute_py as cute
from cute_py import ir
from cute_py.errors import at_line
from cute_py.hardware import Space
from cute_py.ir.passes import Body
from cute_py.tile.ir.schedule import TensorView, Transfer
from cute_py.tile.ir.statements import (
    Dot,
    Load,
    Map,
    Take,
    TileStatement,
    ToShared,
    ToThreads,
    tile_statements,
)
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts.shared import SharedLayout, shared_layout
from cute_py.tile.passes.dependences import is_written, written_buffers
from cute_py.tile.passes.memory.tensor_maps import tensor_view
from cute_py.tile.passes.products import is_stageable
from cute_py.tile.program import Program

_FEWEST_BYTES = 128


def loads_in(body: Body) -> list[Load]:
    return [x for x in tile_statements(body) if isinstance(x, Load)]


def could_be_staged(load: Load) -> bool:
    """Return whether a load for registers could come through shared memory as well."""
    is_wide = load.result.dtype.bytes_of(load.access.vector) >= 4 or load.access.is_contiguous
    is_fit = is_wide and load.result.bytes >= _FEWEST_BYTES and load.result.dtype is not cute.bool_
    return not load.result.shared and is_stageable(load) and is_fit


def feeds_product(load: Load, users: Mapping[ir.Expr, list[TileStatement]]) -> bool:
    """Return whether a load becomes a product's operand, element by element, as by a cast."""
    pending = [load.result]
    seen = {load.result}
    while pending:
        tile = pending.pop()
        for user in users.get(tile, ()):
            if isinstance(user, Dot) and tile in (user.a, user.b):
                return True
            if isinstance(user, Map | Take | ToShared):
                later = [x for x in user.tiles() if x not in seen]
                pending += [x for x in later if math.prod(x.shape) == math.prod(tile.shape)]
                seen.update(later)
    return False


def slot_of(load: Load) -> SharedLayout:
    result = load.result
    return result.shared or shared_layout(result.shape, result.dtype, load.access.axis)


def view_of(program: Program, load: Load, is_multicast: bool = False) -> TensorView | None:
    """Return a load's tile of a tensor map, if TMA can fetch it. Refuse if it must and cannot."""
    instruction = load.staging and load.staging.instruction
    if instruction == "cp.async":
        return None
    layout = slot_of(load).layout
    with at_line(load.line):
        try:
            if program.target.has("tma") and is_written(load, written_buffers(program.body)):
                raise cute.TraceError("the kernel also writes it", "Write to another tensor.")
            return tensor_view(
                program, load.access, layout, load.sharers if is_multicast else (1, 1, 1)
            )
        except (cute.TraceError, cute.LayoutError) as error:
            if is_multicast and cute.size(load.sharers) > 1:
                return view_of(program, load)
            name = program.kernel.name_of(load.access.engine.buffer)
            if instruction is None:
                if program.target.has("tma"):
                    program.note("obstacle", f"`{name}` has no tensor map: {error.problem}")
                return None
            advice = f"{error.advice} Without `instruction=`, it falls back to cp.async."
            raise type(error)(
                f"TMA cannot fetch `{name}`: {error.problem}", advice.strip()
            ) from None


def transfer_of(load: Load, view: TensorView | None) -> Transfer:
    load.result.shared = slot_of(load)
    return Transfer(load.access, view, load.line)


def uses(statement: ir.Statement, tiles: Collection[TileValue]) -> bool:
    return any(x in tiles for inner in tile_statements([statement]) for x in inner.operands())


def wait_position(body: Body, start: int, tiles: Collection[TileValue]) -> int:
    """Return how late a load may be waited for: before its first use, an exit, or a store.

    A store could be to the same memory, in a call in place.
    """
    for position in range(start, len(body)):
        statement = body[position]
        effects = (effect for x in ir.walk([statement]) for effect in x.memory_effects())
        stores = any(x.writes and x.space is Space.GLOBAL for x in effects)
        if stores or uses(statement, tiles) or ir.may_exit([statement]):
            return position
    return len(body)


class LastUses:
    """For the tiles of a body, the last of its statements that may read each."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._readers = {
            tile: statement
            for statement in body
            for inner in tile_statements([statement])
            for tile in inner.operands()
        }
        self._exposed = {x.source for x in tile_statements(body) if isinstance(x, ToThreads)}

    def position(self, tiles: Collection[TileValue]) -> int:
        """Return where that of any of `tiles` now stands, or -1."""
        if not self._exposed.isdisjoint(tiles):
            return len(self._body) - 1
        readers = (self._readers[x] for x in tiles if x in self._readers)
        return max(map(self._body.index, readers), default=-1)


def before_exits(body: Body, make: Sequence[TileStatement]) -> None:
    """Put statements before each jump that leaves `body`."""
    inner = {x.label for x in ir.walk(body) if isinstance(x, ir.Labelled)}
    for statement in list(ir.walk(body)):
        for nested in statement.bodies:
            for jump in [x for x in nested if isinstance(x, ir.Exit) and x.label not in inner]:
                nested[nested.index(jump) : nested.index(jump)] = map(copy.copy, make)
