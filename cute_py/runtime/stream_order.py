"""The order of a call's kernels with other streams' work.

Every array has a home stream, on which its producers ran and its allocator will reuse it. A call
forks from its arrays' home streams and joins them again, so to each library the kernels seem to
have run on its own stream. That one rule orders inputs, results and scratch, and keeps them alive.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from cute_py.errors import LaunchError
from cute_py.runtime import driver, streams
from cute_py.runtime.driver.api import call
from cute_py.runtime.marshalling import described
from cute_py.tensor import Strided, dlpack
from cute_py.tensor.dlpack import cuda_device


class ArrayUse(NamedTuple):
    """The slots of the arrays that a launch uses, and of those that it may write."""

    used: frozenset[int]
    written: frozenset[int]


class Fork:
    """A context for queueing work on `arrays`, which are `Strided`s or torch tensors.

    `current` is the call's stream, and `launches` has the stream of each of its launches.
    """

    def __init__(
        self, gpu: driver.Gpu, arrays: Sequence[Any], current: int, launches: Sequence[int] = ()
    ) -> None:
        self._gpu, self._arrays, self._launches = gpu, arrays, launches
        self._owners = [x.owner if isinstance(x, Strided) else x for x in arrays]
        self._device = cuda_device(gpu.index)
        # Work is recorded if the current stream is being captured, or else if a chosen one is.
        captured = next(filter(gpu.is_capturing, dict.fromkeys((current, *launches))), None)
        self._is_captured = captured is not None
        self._origin = current if captured is None else captured
        self._branches = set(launches) - {self._origin}
        homes = streams.home_streams(self._device, self._owners) - {self._origin}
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
        if self._origin == streams.common_stream(self._device):  # torch has a pool for each graph.
            owners = [x for x in owners if not dlpack.belongs_to(streams.source_of(x), "torch")]
        if kept := [x.block if type(x) is driver.DeviceMemory else x for x in owners]:
            with self._gpu.current():
                self._gpu.graphs.keep(self._origin, kept)

    def synchronize_for(self, *written: object) -> None:
        """Wait for the kernels if they write an argument whose library has no known stream."""
        if not self._is_captured and not all(map(streams.has_known_stream, written)):
            with self._gpu.beside_captures():
                call("cuStreamSynchronize", self._origin, purpose="finish this call's kernels")

    def wait_for_hazards(self, accesses: Sequence[ArrayUse]) -> None:
        """Make the last of these launches wait for the earlier ones that it would race with."""
        *earlier, last = accesses
        stream = self._launches[len(earlier)]
        hazards = {
            other
            for other, access in zip(self._launches, earlier, strict=False)
            if other != stream
            and (
                self._overlap(access.written, last.used) or self._overlap(access.used, last.written)
            )
        }
        for other in hazards:
            self._gpu.order_streams(other, stream)

    def _overlap(self, *groups: frozenset[int]) -> bool:
        """Compare addresses, since one array can be passed as several arguments."""
        ranges = [[_byte_range(described(self._arrays[x])) for x in slots] for slots in groups]
        pairs = itertools.product(*ranges)
        return any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs)


def _byte_range(array: Strided) -> range:
    return range(*(array.pointer + offset * array.dtype.bytes for offset in array.span()))
