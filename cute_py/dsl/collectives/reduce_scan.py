"""Reductions and prefix sums over a warp, a block or a cluster.

Operands always combine in the order of their threads, in a tree that depends only on the launch's
shape. So a function need not commute, and all threads and all runs get the same bits.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from cute_py.atoms import warp
from cute_py.dsl.collectives.operands import Operands
from cute_py.dsl.collectives.partials import share_in_block, share_in_cluster
from cute_py.dsl.collectives.warp import WIDTHS, check_width, shuffled
from cute_py.dsl.combining import combine, map_item, select
from cute_py.dsl.threads import cluster_dim, cluster_rank, lane_idx, thread_rank
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.uniformity import note_uniform
from cute_py.dsl.values import operate, typed
from cute_py.errors import TraceError
from cute_py.hardware import WARP_SIZE, has_feature
from cute_py.ir import Symbol
from cute_py.layout import Layout
from cute_py.tensor import KNOWN, Function, Tensor, as_operation, float32, float64, fold, view

_PARTIALS_PER_THREAD = 8  # past two vector loads, sharing the work is worth a shuffle


def warp_reduce(value: Any, op: str | Function = "sum", *, width: int = WARP_SIZE) -> Any:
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
    function = as_operation(op)
    items = Operands(value, function)
    return _totals(items, [_reduce_lanes(function, x, width) for x in items.items], width)


def block_reduce(value: Any, op: str | Function = "sum", *, width: int | None = None) -> Any:
    """Like `warp_reduce`, over the block or each `width` of its threads, with one barrier."""
    width = _block_width(width, "cute.block_reduce")
    if width <= WARP_SIZE:
        return warp_reduce(value, op, width=width if width in WIDTHS else WARP_SIZE)
    return _reduce_warps(value, as_operation(op), width, blocks=1)


def cluster_reduce(value: Any, op: str | Function = "sum", *, width: int | None = None) -> Any:
    """Like `block_reduce`, joined with the same threads of the cluster's other blocks.

    It does not order other accesses to memory.
    """
    width, blocks = _block_width(width, "cute.cluster_reduce"), math.prod(cluster_dim())
    if blocks == 1:
        return block_reduce(value, op, width=width)
    if width < min(WARP_SIZE, kernel_trace().kernel.threads):
        raise TraceError(f"across a cluster, `width` counts whole warps, unlike {width}")
    return _reduce_warps(value, as_operation(op), width, blocks)


def warp_scan(
    value: Any, op: str | Function = "sum", *, exclusive: bool = False, width: int = WARP_SIZE
) -> Any:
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
    return _scan(value, as_operation(op), exclusive, width)


def block_scan(
    value: Any, op: str | Function = "sum", *, exclusive: bool = False, width: int | None = None
) -> Any:
    """Like `warp_scan`, over the block or each `width` of its threads, with one barrier."""
    width = _block_width(width, "cute.block_scan")
    width = width if width in WIDTHS else max(width, WARP_SIZE)
    return _scan(value, as_operation(op), exclusive, width)


def _block_width(width: Any, what: str) -> int:
    threads = kernel_trace(what).kernel.threads
    if width is None:
        return threads
    divides = type(width) is int and width > 0 and threads % width == 0
    if divides and (width in (threads, *WIDTHS) or width % WARP_SIZE == 0):
        return int(width)
    raise TraceError(
        f"a block of {threads} threads cannot be cut into groups of {width!r}",
        "`width` is a Python int that divides the block: a power of two or a multiple of 32.",
    )


def _shuffle(item: Any, mode: str, lane: Any, width: int = WARP_SIZE) -> Any:
    return map_item(lambda x: shuffled(x, mode, lane, width), item)


def _reduce_lanes(function: Function, item: Any, width: int) -> Any:
    trace, lane = kernel_trace(), lane_idx()
    is_word = function in KNOWN and item.dtype.is_integer and item.dtype.bits == 32
    if is_word and width == WARP_SIZE and has_feature(trace.arch, "redux"):
        result = Symbol("reduced", item.dtype)
        trace.call(warp.redux(KNOWN[function], item.dtype), result=result, value=item.expr)
        return typed(result)
    distances = [distance for distance in WIDTHS if distance < width]
    if trace.kernel.threads % width:  # the last group is short: gather in its first lane
        present = trace.kernel.threads - thread_rank() // WARP_SIZE * WARP_SIZE
        for distance in distances:
            paired = (lane % width + distance < width) & (lane + distance < present)
            other = _shuffle(item, "idx", lane + distance * paired)
            item = select(paired, combine(function, item, other), item)
        return _shuffle(item, "idx", 0, width)
    for distance in distances:
        other = _shuffle(item, "bfly", distance)
        if function is operator.add and distance == 1 and item.dtype in (float32, float64):
            # Fused with the product that made `item`, the sum would differ between the two lanes.
            result = Symbol("pair", item.dtype)
            trace.call(warp.unfused_add(item.dtype), result=result, a=item.expr, b=other.expr)
            item = typed(result)
        else:
            item = combine(function, item, other)
    # Only the first lane has met its operands in order.
    return item if function in KNOWN else _shuffle(item, "idx", 0, width)


def _reduce_warps(value: Any, function: Function, width: int, blocks: int) -> Any:
    threads, operands = kernel_trace().kernel.threads, Operands(value, function)
    warps = -(-width // WARP_SIZE)
    count, group = warps * blocks, thread_rank() // width
    place = group * count + thread_rank() % width // WARP_SIZE
    places = threads // width * count
    partials = [_reduce_lanes(function, x, WARP_SIZE) for x in operands.items]
    if blocks > 1:
        tables = share_in_cluster(partials, place + cluster_rank() * warps, places)
    else:
        tables = share_in_block(partials, lane_idx() == 0, place, places)

    scalars = len(partials[0]) if partials and isinstance(partials[0], tuple) else 1
    lanes, most = 1, 1 if threads % WARP_SIZE else math.gcd(count, WARP_SIZE)
    while lanes < most and count // lanes * scalars > _PARTIALS_PER_THREAD:
        lanes *= 2
    results = []
    for table in tables:
        mine = _read(table, count // lanes, group * lanes + lane_idx() % lanes)
        total = fold(functools.partial(combine, function), mine)
        results.append(_reduce_lanes(function, total, lanes) if lanes > 1 else total)
    return _totals(operands, results, width)


def _totals(operands: Operands, results: list[Any], width: int) -> Any:
    if width >= kernel_trace().kernel.threads:
        note_uniform(results)
    return operands.rebuild(results)


def _scan(value: Any, function: Function, exclusive: bool, width: int) -> Any:
    if exclusive and function is not operator.add:
        raise TraceError('only "sum" has an exclusive scan, since it is known to start at zero')
    operands, lanes = Operands(value, function), min(width, WARP_SIZE)
    items, lane = operands.items, lane_idx() % lanes
    for distance in WIDTHS[: WIDTHS.index(lanes)]:
        earlier = [combine(function, _shuffle(x, "up", distance, lanes), x) for x in items]
        items = [select(lane >= distance, a, b) for a, b in zip(earlier, items, strict=True)]
    totals = items
    if exclusive:
        items = [select(lane > 0, shuffled(x, "up", 1, lanes), 0) for x in items]
    if width <= WARP_SIZE:
        return operands.rebuild(items)

    threads, warps = kernel_trace().kernel.threads, -(-width // WARP_SIZE)
    is_last = thread_rank() == operate(min, thread_rank() | WARP_SIZE - 1, threads - 1)
    tables = share_in_block(totals, is_last, thread_rank() // WARP_SIZE, threads // width * warps)
    position, results = thread_rank() % width // WARP_SIZE, []
    for item, table in zip(items, tables, strict=True):
        prefix, *others = _read(table, warps, thread_rank() // width)
        for number, total in enumerate(others[:-1], 1):
            prefix = select(number < position, combine(function, prefix, total), prefix)
        results.append(select(position > 0, combine(function, prefix, item), item))
    return operands.rebuild(results)


def _read(tables: Any, count: int, part: Any) -> list[Any]:
    """Return the items in run number `part` of `count` places."""

    def load(table: Tensor) -> Tensor:
        run = Layout(count, table.layout.stride)
        return view(table.engine, run, table.offset + table.layout(part * count)).load()

    held = map_item(load, tables)
    return [map_item(operator.itemgetter(i), held) for i in range(count)]
