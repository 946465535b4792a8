"""Bitonic sorting, which for a top-k keeps the lesser half of each merge.

Where only a thread's number tells whether a block has to fall, it holds its keys complemented, so
that exchanges in registers need no run-time direction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cute_py as cute
from cute_py import ir
from cute_py.analysis import ceil_log2
from cute_py.dsl import as_expr, element_at, typed
from cute_py.tile.ir.statements import Sort
from cute_py.tile.layouts.bits import LANE_BITS, Bit, BitLayout
from cute_py.tile.layouts.costs import axis_bits
from cute_py.tile.lower import registers
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.convert_layout import convert, held_as
from cute_py.tile.passes.budget import even_share

_MOST_WORDS = 256
Keys = Sequence[cute.Tensor]


def lower_sort(context: Context, sort: Sort) -> None:
    source = sort.sources[0].layout
    assert source
    held = sum(source.words(x.dtype) for x in sort.sources)
    most = min(2 * even_share(context.threads, 1), _MOST_WORDS)
    if held > most:  # The network would spill throughout, and take minutes to compile.
        raise cute.TraceError(
            f"each thread would sort {held} registers of keys and indices, but the most is {most}",
            "Sort smaller tiles, or use a larger `block=`.",
        )
    bits = axis_bits(source, [sort.axis])
    kept = bits[: ceil_log2(sort.outputs[0].shape[sort.axis])]
    # The blocks of a top-k may merge in any order, and each merge in registers halves the work.
    dropped = sorted(
        bits[len(kept) :], key=lambda bit: (bit not in source.values, bit not in source.lanes)
    )
    counts = [
        1 << sum(bit in part for bit in bits)
        for part in (source.values, source.lanes, source.warps)
    ]
    context.program.note(
        "sort", "bitonic, {} in a thread, {} lanes, {} warps".format(*counts), source
    )
    network = _Network(context, [held_as(context, x, source).load() for x in sort.sources], source)
    order: list[Bit | None] = [*kept, *dropped, None]
    for phase, bit in enumerate(order[:-1]):
        assert bit
        if bit in dropped:
            network.merge([bit], None, keeps_lesser=True)
        network.merge(kept[: phase + 1][::-1], order[phase + 1])
    layout = network.layout
    for result, keys in zip(sort.outputs, network.keys, strict=True):
        assert result.layout
        own = BitLayout(result.shape, layout.threads, layout.values)
        context.define(result, convert(context, keys, own, result.layout))


class _Network:
    def __init__(self, context: Context, keys: Keys, layout: BitLayout) -> None:
        self._context = context
        self.keys = keys
        self.layout = layout
        self._complemented: Bit | None = None
        """The bit that is set in the blocks whose keys are complemented."""

    def merge(self, bits: Sequence[Bit], falling: Bit | None, keeps_lesser: bool = False) -> None:
        """Order the pairs along each of `bits` in turn: downwards where `falling` is set."""
        is_static = falling in self.layout.values and not any(x in self.layout.warps for x in bits)
        self._complement(None if is_static else falling)
        for number, bit in enumerate(bits):
            if bit in self.layout.warps:
                self._leave_warps(bits[number:])
            self._exchange(bit, falling if is_static else None, keeps_lesser)

    def _complement(self, falling: Bit | None) -> None:
        """Complement the keys of just those blocks in which a bit is set."""
        context, layout = self._context, self.layout
        changes = [bit for bit in (self._complemented, falling) if bit]
        self._complemented = falling

        def complemented(index: cute.Int) -> list[ir.Expr]:
            flag: cute.Int = 0
            for axis, position in changes:
                if (axis, position) in layout.threads:
                    flag ^= context.thread >> layout.threads.index((axis, position))
                else:
                    flag ^= layout.distance(axis, index) >> position
            return [as_expr(element_at(x, index) ^ x.dtype(-(flag & 1))) for x in self.keys]

        if changes:
            dtypes = [x.dtype for x in self.keys]
            self.keys = registers.tabulated(layout.count, dtypes, complemented)

    def _exchange(self, bit: Bit, falling: Bit | None, keeps_lesser: bool) -> None:
        layout = self.layout
        rest = layout.without([bit])

        def is_falling(index: cute.Int) -> cute.Bool:
            return falling is not None and rest.distance(falling[0], index) >> falling[1] & 1 == 1

        if bit in layout.values:
            low, high = ([registers.half(x, layout, bit, i) for x in self.keys] for i in (0, 1))
            self.keys = _picked(low, high, is_falling, False)
            if not keeps_lesser:
                pairs = zip(self.keys, _picked(low, high, is_falling, True), strict=True)
                self.keys = [registers.merged(pair, layout, bit) for pair in pairs]
        else:
            position = layout.lanes.index(bit)
            others = [cute.warp_shuffle(x, xor=1 << position) for x in self.keys]
            is_high = not keeps_lesser and self._context.thread_bit(position)
            self.keys = _picked(self.keys, others, is_falling, is_high)
        self.layout = rest if keeps_lesser else layout

    def _leave_warps(self, bits: Sequence[Bit]) -> None:
        """Trade the warps' among the next `bits` for those that are needed last, or not at all."""
        layout = self.layout
        threads = list(layout.threads)
        values = list(layout.values)
        for number, bit in enumerate(bits):
            if bit not in threads[LANE_BITS:]:
                continue
            spare = [
                x for x in (*values, *threads[:LANE_BITS]) if x and x not in bits[: number + 1]
            ]
            other = min(
                spare,
                key=lambda x: (x not in values, -bits.index(x) if x in bits else -len(bits)),
                default=None,
            )
            if other is None and number:
                break
            threads = [other if x == bit else bit if other and x == other else x for x in threads]
            values = [bit if x == other else x for x in values] + ([] if other else [bit])
        self.layout = BitLayout(layout.shape, tuple(threads), tuple(values))
        self.keys = [convert(self._context, x, layout, self.layout) for x in self.keys]


def _picked(
    first: Keys, second: Keys, is_falling: Callable[[cute.Int], cute.Bool], is_high: cute.Bool
) -> list[cute.Tensor]:
    """Return the lesser of each two keys, or the greater if just one of the two flags holds."""

    def pick(index: cute.Int) -> list[ir.Expr]:
        flag = as_expr(is_falling(index) ^ is_high)
        a, b = ([element_at(x, index).expr for x in keys] for keys in (first, second))
        if len(a) == 1:
            return [ir.build("select", flag, ir.build("max", *a, *b), ir.build("min", *a, *b))]
        is_less = _is_less(a, b)
        if not isinstance(is_high, bool):
            keeps = ir.build("xor", is_less, flag)
            return [ir.build("select", keeps, *pair) for pair in zip(a, b, strict=True)]
        # The lesser and the greater then share one comparison.
        orders = (((y, x), (x, y)) for x, y in zip(a, b, strict=True))
        return [
            ir.build("select", flag, *(ir.build("select", is_less, *x) for x in own))
            for own in orders
        ]

    return registers.tabulated(cute.size(first[0]), [x.dtype for x in first], pick)


def _is_less(a: Sequence[ir.Expr], b: Sequence[ir.Expr]) -> ir.Expr:
    """Compare pairs of keys. As the halves of a 64-bit number, that takes two instructions."""
    if all(x.dtype is cute.int32 for x in a):
        return ir.build("lt", *(_joined(*x) for x in (a, b)))
    is_tie = ir.build("and", ir.build("eq", a[0], b[0]), ir.build("lt", a[1], b[1]))
    return ir.build("or", ir.build("lt", a[0], b[0]), is_tie)


def _joined(high: ir.Expr, low: ir.Expr) -> ir.Expr:
    return as_expr(cute.int64(typed(high)) << 32 | cute.int64(cute.uint32(typed(low))))
