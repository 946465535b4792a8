"""Attention on Hopper: one thread fetches by TMA, and each other warpgroup has 64 queries.

A softmax keeps the tensor cores idle, so it is hidden twice, as in FlashAttention-3. A warpgroup
weighs one step's scores while it multiplies the last step's weights by their values. And the
warpgroups take turns to start their products, so one multiplies while another weighs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ops.flash_attention.heuristic import ROWS, AttentionConfig
from cute_py.ops.flash_attention.scheduler import AttentionScheduler, WorkTile
from cute_py.ops.flash_attention.softmax import LOWEST, SoftmaxScale, normaliser

# By the number of consumers: the registers of the producer's threads, and of theirs.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
_ALONG_ROW = ((0, 0), (0, 2))  # in an accumulator ((column, row, 8 columns), 1, 1)
_ROW_THREADS = 4


@cute.jit
def attend(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    causal: cute.Constexpr[bool],
    scale: SoftmaxScale,
    tiling: AttentionConfig,
) -> None:
    """Launch on (batch, head, sequence, dim) tensors that TMA can reach. None is empty."""
    schedule, dim = AttentionScheduler.of(q, k, causal, tiling), cute.static(q.shape[3])

    def operand(x: Any, modes: tuple[int, int], shape: Any) -> Operand:
        major = cute.RowMajor if modes == (2, 3) else cute.ColMajor
        layout = cute.make_smem_layout(shape, x.dtype, major)
        tile = cute.select(layout, (0, 1))
        return Operand(cute.make_tma_copy(cute.select(x, (*modes, 1, 0)), tile), layout)

    operands = (
        operand(q, (2, 3), (tiling.queries, dim, 1)),
        operand(k, (2, 3), (tiling.keys, dim, tiling.stages)),
        operand(v, (3, 2), (dim, tiling.keys, tiling.stages)),
    )
    if out.dtype is q.dtype:
        out = operand(out, (2, 3), (ROWS, tiling.piece, tiling.consumers))
    hopper_attention_kernel.launch(
        *(operands, out, q.dtype, scale, schedule, tiling),
        grid=schedule.grid,
        block=WARPGROUP_SIZE * (1 + tiling.consumers),
    )


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor (rows, columns, head, batch), and the layout of its tiles in shared memory."""

    tma: Any
    layout: Any

    def tile(self, coord: tuple[Any, ...]) -> Any:
        """Return a tile for TMA to copy."""
        return cute.local_tile(self.tma.tensor, cute.product_each(self.layout.shape)[:2], coord)


class Ring:
    """The stages of an input."""

    def __init__(self, operand: Operand, dtype: cute.DType, tiling: AttentionConfig) -> None:
        self.operand, self.stages = operand, cute.make_smem_tensor(operand.layout, dtype)
        self.pipe = cute.Pipeline(cute.size(self.stages, 2), tiling.consumers)

    def load(self, *coord: Any) -> None:
        """Fetch a tile into the next free stage."""
        with self.pipe.produce() as stage:
            tile, target = self.operand.tile(coord), self.stages[..., stage.index]
            cute.copy(self.operand.tma, tile, target, barrier=stage.full)

    def wait(self) -> Any:
        """Return the next tile, once it has come."""
        return self.stages[..., self.pipe.wait().index]


@cute.kernel
def hopper_attention_kernel(
    operands: tuple[Operand, ...],
    out: Operand | cute.Tensor,
    dtype: Any,
    scale: SoftmaxScale,
    schedule: AttentionScheduler,
    tiling: AttentionConfig,
) -> None:
    """An `out` that is wider than the inputs comes as a tensor, and is stored from registers."""
    q, k, v = (Ring(x, dtype, tiling) for x in operands)
    if isinstance(out, Operand):
        pieces = cute.make_smem_tensor(out.layout, dtype)
    registers = _REGISTERS[tiling.consumers]
    if cute.warpgroup_idx() == 0:
        cute.set_max_registers(registers[0])
        if cute.elect_one():
            for work in schedule:
                _produce(q, k, v, work)
    else:
        cute.set_max_registers(registers[1])
        consumer = Consumer(q, k, v, scale, schedule, tiling)
        if consumer.index == tiling.consumers - 1:
            consumer.pass_turn()  # the first turn is the first consumer's
        for work in schedule:
            results = consumer.attend(work)
            if isinstance(out, Operand):
                consumer.store(results.to(dtype), pieces[..., consumer.index], out, work)
            else:
                consumer.store_directly(results.to(out.dtype), out, work)
        if cute.elect_one():
            cute.tma_store_wait(read=True)  # shared memory ends with the block


@cute.jit
def _produce(q: Ring, k: Ring, v: Ring, work: WorkTile) -> None:
    """Fetch in the order of use: from the last keys to the first, with values a step behind."""
    where = work.key_head, work.batch
    k.load(work.steps - 1, 0, *where)
    q.load(work.tile, 0, work.head, work.batch)
    if work.steps > 1:  # a loop known to be empty is still traced, here with the tile -1
        for step in cute.range(work.steps - 1, 0, -1, unroll=1):
            k.load(step - 1, 0, *where)
            v.load(0, step, *where)
    v.load(0, 0, *where)


class Consumer:
    """A warpgroup, and the registers that it carries from step to step."""

    def __init__(
        self,
        q: Ring,
        k: Ring,
        v: Ring,
        scale: SoftmaxScale,
        schedule: AttentionScheduler,
        tiling: AttentionConfig,
    ) -> None:
        self.q, self.k, self.v = q, k, v
        self.scale, self.schedule, self.tiling = scale, schedule, tiling
        self.index, self.thread = cute.warpgroup_idx() - 1, cute.thread_idx().x % WARPGROUP_SIZE
        dtype, self.dim = q.stages.dtype, cute.size(q.stages, 1)
        self.qk = cute.make_tiled_mma(cute.atoms.warpgroup_mma(dtype, tiling.keys))
        self.pv = cute.make_tiled_mma(
            cute.atoms.warpgroup_mma(dtype, self.dim, a_in_registers=True)
        )
        self.scores = cute.make_rmem_tensor(self.qk.partition_shape_C((ROWS, tiling.keys)), "f32")
        self.weights = cute.make_fragment_like(self.scores, dtype)
        self.sums = cute.make_rmem_tensor(self.pv.partition_shape_C((ROWS, self.dim)), "f32")
        self.key_stage = cute.Var(0)
        # For each of a thread's two rows. Its total covers only its own columns.
        self.peak, self.total, self.fade = (
            cute.make_rmem_tensor(((1, 2, 1), 1, 1), "f32") for _ in range(3)
        )

    @cute.jit
    def attend(self, work: WorkTile) -> Any:
        """Return this warpgroup's rows of the result."""
        top, last = work.tile * self.tiling.queries + self.index * ROWS, work.steps - 1
        self.peak.fill(LOWEST)
        self.total.fill(0)
        self.sums.fill(0)
        queries = cute.local_tile(self.q.wait(), (ROWS, self.dim), (self.index, 0))
        self.await_keys()
        self.start_scores(queries)
        cute.wgmma_wait()
        self.weigh(top, last, masks=True)
        self.weights.store(self.scores.to(self.weights.dtype))

        clear = last  # how many steps need no mask
        if self.schedule.causal and self.tiling.keys % self.tiling.queries:
            clear = min(last, top // self.tiling.keys)
            for step in cute.range(last - 1, clear - 1, -1, unroll=1):
                self.step(queries, top, step, masks=True)
        for step in cute.range(clear - 1, -1, -1, unroll=1):
            self.step(queries, top, step, masks=False)
        self.q.pipe.release()

        self.start_sums()
        factor = normaliser(cute.warp_reduce(self.total, width=_ROW_THREADS))
        cute.wgmma_wait()
        self.v.pipe.release()
        return self.sums * factor

    def step(self, queries: Any, top: Any, step: Any, masks: bool) -> None:
        """Weigh the next keys, while the last ones' values are added."""
        self.take_turn()
        self.start_scores(queries)
        self.start_sums()
        self.pass_turn()
        cute.wgmma_wait(pending=1)
        self.weigh(top, step, masks)
        cute.wgmma_wait()
        self.v.pipe.release()
        self.weights.store(self.scores.to(self.weights.dtype))
        self.sums.store(self.sums * self.fade)

    def await_keys(self) -> None:
        """Wait for the next tile of keys."""
        self.key_stage.value = self.k.pipe.wait().index

    def start_scores(self, queries: Any) -> None:
        """Start `scores = queries @ keys.T`."""
        mine = self.qk.get_slice(self.thread)
        a, b = mine.partition_A(queries), mine.partition_B(self.k.stages[..., self.key_stage.value])
        cute.gemm(self.qk, self.scores, a, b, self.scores, accumulate=False)

    def start_sums(self) -> None:
        """Start `sums += weights @ values`."""
        # Each 16 columns of an accumulator are in the registers where an A operand has them.
        a = cute.composition(self.weights, cute.Layout((8, 1, self.tiling.keys // 16)))
        b = self.pv.get_slice(self.thread).partition_B(self.v.wait())
        cute.gemm(self.pv, self.sums, a, b, self.sums)

    @cute.jit
    def weigh(self, top: Any, step: Any, masks: bool) -> None:
        """Turn the scores of the queries from `top` on into weights, and move to the next keys."""
        self.k.pipe.release()
        scores = self.scale.signed(self.scores)
        if masks:
            scores = cute.math.where(self.is_visible(top, step), scores, -cute.math.inf)
        peak = cute.math.maximum(self.peak, scores.max(_ALONG_ROW))
        peak = cute.warp_reduce(peak, "max", width=_ROW_THREADS)
        self.fade.store(self.scale.fade(self.peak, peak))
        self.peak.store(peak)
        self.scores.store(self.scale.weights(scores, peak))
        self.total.store(cute.math.fma(self.total, self.fade, self.scores.sum(_ALONG_ROW)))
        # This branch also stops the assembler from moving the wait for the sums above the softmax.
        if step > 0:
            self.await_keys()

    def is_visible(self, top: Any, step: Any) -> Any:
        """Return which scores count. Each is one comparison of a constant with its row's end."""
        places = cute.make_identity_tensor((ROWS, self.tiling.keys))
        mine, first = (self.qk.get_slice(i).partition_C(places) for i in (self.thread, 0))
        columns = cute.make_fragment_like(self.scores, cute.int32)
        ends = cute.make_fragment_like(self.peak, cute.int32)
        for i in range(cute.size(columns)):
            columns[i] = first[i][1]
        for i in range(cute.size(ends)):
            row, column = mine[2 * i]
            ends[i] = self.schedule.keys_seen(top + row) - step * self.tiling.keys - column
        return columns < ends

    def take_turn(self) -> None:
        """Wait until the warpgroup before this one has started its products."""
        cute.barrier_sync(1 + self.index, 2 * WARPGROUP_SIZE)

    def pass_turn(self) -> None:
        """Let the next warpgroup start its products."""
        cute.barrier_arrive(1 + (self.index + 1) % self.tiling.consumers, 2 * WARPGROUP_SIZE)

    @cute.jit
    def store(self, results: Any, buffer: Any, out: Operand, work: WorkTile) -> None:
        """Send this warpgroup's rows out through its shared buffer, a piece at a time."""
        stmatrix = cute.atoms.stmatrix(results.dtype)
        r2s = cute.make_tiled_copy_C(stmatrix, self.pv, columns=self.tiling.piece)
        pieces, mine = r2s.retile(results), r2s.get_slice(self.thread).partition_D(buffer)
        row = work.tile * self.tiling.consumers + self.index
        for piece in range(cute.size(pieces, 2)):
            if cute.elect_one():
                cute.tma_store_wait(read=True)
            cute.sync_warpgroup()
            cute.copy(r2s, pieces[None, 0, piece], mine)
            cute.fence_proxy_async()
            cute.sync_warpgroup()
            if cute.elect_one():
                cute.copy(out.tma, buffer, out.tile((row, piece, work.head, work.batch)))
                cute.tma_store_commit()

    @cute.jit
    def store_directly(self, results: Any, out: cute.Tensor, work: WorkTile) -> None:
        """Write this warpgroup's rows to `out`, (batch, head, sequence, dim)."""
        row = work.tile * self.tiling.consumers + self.index
        if row * ROWS < out.shape[2]:
            own = cute.local_tile(out[work.batch, work.head, ...], (ROWS, self.dim), (row, 0))
            cute.copy(results, self.pv.get_slice(self.thread).partition_C(own))
