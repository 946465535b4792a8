"""The tracer: Python functions run once, and record the program of a kernel."""

# mypy: implicit-reexport
from cute_py.dsl.assumptions import assume, check_uniform, require_uniform
from cute_py.dsl.caught_errors import no_refusal_swallowed
from cute_py.dsl.collectives.grid_barrier import sync_grid
from cute_py.dsl.collectives.partials import send_to_block
from cute_py.dsl.collectives.reduce_scan import (
    block_reduce,
    block_scan,
    cluster_reduce,
    warp_reduce,
    warp_scan,
)
from cute_py.dsl.collectives.warp import warp_all, warp_any, warp_ballot, warp_shuffle
from cute_py.dsl.combining import combine, conformed
from cute_py.dsl.control.loops import RunTimeRange as range, loop_depth
from cute_py.dsl.control.switching import retraced_for_switches
from cute_py.dsl.control.traceable import Traceable, traceable
from cute_py.dsl.debug.breakpoint import breakpoint
from cute_py.dsl.debug.printf import printf
from cute_py.dsl.exact_integers import OVERFLOWING, ExactIntegers, OverflowCandidate
from cute_py.dsl.memory.elements import check_indices, for_each
from cute_py.dsl.memory.global_shared import MemoryEngine, make_smem_tensor, peer_tensor, workspace
from cute_py.dsl.memory.registers import (
    RegisterEngine,
    element_at,
    fits_fragments,
    fragment,
    make_fragment_like,
    make_rmem_tensor,
    packed,
    set_element,
    transform,
    zeros_like,
)
from cute_py.dsl.memory.vectorize import vector_width
from cute_py.dsl.ops.atomic import atomic, memory_fence
from cute_py.dsl.ops.copy import copy, prefetch
from cute_py.dsl.ops.gemm import gemm
from cute_py.dsl.ops.inline_ptx import inline_ptx
from cute_py.dsl.promotion import common_type, default_float_type, float_type, index_type
from cute_py.dsl.pytree import CONTAINERS, IMMUTABLES, STATIC_ARGUMENTS, TUPLES, map_leaves
from cute_py.dsl.regions import region
from cute_py.dsl.state.calls import track_argument
from cute_py.dsl.state.guards import Guards, captured_values
from cute_py.dsl.state.session import collect_guards, start_tracking
from cute_py.dsl.state.trace_rules import ABSENT, is_stateless_class, is_value_class
from cute_py.dsl.state.tracker import EXTERNAL, Provenance
from cute_py.dsl.sync.barriers import (
    barrier_arrive,
    barrier_sync,
    cluster_arrive,
    cluster_wait,
    cp_async_commit,
    cp_async_wait,
    fence_mbarrier_init,
    fence_proxy_async,
    set_max_registers,
    sync_cluster,
    sync_threads,
    sync_warp,
    sync_warpgroup,
    tma_store_commit,
    tma_store_wait,
    wgmma_wait,
)
from cute_py.dsl.sync.mbarrier import Mbarrier, initialise, make_mbarriers
from cute_py.dsl.sync.pipeline import Pipeline, PipelineState
from cute_py.dsl.threads import (
    block_dim,
    block_idx,
    cluster_dim,
    cluster_rank,
    elect_one,
    grid_dim,
    lane_idx,
    thread_idx,
    warp_idx,
    warpgroup_idx,
)
from cute_py.dsl.trace import (
    KernelTrace,
    Marking,
    Trace,
    TraceAgain,
    active,
    any_trace,
    at_kernel_end,
    changed_settings,
    chosen_settings,
    in_kernel,
    kernel_trace,
    settings,
    source_line,
    target,
)
from cute_py.dsl.values import (
    PythonFloat,
    PythonInt,
    Value,
    as_expr,
    as_index,
    condition,
    dtype_of,
    following_python,
    in_working_type,
    is_python_number,
    is_scalar,
    operate,
    select,
    typed,
    typed_constants,
    with_facts,
)
from cute_py.dsl.variables import Var
