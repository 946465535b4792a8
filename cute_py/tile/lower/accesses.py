"""How a block's threads reach global memory: in which layout, and in which pieces."""

from collections.abc import Sequence
from typing import NamedTuple

import cute_py as cute
from cute_py.analysis import ceil_log2
from cute_py.hardware import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from cute_py.tile.bits import LANE_BITS, BitLayout, Shape, coalesced, fitted, grouped
from cute_py.tile.lower.shared import contiguous_axis
from cute_py.tile.program import current

ATOMICS = {"add": "add", "min": "min", "max": "max", "and": "and_", "or": "or_", "xor": "xor"}


class Route:
    """The layouts that suit memory which is contiguous along `axis`, in vectors of a length."""

    def __init__(self, shape: Shape, dtype: cute.DType, axis: int, vector: int) -> None:
        self.dtype, self.axis, self.vector = dtype, axis, vector
        self.best = coalesced(shape, axis, vector, current().threads)

    def near(self, layout: BitLayout) -> BitLayout:
        """Return `layout`, or if it would waste sectors, a coalesced one that is close to it."""
        best = self.best
        enough = min(self.dtype.count_in(SECTOR_BYTES), best.contiguity(self.axis, self.vector))
        # Two vectors side by side share their sectors in the L1 cache.
        if None in layout.threads or layout.contiguity(self.axis, 2 * self.vector) >= enough:
            return layout.sorted_for(self.axis)
        length = min(self.dtype.count_in(LINE_BYTES), best.shape[self.axis])
        line = [(self.axis, i) for i in range(ceil_log2(length))]
        across, warps = line[ceil_log2(self.vector) :], layout.threads[LANE_BITS:]
        # Lanes cover one line and else stay as they are, so that each warp converts by itself.
        lanes = [*across, *(bit for bit in layout.threads[:LANE_BITS] if bit not in line)]
        if len(lanes) < LANE_BITS or any(bit in warps for bit in line):
            return best
        return fitted(best.shape, [*lanes[:LANE_BITS], *warps]).sorted_for(self.axis)


def route_to(window: cute.Tensor, shape: Shape) -> Route:
    """Return the route to a tile of memory."""
    axis = contiguous_axis(window)
    axis = len(shape) - 1 if axis is None else axis
    widest = coalesced(shape, axis, window.dtype.count_in(VECTOR_BYTES), current().threads)
    return Route(shape, window.dtype, axis, cute.vector_width(widest.partition(window)))


class Piece(NamedTuple):
    """The memory of consecutive registers of a thread. All pieces of an access have one size."""

    view: cute.Tensor
    is_wanted: cute.Bool | cute.Tensor | None
    """A bool for all of it, a register for each element, or None."""


def write(
    pieces: Sequence[Piece], values: cute.Tensor, layout: BitLayout, atomic: str | None
) -> list[cute.Tensor]:
    """Write a thread's elements, unless another has the same. Return what each atomic found."""
    results = []
    for (view, is_wanted), part in zip(pieces, _cut(values, len(pieces)), strict=True):
        tests = [x for x in (is_wanted, layout.is_owner()) if x is not None]
        pred = tests[0] & tests[1] if len(tests) == 2 else next(iter(tests), None)
        if atomic is None:
            view.store(part, pred)
        else:
            results.append(getattr(cute.atomic(view, pred=pred), ATOMICS[atomic])(part))
    return results


def by_vector(view: cute.Tensor, mask: cute.Tensor, width: int) -> list[Piece]:
    """Cut a thread's view into vectors, in each of which all bools of `mask` are the same."""
    vectors = _cut(view, cute.size(view) // width)
    return [Piece(vector, mask[i * width]) for i, vector in enumerate(vectors)]


def _cut(tensor: cute.Tensor, count: int) -> list[cute.Tensor]:
    if count == 1:
        return [tensor]
    table = grouped(tensor, cute.size(tensor) // count)
    return [table[None, i] for i in range(count)]


def joined(parts: Sequence[cute.Tensor]) -> cute.Tensor:
    """Return the registers of all pieces, one after another."""
    if len(parts) == 1:
        return parts[0]
    result = cute.make_rmem_tensor(len(parts) * cute.size(parts[0]), parts[0].dtype)
    for target, part in zip(_cut(result, len(parts)), parts, strict=True):
        target.store(part)
    return result
