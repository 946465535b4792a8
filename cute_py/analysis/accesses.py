"""The accesses that warps make when a tiled copy or a thread-value layout meets memory."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cute_py.analysis.functions import OffsetFunction, as_function, integers_of, require_ints
from cute_py.analysis.transactions import WIDTHS, Ints, Mask
from cute_py.atoms import TiledCopy, operand_layout
from cute_py.errors import LayoutError
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE, Space
from cute_py.layout import (
    ComposedLayout,
    Layout,
    as_integer,
    as_shape,
    crd2idx,
    idx2crd,
    is_integer,
    leaves,
    product_each,
    show,
    size,
)
from cute_py.tensor import DType, DTypeLike, Tensor, as_dtype, in_bounds_at

MAX_ACCESSED = 1 << 22

_Tiler = tuple[int, ...]
AccessPattern = TiledCopy | Layout | ComposedLayout | tuple[_Tiler, Layout | ComposedLayout]
MemoryLayout = Layout | ComposedLayout | Tensor


@dataclass(frozen=True)
class WarpAccesses:
    """The elements that lanes move, in arrays (instruction, lane, element of the vector)."""

    offsets: Ints
    active: Mask
    warps: int
    """The instructions come warp by warp, and each warp has as many."""
    dtype: DType
    load: bool
    """Whether these are plain loads, in which lanes that share addresses are served together."""

    @property
    def width(self) -> int:
        """The bytes that a lane moves at once."""
        return self.dtype.bytes_of(int(self.offsets.shape[-1]))

    def lanes(self) -> tuple[Ints, Mask, int]:
        """Return the addresses, mask and width that `transactions` takes."""
        return self.offsets[..., 0] * self.dtype.bits // 8, self.active[..., 0], self.width

    def locate(self, instruction: int) -> tuple[int, int]:
        """Return the warp of an instruction, and which of that warp's it is."""
        return divmod(instruction, len(self.offsets) // self.warps)


def warp_accesses(
    access: AccessPattern,
    memory: MemoryLayout,
    dtype: DTypeLike | None,
    vector: int | None,
    store: bool,
    space: Space,
    operation: str,
) -> WarpAccesses:
    """Return what `access` does to `memory` in `space`, and refuse vectors that fall apart."""
    threads, tiler = _layout_tv_and_tiler(access, operation)
    function = as_function(memory, operation)
    dtype = element_type(access, memory, dtype, operation)
    load = not store
    addressing = np.ones(WARP_SIZE, bool)
    if isinstance(access, TiledCopy):
        atom = access.atom
        if atom.spaces is not None:
            if space not in atom.spaces:
                raise LayoutError(f"{atom} copies {' to '.join(atom.spaces)} memory, not {space}")
            store = atom.spaces[1] == space
            load = False
        side = atom.layout_dst if store else atom.layout_src
        if vector not in (None, size(side, 1)):
            raise LayoutError(
                f"{atom} moves {size(side, 1)} elements at once, not vector={vector!r}",
                "Leave `vector` out, or use another atom.",
            )
        threads = operand_layout(access, side)
        vector = size(side, 1)
        addressing = _addressing_lanes(side)
    offsets, active = _elements(threads, tiler, memory, operation)
    length = 1 if vector is None else as_integer(vector, "`vector`")
    lengths = _vector_lengths(offsets.shape[-1], memory, dtype)
    if not isinstance(length, int) or length not in lengths:
        raise LayoutError(
            f"{access} cannot move {length} elements of {dtype} at once in {memory}",
            f"Its values per thread, the alignment and the 16-byte limit allow {lengths}.",
        )
    offsets = _by_warp(offsets, length)
    active = _by_warp(active, length) & addressing[:, None]
    result = WarpAccesses(offsets, active, -(-size(threads, 0) // WARP_SIZE), dtype, load)
    _require_whole_vectors(result, function)
    return result


def widest_vector(
    access: AccessPattern, memory: MemoryLayout, dtype: DTypeLike | None = None
) -> int:
    """Return how many consecutive values every thread can move in one load or store.

    They must be contiguous, aligned, at most 16 bytes, and all in bounds or all out of them.

    >>> rows = Layout((32, 32), (1, 32))  # a thread has a row
    >>> [widest_vector(rows, Layout((32, 32), (pitch, 1)), "f32") for pitch in (32, 33, 34)]
    [4, 1, 2]
    """
    offsets, active = _elements(
        *_layout_tv_and_tiler(access, "widest_vector"), memory, "widest_vector"
    )
    dtype = element_type(access, memory, dtype, "widest_vector")
    for length in _vector_lengths(offsets.shape[-1], memory, dtype)[:0:-1]:
        if not broken_vectors(offsets.reshape(-1, length), active.reshape(-1, length)).any():
            return length
    return 1


def element_type(access: object, memory: object, dtype: DTypeLike | None, operation: str) -> DType:
    """Return the type that `dtype`, a tensor or an atom gives. Their sizes must agree."""
    types = [] if dtype is None else [as_dtype(dtype)]
    types += [memory.dtype] if isinstance(memory, Tensor) else []
    types += [access.atom.dtype] if isinstance(access, TiledCopy) else []
    if not types:
        raise LayoutError(f"{operation} needs the type of the elements", 'Pass dtype="f16", say.')
    if len({each.bits for each in types}) > 1:
        raise LayoutError(
            f"{operation} got elements of different sizes: {' and '.join(map(str, types))}",
            "The atom, the tensor and `dtype` must agree.",
        )
    return types[0]


def _vector_lengths(values: int, memory: MemoryLayout, dtype: DType) -> list[int]:
    narrowest = dtype.bytes_of(1)
    widest = max(memory.engine.alignment, narrowest) if isinstance(memory, Tensor) else VECTOR_BYTES
    lengths = [dtype.count_in(width) for width in WIDTHS if narrowest <= width <= widest]
    return [length for length in lengths if values % length == 0]


def is_tile_and_layout(access: object) -> bool:
    """Return whether `access` is a pair such as `make_layout_tv` gives."""
    match access:
        case tuple((tile, Layout() | ComposedLayout())):
            return all(map(is_integer, leaves(tile)))
    return False


def _layout_tv_and_tiler(
    access: Any, operation: str
) -> tuple[Layout | ComposedLayout, _Tiler | None]:
    """Return the thread-value layout, and the tile that is repeated over the memory, if any."""
    if isinstance(access, TiledCopy):
        return access.layout_tv, access.tiler
    tiler, threads = access if is_tile_and_layout(access) else (None, access)
    if tiler is not None:
        tiler = product_each(as_shape(tiler))
        require_ints(tiler, f"the tile {show(tiler)}", operation)
    if not isinstance(threads, Layout | ComposedLayout) or not 1 <= len(threads) <= 2:
        raise LayoutError(
            f"{operation} needs a TiledCopy or a layout (thread, value), but got {threads}",
            "The access comes first, and the memory second.",
        )
    return threads, tiler


def _elements(
    threads: Layout | ComposedLayout, tiler: _Tiler | None, memory: MemoryLayout, operation: str
) -> tuple[Ints, Mask]:
    """Return the offsets (thread, tile, value), and which of them are in bounds."""
    owned = as_function(threads, operation)
    function = as_function(memory, operation)
    if owned.size == 0 or function.size == 0:
        raise LayoutError(f"{threads} accesses nothing in {function}, since one of them is empty")
    _require_small(owned.size, function)
    indices = owned.listed(operation).reshape(-1, owned.extents[0]).T[:, None]
    shape = function.extents if tiler is None else tiler
    if indices.min() < 0 or indices.max() >= math.prod(shape):
        raise LayoutError(
            f"{threads} reaches the indices {indices.min()} to {indices.max()}, "
            f"but the shape {show(shape)} has {math.prod(shape)} elements",
            "A thread-value layout gives column-major indices into its tile.",
        )
    indices, active = _tiled(indices, shape, function)
    offsets = function.at(indices)
    if isinstance(memory, Tensor):
        for bound in memory.bounds:
            numbers = (*integers_of(bound.index), bound.offset, bound.limit)
            require_ints(numbers, memory, operation)
        active &= in_bounds_at(memory.bounds, indices)
    return offsets, active


def _tiled(in_tile: Ints, tiler: _Tiler, function: OffsetFunction) -> tuple[Ints, Mask]:
    """Repeat indices into a tile over all of the memory, and mask the overhang."""
    extents = function.extents
    if math.prod(tiler[len(extents) :]) > 1:
        raise LayoutError(f"the tile {show(tiler)} has more modes than {function}")
    tiler = (*tiler, *(1,) * len(extents))[: len(extents)]
    repeats = [-(-extent // side) for extent, side in zip(extents, tiler, strict=True)]
    _require_small(in_tile.size * math.prod(repeats), function)
    tile = np.arange(math.prod(repeats))[:, None]
    modes = zip(idx2crd(in_tile, tiler), idx2crd(tile, tuple(repeats)), tiler, strict=True)
    coord = tuple(within + number * side for within, number, side in modes)
    active = np.ones_like(in_tile + tile, bool)
    for index, extent in zip(coord, extents, strict=True):
        active &= index < extent
    return crd2idx(coord, extents) * active, active


def _addressing_lanes(atom_layout: Layout) -> Mask:
    """Mark the lanes whose addresses count. One that repeats another lane of its atom is idle."""
    threads = np.arange(size(atom_layout, 0))
    starts = np.broadcast_to(atom_layout(threads), threads.shape)
    return np.resize(np.isin(threads, np.unique(starts, return_index=True)[1]), WARP_SIZE)


def _by_warp(array: np.ndarray, vector: int) -> np.ndarray:
    """Turn (thread, tile, value) into (instruction, lane, element), filling the last warp."""
    array = np.pad(array, ((0, -len(array) % WARP_SIZE), (0, 0), (0, 0)))
    array = array.reshape(len(array) // WARP_SIZE, WARP_SIZE, -1, vector)
    return array.swapaxes(1, 2).reshape(-1, WARP_SIZE, vector)


def broken_vectors(offsets: Ints, active: Mask) -> Mask:
    """Mark the vectors that are not contiguous, aligned, and all inside or all outside."""
    length = offsets.shape[-1]
    expected = (offsets[..., :1] & -length) + np.arange(length)
    return np.asarray(active.any(-1) & ~(active & (offsets == expected)).all(-1))


def _require_whole_vectors(accesses: WarpAccesses, function: OffsetFunction) -> None:
    for instruction, lane in np.argwhere(broken_vectors(accesses.offsets, accesses.active)):
        offsets = accesses.offsets[instruction, lane].tolist()
        problem = f"has the offsets {offsets}, which are not contiguous and aligned"
        if not accesses.active[instruction, lane].all():
            problem = "lies partly out of bounds"
        thread = accesses.locate(instruction)[0] * WARP_SIZE + lane
        raise LayoutError(
            f"in {function}, a {accesses.width}-byte vector of thread {thread} {problem}",
            "Change the memory's layout, or narrow the access: widest_vector tells what is safe.",
        )


def _require_small(count: int, function: OffsetFunction) -> None:
    if count > MAX_ACCESSED:
        raise LayoutError(
            f"this accesses {count:,} elements of {function}; the limit is {MAX_ACCESSED:,}",
            "Ask about one tile of the memory, such as local_tile gives.",
        )
