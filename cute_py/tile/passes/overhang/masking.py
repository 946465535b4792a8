"""Keeping missing elements, and a tile's padding, out of reductions, products and scatters.

An element is missing if a load without `fill` had no memory for it, or if it was computed from such
an element. The exception is an accumulator, which stays as it is where an addend is missing. The
pass follows each tile's `Presence`, and masks only what a statement would otherwise take in.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from cute_py import ir
from cute_py.ir.passes import Body, Cloner, map_bodies
from cute_py.tensor import DType, bool_
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.access import slack
from cute_py.tile.ir.statements import Function, Map
from cute_py.tile.ir.values import (
    TileValue,
    TileVariable,
    all_of,
    conjuncts,
    coordinates,
    inside,
    least_shape,
    long_axes,
    tiles_in,
    varying_axes,
)
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.passes.overhang import accumulators
from cute_py.tile.passes.overhang.carried import StartIsNeeded
from cute_py.tile.passes.overhang.dataflow import Dataflow, spans
from cute_py.tile.passes.overhang.presence import (
    Axes,
    Key,
    Presence,
    Term,
    holds,
    joined,
    mask_of,
    terms_of,
)
from cute_py.tile.program import Program


def mask_overhang(program: Program) -> None:
    _complete_sources(program.body)
    keeping: set[Key] = set()
    while True:
        masker = _Masker(program.body, keeping)
        try:
            masker.body(program.body)  # which finds the accumulators
            masker.is_learning = True
            program.body = masker.body(program.body)
        except StartIsNeeded as need:
            assert keeping.isdisjoint(need.args), "a start that is kept cannot be lost"
            keeping.update(need.args)
        else:
            return


def _complete_sources(body: Body) -> None:
    """A front end need only list the sources that its formulas no longer show."""
    for statement in tiles.tile_statements(body):
        if isinstance(statement, Map | tiles.Load | tiles.Store):
            formulas = statement.function if isinstance(statement, Map) else statement.access
            shown = tiles_in(*formulas.expressions())
            statement.sources = tuple(dict.fromkeys((*statement.sources, *shown)))


class _Masker:
    def __init__(self, body: Body, keeping: set[Key]) -> None:
        self._flow = Dataflow(body)
        self._keeping = keeping
        self._presence: dict[ir.Expr, Presence] = {}
        self._reads: dict[TileVariable, TileValue] = {}
        self._order: dict[ir.Expr, int] = {}
        self._made: dict[Hashable, TileValue] = {}
        self._inlined: dict[ir.Expr, ir.Expr] = {}
        self._out: Body = []
        self._statement = ir.Statement()
        self.is_learning = False

    def body(self, body: Body) -> Body:
        """Rewrite each part of a body until what its variables carry is known."""
        outer, result = self._out, []
        for span in spans(body):
            variables = [x.registers for x in span if isinstance(x, tiles.DeclareTile)]
            is_news = True
            while is_news:
                self._rewrite(span)
                learning = variables if self.is_learning else []
                news = [self._flow.carried[x].learn(x.shape, self._order) for x in learning]
                is_news = any(news)
            result += self._out
        self._out = outer
        return result

    def _rewrite(self, statements: Body) -> None:
        self._out = []
        for statement in statements:
            self._statement = statement
            defined = [statement.index] if isinstance(statement, ir.For) else statement.results()
            self._order |= {x: len(self._order) for x in defined if x not in self._order}
            changed = self._visit(copy.copy(statement))
            self._out += [] if changed is None else [changed]

    def _emit(self, statement: ir.Statement) -> None:
        statement.line = self._statement.line
        self._out.append(statement)

    def _new(self, shape: Shape, dtype: DType, *role: Hashable) -> TileValue:
        """Return a tile of this statement's, which is the same in each round."""
        key = self._statement, shape, dtype, *role
        if key not in self._made:
            self._made[key] = TileValue(shape, dtype)
        positions = (self._order[x] for x in self._statement.results())
        self._order.setdefault(self._made[key], next(positions, len(self._order)))
        return self._made[key]

    def _computed(self, shape: Shape, formula: ir.Expr, *role: Hashable) -> TileValue:
        if isinstance(formula, TileValue) and formula.shape == shape:
            return formula
        result = self._new(shape, formula.dtype, formula, *role)
        self._emit(Map.of(result, formula, None))
        return result

    def _of(self, values: Iterable[ir.Expr]) -> Presence:
        return joined(self._presence.get(x, Presence()) for x in values)

    def _masked(self, source: TileValue, axes: Sequence[int], fill: ir.Expr) -> TileValue:
        """Return `source` with `fill` in its padding and where it has no element, along `axes`."""
        is_zero = isinstance(fill, ir.Const) and not fill.value
        own = self._presence[source].along(_from_end(axes, source.shape))
        tests = [x.test for x in own if not (is_zero and x.is_zero)]
        if not (is_zero and self._is_loaded(source)):
            tests.append(inside(source.shape, axes))
        return self._computed(source.shape, ir.build("select", mask_of(tests), source, fill))

    def _zeroed(self, operand: TileValue, k_axis: int, others: Sequence[Term]) -> TileValue:
        """Return a product's operand with zeros where it has no element along K, or by `others`.

        A product reads no padding, but what `place_products` adds and zeroes.
        """
        presence = self._presence[operand]
        own = presence.along(_from_end([k_axis], operand.shape))
        own += [x for x in presence.terms if replace(x, is_zero=False) in others]
        mask = mask_of(x.test for x in own if not x.is_zero)
        zero = ir.constant(0, operand.dtype)
        return self._computed(operand.shape, ir.build("select", mask, operand, zero))

    def _is_loaded(self, value: TileValue) -> bool:
        """Return whether a tile's padding has the zeros that a load leaves there."""
        statement = self._flow.definitions.get(value)
        return isinstance(statement, tiles.Load) and statement.fill is None

    @functools.singledispatchmethod
    def _visit(self, statement: ir.Statement) -> ir.Statement | None:
        for result in statement.results():
            if isinstance(result, TileValue):
                self._presence[result] = Presence((), long_axes(result.shape))
        return map_bodies(statement, self.body)

    @_visit.register
    def _load(self, load: tiles.Load) -> ir.Statement:
        edges = [Term(x.test, x.axes, x.extent, is_edge=not x.is_of_index) for x in load.edges]
        known = {part for edge in load.edges for part in conjuncts(edge.test)}
        rest = all_of(x for x in conjuncts(load.access.mask) if x not in known)
        has_fill = load.fill is not None
        own = (*edges, *terms_of(rest, load.line))
        terms = [replace(x, is_zero=not has_fill, is_fill=has_fill) for x in own]
        # Nothing is read for a missing index, so a product can take the zeros as they are.
        of_indices = self._of(load.sources).terms
        inherited = [replace(x, is_zero=not (has_fill or x.is_fill)) for x in of_indices]
        shape = load.result.shape
        self._presence[load.result] = Presence((*terms, *inherited), long_axes(shape))
        access = load.access.masked(holds(inherited), inside(shape))
        return replace(load, access=access, sources=(), edges=())

    @_visit.register
    def _store(self, store: tiles.Store) -> ir.Statement:
        shape = store.access.shape
        needed = self._of([*store.sources, *store.values]).terms if store.skips_missing else ()
        access = store.access.masked(holds(needed))
        if store.result:
            terms = (replace(x, is_zero=True) for x in terms_of(access.mask, store.line))
            self._presence[store.result] = Presence(tuple(terms), long_axes(shape))
        return replace(store, access=access.masked(inside(shape)), sources=())

    @_visit.register
    def _exists(self, query: tiles.Exists) -> ir.Statement:
        axes = _from_end(query.axes, query.source.shape)
        terms = self._presence[query.source].terms
        own = (x if query.counts_fill else replace(x, is_fill=False) for x in terms)
        self._inlined[query.result] = test = holds(x for x in own if x.matters_along(axes))
        self._presence[query.result] = Presence()
        return Map.of(query.result, test, query.line)

    @_visit.register
    def _map(self, statement: Map) -> ir.Statement:
        answers = {x: self._inlined[x] for x in statement.operands() if x in self._inlined}
        inline = Cloner(answers).expr
        function = statement.function.substituted(inline) if answers else statement.function
        presence = self._of(statement.sources)
        mask: ir.Expr = ir.TRUE
        if function.body:
            mask = all_of([holds(presence.terms), inside(statement.shape)])
        if len(statement.outputs) == 1:
            value, presence = accumulators.combined(function.values[0], statement, self._presence)
            for old in (x for x in statement.updates if self._flow.depends(statement, x)):
                lacking, presence = self._updated(presence, self._before(old))
                value = accumulators.unless_missing(value, lacking, old, self._presence)
                self._flow.note_accumulator(old)
            function = replace(function, values=(value,))
            if answers and answers.keys() == set(statement.operands()) and not function.body:
                self._inlined[statement.outputs[0]] = value
        axes = _from_end(statement.settles, statement.shape)
        kept = [x for x in presence.terms if not (axes and x.matters_along(axes))]
        terms = (*kept, *terms_of(inline(statement.exists), statement.line))
        self._presence |= dict.fromkeys(statement.outputs, presence._replace(terms=terms))
        return replace(
            statement, function=function, mask=mask, sources=(), updates=(), exists=ir.TRUE
        )

    def _updated(self, presence: Presence, earlier: Presence) -> tuple[list[Term], Presence]:
        lacking, presence = accumulators.updated(presence, earlier, self._keeping)
        for term in earlier.terms:
            if term.lost_start and any(x.axes and x.axes <= term.axes for x in lacking):
                raise StartIsNeeded(term.lost_start)
        return lacking, presence

    def _before(self, old: ir.Expr) -> Presence:
        return self._presence[old] if old in self._presence else self._of(tiles_in(old))

    @_visit.register
    def _to_shared(self, statement: tiles.ToShared) -> ir.Statement:
        self._presence[statement.result] = self._presence[statement.source]
        return statement

    @_visit.register
    def _take(self, take: tiles.Take) -> ir.Statement:
        source = self._presence[take.source]
        places = zip(coordinates(take.source.shape), take.indices, strict=True)
        cloner = Cloner({old: new for old, new in places if not isinstance(old, ir.Const)})

        def moved(axes: Axes) -> Axes:
            return varying_axes(*(take.indices[axis] for axis in axes))

        def taken(term: Term) -> Term:
            axes = moved(term.axes)
            if not tiles_in(term.seen):
                return replace(term, seen=cloner.expr(term.seen), axes=axes, alternatives=())
            before = self._computed(least_shape(take.source.shape, term.axes), term.seen)
            after = self._new(least_shape(take.result.shape, axes), bool_, term.seen, "taken")
            zero = ir.Const(0, take.indices[0].dtype)
            ranks = range(-len(take.indices), 0)
            indices = tuple(take.indices[x] if x in term.axes else zero for x in ranks)
            self._emit(tiles.Take(after, before, indices))
            return replace(term, seen=after, axes=axes, alternatives=())

        pickers = self._of(tiles_in(*take.indices))
        data = None if source.data_axes is None else moved(source.data_axes)
        data_axes = joined([Presence((), data), pickers]).data_axes
        terms = (*map(taken, source.terms), *pickers.terms)
        self._presence[take.result] = Presence(terms, data_axes)
        return take

    @_visit.register
    def _fold(self, fold: tiles.Fold) -> ir.Statement:
        shape = fold.sources[0].shape
        axes = _from_end(fold.axes, shape)
        presence = self._of(fold.sources)
        own = presence.along(axes)
        if isinstance(fold, tiles.Reduce):
            if fold.name == "sum" and fold.sources[0] in self._inlined:
                return self._count(fold)
            terms = self._with_some_element(presence, shape, fold.axes)
            presence = Presence(tuple(terms), presence.data_axes and presence.data_axes - axes)
        elif isinstance(fold, tiles.Scan) and not (fold.reverse or fold.combine.body):
            # What is missing at the far end comes before nothing.
            place = coordinates(shape)[fold.axes[0]]
            own = [x for x in own if not _ends_at(x.test, place)]
        self._presence |= dict.fromkeys(fold.outputs, presence)
        test = all_of([holds(own), inside(shape, fold.axes)])
        if test is ir.TRUE:
            return fold
        if fold.identity is not None:
            return replace(fold, sources=(self._masked(fold.sources[0], fold.axes, fold.identity),))
        flags = self._computed(shape, test)
        outputs = (*fold.outputs, self._new(fold.outputs[0].shape, bool_, "any"))
        combine = accumulators.skipping(fold.combine)
        return replace(fold, outputs=outputs, sources=(*fold.sources, flags), combine=combine)

    def _count(self, reduce: tiles.Reduce) -> Map:
        """Sum a formula once for all the rows in which it is the same, or not at all."""
        (source,), (result,) = reduce.sources, reduce.outputs
        formula = self._inlined[source]
        axes = _from_end(reduce.axes, source.shape)
        total: ir.Expr
        if isinstance(formula, ir.Const):
            total = ir.constant(
                formula.value * math.prod(source.shape[x] for x in axes), result.dtype
            )
        else:
            total = self._reduced(reduce, formula, source.shape)
        self._inlined[result] = total
        self._presence[result] = Presence()
        return Map.of(result, total, reduce.line)

    def _reduced(self, kind: tiles.Reduce, formula: ir.Expr, shape: Shape) -> TileValue:
        """Return a reduction of a formula, in the least shape that this varies over."""
        assert kind.identity is not None
        axes = _from_end(kind.axes, shape)
        shape = least_shape(shape, varying_axes(formula) | axes)
        formula = ir.build("select", inside(shape, kind.axes), formula, kind.identity)
        result = self._new(
            least_shape(shape, long_axes(shape) - axes), formula.dtype, formula, axes
        )
        self._emit(replace(kind, outputs=(result,), sources=(self._computed(shape, formula),)))
        return result

    def _with_some_element(
        self, presence: Presence, shape: Shape, along: tuple[int, ...]
    ) -> list[Term]:
        """Return the terms of what combines a tile's elements along some axes."""
        axes = _from_end(along, shape)
        own = presence.along(axes)
        if all(x.axes <= axes for x in own):
            return presence.across(axes)
        sides = ir.Symbol("left", bool_), ir.Symbol("right", bool_)
        either = Function((ir.build("or", *sides),), (), sides)
        found = self._reduced(
            tiles.Reduce((), (), along, either, "max", ir.FALSE), holds(own), shape
        )
        return [*presence.across(axes), Term(found, long_axes(found.shape), self._statement.line)]

    @_visit.register
    def _all_gather(self, gather: tiles.AllGather) -> ir.Statement:
        flags: dict[TileValue, TileValue] = {}
        for source, result in zip(gather.sources, gather.outputs, strict=True):
            terms: tuple[Term, ...] = ()
            if (test := holds(self._presence[source].terms)) is not ir.TRUE:
                shape = least_shape(source.shape, varying_axes(test))
                seen = self._new((result.shape[0], *shape), bool_, test)
                flags[seen] = self._computed(shape, test)
                terms = (Term(seen, long_axes(seen.shape), gather.line),)
            self._presence[result] = Presence(terms, long_axes(result.shape))
        return replace(
            gather, outputs=(*gather.outputs, *flags), sources=(*gather.sources, *flags.values())
        )

    @_visit.register
    def _sort(self, sort: tiles.Sort) -> ir.Statement:
        self._presence |= dict.fromkeys(sort.outputs, self._of(sort.sources))
        return sort

    @_visit.register
    def _dot(self, dot: tiles.Dot) -> ir.Statement:
        rows = self._with_some_element(self._presence[dot.a], dot.a.shape, (1,))
        columns = self._with_some_element(self._presence[dot.b], dot.b.shape, (0,))
        presence = joined([Presence((*rows, *columns), long_axes(dot.result.shape))])
        lacking: list[Term] = []
        if dot.acc:
            earlier = self._presence[dot.acc]
            lacking, presence = self._updated(joined([earlier, presence]), earlier)
            for variable in self._flow.variables_behind(dot.acc):
                self._flow.note_variable(variable)
        self._presence[dot.result] = presence
        # Zeros in a missing row or column leave the accumulator as it is there.
        return replace(dot, a=self._zeroed(dot.a, 1, lacking), b=self._zeroed(dot.b, 0, lacking))

    @_visit.register
    def _declare(self, declare: tiles.DeclareTile) -> ir.Statement:
        carried = self._flow.carried[declare.registers]
        carried.writes = []
        if carried.earlier < 0:
            carried.earlier = len(self._order)
        for seen, is_blank in carried.varying.values():
            self._emit(tiles.DeclareTile(seen))
            self._emit(ir.Declare(is_blank))
        return declare

    @_visit.register
    def _read(self, read: tiles.ReadTile) -> ir.Statement:
        carried = self._flow.carried[read.variable]
        terms = [term for own in carried.fixed.values() for term in own]
        for (family, axes), (variable, flag) in carried.varying.items():
            seen = self._new(variable.shape, bool_, variable)
            is_blank = ir.Symbol("is_blank", bool_)
            self._emit(tiles.ReadTile(seen, variable))
            self._emit(ir.Read(is_blank, flag))
            terms.append(Term(seen, axes, family, is_accumulated=True, is_blank=is_blank))
        is_in_loop = self._flow.is_in_loop(read.variable)
        is_running = self._flow.is_running(read.variable)
        terms = [
            replace(x, has_start=x.key in carried.started, is_running=is_running) for x in terms
        ]
        data_axes = carried.starting_axes if is_in_loop else carried.data_axes
        self._presence[read.result] = Presence(tuple(terms), data_axes)
        self._reads[read.variable] = read.result
        return read

    @_visit.register
    def _write(self, write: tiles.WriteTile) -> ir.Statement:
        carried = self._flow.carried[write.variable]
        behind = [x for x in self._flow.variables_behind(write.source) if x is not write.variable]
        carried.is_running |= any(map(self._flow.is_running, behind))
        write.source = self._kept(write)
        presence = self._presence[write.source]
        carried.writes.append(presence)
        for key, (variable, flag) in carried.varying.items():
            own = presence.of_key(key) or presence.started(key[1])
            is_blank: ir.Expr = ir.Const(presence.is_blank_along(key[1]), bool_)
            seen = ir.build("invert", is_blank)
            if own and carried.is_running and key not in carried.started:
                # Another path has truly missing elements, which this one's constant is not.
                seen, is_blank = holds(x for x in own if not x.has_start), ir.FALSE
            elif own:
                seen = all_of(x.seen if len(own) == 1 else x.test for x in own)
                is_blank = own[0].is_blank if len(own) == 1 else ir.FALSE
            self._emit(tiles.WriteTile(variable, self._computed(variable.shape, seen, variable)))
            self._emit(ir.Write(flag, is_blank))
        return write

    def _kept(self, write: tiles.WriteTile) -> TileValue:
        """Return a product's result, but its accumulator where a factor of that was missing."""
        dot, old = self._flow.definitions[write.source], self._reads.get(write.variable)
        if not (isinstance(dot, tiles.Dot) and dot.acc and old and self._flow.depends(dot, old)):
            return write.source
        if isinstance(self._flow.definitions[dot.acc], tiles.Dot) or dot.acc is old:
            return write.source
        lacking, presence = self._updated(self._presence[write.source], self._presence[old])
        value = accumulators.unless_missing(write.source, lacking, old, self._presence)
        result = self._computed(write.source.shape, value)
        self._presence[result] = presence
        return result


def _from_end(axes: Iterable[int], shape: Shape) -> Axes:
    return frozenset(axis - len(shape) for axis in axes)


def _ends_at(test: ir.Expr, place: ir.Expr) -> bool:
    """Return whether a test, once false along an axis, stays so."""
    room = slack(test)
    if room is None or tiles_in(test):
        return test is ir.TRUE
    others = varying_axes(*(x for x in room.factors if x is not place))
    return room.coefficient(place).constant == -1 and others.isdisjoint(varying_axes(place))
