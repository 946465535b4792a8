"""Calls that are traced without being made: `compile`, and abstract evaluation for torch."""

from __future__ import annotations

import contextlib
import functools
import os
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from cute_py.dsl import target as targeting
from cute_py.emit import nvrtc
from cute_py.errors import CompileError, LaunchError, TraceError
from cute_py.hardware import Target
from cute_py.layout import Layout, coalesce, product_each, require_layout
from cute_py.runtime import driver
from cute_py.runtime.arrays import from_dlpack
from cute_py.runtime.codegen import MISS, FunctionGuard, Writer
from cute_py.runtime.compiled_kernel import CompiledKernel, save_all
from cute_py.runtime.dispatch.dispatch_cache import DispatchCache
from cute_py.runtime.dispatch.torch_calls import run_call
from cute_py.runtime.functions import DeferredCall, JitFunction
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.plan.plan import LaunchPlan, LaunchPlans
from cute_py.runtime.plan.steps import written_arguments
from cute_py.runtime.profiling.recorder import marking_on
from cute_py.runtime.signature.arguments import (
    Arguments,
    DynamicTensorKey,
    ModeKind,
    ScalarKey,
    StaticTensorKey,
)
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.targets import target_on
from cute_py.tensor import (
    CPU,
    ArrayEngine,
    Device,
    Tensor,
    as_strided,
    dlpack,
    float32,
    float64,
    int32,
    int64,
    view,
)
from cute_py.tensor.interop import breaks_graph
from cute_py.unpatched import real_builtins

# Code that was compiled for the first of a pair, or for a key, is right for the others too.
_WIDER_SCALARS = ((int64, int32), (float64, float32))
_ALSO_TAKES = {
    ModeKind.UNIT: {ModeKind.UNIT_ALIGNED},
    ModeKind.ANY: {ModeKind.UNIT, ModeKind.UNIT_ALIGNED, ModeKind.ALIGNED},
    ModeKind.NEGATIVE: set(ModeKind),
}
_OTHER_SIZES = (
    "the compiled code depends on a size or a value that differs in this call",
    "Call the function itself, which compiles what each call needs.",
)


def compile(function: object, *args: object, arch: str | None = None, **kwargs: object) -> Compiled:
    """Trace and compile a call without making it. It needs no GPU.

    Pass a @cute.jit function and its arguments, whose tensors may be declared ones; or the result
    of calling one, or a ready kernel, on declared tensors. `arch` defaults to the target.

    >>> import cute_py as cute
    >>> compiled = cute.compile(cute.ops.gelu, cute.Tensor(4096, cute.float32), arch="sm_80")
    >>> compiled
    Compiled(map_kernel, sm_80)
    >>> "__global__" in compiled.asm["cuda"]
    True
    """
    with targeting(arch) if arch else contextlib.nullcontext():
        if isinstance(function, JitFunction):
            call = function._defer(*args, **kwargs)
        elif not isinstance(function, DeferredCall):
            call = _deferred_by(function, args, kwargs)
        elif args or kwargs:
            raise CompileError(
                f"this call of {function.name} already has its arguments",
                "Write `cute.compile(f(x))` or `cute.compile(f, x)`.",
            )
        else:
            call = function
        return Compiled(call, target_on(call.arguments.device))


def _deferred_by(
    function: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> DeferredCall:
    """Return what a plain dispatcher would call, having given it declared tensors only."""

    def declare(value: object) -> object:
        tensor = from_dlpack(value) if dlpack.is_array(value) else None
        if tensor is None or tensor.device is None:
            return value
        layout = require_layout(tensor.layout, "declaring a tensor for cute.compile")
        return Tensor(tensor.shape, tensor.dtype, layout, dynamic=isinstance(tensor.shape, tuple))

    call = None
    if not isinstance(function, types.MethodType):  # which shows its jit function's attributes
        function = getattr(function, "launch", function)  # of a kernel
    if callable(function):
        call = function(*map(declare, args), **{k: declare(v) for k, v in kwargs.items()})
    if not isinstance(call, DeferredCall):
        raise CompileError(
            f"cannot compile a {type(function).__name__}",
            "Pass a jit function or a kernel, and then its arguments; or a call on declared "
            "tensors, cute.Tensor(shape, dtype). A call on real ones just runs.",
        )
    return call


@breaks_graph
class Compiled:
    """The kernels of one call. Calling it runs them, on any arguments that they are right for."""

    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]  # which the dispatch cache fills

    def __init__(self, call: DeferredCall, target: Target) -> None:
        self._plan = LaunchPlan(call.function, call.arguments, target)
        self._sm_count = target.sm_count
        self._device = call.arguments.device
        self._owner = call.owner if isinstance(call.owner, JitFunction) else None
        self._keys = call.arguments.keys
        self._plans: dict[tuple[Device | None, bool], LaunchPlans] = {}
        self._dispatch_cache = DispatchCache(self, "__call__", self._call, self._arrange)
        self.arch = target.arch
        self.kernels = [
            CompiledKernel(launch.kernel, self.arch, launch.grid) for launch in self._plan.launches
        ]
        if nvrtc.is_available():
            for kernel in self.kernels:
                _ = kernel.binary

    @property
    def asm(self) -> Mapping[str, Any]:
        """The stages "ir", "cuda", "ptx", "cubin" and "sass" of the call's only kernel."""
        if len(self.kernels) != 1:
            raise CompileError(
                f"this call launches {len(self.kernels)} kernels", "Pick one: `.kernels[i].asm`."
            )
        return self.kernels[0].asm

    def _arrange(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
        return self._owner._arrange(args, kwargs) if self._owner else ()

    def _call(self, /, *args: object, **kwargs: object) -> object:
        if self._owner is None:
            raise LaunchError(
                "a bare launch can be compiled but not called", "Put it in a @cute.jit function."
            )
        arguments = self._checked(self._owner._parameters.bind(args, kwargs))
        device = arguments.device
        has_other_occupancy = self._plan.uses_occupancy and device != self._device
        has_other_marks = self._plan.marking != marking_on(device)
        if has_other_occupancy or has_other_marks or target_on(device).sm_count != self._sm_count:
            with targeting(self.arch):  # a persistent grid follows the number of SMs
                return arguments.bound.call(self._owner, arguments.bound.values)
        plans = self._plans.get((device, arguments.is_inline))
        if plans is None:
            plans = LaunchPlans(device)
            plans.add(self._plan, self._plan.runners(arguments)[0])
            self._plans[device, arguments.is_inline] = plans
        self._dispatch_cache.record(args, kwargs, arguments, plans)
        result = run_call(plans.run, arguments, self._owner._name)
        if result is MISS:
            raise LaunchError(*_OTHER_SIZES)
        return result

    def _checked(self, bound: BoundArguments) -> Arguments:
        if len(bound.values) != len(self._keys):
            raise LaunchError(
                f"this was compiled for {len(self._keys)} arguments, not {len(bound.values)}"
            )
        values = list(map(_as_declared, bound.values, self._keys))
        arguments = Arguments(bound._replace(values=values))
        for name, compiled, given in zip(bound.names, self._keys, arguments.keys, strict=True):
            if not _takes(compiled, given):
                raise LaunchError(
                    f"`{name}` was compiled as {compiled}, but is now {given}",
                    "Compile for arguments like these, or call the function itself.",
                )
        if arguments.declared or (arguments.wide and not self._plan.wide):
            raise LaunchError(*_OTHER_SIZES)
        return arguments

    def save(self, directory: str | os.PathLike[str]) -> list[Path]:
        """Write the stages of every kernel into `directory`, and return the files."""
        return save_all(self.kernels, directory)

    def __repr__(self) -> str:
        return f"Compiled({', '.join(kernel.name for kernel in self.kernels)}, {self.arch})"


def _as_declared(value: Any, key: object) -> object:
    """Convert a number to the float type of `key`, or an array to its static layout if equal."""
    if isinstance(key, ScalarKey) and key.dtype.is_float and type(value) in (int, float):
        return float(value) if key.is_python else key.dtype(value)
    layout = key.layout if isinstance(key, StaticTensorKey) else None
    if isinstance(layout, Layout) and dlpack.is_array(value):
        tensor = from_dlpack(value)
        alike = product_each(tensor.shape) == product_each(layout.shape)
        if alike and not tensor.bounds and coalesce(tensor.layout) == coalesce(layout):
            return view(ArrayEngine(as_strided(tensor), False), layout)
    return value


def _takes(compiled: object, given: object) -> bool:
    if isinstance(compiled, DynamicTensorKey) and isinstance(given, DynamicTensorKey):
        modes = zip(compiled.modes, given.modes, strict=False)
        return (
            (compiled.dtype, len(compiled.modes)) == (given.dtype, len(given.modes))
            and given.aligned >= compiled.aligned
            and all(new == old or new in _ALSO_TAKES.get(old, ()) for old, new in modes)
        )
    if isinstance(compiled, ScalarKey) and isinstance(given, ScalarKey):
        return given.dtype is compiled.dtype or (compiled.dtype, given.dtype) in _WIDER_SCALARS
    return bool(compiled == given)


def as_tuple(result: object) -> tuple[Any, ...]:
    """Return the arrays of an operator's result."""
    if isinstance(result, tuple):
        return result
    return () if result is None else (result,)


class AbstractCall:
    """A call of a jit function on declared tensors, traced as if they were on `device`."""

    def __init__(
        self, function: JitFunction[..., object], values: Sequence[object], device: Device | None
    ) -> None:
        call = function._defer(*values)
        arguments = call.arguments
        self.bound = arguments.bound
        self.is_scalar = [isinstance(key, ScalarKey) for key in arguments.keys]
        self.scalars = arguments.scalars
        """The scalar arguments, with each tensor's extents and then its strides in its place."""
        target = target_on(device if device == CPU or driver.gpu_count() else None)
        self._trace = trace = HostTrace(arguments, target, int64)
        with real_builtins(), trace.activated():
            result = arguments.bound.call(call.function, trace.values)
        self.written = set(written_arguments(trace.launches, arguments).values())
        """The names of the arguments that a kernel may write."""
        allocated = trace.base_tensors[len(trace.addresses) :]
        allocations = dict(zip(map(id, allocated), trace.allocations, strict=True))
        parts = as_tuple(result)
        if len(allocations.keys() & map(id, parts)) != len(parts):
            raise TraceError(
                f"an operator cannot return {result}",
                "Return nothing, or arrays from cute.empty, each once: no argument or view.",
            )
        self.results = [allocations[id(part)] for part in parts]

    def result_layouts(
        self, symbols: Sequence[object], concrete: Callable[[object], object]
    ) -> Any:
        """Return each result's shape and strides, with a framework's `symbols` for the `scalars`.

        The trace's guards run on the symbols, and so become the framework's. A function that was
        given to `cute.static` gets `concrete` of each.
        """

        def on_concrete(holds: Callable[..., bool], *values: object) -> bool:
            return holds(*map(concrete, values))

        code = Writer(scalars=self._trace.inputs, pointers=self._trace.addresses)
        for guard in self._trace.conditions:
            if isinstance(guard, FunctionGuard):
                guard = guard._replace(holds=functools.partial(on_concrete, guard.holds))
            guard.write(code)
        layouts = ", ".join(f"({result.layout(code)})" for result in self.results)
        code.lines.append(f"return [{layouts}]")
        return code.function("scalars", "pointers")(symbols, self._trace.arguments.pointers)


def with_write_check(
    function: JitFunction[..., object], check: Callable[[Collection[str]], None]
) -> JitFunction[..., object]:
    """Return a copy of `function` that gives `check` the names of what each new trace writes."""

    class WriteChecked(JitFunction[..., object]):
        def _defer(self, /, *args: object, **kwargs: object) -> DeferredCall:
            return function._defer(*args, **kwargs)

        def _plan(self, call: DeferredCall, *forced: object) -> LaunchPlan:
            plan = super()._plan(call, *forced)
            check(written_arguments(plan.launches, call.arguments).values())
            return plan

    checked = WriteChecked(function._traceable.function)
    checked._parameters = function._parameters  # A tuned function has fewer than it declares.
    return checked
