"""Reductions and prefix sums over a warp, a block or a cluster.

Operands always combine in the order of their threads, in a tree that depends only on the launch's
shape. So a function need not commute, and all threads and all runs get the same bits.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Generic

from cute_py.atoms import warp
from cute_py.dsl.assumptions import note_uniform
from cute_py.dsl.collectives.partials import share_in_block, share_in_cluster
from cute_py.dsl.collectives.warp import WIDTHS, Data, check_width, shuffled
from cute_py.dsl.combining import combine, conformed
from cute_py.dsl.memory import elements, registers
from cute_py.dsl.pytree import TUPLES
from cute_py.dsl.threads import cluster_dim, cluster_rank, lane_idx, thread_rank
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, dtype_of, operate, typed, where
from cute_py.errors import TraceError
from cute_py.hardware import REGISTER_BITS, WARP_SIZE, has_feature
from cute_py.ir import Symbol
from cute_py.layout import Int, Layout, ceil_div, size
from cute_py.tensor import (
    COMMUTATIVE,
    Bool,
    Scalar,
    Tensor,
    accumulator_types,
    as_operation,
    float32,
    float64,
    identity_element,
    tree_reduce,
    view,
)

Item = Sequence[Value]
"""The scalars that one call of a reduction's function takes from a thread."""
Op = str | Callable[..., object]
_PARTIALS_PER_THREAD = 8  # past two vector loads, sharing the work is worth a shuffle


class _Collective(Generic[Data]):
    """The operation of a collective, and its operand as `items` that combine independently.

    For a known operation each scalar is an item. The user's function sees a tuple whole, so there
    an item has one element of each tensor.
    """

    def __init__(self, value: Data, op: Op) -> None:
        self.function = as_operation(op)
        self._value = value
        self._is_joint = self.function not in COMMUTATIVE and isinstance(value, tuple)
        self.arity = len(value) if isinstance(value, tuple) and self._is_joint else 1
        parts = list(TUPLES.leaves(value))
        columns = [self._scalars(part) for part in parts]
        self.items: list[Item] = [[scalar] for column in columns for scalar in column]
        if self._is_joint:
            if len({len(column) for column in columns}) != 1:
                raise TraceError(
                    "a function reduces a tuple of scalars or of tensors of one size, "
                    f"but the sizes are {[len(column) for column in columns]}"
                )
            if tensors := [x for x in parts if isinstance(x, Tensor)]:
                elements.check_same_shape(*tensors)
            self.items = list(zip(*columns, strict=True))

    def _scalars(self, part: object) -> list[Value]:
        if isinstance(part, Tensor):
            fill = identity_element(self.function, part.dtype) if part.bounds else None
            held = registers.in_registers(part) if fill is None else part.load(fill)
            scalars = [registers.element_at(held, i) for i in range(size(held))]
        else:
            scalars = [typed(as_expr(part))]
        return [x.to(accumulator_types(self.function, x.dtype)[0]) for x in scalars]

    def combine(self, left: Item, right: Item) -> Item:
        if not self._is_joint:
            return [combine(self.function, left[0], right[0])]
        first = self._nested(left)
        return conformed(self.function(first, self._nested(right)), first)

    def _nested(self, item: Item) -> object:
        scalars = iter(item)
        return TUPLES.map_leaves(self._value, lambda _: next(scalars))

    def result(self, items: list[Item]) -> Data:
        """Return `items` in the form of the operand."""
        scalars: Iterator[Value] = itertools.chain(
            *(zip(*items, strict=True) if self._is_joint else items)
        )

        def rebuilt(part: object) -> Tensor | Value:
            if not isinstance(part, Tensor):
                return next(scalars).to(accumulator_types(self.function, dtype_of(part))[1])
            result = registers.make_fragment_like(
                part, accumulator_types(self.function, part.dtype)[1]
            )
            for i in range(size(part)):
                registers.set_element(result, i, as_expr(next(scalars), result.dtype))
            return result

        result: Data = TUPLES.map_leaves(self._value, rebuilt)
        return result


def warp_reduce(value: Data, op: Op = "sum", *, width: int = WARP_SIZE) -> Data:
    """Return, in every lane, the combined `value` of its group of `width` lanes.

    `value` is a scalar, a register tensor or a tuple of those. `op` is "sum", "max", "min" or an
    associative function, which for a tuple takes two tuples and returns one.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def totals(x):
    ...     i = cute.block_idx().x * 64 + cute.thread_idx().x
    ...     x[i, 0], x[i, 1] = cute.warp_reduce(1), cute.block_reduce(1)
    ...     x[i, 2] = cute.cluster_reduce(i, "max")
    >>> totals.launch(x := np.zeros((128, 3), np.int32), grid=2, block=64, cluster=2)
    >>> x[0].tolist()
    [32, 64, 127]
    """
    kernel_trace("cute.warp_reduce")
    check_width(width)
    collective = _Collective(value, op)
    return _totals(
        collective, [_reduce_lanes(collective, x, width) for x in collective.items], width
    )


def block_reduce(value: Data, op: Op = "sum", *, width: int | None = None) -> Data:
    """Like `warp_reduce`, over the block or each `width` of its threads, with one barrier."""
    width = _block_width(width, "cute.block_reduce")
    if width <= WARP_SIZE:
        return warp_reduce(value, op, width=width if width in WIDTHS else WARP_SIZE)
    return _reduce_warps(_Collective(value, op), width, blocks=1)


def cluster_reduce(value: Data, op: Op = "sum", *, width: int | None = None) -> Data:
    """Like `block_reduce`, joined with the same threads of the cluster's other blocks.

    It does not order other accesses to memory.
    """
    width = _block_width(width, "cute.cluster_reduce")
    blocks = math.prod(cluster_dim())
    if blocks == 1:
        return block_reduce(value, op, width=width)
    if width < min(WARP_SIZE, kernel_trace().kernel.threads):
        raise TraceError(f"across a cluster, `width` counts whole warps, unlike {width}")
    return _reduce_warps(_Collective(value, op), width, blocks)


def warp_scan(
    value: Data, op: Op = "sum", *, exclusive: bool = False, width: int = WARP_SIZE
) -> Data:
    """Return the combined `value` of this lane and the earlier ones of its group.

    An `exclusive` sum leaves this lane out, and so starts at zero.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def ranks(x):
    ...     i = cute.thread_idx().x
    ...     x[i, 0], x[i, 1] = cute.warp_scan(1), cute.block_scan(1, exclusive=True)
    >>> ranks.launch(x := np.zeros((64, 2), np.int32), grid=1, block=64)
    >>> x[40].tolist()
    [9, 40]
    """
    kernel_trace("cute.warp_scan")
    check_width(width)
    return _scan(_Collective(value, op), exclusive, width)


def block_scan(
    value: Data, op: Op = "sum", *, exclusive: bool = False, width: int | None = None
) -> Data:
    """Like `warp_scan`, over the block or each `width` of its threads, with one barrier."""
    width = _block_width(width, "cute.block_scan")
    width = width if width in WIDTHS else max(width, WARP_SIZE)
    return _scan(_Collective(value, op), exclusive, width)


def _block_width(width: int | None, what: str) -> int:
    threads = kernel_trace(what).kernel.threads
    if width is None:
        return threads
    divides = type(width) is int and width > 0 and threads % width == 0
    if divides and (width in (threads, *WIDTHS) or width % WARP_SIZE == 0):
        return width
    raise TraceError(
        f"a block of {threads} threads cannot be cut into groups of {width!r}",
        "`width` is a Python int that divides the block: a power of two or a multiple of 32.",
    )


def _shuffle(item: Item, mode: str, lane: Int, width: int = WARP_SIZE) -> Item:
    return [shuffled(x, mode, lane, width) for x in item]


def _select(test: Bool, a: Item, b: Sequence[Scalar]) -> Item:
    return [where(test, x, y).to(x.dtype) for x, y in zip(a, b, strict=True)]


def _reduce_lanes(collective: _Collective[Data], item: Item, width: int) -> Item:
    trace = kernel_trace()
    lane = lane_idx()
    known = COMMUTATIVE.get(collective.function)
    dtype = item[0].dtype
    is_word = dtype.is_integer and dtype.bits == REGISTER_BITS
    if known and is_word and width == WARP_SIZE and has_feature(trace.arch, "redux"):
        result = Symbol("reduced", dtype)
        trace.call(warp.redux(known, dtype), result=result, value=item[0].expr)
        return [typed(result)]
    distances = [distance for distance in WIDTHS if distance < width]
    if trace.kernel.threads % width:  # the last group is short: gather in its first lane
        present = trace.kernel.threads - thread_rank() // WARP_SIZE * WARP_SIZE
        for distance in distances:
            paired = (lane % width + distance < width) & (lane + distance < present)
            other = _shuffle(item, "idx", lane + distance * paired)
            item = _select(paired, collective.combine(item, other), item)
        return _shuffle(item, "idx", 0, width)
    for distance in distances:
        other = _shuffle(item, "bfly", distance)
        if known == "add" and distance == 1 and dtype in (float32, float64):
            # Fused with the product that made `item`, the sum would differ between the two lanes.
            result = Symbol("pair", dtype)
            trace.call(warp.unfused_add(dtype), result=result, a=item[0].expr, b=other[0].expr)
            item = [typed(result)]
        else:
            item = collective.combine(item, other)
    # Only the first lane has met its operands in order.
    return item if known else _shuffle(item, "idx", 0, width)


def _reduce_warps(collective: _Collective[Data], width: int, blocks: int) -> Data:
    """Reduce each warp, share the partial results, and have every warp reduce those."""
    threads = kernel_trace().kernel.threads
    warps = ceil_div(width, WARP_SIZE)
    count = warps * blocks
    group = thread_rank() // width
    slot = group * count + thread_rank() % width // WARP_SIZE
    slots = threads // width * count
    partials = [x for item in collective.items for x in _reduce_lanes(collective, item, WARP_SIZE)]
    if blocks > 1:
        buffers = iter(share_in_cluster(partials, slot + cluster_rank() * warps, slots))
    else:
        buffers = iter(share_in_block(partials, lane_idx() == 0, slot, slots))

    lanes = 1
    most_lanes = 1 if threads % WARP_SIZE else math.gcd(count, WARP_SIZE)
    while lanes < most_lanes and count // lanes * collective.arity > _PARTIALS_PER_THREAD:
        lanes *= 2
    results = []
    for item in collective.items:
        mine = _read(buffers, item, count // lanes, group * lanes + lane_idx() % lanes)
        total = tree_reduce(collective.combine, mine)
        results.append(_reduce_lanes(collective, total, lanes) if lanes > 1 else total)
    return _totals(collective, results, width)


def _totals(collective: _Collective[Data], results: list[Item], width: int) -> Data:
    if width >= kernel_trace().kernel.threads:
        note_uniform(results)
    return collective.result(results)


def _scan(collective: _Collective[Data], exclusive: bool, width: int) -> Data:
    """Scan each warp as Kogge and Stone do, and then add the totals of the earlier warps."""
    if exclusive and collective.function is not operator.add:
        raise TraceError('only "sum" has an exclusive scan, since it is known to start at zero')
    lanes = min(width, WARP_SIZE)
    lane = lane_idx() % lanes
    items = collective.items
    for distance in WIDTHS[: WIDTHS.index(lanes)]:
        earlier = [collective.combine(_shuffle(x, "up", distance, lanes), x) for x in items]
        items = [_select(lane >= distance, a, b) for a, b in zip(earlier, items, strict=True)]
    totals = [x for item in items for x in item]
    if exclusive:
        items = [_select(lane > 0, _shuffle(x, "up", 1, lanes), [0]) for x in items]
    if width <= WARP_SIZE:
        return collective.result(items)

    threads = kernel_trace().kernel.threads
    warps = ceil_div(width, WARP_SIZE)
    rank = thread_rank()
    is_last = rank == operate(min, rank | WARP_SIZE - 1, threads - 1)
    buffers = iter(share_in_block(totals, is_last, rank // WARP_SIZE, threads // width * warps))
    position = rank % width // WARP_SIZE
    results = []
    for item in items:
        prefix, *others = _read(buffers, item, warps, rank // width)
        for number, total in enumerate(others[:-1], 1):
            prefix = _select(number < position, collective.combine(prefix, total), prefix)
        results.append(_select(position > 0, collective.combine(prefix, item), item))
    return collective.result(results)


def _read(buffers: Iterator[Tensor], like: Item, count: int, run: Int) -> list[Item]:
    """Return the items in the `run`th `count` slots of the next buffers, one for each scalar."""
    columns = []
    for buffer in itertools.islice(buffers, len(like)):
        start = buffer.offset + buffer.layout(run * count)
        columns.append(view(buffer.engine, Layout(count, buffer.layout.stride), start).load())
    return list(zip(*columns, strict=True))
