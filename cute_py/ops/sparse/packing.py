"""How a 2:4 matrix is stored: in the order in which the kernels want it in shared memory.

Both arrays are (k-tile, line, LINE), where a k-tile is `K_TILE` columns of the matrix. So a stage
is one run of each, and a thread's positions for two instructions are one word.
"""

from __future__ import annotations

import numpy as np

import cute_py as cute

K_TILE = 64
LINE = 256
"""The elements that TMA copies as one row."""
VALUE_ROWS = 8
"""The rows of the matrix in a line of kept values."""
POSITION_ROWS = 64
"""Those in a line of positions, which is the sparse MMA's metadata."""
FIRST_TWO = 0x4444
"""Positions are stored XOR this, so that the zeros which fill an overhanging tile are valid."""
NO_FAULT = 2**63 - 1
_GROUP = 4  # the columns that keep two elements
_SPAN = 16  # the columns that have one uint16 of positions
_THREADS = 256


def _value_layout(rows: int, k_tiles: int) -> cute.Layout:
    """Return (row, kept column, k-tile), in the blocks of 8 × 8 that tensor cores read."""
    return cute.Layout(((8, rows // 8), (8, 4), k_tiles), ((8, LINE), (1, 64), rows * K_TILE // 2))


def _position_layout(rows: int, k_tiles: int) -> cute.Layout:
    """Return (row, span of 16 columns, k-tile), in the order of the lanes that need them."""
    return cute.Layout(((8, 2, rows // 16), 4, k_tiles), ((8, 1, 64), 2, rows * K_TILE // _SPAN))


def as_matrices(values: cute.Tensor, positions: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    """Return the stages (LINE, line, stage) of both arrays as (row, K, stage)."""
    _, lines, stages = values.shape
    sA = cute.make_tensor(values, _value_layout(lines * VALUE_ROWS, stages))
    return sA, cute.make_tensor(positions, _position_layout(lines * VALUE_ROWS, stages))


@cute.jit
def compress(x: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor, cute.Tensor]:
    """Return the values, the positions, and the first group that is too full, or `NO_FAULT`."""
    strips, k_tiles = cute.ceil_div(x.shape, (POSITION_ROWS, K_TILE))
    k_tiles = k_tiles if k_tiles > 0 else 1
    values = cute.empty((k_tiles, strips * (POSITION_ROWS // VALUE_ROWS), LINE), like=x)
    positions = cute.empty((k_tiles, strips, LINE), cute.uint16, like=x)
    fault = cute.empty(1, cute.int64, like=x)
    no_fault_kernel.launch(fault, grid=1, block=1)
    if strips > 0:
        compress_kernel.launch(x, values, positions, fault, grid=strips * k_tiles, block=_THREADS)
    return values, positions, fault


@cute.kernel
def no_fault_kernel(fault: cute.Tensor) -> None:
    fault[0] = NO_FAULT


@cute.kernel
def compress_kernel(
    x: cute.Tensor, values: cute.Tensor, positions: cute.Tensor, fault: cute.Tensor
) -> None:
    """A block takes one k-tile of 64 rows, and a thread 16 columns of a row."""
    strip, k_tile = divmod(cute.block_idx().x, cute.assume(values.shape[0], at_least=1))
    row, span = divmod(cute.thread_idx().x, K_TILE // _SPAN)
    whole_row = strip * POSITION_ROWS + row
    first = k_tile * K_TILE + span * _SPAN
    given = cute.make_rmem_tensor(_SPAN, x.dtype)
    given.fill(0)
    if whole_row < x.shape[0] and first < x.shape[1]:
        given.store(cute.local_tile(x[whole_row, None], _SPAN, first // _SPAN).load())
    kept = cute.make_rmem_tensor(_SPAN // 2, x.dtype)
    bits = cute.int32(0)
    for group in range(_SPAN // _GROUP):
        a, b, c, d = (given[_GROUP * group + i] for i in range(_GROUP))
        if sum(cute.int32(value != 0) for value in (a, b, c, d)) > 2:
            number = cute.int64(whole_row) * x.shape[1] + first + _GROUP * group
            cute.atomic(fault, 0).min(number)
        high = 3 if d != 0 else 2 if c != 0 else 1
        low = 2 if c != 0 and d != 0 else 1 if b != 0 and high > 1 else 0
        kept[2 * group] = c if low == 2 else b if low == 1 else a
        kept[2 * group + 1] = d if high == 3 else c if high == 2 else b
        bits |= (low | high << 2) << 4 * group
    line = values[k_tile, whole_row // VALUE_ROWS, None]
    cute.copy(kept, cute.local_tile(line, 8, _value_layout(8, 1)(row % 8, 8 * span, 0) // 8))
    place = _position_layout(POSITION_ROWS, 1)(row, span, 0)
    positions[k_tile, strip, place] = cute.uint16(bits ^ FIRST_TWO)


def expand(values: np.ndarray, positions: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the dense matrix of NumPy arrays of values and positions."""
    k_tiles, strips, _ = positions.shape
    rows = strips * POSITION_ROWS
    kept = values.reshape(k_tiles, rows // 8, 4, 8, 8).transpose(1, 3, 0, 2, 4)
    words = positions.reshape(k_tiles, rows // 16, 8, 4, 2).transpose(1, 4, 2, 0, 3) ^ FIRST_TWO
    places = words[..., None] >> np.arange(0, 16, 2, dtype=np.uint16) & 3
    groups = rows * k_tiles * K_TILE // _GROUP
    dense = np.zeros((groups, _GROUP), values.dtype)
    np.put_along_axis(dense, places.reshape(groups, 2), kept.reshape(groups, 2), axis=1)
    return dense.reshape(rows, k_tiles * K_TILE)[: shape[0], : shape[1]]
