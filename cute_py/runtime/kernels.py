"""`kernel`: functions that a grid of threads runs, and their `launch`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, overload

from cute_py.dsl import active
from cute_py.errors import LaunchError, TraceError
from cute_py.runtime.dispatch.dispatch_cache import DispatchCache, through_shortcuts
from cute_py.runtime.dynamo import breaks_graph
from cute_py.runtime.functions import Decorated, DeferredCall
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.plan.kernel_trace import Pass, three_extents, trace_launch
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.streams import as_stream

_OPTIONS = ("grid", "block", "cluster", "stream", "overlap")

Extents = Any
"""One to three integers, which in a host function may be traced."""


class KernelFunction(Decorated):
    """A function that every thread of a grid runs. See `kernel`."""

    def __init__(self, function: Callable[..., Any], passes: Sequence[Pass]) -> None:
        super().__init__(function)
        if not isinstance(passes, tuple | list) or not all(map(callable, passes)):
            raise TraceError(f"`passes` is a list of functions of a kernel, not {passes!r}")
        self._passes = tuple(passes)
        self._dispatch_cache = DispatchCache(self._launch, self._arrange, opened="grid")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"{self._name} is a kernel, so it is launched rather than called",
            f"Write `{self._name}.launch(..., grid=, block=)`, or use @cute.jit for a helper.",
        )

    __getitem__ = __call__  # Triton's spelling gets the same advice

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return types.SimpleNamespace(launch=functools.partial(self.launch, instance))

    def __repr__(self) -> str:
        return f"<kernel {self._parameters}>"

    if TYPE_CHECKING:

        def launch(
            self,
            /,
            *args: Any,
            grid: Extents,
            block: Extents,
            cluster: Extents | None = None,
            stream: Any = None,
            overlap: bool = False,
            **kwargs: Any,
        ) -> Any:
            """Run the kernel on `grid` blocks of `block` threads. See `kernel`."""

    else:
        launch = through_shortcuts

    @breaks_graph
    def _launch(self, /, *args: Any, **kwargs: Any) -> Any:
        """`launch(*arguments, grid, block, cluster=None, stream=None, overlap=False)` runs it.

        `grid` counts blocks and `block` threads, each with one to three integers. CUDA tensors
        run on their GPU, on `stream` or the framework's current one, and the call does not wait.
        The current stream and `stream` wait for each other, before and after the kernel.
        CPU arrays run in the simulator. With `overlap`, it may start before the previous kernel
        has ended, and waits for that before it touches global memory.
        """
        options, bound = self._split(args, kwargs)
        if options[0] is None or options[1] is None:
            raise LaunchError(
                f"a launch of {self._name} needs `grid=` and `block=`",
                "They count blocks and threads, as in `grid=cute.ceil_div(n, 128), block=128`.",
            )
        trace = active.get()
        if isinstance(trace, HostTrace):
            return self._record(bound, *options)
        if trace is not None:
            raise TraceError("a kernel cannot launch another")
        call = self._as_host_function(bound, *options)
        if call.arguments.declared:
            return call
        if type(options[0]) not in (int, tuple):  # the only grids that shortcuts read
            kwargs["grid"] = three_extents(options[0], "grid")
        return self._run(call.function, call.arguments, args, kwargs)

    def _split(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], BoundArguments]:
        own = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
        try:
            return list(map(kwargs.get, _OPTIONS)), self._parameters.bind(args, own)
        except LaunchError as error:
            advice = "Then come `grid=`, `block=`, and maybe `cluster=`, `stream=` or `overlap=`."
            if type(warps := own.get("num_warps")) is int:
                advice = f"A launch counts threads: write `block={32 * warps}`."
            raise LaunchError(error.problem, advice) from None

    def _arrange(self, args: Any, kwargs: dict[str, Any]) -> Sequence[Any]:
        (grid, *options), bound = self._split(args, kwargs)
        extents = grid if isinstance(grid, list) else [grid]
        return *(*extents, 1, 1)[:3], *options, *bound.values

    def _as_host_function(
        self, bound: BoundArguments, grid: Any, block: Any, cluster: Any, stream: Any, overlap: Any
    ) -> DeferredCall:
        """Return a launch from plain Python as the call of a host function of one line."""
        form = bound._replace(values=())  # which holds no array

        def host_function(*values: Any) -> None:
            self._record(form._replace(values=values[7:]), values[:3], *values[3:7])

        host_function.__name__ = self._name
        if stream is not None:
            as_stream(stream)
        shapes = three_extents(block, "block"), three_extents(cluster or 1, "cluster")
        whole = BoundArguments(
            (*three_extents(grid, "grid"), *shapes, stream, overlap, *bound.values),
            ("grid_x", "grid_y", "grid_z", "block", "cluster", "stream", "overlap", *bound.names),
            (False, False, False, True, True, False, True, *bound.static),
            (),
        )
        return DeferredCall(host_function, Arguments(whole), None)

    def _record(self, bound: BoundArguments, *options: Any) -> None:
        trace: Any = active.get()
        trace.functions += self._passes
        trace.steps.append(
            trace_launch(trace, self._traceable.rewritten, self._passes, bound, *options)
        )


@overload
def kernel(function: Callable[..., Any], *, passes: Sequence[Pass] = ()) -> KernelFunction: ...
@overload
def kernel(*, passes: Sequence[Pass] = ()) -> Callable[[Callable[..., Any]], KernelFunction]: ...
def kernel(function: Callable[..., Any] | None = None, *, passes: Sequence[Pass] = ()) -> Any:
    """Make a kernel, to be started with `.launch(*arguments, grid=..., block=...)`.

    Each of `passes` gets the traced `cute.ir.Kernel`, and changes it or returns a new one.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def powers(x, exponent: cute.Constexpr[int]):
    ...     i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    ...     x[i] = i**exponent
    >>> x = np.zeros(6, np.int32)
    >>> powers.launch(x, 2, grid=2, block=3)
    >>> x.tolist()
    [0, 1, 4, 9, 16, 25]
    """
    if function is None:
        return functools.partial(KernelFunction, passes=passes)
    return KernelFunction(function, passes)
