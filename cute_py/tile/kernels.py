"""`kernel`: tracing a tile kernel once, compiling it, and launching it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cute_py as cute
from cute_py import ir
from cute_py.dsl import KernelTrace, kernel_trace
from cute_py.hardware import MAX_BLOCK_THREADS, WARP_SIZE
from cute_py.ir.analysis import Uniformity
from cute_py.pipeline import MAX_STAGES
from cute_py.runtime import (
    BoundArguments,
    DeferredCall,
    KernelTracer,
    Launchable,
    LaunchOptions,
    add_launch,
    three_extents,
    trace_kernel,
)
from cute_py.tile import advice
from cute_py.tile.api.pipelines import check_equal_rows
from cute_py.tile.api.recording import TileTrace
from cute_py.tile.compiler import compile_tiles
from cute_py.tile.passes import checks, scheduling
from cute_py.tile.passes.block_size import choose_threads
from cute_py.tile.program import Choices, Options


def _threads(options: LaunchOptions) -> int:
    threads, *others = options.block_shape()
    if others != [1, 1] or threads.bit_count() != 1 or threads < WARP_SIZE:
        raise cute.LaunchError(
            f"the block of a tile kernel is a power of two from {WARP_SIZE} to {MAX_BLOCK_THREADS} "
            f"threads, not {threads if others == [1, 1] else (threads, *others)}",
            "Leave `block=` out, and it follows from the tiles.",
        )
    return threads


def _checked(given: Mapping[str, Any]) -> Options:
    for name, value in given.items():
        if name == "stages" and not (
            value is None or (type(value) is int and 1 <= value <= MAX_STAGES)
        ):
            raise cute.LaunchError(
                f"`stages` is a Python int from 1 to {MAX_STAGES}, not {value!r}"
            )
        if name != "stages" and not isinstance(value, bool | None):
            raise cute.LaunchError(f"`{name}` is True or False, not {value!r}")
    return Options()._replace(**given)


class TileKernel(Launchable):
    """A function of tiles that every block of a grid runs. See `kernel`."""

    _required = ("grid",)
    launch: Callable[..., DeferredCall | None]
    """Runs it, as `cute.kernel`'s `launch` does, with the further options that `kernel` lists."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        own = self._parameters.signature.parameters
        self._pass_options = [name for name in Options._fields if name not in own]

    def choices(self, /, *args: object, **kwargs: object) -> Choices:
        """Return what the library chooses for a launch with these arguments. Nothing runs."""
        kwargs.setdefault("grid", kwargs.get("cluster") or 1)
        options, bound = self._parse(args, kwargs)
        reports: list[Choices] = []

        def record(bound: BoundArguments, options: LaunchOptions) -> None:
            reports.append(self._record(bound, options, lists_passes=True))

        self._plan(self._as_host_function(record, bound, options))
        return reports[-1]

    def _parse(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[LaunchOptions, BoundArguments]:
        """The options of the passes go before the kernel's arguments, as static ones."""
        own = {name: value for name, value in kwargs.items() if name not in self._pass_options}
        options, bound = super()._parse(args, own)
        for name in reversed(self._pass_options):
            bound = bound.after(name, kwargs.get(name), is_static=True)
        return options, bound

    def _record(
        self, bound: BoundArguments, options: LaunchOptions, lists_passes: bool = False
    ) -> Choices:
        count = len(self._pass_options)
        given = _checked(
            dict(zip(self._pass_options, cute.static(tuple(bound.values[:count])), strict=True))
        )
        scheduler = None
        if given.persistent:
            grid = three_extents(options.grid, "grid")
            cluster = options.cluster_shape(cute.target_of().arch)
            scheduler = scheduling.make_scheduler(grid, cluster)
            options = options._replace(grid=tuple(map(cute.round_up, grid, cluster or (1, 1, 1))))
        is_block_given = options.block is not None
        threads = _threads(options) if is_block_given else MAX_BLOCK_THREADS
        tracer = self._trace(bound, options._replace(block=threads), is_block_given)
        if not is_block_given:
            threads = choose_threads(tracer.launch.kernel.body, tracer.trace.target)
            if tracer.trace.knows_block and threads != MAX_BLOCK_THREADS:
                tracer = self._trace(bound, options._replace(block=threads), is_block_given)
        tiles: TileTrace = tracer.trace.singletons[TileTrace]
        for rows in tiles.equal_rows:
            check_equal_rows(rows, tracer)
        ir.verify(tracer.launch.kernel)
        uniformity = Uniformity(tracer.launch.kernel, tracer.trace.assumed_uniform)
        checks.check_uniformity(tracer.launch.kernel, uniformity)
        if not (is_block_given or tracer.trace.knows_block):
            checks.check_atomics(tracer.launch.kernel, uniformity)
        checks.warn_of_dropped_results(tracer.launch.kernel.body, tiles.expected)
        choices = compile_tiles(
            tracer,
            threads,
            given,
            is_block_given=is_block_given,
            scheduler=scheduler,
            lists_passes=lists_passes,
        )
        add_launch(tracer.launch, options)
        return choices

    def _trace(
        self, bound: BoundArguments, options: LaunchOptions, is_block_given: bool
    ) -> KernelTracer:
        function = self._traceable.rewritten

        @functools.wraps(function)
        def body(*args: object, **kwargs: object) -> object:
            kernel_trace().singletons[TileTrace] = TileTrace(is_block_given)
            return function(*args[len(self._pass_options) :], **kwargs)

        return trace_kernel(body, bound, options, KernelTrace.run_finishers)

    def _advice(self, keywords: Mapping[str, object]) -> str:
        return advice.KEYWORDS.advice(*keywords) or super()._advice(keywords)


def kernel(function: Callable[..., object]) -> TileKernel:
    """Make a kernel that works on tiles, to be started with `.launch(*arguments, grid=...)`.

    The compiler picks layouts and instructions, and pipelines loops. `.choices(...)` shows what it
    chose, and these keywords of the launch steer it:

    - `block`: the threads that hold tiles, a power of two. A producer warp comes on top.
    - `stages`: of each pipelined loop, from 1 to 16. 1 turns pipelining off.
    - `producer`, `ping_pong`: True or False, for a warp that only loads, and for two warpgroups
      that take turns on the tensor cores.
    - `persistent=True`: the blocks that are resident at once loop over the grid.
    - `cluster`: the loads that its blocks share are multicast.

    A parameter of the kernel named `stages`, `producer`, `ping_pong` or `persistent` gets that
    keyword instead. See docs/reference/language/tile-tuning.md.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def centre(x):
    ...     row = x[cute.block_idx().x, None]
    ...     values = tile.load(row, 3)
    ...     tile.store(row, values - values.sum() / 3)
    >>> x = np.array([[1.0, 2, 3], [0, 0, 6]])
    >>> centre.launch(x, grid=2)
    >>> x.tolist()
    [[-1.0, 0.0, 1.0], [-2.0, -2.0, 4.0]]
    """
    if not inspect.isfunction(function):
        raise cute.TraceError(f"@tile.kernel decorates a Python function, not {function!r}")
    return TileKernel(function)
