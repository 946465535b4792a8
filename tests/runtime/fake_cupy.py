"""As much of CuPy as calls use, for the fake driver's second GPU."""

import contextlib
from types import SimpleNamespace

import numpy as np

import cute_py as cute

CUPY_STREAM = 55


class CupyArray:
    """As much of `cupy.ndarray` as calls use."""

    device = SimpleNamespace(id=1)
    __dlpack__ = None

    def __init__(self, shape, dtype, data=None, strides=None):
        self.host = cute.empty(shape, dtype, like=np.empty(0))
        self.shape, self.dtype = self.host.shape, self.host.dtype
        self.data = data or SimpleNamespace(ptr=self.host.ctypes.data, memory=self.host)
        self.strides = strides or self.host.strides

    def __getitem__(self, part):
        data = SimpleNamespace(ptr=self.data.ptr + part.start, memory=self)
        return SimpleNamespace(data=data)


def module():
    stream = SimpleNamespace(ptr=CUPY_STREAM)
    cuda = SimpleNamespace(Device=contextlib.nullcontext, get_current_stream=lambda _: stream)
    return SimpleNamespace(ndarray=CupyArray, empty=CupyArray, cuda=cuda)
