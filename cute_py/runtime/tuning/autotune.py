"""`autotune`: a host function that picks some of its static arguments by timing them.

The choice is made while the call is traced, and the size class is one of the trace's conditions.
So a repeat call is that of any jit function.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from cute_py.dsl import IMMUTABLES, Guards, PythonFloat, Value, active, map_leaves
from cute_py.errors import LaunchError, TraceError, user_line
from cute_py.hardware import VECTOR_BYTES
from cute_py.layout import Layout, is_one, known_multiple, leaves
from cute_py.runtime import stream_order
from cute_py.runtime.codegen import CURRENT_STREAM, FunctionGuard, Precondition, ValueGuard
from cute_py.runtime.driver import Gpu
from cute_py.runtime.functions import DeferredCall, JitFunction
from cute_py.runtime.plan.host_api import static
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.signature.arguments import Arguments, scalar_key
from cute_py.runtime.signature.keys import argument_key, constant_key
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.targets import gpu_of
from cute_py.runtime.tuning.trials import (
    IMPOSSIBLE,
    Config,
    Trials,
    Tuning,
    label,
    reason,
    stable_text,
)
from cute_py.tensor import Device, Tensor
from cute_py.tensor.interop import breaks_graph

R = TypeVar("R")


def autotune(
    configs: Sequence[Config], *, key: Callable[..., object] | None = None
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
            f"cute.autotune takes a list of dicts, not {stable_text(configs)}",
            'Write `@cute.autotune([{"threads": 128}, {"threads": 256}])` above `@cute.jit`.',
        )
    return functools.partial(TunedFunction, configs=[dict(x) for x in configs], key=key)


class TunedFunction(JitFunction[..., R]):
    """A host function with configurations to choose from. See `autotune`."""

    def __init__(
        self,
        function: JitFunction[..., R],
        configs: list[Config],
        key: Callable[..., object] | None,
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
                raise TraceError(f"{self._name} cannot take {label(config)}: {error}") from None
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
            except IMPOSSIBLE as error:
                errors[index] = error
                del trace.allocations[allocations:], trace.launches[launches:]
                del trace.base_tensors[len(trace.addresses) + allocations :]
            finally:  # A later call that this configuration refuses may suit another.
                trace.conditions[conditions:] = [
                    ValueGuard(x.expr, True) if isinstance(x, Precondition) else x
                    for x in trace.conditions[conditions:]
                ]
        raise self._none_possible(errors)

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
            listed = ", ".join(f"{name}={stable_text(summary)}" for name, summary in pairs)
            title = f"{self._name}({listed}) for {stable_text(size_class)} on {gpu.name}"
            tuning, guards = self._measure(arguments, gpu, title)
            if tuning:
                self._tunings[key] = tuning, guards
                return tuning
            trace.conditions.append(FunctionGuard(gpu.is_capturing, [CURRENT_STREAM]))
        trace.conditions.append(FunctionGuard(lambda: key not in self._tunings, ()))
        file, line = user_line() or (__file__, 0)
        where = "a graph capture" if arguments else "another jit function"
        message = (
            f"{self._name} cannot be timed inside {where}, so it takes its first possible "
            "configuration. Call it by itself first, on arrays like these."
        )
        warnings.warn_explicit(message, RuntimeWarning, file, line)
        return None

    def _measure(
        self, arguments: Arguments, gpu: Gpu, title: str
    ) -> tuple[Tuning | None, list[Guards]]:
        """Time the configurations, unless the disk has their times or a graph is being captured."""
        stream = stream_order.current_stream(Device("cuda", gpu.index), arguments.given)
        token = active.set(None)
        try:
            trials = Trials(self._traceable.rewritten, self._configs, arguments, gpu, title)
            tuning = trials.recall()
            if tuning is None and not gpu.is_capturing(stream):
                tuning = trials.run(self._name)
        finally:
            active.reset(token)
        if len(trials.errors) == len(self._configs):
            raise self._none_possible(trials.errors)
        trials.errors.clear()
        return tuning, trials.guards

    def _size_class(self, bound: BoundArguments) -> object:
        if self._key is not None:
            values = tuple(bound.by_name()[name] for name in self._key_names)
            return static(functools.partial(_apply, self._key, self._key_names), values)
        found = IMMUTABLES.extended({Tensor: None}).leaves(tuple(bound.values))
        return static(_rounded_up, tuple(leaves(x.shape) for x in found if isinstance(x, Tensor)))

    def _none_possible(self, errors: dict[int, Exception]) -> Exception:
        reasons = {index: reason(error) for index, error in sorted(errors.items())}
        if len(set(reasons.values())) == 1:  # It is the call that is wrong.
            return errors[0]
        lines = [f"{label(self._configs[index])}: {text}" for index, text in reasons.items()]
        return TraceError(f"no configuration of {self._name} can run this call", "\n".join(lines))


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
