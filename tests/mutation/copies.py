"""The cases of the kernels behind `elementwise`, `transpose` and `relayout`."""

import functools
import operator

import numpy as np

import cute_py as cute
from tests.devices import normal


def cases():
    """Return, by name, functions of where to place arrays."""
    return {
        "pointwise/map": _map,
        "copies/transpose": functools.partial(_transpose, (64, 72)),
        "copies/unaligned_transpose": functools.partial(_transpose, (67, 69)),
    }


def _map(place):
    x = normal(1027)
    result = cute.ops.elementwise(operator.neg, place(x))
    np.testing.assert_array_equal(cute.to_host(result).numpy(), -x)


def _transpose(shape, place):
    x = normal(shape, np.float16)
    np.testing.assert_array_equal(cute.to_host(cute.ops.transpose(place(x))).numpy(), x.T)
