"""TMA's tensor maps, and how a global tensor and a shared tile's layout determine their boxes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from cute_py import layout as algebra
from cute_py.atoms.smem_layout import swizzle_bytes
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import TMA_TILE_ALIGNMENT, VECTOR_BYTES, Space
from cute_py.tensor import DType, Tensor, plain_layout

MAX_RANK = 5
MAX_BOX_EXTENT = 256
MAX_EXTENT = 2**31
"""The driver encodes twice as much, but a coordinate is an int32."""
STRIDE_LIMIT = 2**40


class MapGeometry(NamedTuple):
    """The extents of a tensor map's dimensions, and their strides in elements."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class TensorMapFormat:
    """The static part of a tensor map. Its dimensions run from the innermost outwards."""

    dtype: DType
    box: tuple[int, ...]
    swizzle_bytes: int
    """32, 64 or 128; 0 for no swizzle."""

    @property
    def rank(self) -> int:
        return len(self.box)

    @property
    def box_bytes(self) -> int:
        return self.dtype.bytes_of(math.prod(self.box))

    def geometry(self, extents: tuple[int, ...], strides: tuple[int, ...]) -> MapGeometry:
        """Return the map's dimensions for a tensor with these, which are in the map's order."""
        return MapGeometry(extents, strides)


@dataclass(eq=False)
class TensorMap:
    """A tensor map that is a kernel's parameter."""

    name: str
    format: TensorMapFormat


@dataclass(frozen=True, eq=False)
class MappedTensor:
    """What a tensor map is encoded from at each launch."""

    tensor: Tensor
    """With the modes in the map's order."""
    format: TensorMapFormat


class BoxMode(NamedTuple):
    """`extent` elements, `step` apart along the tensor's `mode` and `stride` apart in the tile."""

    stride: int
    extent: int
    mode: int
    step: int


def cut_into_boxes(
    tile: algebra.Layout | algebra.ComposedLayout, dtype: DType, sharers: int
) -> tuple[list[BoxMode], list[BoxMode]]:
    """Return the modes of the largest dense box, innermost first, and the modes that repeat it.

    The last of those divides the outermost dimension between the `sharers` of a multicast.
    """
    swizzle = swizzle_bytes(tile, dtype)
    box, repeats = _choose_box(tile.inner if isinstance(tile, algebra.ComposedLayout) else tile)
    outermost = box.pop()
    if outermost.extent % sharers:
        raise LayoutError(f"{sharers} blocks cannot share a box of {outermost.extent} lines evenly")
    share = outermost.extent // sharers
    box.append(outermost._replace(extent=share))
    repeats.append(BoxMode(outermost.stride * share, sharers, outermost.mode, share))
    row_bytes = dtype.bytes_of(box[0].extent)
    if row_bytes % VECTOR_BYTES or swizzle not in (0, row_bytes):
        need = f"exactly {swizzle} bytes, like its swizzle" if swizzle else "a multiple of 16 bytes"
        raise LayoutError(
            f"TMA would copy rows of {row_bytes} bytes of {tile}, but a row must be {need}, "
            f"and at most {MAX_BOX_EXTENT} elements",
            "cute.make_smem_layout gives a layout that TMA can follow.",
        )
    for mode in repeats:
        if mode.extent > 1 and dtype.bytes_of(mode.stride) % TMA_TILE_ALIGNMENT:
            raise LayoutError(
                f"TMA would copy {tile} in boxes that start {dtype.bytes_of(mode.stride)} bytes "
                f"apart, but each must be aligned to {TMA_TILE_ALIGNMENT} bytes"
            )
    return box, repeats


def _choose_box(tile: algebra.Layout) -> tuple[list[BoxMode], list[BoxMode]]:
    modes = []
    for index, layout in enumerate(tile):
        step = 1
        for extent, stride in algebra.flat_modes(algebra.coalesce(layout)):
            modes.append(BoxMode(int(stride), int(extent), index, step))
            step *= int(extent)
    modes = sorted(mode for mode in modes if mode.extent > 1)
    box: list[BoxMode] = []
    covered = 1
    while modes and modes[0].stride == covered and modes[0].step == 1:
        mode = modes.pop(0)
        extent = max(n for n in range(1, MAX_BOX_EXTENT + 1) if mode.extent % n == 0)
        box.append(mode._replace(extent=extent))
        covered *= extent
        if extent < mode.extent:
            modes.insert(0, BoxMode(covered, mode.extent // extent, mode.mode, extent))
            break
    if not box:
        raise LayoutError(f"TMA cannot write {tile}: none of its modes starts with stride 1")
    return box, modes


def check_mappable(tensor: Tensor) -> None:
    """Refuse a tensor that no tensor map can describe, whatever the order of its modes."""
    is_plain = isinstance(tensor.layout, algebra.Layout) and not tensor.bounds
    if tensor.engine.space is not Space.GLOBAL or not is_plain:
        raise TraceError(f"a tensor map describes a whole tensor in global memory, not {tensor}")
    if algebra.depth(tensor) > 1 or not 1 <= algebra.rank(tensor) <= MAX_RANK:
        raise TraceError(f"a tensor map has 1 to {MAX_RANK} modes and no nesting, unlike {tensor}")


def check_strides(tensor: Tensor, modes: tuple[int, ...]) -> None:
    """Refuse a tensor whose start or strides rule out a map with its `modes` as the dimensions."""
    if tensor.alignment < VECTOR_BYTES:
        raise TraceError(
            f"TMA needs a 16-byte aligned tensor, but {tensor} is only known to be "
            f"{tensor.alignment}-byte aligned",
            "Copy it to an allocation of its own.",
        )
    (extent, stride), *outer = algebra.flat_modes(algebra.select(plain_layout(tensor), modes))
    if not algebra.known_equal(stride, 1) and not algebra.known_equal(extent, 1):
        raise TraceError(
            f"TMA cannot transpose: mode {modes[0]} is contiguous in shared memory, but in "
            f"{tensor} its stride is {stride}",
            "Pass a tensor that is contiguous along that mode, with rows padded to a multiple of "
            "16 bytes, or change the layout's `major`.",
        )
    chunk = tensor.dtype.count_in(VECTOR_BYTES)
    for _, stride in outer:
        if not algebra.known_multiple(stride, chunk) or not algebra.known_at_most(0, stride):
            raise TraceError(
                f"TMA needs strides that are non-negative multiples of 16 bytes, but {tensor} has "
                f"the stride {stride}",
                f"Pad its rows to a multiple of {chunk} elements.",
            )
