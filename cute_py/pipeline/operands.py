"""Operands in the form that TMA and 16-byte `cp.async` need: aligned, contiguous lines."""

import cute_py as cute
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES, WARP_SIZE
from cute_py.layout import Major
from cute_py.pipeline.checks import Matrices, check_matrices

_PACK_WARPS = 8


def has_vectors(tensor: cute.Tensor, mode: int) -> bool:
    """Return whether the lines along `mode` are contiguous and start on 16 bytes. For the host."""
    strides = list(tensor.layout.stride)
    if tensor.alignment < VECTOR_BYTES or any(isinstance(x, tuple) for x in strides):
        return False
    width = tensor.dtype.count_in(VECTOR_BYTES)
    return bool(strides.pop(mode) == 1) and all(x % width == 0 and x >= 0 for x in strides)


def assume_vectors(tensor: cute.Tensor, mode: int, whole: bool = False) -> cute.Tensor:
    """Return a tensor that `has_vectors` along `mode`, with that known to kernels.

    With `whole`, its lines also end on 16 bytes.
    """
    width = tensor.dtype.count_in(VECTOR_BYTES)
    shape = list(tensor.shape)
    shape[mode] = cute.assume(shape[mode], divisible_by=width) if whole else shape[mode]
    strides = [
        1 if i == mode else cute.assume(x, divisible_by=width, at_least=0)
        for i, x in enumerate(tensor.layout.stride)
    ]
    return cute.make_tensor(tensor, cute.Layout(shape, strides))


def vector_major(matrices: Matrices) -> Major | None:
    """Return RowMajor or ColMajor if the rows or columns of matrices `has_vectors`, else None."""
    if isinstance(matrices, cute.Im2col) or has_vectors(matrices, 1):
        return cute.RowMajor  # The copies of an Im2col refuse any other.
    return cute.ColMajor if has_vectors(matrices, 0) else None


def store_major(matrices: cute.Tensor) -> Major | None:
    """Like `vector_major`, for lines that also end on 16 bytes, so that vectors can be stored."""
    for major, mode in ((cute.RowMajor, 1), (cute.ColMajor, 0)):
        width = matrices.dtype.count_in(VECTOR_BYTES)
        if has_vectors(matrices, mode) and matrices.shape[mode] % width == 0:
            return major
    return None


def vector_ready(matrices: cute.Tensor) -> cute.Tensor:
    """Return (MN, K, batch), or a padded copy if tensor cores cannot read it in place.

    They transpose only 16-bit elements, and threads load float64 one by one. See `Mainloop`.
    """
    check_matrices(matrices, "matrices", "M or N, K")
    major = vector_major(matrices)
    can_transpose = matrices.dtype.bits in (16, 64)
    is_readable = major is cute.RowMajor or (major is cute.ColMajor and can_transpose)
    if is_readable and matrices.shape[1] > 0:
        return assume_vectors(matrices, 1 if major is cute.RowMajor else 0)
    return padded_copy(matrices)


def have_one_k(a: Matrices, b: Matrices) -> cute.Bool:
    """Return whether two operands have the same K, but for the zeros that `padded_copy` adds."""
    shorter = cute.math.minimum(a.shape[1], b.shape[1])
    longer = cute.math.maximum(a.shape[1], b.shape[1])
    padded = cute.round_up(cute.math.maximum(shorter, 1), a.dtype.count_in(LINE_BYTES))
    agree: cute.Bool = (longer == shorter) | (longer == padded)
    return agree


def padded_copy(matrices: cute.Tensor, dtype: cute.DType | None = None) -> cute.Tensor:
    """Return a K-major copy of (MN, K, batch) as `dtype`, with zeros up to whole cache lines."""
    dtype = dtype or matrices.dtype
    rows, depth, batch = cute.product_each(matrices.shape)
    line = dtype.count_in(LINE_BYTES)
    pitch = cute.round_up(depth, line) if depth > 0 else line
    strides = (pitch, 1, rows * pitch)
    copy: cute.Tensor = cute.empty((rows, pitch, batch), dtype, like=matrices, strides=strides)
    tile = (WARP_SIZE, dtype.count_in(WARP_SIZE * VECTOR_BYTES))  # a warp writes each row
    blocks = cute.size(cute.ceil_div(copy.shape, tile))
    step_m, step_k, _ = matrices.layout.stride
    transposes = bool(step_m == 1 and step_k != 1)
    pack_kernel.launch(
        matrices, copy, tile, transposes, grid=blocks, block=_PACK_WARPS * WARP_SIZE, overlap=True
    )
    return copy


@cute.kernel
def pack_kernel(
    source: cute.Tensor, copy: cute.Tensor, tile: tuple[int, int], transposes: cute.Constexpr[bool]
) -> None:
    """Copy through shared memory, so that reads are coalesced and writes are whole vectors."""
    rows, columns, batches = cute.ceil_div(copy.shape, tile)
    column, row, batch = cute.idx2crd(cute.block_idx().x, (columns, rows, batches))
    thread = cute.thread_idx().x
    width = copy.dtype.count_in(VECTOR_BYTES)
    shared = cute.make_smem_tensor(cute.Layout(tile, (tile[1] + width, 1)), copy.dtype)
    writers = cute.Layout((_PACK_WARPS, WARP_SIZE), cute.RowMajor)
    readers = cute.Layout((WARP_SIZE, _PACK_WARPS)) if transposes else writers
    staged = cute.local_partition(shared, readers, thread)
    if source.shape[1] > 0:
        given = cute.local_tile(source[..., batch], tile, (row, column))
        cute.copy(cute.local_partition(given, readers, thread).to(copy.dtype), staged)
    else:
        staged.fill(0)
    cute.sync_threads()
    s2g = cute.make_tiled_copy(cute.atoms.vector_copy(copy.dtype), writers, (1, width))
    mine = s2g.get_slice(thread)
    target = cute.local_tile(copy[..., batch], tile, (row, column))
    cute.copy(mine.partition_S(shared), mine.partition_D(target))
