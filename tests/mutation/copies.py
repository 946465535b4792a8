"""The cases of the kernels behind `elementwise`, `transpose` and `relayout`."""

import functools
import operator

import numpy as np

import cute_py as cute
from tests.devices import normal


def cases():
    """Return, by name, functions of where to place arrays."""
    return {
        "movers/map": _map,
        "movers/turn": functools.partial(_turn, (64, 72)),
        "movers/turn_ragged": functools.partial(_turn, (67, 69)),
    }


def _map(place):
    x = normal(1027)
    result = cute.ops.elementwise(operator.neg, place(x))
    np.testing.assert_array_equal(cute.to_host(result).numpy(), -x)


def _turn(shape, place):
    x = normal(shape, np.float16)
    np.testing.assert_array_equal(cute.to_host(cute.ops.transpose(place(x))).numpy(), x.T)
