"""A TMA copy of tiles, with its tensor map derived from a tensor and a shared-memory layout."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from cute_py.atoms.copy.im2col import Im2col, tma_walk
from cute_py.atoms.copy.tma import EVICTION_POLICIES, MAX_BOX_EXTENT, MAX_RANK, TensorMapFormat
from cute_py.atoms.copy.tma_im2col import Im2colFormat
from cute_py.atoms.smem_layout import CHUNK_BYTES, swizzle_bytes
from cute_py.display import Drawn
from cute_py.errors import LayoutError, TraceError
from cute_py.layout import (
    ComposedLayout,
    Layout,
    coalesce,
    depth,
    flat_modes,
    is_static,
    known_at_most,
    known_equal,
    known_multiple,
    product_each,
    rank,
    select,
)
from cute_py.tensor import Engine, Tensor, make_identity_tensor, require_tensor, view

SHARED_ALIGNMENT = 128


class Run(NamedTuple):
    """`extent` elements, `step` apart along a `mode`, and `stride` apart in shared memory."""

    stride: int
    extent: int
    mode: int
    step: int


@dataclass(frozen=True, eq=False)
class MappedTensor:
    """What a tensor map is encoded from at each launch."""

    tensor: Tensor
    """With the modes in the map's order."""
    format: TensorMapFormat


@dataclass(frozen=True, eq=False)
class TmaCopy(Drawn):
    """The atom that copies a tile between a global tensor and shared memory, either way."""

    map: Any
    """A `MappedTensor` on the host, and a parameter in a kernel."""
    shape: tuple[Any, ...]
    smem_layout: Layout | ComposedLayout
    modes: tuple[int, ...]
    """The tensor's mode behind each dimension of a box."""
    repeats: tuple[Run, ...]
    """How the boxes make up a tile."""
    multicast: tuple[int, ...]
    share: Run
    """How the blocks of a multicast divide each box between them."""
    evict: str
    coordinates: Engine
    """That of `tensor`, by which `copy` knows this atom's tiles from another's."""
    windows: Im2col | None = None
    """For an im2col load, how its tensor lies in the images, of which this keeps the shape."""

    @property
    def tensor(self) -> Tensor:
        """The stand-in for the global tensor: tile it, and pass its tiles to `copy`."""
        return view(self.coordinates, make_identity_tensor(self.shape).layout)

    def __drawn_as__(self) -> Any:
        return {"A TMA copy's tile in shared memory": self.smem_layout}

    @property
    def tile_bytes(self) -> int:
        """What one tile adds to a barrier's count."""
        return math.prod(product_each(self.smem_layout.shape)) * self.map.format.dtype.bytes

    def boxes(self, sharer: Any) -> list[tuple[Any, list[Any]]]:
        """Return each instruction's offset in shared memory, and its offset along each mode."""
        found = []
        for counts in itertools.product(*(range(run.extent) for run in self.repeats)):
            offset, coord = 0, [0] * len(self.shape)
            for run, count in zip((*self.repeats, self.share), (*counts, sharer), strict=True):
                offset += count * run.stride
                coord[run.mode] += count * run.step
            found.append((offset, coord))
        return found


def make_tma_copy(
    tensor: Tensor | Im2col,
    smem_layout: Any,
    multicast: int | tuple[int, ...] = 1,
    evict: str = "normal",
) -> TmaCopy:
    """Return the atom that copies tiles of `tensor`, laid out in shared memory as `smem_layout`.

    Call it in a host function. `smem_layout` is one tile, over the tensor's leading modes; modes
    beyond the tensor's rank are stages. `multicast` is how many blocks of the cluster, along x or
    along (x, y, z), load the same tile: each then fetches a share of it for all. With
    `evict` "first" or "last", the L2 cache lets go of the data sooner or later than of others.

    For an `Im2col`, `smem_layout` is one row-major tile (pixels, channels), which is only loaded.

    >>> from cute_py import make_smem_layout
    >>> make_tma_copy(Tensor((512, 512), "f16"), make_smem_layout((128, 64, 4), "f16")).tile_bytes
    16384
    """
    if not isinstance(evict, str) or evict not in EVICTION_POLICIES:
        raise TraceError(f"`evict` is one of {', '.join(EVICTION_POLICIES)}, not {evict!r}")
    stored = tensor.images if isinstance(tensor, Im2col) else tensor
    _check_global(require_tensor(stored, "the first argument of make_tma_copy"))
    if not isinstance(smem_layout, Layout | ComposedLayout) or not is_static(smem_layout):
        raise LayoutError(f"make_tma_copy needs a static layout of a tile, not {smem_layout!r}")
    dtype, shape = tensor.dtype, product_each(tensor.shape)
    tile = select(smem_layout, tuple(range(min(rank(smem_layout), len(shape)))))
    swizzle = swizzle_bytes(tile, dtype)
    box, repeats = _choose_box(tile.inner if isinstance(tile, ComposedLayout) else tile)
    sharers = _sharers(multicast)
    box[-1], share = _share(box[-1], math.prod(sharers))

    row_bytes = box[0].extent * dtype.bytes
    if row_bytes % CHUNK_BYTES or swizzle not in (0, row_bytes):
        need = (
            f"exactly {swizzle} bytes, as its swizzle has" if swizzle else "a multiple of 16 bytes"
        )
        raise LayoutError(
            f"TMA would copy rows of {row_bytes} bytes of {tile}, but a row must be {need}, "
            f"and at most {MAX_BOX_EXTENT} elements",
            "cute.make_smem_layout gives a layout that TMA can follow.",
        )
    for run in (*repeats, share):
        if run.extent > 1 and run.stride * dtype.bytes % SHARED_ALIGNMENT:
            raise LayoutError(
                f"TMA would copy {tile} in boxes that start {run.stride * dtype.bytes} bytes "
                f"apart, but each must be aligned to {SHARED_ALIGNMENT} bytes"
            )
    extents = {run.mode: run.extent for run in box}
    modes = (*extents, *(mode for mode in range(len(shape)) if mode not in extents))
    format = TensorMapFormat(dtype, tuple(extents.get(mode, 1) for mode in modes), swizzle)
    order, windows = modes, None
    if isinstance(tensor, Im2col):
        format = _im2col_format(tensor, tile, modes, format)
        order = (1, *range(format.rank - 1, 1, -1), 0)
        windows = replace(tensor, images=make_identity_tensor(stored.shape))
    _check_strides(stored, order)
    mapped = MappedTensor(select(stored, order), format)
    own = make_identity_tensor(shape).engine
    return TmaCopy(mapped, shape, tile, modes, tuple(repeats), sharers, share, evict, own, windows)


def _im2col_format(
    windows: Im2col, tile: Any, modes: tuple[int, ...], tiled: TensorMapFormat
) -> Im2colFormat:
    if rank(tile) != 2 or modes != (1, 0, 2):
        raise LayoutError(
            f"TMA loads an Im2col in row-major tiles (pixels, channels), not as {tile}",
            "Leave out any stages, with `cute.select(layout, (0, 1))`.",
        )
    return Im2colFormat(tiled.dtype, tiled.box[:2], tiled.swizzle_bytes, tma_walk(windows))


def _choose_box(tile: Layout) -> tuple[list[Run], list[Run]]:
    """Return the runs of the largest dense box, innermost first, and the runs that repeat it."""
    runs = []
    for mode, layout in enumerate(tile):
        step = 1
        for extent, stride in flat_modes(coalesce(layout)):
            runs.append(Run(stride, extent, mode, step))
            step *= extent
    runs = sorted(run for run in runs if run.extent > 1)
    box: list[Run] = []
    covered = 1
    while runs and runs[0].stride == covered and runs[0].step == 1:
        run = runs.pop(0)
        extent = max(n for n in range(1, MAX_BOX_EXTENT + 1) if run.extent % n == 0)
        box.append(run._replace(extent=extent))
        covered *= extent
        if extent < run.extent:
            runs.insert(0, Run(covered, run.extent // extent, run.mode, extent))
            break
    if not box:
        raise LayoutError(f"TMA cannot write {tile}: none of its modes starts with stride 1")
    return box, runs


def _sharers(multicast: Any) -> tuple[int, ...]:
    counts = multicast if isinstance(multicast, tuple | list) else (multicast,)
    if not 1 <= len(counts) <= 3 or not all(isinstance(n, Integral) and int(n) > 0 for n in counts):
        raise LayoutError(
            f"`multicast` is a static number of blocks, or a tuple (x, y, z), not {multicast!r}"
        )
    return (*map(int, counts), 1, 1)[:3]


def _share(outermost: Run, sharers: int) -> tuple[Run, Run]:
    if outermost.extent % sharers:
        raise LayoutError(f"{sharers} blocks cannot share a box of {outermost.extent} lines evenly")
    extent = outermost.extent // sharers
    share = Run(outermost.stride * extent, sharers, outermost.mode, extent)
    return outermost._replace(extent=extent), share


def _check_global(tensor: Tensor) -> None:
    if tensor.engine.space != "global" or tensor.bounds or not isinstance(tensor.layout, Layout):
        raise TraceError(f"a tensor map describes a whole tensor in global memory, not {tensor}")
    if depth(tensor) > 1 or not 1 <= rank(tensor) <= MAX_RANK:
        raise TraceError(f"a tensor map has 1 to {MAX_RANK} modes and no nesting, unlike {tensor}")
    if tensor.alignment < CHUNK_BYTES:
        raise TraceError(
            f"TMA needs a 16-byte aligned tensor, but {tensor} is only known to be "
            f"{tensor.alignment}-byte aligned",
            "Copy it to an allocation of its own.",
        )


def _check_strides(tensor: Tensor, modes: tuple[int, ...]) -> None:
    (extent, stride), *outer = flat_modes(select(tensor.layout, modes))
    if not known_equal(stride, 1) and not known_equal(extent, 1):
        raise TraceError(
            f"TMA cannot transpose: mode {modes[0]} is contiguous in shared memory, but in "
            f"{tensor} its stride is {stride}",
            "Pass a tensor that is contiguous along that mode, with rows padded to a multiple of "
            "16 bytes, or change the layout's `major`.",
        )
    for _, stride in outer:
        aligned = known_multiple(stride * tensor.dtype.bytes, CHUNK_BYTES)
        if not aligned or not known_at_most(0, stride):
            raise TraceError(
                f"TMA needs strides that are non-negative multiples of 16 bytes, but {tensor} has "
                f"the stride {stride}",
                f"Pad its rows to a multiple of {CHUNK_BYTES // tensor.dtype.bytes} elements.",
            )
