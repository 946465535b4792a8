"""Rotating buffers: copies of a call's arrays, cycled through so that none stays in L2."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cute_py.dsl import map_leaves
from cute_py.runtime import driver, memory, streams
from cute_py.runtime.stream_order import byte_range
from cute_py.tensor import Memory, Strided, Tensor, dlpack, from_strided, uint8, view
from cute_py.tensor.interop import ALLOCATION_ALIGNMENT, adapter_of


@dataclass
class Region:
    """A range of bytes in GPU memory, and the positions of the arrays that lie in it."""

    start: int
    end: int
    members: list[int]


class Originals:
    """The arrays among some values. Those that overlap are copied as one, so aliases stay so."""

    def __init__(self, values: Iterable[object]) -> None:
        self._values = tuple(values)
        self.given: list[object] = []
        map_leaves(self._values, self._note, whole=(Tensor,))
        self.arrays = list(map(_storage, self.given))
        self.regions = _regions(self.arrays)
        self.bytes = sum(region.end - region.start for region in self.regions)

    def _note(self, leaf: object) -> object:
        if _is_stored(leaf):
            self.given.append(leaf)
        return leaf

    def replicate(self, only: set[int] | None = None) -> tuple[tuple[object, ...], list[int]]:
        """Return the values with copies of their arrays, and where each region's copy starts.

        With `only`, arrays that overlap none at those positions stay as they are.
        """
        copies = list(self.given)
        starts = []
        for region in self.regions:
            if only is not None and only.isdisjoint(region.members):
                starts.append(region.start)
                continue
            first = self.arrays[region.members[0]]
            skew = region.start % ALLOCATION_ALIGNMENT  # A copy is aligned as its original is.
            size = skew + region.end - region.start
            size += -size % ALLOCATION_ALIGNMENT
            block = memory.allocate((size,), (1,), uint8, first.device, first.owner)
            starts.append(block.pointer + skew)
            self.restore(region, starts[-1])
            for index in region.members:
                offset = skew + self.arrays[index].pointer - region.start
                copies[index] = _moved(self.given[index], self.arrays[index], block, offset)
        remaining = iter(copies)
        values = map_leaves(
            self._values, lambda x: next(remaining) if _is_stored(x) else x, whole=(Tensor,)
        )
        return values, starts

    def restore(self, region: Region, start: int) -> None:
        """Copy a region to `start`, on the current stream."""
        device = self.arrays[0].device
        stream = streams.current_stream(device, self.given)
        with driver.gpu(device.index).current():
            driver.call("cuMemcpyDtoDAsync", start, region.start, region.end - region.start, stream)


def _is_stored(value: object) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value.engine, Memory)
    return dlpack.is_array(value)


def _storage(value: object) -> Strided:
    engine = value.engine if isinstance(value, Tensor) else None
    return engine.array if isinstance(engine, Memory) else memory.borrow(value)


def _regions(arrays: Sequence[Strided]) -> list[Region]:
    ranges = [(x.start, x.stop, i) for i, x in enumerate(map(byte_range, arrays)) if x]
    regions: list[Region] = []
    for start, end, index in sorted(ranges):
        if not regions or start >= regions[-1].end:
            regions.append(Region(start, end, []))
        regions[-1].end = max(regions[-1].end, end)
        regions[-1].members.append(index)
    return regions


def _moved(given: object, array: Strided, block: Strided, offset: int) -> object:
    """Return an array like `given` at `offset` in a block of bytes, or else a tensor like it."""
    adapter = adapter_of(given)
    if adapter is adapter_of(block.owner):
        native = adapter.view(block.owner, offset, array, given)
        if native is not None:
            return native
    copy = block.view(offset, array.dtype, array.shape, array.strides)
    copy.readonly = array.readonly
    if not (isinstance(given, Tensor) and isinstance(given.engine, Memory)):
        return from_strided(copy)
    return view(Memory(copy, given.engine.dynamic), given.layout, given.offset, given.bounds)
