"""`prefetch`: one bulk request to the L2 cache for each contiguous line of a tile."""

from __future__ import annotations

import math

import cute_py as cute
from cute_py import ir
from cute_py.atoms import tma
from cute_py.dsl import as_expr, condition, typed
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.tile.ir.statements import Prefetch
from cute_py.tile.ir.values import all_of
from cute_py.tile.lower.context import Context


def lower_prefetch(context: Context, prefetch: Prefetch) -> None:
    access = prefetch.access
    box, dtype = access.box, access.engine.dtype
    vector = dtype.count_in(VECTOR_BYTES)
    has_lines = access.vector == vector and access.shape[access.axis] % vector == 0
    if not (box and has_lines and context.program.target.has("tma")):
        context.program.note("prefetch", "left out: it needs sm_90, and lines of 16-byte vectors")
        return
    ends: dict[int, cute.Int] = {axis: access.shape[axis] for axis in box.axes}
    for axis, counts in zip(box.axes, box.counts, strict=True):
        for count in counts:
            ends[axis] = cute.math.minimum(ends[axis], typed(count.expr()))
    length = ends.pop(access.axis)
    extents = tuple(access.shape[axis] for axis in ends)
    lines = math.prod(extents)
    strides = dict(zip(box.axes, box.strides, strict=True))
    context.program.note("prefetch", f"{lines} lines to the L2 cache")
    # A warp's lanes make their requests one after another, so the warps share them out first.
    warp, lane = divmod(context.thread, WARP_SIZE)
    own = lane * (context.threads // WARP_SIZE) + warp if lines > 1 else context.thread
    for first in range(0, lines, context.threads):
        tests = [first + own < lines, length > 0]
        offset = typed(box.start.expr())
        for axis, index in zip(ends, cute.idx2crd(first + own, extents), strict=True):
            tests.append(index < ends[axis])
            offset += index * typed(strides[axis].expr())
        context.trace.call(
            tma.PREFETCH_BYTES,
            all_of([box.condition, *map(condition, tests)]),
            address=access.engine.address(offset, False),
            size=ir.cast(as_expr(length * dtype.bytes_of(1)), cute.int32),
        )
