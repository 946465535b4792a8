"""The launch plan: a host function's trace, made ready to run for any call with its signature."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cute_py.dsl import (
    EXTERNAL,
    Provenance,
    collect_guards,
    no_refusal_swallowed,
    start_tracking,
    track_argument,
)
from cute_py.hardware import Target
from cute_py.runtime import stream_order
from cute_py.runtime.codegen import MISS
from cute_py.runtime.plan.host_trace import HostTrace, NeedsWideIndices, writer_for
from cute_py.runtime.plan.results import Result
from cute_py.runtime.plan.steps import Launch, ObservedArrays, around_launches, code_of
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.signature.lifetimes import identities_in
from cute_py.tensor import Device, DType, int32, int64

Runner = Callable[
    [tuple[object, ...], Sequence[int], Sequence[object], Sequence[object], int], object
]
"""Takes a call's scalars, its pointers, its arrays as given and as described, and the stream.

With inline access, the arrays stand for their own descriptions. It returns the result, or MISS.
"""

_PARAMETERS = ("scalars", "pointers", "given", "arrays", "stream")
_CACHED_CALLS = 4096


class LaunchPlan:
    """The allocations and launches of one trace. It holds none of the call's arrays."""

    def __init__(
        self, function: Callable[..., object], arguments: Arguments, target: Target
    ) -> None:
        try:
            trace = self._trace(function, arguments, target, int64 if arguments.wide else int32)
        except NeedsWideIndices:
            trace = self._trace(function, arguments, target, int64)
        self.wide = trace.index_type is int64
        self.launches = [step for step in trace.steps if isinstance(step, Launch)]
        self._steps = trace.steps
        self._conditions = trace.conditions
        self._inputs = trace.inputs
        self._addresses = trace.addresses

    def _trace(
        self,
        function: Callable[..., object],
        arguments: Arguments,
        target: Target,
        index_type: DType,
    ) -> HostTrace:
        trace = HostTrace(arguments, target, index_type)
        tracker = start_tracking(function, arguments.bound.names, trace.values)
        for identity in identities_in(arguments.keys):  # which a method or a partial may hide
            track_argument(tracker, identity.value, Provenance(EXTERNAL, ""))
        with trace.activated(), tracker.activated(), no_refusal_swallowed():
            result = arguments.bound.call(function, trace.values)
            self._result = Result(result, trace.base_tensors)
        self.guards = collect_guards(tracker, trace.values, result, trace.functions)
        return trace

    def runners(self, arguments: Arguments) -> tuple[Runner, Runner]:
        """Return two functions that make calls like this one, with every kernel compiled.

        The second also has the guards on the Python state that the trace has read.
        """
        code = writer_for(self._inputs, self._addresses)
        for condition in self._conditions:
            condition.write(code)
        before, after = around_launches(code, self.launches, arguments)
        code.lines += before
        pointers = list(map(code.name, self._addresses))
        actions = code_of(self._steps, code, pointers, arguments)
        result = self._result.code(code, arguments.inline is not None)
        code.lines += [*actions, *after, f"return {result}"]
        runner = code.function(*_PARAMETERS)
        code.lines[:0] = self.guards.lines(code.constant, "return MISS")
        return runner, code.function(*_PARAMETERS)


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


def make_call(
    runner: Runner, arguments: Arguments, observed: ObservedArrays | None = None
) -> object:
    """Return what `runner` does for these arguments, on the current stream."""
    given = tuple(arguments.given) if observed is None else observed
    stream = stream_order.current_stream(arguments.device, given) if arguments.device else 0
    arrays = given if arguments.inline else arguments.arrays
    return runner(tuple(arguments.scalars), arguments.pointers, given, arrays, stream)


Plan = LaunchPlan  # until tests/recordings takes the new name
