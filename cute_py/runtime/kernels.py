"""`kernel`: functions that a grid of threads runs, and their `launch`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, overload

from cute_py.advice import Spellings
from cute_py.dsl import active
from cute_py.errors import LaunchError, TraceError
from cute_py.hardware import WARP_SIZE
from cute_py.layout import Int, IntTuple
from cute_py.runtime.dispatch.dispatch_cache import DispatchCache
from cute_py.runtime.functions import Decorated, DeferredCall
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.plan.kernel_trace import LaunchOptions, Pass, three_extents, trace_launch
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.signature.parameters import BoundArguments
from cute_py.runtime.stream_order import as_stream
from cute_py.runtime.targets import gpu_of
from cute_py.sim import SM_COUNT
from cute_py.tensor.interop import breaks_graph

Extents = IntTuple | Sequence[Int]
"""One to three integers, which in a host function may be traced."""

_KEYWORDS = Spellings(
    {
        "num_warps": "A launch counts threads, as in `block=128`.",
        "num_stages": "Stages belong to cute.Pipeline.",
    }
)
_LAUNCH_OPTIONS = (
    "Then come `grid=`, `block=`, and maybe `cluster=`, `stream=`, `overlap=` or `cooperative=`."
)


class Launchable(Decorated):
    """What thread-level and tile kernels share: `launch`, with its options and its errors."""

    extent_options = ("grid", "block", "cluster")
    """The options that may be lists, whose items a trace then depends on."""
    _required: tuple[str, ...] = ("grid", "block")

    if not TYPE_CHECKING:
        __slots__ = ("launch",)  # which the dispatch cache fills

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._dispatch_cache = DispatchCache(self, "launch", self._launch, self._arrange, "grid")
        self._option_names = set(LaunchOptions._fields)
        if "cooperative" in self._parameters.signature.parameters:  # as a GEMM's may be called
            self._option_names.remove("cooperative")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        options = ", ".join(f"{name}=" for name in self._required)
        raise TraceError(
            f"{self._name} is a kernel, so it is launched rather than called",
            f"Write `{self._name}.launch(..., {options})`, or use @cute.jit for a helper.",
        )

    __getitem__ = __call__  # Triton's spelling gets the same advice

    def __repr__(self) -> str:
        return f"<kernel {self._parameters}>"

    @breaks_graph
    def _launch(self, /, *args: object, **kwargs: object) -> object:
        """`launch(*arguments, grid, block, cluster=None, stream=None, ...)` runs the kernel.

        `grid` counts blocks and `block` threads, each with one to three integers. CUDA tensors
        run on their GPU, on `stream` or the framework's current one, and the call does not wait.
        The current stream and `stream` wait for each other, before and after the kernel.
        CPU arrays run in the simulator. `overlap` is programmatic dependent launch (PDL): the
        kernel may start before the previous one has ended, and waits for that before it touches
        global memory. `cooperative` guarantees that all blocks are resident at once, so that they
        may wait for each other, and refuses a grid that does not fit.
        """
        options, bound = self._parse(args, kwargs)
        trace = active.get()
        if isinstance(trace, HostTrace):
            self._record(bound, options)
            return None
        if trace is not None:
            raise TraceError("a kernel cannot launch another")
        call = self._as_host_function(self._record, bound, options)
        if call.arguments.declared:
            return call
        if type(options.grid) not in (int, tuple):  # the only grids that the fast path reads
            kwargs["grid"] = three_extents(options.grid, "grid")
        return self._run(call, args, kwargs)

    def resident_blocks(self, /, *args: object, **kwargs: object) -> int:
        """Return the most blocks that a cooperative launch with these arguments may have.

        It takes what `launch` does, but needs no `grid`. It traces the kernel, and runs nothing.

        >>> import numpy as np, cute_py as cute
        >>> @cute.kernel
        ... def fill(x):
        ...     x[cute.block_idx().x, cute.thread_idx().x] = 1
        >>> fill.resident_blocks(np.zeros((8, 1024)), block=1024)  # two on each simulated SM
        8
        """
        options, bound = self._parse(args, {**kwargs, "grid": kwargs.get("cluster") or 1})
        found: list[int] = []

        def measure(bound: BoundArguments, options: LaunchOptions) -> None:
            host = HostTrace.current()
            host.uses_occupancy = True
            self._record(bound, options)
            sm_count = host.target.sm_count if host.arguments.declared else SM_COUNT
            gpu = gpu_of(host.arguments.device)
            found.append(host.launches.pop().resident_blocks(gpu, sm_count))

        trace = active.get()
        if isinstance(trace, HostTrace):
            measure(bound, options)
        elif trace is None:
            self._plan(self._as_host_function(measure, bound, options))
        else:
            raise TraceError("a kernel cannot ask how many blocks fit", "Use `cute.grid_dim()`.")
        return found[-1]

    def _parse(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[LaunchOptions, BoundArguments]:
        own = {name: value for name, value in kwargs.items() if name not in self._option_names}
        options = LaunchOptions._make(map(kwargs.get, LaunchOptions._fields))
        if "cooperative" in own:
            options = options._replace(cooperative=None)
        if options.grid is None or (options.block is None and "block" in self._required):
            needed = " and ".join(f"a `{name}=`" for name in self._required)
            advice = "Count blocks and threads, as in `grid=cute.ceil_div(n, 128), block=128`."
            advice = self._advice(own) if "num_warps" in own else advice
            raise LaunchError(f"a launch of {self._name} needs {needed}", advice)
        return options, self._parameters.bind(args, own, self._advice)

    def _advice(self, keywords: Mapping[str, object]) -> str:
        """Return the way out of a launch whose arguments do not fit the kernel's parameters."""
        warps = keywords.get("num_warps")
        if type(warps) is int:
            return f"A launch counts threads: write `block={WARP_SIZE * warps}`."
        return _KEYWORDS.advice(*keywords) or _LAUNCH_OPTIONS

    def _arrange(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
        options, bound = self._parse(args, kwargs)
        return options.before(bound).values

    def _as_host_function(
        self,
        record: Callable[[BoundArguments, LaunchOptions], object],
        bound: BoundArguments,
        options: LaunchOptions,
    ) -> DeferredCall:
        """Return a launch from plain Python as the call of a host function of one line."""
        form = bound._replace(values=())  # which holds no array

        def host_function(*values: object) -> None:
            traced_options, own = LaunchOptions.split(values)
            record(form._replace(values=own), traced_options)

        host_function.__name__ = self._name
        if options.stream is not None:
            as_stream(options.stream)
        return DeferredCall(host_function, Arguments(options.normalized().before(bound)), None)

    def _record(self, bound: BoundArguments, options: LaunchOptions) -> object:
        """Add a launch to the host function that is being traced, by way of `trace_launch`."""
        raise NotImplementedError


class KernelFunction(Launchable):
    """A function that every thread of a grid runs. See `kernel`."""

    def __init__(self, function: Callable[..., object], passes: Sequence[Pass]) -> None:
        super().__init__(function)
        if not isinstance(passes, tuple | list) or not all(map(callable, passes)):
            raise TraceError(f"`passes` is a list of functions of a kernel, not {passes!r}")
        self._passes = tuple(passes)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return types.SimpleNamespace(
            launch=functools.partial(self.launch, instance),
            resident_blocks=functools.partial(self.resident_blocks, instance),
        )

    if TYPE_CHECKING:

        def launch(
            self,
            /,
            *args: object,
            grid: Extents,
            block: Extents,
            cluster: Extents | None = None,
            stream: object = None,
            overlap: bool = False,
            cooperative: bool = False,
            **kwargs: object,
        ) -> DeferredCall | None:
            """Run the kernel on `grid` blocks of `block` threads. See `kernel`."""

    def _record(self, bound: BoundArguments, options: LaunchOptions) -> None:
        trace_launch(self._traceable.rewritten, bound, options, self._passes)


@overload
def kernel(function: Callable[..., object], *, passes: Sequence[Pass] = ()) -> KernelFunction: ...
@overload
def kernel(*, passes: Sequence[Pass] = ()) -> Callable[[Callable[..., object]], KernelFunction]: ...
def kernel(function: Callable[..., object] | None = None, *, passes: Sequence[Pass] = ()) -> object:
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
