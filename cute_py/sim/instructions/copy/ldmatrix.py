"""`ldmatrix` and `stmatrix`.

Lanes 8i to 8i + 7 address the rows of matrix i. Register i of lane 4g + t holds columns 2t and
2t + 1 of row g; transposed, it holds rows 2t and 2t + 1 of column g.
"""

import functools

import numpy as np

from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.sim.lanes import LANES
from cute_py.sim.machine.execution import Execution, model


@model("ldmatrix")
def load(call: Execution, count: int, transpose: bool) -> None:
    """Distribute the rows of `count` matrices among the lanes."""
    rows = _addressing_lanes(call, count)
    data = rows.expand(rows.access("address", VECTOR_BYTES).read())
    elements = data.view(np.uint16).reshape(len(data), -1)
    call.set_bytes("value", elements.take(_places(count, transpose), axis=1).view(np.uint8))


@model("stmatrix")
def store(call: Execution, count: int, transpose: bool) -> None:
    """Collect the rows of `count` matrices from the lanes."""
    rows = _addressing_lanes(call, count)
    held = call.get_bytes("value").view(np.uint16)
    elements = np.zeros((len(held), WARP_SIZE * 8), np.uint16)
    elements[:, _places(count, transpose)] = held
    data = elements.view(np.uint8).reshape(len(held), WARP_SIZE, VECTOR_BYTES)
    rows.access("address", VECTOR_BYTES).write(rows.active(data, VECTOR_BYTES))


def _addressing_lanes(call: Execution, count: int) -> Execution:
    call.require_whole_warp()
    return call if count == 4 else call.only(call.mask & (count > LANES // 8))


@functools.cache
def _places(count: int, transpose: bool) -> np.ndarray:
    """Map (lane, 16-bit half of its registers) to an index into (matrix, row, column)."""
    lane, half = np.indices((WARP_SIZE, 2 * count))
    across = lane // 4
    along = 2 * (lane % 4) + half % 2
    row, column = (along, across) if transpose else (across, along)
    return 64 * (half // 2) + 8 * row + column
