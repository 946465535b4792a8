"""The matrix descriptor of a `wgmma` operand in shared memory, derived from its layout."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from cute_py.atoms.lowering import AtomOperand, Builder
from cute_py.atoms.smem_layout import swizzle_bytes, unswizzled_offset
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import VECTOR_BYTES
from cute_py.layout import Int, Layout, composition, known_multiple, product_each, size
from cute_py.tensor import DType, Tensor, int32, plain_layout, uint32

_MODE_FIELD = {0: 0, 128: 1, 64: 2, 32: 3}
ADDRESS_MASK = 0x3FFFF
"""The rest of a shared address is the block's rank in its cluster."""


class Descriptor(NamedTuple):
    """A matrix descriptor without its start address."""

    transposed: bool
    """Whether the operand is MN-major."""
    swizzle_bytes: int
    leading_bytes: int
    stride_bytes: int

    @property
    def low(self) -> int:
        """The low 32 bits, to which the start address in 16-byte chunks is added."""
        return (self.leading_bytes // VECTOR_BYTES) << 16

    @property
    def high(self) -> int:
        return self.stride_bytes // VECTOR_BYTES | _MODE_FIELD[self.swizzle_bytes] << 30


@functools.lru_cache(256)
def describe_operand(tile: Layout, swizzle: int, dtype: DType) -> Descriptor:
    """Return the descriptor of one instruction's (MN, K) `tile`, given before its swizzle."""
    rows, depth = product_each(tile.shape)
    offsets = np.broadcast_to(tile(*np.ogrid[:rows, :depth]) * dtype.bits // 8, (rows, depth))
    width = swizzle or VECTOR_BYTES
    if strides := _core_matrix_strides(offsets, width, dtype):
        if swizzle and depth > dtype.count_in(swizzle):
            raise LayoutError(
                f"this wgmma reads {dtype.bytes_of(depth)} bytes along K, so a K-major "
                f"operand cannot have a {swizzle}-byte swizzle",
                "Use a wider one, as cute.make_smem_layout gives, or none.",
            )
        # With a swizzle the leading offset is unused, and set as the ISA's examples set it.
        return Descriptor(False, swizzle, VECTOR_BYTES if swizzle else strides[1], strides[0])
    if dtype.bits == 16 and (strides := _core_matrix_strides(offsets.T, width, dtype)):
        return Descriptor(True, swizzle, *(strides[::-1] if swizzle else strides))
    if dtype.bits != 16 and offsets[1, 0] == dtype.bytes_of(1):
        raise LayoutError(
            f"wgmma reads {dtype} operands only K-major, but {tile} is MN-major",
            "Only 16-bit operands can be either. Transpose it on its way into shared memory.",
        )
    raise LayoutError(
        f"wgmma cannot read a {dtype} operand laid out as {tile} with "
        f"{f'a {swizzle}-byte' if swizzle else 'no'} swizzle",
        f"It needs blocks of 8 adjacent lines of {width} bytes, as cute.make_smem_layout gives.",
    )


def _core_matrix_strides(offsets: np.ndarray, width: int, dtype: DType) -> tuple[int, int] | None:
    """Return the strides down and across, if `offsets` are core matrices of 8 × `width` bytes."""
    rows, columns = offsets.shape
    per_row = dtype.count_in(width)
    down = int(offsets[8, 0]) if rows > 8 else 0
    across = int(offsets[0, per_row]) if columns > per_row else 0
    row, column = np.ogrid[:rows, :columns]
    within = row % 8 * width + column % per_row * dtype.bits // 8
    fits = (offsets == row // 8 * down + column // per_row * across + within).all()
    is_encodable = all(step >= 0 and step % VECTOR_BYTES == 0 for step in (down, across))
    return (down, across) if fits and is_encodable else None


class DescriptorIterator:
    """The descriptors of a shared operand: one for each instruction's tile."""

    def __init__(self, builder: Builder, name: str, tensor: Tensor, shape: tuple[int, int]) -> None:
        if tensor.bounds:
            raise TraceError(
                f"`{name}` overhangs its shared tile", "Use a tile that the atoms divide."
            )
        self._name = name
        self._layout = plain_layout(tensor)
        self._chunk = tensor.dtype.count_in(VECTOR_BYTES)
        start = unswizzled_offset(tensor)
        piece = composition(self._layout[0], Layout(shape))
        swizzle = swizzle_bytes(tensor.layout, tensor.dtype)
        self.descriptor = describe_operand(piece, swizzle, tensor.dtype)
        base = builder.shared_base(tensor) // VECTOR_BYTES + self.descriptor.low
        self._low = base + self._in_chunks(start)

    def operands(self, row: int, column: int) -> dict[str, AtomOperand]:
        """Return the two halves of one tile's descriptor."""
        piece = row + size(self._layout, 1) * column
        offset = self._layout(piece * size(self._layout, 0))
        return {
            f"{self._name}_low": int32(self._low + self._in_chunks(offset)),
            f"{self._name}_high": uint32(self.descriptor.high),
        }

    def _in_chunks(self, offset: Int) -> Int:
        if not known_multiple(offset, self._chunk):
            raise TraceError(f"wgmma needs each piece of `{self._name}` to be aligned to 16 bytes")
        return offset // self._chunk
