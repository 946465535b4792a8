"""The TMA copy atom, which moves a tile as one or more boxes of its tensor map."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from cute_py.atoms import tensor_map
from cute_py.atoms.copy import tma, tma_im2col
from cute_py.atoms.copy.eviction import check_eviction
from cute_py.atoms.copy.tma_im2col import Im2col, im2col_format
from cute_py.atoms.copy.tma_ragged import RaggedFormat, ragged_format
from cute_py.atoms.instruction import Instruction
from cute_py.atoms.lowering import AtomOperand, Builder, CopyOp, CopyOperands, TensorSlice
from cute_py.atoms.smem_layout import swizzle_bytes, unswizzled_offset
from cute_py.atoms.tensor_map import BoxMode, MappedTensor, TensorMap, TensorMapFormat
from cute_py.display import Drawn
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import TMA_TILE_ALIGNMENT, VECTOR_BYTES, Space
from cute_py.layout import (
    ComposedLayout,
    DynamicInt,
    E,
    Int,
    Layout,
    all_of,
    as_coord,
    as_integer,
    coalesce,
    idx2crd,
    is_static,
    known_equal,
    known_multiple,
    product_each,
    rank,
    select,
    size,
)
from cute_py.tensor import (
    REACH_HINT,
    Bound,
    DType,
    Engine,
    Tensor,
    indices_of,
    int32,
    make_identity_tensor,
    min_or_max,
    plain_layout,
    require_tensor,
    uint16,
    view,
)

# Each block of a multicast loads its share of the tile for all, so different tiles would mix.
_ONE_TILE = (
    "the blocks of a multicast must load the same tile, but this one's starts at {} and "
    "another's at {}"
)
_ONE_END = (
    "the blocks of a multicast must load the same tile, but this one's has {} rows left and "
    "another's {}"
)


@dataclass(frozen=True, eq=False)
class TmaCopy(CopyOp, Drawn):
    """The atom that copies a tile between a global tensor and shared memory, either way."""

    map: MappedTensor | TensorMap
    """The first on the host, the second in a kernel."""
    shape: tuple[Int, ...]
    smem_layout: Layout | ComposedLayout
    modes: tuple[int, ...]
    """The tensor's mode behind each dimension of a box."""
    repeats: tuple[BoxMode, ...]
    """How the boxes make up a tile."""
    multicast: tuple[int, ...]
    share: BoxMode
    """How the blocks of a multicast divide each box between them."""
    evict: str
    coordinates: Engine
    """The engine of `tensor`, which tells this atom's tiles from another's."""
    windows: Im2col | None = None
    """For an im2col load, its windows over an identity tensor of the images' shape."""
    ragged: int | None = None
    """The mode along which a tile may be clipped before the tensor's end."""
    is_empty: bool = False
    """Whether the trace is only for tensors without elements, whose strides mean nothing."""

    @property
    def tensor(self) -> Tensor:
        """The stand-in for the global tensor: tile it, and pass its tiles to `copy`."""
        return view(self.coordinates, make_identity_tensor(self.shape).layout)

    def tile_at(self, origin: Sequence[Int], stop: Int | None = None) -> Tensor:
        """Return the tile of `tensor` whose first element is at `origin`, which is not checked.

        A ragged copy clips it at the coordinate `stop` of the ragged mode.
        """
        if not isinstance(origin, tuple | list) or len(origin) != len(self.shape):
            raise TraceError(
                f"`origin` has a coordinate for each of the tensor's {len(self.shape)} modes, "
                f"unlike {origin!r}"
            )
        first = [_as_index(x, "a coordinate of `origin`") for x in origin]
        extents = product_each(self.smem_layout.shape)
        bounds: tuple[Bound, ...] = ()
        if stop is not None:
            if self.ragged is None:
                raise TraceError(
                    "only a ragged TMA copy can stop before its tensor's end",
                    "Make it with `ragged=mode`.",
                )
            along = _along(extents, self.ragged)
            bounds = (Bound(along, first[self.ragged], _as_index(stop, "`stop`")),)
        offset = Layout(self.shape, [E(mode) for mode in range(len(first))])(tuple(first))
        return view(self.coordinates, _dense(extents), offset, bounds)

    def __drawn_as__(self) -> dict[str, Layout | ComposedLayout]:
        return {"A TMA copy's tile in shared memory": self.smem_layout}

    @property
    def dtype(self) -> DType:
        return self.map.format.dtype

    @property
    def tile_bytes(self) -> int:
        """What one tile adds to a barrier's count."""
        return self.dtype.bytes_of(size(self.smem_layout))

    def lower_copy(self, builder: Builder, operands: CopyOperands) -> None:
        """Issue an instruction for each box of one tile, from the calling thread."""
        tile, shared = self._checked_ends(operands)
        barrier = operands.barrier
        if isinstance(self.map, MappedTensor):
            raise TraceError("a TMA copy must be made in a host function and passed to the kernel")
        start = _shared_start(self, shared)
        origin = _origin(builder, self, tile, loads=barrier is not None)
        rows_left = _rows_left(self, tile, origin)
        sharer, mask = _multicast(builder, self, loads=barrier is not None)
        builder.issue_at_start(tma.PREFETCH_MAP, map=self.map)
        with builder.only_if(operands.pred):
            builder.check_indices(shared)  # a tile outside the global tensor is just clipped
            if mask is not None:
                keys = mask, builder.shared_base(shared), start
                builder.require_agreement(_ONE_TILE, keys, origin)
                if self.ragged is not None:
                    builder.require_agreement(_ONE_END, (*keys, 0), (rows_left,))
            for offset, steps in self._boxes(sharer):
                box = {"map": self.map, **self._box_coordinates(origin, steps, rows_left)}
                address = TensorSlice(view(shared.engine, Layout(1), start + offset))
                if barrier is None:
                    if (has_elements := all_of(n > 0 for n in self.shape)) is not True:
                        box[tma.HAS_ELEMENTS] = has_elements
                    builder.issue(self.store_instruction(), src=address, **box)
                    continue
                if mask is not None:
                    box["mask"] = uint16(mask)
                load = tma_im2col.load if self.windows else tma.load
                instruction = load(self.map.format.rank, mask is not None, self.evict)
                builder.issue(instruction, dst=address, barrier=barrier, **box)
            if barrier is not None:
                barrier.count_copy(self.tile_bytes, multicast=mask is not None)

    def lower_prefetch(self, builder: Builder, tile: Tensor) -> None:
        """Issue a prefetch for each box that this block would load of one tile."""
        if isinstance(self.map, MappedTensor) or tile.engine is not self.coordinates:
            raise TraceError(
                "`prefetch` takes a TMA copy that was passed to the kernel, and a tile of its "
                "`.tensor`"
            )
        if self.windows:
            raise TraceError("`prefetch` takes the tiles of a tensor, not those of an Im2col")
        origin = _origin(builder, self, tile, loads=True)
        rows_left = _rows_left(self, tile, origin)
        sharer, _ = _multicast(builder, self, loads=True)
        for _, steps in self._boxes(sharer):
            box = self._box_coordinates(origin, steps, rows_left)
            builder.issue(tma.prefetch(self.map.format.rank), map=self.map, **box)

    def store_instruction(self) -> Instruction:
        """Return the instruction that takes one box from `src` to `map`."""
        return tma.store(self.map.format.rank, self.evict)

    def _checked_ends(self, operands: CopyOperands) -> tuple[Tensor, Tensor]:
        """Return the tile of coordinates, and the shared tile."""
        source, destination, _, barrier = operands
        loads = destination.engine.space is Space.SHARED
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
        if self.windows and not loads:
            raise TraceError("the windows of an Im2col overlap, so TMA only loads them")
        return tile, shared

    def _box_coordinates(
        self, origin: tuple[Int, ...], steps: list[Int], rows_left: Int
    ) -> dict[str, AtomOperand]:
        corner = [origin[mode] + steps[mode] for mode in self.modes]
        if isinstance(format := self.map.format, RaggedFormat):
            corner = format.corner(corner, steps[self.modes[format.dimension]], rows_left)
        offsets = []
        if self.windows:
            channel, pixel, tap = corner
            image, channel, *spatial = self.windows.coordinate(pixel, channel, 0)
            corner = [channel, *spatial[::-1], image]
            _, _, *offsets = as_coord(self.windows.layout[2](tap), self.windows.images.shape)
        coordinates: dict[str, AtomOperand] = {f"x{i}": int32(x) for i, x in enumerate(corner)}
        return coordinates | {f"o{i}": uint16(x) for i, x in enumerate(offsets[::-1])}

    def _boxes(self, sharer: Int) -> Iterator[tuple[Int, list[Int]]]:
        """Yield each instruction's offset in shared memory, and its offset along each mode."""
        for counts in itertools.product(*(range(x.extent) for x in self.repeats)):
            offset: Int = 0
            coord: list[Int] = [0] * len(self.shape)
            for repeat, count in zip((*self.repeats, self.share), (*counts, sharer), strict=True):
                offset += count * repeat.stride
                coord[repeat.mode] += count * repeat.step
            yield offset, coord


def make_tma_copy(
    tensor: Tensor | Im2col,
    smem_layout: Layout | ComposedLayout,
    multicast: int | tuple[int, ...] = 1,
    evict: str = "normal",
    ragged: int | None = None,
) -> TmaCopy:
    """Return the atom that copies tiles of `tensor`, laid out in shared memory as `smem_layout`.

    Call it in a host function. `smem_layout` is one tile, over the tensor's leading modes; modes
    beyond the tensor's rank are stages. `multicast` is how many blocks of the cluster, along x or
    along (x, y, z), load the same tile: each then fetches a share of it for all. With
    `evict` "first" or "last", the L2 cache evicts the data sooner or later than other data.

    With `ragged`, a mode other than the contiguous one, the tiles of a range `lo:hi` of that mode
    are clipped at `hi`: loads give zeros past it, and stores skip it.

    For an `Im2col`, `smem_layout` is one row-major tile (pixels, channels), which is only loaded.

    >>> from cute_py import make_smem_layout
    >>> make_tma_copy(Tensor((512, 512), "f16"), make_smem_layout((128, 64, 4), "f16")).tile_bytes
    16384
    """
    check_eviction(evict)
    stored = tensor.images if isinstance(tensor, Im2col) else tensor
    tensor_map.check_mappable(require_tensor(stored, "the first argument of make_tma_copy"))
    if not isinstance(smem_layout, Layout | ComposedLayout) or not is_static(smem_layout):
        raise LayoutError(f"make_tma_copy needs a static layout of a tile, not {smem_layout!r}")
    counts = multicast if isinstance(multicast, tuple | list) else (multicast,)
    if not 1 <= len(counts) <= 3 or not all(isinstance(n, Integral) and n > 0 for n in counts):
        raise LayoutError(
            f"`multicast` is a static number of blocks, or a tuple (x, y, z), not {multicast!r}"
        )
    sharers = (*map(int, counts), 1, 1)[:3]
    shape = product_each(tensor.shape)
    tile = select(smem_layout, tuple(range(min(rank(smem_layout), len(shape)))))
    box, (*repeats, share) = tensor_map.cut_into_boxes(tile, tensor.dtype, math.prod(sharers))
    extents = {x.mode: x.extent for x in box}
    extents |= {mode: 1 for mode in range(len(shape)) if mode not in extents}
    order = modes = tuple(extents)
    swizzle = swizzle_bytes(tile, tensor.dtype)
    format = TensorMapFormat(tensor.dtype, tuple(extents.values()), swizzle)
    windows = None
    if isinstance(tensor, Im2col):
        if ragged is not None:
            raise LayoutError("the windows of an Im2col cannot be ragged", "Leave out `ragged`.")
        if rank(tile) != 2 or modes != (1, 0, 2):
            raise LayoutError(
                f"TMA loads an Im2col in row-major tiles (pixels, channels), not as {tile}",
                "Leave out any stages, with `cute.select(layout, (0, 1))`.",
            )
        format = im2col_format(tensor, format)
        order = (1, *range(format.rank - 1, 1, -1), 0)  # channel, innermost axis first, image
        windows = replace(tensor, images=make_identity_tensor(stored.shape))
    elif ragged is not None:
        format = ragged_format(format, modes, ragged)
        ragged = int(ragged)
    is_empty = False
    try:
        tensor_map.check_strides(stored, order)
    except TraceError:
        # Asked only now, since the answer ties the trace to calls that agree.
        is_empty = any(extent == 0 for extent in product_each(stored.shape))
        if not is_empty:
            raise
    return TmaCopy(
        map=MappedTensor(select(stored, order), format),
        shape=shape,
        smem_layout=tile,
        modes=modes,
        repeats=tuple(repeats),
        multicast=sharers,
        share=share,
        evict=evict,
        coordinates=make_identity_tensor(shape).engine,
        windows=windows,
        ragged=ragged,
        is_empty=is_empty,
    )


def _as_index(number: Int, role: str) -> Int:
    number = as_integer(number, role)
    return number._as_index() if isinstance(number, DynamicInt) else number


def _dense(extents: tuple[int, ...]) -> Layout:
    """Return the layout of a tile of coordinates."""
    return Layout(extents, [E(i) for i in range(len(extents))])


def _along(extents: tuple[int, ...], mode: int) -> Layout:
    """Return the layout from a tile's elements to their coordinates along one mode."""
    return Layout(extents, [int(i == mode) for i in range(len(extents))])


def _is_along(bound: Bound, extents: tuple[int, ...], mode: int) -> bool:
    return known_equal(coalesce(bound.index), coalesce(_along(extents, mode)))


def _shared_start(atom: TmaCopy, shared: Tensor) -> Int:
    """Return the tile's offset before the swizzle, having checked that it is laid out as mapped."""
    expected = atom.smem_layout
    same_swizzle = getattr(shared.layout, "outer", None) == getattr(expected, "outer", None)
    inner = coalesce(expected.inner if isinstance(expected, ComposedLayout) else expected)
    same_layout = known_equal(coalesce(plain_layout(shared)), inner)
    if shared.dtype is not atom.dtype or shared.bounds or not (same_swizzle and same_layout):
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
    """Return the tile's first coordinate, having checked that TMA's clipping covers its bounds."""
    extents = product_each(atom.smem_layout.shape)
    if not known_equal(coalesce(tile.layout), coalesce(_dense(extents))):
        raise TraceError(f"this TMA copy moves dense tiles of shape {extents}, not {tile.layout}")
    origin: tuple[Int, ...] = as_coord(tile.offset, atom.shape)

    def is_clipped(bound: Bound, mode: int) -> bool:
        """Whether `bound` ends the tile along `mode`, at a place where TMA can stop."""
        return _is_along(bound, extents, mode) and (
            mode == atom.ragged
            or builder.known_at_most(atom.shape[mode] - origin[mode], bound.limit - bound.offset)
        )

    if not all(any(is_clipped(x, mode) for mode in range(len(origin))) for x in tile.bounds):
        raise TraceError(
            "this tile may overhang a range or a larger tile, but TMA only clips at the edges of "
            "the whole tensor",
            "To stop anywhere along one mode, make the copy with `ragged=mode`. Along the others, "
            "leave a range open, as in `tma.tensor[lo:]`. Nested tiles must divide each other.",
        )
    inner = atom.modes[0]
    chunk = atom.dtype.count_in(VECTOR_BYTES)
    if isinstance(origin[inner], int) and origin[inner] % chunk:
        raise TraceError(
            f"a TMA tile starts at a multiple of 16 bytes, not at element {origin[inner]}"
        )
    if not (loads or atom.is_empty or known_multiple(atom.shape[inner], chunk)):
        raise TraceError(
            f"TMA stores whole 16-byte units, so rows of {atom.shape[inner]} elements would "
            "overwrite what follows them",
            f"Use rows of a multiple of {chunk} elements, or store without TMA.",
        )
    return origin


def _rows_left(atom: TmaCopy, tile: Tensor, origin: tuple[Int, ...]) -> Int:
    """Return how many rows of the ragged mode exist from the tile's first on, or 0 if none."""
    if (mode := atom.ragged) is None:
        return 0
    extents = product_each(atom.smem_layout.shape)
    rows = atom.shape[mode] - origin[mode]
    for bound in tile.bounds:
        if _is_along(bound, extents, mode):
            rows = min_or_max(min, rows, bound.limit - bound.offset)
    # A range of whole tiles leaves no bound, so only its index shows that a tile lies outside.
    for index, extent, hint in indices_of(tile):
        if hint != REACH_HINT:
            rows = rows * ((index >= 0) & (index < extent))
    return min_or_max(max, rows, 0)


def _multicast(builder: Builder, atom: TmaCopy, loads: bool) -> tuple[Int, Int | None]:
    """Return this block's number among those that share the tile, and the mask of their ranks."""
    if math.prod(atom.multicast) == 1:
        return 0, None
    cluster = builder.cluster_shape()
    spans_axes = all(n in (1, extent) for n, extent in zip(atom.multicast, cluster, strict=True))
    if not loads or not spans_axes:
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
