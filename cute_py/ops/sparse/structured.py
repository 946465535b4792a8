"""Matrices with 2:4 structured sparsity: how they are stored, and their product on tensor cores.

The values and the positions are in the order in which the kernels want them in shared memory. Both
arrays are (k-tile, line, LINE), where a k-tile is `K_TILE` columns of the matrix. So a stage is one
run of each, and a thread's positions for two instructions are one word.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import cute_py as cute
from cute_py import pipeline
from cute_py.hardware import VECTOR_BYTES, WARPGROUP_SIZE
from cute_py.ops import checks
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.ops.modes import UNIT, modes_of, with_modes
from cute_py.ops.pointwise import apply
from cute_py.pipeline import CpAsyncLoader, CpAsyncStages, TmaLoader

K_TILE = 64
LINE = 256  # the elements that TMA copies as one row
VALUE_ROWS = 8  # of the matrix, in a line of kept values
POSITION_ROWS = 64  # in a line of positions, which are the sparse MMA's metadata
FIRST_TWO = 0x4444
"""Positions are stored XOR this, so that the zeros which fill an overhanging tile are valid."""
_NO_FAULT = 2**63 - 1
_GROUP = 4  # the columns that keep two elements
_SPAN = 16  # the columns that have one uint16 of positions
_THREADS = 256
_AMPERE_TILE = (128, 128)
_AMPERE_WARPS = (2, 4)
_AMPERE_STAGES = 3

Lines = tuple[cute.Tensor, ...]
"""The values and the positions."""

# A sparse product reads B twice as fast as a dense one, hence the tall tiles and the multicast.
CONFIGS = (
    HopperConfig(256, 192, cluster=2, band=8, stages=8),
    HopperConfig(256, 128, cluster=2, band=8, stages=8),
    HopperConfig(128, 128, stages=8),
    HopperConfig(64, 64, warpgroups=(1, 1), stages=8),
)


def _value_layout(rows: int, k_tiles: int) -> cute.Layout:
    """Return (row, kept column, k-tile), in the blocks of 8 × 8 that tensor cores read."""
    return cute.Layout(((8, rows // 8), (8, 4), k_tiles), ((8, LINE), (1, 64), rows * K_TILE // 2))


def _position_layout(rows: int, k_tiles: int) -> cute.Layout:
    """Return (row, span of 16 columns, k-tile), in the order of the lanes that need them."""
    return cute.Layout(((8, 2, rows // 16), 4, k_tiles), ((8, 1, 64), 2, rows * K_TILE // _SPAN))


def _as_matrices(values: cute.Tensor, positions: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    """Return the stages (LINE, line, stage) of both arrays as (row, K, stage)."""
    _, lines, stages = values.shape
    sA = cute.make_tensor(values, _value_layout(lines * VALUE_ROWS, stages))
    return sA, cute.make_tensor(positions, _position_layout(lines * VALUE_ROWS, stages))


def compress(x: Any) -> tuple[object, object]:
    """Return the values and the positions of an array, which must be 2:4."""
    values, positions, fault = _compress(x)
    number = int(cute.to_host(fault).numpy()[0])
    if number != _NO_FAULT:
        _, columns = cute.from_dlpack(x).shape
        row, column = divmod(number, columns)
        raise cute.LaunchError(
            f"the matrix is not 2:4: row {row} has more than two nonzeros in columns {column} to "
            f"{min(column + _GROUP, columns) - 1}",
            'Prune it first, or use format="CSR".',
        )
    return values, positions


@cute.jit
def _compress(x: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor, cute.Tensor]:
    """Return the values, the positions, and the first group that is too full, or `_NO_FAULT`."""
    strips, k_tiles = cute.ceil_div(x.shape, (POSITION_ROWS, K_TILE))
    k_tiles = k_tiles if k_tiles > 0 else 1
    values = cute.empty((k_tiles, strips * (POSITION_ROWS // VALUE_ROWS), LINE), like=x)
    positions = cute.empty((k_tiles, strips, LINE), cute.uint16, like=x)
    fault = cute.empty(1, cute.int64, like=x)
    apply(lambda: _NO_FAULT, [], fault)
    if strips > 0:
        compress_kernel.launch(x, values, positions, fault, grid=strips * k_tiles, block=_THREADS)
    return values, positions, fault


@cute.kernel
def compress_kernel(
    x: cute.Tensor, values: cute.Tensor, positions: cute.Tensor, fault: cute.Tensor
) -> None:
    """A block takes one k-tile of 64 rows, and a thread 16 columns of a row."""
    strip, k_tile = divmod(cute.block_idx().x, cute.assume(values.shape[0], at_least=1))
    row, span = divmod(cute.thread_idx().x, K_TILE // _SPAN)
    whole_row = strip * POSITION_ROWS + row
    first = k_tile * K_TILE + span * _SPAN
    given = cute.make_rmem_tensor(_SPAN, x.dtype)
    given.fill(0)
    if whole_row < x.shape[0] and first < x.shape[1]:
        given.store(cute.local_tile(x[whole_row, None], _SPAN, first // _SPAN).load())
    kept = cute.make_rmem_tensor(_SPAN // 2, x.dtype)
    bits = cute.int32(0)
    for group in range(_SPAN // _GROUP):
        a, b, c, d = (given[_GROUP * group + i] for i in range(_GROUP))
        if sum(cute.int32(value != 0) for value in (a, b, c, d)) > 2:
            number = cute.int64(whole_row) * x.shape[1] + first + _GROUP * group
            cute.atomic(fault, 0).min(number)
        high = 3 if d != 0 else 2 if c != 0 else 1
        low = 2 if c != 0 and d != 0 else 1 if b != 0 and high > 1 else 0
        kept[2 * group] = c if low == 2 else b if low == 1 else a
        kept[2 * group + 1] = d if high == 3 else c if high == 2 else b
        bits |= (low | high << 2) << 4 * group
    line = values[k_tile, whole_row // VALUE_ROWS, None]
    cute.copy(kept, cute.local_tile(line, 8, _value_layout(8, 1)(row % 8, 8 * span, 0) // 8))
    place = _position_layout(POSITION_ROWS, 1)(row, span, 0)
    positions[k_tile, strip, place] = cute.uint16(bits ^ FIRST_TWO)


def expand(values: np.ndarray, positions: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the dense matrix of NumPy arrays of values and positions."""
    k_tiles, strips, _ = positions.shape
    rows = strips * POSITION_ROWS
    kept = values.reshape(k_tiles, rows // 8, 4, 8, 8).transpose(1, 3, 0, 2, 4)
    words = positions.reshape(k_tiles, rows // 16, 8, 4, 2).transpose(1, 4, 2, 0, 3) ^ FIRST_TWO
    places = words[..., None] >> np.arange(0, 16, 2, dtype=np.uint16) & 3
    groups = rows * k_tiles * K_TILE // _GROUP
    dense = np.zeros((groups, _GROUP), values.dtype)
    np.put_along_axis(dense, places.reshape(groups, 2), kept.reshape(groups, 2), axis=1)
    return dense.reshape(rows, k_tiles * K_TILE)[: shape[0], : shape[1]]


def multiply(a: Lines, b: cute.Tensor, c: cute.Tensor, config: HopperConfig | None = None) -> None:
    """Set `c` (M, N) to the product with `b` (K, N). `config` overrides Hopper's heuristic."""
    checks.check_cp_async("a 2:4 product", b)
    if cute.size(c) == 0:
        return
    a = tuple(cute.select(x, (2, 1, 0)) for x in a)  # (LINE, line, k-tile)
    b = pipeline.vector_ready(with_modes(b, *modes_of(b)[::-1], UNIT))
    if cute.target_of(c).has("wgmma"):
        return _launch_hopper(a, b, with_modes(c, *modes_of(c), UNIT), config)
    blocks = cute.size(cute.ceil_div(c.shape, _AMPERE_TILE))
    ampere_sparse_kernel.launch(a, b[..., 0], c, grid=blocks, block=_THREADS, overlap=True)


@cute.kernel
def ampere_sparse_kernel(a: Lines, b: cute.Tensor, c: cute.Tensor) -> None:
    """For sm_80 and later GPUs: `cp.async` stages, and `mma.sp`."""
    values, positions = a
    thread = cute.thread_idx().x
    rows, columns = _AMPERE_TILE
    k_tiles = values.shape[2]
    if isinstance(b.shape[1], int):  # Then a k-tile past its end must not even be traced.
        k_tiles = cute.ceil_div(b.shape[1], K_TILE)
    n, m = divmod(cute.block_idx().x, cute.assume(cute.ceil_div(c.shape[0], rows), at_least=1))
    lines_a, lines_e = (cute.Layout((LINE, rows // x)) for x in (VALUE_ROWS, POSITION_ROWS))
    is_k_major = isinstance(b.layout.stride[1], int) and b.layout.stride[1] == 1
    tile_b = (columns, K_TILE)
    loaders = (
        CpAsyncLoader(values, lines_a, (0, m, None), _g2s(values.dtype, lines_a.shape, False)),
        CpAsyncLoader(positions, lines_e, (0, m, None), _g2s(cute.uint16, lines_e.shape, False)),
        CpAsyncLoader(b, tile_b, (n, None), _g2s(b.dtype, tile_b, is_k_major)),
    )
    stages = CpAsyncStages(loaders, _AMPERE_STAGES, k_tiles)
    *lines, sB = stages.buffers
    sA, sE = _as_matrices(*lines)

    mma = cute.make_tiled_mma(cute.atoms.sparse_mma_sync(b.dtype), _AMPERE_WARPS)
    mine = mma.get_slice(thread)
    s2r_a = cute.make_tiled_copy_A(cute.atoms.ldmatrix(b.dtype), mma)
    s2r_b = cute.make_tiled_copy_B(cute.atoms.ldmatrix(b.dtype, transpose=not is_k_major), mma)
    rA = cute.make_fragment_like(mine.partition_A(sA[..., 0]))  # (MMA, MMA_M, MMA_K)
    rB = cute.make_fragment_like(mine.partition_B(sB[..., 0]))  # (MMA, MMA_N, MMA_K)
    acc = cute.make_rmem_tensor(mma.partition_shape_C(_AMPERE_TILE), cute.float32)
    acc.fill(0)
    for stage in stages:
        for s2r, shared, fragment in ((s2r_a, sA, rA), (s2r_b, sB, rB)):
            source = s2r.get_slice(thread).partition_S(shared[..., stage])
            cute.copy(s2r, source, s2r.retile(fragment))
        e = mine.partition_E(sE[..., stage]).load() ^ FIRST_TWO
        cute.gemm(mma, acc, rA, rB, acc, metadata=e)
    cute.copy(acc.to(c.dtype), mine.partition_C(cute.local_tile(c, _AMPERE_TILE, (m, n))))


def _g2s(dtype: cute.DType, tile: tuple[int, int], is_row_major: bool) -> cute.TiledCopy:
    """Return the copy in which threads cover whole lines, with the widest vectors that go round."""
    major, order = (cute.RowMajor, 1) if is_row_major else (cute.ColMajor, -1)
    width = min(cute.size(tile) // _THREADS, dtype.count_in(VECTOR_BYTES))
    across = tile[::order][1] // width
    threads = cute.Layout((_THREADS // across, across)[::order], major)
    atom = cute.atoms.async_copy(dtype, width * dtype.bits)
    return cute.make_tiled_copy(atom, threads, (1, width)[::order])


def _choose(m: int, n: int, sm_count: int) -> HopperConfig:
    """Return the configuration whose waves take the least time, if that follows the loads."""

    def cost(config: HopperConfig) -> float:
        cluster = cute.size(config.cluster)
        tiles = cute.size(cute.ceil_div((m, n), (config.m * cluster, config.n)))
        waves: int = cute.ceil_div(tiles, max(sm_count // cluster, 1))
        loaded = config.m * 9 / 16 + config.n / cluster  # A: half its values, and metadata
        return waves * (config.m * config.n / 128 + loaded)

    return min(CONFIGS, key=cost)


def _launch_hopper(a: Lines, b: cute.Tensor, c: cute.Tensor, config: HopperConfig | None) -> None:
    values, positions = a
    target = cute.target_of(c)
    k_tiles = cute.assume(values.shape[2], at_least=1)
    config = config or cute.static(_choose, *c.shape[:2], target.sm_count)
    mma = cute.make_tiled_mma(cute.atoms.sparse_warpgroup_mma(b.dtype, config.part[1]))
    store = pipeline.best_store(c, mma, config)
    loaders = (
        TmaLoader.of(values, cute.Layout((LINE, config.m // VALUE_ROWS))),
        TmaLoader.of(positions, cute.Layout((LINE, config.m // POSITION_ROWS))),
        TmaLoader.of(b, (config.n, K_TILE), multicast=config.cluster),
    )
    room = target.max_shared_bytes - store.shared_bytes
    config = config.fitted(sum(x.tile_bytes for x in loaders), room)
    counts = cute.ceil_div(c.shape[:2], (config.m, config.n))
    tiles = cute.TileScheduler(counts, config.cluster, config.band)
    hopper_sparse_kernel.launch(
        loaders, mma, store, tiles, config, k_tiles, grid=tiles.grid, **config.launch_options
    )


@cute.kernel
def hopper_sparse_kernel(
    loaders: tuple[TmaLoader, ...],
    mma: cute.TiledMMA,
    store: pipeline.TmaStore | pipeline.DirectStore,
    tiles: cute.TileScheduler,
    config: HopperConfig,
    k_tiles: cute.Int,
) -> None:
    """The GEMM's pipeline with a third operand, and `wgmma.sp`."""
    assert config.stages is not None
    stages = pipeline.TmaStages(loaders, config.stages, config.consumers)

    def producer() -> None:
        for m, n in tiles:
            for k in cute.range(k_tiles):
                stages.load((0, m, k), (0, m, k), (n, k, 0))

    def consumer(index: cute.Int) -> None:
        index = cute.assume(index, at_least=0)
        warpgroup = cute.idx2crd(index, config.warpgroups)
        acc = cute.make_rmem_tensor(mma.partition_shape_C(config.part), cute.float32)
        writer = store.start(index)
        *lines, sB = stages.buffers
        sA, sE, sB = (
            cute.local_tile(x, (config.part[mode], cute.size(x, 1)), (warpgroup[mode], 0))
            for x, mode in zip((*_as_matrices(*lines), sB), (0, 0, 1), strict=True)
        )
        mine = mma.get_slice(cute.thread_idx().x % WARPGROUP_SIZE)
        tA = mine.partition_A(sA)  # (MMA, MMA_M, MMA_K, stage)
        tE = mine.partition_E(sE)
        tB = mine.partition_B(sB)

        def issue(e: cute.Tensor, stage: cute.Int, accumulate: bool) -> None:
            e.store(tE[..., stage].load() ^ FIRST_TWO)
            a, b = (x[..., stage] for x in (tA, tB))
            cute.gemm(mma, acc, a, b, acc, accumulate=accumulate, metadata=e)

        for m, n in tiles:
            # A running wgmma owns its metadata, so two sets of registers take turns.
            even = functools.partial(issue, cute.make_fragment_like(tE[..., 0]))
            odd = functools.partial(issue, cute.make_fragment_like(tE[..., 0]))
            pipeline.wgmma_mainloop(stages.pipeline, k_tiles, even, alternate=odd)
            writer.write(acc.to(store.dtype), config.place((m, n, 0), warpgroup))
        writer.finish()

    pipeline.warp_specialize(producer, consumer, config.registers)
