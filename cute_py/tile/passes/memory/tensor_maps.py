"""Reaching any strided box by TMA, also in a view that the kernel has made.

The host makes a map with the box's strides. Where the host knows the tensor's end along an axis,
the map has that extent; else one axis may be ragged. What is left of the address goes into one more
dimension, which counts 16 bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import cute_py as cute
from cute_py import ir
from cute_py.atoms import MAX_EXTENT, TmaCopy
from cute_py.dsl import index_type
from cute_py.hardware import FEATURES, VECTOR_BYTES, Space
from cute_py.tensor import view
from cute_py.tile.ir.access import Access, Box, Polynomial
from cute_py.tile.ir.schedule import TensorView
from cute_py.tile.layouts.public import MemoryLayout
from cute_py.tile.program import Program

_RAGGED_EXTENT = MAX_EXTENT // 2


def tensor_view(
    program: Program,
    access: Access,
    tile: MemoryLayout,
    sharers: tuple[int, ...] = (1, 1, 1),
    reduction: str | None = None,
) -> TensorView:
    """Return `access` as a tile of a map whose copies have the layout `tile`, or raise why not."""
    if not program.target.has("tma"):
        raise cute.TraceError(f"it needs {FEATURES['tma']}, not {program.target.arch}")
    engine = access.engine
    buffer, *others = engine.candidates
    whole = program.tracer.base_tensor(buffer) if isinstance(buffer, ir.GlobalBuffer) else None
    if whole is None or others or engine.space is not Space.GLOBAL:
        raise cute.TraceError("it is not one and the same argument of the kernel each time")
    box = access.box
    if box is None or not box.axes:
        raise cute.TraceError("its elements, or their mask, are not those of a strided box")
    if not access.is_contiguous:
        raise cute.TraceError("none of its axes is known to be contiguous")
    tile = cute.select(tile, box.axes)
    spans = zip(box.axes, cute.product_each(tile.shape), strict=True)  # of one copy, or of several
    extents_reached = tuple(max(access.shape[axis], extent) for axis, extent in spans)
    geometry = _Geometry(program, box, extents_reached, box.axes.index(access.axis))
    chunk = engine.dtype.count_in(VECTOR_BYTES)
    fixed = geometry.start.where(lambda factors, _: geometry.is_on_host(factors))
    moving = geometry.start - fixed
    origin = [x.expr() for x in geometry.origin]
    if any(x.facts.divisor % chunk for x in (moving.expr(), origin[geometry.inner])):
        raise cute.TraceError("its rows are not known to start on 16 bytes")
    if not moving.is_natural or min(fixed.terms.values(), default=0) < 0:
        raise cute.TraceError("it may lie before the start of its tensor")
    extents = [x.expr() for x in geometry.extents]
    strides = [x.expr() for x in box.strides]
    if moving.terms or box.condition is not ir.TRUE:
        is_near = index_type() is cute.int32 or cute.static(
            whole.dtype.bytes_of(cute.cosize(whole.layout)) < MAX_EXTENT * VECTOR_BYTES
        )
        if not is_near:
            raise cute.TraceError("it is a view of a tensor of 32 GiB or more")
        dtype = index_type()
        chunks = ir.build("floordiv", moving.expr(), ir.Const(chunk, dtype))
        origin.append(ir.build("select", box.condition, chunks, ir.Const(-1, dtype)))
        extents.append(ir.Const(MAX_EXTENT, cute.int64))
        strides.append(ir.Const(chunk, dtype))
    options = sharers, access.evict, geometry.ragged, reduction
    key = buffer, fixed.expr(), *extents, *strides, engine.dtype, tile, options
    if key not in program.maps:
        shape, steps = ([geometry.on_host(x) for x in numbers] for numbers in (extents, strides))
        host_engine = whole.engine.recast(engine.dtype)
        tensor = view(host_engine, cute.Layout(shape, steps), geometry.on_host(fixed.expr()))
        program.maps[key] = _atom(tensor, tile, access.evict, geometry.ragged, sharers, reduction)
    name = f"{program.kernel.name_of(buffer)}_map"
    return TensorView(program.maps[key], box.axes, tuple(origin), geometry.stop, name)


def _atom(
    tensor: cute.Tensor,
    tile: MemoryLayout,
    evict: str,
    ragged: int | None,
    sharers: tuple[int, ...],
    reduction: str | None,
) -> TmaCopy:
    if reduction:
        return cute.make_tma_reduce(tensor, tile, reduction, evict, ragged)
    return cute.make_tma_copy(tensor, tile, sharers, evict, ragged)


def _least(numbers: Iterable[Polynomial]) -> ir.Expr:
    return functools.reduce(functools.partial(ir.build, "min"), (x.expr() for x in numbers))


class _Geometry:
    """A map's extents, a box's coordinates in it, and the `start` of the address that is left."""

    def __init__(self, program: Program, box: Box, tile: tuple[int, ...], inner: int) -> None:
        self._tracer = program.tracer
        self.inner = inner
        self.start = box.start
        self.extents: list[Polynomial] = []
        self.origin: list[Polynomial] = []
        self.ragged: int | None = None
        self.stop: ir.Expr | None = None
        for mode, (counts, stride, extent) in enumerate(
            zip(box.counts, box.strides, tile, strict=True)
        ):
            counts = tuple(x for x in counts if x.constant is None or x.constant < extent)
            counts = self._merged(counts)
            if not self._is_clipped_by_map(counts or (Polynomial({(): extent}),), stride):
                self._make_ragged(mode, counts)

    def is_on_host(self, factors: tuple[ir.Expr, ...]) -> bool:
        return all(self._tracer.on_host(x) is not None for x in factors)

    def on_host(self, number: ir.Expr) -> cute.Int:
        value = self._tracer.on_host(number)
        if value is None:
            raise cute.TraceError("only the kernel knows its strides")
        return value

    def _extent(self, count: Polynomial) -> Polynomial:
        return count.where(lambda factors, scale: scale > 0 and self.is_on_host(factors))

    def _merged(self, counts: tuple[Polynomial, ...]) -> tuple[Polynomial, ...]:
        """Let the host take the least of several ends, as of a sum's target and of its factors."""
        extents = list(map(self._extent, counts))
        origins = [extent - count for extent, count in zip(extents, counts, strict=True)]
        is_shared = len(counts) > 1 and all(x.terms == origins[0].terms for x in origins)
        if not (is_shared and all(x.terms and x.is_natural for x in extents)):
            return counts
        return (Polynomial.of(_least(extents)) - origins[0],)

    def _is_clipped_by_map(self, counts: tuple[Polynomial, ...], stride: Polynomial) -> bool:
        extent = self._extent(counts[0])
        origin = extent - counts[0]
        start = self.start - origin * stride
        moving = start.where(lambda factors, scale: scale < 0 or not self.is_on_host(factors))
        if len(counts) > 1 or not (extent.terms and extent.is_natural):
            return False
        if not (origin.is_natural and moving.is_natural):
            return False
        self.extents.append(extent)
        self.origin.append(origin)
        self.start = start
        return True

    def _make_ragged(self, mode: int, counts: tuple[Polynomial, ...]) -> None:
        if mode == self.inner or self.ragged is not None or not counts:
            raise cute.TraceError(
                "its rows end where only the kernel knows, or inside the tile's own padding"
            )
        self.ragged = mode
        self.stop = _least(counts)
        self.extents.append(Polynomial({(): _RAGGED_EXTENT}))
        self.origin.append(Polynomial({}))
