"""The stages of rings, and the two protocols by which they are filled."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import cute_py as cute
from cute_py import ir
from cute_py.atoms import TmaCopy
from cute_py.dsl import Mbarrier, PipelineState, condition, initialise, typed, with_facts
from cute_py.errors import at_line
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.schedule import (
    Await,
    Close,
    Fetch,
    Recall,
    Release,
    Ring,
    TensorView,
    Transfer,
)
from cute_py.tile.ir.statements import Dot, tile_statements
from cute_py.tile.ir.values import tiles_in
from cute_py.tile.lower import accesses
from cute_py.tile.lower.context import Context, in_buffer
from cute_py.tile.lower.convert_layout import broadcast
from cute_py.tile.lower.fringes import with_fast_path
from cute_py.tile.lower.shared_memory import Claim, Touch, Use
from cute_py.tile.passes.layouts import fetch_route


def mapped_tile(
    context: Context, view: TensorView, steps: Sequence[cute.Int] = ()
) -> tuple[TmaCopy, cute.Tensor]:
    """Return a view's atom as the kernel has it, and its tile, moved by `steps` along each axis."""
    atom: TmaCopy = context.program.tracer.argument(view.atom, view.name)
    origin: list[cute.Int] = list(map(typed, view.origin))
    for mode, axis in enumerate(view.axes if steps else ()):
        origin[mode] += steps[axis]
    return atom, atom.tile_at(origin, None if view.stop is None else typed(view.stop))


class Stages:
    """A ring's memory."""

    def __init__(
        self, context: Context, ring: Ring, exposed: Sequence[ir.SharedBuffer | None]
    ) -> None:
        self.context = context
        self.ring = ring
        self.buffers = [
            own
            or context.new_buffer(
                f"{ring.name}_stages", slot.dtype, slot.bytes * ring.stages, slot.alignment
            )
            for slot, own in zip(ring.slots, exposed, strict=True)
        ]
        for slot, buffer in zip(ring.slots, self.buffers, strict=True):
            stages = cute.Layout(ring.stages, slot.dtype.count_in(slot.bytes))
            buffer.layout = cute.append(slot.layout, stages)

    def tiles(self, stage: cute.Int) -> list[cute.Tensor]:
        return [
            in_buffer(buffer, slot.layout, stage * slot.dtype.count_in(slot.bytes))
            for slot, buffer in zip(self.ring.slots, self.buffers, strict=True)
        ]

    def name(self, statement: Await | Recall, stage: cute.Int) -> None:
        """Give the statement's results their tiles of a stage."""
        for value, tensor, buffer in zip(
            statement.outputs, self.tiles(stage), self.buffers, strict=True
        ):
            self.context.tensors[value] = tensor
            self.context.buffer_of[value] = buffer
        self.mark_use()

    def mark_use(self) -> None:
        for buffer in self.buffers:
            self.context.mark(Use([], buffer))

    def note(self, tile: cute.Tensor, how: str, *more: str) -> None:
        stages = f"{self.ring.stages} stages" if self.ring.stages > 1 else "1 stage"
        self.context.program.note("pipeline", ", ".join([how, stages, *more]), tile.layout)

    def load_by_tma(
        self, transfer: Transfer, tile: cute.Tensor, barrier: Mbarrier, how: str
    ) -> None:
        assert transfer.view
        with at_line(transfer.line):
            atom, source = mapped_tile(self.context, transfer.view)
            sharers = cute.size(atom.multicast)
            notes = [f"multicast to {sharers} blocks"] if sharers > 1 else []
            notes += [] if transfer.view.stop is None else ["ragged"]
            self.note(tile, how, *notes)
            cute.copy(atom, source, cute.select(tile, transfer.view.axes), barrier=barrier)


class ProducedStages(Stages):
    """One thread of the producer fills them, and consumer warps release them."""

    def __init__(
        self, context: Context, ring: Ring, exposed: Sequence[ir.SharedBuffer | None]
    ) -> None:
        super().__init__(context, ring, exposed)
        self._latest = cute.Var(0)
        shared = [x for x in ring.multicast if cute.size(x) > 1]
        self._pipeline = cute.Pipeline(
            ring.stages, context.threads // WARPGROUP_SIZE, multicast=shared or False
        )

    def fetch(self, statement: Fetch) -> None:
        with self._pipeline.produce() as stage:
            for transfer, tile in zip(statement.transfers, self.tiles(stage.index), strict=True):
                self.load_by_tma(transfer, tile, stage.full, "TMA by a producer warp")

    def wait(self, statement: Await) -> None:
        self._latest.value = stage = self._pipeline.wait().index
        self.name(statement, stage)

    def recall(self, statement: Recall) -> None:
        self.name(statement, with_facts(self._latest.value, ir.Facts(0, self.ring.stages - 1)))

    def release(self, statement: Release) -> None:
        self.mark_use()
        with self.context.trace.only_if(statement.guard):
            self._pipeline.release()


class SharedStages(Stages):
    """The threads that read them also fill them, and meet once in each iteration."""

    def __init__(
        self, context: Context, ring: Ring, exposed: Sequence[ir.SharedBuffer | None]
    ) -> None:
        super().__init__(context, ring, exposed)
        self._write = PipelineState("write", ring.stages, 0)
        self._read = PipelineState("read", ring.stages, 0)
        self._commits = ring.uses_threads and context.program.target.has("cp_async")
        program = context.program
        has_products = any(isinstance(x, Dot) for x in tile_statements(program.body))
        self._may_feed_wgmma = program.target.has("wgmma") and (has_products or program.is_mixed)
        if ring.uses_tma:
            self._full = cute.make_mbarriers(ring.stages)
            initialise({self._full: 1}, across_cluster=False)

    def open(self) -> None:
        for buffer in self.buffers:
            self.context.mark(Claim([], buffer, by_tma=self.ring.uses_tma))

    def fetch(self, statement: Fetch) -> None:
        context = self.context
        for transfer in statement.transfers:
            context.mark(
                Touch([], frozenset(transfer.access.engine.candidates), "read", line=transfer.line)
            )
        if statement.transfers:
            self._start(statement)
        if self._commits:
            cute.cp_async_commit()

    def _start(self, statement: Fetch) -> None:
        context = self.context
        branch = ir.If(statement.guard, [], [])
        context.trace.record(branch)
        with context.scope(branch.then), cute.region("load"):
            stage, _ = self._write.advance()
            pairs = list(zip(statement.transfers, self.tiles(stage), strict=True))
            if self.ring.uses_tma:
                with context.trace.only_if(
                    condition((cute.warpgroup_idx() == 0) & cute.elect_one())
                ):
                    mapped = [(x, tile) for x, tile in pairs if x.view]
                    self._full[stage].arrive(
                        sum(x.view.atom.tile_bytes for x, _ in mapped if x.view)
                    )
                    for transfer, tile in mapped:
                        self.load_by_tma(transfer, tile, self._full[stage], "TMA")
            for transfer, tile in pairs:
                if not transfer.view:
                    with at_line(transfer.line):
                        self._copy(transfer, tile)

    def _copy(self, transfer: Transfer, tile: cute.Tensor) -> None:
        context = self.context
        route = fetch_route(transfer.access, context.threads)

        def copy(access: Access, operands: accesses.Operands) -> None:
            self.note(tile, accesses.copy_async(context, access, tile, route, operands))

        operands = functools.partial(broadcast, context, tiles_in(*transfer.expressions()))
        with_fast_path(context, transfer.access, route, operands, copy)

    def wait(self, statement: Await) -> None:
        context, ring = self.context, self.ring
        stage, parity = self._read.advance()
        with cute.region("wait full"):
            if self._commits:
                cute.cp_async_wait(max(ring.lead - 1, 0))
            if ring.uses_threads or ring.lead:
                # TMA refills what threads have read, and wgmma reads what threads have written.
                if ring.uses_tma or self._may_feed_wgmma:
                    cute.fence_proxy_async(shared_only=True)
                context.barrier()
            if ring.uses_tma:
                self._full[stage].wait(parity)
        self.name(statement, stage)

    def close(self, statement: Close) -> None:
        trace = self.context.trace
        if statement.has_leftovers:
            if self._commits:
                cute.cp_async_wait()
            loop = ir.Loop(ir.Label("drain"), [])
            trace.record(loop)
            with trace.recording(loop.body):
                trace.record(ir.If(self._read.equals(self._write), [ir.Exit(loop.label)], []))
                stage, parity = self._read.advance()
                if self.ring.uses_tma:
                    self._full[stage].wait(parity)
        self.mark_use()
