"""Reductions and scans, one bit of an index at a time: in registers, lanes and then warps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.analysis import ceil_log2
from cute_py.atoms import warp
from cute_py.dsl import as_expr, element_at
from cute_py.ir.passes import Cloner
from cute_py.tensor import tree_reduce
from cute_py.tile.ir.statements import Fold, Function, Reduce, Scan
from cute_py.tile.layouts.bits import Bit, BitLayout
from cute_py.tile.layouts.costs import axis_bits
from cute_py.tile.lower import registers
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.convert_layout import convert, held_as
from cute_py.tile.lower.elements import Elements, computed
from cute_py.tile.passes.overhang.accumulators import guarded

Values = Sequence[cute.Tensor]
"""A thread's registers of each of the tiles that are combined together."""


def combined(combine: Function, left: Values, right: Values) -> list[cute.Tensor]:
    def arguments(index: cute.Int) -> Cloner:
        elements = (element_at(x, index).expr for x in (*left, *right))
        return Cloner(dict(zip(combine.parameters, elements, strict=True)))

    return computed(cute.size(left[0]), combine, arguments)


def _selected(test: cute.Bool, first: Values, second: Values) -> list[cute.Tensor]:
    return list(map(functools.partial(registers.selected, test), first, second))


def _out_of_warps(
    context: Context, values: Values, layout: BitLayout, bits: Sequence[Bit]
) -> tuple[Values, BitLayout]:
    """Bring the warps' among `bits` to lanes that hold copies, or if they are few to registers."""
    moving = [bit for bit in bits if bit in layout.warps]
    threads = list(layout.without(moving).threads)
    free = [i for i, bit in enumerate(layout.lanes) if bit is None]
    while len(moving) > 2 and free:
        threads[free.pop(0)] = moving.pop()
    target = BitLayout(layout.shape, tuple(threads), (*moving, *layout.values))
    return _converted_together(context, values, layout, target), target


def _converted_together(
    context: Context, values: Values, source: BitLayout, target: BitLayout
) -> Values:
    """Convert tiles of one type as a stack, which costs one barrier."""
    count, dtype = len(values), values[0].dtype
    if count == 1 or any(x.dtype is not dtype for x in values):
        return [convert(context, x, source, target) for x in values]
    layers = [(len(source.shape), i) for i in range(ceil_log2(count))]
    ends = [BitLayout((*x.shape, count), x.threads, (*x.values, *layers)) for x in (source, target)]

    def layer(stack: cute.Tensor, index: int) -> cute.Tensor:
        return registers.picked(stack, np.arange(cute.size(stack)).reshape(count, -1)[index])

    stack = cute.make_rmem_tensor(ends[0].count, dtype)
    for index, own in enumerate(values):
        registers.assign(layer(stack, index), own)
    result = convert(context, stack, *ends)
    return [layer(result, index) for index in range(count)]


def lower_reduce(context: Context, reduce: Reduce) -> None:
    assert reduce.sources[0].layout
    layout: BitLayout = reduce.sources[0].layout
    values: Values = [held_as(context, x, layout) for x in reduce.sources]
    bits = axis_bits(layout, reduce.axes)
    counts = [
        1 << sum(bit in part for bit in bits)
        for part in (layout.values, layout.lanes, layout.warps)
    ]
    context.program.note(reduce.name, "{} in a thread, {} lanes, {} warps".format(*counts))
    while bits := axis_bits(layout, reduce.axes):
        if reduce.identity is not None:  # which is commutative
            bits.sort(key=lambda bit: (bit not in layout.values, bit not in layout.lanes))
        if bits[0] in layout.values:
            run = list(itertools.takewhile(layout.values.__contains__, bits))
            values, layout = _in_registers(reduce.combine, values, layout, run), layout.without(run)
        elif bits[0] in layout.warps:
            values, layout = _out_of_warps(context, values, layout, bits)
        elif _has_redux(context, reduce) and all(bit in bits for bit in layout.lanes):
            values, layout = (
                [cute.warp_reduce(values[0], reduce.name)],
                layout.without(layout.lanes),
            )
        else:
            values = _across_lanes(context, reduce, values, layout.lanes.index(bits[0]))
            layout = layout.without(bits[:1])
    for result, own in zip(reduce.outputs, values, strict=True):
        assert result.layout
        source = BitLayout(result.shape, layout.threads, layout.values)
        context.define(
            result, _detached(convert(context, own, source, result.layout), reduce, context)
        )


def _detached(result: cute.Tensor, fold: Fold, context: Context) -> cute.Tensor:
    """Along an axis of one element, the result is the source, whose registers may change."""
    is_view = any(result.engine is context.tensors[x].engine for x in fold.sources)
    return result.load() if is_view else result


def _has_redux(context: Context, reduce: Reduce) -> bool:
    dtype = reduce.sources[0].dtype
    is_word = dtype.is_integer and dtype.bits == 32
    return reduce.identity is not None and is_word and context.program.target.has("redux")


def _in_registers(
    combine: Function, values: Values, layout: BitLayout, run: Sequence[Bit]
) -> Values:
    """Combine neighbours in a tree, which keeps their order and has short chains."""
    rest = layout.without(run)
    digits = [x for bit in run for x in layout.digits if (x.axis, x.position) == bit]
    strides = dict(
        zip(layout.digits, np.cumprod([1, *(x.extent for x in layout.digits)]), strict=False)
    )
    table = layout.registers_of(rest.places)
    for digit in reversed(digits):
        table = (table[:, None] + np.arange(digit.extent) * strides[digit]).ravel()
    values = [registers.picked(x, table) for x in values]
    for digit in digits:
        columns = np.arange(cute.size(values[0])).reshape(-1, digit.extent).T
        parts = [[registers.picked(x, column) for x in values] for column in columns]
        values = tree_reduce(functools.partial(combined, combine), parts)
    return values


def _across_lanes(context: Context, reduce: Reduce, values: Values, position: int) -> Values:
    others = [cute.warp_shuffle(x, xor=1 << position) for x in values]
    dtype = values[0].dtype
    if reduce.identity is None:
        is_high = context.thread_bit(position)
        return combined(
            reduce.combine, _selected(is_high, others, values), _selected(is_high, values, others)
        )
    if reduce.name != "sum" or not dtype.is_float:
        return combined(reduce.combine, values, others)
    # Fused with a product, the sum would round differently in the two lanes.
    a, b, total = (ir.Symbol(name, dtype) for name in ("a", "b", "total"))
    add = ir.Call(warp.unfused_add(dtype), {"result": total, "a": a, "b": b})
    return combined(Function((total,), [add], (a, b)), values, others)


def lower_scan(context: Context, scan: Scan) -> None:
    layout = scan.sources[0].layout
    assert layout
    values = [held_as(context, x, layout) for x in scan.sources]
    bits = axis_bits(layout, scan.axes)
    counts = [
        1 << sum(bit in part for bit in bits)
        for part in (layout.values, layout.lanes, layout.warps)
    ]
    context.program.note(scan.name, "{} in a thread, {} lanes, {} warps".format(*counts))
    scanner = _Scanner(context, scan)
    results = (
        scanner.after(scanner.before(values, layout), values, layout, bits) if bits else values
    )
    for result, own in zip(scan.outputs, results, strict=True):
        assert result.layout
        context.define(
            result, _detached(convert(context, own, layout, result.layout), scan, context)
        )


class _Scanner:
    """Combines pairs along the lowest bit, finds what lies before each, and hands that down."""

    def __init__(self, context: Context, scan: Scan) -> None:
        self._context = context
        self._scan = scan
        self._first = int(scan.reverse)
        """The value of a bit in the earlier of a pair."""

    def before(self, values: Values, layout: BitLayout) -> Values:
        """Return all that lies before each element. For the first, it is arbitrary."""
        context, combine = self._context, self._scan.combine
        bit, *higher = bits = axis_bits(layout, self._scan.axes)
        if bit in layout.warps:
            moved, target = _out_of_warps(context, values, layout, bits)
            return [convert(context, x, target, layout) for x in self.before(moved, target)]
        rest = layout.without([bit])
        if bit in layout.values:
            first, second = (
                [registers.half(x, layout, bit, self._first ^ i) for x in values] for i in (0, 1)
            )
        else:
            position = layout.lanes.index(bit)
            is_second = context.thread_bit(position) ^ bool(self._first)
            others = [cute.warp_shuffle(x, xor=1 << position) for x in values]
            first, second = (
                _selected(is_second, others, values),
                _selected(is_second, values, others),
            )
        earlier = self.before(combined(combine, first, second), rest) if higher else first
        later = self.after(earlier, first, rest, higher) if higher else first
        if bit not in layout.values:
            return _selected(is_second, later, earlier)
        pairs = zip(earlier, later, strict=True)
        return [registers.merged(pair[:: -1 if self._first else 1], layout, bit) for pair in pairs]

    def after(self, before: Values, own: Values, layout: BitLayout, bits: Sequence[Bit]) -> Values:
        """Combine each element with what lies before it, unless it is the first along `bits`."""
        context, combine = self._context, self._scan.combine
        (axis,) = self._scan.axes
        elements = Elements(context, layout, [], {})
        start = context.first_place(layout.threads, axis)
        first = sum(self._first << position for _, position in bits)
        is_first = ir.Symbol("is_first", cute.bool_)
        body, values = guarded(combine, ir.build("invert", is_first))
        rights = combine.parameters[len(own) :]
        results = tuple(
            ir.build("select", is_first, *pair) for pair in zip(rights, values, strict=True)
        )

        def arguments(index: cute.Int) -> Cloner:
            numbers = [element_at(x, index).expr for x in (*before, *own)]
            in_threads = sum(1 << bit[1] for bit in bits if bit in layout.threads)
            test = (start == first & in_threads) & (
                elements.place(axis, index) == first & ~in_threads
            )
            return Cloner(
                {**dict(zip(combine.parameters, numbers, strict=True)), is_first: as_expr(test)}
            )

        return computed(layout.count, Function(results, body), arguments)
