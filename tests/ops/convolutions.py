"""Convolutions with a chosen tiling."""

import functools

import cute_py as cute
from cute_py.ops.convolution.dispatch import convolve


@cute.jit
def _convolve(plan, x, weight, bias, padding: cute.Constexpr, epilogue=None, out=None):
    return convolve(weight.ndim - 2, x, weight, bias, (1, padding, 1), epilogue, out, plan)


def planned(plan):
    """Return a function like `conv2d` for a `HopperConfig` or a `WarpTiling`."""
    return functools.partial(_convolve, plan)
