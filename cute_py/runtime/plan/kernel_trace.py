"""Tracing a kernel at its launch: the host's values become its parameters."""

from __future__ import annotations

import contextlib
import math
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
    condition,
    map_leaves,
    typed_constants,
)
from cute_py.errors import CuteError, LaunchError, TraceError, tracing_kernel_of, user_line
from cute_py.hardware import FEATURES, has_feature
from cute_py.ir import (
    Const,
    Expr,
    Facts,
    GlobalBuffer,
    Kernel,
    Op,
    Parameter,
    TensorMap,
    subexpressions,
    verify,
    walk,
)
from cute_py.ir.passes import flatten, remove_dead_code, wait_for_previous
from cute_py.runtime.marshalling import ParameterSource
from cute_py.runtime.plan.host_trace import HostBuffer, HostTrace, traced_scalar
from cute_py.runtime.plan.overflow import Overflows
from cute_py.runtime.plan.static import static
from cute_py.runtime.plan.steps import Launch
from cute_py.runtime.signature.arguments import scalar_key
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.streams import as_stream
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
    uint64,
)

Pass = Callable[[Kernel], Kernel | None]

MAX_THREADS = 1024
_MAX_BLOCK_Z = 64
_MAX_CLUSTER = 8


def trace_launch(
    host: HostTrace,
    function: Callable[..., Any],
    passes: Sequence[Pass],
    bound: BoundArguments,
    grid: Any,
    block: Any,
    cluster: Any,
    stream: Any,
    overlap: Any,
) -> Launch:
    """Trace `function` as a kernel, and return the step that launches it."""
    shapes = _block(block), _cluster(cluster, host.arch)
    extents = three_extents(grid, "grid")
    for extent, blocks in zip(extents, shapes[1] or (1, 1, 1), strict=True):
        message = f"the grid's extent {{}} is not a multiple of the cluster's {blocks}"
        host.require(condition(extent % blocks == 0), message, as_index(extent))
    counts, queue = [as_index(extent) for extent in extents], _stream(stream)

    def attempt(wide: set[Hashable]) -> tuple[Launch, Overflows]:
        launch = Launch(counts, Kernel(function.__name__, host.arch, *shapes), [], queue)
        return launch, _trace(host, function, bound, launch, wide)

    wide: set[Hashable] = set()
    launch, overflows = attempt(wide)
    # If the kernel cannot take an int64 there, its assertions have to do.
    with contextlib.suppress(CuteError):
        latest = launch, overflows
        while latest[1].needs_64_bits:
            wide |= latest[1].needs_64_bits
            latest = attempt(wide)
        launch, overflows = latest
    overflows.check_in_kernel()
    kernel, parameters = launch.kernel, list(launch.kernel.parameters)
    verify(kernel)
    for transform in passes:
        launch.kernel = transform(launch.kernel) or launch.kernel
        if not isinstance(launch.kernel, Kernel) or launch.kernel.parameters != parameters:
            raise TraceError(f"the pass {transform!r} must leave a kernel with the same parameters")
        verify(launch.kernel)
    _drop_unused_doubles(launch)
    if overlap and has_feature(host.arch, "dependent_launch"):
        launch.kernel.body, launch.overlaps = wait_for_previous(launch.kernel.body), True
    return launch


def _trace(
    host: HostTrace,
    function: Callable[..., Any],
    bound: BoundArguments,
    launch: Launch,
    wide: set[Hashable],
) -> Overflows:
    """Record the kernel of `launch`, with int64 at the lines and variables in `wide`."""
    kernel, file = launch.kernel, function.__code__.co_filename
    trace = KernelTrace(kernel, host)
    trace.integers.wide = wide
    binder = _Binder(host, trace, launch)
    values = list(map(binder.argument, bound.converted(bound.values), bound.names, bound.static))
    with trace.activated(), typed_constants(), tracing_kernel_of(file):
        if bound.call(function, values) is not None:
            raise TraceError(
                f"the kernel {kernel.name} returns a value", "Write results to a tensor."
            )
        trace.finish()
    return Overflows(host, kernel, trace.integers, launch.grid, binder.inputs)


def _stream(stream: Any) -> Expr | None:
    if stream is None:
        return None
    return (
        as_index(stream, "a stream")
        if isinstance(stream, Value)
        else Const(as_stream(stream), uint64)
    )


def three_extents(value: Any, role: str) -> tuple[Any, Any, Any]:
    """Return one to three integers as (x, y, z)."""
    extents = tuple(value) if isinstance(value, tuple | list) else (value,)
    integers = all(
        isinstance(x, int | np.integer) or (isinstance(x, Value) and x.dtype.is_integer)
        for x in extents
    )
    if not 1 <= len(extents) <= 3 or not integers:
        raise _not_extents(value, extents, role)
    x, y, z, *_ = (*(x if isinstance(x, Value) else int(x) for x in extents), 1, 1)
    return x, y, z


def _not_extents(value: Any, extents: tuple[Any, ...], role: str) -> LaunchError:
    shown, advice = static(value), ""
    if callable(value):
        shown, advice = "a function", "Work it out first, as in `cute.ceil_div(n, 128)`."
    elif dlpack.is_array(value) and not isinstance(value, np.generic):
        shown, advice = "an array", "Use its shape, as in `cute.ceil_div(x.shape, (64, 64))`."
    elif any(isinstance(x, float | np.floating) for x in static(extents)):
        advice = "`/` gives a float. To divide and round up, write `cute.ceil_div(n, 128)`."
    elif any(isinstance(x, tuple) for x in extents):
        advice = "`cute.product_each` gives one integer for each nested mode."
    shown = repr(shown) if isinstance(value, str) else shown
    return LaunchError(f"`{role}` is an integer, or up to three of them, not {shown}", advice)


def _block(block: Any) -> tuple[int, int, int]:
    extents = static(three_extents(block, "block"))
    if min(extents) < 1 or math.prod(extents) > MAX_THREADS or extents[2] > _MAX_BLOCK_Z:
        raise LaunchError(
            f"a block of {extents} has {math.prod(extents)} threads, but it may have 1 to "
            f"{MAX_THREADS}, and {_MAX_BLOCK_Z} along z"
        )
    return extents


def _cluster(cluster: Any, arch: str) -> tuple[int, int, int] | None:
    extents = static(three_extents(1 if cluster is None else cluster, "cluster"))
    if extents == (1, 1, 1):
        return None
    if not has_feature(arch, "clusters"):
        raise LaunchError(f"clusters need {FEATURES['clusters']}, but the target is {arch}")
    if min(extents) < 1 or math.prod(extents) > _MAX_CLUSTER:
        raise LaunchError(f"a cluster has 1 to {_MAX_CLUSTER} blocks, unlike {extents}")
    return extents


class _Double(Parameter):
    """A float argument with all its bits, beside the float32 that most kernels use."""

    __slots__ = ()


def _drop_unused_doubles(launch: Launch) -> None:
    kernel = launch.kernel
    if unused := {x for x in kernel.parameters if isinstance(x, _Double)}:
        seen: set[Expr] = set()
        for statement in walk(remove_dead_code(flatten(kernel.body, checks=True))):
            for root in statement.expressions():
                unused.difference_update(subexpressions(root, seen))
        kernel.parameters = [x for x in kernel.parameters if x not in unused]
        launch.sources = [x for x in launch.sources if x.parameter not in unused]


class _Binder:
    """Gives a kernel a parameter for each run-time value in its arguments."""

    def __init__(self, host: HostTrace, trace: KernelTrace, launch: Launch) -> None:
        self._host, self._trace, self._launch = host, trace, launch
        self._bound: dict[Any, Any] = {}
        self.inputs: dict[Expr, Expr] = {}
        """The host's expression for each number."""

    def argument(self, value: Any, name: str, is_static: bool) -> Any:
        if is_static:
            value = static(value)
        elif type(value) in (bool, int, float) or isinstance(value, np.generic):
            key = scalar_key(value, name)
            value = traced_scalar(as_expr(value, key.dtype), key)
        if isinstance(value, PythonInt) and isinstance(value.expr, Op) and value.dtype is int32:
            value = value if self._fits(value) else PythonInt(as_expr(value, int64))
        if isinstance(value, Value) and isinstance(value.expr, Const):
            return self._number(value, name, None)
        return map_leaves(value, lambda leaf: self._leaf(leaf, name), whole=(MappedTensor,))

    def _fits(self, computed: PythonInt) -> bool:
        """Return whether int32 holds a number that a user's host function has worked out."""
        if user_line(in_kernel=True) != user_line():  # a ready kernel's sizes limit its numbers
            return True
        return bool((computed >= int32.min) & (computed <= int32.max))

    def _leaf(self, leaf: Any, name: str) -> Any:
        if isinstance(leaf, Memory | Declared) or (
            not isinstance(leaf, np.generic) and dlpack.is_array(leaf)
        ):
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

    def _parameter(self, leaf: Value | HostBuffer | MappedTensor, name: str) -> Any:
        if isinstance(leaf, Value):
            expr = leaf.expr
            own_name = expr.name if isinstance(expr, Parameter) else name
            # The host's exact arithmetic has no limits, but that of a typed integer wraps here.
            is_unlimited = type(leaf) is not PythonInt and expr.facts[:2] == Facts()[:2]
            return self._number(leaf, own_name, None if is_unlimited else expr.facts)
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

    def _number(self, value: Value, name: str, facts: Facts | None) -> Value:
        is_float = isinstance(value, PythonFloat)
        parameter = self._input(value.expr, name, float32 if is_float else value.dtype, facts)
        if not is_float:
            return type(value)(parameter)
        return PythonFloat(
            parameter, self._input(value.expr, f"{name}_double", float64, None, _Double)
        )

    def _input(
        self,
        source: Expr,
        name: str,
        dtype: DType,
        facts: Facts | None,
        kind: type[Parameter] = Parameter,
    ) -> Parameter:
        parameter = kind(name, dtype, facts)
        self._add(parameter, [source])
        self.inputs[parameter] = source
        self._trace.examples[parameter] = self._host.example(source)
        return parameter

    def _add(self, parameter: Any, expressions: list[Expr], slot: int = -1) -> None:
        self._launch.sources.append(ParameterSource(parameter, slot, expressions))
        self._launch.kernel.parameters.append(parameter)
