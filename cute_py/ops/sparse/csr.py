"""The CSR product: a group of threads gathers the rows of B for one segment of a row of A."""

from __future__ import annotations

from typing import NamedTuple

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.ops.modes import UNIT, modes_of, with_modes
from cute_py.ops.sparse.segments import PACK, Segments
from cute_py.pipeline import padded_copy


class ThreadGroup(NamedTuple):
    """The threads that share a segment."""

    width: int
    """The columns of B that each has."""
    across: int
    """How many lie side by side, over one slab of B."""
    ways: int = 1
    """How many take the segment's packs in turn."""
    block: int = 128

    @property
    def slab(self) -> int:
        """The columns of B that they cover."""
        return self.width * self.across

    @property
    def per_block(self) -> int:
        """How many groups a block has."""
        return self.block // (self.across * self.ways)


def choose_group(columns: int, dtype: cute.DType, packs: int, segments: int) -> ThreadGroup:
    """Return a group as wide as B, up to a warp. For a narrow B it also spreads along the row."""
    width = min(dtype.count_in(VECTOR_BYTES), _power_above(columns))
    across = min(_power_above(cute.ceil_div(columns, width)), WARP_SIZE)
    ways = min(WARP_SIZE // across, _power_above(packs // (2 * segments))) if across < 8 else 1
    return ThreadGroup(width, across, ways)


def _power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@cute.jit
def multiply(
    a: Segments[cute.Tensor],
    partial_rows: cute.Int,
    b: cute.Tensor,
    c: cute.Tensor,
    group: ThreadGroup | None = None,
) -> None:
    """Set `c` (M, N) to the product with `b` (K, N). `a` has `partial_rows` partial sums."""
    columns = c.shape[1]
    segments = a.table.shape[0]
    # Gathered from rows that are not contiguous, each element would cost a whole sector.
    if columns > 1 and b.layout.stride[1] != 1 and b.shape[0] > 0:
        b = padded_copy(with_modes(b, *modes_of(b), UNIT))[..., 0]
    group = group or cute.static(choose_group, columns, b.dtype, a.values.shape[0], segments)
    slabs = cute.ceil_div(columns, group.slab)
    acc_dtype = cute.float64 if b.dtype is cute.float64 else cute.float32
    partials = None
    if partial_rows > 0:
        partials = cute.empty((partial_rows, slabs * group.slab), acc_dtype, like=c)
    blocks = cute.ceil_div(segments, group.per_block)
    csr_kernel.launch(
        a, b, c, partials, group, acc_dtype, blocks, grid=blocks * slabs, block=group.block
    )
    if partials is not None:
        blocks = cute.ceil_div(a.splits.shape[0] * columns, group.block)
        add_segments_kernel.launch(a.splits, partials, c, grid=blocks, block=group.block)


@cute.kernel
def csr_kernel(
    a: Segments[cute.Tensor],
    b: cute.Tensor,
    c: cute.Tensor,
    partials: cute.Tensor | None,
    group: ThreadGroup,
    acc_dtype: cute.DType,
    blocks: cute.Int,
) -> None:
    # Slabs go one after another, so that the part of B in use stays in the L2 cache.
    slab, block = divmod(cute.block_idx().x, cute.assume(blocks, at_least=1))
    way, lane, member = cute.idx2crd(
        cute.thread_idx().x, (group.ways, group.across, group.per_block)
    )
    segment = block * group.per_block + member
    vector = slab * group.across + lane
    is_active = segment < a.table.shape[0] and vector * group.width < c.shape[1]

    def mine(matrix: cute.Tensor, row: cute.Int) -> cute.Tensor:
        return cute.local_tile(matrix[row, None], group.width, vector)

    def fetch(array: cute.Tensor, row: cute.Int, pred: cute.Bool | None = None) -> cute.Tensor:
        rows = cute.make_tensor(array, cute.Layout((array.shape[0], PACK), (PACK, 1)))
        return rows[row, None].load(pred=pred)

    first, end, row, place = fetch(a.table, segment, is_active)
    acc = cute.make_rmem_tensor(group.width, acc_dtype)
    acc.fill(0)
    for pack in cute.range(first + way, end, group.ways, unroll=1):
        columns = fetch(a.columns, pack)
        values = fetch(a.values, pack).to(acc_dtype)
        rows = [mine(b, column).load(pred=column >= 0) for column in columns]
        for value, terms in zip(values, rows, strict=True):
            acc.store(cute.math.fma(value, terms.to(acc_dtype), acc))
    if group.ways > 1:
        acc.store(cute.warp_reduce(acc, width=group.ways))
    if is_active and way == 0:
        if partials is not None and place >= 0:
            cute.copy(acc, mine(partials, place))
        else:
            cute.copy(acc.to(c.dtype), mine(c, row))


@cute.kernel
def add_segments_kernel(splits: cute.Tensor, partials: cute.Tensor, c: cute.Tensor) -> None:
    """Add up each long row's partial sums, always in the same order."""
    index = cute.int64(cute.block_idx().x) * cute.block_dim().x + cute.thread_idx().x
    split, column = divmod(index, cute.assume(c.shape[1], at_least=1))
    if split < splits.shape[0]:
        total = partials.dtype(0)
        for place in cute.range(splits[split, 0], splits[split, 1], unroll=8):
            total += partials[place, column]
        c[splits[split, 2], column] = c.dtype(total)
