"""Tracing a launch: its options are checked, and the host's values become kernel parameters."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cute_py import ir
from cute_py.atoms import MappedTensor
from cute_py.dsl import (
    KernelTrace,
    MemoryEngine,
    PythonFloat,
    PythonInt,
    TraceAgain,
    Value,
    as_expr,
    as_index,
    condition,
    map_leaves,
    retraced_for_switches,
    typed_constants,
)
from cute_py.errors import PACKAGE, CuteError, LaunchError, TraceError, tracing_kernel_of, user_line
from cute_py.hardware import FEATURES, MAX_BLOCK_THREADS, MAX_CLUSTER_SIZE, has_feature
from cute_py.ir.passes import Cloner, flatten, lower_marks, remove_dead_code, wait_for_previous
from cute_py.layout import Int
from cute_py.runtime.codegen import CURRENT_STREAM
from cute_py.runtime.driver import Triple
from cute_py.runtime.plan.host_api import static
from cute_py.runtime.plan.host_trace import HostBuffer, HostTrace, traced_scalar
from cute_py.runtime.plan.overflow import Overflows
from cute_py.runtime.plan.steps import LaunchStep, ParameterSource
from cute_py.runtime.signature.arguments import scalar_key
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.stream_order import as_stream
from cute_py.tensor import (
    ArrayEngine,
    DeclaredEngine,
    DType,
    Tensor,
    dlpack,
    float32,
    float64,
    int32,
    int64,
    uint64,
)

Pass = Callable[[ir.Kernel], ir.Kernel | None]

_MAX_BLOCK_Z = 64
# In a signature the grid comes apart, since numbers in a tuple would be static.
_IS_STATIC = dict.fromkeys(("grid_x", "grid_y", "grid_z", "stream"), False)
_IS_STATIC |= dict.fromkeys(("block", "cluster", "overlap", "cooperative"), True)
_ROUND_UP = "`/` gives a float. To divide and round up, write `cute.ceil_div(n, 128)`."


class LaunchOptions(NamedTuple):
    """A launch's own keywords, or None. `overlap` asks for programmatic dependent launch (PDL)."""

    grid: object
    block: object
    cluster: object
    stream: object
    overlap: object
    cooperative: object

    def normalized(self) -> LaunchOptions:
        """Return the options with three extents for each shape. The block may stay None."""
        return self._replace(
            grid=three_extents(self.grid, "grid"),
            block=None if self.block is None else three_extents(self.block, "block"),
            cluster=three_extents(self.cluster or 1, "cluster"),
        )

    def before(self, bound: BoundArguments) -> BoundArguments:
        """Return a kernel's arguments behind these options, as a signature holds them."""
        grid = self.grid if isinstance(self.grid, tuple | list) else [self.grid]
        fixed = self.block, self.cluster, self.overlap, self.cooperative
        return BoundArguments(
            (*(*grid, 1, 1)[:3], self.stream, *fixed, *bound.values),
            (*_IS_STATIC, *bound.names),
            (*_IS_STATIC.values(), *bound.static),
        )

    @staticmethod
    def split(values: Sequence[object]) -> tuple[LaunchOptions, Sequence[object]]:
        """Undo `before`: return the options, and the values of the kernel's arguments."""
        grid_x, grid_y, grid_z, stream, block, cluster, overlap, cooperative, *own = values
        grid = grid_x, grid_y, grid_z
        return LaunchOptions(grid, block, cluster, stream, overlap, cooperative), own

    def grid_shape(self, host: HostTrace, cluster: Triple | None) -> list[ir.Expr]:
        """Return the blocks of the grid, which may differ between calls."""
        extents = three_extents(self.grid, "grid")
        for extent, blocks in zip(extents, cluster or (1, 1, 1), strict=True):
            message = f"the grid's extent {{}} is not a multiple of the cluster's {blocks}"
            host.require(condition(extent % blocks == 0), message, as_index(extent))
        return [as_index(extent) for extent in extents]

    def stream_handle(self) -> ir.Expr:
        if isinstance(self.stream, Value):
            return as_index(self.stream, "a stream")
        return CURRENT_STREAM if self.stream is None else ir.Const(as_stream(self.stream), uint64)

    def block_shape(self) -> Triple:
        """Return the threads of a block, which are static."""
        extents: Triple = static(three_extents(self.block, "block"))
        threads = math.prod(extents)
        if min(extents) < 1 or threads > MAX_BLOCK_THREADS or extents[2] > _MAX_BLOCK_Z:
            raise LaunchError(
                f"a block of {extents} has {threads} threads, but it may have 1 to "
                f"{MAX_BLOCK_THREADS}, and {_MAX_BLOCK_Z} along z"
            )
        return extents

    def cluster_shape(self, arch: str) -> Triple | None:
        """Return the blocks of a cluster, which are static, or None for a launch without."""
        given = 1 if self.cluster is None else self.cluster
        extents: Triple = static(three_extents(given, "cluster"))
        if extents == (1, 1, 1):
            return None
        if not has_feature(arch, "clusters"):
            raise LaunchError(f"clusters need {FEATURES['clusters']}, but the target is {arch}")
        if min(extents) < 1 or math.prod(extents) > MAX_CLUSTER_SIZE:
            raise LaunchError(f"a cluster has 1 to {MAX_CLUSTER_SIZE} blocks, unlike {extents}")
        return extents


def three_extents(value: object, role: str) -> tuple[Int, Int, Int]:
    """Return one to three integers as (x, y, z)."""
    given = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(given) <= 3:
        raise LaunchError(f"`{role}` is one to three integers, not {static(tuple(given))}")
    extents = [1, 1, 1]
    for axis, extent in enumerate(given):
        if isinstance(extent, int | np.integer):
            extent = int(extent)
        elif not (isinstance(extent, Value) and extent.dtype.is_integer):
            problem, advice = _not_an_extent(extent)
            raise LaunchError(f"`{role}` is one to three integers, but one is {problem}", advice)
        extents[axis] = extent
    return extents[0], extents[1], extents[2]


def _not_an_extent(value: object) -> tuple[str, str]:
    """Return what a value is, and the way to an integer."""
    if callable(value):
        return "a function", "Work it out first, as in `cute.ceil_div(n, 128)`."
    if dlpack.is_array(value):
        return "an array", "Use its shape, as in `cute.ceil_div(x.shape, (64, 64))`."
    shown = static(value)
    problem = f"a {value.dtype if isinstance(value, Value) else type(value).__name__}, {shown!r}"
    if isinstance(value, tuple):
        return problem, "`cute.product_each` gives one integer for each nested mode."
    return problem, _ROUND_UP if isinstance(shown, float | np.floating) else ""


def trace_launch(
    function: Callable[..., object],
    bound: BoundArguments,
    options: LaunchOptions,
    passes: Sequence[Pass] = (),
) -> None:
    """Trace `function` as a kernel, and add its launch to the host function's trace."""
    HostTrace.current().functions += passes
    add_launch(trace_kernel(function, bound, options).launch, options, passes)


def trace_kernel(
    function: Callable[..., object],
    bound: BoundArguments,
    options: LaunchOptions,
    finish: Callable[[KernelTrace], None] = KernelTrace.finish,
) -> KernelTracer:
    """Trace `function` as a kernel. Its integers are exact, unless they are checked in it."""
    host = HostTrace.current()
    block = options.block_shape()
    cluster = options.cluster_shape(host.arch)
    grid = options.grid_shape(host, cluster)
    stream = options.stream_handle()
    widened: dict[Hashable, Callable[[object], object]] = {}

    def attempt(wide: set[Hashable]) -> tuple[KernelTracer, Overflows]:
        while True:
            empty_kernel = ir.Kernel(function.__name__, host.arch, block, cluster)
            tracer = KernelTracer(host, LaunchStep(grid, empty_kernel, [], stream))
            tracer.trace.integers.wide = wide
            tracer.trace.widened = widened
            with contextlib.suppress(TraceAgain):
                return tracer, tracer.run(function, bound, finish)

    tracer, overflows = retraced_for_switches(lambda: _with_exact_integers(attempt))
    overflows.check_in_kernel()
    return tracer


def add_launch(launch: LaunchStep, options: LaunchOptions, passes: Sequence[Pass] = ()) -> None:
    """Add the launch of a complete kernel to the host function's trace."""
    host = HostTrace.current()
    ir.verify(launch.kernel)
    parameters = list(launch.kernel.parameters)
    for transform in passes:
        launch.kernel = transform(launch.kernel) or launch.kernel
        if not isinstance(launch.kernel, ir.Kernel) or launch.kernel.parameters != parameters:
            raise TraceError(f"the pass {transform!r} must leave a kernel with the same parameters")
        ir.verify(launch.kernel)
    _drop_unused_doubles(launch)
    launch.kernel.cooperative |= bool(options.cooperative)
    # A cooperative grid may need the whole GPU, so it cannot start beside the previous kernel.
    may_overlap = not launch.kernel.cooperative and has_feature(host.arch, "dependent_launch")
    if options.overlap and may_overlap:
        launch.kernel.body = wait_for_previous(launch.kernel.body)
        launch.uses_pdl = True
    if host.marking:
        launch.kernel, launch.marks = lower_marks(launch.kernel, host.marking.lane)
    host.launches.append(launch)


def _with_exact_integers(
    attempt: Callable[[set[Hashable]], tuple[KernelTracer, Overflows]],
) -> tuple[KernelTracer, Overflows]:
    """Trace again until all that needs int64 has it. If that fails, assertions have to do."""
    wide: set[Hashable] = set()
    first = latest = attempt(wide)
    try:
        while needed := latest[1].needs_64_bits:
            wide |= needed
            latest = attempt(wide)
    except CuteError:
        return first
    return latest


def _drop_unused_doubles(launch: LaunchStep) -> None:
    """A Python float is passed both as a float32 and as a float64, which few kernels use."""
    kernel = launch.kernel
    unused = {x for x in kernel.parameters if isinstance(x, ir.Parameter) and x.dtype is float64}
    if unused:
        seen: set[ir.Expr] = set()
        for statement in ir.walk(remove_dead_code(flatten(kernel.body, checks=True))):
            for root in statement.expressions():
                unused.difference_update(ir.subexpressions(root, seen))
        kernel.parameters = [x for x in kernel.parameters if x not in unused]
        launch.sources = [x for x in launch.sources if x.parameter not in unused]


class KernelTracer:
    """One trace of a kernel, which gets a parameter for each run-time value in its arguments."""

    def __init__(self, host: HostTrace, launch: LaunchStep) -> None:
        self._host = host
        self.launch = launch
        self.trace = KernelTrace(launch.kernel, host)
        self._bound: dict[object, object] = {}

    def run(
        self,
        function: Callable[..., object],
        bound: BoundArguments,
        finish: Callable[[KernelTrace], None],
    ) -> Overflows:
        values = list(map(self.argument, bound.converted(bound.values), bound.names, bound.static))
        self._argument_count, self._bound_count = len(self.launch.sources), len(self._bound)
        is_wrapper = function.__code__.co_filename.startswith(PACKAGE)  # as of a tile kernel
        file = (inspect.unwrap(function) if is_wrapper else function).__code__.co_filename
        with self.trace.activated(), typed_constants(), tracing_kernel_of(file):
            if bound.call(function, values) is not None:
                raise TraceError(
                    f"the kernel {function.__name__} returns a value", "Write results to a tensor."
                )
            finish(self.trace)
        return Overflows(self._host, self.launch, self.trace.integers)

    def restart(self, kernel: ir.Kernel) -> KernelTrace:
        """Return a trace that records the launch's kernel anew, as a compiler lowers it.

        Parameters that an earlier attempt has added are dropped.
        """
        del self.launch.sources[self._argument_count :]
        parameters = [x.parameter for x in self.launch.sources]
        kernel.parameters = [*parameters, *kernel.workspaces]
        kernel.shared = list(kernel.shared)
        kernel.written = set(kernel.written)
        self._bound = dict(itertools.islice(self._bound.items(), self._bound_count))
        self.launch.kernel = kernel
        return KernelTrace(kernel, self._host)

    def on_host(self, expr: ir.Expr) -> Int | None:
        """Return the host's value for an integer of the kernel, unless only the kernel knows it."""
        known = {x.parameter: x.values[0] for x in self.launch.sources if x.slot < 0}
        symbols = (x for x in ir.subexpressions(expr, set()) if isinstance(x, ir.Symbol))
        if not all(x in known for x in symbols):
            return None
        value = Cloner(known).expr(expr)
        return int(value.value) if isinstance(value, ir.Const) else PythonInt(value)

    def base_tensor(self, buffer: ir.GlobalBuffer) -> Tensor | None:
        """Return the host's tensor of the whole array behind a pointer parameter."""
        slots = (x.slot for x in self.launch.sources if x.parameter is buffer)
        return next((self._host.base_tensors[slot] for slot in slots), None)

    def argument(self, value: Any, name: str, is_static: bool = False) -> Any:
        """Return what the kernel gets for a value of the host's."""
        if is_static:
            value = static(value)
        elif isinstance(value, np.generic) or type(value) in (bool, int, float):
            key = scalar_key(value, name)
            value = traced_scalar(as_expr(value, key.dtype), key)
        if isinstance(value, PythonInt) and isinstance(value.expr, ir.Op) and value.dtype is int32:
            value = value if self._fits(value) else PythonInt(as_expr(value, int64))
        if isinstance(value, Value) and isinstance(value.expr, ir.Const):
            return self._scalar(value, name, None)
        return map_leaves(value, lambda leaf: self._leaf(leaf, name), whole=(MappedTensor,))

    def _fits(self, computed: PythonInt) -> bool:
        """Return whether int32 holds a number that a user's host function has worked out."""
        if user_line(in_kernel=True) != user_line():  # a ready kernel's sizes limit its numbers
            return True
        return bool((computed >= int32.min) & (computed <= int32.max))

    def _leaf(self, leaf: object, name: str) -> object:
        if isinstance(leaf, ArrayEngine | DeclaredEngine) or dlpack.is_array(leaf):
            raise TraceError(
                f"`{name}` is an array that the host function was not given",
                "Pass it as an argument, or allocate it with cute.empty.",
            )
        if not isinstance(leaf, Value | HostBuffer | MappedTensor):
            return leaf
        key = (type(leaf), leaf.expr) if isinstance(leaf, Value) else leaf
        if key not in self._bound:
            self._bound[key] = self._parameter(leaf, name)
        return self._bound[key]

    def _parameter(self, leaf: Value | HostBuffer | MappedTensor, name: str) -> object:
        if isinstance(leaf, Value):
            expr = leaf.expr
            own_name = expr.name if isinstance(expr, ir.Parameter) else name
            # The host's exact arithmetic has no limits, but that of a typed integer wraps here.
            is_unlimited = type(leaf) is not PythonInt and expr.facts[:2] == ir.Facts()[:2]
            return self._scalar(leaf, own_name, None if is_unlimited else expr.facts)
        if isinstance(leaf, HostBuffer):
            buffer = ir.GlobalBuffer(name, leaf.dtype)
            self._add(buffer, [], leaf.slot)
            return MemoryEngine(buffer, leaf.dtype, leaf.alignment)
        tensor: Tensor = leaf.tensor
        if not isinstance(tensor.engine, HostBuffer):
            raise TraceError(
                f"`{name}` must be made inside the @cute.jit function, from its arguments"
            )
        tensor_map = ir.TensorMap(name, leaf.format)
        numbers = (tensor.offset, *tensor.shape, *tensor.layout.stride)
        self._add(tensor_map, [as_index(number) for number in numbers], tensor.engine.slot)
        return tensor_map

    def _scalar(self, value: Value, name: str, facts: ir.Facts | None) -> Value:
        if not isinstance(value, PythonFloat):
            return type(value)(self._input(value.expr, name, value.dtype, facts))
        single = self._input(value.expr, name, float32, facts)
        return PythonFloat(single, self._input(value.expr, f"{name}_double", float64, None))

    def _input(
        self, source: ir.Expr, name: str, dtype: DType, facts: ir.Facts | None
    ) -> ir.Parameter:
        parameter = ir.Parameter(name, dtype, facts)
        self._add(parameter, [source])
        self.trace.examples[parameter] = self._host.example(source)
        return parameter

    def _add(
        self, parameter: ir.KernelParameter, expressions: list[ir.Expr], slot: int = -1
    ) -> None:
        self.launch.sources.append(ParameterSource(parameter, slot, expressions))
        self.launch.kernel.parameters.insert(len(self.launch.sources) - 1, parameter)
