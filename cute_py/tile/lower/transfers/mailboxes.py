"""Numbers that the consumers compute from tiles, on their way to the producer."""

from __future__ import annotations

import cute_py as cute
from cute_py import ir
from cute_py.dsl import PipelineState, condition, initialise, typed
from cute_py.tile.ir.schedule import Receive, Send
from cute_py.tile.lower.context import Context


class Mailbox:
    """A pipeline of one stage, which the first consumer fills and the producer empties."""

    def __init__(self, context: Context, dtype: cute.DType) -> None:
        self._context = context
        self._slot = cute.make_smem_tensor(1, dtype)
        barriers = cute.make_mbarriers(2)
        initialise({barriers: 1}, across_cluster=False)
        self._full, self._empty = barriers[0], barriers[1]
        self._write = PipelineState("write", 1, 1)
        self._read = PipelineState("read", 1, 0)

    def send(self, statement: Send) -> None:
        _, parity = self._write.advance()
        with self._context.trace.only_if(condition(self._context.thread == 0)):
            self._empty.wait(parity)
            self._slot[0] = typed(statement.number)
            self._full.arrive()

    def receive(self, statement: Receive) -> None:
        _, parity = self._read.advance()
        self._full.wait(parity)
        number = cute.Var(self._slot[0], statement.result.dtype)
        self._context.trace.record(ir.Read(statement.result, number.registers))
        self._empty.arrive()
