"""Softmax and the norms of aligned rows, at tile level.

A block has a tile of whole rows, or a cluster has one in parts. While it reduces and writes, it has
no loads in flight, so it also brings a later block's tile into the L2 cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import cute_py as cute
from cute_py import tile
from cute_py.hardware import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from cute_py.ops.normalization import reductions
from cute_py.ops.normalization.heuristic import BlockTiling
from cute_py.ops.normalization.problem import RowProblem
from cute_py.tile import Tile

Terms = Callable[[Tile], list[Tile]]

_PREFETCH_SHARE = 10
"""This part of the L2 cache covers the memory's latency. Twice that is evicted before its use."""
_MAX_WEIGHT_BYTES = 256  # that a thread keeps in registers
_MAX_MEAN_RATIOS = {16: 64, 32: 8}
"""By the type's bits, how many times the variance a squared mean may be and cost no digits."""


def launch_tiles(problem: RowProblem, tiling: BlockTiling) -> None:
    """Launch the tile kernel of a forward pass."""
    length, rows = (cute.size(problem.out, mode) for mode in (0, 1))
    ahead = cute.target_of(problem.out).l2_bytes // _PREFETCH_SHARE // problem.out.dtype.bytes_of(1)
    group = tiling.rows * _row_step(tiling)
    kernel = softmax_kernel if problem.op is reductions.Softmax else norm_kernel
    kernel.launch(
        problem,
        tiling,
        cute.assume(cute.ceil_div(ahead, length * tiling.rows), at_least=0),
        grid=cute.round_up(rows, group) // tiling.rows * tiling.cluster,
        block=tiling.threads,
        cluster=tiling.cluster if tiling.cluster > 1 else None,
        stages=1,
        overlap=True,
    )


def _row_step(tiling: BlockTiling) -> int:
    """Return how far apart a block's rows are: in a cluster, so that they start alike in a line."""
    return LINE_BYTES // VECTOR_BYTES if tiling.cluster > 1 and tiling.rows > 1 else 1


class _Block:
    """A block's tile, whose loading starts at once, and the place of that tile in the arrays."""

    def __init__(
        self, problem: RowProblem, tiling: BlockTiling, ahead: cute.Int, fill: float
    ) -> None:
        self.tiling = tiling
        self.width = tiling.columns // tiling.chunks
        self._x, self._out = (cute.select(x, (1, 0)) for x in (problem.inputs[0], problem.out))
        self._length = cute.size(self._x, 1)
        self._fill = fill

        group, part = divmod(cute.block_idx().x, tiling.cluster)
        step = _row_step(tiling)
        first_row = group // step * step * tiling.rows + group % step
        self._rows = first_row + step * tile.arange(tiling.rows)[:, None]
        self._first = part * tiling.columns
        if tiling.cluster > 1:  # Start early if there is room, so that warps share no cache line.
            line = self._x.dtype.count_in(LINE_BYTES)
            skew = first_row % line * (self._out.layout.stride[0] % line) % line
            room = tiling.columns * tiling.cluster - self._length
            skew = cute.math.where(skew <= room, skew, skew % self._x.dtype.count_in(SECTOR_BYTES))
            self._first -= cute.math.minimum(skew, room)

        place = self._rows, self.columns(0, tiling.columns)
        if tiling.chunks == 1:
            self._values = tile.gather(self._x, place, fill=fill)
        else:  # an asynchronous copy only fills with zeros
            self._values = tile.gather(self._x, place, fill=None if fill else 0).to_shared()
        if step == 1:
            tile.prefetch(self._x, (tiling.rows, tiling.columns), (group + ahead, part))
        else:
            for row in range(0, tiling.rows * step, step):
                later = first_row + row + ahead * tiling.rows
                tile.prefetch(self._x, tiling.columns, (later, part))

    def columns(self, index: cute.Int, width: int) -> Tile:
        """Return the indices of the block's `index`th `width` columns."""
        return self._first + index * width + tile.arange(width)

    def chunk(self, index: int) -> Tile:
        """Return a chunk of the tile in float32."""
        values: Tile = self._values[:, index * self.width : (index + 1) * self.width]
        return values.to(cute.float32)

    def by_vector(self) -> Iterator[Tile]:
        """Yield each chunk as (row, thread, element), to reduce it within the threads first."""
        for index in range(self.tiling.chunks):
            values = self.chunk(index).filled(self._fill)
            yield values.reshape(self.tiling.rows, self.tiling.threads, -1)

    def means(self, terms: Terms) -> list[Tile]:
        """Return the means of the `terms` of whole rows. Those of a zero must be zeros."""
        if self.tiling.chunks == 1:
            return self._row_means(terms(self.chunk(0)))
        sums = ([x.sum(2) for x in terms(values)] for values in self.by_vector())
        return self._row_means([sum(rest, first) for first, *rest in zip(*sums, strict=True)])

    @cute.jit
    def reread_means(
        self, terms: Terms, dtype: cute.DType, vector: int, mask: Tile | None = None
    ) -> list[Tile]:
        """Like `means`, for any terms, in a loop whose threads read one `vector` at a time."""
        width = self.step_width(vector)
        sums = tuple(map(tile.zeros_like, terms(tile.zeros((self.tiling.rows, width), dtype))))
        for step in cute.range(self.tiling.columns // width, unroll=1):
            own = terms(self.reread(step, width, mask).to(dtype))
            sums = tuple(total + x.filled(0.0) for total, x in zip(sums, own, strict=True))
        return self._row_means(sums, approx=False)  # so that equal elements are their mean

    def step_width(self, vector: int) -> int:
        """Return the columns of a step in which each thread takes at most a `vector`."""
        return math.gcd(self.tiling.threads // self.tiling.rows * vector, self.tiling.columns)

    def reread(self, step: cute.Int, width: int, mask: Tile | None = None) -> Tile:
        """Return the block's `step`th `width` columns, from global memory."""
        return tile.gather(self._x, (self._rows, self.columns(step, width)), mask=mask)

    def _row_means(self, parts: Sequence[Tile], approx: bool = True) -> list[Tile]:
        stacks = tile.all_gather(*(x.sum(1, keepdims=True) for x in parts))
        sums = [x.sum(0) for x in (stacks if len(parts) > 1 else [stacks])]
        return [cute.math.divide(x, self._length, approx=approx) for x in sums]

    def store(self, values: Tile, index: cute.Int, mask: Tile | None = None) -> None:
        """Write the block's `index`th tile of that shape."""
        place = self._rows, self.columns(index, values.shape[1])
        tile.scatter(self._out, place, values, mask=mask)


@tile.kernel
def softmax_kernel(problem: RowProblem, tiling: BlockTiling, ahead: cute.Int) -> None:
    """Take the softmax of each row. Threads and blocks merge as in online softmax."""

    def exp(x: Tile) -> Tile:
        return cute.math.exp(x, approx=problem.out.dtype.bits < 32)

    block = _Block(problem, tiling, ahead, fill=-cute.math.inf)
    if tiling.chunks == 1:
        # With a maximum of -inf, differences would be NaN.
        row_max = cute.math.maximum(block.chunk(0).max(1, keepdims=True), -cute.float32.max)
        powers = exp(block.chunk(0) - row_max)
        row_sum = powers.sum(1, keepdims=True)
    else:
        maxima = tile.full((tiling.rows, tiling.threads), -cute.float32.max)
        sums = tile.zeros_like(maxima)
        for values in block.by_vector():
            higher = cute.math.maximum(maxima, values.max(2))
            sums = cute.math.fma(sums, exp(maxima - higher), exp(values - higher[..., None]).sum(2))
            maxima = higher
        row_max = maxima.max(1, keepdims=True)
        row_sum = (sums * exp(maxima - row_max)).sum(1, keepdims=True)
    if tiling.cluster == 1:
        scale = cute.math.reciprocal(row_sum, approx=True)
    else:
        maxima, sums = tile.all_gather(row_max, row_sum)
        top = maxima.max(0)
        scale = cute.math.divide(exp(row_max - top), (sums * exp(maxima - top)).sum(0), approx=True)
    for index in range(tiling.chunks):
        if tiling.chunks > 1:
            powers = exp(block.chunk(index) - row_max)
        block.store(powers * scale, index)


@tile.kernel
def norm_kernel(problem: RowProblem, tiling: BlockTiling, ahead: cute.Int) -> None:
    """Take the layer norm or the RMS norm of each row, from one reduction of its moments."""
    block = _Block(problem, tiling, ahead, fill=0)
    norm = _Norm(problem, block)
    # Beside a tile in shared memory, the registers are free for weights that load meanwhile.
    column_bytes = sum(x.dtype.bytes_of(1) for x in problem.weights if x is not None)
    lead = _MAX_WEIGHT_BYTES // max(column_bytes * block.width // tiling.threads, 1)
    lead = 0 if tiling.chunks == 1 else min(lead, tiling.chunks)
    weights = [norm.load_weights(index, block.width) for index in range(lead)]

    mean, variance = norm.moments(block.means(norm.terms))
    is_accurate = norm.is_accurate(mean, variance)
    rstd = cute.math.rsqrt(variance + problem.eps)
    for index in range(tiling.chunks):
        if len(weights) < tiling.chunks:
            weights.append(norm.load_weights(len(weights), block.width))
        values = block.chunk(index)
        values = cute.math.fma(values, rstd, -mean * rstd) if norm.is_centred else values * rstd
        block.store(_affine(values, *weights[index]), index, is_accurate)

    # Rare rows are done again: about their mean if that is large, and then maybe in float64.
    if (norm.is_centred or problem.may_leave_range) and not is_accurate.all():
        if norm.is_centred:
            is_accurate |= norm.recompute(~is_accurate, mean, problem.tiling.access.vector)
        if problem.may_leave_range and not is_accurate.all():
            shift = tile.zeros(mean.shape, cute.float64)
            if norm.is_centred:
                (shift,) = block.reread_means(lambda x: [x], cute.float64, 1, ~is_accurate)
            norm.recompute(~is_accurate, shift, 1)


class _Norm:
    """The arithmetic of a norm, on a block's rows."""

    def __init__(self, problem: RowProblem, block: _Block) -> None:
        self._problem = problem
        self._block = block
        self.is_centred = problem.op is reductions.LayerNorm

    def load_weights(self, index: cute.Int, width: int) -> list[Tile | None]:
        columns = self._block.columns(index, width)
        return [x if x is None else tile.gather(x, columns, fill=0) for x in self._problem.weights]

    def terms(self, values: Tile) -> list[Tile]:
        return [values * values, values] if self.is_centred else [values * values]

    def moments(self, means: list[Tile]) -> tuple[Tile, Tile]:
        """Return the mean and the variance, from the means of the `terms`."""
        if not self.is_centred:
            return tile.zeros_like(means[0]), means[0]
        squares, mean = means
        return mean, cute.math.maximum(cute.math.fma(-mean, mean, squares), 0)

    def is_accurate(self, mean: Tile, variance: Tile, is_shifted: bool = False) -> Tile:
        """Return for each row whether float32 has sufficed, or nothing better is to come."""
        problem = self._problem
        result = tile.full(mean.shape, True)
        if problem.may_leave_range:
            result &= reductions.is_in_range(variance + problem.eps)
        if self.is_centred and (problem.may_leave_range or not is_shifted):
            spread = variance + problem.eps if is_shifted else variance
            bits = min(max(problem.out.dtype.bits, 16), 32)
            result &= mean * mean <= _MAX_MEAN_RATIOS[bits] * spread
        return result

    @cute.jit
    def recompute(self, is_wanted: Tile, shift: Tile, vector: int) -> Tile:
        """Write some rows from `x - shift`, in that one's type. Return which have been written.

        A kernel has the registers of its greediest path, so this takes a `vector` at a time.
        """
        block, dtype = self._block, shift.dtype
        means = block.reread_means(lambda x: self.terms(x - shift), dtype, vector, is_wanted)
        mean, variance = self.moments(means)
        if dtype is cute.float32:
            is_wanted &= self.is_accurate(mean, variance, is_shifted=True)
        rstd = cute.math.rsqrt(variance + self._problem.eps)
        width = block.step_width(vector)
        for step in cute.range(block.tiling.columns // width, unroll=1):
            values = (block.reread(step, width, is_wanted).to(dtype) - shift - mean) * rstd
            block.store(_affine(values, *self.load_weights(step, width)), step)
        return is_wanted


def _affine(values: Tile, weight: Tile | None, bias: Tile | None) -> Tile:
    weight, bias = (None if x is None else x.to(values.dtype) for x in (weight, bias))
    if bias is None:
        return values if weight is None else values * weight
    return values + bias if weight is None else cute.math.fma(values, weight, bias)
