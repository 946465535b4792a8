"""A thread's loads, stores and atomics for its elements of a tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.atoms import CopyAtom, Instruction, load_store
from cute_py.dsl import (
    as_expr,
    element_at,
    for_each,
    fragment,
    packed,
    set_element,
    typed,
    with_facts,
)
from cute_py.hardware import VECTOR_BYTES, Space
from cute_py.tensor import view
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.statements import Atomic
from cute_py.tile.ir.values import all_of, below, coordinates, tiles_in
from cute_py.tile.layouts import costs
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.lower import registers
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.elements import Elements
from cute_py.tile.passes.layouts import pattern_of

Operands = Callable[[BitLayout], Mapping[ir.Expr, cute.Tensor]]
"""Gives the registers of the tiles in an access's formulas, for each register of a layout."""


def _none(_: BitLayout) -> dict[ir.Expr, cute.Tensor]:
    return {}


def whole_tile(tensor: cute.Tensor, layout: BitLayout, with_padding: bool = True) -> Access:
    """Return the access to a shared tile, which is masked where `layout` reaches past its end."""
    places = coordinates(layout.shape)
    extents = cute.product_each(tensor.shape) if with_padding else layout.shape
    limits = zip(places, layout.reach, extents, strict=True)
    tests = [below(place, extent) for place, reach, extent in limits if reach > extent]
    return Access.of(tensor, layout.shape, places).masked(*tests)


class Vectors:
    """The addresses of a thread's vectors."""

    def __init__(
        self, context: Context, access: Access, layout: BitLayout, operands: Operands = _none
    ) -> None:
        self.access = access
        self.layout = layout
        self.width = layout.vector(access.axis, access.vector)
        if self.width * access.engine.dtype.bits < 32:
            self.width = 1
        inner = itertools.takewhile(
            lambda x: x.axis == access.axis and x.extent << x.position <= access.vector,
            layout.digits,
        )
        run = math.prod(x.extent for x in inner)
        self._run = run if access.swizzle and run > self.width else 1
        self._elements = Elements(context, layout, access.expressions(), operands(layout))

    def at(self, index: cute.Int) -> tuple[cute.Int, ir.Expr]:
        """Return the offset of the vector that starts at a register, and whether it is wanted."""
        access = self.access
        # The registers within one aligned run share its address, which a swizzle would hide.
        within = index % self._run
        cloner = self._elements.at(index // self._run * self._run)
        offset: cute.Int = typed(cloner.expr(access.offset))
        offset = access.swizzle(offset) if access.swizzle else offset
        offset += self.layout.distance(access.axis, within)
        return typed(access.base) + offset, cloner.expr(access.mask)

    def describe(self) -> str:
        size = self.access.engine.dtype.bytes_of(self.width)
        return f"{size}-byte accesses{'' if self.access.mask is ir.TRUE else ', masked'}"


def read(
    context: Context,
    access: Access,
    layout: BitLayout,
    name: str,
    fill: ir.Expr | None = None,
    operands: Operands = _none,
) -> cute.Tensor:
    """Return this thread's elements under `layout`."""
    engine = access.engine
    if found := _matrices(access, layout, writes=False):
        atom = cute.atoms.ldmatrix(engine.dtype, found.number, found.transposes)
        context.program.note(name, atom.name, layout)
        result = cute.make_rmem_tensor(layout.count, engine.dtype)
        _move_matrices(context, atom, access, found, result, operands)
        return registers.reordered(result, found.registers, layout)
    vectors = Vectors(context, access, layout.sorted_for(access.axis), operands)
    context.program.note(name, vectors.describe(), layout)
    width = vectors.width
    # Bytes that come one by one stay apart, for the emitter to convert without packing them first.
    is_apart = width == 1 and engine.dtype.is_integer and engine.dtype.bits < 16
    result = cute.make_rmem_tensor(layout.count, cute.int32 if is_apart else engine.dtype)
    filler = ir.constant(0, engine.dtype) if fill is None else fill
    if width > 1 and access.mask is not ir.TRUE:
        result.fill(typed(filler))
    with for_each(layout.count // width) as step:
        offset, mask = vectors.at(step * width)
        place = engine.operands(offset, False)
        if width > 1:
            instruction = load_store.load(engine.space, engine.dtype, width, access.evict)
            context.trace.call(
                instruction, mask, value=fragment(result, step * width, width, True), **place
            )
        else:
            value = ir.Symbol("loaded", engine.stored)
            context.trace.call(
                load_store.load(engine.space, engine.stored, 1, access.evict),
                mask,
                value=value,
                **place,
            )
            loaded = ir.cast(value, engine.dtype)
            loaded = loaded if fill is None else ir.build("select", mask, loaded, fill)
            set_element(result, step, ir.cast(loaded, result.dtype))
    return registers.reordered(
        result.to(engine.dtype) if is_apart else result, vectors.layout, layout
    )


def write(
    context: Context,
    access: Access,
    layout: BitLayout,
    values: cute.Tensor,
    name: str,
    operands: Operands = _none,
    by_all: bool = False,
) -> None:
    """Write this thread's elements. Of those that hold copies only one does, unless `by_all`."""
    engine = access.engine
    found = _matrices(access, layout, writes=True)
    if found and context.program.target.has("stmatrix") and (by_all or None not in layout.threads):
        atom = cute.atoms.stmatrix(engine.dtype, found.number, found.transposes)
        context.program.note(name, atom.name, layout)
        ordered = packed(registers.reordered(values, layout, found.registers), atom.values)
        return _move_matrices(context, atom, access, found, ordered, operands)
    vectors = Vectors(context, access, layout.sorted_for(access.axis), operands)
    context.program.note(name, vectors.describe(), layout)
    width = vectors.width
    values = registers.reordered(values, layout, vectors.layout)
    values = packed(values, width) if width > 1 else values
    is_owner = as_expr(by_all or context.is_owner(layout))
    with for_each(layout.count // width) as step:
        offset, mask = vectors.at(step * width)
        value: ir.Operand
        if width > 1:
            value = fragment(values, step * width, width, False)
        else:
            value = ir.cast(element_at(values, step).expr, engine.stored)
        instruction = load_store.store(engine.space, engine.stored, width, access.evict)
        context.trace.call(
            instruction, all_of([mask, is_owner]), **engine.operands(offset, True), value=value
        )


def update(
    context: Context,
    access: Access,
    layout: BitLayout,
    values: list[cute.Tensor],
    atomic: Atomic,
    operands: Operands,
    fetches: bool,
) -> cute.Tensor:
    """Apply an atomic in a layout that is sorted for the access. Owners get the old elements."""
    vectors = Vectors(context, access, layout, operands)
    context.program.note(atomic.name.rstrip("_"), vectors.describe(), layout)
    width = vectors.width
    old = cute.make_rmem_tensor(layout.count, access.engine.dtype)
    for first in range(0, layout.count, width):
        offset, mask = vectors.at(first)
        part = np.arange(first, first + width)
        memory = view(
            access.engine, cute.Layout(width), with_facts(offset, ir.Facts(divisor=width))
        )
        wanted = typed(all_of([mask, as_expr(context.is_owner(layout))]))
        method = getattr(
            cute.atomic(memory, order=atomic.order, scope=atomic.scope, pred=wanted), atomic.name
        )
        found = method(*(registers.picked(x, part) for x in values))
        if fetches:
            registers.assign(registers.picked(old, part), found)
    return old


def copy_async(
    context: Context, source: Access, target: cute.Tensor, layout: BitLayout, operands: Operands
) -> str:
    """Start copying a tile to shared memory, with zeros where it is masked. Return by what."""
    dtype = source.engine.dtype
    destination = whole_tile(target, layout)
    ends = Vectors(context, source, layout, operands), Vectors(context, destination, layout)
    width = min(x.width for x in ends) if source.axis == destination.axis else 1
    size = dtype.bytes_of(width)
    if size < 4 or not context.program.target.has("cp_async"):
        values = read(context, source, layout, "load", None, operands)
        write(context, destination, layout, values, "write")
        return "plain loads and stores"
    instruction = cute.atoms.async_copy(dtype, 8 * size, evict=source.evict).instruction
    assert instruction
    with for_each(layout.count // width) as step:
        (offset, mask), (place, is_inside) = (x.at(step * width) for x in ends)
        context.trace.call(
            instruction,
            all_of([is_inside, as_expr(context.is_owner(layout))]),
            dst=destination.engine.address(place, True),
            src=source.engine.address(offset, False),
            read=ir.build("select", mask, ir.Const(size, cute.int32), ir.Const(0, cute.int32)),
        )
    return f"{size}-byte cp.async"


def _matrices(access: Access, layout: BitLayout, writes: bool) -> costs.Matrices | None:
    dtype = access.engine.dtype
    is_narrow = dtype.bytes_of(layout.vector(access.axis, access.vector)) < VECTOR_BYTES
    is_plain = (
        access.mask is ir.TRUE
        and access.engine.space is Space.SHARED
        and not tiles_in(access.offset)
    )
    return costs.matrices(layout, pattern_of(access, writes)) if is_narrow and is_plain else None


def _move_matrices(
    context: Context,
    atom: CopyAtom,
    access: Access,
    found: costs.Matrices,
    values: cute.Tensor,
    operands: Operands,
) -> None:
    instruction: Instruction | None = atom.instruction
    assert instruction
    loads = bool(instruction.outputs)
    rows = Vectors(context, access, found.rows, operands)
    with for_each(cute.size(values) // atom.values) as step:
        offset, _ = rows.at(step * access.vector)
        value = fragment(values, step * atom.values, atom.values, loads)
        context.trace.call(
            instruction, value=value, address=access.engine.address(offset, not loads)
        )
