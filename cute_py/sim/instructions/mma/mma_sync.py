"""`mma.sync`, and the places of fragment elements, which wgmma shares.

As in the PTX manual, a lane is 4g + t, and p elements fit in a register.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from cute_py.hardware import WARP_SIZE
from cute_py.sim.machine.execution import Execution, model

_TF32_BITS = np.uint32(0xFFFFE000)


@model("mma")
def multiply(call: Execution, shape: tuple[int, int, int], saturate: bool, order: str) -> None:
    """Add the product of the fragments `a` and `b` to `d`."""
    call.require_whole_warp()
    call.count(mma=call.lanes.issued)
    m, n, k = shape
    d = call.fragment("d")
    a, b = call.fragment("a").read_by_warp(), call.fragment("b").read_by_warp()
    if a.dtype == np.float16 and m == 8:
        in_a, in_b, in_d = _places_in_quad_pairs(order, d.storage.itemsize)
    else:  # an A of 8 rows is laid out as B is, and its accumulator is the upper half of one of 16
        in_a = (places_of_a if m == 16 else places_of_b)(k, a.itemsize)
        in_b = places_of_b(k, b.itemsize)
        in_d = places_of_accumulator(n)[: m // 4]
    left = assemble(a, in_a, k).reshape(-1, m, k)
    right = assemble(b, in_b, k).reshape(-1, n, k)
    product = (left @ right.swapaxes(1, 2)).reshape(len(a), -1)
    total = product.take(in_d, axis=1) + d.read_by_warp()
    d.write_by_warp(narrowed(total, d.storage.dtype, saturate))


def widened(operand: np.ndarray) -> np.ndarray:
    """Return an operand as float64.

    An instruction's sum of narrower types is then all but exact, so that, as on a GPU, its bits do
    not depend on the instruction's shape.
    """
    if operand.dtype == np.float32:  # tfloat32, whose low bits are ignored
        operand = (operand.view(np.uint32) & _TF32_BITS).view(np.float32)
    return operand.astype(np.float64)


def narrowed(total: np.ndarray, dtype: np.dtype, saturate: bool) -> np.ndarray:
    """Return sums in the accumulator's type. Integers wrap, unless they `saturate`."""
    if dtype == np.int32:
        total = (total.clip(-(2**31), 2**31 - 1) if saturate else total).astype(np.int64)
    return total.astype(dtype, copy=False)


def assemble(fragments: np.ndarray, places: np.ndarray, columns: int) -> np.ndarray:
    """Turn (batch, element, lane) into widened matrices (batch, row, column)."""
    matrices = fragments.reshape(len(fragments), -1).take(places.argsort(axis=None), axis=1)
    return widened(matrices).reshape(len(fragments), -1, columns)


@functools.cache
def places_of_a(k: int, element_bytes: int) -> np.ndarray:
    """Map (element, lane) to a row-major index into 16 × `k`."""
    i, g, t = _indices(16 * k)
    p = max(4 // element_bytes, 1)
    register, j = divmod(i, p)
    return (g + 8 * (register % 2)) * k + p * t + j + 4 * p * (register // 2)


@functools.cache
def places_of_b(k: int, element_bytes: int) -> np.ndarray:
    """Map (element, lane) to a row-major index into 8 × `k`."""
    i, g, t = _indices(8 * k)
    p = max(4 // element_bytes, 1)
    register, j = divmod(i, p)
    return g * k + p * t + j + 4 * p * register


@functools.cache
def places_of_accumulator(n: int) -> np.ndarray:
    """Map (element, lane) to a row-major index into 16 × `n`."""
    i, g, t = _indices(16 * n)
    return (g + 8 * (i // 2 % 2)) * n + 8 * (i // 4) + 2 * t + i % 2


@functools.cache
def _places_in_quad_pairs(order: str, sum_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Map (element, lane) to indices into A, B and C of m8n8k4's four float16 products."""
    i, lane = np.indices((8, WARP_SIZE))
    first_row = 8 * (lane // 4 % 4) + 4 * (lane // 16)
    along_k = (first_row + lane % 4) * 4 + i
    across_k = (first_row + i) * 4 + lane % 4
    a = along_k if order.startswith("row") else across_k
    b = along_k if order.endswith("col") else across_k
    if sum_bytes == 2:
        row, column = lane % 4, i
    else:
        row, column = (lane & 1) + (i & 2), (i & 4) + (lane & 2) + (i & 1)
    return a[:4], b[:4], (first_row + row) * 8 + column


def _indices(elements: int) -> tuple[NDArray[np.int64], ...]:
    i, lane = np.indices((elements // WARP_SIZE, WARP_SIZE))
    return i, lane // 4, lane % 4
