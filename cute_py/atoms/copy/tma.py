"""TMA: one thread has a box of a tensor copied between global and shared memory."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from cute_py.atoms.instruction import FENCE, Effects, Instruction
from cute_py.hardware import FEATURES, Space
from cute_py.tensor import DType

MAX_RANK = 5
MAX_BOX_EXTENT = 256
MAX_EXTENT = 2**31
"""The driver encodes twice as much, but a coordinate is an int32."""
STRIDE_LIMIT = 2**40

PREFETCH_MAP = Instruction(
    "tma_prefetch_map", "prefetch.tensormap [$map];", requires=FEATURES["tma"], effects=Effects()
)
STORE_COMMIT = Instruction(
    "tma_store_commit", "cp.async.bulk.commit_group;", requires=FEATURES["tma"], effects=FENCE
)
_STORE_EFFECTS = Effects(
    reads={"src": Space.SHARED},
    writes={"map": Space.GLOBAL},
    proxy="async",
    completion="bulk_group",
)
EVICTION_POLICIES = {"normal": 0, "first": 0x12F0 << 48, "last": 0x14F0 << 48}
"""How soon the L2 cache lets go of the data, as `createpolicy` encodes that."""


@dataclass(frozen=True)
class TensorMapFormat:
    """The static part of a tensor map. Its dimensions run from the innermost outwards."""

    dtype: DType
    box: tuple[int, ...]
    swizzle_bytes: int
    """32, 64 or 128; 0 for no swizzle."""

    @property
    def rank(self) -> int:
        """The number of the tensor's dimensions."""
        return len(self.box)

    @property
    def box_bytes(self) -> int:
        """What one instruction moves."""
        return self.dtype.bytes_of(math.prod(self.box))


@functools.cache
def load(rank: int, multicast: bool, evict: str = "normal") -> Instruction:
    """Copy the box at `x0`, `x1`... of `map` to `dst`, and count its bytes on `barrier`.

    A multicast does both in each block of the cluster whose bit is set in `mask`.
    """
    qualifier, policy = cache_hint(evict)
    ptx = (
        f"cp.async.bulk.tensor.{rank}d.{load_space(multicast)}.global.mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster' * multicast}{qualifier} [$dst], {box_operand(rank)}, [$barrier]"
        f"{', $mask' * multicast}{policy};"
    )
    variant = f"{rank}d{'_multicast' * multicast}"
    return Instruction(
        "tma_load", ptx, requires=FEATURES["tma"], variant=variant, effects=load_effects(multicast)
    )


@functools.cache
def store(rank: int, evict: str = "normal") -> Instruction:
    """Copy `src` to the box at `x0`, `x1`... of `map`."""
    qualifier, policy = cache_hint(evict)
    ptx = (
        f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group{qualifier} "
        f"{box_operand(rank)}, [$src]{policy};"
    )
    return Instruction(
        "tma_store", ptx, requires=FEATURES["tma"], variant=f"{rank}d", effects=_STORE_EFFECTS
    )


def store_wait(pending: int, read: bool) -> Instruction:
    """Wait for all but this thread's newest `pending` groups: to be written, or just `read`."""
    return Instruction(
        "tma_store_wait",
        f"cp.async.bulk.wait_group{'.read' * read} {pending};",
        {"pending": pending, "read": read},
        requires=FEATURES["tma"],
        variant=f"{'read_' * read}{pending}",
        effects=Effects(waits_for="bulk_group", pending=pending),
    )


def load_effects(multicast: bool) -> Effects:
    """Return the effects of a load from `map` to `dst`."""
    return Effects(
        reads={"map": Space.GLOBAL},
        writes={"dst": Space.CLUSTER if multicast else Space.SHARED},
        proxy="async",
        completion="mbarrier",
    )


def load_space(multicast: bool) -> str:
    """Return a load's destination. On sm_120 the cluster's costs a call into the driver."""
    return "shared::cluster" if multicast else "shared::cta"


def cache_hint(evict: str) -> tuple[str, str]:
    """Return the qualifier and the last operand that give an eviction policy."""
    policy = EVICTION_POLICIES[evict]
    return (".L2::cache_hint", f", {policy:#x}") if policy else ("", "")


def box_operand(rank: int) -> str:
    """Return the operand that names a map and a place in it."""
    return f"[$map, {{{', '.join(f'$x{i}' for i in range(rank))}}}]"
