"""As much of JAX as calls use, for the fake driver's second GPU."""

import contextlib
from types import SimpleNamespace

import numpy as np

import cute_py as cute

JAX_STREAM = 66


class JaxArray:
    """As much of `jax.Array` as calls use. Like it, it is known only through DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def devices(self):
        return {"the GPU"}

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def module():
    """Return the library, whose `pool` lists the sizes that it has allocated."""
    pool = []

    def zeros(shape, dtype, device):
        pool.append(shape)
        return JaxArray(cute.to_device(np.zeros(shape, dtype), 1))

    def from_dlpack(producer):
        return JaxArray(cute.from_dlpack(producer.__dlpack__(stream=JAX_STREAM)))

    return SimpleNamespace(
        Array=JaxArray,
        numpy=SimpleNamespace(zeros=zeros, from_dlpack=from_dlpack),
        dtypes=SimpleNamespace(canonicalize_dtype=lambda dtype: dtype),
        ensure_compile_time_eval=contextlib.nullcontext,
        pool=pool,
    )
