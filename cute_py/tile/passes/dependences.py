"""Where statements stand in a kernel, and which memory it writes there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import cute_py as cute
from cute_py import ir
from cute_py.hardware import Space
from cute_py.ir.passes import Body
from cute_py.tile.ir.access import Polynomial
from cute_py.tile.ir.schedule import Fetch
from cute_py.tile.ir.statements import Load, Store
from cute_py.tile.ir.values import long_axes, symbols_in
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.program import Program

LOOPS = ir.For | ir.Loop


class Places:
    """Each statement's body, the statements round it, and its number in program order."""

    def __init__(self, body: Body) -> None:
        self.body: dict[ir.Statement, Body] = {}
        self.around: dict[ir.Statement, tuple[ir.Statement, ...]] = {}
        self.number: dict[ir.Statement, int] = {}
        self._visit(body, ())

    def _visit(self, body: Body, around: tuple[ir.Statement, ...]) -> None:
        for statement in body:
            self.body[statement] = body
            self.around[statement] = around
            self.number[statement] = len(self.number)
            for nested in statement.bodies:
                self._visit(nested, (*around, statement))

    def loops(self, statement: ir.Statement) -> list[ir.For | ir.Loop]:
        """Return the loops round a statement, from the outermost."""
        return [x for x in self.around[statement] if isinstance(x, LOOPS)]

    def within(self, body: Body, statement: ir.Statement) -> ir.Statement:
        """Return the statement of `body` that is, or holds, one that is nested in it."""
        return next(x for x in (*self.around[statement], statement) if self.body[x] is body)

    def end(self, statement: ir.Statement) -> int:
        """Return the number of the last statement inside one."""
        return self.number[statement] + sum(1 for _ in ir.walk([statement])) - 1


def written_buffers(body: Iterable[ir.Statement]) -> set[object]:
    """Return the global memory that `body` may write, with None if that may be anywhere."""
    effects = (effect for x in ir.walk(list(body)) for effect in x.memory_effects())
    return {x.buffer for x in effects if x.writes and x.space is Space.GLOBAL}


def is_written(statement: ir.Statement, written: set[object]) -> bool:
    """Return whether a load is of memory that is among `written`, or is not global."""
    effects = statement.memory_effects()
    is_anywhere = any(x is None or isinstance(x, ir.TensorMap) for x in written)
    return any(is_anywhere or x.buffer in written or x.space is not Space.GLOBAL for x in effects)


def may_be_in_place(load: Load, store: ir.Statement) -> bool:
    """Return whether a call in place could have `store` write what `load` reads."""
    if not isinstance(store, Store) or store.access.engine.space is not Space.GLOBAL:
        return False
    ours, theirs = ((x.engine.dtype.bits, math.prod(x.shape)) for x in (load.access, store.access))
    return ours == theirs


class Read(NamedTuple):
    """A kind of tile that a kernel loads."""

    buffer: ir.GlobalBuffer
    shape: Shape
    by_threads: bool


def reads_in(program: Program) -> set[Read]:
    statements = list(ir.walk([*(program.producer or ()), *program.body]))
    transfers = (x for own in statements if isinstance(own, Fetch) for x in own.transfers)
    accesses = [(x.access, True) for x in statements if isinstance(x, Load)]
    accesses += [(x.access, not x.view) for x in transfers]
    return {
        Read(buffer, access.shape, by_threads)
        for access, by_threads in accesses
        for buffer in access.engine.candidates
        if isinstance(buffer, ir.GlobalBuffer)
    }


def overwritten_in_place(
    program: Program, store: Store, reads: set[Read], by_tma: bool = False
) -> frozenset[object]:
    """Return the buffers that threads read, and that a store overwrites if given the same array."""
    assert store.route
    write = store.access
    written = [x for x in write.engine.candidates if isinstance(x, ir.GlobalBuffer)]
    # Here even a plain copy races. Elsewhere an argument's rank tells a weight from the input.
    is_of_any_rank = by_tma or None in store.route.threads

    def rank(buffer: ir.GlobalBuffer) -> int | None:
        whole = program.tracer.base_tensor(buffer)
        return None if whole is None else cute.rank(whole)

    def is_alike(read: Read, buffer: ir.GlobalBuffer) -> bool:
        has_size = math.prod(read.shape) == math.prod(write.shape)
        # A tile may also leave by halves, or joined to another.
        has_axes = len(long_axes(read.shape)) == len(long_axes(write.shape))
        if read.buffer.dtype.bits != buffer.dtype.bits or not (has_size or has_axes):
            return False
        return (has_size and is_of_any_rank) or rank(read.buffer) == rank(buffer)

    same = {*written, *(x.buffer for x in reads if any(is_alike(x, y) for y in written))}
    return frozenset(x.buffer for x in reads if x.by_threads) & same


def moves_on(store: Store, loop: ir.Statement) -> bool:
    """Return whether each iteration of a loop stores to another tile."""
    if not isinstance(loop, ir.For):
        return False
    if loop.label.name == "persistent":  # whose iterations were blocks, and so may not overlap
        return True
    inner = {x for statement in ir.walk(loop.body) for x in statement.results()}
    address = Polynomial.of(store.access.base) + Polynomial.of(store.access.offset)
    moving = [
        x
        for x in address.factors
        if not inner.isdisjoint(symbols_in(x)) or loop.index in symbols_in(x)
    ]
    return bool(moving) and all(_is_offset(x, loop.index) for x in moving)


def _is_offset(factor: ir.Expr, index: ir.Expr) -> bool:
    """Return whether a factor is a multiple of `index`, plus what is older."""
    while isinstance(factor, ir.Op) and factor.name in ("assume", "cast"):
        factor = factor.args[0]
    form = ir.Linear.of(factor)
    return index in form.terms and all(x is index or x.birth < index.birth for x in form.terms)


def rereads_in_place(load: Load, loop: ir.Statement) -> bool:
    """Return whether, in a call in place, a load may have to see an earlier iteration's store."""
    stores = (x for x in ir.walk([loop]) if isinstance(x, Store) and may_be_in_place(load, x))
    return not all(moves_on(store, loop) for store in stores)
