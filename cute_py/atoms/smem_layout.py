"""Shared-memory layouts that TMA can write, and `wgmma` and `ldmatrix` read without conflicts."""

from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import VECTOR_BYTES
from cute_py.layout import ColMajor, ComposedLayout, Int, Layout, Major, RowMajor, Swizzle, coalesce
from cute_py.tensor import DType, DTypeLike, Tensor, as_dtype

SWIZZLE_WIDTHS = (128, 64, 32)
"""In bytes. A swizzle moves 16-byte chunks, and a row without one is a single chunk."""
_SWIZZLE_ROWS = 8  # the period of a swizzle


def make_smem_layout(
    shape: tuple[int, ...], dtype: DTypeLike, major: Major = RowMajor
) -> Layout | ComposedLayout:
    """Return a layout for a tile (rows, columns, stages...) with the widest swizzle that fits.

    With `RowMajor` the columns are contiguous, as K is in a K-major operand. A tile that is wider
    than the swizzle is stored as slabs side by side.

    >>> print(make_smem_layout((128, 64, 4), "bf16"))
    Sw<3,3,3> o 0 o (128,64,4):(64,1,8192)
    """
    dtype = as_dtype(dtype)
    extents = Layout(shape).shape
    flat = isinstance(extents, tuple) and all(isinstance(extent, int) for extent in extents)
    if not flat or len(extents) < 2 or 0 in extents:
        raise LayoutError(
            f"a shared tile needs a static shape (rows, columns, ...) with elements, not {shape}"
        )
    if major not in (RowMajor, ColMajor):
        raise LayoutError(f"`major` is cute.RowMajor or cute.ColMajor, not {major!r}")
    order = 1 if major is RowMajor else -1
    lines, contiguous = extents[:2][::order]
    widths = [w for w in (*SWIZZLE_WIDTHS, VECTOR_BYTES) if contiguous % dtype.count_in(w) == 0]
    if not widths or lines % _SWIZZLE_ROWS:
        raise LayoutError(
            f"a {major} shared tile of {dtype} cannot have the shape {shape}",
            "Its contiguous extent must be a multiple of 16 bytes, and the other a multiple of 8.",
        )
    width = dtype.count_in(widths[0])
    stages = Layout((lines * contiguous, *extents[2:]))[1:]
    modes = [(lines, width), ((width, contiguous // width), (1, lines * width))][::order]
    layout = Layout(*zip(*modes, *zip(stages.shape, stages.stride, strict=True), strict=True))
    layout = coalesce(layout, (1,) * len(extents))
    if widths[0] == VECTOR_BYTES:
        return layout
    return ComposedLayout(hardware_swizzle(widths[0], dtype), 0, layout)


def hardware_swizzle(width: int, dtype: DType) -> Swizzle:
    """Return the swizzle of rows of `width` bytes, on offsets that count elements."""
    chunk_bits = dtype.count_in(VECTOR_BYTES).bit_length() - 1
    return Swizzle((width // VECTOR_BYTES).bit_length() - 1, chunk_bits, 3)


def swizzle_bytes(layout: Layout | ComposedLayout, dtype: DType) -> int:
    """Return which of the hardware's swizzles `layout` has: 32, 64, 128, or 0 for none."""
    if isinstance(layout, Layout) or getattr(layout.outer, "bits", None) == 0:
        return 0
    for width in SWIZZLE_WIDTHS:
        if layout.outer == hardware_swizzle(width, dtype):
            return width
    known = ", ".join(str(hardware_swizzle(width, dtype)) for width in SWIZZLE_WIDTHS)
    raise LayoutError(
        f"TMA and wgmma cannot follow {layout.outer}: on {dtype} their swizzles are {known}",
        "cute.make_smem_layout picks one.",
    )


def unswizzled_offset(tile: Tensor) -> Int:
    """Return where a shared tile starts before its swizzle, which is what TMA and wgmma take.

    They swizzle addresses. That equals swizzling offsets only if the base is aligned to a period.
    """
    period = _SWIZZLE_ROWS * swizzle_bytes(tile.layout, tile.dtype)
    if tile.alignment < period:
        raise TraceError(
            f"TMA and wgmma need the swizzle of {tile} to start at a multiple of {period} bytes, "
            f"but it is only known to be {tile.alignment}-byte aligned",
            "Pass the swizzled layout to cute.make_smem_tensor, which aligns it.",
        )
    return tile.offset + (tile.layout.offset if isinstance(tile.layout, ComposedLayout) else 0)
