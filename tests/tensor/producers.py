"""Arrays of imaginary libraries, known only through DLPack."""

import ctypes

import numpy as np

from cute_py.tensor import dlpack


class Producer:
    """Makes a capsule of the float32 values 0..7 by hand, and counts calls of its deleter."""

    def __init__(self, shape, strides=None, **fields):
        self.deletions = 0
        self.data = np.arange(8, dtype=np.float32)
        self.deleter = dlpack.Deleter(self.delete)
        extents = (ctypes.c_int64 * len(shape))(*shape)
        tensor = dlpack.DLTensor(self.data.ctypes.data, 1, 0, len(shape), 2, 32, 1, extents)
        if strides is not None:
            tensor.strides = (ctypes.c_int64 * len(shape))(*strides)
        for name, value in fields.items():
            setattr(tensor, name, value)
        self.managed = dlpack.DLManagedTensor(
            tensor, None, ctypes.cast(self.deleter, ctypes.c_void_p)
        )
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        self.name = b"dltensor"
        new_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
        self.capsule = new_capsule(ctypes.addressof(self.managed), self.name, None)

    def delete(self, address):
        self.deletions += 1


class Foreign:
    """Shows nothing of `array` but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Unversioned(Foreign):
    """The protocol as it was before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)
