"""`bench`: timing candidates fairly, on a GPU whose clock follows the power it has just drawn."""

import contextlib
import functools
import math
import random
import statistics
import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cute_py.dsl import IMMUTABLES, active
from cute_py.errors import LaunchError
from cute_py.runtime import driver
from cute_py.runtime.arrays import allocate, borrow
from cute_py.runtime.driver import Gpu, bindings, call
from cute_py.runtime.stream_order import adapters_of, byte_range, current_stream
from cute_py.tensor import ArrayEngine, Device, Strided, Tensor, dlpack, from_strided, uint8, view
from cute_py.tensor.interop import ALLOCATION_ALIGNMENT, TORCH, WITH_OWN_STREAM, adapter_of

_GRAPH_BELOW_SECONDS = 100e-6
_CALLS_IN_A_GRAPH = 50
_CACHES_TO_ROTATE = 3
_MAX_SETS = 256
_SETTLING_SECONDS = 0.25
_EVENT_RESOLUTION = 1e-6  # Events cannot tell less.
_PYTREE = IMMUTABLES.extended({Tensor: None})

InputSets = Sequence[Sequence[object]]
Batch = Callable[[], object]


@dataclass
class _Region:
    """A range of bytes in GPU memory, and the positions of the arrays that lie in it."""

    start: int
    end: int
    members: list[int]


class RotatingBuffers:
    """Makes copies of the arrays among some values, to cycle through so that none stays in L2.

    Arrays that overlap are copied as one region, so aliases stay aliases.
    """

    def __init__(self, values: Iterable[object]) -> None:
        self._values = tuple(values)
        self.given = list(filter(_is_stored, _PYTREE.leaves(self._values)))
        self.arrays = list(map(_storage, self.given))
        self.regions = _regions(self.arrays)
        self.bytes = sum(region.end - region.start for region in self.regions)

    def replicate(self, only: set[int] | None = None) -> tuple[tuple[object, ...], list[int]]:
        """Return the values with copies of their arrays, and where each region's copy starts.

        With `only`, arrays that overlap none at those positions stay as they are.
        """
        copies = list(self.given)
        starts = []
        for region in self.regions:
            if only is not None and only.isdisjoint(region.members):
                starts.append(region.start)
                continue
            first = self.arrays[region.members[0]]
            skew = region.start % ALLOCATION_ALIGNMENT  # A copy is aligned as its original is.
            size = skew + region.end - region.start
            size += -size % ALLOCATION_ALIGNMENT
            block = allocate((size,), (1,), uint8, first.device, first.owner)
            starts.append(block.pointer + skew)
            self.restore(region, starts[-1])
            for index in region.members:
                offset = skew + self.arrays[index].pointer - region.start
                copies[index] = _moved(self.given[index], self.arrays[index], block, offset)
        fresh = iter(copies)
        values = _PYTREE.map_leaves(self._values, lambda x: next(fresh) if _is_stored(x) else x)
        return values, starts

    def restore(self, region: _Region, start: int) -> None:
        """Copy a region to `start`, on the current stream."""
        device = self.arrays[0].device
        stream = current_stream(device, self.given)
        with driver.gpu(device.index).current():
            driver.call("cuMemcpyDtoDAsync", start, region.start, region.end - region.start, stream)


def _is_stored(value: object) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value.engine, ArrayEngine)
    return dlpack.is_array(value)


def _storage(value: object) -> Strided:
    engine = value.engine if isinstance(value, Tensor) else None
    return engine.array if isinstance(engine, ArrayEngine) else borrow(value)


def _regions(arrays: Sequence[Strided]) -> list[_Region]:
    ranges = [(x.start, x.stop, i) for i, x in enumerate(map(byte_range, arrays)) if x]
    regions: list[_Region] = []
    for start, end, index in sorted(ranges):
        if not regions or start >= regions[-1].end:
            regions.append(_Region(start, end, []))
        regions[-1].end = max(regions[-1].end, end)
        regions[-1].members.append(index)
    return regions


def _moved(given: object, array: Strided, block: Strided, offset: int) -> object:
    """Return an array like `given` at `offset` in a block of bytes, or else a tensor like it."""
    adapter = adapter_of(given)
    if adapter is adapter_of(block.owner):
        native = adapter.view(block.owner, offset, array, given)
        if native is not None:
            return native
    copy = block.view(offset, array.dtype, array.shape, array.strides)
    copy.readonly = array.readonly
    if not (isinstance(given, Tensor) and isinstance(given.engine, ArrayEngine)):
        return from_strided(copy)
    return view(ArrayEngine(copy, given.engine.dynamic), given.layout, given.offset, given.bounds)


class Timings(dict[str, float]):
    """Each candidate's median seconds per call, by name. It prints as a table."""

    def __init__(self, seconds: dict[str, float], control: float, notes: Sequence[str]) -> None:
        super().__init__(seconds)
        self._notes = notes
        self.control = control
        """The first candidate's speed over its own. A ratio no further from 1 is noise."""

    def __repr__(self) -> str:
        first, base = next(iter(self.items()))
        rows = [*self.items(), (f"{first} (control)", base / self.control)]
        return "\n".join([*speed_table(rows, base), *self._notes])


def speed_table(rows: Sequence[tuple[str, float]], base: float) -> list[str]:
    """Return the lines of a table of names, times, and speeds over that of `base` seconds."""
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:<{width}}  {x * 1e6:>10.2f}  {base / x:>6.3f}" for name, x in rows]
    return [f"{'':<{width}}  {'time (us)':>10}  {'speed':>6}", *lines]


def bench(
    candidates: Callable[..., object] | Mapping[str, Callable[..., object]],
    /,
    *arguments: object,
    inputs: InputSets | None = None,
    turn_seconds: float = 1.25,
    rounds: int = 3,
    graph: bool | None = None,
) -> Timings:
    """Time one function, or several by name, on the current stream of a GPU.

    After a short round that warms the GPU, each of `rounds` gives every candidate a turn, in
    shuffled order. The first 0.25 s of a turn, but at most half, is not timed. The first candidate
    gets a second turn, as a control. Short calls are replayed from a CUDA graph if they can be
    captured; `graph` overrides "short".

    Candidates get rotating buffers: enough copies of `arguments` to flush the L2 cache. With
    `inputs` they get those instead.

    >>> import numpy as np, cute_py as cute
    >>> candidates = {"gelu": cute.ops.gelu, "softmax": cute.ops.softmax}
    >>> x = np.ones((1024, 1024), np.float16)
    >>> print(cute.bench(candidates, cute.to_device(x), turn_seconds=0.1))  # doctest: +SKIP
    """
    named = _named(candidates)
    if not (isinstance(rounds, int) and rounds >= 1 and 0 < turn_seconds < math.inf):
        raise LaunchError(f"cannot time {rounds} rounds with turns of {turn_seconds} seconds")
    if inputs is not None and (
        arguments or not len(inputs) or not all(isinstance(x, tuple | list) for x in inputs)
    ):
        raise LaunchError(
            "`inputs` is a list of tuples of arguments, and takes the place of other arguments",
            "Write `bench(candidates, a, b)` or `bench(candidates, inputs=[(a0, b0), (a1, b1)])`.",
        )
    buffers = RotatingBuffers(arguments if inputs is None else map(tuple, inputs))
    timer = Timer(buffers)
    rotated = buffers.bytes
    if inputs is None:
        inputs = [buffers.replicate()[0] for _ in range(timer.sets_needed)]
        rotated *= len(inputs)
    functions = list(named.values())
    (*seconds, again), are_graphs = timer.compare(
        [*functions, functions[0]], inputs, turn_seconds, rounds, graph
    )
    notes = [f"{timer.gpu.name}, {len(inputs)} input sets"]
    if rotated < _CACHES_TO_ROTATE * timer.gpu.l2_bytes:
        notes[0] += ", which may stay in the L2 cache"
    if any(are_graphs):
        eager = [name for name, is_graph in zip(named, are_graphs, strict=False) if not is_graph]
        notes[0] += ", CUDA graphs"
        notes += [f"{name} could not be captured, so its time may be the host's" for name in eager]
    return Timings(dict(zip(named, seconds, strict=True)), seconds[0] / again, notes)


def _named(given: object) -> dict[str, Callable[..., object]]:
    if callable(given):
        return {getattr(given, "__name__", "function"): given}
    if not isinstance(given, Mapping) or not given or not all(map(callable, given.values())):
        raise LaunchError(
            f"cute.bench times a function or a dict of functions, not a {type(given).__name__}",
            'Write `cute.bench({"old": f, "new": g}, *arguments)`.',
        )
    return dict(given)


class Timer:
    """Times functions on the GPU and the current stream of some arrays."""

    def __init__(self, buffers: RotatingBuffers) -> None:
        self._device = device = _device_of(buffers)
        self.gpu = driver.gpu(device.index)
        self._given = buffers.given
        self._stream = current_stream(device, self._given)
        if active.get() is not None or self.gpu.is_capturing(self._stream):
            raise LaunchError("nothing can be timed while it is traced or captured into a graph")
        self.gpu.synchronize()  # The arrays are copied next, whichever stream produces them.
        wanted = _CACHES_TO_ROTATE * self.gpu.l2_bytes
        self.sets_needed = min(_MAX_SETS, math.ceil(wanted / (buffers.bytes or wanted)))

    def compare(
        self,
        functions: Sequence[Callable[..., object]],
        inputs: InputSets,
        turn_seconds: float,
        rounds: int,
        graph: bool | None = None,
        after_turn: Callable[[], object] = lambda: None,
    ) -> tuple[list[float], list[bool]]:
        """Return each function's median seconds per call, and whether it was run as a graph."""
        is_short = [self._is_short(function, inputs) for function in functions]
        are_graphs = [any(is_short) if graph is None else graph] * len(functions)
        samples: list[list[float]] = [[] for _ in functions]
        order = random.Random()  # With a seed, one candidate would be lucky every time.
        for length in (min(turn_seconds, _SETTLING_SECONDS), *[turn_seconds] * rounds):
            for index in order.sample(range(len(functions)), len(functions)):
                seconds, are_graphs[index] = self._turn(
                    functions[index], inputs, length, are_graphs[index]
                )
                samples[index].append(seconds)
                after_turn()
        return [statistics.median(times[1:]) for times in samples], are_graphs

    def _is_short(self, function: Callable[..., object], inputs: InputSets) -> bool:
        """Whether the host's time would show in a call's."""
        inputs = inputs[:8]
        lap = functools.partial(_laps, function, inputs, 1)
        lap()  # It may compile.
        host_seconds = min(timeit.repeat(lap, number=1, repeat=2))
        return self._time(lap, 2) < max(_GRAPH_BELOW_SECONDS * len(inputs), 2 * host_seconds)

    def _turn(
        self, function: Callable[..., object], inputs: InputSets, seconds: float, as_graph: bool
    ) -> tuple[float, bool]:
        laps = math.ceil(_CALLS_IN_A_GRAPH / len(inputs))
        recorded = functools.partial(_laps, function, inputs, laps)
        with self._graph_of(recorded) if as_graph else contextlib.nullcontext() as replay:
            laps = laps if replay else 1
            batch = replay or functools.partial(_laps, function, inputs, laps)
            batch()
            settling = min(seconds / 2, _SETTLING_SECONDS)
            settled = self._time(batch, max(1, round(settling / self._time(batch, 1))))
            repeats = max(1, round((seconds - settling) / settled))
            batch()  # so that the timing starts with a busy GPU
            return self._time(batch, repeats) / laps / len(inputs), replay is not None

    @contextlib.contextmanager
    def _graph_of(self, function: Batch) -> Iterator[Batch | None]:
        """Give a function that replays `function` from a CUDA graph, or None if none can.

        Use it at once: a library's temporaries go back to its pool, which may later release them.
        """
        libraries = adapters_of(self._given)
        adapter = next((x for x in WITH_OWN_STREAM if libraries == {x}), TORCH)
        with self.gpu.current():
            self.gpu.synchronize()
            # The default stream cannot be captured.
            with adapter.side_stream(self._device, _own_stream(self.gpu)) as side:
                function()  # Libraries set up pools and workspaces for each new stream.
                self.gpu.synchronize()
                executable = _capture(function, side)
            if executable is None:
                yield None
                return
            try:
                yield functools.partial(call, "cuGraphLaunch", executable, self._stream)
            finally:
                bindings().cuGraphExecDestroy(executable)

    def _time(self, batch: Batch, repeats: int) -> float:
        return max(driver.time_on_gpu(self.gpu, batch, repeats, self._stream), _EVENT_RESOLUTION)


def _laps(function: Callable[..., object], inputs: InputSets, count: int) -> None:
    for _ in range(count):
        for arguments in inputs:
            function(*arguments)


def _device_of(buffers: RotatingBuffers) -> Device:
    devices = {array.device for array in buffers.arrays}
    if not devices:
        return TORCH.current_gpu() or Device("cuda", 0)
    if len(devices) > 1 or min(devices).kind != "cuda":
        places = " and ".join(sorted(map(str, devices)))
        raise LaunchError(
            f"cute.bench times one GPU, but the arrays are on {places}",
            "Move them to a GPU. The simulator's speed says nothing of a kernel's.",
        )
    return devices.pop()


def _capture(function: Batch, stream: int) -> object:
    """Capture through the driver, since a failed capture of torch's own disables its generator."""
    cuda = bindings()
    graph = None
    call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        try:
            function()
        finally:
            graph = call("cuStreamEndCapture", stream)
        if not cuda.cuGraphGetNodes(graph, 0)[2]:
            return None
        flag = cuda.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        return call("cuGraphInstantiate", graph, int(flag))
    except (LaunchError, RuntimeError):  # It has just run, so only the capture can be at fault.
        TORCH.clear_error()
        return None
    finally:
        if graph is not None:
            cuda.cuGraphDestroy(graph)


@functools.cache  # It lives for ever, since memory that was allocated on it is freed on it.
def _own_stream(gpu: Gpu) -> int:
    return int(call("cuStreamCreate", int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)))
