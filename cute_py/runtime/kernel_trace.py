"""Tracing a kernel at its launch: the host's values become its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cute_py.atoms.arch import capability
from cute_py.atoms.tma_copy import MappedTensor
from cute_py.dsl import tree
from cute_py.dsl.memory import MemoryEngine
from cute_py.dsl.trace import KernelTrace
from cute_py.dsl.values import Value, as_expr, as_index, condition, typed, typed_constants
from cute_py.errors import LaunchError, TraceError, tracing_kernel_of
from cute_py.ir.expr import Const, Expr, Parameter
from cute_py.ir.operands import GlobalBuffer, TensorMap
from cute_py.ir.passes.overlap import wait_for_previous
from cute_py.ir.statements import Kernel
from cute_py.ir.verifier import verify
from cute_py.runtime.host_trace import HostBuffer, HostTrace
from cute_py.runtime.marshalling import Source
from cute_py.runtime.parameters import Bound
from cute_py.runtime.signature import scalar_type
from cute_py.runtime.static import static
from cute_py.runtime.steps import Launch
from cute_py.runtime.streams import as_stream
from cute_py.tensor import dlpack
from cute_py.tensor.dtypes import uint64
from cute_py.tensor.host import Memory
from cute_py.tensor.tensor import Declared, Tensor

Pass = Callable[[Kernel], Kernel | None]

MAX_THREADS = 1024
_MAX_BLOCK_Z = 64
_MAX_CLUSTER = 8


def trace_launch(
    host: HostTrace,
    function: Callable[..., Any],
    passes: Sequence[Pass],
    bound: Bound,
    grid: Any,
    block: Any,
    cluster: Any,
    stream: Any,
    overlap: Any,
) -> Launch:
    """Trace `function` as a kernel, and return the step that launches it."""
    kernel = Kernel(function.__name__, host.arch, _block(block), _cluster(cluster, host.arch))
    extents = three_extents(grid, "grid")
    for extent, blocks in zip(extents, kernel.cluster or (1, 1, 1), strict=True):
        message = f"the grid's extent {{}} is not a multiple of the cluster's {blocks}"
        host.require(condition(extent % blocks == 0), message, as_index(extent))
    launch = Launch([as_index(extent) for extent in extents], kernel, [], _stream(stream))
    trace = KernelTrace(kernel, host)
    values = list(
        map(_Binder(host, trace, launch).argument, bound.values, bound.names, bound.static)
    )
    parameters = list(kernel.parameters)
    with trace.activated(), typed_constants(), tracing_kernel_of(function.__code__.co_filename):
        if bound.call(function, values) is not None:
            raise TraceError(
                f"the kernel {kernel.name} returns a value", "Write results to a tensor."
            )
        trace.finish()
    verify(kernel)
    for transform in passes:
        launch.kernel = transform(launch.kernel) or launch.kernel
        if not isinstance(launch.kernel, Kernel) or launch.kernel.parameters != parameters:
            raise TraceError(f"the pass {transform!r} must leave a kernel with the same parameters")
        verify(launch.kernel)
    if overlap and capability(host.arch) >= 90:
        launch.kernel.body, launch.overlaps = wait_for_previous(launch.kernel.body), True
    return launch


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
    if capability(arch) < 90:
        raise LaunchError(f"clusters need sm_90 or later, but the target is {arch}")
    if min(extents) < 1 or math.prod(extents) > _MAX_CLUSTER:
        raise LaunchError(f"a cluster has 1 to {_MAX_CLUSTER} blocks, unlike {extents}")
    return extents


class _Binder:
    """Gives a kernel a parameter for each run-time value in its arguments."""

    def __init__(self, host: HostTrace, trace: KernelTrace, launch: Launch) -> None:
        self._host, self._trace, self._launch = host, trace, launch
        self._bound: dict[Any, Any] = {}

    def argument(self, value: Any, name: str, is_static: bool) -> Any:
        if is_static:
            value = static(value)
        elif type(value) in (bool, int, float) or isinstance(value, np.generic):
            value = typed(as_expr(value, scalar_type(value, name)))
        if isinstance(value, Value) and isinstance(value.expr, Const):
            return self._scalar(value.expr, Parameter(name, value.dtype))
        return tree.map_leaves(value, lambda leaf: self._leaf(leaf, name), whole=(MappedTensor,))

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
        key = leaf.expr if isinstance(leaf, Value) else leaf
        if key not in self._bound:
            self._bound[key] = self._parameter(leaf, name)
        return self._bound[key]

    def _parameter(self, leaf: Value | HostBuffer | MappedTensor, name: str) -> Any:
        if isinstance(leaf, Value):
            expr = leaf.expr
            own_name = expr.name if isinstance(expr, Parameter) else name
            return self._scalar(expr, Parameter(own_name, expr.dtype, expr.facts))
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

    def _scalar(self, source: Expr, parameter: Parameter) -> Value:
        self._add(parameter, [source])
        self._trace.examples[parameter] = self._host.example(source)
        return typed(parameter)

    def _add(self, parameter: Any, expressions: list[Expr], slot: int = -1) -> None:
        self._launch.sources.append(Source(parameter, slot, expressions))
        self._launch.kernel.parameters.append(parameter)
