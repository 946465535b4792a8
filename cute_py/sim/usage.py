"""What a kernel's instructions can do, which decides how it is scheduled and what is tracked."""

import functools
from collections import defaultdict

from cute_py import ir
from cute_py.hardware import MBARRIER_BYTES, WARPGROUP_SIZE, Space
from cute_py.layout import ceil_div
from cute_py.sim.races.events import Row, SyncScope
from cute_py.sim.races.mbarrier import TIMELINES
from cute_py.sim.races.shadow import Usage, shadowed_spans

_ARRIVAL_ROWS = (Row.EXECUTED, Row.INIT_FENCED, Row.SHARED_DONE)


class KernelUsage:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.buffers: defaultdict[object, Usage] = defaultdict(Usage)
        """The key None stands for any shared memory."""
        self.read: set[object] = set()
        """The buffers whose contents it may use."""
        self.rows: set[Row] = set()
        self.wgmma_operands: set[ir.Registers] = set()
        self.width = 1
        """The most values that one thread has in one statement."""
        self._barriers: set[ir.SharedBuffer] = set()
        self._used: set[ir.Expr] = set()
        calls = []
        for statement in ir.walk(kernel.body):
            for root in statement.expressions():
                list(ir.subexpressions(root, self._used))  # which adds them
            if isinstance(statement, ir.ForEach):
                self.width = max(self.width, statement.count)
            elif isinstance(statement, ir.Call):
                calls.append(statement)
        for call in calls:
            self._note_memory(call)
            self._note_rows(call)
        self.shared_spans = self._shared_spans(kernel)
        """By where they start: the parts of shared memory that no buffer reaches across."""
        polls = [call for call in calls if self.polls(call)]
        self.has_polls = bool(polls)
        self.blocks_contend = any(not isinstance(_address(x), ir.SharedBuffer) for x in polls)
        """Whether a block can tell which others are resident."""
        barriers = sum(buffer.bytes for buffer in self._barriers) // MBARRIER_BYTES
        self.block_timelines: int = TIMELINES * barriers
        if barriers or self.wgmma_operands:
            self.block_timelines += ceil_div(kernel.threads, WARPGROUP_SIZE)

    def polls(self, call: ir.Call) -> bool:
        """Return whether an instruction may read what another thread writes at the same time."""
        instruction, effects = call.instruction, call.instruction.effects
        user = instruction.options.get("user")
        if not (user.synchronises if user else effects.atomic) or not _address(call):
            return False
        if instruction.options.get("order") in ("acquire", "acq_rel") or not effects.writes:
            return bool(instruction.outputs)  # what it acquires matters, used or not
        return bool(call.written_storage()) or not self._used.isdisjoint(call.results())

    def _shared_spans(self, kernel: ir.Kernel) -> dict[int, Usage]:
        spans = {}
        for low, high in shadowed_spans((x.start, x.start + x.bytes) for x in kernel.shared):
            inside = [self.buffers[x] for x in kernel.shared if low <= x.start < high]
            spans[low] = functools.reduce(Usage.join, inside, self.buffers[None])
        return spans

    def _note_memory(self, call: ir.Call) -> None:
        instruction, effects = call.instruction, call.instruction.effects
        is_users = "user" in instruction.options
        usage = Usage(
            is_asynchronous="rank" in call.operands or bool(effects.completion and not is_users),
            is_polled=is_users or bool(effects.atomic and instruction.outputs),
            has_plain_accesses=is_users or not effects.atomic,
            narrowest_scope=SyncScope[instruction.options.get("scope", "gpu").upper()],
        )
        for name in call.operands:
            anywhere = [None] if name in effects.reads or name in effects.writes else []
            for buffer in call.candidates_of(name) or anywhere:
                self.buffers[buffer] = self.buffers[buffer].join(usage)
                if effects.may_read(name) or effects.atomic:
                    self.read.add(buffer)
                if isinstance(buffer, ir.SharedBuffer) and name == "barrier":
                    self._barriers.add(buffer)
        if effects.completion == "wgmma_group" and not is_users:
            self.wgmma_operands.update(call.storage())

    def _note_rows(self, call: ir.Call) -> None:
        effects = call.instruction.effects
        if effects.convergent == "cluster" or "barrier" in call.operands:
            self.rows.update(_ARRIVAL_ROWS)
        if effects.completion == "cp_async_group":
            self.rows.update((Row.COPIED, Row.COPIES_PROXY_FENCED))
        if effects.completion == "bulk_group":
            self.rows.update((Row.BULK_READ, Row.BULK_WRITTEN))
        spaces = {*effects.reads.values(), *effects.writes.values()}
        if effects.proxy == "async" or effects.completion == "mbarrier":
            self.rows.add(Row.PROXY_FENCED)
            self.rows.update([Row.GLOBAL_PROXY_FENCED] if Space.GLOBAL in spaces else [])
        if "rank" in call.operands and "barrier" not in call.operands:
            self.rows.update((*_ARRIVAL_ROWS, Row.PEER_PROXY_FENCED))


def _address(call: ir.Call) -> ir.Buffer | None:
    """Return a buffer that its first address may point into."""
    addresses = (x for x in call.operands.values() if isinstance(x, ir.Address))
    return next((x.candidates[0] for x in addresses), None)
