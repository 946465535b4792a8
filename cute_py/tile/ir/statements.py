"""The statements that a front end builds a tile kernel from.

They stand in the bodies of the IR's own loops and branches, among thread-level statements. All
threads of a block run each of them together.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from cute_py import ir
from cute_py.errors import SourceLine
from cute_py.hardware import Space
from cute_py.ir.passes import Cloner
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.values import TileValue, TileVariable, symbols_in, tiles_in
from cute_py.tile.layouts.bits import BitLayout, Shape
from cute_py.tile.layouts.mma import MmaPlan
from cute_py.tile.layouts.public import LayoutLike


@dataclass(eq=False)
class TileStatement(ir.Statement):
    """A step of the whole block."""

    result_fields: ClassVar[tuple[str, ...]] = ("result",)
    has_effect: ClassVar[bool] = False
    """Whether it stays even if nothing uses its results."""

    def results(self) -> list[ir.Symbol]:
        return [x for x in self._fields(self.result_fields) if isinstance(x, ir.Symbol)]

    def expressions(self) -> list[ir.Expr]:
        return list(self._fields(self.expression_fields))

    def _fields(self, names: Iterable[str]) -> Iterator[ir.Expr]:
        for name in names:
            value = getattr(self, name)
            for part in value if isinstance(value, tuple) else [value]:
                if part is not None:
                    yield from [part] if isinstance(part, ir.Expr) else part.expressions()

    def operands(self) -> list[TileValue]:
        """Return the tiles that it reads."""
        return tiles_in(*self.expressions())

    def tiles(self) -> list[TileValue]:
        """Return the tiles that it defines."""
        return [x for x in self.results() if isinstance(x, TileValue)]

    def describe(self, printer: ir.Printer) -> str:
        text = self.operation(printer)
        results = ", ".join(_typed(printer, x) for x in self.results())
        return f"{results} = {text}" if results else text

    def operation(self, printer: ir.Printer) -> str:
        """Return its line in a listing, without its results."""
        return f"{type(self).__name__.lower()}({_listed(printer, self.expressions())})"


def _typed(printer: ir.Printer, value: ir.Symbol) -> str:
    if not isinstance(value, TileValue):
        return printer.typed(value)
    text = f"{printer.typed(value)}{list(value.shape)}"
    if value.shared:
        return f"{text} in shared memory"
    return f"{text} as {value.layout.tv}" if value.layout else text


def _listed(printer: ir.Printer, exprs: Iterable[ir.Expr]) -> str:
    return ", ".join(map(printer.expr, exprs))


@dataclass(frozen=True, eq=False)
class Function:
    """Scalar code: `values`, once `body` has run. Its `parameters` are bound at each use."""

    values: tuple[ir.Expr, ...]
    body: Sequence[ir.Statement] = ()
    parameters: tuple[ir.Symbol, ...] = ()

    def expressions(self) -> list[ir.Expr]:
        """Return what it takes from outside."""
        if not (self.body or self.parameters):
            return list(self.values)
        statements = list(ir.walk(list(self.body)))
        own = {*self.parameters, *(x for statement in statements for x in statement.results())}
        own |= {x.index for x in statements if isinstance(x, ir.For | ir.ForEach)}
        roots = [x for statement in statements for x in statement.expressions()]
        return [x for x in symbols_in(*self.values, *roots) if x not in own]

    def substituted(self, function: Callable[[ir.Expr], ir.Expr]) -> Function:
        if not (self.body or self.parameters):
            return Function(tuple(map(function, self.values)))
        cloner = Cloner({x: function(x) for x in self.expressions()})
        body = cloner.body(self.body)
        return Function(cloner.part(self.values), body, self.parameters)

    @property
    def has_effect(self) -> bool:
        return any(
            isinstance(x, ir.Assert) or (isinstance(x, ir.Call) and x.instruction.effects.volatile)
            for x in ir.walk(list(self.body))
        )


@dataclass(eq=False)
class Map(TileStatement):
    """Compute formulas for each element. The function's body only runs where `mask` holds."""

    outputs: tuple[TileValue, ...]
    function: Function
    sources: tuple[TileValue, ...] = ()
    """The tiles that it was computed from, even if the formulas have been simplified since."""
    mask: ir.Expr = ir.TRUE
    updates: tuple[ir.Expr, ...] = ()
    """The accumulator that it may be the next value of, which stays where an addend is missing.

    Any further ones are earlier values of that, as at the start of the iteration.
    """
    settles: tuple[int, ...] = ()
    """The axes along which just those elements are there for which `exists` holds."""
    exists: ir.Expr = ir.TRUE
    splices: int | None = None
    """The axis, from the end, along which its `select` puts two tiles end to end."""
    pin: LayoutLike | None = None
    is_free: bool = False
    """Whether to refuse `pin` if it moves elements between threads."""
    result_fields = ("outputs",)
    expression_fields = ("function", "sources", "mask", "exists")

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @staticmethod
    def of(result: TileValue, formula: ir.Expr, line: SourceLine | None) -> Map:
        return Map((result,), Function((formula,)), line=line)

    def operation(self, printer: ir.Printer) -> str:
        function = self.function
        if function.body:
            return f"map({_listed(printer, function.expressions())})"
        return _listed(printer, function.values)


@dataclass(eq=False)
class Exists(TileStatement):
    """Tell which elements of `source` are there, as far as `axes` decide that."""

    result: TileValue
    source: TileValue
    axes: tuple[int, ...]
    counts_fill: bool = True
    expression_fields = ("source",)


@dataclass(eq=False)
class Take(TileStatement):
    """Give each element that of `source` at `indices`. One that is out of range is arbitrary."""

    result: TileValue
    source: TileValue
    indices: tuple[ir.Expr, ...]
    expression_fields = ("source", "indices")

    def operation(self, printer: ir.Printer) -> str:
        return f"{printer.name(self.source)}[{_listed(printer, self.indices)}]"


@dataclass(eq=False)
class Extract(TileStatement):
    """Give all threads the number in a tile of one element."""

    result: ir.Symbol
    source: TileValue
    expression_fields = ("source",)


class Staging(NamedTuple):
    """A user's request that a loop's load comes through shared memory."""

    stages: int | None
    instruction: str | None


@dataclass(frozen=True)
class Extent:
    """How long a tensor is along some axes, which is equal for the tiles that lie end to end."""

    tensor: Hashable
    length: Hashable = None


@dataclass(frozen=True)
class Edge:
    """The part of a load's mask that says where its tensor ends along `axes`."""

    test: ir.Expr
    axes: frozenset[int]
    extent: Extent
    is_of_index: bool = False
    """Whether it is the range of a gather's index, and so may leave holes anywhere."""

    def substituted(self, function: Callable[[ir.Expr], ir.Expr]) -> Edge:
        return replace(self, test=function(self.test))


@dataclass(eq=False)
class Load(TileStatement):
    """Read memory. Where the mask is false, the tile has `fill`, or with None no element."""

    result: TileValue
    access: Access
    fill: ir.Expr | None = None
    sources: tuple[TileValue, ...] = ()
    edges: tuple[Edge, ...] = ()
    pin: LayoutLike | None = None
    route: BitLayout | None = None
    """The layout in which threads access the memory."""
    name: str = "load"
    staging: Staging | None = None
    sharers: tuple[int, ...] = (1, 1, 1)
    """How many blocks of the cluster, along each of its axes, load the same tile."""
    expression_fields = ("access", "fill", "sources")

    def operation(self, printer: ir.Printer) -> str:
        fill = "" if self.fill is None else f" else {printer.expr(self.fill)}"
        return f"load {self.access.describe(printer)}{fill}"

    def memory_effects(self) -> list[ir.MemoryEffect]:
        return _effects(self.access, False)


@dataclass(eq=False)
class Prefetch(TileStatement):
    """Ask the L2 cache for some memory. That cache is coherent, so nothing depends on it."""

    access: Access
    result_fields = ()
    expression_fields = ("access",)
    has_effect = True

    def operation(self, printer: ir.Printer) -> str:
        return f"prefetch {self.access.describe(printer)}"


class Atomic(NamedTuple):
    """A method of `cute.atomic`, with its order and scope."""

    name: str
    order: str = "relaxed"
    scope: str | None = None

    @property
    def acquires(self) -> bool:
        return self.order in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.order in ("release", "acq_rel")


@dataclass(eq=False)
class Store(TileStatement):
    """Write the last of `values`. An atomic gives the old elements as `result`."""

    access: Access
    values: tuple[TileValue, ...]
    atomic: Atomic | None = None
    result: TileValue | None = None
    sources: tuple[TileValue, ...] = ()
    skips_missing: bool = False
    pin: LayoutLike | None = None
    route: BitLayout | None = None
    name: str = "store"
    expression_fields = ("access", "values", "sources")
    has_effect = True

    def operation(self, printer: ir.Printer) -> str:
        name = self.atomic.name if self.atomic else "store"
        return f"{name} {_listed(printer, self.values)} to {self.access.describe(printer)}"

    def memory_effects(self) -> list[ir.MemoryEffect]:
        effects = _effects(self.access, True)
        if self.atomic and self.atomic.order != "relaxed":
            # Other blocks may read any memory after a release, and have written any by an acquire.
            effects.append(ir.MemoryEffect(None, Space.GLOBAL, "generic", self.atomic.acquires))
        return effects


def _effects(access: Access, writes: bool) -> list[ir.MemoryEffect]:
    space: Space = access.engine.space
    return [ir.MemoryEffect(x, space, "generic", writes) for x in access.engine.candidates]


@dataclass(eq=False)
class Fold(TileStatement):
    """What reductions and scans share. `combine` takes the earlier elements and then the later."""

    outputs: tuple[TileValue, ...]
    sources: tuple[TileValue, ...]
    axes: tuple[int, ...]
    combine: Function
    name: str
    identity: ir.Expr | None = None
    """Given for the built-in operations, which are commutative too."""
    result_fields = ("outputs",)
    expression_fields = ("sources", "combine")

    def operation(self, printer: ir.Printer) -> str:
        return f"{self.name}({_listed(printer, self.sources)}) along {list(self.axes)}"


@dataclass(eq=False)
class Reduce(Fold):
    """Combine along `axes`, which keep an extent of 1."""


@dataclass(eq=False)
class Scan(Fold):
    """Combine each element with those before it, along one axis whose extent is a power of two."""

    reverse: bool = False


@dataclass(eq=False)
class AllGather(TileStatement):
    """Stack the tiles that the blocks of the cluster have as each of `sources`."""

    outputs: tuple[TileValue, ...]
    sources: tuple[TileValue, ...]
    result_fields = ("outputs",)
    expression_fields = ("sources",)


@dataclass(eq=False)
class Sort(TileStatement):
    """Put integer keys in lexicographic order along an axis, and keep as many as `outputs` have.

    Both extents are powers of two.
    """

    outputs: tuple[TileValue, ...]
    sources: tuple[TileValue, ...]
    axis: int
    result_fields = ("outputs",)
    expression_fields = ("sources",)


@dataclass(eq=False)
class Dot(TileStatement):
    """Multiply two matrices along their axes `k_axes`, and add `acc`."""

    result: TileValue
    a: TileValue
    b: TileValue
    acc: TileValue | None = None
    k_axes: tuple[int, int] = (1, 0)
    instruction: str | None = None
    warps: tuple[int, int] | None = None
    plan: MmaPlan | None = None
    guard: ir.Expr = ir.TRUE
    """Where it is false, the result is `acc`."""

    expression_fields = ("a", "b", "acc", "guard")

    @property
    def sizes(self) -> tuple[int, int, int]:
        """(M, N, K)."""
        m, n = self.result.shape
        return m, n, self.a.shape[self.k_axes[0]]

    def wanted_layouts(self) -> Iterator[tuple[TileValue, BitLayout]]:
        """Yield the operands in registers, each with the layout that the instruction takes."""
        assert self.plan and self.result.layout
        for side, (operand, k_axis) in enumerate(zip((self.a, self.b), self.k_axes, strict=True)):
            if not operand.shared:
                yield operand, self.plan.layout("ab"[side ^ self.plan.is_swapped], k_axis == 0)
        if self.acc:
            yield self.acc, self.result.layout

    def operation(self, printer: ir.Printer) -> str:
        by = f" by {self.plan}" if self.plan else ""
        return f"dot({_listed(printer, self.expressions())}) along {list(self.k_axes)}{by}"


@dataclass(eq=False)
class ToShared(TileStatement):
    """Copy a tile to shared memory."""

    result: TileValue
    source: TileValue
    expression_fields = ("source",)


@dataclass(eq=False)
class ToThreads(TileStatement):
    """Show a tile to thread-level code: in `registers`, or from `result` on in `buffer`."""

    source: TileValue
    registers: ir.Registers | None = None
    buffer: ir.SharedBuffer | None = None
    result: ir.Symbol | None = None
    expression_fields = ("source",)
    has_effect = True

    def storage(self) -> list[ir.Registers]:
        return [self.registers] if self.registers else []

    def divergent_storage(self) -> list[ir.Registers]:
        return self.storage()


@dataclass(eq=False)
class FromThreads(TileStatement):
    """Make a tile of each thread's `registers`, which include the padding of its pinned layout."""

    result: TileValue
    registers: ir.Registers
    storage_fields = ("registers",)


@dataclass(eq=False)
class DeclareTile(ir.Declare):
    """Declare a `TileVariable`."""

    registers: TileVariable

    def describe(self, printer: ir.Printer) -> str:
        return f"var {printer.typed(self.registers)}{list(self.registers.shape)}"


@dataclass(eq=False)
class ReadTile(TileStatement):
    """Take a snapshot of a variable."""

    result: TileValue
    variable: TileVariable
    storage_fields = ("variable",)

    def operation(self, printer: ir.Printer) -> str:
        return printer.name(self.variable)


@dataclass(eq=False)
class WriteTile(TileStatement):
    """Set a variable."""

    variable: TileVariable
    source: TileValue
    result_fields = ()
    expression_fields = ("source",)
    storage_fields = ("variable",)

    def operation(self, printer: ir.Printer) -> str:
        return f"{printer.name(self.variable)} <- {printer.name(self.source)}"


def is_async(statement: ir.Statement) -> bool:
    """Return whether a statement is a product that runs on while its threads do."""
    return isinstance(statement, Dot) and statement.plan is not None and statement.plan.is_async


def has_operands_in_place(dot: Dot) -> bool:
    """Return whether a product needs no element from another thread."""
    return all(x.layout and x.layout.threads == own.threads for x, own in dot.wanted_layouts())


def tile_statements(body: list[ir.Statement]) -> Iterator[TileStatement]:
    """Yield the tile statements of `body`, nested ones too."""
    return (x for x in ir.walk(body) if isinstance(x, TileStatement))


def definitions(body: list[ir.Statement]) -> dict[ir.Expr, TileStatement]:
    """Return the statement that defines each tile."""
    return {tile: statement for statement in tile_statements(body) for tile in statement.tiles()}


def users(body: list[ir.Statement]) -> dict[ir.Expr, list[TileStatement]]:
    """Return the statements that read each tile."""
    found: dict[ir.Expr, list[TileStatement]] = {x: [] for x in definitions(body)}
    for statement in tile_statements(body):
        for tile in statement.operands():
            found.setdefault(tile, []).append(statement)
    return found


def bodies_in(body: list[ir.Statement]) -> Iterator[list[ir.Statement]]:
    """Yield `body` and all those nested in it, inner ones first."""
    for statement in list(body):
        for nested in statement.bodies:
            yield from bodies_in(nested)
    yield body
