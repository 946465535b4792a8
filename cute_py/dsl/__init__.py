"""The tracer: Python functions run once, and record the program of a kernel."""

from cute_py.dsl.assumptions import assume as assume, require_uniform as require_uniform
from cute_py.dsl.caught_errors import no_refusal_swallowed as no_refusal_swallowed
from cute_py.dsl.collectives.reduce_scan import (
    block_reduce as block_reduce,
    block_scan as block_scan,
    cluster_reduce as cluster_reduce,
    warp_reduce as warp_reduce,
    warp_scan as warp_scan,
)
from cute_py.dsl.collectives.warp import (
    warp_all as warp_all,
    warp_any as warp_any,
    warp_ballot as warp_ballot,
    warp_shuffle as warp_shuffle,
)
from cute_py.dsl.control.loops import RunTimeRange as RunTimeRange, loop_depth as loop_depth
from cute_py.dsl.control.traceable import Traceable as Traceable
from cute_py.dsl.debug.breakpoint import breakpoint as breakpoint
from cute_py.dsl.debug.printf import printf as printf
from cute_py.dsl.exact_integers import (
    OVERFLOWING as OVERFLOWING,
    ExactIntegers as ExactIntegers,
    OverflowCandidate as OverflowCandidate,
)
from cute_py.dsl.memory.global_shared import (
    MemoryEngine as MemoryEngine,
    make_smem_tensor as make_smem_tensor,
    peer_tensor as peer_tensor,
)
from cute_py.dsl.memory.registers import (
    make_fragment_like as make_fragment_like,
    make_rmem_tensor as make_rmem_tensor,
    zeros_like as zeros_like,
)
from cute_py.dsl.memory.vectorize import vector_width as vector_width
from cute_py.dsl.ops.atomic import atomic as atomic, memory_fence as memory_fence
from cute_py.dsl.ops.copy import copy as copy
from cute_py.dsl.ops.gemm import gemm as gemm
from cute_py.dsl.ops.inline_ptx import inline_ptx as inline_ptx
from cute_py.dsl.promotion import (
    common_type as common_type,
    float_type as float_type,
    index_type as index_type,
)
from cute_py.dsl.pytree import (
    CONTAINERS as CONTAINERS,
    IMMUTABLES as IMMUTABLES,
    STATIC_ARGUMENTS as STATIC_ARGUMENTS,
    map_leaves as map_leaves,
)
from cute_py.dsl.state.calls import track_argument as track_argument
from cute_py.dsl.state.guards import Guards as Guards, captured_values as captured_values
from cute_py.dsl.state.session import (
    collect_guards as collect_guards,
    start_tracking as start_tracking,
)
from cute_py.dsl.state.trace_rules import (
    ABSENT as ABSENT,
    is_stateless_class as is_stateless_class,
    is_value_class as is_value_class,
)
from cute_py.dsl.state.tracker import EXTERNAL as EXTERNAL, Provenance as Provenance
from cute_py.dsl.sync.barriers import (
    Mbarrier as Mbarrier,
    barrier_arrive as barrier_arrive,
    barrier_sync as barrier_sync,
    cluster_arrive as cluster_arrive,
    cluster_wait as cluster_wait,
    cp_async_commit as cp_async_commit,
    cp_async_wait as cp_async_wait,
    fence_mbarrier_init as fence_mbarrier_init,
    fence_proxy_async as fence_proxy_async,
    make_mbarriers as make_mbarriers,
    set_max_registers as set_max_registers,
    sync_cluster as sync_cluster,
    sync_threads as sync_threads,
    sync_warp as sync_warp,
    sync_warpgroup as sync_warpgroup,
    tma_store_commit as tma_store_commit,
    tma_store_wait as tma_store_wait,
    wgmma_wait as wgmma_wait,
)
from cute_py.dsl.sync.pipeline import Pipeline as Pipeline
from cute_py.dsl.threads import (
    block_dim as block_dim,
    block_idx as block_idx,
    cluster_dim as cluster_dim,
    cluster_rank as cluster_rank,
    elect_one as elect_one,
    grid_dim as grid_dim,
    lane_idx as lane_idx,
    thread_idx as thread_idx,
    warp_idx as warp_idx,
    warpgroup_idx as warpgroup_idx,
)
from cute_py.dsl.trace import (
    KernelTrace as KernelTrace,
    Trace as Trace,
    active as active,
    any_trace as any_trace,
    at_kernel_end as at_kernel_end,
    chosen_arch as chosen_arch,
    in_kernel as in_kernel,
    source_line as source_line,
    target as target,
)
from cute_py.dsl.values import (
    PythonFloat as PythonFloat,
    PythonInt as PythonInt,
    Value as Value,
    as_expr as as_expr,
    as_index as as_index,
    condition as condition,
    dtype_of as dtype_of,
    following_python as following_python,
    in_working_type as in_working_type,
    is_python_number as is_python_number,
    is_scalar as is_scalar,
    operate as operate,
    select as select,
    typed as typed,
    typed_constants as typed_constants,
    with_facts as with_facts,
)
from cute_py.dsl.variables import Var as Var
