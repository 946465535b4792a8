"""The cases of softmax and the norms."""

import numpy as np

import cute_py as cute
from cute_py.ops.normalization import gradients
from cute_py.ops.normalization.heuristic import Tiling
from tests.devices import normal
from tests.ops.test_normalization import assert_close, exact, tiled, weights_for


def cases():
    """Return, by name, functions of `place`."""
    return {
        "rows/cluster": _case("softmax", Tiling(32, 1, cluster=2), (1, 200)),
        "rows/streaming": _case("rms_norm", Tiling(64, 1, streams=True), (1, 600)),
        "rows/across": _case("softmax", Tiling(2, 2, rows=32), (30, 4), turned=True),
        "rows/turns": _case("rms_norm", Tiling(256, 1, turns=4), (24, 250)),
        "rows/cluster_turns": _case("rms_norm", Tiling(128, 1, cluster=2, turns=4), (24, 750)),
        "rows/tile_softmax": _case("softmax", None, (1, 2048)),
        "rows/tile_norm": _case("layer_norm", None, (1, 2048)),
        "rows/gradients": _gradients,
    }


def _case(name, tiling, shape, turned=False):
    def case(place):
        x = normal(shape[::-1]).T if turned else normal(shape)
        if name != "softmax":
            x *= 1e20  # so that the second attempt runs too
        weights = weights_for(name, shape[1], "f32")
        operation = tiled(name, tiling) if tiling else getattr(cute.ops, name)
        result = operation(*map(place, (x, *weights)))
        assert_close(name, cute.to_host(result).numpy(), exact(name, x, *weights))

    return case


def _gradients(place):
    x, gradient, sums = normal((20, 8)), normal((20, 8), seed=1), place(normal((2, 8)))
    x[::3] *= 1e20
    gradients.norm_gradient(place(x), place(gradient), None, 1e-5, True, place(x.copy()), sums)
    expected = [(exact("layer_norm", x) * gradient).sum(0), gradient.sum(0)]
    np.testing.assert_allclose(cute.to_host(sums).numpy(), expected, atol=1e-4)
