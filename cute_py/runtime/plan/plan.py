"""The launch plan: a host function's trace, made ready to run for any call with its signature."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cute_py import dsl
from cute_py.hardware import Target
from cute_py.runtime.arrays import as_result
from cute_py.runtime.codegen import MISS, Writer
from cute_py.runtime.plan.host_trace import HostBuffer, HostTrace, NeedsWideIndices
from cute_py.runtime.plan.steps import (
    before_writing,
    described,
    flows_of,
    launch_lines,
    written_arguments,
)
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.signature.lifetimes import identities_in
from cute_py.runtime.stream_order import current_stream
from cute_py.tensor import ArrayEngine, Device, DType, int32, int64

Runner = Callable[
    [tuple[object, ...], Sequence[int], Sequence[object], Sequence[object], int], object
]
"""Takes a call's scalars, its pointers, its arrays as given and as described, and the stream.

Plain torch tensors stand for their own descriptions. The given arrays are a tuple, or else a list
whose `check` and `record` tell autograd of the writes. It returns the result, or MISS.
"""

_PARAMETERS = ("scalars", "pointers", "given", "arrays", "stream")
_CACHED_CALLS = 4096


class LaunchPlan:
    """The allocations and launches of one trace. It holds none of the call's arrays."""

    def __init__(
        self, function: Callable[..., object], arguments: Arguments, target: Target, *forced: object
    ) -> None:
        self.wide = arguments.wide
        try:
            self._trace(
                function, HostTrace(arguments, target, int64 if self.wide else int32, *forced)
            )
        except NeedsWideIndices:
            self.wide = True
            self._trace(function, HostTrace(arguments, target, int64, *forced))

    def _trace(self, function: Callable[..., object], trace: HostTrace) -> None:
        bound = trace.arguments.bound
        tracker = dsl.start_tracking(function, bound.names, trace.values)
        for identity in identities_in(trace.arguments.keys):  # which a method or a partial may hide
            dsl.track_argument(tracker, identity.value, dsl.Provenance(dsl.EXTERNAL, ""))
        with trace.activated(), tracker.activated(), dsl.no_refusal_swallowed():
            self._result = bound.call(function, trace.values)
        self.guards = dsl.collect_guards(tracker, trace.values, self._result, trace.functions)
        self.launches = trace.launches
        self.choices = trace.choices
        self.marking = trace.marking
        self.uses_occupancy = trace.uses_occupancy
        self._allocations = trace.allocations
        self._conditions = trace.conditions
        self._inputs = trace.inputs
        self._addresses = trace.addresses
        self._base_tensors = trace.base_tensors

    def accepts(self, call: Arguments) -> bool:
        """Return whether all guards hold for a call, without compiling anything."""
        return self.guards.hold() and self._conditions_hold(call.scalars, call.pointers) is True

    @functools.cached_property
    def _conditions_hold(self) -> Callable[..., object]:
        code = self._checking_conditions()
        code.lines.append("return True")
        return code.function("scalars", "pointers")

    def _checking_conditions(self) -> Writer:
        code = Writer(scalars=self._inputs, pointers=self._addresses)
        for condition in self._conditions:
            condition.write(code)
        return code

    def runners(self, call: Arguments) -> tuple[Runner, Runner]:
        """Return two functions that make calls like this one, with every kernel compiled.

        The second also has the guards on the Python state that the trace has read.
        """
        code = self._checking_conditions()
        flows = code.constant(flows_of(self.launches))
        lines = [f"if is_observed := type(given) is not tuple: given.check({flows})"]
        if written := written_arguments(self.launches, call):
            lines.append(before_writing(code, written, call))
        pointers = list(map(code.name, self._addresses))
        # Allocations come first, so that other streams need to wait for the current one only once.
        lines += [allocation.line(code, pointers, call) for allocation in self._allocations]
        lines += launch_lines(code, self.launches, pointers, call)
        lines.append(f"if is_observed: given.record({flows}, arrays)")
        lines.append(f"return {self._result_code(self._result, code, call)}")
        code.lines += lines  # after those that compute their expressions
        runner = code.function(*_PARAMETERS)
        code.lines[:0] = self.guards.lines(code.constant, "return MISS")
        return runner, code.function(*_PARAMETERS)

    def _result_code(self, traced: object, code: Writer, call: Arguments) -> str:
        """Return the code for a result, with a call's scalars and arrays for the traced ones."""
        slot = next((i for i, base in enumerate(self._base_tensors) if base is traced), None)
        if slot is not None and slot < len(call.given):
            return f"given[{slot}]"
        if slot is not None:  # an allocation, which becomes the kind of array that was given
            array = f"arrays[{slot}]"
            return array if call.is_inline else f"{code.constant(as_result)}({array}, given[0])"
        if isinstance(traced, HostBuffer):
            return f"{code.constant(_memory)}(arrays[{traced.slot}], {code.constant(traced.dtype)})"
        if isinstance(traced, dsl.Value):
            return code.name(traced.expr)
        if (node := dsl.CONTAINERS.flatten_one_level(traced)) is None:
            return code.constant(traced)
        children, unflatten = node
        parts = ", ".join(self._result_code(child, code, call) for child in children)
        return f"{code.constant(unflatten)}([{parts}])"


def _memory(array: object, dtype: DType) -> ArrayEngine:
    memory = ArrayEngine(described(array), True)
    return memory if dtype is memory.dtype else memory.recast(dtype)


class LaunchPlans:
    """The plans of one signature, which differ in what they assume of a call's scalars."""

    def __init__(self, device: Device | None) -> None:
        self.device = device
        self.run: Runner = self._search
        self._runners: dict[LaunchPlan, Runner] = {}
        self._last_taken: dict[tuple[object, ...], Runner] = {}

    def add(self, plan: LaunchPlan, runner: Runner) -> None:
        """Take in a plan, in place of those that are out of date."""
        kept = {old: run for old, run in self._runners.items() if old.guards.hold()}
        self._runners = {plan: runner, **kept}
        self._last_taken = {}
        self.run = self._search if kept else runner

    def _search(self, scalars: tuple[object, ...], *call: Any) -> object:
        last = self._last_taken.get(scalars)
        for runner in itertools.chain([last] if last else [], self._runners.values()):
            if (result := runner(scalars, *call)) is not MISS:
                if len(self._last_taken) >= _CACHED_CALLS:
                    self._last_taken = {}
                self._last_taken[scalars] = runner
                return result
        return MISS


def make_call(runner: Runner, arguments: Arguments, observed: list[object] | None = None) -> object:
    """Return what `runner` does for these arguments, on the current stream."""
    given = observed or tuple(arguments.given)
    stream = current_stream(arguments.device, given) if arguments.device else 0
    arrays = given if arguments.is_inline else arguments.arrays
    return runner(tuple(arguments.scalars), arguments.pointers, given, arrays, stream)
