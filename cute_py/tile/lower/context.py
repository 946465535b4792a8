"""What lowering knows as it goes: where each tile is, and the threads that hold tiles."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence

import cute_py as cute
from cute_py import ir
from cute_py.dsl import KernelTrace, MemoryEngine, with_facts
from cute_py.hardware import TMA_TILE_ALIGNMENT, WARP_SIZE
from cute_py.tensor import view
from cute_py.tile.ir.liveness import Node
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts.bits import LANE_BITS, Bit, BitLayout
from cute_py.tile.layouts.public import MemoryLayout
from cute_py.tile.lower import registers
from cute_py.tile.lower.shared_memory import Barrier, Claim, Use
from cute_py.tile.program import Program

TILE_BARRIER = 1
"""The named barrier of the threads that hold tiles, if the block has a producer too."""


class Context:
    """The state of one kernel's lowering."""

    def __init__(self, program: Program, trace: KernelTrace) -> None:
        self.program = program
        self.trace = trace
        self.threads = program.threads
        self.tensors: dict[Node, cute.Tensor] = {}
        """Each tile's registers, or its shared memory."""
        self.converted: ChainMap[Hashable, cute.Tensor] = ChainMap()
        """What has been made of tiles so far, in the bodies that are open."""
        self.buffers: list[ir.SharedBuffer] = []
        """Those that are yet to be placed."""
        self.buffer_of: dict[TileValue, ir.SharedBuffer] = {}
        self.barriers = 0
        """How many have been recorded so far."""
        self.thread: cute.Int = with_facts(cute.thread_idx().x, ir.Facts(0, self.threads - 1))

    @contextlib.contextmanager
    def scope(self, body: list[ir.Statement]) -> Iterator[None]:
        """Record into a nested body."""
        self.converted = self.converted.new_child()
        with self.trace.recording(body):
            yield
        self.converted = self.converted.parents

    def home(self, node: Node) -> cute.Tensor | None:
        """Return the registers that a tile takes turns in with others, if it does."""
        leader = self.program.homes.get(node)
        return None if leader is None else self.registers(leader, "home")

    def registers(self, node: Node, role: str = "own") -> cute.Tensor:
        """Return registers that stay the same whichever statement writes them."""
        assert node.layout
        key = node, role
        if key not in self.trace.singletons:
            self.trace.singletons[key] = cute.make_rmem_tensor(node.layout.count, node.dtype)
            self.trace.singletons[key].engine.registers.name = self.program.kernel.name_of(node)
        tensor: cute.Tensor = self.trace.singletons[key]
        return tensor

    def define(self, value: TileValue, tensor: cute.Tensor) -> None:
        """Give a tile the registers that have been computed for it, in its layout."""
        home = self.home(value)
        if home is not None and home is not tensor:
            registers.assign(home, tensor)
        self.tensors[value] = tensor if home is None else home

    def thread_bit(self, position: int) -> cute.Bool:
        return self.thread & 1 << position != 0

    def thread_index(self, positions: Sequence[int | None], in_warps: bool = False) -> cute.Int:
        """Return the number whose bit `positions[i]` is bit i of the thread's number."""
        total: cute.Int = 0
        pairs = [(i, x) for i, x in enumerate(positions) if x is not None]
        # Neighbouring bits move together.
        for _, run in itertools.groupby(
            enumerate(pairs), lambda x: (x[1][0] - x[0], x[1][1] - x[0])
        ):
            (source, target), *others = (pair for _, pair in run)
            number = (
                self.warp // (1 << source - LANE_BITS) if in_warps else self.thread // (1 << source)
            )
            total += number % (2 << len(others)) * (1 << target)
        return total

    @property
    def warp(self) -> cute.Int:
        """The warp's number, which the assembler knows to be the same in all its lanes."""
        return with_facts(cute.warp_idx(), ir.Facts(0, self.threads // WARP_SIZE - 1))

    def first_place(
        self, threads: Sequence[Bit | None], axis: int, in_warps: bool = False
    ) -> cute.Int:
        """Return the coordinate along `axis` of this thread's first element."""
        return self.thread_index(
            [bit[1] if bit and bit[0] == axis else None for bit in threads], in_warps
        )

    def is_owner(self, layout: BitLayout) -> cute.Bool:
        """Return whether this thread is the first of those that hold the same elements."""
        copies = sum(1 << i for i, bit in enumerate(layout.threads) if bit is None)
        return self.thread & copies == 0 if copies else True

    def barrier(self) -> None:
        """Have the threads that hold tiles wait for each other."""
        self.barriers += 1
        with self.trace.recording(self.mark(Barrier([]))):
            self.meet()

    def meet(self) -> None:
        if self.threads == WARP_SIZE:
            cute.sync_warp()
        elif self.program.producer:
            cute.barrier_sync(TILE_BARRIER, self.threads)
        else:
            cute.sync_threads()

    def mark(self, marker: ir.Group) -> list[ir.Statement]:
        self.trace.record(marker)
        return marker.body

    def new_buffer(
        self, name: str, dtype: cute.DType, size: int, alignment: int = TMA_TILE_ALIGNMENT
    ) -> ir.SharedBuffer:
        """Return shared memory that is placed once its life is known."""
        self.buffers.append(ir.SharedBuffer(name, dtype, 0, size, alignment))
        return self.buffers[-1]

    @contextlib.contextmanager
    def scratch(
        self, layout: MemoryLayout, dtype: cute.DType, owner: Hashable = None
    ) -> Iterator[cute.Tensor]:
        """Give shared memory for the length of a `with` block."""
        buffer = self.new_buffer("scratch", dtype, dtype.bytes_of(cute.cosize(layout)))
        self.mark(Claim([], buffer, owner))
        yield in_buffer(buffer, layout)
        self.mark(Use([], buffer, owner))


def in_buffer(buffer: ir.SharedBuffer, layout: MemoryLayout, offset: cute.Int = 0) -> cute.Tensor:
    return view(MemoryEngine(buffer, buffer.element, buffer.facts.divisor), layout, offset)
