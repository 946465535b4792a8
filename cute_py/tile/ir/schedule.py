"""The statements that passes add, to fill stages early and to wait for the hardware."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from cute_py import ir
from cute_py.atoms import TmaCopy
from cute_py.errors import SourceLine
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.statements import TileStatement
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.layouts.shared import SharedLayout

Substitute = Callable[[ir.Expr], ir.Expr]


@dataclass(frozen=True, eq=False)
class TensorView:
    """An access as a tile of a tensor map, which the host makes."""

    atom: TmaCopy
    axes: tuple[int, ...]
    """The axis of the access behind each of the map's first modes."""
    origin: tuple[ir.Expr, ...]
    stop: ir.Expr | None
    """Of a ragged map: the row at which the tile is clipped."""
    name: str

    def expressions(self) -> list[ir.Expr]:
        return [*self.origin, *([] if self.stop is None else [self.stop])]

    def substituted(self, function: Substitute) -> TensorView:
        stop = None if self.stop is None else function(self.stop)
        return replace(self, origin=tuple(map(function, self.origin)), stop=stop)


@dataclass(frozen=True, eq=False)
class Transfer:
    """One tile on its way into a stage: by TMA if it has a `view`, and else by all threads."""

    access: Access
    view: TensorView | None
    line: SourceLine | None

    def expressions(self) -> list[ir.Expr]:
        return (self.view or self.access).expressions()

    def substituted(self, function: Substitute) -> Transfer:
        if self.view:
            return replace(self, view=self.view.substituted(function))
        return replace(self, access=self.access.substituted(function))


@dataclass(eq=False)
class Ring:
    """A multistage buffer, each stage of which has a tile for each of `slots`."""

    slots: tuple[SharedLayout, ...]
    has_producer: bool
    """Whether a warp of its own fills it. Otherwise its consumers do, and meet at barriers."""
    stages: int = 1
    lead: int = 0
    """How many iterations ahead consumers fetch."""
    uses_tma: bool = True
    uses_threads: bool = False
    multicast: list[tuple[int, ...]] = field(default_factory=list)
    name: str = "ring"

    @property
    def stage_bytes(self) -> int:
        return sum(slot.bytes for slot in self.slots)


@dataclass(eq=False)
class RingStatement(TileStatement):
    ring: Ring

    result_fields: ClassVar[tuple[str, ...]] = ()
    has_effect = True

    def operation(self, printer: ir.Printer) -> str:
        return f"{type(self).__name__.lower()} {self.ring.name}"


@dataclass(eq=False)
class Open(RingStatement):
    """Claim the memory of a ring that has no producer."""


@dataclass(eq=False)
class Fetch(RingStatement):
    """Start filling the next stage, if `guard` holds."""

    transfers: tuple[Transfer, ...]
    guard: ir.Expr = ir.TRUE
    expression_fields = ("transfers", "guard")

    def operation(self, printer: ir.Printer) -> str:
        parts = [
            f"{'TMA of ' if x.view else ''}{x.access.describe(printer)}" for x in self.transfers
        ]
        guard = "" if self.guard is ir.TRUE else f" if {printer.expr(self.guard)}"
        return f"{super().operation(printer)} of {self.ring.stages}: {'; '.join(parts)}{guard}"


@dataclass(eq=False)
class Await(RingStatement):
    """Wait until the next stage is full, and name its tiles."""

    outputs: tuple[TileValue, ...]
    result_fields = ("outputs",)


@dataclass(eq=False)
class Recall(RingStatement):
    """Name the tiles of the stage that was last waited for."""

    outputs: tuple[TileValue, ...]

    result_fields = ("outputs",)


@dataclass(eq=False)
class Release(RingStatement):
    """Hand the oldest stage back to the producer, if `guard` holds."""

    guard: ir.Expr = ir.TRUE
    expression_fields = ("guard",)


@dataclass(eq=False)
class Close(RingStatement):
    """End the use of a ring that has no producer. After a `break`, it `has_leftovers` in flight."""

    has_leftovers: bool = False


@dataclass(eq=False)
class Send(TileStatement):
    """Hand the producer a number that was computed from tiles."""

    number: ir.Expr
    mailbox: int

    result_fields = ()
    expression_fields = ("number",)
    has_effect = True


@dataclass(eq=False)
class Receive(TileStatement):
    """In the producer, wait for the number of a `Send`."""

    result: ir.Symbol
    mailbox: int


@dataclass(eq=False)
class TmaStore(TileStatement):
    """Send a tile out through shared memory if `guard` holds, a box of `view` at a time."""

    value: TileValue
    view: TensorView
    guard: ir.Expr
    piece: BitLayout
    """Of one box, among the threads that write it: a warp, or all."""
    is_per_warp: bool
    shared: SharedLayout
    may_overwrite: bool = False
    """Whether an earlier iteration may have stored to the same place, and so has to land first."""
    in_place: frozenset[object] = frozenset()
    """The buffers that threads read, and that it overwrites in a call in place."""
    is_deferred: bool = False
    """Whether it only takes the tile, whose pieces `SendPiece` then sends."""

    result_fields = ()
    expression_fields = ("value", "view", "guard")
    has_effect = True

    def operation(self, printer: ir.Printer) -> str:
        origin = ", ".join(map(printer.expr, self.view.origin))
        return f"store {printer.name(self.value)} by TMA to {self.view.name}[{origin}]"


@dataclass(eq=False)
class SendPiece(TileStatement):
    """Send the next piece of the deferred store, if one is left, or `all_left`."""

    all_left: bool

    result_fields = ()
    has_effect = True


@dataclass(eq=False)
class WaitDots(TileStatement):
    """Wait for all but the newest `pending` products, which may have read `operands_read`."""

    pending: int
    operands_read: tuple[TileValue, ...]
    result_fields = ()
    has_effect = True

    def operation(self, printer: ir.Printer) -> str:
        return f"wait until {self.pending} dots are running"


@dataclass(eq=False)
class Turn(TileStatement):
    """In ping-pong, a warpgroup waits for its turn at the tensor cores, or passes it on."""

    action: str
    """ "wait", "pass", or "start" and "finish" round the loop."""
    result_fields = ()
    has_effect = True

    def operation(self, printer: ir.Printer) -> str:
        return f"ping-pong {self.action}"
