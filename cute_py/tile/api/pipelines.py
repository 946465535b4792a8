"""`pipeline`: a loop over tiles that are fetched into shared memory ahead of their use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py import ir
from cute_py.dsl import as_index, kernel_trace
from cute_py.hardware import FEATURES, Space
from cute_py.pipeline import MAX_STAGES, MIN_STAGES
from cute_py.runtime import KernelTracer
from cute_py.tile import advice
from cute_py.tile.api import memory
from cute_py.tile.api.recording import EqualRows, current
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import Load, Staging
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.layouts.public import MemoryLayout
from cute_py.tile.layouts.shared import SharedLayout, pinned_layout, shared_layout

_UNEQUAL_ROWS_ADVICE = "Put None at the mode that the rows share, or pass `stop=` to end early."


@dataclass(frozen=True, eq=False)
class Tiles:
    """A row of tiles in a tensor. See `tiles`."""

    tensor: cute.Tensor
    shape: Shape
    coord: tuple[cute.Int | None, ...]
    layout: SharedLayout | None

    @property
    def count(self) -> cute.Int:
        mode = next(i for i, entry in enumerate(self.coord) if entry is None)
        steps = (*[1] * (self.tensor.ndim - len(self.shape)), *self.shape)
        return cute.ceil_div(cute.size(self.tensor, mode), steps[mode])

    def load(self, k: cute.Int, staging: Staging) -> Tile:
        coord = [k if x is None else x for x in self.coord]
        tile = memory.load(self.tensor, self.shape, coord)
        statement = tile._maker
        assert isinstance(statement, Load)
        statement.staging = staging
        default = shared_layout(self.shape, tile.dtype, statement.access.axis)
        statement.result.shared = self.layout or default
        tile._shared = tile, tuple(range(tile.ndim))
        return tile


@advice.on_keywords
def tiles(
    tensor: cute.Tensor,
    shape: int | Sequence[int],
    coord: memory.TileCoord = None,
    *,
    layout: MemoryLayout | None = None,
) -> Tiles:
    """Return, for `pipeline`, the tiles that `load` gives as the None in `coord` counts up.

    `layout` is that of one tile in shared memory.
    """
    current()
    shape = shapes.shape_at(shape, coord)
    coord = memory.checked_coord(tensor, shape, (None,) if coord is None else coord)
    if sum(entry is None for entry in coord) != 1 or tensor.engine.space != Space.GLOBAL:
        raise cute.LayoutError(
            "this needs a tensor in global memory, and None in the coordinate for one of its modes"
        )
    pinned = None if layout is None else pinned_layout(shape, tensor.dtype, layout)
    return Tiles(tensor, shape, coord, pinned)


@dataclass(frozen=True, eq=False)
class TilePipeline:
    """What `pipeline` returns, for a `for` statement to go through."""

    rows: tuple[Tiles, ...]
    staging: Staging
    start: cute.Int
    stop: cute.Int | None

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        ends = [row.count for row in self.rows]
        if self.stop is None:
            counts = list(map(as_index, ends))
            current().equal_rows.append(
                EqualRows(counts, kernel_trace().place(), cute.source_line())
            )
        end = ends[0]
        if self.stop is not None:
            for other in (*ends[1:], self.stop):
                end = cute.math.minimum(end, other)

        def item(k: cute.Int) -> tuple[object, ...]:
            return k, *(row.load(k, self.staging) for row in self.rows)

        # With work to finish, the loop refuses a `return`, which would leave loads in flight.
        steps = cute.range(cute.assume(self.start, at_least=0), end)
        return iter(steps.map(item).then(lambda: None))


def check_equal_rows(rows: EqualRows, tracer: KernelTracer) -> None:
    """Refuse a pipeline whose rows differ in length: on the host if it knows them."""
    known = list(map(tracer.on_host, rows.counts))
    if all(count is not None for count in known):
        if not all(cute.static(count == known[0]) for count in known[1:]):
            numbers = " and ".join(map(str, cute.static(tuple(known))))
            problem = f"the rows of this pipeline have {numbers} tiles"
            raise cute.TraceError(problem, _UNEQUAL_ROWS_ADVICE, rows.line)
        return
    first, *others = (ir.cast(count, cute.int64) for count in rows.counts)
    for count in others:
        if (are_equal := ir.build("eq", first, count)) is not ir.TRUE:
            message = f"the rows of this pipeline have {{}} and {{}} tiles. {_UNEQUAL_ROWS_ADVICE}"
            text = "the rows of this pipeline differ in length"
            rows.place.append(
                ir.Assert(are_equal, message, (first, count), text=text, line=rows.line)
            )


def checked_stages(stages: object) -> int | None:
    if stages is not None and not (type(stages) is int and MIN_STAGES <= stages <= MAX_STAGES):
        raise cute.TraceError(
            f"`stages` is a Python int from {MIN_STAGES} to {MAX_STAGES}, not {stages!r}"
        )
    return stages


@advice.on_keywords
def pipeline(
    *rows: Tiles,
    stages: int | None = None,
    start: cute.Int = 0,
    stop: cute.Int | None = None,
    instruction: str | None = None,
) -> TilePipeline:
    """Loop over `(k, tile, ...)`: tile number k of each of `rows`, in shared memory.

    k goes from `start` to the end of the rows, which must be equally long unless `stop` is given.
    Later tiles are on their way meanwhile, by the `instruction` "tma" or "cp.async". A plain loop
    of loads is pipelined too; this one may `break`, and lets you choose how.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def gemm(a, b, c):
    ...     rows, columns = tile.tiles(a, (16, 16), (0, None)), tile.tiles(b, (16, 8), (None, 0))
    ...     acc = tile.zeros((16, 8))
    ...     for k, left, right in tile.pipeline(rows, columns):
    ...         acc = tile.dot(left, right, acc)
    ...     tile.store(c, acc)
    >>> a, c = np.ones((2, 40), np.float16), np.zeros((2, 2), np.float32)
    >>> gemm.launch(a, a.T, c, grid=1, block=32)
    >>> c.tolist()
    [[40.0, 40.0], [40.0, 40.0]]
    """
    current()
    target = kernel_trace().target
    if not rows or not all(isinstance(row, Tiles) for row in rows):
        raise cute.TraceError(
            "a pipeline goes through rows of tiles",
            "Make each with `tile.tiles(tensor, shape, coord)`, and pass `stages=` by keyword.",
        )
    if instruction not in (None, "tma", "cp.async"):
        raise cute.TraceError(f'`instruction` is "tma" or "cp.async", not {instruction!r}')
    if instruction == "cp.async" and not target.has("cp_async"):
        raise cute.TraceError(
            f"cp.async needs {FEATURES['cp_async']}, but the target is {target.arch}",
            "Without `instruction=`, the pipeline uses plain copies there.",
        )
    return TilePipeline(rows, Staging(checked_stages(stages), instruction), start, stop)
