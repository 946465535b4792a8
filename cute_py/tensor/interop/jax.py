"""JAX's arrays, which are immutable, and which come and go through DLPack."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np

from cute_py.errors import LaunchError
from cute_py.tensor.interop.adapter import Adapter
from cute_py.tensor.storage import Strided

if TYPE_CHECKING:
    from jax import Array  # type: ignore[import-not-found, unused-ignore]


class JaxAdapter(Adapter["Array"]):
    module = "jax"
    array_class = "Array"
    is_immutable = True

    def refuse_placeholder(self, value: object) -> None:
        core = getattr(sys.modules.get("jax"), "core", None)
        if isinstance(value, getattr(core, "Tracer", ())):
            raise LaunchError(
                "this array is being traced by JAX, so it has no memory yet",
                "Make the call outside `jax.jit`, `jax.grad` and `jax.vmap`.",
            ) from None

    def lend_bytes(self, size: int, like: Array) -> Array:
        jax = sys.modules["jax"]
        (device,) = like.devices()
        # No one else sees this array, so it may be written. JAX compiles once for each size.
        with jax.ensure_compile_time_eval():
            return jax.numpy.zeros(max(size, 1), np.uint8, device=device)

    def adopt(self, producer: object, array: Strided, like: Array) -> object:
        jax = sys.modules["jax"]
        # Unless it is told otherwise, JAX rounds 64-bit elements to 32 bits.
        keeps_type = jax.dtypes.canonicalize_dtype(array.dtype.numpy) == array.dtype.numpy
        if not (keeps_type and array.is_row_major()):
            return producer
        result = jax.numpy.from_dlpack(producer)
        (device,) = like.devices()  # DLPack has one CPU, where JAX may have several.
        return result if result.devices() == {device} else jax.device_put(result, device)
