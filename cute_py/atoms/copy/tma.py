"""TMA's instructions, which copy a box of a tensor map between global and shared memory."""

import functools

from cute_py.atoms.copy.eviction import cache_hint
from cute_py.atoms.instruction import FENCE, Effects, Instruction
from cute_py.hardware import FEATURES, Space

_instruction = functools.partial(Instruction, requires=FEATURES["tma"])
_MAP = {"map": Space.GLOBAL}

PREFETCH_MAP = _instruction("tma_prefetch_map", "prefetch.tensormap [$map];", effects=Effects())
PREFETCH_BYTES = _instruction(
    "bulk_prefetch", "cp.async.bulk.prefetch.L2.global [$address], $size;", effects=Effects()
)
STORE_COMMIT = _instruction("tma_store_commit", "cp.async.bulk.commit_group;", effects=FENCE)
HAS_ELEMENTS = "tensor has elements"
"""An operand of a store that its PTX does not name: whether no extent of the tensor is 0."""


@functools.cache
def load(rank: int, multicast: bool, evict: str = "normal") -> Instruction:
    """Copy the box at `x0`, `x1`... of `map` to `dst`, and count its bytes on `barrier`.

    A multicast does both in each block of the cluster whose bit is set in `mask`.
    """
    qualifier, policy = cache_hint(evict)
    # Only a multicast names `shared::cluster`, which on sm_120 costs a call into the driver.
    space = "shared::cluster" if multicast else "shared::cta"
    opcode = f"cp.async.bulk.tensor.{rank}d.{space}.global.mbarrier::complete_tx::bytes"
    operands = f"[$dst], {box_operand(rank)}, [$barrier]"
    variant = f"{rank}d"
    if multicast:
        opcode += ".multicast::cluster"
        operands += ", $mask"
        variant += "_multicast"
    writes = {"dst": Space.CLUSTER if multicast else Space.SHARED}
    effects = Effects(reads=_MAP, writes=writes, proxy="async", completion="mbarrier")
    ptx = f"{opcode}{qualifier} {operands}{policy};"
    return _instruction("tma_load", ptx, variant=variant, effects=effects)


@functools.cache
def prefetch(rank: int) -> Instruction:
    """Bring the box at `x0`, `x1`... of `map` into the L2 cache.

    That cache is coherent, so this reads nothing that the program could see.
    """
    ptx = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global {box_operand(rank)};"
    return _instruction("tma_prefetch", ptx, variant=f"{rank}d", effects=Effects())


@functools.cache
def store(rank: int, evict: str = "normal") -> Instruction:
    """Copy `src` to the box at `x0`, `x1`... of `map`."""
    qualifier, policy = cache_hint(evict)
    opcode = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    ptx = f"{opcode}{qualifier} {box_operand(rank)}, [$src]{policy};"
    reads = {"src": Space.SHARED}
    effects = Effects(reads=reads, writes=_MAP, proxy="async", completion="bulk_group")
    return _instruction("tma_store", ptx, variant=f"{rank}d", effects=effects)


def store_wait(pending: int, read: bool) -> Instruction:
    """Wait for all but this thread's newest `pending` groups: to be written, or just `read`."""
    return _instruction(
        "tma_store_wait",
        f"cp.async.bulk.wait_group{'.read' if read else ''} {pending};",
        {"pending": pending, "read": read},
        variant=f"read_{pending}" if read else str(pending),
        effects=Effects(waits_for="bulk_group", pending=pending),
    )


def box_operand(rank: int) -> str:
    """Return the operand that names a tensor map and a box's coordinates."""
    return f"[$map, {{{', '.join(f'$x{i}' for i in range(rank))}}}]"
