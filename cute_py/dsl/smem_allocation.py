"""Sharing out a block's shared memory, among tensors, mbarriers and the collectives' scratch."""

from __future__ import annotations

from cute_py.dsl.trace import kernel_trace
from cute_py.errors import TraceError
from cute_py.hardware import max_shared_bytes
from cute_py.ir import SharedBuffer
from cute_py.layout import round_up
from cute_py.tensor import DType


def allocate_shared(name: str, dtype: DType, count: int, alignment: int) -> SharedBuffer:
    """Return a new part of the block's shared memory. It lasts for the whole kernel."""
    kernel = kernel_trace("shared memory").kernel
    start = round_up(kernel.shared_bytes, alignment)
    buffer = SharedBuffer(name, dtype, start, dtype.bytes_of(count), alignment)
    if start + buffer.bytes > max_shared_bytes(kernel.arch):
        raise TraceError(
            f"the kernel now needs {start + buffer.bytes} bytes of shared memory, but a block on "
            f"{kernel.arch} has at most {max_shared_bytes(kernel.arch)}",
            "Use smaller tiles or fewer stages.",
        )
    kernel.shared.append(buffer)
    return buffer
