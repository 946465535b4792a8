"""A tile kernel whose stores take each of the paths of a deferred store."""

import numpy as np

import cute_py as cute
from cute_py import tile
from tests.tile.harness import integers


def cases():
    """Return, by name, functions of `place`."""
    return {"tile/deferred": _deferred}


@tile.kernel
def _rows_kernel(a, b, c):
    for m in cute.range(cute.ceil_div(c.shape[0], 64)):
        acc = tile.zeros((64, 128))
        for k in cute.range(cute.ceil_div(a.shape[1], 16)):
            acc += tile.load(a, (64, 16), (m, k)) @ tile.load(b, (16, 128), (k, 0))
        tile.store(c, acc, (m, 0))


def _deferred(place):
    """Of a result's four pieces, two leave in the next mainloop, and two after it."""
    a, b = integers((200, 32), "f16"), integers((32, 128), "f16", 1)
    c = place(integers((200, 128), "f32"))
    _rows_kernel.launch(place(a), place(b), c, grid=1, stages=3)
    np.testing.assert_array_equal(cute.to_host(c).numpy(), a.astype(np.float32) @ b)
