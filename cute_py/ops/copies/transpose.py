"""The copy between tensors that are contiguous along different modes."""

from __future__ import annotations

import math
from typing import Any

import cute_py as cute
from cute_py import tile
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES
from cute_py.ops.copies.unaligned_transpose import Side, Tiling, ragged_turn_kernel
from cute_py.ops.modes import Mode, known_multiple, with_modes

_LEAST_RAGGED_VECTORS = 8
_SECTOR_BYTES = 32  # Ragged target lines are cut at these, so that no two blocks share one.
_TILE_BYTES, _MOST_ELEMENTS, _MOST_WITHOUT_VECTORS = 32768, 16384, 4096
_RAGGED_BAND = 32
_FEW_TILES = 8


def choose_tiling(columns: int, rows: int, element_bytes: int, has_vectors: bool) -> Tiling:
    """Return the squarest tiling that suits a source of these extents."""
    most = _MOST_ELEMENTS if has_vectors else _MOST_WITHOUT_VECTORS
    elements = min(most, _TILE_BYTES // element_bytes)
    wide, high = (min(1 << (extent - 1).bit_length(), 1024) for extent in (columns, rows))
    down = min(high, max(1 << (elements.bit_length() - 1) // 2, elements // wide))
    across = min(wide, elements // down)
    return Tiling(across, down, min(max(across * down // 16, 32), 256))


def turn(
    source: cute.Tensor,
    target: cute.Tensor,
    modes: tuple[Mode, ...],
    tiling: Tiling | None = None,
) -> None:
    """Launch the copy. `modes` are (row, column, batches...), with the target's stride first."""
    (rows, *_), (columns, *_), *batches = modes
    size = source.dtype.bytes
    source, reads = _lines(source, [(n, step) for n, _, step in (modes[1], modes[0], *batches)])
    target, writes = _lines(target, [(n, step) for n, step, _ in modes])
    has_vectors = reads.width == writes.width == VECTOR_BYTES // size
    tiling = tiling or cute.static(choose_tiling, columns, rows, size, has_vectors)
    cut = _SECTOR_BYTES // size if writes.is_ragged else 1
    down, across = cute.ceil_div((rows + cut - 1, columns), (tiling.rows, tiling.columns))
    is_aligned = has_vectors and not (reads.is_ragged or writes.is_ragged)
    # Blocks go down a band of tiles before they go across, so that neighbours meet in L2.
    if is_aligned and min(tiling.rows, tiling.columns) * size >= LINE_BYTES:
        bands = cute.math.where(across <= _FEW_TILES, down, 1)
        kernel: Any = turn_kernel
        arguments: Any = cute.select(source, (2, 1, 0)), cute.select(target, (2, 1, 0)), tiling
    else:
        bands = cute.ceil_div(down, _RAGGED_BAND)
        kernel, arguments = ragged_turn_kernel, (source, target, reads, writes, tiling, cut)
    counts = cute.ceil_div(down, bands), across, bands, cute.size(source, 2)
    order = tuple(cute.assume(count, at_least=1) for count in counts)
    kernel.launch(*arguments, order, grid=cute.size(order), block=tiling.threads, overlap=True)


@tile.kernel
def turn_kernel(source: cute.Tensor, target: cute.Tensor, tiling: Tiling, order: Any) -> None:
    """Copy `source`, (batch, row, column), to `target`, (batch, column, row)."""
    within, column, band, batch = cute.idx2crd(cute.block_idx().x, order)
    row = band * order[0] + within
    held = tile.load(source, (tiling.rows, tiling.columns), (batch, row, column))
    tile.store(target, held.T, (batch, column, row))


def _lines(tensor: cute.Tensor, modes: list[Mode]) -> tuple[cute.Tensor, Side]:
    """Return the tensor as (element, line, batch), and how to access it."""
    (length, step), *others = modes
    widest = min(tensor.alignment, VECTOR_BYTES) // tensor.dtype.bytes if step == 1 else 1
    side = cute.static(_side, widest, length, tuple(stride for _, stride in others))
    if not side.is_ragged:
        length = known_multiple(length, side.width)
        others = [(extent, known_multiple(stride, side.width)) for extent, stride in others]
    batch = tuple(zip(*others[1:], strict=True)) or (1, 0)
    return with_modes(tensor, (length, 1 if step == 1 else step), others[0], batch), side


def _side(widest: int, length: int, strides: tuple[int, ...]) -> Side:
    width = math.gcd(widest, length, *strides)
    if width < widest and length >= _LEAST_RAGGED_VECTORS * widest:
        return Side(widest, True)
    return Side(width, False)
