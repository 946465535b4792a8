"""Stream order: how a call's kernels are ordered with the work of other streams.

Every array has a home stream, on which its producers ran and its allocator will reuse it. A call
forks from its arrays' home streams and joins them again, so to each library the kernels seem to
have run on its own stream. That one rule orders inputs, results and scratch, and keeps them alive.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from cute_py.errors import LaunchError
from cute_py.runtime import driver
from cute_py.tensor import ArrayEngine, Device, Strided, Tensor, dlpack, interop
from cute_py.tensor.dlpack import DEFAULT_STREAM
from cute_py.tensor.interop import adapter_of

common_stream = interop.TORCH.current_stream
"""Returns the current stream of a GPU for arrays whose library has none of its own."""


def current_stream(device: Device, owners: Iterable[object]) -> int:
    """Return the stream for work on `device` that uses `owners`: arrays, tensors or their owners.

    It is a library's own if all are that library's, or if some are and that stream is being
    captured. Else it is the common one.
    """
    if device.kind != "cuda":
        return 0
    for adapter in interop.WITH_OWN_STREAM:
        libraries = adapters_of(owners) if adapter.module in sys.modules else ()
        if adapter in libraries:
            stream = adapter.current_stream(device)
            if len(libraries) == 1 or driver.gpu(device.index).is_capturing(stream):
                return stream
    return common_stream(device)


def adapters_of(owners: Iterable[object]) -> set[interop.Adapter[Any]]:
    """Return the libraries that the memory of arrays, tensors or their owners comes from."""
    return set(map(adapter_of, map(source_of, owners)))


def source_of(owner: object) -> object:
    """Return the other library's array, if there is one, behind a tensor or an owner."""
    if isinstance(owner, Tensor) and isinstance(owner.engine, ArrayEngine):
        owner = owner.engine.array.owner
    return owner.source if isinstance(owner, dlpack.Lease | interop.RawBytes) else owner


def is_stream(value: object) -> bool:
    """Return whether a value looks like some library's stream."""
    return hasattr(value, "wait_event") or hasattr(value, "__cuda_stream__")


def as_stream(stream: Any) -> int:
    """Return the handle of a library's stream, of one with `__cuda_stream__`, or of a handle."""
    handle = stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        _, handle = protocol() if callable(protocol) else protocol  # At first it was a property.
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif not isinstance(stream, int):
        for adapter in interop.ADAPTERS:
            if (handle := adapter.stream_handle(stream)) is not None:
                break
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise LaunchError(
            f"{stream!r} is not a CUDA stream",
            "Pass a torch or CuPy stream, an object with `__cuda_stream__`, or an integer handle.",
        )
    return handle


@dataclass(frozen=True)
class HandBack:
    """Hands memory back to its lender once the work on a stream is done."""

    device: Device
    stream: int

    def __call__(self, deleter: Callable[[], None]) -> None:
        try:
            driver.gpu(self.device.index).waiter.when_done(self.stream, deleter)
        except LaunchError:  # Without a working GPU, no kernel is running.
            deleter()


def _home_streams(device: Device, owners: Iterable[object]) -> set[int]:
    """Return the streams in whose order the memory of `owners` is produced, used and freed."""
    homes = set()
    for owner in owners:
        if type(owner) is driver.DeviceMemory:
            homes.add(owner.stream)
        elif type(owner) is dlpack.Lease and isinstance(owner.postpone, HandBack):
            homes.add(owner.postpone.stream)
        else:
            homes.add(current_stream(device, [owner]))
    return homes


class ArrayUse(NamedTuple):
    """The slots of the arrays that a launch uses, and of those that it may write."""

    used: set[int]
    written: set[int]


class Fork:
    """A context for queueing work on `arrays`, which are `Strided`s or a library's own.

    `current` is the call's stream, and `launches` has the stream of each of its launches.
    """

    def __init__(
        self, gpu: driver.Gpu, arrays: Sequence[object], current: int, launches: Sequence[int] = ()
    ) -> None:
        self._gpu = gpu
        self._arrays = arrays
        self._launches = launches
        self._owners = [x.owner if isinstance(x, Strided) else x for x in arrays]
        self._device = Device("cuda", gpu.index)
        # Work is recorded if the current stream is being captured, or else if a chosen one is.
        captured = next(filter(gpu.is_capturing, dict.fromkeys((current, *launches))), None)
        self._is_captured = captured is not None
        self._origin = current if captured is None else captured
        self._branches = set(launches) - {self._origin}
        homes = _home_streams(self._device, self._owners) - {self._origin}
        # A graph can neither wait for work outside it, nor be waited for while it is recorded.
        self._homes = [home for home in homes if gpu.is_capturing(home) == self._is_captured]

    def __enter__(self) -> Self:
        if self._is_captured:
            self._prepare_graph()
        for home in self._homes:
            self._gpu.order_streams(home, self._origin)
        for branch in self._branches:
            self._gpu.order_streams(self._origin, branch)
        return self

    def __exit__(self, *error: object) -> None:
        for branch in self._branches:
            self._gpu.order_streams(branch, self._origin)
        for home in self._homes:
            self._gpu.order_streams(self._origin, home)

    def _prepare_graph(self) -> None:
        if not self._branches.isdisjoint(driver.DEFAULT_STREAM_HANDLES):
            raise LaunchError(
                "this call is being captured into a graph, but launches a kernel on the default "
                "stream, which cannot be captured",
                "Launch all its kernels on the capturing stream, or make that the current one.",
            )
        owners = self._owners
        if self._origin == common_stream(self._device):
            owners = [x for x in owners if not adapter_of(source_of(x)).has_graph_pools]
        kept = [x.block if type(x) is driver.DeviceMemory else x for x in owners]
        if kept:
            self._gpu.graphs.keep(self._origin, kept)

    def synchronize_for(self, *written: object) -> None:
        """Wait for the kernels if they write an argument whose library has no known stream."""
        if not self._is_captured and not all(map(_has_known_stream, written)):
            with self._gpu.beside_captures():
                driver.call("cuStreamSynchronize", self._origin, purpose="finish the kernels")

    def wait_for_hazards(self, uses: Sequence[ArrayUse]) -> None:
        """Make the last of these launches wait for the earlier ones that it would race with."""
        *earlier, (used, written) = uses
        stream = self._launches[len(earlier)]
        joined = {stream}
        for other, use in zip(self._launches, earlier, strict=False):
            if other in joined:
                continue
            if self._overlap(use.written, used) or self._overlap(use.used, written):
                self._gpu.order_streams(other, stream)
                joined.add(other)

    def _overlap(self, first: set[int], second: set[int]) -> bool:
        """Compare addresses, since one array can be passed as several arguments."""
        pairs = itertools.product(map(self._addresses, first), map(self._addresses, second))
        return any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs)

    def _addresses(self, slot: int) -> range:
        array = self._arrays[slot]
        return byte_range(array if isinstance(array, Strided) else dlpack.describe(array))


def _has_known_stream(array: object) -> bool:
    return isinstance(array, Tensor) or adapter_of(array).has_streams


def byte_range(array: Strided) -> range:
    """Return the addresses from an array's lowest byte to its highest."""
    lowest, end = map(array.dtype.bytes_of, array.span())
    return range(array.pointer + lowest, array.pointer + end)


class _Loan:
    """Memory that a DLPack consumer uses on another stream than the memory's home."""

    def __init__(self, kept: list[object], hand_back: HandBack) -> None:
        weakref.finalize(self, hand_back, kept.clear).atexit = False


def hand_over(array: Strided, stream: int) -> _Loan | None:
    """Make a DLPack consumer's `stream` wait for the kernels that we may have launched."""
    device = array.device
    gpu = driver.gpu(device.index)
    (home,) = _home_streams(device, [array.owner])
    producers = {current_stream(device, [array.owner])}
    if not gpu.is_capturing(home):
        producers.add(home)
    for producer in producers:
        # A graph cannot wait for work outside it; the attempt would end the capture.
        if gpu.is_capturing(producer) or not gpu.is_capturing(stream):
            gpu.order_streams(producer, stream)
    # torch and CuPy release an import while their kernels still use it. JAX waits for its own.
    libraries = [x for x in interop.WITH_OWN_STREAM if x.module in sys.modules]
    known = [common_stream(device), *(x.current_stream(device) for x in libraries)]
    if stream not in {x or DEFAULT_STREAM for x in known} - {home or DEFAULT_STREAM}:
        return None
    kept = [array, *(x.stream_owner(device) for x in libraries)]
    return _Loan(kept, HandBack(device, stream))
