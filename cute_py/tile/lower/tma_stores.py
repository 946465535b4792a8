"""Storing a tile by TMA, in pieces that each warp stages and sends by itself where it can."""

from __future__ import annotations

import cute_py as cute
from cute_py import ir
from cute_py.dsl import condition, typed
from cute_py.hardware import WARP_SIZE
from cute_py.tile.ir.schedule import TmaStore
from cute_py.tile.layouts.bits import LANE_BITS, bits_of
from cute_py.tile.lower import accesses, registers
from cute_py.tile.lower.context import Context, in_buffer
from cute_py.tile.lower.rings import mapped_tile
from cute_py.tile.lower.shared_memory import Claim, Use
from cute_py.tile.passes.roles import STORE_BYTES


class TmaStores:
    """A kernel's stores by TMA. Those with pieces of one kind take turns in the same slots."""

    def __init__(self, context: Context, room: int) -> None:
        self._context = context
        self._room = max(room, STORE_BYTES)
        self._slots: dict[object, tuple[ir.SharedBuffer, int]] = {}

    def store(self, store: TmaStore) -> None:
        context = self._context
        value = store.value
        layout, piece, shared = value.layout, store.piece, store.shared
        assert layout
        groups = context.threads // WARP_SIZE if store.is_per_warp else 1
        corners = layout.without(bits_of(piece.shape)).places.T
        key = shared, store.is_per_warp
        if key not in self._slots:
            count = cute.math.clamp(self._room // (groups * shared.bytes), 1, len(corners))
            buffer = context.new_buffer(
                "outgoing", value.dtype, count * groups * shared.bytes, shared.alignment
            )
            self._slots[key] = buffer, count
            self._room = max(self._room - buffer.bytes, 0)
        buffer, count = self._slots[key]
        context.program.note(
            "store", f"TMA, in {len(corners) * groups} pieces of {piece.shape}", layout
        )
        warps = (*[None] * LANE_BITS, *layout.warps) if store.is_per_warp else ()
        firsts = [context.first_place(warps, axis, in_warps=True) for axis in range(2)]
        sync = cute.sync_warp if store.is_per_warp else context.barrier
        issues = condition(context.thread % (context.threads // groups) == 0)
        context.mark(Claim([], buffer, key, lasts=True))
        for number, corner in enumerate(corners):
            if number == 0 or number >= count:  # an earlier piece may still be on its way out
                with context.trace.only_if(issues):
                    is_read = bool(number) or not store.may_overwrite
                    cute.tma_store_wait(count - 1 if number else 0, read=is_read)
                sync()
            slot = number % count * groups + (context.warp if groups > 1 else 0)
            memory = in_buffer(buffer, shared.layout, slot * value.dtype.count_in(shared.bytes))
            part = registers.picked(
                context.tensors[value], layout.registers_of(piece.places + corner[:, None])
            )
            accesses.write(
                context, accesses.whole_tile(memory, piece), piece, part, "write", by_all=True
            )
            cute.fence_proxy_async(shared_only=True)
            sync()
            with context.trace.only_if(issues):
                if store.follows_reads and number == 0:
                    cute.fence_proxy_async()
                atom, tile = mapped_tile(
                    context, store.view, [x + int(y) for x, y in zip(firsts, corner, strict=True)]
                )
                cute.copy(atom, memory, tile, pred=typed(store.guard))
                cute.tma_store_commit()
        context.mark(Use([], buffer, key))

    def finish(self) -> None:
        """Keep the block's shared memory until TMA has read it."""
        if self._slots:
            cute.tma_store_wait(read=True)
