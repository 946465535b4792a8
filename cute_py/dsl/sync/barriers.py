"""Barriers of warps, blocks and clusters; fences; and waits for asynchronous groups."""

from cute_py.atoms import Instruction, barrier as sync, cp_async, mbarrier, setmaxnreg, tma, wgmma
from cute_py.dsl.threads import warpgroup_idx
from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import as_expr
from cute_py.errors import TraceError
from cute_py.hardware import NAMED_BARRIERS, REGISTER_UNIT, WARP_SIZE, WARPGROUP_SIZE
from cute_py.layout import Int
from cute_py.tensor import int32

_LAST_BARRIER = NAMED_BARRIERS - 1


def sync_threads() -> None:
    """Wait for all threads of the block, and see what they wrote."""
    kernel_trace("cute.sync_threads").call(sync.SYNC_THREADS)


def sync_warp() -> None:
    """Wait for all lanes of the warp, and see what they wrote."""
    kernel_trace("cute.sync_warp").call(sync.SYNC_WARP)


def sync_warpgroup() -> None:
    """Wait for the 128 threads of the warpgroup. Warpgroup g uses the named barrier 15 - g."""
    kernel_trace("cute.sync_warpgroup")
    barrier_sync(_LAST_BARRIER - warpgroup_idx(), WARPGROUP_SIZE)


def sync_cluster() -> None:
    """Wait for all threads of the cluster, and see what they wrote."""
    kernel_trace("cute.sync_cluster")
    cluster_arrive()
    cluster_wait()


def cluster_arrive(*, relaxed: bool = False) -> None:
    """Arrive at the cluster's barrier. If `relaxed`, earlier writes are not published."""
    kernel_trace("cute.cluster_arrive").call(sync.cluster_arrive(bool(relaxed)))


def cluster_wait() -> None:
    """Wait until all threads of the cluster have arrived."""
    kernel_trace("cute.cluster_wait").call(sync.CLUSTER_WAIT)


def barrier_sync(barrier: Int, threads: Int) -> None:
    """Wait until `threads` threads have come to the named `barrier`, from 0 to 15.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def hand_over(x):
    ...     shared, lane = cute.make_smem_tensor(32, x.dtype), cute.lane_idx()
    ...     if cute.warp_idx() == 0:
    ...         shared[lane] = lane
    ...         cute.barrier_arrive(1, 64)
    ...     else:
    ...         cute.barrier_sync(1, 64)
    ...         x[lane] = shared[31 - lane]
    >>> hand_over.launch(x := np.zeros(32, np.int32), grid=1, block=64)
    >>> x[:3].tolist()
    [31, 30, 29]
    """
    _named_barrier(kernel_trace("cute.barrier_sync"), sync.BARRIER_SYNC, barrier, threads)


def barrier_arrive(barrier: Int, threads: Int) -> None:
    """Count towards the `threads` of the named `barrier`, without waiting."""
    _named_barrier(kernel_trace("cute.barrier_arrive"), sync.BARRIER_ARRIVE, barrier, threads)


def _named_barrier(trace: KernelTrace, kind: Instruction, barrier: Int, threads: Int) -> None:
    if isinstance(barrier, int) and not 0 <= barrier <= _LAST_BARRIER:
        raise TraceError(f"named barriers go from 0 to {_LAST_BARRIER}, so there is no {barrier}")
    block = trace.kernel.threads
    if isinstance(threads, int) and (threads % WARP_SIZE or not 0 < threads < block + WARP_SIZE):
        raise TraceError(
            f"a barrier counts whole warps of this block of {block}, not {threads} threads"
        )
    trace.call(kind, id=as_expr(barrier, int32), threads=as_expr(threads, int32))


def fence_proxy_async(*, shared_only: bool = False) -> None:
    """Order this thread's accesses to memory with later ones by TMA and wgmma.

    It covers other blocks' shared memory and, unless `shared_only`, global memory, if the kernel
    may use those through both proxies.
    """
    fence = sync.FENCE_PROXY_ASYNC if shared_only else sync.FENCE_PROXY_ASYNC_GLOBAL
    kernel_trace("cute.fence_proxy_async").call(fence)


def fence_mbarrier_init() -> None:
    """Publish this thread's mbarrier initialisations, ahead of a block or cluster barrier."""
    kernel_trace("cute.fence_mbarrier_init").call(mbarrier.INIT_FENCE)


def cp_async_commit() -> None:
    """Close a group of this thread's asynchronous copies; it may be empty."""
    kernel_trace("cute.cp_async_commit").call(cp_async.COMMIT)


def cp_async_wait(pending: int = 0) -> None:
    """Wait for all but the newest `pending` groups of this thread's asynchronous copies.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def swap(x):
    ...     shared, i = cute.make_smem_tensor(2, x.dtype), cute.thread_idx().x
    ...     source, target = cute.local_tile(x, 1, i), cute.local_tile(shared, 1, i)
    ...     cute.copy(cute.atoms.async_copy(x.dtype, 32), source, target)
    ...     cute.cp_async_commit()
    ...     cute.cp_async_wait()
    ...     cute.sync_warp()
    ...     x[i] = shared[1 - i]
    >>> swap.launch(x := np.float32([1, 2]), grid=1, block=2)
    >>> x.tolist()
    [2.0, 1.0]
    """
    kernel_trace("cute.cp_async_wait").call(cp_async.wait(_group_count(pending)))


def wgmma_wait(pending: int = 0) -> None:
    """Wait for all but this warpgroup's newest `pending` calls of `gemm`.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def square(c, mma):
    ...     ones = cute.make_smem_tensor(cute.make_smem_layout((64, 16), "f16"), "f16")
    ...     cute.local_partition(ones, cute.Layout((64, 2)), cute.thread_idx().x).fill(1)
    ...     cute.fence_proxy_async()
    ...     cute.sync_warpgroup()
    ...     thread = mma.get_slice(cute.thread_idx().x)
    ...     mine = thread.partition_C(cute.local_tile(c, (64, 64), (0, 0)))
    ...     acc = cute.zeros_like(mine)
    ...     cute.gemm(mma, acc, thread.partition_A(ones), thread.partition_B(ones), acc)
    ...     cute.wgmma_wait()
    ...     mine.store(acc)
    >>> mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 64))
    >>> square.launch(c := np.zeros((1, 2), np.float32), mma, grid=1, block=128)
    >>> c.tolist()
    [[16.0, 16.0]]
    """
    kernel_trace("cute.wgmma_wait").call(wgmma.wait(_group_count(pending)))


def tma_store_commit() -> None:
    """Close a group of this thread's TMA stores."""
    kernel_trace("cute.tma_store_commit").call(tma.STORE_COMMIT)


def tma_store_wait(pending: int = 0, *, read: bool = False) -> None:
    """Wait for all but this thread's newest `pending` groups of TMA stores.

    With `read`, only until their source may be overwritten. `atoms.bulk_reduce` has an example.
    """
    kernel_trace("cute.tma_store_wait").call(tma.store_wait(_group_count(pending), bool(read)))


def _group_count(pending: object) -> int:
    if not isinstance(pending, int) or pending < 0:
        raise TraceError(f"`pending` is a Python int from 0 up, not {pending!r}")
    return int(pending)


def set_max_registers(count: int) -> None:
    """Give each thread of this warpgroup `count` registers, out of the block's fixed pool.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def specialised():
    ...     if cute.warpgroup_idx() == 0:
    ...         cute.set_max_registers(40)  # a producer needs few
    ...     else:
    ...         cute.set_max_registers(232)
    >>> specialised.launch(grid=1, block=384)
    """
    trace = kernel_trace("cute.set_max_registers")
    if not isinstance(count, int) or count not in range(24, 257, REGISTER_UNIT):
        raise TraceError(f"a thread has 24 to 256 registers, in steps of 8, not {count!r}")
    if trace.kernel.threads % WARPGROUP_SIZE:
        raise TraceError(f"a block of {trace.kernel.threads} threads is not made of warpgroups")
    at_entry = setmaxnreg.registers_at_entry(trace.kernel.sm_threads)
    trace.call(setmaxnreg.set_max_registers(count, count > at_entry))
