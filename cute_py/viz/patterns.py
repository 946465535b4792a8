"""The accesses that have names: ways in which one warp may go over memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cute_py import atoms
from cute_py.analysis import LANES, element_type
from cute_py.atoms import TiledCopy, make_tiled_copy, make_tiled_copy_A, make_tiled_mma
from cute_py.errors import LayoutError
from cute_py.layout import Layout, RowMajor, require_numbers, size
from cute_py.tensor import DType

_VECTOR_BITS = 128


def _warp(memory: Any, dtype: DType, *, down: bool, wide: bool) -> TiledCopy:
    """Return one warp's copy, with its lanes down a column or along a row until that ends."""
    bits = _VECTOR_BITS if wide else dtype.bits
    values = bits // dtype.bits
    if len(memory) < 2:
        return make_tiled_copy(atoms.vector_copy(dtype, bits), Layout(LANES), Layout(values))
    room = size(memory, 0) if down else -(-size(memory, 1) // values)
    first = min(LANES, 1 << max(room - 1, 0).bit_length())
    lanes = Layout((first, LANES // first)) if down else Layout((LANES // first, first), RowMajor)
    return make_tiled_copy(atoms.vector_copy(dtype, bits), lanes, Layout((1, values)))


def _ldmatrix(memory: Any, dtype: DType) -> TiledCopy:
    operand = {1: "int8", 2: "float16", 4: "tfloat32"}.get(dtype.bytes)
    if operand is None:
        raise LayoutError(f"ldmatrix does not load {dtype}", "Choose a type of 1, 2 or 4 bytes.")
    return make_tiled_copy_A(atoms.ldmatrix(dtype), make_tiled_mma(atoms.mma_sync(operand)))


PATTERNS: dict[str, Callable[[Any, DType], Any]] = {
    "columns": partial(_warp, down=True, wide=False),
    "rows": partial(_warp, down=False, wide=False),
    "columns of vectors": partial(_warp, down=True, wide=True),
    "rows of vectors": partial(_warp, down=False, wide=True),
    "ldmatrix": _ldmatrix,
}


def resolved(access: Any, memory: Any, dtype: Any) -> Any:
    """Return the access that the name of a pattern stands for, or any other as it is."""
    if not isinstance(access, str):
        return access
    layout = getattr(memory, "layout", memory)
    require_numbers(layout, "counting bank conflicts")
    return PATTERNS[access](layout, element_type(None, memory, dtype, f"the access {access!r}"))
