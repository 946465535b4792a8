"""Matrices in the form that 16-byte copies need."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES
from cute_py.pipeline.checks import check_matrices

_PACK_ROWS, _PACK_ROW_BYTES = 32, 512
_PACK_THREADS = 256


def is_promoted(dtype: cute.DType) -> bool:
    """Return whether each stage is added up apart: tensor cores keep few bits of a float8 sum."""
    return dtype.is_float and dtype.bits == 8


def vector_major(matrices: cute.Tensor | cute.Im2col) -> Any:
    """Return RowMajor or ColMajor if all lines of (MN, K, batch) are contiguous and aligned."""
    if isinstance(matrices, cute.Im2col):  # Its copies refuse any other.
        return cute.RowMajor
    width, (*strides, between) = VECTOR_BYTES // matrices.dtype.bytes, matrices.layout.stride
    if matrices.alignment >= VECTOR_BYTES and not isinstance(between, tuple):
        for major, (pitch, step) in ((cute.RowMajor, strides), (cute.ColMajor, strides[::-1])):
            if step == 1 and all(x % width == 0 and x >= 0 for x in (pitch, between)):
                return major
    return None


def vector_ready(matrices: cute.Tensor) -> cute.Tensor:
    """Return (MN, K, batch), or if tensor cores cannot read it in place, a padded copy.

    They transpose only 16-bit elements. The padding along K is zeros. See `Mainloop`.
    """
    check_matrices(matrices, "matrices", "M or N, K")
    depth, major = matrices.shape[1], vector_major(matrices)
    if depth > 0 and (major is cute.RowMajor or (major and matrices.dtype.bits == 16)):
        return with_known_alignment(matrices)
    return packed(matrices, matrices.dtype)


def sliceable(matrices: cute.Tensor, parts: int) -> cute.Tensor:
    """Return ready matrices whose swizzled tiles can be cut along MN at multiples of `parts`."""
    is_regular = parts.bit_count() == 1 or vector_major(matrices) is cute.RowMajor
    return matrices if is_regular else packed(matrices, matrices.dtype)


def packed(matrices: cute.Tensor, dtype: cute.DType) -> cute.Tensor:
    """Return a copy of (MN, K, batch) as `dtype`, in rows along K that are padded with zeros."""
    rows, depth, batch = cute.product_each(matrices.shape)
    line = LINE_BYTES // dtype.bytes
    pitch = cute.ceil_div(depth, line) * line if depth > 0 else line
    strides = (pitch, 1, rows * pitch)
    copy = cute.empty((rows, pitch, batch), dtype, like=matrices, strides=strides)
    tile = (_PACK_ROWS, _PACK_ROW_BYTES // dtype.bytes)
    blocks = cute.size(cute.ceil_div(copy.shape, tile))
    step_m, step_k, _ = matrices.layout.stride
    turns = bool(step_m == 1 and step_k != 1)
    pack_kernel.launch(matrices, copy, tile, turns, grid=blocks, block=_PACK_THREADS, overlap=True)
    return copy


def with_known_alignment(matrices: cute.Tensor) -> cute.Tensor:
    """Return matrices that have a `vector_major`, with that known of their strides."""
    width = VECTOR_BYTES // matrices.dtype.bytes
    strides = [
        1 if stride == 1 else cute.assume(stride, divisible_by=width, at_least=0)
        for stride in matrices.layout.stride
    ]
    return cute.make_tensor(matrices, cute.Layout(matrices.shape, strides))


@cute.kernel
def pack_kernel(
    source: cute.Tensor, packed: cute.Tensor, tile: tuple[int, int], turns: cute.Constexpr[bool]
) -> None:
    """Copy through shared memory, so that lanes read neighbours and write whole vectors."""
    rows, columns, batches = cute.ceil_div(packed.shape, tile)
    column, row, batch = cute.idx2crd(cute.block_idx().x, (columns, rows, batches))
    thread, width = cute.thread_idx().x, VECTOR_BYTES // packed.dtype.bytes
    shared = cute.make_smem_tensor(cute.Layout(tile, (tile[1] + width, 1)), packed.dtype)
    readers = cute.Layout((32, 8)) if turns else cute.Layout((8, 32), cute.RowMajor)
    staged = cute.local_partition(shared, readers, thread)
    if source.shape[1] > 0:
        given = cute.local_tile(source[..., batch], tile, (row, column))
        cute.copy(cute.local_partition(given, readers, thread).to(packed.dtype), staged)
    else:
        staged.fill(0)
    cute.sync_threads()
    writers = cute.Layout((8, 32), cute.RowMajor)
    write = cute.make_tiled_copy(cute.atoms.vector_copy(packed.dtype), writers, (1, width))
    target, mine = cute.local_tile(packed[..., batch], tile, (row, column)), write.get_slice(thread)
    cute.copy(mine.partition_S(shared), mine.partition_D(target))
