"""Breakpoints: pdb, in a frame that stands at the kernel's line and holds one thread's values."""

from __future__ import annotations

import ast
import bdb
import contextlib
import math
import os
from types import FunctionType
from typing import Any

import numpy as np

from cute_py.atoms import Stop
from cute_py.errors import SourceLine
from cute_py.hardware import MBARRIER_BYTES, WARP_SIZE
from cute_py.sim.instructions.sync.mbarrier import describe_barrier
from cute_py.sim.lanes import LANES, first, restrict
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.selection import Coordinate, coordinate_of
from cute_py.sim.summary import UNKNOWN_LINE


class _Followed(dict[Any, tuple[Coordinate, int]]):
    """The block and thread at which each breakpoint of a launch first stopped."""


@model("breakpoint")
def stop_in_debugger(call: Execution, stop: Stop) -> None:
    """Stop if the chosen thread is among the lanes."""
    warp, line = call.warp, call.site.line or UNKNOWN_LINE
    grid = warp.block.cluster.grid
    if os.environ.get("PYTHONBREAKPOINT") == "0" or not _is_chosen_block(call, stop.block):
        return
    followed, key = grid.state(_Followed), (line, stop.block, stop.thread)
    block, thread = followed.get(key, (warp.block.index, stop.thread))
    threads = warp.index * WARP_SIZE + LANES
    lanes = call.mask if thread is None else restrict(call.mask, threads == thread)
    if lanes is None or block != warp.block.index:
        return
    lane = first(lanes)[-1]
    followed[key] = block, int(threads[lane])
    grid.progress.close()
    banner = f"{warp.block.cluster.kernel.name}: block {block}, thread {threads[lane]}"
    with _Thread(call, lane) as stopped:
        if _debug(banner, _suspended_at(line, stop, stop.variables(stopped))):
            raise bdb.BdbQuit(f"{line}: quit in {banner}. The outputs are partly written.")


def _is_chosen_block(call: Execution, chosen: Any) -> bool:
    if chosen is None:
        return True
    block = call.warp.block
    grid = block.cluster.grid.shape
    if isinstance(chosen, tuple) and len(chosen) > 1:
        wanted, own, extents = (*chosen, 0)[:3], block.index, grid
    else:
        x, y, z = block.index
        wanted = chosen if isinstance(chosen, tuple) else (chosen,)
        own, extents = (x + grid[0] * (y + grid[1] * z),), (math.prod(grid),)
    if not all(-n <= i < n for i, n in zip(wanted, extents, strict=True)):
        raise call.error(f"the grid {grid} has no block {chosen} for this breakpoint to stop in")
    return own == tuple(i % n for i, n in zip(wanted, extents, strict=True))


class _Thread(contextlib.ExitStack):
    """One lane's view of the operands. Looking is not an access, so no check sees it."""

    def __init__(self, call: Execution, lane: int) -> None:
        super().__init__()
        self._call, self._lane = call, lane

    def number(self, name: str) -> Any:
        return np.broadcast_to(self._call.value(name), WARP_SIZE)[self._lane].item()

    def registers(self, name: str) -> Any:
        held = self._call.warp.registers[self._call.site.operands[name].registers]
        return np.broadcast_to(held, (*held.shape[:-1], WARP_SIZE))[..., self._lane].copy()

    def memory(self, name: str, rank: int | None) -> tuple[Any, int]:
        blocks = self._call.warp.block.cluster.blocks
        if rank is not None and not 0 <= rank < len(blocks):
            return np.zeros(0, np.uint8), 0
        memory, extent, _ = self._call.pointer(name, None if rank is None else blocks[rank])
        return memory.cells[1][extent.low : extent.high], extent.origin - extent.low

    def barrier(self, name: str, index: int) -> str:
        _, extent, _ = self._call.pointer(name)
        return describe_barrier(self._call.warp.block, extent.origin + index * MBARRIER_BYTES)

    def specials(self) -> dict[str, int]:
        warp, block = self._call.warp, self._call.warp.block
        number = warp.index * WARP_SIZE + int(self._lane)
        vectors = {
            "tid": coordinate_of(number, block.cluster.kernel.block),
            "ctaid": block.index,
            "nctaid": block.cluster.grid.shape,
        }
        found = {f"{name}.{'xyz'[i]}": v[i] for name, v in vectors.items() for i in range(3)}
        return found | {"cluster_ctarank": block.cluster.blocks.index(block)}


def _suspended_at(line: SourceLine, stop: Stop, variables: dict[str, Any]) -> Any:
    """Return a generator that waits at `line`. Its frame has no callers for pdb to show."""
    module = ast.parse(f"def kernel({', '.join(variables)}): yield")
    for node in ast.walk(module):
        number = stop.first_line if isinstance(node, ast.FunctionDef) else line.number
        vars(node).update(lineno=number, end_lineno=number, col_offset=0, end_col_offset=0)
    namespace: dict[str, Any] = {}
    exec(compile(module, line.file, "exec"), namespace)
    code = namespace["kernel"].__code__.replace(co_name=stop.function)
    # As globals too, since a comprehension at the prompt does not see locals.
    generator = FunctionType(code, stop.globals | variables)(*variables.values())
    next(generator)
    return generator


def _debug(banner: str, generator: Any) -> bool:
    """Run pdb in the generator's frame, and return whether it was told to quit."""
    import pdb  # slow to import, and a notebook replaces its `Pdb`

    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    debugger.message(banner)
    debugger.interaction(generator.gi_frame, None)
    return debugger.quitting
