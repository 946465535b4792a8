"""The mbarrier: eight bytes of shared memory that count arrivals and bytes, phase by phase."""

from cute_py.atoms.instruction import FENCE, Effects, Instruction
from cute_py.hardware import FEATURES, Space

MAX_COUNT = (1 << 20) - 1

_LOCAL = {"barrier": Space.SHARED}
_REMOTE = {"barrier": Space.CLUSTER}
_UPDATE = Effects(reads=_LOCAL, writes=_LOCAL, atomic=True, orders_memory=True)


def _instruction(name: str, ptx: str, effects: Effects = _UPDATE, until: str = "") -> Instruction:
    return Instruction(
        f"mbarrier_{name}", ptx, requires=FEATURES["mbarrier"], effects=effects, until=until
    )


INIT = _instruction(
    "init", "mbarrier.init.shared::cta.b64 [$barrier], $arrivals;", Effects(writes=_LOCAL)
)
INIT_FENCE = _instruction("init_fence", "fence.mbarrier_init.release.cluster;", FENCE)
ARRIVE = _instruction("arrive", "mbarrier.arrive.shared::cta.b64 _, [$barrier];")
EXPECT = _instruction("expect", "mbarrier.expect_tx.shared::cta.b64 [$barrier], $bytes;")
ARRIVE_EXPECT = _instruction(
    "arrive_expect", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $bytes;"
)
# Without `.release.cluster`, which costs a GPU-wide fence, this publishes no data to the peer.
ARRIVE_REMOTE = _instruction(
    "arrive_remote",
    ".reg .b32 remote;\n"
    "mapa.shared::cluster.u32 remote, $barrier, $rank;\n"
    "mbarrier.arrive.shared::cluster.b64 _, [remote];",
    Effects(reads=_REMOTE, writes=_REMOTE, atomic=True, orders_memory=True),
)
WAIT = _instruction(
    "wait",
    "mbarrier.try_wait.parity.shared::cta.b64 $done, [$barrier], $parity;",
    Effects(reads=_LOCAL, orders_memory=True, waits_for="mbarrier"),
    until="done",
)
