"""Replacing each tile statement by thread-level code."""

from __future__ import annotations

import copy
import functools

import cute_py as cute
from cute_py import ir
from cute_py.dsl import RegisterEngine, as_expr, element_at
from cute_py.errors import at_line
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ir.passes import Body
from cute_py.tensor import view
from cute_py.tile.ir import schedule, statements as tiles
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.values import tiles_in
from cute_py.tile.lower import accesses, registers
from cute_py.tile.lower.accesses import Operands
from cute_py.tile.lower.context import TILE_BARRIER, Context, in_buffer
from cute_py.tile.lower.convert_layout import broadcast, convert, from_owners, held_as
from cute_py.tile.lower.elements import Elements, by_runs, computed
from cute_py.tile.lower.fringes import with_fast_path
from cute_py.tile.lower.operations.clusters import Exchanges
from cute_py.tile.lower.operations.dots import lower_dot
from cute_py.tile.lower.operations.folds import lower_reduce, lower_scan
from cute_py.tile.lower.operations.sorting import lower_sort
from cute_py.tile.lower.operations.takes import lower_take
from cute_py.tile.lower.shared_memory import Claim, Touch, Use
from cute_py.tile.lower.transfers.mailboxes import Mailbox
from cute_py.tile.lower.transfers.prefetches import lower_prefetch
from cute_py.tile.lower.transfers.rings import ProducedStages, SharedStages
from cute_py.tile.lower.transfers.tma_stores import TmaStores
from cute_py.tile.passes.dependences import Places, moves_on, overwritten_in_place, reads_in

_PING_PONG_BARRIER = TILE_BARRIER + 1  # and the next, for the second warpgroup


class Lowering:
    """Records the thread-level code of bodies, after the barriers and states of all rings."""

    def __init__(self, context: Context, store_bytes: int) -> None:
        self.context = context
        self.stores = TmaStores(context, store_bytes)
        statements = list(tiles.tile_statements(context.program.body))
        self._places = Places(context.program.body)
        self._reads = reads_in(context.program)
        self._exchanges = Exchanges(
            context, [x for x in statements if isinstance(x, tiles.AllGather)]
        )
        self._mailboxes = {
            x.mailbox: Mailbox(context, x.number.dtype)
            for x in statements
            if isinstance(x, schedule.Send)
        }
        exposures = (x for x in statements if isinstance(x, tiles.ToThreads) and x.buffer)
        self._exposed = {x.source: x.buffer for x in exposures}
        self.rings: dict[schedule.Ring, ProducedStages | SharedStages] = {}
        for wait in statements:
            if isinstance(wait, schedule.Await) and wait.ring not in self.rings:
                kind = ProducedStages if wait.ring.has_producer else SharedStages
                with at_line(wait.line):
                    self.rings[wait.ring] = kind(
                        context, wait.ring, list(map(self._exposed.get, wait.outputs))
                    )
            elif isinstance(wait, tiles.ToShared):
                value = wait.result
                assert value.shared
                own = self._exposed.get(value) or context.new_buffer(
                    "shared", value.dtype, value.shared.bytes, value.shared.alignment
                )
                own.layout = value.shared.layout
                context.buffer_of[value] = own
        for wait in (x for x in statements if isinstance(x, schedule.Await)):
            context.buffer_of.update(zip(wait.outputs, self.rings[wait.ring].buffers, strict=True))
        self._threads_touch = {
            (effect.buffer, effect.writes)
            for call in ir.calls_in(context.program.body)
            for effect in call.memory_effects()
        }

    def body(self, body: Body) -> None:
        context = self.context
        for statement in body:
            with at_line(statement.line):
                self._statement(statement)
        for statement in body:  # Thread-level code may read an exposed tile up to here.
            if isinstance(statement, tiles.ToThreads) and statement.buffer:
                context.mark(Use([], statement.buffer))

    @functools.singledispatchmethod
    def _statement(self, statement: ir.Statement) -> None:
        context = self.context
        lowered = copy.copy(statement) if statement.bodies else statement
        context.trace.body.append(lowered)
        is_loop = isinstance(statement, ir.For | ir.Loop)
        for name in statement.body_fields:
            setattr(lowered, name, [])
            context.trace.loop_starts += [ir.now()] * is_loop
            with context.scope(getattr(lowered, name)):
                self.body(getattr(statement, name))
            del context.trace.loop_starts[len(context.trace.loop_starts) - is_loop :]

    @_statement.register
    def _map(self, statement: tiles.Map) -> None:
        context = self.context
        first = statement.outputs[0]
        layout = first.layout
        assert layout
        operands = broadcast(context, statement.operands(), layout)
        function = by_runs(statement.function, layout)
        elements = Elements(context, layout, [*function.expressions(), statement.mask], operands)
        home = context.home(first) if len(statement.outputs) == 1 else None
        is_safe = home is not None and all(
            x is home or x.engine is not home.engine for x in operands.values()
        )
        results = computed(
            layout.count, function, elements.at, statement.mask, [home] if is_safe else []
        )
        for value, result in zip(statement.outputs, results, strict=True):
            assert value.layout
            context.define(value, convert(context, result, layout, value.layout))

    @_statement.register
    def _take(self, take: tiles.Take) -> None:
        lower_take(self.context, take)

    @_statement.register
    def _extract(self, extract: tiles.Extract) -> None:
        number = cute.Var(element_at(self.context.tensors[extract.source], 0), extract.result.dtype)
        self.context.trace.record(ir.Read(extract.result, number.registers))
        self.context.trace.assumed_uniform.add(extract.result)

    def _touch(self, statement: tiles.Load | tiles.Store, kind: str) -> bool:
        """Mark an access. Return whether thread-level code has one that it must be ordered with."""
        assert statement.route
        access = statement.access
        buffers = frozenset(access.engine.candidates)
        touch = Touch([], buffers, kind, statement.route)
        loops = self._places.loops(statement)
        if not loops and len(buffers) == 1 and access.box:
            touch.box = access.engine.dtype, access.base, access.offset
        if isinstance(statement, tiles.Store):
            touch.in_place = overwritten_in_place(self.context.program, statement, self._reads)
            touch.fetches = statement.result is not None
            touch.moves_on = bool(loops) and all(moves_on(statement, x) for x in loops)
        is_shared = any(
            (x, writes) in self._threads_touch for x in buffers for writes in (True, kind == "read")
        )
        if is_shared:
            self._order_with_threads(statement)
        self.context.mark(touch)
        return is_shared

    def _order_with_threads(self, statement: tiles.Load | tiles.Store) -> None:
        self.context.program.note("barrier", f"as threads access {statement.access.engine} too")
        self.context.barrier()

    @_statement.register
    def _load(self, load: tiles.Load) -> None:
        context = self.context
        assert load.route and load.result.layout
        operands = functools.partial(broadcast, context, load.operands())
        is_shared = self._touch(load, "read")
        route = load.route

        def read(access: Access, operands: Operands) -> cute.Tensor:
            return accesses.read(context, access, route, load.name, load.fill, operands)

        values = with_fast_path(context, load.access, route, operands, read)
        assert values is not None
        if is_shared:
            self._order_with_threads(load)
        context.define(load.result, convert(context, values, load.route, load.result.layout))

    @_statement.register
    def _prefetch(self, prefetch: tiles.Prefetch) -> None:
        lower_prefetch(self.context, prefetch)

    @_statement.register
    def _store(self, store: tiles.Store) -> None:
        context, route = self.context, store.route
        assert route
        operands = functools.partial(broadcast, context, tiles_in(*store.access.expressions()))
        values = [held_as(context, x, route) for x in store.values]
        is_shared = self._touch(store, store.atomic.name if store.atomic else "write")

        def write(access: Access, operands: Operands) -> cute.Tensor | None:
            if not store.atomic:
                accesses.write(context, access, route, values[0], store.name, operands)
                return None
            fetches = store.result is not None
            old = accesses.update(context, access, route, values, store.atomic, operands, fetches)
            return old if fetches else None

        if not store.atomic:
            with_fast_path(context, store.access, route, operands, write)
        else:
            # One thread's atomic orders the others' accesses only by way of a barrier.
            if store.atomic.releases:
                context.barrier()
            old = with_fast_path(context, store.access, route, operands, write)
            if store.atomic.acquires:
                context.barrier()
            if old is not None and store.result and store.result.layout:
                move = from_owners if None in route.threads else convert  # only owners have them
                context.define(store.result, move(context, old, route, store.result.layout))
        if is_shared:
            self._order_with_threads(store)

    @_statement.register
    def _tma_store(self, store: schedule.TmaStore) -> None:
        self.stores.store(store)

    @_statement.register
    def _send_piece(self, send: schedule.SendPiece) -> None:
        assert self.stores.deferred
        if send.all_left:
            return self.stores.deferred.flush()
        self.stores.deferred.send_one()

    @_statement.register
    def _reduce(self, reduce: tiles.Reduce) -> None:
        lower_reduce(self.context, reduce)

    @_statement.register
    def _scan(self, scan: tiles.Scan) -> None:
        lower_scan(self.context, scan)

    @_statement.register
    def _all_gather(self, gather: tiles.AllGather) -> None:
        self._exchanges.lower(gather)

    @_statement.register
    def _sort(self, sort: tiles.Sort) -> None:
        lower_sort(self.context, sort)

    @_statement.register
    def _dot(self, dot: tiles.Dot) -> None:
        lower_dot(self.context, dot)

    @_statement.register
    def _to_shared(self, statement: tiles.ToShared) -> None:
        context, value, layout = self.context, statement.result, statement.source.layout
        assert value.shared and layout
        buffer = context.buffer_of[value]
        context.tensors[value] = memory = in_buffer(buffer, value.shared.layout)
        context.mark(Claim([], buffer))
        accesses.write(
            context,
            accesses.whole_tile(memory, layout),
            layout,
            context.tensors[statement.source],
            "write",
        )
        if context.program.target.has("wgmma"):  # which reads through the async proxy
            cute.fence_proxy_async(shared_only=True)
        context.barrier()

    @_statement.register
    def _to_threads(self, statement: tiles.ToThreads) -> None:
        tensor, layout = self.context.tensors[statement.source], statement.source.layout
        if statement.result:
            self.context.trace.record(
                ir.Read(statement.result, cute.Var(tensor.offset, cute.int32).registers)
            )
        elif statement.registers and layout:
            target = view(
                RegisterEngine(statement.registers), cute.Layout(layout.with_padding.count)
            )
            registers.assign(target, registers.reordered(tensor, layout, layout.with_padding))

    @_statement.register
    def _from_threads(self, statement: tiles.FromThreads) -> None:
        layout = statement.result.layout
        assert layout
        given = view(RegisterEngine(statement.registers), cute.Layout(layout.with_padding.count))
        self.context.define(
            statement.result, registers.reordered(given, layout.with_padding, layout)
        )

    @_statement.register
    def _declare(self, declare: tiles.DeclareTile) -> None:
        variable = declare.registers
        home = self.context.home(variable)
        self.context.tensors[variable] = self.context.registers(variable) if home is None else home

    @_statement.register
    def _read(self, read: tiles.ReadTile) -> None:
        context, value = self.context, read.result
        assert read.variable.layout and value.layout
        held = context.tensors[read.variable]
        result = convert(context, held, read.variable.layout, value.layout)
        is_snapshot = result.engine is not held.engine or context.home(value) is held
        context.define(value, result if is_snapshot else result.load())

    @_statement.register
    def _write(self, write: tiles.WriteTile) -> None:
        assert write.variable.layout
        target = self.context.tensors[write.variable]
        if (source := held_as(self.context, write.source, write.variable.layout)) is not target:
            registers.assign(target, source.load() if source.engine is target.engine else source)

    @_statement.register
    def _ring(self, statement: schedule.RingStatement) -> None:
        stages = self.rings[statement.ring]
        if isinstance(statement, schedule.Fetch):
            stages.fetch(statement)
        elif isinstance(statement, schedule.Await):
            stages.wait(statement)
        elif isinstance(stages, ProducedStages):
            assert isinstance(statement, schedule.Release)
            stages.release(statement)
        elif isinstance(statement, schedule.Close):
            stages.close(statement)
        else:
            stages.open()

    @_statement.register
    def _recall(self, recall: schedule.Recall) -> None:
        stages = self.rings[recall.ring]
        assert isinstance(stages, ProducedStages)
        stages.recall(recall)

    @_statement.register
    def _send(self, send: schedule.Send) -> None:
        self._mailboxes[send.mailbox].send(send)

    @_statement.register
    def _receive(self, receive: schedule.Receive) -> None:
        self._mailboxes[receive.mailbox].receive(receive)

    @_statement.register
    def _wait_dots(self, wait: schedule.WaitDots) -> None:
        with cute.region("wait mma"):
            cute.wgmma_wait(wait.pending)
        for value in wait.operands_read:
            self.context.mark(Use([], self.context.buffer_of[value]))

    @_statement.register
    def _turn(self, turn: schedule.Turn) -> None:
        group = cute.warpgroup_idx()
        both = 2 * WARPGROUP_SIZE
        if turn.action == "wait":
            with cute.region("wait turn"):
                cute.barrier_sync(_PING_PONG_BARRIER + group, both)
        elif turn.action == "pass":
            cute.barrier_arrive(_PING_PONG_BARRIER + 1 - group, both)
        else:  # The second lets the first start, which at the end takes the turn that is left over.
            with self.context.trace.only_if(as_expr(group == int(turn.action == "start"))):
                meet = cute.barrier_arrive if turn.action == "start" else cute.barrier_sync
                meet(_PING_PONG_BARRIER, both)
