"""`pipeline`: a loop over tiles that are fetched into shared memory ahead of their use."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import FEATURES, Space
from cute_py.pipeline import MAX_STAGES, MIN_STAGES
from cute_py.tile import advice, shapes
from cute_py.tile.api.memory import TileCoord, tiled_modes_first
from cute_py.tile.lower import shared, stages as lowering
from cute_py.tile.lower.stages import PipelineInput, PipelineRecord, Tiles
from cute_py.tile.program import current
from cute_py.tile.storage import SharedTile, mask_of


@advice.on_keywords
def tiles(
    tensor: cute.Tensor,
    shape: int | Sequence[int],
    coord: TileCoord = None,
    *,
    layout: cute.Layout | cute.ComposedLayout | None = None,
) -> Tiles:
    """Return, for `pipeline`, the tiles that `load` gives as the None in `coord` counts up.

    `layout` is that of one tile in shared memory.
    """
    current()
    shape = shapes.shape_at(shape, coord)
    order, coord = tiled_modes_first(tensor, shape, (None,) if coord is None else coord)
    if sum(entry is None for entry in coord) != 1 or tensor.engine.space != Space.GLOBAL:
        raise cute.LayoutError(
            "this needs a tensor in global memory, and None in the coordinate for one of its modes"
        )
    axis = shared.contiguous_axis(cute.select(tensor, order[: len(shape)]))
    layout = shared.shared_layout(shape, tensor.dtype, axis, layout)
    return Tiles(tensor, order, shape, coord, layout)


@dataclass(frozen=True, eq=False)
class TilePipeline:
    """What `pipeline` returns, for a `for` statement to go through."""

    rows: tuple[Tiles, ...]
    stages: int
    start: cute.Int
    stop: cute.Int | None
    instruction: str | None

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        program = current()
        program.require_uniform(self.start, self.stop)
        names = {id(value): name for name, value in program.arguments.items()}
        sources = [
            PipelineInput(
                x, program.access(x.tensor, "read"), str(x.tensor.engine), names.get(id(x.tensor))
            )
            for x in self.rows
        ]
        ends = [cute.size(row.windows, len(row.shape)) for row in self.rows]
        on_host = self.stop is None and all(source.argument for source in sources)
        record = program.record(
            PipelineRecord, lambda: PipelineRecord(self.stages, self.instruction, sources, on_host)
        )
        if self.stop is None and all(isinstance(end, int) for end in ends):
            lowering.require_equal_rows(ends, record.line)
        elif self.stop is None and not on_host:
            lowering.assert_equal_rows(ends)
        end = functools.reduce(cute.math.minimum, ends if self.stop is None else [*ends, self.stop])
        first = cute.assume(self.start, at_least=0)
        kind = lowering.TmaLoop if record.loaders else lowering.CpAsyncLoop
        loop = kind(record, self.rows, first, end - first)

        def item(step: cute.Int) -> tuple[object, ...]:
            stage = loop.advance(step)

            def piece(row: Tiles, buffer: cute.Tensor) -> SharedTile:
                masks = mask_of(row.windows[..., first + step], row.shape)
                return SharedTile(row.shape, buffer[..., stage], record)._with_masks(masks)

            return first + step, *map(piece, self.rows, loop.buffers)

        return iter(cute.range(end - first).map(item).then(loop.finish))


def pipeline(
    *rows: Tiles,
    stages: int = 3,
    start: cute.Int = 0,
    stop: cute.Int | None = None,
    instruction: str | None = None,
) -> TilePipeline:
    """Loop over `(k, tile, ...)`: tile number k of each of `rows`, in shared memory.

    k goes from `start` to the end of the rows, which must be equally long unless `stop` is given.
    The overhang holds zeros. Later tiles are on their way meanwhile, by the `instruction` "tma" or
    "cp.async".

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
    target = current().target
    if not rows or not all(isinstance(row, Tiles) for row in rows):
        raise cute.TraceError(
            "a pipeline goes through rows of tiles",
            "Make each with `tile.tiles(tensor, shape, coord)`, and pass `stages=` by keyword.",
        )
    if not isinstance(stages, int) or not MIN_STAGES <= stages <= MAX_STAGES:
        raise cute.TraceError(
            f"`stages` is a Python int from {MIN_STAGES} to {MAX_STAGES}, not {stages!r}"
        )
    if instruction not in (None, "tma", "cp.async"):
        raise cute.TraceError(f'`instruction` is "tma" or "cp.async", not {instruction!r}')
    if instruction == "cp.async" and not target.has("cp_async"):
        raise cute.TraceError(
            f"cp.async needs {FEATURES['cp_async']}, but the target is {target.arch}",
            "Without `instruction=`, the pipeline uses plain copies there.",
        )
    return TilePipeline(rows, stages, start, stop, instruction)
