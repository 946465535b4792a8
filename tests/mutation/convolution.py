"""The GEMM's kernels as convolutions use them: im2col loads, and gathering."""

import functools

import numpy as np

import cute_py as cute
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import WarpTiling
from tests.ops.convolutions import planned

_NARROW = HopperConfig(64, 16, 16, warpgroups=(1, 1), stages=3, defers_stores=False)


def cases():
    """Return, by name, functions of `place`."""
    return {
        "convolution/im2col": functools.partial(_case, _NARROW),
        "convolution/gathered": functools.partial(_case, WarpTiling(32, 32, 16, (2, 1, 1))),
    }


def _case(plan, place):
    """On Hopper, the first block has three tiles. Each has six steps, twice round the ring."""
    pixels = 40
    if not isinstance(plan, WarpTiling):
        blocks = cute.target_of(place(np.empty(1))).sm_count
        pixels = 2 * blocks * plan.m + 8
    x, weight = _integers((pixels // 4, 3, 2, 16), 1), _integers((8, 2, 3, 16), 2)
    arrays = (cute.select(cute.from_dlpack(place(z)), (0, 3, 1, 2)) for z in (x, weight))
    y = cute.to_host(planned(plan)(*arrays, None, (0, 1))).numpy()
    padded = np.pad(x.astype(np.float32), [(0, 0), (0, 0), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))
    np.testing.assert_array_equal(y, np.einsum("npqcrs,krsc->nkpq", windows, weight))


def _integers(shape, seed):
    array = cute.empty(shape, "f16", like=np.empty(0))
    array[...] = np.random.default_rng(seed).integers(-2, 3, shape)
    return array
