"""A case is one launch on exact inputs, which runs the same way on a GPU and in the simulator."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import cute_py as cute
from cute_py.tensor import as_dtype, view

UNWRITTEN = 0x5A
"""The byte with which outputs start."""


@dataclass
class Case:
    """The call `host(*inputs, *outputs)`. Its outputs, which it may also read, are recorded."""

    host: Callable
    inputs: list
    outputs: list
    bounds: list = field(default_factory=list)
    """For each output that is not exact: the allowed error, given the simulator's values."""

    def tensors(self, device):
        """Return fresh copies of the arrays, with static layouts."""
        return [_tensor(array, device) for array in (*self.inputs, *self.outputs)]

    def run(self, device):
        """Return the outputs of a run on "cpu" or "cuda"."""
        tensors = self.tensors(device)
        self.host(*tensors)
        return [cute.to_host(tensor).numpy().copy() for tensor in tensors[len(self.inputs) :]]

    def digest(self):
        """Return a fingerprint of the arrays, which tells whether a recording is of these."""
        arrays = (*self.inputs, *self.outputs)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def _tensor(array, device):
    aligned = cute.empty(array.size, like=array)
    aligned[...] = array.reshape(-1)
    placed = cute.to_device(aligned) if device == "cuda" else aligned
    return cute.make_tensor(placed, cute.Layout(array.shape, cute.RowMajor))


def launching(kernel, block, grid=1, cluster=None):
    """Return the host function that passes its tensors to `kernel`."""

    @cute.jit
    def host(*tensors):
        kernel.launch(*tensors, grid=grid, block=block, cluster=cluster)

    return host


def noise(shape, dtype, seed=0):
    """Return arbitrary bits. They come from a standard hash, so no library's version matters."""
    dtype = as_dtype(dtype)
    data = hashlib.shake_128(bytes([seed])).digest(int(np.prod(shape)) * dtype.bytes)
    return np.frombuffer(data, dtype.numpy).reshape(shape).copy()


def small_integers(shape, dtype, seed=0):
    """Return whole numbers from -3 to 3, whose sums of products are exact in any order."""
    whole = noise(shape, "uint16", seed).astype(np.int32) % 7 - 3
    return whole.astype(as_dtype(dtype).numpy)


def numbered(shape, dtype):
    """Return 1, 2, 3..., which tell where each element went."""
    return np.arange(1, math.prod(shape) + 1).astype(as_dtype(dtype).numpy).reshape(shape)


def blank(shape, dtype):
    """Return an output in which the bytes that no kernel wrote stand out."""
    dtype = as_dtype(dtype)
    data = np.full(int(np.prod(shape)) * dtype.bytes, UNWRITTEN, np.uint8)
    return data.view(dtype.numpy).reshape(shape)


def raw(shared):
    """Return a whole shared tensor's elements in the order of their addresses."""
    return view(shared.engine, cute.Layout(cute.cosize(shared.layout)))


def copy_together(source, destination):
    """Copy a flat tensor with all threads of the block."""
    threads, thread = cute.Layout(cute.block_dim().x), cute.thread_idx().x
    cute.copy(*(cute.local_partition(tensor, threads, thread) for tensor in (source, destination)))
