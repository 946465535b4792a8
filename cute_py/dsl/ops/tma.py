"""TMA copies inside a kernel."""

from __future__ import annotations

import math
from typing import Any

from cute_py.atoms import CHUNK_BYTES, SHARED_ALIGNMENT, TmaCopy, tma, tma_im2col
from cute_py.dsl import threads
from cute_py.dsl.memory import elements
from cute_py.dsl.memory.global_shared import MemoryEngine, check_swizzle_origin
from cute_py.dsl.sync.mbarrier import Mbarrier
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, condition, typed
from cute_py.errors import TraceError
from cute_py.ir import TRUE, Agreement, Op, Operand, TensorMap
from cute_py.layout import (
    ComposedLayout,
    E,
    Layout,
    as_coord,
    coalesce,
    idx2crd,
    known_equal,
    known_multiple,
    product_each,
)
from cute_py.tensor import Bound, Tensor, int32, plain_layout, uint16


def tma_copy(
    atom: TmaCopy, source: Tensor, destination: Tensor, pred: Any, barrier: Mbarrier | None
) -> None:
    """Record the instructions with which the calling thread copies one tile."""
    trace = kernel_trace("a TMA copy")
    loads = destination.engine.space == "shared"
    tile, shared = (source, destination) if loads else (destination, source)
    engine = shared.engine
    if (
        tile.engine.space != "coordinate"
        or engine.space != "shared"
        or not isinstance(engine, MemoryEngine)
    ):
        raise TraceError(
            f"TMA copies between shared memory and a tile of the atom's `.tensor`, not from "
            f"{source} to {destination}",
            "Tile `atom.tensor` in place of the global tensor.",
        )
    if tile.engine is not atom.coordinates:
        raise TraceError(
            "this tile does not come from the `.tensor` of the TMA copy that is to move it",
            "A TMA copy only reaches the tensor that it was made for. Give each its own tiles.",
        )
    if loads and not isinstance(barrier, Mbarrier):
        raise TraceError(
            f"a TMA load needs an mbarrier as `barrier=`, not a {type(barrier).__name__}",
            "With a Pipeline, pass `barrier=stage.full`.",
        )
    if barrier is not None and not loads:
        raise TraceError("a TMA store takes no `barrier=`", "Wait with cute.tma_store_wait.")
    if not isinstance(atom.map, TensorMap):
        raise TraceError("a TMA copy must be made in a host function and passed to the kernel")
    if atom.windows and not loads:
        raise TraceError("the windows of an Im2col overlap, so TMA only loads them")
    start, origin = _shared_start(atom, shared), _origin(atom, tile, loads)
    sharer, mask = _multicast(atom, loads)
    _prefetch_map(atom.map)
    if not loads:
        trace.kernel.written.add(atom.map)

    with trace.only_if(condition(True if pred is None else pred)):
        # A tile outside the global tensor is legal: all of it is clipped.
        elements.check_indices(shared)
        if mask is not None:
            _check_same_tile(mask, engine.buffer, start, origin)
        for offset, steps in atom.boxes(sharer):
            operands = _box(atom, origin, steps)
            address = engine.address(start + offset, loads)
            if barrier is None:
                trace.call(tma.store(len(atom.modes), atom.evict), src=address, **operands)
                continue
            if mask is not None:
                operands["mask"] = as_expr(mask, uint16)
            load = tma_im2col.load if atom.windows else tma.load
            instruction = load(atom.map.format.rank, mask is not None, atom.evict)
            trace.call(instruction, dst=address, barrier=barrier.address(), **operands)
        if barrier is not None:
            barrier.count_copy(atom.tile_bytes, multicast=mask is not None)


def _check_same_tile(mask: Any, buffer: Any, start: Any, origin: Any) -> None:
    """Each block fetches only a share for all, so different tiles would be mixed."""
    message = (
        "the blocks of a multicast must load the same tile, but this one's starts at {} and "
        "another's at {}"
    )
    values = tuple(as_expr(x, int32) for x in (mask, buffer.start, start, *origin))
    kernel_trace().record(Agreement(TRUE, message, values, keys=3))


def _box(atom: TmaCopy, origin: Any, steps: Any) -> dict[str, Operand]:
    corner, offsets = [origin[mode] + steps[mode] for mode in atom.modes], []
    if windows := atom.windows:
        channel, pixel, tap = corner
        image, channel, *place = windows.coordinate(pixel, channel, 0)
        corner = [channel, *place[::-1], image]
        offsets = list(as_coord(windows.layout[2](tap), windows.images.shape))[:1:-1]
    return {
        "map": atom.map,
        **{f"x{i}": as_expr(x, int32) for i, x in enumerate(corner)},
        **{f"o{i}": as_expr(x, uint16) for i, x in enumerate(offsets)},
    }


def _prefetch_map(tensor_map: TensorMap) -> None:
    trace = kernel_trace()
    first = condition(threads.thread_rank() == 0)
    trace.once(tensor_map, lambda: trace.call(tma.PREFETCH_MAP, first, map=tensor_map))


def _shared_start(atom: TmaCopy, shared: Tensor) -> Any:
    """Return the tile's offset before the swizzle, having checked that it is laid out as mapped."""
    expected, dtype = atom.smem_layout, atom.map.format.dtype
    swizzled = isinstance(expected, ComposedLayout)
    inner = expected.inner if isinstance(expected, ComposedLayout) else expected
    if (
        shared.dtype is not dtype
        or shared.bounds
        or getattr(shared.layout, "outer", None) != getattr(expected, "outer", None)
        or not known_equal(coalesce(plain_layout(shared)), coalesce(inner))
    ):
        raise TraceError(
            f"this TMA copy was made for {dtype} laid out as {expected}, not for {shared}"
        )
    check_swizzle_origin(shared)
    start = shared.offset + (shared.layout.offset if swizzled else 0)
    if not known_multiple(start * dtype.bytes, SHARED_ALIGNMENT):
        raise TraceError(
            f"TMA needs a shared tile aligned to {SHARED_ALIGNMENT} bytes, unlike {shared}"
        )
    return start


def _origin(atom: TmaCopy, tile: Tensor, loads: bool) -> tuple[Any, ...]:
    """Return the tile's first coordinate, having checked that the hardware clips it rightly."""
    extents = product_each(atom.smem_layout.shape)
    dense = Layout(extents, [E(i) for i in range(len(extents))])
    if not known_equal(coalesce(tile.layout), coalesce(dense)):
        raise TraceError(f"this TMA copy moves dense tiles of shape {extents}, not {tile.layout}")
    origin = as_coord(tile.offset, atom.shape)
    remaining = [end - first for first, end in zip(origin, atom.shape, strict=True)]
    if not all(_is_an_edge(bound, extents, remaining) for bound in tile.bounds):
        raise TraceError(
            "this tile may overhang a range or a larger tile, but TMA only clips at the edges of "
            "the whole tensor",
            "Leave a range open, as in `tma.tensor[lo:]`, and drop the surplus afterwards, as by "
            "storing to `y[lo:hi]` without TMA. Nested tiles must divide each other.",
        )
    inner, chunk = atom.modes[0], CHUNK_BYTES // atom.map.format.dtype.bytes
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


def _is_an_edge(bound: Bound, extents: tuple[int, ...], remaining: list[Any]) -> bool:
    """Return whether `bound` ends a tile along one mode, just where the tensor ends."""
    for mode, count in enumerate(remaining):
        along = coalesce(Layout(extents, [int(i == mode) for i in range(len(extents))]))
        if known_equal(coalesce(bound.index), along) and known_equal(
            _unclamped(bound.limit) - bound.offset, count
        ):
            return True
    return False


def _unclamped(extent: Any) -> Any:
    """Return `n` for the extent `max(n, 0)` of a range, since TMA clips all past the end anyway."""
    expr = extent.expr if isinstance(extent, Value) else None
    if isinstance(expr, Op) and expr.name in ("add", "sub"):  # as in a range of a range
        first, second = map(typed, expr.args)
        return _unclamped(first) + second if expr.name == "add" else _unclamped(first) - second
    if isinstance(expr, Op) and expr.name == "max" and known_equal(typed(expr.args[1]), 0):
        return _unclamped(typed(expr.args[0]))
    return extent


def _multicast(atom: TmaCopy, loads: bool) -> tuple[Any, Any]:
    """Return this block's number among those that share the tile, and the mask of their ranks."""
    if math.prod(atom.multicast) == 1:
        return 0, None
    cluster = threads.cluster_dim()
    if not loads or any(
        n not in (1, extent) for n, extent in zip(atom.multicast, cluster, strict=True)
    ):
        raise TraceError(
            f"a multicast is a load that spans whole axes of the cluster {tuple(cluster)}, "
            f"unlike this one over {atom.multicast}"
        )
    ranks = Layout(tuple(cluster))
    sharers = Layout(atom.multicast, ranks.stride)
    here = idx2crd(threads.cluster_rank(), ranks.shape)
    within = tuple(x if n > 1 else 0 for x, n in zip(here, atom.multicast, strict=True))
    first = ranks(tuple(0 if n > 1 else x for x, n in zip(here, atom.multicast, strict=True)))
    mask = sum(1 << sharers(i) for i in range(math.prod(atom.multicast)))
    return Layout(atom.multicast)(within), mask << first
