"""The choice of how threads, blocks and clusters divide the rows."""

from typing import NamedTuple

from cute_py import hardware

RESIDENT_THREADS = hardware.SM_REGISTERS // 128
"""How many an SM holds if each has 128 registers, which 8 vectors as float32 need."""
_MIN_BLOCK_SIZE = 128
_MAX_INTERLEAVED_THREADS = 16
_ITERATIONS = 8
_REDUCTION_SHARED_BYTES = 4096


class RowAccess(NamedTuple):
    """How the arrays' strides and alignment let a row be accessed."""

    vector: int = 1
    """The elements in one access."""
    is_peeled: bool = False
    """Whether a row may start or end inside a vector, so that a head and a tail are peeled off."""
    is_interleaved: bool = False
    """Whether neighbours in memory belong to different rows."""


class RowTiling(NamedTuple):
    """`threads` threads in each of `cluster` blocks share a row."""

    threads: int
    vectors: int
    """How many a thread holds at once."""
    rows_per_block: int = 1
    cluster: int = 1
    iterations: int = 1
    """Above 1, a block is persistent: it prefetches its next rows, and caches the weights."""
    is_two_pass: bool = False
    """Whether a row is too long for the registers, and so is read twice."""
    access: RowAccess = RowAccess()

    @property
    def threads_per_row(self) -> int:
        return self.threads * self.cluster

    @property
    def block_size(self) -> int:
        return self.threads * self.rows_per_block

    @property
    def columns(self) -> int:
        """How many of a row's elements its threads hold at once."""
        return self.threads_per_row * self.vectors * self.access.vector


class RowWorkload(NamedTuple):
    """All that the tiling depends on."""

    length: int
    access: RowAccess
    inputs: int
    element_bytes: int
    weight_bytes: int
    """Of the weight and the bias together, for one column."""
    target: hardware.Target
    can_prefetch: bool


def choose_tiling(work: RowWorkload) -> RowTiling:
    """Return the tiling, which is the same for all lengths up to the next power of two."""
    access = work.access
    row_vectors = max((1 << (work.length - 1).bit_length()) // access.vector, 1)
    max_vectors = (8 if access.vector > 1 else 16) // work.inputs
    vectors = min(row_vectors, max_vectors, 32 // (access.vector * work.inputs))
    threads = row_vectors // vectors
    if access.is_interleaved:
        rows = max(_MIN_BLOCK_SIZE // threads, hardware.WARP_SIZE)
        fitting = min(threads, _MAX_INTERLEAVED_THREADS)
        return RowTiling(fitting, vectors, rows, is_two_pass=threads > fitting)

    # A row's threads cover a cache line. Each peeled element needs a thread too.
    min_threads = 16 if access.is_peeled else hardware.LINE_BYTES // hardware.VECTOR_BYTES
    while threads < min_threads and vectors > 1:
        threads *= 2
        vectors //= 2
    if threads > RESIDENT_THREADS:
        return _for_long_rows(work, row_vectors // max_vectors, max_vectors, vectors)
    tiling = RowTiling(threads, vectors, max(_MIN_BLOCK_SIZE // threads, 1))
    # A peeled head misaligns the weights, which then take scalar loads. Cache them if they have
    # more bytes than the row.
    if access.is_peeled and work.weight_bytes > work.element_bytes:
        return _persistent(tiling, work)
    return tiling


def _for_long_rows(work: RowWorkload, threads: int, vectors: int, chunk_vectors: int) -> RowTiling:
    """Tile a row that needs `threads` threads of `vectors` each, or two passes in chunks."""
    blocks = hardware.MAX_CLUSTER_SIZE if work.target.has("clusters") else 1
    if threads > RESIDENT_THREADS * blocks:
        if blocks == 1:
            return RowTiling(hardware.MAX_BLOCK_THREADS, chunk_vectors // 2, is_two_pass=True)
        return RowTiling(RESIDENT_THREADS, chunk_vectors, cluster=blocks, is_two_pass=True)
    # Few long rows fit in an SM, so only prefetching keeps its memory busy while they are reduced.
    one_block = _persistent(RowTiling(threads, vectors), work)
    if threads <= RESIDENT_THREADS and one_block.iterations > 1:
        return one_block
    # The largest cluster has the smallest blocks, which hide each other's latency best.
    return _persistent(RowTiling(threads // blocks, vectors, cluster=blocks), work)


def _persistent(tiling: RowTiling, work: RowWorkload) -> RowTiling:
    """Make blocks persistent, if their rows can be prefetched and fit in shared memory."""
    columns = tiling.block_size * tiling.vectors * work.access.vector
    column_bytes = work.inputs * work.element_bytes + work.weight_bytes
    fits = columns * column_bytes + _REDUCTION_SHARED_BYTES <= work.target.max_shared_bytes
    return tiling._replace(iterations=_ITERATIONS) if work.can_prefetch and fits else tiling
