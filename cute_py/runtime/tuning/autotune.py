"""`autotune`: a host function that picks some of its static arguments by timing them.

The choice is made while the call is traced, and the size class is one of the trace's conditions.
So a repeat call is that of any jit function.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from cute_py.dsl import IMMUTABLES, Guards, PythonFloat, Value, active, map_leaves
from cute_py.emit import cache, nvrtc
from cute_py.errors import CuteError, LaunchError, SourceLine, TraceError, setting, user_line
from cute_py.hardware import VECTOR_BYTES
from cute_py.ir import calls_in
from cute_py.layout import Layout, is_one, known_multiple, leaves
from cute_py.runtime.codegen import CURRENT_STREAM, FunctionGuard, Precondition, ValueGuard
from cute_py.runtime.compiled_kernel import compile_early, full_source
from cute_py.runtime.driver import Gpu
from cute_py.runtime.functions import DeferredCall, JitFunction
from cute_py.runtime.plan.host_api import static
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.plan.plan import LaunchPlan, Runner, make_call
from cute_py.runtime.plan.steps import LaunchStep
from cute_py.runtime.profiling.recorder import unrecorded
from cute_py.runtime.signature.arguments import Arguments, scalar_key
from cute_py.runtime.signature.keys import argument_key, constant_key
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.stream_order import current_stream
from cute_py.runtime.targets import gpu_of, target_on
from cute_py.runtime.tuning.bench import RotatingBuffers, Timer, speed_table
from cute_py.tensor import Device, Tensor
from cute_py.tensor.interop import breaks_graph

_IMPOSSIBLE = (CuteError, AssertionError, ValueError)
"""How a function says that it cannot take a configuration. Anything else is a bug in it."""

_FORMAT = "tuning 1"
_TURN_SECONDS = 0.04
_ROUNDS = 3

Config = Mapping[str, object]
KeyFunction = Callable[..., object]
Outcomes = Sequence[float | str]
"""For each configuration, its seconds per call, or the reason why it was skipped."""
R = TypeVar("R")


def autotune(
    configs: Sequence[Config], *, key: KeyFunction | None = None
) -> Callable[[JitFunction[..., R]], TunedFunction[R]]:
    """Decorate a jit function, so that each call gets the fastest of `configs` as keywords.

    They are timed on copies of the arrays, once for each signature and size class. That is the
    extents rounded up to powers of two, or what `key` returns for the arguments that it names.
    The simulator times nothing, and takes the first that can run.

    >>> import numpy as np, cute_py as cute
    >>> @cute.autotune([{"threads": 128}, {"threads": 256}])
    ... @cute.jit
    ... def blocks(x, threads: cute.Constexpr[int]):
    ...     return cute.ceil_div(cute.size(x), threads)
    >>> blocks(np.zeros(300))
    3
    """
    is_list = isinstance(configs, list | tuple) and all(isinstance(x, Mapping) for x in configs)
    if not is_list or not configs:
        raise TraceError(
            f"cute.autotune takes a list of dicts, not {_stable_text(configs)}",
            'Write `@cute.autotune([{"threads": 128}, {"threads": 256}])` above `@cute.jit`.',
        )
    return functools.partial(TunedFunction, configs=[dict(x) for x in configs], key=key)


class TunedFunction(JitFunction[..., R]):
    """A host function with configurations to choose from. See `autotune`."""

    def __init__(
        self, function: JitFunction[..., R], configs: list[Config], key: KeyFunction | None
    ) -> None:
        if type(function) is not JitFunction:
            raise TraceError(
                f"@cute.autotune goes above @cute.jit, not on a {type(function).__name__}",
                "For a kernel, tune a jit function that launches it.",
            )
        super().__init__(function._traceable.function)
        self._configs = configs
        self._key = key
        self._key_names = list(inspect.signature(key).parameters) if callable(key) else []
        self._tuned_names = {name for config in configs for name in config}
        whole = function._parameters
        self._parameters = whole.restricted(self._own_signature(whole.signature))
        self._tunings: dict[Hashable, tuple[Tuning, list[Guards]]] = self._tables.new()

    def _own_signature(self, whole: inspect.Signature) -> inspect.Signature:
        """Return the parameters that are left to callers."""
        listed = list(whole.parameters.values())
        first = next((i for i, x in enumerate(listed) if x.name in self._tuned_names), len(listed))
        # Configurations are passed by keyword, so all that follows one of them must be too.
        later = [x.replace(kind=max(x.kind, x.KEYWORD_ONLY)) for x in listed[first:]]
        own = listed[:first] + [x for x in later if x.name not in self._tuned_names]
        required = [x for x in own if x.kind < x.VAR_POSITIONAL or x.kind is x.KEYWORD_ONLY]
        for config in self._configs:
            constant_key(config, "a configuration")
            try:
                whole.bind(
                    *[None for x in required if x.kind < x.KEYWORD_ONLY],
                    **{x.name: None for x in required if x.kind is x.KEYWORD_ONLY},
                    **config,
                )
            except TypeError as error:
                raise TraceError(f"{self._name} cannot take {_label(config)}: {error}") from None
        names = [x.name for x in required]
        if self._key is not None and not (callable(self._key) and {*self._key_names} <= {*names}):
            raise TraceError(f"`key` is a function of some of the arguments {', '.join(names)}")
        return whole.replace(parameters=own)

    @property
    def results(self) -> list[Tuning]:
        """A table for each kind of call that has been tuned, with its `.best` configuration."""
        return [tuning for tuning, _ in self._tunings.copy().values()]

    @breaks_graph
    def _call(self, /, *args: object, **kwargs: object) -> object:
        if active.get() is not None:
            return self._dispatch(None, *args, **kwargs)
        return super()._call(*args, **kwargs)

    def _defer(self, /, *args: object, **kwargs: object) -> DeferredCall:
        return DeferredCall(self._outermost, Arguments(self._bind(args, kwargs)), self)

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BoundArguments:
        if taken := self._tuned_names.intersection(kwargs):
            raise LaunchError(
                f"`{min(taken)}` is chosen by tuning, so a call cannot give it",
                "Keep a name for the untuned function: `tuned = cute.autotune(configs)(plain)`.",
            )
        return self._parameters.bind(args, kwargs)

    def _outermost(self, /, *args: object, **kwargs: object) -> object:
        return self._dispatch(HostTrace.current().arguments, *args, **kwargs)

    def _dispatch(self, arguments: Arguments | None, /, *args: object, **kwargs: object) -> object:
        """Trace the best configuration that can run. Only an outermost call has real arguments."""
        trace = active.get()
        if not isinstance(trace, HostTrace):
            raise TraceError(f"{self._name} is tuned, so it is a host function, not a helper")
        trace.functions += [self._key]
        trace.functions += [value for config in self._configs for value in config.values()]
        tuning = self._tuning(trace, self._bind(args, kwargs), arguments)
        order = tuning.ranking if tuning else range(len(self._configs))
        errors: dict[int, Exception] = {}
        for index in order:
            allocations = len(trace.allocations)
            launches = len(trace.launches)
            conditions = len(trace.conditions)
            try:
                result = self._traceable.rewritten(*args, **kwargs, **self._configs[index])
                errors.clear()  # Their tracebacks would keep the call's arrays alive.
                return result
            except _IMPOSSIBLE as error:
                errors[index] = error
                del trace.allocations[allocations:], trace.launches[launches:]
                del trace.base_tensors[len(trace.addresses) + allocations :]
            finally:  # A later call that this configuration refuses may suit another.
                trace.conditions[conditions:] = [
                    ValueGuard(x.expr, True) if isinstance(x, Precondition) else x
                    for x in trace.conditions[conditions:]
                ]
        raise _none_possible(self._name, self._configs, errors)

    def _tuning(
        self, trace: HostTrace, bound: BoundArguments, arguments: Arguments | None
    ) -> Tuning | None:
        """Return the results for this kind of call, which are measured now if they can be."""
        if (gpu := gpu_of(trace.arguments.device)) is None:
            return None
        summaries = tuple(map(_summary, bound.values, bound.names, bound.static))
        size_class = self._size_class(bound)
        size_key = constant_key(size_class, "the result of `key`")
        key = gpu.name, trace.arch, argument_key(summaries, "an argument"), size_key
        tuning, guards = self._tunings.get(key, (None, []))
        if tuning and all(x.hold() for x in guards):
            return tuning
        self._tunings.pop(key, None)
        if arguments is not None and not arguments.declared:
            pairs = zip(bound.names, summaries, strict=True)
            listed = ", ".join(f"{name}={_stable_text(summary)}" for name, summary in pairs)
            title = f"{self._name}({listed}) for {_stable_text(size_class)} on {gpu.name}"
            with setting(active, None), unrecorded():  # The trials are plain calls.
                trials = _Trials(self, arguments, gpu, title)
                tuning = trials.measure()
            if tuning:
                self._tunings[key] = tuning, trials.guards
                return tuning
            trace.conditions.append(FunctionGuard(gpu.is_capturing, [CURRENT_STREAM]))
        trace.conditions.append(FunctionGuard(lambda: key not in self._tunings, ()))
        line = user_line() or SourceLine(__file__, 0)
        where = "a graph capture" if arguments else "another jit function"
        line.warn(
            f"{self._name} cannot be timed inside {where}, so it takes its first possible "
            "configuration. Call it by itself first, on arrays like these."
        )
        return None

    def _size_class(self, bound: BoundArguments) -> object:
        if self._key is not None:
            values = tuple(bound.by_name()[name] for name in self._key_names)
            return static(functools.partial(_apply, self._key, self._key_names), values)
        found = IMMUTABLES.extended({Tensor: None}).leaves(tuple(bound.values))
        return static(_rounded_up, tuple(leaves(x.shape) for x in found if isinstance(x, Tensor)))


def _none_possible(name: str, configs: Sequence[Config], errors: dict[int, Exception]) -> Exception:
    reasons = {index: _reason(error) for index, error in sorted(errors.items())}
    if len(set(reasons.values())) == 1:  # It is the call that is wrong.
        return errors[0]
    lines = [f"{_label(configs[index])}: {text}" for index, text in reasons.items()]
    return TraceError(f"no configuration of {name} can run this call", "\n".join(lines))


def _apply(function: Callable[..., object], names: list[str], values: Sequence[object]) -> object:
    return function(**dict(zip(names, values, strict=True)))


def _rounded_up(shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(x and 1 << (x - 1).bit_length() for x in shape) for shape in shapes)


def _summary(value: object, name: str, is_static: bool) -> object:
    """Return a traced argument's part of the cache key, the same in a nested call as in any."""
    if is_static:
        value = static(value)
    elif isinstance(value, bool | int | float):
        return "float32" if isinstance(value, float) else str(scalar_key(value, name).dtype)
    return map_leaves(value, _leaf_summary, whole=(Tensor,))


def _leaf_summary(leaf: object) -> object:
    if isinstance(leaf, PythonFloat):
        return "float32"  # as it is in a kernel
    if not isinstance(leaf, Tensor | Value):
        return leaf
    if isinstance(leaf, Value) or not isinstance(leaf.layout, Layout):
        return str(leaf.dtype)
    modes = list(zip(leaves(leaf.shape), leaves(leaf.layout.stride), strict=True))
    steps = [extent if is_one(stride) else stride for extent, stride in modes]
    vector = leaf.dtype.count_in(VECTOR_BYTES)
    is_aligned = leaf.alignment >= VECTOR_BYTES and all(known_multiple(x, vector) for x in steps)
    strides = ",".join("1" if is_one(stride) else "?" for _, stride in modes)
    return f"{leaf.dtype}:({strides}){'' if is_aligned else ' unaligned'}"


class Tuning(NamedTuple):
    """How each configuration did for one kind of call. It prints as a table."""

    title: str
    configs: Sequence[Config]
    outcomes: Outcomes

    @property
    def ranking(self) -> list[int]:
        """The positions of the configurations, from the fastest to those that were skipped."""
        seconds = [math.inf if isinstance(x, str) else x for x in self.outcomes]
        return sorted(range(len(seconds)), key=seconds.__getitem__)

    @property
    def best(self) -> Mapping[str, Any]:
        """The fastest configuration."""
        return dict(self.configs[self.ranking[0]])

    def __repr__(self) -> str:
        rows = [(_label(self.configs[i]), self.outcomes[i]) for i in self.ranking]
        timed = [(name, x) for name, x in rows if not isinstance(x, str)]
        skipped = [f"{name}  skipped: {x}" for name, x in rows if isinstance(x, str)]
        return "\n".join([self.title, *speed_table(timed, timed[0][1]), *skipped])


def _label(config: Config) -> str:
    keywords = [f"{name}={_stable_text(value)}" for name, value in config.items()]
    return ", ".join(keywords) or "defaults"


def _stable_text(value: object) -> str:
    """Return a value's `repr`, without the addresses that differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _reason(error: Exception) -> str:
    """Return why a configuration is impossible, in a line."""
    return error.problem if isinstance(error, CuteError) else f"{type(error).__name__}: {error}"


class _Trials:
    """One call on a GPU, traced with each configuration."""

    def __init__(self, tuned: TunedFunction[R], call: Arguments, gpu: Gpu, title: str) -> None:
        self._name = tuned._name
        self._configs = tuned._configs
        self._arguments = call
        self._gpu = gpu
        self._title = title
        self._plans: dict[int, LaunchPlan] = {}
        self._errors: dict[int, Exception] = {}
        target = target_on(call.device)
        for index, config in enumerate(self._configs):
            function = functools.partial(tuned._traceable.rewritten, **config)
            with self._attempt(index):
                self._plans[index] = LaunchPlan(function, call, target)
        self.guards = [plan.guards for plan in self._plans.values()]
        sources = [
            f"{index}\n{full_source(launch.compiled(gpu))}"
            for index, plan in self._plans.items()
            for launch in plan.launches
        ]
        compiler = str(nvrtc.nvrtc_version())
        parts = (gpu.name, target.arch, compiler, title, *map(_label, self._configs), *sources)
        self._key = cache.make_key(_FORMAT, *parts)

    @contextlib.contextmanager
    def _attempt(self, index: int) -> Iterator[None]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The winner warns when the call compiles it.
            try:
                yield
            except _IMPOSSIBLE as error:
                self._errors[index] = error
                self._plans.pop(index, None)

    def measure(self) -> Tuning | None:
        """Return the times, from the disk or else by timing. It is None during a graph capture."""
        stream = current_stream(Device("cuda", self._gpu.index), self._arguments.given)
        outcomes = self._recall()
        if outcomes is None and not self._gpu.is_capturing(stream):
            outcomes = self._run()
        if not self._plans:
            raise _none_possible(self._name, self._configs, self._errors)
        self._errors.clear()  # Their tracebacks would keep the call's arrays alive.
        return Tuning(self._title, self._configs, outcomes) if outcomes else None

    def _recall(self) -> Outcomes | None:
        """Return what an earlier process found for the same kernels and GPU, if any did."""
        try:
            (text,) = cache.load(self._key) or [b""]
            outcomes: Outcomes = json.loads(text)
            times = [x for x in outcomes if not isinstance(x, str)]
            is_sound = len(outcomes) == len(self._configs) and min(times) > 0
        except (ValueError, TypeError):
            return None
        return outcomes if is_sound else None

    def _run(self) -> Outcomes | None:
        """Compile and time all that can run, and store the result. It is None if none can."""
        self._gpu.synchronize()  # An earlier fault is no configuration's, and inputs must be ready.
        kernels = [launch.compiled(self._gpu) for launch in self._launches()]
        progress = _progress_bar(f"compiling {self._name}", len(kernels), "kernel")
        with progress, ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC releases the GIL.
            for _ in pool.map(compile_early, kernels):
                progress.update()
        for launch in self._launches():
            launch.stream = CURRENT_STREAM  # Only the current stream is timed.
        runners: dict[int, Runner] = {}
        for index, plan in list(self._plans.items()):
            with self._attempt(index):
                runners[index] = plan.runners(self._arguments)[0]
        seconds = self._time(runners) if runners else {}
        if not seconds:
            return None
        outcomes = [seconds.get(i) or _reason(self._errors[i]) for i in range(len(self._configs))]
        cache.store(self._key, [json.dumps(outcomes).encode()])
        return outcomes

    def _launches(self) -> list[LaunchStep]:
        return [launch for plan in self._plans.values() for launch in plan.launches]

    def _time(self, runners: dict[int, Runner]) -> dict[int, float]:
        bound = self._arguments.bound
        launches = self._launches()
        buffers = RotatingBuffers(bound.values)
        timer = Timer(buffers)
        written = {slot for launch in launches for slot in launch.use.written}
        updated = written & {slot for launch in launches for slot in _read_slots(launch)}
        # What is larger than the cache needs no rotation, so only what is written needs a copy.
        only = written if timer.sets_needed == 1 else None
        sets = [buffers.replicate(only) for _ in range(timer.sets_needed)]
        inputs = [(Arguments(bound._replace(values=values)), starts) for values, starts in sets]
        reset = [(i, x) for i, x in enumerate(buffers.regions) if updated.intersection(x.members)]

        def call(runner: Runner, arguments: Arguments, starts: list[int]) -> None:
            for position, region in reset:  # A counter, say, must not run past its list.
                buffers.restore(region, starts[position])
            make_call(runner, arguments)

        calls = {index: functools.partial(call, runner) for index, runner in runners.items()}
        for index, function in calls.items():
            with self._attempt(index):
                function(*inputs[0])
            self._gpu.synchronize()
        calls = {index: function for index, function in calls.items() if index in self._plans}
        turns = len(calls) * (1 + _ROUNDS)
        with _progress_bar(f"timing {self._name}", turns, "turn") as progress:
            seconds, _ = timer.compare(
                list(calls.values()), inputs, _TURN_SECONDS, _ROUNDS, after_turn=progress.update
            )
        return dict(zip(calls, seconds, strict=True))


def _progress_bar(title: str, total: int, unit: str) -> Any:
    with warnings.catch_warnings():  # a notebook without widgets gets a bar of text
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(desc=title, total=total, unit=unit, leave=False, disable=None)  # None: not in logs


def _read_slots(launch: LaunchStep) -> list[int]:
    """Return the arrays whose contents a kernel may depend on."""
    read = {
        buffer
        for call in calls_in(launch.kernel.body)
        for name in call.operands
        if call.instruction.effects.may_read(name)
        for buffer in call.candidates_of(name)
    }
    return [source.slot for source in launch.sources if source.parameter in read]
