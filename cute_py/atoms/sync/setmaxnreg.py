"""`setmaxnreg`: warpgroups move registers through their block's pool."""

from cute_py.atoms.instruction import Effects, Instruction
from cute_py.hardware import FEATURES, MAX_THREAD_REGISTERS, REGISTER_UNIT, SM_REGISTERS


def set_max_registers(count: int, increase: bool) -> Instruction:
    """Give registers back to the block's pool, or wait until more can be taken from it."""
    return Instruction(
        "set_max_registers",
        f"setmaxnreg.{'inc' if increase else 'dec'}.sync.aligned.u32 {count};",
        {"count": count, "increase": increase},
        requires=FEATURES["setmaxnreg"],
        variant=str(count),
        effects=Effects(convergent="warpgroup", resizes_registers=True),
    )


def registers_at_entry(threads: int) -> int:
    """Return the registers per thread with which a block starts if it uses `setmaxnreg`."""
    return min(SM_REGISTERS // threads, MAX_THREAD_REGISTERS) // REGISTER_UNIT * REGISTER_UNIT
