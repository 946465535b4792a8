"""Storing a tile by TMA, in pieces that each warp stages and sends by itself where it can."""

from __future__ import annotations

from dataclasses import replace

import cute_py as cute
from cute_py import ir
from cute_py.dsl import as_expr, condition, index_type, typed, with_facts
from cute_py.errors import at_line
from cute_py.hardware import WARP_SIZE
from cute_py.tile.ir.schedule import TmaStore
from cute_py.tile.layouts.bits import LANE_BITS, bits_of
from cute_py.tile.lower import accesses, registers
from cute_py.tile.lower.context import Context, in_buffer
from cute_py.tile.lower.shared_memory import Claim, Touch, Use
from cute_py.tile.lower.transfers.rings import mapped_tile
from cute_py.tile.passes.memory.roles import STORE_BYTES


class _Pieces:
    """A store's pieces, and the threads that send each together: a warp, or all."""

    def __init__(self, context: Context, store: TmaStore) -> None:
        assert store.value.layout
        self._context = context
        self._store = store
        self._layout = store.value.layout
        self.groups = context.threads // WARP_SIZE if store.is_per_warp else 1
        self.corners = self._layout.without(bits_of(store.piece.shape))
        """Has a register for each of a group's pieces."""
        self._issues = condition(context.thread % (context.threads // self.groups) == 0)
        self._sync = cute.sync_warp if store.is_per_warp else context.barrier

    def wait(self, pending: int, read: bool = True) -> None:
        """Wait until all but the newest `pending` pieces have left their slots, or have landed."""
        with self._context.trace.only_if(self._issues):
            cute.tma_store_wait(pending, read=read)
        self._sync()

    def fence_reads(self) -> None:
        """Order what threads have read of global memory before the pieces that are sent later."""
        self._sync()
        with self._context.trace.only_if(self._issues):
            cute.fence_proxy_async()

    def slot(self, buffer: ir.SharedBuffer, number: int) -> cute.Tensor:
        shared = self._store.shared
        place = number * self.groups + (self._context.warp if self.groups > 1 else 0)
        return in_buffer(buffer, shared.layout, place * shared.dtype.count_in(shared.bytes))

    def write(self, values: cute.Tensor, number: int, memory: cute.Tensor) -> None:
        piece = self._store.piece
        places = piece.places + self.corners.places[:, [number]]
        part = registers.picked(values, self._layout.registers_of(places))
        access = accesses.whole_tile(memory, piece)
        accesses.write(self._context, access, piece, part, "write", by_all=True)

    def send(self, store: TmaStore, number: cute.Int, memory: cute.Tensor) -> None:
        """Start the copy of a piece that has been written, to where `store` says."""
        context = self._context
        cute.fence_proxy_async(shared_only=True)
        self._sync()
        warps = (*[None] * LANE_BITS, *self._layout.warps) if store.is_per_warp else ()
        steps = [
            context.first_place(warps, axis, in_warps=True) + self.corners.distance(axis, number)
            for axis in range(2)
        ]
        rows, columns = self._layout.shape
        is_inside = (steps[0] < rows) & (steps[1] < columns)  # a warp may hold only padding
        with context.trace.only_if(self._issues):
            atom, tile = mapped_tile(context, store.view, steps)
            cute.copy(atom, memory, tile, pred=typed(store.guard) & is_inside)
            cute.tma_store_commit()


class TmaStores:
    """A kernel's stores by TMA. Those with pieces of one kind take turns in the same slots."""

    def __init__(self, context: Context, room: int) -> None:
        self._context = context
        self._room = max(room, STORE_BYTES)
        self._slots: dict[object, tuple[ir.SharedBuffer, int]] = {}
        self.deferred: DeferredStore | None = None

    def slots(self, store: TmaStore, groups: int, most: int) -> tuple[ir.SharedBuffer, int]:
        """Return a buffer, and how many slots each group has in it."""
        shared = store.shared
        key = shared, store.is_per_warp, store.is_deferred
        if key not in self._slots:
            count = min(max(self._room // (groups * shared.bytes), 1), most)
            size = count * groups * shared.bytes
            buffer = self._context.new_buffer("outgoing", shared.dtype, size, shared.alignment)
            self._slots[key] = buffer, count
            self._room = max(self._room - size, 0)
        return self._slots[key]

    def store(self, store: TmaStore) -> None:
        context = self._context
        pieces = _Pieces(context, store)
        total = pieces.corners.count
        detail = f"TMA, in {total * pieces.groups} pieces of {store.piece.shape}"
        context.program.note("store", detail, store.value.layout)
        if store.in_place:
            context.mark(Touch([], frozenset(), "write", store.value.layout, store.in_place))
            pieces.fence_reads()
        if store.is_deferred and self.deferred:
            return self.deferred.hold(store)
        buffer, count = self.slots(store, pieces.groups, total)
        context.mark(Claim([], buffer, buffer, lasts=True))
        pieces.wait(0, read=not store.may_overwrite)
        for number in range(total):
            if number >= count:
                pieces.wait(count - 1)
            memory = pieces.slot(buffer, number % count)
            pieces.write(context.tensors[store.value], number, memory)
            pieces.send(store, number, memory)
        context.mark(Use([], buffer, buffer))

    def finish(self) -> None:
        """Keep the block's shared memory until TMA has read it."""
        if self.deferred:
            self.deferred.flush()
        if self._slots:
            cute.tma_store_wait(read=True)


class DeferredStore:
    """A tile in registers, where it is to go, and how many of its pieces have left."""

    def __init__(self, context: Context, stores: TmaStores, store: TmaStore) -> None:
        self._context = context
        self._store = store
        self._pieces = pieces = _Pieces(context, store)
        self._buffer, _ = stores.slots(store, pieces.groups, 1)
        self._total = pieces.corners.count
        self._held = context.registers(store.value, "deferred")
        self._sent = cute.Var(self._total, index_type())
        moving = [
            x for x in (*store.view.expressions(), store.guard) if not isinstance(x, ir.Const)
        ]
        self._place = {x: cute.Var(0, x.dtype) for x in moving}

    def hold(self, store: TmaStore) -> None:
        if store.may_overwrite:
            self._pieces.wait(0, read=False)
        registers.assign(self._held, self._context.tensors[store.value])
        for number, variable in self._place.items():
            variable.value = typed(number)
        self._sent.value = 0

    def send_one(self) -> None:
        branch = ir.If(condition(self._sent.value < self._total), [], [])
        self._context.trace.record(branch)
        with self._context.scope(branch.then):
            self._send()

    def flush(self) -> None:
        trace = self._context.trace
        loop = ir.Loop(ir.Label("flush"), [])
        trace.record(loop)
        with self._context.scope(loop.body):
            trace.record(
                ir.If(condition(self._sent.value >= self._total), [ir.Exit(loop.label)], [])
            )
            self._send()

    def _send(self) -> None:
        context, store = self._context, self._store
        saved = {x: ir.assume(as_expr(own.value), x.facts) for x, own in self._place.items()}
        view = store.view.substituted(lambda x: saved.get(x, x))
        earlier = replace(store, view=view, guard=saved.get(store.guard, store.guard))
        number = with_facts(self._sent.value, ir.Facts(0, self._total - 1))
        with at_line(store.line):
            context.mark(Claim([], self._buffer, self._buffer, lasts=True))
            self._pieces.wait(0)
            memory = self._pieces.slot(self._buffer, 0)
            for piece in range(self._total):
                with context.trace.only_if(condition(number == piece)):
                    self._pieces.write(self._held, piece, memory)
            self._pieces.send(earlier, number, memory)
            context.mark(Use([], self._buffer, self._buffer))
            self._sent.value = number + 1
