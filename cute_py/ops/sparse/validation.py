"""The checks of what a sparse matrix is made from."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import numpy as np

import cute_py as cute

FORMATS = ("CSR", "2:4")


def checked_format(format: object) -> str:
    """Return a format's usual spelling."""
    if not isinstance(format, str) or format.strip().upper() not in FORMATS:
        raise cute.LaunchError(f'a SparseTensor\'s format is "CSR" or "2:4", not {format!r}')
    return format.strip().upper()


def checked_shape(shape: Iterable[int]) -> tuple[int, int]:
    """Return (rows, columns) as Python ints."""
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError):
        rows = columns = -1
    if min(rows, columns) < 0 or max(rows, columns) >= 2**63:
        raise cute.LaunchError(f"a SparseTensor's shape is (rows, columns), not {shape!r}")
    return rows, columns


def checked_indices(
    count: int, offsets: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return NumPy's row offsets and columns as int64, if they place `count` values in `shape`."""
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
    offsets = offsets.astype(np.int64)
    outside = (columns < 0) | (columns >= shape[1])
    if outside.any():
        entry = int(outside.argmax())
        row = int(np.searchsorted(offsets, entry, side="right")) - 1
        raise cute.LaunchError(
            f"row {row} has the column {columns[entry]}, at `columns[{entry}]`, but the matrix "
            f"has {shape[1]} columns",
            "Columns count from 0.",
        )
    return offsets, columns.astype(np.int64)
