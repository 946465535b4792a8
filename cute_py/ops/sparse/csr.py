"""CSR matrices: how they are checked and stored, and their product.

Rows are cut into segments of about 256 entries, longest first. A group of threads gathers the rows
of B for one segment.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.ops.modes import UNIT, modes_of, with_modes
from cute_py.pipeline import padded_copy

PACK = 4
"""The entries that a thread loads at once. Rows are padded to that with the column -1."""
LONGEST = 64
"""The packs in a segment, unless a row has more than the square of this."""
_THREADS = 128

Array = TypeVar("Array")
Shape = tuple[int, int]


def _check_indices(count: int, offsets: np.ndarray, columns: np.ndarray, shape: Shape) -> None:
    """Refuse row offsets and columns that do not place `count` values in `shape`."""
    for name, array in (("row_offsets", offsets), ("columns", columns)):
        if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
            raise cute.LaunchError(
                f"`{name}` is a vector of integers, not {array.dtype} of the shape {array.shape}"
            )
    if len(offsets) != shape[0] + 1:
        raise cute.LaunchError(
            f"{shape[0]} rows need {shape[0] + 1} row offsets, but there are {len(offsets)}",
            "Pass `indices=(row_offsets, columns)`, in that order.",
        )
    if len(columns) != count:
        raise cute.LaunchError(f"there are {count} values, but {len(columns)} columns")
    if offsets[0] != 0:
        raise cute.LaunchError(f"row 0 starts at offset {offsets[0]}, but it must start at 0")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        row = int(falls.argmax())
        raise cute.LaunchError(
            f"the row offsets decrease: row {row} starts at {offsets[row]} and ends at "
            f"{offsets[row + 1]}"
        )
    if offsets[-1] != count:
        row = min(int((offsets <= count).sum()), shape[0]) - 1
        place = f"row {row} ends at offset {offsets[row + 1]}" if shape[0] else "there are no rows"
        raise cute.LaunchError(
            f"{place}, but there are {count} values", "The last offset is the number of values."
        )
    outside = (columns < 0) | (columns >= shape[1])
    if outside.any():
        entry = int(outside.argmax())
        row = int(np.searchsorted(offsets, entry, side="right")) - 1
        raise cute.LaunchError(
            f"row {row} has the column {columns[entry]}, at `columns[{entry}]`, but the matrix "
            f"has {shape[1]} columns",
            "Columns count from 0.",
        )


class Segments(NamedTuple, Generic[Array]):
    """The arrays of a CSR matrix. The first two are (pack, PACK)."""

    values: Array
    columns: Array
    table: Array
    """For each segment: its first pack, the end, its row, and its partial sum's place or -1."""
    splits: Array
    """For each row that has several segments: its first partial sum, the end, and the row."""


def cut(
    values: np.ndarray, offsets: np.ndarray, columns: np.ndarray, shape: Shape
) -> Segments[np.ndarray]:
    """Check a matrix's NumPy arrays, and return its segments."""
    _check_indices(len(values), offsets, columns, shape)
    offsets = offsets.astype(np.int64)
    lengths = np.diff(offsets)
    packs = -(-lengths // PACK)
    ends = np.cumsum(packs)
    total = int(packs.sum())
    index = np.int32 if max(shape[1], total + len(lengths)) < 2**30 else np.int64
    places = np.arange(len(values)) + np.repeat((ends - packs) * PACK - offsets[:-1], lengths)
    padded = np.zeros(total * PACK, values.dtype), np.full(total * PACK, -1, index)
    padded[0][places] = values
    padded[1][places] = columns

    # One thread adds up a row's partial sums, so they must not be many more than a segment's terms.
    longest = max(LONGEST, math.isqrt(int(packs.max(initial=0))))
    counts = np.maximum(-(-packs // longest), 1)  # an empty row has one, which writes its zeros
    row = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    start = ends[row] - packs[row]
    first, end = (start + packs[row] * i // counts[row] for i in (number, number + 1))
    is_partial = counts[row] > 1
    table = np.stack([first, end, row, np.where(is_partial, np.cumsum(is_partial) - 1, -1)], axis=1)
    # Sorting only by the power of two keeps neighbours together, which often share columns.
    table = table[np.argsort(-np.frexp(end - first)[1], kind="stable")]

    (split,) = np.nonzero(counts > 1)
    last = np.cumsum(counts[split])
    splits = np.stack([last - counts[split], last, split], axis=1)
    values, columns = (x.reshape(total, PACK) for x in padded)
    return Segments(values, columns, table.astype(index), splits.astype(index))


def expand(segments: Segments[np.ndarray], shape: Shape) -> np.ndarray:
    """Return the dense matrix of NumPy segments. Repeated columns are added, and rounded once."""
    values, columns, table, _ = segments
    first, end, row, _ = table[np.argsort(table[:, 0])].T
    rows = np.repeat(row.astype(np.int64), (end - first) * PACK)
    is_entry = columns.reshape(-1) >= 0
    offsets = rows * shape[1] + columns.reshape(-1)
    places, which = np.unique(offsets[is_entry], return_inverse=True)
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[places] = np.bincount(which, values.reshape(-1)[is_entry].astype(np.float64))
    return dense


class ThreadGroup(NamedTuple):
    """The threads that share a segment."""

    width: int
    """The columns of B that each has."""
    across: int
    """How many lie side by side, over one slab of B."""
    ways: int
    """How many take the segment's packs in turn."""


def choose_group(columns: int, dtype: cute.DType, packs: int, segments: int) -> ThreadGroup:
    """Return a group as wide as B, up to a warp. For a narrow B it also spreads along the row."""
    width = min(dtype.count_in(VECTOR_BYTES), _power_above(columns))
    across = min(_power_above(cute.ceil_div(columns, width)), WARP_SIZE)
    ways = min(WARP_SIZE // across, _power_above(packs // (2 * segments))) if across < 8 else 1
    return ThreadGroup(width, across, ways)


def _power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@cute.jit
def multiply(
    a: Segments[cute.Tensor], partial_rows: cute.Int, b: cute.Tensor, c: cute.Tensor
) -> None:
    """Set `c` (M, N) to the product with `b` (K, N). `a` has `partial_rows` partial sums."""
    columns = c.shape[1]
    segments = a.table.shape[0]
    # Gathered from rows that are not contiguous, each element would cost a whole sector.
    if columns > 1 and b.layout.stride[1] != 1 and b.shape[0] > 0:
        b = padded_copy(with_modes(b, *modes_of(b), UNIT))[..., 0]
    group = cute.static(choose_group, columns, b.dtype, a.values.shape[0], segments)
    slab_columns = group.width * group.across
    slabs = cute.ceil_div(columns, slab_columns)
    partials = None
    if partial_rows > 0:
        partials = cute.empty((partial_rows, slabs * slab_columns), b.dtype.accumulator, like=c)
    blocks = cute.ceil_div(segments, _THREADS // (group.across * group.ways))
    csr_kernel.launch(a, b, c, partials, group, blocks, grid=blocks * slabs, block=_THREADS)
    if partials is not None:
        blocks = cute.ceil_div(a.splits.shape[0] * columns, _THREADS)
        add_segments_kernel.launch(a.splits, partials, c, grid=blocks, block=_THREADS)


@cute.kernel
def csr_kernel(
    a: Segments[cute.Tensor],
    b: cute.Tensor,
    c: cute.Tensor,
    partials: cute.Tensor | None,
    group: ThreadGroup,
    blocks: cute.Int,
) -> None:
    # Slabs go one after another, so that the part of B in use stays in the L2 cache.
    slab, block = divmod(cute.block_idx().x, cute.assume(blocks, at_least=1))
    groups = _THREADS // (group.across * group.ways)
    way, lane, member = cute.idx2crd(cute.thread_idx().x, (group.ways, group.across, groups))
    segment = block * groups + member
    vector = slab * group.across + lane
    is_active = segment < a.table.shape[0] and vector * group.width < c.shape[1]

    def mine(matrix: cute.Tensor, row: cute.Int) -> cute.Tensor:
        return cute.local_tile(matrix[row, None], group.width, vector)

    def fetch(array: cute.Tensor, row: cute.Int, pred: cute.Bool | None = None) -> cute.Tensor:
        rows = cute.make_tensor(array, cute.Layout((array.shape[0], PACK), (PACK, 1)))
        return rows[row, None].load(pred=pred)

    first, end, row, place = fetch(a.table, segment, is_active)
    acc = cute.make_rmem_tensor(group.width, b.dtype.accumulator)
    acc.fill(0)
    for pack in cute.range(first + way, end, group.ways, unroll=1):
        columns = fetch(a.columns, pack)
        values = fetch(a.values, pack).to(acc.dtype)
        rows = [mine(b, column).load(pred=column >= 0) for column in columns]
        for value, terms in zip(values, rows, strict=True):
            acc.store(cute.math.fma(value, terms.to(acc.dtype), acc))
    if group.ways > 1:
        acc.store(cute.warp_reduce(acc, width=group.ways))
    if is_active and way == 0:
        if partials is not None and place >= 0:
            cute.copy(acc, mine(partials, place))
        else:
            cute.copy(acc.to(c.dtype), mine(c, row))


@cute.kernel
def add_segments_kernel(splits: cute.Tensor, partials: cute.Tensor, c: cute.Tensor) -> None:
    """Add up each long row's partial sums, always in the same order."""
    index = cute.int64(cute.block_idx().x) * cute.block_dim().x + cute.thread_idx().x
    split, column = divmod(index, cute.assume(c.shape[1], at_least=1))
    if split < splits.shape[0]:
        total = partials.dtype(0)
        for place in cute.range(splits[split, 0], splits[split, 1], unroll=8):
            total += partials[place, column]
        c[splits[split, 2], column] = c.dtype(total)
