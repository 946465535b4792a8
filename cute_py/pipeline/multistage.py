"""The multistage mainloop: `cp.async` fills the stages, and warps multiply in their registers."""

from __future__ import annotations

from collections.abc import Sequence

import cute_py as cute
from cute_py.hardware import WARP_SIZE
from cute_py.layout import Major
from cute_py.pipeline import checks
from cute_py.pipeline.checks import Accumulators, Matrices
from cute_py.pipeline.loaders import CpAsyncLoader
from cute_py.pipeline.operands import have_one_k
from cute_py.pipeline.stages import CpAsyncStages
from cute_py.pipeline.tiling import WARP_TILE_UNIT, WarpTiling, k_block, needs_promotion

_FMA_LANES = (4, 8)


class MultistageMainloop:
    """A GEMM's mainloop with `mma.sync` or FMA, from sm_80 on. All threads make it in the kernel.

    It is for the `tile` (m, n) of `a` (M, K) times `b` (N, K). With a tuple as `b`, several
    products share the loads of `a`. The stages lie in `memory`, which has at least `reserved`
    bytes, since the epilogue reuses it. `depth` is K in elements, which an `Im2col` needs.

    >>> import numpy as np
    >>> from cute_py.pipeline import StagedStore
    >>> tiling = WarpTiling(32, 32, 16)
    >>> @cute.kernel
    ... def tile_kernel(a, b, store):
    ...     loop = MultistageMainloop(a, b, tiling, (0, 0), store.shared_bytes)
    ...     acc = loop.make_accumulator()
    ...     loop.multiply(acc)
    ...     store.write(acc, loop.mma, loop.memory, (0, 0, 0))
    >>> @cute.jit
    ... def one_tile(a, b, c):
    ...     tile_kernel.launch(a, b, StagedStore.of(c, tiling), grid=1, block=tiling.threads)
    >>> a = np.ones((2, 40), np.float16)
    >>> one_tile(a, a, c := np.zeros((2, 2, 1), np.float16))
    >>> c[..., 0].tolist()
    [[40.0, 40.0], [40.0, 40.0]]
    """

    def __init__(
        self,
        a: Matrices,
        b: Matrices | Sequence[Matrices],
        tiling: WarpTiling,
        tile: tuple[cute.Int, cute.Int],
        reserved: int = 0,
        *,
        depth: cute.Int | None = None,
    ) -> None:
        bs = checks.b_operands(b)
        _check_arguments([a, *bs], tiling)
        checks.check_tuple(tile, "tile", "m", "n")
        depth = _common_depth(a, bs) if depth is None else depth
        self._tiling = tiling
        self._depth = depth
        self.mma = warp_mma(a.dtype, bs[0].dtype, tiling.warps[:2])
        loaders = [CpAsyncLoader(a, (tiling.m, tiling.k), (tile[0], None))]
        loaders += [CpAsyncLoader(x, (tiling.n, tiling.k), (tile[1], None)) for x in bs]
        stage_bytes = sum(x.dtype.bytes_of(cute.size(x.layout)) for x in loaders)
        self.memory = cute.make_smem_tensor(max(tiling.stages * stage_bytes, reserved), cute.uint8)
        k_tiles = cute.ceil_div(depth, tiling.k)
        self._stages = CpAsyncStages(loaders, tiling.stages, k_tiles, self.memory)
        self._operands = [
            _Fragments(buffer, loader.major, self.mma, tiling.warps[2], is_a=loader is loaders[0])
            for loader, buffer in zip(loaders, self._stages.buffers, strict=True)
        ]

    def make_accumulator(self) -> cute.Tensor:
        """Return a thread's registers (MMA, MMA_M, MMA_N) of the tile."""
        shape = self.mma.partition_shape_C((self._tiling.m, self._tiling.n))
        return cute.make_rmem_tensor(shape, self.mma.atom.dtype_c)

    @cute.jit
    def multiply(self, acc: Accumulators) -> None:
        """Set `acc`, one for each B, to the product. Each warp along K gets a partial sum."""
        stages = self._stages
        accumulators = checks.accumulators_of(acc, len(self._operands) - 1)
        for x in accumulators:
            x.fill(0)
        promoted = accumulators if needs_promotion(self.mma.atom.dtype_a) else []
        partials = [cute.make_fragment_like(x) for x in promoted]
        write_stage = cute.Var(stages.count - 1)
        read_stage = cute.Var(0)

        def k_tile(k: cute.Int, is_steady: bool) -> None:
            # Knowing their range takes the swizzle's arithmetic out of the loop.
            write, read = (
                min(cute.assume(x.value, at_least=0), stages.count - 1)
                for x in (write_stage, read_stage)
            )
            following = 0 if read == stages.count - 1 else read + 1
            write_stage.value = read
            read_stage.value = following
            self._k_blocks(k, (write, read, following), partials or accumulators, is_steady)
            for total, partial in zip(promoted, partials, strict=True):
                total.store(total + partial)

        stages.prefetch()
        self._load_fragments(0, 0)
        # Most k-tiles need neither masks nor branches, so the steady state has a loop of its own.
        steady = cute.assume(max(self._depth // self._tiling.k - (stages.count - 1), 0), at_least=0)
        # A mark among the steady state's loads would keep the assembler from spreading them.
        with cute.region("mma"):
            if all(x.is_interior for x in stages.loaders) and steady > 0:
                for k in cute.range(steady):
                    k_tile(k, is_steady=True)
            else:
                steady = 0
            for k in cute.range(cute.assume(steady, at_least=0), stages.k_tiles):
                k_tile(k, is_steady=False)

    @cute.jit
    def _k_blocks(
        self, k: cute.Int, stages: Sequence[cute.Int], into: list[cute.Tensor], is_steady: bool
    ) -> None:
        """Multiply the stage `read`. Each k-block's fragments are loaded during the one before."""
        write, read, following = stages
        a, *bs = self._operands
        count = len(a.blocks)
        ahead = k + self._stages.count - 1

        def load_following() -> None:
            if is_steady or k + 1 < self._stages.k_tiles:
                self._load_fragments(following, 0)

        if not is_steady:
            self._stages.load(ahead, write)
        for block in range(count):
            if block + 1 < count:
                self._load_fragments(read, block + 1)
            if is_steady:
                self._load_unmasked(ahead, write, block, count)
            if block + 1 == count and count > 1:
                load_following()
            accumulate = block > 0 or not needs_promotion(self.mma.atom.dtype_a)
            for acc, b in zip(into, bs, strict=True):
                rA, rB = (x.blocks[block] for x in (a, b))
                cute.gemm(self.mma, acc, rA, rB, acc, accumulate=accumulate)
        if count == 1:  # Its only fragments were in use until now.
            load_following()

    def _load_unmasked(self, k: cute.Int, stage: cute.Int, block: int, count: int) -> None:
        """Spread the loads of a k-tile among the MMAs: A in the first k-block, B in the second."""
        (a, sA), *bs = zip(self._stages.loaders, self._stages.buffers, strict=True)
        if block == 0:
            a.load(k, sA[..., stage], masked=False)
        if block == min(1, count - 1):
            for b, sB in bs:
                b.load(k, sB[..., stage], masked=False)
            cute.cp_async_commit()

    def _load_fragments(self, stage: cute.Int, block: int) -> None:
        if block == 0:
            self._stages.wait()
        for operand in self._operands:
            operand.load(stage, block)


def _check_arguments(operands: Sequence[object], tiling: object) -> None:
    if not isinstance(tiling, WarpTiling):
        raise cute.LayoutError(f"`tiling` is a WarpTiling, not {tiling!r}")
    checks.check_launch("block", cute.block_dim(), "threads", tiling.threads)
    for x in operands:
        if not (isinstance(x, cute.Im2col) or (isinstance(x, cute.Tensor) and cute.rank(x) == 2)):
            raise cute.LayoutError(
                f"`a` and `b` are matrices (M, K) and (N, K), unlike {x}",
                "Select one of a batch, as in `a[..., batch]`.",
            )
        unit = k_block(x.dtype) * tiling.warps[2]
        if tiling.k % unit:
            raise cute.LayoutError(
                f"with {x.dtype} and warps={tiling.warps}, `k` is a multiple of {unit}, "
                f"not {tiling.k}"
            )


@cute.jit
def _common_depth(a: Matrices, bs: list[Matrices]) -> cute.Int:
    if isinstance(a, cute.Im2col):
        raise cute.TraceError("an Im2col needs `depth=`: its taps times its padded channels")
    depth: cute.Int = cute.size(a, 1)
    for b in bs:
        assert have_one_k(a, b), f"`a` (M, K) has K = {a.shape[1]}, but `b` (N, K) has {b.shape[1]}"
        depth = min(depth, b.shape[1])  # the other is padded with zeros
    return depth


def warp_mma(
    dtype_a: cute.DType, dtype_b: cute.DType, warps: Sequence[int] | None = None
) -> cute.TiledMMA:
    """Return the fastest MMA of one warp, or of `warps` along M and N. See `warp_mainloop`.

    True float32 has no tensor cores.
    """
    along_m, along_n = warps or (1, 1)
    if dtype_a is cute.float32:
        rows, columns = _FMA_LANES
        shape = ((rows, along_m), (columns, along_n))
        lanes = cute.Layout(shape, ((columns, WARP_SIZE), (1, WARP_SIZE * along_m)))
        return cute.make_tiled_mma(cute.atoms.fma(dtype_a), lanes)
    atom = cute.atoms.mma_sync((dtype_a, dtype_b))
    if dtype_a is cute.float64 and cute.target_of().has("mma_f64_m16"):
        atom = cute.atoms.mma_sync(dtype_a, m=16, k=k_block(dtype_a))  # 8 rows run at half the rate
    if warps is None:
        return cute.make_tiled_mma(atom)
    tile = (WARP_TILE_UNIT * along_m, WARP_TILE_UNIT * along_n)  # for `ldmatrix`
    return cute.make_tiled_mma(atom, (along_m, along_n), tile)


@cute.jit
def warp_mainloop(
    mma: cute.TiledMMA,
    a: cute.Tensor,
    b: cute.Tensor,
    tile: tuple[int, int, int],
    coord: tuple[cute.Int, cute.Int],
) -> cute.Tensor:
    """Return one warp's accumulator for the tile at `coord` of `a` (M, K) times `b` (N, K).

    It loads fragments straight from global memory, of any strides, `tile[2]` columns at a time.
    That suits small matrices, where no other warp would share a stage.

    >>> import numpy as np
    >>> @cute.kernel
    ... def squares(x, y):
    ...     mma = warp_mma(x.dtype, x.dtype)
    ...     own, result = (t[cute.block_idx().x, ...] for t in (x, y))
    ...     acc = warp_mainloop(mma, own, own, (16, 8, 16), (0, 0))
    ...     mine = mma.get_slice(cute.lane_idx())
    ...     cute.copy(acc, mine.partition_C(cute.local_tile(result, (16, 8), (0, 0))))
    >>> squares.launch(np.ones((2, 1, 3), "f2"), y := np.zeros((2, 1, 1), "f4"), grid=2, block=32)
    >>> y.ravel().tolist()
    [3.0, 3.0]
    """
    m, n, k = tile
    mine = mma.get_slice(cute.lane_idx())
    tA = mine.partition_A(cute.local_tile(a, (m, k), (coord[0], None)))  # (MMA, MMA_M, MMA_K, k)
    tB = mine.partition_B(cute.local_tile(b, (n, k), (coord[1], None)))
    acc = cute.make_rmem_tensor(mma.partition_shape_C((m, n)), mma.atom.dtype_c)
    acc.fill(0)
    for index in cute.range(tA.shape[3], unroll=1):
        cute.gemm(mma, acc, tA[..., index].load(), tB[..., index].load(), acc)
    return acc


class _Fragments:
    """A thread's registers for an operand: `blocks` has (MMA, MMA_MN, MMA_K) for each k-block."""

    def __init__(
        self, buffer: cute.Tensor, major: Major, mma: cute.TiledMMA, slices: int, is_a: bool
    ) -> None:
        dtype = buffer.dtype
        k_slice, thread = divmod(cute.thread_idx().x, int(cute.size(mma)))
        blocks = cute.local_tile(buffer, (cute.size(buffer, 0), k_block(dtype)), (0, None))
        mine = mma.get_slice(thread)
        self._source = (mine.partition_A if is_a else mine.partition_B)(blocks)
        self._own = [first + k_slice for first in range(0, cute.size(blocks, 2), slices)]
        self.blocks = [cute.make_fragment_like(self._source[..., 0, 0]) for _ in self._own]
        self._s2r = None
        if dtype not in (cute.float32, cute.float64):
            atom = cute.atoms.ldmatrix(dtype, transpose=major is cute.ColMajor)
            self._s2r = (cute.make_tiled_copy_A if is_a else cute.make_tiled_copy_B)(atom, mma)
            self._source = self._s2r.get_slice(thread).partition_S(blocks)

    def load(self, stage: cute.Int, block: int) -> None:
        source = self._source[..., self._own[block], stage]
        if self._s2r:
            cute.copy(self._s2r, source, self._s2r.retile(self.blocks[block]))
        else:
            self.blocks[block].store(source.load())
