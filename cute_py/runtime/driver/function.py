"""Loaded kernels, and launching them with as little work on the host as possible."""

from __future__ import annotations

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cute_py.errors import LaunchError
from cute_py.runtime.driver.api import bindings, call, failure

if TYPE_CHECKING:
    from cute_py.runtime.driver.device import Gpu

Triple = tuple[int, int, int]

_MAX_GRID = (2**31 - 1, 65535, 65535)
_GRAPHS_TAKE_PDL = 12030  # the first driver that can capture such a launch
_MAX_ALIGNMENT = 64  # A tensor map's.

# We write `CUlaunchConfig` as bytes, so that one `pack_into` fills it and the parameters after it.
# Its fields: grid; block and shared bytes; stream; the address and the number of attributes.
_GEOMETRY = struct.Struct("=4I4x")
_ATTRIBUTE_LIST = struct.Struct("=QI4x")
_CONFIG_FORMAT = f"=3I{_GEOMETRY.size}sQ{_ATTRIBUTE_LIST.size}s"
# `CUlaunchAttribute`: an identifier and a 64-byte union, of which we use up to three words.
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_CLUSTER_DIMENSION = 4
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class _Frame:
    """A launch's configuration, attributes and parameters.

    `pack(memory, 0, *grid, geometry, stream, attribute_list, *values)` fills it for one launch.
    """

    def __init__(
        self,
        formats: Sequence[str],
        block: Triple,
        shared_bytes: int,
        cluster: Triple | None,
        uses_pdl: bool,
    ) -> None:
        layout, offsets = _lay_out(formats)
        self.pack = layout.pack_into
        storage = ctypes.create_string_buffer(layout.size + _MAX_ALIGNMENT)
        padding = -ctypes.addressof(storage) % _MAX_ALIGNMENT
        start = ctypes.addressof(storage) + padding
        self.memory = memoryview(storage).cast("B")[padding:]
        self.config = bindings().CUlaunchConfig(start)  # A view of that address, not a copy.

        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.parameters = ctypes.addressof(self._pointers) if offsets else 0

        attributes = []
        if cluster is not None:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *cluster))
        if uses_pdl:
            attributes.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        address = ctypes.addressof(self._attributes) if attributes else 0
        self.attribute_list = _ATTRIBUTE_LIST.pack(address, len(attributes))
        self.geometry = _GEOMETRY.pack(*block, shared_bytes)


def _lay_out(formats: Sequence[str]) -> tuple[struct.Struct, list[int]]:
    """Return the format of a configuration followed by aligned parameters, and their offsets."""
    text = _CONFIG_FORMAT
    end = struct.calcsize(text)
    offsets = []
    for code in formats:
        size = struct.calcsize(f"={code}")
        padding = -end % math.gcd(size, _MAX_ALIGNMENT)
        offsets.append(end + padding)
        text += f"{padding}x{code}"
        end += padding + size
    return struct.Struct(text), offsets


class LoadedKernel:
    """A kernel that is loaded on one GPU. See `Gpu.load`."""

    def __init__(self, gpu: Gpu, cubin: bytes, name: str, shared_bytes: int) -> None:
        if shared_bytes > gpu.max_shared_bytes:
            raise LaunchError(
                f"`{name}` needs {shared_bytes} bytes of shared memory, "
                f"but a block on {gpu.name} can have {gpu.max_shared_bytes}",
                "Use smaller tiles or fewer stages.",
            )
        self.gpu = gpu
        self.name = name
        self.shared_bytes = shared_bytes
        with gpu.current():
            module = call("cuModuleLoadData", cubin, purpose=f"load `{name}` on {gpu.arch}")
            self.handle = call(
                "cuModuleGetFunction", module, name.encode(), purpose=f"find the kernel `{name}`"
            )
            attributes = bindings().CUfunction_attribute
            call(
                "cuFuncSetAttribute",
                self.handle,
                attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes,
                purpose=f"give `{name}` {shared_bytes} bytes of shared memory",
            )
            self.max_threads: int = call(
                "cuFuncGetAttribute",
                attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                self.handle,
            )

    def launcher(
        self,
        formats: Sequence[str],
        block: Triple,
        cluster: Triple | None = None,
        pdl: bool = False,
    ) -> Callable[..., None]:
        """Return `launch(grid_x, grid_y, grid_z, stream, *values)`, which never waits for the GPU.

        `formats` has a `struct` code for each parameter. With `pdl` (programmatic dependent
        launch) the kernel may start before the stream's previous one ends. That and a cluster need
        sm_90, which the tracer checks along with their sizes. An empty grid does nothing.
        """
        if math.prod(block) > self.max_threads:
            raise LaunchError(
                f"a block of {block} has {math.prod(block)} threads, "
                f"but `{self.name}` can run with at most {self.max_threads}"
            )
        formats = tuple(formats)
        uses_pdl = pdl and self.gpu.driver_version >= _GRAPHS_TAKE_PDL
        handle = self.handle
        context = int(self.gpu.context)
        current_context = bindings().cuCtxGetCurrent
        launch_kernel = bindings().cuLaunchKernelEx
        is_alone = call("cuDeviceGetCount") == 1
        # The bindings release the GIL while the driver reads a frame, so threads cannot share one.
        local = threading.local()

        def launch(grid_x: int, grid_y: int, grid_z: int, stream: int, *values: object) -> None:
            try:
                frame = local.frame
            except AttributeError:
                with self.gpu.current():  # which gives a new thread a context
                    frame = _Frame(formats, block, self.shared_bytes, cluster, uses_pdl)
                local.frame = frame
            try:
                frame.pack(
                    frame.memory, 0, grid_x, grid_y, grid_z,
                    frame.geometry, stream, frame.attribute_list, *values,
                )  # fmt: skip
            except (struct.error, OverflowError, TypeError):
                check_grid((grid_x, grid_y, grid_z))
                raise self._misfit(formats, stream, values) from None
            if not (grid_x and grid_y and grid_z):
                return
            # With one GPU its context is all but certain, and the driver refuses any other.
            may_be_current = is_alone or int(current_context()[1] or 0) == context
            if may_be_current and not launch_kernel(frame.config, handle, frame.parameters, 0)[0]:
                return
            with self.gpu.current():
                (status,) = launch_kernel(frame.config, handle, frame.parameters, 0)
            if status:
                check_grid((grid_x, grid_y, grid_z))
                raise failure(f"launch `{self.name}`", status)

        return launch

    def _misfit(self, formats: Sequence[str], stream: int, values: Sequence[object]) -> LaunchError:
        if len(values) != len(formats):
            return LaunchError(f"`{self.name}` takes {len(formats)} values, not {len(values)}")
        for position, (code, value) in enumerate(zip(formats, values, strict=True)):
            try:
                struct.pack(f"={code}", value)
            except (struct.error, OverflowError, TypeError):
                return LaunchError(
                    f"{value!r} does not fit parameter {position} of `{self.name}`, "
                    f"which is {_describe_format(code)}"
                )
        return LaunchError(f"{stream!r} is not the handle of a CUDA stream")


def _describe_format(code: str) -> str:
    size = struct.calcsize(f"={code}")
    if code in "efd":
        return f"a float{8 * size}"
    if code.lower() in "bhilq":
        return f"an int{8 * size}" if code.islower() else f"a uint{8 * size}"
    return f"{size} bytes long"


def check_grid(grid: Triple) -> None:
    """Refuse a grid that no GPU can launch."""
    for axis, extent, limit in zip("xyz", grid, _MAX_GRID, strict=True):
        if not hasattr(extent, "__index__") or not 0 <= extent <= limit:
            raise LaunchError(
                f"the grid's {axis} extent is {extent!r}, but must be an integer from 0 to {limit}"
            ) from None
