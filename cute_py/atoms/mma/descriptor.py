"""The descriptor with which `wgmma` finds an operand, derived from the operand's layout."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from cute_py.atoms.smem_layout import CHUNK_BYTES
from cute_py.errors import LayoutError
from cute_py.layout import Layout, product_each
from cute_py.tensor import DType

_MODE_FIELD = {0: 0, 128: 1, 64: 2, 32: 3}
ADDRESS_MASK = 0x3FFFF


class Descriptor(NamedTuple):
    """A descriptor, but for its start address."""

    transposed: bool
    """Whether the operand is MN-major."""
    swizzle_bytes: int
    leading_bytes: int
    stride_bytes: int

    @property
    def low(self) -> int:
        """The low 32 bits, to which the start address in chunks is added."""
        return (self.leading_bytes // CHUNK_BYTES) << 16

    @property
    def high(self) -> int:
        """The high 32 bits."""
        return self.stride_bytes // CHUNK_BYTES | _MODE_FIELD[self.swizzle_bytes] << 30


@functools.lru_cache(256)
def describe_operand(tile: Layout, swizzle_bytes: int, dtype: DType) -> Descriptor:
    """Return the descriptor of one instruction's (MN, K) `tile`, given before its swizzle."""
    rows, depth = product_each(tile.shape)
    mn, k = np.ogrid[:rows, :depth]
    actual = np.broadcast_to(tile(mn, k) * dtype.bytes, (rows, depth))
    width = swizzle_bytes or CHUNK_BYTES
    for transposed in (False, True) if dtype.bits == 16 else (False,):
        # The hardware sees blocks of 8 lines of `width` bytes, and a step between blocks each way.
        line, byte = (k, mn * dtype.bytes) if transposed else (mn, k * dtype.bytes)
        table = actual.T if transposed else actual
        per_line = width // dtype.bytes
        next_lines = int(table[8, 0]) if table.shape[0] > 8 else 0
        next_bytes = int(table[0, per_line]) if table.shape[1] > per_line else 0
        expected = (
            line // 8 * next_lines + line % 8 * width + byte // width * next_bytes + byte % width
        )
        steps = (next_lines, next_bytes)
        if (actual == expected).all() and all(
            step >= 0 and step % CHUNK_BYTES == 0 for step in steps
        ):
            leading, stride = steps if transposed and not swizzle_bytes else steps[::-1]
            if swizzle_bytes and not transposed:
                if depth > per_line:
                    raise LayoutError(
                        f"this wgmma reads {depth * dtype.bytes} bytes along K, so a K-major "
                        f"operand cannot have a {swizzle_bytes}-byte swizzle",
                        "Use a wider one, as cute.make_smem_layout gives, or none.",
                    )
                leading = CHUNK_BYTES  # unused, and set as the ISA's examples set it
            return Descriptor(transposed, swizzle_bytes, leading, stride)
    if dtype.bits != 16 and actual[1, 0] == dtype.bytes:
        raise LayoutError(
            f"wgmma reads {dtype} operands only K-major, but {tile} is MN-major",
            "Only 16-bit operands can be either. Transpose it on its way into shared memory.",
        )
    raise LayoutError(
        f"wgmma cannot read a {dtype} operand laid out as {tile} with "
        f"{f'a {swizzle_bytes}-byte' if swizzle_bytes else 'no'} swizzle",
        f"It needs blocks of 8 adjacent lines of {width} bytes, as cute.make_smem_layout gives.",
    )
