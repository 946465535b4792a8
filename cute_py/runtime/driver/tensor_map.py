"""Encoding the tensor maps through which TMA sees global memory."""

import ctypes
import functools
from collections.abc import Sequence

from cute_py.atoms import MAX_EXTENT, STRIDE_LIMIT, PixelWalk
from cute_py.errors import LaunchError
from cute_py.hardware import VECTOR_BYTES
from cute_py.runtime.driver.api import bindings, call
from cute_py.runtime.driver.device import Gpu
from cute_py.tensor import DType
from cute_py.tensor.interop import Ints

_MAP_BYTES = 128
_CACHED_GEOMETRIES = 1024
# A reduction computes in the map's type. Loads and stores move the same bits in any of these, and
# a type that the driver lacks moves as unsigned integers of its width.
_TYPES = {x: x.upper() for x in ("int32", "int64", "float16", "bfloat16", "float32", "float64")}
_TYPES["tfloat32"] = "FLOAT32"  # TFLOAT32 would round on the way, and FLOAT32_FTZ flush subnormals.

# On drivers through CUDA 13.1, CUTLASS clears this bit of the map for small tensors; so do we.
_LAST_AFFECTED_DRIVER = 13010
_SMALL_TENSOR_BYTES = 128 * 1024
_SMALL_TENSOR_BIT = 64 + 21


def encode_tensor_map(
    gpu: Gpu,
    dtype: DType,
    pointer: int,
    extents: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    swizzle_bytes: int,
    walk: PixelWalk | None = None,
    is_loaded: bool = True,
) -> bytes:
    """Return the 128 bytes of a tensor map that reads zeros out of bounds.

    Dimensions go innermost first. That one is contiguous, so `byte_strides` leaves it out. With a
    `walk` the map is for im2col loads, and `box` is (channels, pixels). `make_tma_copy` has checked
    the box, the rank and the alignment, which leaves the limits on a call's sizes.

    An empty tensor has no map, so 16 spare bytes stand in for it. If the kernel loads through the
    map (`is_loaded`) they are zeros, which its stores must then skip.
    """
    if 0 in extents or not pointer:
        pointer = (gpu.spare_zeros if is_loaded else gpu.spare_sink).pointer
        # An im2col walk must still fit its images, whose pixels then all share those bytes.
        outer = [max(extent, 1) if walk else 1 for extent in extents[1:]]
        extents = [dtype.count_in(VECTOR_BYTES), *outer]
        byte_strides = [0] * len(outer)
    geometry = dtype, tuple(extents), tuple(byte_strides), tuple(box), swizzle_bytes, walk
    data_type, rank, rest, span_bytes = _driver_arguments(*geometry)
    with gpu.current():
        encoder = "cuTensorMapEncodeIm2col" if walk else "cuTensorMapEncodeTiled"
        encoded = call(encoder, data_type, rank, pointer, *rest, purpose="encode a tensor map")
    data = bytearray(ctypes.string_at(encoded.getPtr(), _MAP_BYTES))
    if gpu.driver_version <= _LAST_AFFECTED_DRIVER and span_bytes < _SMALL_TENSOR_BYTES:
        data[_SMALL_TENSOR_BIT // 8] &= ~(1 << _SMALL_TENSOR_BIT % 8)
    return bytes(data)


@functools.lru_cache(_CACHED_GEOMETRIES)  # Pointers change more often than shapes do.
def _driver_arguments(
    dtype: DType, extents: Ints, byte_strides: Ints, box: Ints, swizzle: int, walk: PixelWalk | None
) -> tuple[object, object, tuple[object, ...], int]:
    """Return the arguments before and after the pointer, and how many bytes the tensor spans."""
    if not all(1 <= extent <= MAX_EXTENT for extent in extents):
        raise LaunchError(f"TMA takes extents up to 2**31, not {extents}")
    strides = []
    span_bytes = dtype.bytes_of(extents[0])
    for extent, stride in zip(extents[1:], byte_strides, strict=True):
        if extent == 1:  # Its stride is never used, and need only satisfy the driver.
            stride = span_bytes + -span_bytes % VECTOR_BYTES
        elif stride % VECTOR_BYTES or not 0 <= stride < STRIDE_LIMIT:
            raise LaunchError(
                f"TMA needs strides that are multiples of {VECTOR_BYTES} bytes, from 0 to below "
                f"2**40, but this {dtype} tensor has one of {stride} bytes",
                f"Pad its rows to a multiple of {dtype.count_in(VECTOR_BYTES)} elements.",
            )
        strides.append(stride)
        span_bytes += (extent - 1) * stride
    cuda = bindings()
    type_name = _TYPES.get(dtype.name, f"UINT{dtype.bits}")
    swizzle_name = f"{swizzle}B" if swizzle else "NONE"
    sides = [cuda.cuuint32_t(extent) for extent in box]
    steps = (1, *walk.steps, 1) if walk else (1,) * len(box)
    rest = (
        [cuda.cuuint64_t(extent) for extent in extents],
        [cuda.cuuint64_t(stride) for stride in strides or [0]],  # No strides would be a null array.
        # Corners go innermost first like all else, though cuda.h lists them as {D, H, W}.
        *([list(walk.lower), list(walk.upper), *sides] if walk else [sides]),
        [cuda.cuuint32_t(step) for step in steps],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle_name}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    data_type = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type_name}")
    return data_type, cuda.cuuint32_t(len(extents)), rest, span_bytes
