"""The L2 cache's eviction priorities."""

from dataclasses import replace

from cute_py.atoms.instruction import Hint, Instruction, check_choice
from cute_py.hardware import FEATURES

EVICTION_POLICIES = {"normal": 0, "first": 0x12F0 << 48, "last": 0x14F0 << 48}
"""As `createpolicy` encodes them."""


def check_eviction(evict: str) -> None:
    """Refuse a word that names no eviction priority."""
    check_choice("`evict`", evict, EVICTION_POLICIES)


def cache_hint(evict: str) -> tuple[str, str]:
    """Return the qualifier and the last operand that give an eviction policy."""
    policy = EVICTION_POLICIES[evict]
    return (".L2::cache_hint", f", {policy:#x}") if policy else ("", "")


def with_eviction(instruction: Instruction, evict: str) -> Instruction:
    """Return an `ld`, `st` or `cp.async` of global memory, hinted on the targets that can be."""
    check_eviction(evict)
    if evict == "normal":
        return instruction
    qualifier, policy = cache_hint(evict)
    hinted = instruction.ptx.replace(".global", f".global{qualifier}").replace(";", f"{policy};")
    hint = Hint(FEATURES["cache_hints"], hinted)
    return replace(instruction, hint=hint, variant=f"{instruction.variant}_evict_{evict}")
