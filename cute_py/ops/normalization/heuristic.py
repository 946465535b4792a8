"""The choice of how threads, blocks and clusters divide the rows."""

from typing import NamedTuple

from cute_py import hardware

RESIDENT_THREADS = hardware.SM_REGISTERS // 128
"""How many an SM holds if each has 128 registers, which 8 vectors as float32 need."""
_MIN_BLOCK_SIZE = 128
_MAX_INTERLEAVED_THREADS = 16
_ITERATIONS = 8
_REDUCTION_SHARED_BYTES = 4096
_MAX_REGISTER_COLUMNS = 8192
_MIN_FITTED_LENGTH = 512
_USUAL_CHUNKS = 8
_MAX_NARROW_CHUNKS = 13
_MAX_CHUNKS = 16
_MIN_PAIRED_THREADS = 640  # that an SM still has the shared memory for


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


class BlockTiling(NamedTuple):
    """A tile kernel's block has `rows` × `columns`, and a `cluster` of them has whole rows."""

    rows: int
    columns: int
    threads: int
    cluster: int = 1
    chunks: int = 1
    """Above 1, the tile waits in shared memory, and registers take a chunk of it at a time."""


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
    """Return a thread-level tiling: one for all lengths up to the next power of two."""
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


def choose_block_tiling(work: RowWorkload, is_norm: bool) -> BlockTiling | None:
    """Return a tile kernel's tiling of aligned rows, or None if they are too long for one.

    Padding takes the place of rows in flight, so each power of two has several tilings.
    """
    has_clusters = work.target.has("clusters")
    has_heavy_weights = work.weight_bytes > work.element_bytes
    if work.length <= _MAX_REGISTER_COLUMNS * (1 if has_clusters else 2):
        return _for_short_rows(work, (5, 6) if has_heavy_weights else (6,))
    step = _MIN_BLOCK_SIZE * work.access.vector
    steps = -(-work.length // step)
    blocks = 1 << (-(-steps // _USUAL_CHUNKS) - 1).bit_length()
    cluster = min(blocks, hardware.MAX_CLUSTER_SIZE)
    # Small blocks hide each other's latency best, so they take more chunks before more threads.
    widening = 1 if steps <= cluster * _MAX_NARROW_CHUNKS else 2
    chunks = -(-steps // (cluster * widening))
    if not has_clusters or chunks > _MAX_CHUNKS:
        return None
    tiling = BlockTiling(1, step * widening * chunks, _MIN_BLOCK_SIZE * widening, cluster, chunks)
    if not is_norm and tiling.columns <= _MAX_REGISTER_COLUMNS:
        return tiling._replace(chunks=1)
    # Such weights would saturate the L2 cache, unless two rows share them.
    pair_bytes = 2 * tiling.columns * work.element_bytes + _REDUCTION_SHARED_BYTES
    fits = work.target.max_shared_bytes // pair_bytes * tiling.threads >= _MIN_PAIRED_THREADS
    return tiling._replace(rows=2) if has_heavy_weights and fits else tiling


def _for_short_rows(work: RowWorkload, eighths: tuple[int, ...]) -> BlockTiling:
    """Fit rows in a block's registers, in a power of two or in one of these `eighths` of it."""
    tiling = choose_tiling(work)._replace(access=work.access)
    fitting = (x for x in eighths if _MIN_FITTED_LENGTH < work.length <= tiling.columns * x // 8)
    share = next(fitting, 8)
    threads = tiling.threads // 2 if tiling.vectors * share % 8 else tiling.threads
    rows = max(_MIN_BLOCK_SIZE // threads, 1)
    return BlockTiling(rows, tiling.columns * share // 8, rows * threads)
