"""How many threads a block has, unless its launch says."""

from __future__ import annotations

import math

import cute_py as cute
from cute_py import ir
from cute_py.hardware import (
    MAX_BLOCK_THREADS,
    MAX_THREAD_REGISTERS,
    SM_REGISTERS,
    WARP_SIZE,
    Target,
)
from cute_py.ir.passes import Body
from cute_py.tile.ir.liveness import register_pressure, words
from cute_py.tile.ir.statements import Dot, WriteTile, tile_statements
from cute_py.tile.layouts.bits import padded
from cute_py.tile.layouts.mma import wanted_threads
from cute_py.tile.layouts.public import TileLayout, tiler_and_tv
from cute_py.tile.program import Program

_ELEMENTS_PER_THREAD = 32
_MOST_CARRIED_WORDS = 208  # of a thread, which needs its other registers for operands
_MOST_LIVE_WORDS = 224  # beside which it needs addresses and indices
_FEWEST_THREADS = 2 * WARP_SIZE


def choose_threads(body: Body, target: Target) -> int:
    """Return the size that suits the products and pinned layouts, or else the largest tile."""
    largest = wanted = demanded = 0
    is_pinned = False
    rows = math.gcd(*(x.sizes[0] for x in tile_statements(body) if isinstance(x, Dot)))
    for statement in tile_statements(body):
        sizes = (math.prod(padded(x.shape)) for x in statement.tiles())
        largest = max(largest, *sizes, 0)
        pin = getattr(statement, "pin", None)
        if pin is not None and not isinstance(pin, TileLayout):  # which follows the block
            wanted = max(wanted, cute.size(tiler_and_tv(pin)[1], 0))
            is_pinned = True
        if isinstance(statement, Dot):
            wanted = max(wanted, wanted_threads(statement.sizes, statement.a.dtype, target, rows))
            demanded = max(demanded, WARP_SIZE * math.prod(statement.warps or [0]))
    if wanted and not is_pinned:
        wanted = max(wanted, *padded((_carried_words(body) // _MOST_CARRIED_WORDS + 1,)))
    wanted = wanted or largest // _ELEMENTS_PER_THREAD
    return min(demanded or max(wanted, _FEWEST_THREADS), MAX_BLOCK_THREADS)


def needs_more_threads(program: Program) -> bool:
    """Return whether the tiles, in their layouts, would spill while the SM has registers left."""
    has_room = 2 * program.threads * MAX_THREAD_REGISTERS <= SM_REGISTERS
    return has_room and register_pressure(program.body, program.threads) > _MOST_LIVE_WORDS


def is_free(body: Body) -> bool:
    """Return whether no statement asks for a layout, or for an arrangement of warps."""
    statements = tile_statements(body)
    return not any(
        getattr(x, "pin", None) is not None or (isinstance(x, Dot) and x.warps) for x in statements
    )


def _carried_words(body: Body) -> int:
    """Return the most words that a loop carries, as in the accumulators of several products."""
    loops = (x for x in ir.walk(body) if isinstance(x, ir.For | ir.Loop))
    writes = ((x for x in tile_statements(loop.body) if isinstance(x, WriteTile)) for loop in loops)
    return max((sum(words(y, 1) for y in {x.variable for x in own}) for own in writes), default=0)
