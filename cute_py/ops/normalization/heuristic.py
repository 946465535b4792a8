"""How the threads share the rows."""

from __future__ import annotations

from typing import NamedTuple

from cute_py.hardware import WARP_SIZE

SHORTEST_WITH_EDGES = 65
_MOST_BLOCKS = 8  # of a cluster
BUSY_THREADS = 512
"""How many an SM holds if each has 128 registers, which 8 vectors as float32 need."""
_TURNS = 8
_RESERVED_BYTES = 4096  # of shared memory, for the reductions


class Access(NamedTuple):
    """What the arrays' strides and alignment allow."""

    vector: int = 1
    """The elements in one access."""
    has_edges: bool = False
    """Whether a row may start or end inside a vector."""
    is_across: bool = False
    """Whether neighbours in memory belong to different rows."""


class Tiling(NamedTuple):
    """`threads` threads of each of `cluster` blocks share a row, and a block has `rows` rows."""

    threads: int
    vectors: int
    """How many a thread holds at once."""
    rows: int = 1
    cluster: int = 1
    turns: int = 1
    """How often a block takes new rows. It then prefetches them, and keeps its weights."""
    streams: bool = False
    """Whether a row is too long to hold, and so is read twice."""


class Case(NamedTuple):
    """All that the choice depends on."""

    length: int
    access: Access
    inputs: int
    element_bytes: int
    weight_bytes: int
    """Of the weight and the bias together, for one column."""
    has_clusters: bool
    shared_bytes: int
    """The most that a block can have."""
    can_take_turns: bool
    """It takes `cp.async`, and that rows a vector's length apart have the same edges."""


def choose(case: Case) -> Tiling:
    """Return the tiling, which is the same for all lengths up to the next power of two."""
    access, length = case.access, 1 << (case.length - 1).bit_length()
    needed = max(length // access.vector, 1)
    most = (8 if access.vector > 1 else 16) // case.inputs
    vectors = min(needed, most // 2 if access.vector == 8 else most)  # at most 32 elements
    threads = needed // vectors
    if access.is_across:
        return Tiling(
            min(threads, 16), vectors, max(128 // threads, WARP_SIZE), streams=threads > 16
        )
    # Eight lanes cover a line of the cache, and each element of the edges needs a lane.
    while threads < (16 if access.has_edges else 8) and vectors > 1:
        threads, vectors = threads * 2, vectors // 2
    if threads <= BUSY_THREADS:
        tiling = Tiling(threads, vectors, max(128 // threads, 1))
        # Beside edges, weights load one by one, which is too slow for more than one a column.
        is_weighed_down = access.has_edges and case.weight_bytes > case.element_bytes
        return _with_turns(tiling, case) if is_weighed_down else tiling

    # Few long rows fit in an SM, so only prefetching keeps its memory busy while they are reduced.
    threads, blocks = needed // most, _MOST_BLOCKS if case.has_clusters else 1
    if threads > BUSY_THREADS * blocks:
        if blocks == 1:
            return Tiling(1024, vectors // 2, streams=True)
        return Tiling(BUSY_THREADS, vectors, cluster=blocks, streams=True)
    if threads <= BUSY_THREADS and (alone := _with_turns(Tiling(threads, most), case)).turns > 1:
        return alone
    # Small blocks overlap each other's waits best.
    return _with_turns(Tiling(threads // blocks, most, cluster=blocks), case)


def _with_turns(tiling: Tiling, case: Case) -> Tiling:
    """Take turns, if the rows allow it and fit in shared memory with their weights."""
    elements = tiling.rows * tiling.threads * tiling.vectors * case.access.vector
    needed = elements * (case.inputs * case.element_bytes + case.weight_bytes) + _RESERVED_BYTES
    is_possible = case.access.vector > 1 and case.can_take_turns and needed <= case.shared_bytes
    return tiling._replace(turns=_TURNS) if is_possible else tiling
