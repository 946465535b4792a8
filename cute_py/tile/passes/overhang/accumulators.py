"""Where an element is there although one of its operands is missing: in sums, and in choices."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from cute_py import ir
from cute_py.ir.passes import Cloner
from cute_py.tensor import bool_
from cute_py.tile.ir.statements import Function, Map
from cute_py.tile.ir.values import TileValue, all_of, tiles_in, varying_axes
from cute_py.tile.passes.overhang.presence import Key, Presence, Term, holds, joined, mask_of

Known = Mapping[ir.Expr, Presence]


def combined(value: ir.Expr, statement: Map, known: Known) -> tuple[ir.Expr, Presence]:
    """Return a statement's formula as it has to be computed, and its presence."""
    presence = joined(known[x] for x in statement.sources)
    if not presence.terms:
        return value, presence
    operation = _without_casts(value)
    if isinstance(operation, ir.Op) and operation.name == "select":
        presence = _chosen(operation, presence, known, statement)
    elif isinstance(operation, ir.Op) and operation.name in ("add", "max", "min", "fma"):
        *factors, b = map(_without_casts, operation.args)
        whole = [
            x for x in (*factors, b) if isinstance(x, TileValue) and x.shape == statement.shape
        ]
        if b in whole and any(x in whole for x in factors):
            a = ir.build("mul", *operation.args[:2]) if operation.name == "fma" else factors[0]
            value, presence = _folded(value, a, b, presence, known)
    # Beside a tile of the tensor that it is fed from, an accumulator's constant is a value too.
    loaded = {x.key for x in presence.terms if not (x.has_start or x.is_fill or x.is_accumulated)}
    needed = (x for x in presence.terms if not (x.has_start and x.key in loaded))
    terms = (replace(x, is_zero=_is_constant(_without(x, value, known))) for x in needed)
    return value, presence._replace(terms=tuple(terms))


def _without_casts(expr: ir.Expr) -> ir.Expr:
    while isinstance(expr, ir.Op) and expr.name == "cast":
        expr = expr.args[0]
    return expr


def _is_constant(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Const) and not expr.value


def _without(term: Term, value: ir.Expr, known: Known) -> ir.Expr:
    """Return what a formula is where a term is false, given the tiles that are zero there."""
    zeros = {
        tile: ir.constant(0, tile.dtype)
        for tile in tiles_in(value)
        if any(x.is_zero and x.test is term.test for x in known.get(tile, Presence()).terms)
    }
    return Cloner(zeros).expr(value) if zeros else value


def _chosen(select: ir.Op, presence: Presence, known: Known, statement: Map) -> Presence:
    """A `where` only needs the element that it picks. A number has the other side's edges."""
    test, *arms = select.args
    sides = [joined(known.get(x, Presence()) for x in tiles_in(arm)) for arm in arms]
    picked = set(tiles_in(*arms)) - set(tiles_in(test))
    others = (source for source in statement.sources if source not in picked)
    tested = joined(known[source] for source in others)
    needed = tested.tests | (sides[0].tests & sides[1].tests)
    has_number = any(side.data_axes is None for side in sides)

    def is_optional(term: Term) -> bool:
        is_settled = term.is_fill or term.test is ir.TRUE or term.test in needed
        is_lent = term.is_edge and has_number and statement.splices not in term.axes
        is_valued = term.has_start and (term.is_running or tested.of_key(term.key))
        return not (is_settled or is_lent or is_valued)

    optional = [[x for x in side.terms if is_optional(x)] for side in sides]
    if not any(optional):
        return presence
    either = ir.build("select", test, *map(holds, optional))
    families = (x.family for side in optional for x in side)
    family = frozenset().union(*(x if isinstance(x, frozenset) else [x] for x in families))
    terms = [x for x in presence.terms if not is_optional(x)]
    fed = ir.build("select", test, *(_any_of(_alternatives(x) or [holds(x)]) for x in optional))
    chosen = Term(either, varying_axes(either), family, alternatives=(fed,) * (fed is not either))
    return presence._replace(terms=(*terms, chosen))


def _folded(
    value: ir.Expr, a: ir.Expr, b: ir.Expr, presence: Presence, known: Known
) -> tuple[ir.Expr, Presence]:
    """A sum or an extreme of two tiles of one tensor has an element wherever either does."""
    terms = list(presence.terms)
    operands = [joined(known.get(x, Presence()) for x in tiles_in(y)) for y in (a, b)]
    lacking: tuple[list[Term], list[Term]] = [], []
    for tensor in dict.fromkeys(x.tensor for x in terms if x.tensor is not None):
        sides = [[x for x in y.terms if x.tensor == tensor and not x.is_fill] for y in operands]
        for pair in _differences(*sides):
            keys = {x.key for own in pair for x in own}
            terms = [*(x for x in terms if x.key not in keys), _union(*pair)]
            for side, own in zip(lacking, pair, strict=True):
                side += [x for x in own if not x.has_start]
    for side, kept in zip(lacking, (b, a), strict=True):
        value = unless_missing(value, side, kept, known)
    return value, presence._replace(terms=tuple(terms))


def _differences(a: list[Term], b: list[Term]) -> list[tuple[list[Term], list[Term]]]:
    """Pair the edges in which two tiles of one tensor differ.

    Those of several axes go together, as tiles that are shifted along both have no common corner.
    """
    keys = dict.fromkeys(x.key for x in (*a, *b))
    pairs = [([x for x in a if x.key == key], [x for x in b if x.key == key]) for key in keys]
    pairs = [(x, y) for x, y in pairs if holds(x) is not holds(y)]
    if any(x.is_accumulated for x in (*a, *b)):  # which gains whole rows and columns
        return [(x, y) for x, y in pairs if x and y]
    own, other = ([x for pair in pairs for x in pair[side]] for side in (0, 1))
    return [(own, other)] if own and other else []


def _union(*sides: Sequence[Term]) -> Term:
    return replace(
        sides[0][0],
        axes=frozenset().union(*(x.axes for side in sides for x in side)),
        seen=_any_of(_seen(_required(side)) for side in sides),
        is_zero=False,
        is_accumulated=False,
        is_blank=all_of(x.is_blank for side in sides for x in side),
        has_start=any(x.has_start for side in sides for x in side),
        is_running=all(x.is_running for side in sides for x in side),
        alternatives=tuple(x for side in sides for x in _alternatives(side)),
    )


def _required(terms: Sequence[Term]) -> Sequence[Term]:
    """Beside what this iteration has brought, a running accumulator's constant is a value."""
    if all(x.is_running for x in terms):
        return terms
    return [x for x in terms if not (x.is_running and x.has_start)]


def _seen(terms: Sequence[Term]) -> ir.Expr:
    """Like `holds`, but an accumulator that nothing has been added to has no element."""
    if len(terms) == 1:
        return terms[0].seen
    if any(x.is_blank is ir.FALSE for x in terms):
        return holds(terms)
    return all_of([holds(terms), _any_of(x.seen for x in terms)])


def _alternatives(terms: Sequence[Term]) -> tuple[ir.Expr, ...]:
    """Return the tests, of which one holds where this iteration has brought an element."""
    if all(x.is_running for x in terms):
        return ()
    terms = _required(terms)
    if len(terms) == 1:
        return terms[0].alternatives or (terms[0].test,)
    return (all_of(_any_of(x.alternatives or [x.test]) for x in terms),)


def _any_of(tests: Iterable[ir.Expr]) -> ir.Expr:
    result: ir.Expr = ir.FALSE
    for test in tests:
        result = ir.build("or", result, test)
    return result


def unless_missing(value: ir.Expr, terms: Sequence[Term], kept: ir.Expr, known: Known) -> ir.Expr:
    """Return `value`, or `kept` where one of `terms` is false. Adding a zero needs no select."""

    def keeps(term: Term) -> bool:
        rest = _without_casts(_without(term, value, known))
        is_sum = isinstance(rest, ir.Op) and rest.name in ("add", "sub")
        if is_sum and _is_constant(rest.args[1]):
            rest = _without_casts(rest.args[0])
        return rest is kept

    test = mask_of(term.test for term in terms if not keeps(term))
    return ir.build("select", test, value, ir.cast(kept, value.dtype))


def updated(
    presence: Presence, earlier: Presence, keeping: Collection[Key]
) -> tuple[list[Term], Presence]:
    """Return the terms without which an accumulator stays as it is, and its next presence.

    Beyond an edge that it shares with its addend it is not worth a select, but for `keeping`.
    """
    fresh = _of_addends(presence, earlier, keeping)
    lacking = [term for own in fresh.values() for term in own]
    started = {(x.key, x.test) for x in earlier.terms if x.has_start}
    terms = []
    for term in (x for x in presence.terms if x.key not in fresh):
        added = [x for x in lacking if x.axes <= term.axes]
        if not term.has_start and (term.key, term.test) in started:
            term = replace(term, lost_start=None if term.test is ir.TRUE else term.key)
        elif term.has_start and any(x.axes or not term.axes for x in added):
            before = earlier.of_key(term.key) or earlier.started(term.axes) or [term]
            term = _accumulated(term, before, added, has_start=True)
        terms.append(term)
    for (_, axes), own in fresh.items():
        before = earlier.of_key(own[0].key)
        if before or earlier.is_blank_along(axes):
            has_start = all(x.has_start for x in before)
            terms.append(_accumulated(own[0], before or earlier.started(axes), own, has_start))
    return lacking, presence._replace(terms=tuple(terms))


def _of_addends(
    presence: Presence, earlier: Presence, keeping: Collection[Key]
) -> dict[Key, list[Term]]:
    """Return the terms that an accumulator's next value has from its other operands."""
    held = {(x.key, x.test): x.has_start and x.key in keeping for x in earlier.terms}
    fresh: dict[Key, list[Term]] = {}
    brought = {x.axes for x in presence.terms if not (x.is_fill or x.is_running)}
    for term in presence.terms:
        # Accumulators that feed each other would otherwise wait for each other's first element.
        is_optional = term.is_running and term.has_start and term.axes in brought
        is_kept = held.get((term.key, term.test))
        if term.is_fill or is_optional or not (is_kept is None or (is_kept and not term.has_start)):
            continue
        own = _alternatives(earlier.of_key(term.key))
        others = [x for x in term.alternatives if x not in own] or term.alternatives
        term = replace(term, seen=_any_of(others), is_blank=ir.FALSE) if others else term
        fresh.setdefault(term.key, []).append(term)
    return {
        key: [x for x in own if not (x.is_accumulated and x.has_start)] or own
        for key, own in fresh.items()
    }


def _accumulated(like: Term, before: list[Term], added: list[Term], has_start: bool) -> Term:
    return Term(
        _any_of([_seen(before) if before else ir.FALSE, holds(added)]),
        like.axes,
        like.family,
        is_edge=like.is_edge,
        is_accumulated=True,
        has_start=has_start,
        alternatives=(*_alternatives(before), holds(added)),
    )


def skipping(combine: Function) -> Function:
    """Return a combining function with one more value: whether there is an element at all."""
    count = len(combine.values)
    left, right = combine.parameters[:count], combine.parameters[count:]
    has_left, has_right = ir.Symbol("has_left", bool_), ir.Symbol("has_right", bool_)
    has_both = ir.build("and", has_left, has_right)
    body, values = guarded(combine, has_both)
    results = [
        ir.build("select", has_both, value, ir.build("select", has_left, first, second))
        for value, first, second in zip(values, left, right, strict=True)
    ]
    parameters = (*left, has_left, *right, has_right)
    return Function((*results, ir.build("or", has_left, has_right)), body, parameters)


def guarded(function: Function, test: ir.Expr) -> tuple[list[ir.Statement], Sequence[ir.Expr]]:
    """Return a function's body and values, such that the body only runs where `test` holds."""
    if not function.body:
        return [], function.values
    variables = [ir.Registers("result", value.dtype) for value in function.values]
    values = [ir.Symbol("result", value.dtype) for value in function.values]
    writes = list(map(ir.Write, variables, function.values))
    zeros = [ir.Write(x, ir.constant(0, x.dtype)) for x in variables]
    branch = ir.If(test, [*function.body, *writes], [*zeros])
    return [*map(ir.Declare, variables), branch, *map(ir.Read, values, variables)], values
