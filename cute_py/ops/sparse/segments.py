"""How a CSR matrix is stored: its rows cut into segments of about 256 entries, longest first."""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

PACK = 4
"""The entries that a thread loads at once. Rows are padded to that with the column -1."""
LONGEST = 64
"""The packs in a segment, unless a row has more than the square of this."""

Array = TypeVar("Array")


class Segments(NamedTuple, Generic[Array]):
    """The arrays of a CSR matrix."""

    values: Array
    """(pack, PACK)."""
    columns: Array
    """(pack, PACK)."""
    table: Array
    """For each segment: its first pack, the end, its row, and its partial sum's place or -1."""
    splits: Array
    """For each row that has several segments: its first partial sum, the end, and the row."""


def cut(
    values: np.ndarray, offsets: np.ndarray, columns: np.ndarray, width: int
) -> Segments[np.ndarray]:
    """Return the segments of checked NumPy arrays, for a matrix of `width` columns."""
    lengths = np.diff(offsets)
    packs = -(-lengths // PACK)
    ends = np.cumsum(packs)
    total = int(packs.sum())
    index = np.int32 if max(width, total + len(lengths)) < 2**30 else np.int64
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


def expand(segments: Segments[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Return the dense matrix of NumPy segments. Repeated columns are added, and rounded once."""
    values, columns, table, _ = segments
    first, end, row, _ = table[np.argsort(table[:, 0])].T
    rows = np.repeat(row.astype(np.int64), (end - first) * PACK)
    is_entry = columns.reshape(-1) >= 0
    places, which = np.unique(
        (rows * shape[1] + columns.reshape(-1))[is_entry], return_inverse=True
    )
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[places] = np.bincount(which, values.reshape(-1)[is_entry].astype(np.float64))
    return dense
