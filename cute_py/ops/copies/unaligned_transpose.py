"""The thread-level kernel that turns lines which are short, or not made of aligned vectors.

A block reads lines of the source into shared memory, and gathers lines of the target from it. Both
move as aligned vectors even if the lines start anywhere. A source line then lies in shared memory
as far from a vector's start as in global memory. A target line is cut among blocks at aligned
addresses rather than at equal indices, for which each block reads a few more source lines.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute_py as cute
from cute_py.hardware import LINE_BYTES
from cute_py.ops.modes import offset_view


class Side(NamedTuple):
    """How the source or the target is accessed."""

    width: int
    """The elements of one access."""
    is_ragged: bool
    """Whether lines may start or end inside an access."""


class Tiling(NamedTuple):
    """A block's work, in powers of two."""

    columns: int
    """The tile's extent along the source's lines."""
    rows: int
    """Its extent along the target's."""
    threads: int


class _Lines(NamedTuple):
    """One batch of the source or the target."""

    tensor: cute.Tensor
    start: Any
    side: Side

    def skew(self, line: Any, unit: int) -> Any:
        """Return how many elements past a multiple of `unit` a line starts."""
        pitch = self.tensor.layout.stride[1]
        return (
            (self.start % unit + line % unit * (pitch % unit)) % unit if self.side.is_ragged else 0
        )

    def run(self, line: Any, first: Any, width: int) -> cute.Tensor:
        """Return `width` elements of a line, which must be aligned to that."""
        step, pitch, _ = self.tensor.layout.stride
        return _vector(self.tensor, self.start + line * pitch + first * step, width)

    def holds(self, line: Any, first: Any, width: int) -> Any:
        """Return whether those elements all exist."""
        length, lines, _ = self.tensor.shape
        return (line >= 0) & (line < lines) & (first >= 0) & (first + width <= length)

    def loose(self, line: Any, index: Any) -> Any:
        """Return element `index` of the two vectors in which a line starts and ends."""
        width, length = self.side.width, self.tensor.shape[0]
        skew = self.skew(line, width)
        return index // width * ((skew + length) // width * width) + index % width - skew

    def is_loose(self, line: Any, element: Any) -> Any:
        """Return whether an element exists, but not all of its vector."""
        width = self.side.width
        first = element - (self.skew(line, width) + element) % width
        return self.holds(line, element, 1) & ~self.holds(line, first, width)


def _vector(tensor: cute.Tensor, offset: Any, width: int) -> cute.Tensor:
    return offset_view(tensor, cute.assume(offset, divisible_by=width), cute.Layout(width))


@cute.kernel
def ragged_turn_kernel(
    source: cute.Tensor,
    target: cute.Tensor,
    reads: Side,
    writes: Side,
    tiling: Tiling,
    cut: cute.Constexpr[int],
    order: tuple[Any, ...],
) -> None:
    """Copy `source`, (column, row, batch), to `target`, (row, column, batch)."""
    within, across, band, batch = cute.idx2crd(cute.block_idx().x, order)
    row, column = (band * order[0] + within) * tiling.rows, across * tiling.columns
    extra = cut if writes.is_ragged else 0
    # The lanes that gather one line are `writes.width` rows apart. Padding parts their banks.
    pitch, groups = tiling.columns + reads.width, (extra + tiling.rows) // writes.width
    rows = cute.Layout((writes.width, groups), (pitch, writes.width * pitch + reads.width))
    shared = cute.make_smem_tensor(cute.make_layout(rows, cute.Layout(pitch)), source.dtype)
    given = _Lines(source, source.layout(0, 0, batch), reads)
    wanted = _Lines(target, target.layout(0, 0, batch), writes)
    _stage(given, shared, row - extra, column, tiling)
    cute.sync_threads()
    _gather(given, shared, wanted, row, column, tiling, cut)


@cute.jit
def _stage(source: _Lines, shared: cute.Tensor, row: Any, column: Any, tiling: Tiling) -> None:
    """Copy the aligned vectors that cover a tile's rows into shared memory."""
    (width, is_ragged), rows, thread = source.side, cute.size(shared, 0), cute.thread_idx().x
    across = tiling.columns // width

    spots = [divmod(i + thread, across) for i in range(0, rows * across, tiling.threads)]
    if is_ragged:  # a row that starts inside a vector ends in one more
        spots += [(i + thread, across) for i in range(0, rows, tiling.threads)]
    copies = []
    for own, vector in spots:
        line, first = row + own, column + vector * width - source.skew(row + own, width)
        staged = _vector(shared, shared.layout(own, vector * width), width)
        is_whole = (own < rows) & source.holds(line, first, width)
        copies.append((source.run(line, first, width), staged, is_whole))
    loaded = [given.load(pred=is_whole) for given, _, is_whole in copies]
    for values, (_, staged, is_whole) in zip(loaded, copies, strict=True):
        staged.store(values, is_whole)
    if is_ragged and (column == 0 or column + tiling.columns + width > source.tensor.shape[0]):
        for end in cute.range(thread, 2 * rows * width, tiling.threads):
            own = end // (2 * width)
            at = source.loose(row + own, end % (2 * width))
            position = at - column + source.skew(row + own, width)
            if source.is_loose(row + own, at) and 0 <= position < tiling.columns + width:
                shared[own, position] = source.run(row + own, at, 1)[0]


@cute.jit
def _gather(
    source: _Lines,
    shared: cute.Tensor,
    target: _Lines,
    row: Any,
    column: Any,
    tiling: Tiling,
    cut: int,
) -> None:
    """Write the tile's columns to the target's lines, in aligned vectors."""
    (width, is_ragged), thread = target.side, cute.thread_idx().x
    lanes = min(tiling.rows // width, max(LINE_BYTES // (width * shared.dtype.bytes), 8), 32)
    lines, extra = tiling.threads // lanes, cute.size(shared, 0) - tiling.rows

    def staged(down: Any) -> Any:
        line = cute.assume(extra + down, at_least=0)
        return shared.layout(line, source.skew(row + down, source.side.width))

    for step in cute.range(cute.ceil_div(tiling.columns, lines), unroll=4):
        own = step * lines + thread // lanes
        # Lines that are a multiple of `cut` apart have one skew, so steps share their addresses.
        top = thread % lanes * width - target.skew(column + own, cut)
        starts = [staged(top + i) for i in range(width)]
        for down in range(0, tiling.rows, lanes * width):
            line, first = column + own, row + top + down
            if (own < tiling.columns) & target.holds(line, first, width):
                values = cute.make_rmem_tensor(width, shared.dtype)
                for i in range(width):
                    values[i] = _vector(shared, starts[i] + shared.layout(down, own), 1)[0]
                target.run(line, first, width).store(values)
    if is_ragged and (row < cut or row + tiling.rows > target.tensor.shape[0]):
        for end in cute.range(thread, 2 * tiling.columns * width, tiling.threads):
            own = end // (2 * width)
            at = target.loose(column + own, end % (2 * width))
            is_ours = 0 <= at - row + target.skew(column + own, cut) < tiling.rows
            if is_ours and target.is_loose(column + own, at):
                target.run(column + own, at, 1)[0] = _vector(shared, staged(at - row) + own, 1)[0]
