"""Copies of a call's arrays that a kernel cannot tell from the originals."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cute_py.dsl import map_leaves
from cute_py.runtime import driver, memory, streams
from cute_py.runtime.driver.api import call
from cute_py.tensor import Memory, Strided, Tensor, dlpack, from_strided, uint8, view

_ALIGNMENT = 256  # of every allocation, so addresses keep their remainder by it


@dataclass
class Region:
    """A range of bytes in GPU memory, and the positions of the arrays that lie in it."""

    start: int
    end: int
    members: list[int]


class Originals:
    """The arrays among some values. Those that overlap are copied as one, so aliases stay so."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = tuple(values)
        self.given: list[Any] = []
        map_leaves(self._values, self._note, whole=(Tensor,))
        self.arrays = list(map(_storage, self.given))
        self.regions = _regions(self.arrays)
        self.bytes = sum(region.end - region.start for region in self.regions)

    def _note(self, leaf: Any) -> Any:
        if _is_stored(leaf):
            self.given.append(leaf)
        return leaf

    def replicate(self, only: set[int] | None = None) -> tuple[tuple[Any, ...], list[int]]:
        """Return the values with copies of their arrays, and where each region's copy starts.

        With `only`, arrays that overlap none at those positions stay as they are.
        """
        copies, starts = list(self.given), []
        for region in self.regions:
            if only is not None and only.isdisjoint(region.members):
                starts.append(region.start)
                continue
            first, skew = self.arrays[region.members[0]], region.start % _ALIGNMENT
            size = -(-(skew + region.end - region.start) // _ALIGNMENT) * _ALIGNMENT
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
            call("cuMemcpyDtoDAsync", start, region.start, region.end - region.start, stream)


def _is_stored(value: Any) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value.engine, Memory)
    return not isinstance(value, np.generic) and dlpack.is_array(value)


def _storage(value: Any) -> Strided:
    engine = value.engine if isinstance(value, Tensor) else None
    return engine.array if isinstance(engine, Memory) else streams.borrow(value)


def _regions(arrays: Sequence[Strided]) -> list[Region]:
    ranges = [
        (*(array.pointer + offset * array.dtype.bytes for offset in array.span()), index)
        for index, array in enumerate(arrays)
        if 0 not in array.shape
    ]
    regions: list[Region] = []
    for start, end, index in sorted(ranges):
        if not regions or start >= regions[-1].end:
            regions.append(Region(start, end, []))
        regions[-1].end = max(regions[-1].end, end)
        regions[-1].members.append(index)
    return regions


def _moved(given: Any, array: Strided, block: Strided, offset: int) -> Any:
    """Return an array like `given` at `offset` in a block of bytes, or else a tensor like it."""
    shape, strides, width = array.shape, array.strides, array.dtype.bytes
    owner: Any = block.owner
    if dlpack.belongs_to(given, "torch") and dlpack.belongs_to(owner, "torch"):
        return owner.view(given.dtype).as_strided(shape, strides, offset // width)
    if dlpack.belongs_to(given, "cupy") and dlpack.belongs_to(owner, "cupy"):
        return sys.modules["cupy"].ndarray(shape, given.dtype, owner.data + offset, given.strides)
    copy = Strided(
        block.pointer + offset, array.dtype, shape, strides, array.device, owner, array.readonly
    )
    if not isinstance(given, Tensor):
        return from_strided(copy)
    engine: Any = given.engine
    return view(Memory(copy, engine.dynamic), given.layout, given.offset, given.bounds)
