"""Inputs for attention, and its exact result."""

import numpy as np
import torch

import cute_py as cute
from cute_py.ops.flash_attention import hopper
from cute_py.ops.flash_attention.dispatch import with_known_rows
from cute_py.ops.flash_attention.softmax import SoftmaxScale
from tests.devices import normal


def inputs(queries, keys, dim=64, dtype="f16", batch=1, heads=(1, 1)):
    shapes = [(batch, heads[0], queries, dim), *[(batch, heads[1], keys, dim)] * 2]
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def exact(q, k, v, causal=False, scale=None):
    q, k, v = (torch.from_numpy(x.astype(np.float64)) for x in (q, k, v))
    if scale is not None:  # torch's own `scale` gives NaN under a mask unless it is positive
        q, scale = q * scale, 1
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=causal, scale=scale, enable_gqa=True).numpy()


def assert_close(found, expected):
    tolerance = 2e-3 if found.dtype == np.float16 else 1.6e-2
    np.testing.assert_allclose(
        found.astype(float), expected, rtol=tolerance, atol=tolerance / 2, equal_nan=False
    )


@cute.jit
def tiled(q, k, v, out, causal: cute.Constexpr, tiling):
    scale = SoftmaxScale.of(cute.static(q.shape[3]) ** -0.5)
    hopper.attend([with_known_rows(x) for x in (q, k, v, out)], causal, scale, tiling)
