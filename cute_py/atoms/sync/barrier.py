"""Barriers of warps, blocks and clusters, and the proxy fence."""

from __future__ import annotations

from cute_py.atoms.instruction import Instruction
from cute_py.hardware import FEATURES

SYNC_THREADS = Instruction("sync_threads", "bar.sync 0;")
SYNC_WARP = Instruction("sync_warp", "bar.warp.sync 0xffffffff;")
BARRIER_SYNC = Instruction("barrier_sync", "bar.sync $id, $threads;")
BARRIER_ARRIVE = Instruction("barrier_arrive", "bar.arrive $id, $threads;")
CLUSTER_WAIT = Instruction(
    "cluster_wait", "barrier.cluster.wait.aligned;", requires=FEATURES["clusters"]
)
# The barrier inside reductions. Unlike the plain one, it needs every thread at the same call.
BLOCK_COLLECTIVE = Instruction("block_collective", "bar.sync 0;")
FENCE_PROXY_ASYNC = Instruction(
    "fence_proxy_async", "fence.proxy.async.shared::cta;", requires=FEATURES["tma"]
)


def cluster_arrive(relaxed: bool) -> Instruction:
    """Arrive at the cluster's barrier. Unless `relaxed`, this publishes earlier writes."""
    return Instruction(
        "cluster_arrive",
        f"barrier.cluster.arrive{'.relaxed' * relaxed}.aligned;",
        {"relaxed": relaxed},
        requires=FEATURES["clusters"],
        variant="relaxed" * relaxed,
    )
