"""Tracing a kernel at its launch: the host's values become its parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from cute_py.atoms import MappedTensor
from cute_py.dsl import (
    KernelTrace,
    MemoryEngine,
    PythonFloat,
    PythonInt,
    Value,
    as_expr,
    as_index,
    map_leaves,
    typed_constants,
)
from cute_py.errors import CuteError, TraceError, tracing_kernel_of, user_line
from cute_py.hardware import has_feature
from cute_py.ir import (
    Const,
    Expr,
    Facts,
    GlobalBuffer,
    Kernel,
    KernelParameter,
    Op,
    Parameter,
    TensorMap,
    subexpressions,
    verify,
    walk,
)
from cute_py.ir.passes import flatten, remove_dead_code, wait_for_previous
from cute_py.runtime.plan.host_api import static
from cute_py.runtime.plan.host_trace import HostBuffer, HostTrace, traced_scalar
from cute_py.runtime.plan.launch_options import LaunchOptions
from cute_py.runtime.plan.overflow import Overflows
from cute_py.runtime.plan.steps import Launch, ParameterSource
from cute_py.runtime.signature.arguments import scalar_key
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.tensor import (
    Declared,
    DType,
    Memory,
    Tensor,
    dlpack,
    float32,
    float64,
    int32,
    int64,
)

Pass = Callable[[Kernel], Kernel | None]


def trace_launch(
    function: Callable[..., object],
    bound: BoundArguments,
    options: LaunchOptions,
    passes: Sequence[Pass] = (),
) -> None:
    """Trace `function` as a kernel, and add its launch to the host function's trace."""
    host = HostTrace.current()
    host.functions += passes
    block = options.block_shape()
    cluster = options.cluster_shape(host.arch)
    grid = options.grid_shape(host, cluster)
    stream = options.stream_handle()

    def attempt(wide: set[Hashable]) -> Overflows:
        launch = Launch(grid, Kernel(function.__name__, host.arch, block, cluster), [], stream)
        return _KernelTracer(host, launch, wide).trace(function, bound)

    overflows = _widened(attempt)
    overflows.check_in_kernel()
    launch = overflows.launch
    verify(launch.kernel)
    parameters = list(launch.kernel.parameters)
    for transform in passes:
        launch.kernel = transform(launch.kernel) or launch.kernel
        if not isinstance(launch.kernel, Kernel) or launch.kernel.parameters != parameters:
            raise TraceError(f"the pass {transform!r} must leave a kernel with the same parameters")
        verify(launch.kernel)
    _drop_unused_doubles(launch)
    if options.overlap and has_feature(host.arch, "dependent_launch"):
        launch.kernel.body = wait_for_previous(launch.kernel.body)
        launch.uses_pdl = True
    host.launches.append(launch)


def _widened(attempt: Callable[[set[Hashable]], Overflows]) -> Overflows:
    """Trace again until all that needs int64 has it. If that fails, assertions have to do."""
    wide: set[Hashable] = set()
    first = latest = attempt(wide)
    try:
        while latest.needs_64_bits:
            wide |= latest.needs_64_bits
            latest = attempt(wide)
    except CuteError:
        return first
    return latest


def _drop_unused_doubles(launch: Launch) -> None:
    """A Python float is passed both as a float32 and as a float64, which few kernels use."""
    kernel = launch.kernel
    unused = {x for x in kernel.parameters if isinstance(x, Parameter) and x.dtype is float64}
    if unused:
        seen: set[Expr] = set()
        for statement in walk(remove_dead_code(flatten(kernel.body, checks=True))):
            for root in statement.expressions():
                unused.difference_update(subexpressions(root, seen))
        kernel.parameters = [x for x in kernel.parameters if x not in unused]
        launch.sources = [x for x in launch.sources if x.parameter not in unused]


class _KernelTracer:
    """One trace of a kernel, with int64 at the lines and variables in `wide`.

    It gives the kernel a parameter for each run-time value in its arguments.
    """

    def __init__(self, host: HostTrace, launch: Launch, wide: set[Hashable]) -> None:
        self._host = host
        self._launch = launch
        self._trace = KernelTrace(launch.kernel, host)
        self._trace.integers.wide = wide
        self._bound: dict[object, object] = {}

    def trace(self, function: Callable[..., object], bound: BoundArguments) -> Overflows:
        values = list(map(self._argument, bound.converted(bound.values), bound.names, bound.static))
        file = function.__code__.co_filename
        with self._trace.activated(), typed_constants(), tracing_kernel_of(file):
            if bound.call(function, values) is not None:
                raise TraceError(
                    f"the kernel {function.__name__} returns a value", "Write results to a tensor."
                )
            self._trace.finish()
        return Overflows(self._host, self._launch, self._trace.integers)

    def _argument(self, value: Any, name: str, is_static: bool) -> object:
        if is_static:
            value = static(value)
        elif isinstance(value, np.generic) or type(value) in (bool, int, float):
            key = scalar_key(value, name)
            value = traced_scalar(as_expr(value, key.dtype), key)
        if isinstance(value, PythonInt) and isinstance(value.expr, Op) and value.dtype is int32:
            value = value if self._fits(value) else PythonInt(as_expr(value, int64))
        if isinstance(value, Value) and isinstance(value.expr, Const):
            return self._scalar(value, name, None)
        return map_leaves(value, lambda leaf: self._leaf(leaf, name), whole=(MappedTensor,))

    def _fits(self, computed: PythonInt) -> bool:
        """Return whether int32 holds a number that a user's host function has worked out."""
        if user_line(in_kernel=True) != user_line():  # a ready kernel's sizes limit its numbers
            return True
        return bool((computed >= int32.min) & (computed <= int32.max))

    def _leaf(self, leaf: object, name: str) -> object:
        if isinstance(leaf, Memory | Declared) or dlpack.is_array(leaf):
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
            own_name = expr.name if isinstance(expr, Parameter) else name
            # The host's exact arithmetic has no limits, but that of a typed integer wraps here.
            is_unlimited = type(leaf) is not PythonInt and expr.facts[:2] == Facts()[:2]
            return self._scalar(leaf, own_name, None if is_unlimited else expr.facts)
        if isinstance(leaf, HostBuffer):
            buffer = GlobalBuffer(name, leaf.dtype)
            self._add(buffer, [], leaf.slot)
            return MemoryEngine(buffer, leaf.dtype, leaf.alignment)
        tensor: Tensor = leaf.tensor
        if not isinstance(tensor.engine, HostBuffer):
            raise TraceError(
                f"`{name}` must be made inside the @cute.jit function, from its arguments"
            )
        tensor_map = TensorMap(name, leaf.format)
        numbers = (tensor.offset, *tensor.shape, *tensor.layout.stride)
        self._add(tensor_map, [as_index(number) for number in numbers], tensor.engine.slot)
        return tensor_map

    def _scalar(self, value: Value, name: str, facts: Facts | None) -> Value:
        if not isinstance(value, PythonFloat):
            return type(value)(self._input(value.expr, name, value.dtype, facts))
        single = self._input(value.expr, name, float32, facts)
        return PythonFloat(single, self._input(value.expr, f"{name}_double", float64, None))

    def _input(self, source: Expr, name: str, dtype: DType, facts: Facts | None) -> Parameter:
        parameter = Parameter(name, dtype, facts)
        self._add(parameter, [source])
        self._trace.examples[parameter] = self._host.example(source)
        return parameter

    def _add(self, parameter: KernelParameter, expressions: list[Expr], slot: int = -1) -> None:
        self._launch.sources.append(ParameterSource(parameter, slot, expressions))
        self._launch.kernel.parameters.append(parameter)
