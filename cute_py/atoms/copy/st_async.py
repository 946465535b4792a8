"""`st.async`: a store into another block's shared memory, which counts on an mbarrier there."""

import functools

from cute_py.atoms.instruction import Effects, Instruction
from cute_py.hardware import FEATURES, Space


@functools.cache
def async_store(bits: int) -> Instruction:
    """Write `value`, of 32 or 64 bits, at `address` in block `rank`, and tell its `barrier`."""
    return Instruction(
        "async_store",
        ".reg .b32 remote, signal;\n"
        "mapa.shared::cluster.u32 remote, $address, $rank;\n"
        "mapa.shared::cluster.u32 signal, $barrier, $rank;\n"
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{bits} "
        "[remote], $value, [signal];",
        {"bytes": bits // 8},
        requires=FEATURES["clusters"],
        variant=f"b{bits}",
        effects=Effects(writes={"address": Space.CLUSTER}, completion="mbarrier"),
    )
