"""`kernel`: rehearsing a tile kernel, making its choices, and launching it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import cute_py as cute
from cute_py.hardware import Target
from cute_py.tile import advice, checks
from cute_py.tile.api.dot import Product
from cute_py.tile.inference import MOST_THREADS, choose_threads, infer_layouts
from cute_py.tile.lower.stages import Ring
from cute_py.tile.program import Program
from cute_py.tile.report import Choices

_GRID = ("grid_x", "grid_y", "grid_z")
_STATIC_OPTIONS = ("block", "cluster", "overlap", "reports")
_OPTIONS = tuple(f"_{name}" for name in (*_GRID, "stream", *_STATIC_OPTIONS))


class _Rehearsed(BaseException):
    """Ends a trace before it becomes a launch."""


class _Reported(BaseException):
    """Ends a call before it is compiled."""


def _signature(function: Callable[..., Any], *names: str) -> inspect.Signature:
    """Return the function's signature, with more parameters in front."""
    own = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY, annotation=annotation)
        for name in names
        for annotation in [cute.Constexpr if name[1:] in _STATIC_OPTIONS else Any]
    ]
    return inspect.Signature([*own, *inspect.signature(function).parameters.values()])


def _by_name(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(signature.bind(*args, **kwargs).arguments)


def _threads(block: Any) -> int:
    threads = block[0] if isinstance(block, tuple) and cute.size(block) == block[0] else block
    if not isinstance(threads, int) or threads.bit_count() != 1 or not 32 <= threads <= 1024:
        raise cute.LaunchError(
            f"the block of a tile kernel is a power of two from 32 to 1024 threads, not {block!r}",
            "Leave `block=` out, and it follows from the tiles.",
        )
    return threads


def _plan(rehearse: Callable[[Program], None], block: Any, target: Target) -> Program:
    """Return a rehearsal for the block's final size, with a layout for each tile."""
    # With the most threads, no layout that the author asks for has too many.
    rehearsal = Program(MOST_THREADS if block is None else _threads(block), target)
    if block is None:
        rehearsal.in_block = ""
    rehearse(rehearsal)
    if block is None:
        rehearsal = Program(choose_threads(rehearsal), target)
        rehearse(rehearsal)
    for node, layout in infer_layouts(rehearsal).items():
        node.layout = layout
    checks.warn_of_dropped_results(rehearsal)
    return rehearsal


def _make_host(function: Callable[..., Any]) -> Any:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def body(program: Program, copies: Any, /, *args: Any, **kwargs: Any) -> Any:
        program.arguments = _by_name(signature, args, kwargs)
        with program.activated():
            for ring, own in zip(program.all(Ring), copies, strict=True):
                ring.open(own)
            result = function(*args, **kwargs)
        if program.is_rehearsal:
            raise _Rehearsed
        return result

    body.__signature__ = _signature(function, "_program", "_tma")  # type: ignore[attr-defined]
    kernel = cute.kernel(body)

    @functools.wraps(function)
    def host(x: Any, y: Any, z: Any, stream: Any, /, *args: Any, **kwargs: Any) -> None:
        (block, cluster, overlap, reports), args = args[:4], args[4:]
        launch = functools.partial(kernel.launch, grid=(x, y, z), cluster=cluster, **kwargs)

        def rehearse(program: Program) -> None:
            with contextlib.suppress(_Rehearsed):
                launch(program, (), *args, block=program.threads)

        rehearsal = _plan(rehearse, block, cute.target_of(None))
        arguments = _by_name(signature, args, kwargs)
        for ring in rehearsal.all(Ring):
            ring.check(arguments)
        copies = tuple(ring.map(rehearsal, arguments) for ring in rehearsal.all(Ring))
        for product in rehearsal.all(Product):
            product.settle()
        program = Program(rehearsal.threads, rehearsal.target, rehearsal)
        launch(program, copies, *args, block=program.threads, stream=stream, overlap=overlap)
        if reports:
            raise _Reported(Choices(program.threads, program.choices))

    host.__signature__ = _signature(function, *_OPTIONS)  # type: ignore[attr-defined]
    return cute.jit(host)


class TileKernel:
    """A function of tiles that every block of a grid runs. See `kernel`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise cute.TraceError(f"@tile.kernel decorates a Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self._name, self._host = function.__name__, _make_host(function)
        self._signature = inspect.signature(function)

    def launch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run it, as `cute.kernel`'s `launch` does. Without `block=`, the tiles decide its size."""
        options = self._options(kwargs)
        try:
            return self._host(*options, False, *args, **kwargs)
        except cute.LaunchError:
            self._check(options, args, kwargs)  # only now, since it takes as long as a launch
            raise

    def choices(self, /, *args: Any, **kwargs: Any) -> Choices:
        """Return what the library chooses for a launch with these arguments. Nothing runs."""
        kwargs.setdefault("grid", kwargs.get("cluster") or 1)
        options = self._options(kwargs)
        self._check(options, args, kwargs)
        try:
            cute.compile(self._host, *options, True, *args, **kwargs)
        except _Reported as report:
            return report.args[0]
        raise AssertionError("the trace always ends with its report")

    def _check(self, options: tuple[Any, ...], args: Any, kwargs: Any) -> None:
        """Refuse a grid or arguments that do not fit, naming only the author's parameters."""
        for extent in options[: len(_GRID)]:
            dtype = getattr(extent, "dtype", None) if isinstance(extent, cute.Arithmetic) else None
            if not (dtype.is_integer if dtype else isinstance(extent, numbers.Integral)):
                kind = dtype or type(extent).__name__
                raise cute.LaunchError(
                    f"the extents of `grid` are integers, but one is a {kind}",
                    "Count the tiles with cute.ceil_div.",
                ) from None
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            names = self._signature.parameters
            unknown = next((name for name in kwargs if name not in names), "")
            raise cute.LaunchError(
                f"cannot call {self._name}({', '.join(names)}): {error}",
                advice.for_keyword(unknown),
            ) from None

    def _options(self, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Take the options out. The grid comes apart, since numbers in a tuple would be static."""
        take = kwargs.pop
        grid = take("grid", None)
        extents = grid if isinstance(grid, tuple | list) else (grid,)
        if grid is None or not 1 <= len(extents) <= 3:
            raise cute.LaunchError(f"a launch of {self._name} needs a `grid=` of 1 to 3 extents")
        options = take("stream", None), take("block", None), take("cluster", None)
        return *(*extents, 1, 1)[:3], *options, take("overlap", False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise cute.TraceError(
            f"{self._name} is a kernel, so it is launched rather than called",
            f"Write `{self._name}.launch(..., grid=)`, or use @cute.jit for a helper.",
        )

    __getitem__ = __call__  # Triton's spelling gets the same advice

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]  # by name, as a function is


def kernel(function: Callable[..., Any]) -> TileKernel:
    """Make a kernel that works on tiles, to be started with `.launch(*arguments, grid=...)`.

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
    return TileKernel(function)
