"""`jit`: host functions and helpers, and what they share with kernels."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

from cute_py.dsl import Traceable, active, settings
from cute_py.errors import TraceError, note_users_file
from cute_py.runtime.codegen import MISS
from cute_py.runtime.dispatch.dispatch_cache import DispatchCache
from cute_py.runtime.dispatch.torch_calls import HAVE_OPERATORS, run_call, through_operator
from cute_py.runtime.plan.lookahead import Lookahead
from cute_py.runtime.plan.plan import LaunchPlan, LaunchPlans
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.signature.lifetimes import Tables, sweep_if_due
from cute_py.runtime.signature.parameters import Parameters
from cute_py.runtime.targets import gpu_of, target_on
from cute_py.tensor.interop import breaks_graph
from cute_py.unpatched import real_builtins

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class DeferredCall(NamedTuple):
    """A call on declared tensors, which cannot run but can be passed to `compile`."""

    function: Callable[..., object]
    arguments: Arguments
    owner: Decorated | None
    """The jit function, or None for a bare launch."""

    @property
    def name(self) -> str:
        """The name of the jit function or the kernel."""
        return self.owner._name if self.owner else self.function.__name__

    def __repr__(self) -> str:
        return f"<a call of {self.name} on declared tensors, for cute.compile>"


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Keep a trace's many objects from setting off full collections.

    Those take a tenth of its time beside torch. And they run other libraries' finalizers, which
    can end a graph capture that the call is part of.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Decorated:
    """A function with its launch plans, by signature."""

    def __init__(self, function: Callable[..., object]) -> None:
        if not inspect.isfunction(function):
            raise TraceError(
                f"@cute.jit and @cute.kernel decorate a Python function, not {function!r}"
            )
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        inner = inspect.unwrap(function)
        note_users_file((inner if inspect.isfunction(inner) else function).__code__.co_filename)
        self._name = function.__name__
        is_ready_kernel = str(function.__module__).startswith("cute_py.ops.")
        self._has_operator = is_ready_kernel and self._name in HAVE_OPERATORS
        self._traceable = Traceable(function)
        self._parameters = Parameters(function)
        self._tables = Tables()
        self._plans: dict[Hashable, LaunchPlans] = self._tables.new()
        self._lookaheads: dict[Hashable, Lookahead] = self._tables.new()
        self._dispatch_cache: DispatchCache

    def __reduce__(self) -> str:
        return self._traceable.function.__qualname__  # by name, as a function is

    def _run(
        self, call: DeferredCall, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Make a call on the slow path, and let later ones like it take the fast path."""
        arguments = call.arguments
        setting = arguments.device, arguments.wide, arguments.is_inline, settings()
        key = arguments.keys, arguments.bound.names, setting
        plans = self._plans.get(key) or self._plans.setdefault(key, LaunchPlans(arguments.device))
        self._dispatch_cache.record(args, kwargs, arguments, plans)
        result = run_call(plans.run, arguments, self._name, self._has_operator)
        if result is MISS:
            sweep_if_due()
            trace = functools.partial(self._plan, call)
            if gpu := gpu_of(arguments.device):
                with _collector_paused():
                    lookahead = self._lookaheads.setdefault(key, Lookahead(gpu))
                    plan = lookahead.plan_for(arguments, trace)
            else:
                plan = trace()
            runner, guarded = plan.runners(arguments)
            plans.add(plan, guarded)
            result = run_call(runner, arguments, self._name, self._has_operator)
        if result is MISS:
            raise TraceError(
                f"a decision of {self._name} changed between its trace and its launch",
                "A function given to cute.static must depend on its arguments alone.",
            )
        return result

    def _plan(self, call: DeferredCall, *forced: object) -> LaunchPlan:
        with real_builtins():
            return LaunchPlan(
                call.function, call.arguments, target_on(call.arguments.device), *forced
            )


@breaks_graph
class JitFunction(Decorated, Generic[P, R]):
    """A host function, or a helper with run-time control flow. See `jit`."""

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(function)
        self._dispatch_cache = DispatchCache(self, "__call__", self._call, self._arrange)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:
        __slots__ = ("__call__",)  # which the dispatch cache fills

        def launch(self, /, *args, **kwargs):
            """Refuse what is meant for a kernel. A `__getattr__` would slow every call."""
            raise TraceError(
                f"{self._name} is a @cute.jit function, so it is called rather than launched",
                f"Write `{self._name}(...)`. To run it on a grid, put @cute.kernel or "
                "@tile.kernel on it instead.",
            )

        __getitem__ = launch  # Triton's spelling gets the same advice

    def _arrange(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
        return self._parameters.bind(args, kwargs).values

    @breaks_graph
    def _call(self, /, *args: object, **kwargs: object) -> object:
        if active.get() is not None:
            if self._parameters.has_dtypes:
                bound = self._parameters.bind(args, kwargs)
                return bound.call(self._traceable.rewritten, bound.values)
            return self._traceable.rewritten(*args, **kwargs)
        if self._has_operator:
            result = through_operator(self, self._parameters, args, kwargs)
            if result is not None:
                return result
        call = self._defer(*args, **kwargs)
        if call.arguments.declared:
            return call
        return self._run(call, args, kwargs)

    def _defer(self, /, *args: object, **kwargs: object) -> DeferredCall:
        arguments = Arguments(self._parameters.bind(args, kwargs))
        return DeferredCall(self._traceable.rewritten, arguments, self)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: JitFunction[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Callable[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jit function {self._parameters}>"


def jit(function: Callable[P, R]) -> JitFunction[P, R]:
    """Make a host function, which prepares and launches kernels, or a helper for kernels.

    Called from Python, it is traced once for each signature, and later calls only launch. Called
    while tracing, it is inlined, and its `if`, `for` and `while` may depend on run-time values.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def double_kernel(x, y):
    ...     y[cute.thread_idx().x] = 2 * x[cute.thread_idx().x]
    >>> @cute.jit
    ... def double(x):
    ...     y = cute.empty(x.shape, like=x)
    ...     double_kernel.launch(x, y, grid=1, block=cute.size(x))
    ...     return y
    >>> double(np.arange(4))
    array([0, 2, 4, 6])
    """
    return JitFunction(function)
