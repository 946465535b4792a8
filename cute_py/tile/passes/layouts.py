"""Choosing each tile's layout in registers, by cost.

Tiles that are the same elements under other names, as an elementwise operation's are, form a group
with one layout. Each group in turn takes the candidate that costs least: in its own statements, and
in conversions to and from the groups that have theirs. Later sweeps mend early guesses.
"""

from __future__ import annotations

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import cute_py as cute
from cute_py import ir
from cute_py.analysis import ceil_log2
from cute_py.errors import at_line
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES, Space
from cute_py.ir.passes import Body, expand
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.liveness import Node
from cute_py.tile.ir.schedule import Fetch
from cute_py.tile.ir.takes import is_excerpt, renaming_of
from cute_py.tile.ir.values import TileValue, tiles_in
from cute_py.tile.layouts import costs
from cute_py.tile.layouts.bits import (
    BasisMap,
    BitLayout,
    bits_of,
    broadcast_names,
    coalesced,
    fitted,
)
from cute_py.tile.layouts.public import LayoutLike, as_bits, shown
from cute_py.tile.layouts.shared import SharedLayout
from cute_py.tile.program import Program

_ITERATIONS = 8  # that a loop is taken to have
_SWEEPS = 2
_MAX_ELEMENTS = 2048  # of a thread, which would spill long before


def choose_layouts(program: Program) -> None:
    """Give each tile in registers a layout, and each access to global memory its route."""
    program.body = expand(program.body, _with_register_operands)
    statements = list(tiles.tile_statements(program.body))
    for statement in statements:
        with at_line(statement.line):
            _apply_pin(statement, program.threads)
    graph = _Graph(program)
    graph.add(program.body, 1)
    _Chooser(graph).run()
    for statement in statements:
        with at_line(statement.line):
            _settle(statement)


def pattern_of(access: Access, writes: bool) -> costs.Pattern:
    is_global = access.engine.space is Space.GLOBAL
    dtype = access.engine.dtype
    vector = access.interior.access.vector
    return costs.Pattern(dtype, access.axis, vector, access.is_contiguous, is_global, writes)


def fetch_route(access: Access, threads: int) -> BitLayout:
    """Return the layout in which threads copy a tile to shared memory."""
    line = ceil_log2(access.engine.dtype.count_in(LINE_BYTES) // access.vector)
    return coalesced(access.shape, access.axis, access.vector, threads, line).sorted_for(
        access.axis
    )


def _with_register_operands(statement: ir.Statement) -> Body:
    """Read shared tiles into registers, for the statements that work on those."""
    if not isinstance(statement, tiles.TileStatement):
        return [statement]
    copies: Body = []

    def held(value: TileValue, pin: LayoutLike | None = None) -> TileValue:
        if not value.shared and pin is None:
            return value
        result = value.like()
        copies.append(tiles.Map((result,), tiles.Function((value,)), pin=pin, line=statement.line))
        return result

    if isinstance(statement, tiles.Fold | tiles.Sort | tiles.AllGather):
        statement.sources = tuple(map(held, statement.sources))
    elif isinstance(statement, tiles.Store):
        statement.values = tuple(held(x, statement.pin) for x in statement.values)
    elif isinstance(statement, tiles.ToShared | tiles.WriteTile | tiles.Extract):
        statement.source = held(statement.source)
    elif isinstance(statement, tiles.Dot) and statement.acc:
        statement.acc = held(statement.acc)
    return [*copies, statement]


def _apply_pin(statement: tiles.TileStatement, threads: int) -> None:
    if isinstance(statement, tiles.Map | tiles.Load) and statement.pin is not None:
        (result,) = statement.tiles()
        result.layout = as_bits(result.shape, statement.pin, threads)


def _settle(statement: tiles.TileStatement) -> None:
    """Choose an access's route, and refuse what the layouts do not allow."""
    for tile in statement.tiles():
        if tile.layout and tile.layout.count > _MAX_ELEMENTS:
            raise cute.TraceError(
                f"each thread would hold {tile.layout.count} elements of this tile of "
                f"{tile.shape}, but the most is {_MAX_ELEMENTS}",
                "Use smaller tiles, or a larger `block=`.",
            )
    if isinstance(statement, tiles.Load | tiles.Store):
        writes = isinstance(statement, tiles.Store)
        layout = (
            statement.values[-1] if isinstance(statement, tiles.Store) else statement.result
        ).layout
        assert layout
        _, route = costs.best_route(layout, pattern_of(statement.access, writes))
        statement.route = (
            route if statement.pin is None else layout.sorted_for(statement.access.axis)
        )
    elif isinstance(statement, tiles.Map) and statement.is_free:
        (source,), (result,) = statement.operands(), statement.outputs
        if source.layout and result.layout and source.layout.threads != result.layout.threads:
            raise cute.TraceError(
                f"going from {shown(source.layout)} to {shown(result.layout)} moves elements "
                "between threads, which is not free",
                "Print the kernel's `.choices(...)` to see where the first layout comes from.",
            )


class _Link(NamedTuple):
    """Two tiles that meet for free if `part` has the projection of `whole`'s layout."""

    part: Node
    whole: Node
    names: BasisMap
    """From the bits of `whole` to those of `part`."""
    weight: float
    makes_part: bool = False

    @property
    def is_bijective(self) -> bool:
        return len(bits_of(self.whole.shape)) == len(self.names) == len(bits_of(self.part.shape))

    def cost(self, part: BitLayout | None, whole: BitLayout | None) -> float:
        """Return the conversion's cost. Where a side is still open, guess what this one forces."""
        if whole is None:
            assert part
            return self.weight * costs.conversion(part, self.beside(part), self.part.dtype)
        projected = whole.renamed(self.part.shape, self.names)
        if part is None:  # A broadcast operand has to be loaded or computed for each register.
            return self.weight * 2 * projected.count * (not self.makes_part)
        ends = (projected, part) if self.makes_part else (part, projected)
        return self.weight * costs.conversion(*ends, self.part.dtype)

    def beside(self, part: BitLayout) -> BitLayout:
        """Return a layout near `part` in which the bits that `whole` lacks count registers."""
        return part.with_register_bits({*bits_of(part.shape)} - {*self.names.values()})

    def upward(self, part: BitLayout) -> BitLayout:
        """Return a layout of `whole` that suits that of `part`."""
        return self.beside(part).renamed(self.whole.shape, {b: a for a, b in self.names.items()})


@dataclass(eq=False)
class _Wishes:
    """What one tile's own statements cost in a layout, and the layouts that they suggest."""

    costs: list[tuple[float, Callable[[BitLayout], float]]] = field(default_factory=list)
    seeds: list[BitLayout] = field(default_factory=list)
    links: list[_Link] = field(default_factory=list)


class _Graph:
    def __init__(self, program: Program) -> None:
        self.threads = program.threads
        self._users = tiles.users(program.body)
        self.nodes: dict[Node, _Wishes] = defaultdict(_Wishes)
        self._weight = 1.0

    def add(self, body: Body, weight: float) -> None:
        for statement in body:
            self._weight = weight
            if isinstance(statement, tiles.TileStatement):
                for tile in statement.tiles():
                    if not tile.shared:
                        self.nodes[tile]
                self._statement(statement)
            is_loop = isinstance(statement, ir.For | ir.Loop)
            for nested in statement.bodies:
                self.add(nested, weight * _ITERATIONS if is_loop else weight)

    def _cost(self, node: Node, cost: Callable[[BitLayout], float], *seeds: BitLayout) -> None:
        self.nodes[node].costs.append((self._weight, cost))
        self.nodes[node].seeds += seeds

    def _link(
        self, part: Node, whole: Node, names: BasisMap | None = None, makes_part: bool = False
    ) -> None:
        names = broadcast_names(whole.shape, part.shape) if names is None else names
        if isinstance(part, TileValue) and part.shared:
            pattern = _shared_pattern(part.shared, False)
            # Its readers mostly agree on a layout, and then read it once.
            share = 1 / len(self._users[part])
            self._cost(whole, lambda x: share * costs.access(x.renamed(part.shape, names), pattern))
            if part.shape == whole.shape:
                self.nodes[whole].seeds += self._rows(whole, pattern.axis, pattern.vector)
            return
        link = _Link(part, whole, names, self._weight, makes_part)
        self.nodes[part].links.append(link)
        self.nodes[whole].links.append(link)

    def _wants(self, node: TileValue, layout: BitLayout) -> None:
        if not node.shared:
            self._cost(node, lambda own: costs.conversion(own, layout, node.dtype), layout)

    def _rows(self, node: Node, axis: int, vector: int) -> list[BitLayout]:
        """Return layouts with vectors along `axis`, from all threads along it to few."""
        most = min(ceil_log2(node.shape[axis]), ceil_log2(self.threads))
        counts = range(most, -1, -1)
        return [coalesced(node.shape, axis, vector, self.threads, count) for count in counts]

    def _access(self, node: Node, access: Access, writes: bool) -> None:
        pattern = pattern_of(access, writes)
        seeds = self._rows(node, access.axis, pattern.vector)
        self._cost(node, lambda layout: costs.best_route(layout, pattern)[0], *seeds)
        for operand in tiles_in(*access.expressions()):
            self._link(operand, node)

    def _blocked(self, node: Node, axis: int) -> list[BitLayout]:
        """Return layouts in which a thread has long runs along `axis`."""
        share = max(math.prod(node.shape) // self.threads, 1)
        runs = [1 << i for i in range(2, ceil_log2(share) + 1)]
        return [coalesced(node.shape, axis, run, self.threads) for run in runs]

    @functools.singledispatchmethod
    def _statement(self, statement: tiles.TileStatement) -> None:
        """The others cost the same in any layout."""

    @_statement.register
    def _map(self, statement: tiles.Map) -> None:
        result, *others = statement.outputs
        work = max(sum(bool(x.args) for x in statement.function.values), 1)
        self._cost(result, lambda layout: work * layout.count)
        for operand in (*others, *statement.operands()):
            self._link(operand, result)

    @_statement.register
    def _take(self, take: tiles.Take) -> None:
        if renaming := renaming_of(take):
            if is_excerpt(take, renaming):
                return self._link(take.result, take.source, renaming.inverse, makes_part=True)
            return self._link(take.source, take.result, renaming.names)
        self._cost(take.result, lambda layout: 3 * layout.count)
        for operand in tiles_in(*take.indices):
            self._link(operand, take.result)

    @_statement.register
    def _load(self, load: tiles.Load) -> None:
        self._access(load.result, load.access, False)

    @_statement.register
    def _store(self, store: tiles.Store) -> None:
        self._access(store.values[-1], store.access, True)
        for other in (*store.values[:-1], *store.tiles()):
            self._link(other, store.values[-1])

    @_statement.register
    def _fetch(self, fetch: Fetch) -> None:
        for transfer in fetch.transfers:
            for operand in tiles_in(*transfer.expressions()):
                self._wants(
                    operand, fetch_route(transfer.access, self.threads).projected(operand.shape)
                )

    @_statement.register
    def _fold(self, fold: tiles.Fold) -> None:
        source, *others = fold.sources
        is_scan = isinstance(fold, tiles.Scan)
        is_commutative = fold.identity is not None and not is_scan
        work = len(fold.sources) * (3 if is_scan else 1)
        seeds = [] if is_commutative else self._blocked(source, fold.axes[-1])
        self._cost(source, lambda x: costs.fold(x, fold.axes, is_commutative, work), *seeds)
        for other in others:
            self._link(other, source)
        for result in fold.outputs:
            self._link(result, source, makes_part=True)

    @_statement.register
    def _all_gather(self, gather: tiles.AllGather) -> None:
        for result in gather.outputs:
            pattern = costs.Pattern(result.dtype, len(result.shape) - 1, 1, True, False, False)
            self._cost(result, functools.partial(costs.access, pattern=pattern))

    @_statement.register
    def _sort(self, sort: tiles.Sort) -> None:
        source, *others = sort.sources
        kept = sort.outputs[0].shape[sort.axis]
        seeds = self._blocked(source, sort.axis) + self._rows(source, sort.axis, kept)
        self._cost(source, lambda x: costs.sort(x, sort.axis, kept, len(sort.sources)), *seeds)
        for other in others:
            self._link(other, source)
        for result in sort.outputs:
            self._link(result, source, makes_part=True)

    @_statement.register
    def _dot(self, dot: tiles.Dot) -> None:
        for operand, layout in dot.wanted_layouts():
            self._wants(operand, layout)

    @_statement.register
    def _to_shared(self, statement: tiles.ToShared) -> None:
        assert statement.result.shared
        pattern = _shared_pattern(statement.result.shared, True)
        seeds = self._rows(statement.source, pattern.axis, pattern.vector)
        self._cost(statement.source, lambda layout: costs.access(layout, pattern), *seeds)

    @_statement.register
    def _read(self, read: tiles.ReadTile) -> None:
        self._link(read.variable, read.result)

    @_statement.register
    def _write(self, write: tiles.WriteTile) -> None:
        self._link(write.source, write.variable)


def _shared_pattern(shared: SharedLayout, writes: bool) -> costs.Pattern:
    axis = shared.axis or 0
    vector = math.gcd(shared.dtype.count_in(VECTOR_BYTES), shared.shape[axis])
    return costs.Pattern(shared.dtype, axis, vector, True, False, writes)


class _Group:
    """Tiles with one layout, and the names in each of the first one's bits."""

    def __init__(self, root: Node, graph: _Graph) -> None:
        self.root = root
        self.members: dict[Node, BasisMap] = {root: {bit: bit for bit in bits_of(root.shape)}}
        self.links: dict[int, _Link] = {}
        """Those that may need a conversion."""
        pending = [root]
        while pending:
            node = pending.pop()
            for link in graph.nodes[node].links:
                is_part = node is link.part
                other = link.whole if is_part else link.part
                if other.layout is None and link.is_bijective:
                    step = {b: a for a, b in link.names.items()} if is_part else link.names
                    names = {own: step[bit] for own, bit in self.members[node].items()}
                    if other not in self.members:
                        pending.append(other)
                    if self.members.setdefault(other, names) == names:
                        continue
                self.links[id(link)] = link
        self.size = math.prod(root.shape)

    def layouts(self, layout: BitLayout) -> dict[Node, BitLayout]:
        """Return each member's layout, given the first one's."""
        known: dict[object, BitLayout] = {}
        for node, names in self.members.items():
            if (key := (node.shape, *names.values())) not in known:
                known[key] = layout.renamed(node.shape, names)
        return {node: known[node.shape, *names.values()] for node, names in self.members.items()}

    def from_member(self, node: Node, layout: BitLayout) -> BitLayout:
        return layout.renamed(self.root.shape, {b: a for a, b in self.members[node].items()})


class _Chooser:
    def __init__(self, graph: _Graph) -> None:
        self._graph = graph
        self._groups: dict[Node, _Group] = {}
        for node in graph.nodes:
            if node.layout is None and node not in self._groups:
                group = _Group(node, graph)
                self._groups |= dict.fromkeys(group.members, group)

    def run(self) -> None:
        order = []
        for group in self._in_order():
            self._choose(group)
            order.append(group)
        for _ in range(_SWEEPS):
            order.reverse()
            if not sum(self._choose(group) for group in order if group.links):
                break

    def _in_order(self) -> Iterator[_Group]:
        """Yield the groups beside those that have layouts first, and among those the largest."""
        groups = list(dict.fromkeys(self._groups.values()))
        numbers = {group: number for number, group in enumerate(groups)}

        def entry(group: _Group) -> tuple[bool, int, int]:
            ends = (x for link in group.links.values() for x in link[:2])
            return not any(x.layout for x in ends), -group.size, numbers[group]

        queue = sorted(map(entry, groups))
        while queue:
            group = groups[heapq.heappop(queue)[-1]]
            if group.root.layout is None:
                yield group
                for end in (x for link in group.links.values() for x in link[:2] if not x.layout):
                    heapq.heappush(
                        queue, (False, -self._groups[end].size, numbers[self._groups[end]])
                    )

    def _candidates(self, group: _Group) -> list[BitLayout]:
        root = group.root
        found = [root.layout] if root.layout else []
        wanted: set[tuple[int, int]] = set()
        for link in group.links.values():
            if link.part in group.members and link.whole.layout:
                projected = link.whole.layout.renamed(link.part.shape, link.names)
                found.append(group.from_member(link.part, projected))
            if link.whole in group.members and link.part.layout:
                found.append(group.from_member(link.whole, link.upward(link.part.layout)))
            if link.part in group.members:
                named = {*link.names.values()}
                wanted |= {own for own, bit in group.members[link.part].items() if bit not in named}
        for node in group.members:
            found += [
                group.from_member(node, x) for x in dict.fromkeys(self._graph.nodes[node].seeds)
            ]
        last = len(root.shape) - 1
        threads = self._graph.threads
        found.append(coalesced(root.shape, last, root.dtype.count_in(VECTOR_BYTES), threads))
        found.append(_blocked_both_ways(root, threads))
        if wanted:
            found += [layout.with_register_bits(wanted) for layout in found]
        return list(dict.fromkeys(found))

    def _choose(self, group: _Group) -> bool:
        """Give a group its cheapest layout. Return whether that is another than it had."""
        wishes = [(node, self._graph.nodes[node].costs) for node in group.members]

        def cost(layout: BitLayout) -> float:
            own = group.layouts(layout)
            total = sum(weight * of(own[node]) for node, each in wishes for weight, of in each)
            for link in group.links.values():
                total += link.cost(*(own.get(x, x.layout) for x in link[:2]))
            return total + layout.count

        before = group.root.layout
        for node, layout in group.layouts(min(self._candidates(group), key=cost)).items():
            node.layout = layout
        return group.root.layout != before


def _blocked_both_ways(node: Node, threads: int) -> BitLayout:
    """Return a layout in which a thread's elements share their rows and columns, as FMA wants."""
    row = coalesced(node.shape, len(node.shape) - 1, 4, min(threads, 16))
    across = [bit for bit in row.threads if bit and bit[0] == len(node.shape) - 1]
    down = coalesced(node.shape[:-1] or (1,), 0, 4, threads >> len(across))
    return fitted(node.shape, [*across, *down.threads])
