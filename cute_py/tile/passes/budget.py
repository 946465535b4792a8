"""Sharing out an SM: how many blocks are to fit, and how many stages each then has room for."""

from __future__ import annotations

import cute_py as cute
from cute_py.atoms import setmaxnreg
from cute_py.hardware import (
    MAX_THREAD_REGISTERS,
    REGISTER_UNIT,
    WARP_SIZE,
    WARPGROUP_SIZE,
    WARPS_PER_GROUP,
    sm_limits,
)
from cute_py.pipeline import MIN_STAGES
from cute_py.tile.ir.liveness import register_pressure
from cute_py.tile.ir.statements import ToShared, tile_statements
from cute_py.tile.program import Program

FEWEST_REGISTERS = 24
_MOST_REGISTERS = 240
_SPARE_REGISTERS = 32  # for addresses, indices and values on their way
_MARGIN = 16  # registers, since a spill costs more than another block gains
_SPARE_BYTES = 2048  # for barriers, the partial results of reductions, and alignment
_MOST_BLOCKS = 4
_ENOUGH_STAGES = 3
_MOST_STAGES = 8
_USUAL_STAGES = 4


def registers_needed(program: Program) -> int:
    """Estimate the registers of a thread that holds tiles."""
    tiles = register_pressure(program.body, program.threads) + program.reserved_registers
    return min(tiles + _SPARE_REGISTERS, MAX_THREAD_REGISTERS)


def even_share(threads: int, blocks: int) -> int:
    """Return the registers of each thread if an SM has `blocks`. Each quarter holds whole warps."""
    warps = cute.ceil_div(blocks * cute.ceil_div(threads, WARP_SIZE), WARPS_PER_GROUP)
    return setmaxnreg.registers_at_entry(warps * WARPGROUP_SIZE)


def traded_share(threads: int, blocks: int, kept: int = FEWEST_REGISTERS) -> int:
    """Return the registers of `threads` that take all but `kept` from a producer's warpgroup."""
    whole = threads + WARPGROUP_SIZE
    pool = setmaxnreg.registers_at_entry(blocks * whole) * whole - WARPGROUP_SIZE * kept
    return min(pool // threads // REGISTER_UNIT * REGISTER_UNIT, _MOST_REGISTERS)


def register_limit(program: Program, blocks: int, has_producer: bool) -> int:
    """Return the most registers that a thread which holds tiles can have."""
    even = even_share(program.threads + WARP_SIZE * has_producer, blocks)
    can_trade = has_producer and program.target.has("setmaxnreg")
    return max(even, traded_share(program.threads, blocks)) if can_trade else even


def tile_registers(program: Program) -> int:
    """Return how many registers of a thread its tiles may take at once."""
    limit = register_limit(program, program.blocks, bool(program.producer))
    return min(limit, _MOST_REGISTERS) - _SPARE_REGISTERS


def blocks_by_registers(program: Program, has_producer: bool) -> int:
    """Estimate how many blocks an SM has registers and threads for."""
    limits = sm_limits(program.target.arch)
    most = min(limits.threads // (program.threads + WARP_SIZE * has_producer), limits.blocks)
    needed = registers_needed(program) + _MARGIN
    fitting = (x for x in range(most, 1, -1) if register_limit(program, x, has_producer) >= needed)
    return next(fitting, 1)


def shared_bytes_for(program: Program, blocks: int) -> int:
    """Return what each of so many blocks of an SM may have."""
    limits = sm_limits(program.target.arch)
    return limits.shared_bytes // blocks - limits.reserved_bytes


def stages_that_fit(program: Program, stage_bytes: int, other_bytes: int, blocks: int = 1) -> int:
    copies = (x.result.shared for x in tile_statements(program.body) if isinstance(x, ToShared))
    taken = program.kernel.shared_bytes + sum(x.bytes for x in copies if x) + other_bytes
    room = shared_bytes_for(program, blocks) - taken - _SPARE_BYTES - program.held_back
    return room // max(stage_bytes, 1)


def choose_stages(
    program: Program, has_producer: bool, stage_bytes: int, other_bytes: int
) -> tuple[int, int]:
    """Return the stages of a loop, and the blocks of an SM that they leave room for.

    Blocks that share an SM hide each other's waits, prologues and epilogues, which stages do not.
    """
    asked = program.options.stages
    for blocks in range(min(blocks_by_registers(program, has_producer), _MOST_BLOCKS), 1, -1):
        fitting = stages_that_fit(program, stage_bytes, other_bytes, blocks)
        if fitting >= (asked or (MIN_STAGES if blocks == 2 else _ENOUGH_STAGES)):
            return asked or min(fitting, _USUAL_STAGES), blocks
    fitting = stages_that_fit(program, stage_bytes, other_bytes)
    return asked or min(max(fitting, 1), _MOST_STAGES), 1
