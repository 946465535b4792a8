"""The transposing copy, between tensors that are contiguous along different modes.

A line is a run of elements along a tensor's contiguous mode. A block reads lines of the source
into shared memory, and gathers lines of the target from there. Aligned lines take a tile kernel.

The thread-level kernel moves aligned vectors even if lines start anywhere. A source line keeps its
skew, its distance from a vector's start, in shared memory. A target line is split among blocks at
sector boundaries rather than at equal indices, for which each block reads a halo of source lines.
The elements before a line's first whole vector and after its last are peeled off.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import cute_py as cute
from cute_py import tile
from cute_py.hardware import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP_SIZE
from cute_py.ops import checks, modes
from cute_py.ops.modes import Mode, modes_of, offset_view, shape_of, with_modes
from cute_py.ops.pointwise import apply

_MIN_TRANSPOSED = 256  # smaller matrices would leave most of a block idle
_MIN_SKEWED_VECTORS = 8  # of a line; shorter ones move in narrower vectors instead
_MAX_TILE_BYTES = 32_768
_MAX_TILE_ELEMENTS = 16_384
_MAX_SCALAR_TILE_ELEMENTS = 4096
_MIN_SECTOR_VECTORS = 64  # of a target line; shorter ones may share sectors between blocks
_CACHE_SHARE = 5  # the part of the L2 cache in which what has been read stays
_EVICT_SOURCE = "last"
"""The L2 cache then writes the target back sooner, which measures 2 to 3% faster."""

Corner = tuple[cute.Int, cute.Int]
Raster = tuple[cute.Int, ...]
"""The grid as (tile row within a band, tile column, band, batch)."""


class TransposeTiling(NamedTuple):
    """A block's tile of the source, and its threads, in powers of two."""

    columns: int
    rows: int
    threads: int


@cute.jit
def transpose(
    x: cute.ArrayLike,
    dim0: cute.Constexpr[int] = -2,
    dim1: cute.Constexpr[int] = -1,
    *,
    out: cute.ArrayLike | None = None,
) -> Any:
    """Return a copy of `x` with two modes swapped: `out`, or a new row-major array.

    >>> import numpy as np
    >>> transpose(np.arange(6).reshape(2, 3)).ravel()
    array([0, 3, 1, 4, 2, 5])
    """
    x = checks.checked_array("transpose", "x", x)
    first = checks.checked_dim("transpose", "dim0", dim0, x.ndim)
    second = checks.checked_dim("transpose", "dim1", dim1, x.ndim)
    order = tuple({first: second, second: first}.get(i, i) for i in range(x.ndim))
    swapped = x if first == second else cute.select(x, order)
    out = checks.result_array("transpose", out, shape_of(swapped), x=x)
    copy_strided(swapped, out)
    return out


def copy_strided(
    source: cute.Tensor, target: cute.Tensor, tiling: TransposeTiling | None = None
) -> None:
    """Launch a copy of one plain tensor to another of its shape. In one type, it keeps the bits."""
    if cute.size(target) == 0:
        return
    if source.dtype is not target.dtype:
        apply(lambda number: number, [source], target)
        return
    source, target = map(as_bits, (source, target))
    common = modes.common_modes(modes_of(target, source), 2)
    along = cute.static(_contiguous_mode, tuple(mode[2] for mode in common))
    if along == 0 or common[0][0] * common[along][0] < _MIN_TRANSPOSED:
        apply(lambda bits: bits, [source], target)
        return
    column = common.pop(along)
    row, *batches = common
    reads = _as_lines(source, [(n, step) for n, _, step in (column, row, *batches)])
    writes = _as_lines(
        target, [(n, step) for n, step, _ in (row, column, *batches)], is_target=True
    )
    _launch(reads, writes, tiling)


def as_bits(tensor: cute.Tensor) -> cute.Tensor:
    """Return the tensor as unsigned integers, so that all types of one width share a kernel."""
    return cute.recast(tensor, cute.as_dtype(f"uint{tensor.dtype.bits}"))


def _contiguous_mode(strides: tuple[int, ...]) -> int:
    return modes.fastest_first(strides)[0] if strides[0] else 0


class _Lines(NamedTuple):
    """The source or the target, as (element, line, batch), and how to access it."""

    tensor: cute.Tensor
    width: int
    """The elements of one access."""
    is_skewed: bool
    """Whether lines may start or end inside an access, or for the target inside a sector."""
    start: cute.Int = 0
    """The offset of the block's batch."""

    @property
    def unit(self) -> int:
        """At multiples of this, blocks split a target's line: no two of them share a sector."""
        return self.tensor.dtype.count_in(SECTOR_BYTES) if self.is_skewed else 1

    def skew(self, line: cute.Int, unit: int) -> cute.Int:
        """Return how many elements past a multiple of `unit` a line starts."""
        if not self.is_skewed:
            return 0
        pitch: cute.Int = self.tensor.layout.stride[1]
        return (self.start % unit + line % unit * (pitch % unit)) % unit

    def vector(self, line: cute.Int, first: cute.Int, width: int) -> cute.Tensor:
        """Return `width` elements of a line, which must be aligned to that."""
        step, pitch, _ = self.tensor.layout.stride
        return _vector_at(self.tensor, self.start + line * pitch + first * step, width)

    def contains(self, line: cute.Int, first: cute.Int, width: int) -> cute.Bool:
        """Return whether the elements of that vector all exist."""
        length, lines = (cute.size(self.tensor, mode) for mode in (0, 1))
        return (line >= 0) & (line < lines) & (first >= 0) & (first + width <= length)

    def head_or_tail(self, line: cute.Int, index: cute.Int) -> cute.Int:
        """Return element `index` of the two vectors in which a line starts and ends."""
        skew = self.skew(line, self.width)
        tail = (skew + cute.size(self.tensor, 0)) // self.width * self.width
        return index // self.width * tail + index % self.width - skew

    def is_peeled(self, line: cute.Int, element: cute.Int) -> cute.Int:
        """Return whether an element exists, but not all of its vector."""
        first = element - (self.skew(line, self.width) + element) % self.width
        return self.contains(line, element, 1) & ~self.contains(line, first, self.width)


def _vector_at(tensor: cute.Tensor, offset: cute.Int, width: int) -> cute.Tensor:
    return offset_view(tensor, cute.assume(offset, divisible_by=width), cute.Layout(width))


def _launch(source: _Lines, target: _Lines, tiling: TransposeTiling | None) -> None:
    dtype = source.tensor.dtype
    rows = source.tensor.shape[1]
    columns = target.tensor.shape[1]
    has_vectors = source.width == target.width == dtype.count_in(VECTOR_BYTES)
    tiling = tiling or cute.static(_choose_tiling, columns, rows, dtype, has_vectors)
    down = cute.ceil_div(rows + target.unit - 1, tiling.rows)
    across = cute.ceil_div(columns, tiling.columns)
    # Blocks go down whole columns of tiles, since the memory is fastest with writes in order. But
    # if neighbouring columns share lines, and one does not stay in the L2 cache, they go across.
    shares_lines = source.tensor.layout.stride[1] % dtype.count_in(LINE_BYTES) != 0
    kept = cute.target_of(source.tensor).l2_bytes // _CACHE_SHARE // dtype.bytes_of(tiling.columns)
    goes_across = shares_lines & (rows > kept)
    counts = cute.math.where(goes_across, 1, down), across, cute.math.where(goes_across, down, 1)
    raster = tuple(cute.assume(x, at_least=1) for x in (*counts, cute.size(source.tensor, 2)))
    is_aligned = has_vectors and not (source.is_skewed or target.is_skewed)
    if is_aligned and dtype.bytes_of(min(tiling.rows, tiling.columns)) >= LINE_BYTES:
        tensors = (cute.select(x.tensor, (2, 1, 0)) for x in (source, target))
        launch = functools.partial(transpose_kernel.launch, *tensors)
    else:
        launch = functools.partial(unaligned_kernel.launch, source, target)
    launch(tiling, raster, grid=cute.size(raster), block=tiling.threads, overlap=True)


def _choose_tiling(
    columns: int, rows: int, dtype: cute.DType, has_vectors: bool
) -> TransposeTiling:
    """Return the squarest tiling that suits a source of these extents."""
    most = _MAX_TILE_ELEMENTS if has_vectors else _MAX_SCALAR_TILE_ELEMENTS
    elements = min(most, dtype.count_in(_MAX_TILE_BYTES))
    wide, high = (min(1 << (extent - 1).bit_length(), 1024) for extent in (columns, rows))
    square_side = 1 << ((elements.bit_length() - 1) // 2)
    down = min(high, max(square_side, elements // wide))
    across = min(wide, elements // down)
    return TransposeTiling(across, down, min(max(across * down // 16, WARP_SIZE), 256))


def _as_lines(tensor: cute.Tensor, own: list[Mode], is_target: bool = False) -> _Lines:
    (length, step), *others = own
    widest = tensor.dtype.count_in(min(tensor.alignment, VECTOR_BYTES)) if step == 1 else 1
    unit = tensor.dtype.count_in(SECTOR_BYTES) if is_target else 1
    width, is_skewed = cute.static(_access, widest, unit, length, *(x for _, x in others))
    if not is_skewed:
        length = modes.assume_multiple(length, width)
        others = [(extent, modes.assume_multiple(stride, width)) for extent, stride in others]
    batch = tuple(zip(*others[1:], strict=True)) or modes.UNIT
    lines = with_modes(tensor, (length, 1 if step == 1 else step), others[0], batch)
    return _Lines(lines, width, is_skewed)


def _access(widest: int, unit: int, length: int, *strides: int) -> tuple[int, bool]:
    """Return the width, and whether lines are skewed: against it, or if long against `unit`."""
    width = math.gcd(widest, length, *strides)
    is_skewed = width < widest and length >= _MIN_SKEWED_VECTORS * widest
    is_long = length >= _MIN_SECTOR_VECTORS * widest
    is_skewed |= 2 * widest == unit and is_long and math.gcd(unit, *strides) < unit
    return widest if is_skewed else width, is_skewed


@tile.kernel
def transpose_kernel(
    source: cute.Tensor, target: cute.Tensor, tiling: TransposeTiling, raster: Raster
) -> None:
    """Copy `source`, (batch, row, column), to `target`, (batch, column, row)."""
    row, column, batch = _tile_coord(raster)
    values = tile.load(
        source, (tiling.rows, tiling.columns), (batch, row, column), evict=_EVICT_SOURCE
    )
    tile.store(target, values.T, (batch, column, row))


def _tile_coord(raster: Raster) -> tuple[cute.Int, cute.Int, cute.Int]:
    within, column, band, batch = cute.idx2crd(cute.block_idx().x, raster)
    return band * raster[0] + within, column, batch


@cute.kernel
def unaligned_kernel(
    source: _Lines, target: _Lines, tiling: TransposeTiling, raster: Raster
) -> None:
    """Copy `source`, (column, row, batch), to `target`, (row, column, batch)."""
    tile_row, tile_column, batch = _tile_coord(raster)
    row = tile_row * tiling.rows
    column = tile_column * tiling.columns
    halo = target.unit if target.is_skewed else 0
    # The lanes that gather one line are `target.width` rows apart. Padding avoids bank conflicts.
    pitch = tiling.columns + source.width
    groups = (halo + tiling.rows) // target.width
    rows = cute.Layout((target.width, groups), (pitch, target.width * pitch + source.width))
    shared = cute.make_smem_tensor(cute.make_layout(rows, cute.Layout(pitch)), source.tensor.dtype)
    source, target = (x._replace(start=x.tensor.layout(0, 0, batch)) for x in (source, target))
    _load_tile(source, shared, (row - halo, column), tiling)
    cute.sync_threads()
    _store_tile(source, shared, target, (row, column), tiling)


@cute.jit
def _load_tile(source: _Lines, shared: cute.Tensor, at: Corner, tiling: TransposeTiling) -> None:
    """Copy the aligned vectors that cover a tile's rows into shared memory."""
    row, column = at
    _, width, is_skewed, _ = source
    rows = cute.size(shared, 0)
    thread = cute.thread_idx().x
    across = tiling.columns // width

    coords = [divmod(i + thread, across) for i in range(0, rows * across, tiling.threads)]
    if is_skewed:  # a row that starts inside a vector ends in one more
        coords += [(i + thread, across) for i in range(0, rows, tiling.threads)]
    copies = []
    for local, vector in coords:
        first = column + vector * width - source.skew(row + local, width)
        staged = _vector_at(shared, shared.layout(local, vector * width), width)
        pred = (local < rows) & source.contains(row + local, first, width)
        copies.append((source.vector(row + local, first, width), staged, pred))
    atom = cute.atoms.vector_copy(shared.dtype, width * shared.dtype.bits, _EVICT_SOURCE)
    loaded = [cute.make_fragment_like(view) for view, _, _ in copies]
    for values, (view, _, pred) in zip(loaded, copies, strict=True):
        values.fill(0)
        cute.copy(atom, view, values, pred=pred)
    for values, (_, staged, pred) in zip(loaded, copies, strict=True):
        staged.store(values, pred)
    if is_skewed and (column == 0 or column + tiling.columns + width > cute.size(source.tensor, 0)):
        for index in cute.range(thread, 2 * rows * width, tiling.threads):
            local = index // (2 * width)
            element = source.head_or_tail(row + local, index % (2 * width))
            position = element - column + source.skew(row + local, width)
            if source.is_peeled(row + local, element) and 0 <= position < tiling.columns + width:
                shared[local, position] = source.vector(row + local, element, 1)[0]


@cute.jit
def _store_tile(
    source: _Lines, shared: cute.Tensor, target: _Lines, at: Corner, tiling: TransposeTiling
) -> None:
    """Write the tile's columns to the target's lines, in aligned vectors."""
    row, column = at
    _, width, is_skewed, _ = target
    unit = target.unit
    thread = cute.thread_idx().x
    lanes = min(tiling.rows // width, max(shared.dtype.count_in(LINE_BYTES) // width, 8), WARP_SIZE)
    lines = tiling.threads // lanes
    halo = cute.size(shared, 0) - tiling.rows

    def row_offset(down: cute.Int) -> cute.Int:
        line = cute.assume(halo + down, at_least=0)
        return shared.layout(line, source.skew(row + down, source.width))

    for step in cute.range(cute.ceil_div(tiling.columns, lines), unroll=4):
        local = step * lines + thread // lanes
        # Lines that are a multiple of `unit` apart have one skew, so steps share their addresses.
        top = thread % lanes * width - target.skew(column + local, unit)
        starts = [row_offset(top + i) for i in range(width)]
        for down in range(0, tiling.rows, lanes * width):
            first = row + top + down
            if (local < tiling.columns) & target.contains(column + local, first, width):
                values = cute.make_rmem_tensor(width, shared.dtype)
                for i in range(width):
                    values[i] = _vector_at(shared, starts[i] + shared.layout(down, local), 1)[0]
                target.vector(column + local, first, width).store(values)
    if is_skewed and (row < unit or row + tiling.rows > cute.size(target.tensor, 0)):
        for index in cute.range(thread, 2 * tiling.columns * width, tiling.threads):
            local = index // (2 * width)
            element = target.head_or_tail(column + local, index % (2 * width))
            is_ours = 0 <= element - row + target.skew(column + local, unit) < tiling.rows
            if is_ours and target.is_peeled(column + local, element):
                staged = _vector_at(shared, row_offset(element - row) + local, 1)
                target.vector(column + local, element, 1)[0] = staged[0]
