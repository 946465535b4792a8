"""Barriers, fences, peer memory, and where threads and shared memory are."""

import itertools
from functools import partial

import numpy as np

import cute_py as cute
from cute_py.dsl import typed
from tests.recordings.case import Case, blank, launching, numbered
from tests.recordings.tma import barriers


def positions():
    """Which thread is elected, and how threads and blocks are numbered."""

    @cute.kernel
    def kernel(y):
        thread, block = cute.thread_idx(), cute.block_idx()
        facts = cute.elect_one(), cute.lane_idx(), cute.warp_idx(), cute.warpgroup_idx()
        for i, fact in enumerate((*facts, cute.cluster_rank())):
            y[i, block.y, block.x, thread.z, thread.y, thread.x] = fact

    host = launching(kernel, (8, 6, 4), (4, 2), (2, 2))
    return Case(host, [], [blank((5, 2, 4, 4, 6, 8), "u8")])


def shared_address(size, cluster):
    """Swizzles need dynamic shared memory to start at a multiple of 1024 bytes."""

    @cute.kernel
    def kernel(y):
        y[cute.block_idx().x] = typed(cute.make_smem_tensor(size, "u8").engine.buffer)

    return Case(launching(kernel, 1, 8, cluster), [], [blank(8, "i32")])


def mbarrier_phases():
    """A warp hands rows to two others through one buffer. A fresh barrier passes parity 1."""

    @cute.kernel
    def kernel(x, y):
        (full, empty), shared = barriers(32, 64), cute.make_smem_tensor(32, x.dtype)
        lane, warp = cute.lane_idx(), cute.warp_idx()
        cute.sync_threads()
        for turn in cute.range(5):
            if warp == 0:
                empty.wait((turn + 1) % 2)
                shared[lane] = x[turn, lane]
                full.arrive()
            else:
                full.wait(turn % 2)
                y[warp - 1, turn, lane] = shared[31 - lane]
                empty.arrive()

    return Case(launching(kernel, 96), [numbered((5, 32), "i32")], [blank((2, 5, 32), "i32")])


def named_barriers():
    """One warpgroup gives up registers and hands rows to two that take them."""

    @cute.kernel
    def kernel(x, y):
        shared, thread = cute.make_smem_tensor(128, x.dtype), cute.thread_idx().x % 128
        if cute.warpgroup_idx() == 0:
            cute.set_max_registers(40)
            for turn in range(3):
                if turn:
                    cute.barrier_sync(2, 384)
                shared[thread] = x[turn, thread]
                cute.barrier_arrive(1, 384)
        else:
            cute.set_max_registers(232)
            for turn in range(3):
                cute.barrier_sync(1, 384)
                y[cute.warpgroup_idx() - 1, turn, thread] = shared[127 - thread]
                cute.sync_warpgroup()
                if turn < 2:
                    cute.barrier_arrive(2, 384)

    return Case(launching(kernel, 384), [numbered((3, 128), "i32")], [blank((2, 3, 128), "i32")])


def peer_memory():
    """Store to the next block, add to the first, and load from a block that differs by lane."""

    @cute.kernel
    def kernel(x, y, sums):
        rank, lane = cute.cluster_rank(), cute.lane_idx()
        shared = cute.make_smem_tensor(x[0, ...].layout, x.dtype)
        total = cute.make_smem_tensor(32, x.dtype)
        cute.cluster_arrive(relaxed=True)
        total[lane] = 0
        cute.cluster_wait()
        cute.copy(x[rank, lane, :], cute.peer_tensor(shared, (rank + 1) % 4)[31 - lane, :])
        cute.sync_cluster()
        cute.atomic(cute.peer_tensor(total, 0), lane % 7).add(shared[lane, 1])
        cute.copy(cute.peer_tensor(shared, (rank + lane) % 4)[lane, :], y[rank, lane, :])
        cute.sync_cluster()
        sums[rank, lane] = total[lane]

    outputs = [blank((4, 32, 4), "i32"), blank((4, 32), "i32")]
    return Case(launching(kernel, 32, 4, 4), [numbered((4, 32, 4), "i32")], outputs)


def message(scope, fence):
    """One thread passes a value to another behind a flag: with fences, or release and acquire."""
    block, grid = (64, 1) if scope == "block" else (32, 2)

    @cute.kernel
    def kernel(x, mail, flag, y):
        thread = cute.block_idx().x * 32 + cute.thread_idx().x
        if thread == 0:
            mail[0] = x[0]
            if fence:
                cute.memory_fence(order=fence, scope=scope)
            cute.atomic(flag, 0, order="relaxed" if fence else "release", scope=scope).store(1)
        if thread == 32:
            signal = cute.atomic(flag, 0, order="relaxed" if fence else "acquire", scope=scope)
            while signal.load() == 0:
                pass
            if fence:
                cute.memory_fence(order=fence, scope=scope)
            y[0] = mail[0]

    host = launching(kernel, block, grid, 2 if scope == "cluster" else None)
    return Case(host, [np.int32([42])], [blank(1, "i32"), np.int32([0]), blank(1, "i32")])


def overlapping_launches():
    """Each launch may start early, yet reads what other blocks of the one before it wrote."""
    blocks, launches = 4, 4

    @cute.kernel
    def kernel(x, y):
        block, thread = cute.block_idx().x, cute.thread_idx().x
        y[block, thread] = 3 * x[(block + 1) % blocks, 31 - thread] + block

    @cute.jit
    def host(*tensors):
        for x, y in itertools.pairwise(tensors):
            kernel.launch(x, y, grid=blocks, block=32, overlap=True)

    outputs = [blank((blocks, 32), "i32") for _ in range(launches)]
    return Case(host, [numbered((blocks, 32), "i32")], outputs)


CASES = {
    "overlapping_launches": overlapping_launches,
    "positions": positions,
    "shared_address_small": partial(shared_address, 16, None),
    "shared_address_largest": partial(shared_address, 227 * 1024, None),
    "shared_address_in_cluster": partial(shared_address, 4096, 4),
    "mbarrier_phases": mbarrier_phases,
    "named_barriers": named_barriers,
    "peer_memory": peer_memory,
    "message_block_fence": partial(message, "block", "acq_rel"),
    "message_cluster_release": partial(message, "cluster", None),
    "message_gpu_release": partial(message, "gpu", None),
    "message_system_fence": partial(message, "system", "seq_cst"),
}
