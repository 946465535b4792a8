"""A TMA copy of tiles, with its tensor map derived from a tensor and a shared-memory layout."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from cute_py.atoms.copy import tma, tma_im2col
from cute_py.atoms.copy.tma import EVICTION_POLICIES, MAX_BOX_EXTENT, MAX_RANK, TensorMapFormat
from cute_py.atoms.copy.tma_im2col import Im2col, Im2colFormat, tma_walk
from cute_py.atoms.instruction import Instruction
from cute_py.atoms.lowering import AtomOperand, Builder, CopyOp, CopyOperands, TensorSlice
from cute_py.atoms.smem_layout import swizzle_bytes, unswizzled_offset
from cute_py.display import Drawn
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import TMA_TILE_ALIGNMENT, VECTOR_BYTES, Space
from cute_py.layout import (
    ComposedLayout,
    E,
    Int,
    Layout,
    as_coord,
    coalesce,
    depth,
    flat_modes,
    idx2crd,
    is_static,
    known_at_most,
    known_equal,
    known_multiple,
    product_each,
    rank,
    select,
    size,
)
from cute_py.tensor import (
    Bound,
    DType,
    Engine,
    Tensor,
    int32,
    make_identity_tensor,
    plain_layout,
    require_tensor,
    uint16,
    view,
)

# Each block fetches only a share for all, so different tiles would be mixed.
_ONE_TILE = (
    "the blocks of a multicast must load the same tile, but this one's starts at {} and "
    "another's at {}"
)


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
class TmaCopy(CopyOp, Drawn):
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
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.map.format.dtype

    @property
    def tile_bytes(self) -> int:
        """What one tile adds to a barrier's count."""
        return self.dtype.bytes_of(size(self.smem_layout))

    def lower_copy(self, builder: Builder, operands: CopyOperands) -> None:
        """Issue an instruction for each box of one tile, from the calling thread."""
        loads = operands.destination.engine.space is Space.SHARED
        tile, shared = self._checked_ends(operands, loads)
        start = _shared_start(self, shared)
        origin = _origin(builder, self, tile, loads)
        sharer, mask = _multicast(builder, self, loads)
        builder.issue_at_start(tma.PREFETCH_MAP, map=self.map)
        with builder.only_if(operands.pred):
            builder.check_indices(shared)  # a tile outside the global tensor is just clipped
            if mask is not None:
                builder.require_agreement(
                    _ONE_TILE, (mask, builder.shared_base(shared), start), origin
                )
            for offset, steps in self._boxes(sharer):
                box = self._box_operands(origin, steps)
                address = TensorSlice(view(shared.engine, Layout(1), start + offset))
                if operands.barrier is None:
                    builder.issue(self.store_instruction(), src=address, **box)
                    continue
                if mask is not None:
                    box["mask"] = uint16(mask)
                load = tma_im2col.load if self.windows else tma.load
                instruction = load(self.map.format.rank, mask is not None, self.evict)
                builder.issue(instruction, dst=address, barrier=operands.barrier, **box)
            if operands.barrier is not None:
                operands.barrier.count_copy(self.tile_bytes, multicast=mask is not None)

    def store_instruction(self) -> Instruction:
        """Return the instruction that takes one box from `src` to `map`."""
        return tma.store(len(self.modes), self.evict)

    def _checked_ends(self, operands: CopyOperands, loads: bool) -> tuple[Tensor, Tensor]:
        """Return the tile of coordinates, and the shared tile."""
        source, destination, _, barrier = operands
        tile, shared = (source, destination) if loads else (destination, source)
        if (tile.engine.space, shared.engine.space) != (Space.COORDINATE, Space.SHARED):
            raise TraceError(
                f"TMA copies between shared memory and a tile of the atom's `.tensor`, not from "
                f"{source} to {destination}",
                "Tile `atom.tensor` in place of the global tensor.",
            )
        if tile.engine is not self.coordinates:
            raise TraceError(
                "this tile does not come from the `.tensor` of the TMA copy that is to move it",
                "A TMA copy only reaches the tensor that it was made for. Give each its own tiles.",
            )
        if not loads:
            operands.refuse_barrier()
        elif barrier is None:
            raise TraceError(
                "a TMA load needs an mbarrier as `barrier=`",
                "With a Pipeline, pass `barrier=stage.full`.",
            )
        if isinstance(self.map, MappedTensor):
            raise TraceError("a TMA copy must be made in a host function and passed to the kernel")
        if self.windows and not loads:
            raise TraceError("the windows of an Im2col overlap, so TMA only loads them")
        return tile, shared

    def _box_operands(self, origin: tuple[Int, ...], steps: list[Int]) -> dict[str, AtomOperand]:
        corner = [origin[mode] + steps[mode] for mode in self.modes]
        offsets = []
        if self.windows:
            channel, pixel, tap = corner
            image, channel, *place = self.windows.coordinate(pixel, channel, 0)
            corner = [channel, *place[::-1], image]
            offsets = list(as_coord(self.windows.layout[2](tap), self.windows.images.shape))[:1:-1]
        return {
            "map": self.map,
            **{f"x{i}": int32(x) for i, x in enumerate(corner)},
            **{f"o{i}": uint16(x) for i, x in enumerate(offsets)},
        }

    def _boxes(self, sharer: Int) -> list[tuple[Int, list[Int]]]:
        """Return each instruction's offset in shared memory, and its offset along each mode."""
        found = []
        for counts in itertools.product(*(range(run.extent) for run in self.repeats)):
            offset: Int = 0
            coord: list[Int] = [0] * len(self.shape)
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

    row_bytes = dtype.bytes_of(box[0].extent)
    if row_bytes % VECTOR_BYTES or swizzle not in (0, row_bytes):
        need = (
            f"exactly {swizzle} bytes, as its swizzle has" if swizzle else "a multiple of 16 bytes"
        )
        raise LayoutError(
            f"TMA would copy rows of {row_bytes} bytes of {tile}, but a row must be {need}, "
            f"and at most {MAX_BOX_EXTENT} elements",
            "cute.make_smem_layout gives a layout that TMA can follow.",
        )
    for run in (*repeats, share):
        if run.extent > 1 and dtype.bytes_of(run.stride) % TMA_TILE_ALIGNMENT:
            raise LayoutError(
                f"TMA would copy {tile} in boxes that start {dtype.bytes_of(run.stride)} bytes "
                f"apart, but each must be aligned to {TMA_TILE_ALIGNMENT} bytes"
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
            runs.append(Run(int(stride), int(extent), mode, step))
            step *= int(extent)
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
    if (
        tensor.engine.space is not Space.GLOBAL
        or tensor.bounds
        or not isinstance(tensor.layout, Layout)
    ):
        raise TraceError(f"a tensor map describes a whole tensor in global memory, not {tensor}")
    if depth(tensor) > 1 or not 1 <= rank(tensor) <= MAX_RANK:
        raise TraceError(f"a tensor map has 1 to {MAX_RANK} modes and no nesting, unlike {tensor}")
    if tensor.alignment < VECTOR_BYTES:
        raise TraceError(
            f"TMA needs a 16-byte aligned tensor, but {tensor} is only known to be "
            f"{tensor.alignment}-byte aligned",
            "Copy it to an allocation of its own.",
        )


def _check_strides(tensor: Tensor, modes: tuple[int, ...]) -> None:
    (extent, stride), *outer = flat_modes(select(plain_layout(tensor), modes))
    if not known_equal(stride, 1) and not known_equal(extent, 1):
        raise TraceError(
            f"TMA cannot transpose: mode {modes[0]} is contiguous in shared memory, but in "
            f"{tensor} its stride is {stride}",
            "Pass a tensor that is contiguous along that mode, with rows padded to a multiple of "
            "16 bytes, or change the layout's `major`.",
        )
    chunk = tensor.dtype.count_in(VECTOR_BYTES)
    for _, stride in outer:
        if not known_multiple(stride, chunk) or not known_at_most(0, stride):
            raise TraceError(
                f"TMA needs strides that are non-negative multiples of 16 bytes, but {tensor} has "
                f"the stride {stride}",
                f"Pad its rows to a multiple of {chunk} elements.",
            )


def _shared_start(atom: TmaCopy, shared: Tensor) -> Int:
    """Return the tile's offset before the swizzle, having checked that it is laid out as mapped."""
    expected = atom.smem_layout
    inner = expected.inner if isinstance(expected, ComposedLayout) else expected
    if (
        shared.dtype is not atom.dtype
        or shared.bounds
        or getattr(shared.layout, "outer", None) != getattr(expected, "outer", None)
        or not known_equal(coalesce(plain_layout(shared)), coalesce(inner))
    ):
        raise TraceError(
            f"this TMA copy was made for {atom.dtype} laid out as {expected}, not for {shared}"
        )
    start = unswizzled_offset(shared)
    if not known_multiple(start, atom.dtype.count_in(TMA_TILE_ALIGNMENT)):
        raise TraceError(
            f"TMA needs a shared tile aligned to {TMA_TILE_ALIGNMENT} bytes, unlike {shared}"
        )
    return start


def _origin(builder: Builder, atom: TmaCopy, tile: Tensor, loads: bool) -> tuple[Int, ...]:
    """Return the tile's first coordinate, having checked that the hardware clips it rightly."""
    extents = product_each(atom.smem_layout.shape)
    dense = Layout(extents, [E(i) for i in range(len(extents))])
    if not known_equal(coalesce(tile.layout), coalesce(dense)):
        raise TraceError(f"this TMA copy moves dense tiles of shape {extents}, not {tile.layout}")
    origin = as_coord(tile.offset, atom.shape)
    remaining = [end - first for first, end in zip(origin, atom.shape, strict=True)]
    if not all(_is_clipped(builder, bound, extents, remaining) for bound in tile.bounds):
        raise TraceError(
            "this tile may overhang a range or a larger tile, but TMA only clips at the edges of "
            "the whole tensor",
            "Leave a range open, as in `tma.tensor[lo:]`, and drop the surplus afterwards, as by "
            "storing to `y[lo:hi]` without TMA. Nested tiles must divide each other.",
        )
    inner = atom.modes[0]
    chunk = atom.dtype.count_in(VECTOR_BYTES)
    if isinstance(origin[inner], int) and origin[inner] % chunk:
        raise TraceError(
            f"a TMA tile starts at a multiple of 16 bytes, not at element {origin[inner]}"
        )
    if not loads and not known_multiple(atom.shape[inner], chunk):
        raise TraceError(
            f"TMA stores whole 16-byte units, so rows of {atom.shape[inner]} elements would "
            "overwrite what follows them",
            f"Use rows of a multiple of {chunk} elements, or store without TMA.",
        )
    return origin


def _is_clipped(
    builder: Builder, bound: Bound, extents: tuple[int, ...], remaining: list[Int]
) -> bool:
    """Return whether `bound` ends a tile along one mode, and no sooner than the tensor ends."""
    for mode, count in enumerate(remaining):
        along = coalesce(Layout(extents, [int(i == mode) for i in range(len(extents))]))
        is_along = known_equal(coalesce(bound.index), along)
        if is_along and builder.known_at_most(count, bound.limit - bound.offset):
            return True
    return False


def _multicast(builder: Builder, atom: TmaCopy, loads: bool) -> tuple[Int, Int | None]:
    """Return this block's number among those that share the tile, and the mask of their ranks."""
    if math.prod(atom.multicast) == 1:
        return 0, None
    cluster = builder.cluster_shape()
    if not loads or any(
        n not in (1, extent) for n, extent in zip(atom.multicast, cluster, strict=True)
    ):
        raise TraceError(
            f"a multicast is a load that spans whole axes of the cluster {cluster}, "
            f"unlike this one over {atom.multicast}"
        )
    ranks = Layout(cluster)
    sharers = Layout(atom.multicast, ranks.stride)
    here = idx2crd(builder.cluster_rank(), ranks.shape)
    within = tuple(x if n > 1 else 0 for x, n in zip(here, atom.multicast, strict=True))
    first = ranks(tuple(0 if n > 1 else x for x, n in zip(here, atom.multicast, strict=True)))
    mask = sum(1 << sharers(i) for i in range(math.prod(atom.multicast)))
    return Layout(atom.multicast)(within), mask << first
