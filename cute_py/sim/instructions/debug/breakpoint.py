"""Breakpoints: pdb, in a frame that stands at the kernel's line and holds one thread's values."""

import ast
import bdb
import contextlib
import os
from types import FunctionType
from typing import Any

import numpy as np

from cute_py.atoms import Breakpoint
from cute_py.errors import LaunchError, SourceLine
from cute_py.hardware import MBARRIER_BYTES, WARP_SIZE
from cute_py.sim.instructions.sync.mbarrier import describe_barrier
from cute_py.sim.lanes import LANES, Coordinate, first_lane, restrict
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.options import Selection
from cute_py.sim.summary import UNKNOWN_LINE


@model("breakpoint")
def stop_in_debugger(call: Execution, stop: Breakpoint) -> None:
    """Stop if the chosen thread is among the lanes."""
    warp = call.warp
    line = call.site.line or UNKNOWN_LINE
    if os.environ.get("PYTHONBREAKPOINT") == "0" or not _is_chosen_block(call, stop.block):
        return
    # A breakpoint follows the block and thread at which it first stopped.
    followed: dict[object, tuple[Coordinate, int]] = warp.grid.state(dict, "breakpoints")
    key = (line, stop.block, stop.thread)
    block, thread = followed.get(key, (warp.block.index, stop.thread))
    threads = warp.id.index * WARP_SIZE + LANES
    lanes = call.mask if thread is None else restrict(call.mask, threads == thread)
    if lanes is None or block != warp.block.index:
        return
    lane = first_lane(lanes)
    followed[key] = block, int(threads[lane])
    warp.grid.hide_progress()
    banner = f"{warp.grid.kernel.name}: block {block}, thread {threads[lane]}"
    with _Thread(call, lane) as stopped:
        if _debug(banner, _suspended_at(line, stop, stop.variables(stopped))):
            raise bdb.BdbQuit(f"{line}: quit in {banner}. The outputs are partly written.")


def _is_chosen_block(call: Execution, chosen: int | Coordinate | None) -> bool:
    if chosen is None:
        return True
    grid = call.warp.grid.shape
    choice = chosen[0] if isinstance(chosen, tuple) and len(chosen) == 1 else chosen
    try:
        (blocks,) = Selection([choice], grid, (1, 1, 1))
    except LaunchError:
        problem = f"the grid {grid} has no block {chosen} for this breakpoint to stop in"
        raise call.error(problem) from None
    return call.warp.block.index in blocks


class _Thread(contextlib.ExitStack):
    """One lane's view of the operands. Looking is not an access, so no check sees it."""

    def __init__(self, call: Execution, lane: int) -> None:
        super().__init__()
        self._call = call
        self._lane = lane

    def number(self, name: str) -> Any:
        return np.broadcast_to(self._call.value(name), WARP_SIZE)[self._lane].item()

    def registers(self, name: str) -> np.ndarray:
        held = self._call.warp.registers[self._call.site.operands[name].registers]
        return np.broadcast_to(held, (*held.shape[:-1], WARP_SIZE))[..., self._lane].copy()

    def memory(self, name: str, rank: int | None) -> tuple[np.ndarray, int]:
        blocks = self._call.warp.block.cluster.blocks
        if rank is not None and not 0 <= rank < len(blocks):
            return np.zeros(0, np.uint8), 0
        memory, extent, _ = self._call.pointer(name, None if rank is None else blocks[rank])
        return memory.cells[1][extent.low : extent.high], extent.origin - extent.low

    def barrier(self, name: str, index: int) -> str:
        _, extent, _ = self._call.pointer(name)
        return describe_barrier(self._call.warp.block, extent.origin + index * MBARRIER_BYTES)

    def specials(self) -> dict[str, int]:
        warp = self._call.warp
        thread = warp.id.index * WARP_SIZE + self._lane
        rank = warp.block.cluster.blocks.index(warp.block)
        return warp.grid.special_registers(thread, warp.block.index, rank)


def _suspended_at(line: SourceLine, stop: Breakpoint, variables: dict[str, object]) -> Any:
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
