"""Sharing out an SM: how many blocks are to fit, and how many stages each then has room for."""

from __future__ import annotations

import cute_py as cute
from cute_py.hardware import (
    MAX_THREAD_REGISTERS,
    SM_REGISTERS,
    WARP_SIZE,
    WARPS_PER_GROUP,
    sm_limits,
)
from cute_py.pipeline import MIN_STAGES
from cute_py.tile.ir.liveness import register_pressure
from cute_py.tile.ir.statements import ToShared, tile_statements
from cute_py.tile.program import Program

MOST_REGISTERS = 240
"""That a producer can leave to each of the other threads."""
_SPARE_REGISTERS = 32  # for addresses, indices and values on their way
_SPARE_BYTES = 2048  # for barriers, the partial results of reductions, and alignment
_MOST_BLOCKS = 4
_ENOUGH_STAGES = 3
_MOST_STAGES = 8
_USUAL_STAGES = 4


def registers_needed(program: Program) -> int:
    """Estimate the registers of a thread that holds tiles."""
    return min(
        register_pressure(program.body, program.threads) + _SPARE_REGISTERS, MAX_THREAD_REGISTERS
    )


def register_limit(threads: int) -> int:
    return min(SM_REGISTERS // threads, MAX_THREAD_REGISTERS)


def tile_registers(program: Program) -> int:
    """Return how many registers of a thread its tiles may take at once."""
    return min(register_limit(program.threads), MOST_REGISTERS) - _SPARE_REGISTERS


def blocks_by_registers(program: Program, threads: int) -> int:
    """Estimate how many blocks of `threads` an SM has registers and threads for."""
    each_quarter = SM_REGISTERS // WARPS_PER_GROUP // (WARP_SIZE * registers_needed(program))
    limits = sm_limits(program.target.arch)
    warps = min(each_quarter * WARPS_PER_GROUP, limits.threads // WARP_SIZE)
    return max(min(warps * WARP_SIZE // threads, limits.blocks), 1)


def shared_bytes_for(program: Program, blocks: int) -> int:
    """Return what each of so many blocks of an SM may have."""
    limits = sm_limits(program.target.arch)
    return limits.shared_bytes // blocks - limits.reserved_bytes


def stages_that_fit(program: Program, stage_bytes: int, other_bytes: int, blocks: int = 1) -> int:
    copies = (x.result.shared for x in tile_statements(program.body) if isinstance(x, ToShared))
    taken = program.kernel.shared_bytes + sum(x.bytes for x in copies if x) + other_bytes
    room = shared_bytes_for(program, blocks) - taken - _SPARE_BYTES - program.held_back
    return room // max(stage_bytes, 1)


def choose_stages(program: Program, threads: int, stage_bytes: int, other_bytes: int) -> int:
    """Return the stages of a loop, in a block of `threads`.

    Blocks that share an SM hide each other's waits, prologues and epilogues, which stages do not.
    """
    if program.options.stages:
        return program.options.stages
    most = min(blocks_by_registers(program, threads), _MOST_BLOCKS)
    for blocks in range(most, 1, -1):
        fitting = stages_that_fit(program, stage_bytes, other_bytes, blocks)
        if fitting >= (MIN_STAGES if blocks == 2 else _ENOUGH_STAGES):
            return min(fitting, _USUAL_STAGES)
    return cute.math.clamp(stages_that_fit(program, stage_bytes, other_bytes), 1, _MOST_STAGES)
