"""Abstract evaluation: what a call would write and return, for a framework that wraps it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from cute_py.errors import TraceError
from cute_py.runtime import driver
from cute_py.runtime.codegen import FunctionGuard
from cute_py.runtime.functions import DeferredCall, JitFunction
from cute_py.runtime.plan.host_trace import HostTrace, writer_for
from cute_py.runtime.plan.plan import Plan
from cute_py.runtime.plan.steps import Allocation, Launch
from cute_py.runtime.signature.arguments import Arguments, ScalarKey
from cute_py.runtime.targets import target_on
from cute_py.tensor import CPU, Device, int64
from cute_py.unpatched import real_builtins


class AbstractCall:
    """A call of a jit function on declared tensors, traced as if they were on `device`."""

    def __init__(
        self, function: JitFunction[..., object], values: Sequence[object], device: Device | None
    ) -> None:
        call = function._defer(*values)
        arguments = call.arguments
        self.names = arguments.bound.names
        self.is_static = arguments.bound.static
        self.is_scalar = [isinstance(key, ScalarKey) for key in arguments.keys]
        self.scalars = arguments.scalars
        """The scalar arguments, with each tensor's extents and then its strides in its place."""
        target = target_on(device if device == CPU or driver.gpu_count() else None)
        self._trace = trace = HostTrace(arguments, target, int64)
        with real_builtins(), trace.activated():
            result = arguments.bound.call(call.function, trace.values)
        self.written = _written([x for x in trace.steps if isinstance(x, Launch)], arguments)
        """The names of the arguments that a kernel may write."""
        self._results = self._allocations_in(result)
        self.result_dtypes = [allocation.dtype for allocation in self._results]

    def _allocations_in(self, result: object) -> list[Allocation]:
        tensors = self._trace.base_tensors[len(self._trace.addresses) :]
        steps = [step for step in self._trace.steps if isinstance(step, Allocation)]
        allocations = dict(zip(map(id, tensors), steps, strict=True))
        parts = result if isinstance(result, tuple) else () if result is None else (result,)
        if len(allocations.keys() & map(id, parts)) != len(parts):
            raise TraceError(
                f"an operator cannot return {result}",
                "Return nothing, or arrays from cute.empty, each once: no argument or view.",
            )
        return [allocations[id(part)] for part in parts]

    def result_layouts(
        self, symbols: Sequence[object], concrete: Callable[[object], object]
    ) -> list[tuple[Sequence[object], Sequence[object]]]:
        """Return each result's shape and strides, with a framework's `symbols` for the `scalars`.

        The trace's guards run on the symbols, and so become the framework's. A function that was
        given to `cute.static` gets `concrete` of each.
        """
        code = writer_for(self._trace.inputs, self._trace.addresses)
        for condition in self._trace.conditions:
            if isinstance(condition, FunctionGuard):
                condition = _on_concrete_values(condition, concrete)
            condition.write(code)
        pairs = [f"(({code.listed(x.shape)}), ({code.listed(x.strides)}))" for x in self._results]
        code.lines.append(f"return [{', '.join(pairs)}]")
        return code.function("scalars", "pointers")(symbols, self._trace.arguments.pointers)


def _on_concrete_values(guard: FunctionGuard, convert: Callable[[object], object]) -> FunctionGuard:
    return guard._replace(holds=lambda *symbols: guard.holds(*map(convert, symbols)))


def _written(launches: Sequence[Launch], arguments: Arguments) -> set[str]:
    slots = {slot for launch in launches for slot in launch.written_slots}
    return {name for slot, name in enumerate(arguments.names) if slot in slots}


def with_write_check(
    function: JitFunction[..., object], check: Callable[[Collection[str]], None]
) -> JitFunction[..., object]:
    """Return a copy of `function` that gives `check` the names of what each new trace writes."""

    class WriteChecked(JitFunction[..., object]):
        def _defer(self, /, *args: object, **kwargs: object) -> DeferredCall:
            return function._defer(*args, **kwargs)

        def _plan(self, call: DeferredCall) -> Plan:
            plan = super()._plan(call)
            check(_written(plan.launches, call.arguments))
            return plan

    checked = WriteChecked(function._traceable.function)
    checked._parameters = function._parameters  # A tuned function has fewer than it declares.
    return checked
